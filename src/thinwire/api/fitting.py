"""`fit` and `minimize`."""

from __future__ import annotations

import time
import warnings
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from thinwire._utils.errors import InputError
from thinwire._utils.storage import AnyPath
from thinwire.clusters import is_on_cluster, on_cluster
from thinwire.methods import check_pairing, driver
from thinwire.methods.driver import Callback
from thinwire.problem.functions import FunctionProblem, LocalFunction
from thinwire.problem.penalties import ElasticNetPenalty, Penalty
from thinwire.protocols.run import Run
from thinwire.protocols.setup import survey
from thinwire.results.result import NotConvergedWarning, Result, Solution
from thinwire.runtime import job
from thinwire.runtime.backends import Backend, process
from thinwire.settings import RunSettings, Settings, takes
from thinwire.settings.catalogue import FOR_FIT, FOR_MINIMIZE

Outcome = TypeVar("Outcome", bound=Solution)


@takes(FOR_FIT)
def fit(
    data: Any,
    *,
    engine: str | Backend = "auto",
    callback: Callback | None = None,
    checkpoint: AnyPath | None = None,
    **settings: Any,
) -> Result:
    """Fit a linear model to rows that stay on their nodes, and prove that it is the optimum of the pooled rows.

    It minimises the rows' weighted mean loss, plus l1 |w|_1 + l2 |w|^2 / 2 or another penalty. Under ``mpiexec``,
    every rank calls it with the job's files, or with its own arrays.

    Parameters
    ----------
    data
        One entry for each node: a file, a DataFrame, or ``(X, y[, weights[, offset]])`` with X dense or sparse.
        A single entry needs no list, and a folder stands for its files. Or one frame or array of Dask or Spark, whose
        workers are then the nodes.

    Returns
    -------
    Result
        The model, the proof and the traffic. It prints as a summary.

    Raises
    ------
    InputError
        If the data or a keyword is wrong.

    Warns
    -----
    NotConvergedWarning
        If the fit ends before it meets `tol`.

    See Also
    --------
    path : Choose the penalty's strength by cross-validation.
    serve : Fit to the rows of other organisations.

    Examples
    --------
    >>> import numpy as np, thinwire
    >>> X, y = np.array([[0.0], [1.0], [2.0], [3.0]]), np.array([1.0, 3.0, 5.0, 7.0])
    >>> result = thinwire.fit([(X[:1], y[:1]), (X[1:], y[1:])], loss="squared", l1=0.25)
    >>> result.converged, result.coef.round(3)
    (True, array([1.8]))
    """
    options = Settings.from_keywords(settings)
    if is_on_cluster(data, engine):
        return on_cluster(fit, data, options, callback=callback, checkpoint=checkpoint, **settings)
    with job.open_job(data, options, engine, checkpoint) as work:
        result = work.fit(callback)
    return warn_unless_converged(result)


@takes(FOR_MINIMIZE)
def minimize(
    functions: Sequence[LocalFunction],
    start: Any,
    penalty: Penalty | None = None,
    *,
    engine: str | Backend = "auto",
    callback: Callback | None = None,
    **settings: Any,
) -> Solution:
    """Minimise the sum of your own convex functions, one for each node, plus a penalty.

    Parameters
    ----------
    functions
        One for each node. Under ``mpiexec``, every rank gives those of its own nodes.
    start
        The first point, an array of any shape.
    penalty
        A regulariser or constraint for all nodes.

    Returns
    -------
    Solution
        The point, in the shape of `start`, and the run that found it.

    Raises
    ------
    InputError
        If a keyword is wrong, or the method needs something that the functions lack.

    Examples
    --------
    >>> import numpy as np, thinwire
    >>> def distance_to(c):
    ...     return thinwire.LocalFunction(lambda x: np.sum((x - c) ** 2), gradient=lambda x: 2 * (x - c))
    >>> thinwire.minimize([distance_to(1.0), distance_to(3.0)], start=[0.0]).coef.round(3)
    array([2.])
    """
    options, started, start = RunSettings.from_keywords(settings), time.perf_counter(), np.array(start, np.float64)
    if not (start.size and np.isfinite(start).all()):
        raise InputError("the start must hold finite numbers")
    if not all(isinstance(function, LocalFunction) for function in functions):
        raise InputError("give each node's function as thinwire.LocalFunction(value, gradient)")
    with process(engine) as backend:
        network = job.connect(backend.make_engine([f"function {at}" for at in range(len(functions))]), options)
        problem = FunctionProblem(functions, start, penalty or ElasticNetPenalty())
        survey(network, problem)
        if problem.has_own_penalties and penalty is not None:
            raise InputError("give one penalty for all nodes, or each function its own, but not both")
        check_pairing(options.solver, problem, network.topology is not None)
        run = Run(problem, network, options.seed, options.tol)
        progress = driver.solve(run, options.solver, driver.begin(run, options.solver), options.max_rounds, callback)
        solution = Solution(coef=progress.point.reshape(start.shape), **job.figures(run, options, progress, started))
    return warn_unless_converged(solution)


def warn_unless_converged(outcome: Outcome) -> Outcome:
    if not outcome.converged and outcome.stopped_by != driver.CALLBACK:
        warnings.warn(outcome.shortfall, NotConvergedWarning, stacklevel=3)
    return outcome
