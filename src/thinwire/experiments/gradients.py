"""Counting the gradients that a method evaluates."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from thinwire.methods import Method
from thinwire.problem.base import Problem


class GradientCount:
    """Evaluations in passes over this process's rows: a full gradient counts 1, and a minibatch its share of the rows.

    The count is NaN for a method whose work lies elsewhere, in Hessians or in local proxes.
    """

    def __init__(self, method: Method[Any], problem: Problem) -> None:
        uses_more = method.schedules_checks or method.needs == "prox" or not problem.is_smooth
        self.passes = math.nan if uses_more else 0.0

    @contextmanager
    def paused(self) -> Iterator[None]:
        passes = self.passes
        yield
        self.passes = passes

    def watch(self, problem: Problem | None) -> None:
        """Count this problem's evaluations from now on. A subclass does it, so that fits pay nothing for the count."""
        if problem is None or math.isnan(self.passes):
            return
        kind, share_of_a_row = type(problem), 0.0  # without rows, every evaluation counts 1
        if problem.rowwise is not None:
            starts = problem.rowwise.rows.starts
            share_of_a_row = (len(starts) - 1) / max(int(starts[-1]), 1)

        def evaluate(own: Problem, points: Any, batch: int = 0, *more: Any, **options: Any) -> Any:
            self.passes += batch * share_of_a_row or 1
            return kind.evaluate(own, points, batch, *more, **options)

        def add_gradient_change(own: Problem, out: Any, factor: float, x: Any, w: Any, batch: int, keys: Any) -> None:
            passes = self.passes + 2 * (batch * share_of_a_row or 1)
            kind.add_gradient_change(own, out, factor, x, w, batch, keys)
            self.passes = passes  # whether or not that called `evaluate`

        counted = {"evaluate": evaluate, "add_gradient_change": add_gradient_change}
        problem.__class__ = type(kind.__name__, (kind,), counted)
