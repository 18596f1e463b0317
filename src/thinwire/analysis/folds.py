"""Cross-validation. A fold is the same rows with other weights, so no row moves and none is copied."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from thinwire import driver
from thinwire.analysis.plan import MAX_FOLDS, PathSettings
from thinwire.analysis.walk import HALTS, Walk
from thinwire.assessment.metrics import PURPOSE, RISING, Scorer
from thinwire.assessment.records import Validation
from thinwire.data import Shard
from thinwire.data.structure import expect, matches
from thinwire.errors import InputError
from thinwire.job import Job
from thinwire.problem.linear import LinearProblem
from thinwire.streams import node_keys, uniforms

PLAN = "the coordinator's plan of the folds"
STREAM = 100  # apart from those that methods draw from


@dataclass(frozen=True)
class Fold:
    """For each local node, a mask of the rows to fit and one of the rows to score."""

    name: str
    train: Sequence[np.ndarray]
    test: Sequence[np.ndarray]


def make_folds(job: Job, cv: int | str, min_rows: int = 1) -> Iterator[Fold]:
    """Costs one round trip. A node with a threshold refuses before any sum over too few of its rows is sent."""
    places, names = _by_site(job) if cv == "sites" else _dealt(job, int(cv), min_rows)
    return (Fold(name, [own != at for own in places], [own == at for own in places]) for at, name in names.items())


def _by_site(job: Job) -> tuple[list[np.ndarray], dict[int, str]]:
    """Each local row's fold, and the folds' names: one for each node that has rows with weight."""
    network = job.network
    if job.settings.site_intercepts:
        raise InputError("a site that is left out has no intercept of its own; use a number of folds")

    def decide(reports: list[bool]) -> list[int]:
        held = [node for node, has_rows in enumerate(reports) if has_rows]
        if not 2 <= len(held) <= MAX_FOLDS:
            raise InputError(f"leaving out sites takes from 2 to {MAX_FOLDS:,} nodes with rows, not {len(held):,}")
        return held

    held = network.agree([bool(_weights(shard).any()) for shard in job.shards], decide)
    expect(matches(held, [range(network.nodes)]), PLAN)
    places = [np.full(len(shard.y), node) for shard, node in zip(job.shards, network.local, strict=True)]
    return places, {node: network.engine.names[node] for node in held}


def _dealt(job: Job, folds: int, min_rows: int) -> tuple[list[np.ndarray], dict[int, str]]:
    """Each node deals its shuffled rows in turn, class by class, from the fold at which the node before stopped."""
    network, turns, reports = job.network, [], []
    for shard, key in zip(
        job.shards, node_keys(job.settings.seed, STREAM, 0, job.network.local.start, len(job.shards)), strict=True
    ):
        weights, classes = _weights(shard), shard.y if job.schema.classes else np.zeros(len(shard.y))
        turns.append(np.lexsort((uniforms(np.array([key]), len(weights))[0], classes, weights == 0)).argsort() % folds)
        too_few = min_rows > 1 and weights.any() and _least_worth(turns[-1], weights, folds) < min_rows
        reports.append([int(np.count_nonzero(weights)), int(min_rows * too_few)])

    def decide(reports: list[list[int]]) -> list[int]:
        for name, report in zip(network.engine.names, reports, strict=True):
            expect(matches(report, (range(2**48), int)), f"{name}'s count of its rows")
            if report[1]:
                raise InputError(
                    f"{folds} folds would leave fewer than {report[1]} rows of {name} in one; use fewer folds"
                )
        before = np.cumsum([0, *(count for count, _ in reports)])
        if before[-1] < folds:
            raise InputError(f"{folds} folds need at least {folds} rows, not {before[-1]}")
        return (before[:-1] % folds).tolist()

    firsts = network.agree(reports, decide)
    expect(matches(firsts, (range(folds),) * network.nodes), PLAN)
    places = [(turn + firsts[node]) % folds for turn, node in zip(turns, network.local, strict=True)]
    return places, {fold: f"fold {fold + 1}" for fold in range(folds)}


def _least_worth(places: np.ndarray, weights: np.ndarray, folds: int) -> float:
    """The equal rows that the poorest fold is worth: one heavy row among light ones counts as one."""
    sums, squares = (np.bincount(places, (weights / weights.max()) ** power, folds) for power in (1, 2))
    return float((sums**2 / squares.clip(1e-300)).min())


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
        _check_training(walk.problem, fold)
        for run, progress in walk.along(plan, alphas / (walk.problem.pooled.weight if summed else 1)):
            if progress.stopped_by in HALTS:
                return None, progress.stopped_by
            model = job.model(run, progress)
            scorer = scorer or Scorer(job.network, _masked(job.shards, fold.test), model, [plan.metric])
            found.append(scorer.pooled(model) or {})
            shortfall = shortfall or (None if progress.converged else progress.stopped_by)
        found += found[-1:] * (len(alphas) - len(found))  # the walk gave up
        own = np.array([found[0]["weight"], *(metrics[plan.metric] for metrics in found)]) if found[0] else None
        names.append(fold.name)
        lines.append(job.network.share(own, 1 + len(alphas), PURPOSE))
    table = np.array(lines)
    validation = Validation(plan.metric, plan.metric in RISING, names, table[:, 1:], table[:, 0])
    if np.isnan(validation.mean).all():
        raise InputError(f"no fold's held-out rows define the {plan.metric}; use fewer folds or another metric")
    return validation, shortfall


def _check_training(problem: LinearProblem, fold: Fold) -> None:
    """With these targets the intercept would run off to infinity."""
    mean, name = problem.pooled.target_mean[0], problem.loss.name
    if problem.rows.intercept and ((name == "logistic" and abs(mean) > 1 - 1e-12) or (name == "poisson" and not mean)):
        rest = "are all of one class" if name == "logistic" else "all count zero"
        raise InputError(f"without {fold.name}, the rows {rest}; choose other folds")


def _weights(shard: Shard) -> np.ndarray:
    return np.ones(len(shard.y)) if shard.weights is None else shard.weights


def _masked(shards: Sequence[Shard], masks: Sequence[np.ndarray]) -> list[Shard]:
    return [replace(shard, weights=_weights(shard) * mask) for shard, mask in zip(shards, masks, strict=True)]
