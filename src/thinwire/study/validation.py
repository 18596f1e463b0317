"""How well a model predicts at the sites: calibration by two small fits, and discrimination from coarse bins."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import expit, logit

from thinwire._utils.errors import InputError
from thinwire.data import Rows, Shard, select_rows
from thinwire.data.rows import Layout
from thinwire.network import Network
from thinwire.network.lanes import side_by_side
from thinwire.results.model import Model
from thinwire.results.result import Result
from thinwire.runtime.job import Job
from thinwire.study.parts import ValidationPart
from thinwire.study.records import Performance
from thinwire.study.sums import Sums, add_up, count_up, publish

FINE_BINS = 256  # in which only rows are counted, to find coarse bins of about equal size
COARSE_BINS = 50  # in which outcomes are counted. Ties within them lower an AUC by about 0.0002
ROWS_PER_BIN = 2  # times the smallest cell, at least
GROUPS = 10  # of the calibration plot
BY_BIN = "by bin of predictions: weight, outcomes, predictions"
WITH_OUTCOME = "by bin of predictions: rows with an outcome above 0"


def predictions(part: ValidationPart, model: Model, raw: Rows) -> Rows:
    """A node's rows as the calibration takes them: one column, the model's linear prediction without the offset."""
    if raw.layout is Layout.NONE:
        return raw
    if model.coef.ndim > 1:
        raise InputError("a model of several classes cannot be validated; `evaluate` gives its metrics")
    shard, selected = (
        model.schema.transform(raw, labelled=True, where=part.options.where),
        select_rows(raw, part.options),
    )
    if (unknown := np.isnan(shard.y)).any():
        raise raw.error(f"the target is a label that the model lacks in {unknown.sum():,} rows")
    scores = np.asarray(shard.X @ model.coef + model.intercept, np.float64)[:, None]
    keys = {name: own for name in ("time", "entry", "strata") if (own := getattr(shard, name)) is not None}
    return replace(
        Rows(
            raw.name, Layout.DENSE, len(scores), scores, shard.y.astype(np.float64), shard.weights, shard.offset
        ).as_table(["prediction"]),
        keys={name: own.astype(np.float64) for name, own in keys.items()},
        excluded=selected.excluded,
        dropped=len(raw) - selected.excluded - len(scores),
        cleaned_for=part.settings.data_options,
    )


def validate(job: Job, part: ValidationPart, least: int) -> Performance:
    """`job` has agreed on the `predictions`. A Cox model has no baseline, so only a slope and a concordance."""
    is_cox, counts = job.settings.loss_function.name == "cox", job.schema.counts
    if counts.used is None or counts.used < ROWS_PER_BIN * least:
        raise InputError(f"fewer than {ROWS_PER_BIN * least} rows are left, so nothing can be said of them")
    tasks: list[Any] = [lambda lane: replace(job, network=lane).fit()]
    if not is_cox:
        tasks += [lambda lane: _with_slope_one(job, lane).fit(), lambda lane: _by_bins(lane, job, least)]
    slope, *others = side_by_side(job.network, tasks)
    measures, groups = {"calibration slope": _last_term(slope)}, []
    if is_cox:
        measures["concordance"] = [slope.inference.concordance, None, None]
        if (slope.coef < 0).all():  # the fit has turned the order round
            measures["concordance"][0] = 1 - slope.inference.concordance
    else:
        binned, groups = others[1]
        measures = binned | measures | {"calibration intercept": _last_term(others[0])}
    tallies = {name: getattr(counts, name) for name in ("excluded", "dropped")}
    tallies = {name: None if 0 < count < least or name in counts.withheld else count for name, count in tallies.items()}
    model = part.source.name if part.source else None
    return Performance(rows=counts.used, **tallies, model=model, measures=measures, calibration=groups)


def _last_term(result: Result) -> list[float | None]:
    """Its estimate and interval."""
    found = result.inference
    assert found is not None
    values = [found.estimate[-1], *found.interval[-1]]
    return [float(value) if result.converged and np.isfinite(value) else None for value in values]


def _scores(shard: Shard) -> np.ndarray:
    return shard.X @ np.ones(1) + (0 if shard.offset is None else shard.offset)


def _with_slope_one(job: Job, lane: Network) -> Job:
    """The predictions as an offset, beside an intercept alone: calibration in the large."""
    shards = [replace(shard, X=np.zeros((len(shard.y), 0)), offset=_scores(shard)) for shard in job.shards]
    schema = replace(job.schema, columns=(), inputs=0, design=None, has_offset=True)
    return replace(job, network=lane, shards=shards, schema=schema)


def _by_bins(network: Network, job: Job, least: int) -> tuple[dict[str, Any], list[Any]]:
    """Three rounds: the scores' moments, the rows in fine bins, and the outcomes in coarse ones."""
    shards = [shard.take(shard.row_weights > 0) for shard in job.shards]
    scores, name = list(map(_scores, shards)), "predictions: count, sum, squares"
    moments = add_up(network, [{name: [len(own), own.sum(), own @ own]} for own in scores])
    mean, square = publish(network, lambda: moments[name][1:] / moments[name][0])
    fine = mean + max(square - mean**2, 0) ** 0.5 * logit(np.arange(1, FINE_BINS) / FINE_BINS)
    bins, name = [np.searchsorted(fine, own, "right") for own in scores], "rows by fine bin of predictions"
    rows = count_up(network, [{name: np.bincount(own, minlength=FINE_BINS)} for own in bins])

    def coarsen() -> list[int]:
        return _run_ends([rows[name]], [max(ROWS_PER_BIN * least, rows[name].sum() / COARSE_BINS)])

    ends = publish(network, coarsen)
    loss, coarse = job.settings.loss_function.name, [np.searchsorted(ends, own, "right") for own in bins]
    totals = add_up(network, [_outcomes(*node, len(ends), loss) for node in zip(shards, scores, coarse, strict=True)])
    measures, groups = publish(network, lambda: list(_measures(totals, _in_runs(rows[name], ends), loss, least)))
    return measures, groups


