"""Matches the names in a quantisation config against a model's layers."""

from __future__ import annotations

import re
from collections.abc import Iterable
from importlib import import_module
from typing import Any

# Releases of transformers differ in these levels of a module's name.
_OPTIONAL_LEVELS = re.compile(r"(?<![^.])(language_)?model\.")
_ONE_EXPERT = re.compile(r"experts\\?\.[\d(\[]")


class Patterns:
    """Names, globs, and regular expressions that start with "re:"."""

    def __init__(self, patterns: Iterable[str]) -> None:
        given = list(patterns)
        plain = {_OPTIONAL_LEVELS.sub("", text) for text in given if not text.startswith("re:")}
        self.tells_experts_apart = any(map(_ONE_EXPERT.search, given))
        self._regexes = [re.compile(text[3:]) for text in given if text.startswith("re:")]
        self._names = {text for text in plain if "*" not in text}
        globs = [
            re.escape(text).replace(r"\.\*", r"\.?\*").replace(r"\*", ".*")
            for text in plain - self._names
        ]
        self._globs = re.compile(rf"(^|\.)({'|'.join(globs)})(\.|$)") if globs else None

    def match(self, name: str) -> bool:
        """Whether a pattern names a module or one above it."""
        short = _OPTIONAL_LEVELS.sub("", name)
        parts = short.split(".") if self._names else []
        return (
            any(
                ".".join(parts[start:stop]) in self._names
                for stop in range(1, len(parts) + 1)
                for start in range(stop)
            )
            or bool(self._globs and self._globs.search(short))
            or any(regex.match(name) or regex.match(f"model.{short}") for regex in self._regexes)
        )


class CheckpointNames:
    """The names that a model's layers have in its checkpoints, as transformers renames them."""

    def __init__(self, model: Any) -> None:
        self._renamings: list[Any] = []
        self._stacked: list[Any] = []
        if hasattr(model, "base_model_prefix"):
            mapping = import_module("transformers.conversion_mapping").get_model_conversion_mapping
            for change in mapping(model, add_legacy=False)[::-1]:
                if type(change).__name__ != "WeightConverter":
                    self._renamings.append(change.reverse_transform())
                elif all("*" in source for source in change.source_patterns):
                    self._stacked.append(change)

    def of(self, name: str) -> set[str]:
        """Return a module's own name, and that in a checkpoint."""
        key = f"{name}.weight"
        for renaming in self._renamings:
            key = renaming.rename_source_key(key)[0]
        return {name, key.removesuffix(".weight")}

    def expert_layers(self, weight: str) -> list[str]:
        """Name the layers of one expert that a stacked weight holds, as ["w1", "w3"]."""
        leaf = weight.rpartition(".")[2]
        for change in self._stacked:
            if any(target.rstrip("$").endswith(leaf) for target in change.target_patterns):
                return [re.findall(r"\*\W+(\w+)", source)[0] for source in change.source_patterns]
        return ["gate_proj", "up_proj"] if leaf == "gate_up_proj" else [leaf]
