"""A path and its folds in shared rounds. Each is cut into segments, and all segments are walked side by side."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import islice, pairwise
from typing import TypeVar

import numpy as np

from thinwire._utils.errors import InputError
from thinwire._utils.simd import WIDTH
from thinwire.methods import Auto, driver
from thinwire.network import Network
from thinwire.network.lanes import MAX_LANES, side_by_side
from thinwire.protocols.run import Run
from thinwire.results.metrics import PURPOSE, RISING, Scorer
from thinwire.results.model import Model
from thinwire.results.records import Validation
from thinwire.runtime.checkpoint import is_in_turn
from thinwire.runtime.formulation import coefficient_count
from thinwire.runtime.job import Job
from thinwire.selection.folds import Fold, check_training, masked
from thinwire.selection.warm_path import HALTS, WarmPath
from thinwire.settings.path import PathSettings

T = TypeVar("T")
SEGMENT = 13  # strengths. Their warm fits take about 4 rounds each, and a segment's cold start 10 to 20
SEGMENTED_COEFFICIENTS = 1_000  # beyond, the bytes of the cold starts take longer than the rounds that they save
SEGMENTED_ROWS = 100_000  # a node; beyond, so do their passes
LANE_ENTRIES = 25_000_000  # rows and 100 times the coefficients, in all of a node's lanes: about a gigabyte


@dataclass
class Fit:
    """A fit to all rows, at one strength."""

    model: Model
    progress: driver.Progress  # without its point; and without the method's state, unless the result needs that
    rounds: int = 0
    bytes_per_link: int = 0


@dataclass
class Outcome:
    """What every process knows of a path. It has fewer fits than strengths if it ended early."""

    alphas: np.ndarray
    fits: list[Fit]
    validation: Validation | None  # None also if the run was halted
    shortfall: str | None  # why a fit stopped short, if one did


@dataclass
class Walk:
    """The strengths that one lane has fitted."""

    fits: list[Fit] = field(default_factory=list)  # of all rows
    scores: list[dict[str, float]] = field(default_factory=list)  # of a fold; empty but on the coordinator
    shortfall: str | None = None
    is_whole: bool = False


class Walker:
    """Walks segments, and remembers for all lanes whether the user has halted one."""

    def __init__(self, job: Job, plan: PathSettings, callback: driver.Callback | None = None) -> None:
        self.job, self.plan, self._callback = job, plan, callback
        self._settings_at = cache(partial(plan.at, job.settings))
        self.halted_by: str | None = None

    def looks_ahead(self, path: WarmPath, alphas: np.ndarray) -> bool:
        """Whether the method takes several strengths at once by itself."""
        method, run = self.job.settings.solver, path.run_at(self._settings_at, alphas)
        return isinstance(method, Auto) and method.looks_ahead(run, run.problem.start)

    def fit(self, path: WarmPath | None, alphas: np.ndarray, network: Network) -> Walk:
        """All rows. The segment at the top takes over the `path`, and gives a model even after a halt."""
        walk, is_top = Walk(), path is not None
        if self.halted_by and not is_top:
            return walk
        job, ledger = replace(self.job, network=network), network.ledger
        path = WarmPath(job) if path is None else path.on(network)
        rounds, spent = ledger.rounds, ledger.bytes_per_link
        for run, progress in self._along(path, alphas, is_top, walk):
            state = progress.state if job.settings.solver.details(run, progress.state) else None
            kept = replace(progress, state=state, point=np.zeros(0), tracked=None, multipliers=None)
            if walk.fits and self.plan.cv is None:  # only the last can be chosen
                walk.fits[-1].progress.state = None
            walk.fits.append(Fit(job.model(run, progress), kept, ledger.rounds - rounds, ledger.bytes_per_link - spent))
            rounds, spent = ledger.rounds, ledger.bytes_per_link
        return walk

    def score(self, fold: Fold, alphas: np.ndarray, is_top: bool, summed: bool, network: Network) -> Walk:
        """With `summed`, the strengths stand beside the sum of the losses and not their mean."""
        walk, scorer = Walk(), None
        if self.halted_by:
            return walk
        # Moments for standardising and balanced class weights are pooled afresh, from the training rows alone.
        path = WarmPath(replace(self.job, network=network, shards=masked(self.job.shards, fold.train)))
        check_training(path.problem, fold)
        fits = self._along(path, alphas / (path.problem.pooled.weight if summed else 1), is_top, walk)
        models = (self.job.model(run, progress) for run, progress in fits if not self.halted_by)
        while batch := list(islice(models, WIDTH)):
            scorer = scorer or Scorer(
                network, masked(self.job.shards, fold.test), batch[0], [self.plan.metric], path.job.shards
            )
            walk.scores += [found or {} for found in scorer.pooled_each(batch)]
        return walk

    def _along(
        self, path: WarmPath, alphas: np.ndarray, is_top: bool, walk: Walk
    ) -> Iterator[tuple[Run, driver.Progress]]:
        for count, (run, progress) in enumerate(path.along(self._settings_at, alphas, self._watch, is_top), 1):
            if progress.stopped_by in HALTS:
                self.halted_by = self.halted_by or progress.stopped_by
            walk.shortfall = walk.shortfall or (None if progress.converged else progress.stopped_by)
            walk.is_whole = count == len(alphas) and not path.gives_up(progress)
            yield run, progress
            if self.halted_by:
                return

    def _watch(self, run: Run, progress: driver.Progress) -> bool:
        """A callback that ends one lane's solve ends those of the others."""
        wants_end = self._callback is not None and self._callback(run, progress)
        return bool(wants_end) or self.halted_by == driver.CALLBACK


