"""Rough costs, in entries of a pass over the rows. They decide what is worth computing, so the clock never does."""

import numpy as np

from thinwire.problem.base import Problem
from thinwire.problem.linear import LinearProblem
from thinwire.problem.losses import Squared

BLOCK_LIMIT = 2000  # the most coordinates of a dense Hessian
CALL_WORK = 2e5  # the interpreter's time in a round
BLAS_SPEEDUP = 8  # multiplications in a matrix product, for the time of one in a pass over dense rows
SPARSE_COST = 4  # of a sparse entry in a pass, over that of a dense one


def can_pool_hessian(problem: Problem, nodes: int, size: int) -> bool:
    """Whether a Hessian in so many coordinates from every node fits in memory, and holds beyond its own point."""
    is_steady = isinstance(problem, LinearProblem) and (problem.loss.is_exponential or type(problem.loss) is Squared)
    return is_steady and 0 < size <= BLOCK_LIMIT and nodes * size**2 <= 5e7


def round_work(problem: Problem, nodes: int) -> float:
    """Of a round on all nodes."""
    return nodes * problem.work() + CALL_WORK


def block_work(problem: LinearProblem, counts: np.ndarray, stride: int, factored: bool) -> float:
    """Of the coordinator's Hessian from every `stride`-th row, in coordinates that `counts` of its rows have."""
    rows, size = int(problem.rows.starts[1]), len(counts)
    products = min((counts.sum() / rows) ** 2 if problem.rows.outputs == 1 else np.inf, size**2 / BLAS_SPEEDUP)
    factoring = factored * size**3 / (6 * BLAS_SPEEDUP) / (1 if problem.rows.is_dense(0) else SPARSE_COST)
    return float(rows / stride * products / 2 + 2 * size**2 + factoring)
