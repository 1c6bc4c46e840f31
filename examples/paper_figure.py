"""A LaTeX table and a PDF figure of ViT-B/16, for a paper. Needs torchvision."""

import fxsum

model, args, kwargs = fxsum.build("torchvision:vit_b_16")
report = fxsum.analyze(model, args=args, kwargs=kwargs)
report.save("vit.tex")
report.save("vit.pdf")
print(f"ViT-B/16: {report.params / 1e6:.1f} M parameters, {report.macs / 1e9:.2f} G MACs")
print("Wrote vit.tex and vit.pdf")
