"""A site's own rules for what its messages may describe, and its log of what it sent."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from datetime import UTC, datetime
from numbers import Integral
from typing import Any

import numpy as np

from thinwire.data import Rows, Schema, Shard
from thinwire.data.column import shown
from thinwire.errors import InputError
from thinwire.job import Job
from thinwire.network.remote.spoke import Audit
from thinwire.problem.linear import LinearProblem
from thinwire.problem.rows import NO_KEYS, RowBlock
from thinwire.protocols.run import Run

FOLD_ADVICE = "the coordinator can use fewer folds, or --cv sites"


class PolicyError(InputError):
    """A site declines what it is asked."""


class SmallFoldError(PolicyError):
    """Other folds may do."""


@dataclass(frozen=True)
class Policy:
    """Each threshold counts rows. Where rows have weights, it counts the equal rows that they are worth."""

    min_rows: int = 10  # of the site
    min_batch: int = 10  # behind a sampled gradient, and in a fold
    min_level_rows: int = 5  # that share a class or a level of a text column, at the site and in a fold

    def __post_init__(self) -> None:
        for name in (threshold.name for threshold in fields(self)):
            if not (isinstance(getattr(self, name), Integral) and 0 <= getattr(self, name) < 2**31):
                raise InputError(f"{name} must be a whole number of rows, not {getattr(self, name)!r}")

    def check_count(self, rows: Rows) -> None:
        """Before anything is sent."""
        if len(rows) < self.min_rows:
            dropped = f" once {rows.dropped:,} with missing cells are dropped" * bool(rows.dropped)
            raise PolicyError(
                f"{rows.name} has {len(rows)} rows{dropped}, and a site takes part with at least {self.min_rows} "
                "(--min-rows), since sums over so few would give them away"
            )

    def check_shard(self, shard: Shard, schema: Schema) -> None:
        """Before any sum is sent. The coordinator chooses the target and the weights, and either can pick out a row."""
        if 0 < (worth := _least_worth(shard.row_weights)) < self.min_rows:
            raise PolicyError(
                f"the weights leave {shard.name} the worth of {worth:.1f} equal rows, "
                f"and a site takes part with at least {self.min_rows} (--min-rows)"
            )
        if what := self._rare_group(shard.y, shard.row_weights, _levels(shard, schema), schema):
            raise PolicyError(
                f"fewer than {self.min_level_rows} rows of {shard.name} {what} (--min-level-rows), "
                "so a gradient would give them away"
            )

    def check_folds(self, shard: Shard, schema: Schema, places: np.ndarray, folds: int) -> None:
        """A sum over all rows, less that over a fold's training rows, is a sum over the rows that it holds out.

        All folds are checked before any sum is sent, since the others would give the last one's away.
        """
        weights, levels = shard.row_weights, _levels(shard, schema)
        for held in (np.flatnonzero(places == fold) for fold in range(folds) if weights.any()):
            if self.min_batch > 1 and _least_worth(weights[held]) < self.min_batch:
                raise SmallFoldError(
                    f"{folds} folds would leave fewer than {self.min_batch} rows of {shard.name} in one (--min-batch); "
                    f"{FOLD_ADVICE}"
                )
            held_levels = {name: codes[held] for name, codes in levels.items()}
            if what := self._rare_group(shard.y[held], weights[held], held_levels, schema):
                raise SmallFoldError(
                    f"in one of {folds} folds, fewer than {self.min_level_rows} rows of {shard.name} {what} "
                    f"(--min-level-rows), so its gradient would give them away; {FOLD_ADVICE}"
                )

    def _rare_group(
        self, y: np.ndarray, weights: np.ndarray, levels: dict[str, np.ndarray], schema: Schema
    ) -> str | None:
        """What too few of these rows have in common, if anything."""
        values, counts = np.unique(y[weights > 0], return_counts=True)
        if not len(values):
            return None
        if schema.classes:
            groupings = {"are in one of the classes": 1 + y.astype(np.intp)}
        else:
            groupings = {"differ from the rest in their target": y != values[counts.argmax()]}
        groupings |= {f"have one of the values of column {shown(name)}": codes for name, codes in levels.items()}
        rare = (what for what, groups in groupings.items() if 0 < _least_worth(weights, groups) < self.min_level_rows)
        return next(rare, None)

    def check_batch(self, weights: np.ndarray, batch: int) -> None:
        """The gradient of one row is that row up to scale, and so, nearly, is that of a heavy row among light ones."""
        counted = weights[weights > 0]
        if self.min_batch <= 1 or batch >= len(weights) or not len(counted):
            return
        rows = batch * len(counted) / len(weights)
        if rows < self.min_batch:
            raise PolicyError(
                f"a batch of {batch} would hold {rows:.3g} rows that count, and this site sends no gradient of "
                f"fewer than {self.min_batch} (--min-batch); the coordinator can set a larger batch, or 0 for all rows"
            )
        if counted.max() > rows * counted.mean():
            raise PolicyError(
                f"one row's weight would outweigh the rest of a batch of {batch}; "
                "the coordinator can set a larger batch, or batch=0 for all rows"
            )

    def guard(self, rows: RowBlock) -> None:
        """Check each size of batch that is drawn from these rows, whichever method or problem asks."""
        unguarded, checked = rows.loss_and_gradient, {0}

        def guarded(loss: Any, parameters: Any, points: np.ndarray, batch: int = 0, keys: Any = NO_KEYS) -> Any:
            if batch not in checked:
                self.check_batch(rows.weights, batch)
                checked.add(batch)
            return unguarded(loss, parameters, points, batch, keys)

        rows.loss_and_gradient = guarded  # type: ignore[method-assign]


@dataclass
class SiteJob(Job):
    """A job whose problems, a fold's included, keep to the site's policy."""

    policy: Policy = field(default_factory=Policy)

    def formulate(self) -> Run:
        run = super().formulate()
        assert isinstance(run.problem, LinearProblem)
        self.policy.guard(run.problem.rows)
        return run


def _levels(shard: Shard, schema: Schema) -> dict[str, np.ndarray]:
    """For each text column, each row's level counted from 1, or 0 if it has no feature of its own."""
    ends = np.cumsum([column.width for column in schema.columns])
    return {
        column.name: (shard.X[:, end - column.width : end] == 1) @ np.arange(1, 1 + column.width)
        for column, end in zip(schema.columns, ends, strict=True)
        if column.levels
    }


