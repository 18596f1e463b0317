"""The coordinator's half of inference: standard errors and the statistics of a fit, from the nodes' `Summands`."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from thinwire._utils.errors import InputError
from thinwire.data import Schema, Shard
from thinwire.problem import hessians
from thinwire.problem.cox import CoxProblem
from thinwire.problem.linear import LinearProblem
from thinwire.problem.losses import Binomial
from thinwire.protocols.run import Run
from thinwire.results.model import Model
from thinwire.results.records import ChiSquared, Inference
from thinwire.results.summands import CLUSTERS, INFORMATION, MEAT, NULL, PEARSON, ROWS, SATURATED, Summands
from thinwire.results.survival import ALL, ONCE, PAIRS, CoxSummands, proportional_hazards
from thinwire.results.terms import Undetermined, term_groups, term_names, terms_along
from thinwire.settings import Settings

PURPOSE = "inference"
STATISTICS = (
    "residual_degrees_of_freedom",
    "clusters",
    "deviance",
    "null_deviance",
    "log_likelihood",
    "aic",
    "dispersion",
    "concordance",
)


class Uploaded(NamedTuple):
    """What a method has already pooled, near the optimum. Only the coordinator has the arrays."""

    totals: np.ndarray | None  # of the lines from `summands_for(...).at`
    hessian: np.ndarray | None  # of the mean loss, in all coordinates


def check_weights(settings: Settings, schema: Schema, shards: Sequence[Shard] = ()) -> None:
    """Classical errors need to know what weights mean, and how many trials a share is of."""
    is_classical = settings.inference not in (False, "robust") and settings.cluster is None
    if is_classical and isinstance(settings.loss_function, Binomial) and not schema.has_weights:
        for shard in (shard for shard in shards if (shard.y % 1).any()):
            raise InputError(
                f"{shard.name or 'the data'}: the standard errors of shares depend on their trials; give those as "
                "--weights, or use --robust"
            )
    is_settled = settings.weight_kind or settings.loss_function.weight_kind
    if is_classical and schema.has_weights and not is_settled:
        raise InputError(
            "standard errors depend on what the weights mean; give --weight-kind: frequency (a row stands for so many "
            "equal ones), precision (inverse variances) or sampling (survey weights, which get robust errors)"
        )


def summands_for(problem: LinearProblem, settings: Settings, schema: Schema, with_hessian: bool = False) -> Summands:
    """The sums that this problem's inference takes."""
    if isinstance(problem, CoxProblem):
        return CoxSummands(problem, settings, schema, with_hessian)
    return Summands(problem, settings, schema, with_hessian)


