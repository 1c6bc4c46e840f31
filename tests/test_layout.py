"""Imports go only downward and form no cycle, and torch's private names stay in one file."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import networkx as nx

import fxsum

PACKAGE = Path(fxsum.__file__).parent
LAYERS = [
    "errors _torch",
    "_utils spec plans",
    "dag",
    "hardware",
    "simulate",
    "fake",
    "model shape_prop",
    "what_if",
    "tracing",
    "costs memory rewrites checks",
    "assembly",
    "views",
    "report pipeline api",
    "studies loaders measure",
    "cli compat __main__ __init__",
]
LAYER_OF = {name: number for number, names in enumerate(LAYERS) for name in names.split()}
TREES = {path: ast.parse(path.read_text("utf-8")) for path in PACKAGE.rglob("*.py")}


def imports(node):
    """Dotted names, leaving out those imported for annotations only."""
    if isinstance(node, ast.If) and "TYPE_CHECKING" in ast.unparse(node.test):
        return
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    for child in ast.iter_child_nodes(node):
        yield from imports(child)


def test_imports_go_downward():
    upward = []
    for path, tree in TREES.items():
        top = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for name in imports(tree):
            package, part, *_ = *name.split("."), "__init__"
            if package == "torch" and top in ("views", "dag", "hardware", "simulate"):
                upward.append((path.name, name))
            if package == "fxsum" and part != "__version__" and LAYER_OF[part] > LAYER_OF[top]:
                upward.append((path.name, name))
    assert not upward


def module_name(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(
        ".__init__"
    )


def test_no_files_or_folders_import_each_other():
    paths = {module_name(path): path for path in PACKAGE.rglob("*.py")}
    files, folders = nx.DiGraph(), nx.DiGraph()
    for module, path in paths.items():
        for name in imports(TREES[path]):
            imported = name if name in paths else name.rpartition(".")[0]
            if imported in paths and "fxsum" not in (module, imported):
                files.add_edge(module, imported)
                folders.add_edge(module.split(".")[1], imported.split(".")[1])
    assert files.number_of_edges() > 500
    for graph in files, folders:
        assert [group for group in nx.strongly_connected_components(graph) if len(group) > 1] == []


def test_folders_stay_small():
    for folder in {path.parent for path in PACKAGE.rglob("*.py")}:
        files = [path for path in folder.iterdir() if path.is_file()]
        assert len(files) <= (11 if folder == PACKAGE else 16), folder


def test_private_torch_names_are_in_one_file():
    private = re.compile(r"(torch|nn|fx|Tensor)(\.\w+)*\._[a-zA-Z]")

    def names_in(tree):
        attributes = (node for node in ast.walk(tree) if isinstance(node, ast.Attribute))
        return [ast.unparse(node) for node in attributes if node.attr[0] == "_"] + [*imports(tree)]

    users = {path.name for path, tree in TREES.items() if any(map(private.match, names_in(tree)))}
    assert users == {"_torch.py"}


def test_no_module_shadows_a_public_name():
    assert not set(fxsum.__all__) & {path.stem for path in PACKAGE.iterdir()}


def test_a_convolutional_net_needs_no_slow_import():
    program = """
import sys, fxsum
assert "torch" not in sys.modules
from torch import nn
with fxsum.empty_weights():
    layers = nn.Conv2d(3, 512, 7), nn.BatchNorm2d(512), nn.ReLU(), nn.MaxPool2d(2)
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000))
fxsum.summary(model, (1, 3, 32, 32))
assert not {"torch._dynamo", "sympy"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True, capture_output=True)