def _least_worth(weights: np.ndarray, groups: np.ndarray | None = None) -> float:
    """The least of Kish's effective sample sizes over the groups that have weight, but for group 0; else 0.

    It is n for n equal weights, and near 1 if one outweighs the rest.
    """
    groups = np.ones(len(weights), np.intp) if groups is None else groups.astype(np.intp)
    counted = (weights > 0) & (groups > 0)
    weights, groups = weights[counted], np.unique(groups[counted], return_inverse=True)[1]
    peaks = np.zeros(groups.max(initial=-1) + 1)
    np.maximum.at(peaks, groups, weights)
    shares = weights / peaks[groups]
    return float(min(np.bincount(groups, shares) ** 2 / np.bincount(groups, shares**2), default=0))


@contextmanager
def audit_log(path: str | os.PathLike[str] | None) -> Iterator[Audit]:
    """Appends a line of JSON for each message."""
    if path is None:
        yield lambda purpose, size: None
        return
    try:
        file = open(path, "a", buffering=1, encoding="utf-8")  # noqa: SIM115
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error

    def note(purpose: str, size: int) -> None:
        time = datetime.now(UTC).isoformat(timespec="milliseconds")
        file.write(json.dumps({"time": time, "purpose": purpose, "bytes": size}) + "\n")

    with file:
        yield note
