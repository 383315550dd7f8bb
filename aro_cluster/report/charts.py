"""The report's charts, as SVG images. Layers with many marks are bitmaps within them."""

import base64
import heapq
import io
import itertools
import math
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator

from aro_cluster.report.facts import as_text, compared, defaults_of, searched, tuned
from aro_cluster.report.scale import Scale
from aro_cluster.results.conclusion import Conclusion, mean_curve
from aro_cluster.results.status import Status
from aro_cluster.results.trade_off import ModelTried
from aro_cluster.run.replay import Run
from aro_cluster.search.space import Parameter

_BLUE, _ORANGE, _GREY, _PALE, _RED, _GREEN = "#1f6fb2", "#d9730d", "#555555", "#b8c2cc", "#c0392b", "#2e8b57"
_STATUS_COLOURS = {"complete": _BLUE, "stopped": _PALE, "proof": _GREEN, "broke": _RED, "running": _ORANGE}
_STYLE = {
    "text.parse_math": False,  # Names are text, not formulas.
    "svg.fonttype": "none",  # The browser has fonts for every script.
    "font.family": ["DejaVu Sans", "sans-serif"],
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}
_WIDTH, _COLUMNS, _MOST_PANELS, _MOST_RABBITS, _LONGEST_NAME = 10.5, 5, 40, 12, 24
_MOST_VECTOR_MARKS = 300


def draw_all(run: Run, status: Status, importance: Mapping[str, float], scale: Scale) -> dict[str, str]:
    """Data URLs by name. A chart that has nothing to show yet is left out."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph")
        figures = {"timeline": _timeline(run, status)} if run.ended else {}
        if (winner := status.conclusion.trial) is not None and run.ranking:
            figures["best"] = _best_so_far(run, status.conclusion, scale)
            figures["curves"] = _curves(run, status.conclusion, scale)
        if winner is not None and (trials := tuned(run)):
            figures["scatters"] = _scatters(run, winner, importance, scale)
            if run.started[trials[0].trial].candidate.rabbit is not None:
                figures["paths"] = _paths(run, importance)
        if status.trade_off:
            figures["trade_off"] = _trade_off(status.trade_off)
        return {name: _data_url(figure) for name, figure in figures.items()}


def _data_url(figure: Figure) -> str:
    figure.savefig(svg := io.StringIO(), format="svg", dpi=130, metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue().encode()).decode()}"


def _label(name: object, longest: int = _LONGEST_NAME) -> str:
    """A name cut to length, and without the control characters that XML refuses."""
    return "".join(each if each.isprintable() else "?" for each in as_text(name)[:longest])


def _chart(height: float = 3.2, **labels: Any) -> tuple[Figure, Axes]:
    figure = Figure((_WIDTH, height))
    figure.subplots_adjust(0.07, 0.5 / height, 0.85, 1 - 0.15 / height)
    return figure, figure.add_subplot(**labels)


def _legend(axes: Axes, **options: Any) -> None:
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), **options)


def _is_dense(run: Run) -> bool:
    return len(run.ended) > _MOST_VECTOR_MARKS


def _best_so_far(run: Run, conclusion: Conclusion, scale: Scale) -> Figure:
    figure, axes = _chart(xlabel="Cost, in full trainings", ylabel="Fitness")
    trials = list(run.ended.values())
    costs = np.cumsum([run.cost(trial) for trial in trials]) / run.spec.epochs
    fitness = scale.drawn([trial.fitness for trial in trials])
    fresh = np.array([run.is_proof(trial.trial) for trial in trials])
    of_defaults = np.array([run.values(trial.trial) == defaults_of(run) for trial in trials])
    axes.plot(
        costs[~fresh],
        fitness[~fresh],
        ".",
        color=_BLUE,
        alpha=0.5,
        label="Complete trials",
        rasterized=_is_dense(run),
    )
    axes.step(costs[~fresh], np.fmax.accumulate(fitness[~fresh]), color=_BLUE, where="post", label="Best so far")
    if defaults := compared(run, conclusion)[0]:
        axes.axhline(
            scale.drawn(mean_curve(run, defaults))[-1], color=_GREY, linestyle="--", linewidth=1, label="Defaults"
        )
    for chosen, colour, label in (
        (fresh & of_defaults, _GREY, "defaults"),
        (fresh & ~of_defaults, _ORANGE, "finalists"),
    ):
        if chosen.any():
            axes.plot(costs[chosen], fitness[chosen], "D", color=colour, markersize=4, label=f"Fresh: {label}")
    axes.set_xlim(left=0)
    _legend(axes)
    return figure


def _trade_off(tried: Sequence[ModelTried]) -> Figure:
    figure, axes = _chart(xlabel="Latency in ms", ylabel="Fitness", xscale="log")
    figure.subplots_adjust(right=0.66)
    best = [(each.ms, each.fitness) for each in tried if not each.beaten]
    axes.step(*zip(*best, strict=True), color=_PALE, where="post")
    for name in dict.fromkeys(each.network for each in tried):
        own = [(each.ms, each.fitness) for each in tried if each.network == name]
        axes.plot(*zip(*own, strict=True), "o", label=_label(name, 2 * _LONGEST_NAME))
    for each in tried:
        axes.annotate(f"{each.imgsz} px", (each.ms, each.fitness), (5, -11), textcoords="offset points")
    axes.margins(0.1)
    axes.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), major_formatter="{x:g}", minor_locator=NullLocator())
    _legend(axes)
    return figure


def _curves(run: Run, conclusion: Conclusion, scale: Scale) -> Figure:
    def line(scores: list[float]) -> np.ndarray[Any, Any]:
        return np.column_stack([range(1, len(scores) + 1), scale.drawn(scores)])

    figure, axes = _chart(3.6, xlabel="Epoch", ylabel="Fitness")
    curves = {
        trial.trial: line([point["fitness"] for point in trial.curve]) for trial in searched(run) if trial.curve
    }
    dense = _is_dense(run)
    for status, colour in (("stopped", _PALE), ("complete", "#7fb0d8")):
        if lines := [curve for trial, curve in curves.items() if run.ended[trial].status == status]:
            axes.add_collection(
                LineCollection(lines, colors=colour, linewidths=0.8, label=status.capitalize(), rasterized=dense)
            )
    for trials, colour, label in zip(
        compared(run, conclusion), (_GREY, _ORANGE), ("Defaults", "Recommended"), strict=True
    ):
        if trials:
            axes.plot(*line(mean_curve(run, trials)).T, ".-", color=colour, linewidth=2, markersize=4, label=label)
    for epoch in run.search.stop_epochs:
        axes.axvline(epoch, color=_PALE, linestyle=":", linewidth=1)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.autoscale_view()
    _legend(axes)
    return figure


def _by_importance(run: Run, importance: Mapping[str, float]) -> list[Parameter]:
    return sorted(run.search.space.parameters, key=lambda each: -importance.get(each.name, 0))


def _units(run: Run, parameter: Parameter, trials: Sequence[int]) -> np.ndarray[Any, Any]:
    return np.array([parameter.encode(run.started[trial].candidate.values[parameter.name]) for trial in trials])


def _mark_values(axis: Any, parameter: Parameter) -> None:
    """Labels an axis that runs over the unit interval with the parameter's values."""
    values = parameter.choices[:4] if parameter.choices else dict.fromkeys(map(parameter.decode, (0, 0.5, 1)))
    texts = [f"{each:.2g}" if isinstance(each, float) and abs(each) < 10 else _label(each) for each in values]
    axis.set_ticks([parameter.encode(each) for each in values], texts)
    axis.set_minor_locator(NullLocator())


