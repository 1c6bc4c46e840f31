"""The census's part for other libraries: each model on shapes or real inputs, against a real run.

    pip install -r benchmarks/requirements-others.txt
    python benchmarks/census_others.py

Models are built from their configs with random weights. Nothing is downloaded.
"""

import copy
import os
import tempfile
import warnings

# Before the libraries are imported: no telemetry, no hub, and no settings in the home folder.
os.environ.update(
    YOLO_OFFLINE="true",
    YOLO_AUTOINSTALL="false",
    YOLO_VERBOSE="false",
    YOLO_CONFIG_DIR=tempfile.mkdtemp(),
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    WANDB_MODE="disabled",
)

import torch
from census_reference import real_run
from torch import nn

import fxsum


def yolo(config):
    from ultralytics import YOLO, settings

    settings.update(sync=False)
    return YOLO(config).model, (torch.rand(1, 3, 256, 256),)


def graph_network(name, **options):
    from torch_geometric import nn as geometric

    model = getattr(geometric, name)(32, 64, 2, 7, **options)
    return model, (torch.rand(200, 32), torch.randint(200, (2, 900)))


def monai(name, shape, **options):
    from monai.data import MetaTensor
    from monai.networks import nets

    return getattr(nets, name)(**options), (MetaTensor(torch.rand(shape)),)


def clip(name):
    import open_clip

    model = open_clip.create_model(name, pretrained=None)
    return model, (torch.rand(2, 3, 224, 224), torch.randint(1, 999, (2, 77)))


def lightning():
    from lightning import LightningModule

    class Classifier(LightningModule):
        def __init__(self, width=32):
            super().__init__()
            self.save_hyperparameters()
            self.layers = nn.Sequential(nn.Conv2d(3, width, 3), nn.BatchNorm2d(width), nn.ReLU())

        def forward(self, x):
            return self.layers(x.to(self.device)).mean((2, 3))

    return Classifier(), (torch.rand(4, 3, 32, 32),)


def operator_network(name, **options):
    from neuralop import models

    model = getattr(models, name)(
        (8, 8), in_channels=3, out_channels=1, hidden_channels=16, **options
    )
    return model, (torch.rand(2, 3, 32, 32),)


VOLUME, CLASSES = (1, 1, 32, 32, 32), {"in_channels": 1, "out_channels": 2}
MODELS = {
    "ultralytics": {
        name: lambda name=name: yolo(f"{name}.yaml")
        for name in ("yolov8n", "yolov8n-seg", "yolov8n-pose", "yolo11n", "yolov10n")
    },
    "torch-geometric": {
        "GCN": lambda: graph_network("GCN"),
        "GAT": lambda: graph_network("GAT", heads=4),
        "GraphSAGE": lambda: graph_network("GraphSAGE"),
        "GIN": lambda: graph_network("GIN"),
    },
    "MONAI": {
        "UNet": lambda: monai(
            "UNet", VOLUME, spatial_dims=3, channels=(8, 16, 32), strides=(2, 2), **CLASSES
        ),
        "SegResNet": lambda: monai("SegResNet", VOLUME, **CLASSES),
        "SwinUNETR": lambda: monai("SwinUNETR", (1, 1, 64, 64), spatial_dims=2, **CLASSES),
        "UNETR": lambda: monai("UNETR", VOLUME, img_size=VOLUME[2:], **CLASSES),
    },
    "open_clip": {name: lambda name=name: clip(name) for name in ("ViT-B-32", "RN50")},
    "Lightning": {"LightningModule": lightning},
    "neuraloperator": {
        "FNO": lambda: operator_network("FNO"),
        "TFNO": lambda: operator_network("TFNO"),
    },
}


def verdict(make):
    """How a model's reports, with its weights and without, compare with a real run."""
    model, args = make()
    state = copy.deepcopy(model.state_dict())
    reports = [fxsum.analyze(model, *args)]
    fxsum.analyze(model, *args, mode="train")
    kept = (state[name] for name, value in model.state_dict().items() if torch.is_tensor(value))
    if not all(map(torch.equal, kept, filter(torch.is_tensor, model.state_dict().values()))):
        return "harmed"
    with fxsum.empty_weights():
        weightless, _ = make()
    reports.append(fxsum.analyze(weightless, *args))
    real = real_run(model.eval(), args, {})
    for report in reports:
        shapes = [list(spec.shape) for spec in report.outputs]
        if {"params": report.params, "macs": report.macs, "outputs": shapes} != real:
            return "disagrees" if report.exact else "differs, marked inexact"
    return "equal" if all(report.exact for report in reports) else "equal, marked inexact"


def main():
    warnings.simplefilter("ignore")
    print("| library | model | result |\n|---|---|---|")
    for library, models in MODELS.items():
        for name, make in models.items():
            torch.manual_seed(0)
            try:
                result = verdict(make)
            except fxsum.FxsumError as error:
                result = f"fails: {str(error).splitlines()[0]}"
            print(f"| {library} | {name} | {result} |", flush=True)


if __name__ == "__main__":
    main()
