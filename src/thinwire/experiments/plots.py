"""Figures of error against cost. They are made without pyplot, so they need no display and leave no global state."""

import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from thinwire._utils.errors import InputError, require
from thinwire._utils.text import printable
from thinwire.experiments.tracing import Link, Trace, median_trace
from thinwire.selection.images import save_figure

COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#888888")  # Okabe and Ito
DASHES = ("-", "--", ":", "-.")
MARKERS = "osv^DPX"
FAINT = {"alpha": 0.2, "marker": ""}
RELATIVE_ERROR = r"$(F - F^*)\,/\,F^*$"
X_LABELS = {
    "steps": "iterations",
    "rounds": "communication rounds",
    "bytes": "bytes on the busiest link",
    "gradients": "gradient evaluations, in passes over the rows",
    "seconds": "seconds, measured",
    "modelled_seconds": "seconds at {0.latency_ms:g} ms and {0.bandwidth_mbit:g} Mbit/s",
}


def plot_histories(
    results: Any,
    x: str = "rounds",
    *,
    optimum: float | None = None,
    path: str | os.PathLike[str] | None = None,
    x_scale: str = "log",
) -> Any:
    """Plot the error of fits against their rounds or bytes. It needs the `plot` extra.

    Parameters
    ----------
    results : Result, list or dict
        A result, a list of them, or a dict from labels to results or to their `history` lists.
    x : {"rounds", "bytes"}, default="rounds"
        The horizontal axis.
    optimum : float, optional
        What errors are relative to. By default it is the best objective among them, so that point is not shown.
    path : path, optional
        A PNG, SVG or PDF file to save the figure in.
    x_scale : {"log", "linear"}, default="log"
        The scale of the horizontal axis.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> import thinwire
    >>> from sklearn.datasets import load_diabetes
    >>> result = thinwire.fit(load_diabetes(return_X_y=True), l1=0.1, nodes=2)
    >>> thinwire.plot_histories(result, "bytes").axes[0].get_xlabel()
    'bytes on the busiest link'
    """
    if x not in ("rounds", "bytes"):
        raise InputError(f"histories are plotted against rounds or bytes, not {x!r}")
    if isinstance(results, Mapping):
        named = list(results.items())
    else:
        named = [(result.method, result) for result in (results if isinstance(results, Sequence) else [results])]
    histories: list[Any] = [getattr(result, "history", result) for _, result in named]
    if not (histories and all(histories)):
        raise InputError("there is no history to plot; under MPI, only the first rank has one")
    best = min(entry["objective"] for history in histories for entry in history) if optimum is None else optimum
    figure, (ax,) = panels(1)
    for place, ((label, _), history) in enumerate(zip(named, histories, strict=True)):
        costs = np.array([entry["round" if x == "rounds" else "bytes_per_link"] for entry in history])
        errors = (np.array([entry["objective"] for entry in history]) - best) / (abs(best) or 1)
        draw(ax, costs[errors > 0], errors[errors > 0], str(label), place)
    ax.set(xscale=checked_scale(x_scale), yscale="log", xlabel=X_LABELS[x], ylabel=RELATIVE_ERROR if best else "$F$")
    finish(figure)
    if path is not None:
        save_figure(figure, Path(path))
    return figure


def checked_scale(x_scale: str) -> str:
    if x_scale not in ("log", "linear"):
        raise InputError(f"the horizontal axis is log or linear, not {x_scale!r}")
    return x_scale


def plot_traces(
    traces: Mapping[str, Sequence[Trace]], axes: Sequence[str], link: Link, floor: float, x_scale: str = "log"
) -> Any:
    for axis in axes:
        if axis not in X_LABELS:
            raise InputError(f"errors are plotted against {', '.join(X_LABELS)}, not {axis!r}")
    figure, grid = panels(len(axes), columns=2)
    for ax, axis in zip(grid, axes, strict=True):
        draw_traces(ax, traces, axis, RELATIVE_ERROR, floor, link, x_scale=checked_scale(x_scale))
    finish(figure)
    return figure


