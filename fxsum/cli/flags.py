"""The command's flags and help, and the mistakes that show without a model."""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

from fxsum import __version__
from fxsum.cli.budgets import BUDGETS
from fxsum.cli.values import chart_from, input_from, ratio_from, setting_from, whole_number_from
from fxsum.dag.measurements import SUMMED
from fxsum.errors import FxsumError, did_you_mean, flag_of
from fxsum.options import OPTIONS
from fxsum.studies import model_table
from fxsum.studies.room import as_room
from fxsum.views.options import COLUMNS, DIRECTIONS, MIN_WIDTH, STYLES

# A flag that was not given is None, and stands under the name of the option that it sets.
BUILD_OPTIONS = ("batch", "seq", "infer_inputs", "config")
ANALYSIS_OPTIONS = tuple(OPTIONS)
VIEW_OPTIONS = (
    "depth",
    "fold",
    "focus",
    "columns",
    "sort",
    "rounded",
    "width",
    "direction",
    "heat",
    "expand",
    "frames",
    "aspect",
    "style",
    "labels",
)

_USAGE = """fxsum MODEL [options]
       fxsum diff BEFORE AFTER [options]
       fxsum compare MODEL MODEL... [options]"""
_DESCRIPTION = """\
What is in a PyTorch model, what does it cost, will it fit, and how long will
it take? The model is built without its weights.

MODEL, BEFORE and AFTER are each one of:
  torchvision:resnet50      timm:convnext_tiny
  hf:openai-community/gpt2  fetches the config, never the weights
  transformers:llama        a model type, with its default config
  diffusers:UNet2DModel     a class, with its default config
  models.py:Net             a class, function or instance; also pkg.module:Net
  a folder or config.json, a .pt2 or .safetensors file, or a saved report.json

diff shows the totals' changes, then the modules added, removed and changed.
Its options apply to both models, and its budgets to AFTER.

compare shows a row for each model. Its options and budgets apply to all."""
_EPILOG = """\
examples:
  fxsum timm:convnext_tiny --batch 32 --train --optimizer adamw
  fxsum hf:openai-community/gpt2 --seq 1024 --dtype bf16 --largest-batch 24GiB
  fxsum models.py:Net -i 1x3x224x224 -o net.svg -o net.html
  fxsum models.py:Net -i 8,128:long --max-params 30M --max-memory 24GiB --strict
  fxsum diff torchvision:resnet18 torchvision:resnet34 --markdown
  fxsum compare torchvision:resnet50 timm:convnext_tiny --gpu a100 -o table.tex

exit status: 0; 1 over a budget, or inexact under --strict; 2 for bad input"""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        ending = "" if message.endswith((".", "?")) else "."
        raise FxsumError(message.removeprefix("argument ") + ending)


class _Update(argparse.Action):
    """Gathers the pairs of a repeated flag in a dict."""

    def __call__(self, parser: Any, given: argparse.Namespace, pair: Any, flag: Any = None) -> None:
        setattr(given, self.dest, (getattr(given, self.dest) or {}) | dict([pair]))


def chosen(given: argparse.Namespace, options: Sequence[str]) -> dict[str, Any]:
    """Those of some options that a flag has set."""
    return {name: value for name in options if (value := getattr(given, name)) is not None}


def _reader(read: Callable[[str], Any]) -> Callable[[str], Any]:
    """argparse puts the flag's name before the message of its own error, and of no other."""

    def convert(text: str) -> Any:
        try:
            return read(text)
        except FxsumError as error:
            raise argparse.ArgumentTypeError(str(error)) from error

    return convert


def _choice(choices: Sequence[str], text: str) -> str:
    word = text.strip().lower()
    if word not in choices:
        hint = did_you_mean(word, choices)
        raise FxsumError(f"{text!r} is unknown. Pass one of {', '.join(choices)}.{hint}")
    return word


def _label_from(text: str) -> tuple[str, str]:
    name, equals, label = (part.strip() for part in text.partition("="))
    if not (name and equals):
        raise FxsumError(f"{text!r} is not NAME=TEXT. Write it like 'Bottleneck=Residual block'.")
    return name, label


