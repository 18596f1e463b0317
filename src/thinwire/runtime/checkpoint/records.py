"""Format 2: what a checkpoint holds. Every stored name is written out here, and none follows from a class.

The records suffice to reach the optimum. Beside them lie caches (see `cache.py`), which any release may ignore.
"""

import json
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from thinwire.network.ledger import Ledger
from thinwire.runtime.checkpoint.archive import pack, unpack

FORMAT = 2


@dataclass(frozen=True)
class Identity:
    """What one process knows of the job."""

    settings: dict[str, str]  # by the names that users know
    rows: list[str]  # a digest of each local node's encoded rows
    columns: str  # a digest of the features and classes


@dataclass(frozen=True)
class SavedSolve:
    """One solve, ended or under way. Only the coordinator has the history and all of the ledger."""

    coef: np.ndarray  # the best point so far, in the user's units: a line for each feature
    intercept: Any
    objective: float
    lower_bound: float
    steps: int
    stopped_by: str | None
    history: list[dict[str, Any]]
    ledger: Ledger
    multipliers: np.ndarray | None  # of the local rows, which are part of the answer for a non-smooth loss
    round_limit: int
    extra_rounds: int  # granted beyond that limit, to check again what another release had finished
    cache: np.ndarray

    def encode(self, compressed: bool = False) -> np.ndarray:
        ledger = {"rounds": self.ledger.rounds, "bytes": self.ledger.spent, "open_round": self.ledger.round_is_open}
        stored = {
            "coef": self.coef,
            "intercept": self.intercept,
            "objective": self.objective,
            "lower_bound": self.lower_bound,
            "steps": self.steps,
            "stopped_by": self.stopped_by,
            "history": json.dumps(self.history),
            "ledger": {"links": self.ledger.links, **ledger},
            "multipliers": self.multipliers,
            "round_limit": self.round_limit,
            "extra_rounds": self.extra_rounds,
            "cache": self.cache,
        }
        return as_array(pack(stored, compressed))

    @classmethod
    def decode(cls, encoded: np.ndarray) -> Self:
        stored = unpack(encoded.tobytes())
        ledger = stored["ledger"]
        return cls(
            coef=stored["coef"],
            intercept=stored["intercept"],
            objective=stored["objective"],
            lower_bound=stored["lower_bound"],
            steps=stored["steps"],
            stopped_by=stored["stopped_by"],
            history=json.loads(stored["history"]),
            ledger=Ledger(ledger["links"], ledger["rounds"], ledger["bytes"], ledger["open_round"]),
            multipliers=stored["multipliers"],
            round_limit=stored["round_limit"],
            extra_rounds=stored["extra_rounds"],
            cache=stored["cache"],
        )


@dataclass(frozen=True)
class Generation:
    """One file: a process's solves up to some step."""

    format: int
    identity: Identity
    everyone: str  # a digest of all processes' rows
    plan: dict[str, str]  # what decides the solves beside the settings: a path's strengths and folds, a user's penalty
    solves: list[np.ndarray]  # each encoded once, since a long path has many
    states: dict[int, np.ndarray]  # a cache: the method's state, for the solves whose state the job still needs

    def encode(self) -> bytes:
        identity = {"settings": self.identity.settings, "rows": self.identity.rows, "columns": self.identity.columns}
        stored = {
            "identity": identity,
            "everyone": self.everyone,
            "plan": self.plan,
            "solves": self.solves,
            "cached_states": self.states,
        }
        return pack(stored)

    @classmethod
    def decode(cls, content: bytes) -> Self:
        stored = unpack(content)
        identity = Identity(stored["identity"]["settings"], stored["identity"]["rows"], stored["identity"]["columns"])
        return cls(FORMAT, identity, stored["everyone"], stored["plan"], stored["solves"], stored["cached_states"])


def as_array(content: bytes) -> np.ndarray:
    return np.frombuffer(content, np.uint8)
