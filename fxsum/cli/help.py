"""The text of --help: for a job, the flags that matter most, and the names of the others."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator
from itertools import groupby

from fxsum.cli.flags import FLAGS
from fxsum.cli.jobs import JOBS

_WIDTH, _COLUMN = 80, 22
_MODELS = """\
A MODEL is built without its weights, from:
  torchvision:resnet50, timm:convnext_tiny, diffusers:UNet2DModel,
  transformers:llama, hf:openai-community/gpt2 (only its config is fetched),
  models.py:Net, a folder, a .pt2 or .safetensors file, or a saved report.json"""


def _entry(term: str, text: str) -> str:
    """Wrap a text beside its term. No flag is broken at a hyphen."""
    start, indent = f"  {term}  ".ljust(_COLUMN), " " * _COLUMN
    return textwrap.fill(
        text, _WIDTH, initial_indent=start, subsequent_indent=indent, break_on_hyphens=False
    )


def _example(command: str) -> str:
    lines = textwrap.wrap(command, _WIDTH - 8, break_on_hyphens=False)
    return "  " + " \\\n      ".join(lines)


def _command(name: str) -> str:
    return "fxsum" if name == "summary" else f"fxsum {name}"


def _flag_lines(name: str, explains_all: bool) -> Iterator[str]:
    job = JOBS[name]
    keys = [key for key in FLAGS if key in job.flags or FLAGS[key].group == "other"]
    explained = keys if explains_all else job.explained
    for key in explained:
        flag = FLAGS[key]
        value = f"[{flag.word}]" if flag.word else flag.metavar
        term = f"{', '.join(flag.spellings(key))} {value}".rstrip()
        yield _entry(term, flag.help.replace("SUFFIXES", job.saves))
    if listed := [key for key in keys if key not in explained]:
        yield f"\nMore flags, which `{_command(name)} --help all` explains:"
    for group, members in groupby(listed, lambda key: FLAGS[key].group):
        yield _entry(group, " ".join(FLAGS[key].spellings(key)[-1] for key in members))


def help_of(name: str, explains_all: bool) -> str:
    """Return a job's help. That of "summary", which needs no name, also lists the other jobs."""
    shown = JOBS if name == "summary" else {name: JOBS[name]}
    usages = [f"  {f'{_command(key)} {it.arguments}':<30}{it.purpose}" for key, it in shown.items()]
    examples = [_example(f"{_command(name)} {example}") for example in JOBS[name].examples]
    heading = "usage (each job has a --help of its own):" if name == "summary" else "usage:"
    lines = [heading, *usages, "", _MODELS, "", "Flags:", *_flag_lines(name, explains_all)]
    status = "Exit status: 0; 1 if a budget or a check fails; 2 for bad input."
    return "\n".join([*lines, "", "Examples:", *examples, "", status])
