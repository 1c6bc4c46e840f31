"""From a name on the command line to a report."""

from __future__ import annotations

import json
import os
import re
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from difflib import get_close_matches
from functools import partial
from typing import TYPE_CHECKING, Any

from fxsum.cli import flags
from fxsum.cli.baselines import inputs_like, options_like
from fxsum.cli.values import Shaped
from fxsum.dag.measurements import Measurements
from fxsum.dag.roles import is_decoders
from fxsum.dag.saved import as_path
from fxsum.errors import FxsumError, TraceError, did_you_mean, flag_of
from fxsum.hardware.gpus import as_gpu
from fxsum.plans.checking import checked
from fxsum.plans.options import OPTIONS
from fxsum.report import Report, load, measurements_of
from fxsum.spec import Spec
from fxsum.studies.room import Room
from fxsum.studies.search import largest_within
from fxsum.studies.ways import Fit
from fxsum.views.text.ways import spelt

if TYPE_CHECKING:
    from fxsum.studies.trials import Changes, Job

_OUR_FORMAT = re.compile(rb'"format"\s*:\s*"fxsum-')
_TYPO_LIKENESS = 0.9
_LARGE = 2**26
_NEED_AN_INPUT = [name for name, option in OPTIONS.items() if option.needs_input]
_MISSPELT_LIKENESS = 0.75  # above that of decoder_input_ids to input_ids


def is_saved(name: str) -> bool:
    """Whether it names a file that fxsum wrote, even a damaged one."""
    try:
        path = as_path(name)
        # A shell may have saved a report under any name. Weights are large, and are not read.
        if not path.is_file() or (path.suffix.lower() != ".json" and path.stat().st_size > _LARGE):
            return False
        data = path.read_bytes()
    except OSError:
        return False
    try:
        return str(json.loads(data)["format"]).startswith("fxsum-")
    except (ValueError, LookupError, TypeError, RecursionError):
        return bool(_OUR_FORMAT.search(data[:4096]))  # it is cut short or damaged


@contextmanager
def _keeping_folder() -> Iterator[None]:
    """A script may change the working folder as it is imported, and other paths are relative."""
    folder = os.getcwd()
    try:
        yield
    finally:
        os.chdir(folder)


