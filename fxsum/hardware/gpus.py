"""`Gpu`, and the GPUs that have names here."""

from __future__ import annotations

import json
import os
import re
from dataclasses import dataclass, fields
from difflib import get_close_matches
from math import isfinite
from pathlib import Path

from fxsum.errors import FxsumError, bad_option, either


@dataclass(frozen=True)
class Gpu:
    """A GPU's datasheet. Rates are dense peaks with float32 accumulation; None if it lacks one.

    `memory_gib` is what a program can use, `link_gb_s` the bandwidth to another GPU of the machine
    in one direction, and `network_gb_s` that to other machines, for each GPU.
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
    tensor_efficiency: float | None = None  # the share of the peak that large products sustain
    float32_efficiency: float = 0.74  # the same without tensor cores

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise bad_option("name", self.name, "is no name for a GPU", "some text")
        for field in fields(self)[1:]:
            value = getattr(self, field.name)
            kinds = (int,) if field.type == "int" else (int, float)
            is_number = type(value) in kinds and 1e-9 < value < 1e12 and isfinite(value)
            if not (is_number or (value is None and field.default is None)):
                raise FxsumError(
                    f"A GPU's {field.name} is {value!r:.40}. It takes a number above 0.",
                    option="gpu",
                    got=value,
                )
            if is_number and field.type != "int":
                object.__setattr__(self, field.name, float(value))

    @property
    def sustained_share(self) -> float:
        """`tensor_efficiency`, or else what is usual for a GPU with these rates."""
        # A gaming card's tensor cores run at half speed, so power does not hold them back.
        is_capped = (self.float16_tflops or 0) < 2.1 * self.float32_tflops
        return self.tensor_efficiency or (1.0 if is_capped else 0.8)

    @property
    def memory_bytes(self) -> int:
        """The memory that a program can use."""
        return int(self.memory_gib * 2**30)


# The driver keeps some memory. On a server card with GDDR, error correction takes a sixteenth.
_USABLE, _WITH_ECC = 0.99, 15 / 16
# docs/time.md names the sources.
GPUS = {
    gpu.name: gpu
    for gpu in (
        Gpu(
            "t4",
            16 * _WITH_ECC,
            320,
            8.1,
            None,
            65,
            None,
            None,
            16,
            4,
            tensor_efficiency=0.529,
            float32_efficiency=0.529,
        ),
        Gpu("v100", 32 * _USABLE, 900, 15.7, None, 125, None, None, 150, 6),
        Gpu(
            "v100-pcie",
            32 * _USABLE,
            900,
            14,
            None,
            112,
            None,
            None,
            16,
            6,
            float32_efficiency=0.987,
        ),
        Gpu("a10", 24 * _WITH_ECC, 600, 31.2, 62.5, 125, 125, None, 32, 6),
        Gpu(
            "l4",
            24 * _WITH_ECC,
            300,
            30.3,
            60,
            121,
            121,
            242,
            32,
            48,
            tensor_efficiency=0.328,
            float32_efficiency=0.328,
        ),
        Gpu("l40s", 46068 / 1024, 864, 91.6, 183, 362, 362, 733, 32, 96),
        Gpu("a100", 80 * _USABLE, 2039, 19.5, 156, 312, 312, None, 300, 40, tensor_efficiency=0.87),
        Gpu(
            "a100-40gb",
            40 * _USABLE,
            1555,
            19.5,
            156,
            312,
            312,
            None,
            300,
            40,
            tensor_efficiency=0.87,
        ),
        Gpu(
            "a100-pcie",
            80 * _USABLE,
            1935,
            19.5,
            156,
            312,
            312,
            None,
            32,
            40,
            tensor_efficiency=0.87,
            float32_efficiency=0.769,
        ),
        Gpu(
            "a100-pcie-40gb",
            40 * _USABLE,
            1555,
            19.5,
            156,
            312,
            312,
            None,
            32,
            40,
            tensor_efficiency=0.87,
            float32_efficiency=0.854,
        ),
        Gpu(
            "h100",
            80 * _USABLE,
            3350,
            67,
            494.5,
            989,
            989,
            1979,
            450,
            50,
            tensor_efficiency=0.8,
            float32_efficiency=0.711,
        ),
        Gpu("h100-pcie", 80 * _USABLE, 2000, 51, 378, 756, 756, 1513, 64, 50),
        Gpu("h200", 141 * _USABLE, 4800, 67, 494.5, 989, 989, 1979, 450, 50),
        Gpu(
            "b200",
            180 * _USABLE,
            7700,
            80,
            1125,
            2250,
            2250,
            4500,
            900,
            126,
            tensor_efficiency=0.78,
        ),
        Gpu(
            "mi300x",
            192 * _USABLE,
            5300,
            163.4,
            653.7,
            1307,
            1307,
            2610,
            448,
            256,
            tensor_efficiency=0.51,
        ),
        Gpu("rtx3090", 24 * _USABLE, 936, 35.6, 35.6, 71, 71, None, 32, 6),
        Gpu("rtx4090", 24 * _USABLE, 1008, 82.6, 82.6, 165.2, 165.2, 330.3, 32, 72),
        Gpu("rtx5090", 32 * _USABLE, 1792, 104.8, None, 209.5, 209.5, None, 64, 96),
    )
}
_MAKERS = re.compile(r"nvidia|geforce|tesla|amd|instinct|rtx|sxm\d?|hbm\de?|oam|gpu|tensor|core")
_SIZE = re.compile(r"(\d+) ?gi?b?\b")


def _key(name: str) -> tuple[str, bool, int | None]:
    """Split a name, as a shop or nvidia-smi spells it, into its chip, PCIe or not, and its size."""
    text = re.sub(r"[\W_]+", " ", _MAKERS.sub(" ", name.lower()))
    size = _SIZE.search(text := re.sub(r"(?<=00)(?=\d\d ?g)", " ", text))
    rest = _SIZE.sub("", text).replace(" ", "")
    return rest.replace("pcie", ""), "pcie" in rest, size and int(size[1])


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
