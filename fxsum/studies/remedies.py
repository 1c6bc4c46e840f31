"""The search for the least drastic options under which a model fits on a GPU."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from fxsum._utils.units import format_bytes, format_seconds
from fxsum.errors import FxsumError, flag_of, printable
from fxsum.report import Report, measurements_of, memory_of
from fxsum.views.text.grid import Column, Page, plain

Changes = dict[str, Any]  # options, and "batch"
Measure = Callable[[Changes], Report]
_LORA_RANK = 16
_MOST_WAYS = 4
_MOST_DEVICES = 4096


class Way(NamedTuple):
    """Options that make a model fit, and its report under them. `batch` is a smaller batch."""

    options: Changes
    report: Report


class Fit:
    """A report on a GPU, and where it does not fit, the ways that make it. Made by `fit`."""

    def __init__(self, report: Report, ways: tuple[Way, ...]) -> None:
        self._report, self._ways = report, ways

    @property
    def report(self) -> Report:
        """The report with the options as they were given."""
        return self._report

    @property
    def fits(self) -> bool:
        """Whether it fits with the options as they were given."""
        return _fits(self._report)

    @property
    def ways(self) -> tuple[Way, ...]:
        """Each with its `options` and its `report`, the least drastic first."""
        return self._ways

    def __str__(self) -> str:
        return described(self, as_flags=False)

    __repr__ = __str__


def spelt(changes: Changes, as_flags: bool) -> str:
    """Write options as they are typed, in Python or for the command."""
    if not as_flags:
        return ", ".join(f"{name}={value!r}" for name, value in changes.items())
    return " ".join(
        flag_of(name) + f" {value}" * (value is not True) for name, value in changes.items()
    )


def rows_of(fit: Fit, as_flags: bool) -> list[list[str]]:
    """Return the table of ways, with its headings first."""
    rows = [["Peak", "Needs", "Est. time", "With"]]
    for changes, report in fit.ways:
        estimate = report.estimate
        assert estimate is not None
        sizes = memory_of(report) or report.param_bytes, estimate.memory_bytes
        time = format_seconds(estimate.seconds) if estimate.seconds else ""
        doubt = "" if report.exact else " (not exact)"
        rows.append([*map(format_bytes, sizes), time, spelt(changes, as_flags) + doubt])
    return rows


def verdict_of(fit: Fit) -> str:
    gpu = printable(measurements_of(fit.report).settings["gpu"])
    if fit.fits:
        return f"It fits on {gpu} as it is."
    return f"It does not fit on {gpu}. " + ("These do:" if fit.ways else "Nothing tried makes it.")


def described(fit: Fit, as_flags: bool) -> str:
    page, cells = Page(None), zip(*rows_of(fit, as_flags), strict=True)
    columns = [Column(list(texts), right=at < 3) for at, texts in enumerate(cells)]
    table = plain(page.grid(columns, page.widths(columns))) if fit.ways else ""
    return f"{verdict_of(fit)}\n{table}".rstrip()


def _fits(report: Report) -> bool:
    return report.estimate is not None and report.estimate.fits


def _fixed_bytes(report: Report) -> int:
    """Return the bytes that no smaller batch and no checkpointing can take away."""
    step = report.training
    return step.param_bytes + step.grad_bytes + step.optimizer_bytes if step else report.param_bytes


def _recipes(report: Report) -> Iterator[Changes]:
    """Yield changes to the model or to how it is trained, the least drastic first."""
    settings, stored = measurements_of(report).settings, report.param_bytes_by_dtype
    main = next(iter(stored), "")
    yield {}
    half = {"dtype": "bf16"} if main == "float32" else {}
    is_dense = main.startswith(("float", "bfloat"))
    if settings["mode"] != "train":
        yield from [half] * bool(half)
        yield from [half | {"quantize": name} for name in ("int8", "int4") if is_dense]
        return
    mixed = {"autocast": "bf16"} if half and not settings["autocast"] else {}
    yield from [mixed] * bool(mixed)
    if settings["optimizer"] not in (None, "sgd", "sgd-momentum", "adamw8bit", "adafactor"):
        yield mixed | {"optimizer": "adamw8bit"}
    adapters = {} if settings["lora"] else {"lora": _LORA_RANK}
    yield from [half | adapters] * bool(adapters)
    if is_dense:  # peft's preparation leaves all else in float32
        yield (
            half
            | adapters
            | {"quantize": "nf4"}
            | ({} if settings["autocast"] else {"autocast": "bf16"})
        )


class _Search:
    def __init__(self, measure: Measure, report: Report, batch: int) -> None:
        self._measure, self._batch = measure, batch
        self._settings: Mapping[str, Any] = measurements_of(report).settings
        self._reports: dict[str, Report | None] = {"{}": report}
        assert report.estimate is not None
        self._usable = report.estimate.usable_bytes

    def report(self, changes: Changes) -> Report | None:
        """Return the report under some changes, or None if the model refuses them."""
        if repr(changes) not in self._reports:
            try:
                self._reports[repr(changes)] = self._measure(changes)
            except FxsumError as error:
                half = next(
                    (name for name in ("dtype", "autocast") if changes.get(name) == "bf16"), ""
                )
                if error.option == "gpu" and half:  # an older GPU
                    changes[half] = "fp16"
                    return self.report(changes)
                self._reports[repr(changes)] = None
        return self._reports[repr(changes)]

    def _in_batches_of(self, size: int) -> Changes:
        if size == self._batch:
            return {}
        steps = self._settings["accumulation"] * self._batch // size
        return {"batch": size} | (
            {"accumulation": steps} if self._settings["mode"] == "train" else {}
        )

    def largest_batch(self, changes: Changes) -> Way | None:
        """Find the largest part of the batch that fits. Several of them make the whole again."""
        sizes = [size for size in range(1, self._batch + 1) if self._batch % size == 0]
        low, high, found = 0, len(sizes) - 1, None
        at = high
        while low <= high:
            tried = changes | self._in_batches_of(sizes[at])
            report = self.report(tried)
            if report is None and at == len(sizes) - 1:
                return None
            if report is not None and _fixed_bytes(report) > self._usable:
                return None
            if report is None or _fits(report):  # batch norm refuses a batch of one
                low, found = at + 1, Way(tried, report) if report else found
            else:
                high = at - 1
            at = (low + high) // 2
        return found

    def ways(self, recipe: Changes) -> Iterator[Way]:
        plain = self.largest_batch(recipe)
        yield from [plain] if plain else []
        whole = self.report(recipe)
        is_open = self._settings["mode"] == "train" and not self._settings["checkpointing"]
        is_hopeless = whole is None or _fixed_bytes(whole) > self._usable
        if is_open and not is_hopeless and not (plain and (recipe or "batch" not in plain.options)):
            recomputed = self.largest_batch(recipe | {"checkpointing": True})
            yield from [recomputed] if recomputed else []

    def fewest_devices(self, recipe: Changes) -> Way | None:
        """Find the fewest devices, in a power of two, that the model fits on under a recipe."""
        if (report := self.report(recipe)) is None:
            return None
        is_training = self._settings["mode"] == "train"
        option = "devices" if is_training else "tensor_parallel"
        count = 2 * self._settings[option]
        while (
            count < _MOST_DEVICES
            and count * self._usable < _fixed_bytes(report) * self._settings[option]
        ):
            count *= 2
        more: Changes = {}
        while count <= _MOST_DEVICES:
            changes = (
                recipe | {option: count} | ({"sharding": "fsdp"} if is_training else {}) | more
            )
            spread = self.report(changes)
            if spread is None or _fits(spread):
                return None if spread is None else Way(changes, spread)
            assert spread.estimate is not None
            if is_training and spread.estimate.memory_bytes - _fixed_bytes(spread) > self._usable:
                if more or self._settings["checkpointing"]:
                    return None
                more = {"checkpointing": True}
            else:
                count *= 2
        return None


def fit_of(measure: Measure, report: Report, batch: int) -> Fit:
    """Look for ways to make a report fit. `measure` traces the model with some options changed."""
    if _fits(report):
        return Fit(report, ())
    search, ways = _Search(measure, report, batch), list[Way]()
    for recipe in _recipes(report):
        # A way that needed no more than some of this recipe makes it needless.
        is_needless = any(way.options.items() <= recipe.items() for way in ways)
        if len(ways) < _MOST_WAYS and not is_needless:
            ways += search.ways(recipe)
    spread = search.fewest_devices({})
    if spread is None and not ways:
        spread = next(filter(None, map(search.fewest_devices, list(_recipes(report))[1:])), None)
    return Fit(report, (*ways[:_MOST_WAYS], *([spread] if spread else [])))
