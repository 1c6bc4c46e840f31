"""Every flag of the command, under the name of the option that it sets."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from fxsum._utils.units import parse_count
from fxsum.cli.budgets import BUDGETS, FIGURES, Growth
from fxsum.cli.values import (
    chart_from,
    input_from,
    number_from,
    ratio_from,
    seconds_from,
    setting_from,
    whole_number_from,
)
from fxsum.dag.measurements import SUMMED
from fxsum.dag.records import MISTAKES, REMARKS, WASTE
from fxsum.errors import FxsumError, did_you_mean, flag_of
from fxsum.plans.options import GROUPS, OPTIONS
from fxsum.studies import model_table
from fxsum.studies.room import as_room
from fxsum.views.options import COLUMNS, DIRECTIONS, MIN_WIDTH, STYLES


class Flag(NamedTuple):
    help: str
    metavar: str = ""  # it takes a value of this name, and `read` reads that
    read: Callable[[str], Any] = str
    constant: object = True  # or else it sets this
    repeats: bool = False
    spelt: str = ""  # if not as its option is
    group: str = ""
    word: str = ""  # which may follow a flag that takes no value, and is then its value

    def spellings(self, option: str) -> list[str]:
        return self.spelt.split() or [flag_of(option)]


def chosen(given: argparse.Namespace, options: Sequence[str]) -> dict[str, Any]:
    """Return those of some options that a flag has set. The others are None."""
    return {name: value for name in options if (value := getattr(given, name)) is not None}


def choice_from(choices: Sequence[str], text: str) -> str:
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


def _price_from(text: str) -> float:
    try:
        return float(text.strip().strip("$€£"))
    except ValueError:
        raise FxsumError(f"{text!r} is not a price. Write it like 2.50.") from None


def _least(number: int) -> Callable[[str], int]:
    return partial(whole_number_from, least=number)


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def _group(name: str, **flags: Flag) -> dict[str, Flag]:
    return {option: flag._replace(group=flag.group or name) for option, flag in flags.items()}


_MODEL = _group(
    "model and inputs",
    inputs=Flag(
        "an argument of forward, as 1x3x224x224 or mask=8x128:bool; repeatable",
        "SHAPE", input_from, repeats=True, spelt="-i --input",
    ),
    arg=Flag(
        "a keyword argument of forward that is no tensor, as logits_to_keep=1; repeatable",
        "NAME=VALUE", setting_from, repeats=True,
    ),
    batch=Flag("the batch size", "N", _least(1)),
    seq=Flag("the number of tokens, such as 4096 or 4k", "N", _least(1)),
    infer_inputs=Flag("work out no inputs; without -i, count only the weights", constant=False),
    config=Flag(
        "a constructor argument or a value of the config; repeatable",
        "KEY=VALUE", setting_from, repeats=True,
    ),
    trust_remote_code=Flag("run the Python code that a repository brings"),
    unpickle=Flag("open a pickled file, which can run any code"),
)  # fmt: skip
_OPTIONS = {
    name: Flag(
        f"{option.help}; with --train" if option.needs_training else option.help,
        option.metavar,
        _least(0) if option.metavar == "N" else str,
        option.constant,
        group=option.group,
        word=option.word,
    )
    for name, option in sorted(OPTIONS.items(), key=lambda item: GROUPS.index(item[1].group))
}
_SEARCHES = _group(
    "searches",
    largest_batch=Flag(
        "report at the largest batch that fits in SIZE, such as 24GiB, or on a GPU", "SIZE", as_room
    ),
    fit=Flag("with --gpu, list the least drastic flags that make it fit"),
)
_CLUSTER = _group(
    "the run",
    gpus=Flag("the number of GPUs", "N", _least(1)),
    global_batch=Flag("the sequences in one step", "N", _least(1)),
    tokens=Flag("the tokens to train on, such as 15T", "N", parse_count),
    price=Flag("of a GPU for an hour, for the cost", "PRICE", _price_from),
)
_EDITING = _group(
    "while you edit",
    ignore=Flag(
        "pass over the notes or the advice of a code; repeatable",
        "CODE", partial(choice_from, (*MISTAKES, *REMARKS, *WASTE)), repeats=True,
    ),
    watch=Flag("run again whenever the model's file changes"),
)  # fmt: skip
_ENGINE = _group(
    "serving",
    cache_dtype=Flag("keep keys and values in fp8", "DTYPE"),
    memory_utilization=Flag("the engine's share of a GPU's memory; 0.9", "SHARE", number_from),
    max_batched_tokens=Flag("the most tokens in one step", "N", _least(1)),
    max_sequences=Flag("the most requests in one step", "N", _least(1)),
    max_ttft=Flag("rank layouts within this time to the first token, as 2s", "TIME", seconds_from),
    max_tpot=Flag("and within this time for each further one, as 50ms", "TIME", seconds_from),
)
_PRINTING = _group(
    "output",
    outputs=Flag(
        "also save it, as SUFFIXES; repeatable",
        "PATH", repeats=True, spelt="-o --output",
    ),
    json=Flag("print only json"),
    markdown=Flag("print Markdown"),
)  # fmt: skip
_MORE_OUTPUT = _group(
    "output",
    plot=Flag(
        "save a chart of memory, roofline, pipeline or a column, as in memory=step.pdf; repeatable",
        "CHART=PATH", chart_from, repeats=True,
    ),
    table=Flag("print the operations in the order they ran"),
)  # fmt: skip
_VIEWS = _group(
    "views",
    depth=Flag("open N levels of modules", "N", _least(0)),
    expand=Flag("open these modules, by name, pattern or type", "A,B", _names),
    fold=Flag("list every one of a run of alike blocks", constant=False),
    focus=Flag("show one module, by its qualified name", "MODULE"),
    columns=Flag(
        f"any of {', '.join(COLUMNS)}; for compare, of {', '.join(model_table.COLUMNS)}",
        "A,B", _names,
    ),
    sort=Flag("put the costliest first", "COLUMN", partial(choice_from, SUMMED)),
    rounded=Flag("print every digit", constant=False),
    width=Flag("the most characters in a line", "N", _least(MIN_WIDTH)),
) | _group(
    "diagrams",
    style=Flag("detailed, or paper for a figure to print", "STYLE", partial(choice_from, STYLES)),
    labels=Flag(
        "rename boxes, by a module's name, pattern or type; repeatable",
        "NAME=TEXT", _label_from, repeats=True,
    ),
    direction=Flag("of a diagram: down, up or right", "WAY", partial(choice_from, DIRECTIONS)),
    heat=Flag("colour a diagram by this cost", "COLUMN", partial(choice_from, SUMMED)),
    frames=Flag("draw frames only around repeats", constant=False),
    aspect=Flag("wrap a diagram to a page of this shape, such as 3:2", "W:H", ratio_from),
)  # fmt: skip
_BUDGETS = _group(
    "budgets",
    **{name: Flag(budget.help, budget.metavar, budget.read) for name, budget in BUDGETS.items()},
    strict=Flag("fail if the report is not exact"),
)
_GROWTH = _group(
    "budgets",
    max_growth=Flag(
        f"the most that a figure may grow, as in memory=5%: {', '.join(FIGURES)}; repeatable",
        "LIMIT", Growth.read, repeats=True,
    ),
)  # fmt: skip
_OTHERS = _group(
    "other",
    debug=Flag("show tracebacks, and the libraries' warnings and logs"),
    version=Flag("print the version"),
    help=Flag("print this help", spelt="-h --help"),
)

# In the order of the help.
FLAGS = (
    _MODEL
    | _OPTIONS
    | _SEARCHES
    | _CLUSTER
    | _EDITING
    | _ENGINE
    | _PRINTING
    | _MORE_OUTPUT
    | _VIEWS
    | _BUDGETS
    | _GROWTH
    | _OTHERS
)
MODEL_FLAGS, OPTION_FLAGS, PRINT_FLAGS = tuple(_MODEL), tuple(_OPTIONS), tuple(_PRINTING)
VIEW_OPTIONS, BUDGET_FLAGS, ENGINE_FLAGS = tuple(_VIEWS), tuple(_BUDGETS), tuple(_ENGINE)