def panels(count: int, columns: int = 3) -> tuple[Any, list[Any]]:
    columns = min(count, columns)
    rows = math.ceil(count / columns)
    figure = require("matplotlib.figure", "plot").Figure((0.9 + 3.7 * columns, 0.5 + 2.9 * rows), layout="constrained")
    grid = [figure.add_subplot(rows, columns, place + 1) for place in range(count)]
    for ax in grid:
        ax.grid(color="0.9", linewidth=0.6)
        ax.spines[["top", "right"]].set_visible(False)
        ax.tick_params(labelsize=9)
    return figure, grid


def draw(ax: Any, x: Any, y: Any, label: str, place: int, **style: Any) -> None:
    """A line in the `place`-th style. Markers and dashes tell lines apart in grey too."""
    own = {
        "color": COLOURS[place % len(COLOURS)],
        "linestyle": DASHES[place // len(COLOURS) % len(DASHES)],
        "marker": MARKERS[place % len(MARKERS)],
        "markevery": (0.03 * (place % 7), 0.2) if len(y) > 12 else None,
    }
    ax.plot(x, y, label=printable(label), linewidth=1.4, markersize=3.5, **own | style)


def draw_traces(
    ax: Any,
    traces: Mapping[str, Sequence[Trace]],
    axis: str,
    y_label: str,
    floor: float = 0.0,
    link: Link | None = None,
    styles: Sequence[int] | None = None,
    x_scale: str = "log",
) -> None:
    """Each label's median run, and faintly the others. Runs leave the panel below `floor`, or well above the start."""
    link, starts = link or Link(), [10 * floor]
    for place, (label, runs) in zip(styles or range(len(traces)), traces.items(), strict=False):
        median = median_trace(runs)
        for run in runs:
            costs = link.seconds(run.costs) if axis == "modelled_seconds" else getattr(run.costs, axis)
            if np.isnan(costs).all():
                continue
            errors = np.nan_to_num(run.errors, nan=1e30).clip(floor / 10, 1e30)
            draw(ax, costs, errors, label, place, **({} if run is median else FAINT))
            starts.append(min(errors[0], 10 * run.target.error(run.start)))
    ax.set(xscale=x_scale, yscale="log", xlabel=X_LABELS[axis].format(link), ylabel=y_label)
    if not ax.lines:
        ax.set(xlim=(1, 10), ylim=(0.1, 1), title="counted for none of these methods")
        return
    bottom, top = max(min(line.get_ydata().min() for line in ax.lines) / 1.5, floor), 2 * max(starts)
    if 0 < bottom < top:
        ax.set_ylim(bottom, top)


def _label_short_axes(figure: Any) -> None:
    """Where a logarithmic axis spans little, label 1, 2 and 5; Matplotlib's own choice lets labels collide."""
    ticker = require("matplotlib.ticker", "plot")
    for axis in (axis for ax in figure.axes for axis in (ax.xaxis, ax.yaxis) if axis.get_scale() == "log"):
        low, high = axis.get_view_interval()
        if 3 * low < high < 100 * low:
            axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
            axis.set_major_formatter("{x:,g}")
        if 3 * low < high:
            axis.set_minor_formatter(ticker.NullFormatter())


def finish(figure: Any) -> None:
    """Add one legend below all panels. Its labels are plain text."""
    _label_short_axes(figure)
    lines = {line.get_label(): line for ax in figure.axes for line in ax.lines if line.get_alpha() is None}
    columns = max(1, min(len(lines), int(figure.get_figwidth() / (0.6 + 0.07 * max(map(len, lines), default=0)))))
    figure.set_figheight(figure.get_figheight() + 0.2 * (math.ceil(len(lines) / columns) - 1))
    legend = figure.legend(lines.values(), lines, loc="outside lower center", ncols=columns, frameon=False, fontsize=9)
    for text in legend.get_texts():
        text.set_parse_math(False)
