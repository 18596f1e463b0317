"""A job is fitted together or refused, whatever started it. Slurm's variables are those that 22.05 sets."""

import json
import os

import pytest

from thinwire.network.launcher import PMI, PMIX, Launch, launch

SRUN = {"SLURM_PROCID": "1", "SLURM_NTASKS": "2", "SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_TASKS_PER_NODE": "1(x2)"}
ONE_TASK = {"SLURM_PROCID": "0", "SLURM_NTASKS": "1", "SLURM_STEP_NUM_TASKS": "1"}
WITHOUT_MPI4PY = "import sys; sys.modules['mpi4py'] = None; from thinwire.cli import main; main()"


def assert_refused(done, *phrases):
    assert done.returncode == 2 and not done.stdout and "Traceback" not in done.stderr
    assert all(phrase in done.stderr for phrase in phrases), done.stderr


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, Launch()),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}, Launch()),  # a batch script itself
        ({"PMI_SIZE": "", "OMPI_COMM_WORLD_SIZE": ""}, Launch()),
        (ONE_TASK, Launch()),
        (SRUN, Launch(1, 2, 1)),
        (SRUN | {"PMI_RANK": "1", "PMI_SIZE": "2"}, Launch(1, 2, 1, PMI)),
        (SRUN | {"PMIX_RANK": "1", "PMIX_NAMESPACE": "slurm.pmix.4.0"}, Launch(1, 2, 1, PMIX)),
        (ONE_TASK | {"PMI_RANK": "3", "PMI_SIZE": "4", "MPI_LOCALNRANKS": "4"}, Launch(3, 4, 4, PMI)),
        (ONE_TASK | {"PMIX_RANK": "0", "OMPI_COMM_WORLD_SIZE": "4"}, Launch(0, 4, 0, PMIX)),
        (ONE_TASK | {"PMIX_RANK": "0", "PMIX_NAMESPACE": "prterun-host-1@1"}, Launch(0, None, 0, PMIX)),
    ],
)
def test_the_innermost_launcher_describes_the_job(monkeypatch, variables, expected):
    monkeypatch.setattr(os, "environ", variables)
    assert launch() == expected


def test_tasks_that_no_mpi_connects_are_refused_unless_they_are_to_fit_alone(mpi, fit):
    assert_refused(mpi.run(0, *fit, **SRUN), "started 2 processes", "sees 1", "--mpi=pmi2", "--engine local")
    assert json.loads(mpi.run(0, *fit, "--engine", "local", **SRUN).stdout)["nodes"] == 3


def test_the_library_raises_where_tasks_are_not_connected(mpich):
    script = "import thinwire\ntry: thinwire.Lasso().fit([[0], [1]], [0, 1])\nexcept thinwire.InputError as e: print(e)"
    assert "started 2 processes" in mpich.run(0, "-c", script, **SRUN).stdout


def test_each_launcher_with_the_others_library_says_what_to_install(mpich, open_mpi, fit):
    crossed = mpich.run(2, *fit, library=open_mpi)
    assert_refused(crossed, "Open MPI sees 1", 'pip install ".[mpi]"')
    assert_refused(open_mpi.run(2, *fit, library=mpich), "MPICH without PMIx", "pip install mpi4py")


def test_a_missing_mpi_is_named_for_the_launcher_at_hand(mpich, fit, tmp_path):
    under_mpirun = {"OMPI_COMM_WORLD_SIZE": "2", "PMIX_RANK": "0"}
    assert_refused(mpich.run(0, "-c", WITHOUT_MPI4PY, *fit[2:], **under_mpirun), "suits Open MPI")
    assert_refused(mpich.run(0, *fit, PMI_SIZE="2", MPI4PY_LIBMPI=str(tmp_path)), "suits MPICH")
    assert_refused(mpich.run(0, "-c", WITHOUT_MPI4PY, *fit[2:], "--engine", "mpi"), 'pip install ".[mpi]"')


@pytest.mark.parametrize("variables", [ONE_TASK, {}])
def test_one_task_under_pmix_needs_no_mpi(mpich, fit, variables):
    for words in (fit, ["-c", WITHOUT_MPI4PY, *fit[2:]]):
        done = mpich.run(0, *words, PMIX_RANK="0", PMIX_NAMESPACE="slurm.pmix.4.0", **variables)
        assert json.loads(done.stdout)["converged"]


def test_a_lone_rank_raises_errors_to_its_caller(mpi):
    script = (
        "import thinwire\ntry: thinwire.fit('absent.csv', engine='mpi')\nexcept thinwire.InputError: print('caught')"
    )
    done = mpi.run(1, "-c", script)
    assert (done.returncode, done.stdout) == (0, "caught\n")


WORKERS = """
import numpy as np, thinwire
from joblib import Parallel, delayed
X = np.random.default_rng(0).normal(size=(30, 3))
data = [(X, X.sum(axis=1))]
together = thinwire.fit(data, l2=0.1)
apart = Parallel(2)(delayed(thinwire.fit)(data, l2=0.1) for _ in range(2))
assert [result.nodes for result in (together, *apart)] == [2, 1, 1]
"""


def test_a_ranks_workers_fit_on_their_own(mpi):
    done = mpi.run(2, "-c", WORKERS)
    assert done.returncode == 0, done.stderr


def test_a_ranks_child_is_told_why_it_cannot_join(mpich, fit):
    script = "import subprocess, sys; sys.exit(subprocess.run([sys.executable, *sys.argv[1:]]).returncode)"
    assert_refused(mpich.run(2, "-c", script, *fit), "started by a rank", "--engine local")


@pytest.mark.parametrize("command", ["path", "evaluate", "compare"])
def test_other_commands_take_the_engine(mpich, files, fit, tmp_path, command):
    words = {
        "path": [*files, "--target", "y", "--alphas", "2"],
        "evaluate": [tmp_path / "model.json", *files],
        "compare": [*files, "--target", "y", "--l2", "1", "--methods", "auto", "--out", tmp_path / "out"],
    }[command]
    if command == "evaluate":
        mpich.run(0, *fit, "--out", words[0])
    assert_refused(mpich.run(0, "-m", "thinwire", command, *words, **SRUN), "--engine local")
    assert mpich.run(0, "-m", "thinwire", command, *words, "--engine", "local", **SRUN).returncode == 0