def walk_path(
    path: WarmPath, plan: PathSettings, alphas: np.ndarray, folds: Sequence[Fold], callback: driver.Callback | None
) -> Outcome:
    """Fit all rows and every fold at each strength."""
    job, walker = path.job, Walker(path.job, plan, callback)
    segments = [alphas] if walker.looks_ahead(path, alphas) else _segments(job, alphas, len(folds))
    tasks = [partial(walker.score, fold, part, not at, False) for fold in folds for at, part in enumerate(segments)]
    tasks += [partial(walker.fit, None if at else path, part) for at, part in enumerate(segments)]
    walks = together(job, tasks)
    *held_out, whole = (_joined(walks[at : at + len(segments)]) for at in range(0, len(walks), len(segments)))
    validation = _validation(job, plan, folds, held_out, len(whole.fits)) if folds and not walker.halted_by else None
    shortfall = walker.halted_by or _shortfall([*held_out, whole])
    return Outcome(alphas[: len(whole.fits)], whole.fits, validation, shortfall)


def cross_validate(
    job: Job, plan: PathSettings, alphas: np.ndarray, folds: Sequence[Fold], summed: bool = False
) -> tuple[Validation, str | None]:
    """The folds' scores alone, in every process; and why a fit stopped short if one did."""
    walker = Walker(job, plan)
    walks = together(job, [partial(walker.score, fold, alphas, True, summed) for fold in folds])
    return _validation(job, plan, folds, walks, len(alphas)), _shortfall(walks)


def together(job: Job, tasks: Sequence[Callable[[Network], T]]) -> list[T]:
    """Side by side, in as many lanes as memory allows."""
    if len(tasks) == 1 or is_in_turn(job):
        return [task(job.network) for task in tasks]
    return side_by_side(job.network, tasks, width=_width(job))


def score_table(walks: Sequence[Walk], metric: str, count: int) -> np.ndarray:
    """On the coordinator, a line for each fold: its weight, then `count` scores. A short path keeps its last score."""
    lines = [(walk.scores + walk.scores[-1:] * count)[:count] for walk in walks]
    return np.array([[line[0]["weight"], *(found[metric] for found in line)] for line in lines])


def share_validation(
    network: Network, plan: PathSettings, names: list[str], table: np.ndarray | None, count: int
) -> Validation:
    """Where the plan leaves out sites, a fold's scores are one site's own: the others learn only a summary."""
    if plan.cv != "sites":
        table = network.share(table, len(names) * (1 + count), PURPOSE).reshape(len(names), -1)
    table = np.full((len(names), 1 + count), np.nan) if table is None else table
    validation = Validation(plan.metric, plan.metric in RISING, names, table[:, 1:], table[:, 0])
    if plan.cv == "sites":
        own = np.append(validation.mean, validation.standard_error) if network.is_coordinator else None
        validation = replace(validation, summary=network.share(own, 2 * count, PURPOSE).reshape(2, -1))
    if np.isnan(validation.mean).all():
        raise InputError(f"no fold's held-out rows define the {plan.metric}; use fewer folds or another metric")
    return validation


def _validation(job: Job, plan: PathSettings, folds: Sequence[Fold], walks: Sequence[Walk], count: int) -> Validation:
    table = score_table(walks, plan.metric, count) if job.network.is_coordinator else None
    return share_validation(job.network, plan, [fold.name for fold in folds], table, count)


def _segments(job: Job, alphas: np.ndarray, folds: int) -> list[np.ndarray]:
    """More segments take fewer rounds, but each starts cold. A path without folds is cut only on request."""
    settings = job.settings
    is_small = (
        coefficient_count(job.schema, job.settings) <= SEGMENTED_COEFFICIENTS and _rows_per_node(job) <= SEGMENTED_ROWS
    )
    prefer = settings.prefer or ("rounds" if folds and is_small else "bytes")
    if prefer != "rounds" or job.network.topology is not None or job.network.nodes == 1 or is_in_turn(job):
        return [alphas]
    count = max(1, min(math.ceil(len(alphas) / SEGMENT), _width(job) // (1 + folds)))
    return [alphas[first:last] for first, last in pairwise(-(-len(alphas) * at // count) for at in range(count + 1))]


def _width(job: Job) -> int:
    return max(
        1, min(MAX_LANES, LANE_ENTRIES // (1 + _rows_per_node(job) + 100 * coefficient_count(job.schema, job.settings)))
    )


def _rows_per_node(job: Job) -> int:
    return (job.schema.counts.used or 0) // job.network.nodes


def _joined(segments: Sequence[Walk]) -> Walk:
    """Up to the first that ended early."""
    kept = segments[: next((at + 1 for at, walk in enumerate(segments) if not walk.is_whole), None)]
    fits, scores = [fit for walk in kept for fit in walk.fits], [found for walk in kept for found in walk.scores]
    return Walk(fits, scores, shortfall=_shortfall(kept))


def _shortfall(walks: Iterable[Walk]) -> str | None:
    return next(filter(None, (walk.shortfall for walk in walks)), None)
