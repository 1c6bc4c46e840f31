"""Each GPU's throughput against one user's speed, as the clients of an engine grow."""

from __future__ import annotations

from matplotlib.figure import Figure

from fxsum.views.charts.style import literal, titled_chart
from fxsum.views.diagram.palette import FAINT, MUTED
from fxsum.views.text.serving import Answer, layout_name, loads_of

_MOST_LAYOUTS = 5
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00")
_LABEL_GAP = 0.06  # the least distance between two labelled points, as a share of the axes


def draw(answer: Answer) -> Figure:
    decoder, settings = answer.deployment.decoder, answer.deployment.settings
    title = f"{literal(decoder.name[:32])}: serving on {literal(settings.gpu.name)}"
    figure, axes = titled_chart(title, 2.7)
    deployments = [each.deployment for each in answer.ranking[:_MOST_LAYOUTS]]
    curves: list[dict[int, tuple[float, float]]] = []
    for deployment, colour in zip(deployments or [answer.deployment], _COLOURS, strict=False):
        loads = loads_of(answer._replace(deployment=deployment, ranking=()))
        points = {
            load.concurrency: (
                1 / load.tpot_seconds,
                load.tokens_per_second / deployment.layout.gpus,
            )
            for load in loads
            if load.concurrency <= deployment.most_running  # a queue moves no point
        }
        speeds, rates = zip(*points.values(), strict=True)
        label = layout_name(deployment.layout)
        axes.plot(
            speeds,
            rates,
            "o-",
            color=colour,
            markersize=2.5,
            linewidth=1,
            label=label,
            zorder=9 - len(curves),
        )
        curves.append(points)
    if answer.limits.tpot_seconds:
        speed = 1 / answer.limits.tpot_seconds
        axes.axvline(speed, color=FAINT, linewidth=0.8, linestyle="--", label="TPOT limit")
    axes.margins(0.1)
    axes.set(xlim=0, ylim=0, xlabel="Tokens/s for one user", ylabel="Tokens/s for each GPU")
    width, height, last = axes.get_xlim()[1], axes.get_ylim()[1], complex(-1, -1)
    for clients, (speed, rate) in reversed(curves[0].items()):
        if abs((place := complex(speed / width, rate / height)) - last) > _LABEL_GAP:
            axes.annotate(
                f"{clients:,}", (speed, rate), (3, 2), textcoords="offset points", color=_COLOURS[0]
            )
            last = place
    sizes = f"{settings.seq:,} tokens in, {settings.generate:,} out. Numbers are clients."
    axes.set_title(sizes, fontsize=7, color=MUTED)
    figure.legend(loc="outside lower center", ncols=3)
    return figure
