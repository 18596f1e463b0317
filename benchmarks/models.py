"""The default method on 4 in-process nodes against the fastest single-machine solver, by loss, penalty and shape.

python benchmarks/models.py [--seed S] [--scale F] [--only WORD]

The data is generated; a new seed or scale gives new shapes, densities and scalings. Needs the `bench` extra.
"""

import argparse

import numpy as np
from common import random_sparse, shuffled_shards
from single_machine import race

import thinwire

MODELS = [
    *((loss, penalty) for loss in ("squared", "logistic", "poisson", "multinomial") for penalty in ("l1", "l2")),
    ("logistic", "elastic"),
    ("squared", "nonnegative"),
    ("squared", "groups"),
    ("huber", "l1"),
    ("squared-hinge", "l2"),
    ("hinge", "l2"),
]
SMALL_ONLY = [("quantile", "l1"), ("squared", "l1_ball"), ("squared", "l2_ball"), ("squared", "simplex")]


def shapes(rng, scale):
    def size(typical):
        return int(typical * rng.uniform(0.8, 1.25))

    def correlated(rows, width):
        return rng.normal(size=(rows, width)) + rng.normal(size=(rows, 5)) @ rng.normal(size=(5, width)) / 2

    yield "small", correlated(size(3000), size(30))
    yield "tall", correlated(size(100_000 * scale), size(100))
    X = correlated(size(50_000 * scale), size(40))
    yield "unscaled", (X + rng.uniform(0, 5, X.shape[1])) * 10 ** rng.uniform(-1, 2, X.shape[1])
    yield "wide", correlated(size(1000 * scale), size(4000))
    yield "sparse", random_sparse(size(100_000 * scale), size(50_000), size(30), rng)


def target(X, loss, rng):
    deviations = np.sqrt(np.ravel((X * X).mean(axis=0) - X.mean(axis=0) ** 2))
    outputs, dense = 5 if loss == "multinomial" else 1, isinstance(X, np.ndarray)
    w = rng.normal(size=(X.shape[1], outputs)) * (rng.random((X.shape[1], 1)) < max(0.02, 15 / X.shape[1]))
    z = X @ (w / deviations[:, None] if dense else w)
    z = 1.5 * (z - z.mean(axis=0)) / z.std(axis=0)
    if loss == "multinomial":
        return (z + rng.gumbel(size=z.shape)).argmax(axis=1).astype(float)
    if loss == "poisson":
        return rng.poisson(np.exp(z[:, 0].clip(max=6) / 3)).astype(float)
    noisy = z[:, 0] + rng.logistic(size=len(z))
    return np.sign(noisy) if loss in ("logistic", "hinge", "squared-hinge") else noisy


def settings_for(X, y, loss, penalty):
    """l1 is a share of the largest useful value; l2 is scikit-learn's default, C = 1, or more on wide data."""
    signal = (y == 0) * 1.0 if loss == "multinomial" else y / 2 if loss == "logistic" else y
    largest = np.abs(X.T @ (signal - signal.mean())).max() / len(y)
    wide = X.shape[1] > X.shape[0] / 4
    l1, l2 = largest * (0.05 if wide else 0.01), (100 if wide and isinstance(X, np.ndarray) else 1) / len(y)
    choices = {
        "l1": {"l1": l1},
        "l2": {"l2": l2},
        "elastic": {"l1": l1, "l2": l2},
        "nonnegative": {"l1": l1, "nonnegative": True},
        "groups": {"group_l1": l1 / 2, "groups": np.arange(X.shape[1]) // 5},
    }
    # liblinear penalises its intercept, so those comparisons have none.
    return {"loss": loss, "intercept": "hinge" not in loss, **choices.get(penalty, {penalty: 1.0})}


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--only", default="")
    parser.add_argument("--patience", type=float, default=10.0, help="seconds after which a peer's tuning stops")
    options, ratios = parser.parse_args(), []
    print("| data | model | rounds | seconds | fastest peer | time / peer's |\n|---|---|---|---|---|---|")
    for shape, X in shapes(np.random.default_rng(options.seed), options.scale):
        for loss, penalty in MODELS + SMALL_ONLY * (shape == "small"):
            if options.only not in f"{shape} {loss} {penalty}":
                continue
            y = target(X, loss, np.random.default_rng(options.seed))
            model, shards = settings_for(X, y, loss, penalty), shuffled_shards(X, y)
            result = thinwire.fit(shards, **model)
            ours, peer, theirs = race(
                lambda s=shards, m=model: thinwire.fit(s, **m), X, y, result.objective, options.patience, **model
            )
            ratios += [ours / theirs] if peer else []
            versus = f"{peer} | {ratios[-1]:.2f}" if peer else "none reached 1e-6 | "
            rounds = f"{result.rounds}{'' if result.converged else ', not converged'}"
            print(
                f"| {shape} {X.shape[0]:,} x {X.shape[1]:,} | {loss}, {penalty} | {rounds} | {ours:.3f} | {versus} |",
                flush=True,
            )
    slower = sum(ratio > 1 for ratio in ratios)
    print(f"\nmedian {np.median(ratios):.2f}; slower than the peer in {slower} of {len(ratios)}")


if __name__ == "__main__":
    main()
