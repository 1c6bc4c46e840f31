"""`Gpu`, and the GPUs that have names here."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from fxsum.errors import FxsumError, bad_option, either

EFFICIENCIES = Path(__file__).with_name("efficiencies.json")  # `benchmarks.times` fits them
_DATASHEETS = Path(__file__).with_name("datasheets.json")  # docs/time.md names their sources
SHARES = (
    "tensor_efficiency",
    "float32_efficiency",
    "attention_efficiency",
    "bandwidth_efficiency",
    "link_efficiency",
    "sustained_clock",
)


@dataclass(frozen=True)
class Gpu:
    """A GPU's datasheet. Rates are dense peaks with float32 accumulation; None if it lacks one.

    `memory_gib` is what a program can use, `link_gb_s` the bandwidth to another GPU of the machine
    in one direction, and `network_gb_s` that to other machines, for each GPU. An efficiency is the
    share of a peak that the best kernels reach; None stands for what is usual with such rates.
    """

    name: str
    memory_gib: float
    bandwidth_gb_s: float
    float32_tflops: float
    tf32_tflops: float | None = None
    float16_tflops: float | None = None
    bfloat16_tflops: float | None = None
    float8_tflops: float | None = None
    link_gb_s: float = 32.0  # PCIe 4
    cache_mib: float = 6.0
    network_gb_s: float = 50.0  # 400 Gb/s
    gpus_per_machine: int = 8
    float4_tflops: float | None = None
    float64_tflops: float | None = None
    int8_tops: float | None = None
    multiprocessors: int | None = None
    clock_ghz: float = 1.7
    reduces_in_switch: bool = False  # its NVSwitch can do an all-reduce's sums
    network_microseconds: float | None = None  # for each step of a collective between machines
    tensor_efficiency: float | None = None  # of a large product on tensor cores
    float32_efficiency: float | None = None  # of one without them
    attention_efficiency: float | None = None  # of fused attention, whose kernel is by generation
    bandwidth_efficiency: float | None = None
    link_efficiency: float | None = None
    sustained_clock: float | None = (
        None  # the share of tensor cores' rates that lasts through training
    )

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise bad_option("name", self.name, "is no name for a GPU", "some text")
        for field in fields(self)[1:]:
            value, kind = getattr(self, field.name), str(field.type).removesuffix(" | None")
            if value is None and field.default is None:
                continue
            if wanted := _fault(value, kind, field.name in SHARES):
                raise FxsumError(
                    f"A GPU's {field.name} is {value!r:.40}. It takes {wanted}.",
                    option="gpu",
                    got=value,
                )
            if kind == "float":
                object.__setattr__(self, field.name, float(value))

    @property
    def memory_bytes(self) -> int:
        """The memory that a program can use."""
        return int(self.memory_gib * 2**30)


def _fault(value: Any, kind: str, is_share: bool) -> str:
    """Say what a field takes, or nothing if its value is valid."""
    if kind == "bool":
        return "" if type(value) is bool else "true or false"
    is_number = type(value) is int or (kind == "float" and type(value) is float)
    if is_number and 1e-9 < value <= (1 if is_share else 1e12):
        return ""
    return "a number above 0 and at most 1" if is_share else "a number above 0"


def gpus_with(efficiencies: Mapping[str, Mapping[str, float]]) -> dict[str, Gpu]:
    """Return the named GPUs. One that is `like` another inherits what it does not state."""
    gpus: dict[str, Gpu] = {}
    for name, sheet in json.loads(_DATASHEETS.read_bytes()).items():
        base = vars(gpus[sheet.pop("like")]) if "like" in sheet else {}
        gpus[name] = Gpu(**{**base, **sheet, **efficiencies.get(name, {}), "name": name})
    return gpus


GPUS = gpus_with(json.loads(EFFICIENCIES.read_bytes()))
_MAKERS = re.compile(
    r"nvidia|geforce|tesla|amd|instinct|rtx|sxm\d?|hbm\de?|oam|gpu|tensor|core|blackwell|workstation|server|edition"
)
_CHIPS = {"gb10": "dgxspark"}  # nvidia-smi names the chip, and shops the machine
_SIZE = re.compile(r"(\d+) ?gi?b?\b")


def _key(name: str) -> tuple[str, bool, int | None]:
    """Split a name, as a shop or nvidia-smi spells it, into its chip, PCIe or not, and its size."""
    text = re.sub(r"[\W_]+", " ", _MAKERS.sub(" ", name.lower()))
    size = _SIZE.search(text := re.sub(r"(?<=00)(?=\d\d ?g)", " ", text))
    rest = _SIZE.sub("", text).replace(" ", "")
    chip = rest.replace("pcie", "")
    return _CHIPS.get(chip, chip), "pcie" in rest, size and int(size[1])


def gpu_named(name: str) -> Gpu | None:
    chip, is_pcie, size = _key(name)
    alike = [
        gpu
        for gpu in GPUS.values()
        if _key(gpu.name)[0] == chip and (size is None or 0 <= size - gpu.memory_gib < size / 10)
    ]
    wanted = [gpu for gpu in alike if _key(gpu.name)[1] == is_pcie]
    # A card that comes only for PCIe does not say so in its name here.
    return next(iter(wanted or [gpu for gpu in alike if is_pcie and gpu.link_gb_s <= 64]), None)


def _read(path: Path) -> Gpu:
    try:
        values = json.loads(path.read_bytes())
        base = values.pop("like", None)
        return Gpu(
            **(vars(as_gpu(str(base), False)) if base else {}) | {"name": path.stem} | values
        )
    except OSError as error:
        raise FxsumError(f"Cannot read {path}: {error.strerror}.", option="gpu") from error
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        keys = ", ".join(field.name for field in fields(Gpu))
        raise FxsumError(
            f"{path} describes no GPU ({error}). Write a json object with the keys {keys}.",
            option="gpu",
        ) from error


def as_gpu(given: object, takes_files: bool = True) -> Gpu:
    """Return a GPU itself, or the one that a name or a json file stands for."""
    if isinstance(given, Gpu):
        return given
    name = os.fspath(given) if isinstance(given, os.PathLike) else given
    if isinstance(name, str) and takes_files and name.lower().endswith(".json"):
        return _read(Path(name).expanduser())
    if isinstance(name, str) and (gpu := gpu_named(name)):
        return gpu
    chips = {known: "".join(map(str, filter(None, _key(known)))) for known in GPUS}
    near = get_close_matches(_key(str(name))[0], set(chips.values()), 3, 0.5)
    listed = [known for chip in near for known in GPUS if chips[known] == chip] or list(GPUS)
    own = either("a fxsum.Gpu", "a json file")
    raise bad_option("gpu", given, "is unknown", f"one such as {', '.join(listed)}, or " + own)
