"""The solves of a job, in order, as they are saved and put back.

A resumed job runs its code from the top. Each solve that had ended is answered from here without a step, and the one
that was under way goes on. So a path needs no code of its own.
"""

import json
import logging
import weakref
from dataclasses import replace
from typing import Any

import numpy as np

from thinwire.checkpoint.identity import Subject, difference, digest, identify, signature
from thinwire.checkpoint.records import pack, unpack
from thinwire.checkpoint.store import CheckpointError, Folder, Position, Store
from thinwire.data.structure import matches
from thinwire.driver import ROUND_LIMIT, Progress
from thinwire.errors import MessageError
from thinwire.network.network import from_json
from thinwire.problem.linear import LinearProblem
from thinwire.protocols.run import Run

log = logging.getLogger("thinwire")
ADVICE = "use another folder, or empty this one, to start afresh"


class Journal:
    """Opening one checks every generation here, and agrees with the other processes on the newest that all hold."""

    def __init__(self, job: Subject, folder: Folder) -> None:
        self.network, self.store = job.network, Store(folder, job.network.engine.rank)
        self._identity = identify(job)
        self._ended: list[np.ndarray] = []  # each packed once, without the method's state
        self._states: dict[int, weakref.ref[Any]] = {}  # of ended solves; saved for as long as the job keeps them
        self._current: dict[str, Any] = {}
        generations = {position: self.store.read(position) for position in self.store.positions()}
        for saved in generations.values():
            if changed := difference(saved["identity"], self._identity, job):
                raise self._refusal(changed)
        self._everyone, self._newest = self._agree(list(generations))
        if any(saved["everyone"] != self._everyone for saved in generations.values()):
            raise self._refusal("other data: the rows of another node have changed")
        self._saved = generations[self._newest] if self._newest else {"solves": [], "states": {}}

    @property
    def is_first_solve(self) -> bool:
        return not self._ended

    def enter(self, run: Run, progress: Progress, max_rounds: int) -> None:
        self._run, self._current = run, {"signature": signature(run, progress.point), "max_rounds": max_rounds}
        number, solves = len(self._ended), self._saved["solves"]
        if number >= len(solves):
            return
        try:
            saved = unpack(solves[number].tobytes(), [progress, self.network.ledger])
            packed = self._saved["states"].pop(number, None)
            state = progress.state if packed is None else unpack(packed.tobytes(), progress.state)
        except ValueError as error:
            raise self._refusal("another release of thinwire, or another command") from error
        if not np.allclose(saved["signature"], self._current["signature"], rtol=1e-9, atol=0, equal_nan=True):
            raise self._refusal("other settings: another command, penalty, list of strengths or choice of folds")
        if saved["max_rounds"] != max_rounds and (number or saved["progress"].stopped_by == ROUND_LIMIT):
            raise self._refusal("other settings: max_rounds cannot change along a path")
        vars(progress).update(vars(saved["progress"]), state=state, history=json.loads(saved["history"]))
        vars(self.network.ledger).update(vars(saved["ledger"]))
        if saved["slopes"] is not None and isinstance(run.problem, LinearProblem):
            run.problem.rows.slopes[:] = saved["slopes"]
        if number == len(solves) - 1:
            self.network.resumed_from_round = self.network.ledger.rounds
            log.info(f"resuming from round {self.network.ledger.rounds:,}")
        if progress.stopped_by is not None:
            self._end(progress, solves[number])

    def leave(self, progress: Progress) -> None:
        self._end(progress, self._pack(replace(progress, tracked=None), compressed=True))

    def save(self, progress: Progress) -> None:
        """Write a generation that ends with this solve."""
        position = (len(self._ended), progress.steps)
        if position == self._newest and progress.stopped_by is None:
            return
        states = {number: state() for number, state in self._states.items()} | {position[0]: progress.state}
        generation = {
            "identity": self._identity,
            "everyone": self._everyone,
            "solves": [*self._ended, self._pack(progress)],
            "states": {number: _array(pack(state)) for number, state in states.items() if state is not None},
        }
        self.store.write(position, generation, self._newest)
        self._newest = position

    def _pack(self, progress: Progress, compressed: bool = False) -> np.ndarray:
        problem = self._run.problem
        solve = {
            "progress": replace(progress, state=None, history=[]),
            "history": json.dumps(progress.history),
            "ledger": self.network.ledger,
            # The rows' multipliers are part of the answer for a kinked loss.
            "slopes": problem.rows.slopes if isinstance(problem, LinearProblem) and problem.is_kinked else None,
        }
        return _array(pack(self._current | solve, compressed))

    def _end(self, progress: Progress, packed: np.ndarray) -> None:
        self._states[len(self._ended)] = weakref.ref(progress.state)
        self._ended.append(packed)

    def _agree(self, held: list[Position]) -> tuple[str, Position | None]:
        """A digest of all processes' identities, and the generation to resume. The ledger does not count this."""
        network, engine, reply = self.network, self.network.engine, None
        engine.purpose = "checkpoint"
        messages = engine.gather([json.dumps([digest(self._identity), held]).encode()] * len(engine.local))
        if messages is not None:
            digests, holdings = zip(*(self._read(node, message) for node, message in enumerate(messages)), strict=True)
            common = set.intersection(*holdings)
            if any(holdings) and not common:
                lacking = [name for name, holding in zip(engine.names, holdings, strict=True) if not holding]
                log.warning(f"starting afresh: no checkpoint is held by {', '.join(lacking[:5]) or 'all nodes alike'}")
            reply = json.dumps([digest(digests), sorted(common)[-1:]]).encode()
        everyone, newest = self._read(0, engine.broadcast(reply))
        with network.reading(0):
            if not newest <= set(held):
                raise MessageError("it names a checkpoint that is not here")
        return everyone, max(newest, default=None)

    def _read(self, sender: int, message: bytes) -> tuple[str, set[Position]]:
        with self.network.reading(sender):
            report = from_json(message)
            if not matches(report, (str, [(int, int)])):
                raise MessageError("it is not a list of checkpoints")
        return report[0], set(map(tuple, report[1]))

    def _refusal(self, changed: str) -> CheckpointError:
        return CheckpointError(f"the checkpoint in {self.store.folder} was made with {changed}; {ADVICE}")


def _array(content: bytes) -> np.ndarray:
    return np.frombuffer(content, np.uint8)
