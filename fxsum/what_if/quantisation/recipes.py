"""Reads a config's `quantization_config`: which layers are stored in which format."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from fxsum.dag.kernels import ComputeFormat
from fxsum.errors import FxsumError
from fxsum.what_if.quantisation.formats import FORMATS, WHOLE, Format, four_bit
from fxsum.what_if.quantisation.names import Patterns

Config = Mapping[str, Any]
_SKIP_LISTS = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules")
_ROUTERS = "re:.*(^|[._])(gate|router)$"


@dataclass(frozen=True)
class Recipe:
    """A layer gets the format of the first rule whose patterns name it. None leaves it alone."""

    rules: Sequence[tuple[Sequence[str], Format | None]]
    has_head: bool = False
    has_tables: bool = False
    is_decoder_only: bool = False  # other towers and all that is outside the blocks are left alone
    prefers_experts: bool = False  # a model that has experts gets nothing else quantised
    is_bitsandbytes: bool = False  # which transformers gives linear layers only, by its own rules
    skipped: Sequence[str] | None = None  # for those rules

    @cached_property
    def _matchers(self) -> list[tuple[Patterns, Format | None]]:
        return [(Patterns(patterns), format) for patterns, format in self.rules]

    @property
    def tells_experts_apart(self) -> bool:
        return any(patterns.tells_experts_apart for patterns, _ in self._matchers)

    def format_of(self, names: Collection[str]) -> Format | None:
        """Return the format of a layer that goes by any of some names."""
        found = (format for patterns, format in self._matchers if any(map(patterns.match, names)))
        return next(found, None)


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
    name, is_nested = config.get("bnb_4bit_quant_type"), config.get("bnb_4bit_use_double_quant")
    dtype = str(config.get("bnb_4bit_compute_dtype")).removeprefix("torch.")
    halves: dict[str, ComputeFormat] = {"float16": "float16", "bfloat16": "bfloat16"}
    format = four_bit(str(name or "fp4"), bool(is_nested))
    format = replace(format, compute_format=halves.get(dtype, "float32"))  # transformers' default
    if config.get("load_in_8bit") or config.get("_load_in_8bit"):
        format = FORMATS["int8"]
    skipped = config.get("llm_int8_skip_modules")
    return Recipe([(["*"], format)], is_bitsandbytes=True, skipped=skipped)


def _modelopt_format(config: Config) -> Format | None:
    """Read NVIDIA's name of an algorithm. An unknown one is a KeyError."""
    name = str(config.get("quant_algo") or "").upper()
    if not name:  # only the cache is quantised
        return None
    if "NVFP4" in name:
        block = 1, _number(config, "group_size", default=16)
        multiplied: ComputeFormat = "" if "A16" in name else "fp8" if "A8" in name else "fp4"
        return replace(FORMATS["nvfp4"], block=block, compute_format=multiplied)
    if "AWQ" in name:
        return Format("int4", 4, (1, _number(config, "group_size", default=128)), 4)
    return {
        "FP8": replace(FORMATS["fp8"], block=(WHOLE, WHOLE)),
        "FP8_PER_CHANNEL_PER_TOKEN": replace(FORMATS["fp8"], block=(1, WHOLE)),
        "FP8_PB_WO": replace(FORMATS["fp8"], compute_format=""),
        "MXFP8": Format("fp8", 8, (1, 32), 1, compute_format="fp8"),
        "MXFP4": FORMATS["mxfp4"],
        "W4A8_MXFP4_FP8": replace(FORMATS["mxfp4"], compute_format="fp8"),
        "INT8": replace(FORMATS["int8"], compute_format="int8"),
        "W8A16": FORMATS["int8"],
        "W8A8_SQ_PER_CHANNEL": replace(FORMATS["int8"], compute_format="int8"),
    }[name]


def _modelopt(config: Config) -> Recipe | None:
    layers: dict[Format | None, list[str]] = {}
    try:
        for name, own in (config.get("quantized_layers") or {}).items():
            layers.setdefault(_modelopt_format(own), []).append(name)
        if layers:
            return Recipe([(names, format) for format, names in layers.items()], has_head=True)
        if config.get("quant_algo") == "MIXED_PRECISION":
            return _compressed_tensors(config)
        return Recipe([([_ROUTERS], None), (["*"], _modelopt_format(config))])
    except KeyError:
        return None


def _mlx(config: Config) -> Recipe:
    def format_of(config: Config) -> Format:
        if config.get("mode") in ("mxfp4", "nvfp4"):
            return replace(FORMATS[config["mode"]], compute_format="")
        bits, group = _number(config, "bits", default=4), _number(config, "group_size", default=64)
        return Format(f"int{bits}", bits, (1, group), 4)  # a scale and an offset, in half precision

    rules: list[tuple[Sequence[str], Format | None]] = [
        ([name], format_of(own) if own else None)
        for name, own in config.items()
        if own is False or isinstance(own, Mapping)
    ]
    rules += (["*vision*", "visual", "*audio*"], None), (["*"], format_of(config))
    return Recipe(rules, has_head=True, has_tables=True)


