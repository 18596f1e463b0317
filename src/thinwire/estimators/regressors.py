"""Estimators of a quantity. Below, W is the sum of the rows' weights, and sums over rows are weighted."""

from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.metrics import d2_tweedie_score, r2_score

from thinwire._utils.errors import InputError
from thinwire.estimators.base import Estimator, check_numbers
from thinwire.estimators.sample import Sample
from thinwire.estimators.search import Search, best_of
from thinwire.runtime.job import Job
from thinwire.selection.grid import strengths
from thinwire.selection.leave_one_out import ridge_errors
from thinwire.selection.warm_path import Walk
from thinwire.settings.path import PathSettings


class _Regressor(RegressorMixin, Estimator):
    def predict(self, X: Any, *, node: Any = None, offset: Any = None) -> np.ndarray:
        """The expected target. A model with site intercepts needs the `node` of each row."""
        scores = self._scores(X, node, offset)
        return self.results_[0].model.loss.mean(scores)

    def score(self, X: Any, y: Any, sample_weight: Any = None, *, node: Any = None, offset: Any = None) -> float:
        """R squared, the share of the target's variance that the model explains."""
        return r2_score(y, self.predict(X, node=node, offset=offset), sample_weight=sample_weight)


@dataclass(kw_only=True, repr=False, eq=False)
class _Sparse(_Regressor):
    positive: bool = False
    precompute: Any = False  # these three have no effect
    copy_X: bool = True
    selection: str = "cyclic"


@dataclass(kw_only=True, repr=False, eq=False)
class Lasso(_Sparse):
    """Minimises sum((y - Xw - b)^2) / (2 W) + alpha |w|_1."""

    alpha: float = field(default=1.0, kw_only=False)
    _several_targets = True

    def _penalty(self) -> tuple[Any, float]:
        return self.alpha, 1.0


@dataclass(kw_only=True, repr=False, eq=False)
class ElasticNet(Lasso):
    """Minimises sum((y - Xw - b)^2) / (2 W) + alpha (l1_ratio |w|_1 + (1 - l1_ratio) |w|^2 / 2)."""

    l1_ratio: float = 0.5

    def _penalty(self) -> tuple[Any, float]:
        return self.alpha, self.l1_ratio


@dataclass(kw_only=True, repr=False, eq=False)
class Ridge(_Regressor):
    """Minimises sum((y - Xw - b)^2) + alpha |w|^2."""

    alpha: Any = field(default=1.0, kw_only=False)
    positive: bool = False
    copy_X: bool = True  # these two have no effect
    solver: str = "auto"
    _summed = _several_targets = True

    def _penalty(self) -> tuple[Any, float]:
        return self.alpha, 0.0


class _Poisson(_Regressor):
    _loss = "poisson"

    def score(self, X: Any, y: Any, sample_weight: Any = None, *, node: Any = None, offset: Any = None) -> float:
        """The share of the Poisson deviance that the model explains."""
        return d2_tweedie_score(y, self.predict(X, node=node, offset=offset), sample_weight=sample_weight, power=1)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = True
        return tags


@dataclass(kw_only=True, repr=False, eq=False)
class PoissonRegressor(_Poisson):
    """Minimises sum(deviance) / (2 W) + alpha |w|^2 / 2, with a log link. An `offset` is the log of an exposure."""

    alpha: float = 1.0
    solver: str = "lbfgs"  # no effect

    def _penalty(self) -> tuple[Any, float]:
        return self.alpha, 0.0


def _grid(job: Job, alphas: Any, eps: float | None, l1_ratio: float) -> np.ndarray:
    """Descending strengths: the user's, or this many from the automatic largest."""
    if isinstance(alphas, Integral):
        return strengths(Walk(job), PathSettings(alphas=int(alphas), eps=eps, l1_ratio=l1_ratio))
    return np.sort(check_numbers("alphas", alphas, np.inf))[::-1]


@dataclass(kw_only=True, repr=False, eq=False)
class LassoCV(_Sparse, Search):
    """`Lasso` with the `alpha_` that has the least mean squared error over the folds."""

    eps: float = 1e-3
    alphas: Any = 100

    def _penalties(self, tasks: list[Job], sample: Sample) -> list[tuple[float, float]]:
        l1_ratios = check_numbers("l1_ratio", getattr(self, "l1_ratio", 1.0), 1).tolist()
        grids = np.array([_grid(tasks[0], self.alphas, self.eps, l1_ratio) for l1_ratio in l1_ratios])
        scores = self._search(tasks, sample, "neg_mean_squared_error", l1_ratios, grids)
        best = best_of(scores)
        self.alphas_ = grids if len(grids) > 1 and isinstance(self.alphas, Integral) else grids[0]
        self.mse_path_ = np.squeeze(-scores.swapaxes(1, 2))
        self.alpha_, self.l1_ratio_ = float(grids[best]), l1_ratios[best[0]]
        return [(self.alpha_, self.l1_ratio_)]


@dataclass(kw_only=True, repr=False, eq=False)
class ElasticNetCV(LassoCV):
    """`ElasticNet` with the best `alpha_`, and the best `l1_ratio_` if there are several."""

    l1_ratio: Any = 0.5


@dataclass(kw_only=True, repr=False, eq=False)
class RidgeCV(_Regressor, Search):
    """`Ridge` with the best `alpha_`. Without `cv`, each row is left out in turn, by a formula."""

    alphas: Any = field(default=(0.1, 1.0, 10.0), kw_only=False)
    scoring: str | None = None
    gcv_mode: str | None = None  # no effect
    _summed = _several_targets = True

    def _penalties(self, tasks: list[Job], sample: Sample) -> list[tuple[float, float]]:
        alphas = check_numbers("alphas", self.alphas, np.inf)
        if self.cv is not None:
            scores = self._search(tasks, sample, self.scoring or "r2", [0.0], [alphas])
        elif self.scoring in (None, "neg_mean_squared_error"):
            scores = -np.mean([ridge_errors(task, alphas) for task in tasks], axis=0)[None, None]
        else:
            raise InputError(f"leaving out each row scores the squared error; give cv to use {self.scoring!r}")
        best = best_of(scores)[1]
        self.alpha_, self.best_score_ = float(alphas[best]), float(np.nanmean(scores[0, :, best]))
        return [(self.alpha_, 0.0)] * len(tasks)


@dataclass(kw_only=True, repr=False, eq=False)
class PoissonRegressorCV(_Poisson, Search):
    """`PoissonRegressor` with the best `alpha_`. `scores_` runs over folds and `alphas_`."""

    alphas: Any = 25
    eps: float | None = None
    scoring: str = "neg_mean_poisson_deviance"

    def _penalties(self, tasks: list[Job], sample: Sample) -> list[tuple[float, float]]:
        self.alphas_ = _grid(tasks[0], self.alphas, self.eps, 0.0)
        scores = self._search(tasks, sample, self.scoring, [0.0], [self.alphas_])
        self.scores_, self.alpha_ = scores[0], float(self.alphas_[best_of(scores)[1]])
        return [(self.alpha_, 0.0)]
