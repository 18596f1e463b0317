"""The rounds in which nodes find a well-conditioned basis for the unpenalised columns: repeated Cholesky QR."""

from dataclasses import replace

import numpy as np

from thinwire.compression.integers import Reader, pack_integers
from thinwire.network import Network
from thinwire.problem import hessians
from thinwire.problem.basis import NEWTON_PIVOT, PIVOT, ROUNDING, Basis, split_dependent
from thinwire.problem.linear import LinearProblem, Pooled
from thinwire.problem.rows import RowBlock
from thinwire.protocols.local_fits import LocalFits
from thinwire.protocols.setup import PURPOSE, can_pool, pool_scaling

PASSES = 8  # each resolves at least two more digits, and most resolve eight
NOISE_MARGIN = 10  # a pivot must be this many times the most that rounding can have changed it


def orthogonalise(
    network: Network, problem: LinearProblem, columns: np.ndarray, fits: LocalFits | None = None
) -> LinearProblem:
    """The same problem, in which these unpenalised `columns` are far from dependent or else are zero.

    It costs one round trip and 8 bytes for each pair of them. Where some are nearly dependent it costs that two or
    three times, and a copy of the rows. With `fits`, their Hessian stands in for the first round, and every other
    round sends them again, in the new columns.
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
    known, rescaled = _known_gram(problem, lines, constant), None
    own_flag = bytes([known is not None]) if network.is_coordinator else None
    is_known = fits is not None and network.broadcast(own_flag, PURPOSE) == b"\1"

    def pool(with_gram: bool) -> tuple[np.ndarray | None, Pooled | None]:
        """One round: the Gram matrix, and the scales of the columns that were replaced."""
        if fits is not None:
            fits.send(rows, pooled.target_shift)
        totals = _sum_gram(network, rows, basis, telling) if with_gram else None
        replaced = np.isin(np.arange(rows.width), lines[basis.replaced])
        return totals, pool_scaling(network, rows, pooled, replaced) if replaced.any() else None

    def expanded(problem: LinearProblem) -> LinearProblem:
        """With the fits that were sent last."""
        problem.expansion = fits.expansion(problem) if fits else None
        return problem

    for number in range(PASSES):
        if is_known and not number:
            totals, pivot = known or (None, 0.0)
        else:
            (totals, rescaled), pivot = pool(with_gram=True), PIVOT if fits is None else NEWTON_PIVOT
        barred = basis.aliased | constant | (last & ~settled)
        found = _split(network, totals, basis, settled, barred, scale, pivot, is_rough=number == 1)
        settled, aliased, coefficients, remainders = found
        pending = ~(settled | aliased | last)
        if not (basis.replaced | pending).any():
            return problem if is_known and not number else expanded(problem)
        scaled = (basis.matrix - np.outer(last, centre)) / scale
        matrix = basis.matrix.copy()
        matrix[:, pending] = (scaled[:, pending] - scaled[:, settled] @ coefficients) * scale[pending]
        terms = np.abs(matrix) * basis.sizes[:, None]
        matrix[(terms < 1e-15 * terms.max(axis=0)) & ~np.eye(len(lines), dtype=bool)] = 0.0
        was_aliased = basis.aliased
        basis = replace(basis, matrix=matrix, replaced=basis.replaced | pending, aliased=aliased)
        if pending.any() or (aliased != was_aliased).any():
            centre[pending], constant = 0.0, nothing
            rescaled = None if pending.any() or rescaled is None else _zeroed(rescaled, lines[aliased])
            shards, counts = zip(*(basis.apply(shard, remainders) for shard in problem.rows.shards), strict=True)
            rows, telling = RowBlock(shards, rows.intercept, rows.outputs, rows.given), np.array(counts)
            rows.scaling[:, columns] = 1 / scale[:-1], centre[:-1]
        if not pending.any():
            break
    return expanded(problem.varied(rows=rows, pooled=rescaled or pool(with_gram=False)[1], basis=basis))


def _zeroed(pooled: Pooled, columns: np.ndarray) -> Pooled:
    """`pooled` for rows in which these columns have become zero."""
    kept = ~np.isin(np.arange(len(pooled.scale)), columns)
    view = pooled.view and replace(
        pooled.view, squares=pooled.view.squares * kept, own_squares=pooled.view.own_squares * kept
    )
    scale, centre = np.where(kept, pooled.scale, 1.0), pooled.centre * kept
    return replace(pooled, scale=scale, centre=centre, constant=pooled.constant | ~kept, view=view)


def _known_gram(problem: LinearProblem, lines: np.ndarray, constant: np.ndarray) -> tuple[np.ndarray, float] | None:
    """The set-up's Hessian as a weighted Gram matrix, and the least pivot that it resolves, if that is of use."""
    if (known := problem.expansion) is None:
        return None
    outputs, used = problem.rows.outputs, lines[: len(lines) - 1 + problem.rows.intercept]
    gram, squares = np.eye(len(lines)), np.zeros(len(lines))
    places = [used * outputs + output for output in range(outputs)]
    gram[: len(used), : len(used)] = sum(known.hessian[np.ix_(own, own)] for own in places) / problem.curvature
    squares[: len(used)] = sum(known.hessian_error[own] ** 2 for own in places) / problem.curvature
    noise = NOISE_MARGIN * np.where(constant, 0.0, squares) / gram.diagonal().clip(1e-300)
    return (hessians.triangle(gram), max(NEWTON_PIVOT, noise.max())) if noise.max() <= PIVOT else None


def _sum_gram(network: Network, rows: RowBlock, basis: Basis, telling: np.ndarray) -> np.ndarray | None:
    """Its triangle, and then for each column the nodes at which its remainder is more than rounding in some row."""
    ones = np.ones(rows.starts[-1])
    grams = [hessians.gram(rows, node, ones[own], basis.lines) for node, own in enumerate(rows.node_rows)]
    sums = np.array([hessians.triangle(gram) for gram in grams])
    return network.sum(np.hstack([sums, telling > 0]) if basis.replaced.any() else sums, PURPOSE)


def _split(
    network: Network,
    totals: np.ndarray | None,
    basis: Basis,
    settled: np.ndarray,
    barred: np.ndarray,
    scale: np.ndarray,
    pivot: float,
    is_rough: bool,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Answer a pooled Gram matrix. Returns the settled and the aliased columns; then, for those that are neither,
    their coefficients on the settled ones; and roughly what each column's remainder will measure.

    A remainder is aliased if it is no more than rounding, over all rows and in each. It may still hold traces of other
    columns, for whose sake it must not be settled. The first of them, which `is_rough`, holds most.
    """
    size, message = len(basis.lines), None
    if totals is not None:
        gram, tells = hessians.from_triangle(totals[: (pairs := size * (size + 1) // 2)]), totals[pairs:]
        roots = np.sqrt(gram.diagonal().clip(0)) * scale
        rounding = ROUNDING * basis.magnitudes * (basis.replaced & ~settled)
        is_blank = (rounding > 0) & (tells == 0) if len(tells) else np.zeros(size, bool)
        aliased = basis.aliased | (is_blank & (roots <= rounding))
        floors = (is_blank | is_rough) * rounding / scale
        now, coefficients = split_dependent(gram, settled, barred | aliased, pivot, floors)
        left = np.sqrt((gram.diagonal()[~now] - (gram[np.ix_(now, ~now)] * coefficients).sum(axis=0)).clip(0))
        roots[~now] = left * scale[~now]
        aliased |= is_blank & ~now & (roots <= rounding)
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
