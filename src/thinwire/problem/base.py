"""What a method may ask of a problem."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from thinwire.problem.evaluation import Evaluation
from thinwire.problem.hessians import triangle
from thinwire.problem.penalties import Penalty

REACH = 1e-6  # of a difference of gradients, as a share of the point
LocalProx = Callable[[np.ndarray, float], np.ndarray]


@dataclass(frozen=True)
class Smoothness:
    """Lipschitz constants of gradients, one entry per local node."""

    nodes: np.ndarray  # of f_i
    samples: np.ndarray  # the largest among the one-row estimates of f_i
    traces: np.ndarray  # the mean eigenvalue of the bound on the Hessian of f_i


class Problem(ABC):
    """F(x) = sum over all nodes of the data term f_i(x), plus penalty(x). An instance holds one process's f_i.

    A data term need not be a sum over rows: methods and tests ask only for what is here, and take shortcuts where
    `rowwise` offers more. Points are flat. Where a call takes `points`, they are one point for all local nodes, or one
    row each.
    """

    size: int
    penalty: Penalty
    start: np.ndarray
    curvature: float  # a typical second derivative of the sum of the f_i, the same in every process
    gradient_scale: float  # likewise, a typical entry of its gradient at the start
    description: str  # how messages name the f_i
    linear: Any = None  # a `LinearProblem` is its own: its data terms depend on the rows' linear predictions
    rowwise: Any = None  # likewise, if they are sums of a loss over the rows
    is_nonnegative = False  # whether no f_i is ever negative, which gives it a duality gap
    has_gradient = True
    is_smooth = True  # whether gradients are Lipschitz everywhere
    has_prox = False
    is_piecewise_linear = False  # whether it is a linear model with a non-smooth loss, which methods can smooth
    has_own_penalties = False  # whether nodes bring regularisers of their own
    negligible = -np.inf  # an objective this small is an exact fit
    constant = 0.0  # left out of every objective here, and added back in the result
    min_batch = 1  # the fewest rows that a message may describe

    @abstractmethod
    def evaluate(self, points: np.ndarray, batch: int = 0, keys: Any = None) -> Evaluation:
        """Each local f_i and its gradient; with a `batch`, estimates from that many rows, drawn by `keys`."""

    def add_gradient_change(
        self, out: np.ndarray, factor: float, x: np.ndarray, reference: np.ndarray, batch: int, keys: Any
    ) -> None:
        """To `out`, add `factor` times a minibatch's gradient at x less that at `reference`."""
        out += factor * (self.evaluate(x, batch, keys)[1] - self.evaluate(reference, batch, keys)[1])

    def evaluate_for_check(self, x: np.ndarray) -> Evaluation:
        """`evaluate`, with whatever `conjugates` needs."""
        return self.evaluate(x)

    def conjugates(self, x: np.ndarray, at: Evaluation, scales: Sequence[float]) -> np.ndarray:
        """For each local node and scale s, an upper bound on the conjugate of f_i at s times the gradient `at` x.

        At s = 1 it is Fenchel's equality. If no f_i is negative, it is at most 0 at s = 0, and convex in between.
        """
        return np.outer([gradient @ x for gradient in at.gradients] - at.losses, scales)

    def objective_scale(self, objective: float) -> float:
        """What the tolerance is a share of."""
        return abs(objective)

    def hessians(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The lower triangle of each local f_i's Hessian, and an estimate of its relative error.

        By default they come from central differences of gradients, whose lack of symmetry shows their error.
        """
        reach = REACH * (1 + np.abs(x).max())
        changes = [self.evaluate(x + step)[1] - self.evaluate(x - step)[1] for step in reach * np.eye(self.size)]
        matrices = np.swapaxes(changes, 0, 1) / (2 * reach)
        roots = np.sqrt(np.abs(matrices.diagonal(axis1=1, axis2=2)))
        products = roots[:, :, None] * roots[:, None, :]
        errors = np.abs(matrices - matrices.mT) / np.where(products > 0, products, np.inf)
        return np.array([triangle(matrix + matrix.T) / 2 for matrix in matrices]), errors.max(axis=(1, 2))

    def smoothness(self) -> Smoothness:
        """For the methods that need it. For a loss with no bound on its curvature, these take a typical one."""
        raise NotImplementedError

    def local_prox(self, memory: dict[str, np.ndarray]) -> LocalProx:
        """If it `has_prox`: the function (inputs, step) -> each f_i's prox. It keeps its warm starts in `memory`."""
        raise NotImplementedError

    def local_penalties(self, nodes: int) -> LocalProx:
        """The function (inputs, step) -> the prox of each local node's part of the penalty."""
        return lambda inputs, step: self.penalty.prox_rows(inputs, step / nodes)

    def work(self, batch: int = 0) -> float:
        """A rough count of the entries that `evaluate` reads on each node."""
        return float(self.size)
