"""Sums of floats under masks: how they are cut into fields, and what becomes of those that do not fit."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from thinwire.network.fields import BOUND_SLACK, BOUNDED_BITS, WIDE_BITS, WIDE_UNIT, Counts, Field, FixedPoint

AddFields = Callable[[Sequence[Field]], list[Any] | None]


def wide_sum(add: AddFields, terms: np.ndarray, nodes: int) -> tuple[np.ndarray, np.ndarray] | None:
    """The totals of `terms`, shaped (local nodes, terms, numbers), as two floats each.

    An entry that is too large counts as infinite, and the infinite ones are counted by sign; NaN counts as both.
    """
    fits = FixedPoint(terms, WIDE_UNIT, WIDE_BITS).fits(nodes)
    with np.errstate(all="ignore"):
        rough = terms.sum(axis=1)
    numbers = FixedPoint(np.where(fits[:, None], terms, 0.0), WIDE_UNIT, WIDE_BITS)
    totals = add([numbers, Counts(~fits & ~(rough < 0)), Counts(~fits & ~(rough > 0))])
    if totals is None:
        return None
    (first, rest), above, below = totals
    return np.select([(above > 0) & (below > 0), above > 0, below > 0], [np.nan, np.inf, -np.inf], first), rest


def bounded_sum(add: AddFields, values: np.ndarray, bound: float | np.ndarray, nodes: int) -> np.ndarray | None:
    """The totals of rows whose entries are at most about `bound`. If a node's are not, all totals are infinite."""
    top = np.frexp(bound)[1] + BOUND_SLACK + (nodes - 1).bit_length() + 1
    numbers = FixedPoint(values[:, None], np.maximum(top - BOUNDED_BITS, -1000), BOUNDED_BITS)
    fits = np.asarray(numbers.fits(nodes).all(axis=1, keepdims=True))
    numbers.values = np.where(fits, values, 0.0)[:, None]
    totals = add([numbers, Counts(~fits)])
    return None if totals is None else totals[0][0] + (np.inf if totals[1][0] else 0.0)
