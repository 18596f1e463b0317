"""What ranks do once they are connected, with each implementation."""

import json
import os
import signal

import pytest

import thinwire

PIECES = """
import json, sys, numpy as np, thinwire
from thinwire.network import mpi
mpi.PIECE_BYTES = 24
engine = mpi.MpiEngine(["node"] * (1 + mpi.world().rank % 2))
for size in range(60):
    message = lambda node: np.random.default_rng([size, node]).bytes(size)
    own, everyone = list(map(message, engine.local)), list(map(message, range(engine.nodes)))
    assert engine.gather(own) == (None if engine.rank else everyone)
    rows = engine.gather_rows(np.frombuffer(b"".join(own), np.uint8).reshape(len(own), size))
    assert rows is None if engine.rank else [row.tobytes() for row in rows] == everyone
    assert engine.broadcast(None if engine.rank else message(0)) == message(0)
    after, before = (engine.rank + 1) % 3, (engine.rank - 1) % 3
    assert engine.swap({after: [message(engine.rank)]}, [before]) == {before: [message(before)]}
results = [thinwire.fit(sys.argv[1:], target="y", l1=0.1, method=name) for name in ("auto", "eclk", "ds-admm")]
if engine.rank == 0:
    print(json.dumps([result.to_json() | {"seconds": 0} for result in results]))
"""


def test_messages_in_pieces_arrive_whole_and_fits_equal_those_of_one_process(mpi, files):
    done = mpi.run(3, "-c", PIECES, *files)
    assert done.returncode == 0, done.stderr
    alone = [thinwire.fit(files, target="y", l1=0.1, method=name) for name in ("auto", "eclk", "ds-admm")]
    assert json.loads(done.stdout) == [result.to_json() | {"seconds": 0} for result in alone]


OWN_MESSAGES = """
import sys, thinwire
from mpi4py.MPI import COMM_WORLD as world
pending = world.isend("mine", 0) if world.rank else None
assert thinwire.fit(sys.argv[1:], target="y", l1=0.1).converged
assert pending.wait() is None if world.rank else world.recv(source=1) == "mine"
"""


def test_a_users_own_message_waits_through_a_fit(mpi, files):
    done = mpi.run(2, "-c", OWN_MESSAGES, *files)
    assert done.returncode == 0, done.stderr


THREADS = """
import os, sys
from mpi4py.MPI import COMM_WORLD as world
os.sched_getaffinity = lambda _: [range(8), range(8), range(8, 14)][world.rank]
from thinwire._utils import jit
from thinwire.network import mpi
mpi.world()
assert jit.thread_count() == [4, 4, 6][world.rank], jit.thread_count()
"""


def test_ranks_share_the_cores_that_they_may_use(mpi):
    done = mpi.run(3, "-c", THREADS, THINWIRE_THREADS="", NUMBA_NUM_THREADS="64")
    assert done.returncode == 0, done.stderr


FAILURE = """
import errno, os, sys, thinwire
def fail(run, progress):
    if run.network.local.start:
        raise MemoryError if sys.argv[1] == "memory" else OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), "log.txt")
thinwire.fit(sys.argv[2:], target="y", l1=0.1, callback=fail)
"""


@pytest.mark.parametrize(
    ("lack", "status", "message"), [("memory", 1, "rank 1: out of memory"), ("disk", 2, "rank 1: cannot write log.txt")]
)
def test_a_rank_that_runs_out_of_room_ends_all_in_one_line(mpi, files, lack, status, message):
    done = mpi.run(2, "-c", FAILURE, lack, *files)
    assert done.returncode == status and message in done.stderr and "Traceback" not in done.stderr


IN_THREADS = """
import sys, thinwire
from concurrent.futures import ThreadPoolExecutor
fit = lambda **options: thinwire.fit(sys.argv[1:], target="y", l1=0.1, **options)
fit(callback=lambda *_: ThreadPoolExecutor().submit(fit).result())
"""


def test_two_fits_at_once_are_refused(mpich, files):
    done = mpich.run(2, "-c", IN_THREADS, *files)
    assert done.returncode == 2 and "two fits at once" in done.stderr


SLOW = """
import sys, time, thinwire
def wait(run, progress):
    if progress.steps == 5 and run.network.is_coordinator:
        print("stepping", flush=True)
    time.sleep(0.02)
options = {"target": "y", "l1": 0.1, "method": "ef-sgd", "tol": 1e-14, "max_rounds": 3000, "checkpoint": sys.argv[1]}
cut = thinwire.fit(sys.argv[2:], callback=wait, **options)
resumed = thinwire.fit(sys.argv[2:], callback=lambda *_: True, **options)
assert cut.stopped_by == "an interruption" and resumed.resumed_from_round >= 5
"""


def test_sigusr1_at_the_launcher_saves_and_ends_the_fit(mpi, files, tmp_path):
    launcher = mpi.start(2, "-c", SLOW, tmp_path / "saved", *files)
    assert launcher.stdout.readline() == "stepping\n"
    os.kill(launcher.pid, signal.SIGUSR1)
    done = mpi.finish(launcher)
    assert done.returncode == 0, done.stderr
