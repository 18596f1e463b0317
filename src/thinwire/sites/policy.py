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

from thinwire.data import Rows, Shard
from thinwire.errors import InputError
from thinwire.job import Job
from thinwire.network.remote.spoke import Audit
from thinwire.problem.linear import LinearProblem
from thinwire.problem.rows import NO_KEYS, RowBlock
from thinwire.protocols.run import Run


class PolicyError(InputError):
    """A site declines what it is asked."""


@dataclass(frozen=True)
class Policy:
    """Each threshold counts rows. Where rows have weights, it counts the equal rows that they are worth."""

    min_rows: int = 10  # of the site
    min_batch: int = 10  # behind a sampled gradient, and in a fold
    min_level_rows: int = 5  # that share a class or a level of a text column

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

    def check_shard(self, shard: Shard, has_classes: bool) -> None:
        """Before any sum is sent. The coordinator chooses the target and the weights, and either can pick out a row."""
        weights = np.ones(len(shard.y)) if shard.weights is None else shard.weights
        if 0 < _worth(weights) < self.min_rows:
            raise PolicyError(
                f"the weights leave {shard.name} the worth of {_worth(weights):.1f} equal rows, "
                f"and a site takes part with at least {self.min_rows} (--min-rows)"
            )
        values, counts = np.unique(shard.y[weights > 0], return_counts=True)
        if not len(values):
            return
        groups = (shard.y == value for value in values) if has_classes else [shard.y != values[counts.argmax()]]
        if any(0 < _worth(weights[group]) < self.min_level_rows for group in groups):
            what = "are in one of the classes" if has_classes else "differ from the rest in their target"
            raise PolicyError(
                f"fewer than {self.min_level_rows} rows of {shard.name} {what} (--min-level-rows), "
                "so a gradient would give them away"
            )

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


def _worth(weights: np.ndarray) -> float:
    """Kish's effective sample size: n for n equal weights, and near 1 if one outweighs the rest."""
    shares = weights / (weights.max(initial=0) or 1)
    return float(shares.sum() ** 2 / (shares @ shares or 1))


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