def _compressed(weights: Config, packing: str) -> Format:
    bits, strategy = _number(weights, "num_bits", default=8), weights.get("strategy") or "tensor"
    group = _number(weights, "group_size", default=-1)
    block = {"tensor": (WHOLE, WHOLE), "channel": (1, WHOLE)}.get(strategy, (1, group))
    is_float = weights.get("type") == "float"
    if is_float and bits == 4 and group in (16, 32):
        return FORMATS["nvfp4" if group == 16 else "mxfp4"]
    return Format(
        f"{'fp' if is_float else 'int'}{bits}",
        bits if "pack" in packing else max(bits, 8),
        _block(weights["block_structure"]) if strategy == "block" else block,
        2,
        has_zeros=weights.get("symmetric") is False,
        has_group_index=weights.get("actorder") in ("group", True),
    )


def _compute_format(activations: Config) -> ComputeFormat:
    """Return what a product multiplies, given how compressed-tensors quantises its input."""
    bits = _number(activations, "num_bits", default=16)
    if bits > 8:
        return ""
    if activations.get("type") != "float":
        return "int8"
    return "fp4" if bits == 4 else "fp8"


def _compressed_tensors(config: Config) -> Recipe | None:
    if (config.get("sparsity_config") or {}).get("format", "dense") != "dense":
        return None
    rules: list[tuple[Sequence[str], Format | None]] = []
    for group in (config.get("config_groups") or {}).values():
        packing = str(group.get("format") or config.get("format") or "pack-quantized")
        if group.get("weights") and packing != "dense":
            targets = ["*" if target == "Linear" else target for target in group["targets"]]
            multiplied = _compute_format(group.get("input_activations") or {})
            format = replace(_compressed(group["weights"], packing), compute_format=multiplied)
            rules.append((targets, format))
    return Recipe(sorted(rules, key=lambda rule: "*" in rule[0]), has_head=True)


_READERS: dict[str, Callable[[Config], Recipe | None]] = {
    "awq": _awq,
    "gptq": _gptq,
    "fp8": _fp8,
    "fbgemm_fp8": lambda config: Recipe(
        [(["*"], replace(FORMATS["int8"], name="fp8", compute_format="fp8"))]
    ),
    "mxfp4": lambda config: recipe_named("mxfp4"),
    "bitsandbytes": _bitsandbytes,
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
    "modelopt_fp4": _modelopt,
    "mlx": _mlx,
}


def method_of(config: Config) -> str:
    method = config.get("quant_method")
    if method is None and (config.get("load_in_4bit") or config.get("load_in_8bit")):
        return "bitsandbytes"
    if method is None and "quant_algo" in config:
        return "modelopt"
    return str(getattr(method, "value", method) or "unnamed").lower()


def stated_in(config: Config) -> Config | None:
    """Return the quantisation that a model's config states, under whichever key."""
    found: Any = config.get("quantization_config") or config.get("compression_config")
    found = found.to_dict() if hasattr(found, "to_dict") else found
    mlx = config.get("quantization")
    if isinstance(mlx, Mapping) and "bits" in mlx and not (found and found.get("quant_method")):
        return {**mlx, "quant_method": "mlx"}
    if not (found and isinstance(found, Mapping)):
        return None
    experts = config.get("expert_dtype")
    return {"expert_dtype": experts, **found} if experts else found


def recipe_named(name: str) -> Recipe:
    """Return the recipe of `quantize=name`. Routers stay as they are, as in published models."""
    if name in ("int8", "nf4"):
        return Recipe([(["*"], FORMATS[name])], is_bitsandbytes=True)
    return Recipe([([_ROUTERS], None), (["*"], FORMATS[name])], prefers_experts=name == "mxfp4")


def recipe_of(config: Config) -> Recipe | None:
    """Return a config's recipe, or None if its method is unknown."""
    try:
        recipe = _READERS.get(method_of(config), lambda config: None)(config)
        if recipe is None:
            return None
        skipped = [pattern for key in _SKIP_LISTS for pattern in config.get(key) or ()]
        recipe = replace(recipe, rules=[(skipped, None), *recipe.rules])
        recipe.format_of([""])  # a bad pattern fails here
    except (ValueError, TypeError, LookupError, AttributeError, re.error) as error:
        raise FxsumError(f"The config's quantization_config cannot be read: {error}.") from error
    return recipe