def _scatters(run: Run, winner: int, importance: Mapping[str, float], scale: Scale) -> Figure:
    parameters = _by_importance(run, importance)[:_MOST_PANELS]
    rows = math.ceil(len(parameters) / _COLUMNS)
    height = 1.8 * rows + 0.1
    figure = Figure((_WIDTH, height))
    figure.subplots_adjust(0.07, 0.3 / height, 0.98, 1 - 0.3 / height, 0.2, 0.5)
    trials = [trial.trial for trial in tuned(run)]
    fitness = scale.drawn([run.ended[trial].fitness for trial in trials])
    defaults = run.staged.setup.defaults if run.staged and run.staged.setup else run.defaults
    for index, parameter in enumerate(parameters):
        axes = figure.add_subplot(rows, _COLUMNS, index + 1, xlim=(-0.05, 1.05))
        axes.set_title(_label(parameter.name), fontsize=9, y=1)
        units = _units(run, parameter, trials)
        axes.plot(units, fitness, ".", color=_BLUE, alpha=0.5, markersize=5, rasterized=_is_dense(run))
        axes.axvline(parameter.encode(defaults[parameter.name]), color=_GREY, linestyle="--", linewidth=0.8)
        if winner in trials:
            axes.plot(units[trials.index(winner)], fitness[trials.index(winner)], "o", color=_ORANGE, markersize=5)
        _mark_values(axes.xaxis, parameter)
        axes.yaxis.set_major_locator(NullLocator() if index % _COLUMNS else MaxNLocator(3))
    return figure


