"""The folds of a cross-validation. A fold is the same rows with other weights, so no row moves and none is copied."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from thinwire._utils.errors import InputError
from thinwire.data import Shard
from thinwire.data.structure import expect, matches
from thinwire.network import Revealed
from thinwire.problem.linear import LinearProblem
from thinwire.runtime.job import Job
from thinwire.settings.path import MAX_FOLDS
from thinwire.streams import node_keys, uniforms

PLAN = "the coordinator's plan of the folds"
STREAM = 100  # apart from those that methods draw from


@dataclass(frozen=True)
class Fold:
    """For each local node, a mask of the rows to fit and one of the rows to score."""

    name: str
    train: Sequence[np.ndarray]
    test: Sequence[np.ndarray]


@dataclass(frozen=True)
class _Masks(Sequence[np.ndarray]):
    """Each local node's mask, made when it is read: there may be a thousand folds."""

    places: list[np.ndarray]
    fold: int
    is_inside: bool

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, node: Any) -> Any:
        return (self.places[node] == self.fold) == self.is_inside


def make_folds(job: Job, cv: int | str) -> list[Fold]:
    """Costs one round trip."""
    places, names = _by_site(job) if cv == "sites" else _dealt(job, int(cv))
    return [Fold(name, _Masks(places, at, False), _Masks(places, at, True)) for at, name in names.items()]


def _by_site(job: Job) -> tuple[list[np.ndarray], dict[int, str]]:
    """Each local row's fold, and the folds' names: one for each node that has rows with weight."""
    network = job.network
    if network.is_masked:
        raise InputError(
            "leaving out a site shows its own sums, which masks would hide; give masked=False, or a number of folds"
        )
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
    """A node deals its shuffled rows, class by class, or its whole clusters, to the folds in turn."""
    if shard.clusters is not None:
        clusters, members = np.unique(shard.clusters, return_inverse=True)
        return uniforms(node_keys(seed, STREAM, 0, node, 1), len(clusters))[0].argsort()[members] % folds
    draws = uniforms(node_keys(seed, STREAM, 0, node, 1), len(shard.y))[0]
    return np.lexsort((draws, shard.y * (by_class or shard.time is not None), shard.row_weights == 0)).argsort() % folds


def _dealt(job: Job, folds: int) -> tuple[list[np.ndarray], dict[int, str]]:
    """Each node's deal starts from the fold at which the node before stopped; under masks, from its own number."""
    network, firsts = job.network, [node % folds for node in range(job.network.nodes)]
    if (used := job.schema.counts.used or 0) < folds:
        raise InputError(f"{folds} folds need at least {folds} rows, not {used}")

    def decide(counts: list[int]) -> list[int]:
        for name, count in zip(network.engine.names, counts, strict=True):
            expect(matches(count, range(2**48)), f"{name}'s count of its rows")
        return (np.cumsum([0, *counts[:-1]]) % folds).tolist()

    if not network.is_masked:
        counts = [int(np.count_nonzero(shard.row_weights)) for shard in job.shards]
        firsts = network.agree(Revealed.FOLDS, counts, decide)
        expect(matches(firsts, (range(folds),) * network.nodes), PLAN)
    places = [
        (deal(shard, job.settings.seed, node, folds, bool(job.schema.classes)) + firsts[node]) % folds
        for shard, node in zip(job.shards, network.local, strict=True)
    ]
    return places, {fold: f"fold {fold + 1}" for fold in range(folds)}


def check_training(problem: LinearProblem, fold: Fold) -> None:
    """With these targets the intercept would run off to infinity."""
    mean, kind = problem.pooled.target_mean[0], problem.loss.target_kind
    is_extreme = abs(mean) > 1 - 1e-12 if kind == "class" else kind == "count" and not mean
    if is_extreme and problem.rows.intercept and problem.loss.is_exponential and problem.rows.outputs == 1:
        rest = "are all of one class" if kind == "class" else "all count zero"
        raise InputError(f"without {fold.name}, the rows {rest}; choose other folds")


def masked(shards: Sequence[Shard], masks: Sequence[np.ndarray]) -> list[Shard]:
    return [replace(shard, weights=shard.row_weights * mask) for shard, mask in zip(shards, masks, strict=True)]
