"""The two kinds of round that agreeing on columns takes from the network."""

from collections.abc import Callable
from typing import Any

import numpy as np

from thinwire.data.structure import expect, matches

Agree = Callable[[list[Any], Callable[[list[Any]], Any]], Any]  # the coordinator decides on a report from each node
Add = Callable[[np.ndarray], np.ndarray]  # from a line for each of this process's nodes to the sum over all nodes


def open_sum(agree: Agree) -> Add:
    """A sum in which the coordinator sees each node's share."""

    def add(own: np.ndarray) -> np.ndarray:
        def checked(lines: list[Any]) -> np.ndarray:
            expect(matches(lines, [[float]]) and {len(line) for line in lines} == {own.shape[1]}, "a sum over the rows")
            return np.array(lines, np.float64)

        return checked([agree(_short(own), lambda lines: _short(checked(lines).sum(axis=0)))])[0]

    return add


def _short(values: np.ndarray) -> list[Any]:
    """Counts are written without a point."""
    return (values.astype(np.int64) if (values % 1 == 0).all() and (abs(values) < 2**53).all() else values).tolist()
