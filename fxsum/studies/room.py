"""The memory that a report has to fit in: a size, or a GPU's with what CUDA adds."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from fxsum._utils.units import parse_bytes
from fxsum.errors import FxsumError, bad_option
from fxsum.hardware.gpus import Gpu, as_gpu
from fxsum.report import Report, measurements_of, memory_of
from fxsum.simulate.memory import memory_needed

if TYPE_CHECKING:
    from fxsum.studies.trials import Changes, Trials


class Room(NamedTuple):
    most: int
    typed: str
    gpu: Gpu | None = None

    def needed_by(self, report: Report) -> int | None:
        """Return the bytes to hold against `most`, or None if the report had no input."""
        if self.gpu is None or memory_of(report) is None:
            return memory_of(report)
        return memory_needed(measurements_of(report))

    def foretold(self, trials: Trials, changes: Changes) -> int | None:
        """Guess `needed_by` from a shortened model. None if there is none, or it does not run."""
        with suppress(FxsumError):
            if (forecast := trials.forecast(changes)) and forecast.is_in_range:
                return forecast.peak_bytes if self.gpu is None else forecast.needed_bytes
        return None


def as_room(memory: object) -> Room:
    """Read bytes, a size such as "24GiB", a GPU's name or a `Gpu`."""
    typed = memory.strip() if isinstance(memory, str) else getattr(memory, "name", str(memory))
    if isinstance(memory, str | Gpu):
        try:
            gpu = as_gpu(memory)
            return Room(gpu.memory_bytes, typed, gpu)
        except FxsumError:
            if (typed[:1].isalpha() and any(map(str.isdigit, typed))) or typed.endswith(".json"):
                raise
        memory = parse_bytes(typed)
    if isinstance(memory, bool) or not isinstance(memory, int | float) or not 0 <= memory < 2**80:
        raise bad_option("memory", memory, "is no size", 'bytes, text such as "24GiB", or a GPU')
    return Room(int(memory), typed)
