"""A regularisation path, and the choice of one model on it."""

import os
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from thinwire._utils.errors import InputError, require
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
from thinwire.selection.folds import cross_validate, make_folds
from thinwire.selection.grid import strengths
from thinwire.selection.plots import plot_path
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
        Each fit's figures. Only the coordinator counts all bytes.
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
        frame, held_out = require("pandas", "pandas").DataFrame(self.steps).set_index("alpha"), self.validation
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
    path, ledger = WarmPath(job, callback), job.network.ledger
    problem = path.problem
    check_metric(plan.metric, problem.loss, problem.min_batch)
    folds = None if plan.cv is None else make_folds(job, plan.cv)
    alphas, validation, shortfall = strengths(path, plan), None, None
    if folds is not None:
        validation, shortfall = cross_validate(job, plan, alphas, folds, callback)
        if validation is None:
            alphas = alphas[:1]
    chosen = len(alphas) - 1 if validation is None else validation.choose(plan.rule)

    outputs = (problem.rows.outputs,) * (problem.rows.outputs > 1)
    coefs, intercepts = np.empty((len(alphas), *outputs, problem.rows.width)), np.empty((len(alphas), *outputs))
    steps, rounds, spent = [], ledger.rounds, ledger.bytes_per_link
    for at, (run, progress) in enumerate(path.along(plan, alphas)):
        model = job.model(run, progress)
        coefs[at], intercepts[at] = model.coef, model.intercept
        steps.append(
            {
                "alpha": float(alphas[at]),
                "features": int(np.atleast_2d(model.coef).any(axis=0).sum()),
                "objective": progress.users_objective,
                "gap": progress.gap,
                "converged": progress.converged,
                "rounds": ledger.rounds - rounds,
                "bytes_per_link": ledger.bytes_per_link - spent,
            }
        )
        rounds, spent = ledger.rounds, ledger.bytes_per_link
        shortfall = shortfall or (None if progress.converged else progress.stopped_by)
        if at <= chosen:
            kept = run, progress, model

    run, progress, model = kept
    if len(steps) < len(alphas):  # the path ended early
        alphas, coefs, intercepts = (values[: len(steps)] for values in (alphas, coefs, intercepts))
        chosen = min(chosen, len(steps) - 1)
        validation = validation and replace(validation, scores=validation.scores[:, : len(steps)])
    checks = extras(run, job.shards, model, job.settings)
    outcome = figures(run, job.settings, progress, job.started)
    if shortfall:
        outcome |= {"converged": False, "stopped_by": shortfall}
    outcome |= {"alphas": alphas, "chosen": chosen, "coefs": coefs, "intercepts": intercepts, "steps": steps}
    return PathResult(coef=model.coef, model=model, validation=validation, **checks, **outcome)


def _check_size(job: Job, plan: PathSettings) -> None:
    """From the schema alone: setting up the problem already takes several vectors of coefficients."""
    schema = job.schema
    is_multinomial = isinstance(loss_for(job.settings.loss_function, schema), Multinomial)
    size = schema.width * (len(schema.labels) if is_multinomial else 1)
    if plan.count * size > MAX_ENTRIES:
        raise InputError(f"{plan.count:,} models of {size:,} coefficients pass the limit of {MAX_ENTRIES:,}")
