"""Rounds and bytes of a fit from yesterday's model, when a tenth of the rows are new.

python benchmarks/warm_start.py DATA_FOLDER [PROBLEM ...]
"""

import json
import sys
from pathlib import Path

import numpy as np
from common import load, shuffled_shards

import thinwire


def problems(folder):
    for name, problem in json.loads((folder / "optima.json").read_text()).items():
        yield name, lambda file=problem["file"]: load(folder, file), {key: problem[key] for key in ("loss", "l1", "l2")}

    def dense(rows=100_000, width=30):
        rng = np.random.default_rng(0)
        X = rng.normal(size=(rows, width)) + rng.normal(size=(rows, 1))
        return X, X @ rng.normal(size=width) / 3 + rng.logistic(size=rows) > 0

    yield "dense-30", dense, {"loss": "logistic", "l2": 1e-4}
    yield "dense-300", lambda: dense(50_000, 300), {"loss": "logistic", "l2": 1e-4}


if __name__ == "__main__":
    print("| problem | rounds, cold | warm | kB a link, cold | warm |\n|---|---|---|---|---|")
    for name, read, settings in problems(Path(sys.argv[1])):
        if name in (sys.argv[2:] or [name]):
            today = shuffled_shards(*read())
            yesterday = thinwire.fit([(X[: len(y) * 9 // 10], y[: len(y) * 9 // 10]) for X, y in today], **settings)
            cold, warm = thinwire.fit(today, **settings), thinwire.fit(today, start=yesterday, **settings)
            assert cold.converged and warm.converged and abs(warm.objective / cold.objective - 1) < 2e-6
            sizes = f"{cold.bytes_per_link / 1e3:.3g} | {warm.bytes_per_link / 1e3:.3g}"
            print(f"| {name} | {cold.rounds} | {warm.rounds} | {sizes} |", flush=True)
