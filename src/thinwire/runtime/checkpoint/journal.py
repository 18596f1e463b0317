"""The solves of a job, in order, as they are saved and put back.

A resumed job runs its code from the top. If every process can use its cache, each solve that had ended is answered
from here without a step, and the one that was under way goes on. Otherwise each starts again at its saved point, and
must pass today's tests. Either way a path needs no code of its own. Solves that run side by side have a journal for
each lane.
"""

import copy
import logging
import weakref
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from thinwire.methods import Method, driver
from thinwire.methods.base import objective_at
from thinwire.methods.driver import ROUND_LIMIT, Progress
from thinwire.network import Network
from thinwire.network.ledger import Ledger
from thinwire.problem.linear import LinearProblem
from thinwire.protocols.run import Run
from thinwire.runtime.checkpoint import format1
from thinwire.runtime.checkpoint.agreement import PURPOSE, agree_on_generation, holds_everywhere
from thinwire.runtime.checkpoint.archive import pack
from thinwire.runtime.checkpoint.cache import Cache, probe
from thinwire.runtime.checkpoint.identity import Subject, as_texts, difference, digest, identify, other_settings
from thinwire.runtime.checkpoint.records import FORMAT, Generation, SavedSolve, as_array
from thinwire.runtime.checkpoint.store import CheckpointError, Folder, Position, Store

log = logging.getLogger("thinwire")
ADVICE = "use another folder, or empty this one, to start afresh"
OTHER_SOLVES = "other settings: another command, penalty, list of strengths or choice of folds"
IN_TURN = {"the order of the solves": "in turn"}  # in the plan of a job that began in format 1, which had no lanes