def _paths(run: Run, importance: Mapping[str, float]) -> Figure:
    figure = Figure((_WIDTH, 4))
    figure.subplots_adjust(0.08, 0.13, 0.86, 0.92, 0.45)
    plane, shares = figure.subplots(1, 2, width_ratios=[3, 2])
    candidates = run.search.history.candidates
    ranked = _by_importance(run, importance)
    numbers = [each for each in ranked if not each.choices]
    across, up = ([*numbers, *(each for each in ranked if each.choices)] * 2)[:2]
    trials = [each.trial for each in candidates]
    places = dict(zip(trials, np.column_stack([_units(run, each, trials) for each in (across, up)]), strict=True))
    for rabbit in sorted({each.rabbit for each in candidates if each.rabbit is not None})[:_MOST_RABBITS]:
        own, colour = [each for each in candidates if each.rabbit == rabbit], f"C{rabbit % 10}"
        plane.plot(
            *np.transpose([places[each.trial] for each in own]),
            ".",
            color=colour,
            label=f"Rabbit {rabbit}",
            rasterized=_is_dense(run),
        )
        moves = [each for each in own if each.parent is not None]
        lines = [(places[each.parent or 0], places[each.trial]) for each in moves]
        styles = ["-" if each.move == "detour" else ":" for each in moves] or "-"
        plane.add_collection(
            LineCollection(
                lines, colors=colour, linestyles=styles, linewidths=0.9, alpha=0.6, rasterized=_is_dense(run)
            )
        )
    plane.set(xlabel=_label(across.name), ylabel=_label(up.name), xlim=(-0.03, 1.03), ylim=(-0.03, 1.03))
    plane.set_title("From each parent: solid for a detour, dotted for hiding", fontsize=9)
    _mark_values(plane.xaxis, across)
    _mark_values(plane.yaxis, up)
    _legend(plane, handletextpad=0, borderaxespad=0)
    moved = [each for each in candidates if each.move in ("detour", "hide")]
    parts = [part for part in np.array_split(np.arange(len(moved)), min(max(len(moved) // 4, 1), 8)) if len(part)]
    exploring = np.array([np.mean([moved[index].move == "detour" for index in part]) for part in parts])
    shares.bar(range(len(parts)), exploring, color=_BLUE, label="Exploring")
    shares.bar(range(len(parts)), 1 - exploring, bottom=exploring, color=_PALE, label="Hiding")
    shares.set_xticks(range(len(parts)), [str(moved[part[0]].trial) for part in parts])
    shares.set(xlabel="From trial", ylim=(0, 1))
    shares.set_title("Share of the moves", fontsize=9)
    _legend(shares)
    return figure


def _timeline(run: Run, status: Status) -> Figure:
    """A bar for each trial. A machine has as many rows as it had trials at once."""
    spans: dict[str, list[tuple[float, float, str]]] = defaultdict(list)
    for trial in run.ended.values():
        kind: str = "broke" if trial.broke else "proof" if run.is_proof(trial.trial) else trial.status
        # A trial that was interrupted is drawn for as long as it trained.
        began = trial.time - trial.seconds if trial.resumed else run.started[trial.trial].time
        spans[trial.host or "unknown"].append((min(began, trial.time), trial.time, kind))
    last = max(trial.time for trial in run.ended.values())
    for each in status.running:
        if started := run.started.get(each.trial):
            spans["running"].append((started.time, max(started.time + each.seconds, last), "running"))
    first = min(span[0] for span in itertools.chain(*spans.values()))
    unit, name = (
        (3600, "Hours") if last - first > 7200 else (60, "Minutes") if last - first > 120 else (1, "Seconds")
    )
    bars, kinds, first_rows, rows = [], [], {}, 0
    for host, own in spans.items():
        first_rows[host], free = rows, list[tuple[float, int]]()
        for began, ended, kind in sorted(own):
            if free and free[0][0] <= began:
                row = heapq.heappop(free)[1]
            else:
                row, rows = rows, rows + 1
            heapq.heappush(free, (ended, row))
            left, right = (began - first) / unit, (ended - first) / unit
            bars.append([(left, row - 0.4), (right, row - 0.4), (right, row + 0.4), (left, row + 0.4)])
            kinds.append(kind)
    figure, axes = _chart(
        min(1.3 + 0.2 * rows, 8), xlabel=f"{name} since the first trial", ylim=(rows - 0.4, -0.6)
    )
    figure.subplots_adjust(left=0.17)
    colours = [_STATUS_COLOURS[kind] for kind in kinds]
    edges = 0 if _is_dense(run) else 0.7
    axes.add_collection(
        PolyCollection(bars, facecolors=colours, edgecolors="white", linewidths=edges, rasterized=_is_dense(run))
    )
    axes.set_yticks(list(first_rows.values()), list(map(_label, first_rows)))
    axes.autoscale_view(scaley=False)
    _legend(
        axes,
        handles=[Patch(color=_STATUS_COLOURS[kind], label=kind.capitalize()) for kind in dict.fromkeys(kinds)],
    )
    return figure
