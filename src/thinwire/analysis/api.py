"""The functions that users call."""

import os
from dataclasses import replace
from typing import Any

import numpy as np

from thinwire import driver, job
from thinwire.analysis.paths import PathResult, fit_path
from thinwire.analysis.plan import PathSettings
from thinwire.api import warn_unless_converged
from thinwire.assessment.metrics import Scorer, offered
from thinwire.assessment.records import Metrics
from thinwire.data import Rows, Shard, list_files
from thinwire.engines import make_engine, process
from thinwire.errors import InputError
from thinwire.inputs import own_rows
from thinwire.model import Model
from thinwire.network import mpi
from thinwire.result import Result
from thinwire.settings import Settings


def path(
    data: Any,
    *,
    engine: str = "auto",
    callback: driver.Callback | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> PathResult:
    """Fit a linear model at many strengths of its penalty, and choose one by cross-validation if `cv` is given.

    `data` is as for `fit`. The keywords are the fields of `PathSettings` and those of `Settings`, but for the
    penalty's strengths. `max_rounds` holds for each fit.

    >>> X, y = np.array([[0.0], [1.0], [2.0], [3.0]]), np.array([1.0, 3.0, 5.0, 7.0])
    >>> result = path([(X[:1], y[:1]), (X[1:], y[1:])], alphas=3, eps=0.01)
    >>> result.alphas.round(3), result.coefs[:, 0].round(2)
    (array([2.5  , 0.25 , 0.025]), array([0.  , 1.8 , 1.98]))
    """
    options, plan = PathSettings.split(settings)
    with job.open_job(data, options, engine, checkpoint) as work:
        result = fit_path(work, plan, callback)
    return warn_unless_converged(result)


def evaluate(
    model: Model | Result | str | os.PathLike[str], data: Any, *, site: str | None = None, engine: str = "auto"
) -> Metrics:
    """The metrics of a model, or of a model file, on each node's rows and on all. `data` is as for `fit`.

    With site intercepts, rows belong to the site that they are named after, or else all to `site`.
    """
    with process(engine) as under_mpi:
        if not isinstance(model, Model):
            model = model.model if isinstance(model, Result) else Model.load(model)
        _, ranks = place = mpi.place(under_mpi)
        parts = [data] if isinstance(data, str | os.PathLike) else data
        if isinstance(parts, list | tuple) and parts and all(isinstance(part, str | os.PathLike) for part in parts):
            files = list_files(parts)
            if ranks > len(files):
                raise InputError(f"{ranks} ranks need at least {ranks} files, not {len(files)}")
            parts = (model.schema.read(files[at]) for at in place.share(len(files)))
        shards = [_labelled(model, rows, site) for rows in own_rows(parts, Settings(), place)]
        network = job.connect(make_engine([shard.name for shard in shards], under_mpi), Settings())
        metrics = Scorer(network, shards, model, offered(model.loss)).by_node(model)
        if not metrics.pooled["weight"]:
            raise InputError("there is no row with weight to evaluate")
    return metrics


def _labelled(model: Model, rows: Rows, site: str | None) -> Shard:
    """Rows without a target, or a weight, are left out if the fit left them out."""
    shard, missing = model.schema.transform(rows, site), model.schema.options.missing
    weights, unknown = shard.row_weights, np.isnan(shard.y)
    if missing == "drop":
        weights = np.where(np.isnan(weights), 0.0, weights)
    if not (usable := (weights >= 0) & (weights < np.inf)).all():
        raise rows.error("a weight is negative, missing or infinite", ~usable)
    if unknown.any() and (unknown.all() or missing == "error"):
        raise rows.error(f"the target is missing, or a label that the model lacks, in {unknown.sum():,} rows")
    return replace(shard, y=np.nan_to_num(shard.y), weights=weights * ~unknown)
