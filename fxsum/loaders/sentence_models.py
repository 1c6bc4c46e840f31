"""The modules that a sentence-transformers folder puts after its transformer."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from fxsum.errors import FxsumError
from fxsum.loaders.libraries import construct
from fxsum.loaders.repository import Repository, read_json


class Pooling(nn.Module):
    """Makes one vector of a sequence's, in each of some ways."""

    def __init__(self, modes: list[str]) -> None:
        super().__init__()
        self.modes = modes

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        weights, pooled = mask.unsqueeze(-1).to(tokens.dtype), []
        for mode in self.modes:
            if "mean" in mode:
                pooled.append((tokens * weights).sum(1) / weights.sum(1).clamp(min=1e-9))
            elif "max" in mode:
                pooled.append(tokens.masked_fill(weights == 0, -torch.inf).amax(1))
            else:
                pooled.append(tokens[:, 0 if "cls" in mode else -1])
        return torch.cat(pooled, 1)


class Normalize(nn.Module):
    def forward(self, vectors: Tensor) -> Tensor:
        return nn.functional.normalize(vectors, dim=-1)


class SentenceTransformer(nn.ModuleList):
    """A transformer, and the modules that make a sentence's embedding of its output."""

    def get_base_model(self) -> nn.Module:
        return self[0]

    def forward(self, input_ids: Tensor, attention_mask: Any = None, **kwargs: Any) -> Any:
        mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        first, *rest = self
        x = first(input_ids=input_ids, attention_mask=mask, **kwargs)[0]
        for module in rest:
            x = module(x, mask) if isinstance(module, Pooling) else module(x)
        return x


def _module(kind: str, config: dict[str, Any]) -> nn.Module:
    if kind == "Pooling":
        modes = config.get("pooling_mode") or [
            key for key, is_on in config.items() if key.startswith("pooling_mode_") and is_on
        ]
        return Pooling([modes] if isinstance(modes, str) else modes or ["mean"])
    if kind == "Dense":
        layer = nn.Linear(config["in_features"], config["out_features"], config.get("bias", True))
        activation = str(config.get("activation_function", "Tanh")).rpartition(".")[2]
        return nn.Sequential(layer, getattr(nn, activation)())
    if kind == "LayerNorm":
        return nn.LayerNorm(config["dimension"])
    return Normalize() if kind == "Normalize" else nn.Dropout(config.get("dropout", 0.2))


def with_further_modules(model: Any, listed: list[Any], repository: Repository) -> nn.Module:
    """Put the modules that modules.json lists after the first one, which is `model`."""

    def make() -> nn.Module:
        modules = []
        for entry in listed[1:]:
            kind = entry["type"].rpartition(".")[2]
            if kind not in ("Pooling", "Dense", "LayerNorm", "Normalize", "Dropout"):
                raise FxsumError(
                    f"{repository} has a {kind} module, which fxsum cannot build. For its "
                    "transformer alone, name its config.json."
                )
            path = repository.find(f"{entry['path']}/config.json") if kind != "Normalize" else None
            modules.append(_module(kind, read_json(path) if path else {}).to(model.dtype))
        return SentenceTransformer([model, *modules]).eval()

    return construct(make, f"{repository}/modules.json")
