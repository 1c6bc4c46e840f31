"""The paper style, as Graphviz reads it. Labels and counts are those of each model's paper."""

import json
import re
import shutil
import subprocess
import sys
import xml.etree.ElementTree as ET
from functools import cache
from itertools import combinations, pairwise
from typing import NamedTuple

import networkx as nx
import pygraphviz
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import fxsum
from examples.gallery import Translator, UNet
from fxsum.cli import main
from fxsum.views.diagram.palette import SKIP
from tests.views.models import AWKWARD_NAMES, failed_halfway, stack, zoo_report


class Box(NamedTuple):
    words: str
    x: float
    y: float  # upwards
    width: float
    height: float


class Figure:
    def __init__(self, report, **options):
        layout = json.loads(report.diagram(style="paper", **options).pipe(format="json"))
        self.width, self.height = (float(side) / 72 for side in layout["bb"].split(",")[2:])
        self.graph, boxes, sizes = nx.MultiDiGraph(), {}, []
        for node in (each for each in layout["objects"] if "pos" in each):
            steps = node.get("_ldraw_", ())
            sizes += [step["size"] for step in steps if step["op"] == "F"]
            words = " ".join(step["text"] for step in steps if step["op"] == "T")
            sides = 72 * float(node["width"]), 72 * float(node["height"])
            boxes[node["_gvid"]] = Box(words, *map(float, node["pos"].split(",")), *sides)
        for edge in layout["edges"]:
            points = [tuple(map(float, p.split(","))) for p in edge["pos"].split()[1:]]
            ends = boxes[edge["tail"]], boxes[edge["head"]]
            self.graph.add_edge(*ends, is_skip=edge["color"] == SKIP, points=points)
        self.boxes = sorted(boxes.values(), key=lambda box: -box.y)
        self.words = [box.words for box in self.boxes]
        self.skips = [(a, b) for a, b, is_skip in self.graph.edges(data="is_skip") if is_skip]
        self.least_type = min(sizes)

    def __getitem__(self, words):
        (box,) = (box for box in self.boxes if box.words == words)
        return box

    def check_the_page(self):
        assert self.width <= 7
        assert self.height <= 9
        assert self.least_type >= 7
        for a, b in combinations(self.boxes, 2):
            gaps = abs(a.x - b.x) * 2 - a.width - b.width, abs(a.y - b.y) * 2 - a.height - b.height
            assert max(gaps) > -1, f"{a.words} overlaps {b.words}"


def weightless(build, *shapes):
    with fxsum.empty_weights():
        model = build()
    return fxsum.analyze(model, *shapes)


@cache
def translator():
    return weightless(Translator, (1, 64), (1, 48))


@pytest.mark.parametrize("name", ["vit_b_16", "bert", "t5", "mixtral", "sd_unet", "flux"])
def test_real_models_fit_the_page(name):
    Figure(zoo_report(name)).check_the_page()


def test_resnet_has_its_stages_and_each_block_once():
    figure = Figure(zoo_report("resnet50"))
    figure.check_the_page()
    trunk = [box.words for box in figure.boxes if box.x == figure["224×224×3"].x and box.words]
    assert trunk == [
        "224×224×3",
        "7×7 conv, 64, /2",
        "3×3 max pool, /2",
        "Bottleneck, 64",
        *(f"Bottleneck, {width}, /2" for width in (128, 256, 512)),
        "Average pool",
        "Linear, 1000",
    ]
    assert [words for words in figure.words if words[:1] == "×"] == ["×3", "×4", "×6", "×3"]
    shapes = [words for words in figure.words if re.fullmatch(r"\d+×\d+", words)]
    assert shapes == [f"{side}×{side}" for side in (112, 56, 28, 14, 7)]
    assert sorted(target.words for _, target in figure.skips) == ["+", "+", "1×1 conv, 4c, /s"]
    (caption,) = (words for words in figure.words if "norm" in words)
    assert caption.startswith("Batch norm follows each convolution")
    for *_, points in figure.graph.edges(data="points"):
        assert all(a[0] == b[0] or a[1] == b[1] for a, b in pairwise(points))


def test_an_aspect_asks_for_a_column():
    figure = Figure(zoo_report("resnet50"), aspect=0.4)
    figure.check_the_page()
    assert figure.width <= 3.4


@pytest.mark.parametrize(("direction", "sign"), [("down", -1), ("up", 1)])
def test_the_transformer_has_two_level_towers(direction, sign):
    figure = Figure(translator(), direction=direction)
    encoder, decoder = figure["Self-attention, 8 heads"], figure["Masked self-attention, 8 heads"]
    assert encoder.y == decoder.y
    assert sign * (figure["Softmax"].y - figure["target"].y) > 0
    assert nx.has_path(figure.graph, encoder, figure["Cross-attention, 8 heads"])
    assert not nx.has_path(figure.graph, encoder, decoder)
    assert [target.words for _, target in figure.skips] == ["Add & Norm"] * 5
    for words in "×6", "positions", "Feed forward, 2048":
        assert figure.words.count(words) == 2


