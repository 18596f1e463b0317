"""Rounds, bytes and time of the default method, against Spark MLlib, dask-glm and the single-machine solvers.

python benchmarks/headline.py DATA_FOLDER [--only traffic|time] [--plot FILE.png]

The folder holds the LIBSVM files named below. Needs the `bench` extra, and Java for Spark.
"""

import argparse
import sys
from pathlib import Path

import cluster_peers
import numpy as np
from common import load, shuffled_shards
from single_machine import ACCURACY, race

import thinwire
from thinwire._utils.text import byte_size

CASES = {
    "a9a-l1": ("a9a.svm.gz", 9.476478e-4, 0.0),
    "a9a-l2": ("a9a.svm.gz", 0.0, 1e-4),
    "w8a-l1": ("w8a.svm.gz", 1e-4, 0.0),
    "imdb-l1": ("imdb_tfidf.svm.gz", 5e-5, 0.0),
    "imdb-l2": ("imdb_tfidf.svm.gz", 0.0, 1e-4),
}
PLOTTED = ("a9a-l1", "imdb-l1")


def first_within(curve, goal):
    return next(((rounds, size) for rounds, size, value in curve if value <= goal), (np.inf, np.inf))


def peer_curves(shards, l1, l2, goal, stops):
    curves = {"Spark MLlib": cluster_peers.spark(shards, l1, l2, goal, stops)}
    if not l1:
        curves["dask-glm L-BFGS"] = cluster_peers.dask_glm(shards, l1, l2, goal, 1000)
    limit, runs = min(400, *(first_within(curve, goal)[0] for curve in curves.values())), []
    rhos = [10, 3, 30, 1, 0.3, 100]
    if shards[0][0].shape[1] > 10_000:  # its rounds are then so slow that a short trial has to choose
        rhos = [min(rhos, key=lambda rho: cluster_peers.dask_glm(shards, l1, l2, goal, 5, rho)[-1][2])]
    for rho in rhos:  # a run that is slower than the best peer so far is cut short
        runs.append(cluster_peers.dask_glm(shards, l1, l2, goal, limit, rho))
        limit = min(limit, first_within(runs[-1], goal)[0])
    return curves | {"dask-glm ADMM, tuned": min(runs, key=lambda run: (first_within(run, goal), run[-1][2]))}


def traffic_row(name, curves, goal, result):
    reached = {peer: first_within(curve, goal) for peer, curve in curves.items()}
    rounds, size = reached.pop("thinwire")
    quickest, lightest = (min(reached, key=lambda peer, at=at: reached[peer][at]) for at in (0, 1))
    cells = [name, f"{rounds} / {byte_size(size)}", f"{result.rounds} / {byte_size(result.bytes_per_link)}"]
    cells += [f"{reached[quickest][0]} ({quickest})", f"{byte_size(reached[lightest][1])} ({lightest})"]
    return f"| {' | '.join(cells)} | {rounds / reached[quickest][0]:.2f} | {reached[lightest][1] / size:.0f}x |"


def plot(panels, path):
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(1, len(panels), figsize=(9, 3.4), sharey=True, layout="constrained")
    for axis, (name, (curves, optimum)) in zip(axes, panels.items(), strict=True):
        for label, curve in curves.items():
            _, sizes, values = np.transpose(curve)
            axis.loglog(sizes, (1 - optimum / np.minimum.accumulate(values)).clip(1e-12), ".-", label=label)
        axis.axhline(ACCURACY, color="grey", linewidth=0.8, linestyle=":")
        axis.set(title=name, xlabel="bytes per link", ylim=(1e-8, 1.5))
    axes[0].set_ylabel("(F - F*) / F")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", choices=["traffic", "time"])
    parser.add_argument("--plot", type=Path)
    options, panels = parser.parse_args(), {}
    traffic = ["| case | thinwire: rounds / bytes | certified | peers: rounds | peers: bytes | rounds | fewer bytes |"]
    traffic.append("|---" * 7 + "|")
    times = ["| case | thinwire, certified | fastest solver | its time | ratio |", "|---" * 5 + "|"]
    for name, (file, l1, l2) in CASES.items():
        X, y = load(options.folder, file)
        y, model = np.where(y > 0, 1.0, -1.0), {"loss": "logistic", "l1": l1, "l2": l2}
        shards = shuffled_shards(X, y)
        optimum = thinwire.fit(shards, tol=1e-10, **model).objective
        if options.only != "traffic":
            ours, peer, theirs = race(lambda s=shards, m=model: thinwire.fit(s, **m), X, y, optimum, **model)
            times.append(f"| {name} | {ours * 1e3:.0f} ms | {peer} | {theirs * 1e3:.0f} ms | {ours / theirs:.2f} |")
        if options.only != "time":
            result, goal = thinwire.fit(shards, **model), optimum / (1 - ACCURACY)
            curves = {"thinwire": [(h["round"], h["bytes_per_link"], h["objective"]) for h in result.history]}
            curves |= peer_curves(shards, l1, l2, goal, 6 if options.plot and name in PLOTTED else 1)
            traffic.append(traffic_row(name, curves, goal, result))
            print(traffic[-1], file=sys.stderr, flush=True)
            panels[name] = curves, optimum
    print("\n\n".join("\n".join(table) for table in (traffic, times) if len(table) > 2))
    if options.plot and panels:
        plot({name: panels[name] for name in PLOTTED}, options.plot)


if __name__ == "__main__":
    main()
