"""Reads the command line, and finds the mistakes that show without a model."""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NoReturn

from fxsum import __version__
from fxsum.cli.flags import FLAGS, Flag, choice_from, chosen
from fxsum.cli.help import help_of
from fxsum.cli.jobs import JOBS
from fxsum.errors import FxsumError, did_you_mean, flag_of
from fxsum.studies import model_table
from fxsum.views.options import COLUMNS

_FOR_ANY_JOB = ("debug", "version", "help")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        ending = "" if message.endswith((".", "?")) else "."
        raise FxsumError(message.removeprefix("argument ") + ending)


def _reader(read: Callable[[str], Any]) -> Callable[[str], Any]:
    """argparse puts the flag's name before the message of its own error, and of no other."""

    def convert(text: str) -> Any:
        try:
            return read(text)
        except FxsumError as error:
            raise argparse.ArgumentTypeError(str(error)) from error

    return convert


def _word_or_constant(flag: Flag, text: str) -> object:
    return choice_from([flag.word], text) if text else flag.constant


def _with_empty_values(words: Sequence[str]) -> list[str]:
    """Mark each flag whose optional word is left out, or argparse would take the model's name."""
    optional = {flag_of(key): flag.word for key, flag in FLAGS.items() if flag.word}
    return [
        f"{word}=" if word in optional and following.lower() != optional[word] else word
        for word, following in pairwise([*words, ""])
    ]


def _parser() -> _Parser:
    # With abbreviations, a new flag could break somebody's script.
    parser = _Parser(prog="fxsum", add_help=False, allow_abbrev=False)
    parser.add_argument("names", nargs="*")
    for key, flag in FLAGS.items():
        how: dict[str, Any] = {"action": "store_const", "const": flag.constant}
        if flag.metavar:
            how = {"type": _reader(flag.read), "action": "append" if flag.repeats else "store"}
        elif flag.word:
            how = {"type": _reader(partial(_word_or_constant, flag))}
        parser.add_argument(*flag.spellings(key), dest=key, **how)
    return parser


def _job_of(names: list[str]) -> tuple[str, list[str]]:
    """Split off a job's name. A file of that name, given alone, is a model."""
    first, *rest = names or [""]
    is_job = first in JOBS and (rest or first == "diff" or not os.path.exists(first))
    return (first, rest) if is_job else ("summary", names)


def parsed(argv: Sequence[str]) -> argparse.Namespace | str:
    """Return the flags' values, or the text that --help or --version asks for."""
    if isinstance(argv, str):
        raise FxsumError("main takes a list of arguments, as in main(['torchvision:resnet50']).")
    words = [os.fspath(word) for word in argv]
    end = words.index("--") if "--" in words else len(words)  # intermixed parsing loses the mark
    given, unknown = _parser().parse_known_intermixed_args(_with_empty_values(words[:end]))
    given.job, given.names = _job_of([*(given.names or ()), *words[end + 1 :]])
    if given.help:
        return help_of(given.job, explains_all=given.names == ["all"])
    if given.version:
        return f"fxsum {__version__}"
    if unknown:
        typed = unknown[0].partition("=")[0]
        known = [flag.spellings(key)[-1] for key, flag in FLAGS.items()]
        longer = [name for name in known if name.startswith(typed)]
        hint = did_you_mean(longer[0] if longer else typed, longer or known)
        raise FxsumError(f"There is no flag {typed}.{hint or ' fxsum --help lists them.'}")
    _check_names(given.job, given.names)
    _check_combinations(given)
    _read_columns(given)
    given.labels = given.labels and dict(given.labels)
    return given


def _read_columns(given: argparse.Namespace) -> None:
    """Check --columns, whose choices depend on the job."""
    known = model_table.COLUMNS if given.job == "compare" else COLUMNS
    try:
        given.columns = given.columns and [choice_from(known, column) for column in given.columns]
    except FxsumError as error:
        raise FxsumError(f"--columns: {error}") from error


def _check_names(name: str, names: list[str]) -> None:
    job = JOBS[name]
    command = "fxsum" if name == "summary" else f"fxsum {name}"
    if len(names) < (job.models or 1):
        wanted = "a model" if job.models == 1 else "two models or saved reports"
        example = "torchvision:resnet50" if name == "summary" else job.examples[0]
        raise FxsumError(
            f"Name {wanted}, as in: {command} {example}. For more, run: {command} --help"
        )
    if name == "summary" and names[1:] and (hint := did_you_mean(names[0], list(JOBS)[1:])):
        raise FxsumError(f"There is no job {names[0]!r}.{hint}")
    if job.models and (extra := names[job.models :]):
        raise FxsumError(
            f"{extra[0]!r} is one argument too many. Quote a path or a shape that has spaces, and "
            "repeat a flag such as -i, -o or --set for each value."
            + (" To compare two models, run: fxsum diff BEFORE AFTER" if name == "summary" else "")
        )


def _check_flags_of_job(given: argparse.Namespace) -> None:
    taken = (*JOBS[given.job].flags, *_FOR_ANY_JOB)
    for key in chosen(given, [key for key in FLAGS if key not in taken]):
        takers = [name for name, job in JOBS.items() if key in job.flags]
        listed = ", ".join(f"fxsum {'MODEL' if name == 'summary' else name}" for name in takers)
        raise FxsumError(f"{FLAGS[key].spellings(key)[-1]} is only for {listed}. Leave it out.")


def _check_combinations(given: argparse.Namespace) -> None:
    for rivals in (
        ("json", "markdown", "table"),
        ("batch", "largest_batch"),
        ("fit", "largest_batch"),
    ):
        if len(found := chosen(given, rivals)) > 1:
            raise FxsumError(f"{' and '.join(map(flag_of, found))} clash. Pass only one of them.")
    _check_flags_of_job(given)
    if given.fit and not given.gpu:
        raise FxsumError("--fit needs a GPU. Pass one such as --gpu h100.")
    names = [typed.name for typed in given.inputs or () if typed.name]
    names += [name for name, _ in given.arg or ()]
    for name in names:
        if names.count(name) > 1:
            raise FxsumError(f"-i gives {name} twice. Pass each named input once, by -i or --arg.")