def infer(
    run: Run,
    x: np.ndarray,
    model: Model,
    settings: Settings,
    undetermined: Undetermined | None,
    uploaded: Uploaded | None = None,
    objective: float | None = None,
) -> Inference:
    """In every process. It costs a broadcast of 8 bytes for each pair of coefficients.

    If nothing was `uploaded`, it costs a round too, with as many bytes up, and twice that for robust errors. Otherwise
    the coordinator must give the `objective` at x.
    """
    problem, network = run.problem.linear, run.network
    summands = summands_for(problem, settings, model.schema, with_hessian=uploaded is None)
    if uploaded is None:
        totals = network.sum(np.column_stack([problem.evaluate(x).losses, summands.at(x)]), PURPOSE)
        uploaded, objective = (
            (Uploaded(None, None), None) if totals is None else (Uploaded(totals[1:], None), totals[0])
        )
    estimate = np.column_stack([np.ravel(model.intercept), np.atleast_2d(model.coef)])
    estimate = estimate if problem.rows.outputs == 1 else estimate[1:] - estimate[0]
    tested = _determined_groups(model.schema, undetermined) if ONCE in summands.sizes else {}
    sizes, reply = np.cumsum([len(STATISTICS), 2 * len(tested), estimate.size * (estimate.size + 1) // 2]), None
    if network.is_coordinator:
        assert uploaded.totals is not None and objective is not None
        reply = _reply(summands, summands.split(uploaded.totals), uploaded.hessian, objective, list(tested.values()))
    values, tests, triangle = np.split(network.share(reply, sizes[-1], PURPOSE), sizes[:-1])
    found: dict[str, Any] = {
        name: value if math.isfinite(value) else None for name, value in zip(STATISTICS, values.tolist(), strict=True)
    }
    found["clusters"] = found["clusters"] and int(found["clusters"])
    if tested:
        chi_squared = (
            ChiSquared(statistic, int(np.nan_to_num(count))) for statistic, count in tests.reshape(-1, 2).tolist()
        )
        found["proportional_hazards"] = dict(zip(tested, chi_squared, strict=True))
    return _record(summands, estimate, hessians.from_triangle(triangle), found, model.schema, settings, undetermined)


def _determined_groups(schema: Schema, undetermined: Undetermined | None) -> dict[str, list[int]]:
    """The features that have an estimate: those of each term, and last all."""
    is_known = np.ones(schema.width, bool) if undetermined is None else ~undetermined.marks[0, 1:]
    groups = term_groups(schema) | {ALL: list(range(schema.width))}
    return {name: known for name, places in groups.items() if (known := [at for at in places if is_known[at]])}


def _reply(
    summands: Summands, sums: dict[str, np.ndarray], hessian: Any, objective: float, tested: list[list[int]]
) -> np.ndarray:
    """The `STATISTICS`, any tests of proportional hazards, and the covariance's triangle."""
    if INFORMATION in sums:
        hessian = hessians.from_triangle(sums[INFORMATION])
    else:
        hessian = hessian[np.ix_(summands.compared, summands.compared)]
    if (basis := summands.problem.basis) is not None:  # the set-up's Hessian has the rounding of aliased columns
        is_live = ~np.isin(summands.compared // summands.problem.rows.outputs, basis.lines[basis.aliased])
        hessian = hessian * is_live * is_live[:, None]
    with np.errstate(all="ignore"):
        statistics, covariance = _conclude(summands, sums, hessian, objective)
        tests = np.zeros(0)
        if isinstance(summands, CoxSummands) and tested:
            tests = proportional_hazards(summands.problem, sums, hessian, tested).ravel()
    return np.concatenate([[statistics.get(name, np.nan) for name in STATISTICS], tests, hessians.triangle(covariance)])


def _record(
    summands: Summands,
    estimate: np.ndarray,
    covariance: np.ndarray,
    statistics: dict[str, Any],
    schema: Schema,
    settings: Settings,
    undetermined: Undetermined | None,
) -> Inference:
    """`estimate` has a row for each compared class, and an entry for the intercept even if there is none."""
    rows, loss, freedom = summands.problem.rows, summands.problem.loss, statistics["residual_degrees_of_freedom"]
    blank = np.isnan(covariance.diagonal()).reshape(estimate.shape) & bool(freedom and freedom > 0)
    blank = blank | (False if undetermined is None else undetermined.marks)
    covariance[blank.ravel()] = covariance[:, blank.ravel()] = np.nan
    first, shape = 1 - rows.intercept, (-1,) if rows.outputs == 1 else (len(estimate), -1)
    kept = np.arange(estimate.size).reshape(estimate.shape)[:, first:].ravel()
    covariance, names = covariance[np.ix_(kept, kept)], term_names(schema, rows.outputs > 1)
    return Inference(
        terms=term_names(schema, False)[first:],
        estimate=np.where(blank, np.nan, estimate)[:, first:].reshape(shape),
        standard_error=np.sqrt(covariance.diagonal().clip(0)).reshape(shape),
        degrees_of_freedom=freedom if loss.dispersion == "estimated" and summands.errors == "classical" else None,
        level=settings.confidence,
        ratio_name=loss.ratio_name,
        errors=summands.errors,
        weight_kind=summands.weight_kind,
        covariance=covariance,
        names=[names[at] for at in kept],
        groups={name: [at + rows.intercept for at in places] for name, places in term_groups(schema).items()},
        **statistics,
    )


def _conclude(
    summands: Summands, sums: dict[str, np.ndarray], hessian: np.ndarray, objective: float
) -> tuple[dict[str, float], np.ndarray]:
    """The `STATISTICS` that are defined, and the covariance of the user's terms, class by class."""
    problem, loss, weight = summands.problem, summands.problem.loss, summands.problem.pooled.weight
    meat = hessians.from_triangle(sums[MEAT]) if MEAT in sums else None
    covariance, rank = _covariance(summands, hessian, meat)
    rows = weight if summands.weight_kind == "frequency" else sums[ROWS][0]
    deviance, freedom = 2 * weight * max(objective, 0.0), rows - rank
    found = {"residual_degrees_of_freedom": freedom, "deviance": deviance}
    if NULL in sums:
        found["null_deviance"] = 2 * weight * sums[NULL][0]
    if summands.weight_kind != "sampling":
        found["log_likelihood"] = loss.log_likelihood(deviance, weight * sums[SATURATED][0], rows, weight)
        found["aic"] = 2 * (rank + summands.further_parameters - found["log_likelihood"])
        if loss.target_kind in ("number", "count"):
            pearson = weight * sums[PEARSON][0] if PEARSON in sums else deviance
            found["dispersion"] = pearson / freedom if freedom > 0 else np.nan
    if CLUSTERS in sums:
        found["clusters"] = clusters = sums[CLUSTERS][0]
        # R's sandwich package corrects for the number of clusters, and its survival package does not.
        covariance *= np.nan if clusters < 2 else 1 if PAIRS in sums else clusters / (clusters - 1)
    if PAIRS in sums:
        found["concordance"] = sums[PAIRS][0] / sums[PAIRS][1]
    if summands.errors == "classical" and loss.dispersion == "estimated":
        covariance *= found["dispersion"]
    return found, covariance / problem.pooled.weight


def _covariance(summands: Summands, hessian: np.ndarray, meat: np.ndarray | None) -> tuple[np.ndarray, int]:
    """For one row's weight and a dispersion of 1, with NaN where the Hessian determines nothing; and its rank."""
    problem, rows = summands.problem, summands.problem.rows
    size = max(rows.outputs - 1, 1) * (rows.width + 1)
    if not (np.isfinite(hessian).all() and (meat is None or np.isfinite(meat).all())):
        return np.full((size, size), np.nan), 0
    spectrum = hessians.Spectrum.of(hessian)

    def as_points(columns: np.ndarray) -> np.ndarray:
        points = np.zeros((problem.size, columns.shape[1]))
        points[summands.compared] = columns
        return points

    roots = np.roll(problem.direction(as_points(spectrum.roots)), 1, axis=0)[:, int(rows.outputs > 1) :]
    roots = roots.swapaxes(0, 1).reshape(size, -1)
    covariance = (roots if meat is None else roots @ (spectrum.roots.T @ meat @ spectrum.roots)) @ roots.T
    flat = terms_along(problem, as_points(spectrum.null_space)).ravel()
    covariance[flat] = covariance[:, flat] = np.nan
    return covariance, spectrum.roots.shape[1]
