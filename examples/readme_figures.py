"""Draw the figures of the README and the docs. It needs torchvision and diffusers.

python examples/readme_figures.py [FOLDER]
"""

import sys
from pathlib import Path

from diffusers import UNet2DConditionModel
from torchvision.models import vit_b_16

import fxsum

folder = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parents[1] / "docs" / "images"
folder.mkdir(parents=True, exist_ok=True)

with fxsum.empty_weights():
    vit = vit_b_16()
    unet = UNet2DConditionModel(cross_attention_dim=768)

vit_report = fxsum.analyze(vit, (1, 3, 224, 224))
vit_report.save(folder / "vit_b_16.svg")
vit_report.save(
    folder / "vit_block.svg", focus="encoder.layers.encoder_layer_0", direction="right", heat="macs"
)
fxsum.analyze(unet, (1, 4, 64, 64), 10, (1, 77, 768)).save(folder / "sd_unet.svg")
print(f"Saved the figures in {folder}")
