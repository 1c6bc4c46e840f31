"""Small models with the shapes of structure that the views must fold and draw."""

import json
from functools import cache

import networkx as nx
import torch
from torch import nn
from torch.nn import functional as F

import fxsum
from tests.zoo import build

AWKWARD_NAMES = [
    "<script>window_hacked=1</script>",
    "<img src=x onerror=window_hacked=1>",
    'say "hi" | there',
    "[red]_&%$#{}~^",
    "=SUM(A1)",
    "层_слой",
    "back\\N&lt;slash\\",
    "*bold* `code` <!--",
]


class Block(nn.Module):
    def __init__(self, width=8, hidden=16):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, hidden)
        self.down = nn.Linear(hidden, width)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


def block_params(width=8, hidden=16):
    return 2 * width + 2 * width * hidden + hidden + width


class Stack(nn.Module):
    def __init__(self, blocks):
        super().__init__()
        self.embed = nn.Linear(4, 8)
        self.blocks = nn.ModuleList(blocks)
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        x = self.embed(x)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def stack(hiddens, **options):
    return fxsum.analyze(Stack([Block(8, hidden) for hidden in hiddens]), (2, 4), **options)


def awkwardly_named():
    model = nn.Sequential()
    for at, name in enumerate(AWKWARD_NAMES):
        model.add_module(name, nn.Linear(4 + at, 5 + at))
    return fxsum.analyze(model, (2, 4))


@cache
def zoo_report(name):
    model, args, kwargs = build(name)
    return fxsum.analyze(model, args=args, kwargs=kwargs)


def laid_out(diagram):
    """Graphviz's own reading of a diagram: a graph with each node's words, and the page's size."""
    layout = json.loads(diagram.pipe(format="json"))

    def words(element):
        texts = [step["text"] for step in element.get("_ldraw_", ()) if step["op"] == "T"]
        return " ".join(" ".join(texts).replace("\u200b", "").split())

    graph = nx.DiGraph(frames=[], caption=words(layout))
    for element in layout.get("objects", ()):
        if element["name"].startswith("cluster"):
            graph.graph["frames"].append(words(element))
        elif "fillcolor" in element:
            graph.add_node(element["_gvid"], words=words(element), fill=element["fillcolor"])
    for edge in layout.get("edges", ()):
        if edge["tail"] not in graph:  # an anchor of a wrapped diagram
            continue
        graph.add_edge(edge["tail"], edge["head"], words=words(edge), color=edge["color"])
    graph.graph["size"] = [float(each) for each in layout["bb"].split(",")[2:]]
    return graph


def boxes(graph, start):
    return [node for node, words in graph.nodes(data="words") if words.startswith(start)]


def failed_halfway():
    model = nn.Sequential(Block(), nn.Sequential(nn.Linear(8, 5), nn.Linear(6, 2)))
    try:
        fxsum.analyze(model, torch.zeros(2, 8))
    except fxsum.TraceError as error:
        return error.partial
    raise AssertionError("the model should have failed")
