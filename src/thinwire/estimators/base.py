"""What all estimators share: validation, the job, the fitted attributes and the scores of new rows."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator, is_classifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_is_fitted, column_or_1d, validate_data

from thinwire._utils.errors import InputError
from thinwire.clusters import is_on_cluster
from thinwire.compression import Compressor
from thinwire.data import has_named_columns, is_frame
from thinwire.estimators.distributed import fit_on_cluster
from thinwire.estimators.sample import Sample, node_labels
from thinwire.methods import Method
from thinwire.results.result import Result
from thinwire.runtime.backends import Backend, process
from thinwire.runtime.formulation import loss_for
from thinwire.runtime.job import Job
from thinwire.settings import Settings

TIGHTEST = 1e-13  # float64 cannot prove a smaller gap
ROW_METADATA = {"node": True, "offset": True}
ROUTING_ADVICE = "in a search, turn on sklearn.set_config(enable_metadata_routing=True), which passes it to score"
OWN_SETTINGS = ("l1", "l2", "intercept", "tol", "max_rounds", "class_weight", "nodes", "split", "target", "positive")


@dataclass(kw_only=True, repr=False, eq=False)
class Estimator(BaseEstimator):
    """The fields are the parameters. A subclass names its `_loss`, and says how strong its penalty is.

    Its docstring describes only what it adds: `documented` fills in the rest from its base classes.

    Parameters
    ----------
    fit_intercept
        Fit an unpenalised intercept.
    max_iter
        The most rounds of each fit. By default it is the method's own limit.
    random_state
        Seeds the graph and the method, and the folds of several processes.
    nodes
        Split the rows into this many runs, unless `fit` is told the node of each row.
    settings
        Further keywords of `thinwire.fit`, such as ``{"standardize": True}`` or ``{"inference": True}``.
    warm_start
        Start from the last fit's model. Features are matched by name, and classes by label.
    verbose, precompute, copy_X, selection, solver, dual, intercept_scaling, gcv_mode, n_jobs
        No effect. It is accepted so that code for scikit-learn runs.

    Attributes
    ----------
    coef_, intercept_ : ndarray
        The model, in scikit-learn's shapes.
    features_ : list of str
        The coefficients' names. A DataFrame's text column has one for each level.
    converged_ : bool
        Whether every fit met `tol`.
    gap_ : float or None
        The proven bound on the objective's relative error.
    n_rounds_, n_iter_, bytes_per_link_, bytes_total_ : int
        The traffic of the whole call, folds included.
    metrics_, inference_ : object or None
        Those of a `Result`, if `settings` asks for them.
    results_ : list of Result
        One for each target, or for each class that is fitted against the rest.
    """

    fit_intercept: bool = True
    tol: float = 1e-6
    max_iter: int | None = None
    random_state: Any = None
    nodes: int | None = None
    method: str | Method[Any] = "auto"
    compressor: str | Compressor | None = None
    topology: Any = None
    engine: str | Backend = "auto"
    settings: Mapping[str, Any] | None = None
    warm_start: bool = False
    verbose: int = 0

    _loss: ClassVar[str] = "squared"
    _summed: ClassVar[bool] = False  # whether the penalty stands beside the sum of the losses, not their mean
    _several_targets: ClassVar[bool] = False

    # With metadata routing, searches hand these on unasked: a model that has them means nothing without them.
    __metadata_request__fit = __metadata_request__predict = __metadata_request__score = ROW_METADATA

    def fit(self, X: Any, y: Any, sample_weight: Any = None, *, node: Any = None, offset: Any = None) -> Self:
        """Fit to the optimum of all nodes' rows. Under MPI, each rank gives its own rows.

        Parameters
        ----------
        X : array, sparse matrix or DataFrame
            A row for each sample. A DataFrame may have text columns. Rows of Dask or Spark stay on their workers,
            and the other arguments may then be names of columns.
        y : array
            The targets.
        sample_weight : array, optional
            Each row's weight.
        node : array, optional
            The label of each row's node.
        offset : array, optional
            Added to each row's linear prediction.

        Returns
        -------
        self
        """
        if is_on_cluster(X, self.engine):
            return fit_on_cluster(self, X, target=y, weights=sample_weight, offset=offset, node=node)
        with process(self.engine) as backend:
            X, y = self._checked(X, y, backend)
            if isinstance(sample_weight, Real):
                sample_weight = np.full(len(y), sample_weight)
            sample = Sample.divide(y, node, self.nodes, backend)
            engine, settings = backend.make_engine(list(sample.places)), self._settings()
            job = Job.agree(engine, iter(sample.rows(X, sample_weight, offset, settings.data_options)), settings)
            self._stopped_by: str | None = None
            agreed, tasks = job.network.ledger.rounds, self._tasks(job, sample)
            results = [
                self._penalised(_own_limit(task, agreed), *penalty).fit()
                for task, penalty in zip(self._warmed(tasks), self._penalties(tasks, sample), strict=True)
            ]
        self._keep(results)
        if not self.converged_:
            short = [result.shortfall for result in results if not result.converged]
            message = short[0] if short else f"not converged: a fold's fit was stopped by {self._stopped_by}"
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        return self

    def _penalty(self) -> tuple[Any, float]:
        """The penalty's strength, or one for each target, and the share of it that is l1."""
        raise NotImplementedError

    def _penalties(self, tasks: list[Job], sample: Sample) -> list[tuple[float, float]]:
        strength, l1_ratio = self._penalty()
        if np.size(strength) not in (1, len(tasks)):
            raise InputError(f"alpha has {np.size(strength)} entries, but y has {len(tasks)} targets")
        return [(each, l1_ratio) for each in np.broadcast_to(strength, len(tasks)).tolist()]

    def _tasks(self, job: Job, sample: Sample) -> list[Job]:
        """The fits that make up the model. They share the job's network, and so its counts."""
        if sample.y.ndim == 1:
            return [job]
        if job.schema.dropped_rows or job.schema.counts.excluded:
            raise InputError(
                "with several targets, drop the rows with missing cells, or outside where=, before fitting"
            )
        return [with_targets(job, sample.by_node(column)) for column in sample.y.T]

    def _warmed(self, tasks: list[Job]) -> list[Job]:
        """With `warm_start`, each starts from its last result, unless the loss or the number of tasks has changed."""
        earlier = getattr(self, "results_", []) if self.warm_start else []
        if len(earlier) != len(tasks):
            return tasks
        return [_warmed(task, result) for task, result in zip(tasks, earlier, strict=True)]

    def _penalised(self, job: Job, strength: float, l1_ratio: float) -> Job:
        if self._summed and strength:
            strength /= self._total_weight(job) or 1.0
        return replace(job, settings=replace(job.settings, l1=strength * l1_ratio, l2=strength * (1 - l1_ratio)))

    def _total_weight(self, job: Job) -> float:
        own = [[shard.row_weights.sum()] for shard in job.shards]
        return float(job.network.all_sum(np.array(own), "setup")[0])

    def _settings(self) -> Settings:
        """With an l2 term that only says whether there is a penalty, which decides how text columns are encoded."""
        (strength, l1_ratio), further = self._penalty(), dict(self.settings or {})
        check_numbers("the penalty's strength", strength, np.inf)
        check_numbers("l1_ratio", l1_ratio, 1)
        for name in further.keys() & OWN_SETTINGS:
            raise InputError(f"settings cannot hold {name!r}: an estimator takes it from its parameters or from fit")
        seed = self.random_state or 0
        keywords = {
            "loss": self._loss_name(),
            "l2": float(np.any(strength)),
            "intercept": bool(self.fit_intercept),
            "nonnegative": bool(getattr(self, "positive", False)),
            "tol": TIGHTEST if isinstance(self.tol, Real) and 0 <= self.tol < TIGHTEST else self.tol,
            "max_rounds": self.max_iter,
            "seed": seed if isinstance(seed, Integral) else check_random_state(seed).randint(2**31),
            **{name: getattr(self, name) for name in ("method", "compressor", "topology")},
        }
        return Settings.from_keywords(keywords | further)

    def _loss_name(self) -> str:
        return self._loss

    def _checked(self, X: Any, y: Any, backend: Backend) -> tuple[Any, np.ndarray]:
        """A rank may have no rows. X is searched for NaN later, once."""
        if y is None:
            raise InputError(f"{type(self).__name__} requires y to be passed, but the target y is None")
        kind = None if is_classifier(self) else np.float64
        y = check_array(y, ensure_2d=False, dtype=kind, ensure_min_samples=0, input_name="y")
        if y.ndim > 1 and not (self._several_targets and y.shape[1] > 1):
            y = column_or_1d(y, warn=not self._several_targets)
        if is_classifier(self) and len(y):
            check_classification_targets(y)
        self._encodes = _is_table(X := _collected(X)) or bool(self.settings)  # then the job's schema reads X
        as_table = _is_table(X)
        rules = {"accept_sparse": True, "ensure_all_finite": False, "ensure_min_samples": int(backend.ranks == 1)}
        return validate_data(self, X, skip_check_array=as_table, **rules), y

    def _keep(self, results: list[Result]) -> None:
        last, gaps = results[-1], [result.gap for result in results]
        self.coef_ = np.vstack([result.coef for result in results])
        self.intercept_ = np.hstack([result.intercept for result in results])
        if len(results) == 1 and not is_classifier(self):
            self.coef_, self.intercept_ = last.coef, last.intercept
        self.results_ = results
        self.features_ = last.features
        self.converged_ = all(result.converged for result in results) and not self._stopped_by
        self.gap_ = None if None in gaps else max(gap or 0.0 for gap in gaps)
        self.n_rounds_ = self.n_iter_ = last.rounds
        self.bytes_per_link_, self.bytes_total_ = last.bytes_per_link, last.bytes_total
        self.metrics_, self.inference_ = (
            [getattr(result, name) for result in results] if len(results) > 1 else getattr(last, name)
            for name in ("metrics", "inference")
        )

    def _scores(self, X: Any, node: Any, offset: Any) -> np.ndarray:
        """A column for each line of `coef_`, if it has several."""
        check_is_fitted(self)
        X, model = _collected(X), self.results_[0].model
        as_table = self._encodes and _is_table(X)
        rules = {"accept_sparse": ["csr", "csc", "coo"], "ensure_all_finite": not self._encodes}
        X, sites = validate_data(self, X, reset=False, skip_check_array=as_table, **rules), list(model.schema.sites)
        if offset is None and model.schema.has_offset and not model.schema.options.reads_offset:
            raise InputError(f"the model was fitted with an offset, so new rows need offset= too; {ROUTING_ADVICE}")
        if node is None and len(sites) > 1:
            raise InputError(f"the model has an intercept for each node, so new rows need node=; {ROUTING_ADVICE}")
        if self._encodes:
            shard = model.shard(X, offset, sites[0] if sites else None)
            X, offset = shard.X, shard.offset
        coef = np.atleast_2d(self.coef_)
        scores = X @ coef.T + self.intercept_
        if len(sites) > 1:
            labels, owners = np.unique(node_labels(node, len(scores)), return_inverse=True)
            for label in set(map(str, labels)) - set(sites):
                raise InputError(f"the model has an intercept for each node, but none for {label!r}")
            shifts = np.vstack(
                [np.zeros((model.schema.skipped_sites, len(coef))), coef[:, model.schema.free_columns].T]
            )
            scores += shifts[[sites.index(str(label)) for label in labels]][owners]
        if offset is not None:
            scores += column_or_1d(check_array(offset, ensure_2d=False, input_name="offset"))[:, None]
        return scores[:, 0] if len(coef) == 1 else scores

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "results_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.target_tags.multi_output = self._several_targets
        return tags


