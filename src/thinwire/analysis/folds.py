"""Cross-validation. A fold is the same rows with other weights, so no row moves and none is copied."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from thinwire import driver
from thinwire.analysis.metrics import PURPOSE, RISING, Scorer
from thinwire.analysis.plan import MAX_FOLDS, PathSettings
from thinwire.analysis.records import Validation
from thinwire.analysis.walk import HALTS, Walk
from thinwire.data import Shard
from thinwire.errors import InputError
from thinwire.job import Job
from thinwire.streams import node_keys, uniforms

STREAM = 100  # apart from those that methods draw from


@dataclass(frozen=True)
class Fold:
    """For each local node, a mask of the rows to fit and one of the rows to score."""

    name: str
    train: Sequence[np.ndarray]
    test: Sequence[np.ndarray]


def make_folds(job: Job, cv: int | str, min_rows: int = 1) -> Iterator[Fold]:
    """Costs one round trip. A node with a threshold refuses before any sum over too few of its rows is sent."""
    network, names = job.network, job.network.engine.names
    weighty = [_weights(shard) > 0 for shard in job.shards]
    if cv == "sites" and job.settings.site_intercepts:
        raise InputError("a site that is left out has no intercept of its own; use a number of folds")
    counts = [int(mask.sum()) for mask in weighty]

    def decide(reports: list[int]) -> list[int]:
        if cv == "sites":
            held = [node for node, report in enumerate(reports) if report]
            if not 2 <= len(held) <= MAX_FOLDS:
                raise InputError(f"leaving out sites takes from 2 to {MAX_FOLDS:,} nodes with rows, not {len(held):,}")
            return held
        if -1 in reports:
            name = names[reports.index(-1)]
            raise InputError(f"{cv} folds would leave fewer than {min_rows} rows of {name} in one; use fewer folds")
        if sum(reports) < int(cv):
            raise InputError(f"{cv} folds need at least {cv} rows, not {sum(reports)}")
        return (np.cumsum([0, *reports[:-1]]) % int(cv)).tolist()

    def report(count: int) -> int:
        if cv == "sites":
            return min(count, 1)
        return -1 if min_rows > 1 and 0 < count < min_rows * int(cv) else count

    agreed = network.agree([report(count) for count in counts], decide)
    if cv == "sites":
        places = [np.full(len(mask), node) for mask, node in zip(weighty, network.local, strict=True)]
        labels = {node: names[node] for node in agreed}
    else:
        places = [_deal(job, index, agreed[node], int(cv)) for index, node in enumerate(network.local)]
        labels = {fold: f"fold {fold + 1}" for fold in range(int(cv))}
    return (
        Fold(name, [own != label for own in places], [own == label for own in places]) for label, name in labels.items()
    )


def _deal(job: Job, index: int, first: int, folds: int) -> np.ndarray:
    """Deal a node's shuffled rows in turn, class by class, going on from the fold at which the node before stopped."""
    shard, key = job.shards[index], node_keys(job.settings.seed, STREAM, 0, job.network.local[index], 1)
    classes = shard.y if job.schema.classes else np.zeros(len(shard.y))
    places = np.empty(len(shard.y), np.intp)
    places[np.lexsort((uniforms(key, len(places))[0], classes, _weights(shard) == 0))] = np.arange(len(places))
    return (places + first) % folds


def cross_validate(
    job: Job,
    plan: PathSettings,
    alphas: np.ndarray,
    folds: Iterable[Fold],
    callback: driver.Callback | None = None,
    summed: bool = False,
) -> tuple[Validation | None, str | None]:
    """The scores in every process, or None if the run was halted; and why a fit stopped short if one did.

    With `summed`, the strengths stand beside the sum of the losses and not their mean.
    """
    names, lines, shortfall = [], [], None
    for fold in folds:
        # Moments for standardising and balanced class weights are pooled afresh, from the training rows alone.
        walk, scorer, found = Walk(replace(job, shards=_masked(job.shards, fold.train)), callback), None, []
        for run, progress in walk.along(plan, alphas / (walk.problem.pooled.weight if summed else 1)):
            if progress.stopped_by in HALTS:
                return None, progress.stopped_by
            model = job.model(run, progress)
            scorer = scorer or Scorer(job.network, _masked(job.shards, fold.test), model, [plan.metric])
            found.append(scorer.pooled(model) or {})
            shortfall = shortfall or (None if progress.converged else progress.stopped_by)
        own = np.array([found[0]["weight"], *(metrics[plan.metric] for metrics in found)]) if found[0] else None
        names.append(fold.name)
        lines.append(job.network.share(own, 1 + len(alphas), PURPOSE))
    table = np.array(lines)
    validation = Validation(plan.metric, plan.metric in RISING, names, table[:, 1:], table[:, 0])
    if np.isnan(validation.mean).all():
        raise InputError(f"no fold's held-out rows define the {plan.metric}; use fewer folds or another metric")
    return validation, shortfall


def _weights(shard: Shard) -> np.ndarray:
    return np.ones(len(shard.y)) if shard.weights is None else shard.weights


def _masked(shards: Sequence[Shard], masks: Sequence[np.ndarray]) -> list[Shard]:
    return [replace(shard, weights=_weights(shard) * mask) for shard, mask in zip(shards, masks, strict=True)]
