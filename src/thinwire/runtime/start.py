"""The coefficients that a fit starts from, taken from an earlier model whose features need not be the same."""

import os
import warnings
from typing import Any

import numpy as np

from thinwire._utils.errors import DataWarning, InputError
from thinwire.data import Schema
from thinwire.data.cells import locate
from thinwire.methods import driver
from thinwire.methods.base import Method
from thinwire.problem.losses import Loss, Multinomial
from thinwire.protocols.run import Run
from thinwire.results.model import Model
from thinwire.results.result import Result


def as_model(given: Any) -> Model:
    """Of a model, a result, or the path of a model file."""
    if not isinstance(given, Model | Result | str | os.PathLike):
        raise InputError(f"give a result, a Model or the path of a model file, not a {type(given).__name__}")
    return given if isinstance(given, Model) else given.model if isinstance(given, Result) else Model.load(given)


def starting_lines(given: Any, loss: Loss, schema: Schema) -> np.ndarray | None:
    """A line for each feature and last the intercept's, with a column for each output; in the user's units.

    Features are matched by name, and classes by label. A new feature starts at zero.
    """
    earlier = as_model(given)
    if earlier.loss.name != loss.name and not (earlier.has_probabilities and loss.has_probabilities):
        raise InputError(f"the model to start from has the {earlier.loss.name} loss, not the {loss.name} loss")
    lines = np.vstack([np.atleast_2d(earlier.coef).T, np.atleast_1d(earlier.intercept)])
    places = {name: at for at, name in enumerate(earlier.schema.features)}
    known = np.array([places.get(name, -1) for name in schema.features], np.intp)
    labels = locate(schema.classes or [], earlier.schema.classes or [])
    if (has_none := schema.width and (known < 0).all()) or (labels < 0).any():
        fault = "none of these features" if has_none else "other classes"
        warnings.warn(f"the model to start from has {fault}, so the fit starts afresh", DataWarning, stacklevel=2)
        return None
    if len(labels):
        lines = (np.column_stack([np.zeros(len(lines)), lines]) if lines.shape[1] == 1 else lines)[:, labels]
        lines = lines if isinstance(loss, Multinomial) else lines[:, 1:] - lines[:, :1]
    return np.vstack([np.where(known[:, None] < 0, 0.0, lines[known]), lines[-1] * schema.options.intercept])


def solve_from_start(
    run: Run, method: Method[Any], max_rounds: int | None, callback: driver.Callback | None
) -> driver.Progress:
    """From the earlier model, if there is one. It may be so far off that the loss overflows; then from nothing."""
    point = run.problem.linear.warm_start
    progress = driver.solve(run, method, driver.begin(run, method, point), max_rounds, callback)
    if point is not None and progress.stopped_by in (driver.STUCK, driver.DIVERGED):
        return driver.solve(run, method, driver.begin(run, method), max_rounds, callback)
    return progress
