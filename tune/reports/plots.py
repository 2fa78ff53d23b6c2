"""The figures of the reports."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

from infra import page
from trainer.evaluation.reports import charts
from trainer.evaluation.reports.metric_names import metric_name
from trainer.runs.folder import RunFolder
from trainer.runs.log import LogReader
from tune.study.options import symbol
from tune.study.plan import StudyPlan, is_range
from tune.study.trial import COMPLETE, STOPPED, Trial, spell

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis
    from matplotlib.figure import Figure

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")  # told apart by the colour-blind too
SHADES = ("#0072b2", "#cc79a7", "#e69f00")  # from low to high; each shows on a light page and on a dark one
LABEL_WIDTH = 32  # characters
LOG_RATIO = 10  # values that span more get a log scale


@dataclass
class Curve:
    """One run's learning curve, and how it is drawn."""

    run: RunFolder
    shade: tuple[str, float] | None = None  # the key and the value that give it its colour
    bold: bool = False


def scores(plan: StudyPlan, trials: Sequence[Trial]) -> page.Html:
    """The trials' scores against each key that varies. A line joins the best complete trial at each value."""
    axes = {symbol(key): values for arm in plan.arms for key, values in arm.axes.items()} or {"loss.name": []}
    panels = _panels(len(axes), plan.config.val.metric)
    for (name, values), panel in zip(axes.items(), panels, strict=True):
        for number, arm in enumerate(plan.arms):
            own = (trial for trial in trials if trial.arm == arm.name)
            placed = [(value, trial) for trial in own for key, value in trial.params.items() if symbol(key) == name]
            if is_range(values):
                placed.sort(key=lambda pair: pair[0])
            else:
                placed = [(spell(value), trial) for value, trial in placed]
            if placed:
                _draw_trials(panel, placed, COLOURS[number % len(COLOURS)])
        if is_range(values) and _wants_log(values):
            panel.set_xscale("log")
            _plain_ticks(panel.xaxis)
        learned = name == "τ" and any(arm.config.loss.resolved().get("learn_tau") for arm in plan.arms)
        panel.set_xlabel(f"{name} at the start" if learned else name, parse_math=False)
        panel.legend(frameon=False, fontsize=8)
    return _embedded(panels, "The score against one setting")


def curves(groups: Mapping[str, Sequence[Curve]], metric: str) -> page.Html:
    """The validation score against the step, with a panel for each group of runs."""
    from matplotlib import cm, colors

    panels = _panels(len(groups), metric)
    for (name, own), panel in zip(groups.items(), panels, strict=True):
        if shades := [curve.shade for curve in own if curve.shade]:
            values = [value for _, value in shades]
            norm = (colors.LogNorm if _wants_log(values) else colors.Normalize)(min(values), max(values))
            scale = cm.ScalarMappable(norm, colors.LinearSegmentedColormap.from_list("shades", SHADES))
            bar = panel.figure.colorbar(scale, ax=panel)
            bar.ax.set_title(symbol(shades[0][0]), fontsize=9, parse_math=False)
            if _wants_log(values):
                _plain_ticks(bar.ax.yaxis)
        for curve in own:
            lines = [line for line in LogReader(curve.run.log_file).lines() if metric in line]
            panel.plot(
                [line["step"] for line in lines],
                [line[metric] for line in lines],
                ".-",
                color=scale.to_rgba(curve.shade[1]) if curve.shade else COLOURS[0],  # type: ignore[arg-type]
                linewidth=2.5 if curve.bold else 1,
            )
        panel.set_title(name, fontsize=10, parse_math=False)
        panel.set_xlabel("step")
        panel.locator_params(axis="x", integer=True, nbins=5)
    return _embedded(panels, "The score against the step")


def _draw_trials(panel: Axes, placed: Sequence[tuple[Any, Trial]], colour: str) -> None:
    complete = [(x, trial.score or 0) for x, trial in placed if trial.status == COMPLETE]
    stopped = [(x, trial.score) for x, trial in placed if trial.status == STOPPED]
    best = {x: max(score for other, score in complete if other == x) for x, _ in complete}
    panel.plot(list(best), list(best.values()), "o-", color=colour, markersize=5, label=placed[0][1].arm)
    if complete:
        panel.plot(*zip(*complete, strict=True), "o", color=colour, markersize=5)
    if stopped:
        panel.plot(*zip(*stopped, strict=True), "o", color=colour, fillstyle="none", label="when stopped early")
    if lost := [x for x, trial in placed if trial.score is None]:
        on_floor = panel.get_xaxis_transform()
        panel.plot(lost, [0.03] * len(lost), "x", color=colour, transform=on_floor, label="diverged or failed")


def _panels(count: int, metric: str) -> list[Axes]:
    """Panels that share their y axis, each in a figure of its own."""
    from matplotlib.figure import Figure

    panels: list[Axes] = []
    for _ in range(count):
        figure = Figure(figsize=(4.2, 3.1), dpi=170, layout="constrained")
        panel = figure.add_subplot(sharey=panels[0] if panels else None)
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(alpha=0.25)
        panel.set_ylabel(textwrap.fill(metric_name(metric), LABEL_WIDTH), parse_math=False)
        panels.append(panel)
    return panels


def _embedded(panels: Sequence[Axes], alt: str) -> page.Html:
    return charts.plots((cast("Figure", panel.figure) for panel in panels), alt)


def _wants_log(values: Sequence[float]) -> bool:
    return min(values) > 0 and max(values) > LOG_RATIO * min(values)


def _plain_ticks(axis: Axis) -> None:
    from matplotlib import ticker

    axis.set_major_locator(ticker.LogLocator(subs=(1, 3)))
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter(ticker.NullFormatter())
