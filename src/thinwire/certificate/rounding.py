"""The sum of rounded gradients behind a test: how finely it is rounded, and the checksum that vouches for it."""

import math
from functools import lru_cache

import numpy as np

from thinwire._utils.errors import NodeError
from thinwire.certificate.duality import measured_scales
from thinwire.certificate.verdict import PURPOSE
from thinwire.compression.integers import pack_scale
from thinwire.problem.linear import LinearProblem
from thinwire.protocols.certificate import Candidate
from thinwire.protocols.run import Run
from thinwire.protocols.tracked import Precision, Runs, TrackedSum

SHARE = 1 / 20  # of the tolerance, for rounding
FINEST = 2.0**-48  # of a typical gradient; float64 errors in the nodes' own sums are as large
CHECKSUM_ROUNDING = 2.0**-44  # of its terms: well above what other processors change, and far below a rounding step
UNEQUAL = (
    "the nodes' sums do not add up, so nothing can be proven; give every process the same settings, and run the same, "
    "unchanged release of thinwire everywhere"
)


def precision_for(
    run: Run, candidate: Candidate, tol: float, objective: float, cost: float, reference: np.ndarray | None = None
) -> Precision:
    """Steps so fine that rounding takes its share of `tol`. Every process gets the same bits.

    `cost` is how fast the losses' part of the gap grows as the dual point shrinks. Where there is a `reference` (see
    `duality.ridge_reference`), only the squares of errors count.
    """
    problem, x = run.problem, candidate.point
    reach = np.abs(x).sum() + math.sqrt(problem.size * abs(objective) / problem.curvature)
    budget = tol * abs(objective) * SHARE
    wanted, share = budget / (reach or 1), budget / (cost + abs(problem.penalty.value(x)) or 1)
    if not problem.is_nonnegative:
        wanted = tol * SHARE * problem.gradient_scale / math.sqrt(problem.size)
    wanted, share, budget, finest = (pack_scale(v)[1] for v in (wanted, share, budget, problem.gradient_scale * FINEST))
    tolerances = problem.penalty.tolerances(x.shape, share, budget)
    steps = np.minimum(wanted, tolerances)
    if reference is not None:
        steps = np.where(problem.penalty.split_ridge()[0] > 0, np.maximum(steps, tolerances / 8), steps)
    steps *= 2 / run.network.nodes
    np.maximum(steps, finest, out=steps)
    if candidate.coarse is None:
        return Precision(steps, Runs.whole(len(x)))
    return Precision(np.maximum(steps, candidate.coarse, out=steps), Runs.split(candidate.coarse == 0))


def scaling_cost(run: Run, objective: float) -> float:
    """The `cost` of shrinking a dual point. It is small where nodes measure a curved conjugate at a shrunken one."""
    linear = run.problem.rowwise
    return abs(objective) * (1 if linear is None or linear.loss.has_straight_tails else math.sqrt(run.tol) / 2)


def products(gradients: np.ndarray, v: np.ndarray | None) -> list[np.ndarray]:
    """Each node's gradient times v, as a list of that one column, or of none. One node at a time, so that the bits do
    not depend on which nodes share a process."""
    return [] if v is None else [np.array([gradient @ v for gradient in gradients])]


def checked_sum(
    run: Run, x: np.ndarray, tracked: TrackedSum, gradients: np.ndarray, scalars: np.ndarray, precision: Precision
) -> tuple[np.ndarray, np.ndarray] | None:
    """`tracked.update`, with a checksum of all that a node and the coordinator each work out for themselves.

    That is the last sum, the rounding steps, the point and the columns' centres and scales. If a node's differ, as
    under other tuning constants, the sum is not what the coordinator takes it for, and proves nothing.
    """
    problem, network, typical = run.problem, run.network, run.problem.gradient_scale
    if network.topology is not None or network.nodes == 1:  # a graph's processes are one user's
        return tracked.update(network, gradients, scalars, precision, PURPOSE)
    probe = _probe(len(x))
    terms = [probe @ precision.steps, problem.curvature * (probe @ x), typical * measured_scales(run.tol)[0]]
    if problem.rowwise is not None:
        terms.append(typical * scaling_checksum(problem.rowwise))
    expected = probe @ tracked.heard[0] + network.nodes * sum(terms) if network.is_coordinator else 0.0
    own = np.nan_to_num(products(tracked.sent, probe)[0] + sum(terms))
    totals = tracked.update(network, gradients, np.column_stack([scalars, own]), precision, PURPOSE)
    if totals is None:
        return None
    sizes = np.abs(terms).sum() + problem.curvature * np.abs(x).sum() + len(x) ** 0.5 * (tracked.round_off + typical)
    if CHECKSUM_ROUNDING * network.nodes * sizes < abs(totals[1][-1] - expected) < np.inf:
        raise NodeError(UNEQUAL)
    return totals[0], totals[1][:-1]


def scaling_checksum(problem: LinearProblem) -> float:
    """Of the columns' centres and scales, which each process works out for itself."""
    scale, centre = problem.rows.scaling
    probe = _probe(problem.size)[: len(scale)]
    return float(probe @ np.log(scale) + np.arcsinh(probe @ (scale * centre))) / problem.size


def check_scaling(problem: LinearProblem, nodes: int, total: float) -> None:
    """`total` is the sum of all nodes' `scaling_checksum`."""
    own = scaling_checksum(problem)
    if CHECKSUM_ROUNDING * nodes * (1 + abs(own)) < abs(total - nodes * own) < np.inf:
        raise NodeError(UNEQUAL)


@lru_cache(1)
def _probe(size: int) -> np.ndarray:
    """Uneven weights, so that errors in different entries do not cancel."""
    return 1 + np.arange(size) * 0.6180339887498949 % 1
