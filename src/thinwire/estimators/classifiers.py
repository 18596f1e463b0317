"""Estimators of a class. Sums over rows are weighted by sample weights times class weights."""

from __future__ import annotations

import copy
from dataclasses import dataclass, field, replace
from numbers import Integral, Real
from typing import Any, ClassVar

import numpy as np
from scipy.special import log_expit, log_softmax
from sklearn.base import ClassifierMixin
from sklearn.metrics import accuracy_score, get_scorer
from sklearn.utils.class_weight import compute_class_weight

from thinwire._utils.errors import InputError
from thinwire.estimators.base import ROW_METADATA, Estimator, check_numbers, with_targets
from thinwire.estimators.distributed import lazy_for_frames, scores_frames
from thinwire.estimators.sample import Sample
from thinwire.estimators.search import Search, best_of
from thinwire.runtime.job import Job
from thinwire.settings import documented

L1_RATIOS = {"l1": 1.0, "l2": 0.0}


@dataclass(kw_only=True, repr=False, eq=False)
class _Classifier(ClassifierMixin, Estimator):
    """What estimators of a class share.

    Parameters
    ----------
    C
        The weight of the summed loss beside the penalty: a smaller one regularises more.

    Attributes
    ----------
    classes_ : ndarray
        The labels, in order.
    """

    class_weight: Any = None
    dual: Any = "auto"
    intercept_scaling: float = 1
    _summed = True
    _one_against_rest: ClassVar[bool] = False
    __metadata_request__decision_function = ROW_METADATA

    @lazy_for_frames
    def decision_function(self, X: Any, *, node: Any = None, offset: Any = None) -> np.ndarray:
        """x.w + b, for each class if there are more than two. A model with site intercepts needs each row's `node`."""
        return self._scores(X, node, offset)

    @lazy_for_frames
    def predict(self, X: Any, *, node: Any = None, offset: Any = None) -> np.ndarray:
        """The likeliest of `classes_` for each row."""
        scores = self._scores(X, node, offset)
        return self.classes_[scores.argmax(axis=1) if scores.ndim > 1 else (scores > 0).astype(np.intp)]

    @scores_frames
    def score(self, X: Any, y: Any, sample_weight: Any = None, *, node: Any = None, offset: Any = None) -> float:
        """The share of rows whose class is predicted correctly."""
        return accuracy_score(y, self.predict(X, node=node, offset=offset), sample_weight=sample_weight)

    def _tasks(self, job: Job, sample: Sample) -> list[Job]:
        labels, kind = job.schema.labels, sample.y.dtype
        if self._one_against_rest and job.settings.loss == "multinomial":  # it only said that there are more classes
            job = replace(job, settings=replace(job.settings, loss=self._loss_name()))
        self.classes_ = np.array(labels, kind if kind.kind in "biufO" and len(sample.y) else None)
        factors = self._class_factors(job)
        if len(labels) == 2 or not self._one_against_rest:
            return [_weighted(job, factors)]
        binary = replace(job, schema=replace(job.schema, labels=[0, 1]))
        return [  # as in liblinear, a class's weight counts only where it is the positive one
            _weighted(with_targets(binary, [1.0 * (shard.y == at) for shard in job.shards]), [1.0, factors[at]])
            for at in range(len(labels))
        ]

    def _class_factors(self, job: Job) -> list[float]:
        classes, totals = self.classes_, None
        if self.class_weight == "balanced":
            totals = _class_totals(job)
        with np.errstate(divide="ignore"):
            factors = compute_class_weight(self.class_weight, classes=classes, y=classes, sample_weight=totals)
        return np.nan_to_num(factors, posinf=0.0).tolist()

    def _total_weight(self, job: Job) -> float:
        totals, given = _class_totals(job), job.settings.class_weight
        if np.count_nonzero(totals) == 1 and len(self.classes_) == len(totals):
            raise InputError("only one class has rows with weight; classification needs two or more")
        return float(totals @ list(given.values()) if isinstance(given, dict) else totals.sum())


