"""Reads a config's `quantization_config`: which layers are stored in which format."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fxsum.errors import FxsumError
from fxsum.what_if.formats import FORMATS, WHOLE, Format, four_bit

Config = Mapping[str, Any]
# Checkpoints and transformers' classes differ in these levels of a module's name.
_OPTIONAL_LEVELS = re.compile(r"(?<![^.])(language_)?model\.")
_SKIP_LISTS = ("modules_to_not_convert", "llm_int8_skip_modules", "ignored_layers", "ignore")


@dataclass(frozen=True)
class Recipe:
    """A layer gets the format of the first rule whose patterns name it. None leaves it alone."""

    rules: Sequence[tuple[Sequence[str], Format | None]]
    has_head: bool = False
    is_decoder_only: bool = False  # other towers and all that is outside the blocks are left alone
    prefers_experts: bool = False  # a model that has experts gets nothing else quantised

    def format_of(self, name: str) -> Format | None:
        return next((format for patterns, format in self.rules if _names(patterns, name)), None)


def _names(patterns: Iterable[str], name: str) -> bool:
    """Whether a pattern names a module or one above it. One that starts with "re:" is a regex."""
    short = _OPTIONAL_LEVELS.sub("", name)
    for pattern in patterns:
        if pattern.startswith("re:"):
            if re.match(pattern[3:], name) or re.match(pattern[3:], f"model.{short}"):
                return True
            continue
        parts = _OPTIONAL_LEVELS.sub("", pattern).replace(".*", ".?*").split("*")
        glob = ".*".join(re.escape(part).replace(r"\.\?", r"\.?") for part in parts)
        if re.search(rf"(^|\.){glob}(\.|$)", short):
            return True
    return False


def _number(config: Config, *keys: str, default: int) -> int:
    key = next((key for key in keys if config.get(key) is not None), None)
    value = default if key is None else config[key]
    is_bits = "bit" in keys[0]
    if type(value) is not int or not (1 <= value <= 16 if is_bits else value > 0 or value == -1):
        raise ValueError(f"its {key} is {value!r}")
    return WHOLE if value == -1 else value


def _grouped(config: Config) -> Format:
    bits = _number(config, "bits", "w_bit", default=4)
    group = _number(config, "group_size", "q_group_size", default=128)
    return Format(f"int{bits}", bits, (1, group), 2, has_zeros=True)


def _awq(config: Config) -> Recipe:
    return Recipe([(["*"], _grouped(config))])


def _gptq(config: Config) -> Recipe:
    def format_of(config: Config) -> Format:
        return replace(_grouped(config), has_group_index=True)

    rules: list[tuple[Sequence[str], Format | None]] = [
        (
            [f"re:{key.removeprefix('+:').removeprefix('-:')}"],
            None if key[0] == "-" else format_of({**config, **changes}),
        )
        for key, changes in (config.get("dynamic") or {}).items()
    ]
    listed = [name for names in config.get("modules_in_block_to_quantize") or () for name in names]
    rules.append((listed or ["*"], format_of(config)))
    return Recipe(rules, has_head=bool(config.get("lm_head")), is_decoder_only=True)


def _block(sides: Any) -> tuple[int, int]:
    rows, columns = (_number({"block size": side}, "block size", default=0) for side in sides)
    return rows, columns


def _fp8(config: Config) -> Recipe:
    block = _block(config.get("weight_block_size") or (-1, -1))
    experts = FORMATS["mxfp4"] if config.get("expert_dtype") == "fp4" else None
    return Recipe(
        [(["experts"] if experts else [], experts), (["*"], replace(FORMATS["fp8"], block=block))]
    )


def _bitsandbytes(config: Config) -> Recipe:
    if config.get("load_in_8bit") or config.get("_load_in_8bit"):
        return Recipe([(["*"], FORMATS["int8"])])
    name, is_nested = config.get("bnb_4bit_quant_type"), config.get("bnb_4bit_use_double_quant")
    return Recipe([(["*"], four_bit(str(name or "fp4"), bool(is_nested)))])


def _compressed(weights: Config, packing: str) -> Format:
    bits, strategy = _number(weights, "num_bits", default=8), weights.get("strategy") or "tensor"
    group = _number(weights, "group_size", default=-1)
    block = {"tensor": (WHOLE, WHOLE), "channel": (1, WHOLE)}.get(strategy, (1, group))
    is_float = weights.get("type") == "float"
    return Format(
        f"{'fp' if is_float else 'int'}{bits}",
        bits if "pack" in packing else max(bits, 8),
        _block(weights["block_structure"]) if strategy == "block" else block,
        1 if is_float and bits == 4 else 2,
        has_zeros=weights.get("symmetric") is False,
        has_group_index=weights.get("actorder") in ("group", True),
    )


def _compressed_tensors(config: Config) -> Recipe | None:
    if (config.get("sparsity_config") or {}).get("format", "dense") != "dense":
        return None
    rules: list[tuple[Sequence[str], Format | None]] = []
    for group in (config.get("config_groups") or {}).values():
        packing = str(group.get("format") or config.get("format") or "pack-quantized")
        if group.get("weights") and packing != "dense":
            targets = ["*" if target == "Linear" else target for target in group["targets"]]
            rules.append((targets, _compressed(group["weights"], packing)))
    return Recipe(sorted(rules, key=lambda rule: "*" in rule[0]), has_head=True)


_READERS: dict[str, Callable[[Config], Recipe | None]] = {
    "awq": _awq,
    "gptq": _gptq,
    "fp8": _fp8,
    "fbgemm_fp8": lambda config: Recipe([(["*"], replace(FORMATS["int8"], name="fp8"))]),
    "mxfp4": lambda config: recipe_named("mxfp4"),
    "bitsandbytes": _bitsandbytes,
    "compressed-tensors": _compressed_tensors,
}


def method_of(config: Config) -> str:
    method = config.get("quant_method")
    if method is None and (config.get("load_in_4bit") or config.get("load_in_8bit")):
        return "bitsandbytes"
    return str(getattr(method, "value", method) or "unnamed").lower()


def recipe_named(name: str) -> Recipe:
    """Return the recipe of `quantize=name`. Routers stay as they are, as in published models."""
    rules = [(["re:.*(^|[._])(gate|router)$"], None), (["*"], FORMATS[name])]
    return Recipe(rules, prefers_experts=name == "mxfp4")


def recipe_of(config: Config) -> Recipe | None:
    """Return a config's recipe, or None if its method is unknown."""
    try:
        recipe = _READERS.get(method_of(config), lambda config: None)(config)
        if recipe is None:
            return None
        skipped = [pattern for key in _SKIP_LISTS for pattern in config.get(key) or ()]
        for patterns, _ in (rules := [(skipped, None), *recipe.rules]):
            _names(patterns, "")  # a bad pattern fails here
    except (ValueError, TypeError, LookupError, AttributeError, re.error) as error:
        raise FxsumError(f"The config's quantization_config cannot be read: {error}.") from error
    return replace(recipe, rules=rules)