def test_experts_and_shared_keys_are_named():
    words = Figure(zoo_report("mixtral")).words
    assert "2 of 8 experts, 14336" in words
    assert "Masked self-attention, 32 heads, 8 KV heads" in words


def test_alternating_sliding_windows_are_two_variants():
    model, args, kwargs = fxsum.build("transformers:gemma2", config={"num_hidden_layers": 4})
    words = Figure(fxsum.analyze(model, args=args, kwargs=kwargs)).words
    assert ["window 4096" in each for each in words if "attention" in each] == [True, False]
    assert "every second block" in words


def test_a_stride_is_the_layers_own_and_not_the_ratio_of_its_sizes():
    layers = nn.Conv2d(3, 4, 3, stride=2, dilation=2), nn.ReLU6(), nn.MaxPool2d(3, stride=1)
    words = Figure(fxsum.analyze(nn.Sequential(*layers), (1, 3, 12, 12))).words
    assert {"3×3 conv, 4, /2, dilation 2, ReLU6", "3×3 max pool"} <= set(words)


class PlainUNet(nn.Module):
    """A U-Net with no module around its pairs of layers."""

    def __init__(self):
        super().__init__()
        widths = [(1, 4), (4, 8), (8, 16), (16, 32), (48, 16), (24, 8), (12, 4)]
        self.layers = nn.ModuleList(nn.Conv2d(*pair, 3, padding=1) for pair in widths)

    def forward(self, x):
        skips = []
        for layer in self.layers[:3]:
            skips.append(layer(x))
            x = F.max_pool2d(skips[-1], 2)
        x = self.layers[3](x)
        for layer in self.layers[4:]:
            x = layer(torch.cat([skips.pop(), F.interpolate(x, scale_factor=2)], 1))
        return x


@pytest.mark.parametrize(("build", "levels"), [(UNet, 4), (PlainUNet, 3)])
def test_a_unet_is_a_u_with_level_skips(build, levels):
    figure = Figure(weightless(build, (1, 1, 64, 64)))
    figure.check_the_page()
    skips = sorted(figure.skips, key=lambda skip: -skip[0].y)
    assert [left.y == right.y for left, right in skips] == [True] * levels
    assert all(a[0].x < b[0].x < b[1].x < a[1].x for a, b in pairwise(skips))


class NormAndActivation(nn.BatchNorm2d):
    def __init__(self, width):
        super().__init__(width)
        self.activation = nn.SiLU()

    def forward(self, x):
        return self.activation(super().forward(x))


def test_only_what_always_follows_goes_into_the_caption():
    def figure_with(last):
        layers = [
            nn.Sequential(nn.Conv2d(n, n + 1, 1), NormAndActivation(n + 1)) for n in (3, 4, 5)
        ]
        return Figure(fxsum.analyze(nn.Sequential(*layers, *last), (1, 3, 8, 8)))

    assert figure_with([]).words[-1] == "Batch norm and SiLU follow each convolution."
    words = figure_with([nn.Conv2d(6, 7, 1), nn.Conv2d(7, 8, 1)]).words
    assert "1×1 conv, 4, batch norm, SiLU" in words
    assert not any("follow" in each for each in words)