def _parser() -> _Parser:
    parser = _Parser(
        prog="fxsum",
        usage=_USAGE,
        description=_DESCRIPTION,
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        add_help=False,
        allow_abbrev=False,  # or a new flag could break somebody's script
    )
    parser.add_argument("names", nargs="*", help=argparse.SUPPRESS)
    group = parser.add_argument_group("the model and its inputs")

    def takes(
        flags: str, what: str, help: str, read: Callable[[str], Any] = str, **more: Any
    ) -> None:
        group.add_argument(*flags.split(), metavar=what, help=help, type=_reader(read), **more)

    def sets(option: str, value: object, help: str) -> None:
        group.add_argument(
            flag_of(option), dest=option, action="store_const", const=value, help=help
        )

    def least(number: int) -> Callable[[str], int]:
        return partial(whole_number_from, least=number)

    takes(
        "-i --input",
        "SHAPE",
        "one argument of forward, as [NAME=]SHAPE[:DTYPE]: 1x3x224x224, 8,128:long or "
        "mask=8x128:bool; repeat it for more",
        input_from,
        dest="inputs",
        action="append",
    )
    takes(
        "--arg",
        "NAME=VALUE",
        "a keyword argument of forward that is no tensor, as logits_to_keep=1; repeat it for more",
        setting_from,
        dest="arg",
        action="append",
    )
    takes("--batch", "N", "the batch size", least(1))
    takes("--seq", "N", "the number of tokens", least(1))
    sets("infer_inputs", False, "work out no inputs; without -i, count only the weights")
    takes(
        "--set",
        "KEY=VALUE",
        "a constructor argument or a value of the config; repeat it for more",
        setting_from,
        dest="config",
        action="append",
    )
    sets("trust_remote_code", True, "run the Python code that a repository brings")
    sets("unpickle", True, "open a pickled file, which can run any code")

    group = parser.add_argument_group("the analysis")
    for option, declared in OPTIONS.items():
        help, metavar = declared.help + ", with --train" * declared.needs_training, declared.metavar
        if metavar:
            takes(flag_of(option), metavar, help, least(0) if metavar == "N" else str)
        else:
            sets(option, declared.constant, help)
    takes(
        "--largest-batch",
        "SIZE",
        "report at the largest batch that fits in SIZE, such as 24GiB, or on a GPU, such as h100",
        as_room,
    )
    sets("fit", True, "with --gpu, list the least drastic options that make it fit")

    group = parser.add_argument_group("the output")
    takes(
        "-o --output",
        "PATH",
        "also save as json, csv, md, tex, txt, html, dot, svg, png or pdf (a diff: txt, md or "
        "json; compare: those, csv or tex); repeat it for more",
        dest="outputs",
        action="append",
    )
    takes(
        "--plot",
        "CHART=PATH",
        "save a chart of memory, the roofline or a column such as macs, as in memory=step.pdf; "
        "repeat it for more",
        chart_from,
        dest="plot",
        action="append",
    )
    sets("json", True, "print only json")
    sets("markdown", True, "print Markdown")
    sets("table", True, "print the operations in the order they ran")
    takes("--depth", "N", "open N levels of modules", least(0))
    takes(
        "--expand",
        "A,B",
        "open these modules, by name, pattern or type",
        lambda text: [name.strip() for name in text.split(",")],
    )
    sets("fold", False, "list every one of a run of alike blocks")
    takes("--focus", "MODULE", "show one module, by its qualified name")
    takes(
        "--columns",
        "A,B",
        f"any of {', '.join(COLUMNS)}; for compare, of {', '.join(model_table.COLUMNS)}",
        lambda text: text.split(","),
    )
    takes("--sort", "COLUMN", "put the costliest first", partial(_choice, SUMMED))
    sets("rounded", False, "print every digit")
    takes("--width", "N", "the most characters in a line", least(MIN_WIDTH))
    takes("--style", "STYLE", "of a diagram: detailed or paper", partial(_choice, STYLES))
    takes(
        "--labels",
        "NAME=TEXT",
        "rename a diagram's boxes, by a module's name, pattern or type; repeat it for more",
        _label_from,
        action=_Update,
    )
    takes("--direction", "WAY", "of a diagram: down, up or right", partial(_choice, DIRECTIONS))
    takes("--heat", "COLUMN", "colour a diagram by this cost", partial(_choice, SUMMED))
    sets("frames", False, "draw frames only around repeats")
    takes("--aspect", "W:H", "wrap a diagram to a page of this shape, such as 3:2", ratio_from)

    group = parser.add_argument_group("budgets")
    for option, budget in BUDGETS.items():
        takes(flag_of(option), budget.metavar, budget.help, budget.read)
    sets("strict", True, "fail if the report is not exact")

    group = parser.add_argument_group("other")
    sets("debug", True, "show tracebacks, and the libraries' warnings and logs")
    group.add_argument("--version", action="store_true", help="print the version")
    group.add_argument("-h", "--help", action="store_true", help="print this help")
    return parser