def _outcomes(shard: Shard, scores: np.ndarray, bins: np.ndarray, count: int, loss: str) -> Sums:
    with np.errstate(over="ignore"):
        expected = scores if loss == "squared" else np.exp(scores) if loss == "poisson" else expit(scores)
    weights, y = shard.row_weights, shard.y.astype(np.float64)
    return {
        BY_BIN: [np.bincount(bins, weights * values, count) for values in (1, y, expected)],
        WITH_OUTCOME: np.bincount(bins[y > 0], minlength=count),
        "squared errors": weights @ (y - expected) ** 2,
    }


def _measures(totals: Sums, rows: np.ndarray, loss: str, least: int) -> tuple[dict[str, Any], list[Any]]:
    (weight, observed, expected), cases = totals[BY_BIN], np.rint(totals[WITH_OUTCOME])
    error, measures = float(totals["squared errors"] / weight.sum()), dict[str, Any]()
    if loss == "logistic":
        measures |= {
            "AUC": _auc(observed, weight - observed, cases.sum(), rows.sum()),
            "Brier score": [error, None, None],
        }
    else:
        measures["root mean squared error"] = [error**0.5, None, None]
    if loss != "squared":
        measures["observed over expected"] = [float(observed.sum() / expected.sum()), None, None]
    # A group's share of outcomes must give back no small count.
    limits = [(rows, 0.9 * rows.sum() / GROUPS), *[(cases, least)] * (loss != "squared")]
    ends = _run_ends(*zip(*limits, *[(rows - cases, least)] * (loss == "logistic"), strict=True))
    sums = [_in_runs(line, ends) for line in (rows, weight, observed, expected)]
    groups = [{"rows": int(n), "observed": o / w, "expected": e / w} for n, w, o, e in zip(*sums, strict=True)]
    return measures, groups


def _auc(positive: np.ndarray, negative: np.ndarray, cases: float, rows: float) -> list[float]:
    """Pairs within a bin count as ties. The 95% interval is DeLong's."""
    p, q = positive / positive.sum(), negative / negative.sum()
    beaten, beating = q.cumsum() - q / 2, 1 - p.cumsum() + p / 2
    auc = float(p @ beaten)
    variance = p @ (beaten - auc) ** 2 / max(cases - 1, 1) + q @ (beating - auc) ** 2 / max(rows - cases - 1, 1)
    reach = 1.96 * float(variance) ** 0.5
    return [auc, max(auc - reach, 0.0), min(auc + reach, 1.0)]


def _run_ends(lines: Sequence[np.ndarray], sizes: Sequence[float]) -> list[int]:
    """Cut the bins into runs in which each line sums to its size or more. What is left over joins the last run."""
    ends, start, count = [], 0, len(lines[0])
    for end in range(1, count + 1):
        if all(line[start:end].sum() >= size for line, size in zip(lines, sizes, strict=True)):
            ends.append(start := end)
    return [*ends[:-1], count]


def _in_runs(line: np.ndarray, ends: Sequence[int]) -> np.ndarray:
    return np.add.reduceat(line, [0, *ends[:-1]])
