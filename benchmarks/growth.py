"""How the time and the memory of each feature grow at ten times one size: `python benchmarks/growth.py [WORD...]`.

Linear growth shows as 10, or as less where fixed costs count. Times are processor seconds on one thread. Memory is the
peak above what the process held with its input ready, so it needs Linux. Words select the cases that have them all.
"""

import os
import re
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

import numpy as np
from common import people, shuffled_frames

import thinwire
from thinwire.sites import Waiting

LOSSES = {"gamma": "cost", "tweedie:1.5": "cost", "negative-binomial": "visits", "binomial": "share"}
TERMS = "x0 + x1 + x2 + x3 + arm"
SURVIVAL = "Surv(days, dead) ~ "
LEAST_MEMORY = 2e6  # bytes; smaller peaks are the allocator's noise


def fit(formula, nodes=4, rows=20_000, columns=4, levels=10, **settings):
    frame = people(rows, columns, levels)
    formula = formula.replace("...", " + ".join(f"x{at}" for at in range(columns)))
    return partial(thinwire.fit, shuffled_frames(frame, nodes), formula=formula, **settings)


def path(rows=20_000, columns=50, **settings):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(rows, columns))
    return partial(
        thinwire.path, (X, X[:, :20].sum(axis=1) > rng.logistic(size=rows)), loss="logistic", nodes=4, **settings
    )


def study(plan, nodes=4, rows=20_000, columns=4, levels=10):
    return partial(thinwire.run_study, plan, shuffled_frames(people(rows, columns, levels), nodes))


def table(columns=4, by="arm", **sizes):
    described = [*(f"x{at}" for at in range(columns)), "sex", *["town"] * (by != "town")]
    return study({"table": [{"name": "one", "columns": described, "by": by}]}, columns=columns, **sizes)


def parts(count, **sizes):
    models = [{"name": f"m{at}", "formula": f"dead ~ x{at} + x{at + 1} + arm"} for at in range(count)]
    return study({"model": models, "loss": "logistic", "inference": True}, columns=count + 1, **sizes)


def curves(times=20, **sizes):
    grid = np.linspace(0, 3000, times + 1)[1:].tolist()
    return study({"curve": [{"name": "km", "formula": SURVIVAL + "arm", "times": grid}]}, **sizes)


def weighted(**sizes):
    models = [{"name": "chance", "formula": "sex ~ " + TERMS, "loss": "logistic", "by_site": True, "inference": True}]
    models += [{"name": "effect", "formula": SURVIVAL + "sex", "loss": "cox", "weights": "ipw", "inference": True}]
    checks = [{"name": f"{name} check", "model": name} for name in ("chance", "effect")]
    return study({"model": models, "weights": [{"name": "ipw", "model": "chance"}], "validation": checks}, **sizes)


def saved(suffix, rows=20_000, columns=10, levels=10, files=1):
    """The path of a generated table, or of a folder of part files."""
    folder = Path(mkdtemp())
    for at, frame in enumerate(shuffled_frames(people(rows, columns, levels), files)):
        write = {"dta": frame.to_stata, "xlsx": frame.to_excel}.get(suffix) or getattr(frame, f"to_{suffix}")
        write(
            folder / f"part-{at}.{suffix}",
            **{"dta": {"write_index": False}, "feather": {}}.get(suffix, {"index": False}),
        )
    return folder if files > 1 else folder / f"part-0.{suffix}"


def read(suffix, **sizes):
    return partial(thinwire.fit, saved(suffix, **sizes), target="cost", drop=["id"], l2=1.0, tol=0.1, prefer="bytes")


def score(suffix, **sizes):
    data = saved(suffix, **sizes)
    model = thinwire.fit(data, target="dead", drop=["id"], loss="logistic", l2=1.0, tol=0.1).model
    return partial(model.write_predictions, data, data.with_stem("scored"), ["id"])


def exchange(nodes=3, rows=3000):
    """All steps of all parties."""
    frames, names = shuffled_frames(people(rows), nodes), [f"s{at}" for at in range(nodes)]
    certs = thinwire.make_certificates(mkdtemp(), "127.0.0.1", names)

    def work():
        folder, model = Path(mkdtemp()), {"formula": "dead ~ x0 + x1 + x2", "loss": "logistic", "inference": True}

        def step(name):
            return {"exchange": folder / "box", "step": True, "checkpoint": folder / name, "certs": certs[name]}

        while True:
            with suppress(Waiting):
                return thinwire.serve(sites=names, **step("coordinator"), **model)
            for name, frame in zip(names, frames, strict=True):
                with suppress(Waiting):
                    thinwire.join(None, frame, **step(name))

    return work