def _weighted(job: Job, factors: list[float]) -> Job:
    if all(factor == 1 for factor in factors):
        return job
    return replace(job, settings=replace(job.settings, class_weight=dict(zip(job.schema.labels, factors, strict=True))))


def _class_totals(job: Job) -> np.ndarray:
    own = [np.bincount(shard.y.astype(np.intp), shard.weights, len(job.schema.labels)) for shard in job.shards]
    return job.network.all_sum(np.array(own), "setup")


def _strength(C: Any) -> float:
    if not (isinstance(C, Real) and float(C) > 0):
        raise InputError(f"C must be a positive number, not {C!r}")
    return 1 / float(C)


def _l1_ratio(penalty: Any, otherwise: tuple[Any, ...] = (), given: Any = None) -> Any:
    if penalty not in (*L1_RATIOS, *otherwise):
        raise InputError(f"penalty must be one of {', '.join(map(repr, [*L1_RATIOS, *otherwise]))}, not {penalty!r}")
    return L1_RATIOS.get(penalty, 0.0 if given is None else given)


@dataclass(kw_only=True, repr=False, eq=False)
class _Logistic(_Classifier):
    solver: str = "lbfgs"
    _loss = "logistic"
    __metadata_request__predict_proba = __metadata_request__predict_log_proba = ROW_METADATA

    @lazy_for_frames
    def predict_proba(self, X: Any, *, node: Any = None, offset: Any = None) -> np.ndarray:
        """One column for each of `classes_`."""
        scores = self._scores(X, node, offset)
        return self.results_[0].model.probabilities(scores)

    @lazy_for_frames
    def predict_log_proba(self, X: Any, *, node: Any = None, offset: Any = None) -> np.ndarray:
        """The logarithm of `predict_proba`."""
        scores = self._scores(X, node, offset)
        return log_softmax(scores, axis=1) if scores.ndim > 1 else log_expit(np.column_stack([-scores, scores]))


@documented
@dataclass(kw_only=True, repr=False, eq=False)
class LogisticRegression(_Logistic):
    """Logistic regression, multinomial for more than two classes.

    It minimises C sum(log loss) + l1_ratio |w|_1 + (1 - l1_ratio) |w|^2 / 2.

    Parameters
    ----------
    penalty
        "l1", "l2" and None overrule `l1_ratio`.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from thinwire import LogisticRegression
    >>> X, y = load_iris(return_X_y=True)
    >>> model = LogisticRegression(C=1.0, nodes=3).fit(X, y)
    >>> model.converged_, round(model.score(X, y), 2)
    (True, 0.97)
    """

    penalty: str | None = field(default="elasticnet", kw_only=False)
    C: float = 1.0
    l1_ratio: float | None = 0.0
    n_jobs: int | None = None

    def _penalty(self) -> tuple[Any, float]:
        l1_ratio = _l1_ratio(self.penalty, ("elasticnet", "deprecated", None), self.l1_ratio)
        return 0.0 if self.penalty is None else _strength(self.C), l1_ratio


@dataclass(kw_only=True, repr=False, eq=False)
class _Margin(_Classifier):
    """What support vector machines share.

    Parameters
    ----------
    penalty
        "l2" or "l1".
    loss
        "squared_hinge" or "hinge".
    multi_class
        Only "ovr": each class against the rest.
    """

    penalty: str = field(default="l2", kw_only=False)
    loss: str = field(default="squared_hinge", kw_only=False)
    multi_class: str = "ovr"
    _one_against_rest = True

    def _loss_name(self) -> str:
        if self.loss not in ("hinge", "squared_hinge"):
            raise InputError(f"loss must be 'hinge' or 'squared_hinge', not {self.loss!r}")
        if self.multi_class != "ovr":
            raise InputError(f"multi_class must be 'ovr', each class against the rest, not {self.multi_class!r}")
        return self.loss


@documented
@dataclass(kw_only=True, repr=False, eq=False)
class LinearSVC(_Margin):
    """A linear support vector machine: minimises C sum(loss) + |w|^2 / 2, or + |w|_1.

    Unlike liblinear, it does not penalise the intercept.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from thinwire import LinearSVC
    >>> X, y = load_iris(return_X_y=True)
    >>> model = LinearSVC(C=1.0, nodes=3).fit(X, y)
    >>> model.converged_, model.predict(X[:1])
    (True, array([0]))
    """

    C: float = 1.0

    def _penalty(self) -> tuple[Any, float]:
        return _strength(self.C), _l1_ratio(self.penalty)


