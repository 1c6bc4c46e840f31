"""A place that holds a model's config, and reading the json in it."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from fxsum.errors import FxsumError
from fxsum.loaders.headers import entries_in

PIPELINE_INDEX, ADAPTER_CONFIG = "model_index.json", "adapter_config.json"
CONFIG_FILES = ("config.json", PIPELINE_INDEX, ADAPTER_CONFIG)


class Repository(Protocol):
    """A folder on disk or on the Hugging Face Hub."""

    @property
    def location(self) -> str:
        """What `from_pretrained` would be given."""

    @property
    def revision(self) -> str | None: ...

    def find(self, filename: str) -> Path | None:
        """A local path of the file, or None if there is no such file."""

    def shapes_in(self, filename: str) -> dict[str, tuple[int, ...]]:
        """The shapes of the tensors in a safetensors file; none if there is no such file."""


@dataclass(frozen=True)
class Folder:
    location: str
    revision: None = None

    def __str__(self) -> str:
        return self.location

    def find(self, filename: str) -> Path | None:
        path = Path(self.location, filename)
        return path if path.is_file() else None

    def shapes_in(self, filename: str) -> dict[str, tuple[int, ...]]:
        path = self.find(filename)
        return {name: entry.shape for name, entry in entries_in(path).items()} if path else {}


def _special_float(found: dict[str, Any]) -> Any:
    """transformers writes infinity as {"__float__": "Infinity"}."""
    return float(found["__float__"]) if found.keys() == {"__float__"} else found


def read_json(path: Path, label: str = "", kind: type = dict) -> Any:
    """Read a json object or another `kind`, in UTF-8, -16 or -32."""
    label = label or str(path)
    try:
        found = json.loads(path.read_bytes(), object_hook=_special_float)
    except OSError as error:
        raise FxsumError(f"{label} cannot be read: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise FxsumError(f"{label} is not UTF-8 text. Save it as UTF-8.") from error
    except json.JSONDecodeError as error:
        if not error.doc.strip():
            raise FxsumError(f"{label} is empty.") from error
        raise FxsumError(
            f"{label} is not valid JSON: {error.msg.removesuffix(' at')} at line {error.lineno}, "
            f"column {error.colno}."
        ) from error
    except (ValueError, TypeError, RecursionError) as error:
        raise FxsumError(f"{label} is not valid JSON: {error}.") from error
    if not isinstance(found, kind):
        wanted = "a config is an object" if kind is dict else f"it should be a {kind.__name__}"
        raise FxsumError(f"{label} holds a JSON {type(found).__name__}; {wanted}.")
    return found
