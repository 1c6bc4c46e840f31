"""The search for the least drastic options under which a model fits on a GPU."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from math import ceil, isclose

from fxsum.errors import FxsumError
from fxsum.report import Report, measurements_of
from fxsum.rewrites.heads import LOSSES
from fxsum.studies.trials import Changes, Forecast, Trials, figures_of
from fxsum.studies.ways import Fit, Way

_LORA_RANK = 16
_MOST_WAYS = 5
_MOST_DEVICES = 4096
_MOST_ERROR = 0.02  # of a shortened model's forecast, for it to be used
_SMALL_OPTIMIZERS = (None, "sgd", "sgd-momentum", "adamw8bit", "adafactor")


def _recipes(report: Report, half_dtype: str) -> Iterator[Changes]:
    """Yield changes to the model or to how it is trained, the least drastic first."""
    settings = measurements_of(report).settings
    main = next(iter(report.param_bytes_by_dtype), "")
    half = {"dtype": half_dtype} if main == "float32" else {}
    is_dense = main.startswith(("float", "bfloat"))
    yield {}
    if settings["mode"] != "train":
        if half:
            yield half
        yield from (half | {"quantize": name} for name in ("int8", "int4") if is_dense)
        return
    autocast = {} if settings["autocast"] else {"autocast": half_dtype}
    mixed = autocast if half else {}
    if mixed:
        yield mixed
    if settings["optimizer"] not in _SMALL_OPTIMIZERS:
        yield mixed | {"optimizer": "adamw8bit"}
    adapters = {} if settings["lora"] else {"lora": _LORA_RANK}
    if adapters:
        yield half | adapters
    if is_dense:  # peft's preparation leaves all else in float32
        yield half | adapters | {"quantize": "nf4"} | autocast


class _Search:
    """Looks for ways by forecasts, and confirms each one that it finds by a full trace."""

    def __init__(self, trials: Trials, report: Report) -> None:
        assert report.estimate is not None
        self._trials, self._usable = trials, report.estimate.usable_bytes
        self._settings, batch = measurements_of(report).settings, measurements_of(report).batch
        self._batch, self._is_training = batch or 1, self._settings["mode"] == "train"
        has_loss = any(node["name"] in LOSSES for node in measurements_of(report).nodes)
        self._can_fuse = self._is_training and has_loss and not self._settings["fused_loss"]
        self._reports: dict[str, Report] = {"{}": report}
        self._forecasts: dict[str, Forecast | None] = {"{}": figures_of(report)}
        foretold = None
        with suppress(FxsumError):
            foretold = trials.forecast({})
        peak = figures_of(report).peak_bytes
        if foretold is None or not isclose(foretold.peak_bytes, peak, rel_tol=_MOST_ERROR):
            trials.stop_shortening()

    def _report(self, changes: Changes) -> Report:
        if repr(changes) not in self._reports:
            self._reports[repr(changes)] = self._trials.report(changes)
        return self._reports[repr(changes)]

    def _forecast(self, changes: Changes) -> Forecast | None:
        """Return the memory under some changes, or None if the model refuses them."""
        if repr(changes) not in self._forecasts:
            found = None
            with suppress(FxsumError):
                found = self._trials.forecast(changes) or figures_of(self._report(changes))
            self._forecasts[repr(changes)] = found
        return self._forecasts[repr(changes)]

    def _fits(self, changes: Changes) -> bool:
        forecast = self._forecast(changes)
        return forecast is not None and forecast.needed_bytes <= self._usable

    def _confirmed(self, search: Callable[[], Changes | None]) -> Way | None:
        """Trace what a search finds in full. If that does not fit, search again knowing so."""
        while (changes := search()) is not None:
            self._forecasts[repr(changes)] = None
            with suppress(FxsumError):
                self._forecasts[repr(changes)] = figures_of(self._report(changes))
            if self._fits(changes):
                return Way(changes, self._report(changes))
        return None

    def _in_batches_of(self, size: int, changes: Changes) -> Changes:
        """Add a smaller batch, and as many micro-batches as keep the step's samples."""
        if size == self._batch:
            return changes
        replicas = changes.get("devices", self._settings["devices"]) // self._settings["devices"]
        steps = ceil(self._settings["accumulation"] * self._batch / (size * replicas))
        more = {"accumulation": steps} if self._is_training and steps > 1 else {}
        return changes | {"batch": size} | more

    def _largest_batch(self, changes: Changes) -> Changes | None:
        """Find the largest part of the batch that fits. Several of them make the whole again."""
        whole = self._forecast(changes)
        if whole is None or whole.fixed_bytes > self._usable:
            return None
        sizes = [size for size in range(1, self._batch + 1) if self._batch % size == 0]
        # Start where the memory that grows with the batch would just fit.
        room = (self._usable - whole.fixed_bytes) / max(whole.needed_bytes - whole.fixed_bytes, 1)
        at = max(sum(size <= room * self._batch for size in sizes) - 1, 0)
        low, high, found = 0, len(sizes) - 1, None
        while low <= high:
            tried = self._in_batches_of(sizes[at], changes)
            if self._fits(tried):
                low, found = at + 1, tried
            elif self._forecast(tried) is None:  # batch norm refuses a batch of one
                low = at + 1
            else:
                high = at - 1
            at = low if low > at else high
        return found

    def ways(self, recipe: Changes) -> Iterator[Way]:
        """Yield the largest batch that fits under a recipe, and else ways that hold less for it."""
        plain = self._confirmed(partial(self._largest_batch, recipe))
        if plain:
            yield plain
        whole = self._forecast(recipe)
        is_hopeless = whole is None or whole.fixed_bytes > self._usable
        is_enough = plain and (recipe or "batch" not in plain.options)
        if is_hopeless or is_enough:
            return
        switches = [] if recipe else list(self._switches())
        yield from switches
        if self._can_checkpoint or (self._can_fuse and not (plain or switches)):
            lean = recipe | ({"checkpointing": True} if self._can_checkpoint else {})
            if way := self._confirmed(partial(self._fused_if_need_be, lean)):
                yield way

    def _switches(self) -> Iterator[Way]:
        """Yield the options that keep the batch and the model as they are, and are enough alone."""
        tried: Changes = {"fused_loss": True} if self._can_fuse else {}
        if not self._settings["compiled"]:
            tried["compiled"] = True
        if self._can_checkpoint:
            tried["checkpointing"] = "selective"
        for name, value in tried.items():
            if way := self._confirmed(partial(self._if_it_fits, {name: value})):
                yield way

    def _if_it_fits(self, changes: Changes) -> Changes | None:
        return changes if self._fits(changes) else None

    def _fused_if_need_be(self, changes: Changes) -> Changes | None:
        """Find the largest batch that fits, with a fused loss if none does without."""
        found = self._largest_batch(changes)
        if found is None and self._can_fuse:
            return self._largest_batch(changes | {"fused_loss": True})
        return found

    @property
    def _can_checkpoint(self) -> bool:
        return self._is_training and not self._settings["checkpointing"]

    def _on_devices(self, changes: Changes) -> Changes | None:
        """Return some changes if they fit, or else with checkpointing and a part of the batch."""
        if self._fits(changes) or not self._is_training:
            return self._if_it_fits(changes)
        recomputed = changes | {"checkpointing": True}
        if self._can_checkpoint and self._forecast(recomputed) is not None:
            changes = recomputed
        return self._fused_if_need_be(changes)

    def _fewest_devices(self, recipe: Changes) -> Changes | None:
        if (alone := self._forecast(recipe)) is None:
            return None
        option = "devices" if self._is_training else "tensor_parallel"
        count, fixed = 2 * self._settings[option], alone.fixed_bytes * self._settings[option]
        while count <= _MOST_DEVICES:
            spread = recipe | {option: count} | ({"sharding": "fsdp"} if self._is_training else {})
            if count * self._usable >= fixed:
                if self._forecast(spread) is None:
                    return None
                if found := self._on_devices(spread):
                    return found
                if self._is_training and fixed / count < _MOST_ERROR * self._usable:
                    return None  # more devices would take hardly anything away
            count *= 2
        return None

    def fewest_devices(self, recipe: Changes) -> Way | None:
        """Find the fewest devices, in a power of two, that the model fits on under a recipe."""
        return self._confirmed(partial(self._fewest_devices, recipe))


def fit_of(trials: Trials, report: Report, has_bfloat16: bool) -> Fit:
    """Look for ways to make a report fit. `trials` has its model, inputs and options."""
    assert report.estimate is not None
    if report.estimate.fits:
        return Fit(report, ())
    search, ways, usable = _Search(trials, report), list[Way](), report.estimate.usable_bytes
    recipes = list(_recipes(report, "bf16" if has_bfloat16 else "fp16"))
    for recipe in recipes:
        # Skip a set of options if a subset of them already fits.
        is_needless = any(way.options.items() <= recipe.items() for way in ways)
        is_hopeless = report.param_bytes > usable and recipe.keys().isdisjoint(
            ("dtype", "quantize")
        )
        if not (is_needless or is_hopeless):
            ways += islice(search.ways(recipe), _MOST_WAYS - len(ways))
    spreads = map(search.fewest_devices, recipes[:1] if ways else recipes)
    spread = next(filter(None, spreads), None)
    return Fit(report, (*ways, *([spread] if spread else [])))