cox = partial(fit, loss="cox", inference=True)
logistic = partial(fit, loss="logistic", inference=True)
ridge = partial(fit, loss="logistic", l2=1e-3)
CASES = [  # a feature, its call, the size that grows, and the smaller value of that
    (
        "formula",
        partial(logistic, "dead ~ arm * sex * x0 + ns(x1, df = 4) + log(cost)", where="x2 < 2"),
        "rows",
        100_000,
    ),
    ("formula", partial(ridge, "dead ~ ...", rows=2000), "columns", 300),
    ("formula, products of levels", partial(ridge, "dead ~ town * sex + town:x0", rows=200_000), "levels", 2000),
    *((loss, partial(fit, f"{y} ~ {TERMS}", loss=loss), "rows", 100_000) for loss, y in LOSSES.items()),
    *((loss, partial(fit, f"{y} ~ ...", loss=loss, l2=0.01, rows=5000), "columns", 100) for loss, y in LOSSES.items()),
    ("Cox", partial(cox, SURVIVAL + TERMS), "rows", 100_000),
    ("Cox, delayed entry, clusters", partial(cox, "Surv(entry, days, dead) ~ " + TERMS, cluster="id"), "rows", 100_000),
    ("Cox, penalised", partial(fit, SURVIVAL + "...", loss="cox", l1=0.02, rows=5000), "columns", 100),
    ("Cox, strata", partial(cox, f"{SURVIVAL}{TERMS} + strata(town)", rows=100_000), "levels", 3000),
    ("Cox, penalised levels", partial(fit, SURVIVAL + "town + x0", loss="cox", l2=0.01, rows=50_000), "levels", 500),
    ("Cox", partial(cox, SURVIVAL + TERMS, rows=50_000), "nodes", 50),
    ("clustered errors", partial(logistic, "dead ~ " + TERMS, cluster="id"), "rows", 100_000),
    ("site intercepts", partial(ridge, "dead ~ x0 + x1", site_intercepts=True, rows=50_000), "nodes", 30),
    ("path", path, "rows", 50_000),
    ("path", partial(path, rows=300), "columns", 3000),
    ("path, cross-validated", partial(path, cv=5), "rows", 20_000),
    ("Table 1", table, "rows", 100_000),
    ("Table 1", table, "columns", 19),
    ("Table 1", table, "levels", 20),
    ("Table 1, groups", partial(table, by="town"), "levels", 3),
    ("Table 1", table, "nodes", 20),
    ("plan", partial(parts, rows=5000), "count", 20),
    ("curves", curves, "rows", 100_000),
    ("curves", curves, "times", 100),
    ("weights and validation", weighted, "rows", 30_000),
    ("weights and validation", partial(weighted, rows=50_000), "nodes", 10),
    ("masks", partial(logistic, "dead ~ " + TERMS, masked=True), "rows", 100_000),
    ("masks", partial(ridge, "dead ~ town", masked=True, rows=200_000), "levels", 2000),
    ("masks, all nodes' work", partial(logistic, "dead ~ " + TERMS, masked=True), "nodes", 10),
    ("file exchange", exchange, "rows", 30_000),
    ("file exchange, all sites' work", exchange, "nodes", 3),
    ("hashing", partial(ridge, "dead ~ town", hashed={"town": 2**16}, levels=10**6), "rows", 100_000),
    ("rare levels", partial(ridge, "dead ~ town", min_frequency={"town": 20}, levels=10**5), "rows", 100_000),
    *((f"reading {suffix}", partial(read, suffix), "rows", 50_000) for suffix in ("csv", "parquet", "feather", "dta")),
    ("reading xlsx", partial(read, "xlsx"), "rows", 2000),
    *((f"reading {suffix}", partial(read, suffix, rows=500), "columns", 1000) for suffix in ("csv", "parquet")),
    ("reading csv", partial(read, "csv", rows=200_000), "levels", 3000),
    ("reading parquet", partial(read, "parquet", rows=50_000), "files", 30),
    *((f"scoring {suffix}", partial(score, suffix), "rows", 50_000) for suffix in ("csv", "parquet")),
    ("scoring parquet", partial(score, "parquet", rows=500), "columns", 1000),
    ("scoring parquet", partial(score, "parquet", rows=300_000), "levels", 3000),
]


def resident(which):
    return 1024 * int(re.search(rf"{which}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measure(at):
    """Seconds and bytes at both sizes. The first call loads the kernels."""
    warnings.simplefilter("ignore")
    _, make, size, value = CASES[at]
    make(**{size: value})()
    found = []
    for work in (make(**{size: value * times}) for times in (1, 10)):
        Path("/proc/self/clear_refs").write_text("5")  # forgets this process's peak
        before, started = resident("VmRSS"), time.process_time()
        work()
        found.append([time.process_time() - started, max(resident("VmHWM") - before, LEAST_MEMORY)])
    return np.array(found)


if __name__ == "__main__":
    print("| feature | ten times the | to | seconds | growth | MB | growth |\n" + "|---" * 7 + "|")
    for at, (name, _, size, value) in enumerate(CASES):
        if all(word in f"{name} {size}" for word in sys.argv[1:]):
            with TemporaryDirectory() as folder, ProcessPoolExecutor(1, get_context("spawn")) as pool:
                # So that freed memory leaves the process, and the peak counts all that is in use.
                os.environ.update(THINWIRE_THREADS="1", TMPDIR=folder, MALLOC_MMAP_THRESHOLD_="131072")
                small, (seconds, peak) = pool.submit(measure, at).result()
            figures = f"{seconds:.2f} | {seconds / small[0]:.1f} | {peak / 1e6:.0f} | {peak / small[1]:.1f}"
            print(f"| {name} | {size} | {10 * value:,} | {figures} |", flush=True)
