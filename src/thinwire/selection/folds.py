"""Cross-validation. A fold is the same rows with other weights, so no row moves and none is copied."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from thinwire._utils.errors import InputError
from thinwire.data import Shard
from thinwire.data.structure import expect, matches
from thinwire.methods import driver
from thinwire.network import Revealed
from thinwire.problem.linear import LinearProblem
from thinwire.results.metrics import PURPOSE, RISING, Scorer
from thinwire.results.records import Validation
from thinwire.runtime.job import Job
from thinwire.selection.warm_path import HALTS, WarmPath
from thinwire.settings.path import MAX_FOLDS, PathSettings
from thinwire.streams import node_keys, uniforms

PLAN = "the coordinator's plan of the folds"
STREAM = 100  # apart from those that methods draw from


@dataclass(frozen=True)
class Fold:
    """For each local node, a mask of the rows to fit and one of the rows to score."""

    name: str
    train: Sequence[np.ndarray]
    test: Sequence[np.ndarray]


def make_folds(job: Job, cv: int | str) -> Iterator[Fold]:
    """Costs one round trip."""
    places, names = _by_site(job) if cv == "sites" else _dealt(job, int(cv))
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

    held = network.agree(Revealed.FOLDS, [bool(shard.row_weights.any()) for shard in job.shards], decide)
    expect(matches(held, [range(network.nodes)]), PLAN)
    places = [np.full(len(shard.y), node) for shard, node in zip(job.shards, network.local, strict=True)]
    return places, {node: network.engine.names[node] for node in held}


def deal(shard: Shard, seed: int, node: int, folds: int, by_class: bool) -> np.ndarray:
    """A node deals its shuffled rows to the folds in turn, class by class. It needs no message."""
    draws = uniforms(node_keys(seed, STREAM, 0, node, 1), len(shard.y))[0]
    return np.lexsort((draws, shard.y * by_class, shard.row_weights == 0)).argsort() % folds


def _dealt(job: Job, folds: int) -> tuple[list[np.ndarray], dict[int, str]]:
    """Each node's deal starts from the fold at which the node before stopped."""
    network = job.network

    def decide(counts: list[int]) -> list[int]:
        for name, count in zip(network.engine.names, counts, strict=True):
            expect(matches(count, range(2**48)), f"{name}'s count of its rows")
        before = np.cumsum([0, *counts])
        if before[-1] < folds:
            raise InputError(f"{folds} folds need at least {folds} rows, not {before[-1]}")
        return (before[:-1] % folds).tolist()

    firsts = network.agree(Revealed.FOLDS, [int(np.count_nonzero(shard.row_weights)) for shard in job.shards], decide)
    expect(matches(firsts, (range(folds),) * network.nodes), PLAN)
    places = [
        (deal(shard, job.settings.seed, node, folds, bool(job.schema.classes)) + firsts[node]) % folds
        for shard, node in zip(job.shards, network.local, strict=True)
    ]
    return places, {fold: f"fold {fold + 1}" for fold in range(folds)}


def cross_validate(
    job: Job,
    plan: PathSettings,
    alphas: np.ndarray,
    folds: Iterable[Fold],
    callback: driver.Callback | None = None,
    summed: bool = False,
) -> tuple[Validation | None, str | None]:
    """The scores in every process, or None if the run was halted; and why a fit stopped short if one did.

    With `summed`, the strengths stand beside the sum of the losses and not their mean. Where the plan leaves out
    sites, a fold's scores are one site's own, so the others learn only their mean and its standard error.
    """
    names, lines, shortfall = [], [], None
    for fold in folds:
        # Moments for standardising and balanced class weights are pooled afresh, from the training rows alone.
        path, scorer, found = WarmPath(replace(job, shards=_masked(job.shards, fold.train)), callback), None, []
        _check_training(path.problem, fold)
        for run, progress in path.along(plan, alphas / (path.problem.pooled.weight if summed else 1)):
            if progress.stopped_by in HALTS:
                return None, progress.stopped_by
            model = job.model(run, progress)
            scorer = scorer or Scorer(job.network, _masked(job.shards, fold.test), model, [plan.metric])
            found.append(scorer.pooled(model) or {})
            shortfall = shortfall or (None if progress.converged else progress.stopped_by)
        found += found[-1:] * (len(alphas) - len(found))  # the path ended early
        own = np.array([found[0]["weight"], *(metrics[plan.metric] for metrics in found)]) if found[0] else None
        names.append(fold.name)
        if plan.cv != "sites":
            own = job.network.share(own, 1 + len(alphas), PURPOSE)
        lines.append(np.full(1 + len(alphas), np.nan) if own is None else own)
    table = np.array(lines)
    validation = Validation(plan.metric, plan.metric in RISING, names, table[:, 1:], table[:, 0])
    if plan.cv == "sites":
        own = np.append(validation.mean, validation.standard_error) if job.network.is_coordinator else None
        validation = replace(validation, summary=job.network.share(own, 2 * len(alphas), PURPOSE).reshape(2, -1))
    if np.isnan(validation.mean).all():
        raise InputError(f"no fold's held-out rows define the {plan.metric}; use fewer folds or another metric")
    return validation, shortfall


def _check_training(problem: LinearProblem, fold: Fold) -> None:
    """With these targets the intercept would run off to infinity."""
    mean, kind = problem.pooled.target_mean[0], problem.loss.target_kind
    is_extreme = abs(mean) > 1 - 1e-12 if kind == "class" else kind == "count" and not mean
    if is_extreme and problem.rows.intercept and problem.loss.is_exponential and problem.rows.outputs == 1:
        rest = "are all of one class" if kind == "class" else "all count zero"
        raise InputError(f"without {fold.name}, the rows {rest}; choose other folds")


def _masked(shards: Sequence[Shard], masks: Sequence[np.ndarray]) -> list[Shard]:
    return [replace(shard, weights=shard.row_weights * mask) for shard, mask in zip(shards, masks, strict=True)]
