"""Draw the figures of the README and the docs.

It needs torchvision, transformers, matplotlib, playwright and Chromium.

python examples/readme_figures.py [FOLDER]
"""

import shutil
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright
from torchvision.models import vit_b_16

import fxsum

folder = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parents[1] / "docs" / "images"
folder.mkdir(parents=True, exist_ok=True)

with fxsum.empty_weights():
    vit = vit_b_16()

vit_report = fxsum.analyze(vit, (1, 3, 224, 224))
vit_report.save(
    folder / "vit_block.svg", focus="encoder.layers.encoder_layer_0", direction="right", heat="macs"
)

llama, _, inputs = fxsum.build("transformers:llama", batch=2, seq=4096)
inputs |= {"labels": inputs["input_ids"], "use_cache": False}
step = fxsum.analyze(
    llama, kwargs=inputs, dtype="bf16", mode="train", optimizer="adamw", gpu="a100"
)
step.plot("memory").savefig(folder / "memory.png")
step.plot("seconds").savefig(folder / "seconds.png")
step.plot("roofline").savefig(folder / "roofline.png")

with tempfile.TemporaryDirectory() as scratch, sync_playwright() as driver:
    file = Path(scratch, "vit.html")
    vit_report.save(file)
    browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
    page = browser.new_page(viewport={"width": 1440, "height": 860})
    page.goto(f"{file.as_uri()}#encoder.layers.encoder_layer_3.self_attention")
    page.screenshot(path=folder / "page.png")
print(f"Saved the figures in {folder}")
