"""Each site's own estimates, how much they differ, and their random-effects summary.

This is the one part of a study that reveals figures of single sites, so a plan must ask for it.
"""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse
from scipy.special import chdtrc

from thinwire._utils.errors import InputError
from thinwire._utils.text import listed
from thinwire.data import Counts, Shard
from thinwire.data.cells import match_names
from thinwire.data.structure import NOTHING, expect, matches
from thinwire.network import LocalEngine, Network, Revealed
from thinwire.results.result import jsonable
from thinwire.runtime.job import Job
from thinwire.study.parts import ModelPart
from thinwire.study.records import SiteEstimates
from thinwire.study.sums import PURPOSE
from thinwire.study.suppression import is_small

ROWS_PER_COEFFICIENT = 3  # with fewer, a site's own model nearly reproduces its rows; DataSHIELD's rule
MAX_ROUNDS = 100  # a site's own fit that takes more has no estimate worth pooling


def estimate_by_site(job: Job, part: ModelPart, least: int) -> SiteEstimates:
    """Each node fits the agreed columns to its own rows. Costs one round trip."""
    network, places = job.network, _places(job, part)
    terms, pattern = [job.schema.features[at] for at in places], ({float, NOTHING},) * len(places)

    def decide(reports: list[Any]) -> dict[str, Any]:
        expect(matches(reports, [({int, NOTHING}, pattern, pattern)]), "a site's own estimates")
        nodes = [node for node, report in enumerate(reports) if report[0] != 0]
        estimates, errors = (np.array([reports[node][at] for node in nodes], np.float64).T for at in (1, 2))
        return jsonable(
            {
                "sites": [network.engine.names[node] for node in nodes],
                "rows": [reports[node][0] for node in nodes],
                "ratio_name": job.settings.loss_function.ratio_name,
                "level": job.settings.confidence,
                "terms": [
                    {"term": term, "estimate": own, "standard_error": error, **meta_analysis(own, error)}
                    for term, own, error in zip(terms, estimates, errors, strict=True)
                ],
            }
        )

    reports = [_own_estimates(job, shard, places, least) for shard in job.shards]
    return SiteEstimates(**network.agree(Revealed.ESTIMATES, reports, decide, PURPOSE))


def meta_analysis(estimates: np.ndarray, errors: np.ndarray) -> dict[str, Any]:
    """Cochran's Q, I^2, and DerSimonian and Laird's summary, of the sites that have an estimate. It takes two."""
    known = np.isfinite(estimates) & (errors > 0)
    if known.sum() < 2:
        return dict.fromkeys(("q", "p_value", "i2", "tau2", "summary", "summary_error"))
    estimates, weights, freedom = estimates[known], errors[known] ** -2, known.sum() - 1
    q = float(weights @ (estimates - np.average(estimates, weights=weights)) ** 2)
    tau2 = max(0.0, (q - freedom) / (weights.sum() - weights @ weights / weights.sum()))
    random = 1 / (1 / weights + tau2)
    figures = {"q": q, "p_value": chdtrc(freedom, q), "i2": max(0.0, 1 - freedom / q) if q else 0.0, "tau2": tau2}
    figures |= {"summary": np.average(estimates, weights=random), "summary_error": random.sum() ** -0.5}
    return {name: float(value) for name, value in figures.items()}


def _places(job: Job, part: ModelPart) -> list[int]:
    """The features that `by_site` names, by their own names or by their terms'."""
    schema = job.schema
    if len(schema.classes or ()) > 2:
        raise InputError("by_site is for models with one coefficient for each feature, not for several classes")
    features = range(schema.width - len(schema.free_columns))
    if isinstance(part.by_site, bool):
        return list(features)
    known = {schema.features[at]: [at] for at in features} | {term: list(at) for term, at in schema.terms.items()}
    found = match_names(part.by_site, known)
    if unknown := [name for name in part.by_site if name not in found]:
        raise InputError(f"by_site names {listed(unknown)}, but the terms are {listed(schema.terms, 30)}")
    return list(dict.fromkeys(at for name in part.by_site for at in known[found[name]]))


def _own_estimates(job: Job, shard: Shard, places: list[int], least: int) -> list[Any]:
    """The rows used, then the estimates and their errors. What too few rows stand behind is None."""
    used, nothing = shard.row_weights > 0, [None] * len(places)
    rows, has_outcomes = int(used.sum()), bool(job.schema.classes) or shard.time is not None
    outcomes = np.bincount(shard.y[used].astype(np.intp), minlength=2) if has_outcomes else np.zeros(0, int)
    people, has_classes = (
        rows if shard.clusters is None else len(np.unique(shard.clusters[used])),
        bool(job.schema.classes),
    )
    withheld = [None if 0 < people < least else rows, nothing, nothing]
    if people < ROWS_PER_COEFFICIENT * (job.schema.width + 1) or _has_small_cell(shard, [used], has_classes, least):
        return withheld
    counts = Counts(rows, outcomes.tolist() if job.schema.classes else (), events=int(outcomes[1:].sum()))
    settings = replace(job.settings, masked=None, metrics=False, max_rounds=MAX_ROUNDS)
    alone = Job(settings, Network(LocalEngine(1)), [shard], replace(job.schema, counts=counts), job.started)
    try:
        with warnings.catch_warnings(action="ignore"):
            result = alone.fit()
    except InputError:  # as when the site has one class
        return withheld
    if not result.converged or (found := result.inference) is None:
        return withheld
    at = [found.terms.index(job.schema.features[place]) for place in places]
    compared = (pair for term in job.schema.terms.values() for pair in _compared(shard, term, places))
    is_small_at = {place: _has_small_cell(shard, levels, has_classes, least) for place, levels in compared}
    is_fit = [not is_small_at[place] for place in places]
    return [rows, *(jsonable(np.where(is_fit, each[at], np.nan)) for each in (found.estimate, found.standard_error))]


def _has_small_cell(shard: Shard, levels: Sequence[np.ndarray], has_classes: bool, least: int) -> bool:
    """Whether some level, given as a mask, has few people: in all, with an event, or in a class.

    Rows of one cluster are one person.
    """
    used, clusters = shard.row_weights > 0, shard.clusters
    outcomes = [used, *[shard.y == 1] * (has_classes or shard.time is not None), *[shard.y == 0] * has_classes]
    cells = (used & level & outcome for level in levels for outcome in outcomes)
    sizes = [np.count_nonzero(cell if clusters is None else np.bincount(clusters[cell])) for cell in cells]
    return bool(is_small(np.array(sizes), least).any())


def _compared(shard: Shard, term: range, places: Sequence[int]) -> Iterator[tuple[int, list[np.ndarray]]]:
    """For those `places` that are in a term, the rows that the estimate compares: those that its feature sets apart,
    and those of the term's reference."""
    if not (wanted := sorted(set(term).intersection(places))):
        return
    columns = sparse.csc_array(shard.X[:, term.start : term.stop])
    is_binary, reference = np.isin(columns.data, (0, 1)).all(), columns.sum(axis=1) == 0
    for place in wanted:
        own = columns[:, [place - term.start]].toarray()[:, 0]
        if is_binary:
            yield place, [own == 1, own == 0, reference]
            continue
        values, counts = np.unique(own, return_counts=True)
        apart = own != values[counts.argmax()]
        yield place, [apart, ~apart] if len(values) == 2 else [apart]
