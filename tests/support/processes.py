"""Real `thinwire` processes that can be killed and started again.

They run the command with two changes: each step also sleeps, so that a small problem lasts a few seconds, and saves
come as often as their share of the time allows.
"""

import json
import os
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from loopback import HOST, free_port

PATIENCE = 240  # seconds after which a run counts as hanging
JOBS = {
    "auto": "--loss logistic --l1 0.003 --tol 1e-9",
    "hinge": "--loss hinge --l2 0.1 --tol 1e-4",
    "eclk": "--loss logistic --l2 0.05 --method eclk --compressor randk:0.3",
    "econtrol-da": "--loss squared --l1 0.01 --l2 0.1 --method econtrol-da",
    "cross-validation": "--loss logistic --alphas 4 --cv 3",
    "ds-admm": "--loss logistic --l2 0.05 --method ds-admm --topology ring",
}
COMPARED = ("coef", "intercept", "objective", "converged", "rounds", "bytes_per_link", "bytes_total")


def paced_thinwire(seconds_per_step, *arguments):
    """The `thinwire` command, slowed down. It tells its process id once it has made a step."""
    from thinwire.cli import main
    from thinwire.runtime.checkpoint import supervisor

    pause, told = supervisor.Supervisor.pause, []

    def paced(self, progress, near_limit):
        if progress.steps and not told:
            told.append(print(f"\nstepping in process {os.getpid()} ", file=sys.stderr, flush=True))
        time.sleep(float(seconds_per_step))
        return pause(self, progress, near_limit)

    supervisor.Supervisor.pause, supervisor.SAVE_SECONDS = paced, 0.05
    sys.argv[1:] = arguments
    main()


class Process:
    """A command that can be started again. Its output goes to a file."""

    def __init__(self, command, log):
        self.command, self.log = [str(word) for word in command], log
        self.start()

    def start(self):
        with self.log.open("w") as output:
            threads = dict.fromkeys(("THINWIRE_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
            self.popen = subprocess.Popen(
                self.command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=os.environ | threads
            )

    def stepping(self, count=1):
        """Wait until `count` of its processes have made a step, or it has ended; returns their ids."""
        deadline = time.monotonic() + PATIENCE
        while True:
            ids = [int(part.split()[0]) for part in self.log.read_text().split("stepping in process ")[1:]]
            if len(ids) >= count or self.popen.poll() is not None:
                return ids
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired(self.command, PATIENCE)
            time.sleep(0.01)

    def wait(self):
        return self.popen.wait(PATIENCE)

    def end(self):
        """mpiexec's helpers end its ranks when it dies."""
        self.popen.kill()
        self.popen.wait()


class Trial:
    """One job on three small files in `folder`, with its unbroken result."""

    def __init__(self, folder, job, seconds=3.0):
        from typer.testing import CliRunner

        from thinwire.cli import app
        from thinwire.sites import make_certificates

        self.folder, self.options, self.seconds, self.runs = folder, JOBS[job].split(), seconds, 0
        self.verb = "path" if "--cv" in self.options else "fit"
        self.files = write_files(folder)
        make_certificates(folder / "certs", HOST, "a,b")
        command = [self.verb, *map(str, self.files), *self.options, "--json"]
        self.expected = self.unmasked = self.masked = json.loads(CliRunner().invoke(app, command).stdout)
        if "--method" not in self.options:  # as between sites
            self.masked = json.loads(CliRunner().invoke(app, [*command, "--masked"]).stdout)
        self.thinwire = [sys.executable, __file__, seconds / self.expected["rounds"]]

    def launch(self, engine, *more):
        """The processes of a new run."""
        self.runs, self.expected = self.runs + 1, self.masked if engine == "sites" else self.unmasked
        run = self.run = self.folder / f"run{self.runs}"
        run.mkdir()

        def outputs(name):
            return ["--checkpoint", run / f"{name}-checkpoint", "--out", run / f"{name}.json", *more]

        if engine != "sites":
            launcher = [Path(sys.executable).with_name("mpiexec"), "-n", 3] * (engine == "mpi")
            command = [*launcher, *self.thinwire, self.verb, *self.files, *self.options, *outputs(engine)]
            return {engine: Process(command, run / f"{engine}.log")}
        address, (own, *others) = f"{HOST}:{free_port()}", self.files
        commands = {"coordinator": ["serve", own, "--listen", address, "--sites", 2, *self.options]}
        commands |= {name: ["join", address, file, "--allow-unmasked"] for name, file in zip("ab", others, strict=True)}
        return {
            name: Process(
                [
                    *self.thinwire,
                    *command,
                    "--timeout",
                    PATIENCE / 4,
                    "--certs",
                    self.folder / "certs" / name,
                    *outputs(name),
                ],
                run / f"{name}.log",
            )
            for name, command in commands.items()
        }

    def model(self, name):
        return json.loads((self.run / f"{name}.json").read_text())

    def is_right(self, name):
        path = self.run / f"{name}.json"
        return path.exists() and all(self.model(name)[key] == self.expected[key] for key in COMPARED)

    def survive(self, engine, kills, generator):
        """Run the job through up to `kills` kills, and count what happened."""
        processes, counts = self.launch(engine), Counter()
        try:
            for _ in range(kills):
                name = generator.choice(list(processes))
                victim, ranks = processes[name], []
                if engine == "mpi" or not counts or generator.random() < 0.8:  # else it may still be starting
                    ranks = victim.stepping(3 if engine == "mpi" else 1)
                time.sleep(generator.uniform(0, 1.3 * self.seconds / kills))
                if any(process.popen.poll() is not None for process in processes.values()):
                    break
                with suppress(ProcessLookupError):
                    os.kill(generator.choice(ranks) if engine == "mpi" else victim.popen.pid, signal.SIGKILL)
                if victim.wait() == 0:
                    break
                counts[{"mpi": "an MPI rank", "coordinator": "a coordinator"}.get(name, "a site")] += 1
                victim.start()
            statuses = [process.wait() for process in processes.values()]
            right = all(map(self.is_right, processes))
            # A process killed between its release and its exit has saved its model, but finds nobody to rejoin.
            counts["wrong runs" if not right else "right runs, a late kill" if any(statuses) else "right runs"] += 1
            counts["resumed runs"] += right and self.model(next(iter(processes)))["resumed_from_round"] > 0
        except subprocess.TimeoutExpired:
            counts["hanging runs"] += 1
        finally:
            for process in processes.values():
                process.end()
        if not counts["right runs"]:
            print(*(f"{name}:\n{process.log.read_text()}" for name, process in processes.items()), sep="\n")
        return counts


def write_files(folder, rows=(150, 90, 120), width=12):
    import numpy as np

    generator, files = np.random.default_rng(0), []
    for number, count in enumerate(rows):
        X = generator.normal(size=(count, width))
        y = np.where(X[:, :4].sum(axis=1) + generator.normal(size=count) > 0, 1, -1)
        lines = (
            f"{label} " + " ".join(f"{j}:{v:.4f}" for j, v in enumerate(x, 1)) for x, label in zip(X, y, strict=True)
        )
        files.append(folder / f"part{number}.svm")
        files[-1].write_text("\n".join(lines) + "\n")
    return files


if __name__ == "__main__":
    paced_thinwire(*sys.argv[1:])
