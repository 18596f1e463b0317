"""A fit on Spark: a barrier stage with a task in each slot, whose tasks meet through the driver.

Spark's own `allGather` could introduce them, but it looks for its answer only once a second.
"""

import json
import pickle
import secrets
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import pyarrow as pa
from py4j.protocol import Py4JError, Py4JJavaError
from pyspark import BarrierTaskContext
from pyspark.errors import PySparkException

from thinwire._utils import jit
from thinwire._utils.errors import InputError, NodeError
from thinwire.clusters.links import Address, LinkError, Links, listen, make_key
from thinwire.clusters.outcomes import Outcome
from thinwire.clusters.star import Roster, StarBackend
from thinwire.frames import Request, Share, Work
from thinwire.frames.spark import projected

JOIN_SECONDS = 60  # the tasks are all running by then, so only a fault of the network takes so long
UNFIT_FOR_BARRIER = "BarrierJobUnsupportedRDDChainException"  # of a union, or of partitions that were coalesced


class _UnfitForBarrier(NodeError):
    """The frame's partitions cannot each have a task of one barrier stage."""


def run(request: Request, work: Work) -> list[Outcome]:
    """More partitions than slots are joined on the executors that hold them, without a shuffle."""
    frame, request = projected(request)
    slots = _slots(frame.sparkSession)
    try:
        with suppress(_UnfitForBarrier):
            return _stage(frame, slots, request, work)
        # A barrier stage refuses to read coalesced partitions, but not a copy that has forgotten its origin.
        copy = frame.coalesce(slots).localCheckpoint()
        try:
            return _stage(copy, slots, request, work)
        finally:
            copy._jdf.queryExecution().analyzed().rdd().unpersist(False)
    except (Py4JJavaError, PySparkException) as error:
        lines = [line for line in str(error).splitlines() if line.strip() and not line.startswith("\t")]
        raise NodeError("Spark could not finish the fit:\n" + "\n".join(lines[:40])) from error


def _slots(session: Any) -> int:
    """How many tasks the cluster can run at once."""
    if "connect" in type(session).__module__:
        raise InputError("Spark Connect does not say how many tasks can run at once; use a classic session")
    if session.sparkContext.getConf().get("spark.dynamicAllocation.enabled", "false").lower() == "true":
        raise InputError(
            "a fit needs all its tasks at once, which Spark cannot promise under dynamic allocation; "
            "start the session with spark.dynamicAllocation.enabled=false"
        )
    context = session.sparkContext._jsc.sc()
    return max(1, int(context.maxNumConcurrentTasks(context.resourceProfileManager().defaultResourceProfile())))


def _stage(frame: Any, slots: int, request: Request, work: Work) -> list[Outcome]:
    context, key, is_over = frame.sparkSession.sparkContext, make_key(), threading.Event()
    host, tag = context.getConf().get("spark.driver.host"), f"thinwire-{secrets.token_hex(8)}"
    with listen(context.getConf().get("spark.driver.bindAddress", host)) as listener, ExitStack() as stack:
        task = partial(_take_part, key, (host, listener.getsockname()[1]), request, work)
        stage = frame.mapInArrow(task, "outcome binary", barrier=True)
        context.addJobTag(tag)
        stack.callback(context.removeJobTag, tag)
        try:
            tasks = stage._jdf.queryExecution().toRdd().getNumPartitions()  # of the very plan that will run
            if tasks > slots:
                raise _UnfitForBarrier(f"{tasks} tasks do not fit into {slots} slots")
            tracker = threading.Thread(target=_introduce, args=(Links(key, is_over.is_set), listener, tasks))
            tracker.start()
            stack.callback(tracker.join)
            stack.callback(is_over.set)
            ended = stage.collect()
        except Py4JJavaError as error:
            if UNFIT_FOR_BARRIER in str(error):
                raise _UnfitForBarrier(str(error)) from error
            raise
        except (KeyboardInterrupt, Py4JError):  # PySpark 4.1's own handler turns Ctrl-C into the second
            context.cancelJobsWithTag(tag)
            raise
    outcomes = [pickle.loads(row.outcome) for row in ended]  # as Spark returns any task's Python value
    if not any(outcome.error or outcome.value is not None for outcome in outcomes):
        raise InputError("there are no rows: every partition is empty")
    return outcomes


def _introduce(links: Links, listener: socket.socket, tasks: int) -> None:
    """Tell each task those that have rows, the fullest first, and where that one listens."""
    with links, suppress(LinkError, OSError):  # Spark, or the tasks, will say why
        callers = links.accept(listener, tasks)
        reports = sorted((json.loads(link.receive()) for link in callers), key=lambda own: (-own["rows"], own["task"]))
        roster = [[own["task"] for own in reports if own["rows"]], reports and reports[0]["address"]]
        for link in callers:
            link.send([json.dumps(roster).encode()])


def _take_part(key: bytes, driver: Address, request: Request, work: Work, batches: Iterator[Any]) -> Iterator[Any]:
    context = BarrierTaskContext.get()
    task, held = context.partitionId(), list(batches)
    count = sum(map(len, held))
    jit.limit_threads(context.cpus())
    with ExitStack() as stack:  # a task that cannot reach the driver raises, so that Spark ends the others
        links = stack.enter_context(Links(key))
        listener = stack.enter_context(listen(host := context.getTaskInfos()[task].address.rpartition(":")[0]))
        link = links.dial(driver, "the driver", JOIN_SECONDS)
        report = {"task": task, "rows": count, "address": (host, listener.getsockname()[1])}
        link.send([json.dumps(report).encode()])
        members, address = json.loads(link.receive())
        roster, outcome = Roster([f"task {member}" for member in members], tuple(address), JOIN_SECONDS), Outcome()

        def take_part() -> Any:
            backend = StarBackend(links, roster, members.index(task), listener)
            share = Share(f"task {task}", request, pa.Table.from_batches(held))
            held.clear()
            return work(share, backend)

        if count:
            outcome = Outcome.of(take_part, f"task {task}", keep=task == members[0])
    yield pa.record_batch({"outcome": [pickle.dumps(outcome)]})
