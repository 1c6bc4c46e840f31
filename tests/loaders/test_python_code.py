"""A class, a function or an instance in the user's own files."""

import importlib
import sys

import pytest

import fxsum
from fxsum import FxsumError, Spec

MODELS = """
from dataclasses import dataclass
import torch
from torch import nn
from sizes import WIDTH

@dataclass
class Options:
    width: "int" = WIDTH

class Net(nn.Linear):
    def __init__(self, width=WIDTH):
        super().__init__(width, 2)
    def encode(self, x):
        return self(x)

class Needy(nn.Linear):
    def __init__(self, width):
        super().__init__(width, 2)

class Stated(Net):
    example_input_array = torch.ones(5, WIDTH)

def make(width=WIDTH):
    return Net(width)

def square(x):
    return x @ x

def nothing():
    pass

net = Net()
huge = nn.Linear(10**6, 10**6)

if __name__ == "__main__":
    raise SystemExit("ran as a script")
"""


def write(folder, width=4):
    folder.mkdir(exist_ok=True)
    (folder / "sizes.py").write_text(f"WIDTH = {width}")
    (folder / "my_models.py").write_text(MODELS, encoding="utf-8-sig", newline="\r\n")
    return folder / "my_models.py"


@pytest.fixture
def file(tmp_path):
    return write(tmp_path / "my project")


def analyzed(name, **options):
    model, args, kwargs = fxsum.build(name, **options)
    return fxsum.analyze(model, args=args, kwargs=kwargs)


@pytest.mark.parametrize("name", ["Net", "make", "net", "net.encode"])
def test_a_class_a_function_or_an_instance(file, name):
    report = analyzed(f"{file}:{name}", args=[(3, 4)])
    assert (report.params, report.macs) == (4 * 2 + 2, 3 * 4 * 2)


def test_with_no_input_only_parameters_are_counted(file):
    report = analyzed(f"{file}:huge")
    assert (report.params, report.macs) == (10**12 + 10**6, None)


def test_constructor_arguments_a_plain_function_and_stated_inputs(file):
    assert analyzed(f"{file}:Needy", config={"width": 7}).params == 7 * 2 + 2
    assert analyzed(f"{file}:square", args=[(3, 3)]).macs == 27
    assert analyzed(f"{file}:Stated", batch=6).macs == 6 * 4 * 2


def test_batch_and_seq_resize_given_tokens(file):
    built = fxsum.build(f"{file}:Net", kwargs={"input": Spec((1, 8), "long")}, batch=2, seq=5)
    assert built.kwargs == {"input": Spec((2, 5), "long")}


@pytest.mark.skipif(sys.platform == "win32", reason="every absolute path has one there")
def test_a_colon_in_the_path_as_after_a_drive_letter(tmp_path, monkeypatch):
    write(tmp_path / "C:")
    monkeypatch.chdir(tmp_path)
    assert analyzed("C:/my_models.py:Net").params == 10


def test_two_versions_of_a_project_do_not_mix_and_leave_nothing_behind(tmp_path):
    path, old, new = list(sys.path), write(tmp_path / "old"), write(tmp_path / "new", width=9)
    assert [analyzed(f"{each}:Net").params for each in (old, new)] == [10, 20]
    assert sys.path == path
    assert not {"sizes", "my_models"} & sys.modules.keys()
    assert not list(tmp_path.rglob("__pycache__"))


def test_a_package_by_path_or_by_name(tmp_path, monkeypatch):
    package = tmp_path / "my_package"
    package.mkdir()
    (package / "__init__.py").write_text("")
    (package / "parts.py").write_text("from torch.nn import Linear")
    (package / "zoo.py").write_text("from .parts import Linear\nnet = Linear(3, 3)")
    assert analyzed(package / "zoo.py").params == 12
    monkeypatch.chdir(tmp_path)
    assert analyzed("my_package.zoo:net").params == 12
    monkeypatch.syspath_prepend(tmp_path)
    assert not importlib.import_module("my_package.zoo").net.weight.is_meta


def test_an_installed_module():
    assert analyzed("torch.nn:Linear", config={"in_features": 3, "out_features": 5}).params == 20


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        (":Nett", {}, "Did you mean 'Net'"),
        ("", {}, "Its models are: Net, Needy, Stated, net, huge"),
        (":Needy", {}, "needs width.*--set width="),
        (":Net", {"config": {"widht": 3}}, "Did you mean 'width'"),
        (":Net", {"config": {"width": "x"}}, "cannot be built: TypeError"),
        (":net", {"config": {"width": 3}}, "already built"),
        (":Net", {"batch": 2}, "does not state its inputs"),
        (":square", {}, "needs x"),
        (":nothing", {}, "returned a NoneType"),
        (":WIDTH", {}, "not a model"),
    ],
)
def test_a_wrong_name_says_what_would_do(file, name, options, message):
    with pytest.raises(FxsumError, match=message):
        fxsum.build(f"{file}{name}", **options)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("def f(:", "SyntaxError.*line 1"),
        ("import not_installed", "No module named 'not_installed'"),
        ("raise SystemExit(3)", "SystemExit: 3"),
        ("x = 1\ny = 1 / 0", r"ZeroDivisionError.*broken\.py:2"),
    ],
)
def test_a_file_that_fails_on_import(tmp_path, code, message):
    (tmp_path / "broken.py").write_text(code)
    with pytest.raises(FxsumError, match=f"failed on import: .*{message}"):
        fxsum.build(f"{tmp_path / 'broken.py'}:Net")


def test_other_tools_spellings_are_taken_or_corrected(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "nets").mkdir()
    (tmp_path / "nets" / "tiny.py").write_text("from torch.nn import PReLU as Net")
    for name in ("nets/tiny.py::Net", "nets/tiny.py:Net()"):
        assert type(fxsum.build(name).model).__name__ == "PReLU"
    for name in ("nets.tiny.Net", "nets/tiny:Net", "nets/tiny.py.Net"):
        with pytest.raises(FxsumError, match=r"Did you mean 'nets.tiny\.py:Net'\?$"):
            fxsum.build(name)
