"""Cross-validated paths and whole studies: `python benchmarks/shared_rounds.py DATA_FOLDER [CASE ...]`.

Paths have 50 strengths and 5 folds, on 4 nodes. The peer is the same path with prefer="bytes", which walks the rows
of each fold in one piece. Times are the least processor time of interleaved runs on one thread, reading included.
"""

import os
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import thinwire
from thinwire._utils.text import byte_size

LOGISTIC = {"loss": "logistic", "nodes": 4}
CASES = {
    "heart": ("heart", {"loss": "logistic", "target": "num", "positive": [1, 2, 3, 4], "missing": "mean"}),
    "a9a": ("a9a.svm.gz", LOGISTIC),
    "w8a": ("w8a.svm.gz", LOGISTIC),
    "randhie, Poisson": ("randhie.csv", {"target": "mdvis", "loss": "poisson", "nodes": 4}),
    "abalone, least squares": ("abalone.csv", {"target": "rings", "standardize": True, "nodes": 4}),
    "cadata, least squares": ("cadata.csv", {"target": "median_house_value", "nodes": 4}),
    "a9a, least squares": ("a9a.svm.gz", {"nodes": 4}),
    "w8a, least squares": ("w8a.svm.gz", {"nodes": 4}),
    "madelon, least squares": ("madelon.svm.gz", {"nodes": 4}),
}


def timed(*calls, repeats=2):
    """Each call's result and least time."""
    results, seconds = [None] * len(calls), [np.inf] * len(calls)
    for _ in range(repeats):
        for at, call in enumerate(calls):
            started, results[at] = time.process_time(), call()
            seconds[at] = min(seconds[at], time.process_time() - started)
    return results, seconds


def paths(folder, names):
    print('| case | default: rounds, bytes | prefer="bytes": rounds, bytes | ratio of times | all proven |')
    print("|---|---|---|---|---|")
    for name in names:
        file, model = CASES[name]
        run = partial(thinwire.path, Path(folder, file), cv=5, **model)
        results, seconds = timed(run, partial(run, prefer="bytes"))
        cells = [name, *(f"{each.rounds:,}, {byte_size(each.bytes_per_link)}" for each in results)]
        print(f"| {' | '.join(cells)} | {seconds[0] / seconds[1]:.2f} | {results[0].converged} |", flush=True)


def studies():
    """Table 1 of 10 columns beside pandas on the pooled rows, and ten models beside ten single fits."""
    print("| rows | table: rounds, bytes | time over pandas' | ten models: rounds, alone | time over ten fits' |")
    print("|---|---|---|---|---|")
    for rows in (1_000, 1_000_000):
        rng = np.random.default_rng(0)
        frame = pd.DataFrame({f"x{at}": rng.lognormal(size=rows).round(at % 4) for at in range(7)})
        frame = frame.assign(**{f"g{at}": pd.Categorical(rng.choice(list("abcd"), rows)) for at in range(3)})
        frame["y"] = 1 * (rng.logistic(size=rows) < np.log1p(frame["x1"]) - 1)
        nodes = [frame[at::4] for at in range(4)]
        table = {"table": [{"name": "one", "columns": list(frame)[:-1], "by": "y"}]}
        models = [{"formula": f"y ~ x{at % 7} + g{at % 3}", "loss": "logistic", "inference": True} for at in range(10)]

        def by_pandas(frame=frame):
            counts = [pd.crosstab(frame[f"g{at}"], frame["y"]) for at in range(3)]
            return frame.describe(), frame.groupby("y").describe(), counts

        (described, _, together, alone), seconds = timed(
            partial(thinwire.run_study, table, nodes),
            by_pandas,
            partial(thinwire.run_study, {"model": [{"name": str(n), **m} for n, m in enumerate(models)]}, nodes),
            lambda nodes=nodes, models=models: [thinwire.fit(nodes, **each) for each in models],
        )
        cells = [f"{rows:,}", f"{described.rounds}, {byte_size(described.bytes_per_link)}"]
        cells += [f"{seconds[0] / seconds[1]:.2f}", f"{together.rounds}, {sum(each.rounds for each in alone)}"]
        print(f"| {' | '.join(cells)} | {seconds[2] / seconds[3]:.2f} |", flush=True)


if __name__ == "__main__":
    os.environ["THINWIRE_THREADS"] = "1"
    folder, *names = sys.argv[1:]
    paths(folder, [name for name in names or CASES if name != "studies"])
    if not names or "studies" in names:
        studies()
