"""Real processes and real signals. `benchmarks/kills.py` does the same a hundred times."""

import os
import random
import signal
import time

import pytest
from processes import Trial


@pytest.fixture(scope="module")
def trial(tmp_path_factory):
    return Trial(tmp_path_factory.mktemp("kills"), "eclk", seconds=1.5)


@pytest.fixture
def launch(trial):
    launched = []

    def start(*arguments):
        processes = trial.launch(*arguments)
        launched.extend(processes.values())
        return processes

    yield start
    for process in launched:
        process.end()


def wait_for_checkpoints(trial, count):
    deadline = time.monotonic() + 120
    while len({(path.parent, path.name.partition("-")[0]) for path in trial.run.rglob("*.ckpt")}) < count:
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_killed_coordinator_and_a_killed_site_rejoin(trial, launch):
    processes = launch("sites")
    for name in ("coordinator", "b"):
        processes[name].stepping()
        wait_for_checkpoints(trial, 3)
        processes[name].end()
        processes[name].start()
        processes[name].stepping()
    for name, process in processes.items():
        assert process.wait() == 0, process.log.read_text()
        assert trial.is_right(name) and trial.model(name)["resumed_from_round"] > 0


def test_an_mpi_job_survives_a_killed_rank(trial):
    counts = trial.survive("mpi", 1, random.Random(0))
    assert counts["right runs"] == counts["an MPI rank"] == 1


@pytest.mark.parametrize("engine", ["mpi", "sites"])
def test_sigterm_at_one_process_saves_all_and_writes_the_best_model(trial, launch, engine):
    processes = launch(engine)
    ids = processes["mpi"].stepping(3) if engine == "mpi" else processes["a"].stepping()
    os.kill(max(ids), signal.SIGTERM)
    for name, process in processes.items():
        assert process.wait() == 3, process.log.read_text()
        model = trial.model(name)
        assert not model["converged"] and model["stopped_by"] == "an interruption"
    for process in processes.values():
        process.start()
    for name, process in processes.items():
        assert process.wait() == 0, process.log.read_text()
        assert trial.is_right(name) and trial.model(name)["resumed_from_round"] > 0
