"""The functions that users call."""

import os
import warnings
from typing import Any

import numpy as np

from thinwire._utils.errors import DataWarning, InputError
from thinwire.api.fitting import warn_unless_converged
from thinwire.data import Rows, Shard, check_reading, list_files
from thinwire.methods import driver
from thinwire.network import mpi
from thinwire.results.metrics import Scorer, offered
from thinwire.results.model import Model
from thinwire.results.records import Metrics
from thinwire.results.result import Result
from thinwire.runtime import job
from thinwire.runtime.backends import make_engine, process
from thinwire.runtime.inputs import node_list, node_rows
from thinwire.selection.paths import PathResult, fit_path
from thinwire.settings import Settings
from thinwire.settings.path import PathSettings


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
    model: Model | Result | str | os.PathLike[str],
    data: Any,
    *,
    site: str | None = None,
    engine: str = "auto",
    **reading: Any,
) -> Metrics:
    """The metrics of a model, or of a model file, on each node's rows and on all. `data` is as for `fit`.

    Missing cells are treated as in the fit, and a `DataWarning` counts any rows left out. With site intercepts, rows
    belong to the site that their file is named after, or else all to `site`; arrays and DataFrames may also be given
    one for each site, as in the fit. Further keywords say how to read files, as in `fit`.
    """
    check_reading(reading)
    with process(engine) as under_mpi:
        if not isinstance(model, Model):
            model = model.model if isinstance(model, Result) else Model.load(model)
        (rank, ranks), parts = (place := mpi.place(under_mpi)), node_list(data)
        if all(isinstance(part, str | os.PathLike) for part in parts):
            files = list_files(parts)
            if ranks > len(files):
                raise InputError(f"{ranks} ranks need at least {ranks} files, not {len(files)}")
            parts = [files[at] for at in place.share(len(files))]
        prefix, schema, shards = f"rank {rank}, " if ranks > 1 else "", model.schema, []
        own_sites = [name for name in schema.sites if name.startswith(prefix)]
        for node, part in enumerate(parts):
            if isinstance(part, str | os.PathLike):
                rows = schema.read(part, labelled=True, reading=reading)
            elif site is None and len(schema.sites) > 1 and len(parts) != len(own_sites):
                raise InputError(
                    "the model has an intercept for each site; give rows for each, or say which site these are"
                )
            else:
                rows = node_rows(part, f"{prefix}node {node}", schema.options_for_new_rows(True, reading))
            shards.append(_labelled(model, rows, site))
        network = job.connect(make_engine([shard.name for shard in shards], under_mpi), Settings())
        metrics = Scorer(network, shards, model, offered(model.loss)).by_node(model)
        if not metrics.pooled["weight"]:
            raise InputError("there is no row with weight to evaluate")
    return metrics


def _labelled(model: Model, rows: Rows, site: str | None) -> Shard:
    shard = model.schema.transform(rows, site, labelled=True)
    if (unknown := np.isnan(shard.y)).any():
        raise rows.error(f"the target is missing, or a label that the model lacks, in {unknown.sum():,} rows")
    if left_out := len(rows) - len(shard.y):
        problem = f"{left_out:,} of {len(rows):,} rows have missing cells, and are left out as in the fit"
        warnings.warn(str(rows.error(problem)), DataWarning, stacklevel=3)
    return shard
