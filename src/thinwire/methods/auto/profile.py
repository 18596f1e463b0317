"""What the coordinator knows of a problem before any step: its columns, its penalty, and what things cost."""

import numpy as np

from thinwire.methods.auto.tuning import TUNING
from thinwire.problem.base import Problem


class Profile:
    """It holds no state of the run, so checkpoints leave it out.

    Attributes
    ----------
    linear : LinearProblem or None
        The problem, if it is a linear model.
    own_rows, own_share : int, float
        The coordinator's rows, and their share of all weight.
    is_untypical : bool
        Whether those rows differ so much from the rest that a large block of their Hessian would mislead.
    mean_squares, counts : ndarray
        For each coordinate, its column's pooled mean square, and how many of the coordinator's rows have it.
    ridge, penalty : ndarray, Penalty
        The weights of the penalty's l2 part, which joins the quadratic model, and the rest of the penalty.
    round_work : float
        The cost of a round on all nodes, in entries of a pass over the rows.
    """

    def __init__(self, problem: Problem, nodes: int, tol: float = 0.0) -> None:
        self.problem, self.linear, self.nodes, self.tol = problem, problem.linear, nodes, tol
        self.round_work = nodes * problem.work() + TUNING.call_work
        ridge, self.penalty = problem.penalty.split_ridge()
        self.has_ridge, self.ridge = bool(np.any(ridge)), np.zeros(problem.size)  # unwritten zeros take no memory
        if self.has_ridge:
            self.ridge += ridge
        self.own_rows, self.own_share, self.outputs, self.is_untypical = 0, 0.0, 1, False
        self.mean_squares, self.counts = np.ones(problem.size), np.zeros(problem.size)
        if self.linear is not None:
            rows, view = self.linear.rows, self.linear.pooled.view
            self.own_rows, self.own_share, self.outputs = int(rows.starts[1]), self.linear.first_share, rows.outputs
            by_chance = 2 / max(self.own_rows, 1)
            self.is_untypical = problem.size > TUNING.small_block and view.unlikeness > TUNING.unlike_rows + by_chance
            squares = np.append(view.squares.clip(TUNING.least_mean_square), 1)
            counts = np.append(rows.entry_counts(0) * view.varies, self.own_rows)
            self.mean_squares, self.counts = (part.repeat(self.outputs)[: problem.size] for part in (squares, counts))

    def block_work(self, coordinates: np.ndarray, stride: int, factored: bool) -> float:
        """The cost of the coordinator's Hessian in some coordinates, from every `stride`-th of its rows."""
        counts, speedup = self.counts[coordinates], TUNING.blas_speedup
        size, entry_cost = len(counts), 1 if self.linear.rows.is_dense(0) else TUNING.sparse_cost
        products = min((counts.sum() / self.own_rows) ** 2 if self.outputs == 1 else np.inf, size**2 / speedup)
        factoring = factored * size**3 / (6 * speedup * entry_cost)
        return float(self.own_rows / stride * products / 2 + 2 * size**2 + factoring)
