"""The coordinator's estimate of the Hessian: a first guess from its own rows, corrected by BFGS pairs."""

from dataclasses import dataclass, field

import numpy as np

from thinwire.methods.auto.knobs import K
from thinwire.methods.auto.models import DenseModel, LowRankModel, Model
from thinwire.problem.base import Problem
from thinwire.problem.linear import LinearProblem


def _empty() -> np.ndarray:
    return np.zeros(0)


@dataclass
class Memory:
    places: list[np.ndarray] = field(default_factory=list)  # of each pair's entries
    steps: list[np.ndarray] = field(default_factory=list)
    changes: list[np.ndarray] = field(default_factory=list)  # of the gradient over each step
    curvatures: np.ndarray = field(default_factory=_empty)  # of the coordinator's rows, at the base point
    hessian: np.ndarray = field(default_factory=_empty)
    hessian_places: np.ndarray = field(default_factory=_empty)
    hessian_curvatures: np.ndarray = field(default_factory=_empty)

    def add(self, step: np.ndarray, change: np.ndarray) -> None:
        places = np.flatnonzero((step != 0) | (change != 0))
        keep = K["pairs"] if len(places) <= K["dense"] else K["bigpairs"]
        for history, entry in ((self.places, places), (self.steps, step[places]), (self.changes, change[places])):
            history[:] = [*history[1 - keep :], entry]

    def observe(self, problem: Problem) -> None:
        if isinstance(problem, LinearProblem):
            self.curvatures = problem.rows.curvatures[problem.rows.node_rows[0]].copy()

    def model(
        self, problem: Problem, working: np.ndarray, ridge: np.ndarray, damping: float, sharpness: float | None
    ) -> Model:
        used = working.copy()
        for places, step in zip(self.places, self.steps, strict=True):
            used[places[step != 0]] = True
        where = np.flatnonzero(used)
        position = np.where(used, np.cumsum(used) - 1, len(where))
        S, Y = np.zeros((2, len(self.steps), len(where) + 1))
        for i, places in enumerate(self.places):
            S[i, position[places]], Y[i, position[places]] = self.steps[i], self.changes[i]
        S, Y = S[:, :-1], Y[:, :-1] + ridge[where] * S[:, :-1]
        good = (S * Y).sum(axis=1) > 1e-8 * np.linalg.norm(S, axis=1) * np.linalg.norm(Y, axis=1)
        S, Y = S[good], Y[good]
        diagonal, own = self._diagonal(problem, where, sharpness)
        if len(where) <= K["dense"]:
            if own:
                first = self._own_hessian(problem, where, diagonal) + np.diag(ridge[where])
            else:
                first = np.diag(_rescaled(diagonal + ridge[where], S, Y))
            return DenseModel(where, working[where], first, S, Y, damping)
        return LowRankModel(where, working[where], _rescaled(diagonal + ridge[where], S, Y), S, Y, damping)

    def _diagonal(self, problem: Problem, where: np.ndarray, sharpness: float | None) -> tuple[np.ndarray, bool]:
        if not isinstance(problem, LinearProblem):
            return np.full(len(where), problem.curvature), False
        rows = problem.rows
        weights = rows.weights[rows.node_rows[0]]
        c = self.curvatures if rows.outputs == 1 else (self.curvatures * (1 - self.curvatures)).mean(axis=1)
        own = weights @ c > 0
        mean = (weights @ c + problem.curvature * weights.max() * 0.1) / weights.sum() if own else problem.curvature
        assert problem.pooled.estimates is not None
        means, variances = problem.pooled.estimates
        squares = np.append(means**2 + variances, 1.0).clip(1e-6)
        return mean * squares[where // rows.outputs], own

    def _own_hessian(self, problem: LinearProblem, where: np.ndarray, diagonal: np.ndarray) -> np.ndarray:
        rows = problem.rows
        weights = rows.weights[rows.node_rows[0]]
        stride = max(1, len(weights) // max(100 * len(where), 10000))
        moved = (
            self.hessian_curvatures.shape != self.curvatures.shape
            or np.abs(self.hessian_curvatures - self.curvatures).sum() > K["refresh"] * self.curvatures.sum()
        )
        if moved or not np.isin(where, self.hessian_places).all():
            self.hessian = rows.hessian(0, self.curvatures, where, stride) / weights.sum()
            self.hessian_places, self.hessian_curvatures = where, self.curvatures
        at = np.searchsorted(self.hessian_places, where)
        hessian = self.hessian[np.ix_(at, at)]
        c = (self.curvatures if rows.outputs == 1 else (self.curvatures * (1 - self.curvatures)).sum(axis=1)) * weights
        effective = c.sum() ** 2 / (c @ c) / stride
        missing = 1 - weights.sum() / stride
        X = rows.shards[0].X
        if isinstance(X, np.ndarray):
            counts = np.full(len(where), effective)
        else:
            counts = (
                np.append(np.bincount(X.indices, minlength=rows.width), len(weights))[where // rows.outputs]
                * effective
                / len(weights)
            )
        share = K["pseudo"] / (K["pseudo"] + counts) + K["wide"] * (len(where) / (len(where) + effective)) ** 2
        share = (share * max(missing, 0)).clip(1e-9, 1)
        root = np.sqrt(1 - share)
        return hessian * root * root[:, None] + np.diag(share * diagonal)


def _rescaled(diagonal: np.ndarray, S: np.ndarray, Y: np.ndarray) -> np.ndarray:
    return diagonal * ((Y[-1] ** 2 / diagonal).sum() / (S[-1] @ Y[-1])) if len(S) else diagonal
