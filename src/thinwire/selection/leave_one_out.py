"""Ridge regression's exact leave-one-out errors, from one pooled Gram matrix."""

from dataclasses import replace

import numpy as np
from scipy.linalg import cho_solve, solve_triangular

from thinwire._utils.errors import InputError
from thinwire.problem import hessians
from thinwire.results.metrics import PURPOSE
from thinwire.runtime.formulation import MAX_INFERRED, MAX_NODE_ENTRIES, formulate
from thinwire.runtime.job import Job
from thinwire.selection.grid import penalty_units


def ridge_errors(job: Job, alphas: np.ndarray) -> np.ndarray:
    """The mean over rows of weight times squared error, for each alpha in sum(weight error^2) + alpha |w|^2.

    Leaving out a row divides its residual by one less its leverage. Costs 16 bytes for each pair of columns.
    """
    settings, network, width = job.settings, job.network, job.schema.width
    if settings.loss_function.name != "squared" or settings.is_bounded or replace(settings, l2=0.0).is_penalised:
        raise InputError("only plain ridge regression can leave out each row in turn; give cv")
    if width > MAX_INFERRED or width**2 * len(job.shards) > MAX_NODE_ENTRIES or not (alphas > 0).all():
        raise InputError(f"leaving out each row takes positive alphas and up to {MAX_INFERRED:,} columns; give cv")
    problem = formulate(network, job.shards, job.schema, replace(settings, l2=1.0), any_strength=True)
    rows, pooled, lines = problem.rows, problem.pooled, np.arange(problem.size)
    targets = rows.targets - rows.offsets - rows.intercept * pooled.target_mean[0]
    grams = hessians.triangles(rows, np.ones(len(targets)), lines)
    totals = network.all_sum(np.hstack([rows.backward(targets), grams]), PURPOSE)
    moments, gram, ridge = totals[: len(lines)], hessians.from_triangle(totals[len(lines) :]), np.zeros(len(lines))
    ridge[problem.penalised] = penalty_units(problem) ** -2 / pooled.weight

    sums = np.zeros((len(job.shards), len(alphas) + 1))
    sums[:, -1] = np.diff(rows.starts)
    for at, alpha in enumerate(alphas):
        try:
            root = np.linalg.cholesky(gram + np.diag(alpha * ridge))
        except np.linalg.LinAlgError:  # too weak a penalty for collinear columns
            sums[:, at] = np.inf
            continue
        residuals, leverages = targets - rows.forward(cho_solve((root, True), moments)), np.empty(len(targets))
        for node, own in enumerate(rows.node_rows):
            sample = np.arange(own.stop - own.start)
            for part, block in hessians.dense_blocks(rows, node, sample, lines[:width], np.ones(len(sample))):
                block = (block / np.append(pooled.scale, 1))[:, : len(lines)]
                leverages[own][part] = (solve_triangular(root, block.T, lower=True) ** 2).sum(axis=0)
        with np.errstate(all="ignore"):
            sums[:, at] = pooled.weight * rows.node_sums((residuals / (1 - rows.weights * leverages)) ** 2)
    totals = network.all_sum(sums, PURPOSE)
    return totals[:-1] / totals[-1]
