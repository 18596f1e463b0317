"""The coefficient path and the validation curve."""

from pathlib import Path
from typing import Any

import numpy as np

from thinwire._utils.errors import require
from thinwire._utils.storage import AnyPath
from thinwire._utils.text import printable
from thinwire.data import Schema
from thinwire.results.records import Validation
from thinwire.selection.images import save_figure

NAMED, DRAWN = 10, 500  # the largest coefficients get a colour and a name, and the next are grey
NAME_LENGTH = 32


def plot_path(
    file: AnyPath, alphas: np.ndarray, coefs: np.ndarray, schema: Schema, validation: Validation | None, chosen: float
) -> None:
    panels = 1 if validation is None else 2
    figure = require("matplotlib.figure", "plot").Figure(figsize=(9, 1 + 3.3 * panels), layout="constrained")
    axes = figure.subplots(panels, sharex=True, squeeze=False)[:, 0]
    _coefficients(axes[0], alphas, coefs, schema)
    if validation is not None:
        axes[0].axvline(chosen, color="black", linestyle="--", linewidth=1)
        _validation(axes[1], alphas, validation, chosen)
    for panel in axes:
        panel.spines[["top", "right"]].set_visible(False)
    axes[-1].set(xscale="log", xlabel="alpha, the strength of the penalty")
    axes[-1].invert_xaxis()
    save_figure(figure, Path(file), dpi=130)


def _coefficients(axes: Any, alphas: np.ndarray, coefs: np.ndarray, schema: Schema) -> None:
    paths = coefs.reshape(len(alphas), -1)
    sizes = np.maximum(paths.max(axis=0), -paths.min(axis=0))
    order = np.argsort(-sizes, kind="stable")[: min(DRAWN, np.count_nonzero(sizes))]
    axes.axhline(0, color="0.3", linewidth=0.6)
    if len(order) > NAMED:
        axes.plot(alphas, paths[:, order[NAMED:]], color="0.75", linewidth=0.7)
    lines, names = [], []
    for at in order[:NAMED]:
        label, column = divmod(at, len(schema.features))
        lines += axes.plot(alphas, paths[:, at], marker="o" if len(paths) == 1 else None)
        of_class = f" ({schema.classes[label]})" if schema.classes and coefs.ndim > 2 else ""
        names.append(_shortened(schema.features[column]) + _shortened(of_class))
    if lines:
        _legend(axes, lines, names)
    axes.set(title="Coefficient path", ylabel="coefficient")


def _validation(axes: Any, alphas: np.ndarray, validation: Validation, chosen: float) -> None:
    mean, error = validation.mean, validation.standard_error
    handles = {
        f"mean of {len(validation.folds)} folds": axes.plot(alphas, mean, marker=".", zorder=3)[0],
        "one standard error": axes.fill_between(alphas, mean - error, mean + error, alpha=0.2, linewidth=0),
        "each fold": axes.plot(alphas, validation.scores.T, color="0.75", linewidth=0.7)[0],
        f"chosen: {chosen:.3g}": axes.axvline(chosen, color="black", linestyle="--", linewidth=1),
    }
    _legend(axes, list(handles.values()), list(handles))
    axes.set(title="Validation curve", ylabel=f"held-out {validation.metric}")


def _legend(axes: Any, handles: list[Any], names: list[str]) -> None:
    """Names are set afterwards, since Matplotlib gives a meaning to a leading underscore and to dollar signs."""
    legend = axes.legend(handles, ["x"] * len(names), loc="upper left", bbox_to_anchor=(1.01, 1), frameon=False)
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set(text=name, parse_math=False, usetex=False)


def _shortened(name: str) -> str:
    name = printable(name)
    return name if len(name) <= NAME_LENGTH else name[: NAME_LENGTH - 1] + "…"
