"""Estimators on the frames and arrays of Dask and Spark."""

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import partial, wraps
from typing import Any, TypeVar

import numpy as np

from thinwire._utils.errors import InputError
from thinwire.clusters.dispatch import check_settings, run
from thinwire.data import DataOptions, is_frame
from thinwire.frames import Request, Share, collect, library_of, predict_lazily
from thinwire.runtime.backends import Backend

Fitted = TypeVar("Fitted")
Method = TypeVar("Method", bound=Callable[..., Any])


def fit_on_cluster(estimator: Fitted, X: Any, node: Any, **vectors: Any) -> Fitted:
    """Each worker fits a copy to its share, and the estimator takes the attributes of the coordinator's."""
    own: Any = estimator
    if node is not None:
        raise InputError("a cluster's workers are the nodes, so node= cannot be given")
    if vectors["target"] is None:
        raise InputError(f"{type(own).__name__} requires y to be passed, but the target y is None")
    check_settings(replace(own._settings(), nodes=own.nodes), getattr(own, "cv", None))
    request = Request(X, {role: vector for role, vector in vectors.items() if vector is not None})
    fitted = vars(run(request, partial(_fit_share, own)))
    vars(own).pop("feature_names_in_", None)
    vars(own).update({name: value for name, value in fitted.items() if name not in own.get_params(deep=False)})
    return estimator


def _fit_share(estimator: Any, share: Share, backend: Backend) -> Any:
    X, vectors = share.arrays()
    own = copy.copy(estimator).set_params(engine=backend)
    own.fit(X, vectors["target"], vectors.get("weights"), offset=vectors.get("offset"))
    return own.set_params(engine="auto")


def lazy_for_frames(method: Method) -> Method:
    """For an estimator's method that gives a value, or a line of values, for each row."""

    @wraps(method)
    def wrapper(estimator: Any, X: Any, *, node: Any = None, offset: Any = None) -> Any:
        if library_of(X) is None or not estimator.__sklearn_is_fitted__():
            return method(estimator, X, node=node, offset=offset)
        outputs = len(np.atleast_2d(estimator.coef_))
        like = method(_answering(estimator, np.empty((0, outputs) if outputs > 1 else 0)), None)
        function = partial(_on_partition, copy.copy(estimator), method.__name__)
        labels = list(getattr(estimator, "classes_", range(outputs)))
        return predict_lazily(_request(estimator, X, node=node, offset=offset), function, like, labels)

    return wrapper  # type: ignore[return-value]


def scores_frames(method: Method) -> Method:
    """For `score`. Only each row's prediction, target and weight come to this process."""

    @wraps(method)
    def wrapper(estimator: Any, X: Any, y: Any, sample_weight: Any = None, **by_row: Any) -> float:
        if library_of(X) is None or not estimator.__sklearn_is_fitted__():
            return method(estimator, X, y, sample_weight, **by_row)
        request = _request(estimator, X, target=y, weights=sample_weight, **by_row)
        if not (pieces := collect(request, partial(_scored, estimator))):
            raise InputError("there are no rows to score")
        scores, targets, weights = map(np.concatenate, zip(*pieces, strict=True))
        return method(_answering(estimator, scores), None, targets, weights)

    return wrapper  # type: ignore[return-value]


def _request(estimator: Any, X: Any, **vectors: Any) -> Request:
    options = DataOptions(columns=tuple(getattr(estimator, "feature_names_in_", ())), fitted=True)
    return Request(X, {role: vector for role, vector in vectors.items() if vector is not None}, options)


def _answering(estimator: Any, scores: np.ndarray) -> Any:
    """A copy that finds these linear predictions in whatever it is given."""
    own = copy.copy(estimator)
    own._scores = lambda *_: scores
    return own


def _on_partition(estimator: Any, method: str, X: Any, node: Any = None, offset: Any = None) -> np.ndarray:
    """A frame may have more columns than the fit's, and in another order."""
    if is_frame(X) and (names := list(getattr(estimator, "feature_names_in_", ()))):
        X = X[names] if hasattr(X, "iloc") else X.select(names)
    return getattr(estimator, method)(X, node=node, offset=offset)


def _scored(estimator: Any, X: Any, target: Any, weights: Any = None, **by_row: Any) -> tuple[np.ndarray, ...]:
    scores = _on_partition(estimator, "_scores", X, **by_row)
    return scores, np.asarray(target), np.ones(len(scores)) if weights is None else np.asarray(weights)
