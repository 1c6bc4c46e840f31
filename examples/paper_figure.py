"""A paper's table of models, a diagram and a chart. Needs torchvision and matplotlib."""

import fxsum

NAMES = {"ResNet-50": "resnet50", "ConvNeXt-T": "convnext_tiny", "ViT-B/16": "vit_b_16"}

reports = {}
for title, name in NAMES.items():
    model, args, kwargs = fxsum.build(f"torchvision:{name}")
    reports[title] = fxsum.analyze(model, args=args, kwargs=kwargs)

table = fxsum.compare(reports)
print(table)
table.save("models.tex")
reports["ViT-B/16"].save("vit.pdf", style="paper", direction="up")
reports["ResNet-50"].plot("macs").savefig("macs.pdf")
print("Wrote models.tex, vit.pdf and macs.pdf")
