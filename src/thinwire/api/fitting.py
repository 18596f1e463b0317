"""The functions that users call."""

import time
import warnings
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from thinwire._utils.errors import InputError
from thinwire.methods import check_pairing, driver
from thinwire.problem.functions import FunctionProblem, LocalFunction
from thinwire.problem.penalties import ElasticNetPenalty, Penalty
from thinwire.protocols.run import Run
from thinwire.protocols.setup import survey
from thinwire.results.result import NotConvergedWarning, Result, Solution
from thinwire.runtime import job
from thinwire.runtime.backends import make_engine, process
from thinwire.runtime.checkpoint import Folder
from thinwire.settings import RunSettings, Settings

Outcome = TypeVar("Outcome", bound=Solution)


def fit(
    data: Any,
    *,
    engine: str = "auto",
    callback: driver.Callback | None = None,
    checkpoint: Folder | None = None,
    **settings: Any,
) -> Result:
    """Fit a linear model to rows that stay on their nodes.

    `data` has one entry per node: a file, a DataFrame, or `(X, y[, weights[, offset]])`. The keywords are the fields
    of `Settings`. Under `mpiexec`, every rank calls this with the job's files, or with its own arrays;
    `engine="local"` keeps a rank's fit to itself. The run is saved in the folder `checkpoint`, and resumed from it.

    >>> X, y = np.array([[0.0], [1.0], [2.0], [3.0]]), np.array([1.0, 3.0, 5.0, 7.0])
    >>> result = fit([(X[:1], y[:1]), (X[1:], y[1:])], loss="squared", l1=0.25)
    >>> result.converged, round(float(result.coef[0]), 3)
    (True, 1.8)
    """
    with job.open_job(data, Settings.from_keywords(settings), engine, checkpoint) as work:
        result = work.fit(callback)
    return warn_unless_converged(result)


def minimize(
    functions: Sequence[LocalFunction],
    start: Any,
    penalty: Penalty | None = None,
    *,
    engine: str = "auto",
    callback: driver.Callback | None = None,
    **settings: Any,
) -> Solution:
    """Minimise the sum of the user's own convex functions, one per node, plus a penalty.

    The keywords are the fields of `RunSettings`. Under `mpiexec`, every rank gives its own nodes' functions.
    """
    options, started, start = RunSettings.from_keywords(settings), time.perf_counter(), np.array(start, np.float64)
    if not (start.size and np.isfinite(start).all()):
        raise InputError("the start must hold finite numbers")
    with process(engine) as under_mpi:
        network = job.connect(make_engine([f"function {at}" for at in range(len(functions))], under_mpi), options)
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