class Journal:
    """Opening one checks every generation here, and agrees with the other processes on the newest that all hold."""

    def __init__(self, job: Subject, folder: Folder) -> None:
        self.job, self._identity = job, identify(job)
        self.plan: Mapping[str, Any] = {"the command": "fit"}
        self._begin(job.network, folder, "", None)
        self._open()

    def fork(self, lane: Network) -> "Journal":
        """The journal of the next lane. It is opened by the lane's first solve, if there is one."""
        self._lanes += 1
        journal = copy.copy(self)
        journal._begin(lane, self.store.folder, f"{self._name}lane{self._lanes}-", self)
        return journal

    def _begin(self, network: Network, folder: Folder, name: str, parent: "Journal | None") -> None:
        self.network, self.store = network, Store(folder, network.engine.rank, name)
        self._name, self._parent, self._lanes, self._is_open = name, parent, 0, False
        self._ended: list[np.ndarray] = []
        self._states: dict[int, weakref.ref[Any]] = {}  # of ended solves; saved for as long as the job keeps them
        self._restarted_from: Ledger | None = None  # the saved ledger of the latest solve that was started again
        self._spent_again = Ledger(self.network.ledger.links)  # by such solves, beyond their saved ledgers

    def _open(self) -> None:
        job, self._is_open = self.job, True
        generations = {position: self.store.read(position) for position in self.store.positions()}
        old = [saved.identity for saved in generations.values() if saved.format == 1]
        identities = {FORMAT: self._identity} | ({1: format1.identify(job, self._identity, old[0])} if old else {})
        for saved in generations.values():
            if changed := difference(saved.identity, identities[saved.format], job):
                raise self._refusal(changed)
        checksums = [format1.checksum(old[0]) if old else "", digest(self._identity.rows)]
        everyone, self._newest = agree_on_generation(self.network, checksums, list(generations))
        if any(everyone[saved.format - 1] not in ("", saved.everyone) for saved in generations.values()):
            raise self._refusal("other data: the rows of another node have changed")
        self._everyone = everyone[-1]
        self._saved = generations[self._newest] if self._newest else Generation(FORMAT, self._identity, "", {}, [], {})

    @property
    def is_first_solve(self) -> bool:
        return not self._ended and self._parent is None

    @property
    def is_in_turn(self) -> bool:
        return self._saved.format == 1 or IN_TURN.items() <= self._saved.plan.items()

    def enter(self, run: Run, progress: Progress, max_rounds: int, method: Method[Any]) -> int:
        """Put back what was saved of this solve, and return its round limit."""
        assert isinstance(run.problem, LinearProblem)
        self._problem, self._cache = run.problem, Cache(run, progress)
        self._round_limit, self._extra_rounds = max_rounds, 0
        if not self._is_open:
            self._open()
        number, solves, ledger = len(self._ended), self._saved.solves, self.network.ledger
        if number == 0:
            self._check_plan(self._describe_own_penalty())
        if number >= len(solves):
            return max_rounds

        saved = self._read(solves[number])
        cached = (
            None if self._restarted_from else self._cache.restore(saved.cache, self._saved.states.pop(number, None))
        )
        if not self._restarted_from and holds_everywhere(self.network, cached is not None):
            assert cached is not None
            if saved.round_limit != max_rounds and (not self.is_first_solve or saved.stopped_by == ROUND_LIMIT):
                raise self._refusal("other settings: max_rounds cannot change along a path")
            vars(progress).update(vars(cached), history=saved.history, multipliers=saved.multipliers)
            vars(ledger).update(vars(saved.ledger))
            self._extra_rounds, resumed_from = saved.extra_rounds, ledger.rounds
            if progress.stopped_by is not None:
                self._end(progress, solves[number])
        else:
            resumed_from = saved.ledger.rounds
            self._restart(run, method, progress, saved)
        if number == len(solves) - 1:
            self.network.resumed_from_round = resumed_from
        return max_rounds + self._extra_rounds

    def leave(self, progress: Progress) -> None:
        if self._restarted_from and len(self._ended) < len(self._saved.solves):
            self._spent_again = _sum(self.network.ledger, self._restarted_from, -1)
        self._end(progress, self._record(replace(progress, tracked=None)).encode(compressed=True))

    def save(self, progress: Progress) -> None:
        """Write a generation that ends with this solve, unless it would hold no more than the one that there is."""
        position = (len(self._ended), progress.steps)
        if self._newest and (position < self._newest or (position == self._newest and progress.stopped_by is None)):
            return
        self._write(position, [*self._ended, self._record(progress).encode()], {position[0]: progress.state})

    def save_ended(self) -> None:
        """Write a generation of the solves that have ended, under the name of the next one's start."""
        if self._newest is None or self._newest < (len(self._ended), 0):
            self._write((len(self._ended), 0), self._ended, {})

    def _check_plan(self, penalty: str | None) -> None:
        """Before lanes save anything, the job's own journal does: no other job can then take over the folder."""
        self._plan = as_texts({**self.plan, "the penalty": penalty}) | (IN_TURN if self.is_in_turn else {})
        if changed := other_settings(self._saved.plan, self._plan):
            raise self._refusal(changed)
        if self._parent is not None and self._parent._is_open:
            self._parent._check_plan(penalty)
            self._parent.save_ended()

    def _write(self, position: Position, solves: list[np.ndarray], states: dict[int, Any]) -> None:
        states = {number: state() for number, state in self._states.items()} | states
        packed = {number: as_array(pack(state)) for number, state in states.items() if state is not None}
        self.store.write(
            position, Generation(FORMAT, self._identity, self._everyone, self._plan, solves, packed), self._newest
        )
        self._newest = position

    def _read(self, encoded: np.ndarray) -> SavedSolve:
        if self._saved.format == FORMAT:
            return SavedSolve.decode(encoded)
        with np.errstate(all="ignore"):
            saved = format1.migrate(encoded, self.job, self._problem)
        if saved is None:
            raise self._refusal(OTHER_SOLVES)
        return saved

    def _restart(self, run: Run, method: Method[Any], progress: Progress, saved: SavedSolve) -> None:
        """Start the method at the saved point, or where it would have started if that is better. No bound is kept."""
        problem, ledger, number = self._problem, self.network.ledger, len(self._ended)
        if not self._restarted_from:
            log.info("the checkpoint is from another version of the code; its models are checked again")
        rounds, self._restarted_from = ledger.rounds, saved.ledger
        vars(ledger).update(vars(_sum(saved.ledger, self._spent_again)))
        if saved.stopped_by is not None:  # it had kept to its limit, which must not now cut its check short
            self._extra_rounds = max(0, ledger.rounds - rounds)
        with np.errstate(all="ignore"):
            point = problem.penalty.project(np.nan_to_num(problem.point(saved.coef, saved.intercept)))
            objective, otherwise = (objective_at(run, start, PURPOSE) for start in (point, progress.point))
        judges = self._saved.format == 1 and self.network.is_coordinator  # it alone has the saved objective
        users_objective = objective + progress.safeguards.constant
        if judges and format1.has_other_strength(self._saved.solves[number], problem, point, users_objective):
            raise self._refusal(OTHER_SOLVES)
        if not objective <= otherwise:
            point, objective = progress.point, otherwise
        if number == len(self._saved.solves) - 1:
            # A later generation that only some hold is of a run that now takes another course under the same names.
            self.store.remove([position for position in self.store.positions() if position > (self._newest or ())])
            holds_everywhere(self.network, True)
        fresh = driver.begin(run, method, point)
        vars(progress).update(vars(fresh), objective=objective, steps=saved.steps, history=saved.history)

    def _record(self, progress: Progress) -> SavedSolve:
        with np.errstate(all="ignore"):
            coef, intercept = self._problem.model(progress.point)
            objective, gap = float(progress.users_objective), progress.gap
        return SavedSolve(
            coef=coef,
            intercept=intercept,
            objective=objective,
            lower_bound=-np.inf if gap is None else objective - gap * abs(objective),
            steps=progress.steps,
            stopped_by=progress.stopped_by,
            history=progress.history,
            ledger=self.network.ledger,
            multipliers=progress.multipliers,
            round_limit=self._round_limit,
            extra_rounds=self._extra_rounds,
            cache=self._cache.encode(progress),
        )

    def _end(self, progress: Progress, encoded: np.ndarray) -> None:
        self._states[len(self._ended)] = weakref.ref(progress.state)
        self._ended.append(encoded)

    def _describe_own_penalty(self) -> str | None:
        """A user's penalty is known only by what it computes."""
        penalty, rows = self.job.settings.penalty, self._problem.rows
        if penalty is None:
            return None
        point = probe(len(self._problem.penalised) * rows.outputs)
        inside = penalty.prox(point.reshape(-1, rows.outputs) if rows.outputs > 1 else point, 1.0)
        value = penalty.value(penalty.project(point.reshape(inside.shape)))
        return f"one with the checksums {value:.7g} and {np.abs(inside.ravel()) @ point:.7g}"

    def _refusal(self, changed: str) -> CheckpointError:
        return CheckpointError(f"the checkpoint in {self.store.folder} was made with {changed}; {ADVICE}")


def _sum(ledger: Ledger, other: Ledger, factor: int = 1) -> Ledger:
    """A new ledger with the counts of the first, plus `factor` times those of the other."""
    total = copy.deepcopy(ledger)
    total.rounds += factor * other.rounds
    for purpose, sizes in other.spent.items():
        total.charge(purpose, slice(None), factor * sizes)
    return total
