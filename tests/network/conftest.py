"""Two MPI implementations: the `mpi` extra's MPICH, and an Open MPI in `.venv-openmpi` or at $OPENMPI_PREFIX."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

OPEN_MPI = Path(os.environ.get("OPENMPI_PREFIX") or Path(__file__).parents[2] / ".venv-openmpi")


class Mpi:
    """One implementation's launcher, and the variables that make mpi4py load its library."""

    def __init__(self, name):
        self.name = name
        if name == "mpich":
            self.launcher, self.variables = [Path(sys.executable).with_name("mpiexec")], {}
        elif (OPEN_MPI / "bin" / "mpirun").exists():
            self.launcher = [OPEN_MPI / "bin" / "mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
            self.variables = {"MPI4PY_LIBMPI": str(OPEN_MPI / "lib"), "OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,sm"}
        else:
            pytest.skip(f"needs Open MPI in {OPEN_MPI}; .ci/run installs it, or set OPENMPI_PREFIX")

    def start(self, ranks, *words, library=None, **variables):
        """Python with these arguments; on no ranks, without the launcher."""
        command = [*([*self.launcher, "-n", ranks] if ranks else []), sys.executable, *words]
        environment = os.environ | (library or self).variables | variables
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(list(map(str, command)), env=environment, text=True, **pipes)

    def run(self, ranks, *words, **options):
        return self.finish(self.start(ranks, *words, **options))

    @staticmethod
    def finish(process):
        try:
            output = process.communicate(timeout=240)
        finally:
            process.terminate()
        return subprocess.CompletedProcess(process.args, process.returncode, *output)


@pytest.fixture(params=["mpich", "open-mpi"])
def mpi(request):
    return Mpi(request.param)


@pytest.fixture
def mpich():
    return Mpi("mpich")


@pytest.fixture
def open_mpi():
    return Mpi("open-mpi")


@pytest.fixture
def files(tmp_path):
    generator, paths = np.random.default_rng(0), [tmp_path / f"{name}.csv" for name in "abc"]
    for path in paths:
        X = generator.normal(size=(40, 4))
        pd.DataFrame(X, columns=list("pqrs")).assign(y=X.sum(axis=1) + generator.normal(size=40)).to_csv(
            path, index=False
        )
    return paths


@pytest.fixture
def fit(files):
    """Python's arguments for a fit that prints JSON."""
    return ["-m", "thinwire", "fit", *files, "--target", "y", "--l1", "0.1", "--json"]
