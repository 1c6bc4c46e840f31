"""`Serving`: the answer of `serving`."""

from __future__ import annotations

import os
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from fxsum._utils import limits
from fxsum._utils.numbers import whole_number
from fxsum.errors import FxsumError, bad_option
from fxsum.simulate.engine.deployment import Load
from fxsum.views.charts import plots
from fxsum.views.files import suffix_among, write_whole
from fxsum.views.text import serving as texts

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def suffix_of(path: str | os.PathLike[str]) -> str:
    """Return a path's suffix, or raise if it names neither a format of text nor one of the plot."""
    return suffix_among(path, [*texts.FORMATS, *plots.FORMATS], "A table of serving")


class Serving:
    """A model under an engine. Made by `serving`; print it for a table over concurrency.

    Bytes are those of one GPU; in a pipeline, of the stage that holds the fewest requests.
    """

    def __init__(self, answer: texts.Answer) -> None:
        self._answer, self._deployment = answer, answer.deployment

    @property
    def fits(self) -> bool:
        """Whether one whole request can run."""
        return self._deployment.fits

    @property
    def options(self) -> dict[str, int]:
        """The layout, as keywords of `serving`."""
        return self._deployment.layout._asdict()

    @property
    def gpus(self) -> int:
        return self._deployment.layout.gpus

    @property
    def weight_bytes(self) -> int:
        return self._deployment.pool.weight_bytes

    @property
    def activation_bytes(self) -> int:
        """The peak of a full step, with its sampler."""
        return self._deployment.pool.activation_bytes

    @property
    def pool_bytes(self) -> int:
        """What is left for the cache."""
        return self._deployment.pool.nbytes

    @property
    def request_bytes(self) -> int:
        """The pages that one whole request holds at most."""
        return self._deployment.pool.request_bytes

    @property
    def max_concurrency(self) -> float:
        """The whole requests that one replica's pool holds, as vLLM logs it."""
        return self._deployment.pool.max_concurrency

    @property
    def command(self) -> str:
        """The matching call of `vllm serve`."""
        return texts.command_of(self._answer)

    @property
    def ranking(self) -> list[dict[str, Any]]:
        """Under `max_ttft` or `max_tpot`, each layout at its highest load, the best first."""
        return texts.ranking_records(self._answer)

    def _check_fits(self) -> None:
        if not self.fits:
            raise FxsumError(texts.shortfall_of(self._deployment))

    def at(self, concurrency: int) -> Load:
        """Return the means with so many clients in all, that each send their next request at once.

        The result has `ttft_seconds`, `tpot_seconds`, `tokens_per_second`,
        `cost_per_million_tokens` and `bound`.
        """
        if whole_number("concurrency", concurrency) > limits.SERVED_CLIENTS:
            most = f"at most {limits.SERVED_CLIENTS:,}"
            raise bad_option("concurrency", concurrency, "is past the limit", most)
        self._check_fits()
        return self._deployment.at(int(concurrency))

    def records(self) -> list[dict[str, Any]]:
        """Return a dict for each row of the table, unrounded, as `pandas.DataFrame` takes them."""
        return list(map(asdict, texts.loads_of(self._answer)))

    def markdown(self) -> str:
        return texts.as_markdown(self._answer)

    def plot(self) -> Figure:
        """Draw each GPU's throughput against one user's speed, for the best few layouts."""
        self._check_fits()
        return plots.serving_figure(self._answer)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a txt, md, csv or json file, or the plot as pdf, svg or png."""
        if (suffix := suffix_of(path)) in texts.FORMATS:
            write_whole(path, texts.FORMATS[suffix](self._answer))
        else:
            plots.save(self.plot(), os.fspath(path))

    def _repr_markdown_(self) -> str:
        return self.markdown()

    def __str__(self) -> str:
        return texts.as_text(self._answer).rstrip()

    __repr__ = __str__


def answer_of(serving: Serving) -> texts.Answer:
    return serving._answer
