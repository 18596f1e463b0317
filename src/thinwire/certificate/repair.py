"""A lower bound that the coordinator builds alone, by moving the slopes of its own rows.

The other nodes' slopes stay the loss's derivatives at x. Its own take a Newton step that cancels the pooled optimality
residual. The gap is then about the true error over its share of the rows, where scaling would leave a square root.
"""

import numpy as np
from scipy.linalg import lapack

from thinwire.certificate import duality
from thinwire.problem.hessians import hessian
from thinwire.problem.linear import LinearProblem

ATTEMPTS = 4
JITTER, FREE_JITTER = 1e-9, 1e-12  # let dependent columns be factored


def bound_from_own_rows(
    problem: LinearProblem, x: np.ndarray, pooled: duality.DualPoint, own_gradient: np.ndarray, watched: np.ndarray
) -> float:
    """`pooled` has all nodes' gradients at x, but only the other nodes' conjugates.

    Only the coordinates `watched` are repaired. Whatever the repair achieves, the bound rests on a fresh pass.
    """
    own, free, watched = problem.first_node(), pooled.free, np.union1d(watched, pooled.free)
    slopes = problem.rows.slopes[problem.rows.node_rows[0]]
    spare = duality.room(own, slopes)
    shift = _shift(problem, hessian(own.rows, 0, spare, watched), x, pooled.v, watched, free)
    slopes = duality.shift_slopes(own, slopes, spare, watched, shift)
    change, tilt = own.rows.backward(slopes)[0] - own_gradient, duality.tilt(problem.penalty, x, free)
    repaired = pooled._replace(
        v=pooled.v + change,
        tilted=pooled.tilted + (0.0 if tilt is None else float(change @ tilt)),
        conjugates=pooled.conjugates + duality.conjugate_sums(own, slopes, pooled.scales)[0],
    )
    missed = np.abs(repaired.v[free] + problem.penalty.gradient(x, free)).max(initial=0)
    return duality.lower_bound(problem.penalty, x, repaired) if missed <= 1e-13 * problem.gradient_scale else -np.inf


def _shift(
    problem: LinearProblem, matrix: np.ndarray, x: np.ndarray, v: np.ndarray, watched: np.ndarray, free: np.ndarray
) -> np.ndarray:
    """The t for which v - matrix t meets the penalty. Coordinates with slack may drift; one that runs out is pinned."""
    (ridge, rest), step = problem.penalty.split_ridge(), 1 / problem.curvature
    slope, is_free = v + ridge * x, np.isin(watched, free)
    jitter = np.where(is_free, FREE_JITTER, JITTER) * (matrix.diagonal() + 1e-3 * matrix.diagonal().mean())
    matrix.flat[:: len(watched) + 1] += np.where(is_free, 0, np.broadcast_to(ridge, x.shape)[watched]) + jitter
    shift, pinned, loose = np.zeros(len(watched)), is_free.copy(), np.ones(len(watched), bool)
    for _ in range(ATTEMPTS):
        residual = ((x - rest.prox(x - step * slope, step)) / step)[watched]
        residual[is_free] = v[free] + problem.penalty.gradient(x, free)
        residual[~loose] = 0
        if not residual.any():
            break
        pinned |= residual != 0
        factor, failed = lapack.dpotrf((matrix if pinned.all() else matrix[pinned][:, pinned]).T, lower=1, clean=0)
        if failed:
            break
        move = lapack.dpotrs(factor, residual[pinned], lower=1)[0]
        move += lapack.dpotrs(factor, (jitter * is_free)[pinned] * move, lower=1)[0]  # free equations hold exactly
        shift[pinned] += move
        slope[watched] -= move @ matrix[pinned]
        loose = ~pinned
    return shift
