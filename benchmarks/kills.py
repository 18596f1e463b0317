"""Kill real processes at random moments, start them again, and compare the models: `python benchmarks/kills.py`.

Half of the kills (SIGKILL) hit a rank of an MPI job, and half a site or a coordinator. Every model must equal that of
an unbroken run in one process, bit for bit.
"""

import argparse
import random
import sys
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

import common  # noqa: F401 (finds tests/support)
from processes import JOBS, Trial


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--per-run", type=int, default=3, help="the most kills that one run must survive")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    generator, counts = random.Random(options.seed), Counter()
    with TemporaryDirectory() as folder:
        trials = {}
        for job in JOBS:
            Path(folder, job).mkdir()
            trials[job] = Trial(Path(folder, job), job)
        for engine, victims in (("sites", ("a site", "a coordinator")), ("mpi", ("an MPI rank",))):
            jobs, runs = [job for job in JOBS if engine == "mpi" or job != "ds-admm"], 0
            while (left := (options.kills + (engine == "mpi")) // 2 - sum(counts[name] for name in victims)) > 0:
                job, runs = jobs[runs % len(jobs)], runs + 1
                outcome = trials[job].survive(engine, min(left, options.per_run), generator)
                counts += outcome
                print(f"{engine}, {job}: {dict(+outcome)}", flush=True)
    print(*(f"{count:4} {what if 'runs' in what else 'kills of ' + what}" for what, count in counts.items()), sep="\n")
    print(f"{counts['wrong runs']} wrong, {counts['hanging runs']} hanging")
    sys.exit(bool(counts["wrong runs"] + counts["hanging runs"]))


if __name__ == "__main__":
    main()
