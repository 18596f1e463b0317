"""Independent conversations that share their rounds.

Each task runs in a lane: on a `Network` of its own, as if it were alone. Lanes take turns, so that first all their
gathers and then all their broadcasts reach the engine together, and that is one round. No message changes. The order
of the turns depends only on the calls that the tasks make, so it is the same in every process.
"""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np

from thinwire.network.engine import Engine
from thinwire.network.network import Network

T = TypeVar("T")
MAX_LANES = 64  # at once, unless the caller knows better: each holds a solve's state


def side_by_side(
    network: Network, tasks: Sequence[Callable[[Network], T]], names: Sequence[str] = (), width: int = MAX_LANES
) -> list[T]:
    """Run the tasks in as many rounds as the longest takes. Every process passes the same tasks in the same order.

    Parameters
    ----------
    tasks
        Each takes its lane's network. None may change what another reads, for their order depends on the engine: where
        one process holds all nodes, no message waits, so they simply run one after another. They may have lanes too.
    names
        What the engine's `lane` is while each task's messages pass.
    width
        The most tasks at once. On a graph it is one, since a round there is no gather and broadcast.
    """
    names, results = names or [""] * len(tasks), []
    if network.topology is not None:
        return [task(network) for task in tasks]
    for first in range(0, len(tasks), width):
        results += _together(network, tasks[first : first + width], names[first : first + width])
    return results


def _together(network: Network, tasks: Sequence[Callable[[Network], T]], names: Sequence[str]) -> list[T]:
    turns = _Turns(network.ledger.round_is_open) if len(network.engine.counts) > 1 else None
    lanes = [_fork(network, name, turns) for name in names]
    calls = [partial(_run, task, lane) for task, lane in zip(tasks, lanes, strict=True)]
    results = [call() for call in calls] if turns is None else turns.run(calls)
    _join(network, lanes)
    return results


def _fork(network: Network, name: str, turns: "_Turns | None") -> Network:
    """The lane's ledger goes on from the network's."""
    lane: Any = copy.copy(network)
    lane.ledger = network.ledger.copy()
    if turns is not None:
        lane.engine = _LaneEngine(network.engine, name, turns)
    if network.supervisor is not None:
        lane.supervisor = network.supervisor.fork(lane)
    return lane


def _run(task: Callable[[Network], T], lane: Network) -> T:
    result = task(lane)
    if lane.supervisor is not None:
        lane.supervisor.close()
    return result


def _join(network: Network, lanes: list[Network]) -> None:
    """All lanes' bytes count, and the longest one's rounds."""
    ledger, before = network.ledger, network.ledger.copy()
    ledger.rounds = max(lane.ledger.rounds for lane in lanes)
    ledger.round_is_open = all(lane.ledger.round_is_open for lane in lanes if lane.ledger.rounds == ledger.rounds)
    network.resumed_from_round = max(lane.resumed_from_round for lane in lanes)
    for lane in lanes:
        for purpose, sizes in lane.ledger.spent.items():
            ledger.charge(purpose, slice(None), sizes - before.spent.get(purpose, 0))


class _Turns:
    """Runs each lane until it wants the other direction. Lanes are greenlets, so signals and MPI see one thread."""

    def __init__(self, is_gathering: bool) -> None:
        import greenlet  # one process never needs it

        self._greenlet, self._scheduler = greenlet, greenlet.getcurrent()
        self._is_gathering = is_gathering

    def run(self, calls: Sequence[Callable[[], T]]) -> list[T]:
        """An error in one lane ends them all."""
        results: list[Any] = [None] * len(calls)

        def finish(place: int) -> None:
            results[place] = calls[place]()

        lanes = waiting = [self._greenlet.greenlet(partial(finish, place)) for place in range(len(calls))]
        try:
            while waiting := [paused for lane in waiting if (paused := lane.switch()) is not None]:
                self._is_gathering = not self._is_gathering
        finally:
            for lane in lanes:
                lane.throw()  # unwinds a lane that waits, and does nothing to any other
        return results

    def wait(self, to_gather: bool) -> None:
        """The greenlet that waits is the lane's own or, if the lane has lanes, one of those."""
        if to_gather != self._is_gathering:
            self._scheduler.switch(self._greenlet.getcurrent())


class _LaneEngine:
    """Stands for an engine, and makes each message wait for its turn. What is set here, such as the messages'
    `purpose`, is handed on with them."""

    def __init__(self, engine: Any, name: str, turns: _Turns) -> None:
        is_nested = isinstance(engine, _LaneEngine)
        self._engine: Engine = engine._engine if is_nested else engine
        self._turns: list[_Turns] = [turns, *(engine._turns if is_nested else ())]
        self.lane: str = name or (engine.lane if is_nested else "")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def gather(self, messages: list[bytes]) -> list[bytes] | None:
        return self._pass(True, self._engine.gather, messages)

    def gather_rows(self, rows: np.ndarray) -> np.ndarray | None:
        return self._pass(True, self._engine.gather_rows, rows)

    def broadcast(self, message: bytes | None) -> bytes:
        return self._pass(False, self._engine.broadcast, message)

    def _pass(self, is_gather: bool, send: Callable[[Any], T], message: Any) -> T:
        for turns in self._turns:
            turns.wait(is_gather)
        vars(self._engine).update({name: value for name, value in vars(self).items() if not name.startswith("_")})
        try:
            return send(message)
        finally:
            vars(self._engine)["lane"] = ""
