"""What lets a solve go on bit for bit: the driver's and the method's own records, as this release lays them out."""

from dataclasses import replace
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import numpy as np

from thinwire.methods.driver import Progress
from thinwire.problem.linear import LinearProblem
from thinwire.protocols.run import Run
from thinwire.runtime.checkpoint.archive import layout, pack, unpack
from thinwire.runtime.checkpoint.records import as_array


class Cache:
    """Made before a solve's first step. It takes back only what the same code saved of the same solve."""

    def __init__(self, run: Run, fresh: Progress) -> None:
        self._fresh = fresh
        self._code = {"release": _release(), "layout": layout(fresh)}
        self._fingerprint = _fingerprint(run, fresh.point)

    def encode(self, progress: Progress) -> np.ndarray:
        """All but the method's state, which is large and kept for few solves, and the history."""
        bare = replace(progress, state=None, history=[], multipliers=None)
        return as_array(pack({"code": self._code, "fingerprint": self._fingerprint, "progress": bare}))

    def restore(self, encoded: np.ndarray, state: np.ndarray | None) -> Progress | None:
        """The saved progress, or None if the cache does not suit the running code."""
        try:
            stored = unpack(encoded.tobytes(), self._fresh)
            if stored.get("code") != self._code:
                return None
            restored: Any = self._fresh.state if state is None else unpack(state.tobytes(), self._fresh.state)
        except ValueError:  # a class has another name or other fields
            return None
        # Unlike processors may differ in the last bits.
        is_same = np.allclose(stored["fingerprint"], self._fingerprint, rtol=1e-9, atol=0, equal_nan=True)
        return replace(stored["progress"], state=restored) if is_same else None


def probe(size: int) -> np.ndarray:
    """A fixed vector with no pattern, on which different functions differ."""
    return 1.5 + np.cos(np.arange(size) ** 2)


def fold_checksum(problem: LinearProblem) -> float:
    """Tells apart the folds of a cross-validation, which differ only in their rows' weights."""
    return float(problem.rows.weights @ np.sqrt(np.arange(len(problem.rows.weights))))


@cache
def _release() -> str:
    try:
        return version("thinwire")
    except PackageNotFoundError:  # a source tree on the import path
        return ""


def _fingerprint(run: Run, start: np.ndarray) -> np.ndarray:
    """A few numbers that change with the tolerance, the penalty, the start, the fold and the columns' scaling."""
    problem, point = run.problem, probe(run.problem.size)
    assert isinstance(problem, LinearProblem)
    coef, intercept = problem.model(point)
    vectors = problem.penalty.prox(point, 1.0), start, coef.ravel()
    numbers = [run.tol, problem.penalty.value(problem.penalty.project(point)), fold_checksum(problem)]
    return np.array([*numbers, np.abs(intercept).sum(), *(np.abs(v) @ point[: len(v)] for v in vectors)])
