"""One timed path for benchmarks/path_peers.py: python adelie_path.py FOLDER LOSS FOLDS TOLERANCE REPEATS."""

import os
import sys
import time
from pathlib import Path

import adelie
import numpy as np
from scipy import sparse

folder, loss, tolerance, repeats = Path(sys.argv[1]), sys.argv[2], float(sys.argv[4]), int(sys.argv[5])


def read(name, kind=np.float64):
    return np.fromfile(folder / name, kind) if (folder / name).exists() else None


shape, y, threads = read("shape").astype(int), read("y"), int(os.environ.get("THINWIRE_THREADS", os.cpu_count()))
if read("indptr") is None:
    X = read("X").reshape(shape, order="F")
else:
    X = sparse.csc_matrix((read("X"), read("indices", np.int32), read("indptr", np.int32)), shape)
    X = adelie.matrix.sparse(X, n_threads=threads)
if loss == "cox":
    family = adelie.glm.cox(np.zeros(len(y)), read("time"), y)
else:
    family = {"squared": adelie.glm.gaussian, "logistic": adelie.glm.binomial}[loss](y)
settings = {"groups": read("groups", np.int64), "lmda_path": read("alphas"), "intercept": loss != "cox"}
settings |= {"tol": tolerance, "irls_tol": tolerance, "early_exit": False, "progress_bar": False, "n_threads": threads}
best = np.full(2, np.inf)
for _ in range(repeats):
    started = np.array([time.perf_counter(), time.process_time()])
    fit = adelie.grpnet(X, family, **settings)
    best = np.minimum(best, [time.perf_counter(), time.process_time()] - started)
np.append(best, np.column_stack([fit.betas.toarray(), fit.intercepts])).tofile(folder / "out")
