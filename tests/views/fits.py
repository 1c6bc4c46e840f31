"""A report at the edge of a GPU's memory."""

from torch import nn

import fxsum


def too_large_by_its_allowance(mode):
    """Return a report whose tensors fit on its GPU, and whose verdict is that it does not."""
    with fxsum.empty_weights():
        model = nn.Sequential(nn.Linear(16384, 16384), nn.ReLU(), nn.Linear(16384, 16384))
    report = fxsum.analyze(model, (4096, 16384), mode=mode, gpu="a100")
    peak = (report.training or report).peak_bytes
    report = report.on(fxsum.Gpu("small", (peak + report.estimate.memory_bytes) / 2**31, 100, 1))
    assert peak < report.estimate.usable_bytes and not report.estimate.fits
    return report
