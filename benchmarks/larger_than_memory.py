"""Fit one file that is four times as large as a cap on the process's memory, and again without the cap.

    python benchmarks/larger_than_memory.py FOLDER [CAP_IN_MB]

The cap is RLIMIT_DATA, as `ulimit -d` sets it. It counts all that a process allocates, but not the system's cache of
files, which the system gives back when memory runs short.
"""

import json
import os
import resource
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

WIDTH, GROUP_ROWS = 250, 20_000


def write(path, size):
    rng = np.random.default_rng(0)
    truth, names = rng.normal(size=WIDTH) * (rng.random(WIDTH) < 0.1), [f"x{at}" for at in range(WIDTH)]
    schema = pa.schema([*((name, pa.float64()) for name in names), ("y", pa.bool_())])
    with pq.ParquetWriter(path, schema, use_dictionary=False, compression=None) as writer:
        for _ in range(-(-size // (8 * WIDTH * GROUP_ROWS))):
            X = rng.uniform(-1, 1, (WIDTH, GROUP_ROWS))
            writer.write_table(pa.table([*X, truth @ X + rng.logistic(size=GROUP_ROWS) > 0], schema=schema))


def fit(path, cap=None):
    """The result, the seconds, and the most memory that was the process's own."""
    command = [sys.executable, "-m", "thinwire", "fit", path, "--target=y", "--loss=logistic", "--l1=1e-3", "--json"]
    limit = cap and (lambda: resource.setrlimit(resource.RLIMIT_DATA, (cap, cap)))
    started, peak, output = time.perf_counter(), 0, path.with_suffix(".json")
    environment = os.environ | {"TMPDIR": str(path.parent)}
    with output.open("w") as file, subprocess.Popen(command, stdout=file, preexec_fn=limit, env=environment) as process:
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text().partition("RssAnon:")[2].split()
            peak = max(peak, 1024 * int(status[0]) if status else 0)
            time.sleep(0.02)
    assert process.returncode == 0
    return json.loads(output.read_text()), time.perf_counter() - started, peak


if __name__ == "__main__":
    path, cap = Path(sys.argv[1], "large.parquet"), int(float((sys.argv[2:] or [1000])[0]) * 1e6)
    write(path, 4 * cap)
    try:
        print(f"file {path.stat().st_size / 1e6:,.0f} MB, cap {cap / 1e6:,.0f} MB")
        for name, limit in ("capped", cap), ("free", None):
            result, seconds, peak = fit(path, limit)
            print(f"{name}: {seconds:.1f} s, peak {peak / 1e6:,.0f} MB, objective {result['objective']!r}", flush=True)
    finally:
        path.unlink()
