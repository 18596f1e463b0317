"""Estimators of a quantity."""

from __future__ import annotations

from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.metrics import d2_tweedie_score, r2_score

from thinwire._utils.errors import InputError
from thinwire.estimators.base import Estimator, check_numbers
from thinwire.estimators.distributed import lazy_for_frames, scores_frames
from thinwire.estimators.sample import Sample
from thinwire.estimators.search import Search, best_of
from thinwire.runtime.job import Job
from thinwire.selection.grid import strengths
from thinwire.selection.leave_one_out import ridge_errors
from thinwire.selection.warm_path import WarmPath
from thinwire.settings import documented
from thinwire.settings.path import PathSettings


class _Regressor(RegressorMixin, Estimator):
    """What estimators of a quantity share.

    Parameters
    ----------
    alpha
        The strength of the penalty.
    positive
        Keep coefficients at 0 or above.
    """

    @lazy_for_frames
    def predict(self, X: Any, *, node: Any = None, offset: Any = None) -> np.ndarray:
        """The expected target. A model with site intercepts needs the `node` of each row."""
        scores = self._scores(X, node, offset)
        return self.results_[0].model.loss.mean(scores)

    @scores_frames
    def score(self, X: Any, y: Any, sample_weight: Any = None, *, node: Any = None, offset: Any = None) -> float:
        """R squared, the share of the target's variance that the model explains."""
        return r2_score(y, self.predict(X, node=node, offset=offset), sample_weight=sample_weight)


@dataclass(kw_only=True, repr=False, eq=False)
class _Sparse(_Regressor):
    positive: bool = False
    precompute: Any = False
    copy_X: bool = True
    selection: str = "cyclic"


@documented
@dataclass(kw_only=True, repr=False, eq=False)
class Lasso(_Sparse):
    """Least squares with an l1 penalty: minimises sum((y - Xw - b)^2) / (2 W) + alpha |w|_1.

    Sums over rows are weighted, and W is the sum of the weights.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from thinwire import Lasso
    >>> X, y = load_diabetes(return_X_y=True)
    >>> model = Lasso(alpha=0.1, nodes=4).fit(X, y)
    >>> model.converged_, round(model.score(X, y), 2)
    (True, 0.51)
    """

    alpha: float = field(default=1.0, kw_only=False)
    _several_targets = True

    def _penalty(self) -> tuple[Any, float]:
        return self.alpha, 1.0


@documented
@dataclass(kw_only=True, repr=False, eq=False)
class ElasticNet(Lasso):
    """Least squares with l1 and l2 penalties.

    It minimises sum((y - Xw - b)^2) / (2 W) + alpha (l1_ratio |w|_1 + (1 - l1_ratio) |w|^2 / 2).
    Sums over rows are weighted, and W is the sum of the weights.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from thinwire import ElasticNet
    >>> X, y = load_diabetes(return_X_y=True)
    >>> model = ElasticNet(alpha=0.001, nodes=4).fit(X, y)
    >>> model.converged_, round(model.score(X, y), 2)
    (True, 0.51)
    """

    l1_ratio: float = 0.5

    def _penalty(self) -> tuple[Any, float]:
        return self.alpha, self.l1_ratio


@documented
@dataclass(kw_only=True, repr=False, eq=False)
class Ridge(_Regressor):
    """Least squares with an l2 penalty: minimises sum((y - Xw - b)^2) + alpha |w|^2.

    Parameters
    ----------
    alpha
        The strength of the penalty, or one for each target.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from thinwire import Ridge
    >>> X, y = load_diabetes(return_X_y=True)
    >>> model = Ridge(alpha=0.1, nodes=4).fit(X, y)
    >>> model.converged_, round(model.score(X, y), 2)
    (True, 0.51)
    """

    alpha: Any = field(default=1.0, kw_only=False)
    positive: bool = False
    copy_X: bool = True
    solver: str = "auto"
    _summed = _several_targets = True

    def _penalty(self) -> tuple[Any, float]:
        return self.alpha, 0.0


class _Deviance(_Regressor):
    """A member of Tweedie's family, whose variance grows as the mean to the power `_power()`."""

    def _power(self) -> float:
        raise NotImplementedError

    @scores_frames
    def score(self, X: Any, y: Any, sample_weight: Any = None, *, node: Any = None, offset: Any = None) -> float:
        """The share of the deviance that the model explains."""
        expected = self.predict(X, node=node, offset=offset)
        return d2_tweedie_score(y, expected, sample_weight=sample_weight, power=self._power())

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = self._power() != 0
        return tags


class _Poisson(_Deviance):
    _loss = "poisson"

    def _power(self) -> float:
        return 1.0


@dataclass(kw_only=True, repr=False, eq=False)
class _Ridged(_Deviance):
    alpha: float = 1.0
    solver: str = "lbfgs"

    def _penalty(self) -> tuple[Any, float]:
        return self.alpha, 0.0


@documented
@dataclass(kw_only=True, repr=False, eq=False)
class PoissonRegressor(_Poisson, _Ridged):
    """Poisson regression with a log link: minimises sum(deviance) / (2 W) + alpha |w|^2 / 2.

    Sums over rows are weighted, and W is the sum of the weights. An `offset` is the log of an exposure.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from thinwire import PoissonRegressor
    >>> X, y = load_diabetes(return_X_y=True)
    >>> model = PoissonRegressor(alpha=0.01, nodes=4).fit(X, y)
    >>> model.converged_, round(model.score(X, y), 2)
    (True, 0.51)
    """


