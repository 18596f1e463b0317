"""A regularisation path, and the choice of one model on it."""

import os
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from thinwire._utils.errors import InputError
from thinwire.methods import driver
from thinwire.problem.losses import Multinomial
from thinwire.results import summary
from thinwire.results.extras import extras
from thinwire.results.metrics import check_metric
from thinwire.results.model import Model
from thinwire.results.records import Validation
from thinwire.results.result import Result, jsonable
from thinwire.results.tables import Section
from thinwire.runtime.checkpoint import declare
from thinwire.runtime.formulation import loss_for
from thinwire.runtime.job import Job, figures
from thinwire.selection.folds import Fold, make_folds
from thinwire.selection.gram import gram_path, suits
from thinwire.selection.grid import strengths
from thinwire.selection.plots import plot_path
from thinwire.selection.walks import Fit, together, walk_path
from thinwire.selection.warm_path import WarmPath
from thinwire.settings.path import PathSettings

MAX_ENTRIES = 500_000_000  # coefficients times strengths


@dataclass(kw_only=True, repr=False)
class PathResult(Result):
    """The chosen model's `Result`, and the path that it lies on. Rounds and bytes are the whole job's.

    Without cross-validation, the chosen model is the last: that of the weakest penalty.

    Attributes
    ----------
    alphas : ndarray
        The penalty's strengths, in descending order.
    chosen : int
        The place of the chosen one.
    coefs, intercepts : ndarray
        The models. The first axis runs along the path.
    steps : list of dict
        Each fit's figures. Fits share their rounds. Only the coordinator counts all bytes.
    validation : Validation or None
        The held-out scores, with `cv`.
    """

    alphas: np.ndarray
    chosen: int
    coefs: np.ndarray
    intercepts: np.ndarray
    steps: list[dict[str, Any]]
    validation: Validation | None

    @property
    def alpha(self) -> float:
        """The chosen strength."""
        return float(self.alphas[self.chosen])

    def model_at(self, place: int) -> Model:
        """The model at ``alphas[place]``."""
        return replace(self.model, coef=self.coefs[place], intercept=self.intercepts[place])

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw the coefficient path, and any validation curve, into a PNG, SVG or PDF file."""
        plot_path(path, self.alphas, self.coefs, self.model.schema, self.validation, self.alpha)

    def path_frame(self) -> Any:
        """The `steps` as a pandas DataFrame by alpha, with the held-out `score` and its `standard_error` if any."""
        import pandas

        frame, held_out = pandas.DataFrame(self.steps).set_index("alpha"), self.validation
        return frame.assign(score=held_out.mean, standard_error=held_out.standard_error) if held_out else frame

    def sections(self) -> list[Section]:
        return summary.strengths(self.steps, self.validation, self.chosen) + super().sections()

    def _scores(self) -> list[Section]:
        return summary.held_out(self.validation, self.chosen) + super()._scores()

    def figures(self) -> dict[str, Any]:
        return {**super().figures(), "alpha": self.alpha}

    def to_json(self) -> dict[str, Any]:
        names = ("alphas", "chosen", "coefs", "intercepts", "steps", "validation")
        return {**super().to_json(), **{name: jsonable(getattr(self, name)) for name in names}}


def fit_path(job: Job, plan: PathSettings, callback: driver.Callback | None = None) -> PathResult:
    """Every process ends with the whole path and the chosen model. Open the job with `plan.prepare(settings)`."""
    if job.schema.options.reference_levels:
        raise ValueError("the job must be opened with the settings from PathSettings.prepare")
    _check_size(job, plan)
    declare(job, {"the command": "path", "alphas": plan.alphas, "eps": plan.eps, "cv": plan.cv})
    job = job.with_theta()
    path, folds = _set_up(job, plan)
    check_metric(plan.metric, path.problem.loss, path.problem.min_batch)
    found = gram_path(path, plan, folds, callback) if suits(path, plan, len(folds)) else None
    found = found or walk_path(path, plan, strengths(path, plan), folds, callback)
    chosen = len(found.fits) - 1 if found.validation is None else found.validation.choose(plan.rule)
    best, run = found.fits[chosen], path.run(path.problem.given_penalty)
    checks = extras(run, job.shards, best.model, job.settings)
    outcome = figures(run, job.settings, best.progress, job.started)
    if found.shortfall:
        outcome |= {"converged": False, "stopped_by": found.shortfall}
    return PathResult(
        coef=best.model.coef,
        model=best.model,
        alphas=found.alphas,
        chosen=chosen,
        coefs=np.array([fit.model.coef for fit in found.fits]),
        intercepts=np.array([fit.model.intercept for fit in found.fits]),
        steps=[_step(alpha, fit) for alpha, fit in zip(found.alphas, found.fits, strict=True)],
        validation=found.validation,
        **checks,
        **outcome,
    )


def _set_up(job: Job, plan: PathSettings) -> tuple[WarmPath, list[Fold]]:
    """Pool the rows' moments and deal the folds, in the same round."""
    tasks: list[Any] = [lambda lane: WarmPath(replace(job, network=lane))]
    if (cv := plan.cv) is not None:
        tasks.append(lambda lane: make_folds(replace(job, network=lane), cv))
    path, *folds = together(job, tasks)
    return path.on(job.network), folds[0] if folds else []


def _step(alpha: float, fit: Fit) -> dict[str, Any]:
    return {
        "alpha": float(alpha),
        "features": int(np.atleast_2d(fit.model.coef).any(axis=0).sum()),
        "objective": fit.progress.users_objective,
        "gap": fit.progress.gap,
        "converged": fit.progress.converged,
        "rounds": fit.rounds,
        "bytes_per_link": fit.bytes_per_link,
    }


def _check_size(job: Job, plan: PathSettings) -> None:
    """From the schema alone: setting up the problem already takes several vectors of coefficients."""
    schema = job.schema
    is_multinomial = isinstance(loss_for(job.settings.loss_function, schema), Multinomial)
    size = schema.width * (len(schema.labels) if is_multinomial else 1)
    if plan.count * size > MAX_ENTRIES:
        raise InputError(f"{plan.count:,} models of {size:,} coefficients pass the limit of {MAX_ENTRIES:,}")
