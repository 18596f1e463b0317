"""`path` and `evaluate`."""

from __future__ import annotations

import os
import warnings
from functools import partial
from typing import Any

import numpy as np

from thinwire._utils.errors import DataWarning, InputError
from thinwire._utils.storage import AnyPath
from thinwire.api.fitting import warn_unless_converged
from thinwire.clusters import is_on_cluster, on_cluster
from thinwire.data import Rows, Shard, check_reading, list_files
from thinwire.frames import options_for
from thinwire.methods.driver import Callback
from thinwire.results.metrics import Scorer, offered
from thinwire.results.model import Model
from thinwire.results.records import Metrics
from thinwire.results.result import Result
from thinwire.runtime import job
from thinwire.runtime.backends import Backend, process
from thinwire.runtime.inputs import node_list, node_rows, own_files
from thinwire.runtime.start import as_model
from thinwire.selection.paths import PathResult, fit_path
from thinwire.settings import Settings, takes
from thinwire.settings.catalogue import FOR_PATH, FOR_READING
from thinwire.settings.path import PathSettings


@takes(FOR_PATH)
def path(
    data: Any,
    *,
    engine: str | Backend = "auto",
    callback: Callback | None = None,
    checkpoint: AnyPath | None = None,
    **settings: Any,
) -> PathResult:
    """Fit a linear model at many strengths of its penalty, and choose one by cross-validation if `cv` is given.

    At strength alpha the penalty is alpha (l1_ratio |w|_1 + (1 - l1_ratio) |w|^2 / 2). `max_rounds` holds for each fit.

    Parameters
    ----------
    data
        One entry for each node, as for `fit`.

    Returns
    -------
    PathResult
        The chosen model, and all others. Without `cv`, the chosen one is that of the weakest penalty.

    Raises
    ------
    InputError
        If the data or a keyword is wrong.

    Examples
    --------
    >>> import numpy as np, thinwire
    >>> X, y = np.array([[0.0], [1.0], [2.0], [3.0]]), np.array([1.0, 3.0, 5.0, 7.0])
    >>> result = thinwire.path([(X[:1], y[:1]), (X[1:], y[1:])], alphas=3, eps=0.01)
    >>> result.alphas.round(3), result.coefs[:, 0].round(2)
    (array([2.5  , 0.25 , 0.025]), array([0.  , 1.8 , 1.98]))
    """
    options, plan = PathSettings.split(settings)
    if is_on_cluster(data, engine):
        return on_cluster(path, data, options, callback=callback, checkpoint=checkpoint, **settings)
    with job.open_job(data, options, engine, checkpoint) as work:
        result = fit_path(work, plan, callback)
    return warn_unless_converged(result)


@takes(FOR_READING)
def evaluate(
    model: Model | Result | AnyPath,
    data: Any,
    *,
    site: str | None = None,
    engine: str | Backend = "auto",
    **reading: Any,
) -> Metrics:
    """Measure a model on each node's rows, and on all.

    Parameters
    ----------
    model
        A result, a model, or the path of a model file.
    data
        One entry for each node, as for `fit`. Missing cells are treated as in the fit.
    site
        With site intercepts, the site of the rows, unless their file is named after one. Arrays and DataFrames need
        none if there is one for each site, as in the fit.

    Returns
    -------
    Metrics
        Each metric by name, for the `pooled` rows and for each of the `sites`.

    Warns
    -----
    DataWarning
        If rows are left out for missing cells.

    Examples
    --------
    >>> import numpy as np, thinwire
    >>> X, y = np.array([[0.0], [1.0], [2.0], [3.0]]), np.array([1.0, 3.0, 5.0, 7.0])
    >>> metrics = thinwire.evaluate(thinwire.fit((X, y), l1=0.25), [(X[:2], y[:2]), (X[2:], y[2:])])
    >>> round(metrics.pooled["r2"], 2), list(metrics.sites)
    (0.99, ['node 0', 'node 1'])
    """
    check_reading(reading)
    if is_on_cluster(data, engine):
        options = options_for((model := as_model(model)).schema, data, labelled=True, reading=reading)
        return on_cluster(partial(evaluate, model), data, options, site=site, **reading)
    with process(engine) as backend:
        model = as_model(model)
        rank, ranks, parts = backend.rank, backend.ranks, node_list(data)
        if all(isinstance(part, str | os.PathLike) for part in parts):
            parts = own_files(list_files(parts), backend)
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
        network = job.connect(backend.make_engine([shard.name for shard in shards]), Settings())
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
