"""Standard errors of an unpenalised fit, from one sum of the nodes' Hessians."""

import numpy as np

from thinwire.problem import hessians
from thinwire.problem.linear import LinearProblem
from thinwire.problem.rows import Keep
from thinwire.protocols.run import Run
from thinwire.results.model import Model
from thinwire.results.records import Inference
from thinwire.results.terms import Undetermined, term_names, terms_along
from thinwire.settings import Settings

PURPOSE = "inference"


def infer(run: Run, x: np.ndarray, model: Model, settings: Settings, undetermined: Undetermined | None) -> Inference:
    """Costs one round trip, and 8 bytes for each pair of coefficients; robust errors cost twice that."""
    problem, network = run.problem.rowwise, run.network
    rows, total = problem.rows, problem.pooled.weight
    kind = (settings.weight_kind or "sampling") if model.schema.has_weights else None
    robust, outputs = settings.inference == "robust" or kind == "sampling", max(rows.outputs - 1, 1)
    has_dispersion = problem.loss.dispersion == "estimated" and not robust
    found, sums = problem.evaluate(x, keep=Keep.PREDICTIONS), []
    information = found.curvatures if robust else problem.loss.information(found.predictions, found.curvatures)
    pearson = rows.node_sums(found.duals**2 / information) if has_dispersion else np.zeros(len(rows.shards))
    for node, own in enumerate(rows.node_rows):
        triangles = map(
            hessians.triangle, _matrices(problem, node, found.duals, information, robust, kind == "frequency")
        )
        sums.append(np.concatenate([[np.count_nonzero(rows.weights[own]), pearson[node]], *triangles]))
    totals, reply = network.sum(np.array(sums), PURPOSE), None
    if totals is not None:
        matrices = np.array([hessians.from_triangle(part) for part in totals[2:].reshape(1 + robust, -1)])
        variances, rank = _variances(problem, matrices)
        freedom = (total if kind == "frequency" else totals[0]) - rank
        if has_dispersion:
            variances *= totals[1] * total / freedom if freedom > 0 else np.nan
        reply = np.append(freedom, np.sqrt(variances / total))
    shared = network.share(reply, 1 + outputs * (rows.width + 1), PURPOSE)

    estimate = np.column_stack([np.ravel(model.intercept), np.atleast_2d(model.coef)])
    estimate, errors = estimate if rows.outputs == 1 else estimate[1:] - estimate[0], shared[1:].reshape(outputs, -1)
    blank = np.isnan(errors) & (shared[0] > 0) | (False if undetermined is None else undetermined.marks)
    shown = (0 if rows.outputs == 1 else slice(None), slice(1 - rows.intercept, None))
    return Inference(
        terms=term_names(model.schema, False)[shown[1]],
        estimate=np.where(blank, np.nan, estimate)[shown],
        standard_error=np.where(blank, np.nan, errors)[shown],
        degrees_of_freedom=float(shared[0]) if has_dispersion else None,
        level=settings.confidence,
        ratio_name=problem.loss.ratio_name,
        errors="robust" if robust else "classical",
        weight_kind=kind,
    )


def _matrices(
    problem: LinearProblem,
    node: int,
    duals: np.ndarray,
    information: np.ndarray,
    robust: bool,
    counts: bool,
) -> list[np.ndarray]:
    """A node's Hessian and, for robust errors, the sum of the outer products of its rows' gradients."""
    rows = problem.rows
    at, first = rows.node_rows[node], int(rows.outputs > 1)
    hessian = hessians.hessian(rows, node, information, _compared(problem))
    if not robust:
        return [hessian]
    duals, lines = duals[at].reshape(-1, rows.outputs)[:, first:], np.arange(rows.width + rows.intercept)
    again = 1.0 if counts else rows.weights[at] * problem.pooled.weight  # any other weight counts twice
    products, outputs = np.empty_like(hessian), duals.shape[1]
    for a in range(outputs):
        for b in range(a + 1):
            factors = again * duals[:, a] * duals[:, b]
            gram = hessians.gram(rows, node, factors, lines) - hessians.gram(rows, node, -factors, lines)
            products[a::outputs, b::outputs] = products[b::outputs, a::outputs] = gram
    return [hessian, products]


def _compared(problem: LinearProblem) -> np.ndarray:
    """The coordinates of all classes but the first, which is the reference."""
    coordinates, outputs = np.arange(problem.size), problem.rows.outputs
    return coordinates[coordinates % outputs >= (outputs > 1)]


def _variances(problem: LinearProblem, matrices: np.ndarray) -> tuple[np.ndarray, int]:
    """Those of the user's terms, by class, and NaN where the Hessian does not determine them; and its rank."""
    rows = problem.rows
    if not np.isfinite(matrices).all():
        return np.full((max(rows.outputs - 1, 1), rows.width + 1), np.nan), 0
    spectrum = hessians.Spectrum.of(matrices[0])

    def as_points(columns: np.ndarray) -> np.ndarray:
        points = np.zeros((problem.size, columns.shape[1]))
        points[_compared(problem)] = columns
        return points

    roots = np.roll(problem.direction(as_points(spectrum.roots)), 1, axis=0)[:, int(rows.outputs > 1) :]
    variances = (roots @ (spectrum.roots.T @ matrices[-1] @ spectrum.roots) * roots).sum(axis=2).clip(0).T
    return np.where(terms_along(problem, as_points(spectrum.null_space)), np.nan, variances), spectrum.roots.shape[1]
