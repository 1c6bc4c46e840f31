import io
import sys
from pathlib import Path

import numpy
import pytest
from matplotlib.figure import Figure
from torch import nn

import fxsum
from fxsum.report import measurements_of
from fxsum.views.outline.memory import memory_curve
from tests.views.fits import too_large_by_its_allowance
from tests.views.models import AWKWARD_NAMES, awkwardly_named, stack, zoo_report


def heights(figure):
    """The top of the stacked bands, in the axis's unit."""
    return max(
        path.vertices[:, 1].max()
        for band in figure.axes[0].collections
        for path in band.get_paths()
    )


def keys(figure):
    return [text.get_text() for text in figure.legends[0].get_texts()]


@pytest.mark.parametrize(("cost", "unit"), [("macs", 1e9), ("params", 1e6)])
def test_bars_add_up_to_the_total(cost, unit):
    report = zoo_report("resnet50")
    figure = report.plot(cost)
    assert isinstance(figure, Figure) and figure.get_figwidth() == 3.4
    assert unit * sum(bar.get_width() for bar in figure.axes[0].patches) == pytest.approx(
        getattr(report, cost)
    )


def test_bars_follow_the_options():
    axes = stack([16, 16, 64]).plot("macs", depth=1).axes[0]
    assert [label.get_text() for label in axes.get_yticklabels()] == [
        "embed",
        "blocks.0-1 ×2",
        "blocks.2",
        "head",
    ]
    assert [1000 * bar.get_width() for bar in axes.patches] == pytest.approx([64, 1024, 2048, 48])


def test_memory_is_the_whole_step():
    report = stack([16, 64], mode="train", optimizer="adamw", gpu="h100")
    figure = report.plot("memory")
    assert 1024 * heights(figure) == pytest.approx(report.training.peak_bytes)
    assert keys(figure) == ["weights", "gradients", "optimizer state", "activations", "temporaries"]
    phases = [label.get_text() for label in figure.axes[0].get_xticklabels()]
    assert phases == ["forward", "backward", "optimizer"]


@pytest.mark.parametrize("mode", ["eval", "train"])
def test_memory_crosses_the_gpus_line_if_it_does_not_fit(mode):
    report = too_large_by_its_allowance(mode)
    figure, estimate = report.plot("memory"), report.estimate
    assert 2**30 * heights(figure) == pytest.approx(estimate.memory_bytes)
    assert keys(figure)[-1] == "allowance for CUDA"
    axes = figure.axes[0]
    assert [estimate.usable_bytes / 2**30] * 2 in [list(line.get_ydata()) for line in axes.lines]
    assert "Does not fit on small" in axes.get_title("left")


@pytest.mark.parametrize("options", [{}, {"context": 24}, {"generate": 500}])
def test_the_cache_is_apart_from_the_activations(options):
    config = {"n_layer": 2, "vocab_size": 64}
    model, _, inputs = fxsum.build("transformers:gpt2", seq=4, config=config)
    report = fxsum.analyze(model, kwargs=inputs, **options)
    assert keys(report.plot("memory")) == ["weights", "cache", "activations"]
    cache = [moment.sizes[1] for moment in memory_curve(measurements_of(report)).moments]
    per_token = 2 * 2 * 768 * 4  # layers, keys and values, width, bytes
    assert cache[0] == options.get("context", 0) * per_token
    assert cache[-1] == (4 + options.get("context", 0) + options.get("generate", 1) - 1) * per_token
    if not options:
        assert sorted(set(cache)) == [tensors * per_token for tensors in range(5)]


def test_memory_of_a_call_and_of_a_generation():
    report = zoo_report("resnet50")
    assert 2**20 * heights(report.plot("memory")) == pytest.approx(report.peak_bytes)
    config = {"n_layer": 2, "vocab_size": 64}
    model, _, inputs = fxsum.build("transformers:gpt2", seq=4, config=config)
    report = fxsum.analyze(model, kwargs=inputs, generate=1000)
    assert report.generation.peak_bytes > report.peak_bytes
    assert 2**20 * heights(report.plot("memory")) == pytest.approx(report.generation.peak_bytes)


def test_the_roofline_of_one_product(tmp_path):
    with fxsum.empty_weights():
        layer = nn.Linear(4096, 4096, bias=False)
    fxsum.analyze(layer, (4096, 4096), dtype="bf16", gpu="a100").save(tmp_path / "r.json")
    report = fxsum.load(tmp_path / "r.json")
    axes = report.plot("roofline").axes[0]
    ((intensity, rate),) = axes.collections[0].get_offsets()
    assert intensity == pytest.approx(2 * 4096**3 / (3 * 2 * 4096**2))
    assert rate == pytest.approx(2 * 4096**3 / report.estimate.seconds / 1e12)
    assert numpy.allclose(axes.lines[0].get_xydata()[1], [312 / 2.039, 312])


@pytest.mark.filterwarnings("ignore:Glyph")
def test_names_stay_text_and_a_notebook_gets_a_picture():
    figure = awkwardly_named().plot("params")
    assert len(figure.axes[0].patches) == len(AWKWARD_NAMES)
    assert figure._repr_png_().startswith(b"\x89PNG")
    model = nn.Sequential()
    model.add_module(r"$\nonsense{$", nn.Linear(2, 2))
    pdf = io.BytesIO()
    fxsum.analyze(model).plot("params").savefig(pdf, format="pdf")
    assert b"/Type3" not in pdf.getvalue()


@pytest.mark.parametrize("chart", ["params", "macs", "memory"])
def test_a_model_that_costs_nothing(chart):
    assert fxsum.analyze(nn.Flatten(), (2, 2, 2)).plot(chart)._repr_png_()


@pytest.mark.parametrize(
    ("make", "told"),
    [
        (lambda: stack([8]).plot("memroy"), "Did you mean 'memory'"),
        (lambda: stack([8]).plot("roofline"), "gpu"),
        (lambda: stack([8]).plot("seconds"), "gpu"),
        (lambda: stack([8]).plot("memory", depth=1), "no option 'depth'"),
        (lambda: fxsum.analyze(nn.Linear(2, 2)).plot("memory"), "with an input"),
        (
            lambda: fxsum.load(Path(__file__).parents[1] / "dag" / "saved" / "version1.json").plot(
                "memory"
            ),
            "fxsum 0.1 saved",
        ),
    ],
)
def test_what_cannot_be_drawn(make, told):
    with pytest.raises(fxsum.FxsumError, match=told):
        make()


def test_without_matplotlib(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(fxsum.FxsumError, match="pip install matplotlib"):
        stack([8]).plot("macs")
