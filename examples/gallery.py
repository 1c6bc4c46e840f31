"""Draw the paper figures of the docs' gallery.

It needs torchvision, transformers and diffusers.

python examples/gallery.py [FOLDER]
"""

import sys
from pathlib import Path

import torch
from torch import nn

import fxsum


def convolutions(given, made):
    layers = []
    for width in (given, made):
        layers += [nn.Conv2d(width, made, 3, padding=1), nn.BatchNorm2d(made), nn.ReLU()]
    return nn.Sequential(*layers)


class UNet(nn.Module):
    def __init__(self, widths=(64, 128, 256, 512)):
        super().__init__()
        self.down = nn.ModuleList(map(convolutions, (1, *widths), widths))
        self.bottom = convolutions(widths[-1], 2 * widths[-1])
        self.grow = nn.ModuleList(nn.ConvTranspose2d(2 * w, w, 2, 2) for w in reversed(widths))
        self.up = nn.ModuleList(convolutions(2 * w, w) for w in reversed(widths))
        self.head = nn.Conv2d(widths[0], 2, 1)

    def forward(self, image):
        x, skips = image, []
        for down in self.down:
            skips.append(down(x))
            x = nn.functional.max_pool2d(skips[-1], 2)
        x = self.bottom(x)
        for grow, up in zip(self.grow, self.up, strict=True):
            x = up(torch.cat([skips.pop(), grow(x)], dim=1))
        return self.head(x)


class Translator(nn.Module):
    def __init__(self, words=37000, width=512):
        super().__init__()
        self.source = nn.Embedding(words, width)
        self.target = nn.Embedding(words, width)
        self.register_buffer("positions", torch.zeros(1024, width))
        self.transformer = nn.Transformer(width, batch_first=True)
        self.head = nn.Linear(width, words)

    def forward(self, source, target):
        mask = nn.Transformer.generate_square_subsequent_mask(target.shape[1])
        source = self.source(source) + self.positions[: source.shape[1]]
        target = self.target(target) + self.positions[: target.shape[1]]
        return self.head(self.transformer(source, target, tgt_mask=mask)).softmax(-1)


def named(name, **options):
    model, args, kwargs = fxsum.build(name, **options)
    return fxsum.analyze(model, args=args, kwargs=kwargs)


def own(build, *shapes):
    with fxsum.empty_weights():
        model = build()
    return fxsum.analyze(model, *shapes)


WHISPER_BASE = {"d_model": 512}
for side in ("encoder", "decoder"):
    WHISPER_BASE |= {f"{side}_layers": 6, f"{side}_attention_heads": 8, f"{side}_ffn_dim": 2048}
STABLE_DIFFUSION = {"sample_size": 64, "cross_attention_dim": 768}

REPORTS = {
    "resnet50": lambda: named("torchvision:resnet50"),
    "efficientnet": lambda: named("torchvision:efficientnet_b0"),
    "vit": lambda: named("torchvision:vit_b_16"),
    "swin": lambda: named("torchvision:swin_t"),
    "unet": lambda: own(UNet, (1, 1, 256, 256)),
    "stable_diffusion": lambda: named("diffusers:UNet2DConditionModel", config=STABLE_DIFFUSION),
    "transformer": lambda: own(Translator, (1, 64), (1, 48)),
    "llama": lambda: named("transformers:llama"),
    "deepseek_v3": lambda: named("transformers:deepseek_v3"),
    "whisper": lambda: named("transformers:whisper", config=WHISPER_BASE),
    "clip": lambda: named("transformers:clip"),
    "dit": lambda: named("diffusers:DiTTransformer2DModel"),
}
UPWARDS = ("transformer", "llama", "deepseek_v3", "whisper")

if __name__ == "__main__":
    gallery = Path(__file__).parents[1] / "docs" / "images" / "gallery"
    folder = Path(sys.argv[1]) if sys.argv[1:] else gallery
    folder.mkdir(parents=True, exist_ok=True)
    for name, make in REPORTS.items():
        direction = "up" if name in UPWARDS else "down"
        make().save(folder / f"{name}.svg", style="paper", direction=direction)
    print(f"Saved the figures in {folder}")