def parsed(argv: Sequence[str]) -> argparse.Namespace | str:
    """The flags' values, or the text that --help or --version asks for."""
    if isinstance(argv, str):
        raise FxsumError("main takes a list of arguments, as in main(['torchvision:resnet50']).")
    parser = _parser()
    words = [os.fspath(word) for word in argv]
    end = words.index("--") if "--" in words else len(words)  # intermixed parsing loses the mark
    given, unknown = parser.parse_known_intermixed_args(words[:end])
    given.names = [*(given.names or ()), *words[end + 1 :]]
    if given.help:
        return parser.format_help().rstrip()
    if given.version:
        return f"fxsum {__version__}"
    if unknown:
        flag = unknown[0].partition("=")[0]
        known = [word.strip(",") for word in parser.format_help().split() if word[:2] == "--"]
        longer = [name for name in known if name.startswith(flag)]
        hint = did_you_mean(longer[0] if longer else flag, set(longer or known))
        raise FxsumError(f"There is no flag {flag}.{hint or ' fxsum --help lists them.'}")
    first, *rest = given.names or [""]
    is_job = first == "diff" or (first == "compare" and (rest or not os.path.exists(first)))
    given.job, given.names = (first, rest) if is_job else ("", given.names)
    _check_names(given)
    _read_columns(given)
    _check_combinations(given)
    return given


def _read_columns(given: argparse.Namespace) -> None:
    """Check --columns, whose choices depend on the job."""
    known = model_table.COLUMNS if given.job == "compare" else COLUMNS
    try:
        given.columns = given.columns and [_choice(known, column) for column in given.columns]
    except FxsumError as error:
        raise FxsumError(f"--columns: {error}") from error


def _check_names(given: argparse.Namespace) -> None:
    names, wanted = given.names, 2 if given.job == "diff" else 1
    if len(names) < wanted:
        example = f"{given.job} torchvision:resnet18 " * bool(given.job) + "torchvision:resnet50"
        raise FxsumError(
            f"Name {'two models or saved reports' if given.job else 'a model'}, as in: "
            f"fxsum {example}. For more, run: fxsum --help"
        )
    if given.job != "compare" and (extra := names[wanted:]):
        raise FxsumError(
            f"{extra[0]!r} is one argument too many. Quote a path or a shape that has spaces, and "
            "repeat -i, -o or --set for each value."
            + ("" if given.job else " To compare two models, run: fxsum diff BEFORE AFTER")
        )


def _check_combinations(given: argparse.Namespace) -> None:
    for rivals in (
        ("json", "markdown", "table"),
        ("batch", "largest_batch"),
        ("fit", "largest_batch"),
    ):
        if len(found := chosen(given, rivals)) > 1:
            raise FxsumError(f"{' and '.join(map(flag_of, found))} clash. Pass only one of them.")
    if given.job:
        for option in chosen(given, ("table", "largest_batch", "fit", "plot")):
            raise FxsumError(f"{flag_of(option)} is for one model. Pass it without {given.job}.")
    if given.fit and not given.gpu:
        raise FxsumError("--fit needs a GPU. Pass one such as --gpu h100.")
    names = [typed.name for typed in given.inputs or () if typed.name]
    names += [name for name, _ in given.arg or ()]
    for name in names:
        if names.count(name) > 1:
            raise FxsumError(f"-i gives {name} twice. Pass each named input once, by -i or --arg.")
