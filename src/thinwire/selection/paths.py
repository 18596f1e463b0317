"""A regularisation path, and the choice of one model on it."""

import os
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from thinwire._utils.errors import InputError
from thinwire.methods import driver
from thinwire.problem.losses import Multinomial
from thinwire.results.extras import extras
from thinwire.results.metrics import check_metric
from thinwire.results.model import Model
from thinwire.results.records import Validation
from thinwire.results.result import Result, jsonable
from thinwire.runtime.checkpoint import declare
from thinwire.runtime.formulation import loss_for
from thinwire.runtime.job import Job, figures
from thinwire.selection.folds import cross_validate, make_folds
from thinwire.selection.grid import strengths
from thinwire.selection.warm_path import Walk
from thinwire.settings.path import PathSettings

MAX_ENTRIES = 500_000_000  # coefficients times strengths


@dataclass(kw_only=True)
class PathResult(Result):
    """The chosen model, and the path that it lies on. Rounds and bytes are the whole job's.

    Without cross-validation, the chosen model is the last: that of the weakest penalty.
    """

    alphas: np.ndarray = field(repr=False)
    chosen: int
    coefs: np.ndarray = field(repr=False)  # the first axis runs along the path
    intercepts: np.ndarray = field(repr=False)
    steps: list[dict[str, Any]] = field(repr=False)  # each fit's figures; only the coordinator counts all bytes
    validation: Validation | None = field(repr=False)

    @property
    def alpha(self) -> float:
        return float(self.alphas[self.chosen])

    def model_at(self, place: int) -> Model:
        return replace(self.model, coef=self.coefs[place], intercept=self.intercepts[place])

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw the coefficient path, and any validation curve, into a PNG, SVG or PDF file."""
        from thinwire.selection.plots import plot_path

        plot_path(self, path)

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
    walk, ledger = Walk(job, callback), job.network.ledger
    problem = walk.problem
    check_metric(plan.metric, problem.loss, problem.min_batch)
    folds = None if plan.cv is None else make_folds(job, plan.cv)
    alphas, validation, shortfall = strengths(walk, plan), None, None
    if folds is not None:
        validation, shortfall = cross_validate(job, plan, alphas, folds, callback)
        if validation is None:
            alphas = alphas[:1]
    chosen = len(alphas) - 1 if validation is None else validation.choose(plan.rule)

    outputs = (problem.rows.outputs,) * (problem.rows.outputs > 1)
    coefs, intercepts = np.empty((len(alphas), *outputs, problem.rows.width)), np.empty((len(alphas), *outputs))
    steps, rounds, spent = [], ledger.rounds, ledger.bytes_per_link
    for at, (run, progress) in enumerate(walk.along(plan, alphas)):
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
    if len(steps) < len(alphas):  # the walk ended early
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