class Seq2Seq(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.LSTM(4, 8, batch_first=True)
        self.decoder = nn.LSTM(6, 8, batch_first=True)

    def forward(self, source, target):
        return self.decoder(target, self.encoder(source)[1])[0]


def test_a_recurrent_decoder_stands_under_its_own_input():
    figure = Figure(fxsum.analyze(Seq2Seq(), (2, 9, 4), (2, 7, 6)))
    for name in "source, 9×4", "target, 7×6":
        assert [box.x for box in figure.graph[figure[name]]] == [figure[name].x]


def test_labels_rename_by_name_and_by_type():
    labels = {"Bottleneck": "Residual block", "fc": "Classifier", "x": "image"}
    words = Figure(zoo_report("resnet50"), labels=labels).words
    assert {"Residual block, 64", "Residual block, c", "Classifier", "image"} <= set(words)
    assert not any("Bottleneck" in each or "Linear" in each for each in words)
    with pytest.raises(fxsum.FxsumError, match="Bottleneck"):
        zoo_report("resnet50").diagram(style="paper", labels={"Botleneck": "Block"})


@pytest.mark.parametrize("style", ["paper", "detailed"])
def test_labels_stay_text(style):
    layers = [nn.Linear(4 + at, 5 + at) for at in range(len(AWKWARD_NAMES))]
    labels = {str(at): name for at, name in enumerate(AWKWARD_NAMES)}
    diagram = fxsum.analyze(nn.Sequential(*layers), (2, 4)).diagram(style=style, labels=labels)
    texts = ET.fromstring(diagram.pipe(format="svg")).itertext()
    assert {text.replace("\xa0", " ").replace("\u200b", "") for text in texts} >= {*AWKWARD_NAMES}


def test_dot_draws_a_saved_file_the_same(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")  # so that one version of Graphviz draws both

    def texts(svg):
        found = ET.fromstring(svg).iter("{http://www.w3.org/2000/svg}text")
        return [(text.text, text.get("x"), text.get("y")) for text in found]

    for suffix in "dot", "svg":
        translator().save(tmp_path / f"figure.{suffix}", style="paper")
    by_dot = pygraphviz.AGraph(tmp_path / "figure.dot").draw(format="svg", prog="dot")
    assert texts(by_dot) == texts((tmp_path / "figure.svg").read_bytes()) != []


@pytest.mark.skipif(not shutil.which("pdftotext"), reason="pdftotext is not on PATH")
def test_a_pdf_keeps_its_text(tmp_path):
    translator().save(tmp_path / "figure.pdf", style="paper")
    text = subprocess.check_output(["pdftotext", tmp_path / "figure.pdf", "-"], text=True)
    assert "Feed forward, 2048" in text


def test_a_saved_report_draws_without_torch(tmp_path):
    stack([16] * 3).save(tmp_path / "report.json")
    program = (
        "import sys, fxsum; sys.modules['torch'] = None;"
        "print(fxsum.load(sys.argv[1]).diagram(style='paper').source)"
    )
    source = subprocess.check_output([sys.executable, "-c", program, tmp_path / "report.json"])
    assert b"Feed forward, 16" in source


def test_the_command(tmp_path):
    stack([16] * 3).save(tmp_path / "report.json")
    flags = ["--style", "paper", "--labels", "head=Logits", "--labels", "embed=Stem"]
    assert main([str(tmp_path / "report.json"), *flags, "-o", str(tmp_path / "a.svg")]) == 0
    assert {"Logits", "Stem", "×3"} <= set(ET.parse(tmp_path / "a.svg").getroot().itertext())


def test_reports_with_little_to_draw():
    assert "ReLU" in Figure(fxsum.analyze(nn.ReLU(), (2, 3))).words
    assert "Partial" in Figure(failed_halfway()).words[-1]
    with pytest.raises(fxsum.FxsumError, match="with an input"):
        fxsum.analyze(nn.Linear(2, 2)).diagram(style="paper")


def test_an_input_that_is_named_like_a_cache_is_drawn():
    class Forecaster(nn.Linear):
        def forward(self, past_values):
            return super().forward(past_values)

    assert "Linear, 5" in Figure(fxsum.analyze(Forecaster(4, 5), (2, 4))).words


def test_a_model_that_makes_its_own_input():
    class Sampler(nn.Linear):
        def forward(self, count):
            return super().forward(torch.randn(count, 4))

    assert "Linear, 5" in Figure(fxsum.analyze(Sampler(4, 5), kwargs={"count": 2})).words


def test_a_model_beyond_a_page_says_what_it_leaves_out():
    model = nn.Sequential(*(nn.Linear(size, size + 1) for size in range(1, 201)))
    figure = Figure(fxsum.analyze(model, (1, 1)))
    figure.check_the_page()
    (hidden,) = (int(words.split()[0]) for words in figure.words if "more layers" in words)
    assert hidden + sum(words.startswith("Linear") for words in figure.words) == 200


class Wired(nn.Module):
    """Each step joins the last result with an earlier one, or runs a layer on either."""

    def __init__(self, steps):
        super().__init__()
        self.steps = steps
        self.layers = nn.ModuleList(nn.Conv2d(4, 4, 3, padding=1) for _ in steps)

    def forward(self, x):
        results = [x]
        for (kind, back), layer in zip(self.steps, self.layers, strict=True):
            last, earlier = results[-1], results[-1 - back % len(results)]
            if kind == "layer":
                results.append(layer(last))
            elif kind == "branch":
                results.append(last + layer(earlier))
            else:
                results.append(last * earlier.sigmoid() if kind == "gate" else last + earlier)
        return results[-1]


STEPS = st.tuples(st.sampled_from(["layer", "branch", "gate", "skip"]), st.integers(0, 5))


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.lists(STEPS, min_size=1, max_size=12), st.integers(1, 3), st.sampled_from(["down", "up"]))
def test_any_wiring_fits_the_page_and_stays_connected(steps, repeats, direction):
    model = nn.Sequential(*(Wired(steps) for _ in range(repeats)))
    figure = Figure(fxsum.analyze(model, (1, 4, 8, 8)), direction=direction)
    figure.check_the_page()
    for part in nx.weakly_connected_components(figure.graph):
        assert sum(not figure.graph.in_degree(box) for box in part) == 1
        assert sum(not figure.graph.out_degree(box) for box in part) == 1
