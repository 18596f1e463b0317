"""What mpiexec, mpirun or srun has told this process about its job, and which MPI can join that job."""

import multiprocessing
import os
import re
from typing import NamedTuple

PMI, PMIX = "PMI", "PMIx"  # how a launcher introduces ranks to each other: MPICH speaks the first, Open MPI the second
FIT_ALONE = "To fit in each process alone, give --engine local"
ADVICE = {
    PMI: "This launcher suits MPICH: install the 'mpi' extra, in a clone of thinwire: pip install \".[mpi]\". "
    "For Open MPI, launch with its own mpirun or with srun --mpi=pmix",
    PMIX: "This launcher suits Open MPI: install or load that, then pip uninstall mpich and pip install mpi4py. "
    "For the 'mpi' extra's MPICH, launch with its own mpiexec or with srun --mpi=pmi2",
    None: "This launcher has not connected them: give srun --mpi=pmi2 for MPICH, which the 'mpi' extra installs, "
    "or --mpi=pmix for Open MPI",
}


class Launch(NamedTuple):
    """A process's job, as its environment describes it."""

    rank: int = 0
    size: int | None = 1  # PMIx alone does not say
    neighbours: int = 1  # the job's processes on this machine
    protocol: str | None = None

    def advice(self) -> str:
        return f"{ADVICE[self.protocol]}. {FIT_ALONE}"


def launch() -> Launch:
    """An MPI launcher within a Slurm job has the last word. Workers, such as joblib's, only inherit the variables."""
    if multiprocessing.parent_process() is not None:
        return Launch()
    if size := _number("OMPI_COMM_WORLD_SIZE"):
        return Launch(_number("OMPI_COMM_WORLD_RANK"), size, _number("OMPI_COMM_WORLD_LOCAL_SIZE"), PMIX)
    tasks, neighbours = _number("SLURM_STEP_NUM_TASKS"), _number("SLURM_STEP_TASKS_PER_NODE")
    if size := _number("PMI_SIZE"):
        return Launch(_number("PMI_RANK"), size, _number("MPI_LOCALNRANKS") or neighbours, PMI)
    if "PMIX_RANK" in os.environ:
        by_slurm = tasks and not os.environ.get("PMIX_NAMESPACE", "").startswith("prte")
        return Launch(_number("PMIX_RANK"), tasks if by_slurm else None, neighbours, PMIX)
    if "SLURM_PTY_PORT" in os.environ and os.isatty(0):  # the shell of `srun --pty`, which stands for all its tasks
        return Launch()
    return Launch(_number("SLURM_PROCID"), tasks, neighbours) if tasks > 1 else Launch()


def _number(variable: str) -> int:
    """The number that it starts with, or 0. Slurm writes 4 tasks on each of 2 machines as 4(x2)."""
    found = re.match(r"\d+", os.environ.get(variable, ""))
    return int(found[0]) if found else 0