@dataclass(kw_only=True, repr=False, eq=False)
class _SearchOfC(Search):
    """Chooses C by cross-validation.

    Parameters
    ----------
    Cs
        The values of C to try, or how many to take from 1e-4 to 1e4.
    scoring
        The name of one of scikit-learn's scores that nodes can pool as sums. By default it is accuracy.

    Attributes
    ----------
    C_, l1_ratio_ : float
        The chosen penalty.
    Cs_, l1_ratios_, scores_ : ndarray
        What was tried, and the scores by fold, l1 ratio and C.
    """

    Cs: Any = 10
    scoring: str | None = None

    def _l1_ratios(self) -> Any:
        raise NotImplementedError

    def _penalties(self, tasks: list[Job], sample: Sample) -> list[tuple[float, float]]:
        self.Cs_ = np.logspace(-4, 4, max(int(self.Cs), 0)) if isinstance(self.Cs, Integral) else np.ravel(self.Cs)
        grid = check_numbers("Cs", [_strength(C) for C in self.Cs_], np.inf)
        self.l1_ratios_ = check_numbers("l1_ratios", self._l1_ratios(), 1)
        scores = self._search(tasks, sample, self.scoring or "accuracy", self.l1_ratios_, [grid] * len(self.l1_ratios_))
        ratio, place = best_of(scores)
        self.scores_ = scores.swapaxes(0, 1)
        self.C_, self.l1_ratio_ = float(self.Cs_[place]), float(self.l1_ratios_[ratio])
        return [(grid[place], self.l1_ratio_)] * len(tasks)


@documented
@dataclass(kw_only=True, repr=False, eq=False)
class LogisticRegressionCV(_Logistic, _SearchOfC):
    """`LogisticRegression` with the best C and l1 ratio.

    Parameters
    ----------
    penalty
        "l1" and "l2" overrule `l1_ratios`.
    l1_ratios
        The shares of the penalty that are l1, to choose from.
    refit, use_legacy_attributes
        Only the default is accepted.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from thinwire import LogisticRegressionCV
    >>> X, y = load_iris(return_X_y=True)
    >>> model = LogisticRegressionCV(Cs=[0.001, 10.0], cv=3, nodes=3).fit(X, y)
    >>> model.converged_, model.C_
    (True, 10.0)
    """

    penalty: str = "elasticnet"
    l1_ratios: Any = (0.0,)
    refit: bool = True
    use_legacy_attributes: bool = False

    def _l1_ratios(self) -> Any:
        if not self.refit or self.use_legacy_attributes:
            raise InputError("refit must be True, and use_legacy_attributes False")
        return _l1_ratio(self.penalty, ("elasticnet", "deprecated"), self.l1_ratios)

    @scores_frames
    def score(self, X: Any, y: Any, sample_weight: Any = None, *, node: Any = None, offset: Any = None) -> float:
        """By `scoring`, as in scikit-learn."""
        given = copy.copy(self)  # a scorer hands the estimator nothing but X
        given._scores = lambda X, *_: self._scores(X, node, offset)  # type: ignore[method-assign, assignment, misc]
        return get_scorer(self.scoring or "accuracy")(given, X, y, sample_weight=sample_weight)


@documented
@dataclass(kw_only=True, repr=False, eq=False)
class LinearSVCCV(_Margin, _SearchOfC):
    """`LinearSVC` with the best C. With several classes, the score is the mean of each one's against the rest.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from thinwire import LinearSVCCV
    >>> X, y = load_iris(return_X_y=True)
    >>> model = LinearSVCCV(Cs=[0.001, 10.0], cv=3, nodes=3).fit(X, y)
    >>> model.converged_, model.C_
    (True, 10.0)
    """

    def _l1_ratios(self) -> Any:
        return _l1_ratio(self.penalty)
