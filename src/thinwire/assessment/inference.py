"""Standard errors of an unpenalised fit, from one sum of the nodes' Hessians."""

import numpy as np

from thinwire.assessment.records import Inference
from thinwire.model import Model
from thinwire.problem import hessians
from thinwire.problem.linear import LinearProblem
from thinwire.protocols.run import Run
from thinwire.settings import Settings

PURPOSE = "inference"
RATIOS = {"logistic": "odds ratio", "multinomial": "odds ratio", "poisson": "rate ratio"}
FLAT = 1e-12  # an eigenvalue below this share of the largest marks collinear columns


def infer(run: Run, model: Model, settings: Settings) -> Inference:
    """Costs two round trips, and 8 bytes for each pair of coefficients; robust errors cost twice that."""
    problem, network, robust = run.problem, run.network, settings.inference == "robust"
    assert isinstance(problem, LinearProblem)
    rows, total = problem.rows, problem.pooled.weight
    losses = problem.evaluate(problem.point(model.coef.T, model.intercept))[0]
    own = [
        [np.count_nonzero(rows.weights[at]), shard.weights is not None and (shard.weights % 1).any(), loss]
        for shard, at, loss in zip(rows.shards, rows.node_rows, losses, strict=True)
    ]
    weighty, fractional, mean_loss = network.all_total(np.array(own), PURPOSE)

    outputs = max(rows.outputs - 1, 1)  # the first of several classes is the reference
    size = (rows.width + rows.intercept) * outputs
    sums = [
        np.concatenate([hessians.triangle(matrix) for matrix in _matrices(problem, node, robust, not fractional)])
        for node in range(len(rows.shards))
    ]
    totals, reply = network.total(np.array(sums), PURPOSE), None
    if totals is not None:
        matrices = np.array([hessians.from_triangle(part) for part in totals.reshape(1 + robust, -1)])
        variances, rank = _variances(matrices, np.kron(_to_users_units(problem), np.eye(outputs)))
        freedom = (weighty if fractional else np.rint(total)) - rank
        if problem.loss.name == "squared" and not robust:
            variances *= 2 * mean_loss * total / freedom if freedom > 0 else np.nan
        reply = np.append(freedom, np.sqrt(variances / total))
    shared = network.share(reply, 1 + size, PURPOSE)

    estimate = np.column_stack([*[np.ravel(model.intercept)] * rows.intercept, np.atleast_2d(model.coef)])
    errors = shared[1:].reshape(-1, outputs).T
    return Inference(
        terms=["(intercept)"] * rows.intercept + model.schema.features,
        estimate=estimate[0] if rows.outputs == 1 else estimate[1:] - estimate[0],
        standard_error=errors[0] if rows.outputs == 1 else errors,
        degrees_of_freedom=float(shared[0]) if problem.loss.name == "squared" and not robust else None,
        level=settings.confidence,
        ratio_name=RATIOS.get(problem.loss.name),
        errors="robust" if robust else "classical",
        weights_are_counts=not fractional,
    )


def _matrices(problem: LinearProblem, node: int, robust: bool, counts: bool) -> list[np.ndarray]:
    """A node's Hessian and, for robust errors, the sum of the outer products of its rows' gradients."""
    rows = problem.rows
    at, coordinates, first = rows.node_rows[node], np.arange(rows.size), int(rows.outputs > 1)
    hessian = hessians.hessian(rows, node, rows.curvatures, coordinates[coordinates % rows.outputs >= first])
    if not robust:
        return [hessian]
    slopes, lines = rows.slopes[at].reshape(-1, rows.outputs)[:, first:], np.arange(rows.width + rows.intercept)
    again = 1.0 if counts else rows.weights[at] * problem.pooled.weight  # a precision weight counts twice
    products, outputs = np.empty_like(hessian), slopes.shape[1]
    for a in range(outputs):
        for b in range(a + 1):
            factors = again * slopes[:, a] * slopes[:, b]
            gram = hessians.gram(rows, node, factors, lines) - hessians.gram(rows, node, -factors, lines)
            products[a::outputs, b::outputs] = products[b::outputs, a::outputs] = gram
    return [hessian, products]


def _to_users_units(problem: LinearProblem) -> np.ndarray:
    """The linear map from one output's part of a point to its intercept and coefficients."""
    coefficients = np.diag(1 / problem.pooled.scale)
    if not problem.rows.intercept:
        return coefficients
    intercept = np.append(-problem.pooled.centre / problem.pooled.scale, 1.0)
    return np.vstack([intercept, np.pad(coefficients, ((0, 0), (0, 1)))])


def _variances(matrices: np.ndarray, transform: np.ndarray) -> tuple[np.ndarray, int]:
    """Those of the transformed point, NaN where the rows do not determine it; and the Hessian's rank."""
    if not np.isfinite(matrices).all():
        return np.full(len(transform), np.nan), 0
    diagonal = matrices[0].diagonal()
    scale = np.where(diagonal > 0, diagonal, 1.0) ** -0.5
    matrices, transform = matrices * scale * scale[:, None], transform * scale
    values, vectors = np.linalg.eigh(matrices[0])
    firm = values > FLAT * values[-1]
    solved = (transform @ vectors[:, firm] / values[firm]) @ vectors[:, firm].T
    variances = (solved @ matrices[-1] * solved).sum(axis=1).clip(0)
    loose = np.linalg.norm(transform @ vectors[:, ~firm], axis=1) > 1e-6 * np.linalg.norm(transform, axis=1)
    return np.where(loose, np.nan, variances), int(firm.sum())
