"""Paths of 50 strengths on 4 nodes in one process, over the time of the faster of glmnet and adelie.

    python benchmarks/path_peers.py DATA_FOLDER --rscript RSCRIPT --adelie PYTHON [CASE ...]

glmnet comes from conda-forge (r-glmnet), and adelie from PyPI, in an environment of its own. Each peer gets thinwire's
strengths, and the loosest tolerance, in powers of ten, at which every objective is within 1e-6 of the best known.
Dense columns are standardised first. Reading is not timed. Cross-validation has 5 folds, and only glmnet is its peer.
"""

import argparse
import os
import subprocess
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from common import load, random_sparse
from scipy import sparse

import thinwire

PEERS = Path(__file__).with_name("peers")
GROUP = 5  # neighbouring columns


def generated(loss, rows, width, rng, per_row=0):
    """Dense columns share three factors. At most 50 columns matter, or 500 sparse ones."""
    if per_row:
        X = random_sparse(rows, width, per_row, rng)
    else:
        X = rng.normal(size=(rows, width)) + rng.normal(size=(rows, 3)) @ rng.normal(size=(3, width)) / 2
    used = rng.permutation(min(width, 3000))[: 500 if per_row else min(50, (2 * width + 2) // 3)]
    z = X[:, used] @ rng.normal(size=len(used))
    z = 2 * (z - z.mean()) / z.std()
    if loss == "cox":
        times = rng.exponential(np.exp(-z / 2))
        return X, np.column_stack([np.minimum(times, ends := rng.exponential(2, rows)), times < ends])
    return X, z + rng.normal(size=rows) if loss == "squared" else 1.0 * (z + rng.logistic(size=rows) > 0)


def real(folder, name, is_dense=False):
    X, y = load(folder, name)
    return X.toarray() if is_dense else X, 1.0 * (y > 0)


def cases(folder, rng):
    """By name: the loss, a function that makes the rows, and the kinds of path."""
    every = ("lasso", "cv", "groups")
    return {
        "a9a": ("logistic", lambda: real(folder, "a9a.svm.gz"), every),
        "dense": ("logistic", lambda: generated("logistic", 13_000, 216, rng), every),
        "text": ("logistic", lambda: real(folder, "imdb_tfidf.svm.gz"), every[:2]),
        "colon-cancer": ("logistic", lambda: real(folder, "colon-cancer.svm.gz", True), every),
        "w8a": ("logistic", lambda: real(folder, "w8a.svm.gz"), every[:1]),
        "madelon": ("logistic", lambda: real(folder, "madelon.svm.gz", True), every[:1]),
        "narrow": ("squared", lambda: generated("squared", 46_000, 9, rng), every[:2]),
        "tall": ("squared", lambda: generated("squared", 100_000, 100, rng), every),
        "wide": ("squared", lambda: generated("squared", 1_000, 10_000, rng), every),
        "cox": ("cox", lambda: generated("cox", 20_000, 50, rng), every[:2]),
    }


def objectives(loss, X, y, alphas, lines, is_grouped):
    """`lines` has the coefficients and the intercept at each strength."""
    z, w = X @ lines[:, :-1].T + lines[:, -1], lines[:, :-1]
    if loss == "cox":  # the times have no ties, and descend
        losses = (np.logaddexp.accumulate(z) - z) * y[:, 1:]
    else:
        losses = (z - y[:, None]) ** 2 / 2 if loss == "squared" else np.logaddexp(0, z) - y[:, None] * z
    starts = np.arange(0, w.shape[1], GROUP if is_grouped else 1)
    sizes = np.diff(starts, append=w.shape[1])
    return losses.mean(axis=0) + alphas * np.sqrt(sizes * np.add.reduceat(w**2, starts, axis=1)).sum(axis=1)


def own_job(loss, X, y, kind):
    """One baseline hazard for all rows needs them on one node."""
    settings = {"loss": loss, "cv": 5 if kind == "cv" else None}
    if kind == "groups":
        settings |= {"group": True, "groups": np.arange(X.shape[1]) // GROUP}
    if loss == "cox":
        frame = pd.DataFrame(X).add_prefix("x").assign(time=y[:, 0], event=y[:, 1])
        return lambda: thinwire.path(frame, formula="Surv(time, event) ~ .", **settings)
    nodes = [(X[part], y[part]) for part in np.array_split(np.random.default_rng(0).permutation(len(y)), 4)]
    return lambda: thinwire.path(nodes, **settings)


def timed(job, repeats):
    """The least wall and processor time, and the result."""
    best = np.full(2, np.inf)
    for _ in range(repeats):
        started, result = np.array([time.perf_counter(), time.process_time()]), job()
        best = np.minimum(best, [time.perf_counter(), time.process_time()] - started)
    return best, result


def write(folder, X, y, alphas, is_grouped):
    parts = {"shape": np.array(X.shape, float), "alphas": alphas, "y": y}
    if sparse.issparse(X):
        X = X.tocsc()
        parts |= {"X": X.data, "indices": X.indices.astype(np.int32), "indptr": X.indptr.astype(np.int32)}
    else:
        parts["X"] = X.T
    if y.ndim > 1:
        parts |= {"time": y[:, 0], "y": y[:, 1]}
    if is_grouped:
        parts["groups"] = np.arange(0, X.shape[1], GROUP)
    for name, values in parts.items():
        values.tofile(folder / name)


def peer_time(command, folder, loss, folds, is_exact, repeats):
    """At the loosest tolerance that `is_exact`; infinite if there is none."""
    for tolerance in 10.0 ** -np.arange(5, 15):
        subprocess.run([*command, folder, loss, "0", str(tolerance), "1"], check=True, capture_output=True)
        if is_exact(np.fromfile(folder / "out")[2:]):
            subprocess.run([*command, folder, loss, str(folds), str(tolerance), str(repeats)], check=True)
            return np.fromfile(folder / "out")[:2]
    return np.full(2, np.inf)


def compare(loss, X, y, kind, options):
    (own, result), is_grouped = timed(own_job(loss, X, y, kind), options.repeats + 1), kind == "groups"
    assert result.converged
    lines, peers = np.column_stack([result.coefs, result.intercepts]), {}
    best = objectives(loss, X, y, result.alphas, lines, is_grouped)

    def is_exact(found):
        if found.size != lines.size:
            return False
        return (
            objectives(loss, X, y, result.alphas, found.reshape(lines.shape), is_grouped) <= best * (1 + 1e-6)
        ).all()

    with TemporaryDirectory() as name:
        write(folder := Path(name), X, y, result.alphas, is_grouped)
        commands = {
            "glmnet": [options.rscript, PEERS / "glmnet_path.R"],
            "adelie": [options.adelie, PEERS / "adelie_path.py"],
        }
        for peer, command in commands.items():
            if command[0] and kind != {"glmnet": "groups", "adelie": "cv"}[peer]:
                peers[peer] = peer_time(command, folder, loss, 5 * (kind == "cv"), is_exact, options.repeats)
    clock = int(options.processor_time)
    return own[clock], {peer: times[clock] for peer, times in peers.items()}, result


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("cases", nargs="*")
    parser.add_argument("--rscript")
    parser.add_argument("--adelie")
    parser.add_argument("--kinds", nargs="+", default=["lasso", "cv", "groups"])
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--processor-time", action="store_true", help="for a busy machine, with THINWIRE_THREADS=1")
    options = parser.parse_intermixed_args()
    print(f"{os.environ.get('THINWIRE_THREADS', os.cpu_count())} threads\n")
    print("| data | path | rounds | thinwire, s | peers, s | ratio |\n|---|---|---|---|---|---|")
    for name in options.cases or cases(None, None):
        loss, make, kinds = cases(options.data, np.random.default_rng(options.seed))[name]
        X, y = make()
        X = X if sparse.issparse(X) else (X - X.mean(axis=0)) / X.std(axis=0)
        X, y = (X[order := np.argsort(-y[:, 0])], y[order]) if loss == "cox" else (X, y)
        for kind in (kind for kind in kinds if kind in options.kinds):
            own, peers, result = compare(loss, X, y, kind, options)
            listed = ", ".join(f"{peer} {seconds:.3f}" for peer, seconds in peers.items())
            cells = f"{name}, {X.shape[0]:,} x {X.shape[1]:,}", kind, result.rounds, f"{own:.3f}", listed
            print(f"| {' | '.join(map(str, cells))} | {own / min(peers.values(), default=np.nan):.2f} |", flush=True)


if __name__ == "__main__":
    main()