class Sources:
    """Makes reports under one set of flags, and gathers the loaders' cautions."""

    def __init__(self, given: Namespace, announce: Callable[[str], None]) -> None:
        self._given, self._announce = given, announce
        self.cautions: dict[str, None] = {}
        self._saved: dict[str, Report] = {}
        self._models: dict[str, tuple[Any, list[str]]] = {}  # with their cautions
        self._gpu = None if given.gpu is None else as_gpu(given.gpu)
        allowed = "gpu", "trust_remote_code", "unpickle"
        measuring = *flags.MODEL_FLAGS, *flags.OPTION_FLAGS, "largest_batch", "fit"
        if all(map(is_saved, given.names)):
            for option in flags.chosen(given, [name for name in measuring if name not in allowed]):
                raise FxsumError(
                    f"{flag_of(option)} cannot change a saved report. Leave it out, or name "
                    "the model."
                )

    def report(self, name: str) -> Report:
        if not is_saved(name):
            return self._measured(name, {})
        if name not in self._saved:
            self._announce(f"Reading {name}")
            self._saved[name] = load(name)
        return self._saved[name].on(self._gpu) if self._gpu else self._saved[name]

    @_keeping_folder()
    def model(self, name: str) -> Any:
        """Build a model, with no inputs."""
        self._announce("Importing torch")
        from fxsum.loaders import model_of
        from fxsum.loaders.request import Request

        given = self._given
        request = Request(
            name, None, None, args=(), kwargs={}, infer_inputs=False,
            config={key: _setting(value) for key, value in given.config or ()},
            trust_remote_code=bool(given.trust_remote_code), unpickle=bool(given.unpickle),
        )  # fmt: skip
        self._announce(f"Building {name}")
        model = model_of(request)
        self.cautions |= dict.fromkeys(request.cautions)
        return model

    def _baseline(self) -> Measurements | None:
        """Return the saved side of a diff, whose inputs and options the other side takes."""
        saved = filter(is_saved, self._given.names) if self._given.job == "diff" else ()
        return next((measurements_of(self.report(name)) for name in saved), None)

    @contextmanager
    def searching(self, name: str) -> Iterator[Callable[[Changes], Job]]:
        """Give a function from changed flags to what is to be traced, for a search to call."""
        if is_saved(name):
            raise FxsumError("A search traces the model again, so it cannot take a saved report.")
        with _keeping_folder(), self.quiet():
            yield partial(self._job, name)

    def fit(self, name: str) -> Fit:
        from fxsum.studies.remedies import fit_of
        from fxsum.studies.trials import Trials

        report = self.report(name)
        cautions = dict(self.cautions)
        with self.searching(name) as job_of:
            found = fit_of(Trials(job_of), report, bool(self._gpu and self._gpu.bfloat16_tflops))
        self.cautions = cautions
        return found

    @_keeping_folder()
    def largest_batch(self, name: str, room: Room) -> tuple[int, Report]:
        """Return the batch and its report; or 0, and the report of the smallest batch."""
        from fxsum.studies.trials import Trials

        trials, reports = Trials(partial(self._job, name)), dict[int, Report]()
        cautions: dict[int, dict[str, None]] = {}

        def peak(batch: int) -> int | None:
            self.cautions = cautions[batch] = {}  # one may be about this size alone
            try:
                reports[batch] = self._measured(name, {"batch": batch})
            except TraceError as error:
                if batch == 1:  # which batch norm refuses in training
                    return None
                raise FxsumError(f"With a batch of {batch:,}: {error}") from error
            if (needed := room.needed_by(reports[batch])) is None:
                raise FxsumError("--largest-batch needs an input. Pass one, as in -i 1x3x224x224.")
            return needed

        def forecast(batch: int) -> int | None:
            with self.quiet():
                return room.foretold(trials, {"batch": batch})

        batch = largest_within(peak, forecast, room.most, "the batch") or 0
        shown = batch or min(reports)
        self.cautions = cautions[shown]
        return batch, reports[shown]

    @_keeping_folder()
    def profile(self, name: str) -> Report:
        """Run a model for real, on the accelerator if there is one."""
        if is_saved(name):
            raise FxsumError("fxsum profile cannot run a saved report. Name the model.")
        job = self._job(name, {})
        import torch

        from fxsum.measure.profiling import profiled

        accelerator = torch.accelerator.current_accelerator(check_available=True)
        device = torch.empty(0, device=accelerator or "cpu").device
        self._announce(f"Running {name} on {device}")
        with self.quiet():
            return profiled(*job, device)

    def quiet(self) -> AbstractContextManager[None]:
        from fxsum.loaders.libraries import quiet

        return nullcontext() if self._given.debug else quiet()

    def _built(
        self, name: str, batch: int | None, baseline: Measurements | None, train: bool
    ) -> Any:
        """Return a model with its inputs. One that states no inputs of its own is built once."""
        from fxsum.loaders import model_of, with_inputs
        from fxsum.loaders.request import Request

        given = self._given
        inputs = [(typed.name, _argument(typed.value)) for typed in given.inputs or ()]
        plain = {key: _setting(value) for key, value in given.arg or ()}
        request = Request(
            name, batch, given.seq,
            args=[value for key, value in inputs if key is None],
            kwargs={key: value for key, value in inputs if key is not None} | plain,
            infer_inputs=given.infer_inputs is None,
            config={key: _setting(value) for key, value in given.config or ()},
            trust_remote_code=bool(given.trust_remote_code), unpickle=bool(given.unpickle),
        )  # fmt: skip
        if name in self._models:
            model, request.cautions = self._models[name][0], list(self._models[name][1])
        else:
            self._announce(f"Building {name}")
            model = model_of(request)
            if request.example is None:
                self._models[name] = model, list(request.cautions)
        if baseline is not None and not inputs and request.infer_inputs:
            request.args, kwargs = inputs_like(baseline, model)
            request.kwargs = kwargs | plain
            request.infer_inputs = baseline.traced
        built = with_inputs(model, request, train)
        self.cautions |= dict.fromkeys(request.cautions)
        return built

    def _job(self, name: str, changes: Changes) -> Job:
        """Return what to trace for a name, with some flags changed."""
        given, baseline = self._given, self._baseline()
        self._announce("Importing torch")
        from fxsum._utils.signatures import base_model
        from fxsum.model.inputs import arguments_of
        from fxsum.studies.trials import Job
        from fxsum.what_if.layers import is_pretrained

        options = flags.chosen(given, flags.OPTION_FLAGS) | changes
        batch = options.pop("batch", given.batch)
        options |= {"gpu": self._gpu} if self._gpu else {}
        options = options if baseline is None else options_like(baseline, options)
        plan = checked(options)
        model, args, kwargs = self._built(name, batch, baseline, train=plan.loss == "loss")
        if plan.is_training and is_pretrained(base_model(model)):
            options.setdefault("framework", "transformers")
        inputs = [(typed.name, typed.value) for typed in given.inputs or ()]
        if not (args or kwargs):
            for option in flags.chosen(given, [*_NEED_AN_INPUT, "batch", "seq"]):
                raise FxsumError(
                    f"{flag_of(option)} needs an input, and {name} has none. Measure a model "
                    "that can run, with an input such as -i 1x3x224x224."
                )
        has_own_tokens = any(key is None or key.endswith("input_ids") for key, _ in inputs)
        if given.context and not given.generate and not has_own_tokens:
            kwargs = _with_one_new_token(kwargs, keeps_prompt=given.seq is not None)
        if given.generate and not any(is_decoders(key) for key, _ in inputs if key):
            kwargs = _with_one_new_token(kwargs, keeps_prompt=True)
        self._announce(f"Tracing {name}" + (f" with {spelt(changes, True)}" if changes else ""))
        return Job(model, arguments_of((), args or None, kwargs or None), checked(options))

    @_keeping_folder()
    def _measured(self, name: str, changes: Changes) -> Report:
        job = self._job(name, changes)
        from fxsum.pipeline import report_of

        with self.quiet():
            report = report_of(*job)
        named_inputs = [typed.name for typed in self._given.inputs or () if typed.name]
        _check_spelling(named_inputs, job.model, report)
        _check_names([key for key, _ in self._given.arg or ()], job.model)
        return report


