"""The test for problems that have no duality gap: the decrease that a Newton step still promises.

A small gradient alone shows nothing where the objective is nearly flat. So the gradient is measured against the pooled
Hessian, and in directions whose curvature that cannot resolve, against the least that is allowed for.
"""

import numpy as np

from thinwire.certificate.criteria import PURPOSE, WORST_CONDITION
from thinwire.problem.hessians import Spectrum, from_triangle
from thinwire.problem.linear import LinearProblem
from thinwire.protocols.run import Run

MARGIN = 0.1  # of the tolerance, since the objective is only roughly quadratic
DIFFERENCES = 1e-6  # of the largest eigenvalue: what a Hessian from differences of gradients resolves at best


def is_stationary(run: Run, x: np.ndarray, objective: float, gradients: np.ndarray) -> bool:
    """Costs one round trip, and 8 bytes for each pair of coefficients."""
    problem, network = run.problem, run.network
    triangles, errors = problem.hessians(x)
    totals, reply = network.total(np.column_stack([errors, gradients, triangles]), PURPOSE), None
    if totals is not None:
        error, gradient, triangle = np.split(totals, [1, 1 + len(x)])
        is_exact = isinstance(problem, LinearProblem)
        resolution = None if is_exact else max(DIFFERENCES, 10 * float(error[0]))
        left = (
            _decrement(run, x, gradient, from_triangle(triangle), resolution) if np.isfinite(totals).all() else np.inf
        )
        reply = np.array([left <= MARGIN * max(run.tol, 1e-9) * problem.objective_scale(objective)])
    return bool(network.share(reply, 1, PURPOSE)[0])


def _decrement(run: Run, x: np.ndarray, gradient: np.ndarray, hessian: np.ndarray, resolution: float | None) -> float:
    """Half the squared Newton decrement, in the coefficients that the penalty does not hold in place."""
    penalty, diagonal = run.problem.penalty, hessian.diagonal()
    curvatures = np.where(diagonal > 0, diagonal, run.problem.curvature)
    residual, moving = gradient, np.ones(len(x), bool)
    if not penalty.is_zero:
        lower, residual, upper = (
            curvatures * (x - penalty.metric_prox(x - factor * gradient / curvatures, 1 / curvatures))
            for factor in (0.999, 1.0, 1.001)
        )
        moving = (lower != 0) | (upper != 0)
    hessian = hessian + np.diag(np.broadcast_to(penalty.split_ridge()[0], x.shape))
    scale = curvatures[moving] ** -0.5
    spectrum = Spectrum.of(hessian[np.ix_(moving, moving)] * scale * scale[:, None], resolution)
    residual = residual[moving] * scale
    unresolved = residual @ spectrum.null_space
    return float(residual @ spectrum.solve(residual) + WORST_CONDITION**2 * MARGIN * unresolved @ unresolved) / 2
