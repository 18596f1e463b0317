"""A fit on a Dask cluster: one task on each worker that holds rows, pinned to it."""

import os
import secrets
import socket
import time
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from functools import partial
from typing import Any

from distributed import Client, Future, fire_and_forget, futures_of, get_worker, secede, wait

from thinwire._utils import jit
from thinwire._utils.errors import InputError, NodeError
from thinwire.clusters.links import Address, LinkError, Links, listen, make_key
from thinwire.clusters.outcomes import Outcome
from thinwire.clusters.star import Roster, StarBackend
from thinwire.frames import Request, Share, Work
from thinwire.frames.dask import UNPAIRED, aligned, joined

JOIN_SECONDS = 300  # a worker may be busy with others' tasks, or paused for lack of memory
WATCH_SECONDS = 0.5  # how often the client looks for workers that are gone
CAUSE_SECONDS = 20  # after a broken link, the longest that it waits to hear why
_LISTENERS: dict[str, socket.socket] = {}  # on a coordinating worker, by fit: opened, and not yet taken by its task

Blocks = dict[int, Sequence[Any]]  # by partition: X's block, and those of the vectors that are no columns of it


def run(client: Client, request: Request, work: Work) -> list[Outcome]:
    """The worker with the most rows coordinates, and those without any take no part."""
    collections, request = aligned(request)
    held, fit = _holders(client, collections), f"thinwire-{secrets.token_hex(8)}"
    counts = _each(client, f"{fit}-rows", _count_rows, {worker: (blocks,) for worker, blocks in held.items()})
    rows = {worker: count.value for worker, count in zip(held, counts, strict=True)}
    if not (workers := sorted(filter(rows.get, held), key=lambda worker: -rows[worker])):
        raise InputError("there are no rows: every partition is empty")
    try:
        address = client.run(_open_listener, fit, workers=workers[:1])[workers[0]] if workers[1:] else ("", 0)
    except OSError as error:
        raise NodeError(f"worker {workers[0]} cannot wait for the others: {error}") from error
    roster = Roster([f"worker {worker}" for worker in workers], address, JOIN_SECONDS)
    task = partial(_take_part, fit, make_key(), roster, request, work, _process())
    outcomes: list[Outcome] = []
    try:
        outcomes = _each(client, fit, task, {worker: (rank, held[worker]) for rank, worker in enumerate(workers)})
    finally:
        if (not outcomes or any(outcome.error for outcome in outcomes)) and client.nthreads(workers[:1]):
            fire_and_forget(client.submit(_close_listener, fit, workers=workers[:1]))
    return outcomes


def _holders(client: Client, collections: Sequence[Any]) -> dict[str, Blocks]:
    """Compute the partitions, unless they are cached. One that several workers hold goes to the one with fewest."""
    try:
        collections = client.persist(list(collections))
    except AssertionError as error:  # how Dask says that its optimiser has cut two inputs into different partitions
        raise InputError(UNPAIRED.format("vectors that go with it")) from error
    futures = [sorted(futures_of(each), key=lambda future: future.key[1:]) for each in collections]
    if any(len(own) != each.npartitions for own, each in zip(futures, collections, strict=True)):
        raise InputError("some partitions are one and the same; give their rows weights instead")
    wait(everything := [future for own in futures for future in own])
    for failed in (future for future in everything if future.status == "error"):
        failed.result()
    places, held = client.who_has(futures[0]), defaultdict[str, dict[int, Any]](dict)
    for number, blocks in enumerate(zip(*futures, strict=True)):
        if not (workers := places.get(blocks[0].key)):
            raise NodeError(f"the worker that held partition {number} is gone; fit again")
        held[min(sorted(workers), key=lambda worker: len(held.get(worker, ())))][number] = list(blocks)
    return dict(held)


def _each(client: Client, name: str, task: Any, arguments: dict[str, tuple[Any, ...]]) -> list[Outcome]:
    """Run a task on each of these workers, until all have ended or one has failed.

    Dask would keep a task for ever whose worker is gone. Cancelling, as on Ctrl-C too, ends those that still run.
    """
    futures = {
        worker: client.submit(task, *own, key=(name, at), workers=[worker], allow_other_workers=False, retries=0)
        for at, (worker, own) in enumerate(arguments.items())
    }
    outcomes, deadline = dict[str, Outcome](), float("inf")
    try:
        while pending := {worker: future for worker, future in futures.items() if worker not in outcomes}:
            with suppress(TimeoutError, CancelledError):
                wait(list(pending.values()), WATCH_SECONDS, "FIRST_COMPLETED")
            if not (ended := [worker for worker, future in pending.items() if future.done()]):
                for worker in pending.keys() - client.nthreads(list(pending)).keys():
                    raise NodeError(f"worker {worker} stopped during the fit; fit again once the cluster has its rows")
            for worker in ended:
                with suppress(TimeoutError):  # its worker has gone since
                    outcomes[worker] = _outcome(pending[worker], worker)
            if any(outcome.error for outcome in outcomes.values()):
                deadline = min(deadline, time.monotonic() + CAUSE_SECONDS)
            for outcome in outcomes.values():
                if outcome.is_cause or (outcome.error and time.monotonic() > deadline):
                    return list(outcomes.values())
    finally:
        if unfinished := [future for future in futures.values() if not future.done()]:
            client.cancel(unfinished)
    return [outcomes[worker] for worker in futures]


def _outcome(future: Future, worker: str) -> Outcome:
    try:
        return future.result(WATCH_SECONDS)  # type: ignore[no-any-return]
    except TimeoutError:
        raise
    except Exception as error:  # such as a worker that was killed, or a cluster that was restarted
        raise NodeError(f"worker {worker} could not do its part: {error!r}") from error


def _process() -> tuple[str, int]:
    return socket.gethostname(), os.getpid()


def _count_rows(blocks: Blocks) -> Outcome:
    return Outcome(sum(own[0].shape[0] for own in blocks.values()))


def _open_listener(fit: str, dask_worker: Any) -> Address:
    host = "127.0.0.1" if dask_worker.address.startswith("inproc") else dask_worker.ip
    _LISTENERS[fit] = listen(host)
    return host, _LISTENERS[fit].getsockname()[1]


def _close_listener(fit: str) -> None:
    if listener := _LISTENERS.pop(fit, None):
        listener.close()


def _take_part(
    fit: str, key: bytes, roster: Roster, request: Request, work: Work, user: Any, rank: int, blocks: Blocks
) -> Outcome:
    worker = get_worker()
    task = worker.state.tasks[worker.get_current_task()]
    secede()  # two fits that each held one worker's last thread would wait for each other for ever
    if _process() != user:
        jit.limit_threads(worker.state.nthreads)

    def take_part() -> Any:
        listener = None if rank else _LISTENERS.pop(fit, None)
        if roster.names[1:] and not (rank or listener):
            raise LinkError(f"{roster.names[0]} was restarted during the fit")
        with Links(key, lambda: task.state == "cancelled" or worker.status.name in ("closing", "closed")) as links:
            backend = StarBackend(links, roster, rank, listener)
            sizes = {number: own[0].shape[0] for number, own in blocks.items()}
            return work(Share(roster.names[rank], request, *joined(list(blocks.values()), request), sizes), backend)

    return Outcome.of(take_part, roster.names[rank], keep=not rank)