def _check_spelling(keys: list[str], model: Any, report: Report) -> None:
    """`**kwargs` swallows a misspelt input, and the report is then of the one that fxsum chose."""
    from fxsum._utils.signatures import named_parameters

    measurements, known = measurements_of(report), named_parameters(model)
    unread = {node["name"] for at, node in enumerate(measurements.inputs) if not report.graph[at]}
    for key in keys:
        near = get_close_matches(key, known, cutoff=_MISSPELT_LIKENESS)
        if near and key in unread and key not in known:
            hint = did_you_mean(key, near)
            raise FxsumError(f"-i gives {key}, which {measurements.name} never reads.{hint}")


def _check_names(keys: list[str], model: Any) -> None:
    """Refuse a plain argument that is nearly one which `forward` lists."""
    from fxsum._utils.signatures import named_parameters

    known = named_parameters(model)
    for key in keys:
        if key not in known and (near := get_close_matches(key, known, cutoff=_TYPO_LIKENESS)):
            raise FxsumError(f"--arg gives {key}, which forward lacks.{did_you_mean(key, near)}")


def _setting(value: Any) -> Any:
    """A dtype has no literal."""
    import torch

    if isinstance(value, str) and value.startswith("torch."):
        found = vars(torch).get(value.removeprefix("torch."))
        return found if isinstance(found, torch.dtype) else value
    return value


def _with_one_new_token(kwargs: dict[str, Any], keeps_prompt: bool) -> dict[str, Any]:
    """A decoding step's inputs, where a loader chose a whole prompt. An encoder keeps its own."""
    prefix = "decoder_" if "decoder_input_ids" in kwargs else ""
    tokens = kwargs.get(f"{prefix}input_ids")
    if not isinstance(tokens, Spec) or len(tokens.shape) != 2 or (keeps_prompt and not prefix):
        return kwargs
    return kwargs | {
        name: Spec((tokens.shape[0], 1), spec.dtype, fill=spec.fill, below=spec.below)
        for name, spec in kwargs.items()
        if name.startswith(prefix) and isinstance(spec, Spec) and spec.shape == tokens.shape
    }


def _argument(value: Shaped | bool | float | None) -> Any:
    return Spec(*value) if isinstance(value, Shaped) else value
