"""The rounds in which nodes find a well-conditioned basis for the unpenalised columns: repeated Cholesky QR."""

from dataclasses import replace

import numpy as np

from thinwire.compression.integers import Reader, pack_integers
from thinwire.network import Network
from thinwire.problem import hessians
from thinwire.problem.basis import ROUNDING, Basis, split_dependent
from thinwire.problem.linear import LinearProblem
from thinwire.problem.rows import RowBlock
from thinwire.protocols.setup import PURPOSE, can_pool, pool_scaling

PASSES = 8  # each resolves at least two more digits, and most resolve eight


def orthogonalise(network: Network, problem: LinearProblem, columns: np.ndarray) -> LinearProblem:
    """The same problem, in which these unpenalised `columns` are far from dependent or else are zero.

    It costs one round trip and 8 bytes for each pair of them. Where some are nearly dependent it costs that two or
    three times, and a copy of the rows.
    """
    rows, pooled = problem.rows, problem.pooled
    if not can_pool(network, len(columns)):
        return problem
    lines, last = np.append(columns, rows.width), np.arange(len(columns) + 1) == len(columns)
    scale, centre = np.append(pooled.scale[columns], 1.0), np.append(pooled.centre[columns], 0.0)
    constant = np.append(pooled.constant[columns], False) & rows.intercept
    nothing = np.zeros(len(lines), bool)
    basis = Basis(lines, np.eye(len(lines)), nothing, nothing, np.hypot(scale, centre), scale * ~last)
    settled, telling = last & rows.intercept, np.zeros((len(rows.shards), len(lines)))
    for _ in range(PASSES):
        found = _one_pass(network, rows, basis, telling, settled, basis.aliased | constant | (last & ~settled), scale)
        settled, aliased, coefficients, remainders = found
        pending = ~(settled | aliased | last)
        if not (basis.replaced | pending).any():
            return problem
        scaled = (basis.matrix - np.outer(last, centre)) / scale
        matrix = basis.matrix.copy()
        matrix[:, pending] = (scaled[:, pending] - scaled[:, settled] @ coefficients) * scale[pending]
        terms = np.abs(matrix) * basis.sizes[:, None]
        matrix[(terms < 1e-15 * terms.max(axis=0)) & ~np.eye(len(lines), dtype=bool)] = 0.0
        was_aliased = basis.aliased
        basis = replace(basis, matrix=matrix, replaced=basis.replaced | pending, aliased=aliased)
        if pending.any() or (aliased != was_aliased).any():
            centre[pending], constant = 0.0, nothing
            shards, counts = zip(*(basis.apply(shard, remainders) for shard in problem.rows.shards), strict=True)
            rows, telling = RowBlock(shards, rows.intercept, rows.outputs, rows.given), np.array(counts)
            rows.scaling[:, columns] = 1 / scale[:-1], centre[:-1]
        if not pending.any():
            break
    rows.scaling[0], rows.scaling[1] = 1.0, 0.0
    pooled = pool_scaling(network, rows, pooled, np.isin(np.arange(rows.width), lines[basis.replaced]))
    return problem.varied(rows=rows, pooled=pooled, basis=basis)


def _one_pass(
    network: Network,
    rows: RowBlock,
    basis: Basis,
    telling: np.ndarray,
    settled: np.ndarray,
    barred: np.ndarray,
    scale: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Pool the Gram matrix. Returns the settled and the aliased columns; then, for those that are neither, their
    coefficients on the settled ones; and roughly what each column's remainder will measure.

    A remainder is aliased if it is no more than rounding, over all rows and in each.
    """
    size, ones = len(basis.lines), np.ones(rows.starts[-1])
    grams = [hessians.gram(rows, node, ones[own], basis.lines) for node, own in enumerate(rows.node_rows)]
    sums = np.array([hessians.triangle(gram) for gram in grams])
    totals, message = network.sum(np.hstack([sums, telling > 0]) if basis.replaced.any() else sums, PURPOSE), None
    if totals is not None:
        gram, tells = hessians.from_triangle(totals[: sums.shape[1]]), totals[sums.shape[1] :]
        roots = np.sqrt(gram.diagonal().clip(0)) * scale
        aliased = basis.aliased.copy()
        if len(tells):
            aliased |= basis.replaced & ~settled & (roots <= ROUNDING * basis.magnitudes) & (tells == 0)
        now, coefficients = split_dependent(gram, settled, barred | aliased)
        left = np.sqrt((gram.diagonal()[~now] - (gram[np.ix_(now, ~now)] * coefficients).sum(axis=0)).clip(0))
        roots[~now] = left * scale[~now]
        pending = ~(now | aliased)
        pending[-1] = False
        numbers = np.append(coefficients[:, pending[~now]], roots * bool((pending | basis.replaced).any()))
        message = pack_integers(now + 2 * aliased.astype(np.int64)) + numbers.tobytes() * bool(numbers.any())
    message = network.broadcast(message, PURPOSE)
    with network.reading(0):
        reader = Reader(message)
        states = reader.integers(size)
        now, aliased = states == 1, states == 2
        shape = int(now.sum()), int((states[:-1] == 0).sum())
        numbers = np.zeros(shape[0] * shape[1] + size) if reader.is_spent else reader.floats(shape[0] * shape[1] + size)
        reader.finish()
    return now, aliased, numbers[:-size].reshape(shape), numbers[-size:]
