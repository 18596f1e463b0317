"""What the cross-validated estimators share: scikit-learn's splitters and names of scores, on pooled sums."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
from sklearn.base import is_classifier
from sklearn.model_selection import check_cv
from sklearn.utils.metadata_routing import get_routing_for_object

from thinwire._utils.errors import InputError
from thinwire.estimators.base import Estimator
from thinwire.estimators.sample import Sample
from thinwire.results.metrics import RISING, check_metric
from thinwire.runtime.formulation import loss_for
from thinwire.runtime.job import Job
from thinwire.selection.folds import Fold, make_folds
from thinwire.selection.walks import cross_validate
from thinwire.settings.path import PathSettings

SCORINGS = {
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced_accuracy",
    "roc_auc": "auc",
    "neg_brier_score": "brier",
    "neg_log_loss": "loss",
    "neg_mean_poisson_deviance": "loss",
    "neg_mean_squared_error": "mse",
    "neg_root_mean_squared_error": "rmse",
    "neg_mean_absolute_error": "mae",
    "r2": "r2",
}
LOSS_SCORINGS = {"neg_log_loss": (1, ["logistic", "multinomial"]), "neg_mean_poisson_deviance": (2, ["poisson"])}


@dataclass(kw_only=True, repr=False, eq=False)
class Search(Estimator):
    """Chooses the penalty by cross-validation, then fits all rows with it.

    Parameters
    ----------
    cv
        A number of folds or a splitter, as in scikit-learn; or "sites" to leave out one node at a time.
    """

    cv: Any = None
    n_jobs: int | None = None

    def _penalty(self) -> tuple[Any, float]:
        return 1.0, 0.0

    def _search(
        self, tasks: list[Job], sample: Sample, scoring: Any, l1_ratios: Iterable[float], grids: Iterable[np.ndarray]
    ) -> np.ndarray:
        """Scores by l1 ratio, fold and strength, averaged over the tasks. Higher is better."""
        metric, factor = _metric(scoring, tasks[0])
        folds, scores = self._folds(tasks[0], sample), []
        for l1_ratio, grid in zip(l1_ratios, grids, strict=True):
            plan, (rising, back) = PathSettings(l1_ratio=l1_ratio, metric=metric), np.unique(grid, return_inverse=True)
            found = [cross_validate(task, plan, rising[::-1], folds, summed=self._summed) for task in tasks]
            self._stopped_by = next(filter(None, [self._stopped_by, *(shortfall for _, shortfall in found)]), None)
            scores.append(factor * np.mean([each.scores for each, _ in found if each], axis=0)[:, ::-1][:, back])
        return np.array(scores)

    def _folds(self, job: Job, sample: Sample) -> list[Fold]:
        """In one process these are scikit-learn's own folds. Under MPI, a splitter splits each rank's rows."""
        is_shared = len(job.network.engine.counts) > 1
        if isinstance(self.cv, str) or (is_shared and (self.cv is None or isinstance(self.cv, Integral))):
            return list(make_folds(job, PathSettings(cv=5 if self.cv is None else self.cv).cv))  # type: ignore[arg-type]
        if job.schema.dropped_rows or job.schema.counts.excluded:
            raise InputError("drop the rows with missing cells, or outside where=, first: the folds refer to the rest")
        splitter, count = check_cv(self.cv, sample.y, classifier=is_classifier(self)), len(sample.y)
        groups = sample.node if get_routing_for_object(splitter).consumes("split", ["groups"]) else None
        folds = [
            Fold(f"fold {at}", *(sample.by_node(_times(rows, count)) for rows in split))
            for at, split in enumerate(splitter.split(np.empty((count, 0)), sample.y, groups), 1)
        ]
        own = np.tile([len(folds), len(folds) ** 2], (len(job.shards), 1))
        if not folds or (is_shared and (job.network.all_sum(own, "setup") != job.network.nodes * own[0]).any()):
            raise InputError("cv must give at least one fold, and equally many on every rank")
        return folds


def best_of(scores: np.ndarray) -> tuple[int, int]:
    """The places of the best l1 ratio and strength, by the mean over the folds that have a score."""
    means = np.ma.masked_array(scores, np.isnan(scores)).mean(axis=1).filled(-np.inf)
    strength, l1_ratio = divmod(int(means.T.argmax()), len(means))
    return l1_ratio, strength


def _times(rows: np.ndarray, count: int) -> np.ndarray:
    """How often each row is among these."""
    times = np.bincount(np.arange(count)[rows], minlength=count)
    return times.astype(np.min_scalar_type(times.max(initial=0)))


def _metric(scoring: Any, job: Job) -> tuple[str, float]:
    """The pooled metric behind a score of scikit-learn's, and the factor that turns it into that score."""
    if not isinstance(scoring, str) or scoring not in SCORINGS:
        raise InputError(f"scoring must be one of {', '.join(SCORINGS)}, not {scoring!r}; GridSearchCV takes any")
    loss, metric = loss_for(job.settings.loss_function, job.schema), SCORINGS[scoring]
    factor, losses = LOSS_SCORINGS.get(scoring, (1, [loss.name]))
    if loss.name not in losses:
        raise InputError(f"{scoring} cannot score a model with the {loss.name} loss")
    check_metric(metric, loss)
    return metric, factor if metric in RISING else -factor
