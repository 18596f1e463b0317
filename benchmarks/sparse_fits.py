"""Single logistic fits to sparse rows, beside multicore LIBLINEAR.

    python benchmarks/sparse_fits.py DATA [--only NAME ...] [--seed N]

thinwire fits 4 nodes and proves 1e-6. LIBLINEAR gets the pooled rows, already in its own format, and the loosest
tolerance that reaches 1e-6. An l1 strength is a share of the one that leaves no coefficient; an l2 strength is given as
LIBLINEAR's C. Both get THINWIRE_THREADS threads. On one thread the times are processor times, and else elapsed times.
"""

import argparse
import time
from functools import partial
from pathlib import Path

import numpy as np
from common import load, shuffled_shards
from scipy import sparse
from scipy.special import expit
from single_machine import ACCURACY, multicore_liblinear, objective
from sklearn.feature_extraction.text import TfidfTransformer

import thinwire
from thinwire._utils.jit import thread_count

REAL = ("a9a", "w8a", "mushrooms", "imdb_tfidf")
TEXTS = {  # documents, vocabulary, words in a typical document, and whether they are weighted by tf-idf
    "news": (20_000, 50_000, 100, True),
    "tweets": (200_000, 100_000, 12, False),
    "articles": (8_000, 500_000, 600, True),
}
PENALTIES = (("l1", 0.1), ("l1", 0.01), ("l2", 1.0), ("l2", 10.0))


def text(documents, vocabulary, words, is_weighted, rng, topics=20):
    """Words follow Zipf's law, and each topic has favourites of its own. One word in twenty bears on the label."""
    lengths = 1 + rng.lognormal(np.log(words), 0.6, documents).astype(int)
    rows = np.repeat(np.arange(documents, dtype=np.int32), lengths)
    ranks = (10 * (1 + vocabulary / 10) ** rng.random(len(rows)) - 10).astype(int)
    shifts = rng.integers(vocabulary // 10, size=topics)[rng.integers(topics, size=documents)]
    ranks = (ranks + shifts[rows] * (rng.random(len(rows)) < 0.3)) % vocabulary
    columns = rng.permutation(vocabulary).astype(np.int32)[ranks]
    X = sparse.csr_matrix((np.ones(len(rows)), (rows, columns)), (documents, vocabulary))
    X = sparse.csr_array(TfidfTransformer().fit_transform(X) if is_weighted else X.sign())
    X.sort_indices()
    z = X @ (rng.normal(size=vocabulary) * (rng.random(vocabulary) < 0.05))
    return X, rng.random(documents) < expit(3 * (z - z.mean()) / z.std())


def strengths(X, y, kind, size):
    largest = np.abs(X.T @ (y - y.mean())).max() / (2 * len(y))
    return {"l1": size * largest, "l2": 0.0} if kind == "l1" else {"l1": 0.0, "l2": 1 / (size * len(y))}


def best_times(works, turns=3):
    clock, times = time.process_time if thread_count() == 1 else time.perf_counter, np.empty((turns, len(works)))
    for turn, side in np.ndindex(times.shape):
        time.sleep(0.1)  # the other side's threads stop spinning
        started = clock()
        works[side]()
        times[turn, side] = clock() - started
    return times.min(axis=0)


def compare(X, y, penalty):
    """thinwire's result and time, and LIBLINEAR's time, which is infinite if it never reaches the accuracy."""
    fit = partial(thinwire.fit, shuffled_shards(X, y), loss="logistic", **penalty)
    goal, solve = fit(tol=1e-9).objective * (1 + ACCURACY), multicore_liblinear(X, y, **penalty)
    for tol in 10 ** -np.arange(1, 8, 0.5):
        if objective(X, y, *solve(tol), "logistic", **penalty) <= goal:
            return fit(), *best_times([fit, partial(solve, tol)])
    return fit(), *best_times([fit]), np.inf


def datasets(folder, seed):
    found = {name: partial(load, folder, f"{name}.svm.gz") for name in REAL}
    return found | {name: partial(text, *shape, np.random.default_rng(seed)) for name, shape in TEXTS.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", choices=[*REAL, *TEXTS])
    parser.add_argument("--seed", type=int, default=0)
    arguments, ratios = parser.parse_args(), []
    print("| data | penalty | non-zeros | rounds | thinwire | LIBLINEAR | ratio |\n" + "|---" * 7 + "|")
    for name in arguments.only or (*REAL, *TEXTS):
        X, y = datasets(arguments.data, arguments.seed)[name]()
        y = np.where(y == y.max(), 1.0, -1.0)
        for kind, size in PENALTIES:
            result, ours, theirs = compare(X, y, strengths(X, y, kind, size))
            ratios.append(ours / theirs)
            cells = [name, f"{kind}, {size:g}", np.count_nonzero(result.coef), result.rounds]
            cells += [f"{ours * 1e3:.0f} ms", f"{theirs * 1e3:.0f} ms", f"{ratios[-1]:.2f}"]
            print("|", " | ".join(map(str, cells)), "|", flush=True)
    print(f"\nMedian {np.median(ratios):.2f}, worst {max(ratios):.2f}")


if __name__ == "__main__":
    main()
