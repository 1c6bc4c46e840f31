"""Finds how a checkpoint is quantised, in whichever file or key it says so."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from fxsum.loaders.repository import Repository, read_json
from fxsum.what_if.quantisation.recipes import stated_in

# The files that quantisers write beside a config, and the method that each stands for.
_FILES = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}
KEYS = ("quantization_config", "compression_config", "quantization")


def quantisation_of(saved: Mapping[str, Any], repository: Repository | None) -> Any:
    """Return a config's quantisation, or a nested one's, or else that in a file beside it."""
    inner = [saved.get("text_config"), *(saved[key] for key in saved if key.endswith("_config"))]
    tables = [table for table in (saved, *inner) if isinstance(table, Mapping)]
    if found := next(filter(None, map(stated_in, tables)), None):
        return found
    for filename, method in _FILES.items():
        if repository is not None and (path := repository.find(filename)):
            beside = read_json(path, f"{repository}/{filename}")
            inside = beside.get("quantization")
            return {"quant_method": method} | (inside if isinstance(inside, dict) else beside)
    return None