def _collected(X: Any) -> Any:
    """scikit-learn's checks need a frame's rows."""
    if is_frame(X) and hasattr(type(X), "compute"):  # Dask's, without a cluster
        return X.compute()
    return X.collect() if is_frame(X) and hasattr(type(X), "collect") else X


def _is_table(X: Any) -> bool:
    """A frame of sparse columns is a sparse matrix to scikit-learn."""
    return has_named_columns(X) and not (hasattr(X, "iloc") and hasattr(X, "sparse"))


def _own_limit(job: Job, agreed: int) -> Job:
    """Folds and other tasks share the job's ledger. Their rounds, all but the first `agreed`, are not this fit's."""
    limit, spent = job.settings.max_rounds, job.network.ledger.rounds - agreed
    return replace(job, settings=replace(job.settings, max_rounds=limit and limit + spent))


def _warmed(job: Job, earlier: Result) -> Job:
    is_alike = earlier.model.loss.name == loss_for(job.settings.loss_function, job.schema).name
    return replace(job, settings=replace(job.settings, start=earlier.model)) if is_alike else job


def with_targets(job: Job, targets: list[np.ndarray]) -> Job:
    return replace(job, shards=[replace(shard, y=y) for shard, y in zip(job.shards, targets, strict=True)])


def check_numbers(name: str, given: Any, most: float) -> np.ndarray:
    """One number or more, each finite and from 0 to `most`."""
    values = np.atleast_1d(given)
    if values.dtype.kind not in "iuf" or values.ndim > 1 or not values.size:
        raise InputError(f"{name} must hold numbers, not {given!r}")
    if not ((values >= 0) & (values <= most) & np.isfinite(values)).all():
        raise InputError(f"{name} must be finite and lie between 0 and {most}, not {given!r}")
    return values.astype(np.float64)
