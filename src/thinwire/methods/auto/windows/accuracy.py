"""How exact each strength's point must be, how far it is from that, and how finely the next messages are rounded.

The proof needs every gradient to stay within its threshold. So steps aim at a penalty that is weaker by a small
`inset`, which uses part of the tolerance. A gradient may then miss that aim by nearly as much.
"""

import math
from typing import NamedTuple

import numpy as np

from thinwire._utils.jit import kernel
from thinwire.certificate import tangent_gap
from thinwire.compression.integers import pack_scale
from thinwire.methods.auto.tuning import TUNING
from thinwire.methods.auto.windows.messages import MAX_EXPONENT, Next, Window
from thinwire.methods.auto.windows.terms import L2, LOWER, THRESHOLDS, UPPER, Terms
from thinwire.methods.auto.windows.tuning import WINDOW
from thinwire.protocols.run import Run


class Aims(NamedTuple):
    """An entry or a line for each strength."""

    ratios: np.ndarray  # of its penalty to the window's first
    inner_ratios: np.ndarray  # the same, less the inset
    budgets: np.ndarray  # the share of the gap that the inset may use
    tolerances: np.ndarray  # on each gradient
    least: np.ndarray  # of those in the penalised coordinates

    @classmethod
    def of(
        cls, run: Run, terms: Terms, x: np.ndarray, gradient: np.ndarray, loss: float, strictness: np.ndarray
    ) -> "Aims":
        """`loss` is that at the first point. `strictness` divides each strength's tolerances."""
        ratios, most = run.ahead[: len(x)], min(WINDOW.most_inset[0] * run.tol, WINDOW.most_inset[1])
        limits = WINDOW.inset * run.tol, most, WINDOW.free_share, tangent_gap.reach(run.problem.linear)
        return cls(ratios, *_aims(*terms, x, gradient, loss, ratios, strictness, limits))


class Sizes(NamedTuple):
    """Of each strength's step."""

    excess: np.ndarray  # the most that it changes a gradient, with that one's rounding, over the tolerance
    residual: np.ndarray  # the root mean square of those changes
    curvature: np.ndarray  # s'Bs
    flatness: np.ndarray  # that over s's

    @classmethod
    def of(cls, x: np.ndarray, targets: np.ndarray, changes: np.ndarray, errors: np.ndarray, aims: Aims) -> "Sizes":
        return cls(*_sizes(x, targets, changes, errors, aims.tolerances, aims.least))


def rate(run: Run, is_estimated: bool) -> float:
    """The share of its residual that a step is expected to leave, with an estimated or a pooled Hessian.

    A lone node sends nothing, and so takes the finest rounding.
    """
    is_curved = run.problem.linear.loss.self_concordance > 0
    return WINDOW.rates[2 if is_estimated else is_curved and run.network.nodes > 1]


def coarse_error(run: Run, size: int, is_estimated: bool) -> float:
    """For a working set of this size. Finer gradients outside it cost bytes, but keep a pooled Hessian smaller."""
    (finest, coarsest), balanced = WINDOW.coarse_errors, WINDOW.coarse_balance * run.problem.size / max(size, 1) ** 2
    return pack_scale(coarsest if is_estimated else min(max(balanced, finest), coarsest))[1]


def round_window(
    run: Run, window: Window, moves: np.ndarray, left: np.ndarray, rate: float, aims: Aims, terms: Terms, typical: float
) -> None:
    """Set its exponents, so that neither rounding adds much to the residuals that will be `left` by its steps.

    `moves` says which strengths take one, and `typical` is a typical curvature. A check is rounded for the proof.
    """
    nodes, is_check, table = run.network.nodes, window.next == Next.CHECK, terms.table
    left = WINDOW.noise * np.maximum(left, WINDOW.final_residual * aims.least)
    precision = np.maximum(
        left * (0.0 if is_check else rate / math.sqrt(nodes)), aims.least * (WINDOW.final_error / nodes)
    )
    spacing = left / ((typical or run.problem.curvature) + aims.ratios * table[L2].max(initial=0))
    floors = [
        [TUNING.resolution * run.problem.gradient_scale],
        [WINDOW.finest_grid * np.abs(window.points).max(initial=0)],
    ]
    wanted = np.frexp(np.maximum([precision, spacing], floors))[1].clip(1 - MAX_EXPONENT, MAX_EXPONENT) - np.int64(1)
    window.exponents = np.where([moves | is_check, moves], wanted, window.exponents)
    window.is_live |= is_check
    if np.isfinite(table[LOWER : UPPER + 1]).any():  # a bound is overshot, to be met exactly
        beyond = (window.points >= table[UPPER]) * 1.0 - (window.points <= table[LOWER])
        window.points = window.points + np.ldexp(beyond * (window.points != 0), window.exponents[1, :, None])


@kernel
def _aims(
    table: np.ndarray,
    members: np.ndarray,
    x: np.ndarray,
    gradient: np.ndarray,
    loss: float,
    ratios: np.ndarray,
    strictness: np.ndarray,
    limits: tuple[float, float, float, float],
) -> tuple[np.ndarray, ...]:
    """Near an optimum the penalty is about -gradient'x, and no loss is below the first point's tangent plane."""
    (share, most_inset, free_share, reach), (count, size) = limits, x.shape
    (inner_ratios, budgets, least), tolerances = np.empty((3, count)), np.empty(x.shape)
    for k in range(count):
        penalty = rise = 0.0
        for j in range(size):
            penalty, rise = penalty - gradient[k, j] * x[k, j], rise + gradient[0, j] * (x[k, j] - x[0, j])
        budgets[k] = share * (max(loss + rise, 0.0) + abs(penalty) / 2)
        inset = min(budgets[k] / abs(penalty), most_inset) if penalty else most_inset
        inner_ratios[k], least[k] = ratios[k] * (1 - inset), np.inf
        for j in range(size):
            under_ridge = 0.0 if members.size else np.sqrt(budgets[k] * ratios[k] * table[L2, j] / size)
            tolerances[k, j] = max(inset * ratios[k] * table[THRESHOLDS, j], under_ridge) / strictness[k]
            least[k] = min(least[k], tolerances[k, j] or budgets[k] / reach / strictness[k])
        for j in range(size):
            tolerances[k, j] = tolerances[k, j] or free_share * least[k]
    return inner_ratios, budgets, tolerances, least


@kernel
def _sizes(
    x: np.ndarray,
    targets: np.ndarray,
    changes: np.ndarray,
    errors: np.ndarray,
    tolerances: np.ndarray,
    least: np.ndarray,
) -> np.ndarray:
    sizes = np.zeros((4, x.shape[0]))
    excess, residual, curvature, flatness = sizes[0], sizes[1], sizes[2], sizes[3]
    for k in range(x.shape[0]):
        used, length = 0, 0.0
        for j in range(x.shape[1]):
            if x[k, j] != 0 or targets[k, j] != 0:
                move, change = targets[k, j] - x[k, j], changes[k, j]
                error = errors[k] * (tolerances[k, j] >= least[k])  # a free gradient is sent in full for the proof
                excess[k] = max(excess[k], (abs(change) + error) / tolerances[k, j])
                residual[k], curvature[k] = residual[k] + change**2, curvature[k] + move * change
                used, length = used + 1, length + move**2
        residual[k], flatness[k] = (
            np.sqrt(residual[k] / max(used, 1)),
            curvature[k] / length if curvature[k] > 0 else np.inf,
        )
    return sizes