@documented
@dataclass(kw_only=True, repr=False, eq=False)
class GammaRegressor(_Ridged):
    """Gamma regression with a log link, for positive targets: minimises sum(deviance) / (2 W) + alpha |w|^2 / 2.

    Sums over rows are weighted, and W is the sum of the weights.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from thinwire import GammaRegressor
    >>> X, y = load_diabetes(return_X_y=True)
    >>> model = GammaRegressor(alpha=0.0001, nodes=4).fit(X, y)
    >>> model.converged_, round(model.score(X, y), 2)
    (True, 0.47)
    """

    _loss = "gamma"

    def _power(self) -> float:
        return 2.0


@documented
@dataclass(kw_only=True, repr=False, eq=False)
class TweedieRegressor(_Ridged):
    """Regression with a variance in proportion to mean^power: minimises sum(deviance) / (2 W) + alpha |w|^2 / 2.

    Sums over rows are weighted, and W is the sum of the weights.

    Parameters
    ----------
    power
        0 for least squares; or from 1 (Poisson) to 2 (Gamma). Between those, targets may be zero.
    link
        "auto", or the link that this means: "identity" at power 0, and otherwise "log". Others are refused.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from thinwire import TweedieRegressor
    >>> X, y = load_diabetes(return_X_y=True)
    >>> model = TweedieRegressor(power=1.5, alpha=0.001, nodes=4).fit(X, y)
    >>> model.converged_, round(model.score(X, y), 2)
    (True, 0.49)
    """

    power: float = 0.0
    link: str = "auto"

    def _power(self) -> float:
        return self.power

    def _loss_name(self) -> str:
        if not (isinstance(self.power, Real) and (self.power == 0 or 1 <= self.power <= 2)):
            raise InputError(f"power must be 0, or lie between 1 and 2, where the loss is convex; not {self.power!r}")
        if self.link not in ("auto", link := "log" if self.power else "identity"):
            raise InputError(f"at power {self.power:g} the link must be 'auto' or {link!r}, not {self.link!r}")
        return f"tweedie:{float(self.power)}" if self.power else "squared"


def _grid(job: Job, alphas: Any, eps: float | None, l1_ratio: float) -> np.ndarray:
    """Descending strengths: the user's, or this many from the automatic largest."""
    if isinstance(alphas, Integral):
        return strengths(WarmPath(job), PathSettings(alphas=int(alphas), eps=eps, l1_ratio=l1_ratio))
    return np.sort(check_numbers("alphas", alphas, np.inf))[::-1]


@documented
@dataclass(kw_only=True, repr=False, eq=False)
class LassoCV(_Sparse, Search):
    """`Lasso` with the strength that has the least mean squared error over the folds.

    Attributes
    ----------
    alpha_, l1_ratio_ : float
        The chosen penalty.
    alphas_, mse_path_ : ndarray
        The strengths that were tried, and the error of each in each fold.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from thinwire import LassoCV
    >>> X, y = load_diabetes(return_X_y=True)
    >>> model = LassoCV(alphas=10, cv=3, nodes=4).fit(X, y)
    >>> model.converged_, round(model.score(X, y), 2)
    (True, 0.52)
    """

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


@documented
@dataclass(kw_only=True, repr=False, eq=False)
class ElasticNetCV(LassoCV):
    """`ElasticNet` with the penalty that has the least mean squared error over the folds.

    Parameters
    ----------
    l1_ratio
        The share of the penalty that is l1, or several to choose from.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from thinwire import ElasticNetCV
    >>> X, y = load_diabetes(return_X_y=True)
    >>> model = ElasticNetCV(l1_ratio=[0.5, 1.0], alphas=10, cv=3, nodes=4).fit(X, y)
    >>> model.converged_, model.l1_ratio_
    (True, 1.0)
    """

    l1_ratio: Any = 0.5


@documented
@dataclass(kw_only=True, repr=False, eq=False)
class RidgeCV(_Regressor, Search):
    """`Ridge` with the best strength. Without `cv`, each row is left out in turn, by a formula.

    Parameters
    ----------
    alphas
        The strengths to try.
    scoring
        The name of one of scikit-learn's scores that nodes can pool as sums. By default it is r2 with `cv`.

    Attributes
    ----------
    alpha_, best_score_ : float
        The chosen strength, and its mean held-out score.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from thinwire import RidgeCV
    >>> X, y = load_diabetes(return_X_y=True)
    >>> model = RidgeCV(nodes=4).fit(X, y)
    >>> model.converged_, model.alpha_
    (True, 0.1)
    """

    alphas: Any = field(default=(0.1, 1.0, 10.0), kw_only=False)
    scoring: str | None = None
    gcv_mode: str | None = None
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


@documented
@dataclass(kw_only=True, repr=False, eq=False)
class PoissonRegressorCV(_Poisson, Search):
    """`PoissonRegressor` with the best strength.

    Parameters
    ----------
    scoring
        The name of one of scikit-learn's scores that nodes can pool as sums.

    Attributes
    ----------
    alpha_ : float
        The chosen strength.
    alphas_, scores_ : ndarray
        The strengths that were tried, and the score of each (columns) in each fold (rows).

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from thinwire import PoissonRegressorCV
    >>> X, y = load_diabetes(return_X_y=True)
    >>> model = PoissonRegressorCV(alphas=[0.01, 10.0], cv=3, nodes=4).fit(X, y)
    >>> model.converged_, model.alpha_
    (True, 0.01)
    """

    alphas: Any = 25
    eps: float | None = None
    scoring: str = "neg_mean_poisson_deviance"

    def _penalties(self, tasks: list[Job], sample: Sample) -> list[tuple[float, float]]:
        self.alphas_ = _grid(tasks[0], self.alphas, self.eps, 0.0)
        scores = self._search(tasks, sample, self.scoring, [0.0], [self.alphas_])
        self.scores_, self.alpha_ = scores[0], float(self.alphas_[best_of(scores)[1]])
        return [(self.alpha_, 0.0)]
