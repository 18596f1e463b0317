"""What each heuristic of the default method buys: switch it off, and fit the same problems again.

    python benchmarks/ablation.py [DATA_FOLDER] [--seeds N ...] [--only NAME ...] [--details]

The folder holds the real data sets named below; without it only generated problems are fitted. A heuristic is switched
off by giving its constants a neutral value or, if it has none, by replacing its function. Each row has the number of
fits that changed; the geometric mean over them of the ratio of rounds, and of bytes, to those of the defaults; the
largest ratio of rounds; and the fits that no longer converge within `MAX_ROUNDS`. A heuristic that only saves time also
gets the ratio of processor time, over all its problems. A seed takes about three minutes on one thread.
"""

import os

os.environ["THINWIRE_THREADS"] = "1"

import argparse
import re
import time
import warnings
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
from common import load, random_sparse
from scipy.special import expit

import thinwire
from thinwire.methods.auto.tuning import TUNING

MAX_ROUNDS = 1000
LOSSES = ["squared", "logistic", "poisson", "multinomial", "huber", "squared-hinge", "hinge", "quantile:0.3"]
LAYOUTS = ["shuffled", "no rows", "sorted", "small coordinator", "shuffled", "unlike rows", "16 nodes"]


def neutral(**constants):
    return patch.dict(vars(TUNING), constants)


def replaced(name, function):
    return patch(f"thinwire.methods.auto.{name}", function)


# The problems that a heuristic can touch, as patterns of their names.
ORDINARY = "^(?!.*(ball|, hinge|quantile|large|imdb|sparse|wide|polynomial|square, (multi|poisson)))"
SPARSITY = "^(?!.*(, hinge|quantile|large|polynomial|wide, [^lp])).*(l1|groups|path)"
WIDE_L2 = "(square|wide|colon-cancer|madelon|large ridge|factors),.*l2"
HEURISTICS = {
    "dense block": (ORDINARY, neutral(block_credit=-np.inf)),
    "shrinking it to the pooled diagonal": (ORDINARY + "|^sparse, [sl]", neutral(prior_rows=0.01, prior_size=0)),
    "covering what earlier steps moved": ("path|a9a|rare.*l1", neutral(block_surplus=0)),
    "block on the commonest columns": ("^(sparse|imdb).*l2", neutral(partial_block=0)),
    "leading directions": (WIDE_L2 + "|square,.*l1", neutral(dense_share=np.inf)),
    "more than 16 of them": ("factors", neutral(direction_counts=(16,))),
    "following the mean curvature": (ORDINARY + "|wide.*l2", neutral(curvature_prior=np.inf)),
    "trust after flat steps": (ORDINARY, neutral(max_trust=1)),
    "diagonal as a multiple of the ridge": (WIDE_L2, neutral(rank_share=np.inf)),
    "scaling to the newest pair": ("functions|(l1|groups), no", replaced("hessian_model.secant_scale", lambda *_: 1.0)),
    "conjugate pairs": (ORDINARY + "|wide.*l2", neutral(conjugacy=(0.0, 0.0))),
    "pairs from rejected steps": (ORDINARY, neutral(informative_rise=-np.inf)),
    "inactive coordinates in early pairs": (SPARSITY, neutral(fine_ratio=0)),
    "centring the classes": ("multinomial, (l2|none)", replaced("subproblem.Subproblem.centred", lambda _, v: v)),
    "limiting moves of rare columns": ("(rare|w8a|a.a|tall|unscaled).*(logi|poisson|multi)", neutral(move_passes=0)),
    "rescue by Newton's method": ("polynomial", neutral(rescue_steps=np.inf)),
    "accepting by the curvature ratio": ("tolerance", neutral(visible_decrease=0)),
    "refining the gradient after rejections": (ORDINARY, neutral(rejections_to_refine=np.inf)),
    "coarse inactive gradients": (SPARSITY, neutral(inactive_error=1e-9)),
    "hysteresis of the active set": ("path|w8a|a.a.*l1", neutral(hysteresis=1)),
    "limit on entering coordinates": ("(large|imdb|colon).*l1", neutral(entering=(10**9, 0))),
    "precision from the rate of progress": (ORDINARY, neutral(best_rate=1)),
    "limits on its change": (ORDINARY, neutral(precision_change=(0, np.inf))),
    "finer rounding for wide ridge": (WIDE_L2, neutral(careful_multiple=np.inf)),
    "measuring the rounding loss": ("ball", neutral(grid_slack=np.inf)),
    "finer first gradients on a path": ("path", neutral(restart_precision=np.inf)),
    "one-round certificate": (ORDINARY, neutral(one_round_error=0)),
    "waiting after a failed check": ("functions|polynomial|singular", neutral(recheck=(np.inf, 0))),
    "growing the penalty parameter": ("a1a, hinge|abalone, q|tall, hinge", neutral(growth=(0, 1), late_growth=(0, 1))),
    "Newton steps in the subproblem": ("polynomial, l1|collinear.*(l1|l2|path)", neutral(max_factored=0)),
    "time: descent by groups": ("(tall|collinear|rare).*groups", neutral(group_sweeps=(0, 0))),
    "time: active submatrix": ("large lasso", neutral(submatrix_share=0)),
    "time: keeping a block": ("large tall|a9a|w8a", neutral(block_drift=-1)),
    "time: sampling rows for it": ("large tall", neutral(block_sample=(0, 10**9))),
    "time: its budget": ("sparse, multinomial|large sparse", neutral(block_credit=np.inf)),
    "time: weighing a one-round certificate": ("large sparse", neutral(steps_saved=np.inf)),
}


def columns(kind, rng):
    normal = rng.standard_normal
    if kind == "sparse":
        return random_sparse(3000, 2500, 15, rng)
    if kind == "rare levels":
        return 1.0 * (rng.random((2000, 60)) < np.geomspace(0.5, 0.003, 60))
    if kind == "unscaled":
        return np.exp(normal((1000, 12)) * rng.uniform(0.2, 1.5, 12) + normal((1000, 1)) / 2 + 2 * normal(12))
    if kind == "collinear":
        return normal((800, 40)).cumsum(axis=1) + 3 * normal((800, 1))
    rows, width = {"tall": (3000, 25), "square": (500, 320), "wide": (100, 800)}[kind]
    return normal((rows, width)) + normal((rows, 3)) @ normal((3, width)) * 0.7


def targets(X, loss, rng):
    deviations = X.std(axis=0) if isinstance(X, np.ndarray) else np.ones(X.shape[1])
    z = X @ (rng.standard_normal(X.shape[1]) * (rng.random(X.shape[1]) < 20 / X.shape[1]) / deviations.clip(1e-3))
    z = (z - z.mean()) / z.std()
    noisy = rng.uniform(1, 4) * z + rng.logistic(size=len(z))
    if loss == "poisson":
        return 1.0 * rng.poisson(np.exp(z.clip(-4, 4) + rng.uniform(-1, 1)))
    if loss == "multinomial":
        return np.digitize(noisy, np.quantile(noisy, [0.2, 0.5, 0.8]))
    return np.sign(noisy - 1) if loss in ("logistic", "hinge", "squared-hinge") else noisy


def split(X, y, layout, rng):
    key = {"sorted": y, "unlike rows": X @ np.ones(X.shape[1])}.get(layout, rng.random(len(y)))
    cuts = {"no rows": [0, 0.3, 0.6], "small coordinator": [0.04, 0.3, 0.6], "16 nodes": np.arange(1, 16) / 16}
    edges = (np.array(cuts.get(layout, [0.25, 0.5, 0.75])) * len(y)).astype(int)
    return [(X[part], y[part]) for part in np.split(np.argsort(key, kind="stable"), edges)]


def penalty(name, X, y, rng):
    """Its strength is a share of the one that would leave a least-squares fit at zero."""
    strength = np.abs((y - y.mean()) / y.std() @ X).max() / len(y) * 10 ** rng.uniform(-1.7, -0.9)
    strength /= 10 if X.shape[1] < 100 else 1
    return {
        "l1": {"l1": strength},
        "l2": {"l2": strength / 3},
        "groups": {"group_l1": strength, "groups": np.arange(X.shape[1]) // 4},
        "bounds": {"l2": strength, "lower": -0.05, "upper": 0.3},
        "ball": {"l1_ball": 1.5},
        "none": {},
    }[name]


def generated(seed):
    """Every kind of columns with every loss; the penalties and the layouts take turns."""
    rng = np.random.default_rng(seed)
    for i, kind in enumerate(["tall", "unscaled", "collinear", "rare levels", "square", "wide", "sparse"]):
        is_large = i > 3
        names = ["l1", "l2", "groups", "l2", "l1"] if is_large else ["l1", "none", "l2", "groups", "bounds", "ball"]
        for j, loss in enumerate(LOSSES[:6] + LOSSES[:3] + LOSSES[6:] * (not is_large)):
            X, name, layout = columns(kind, rng), names[(i + j + seed) % len(names)], rng.choice(LAYOUTS)
            name, y = "l2" if name == "ball" and loss in LOSSES[6:] else name, targets(X, loss, rng)
            fit = partial(thinwire.fit, split(X, y, layout, rng), loss=loss, **penalty(name, X, y, rng))
            yield f"{kind}, {loss}, {name}, {layout}", fit
        if kind in ("tall", "collinear", "wide"):
            data = split(X, targets(X, LOSSES[i % 2], rng), "shuffled", rng)
            yield f"{kind}, path", partial(thinwire.path, data, loss=LOSSES[i % 2], alphas=20, eps=0.03)


def special(seed):
    """Problems at the edges: large, nearly singular, or known only by their functions."""
    rng = np.random.default_rng([seed, 1])
    normal = rng.standard_normal

    def fit(X, loss, layout="shuffled", **settings):
        return partial(thinwire.fit, split(X, targets(X, loss, rng), layout, rng), loss=loss, **settings)

    yield "large lasso, l1", fit(normal((800, 8000)), "squared", l1=0.05)
    yield "large ridge, l2", fit(normal((300, 2000)) + normal((300, 1)), "squared", l2=0.05)
    yield "large tall, l2", fit(normal((80_000, 150)), "logistic", l2=1e-5)
    yield "large sparse, l2", fit(random_sparse(20_000, 1900, 10, rng), "logistic", l2=1e-3)
    yield "factors, l2", fit(normal((1200, 600)) + normal((1200, 40)) @ normal((40, 600)) / 2, "squared", l2=0.01)
    yield "tall, multinomial, l2", fit(columns("tall", rng), "multinomial", l2=1e-5)
    yield "tall, tolerance 1e-12", fit(columns("tall", rng), "logistic", l1=1e-3, tol=1e-12)
    X = np.hstack([rng.uniform(1, 2, (600, 1)) ** np.arange(1, 9) for _ in range(4)])
    yield "polynomial, l2", fit(X, "squared", "no rows", l2=1e-7)
    yield "polynomial, l1", fit(X, "squared", l1=1e-4)
    X = normal((300, 8)) * np.geomspace(1, 1e-6, 8) @ np.linalg.qr(normal((8, 8)))[0]
    yield "nearly singular, signs", fit(X, "squared", "no rows", lower=-1e30)
    X = normal((600, 10)) * np.geomspace(1, 0.03, 10)
    signed = X * targets(X, "logistic", rng)[:, None]
    functions = [
        thinwire.LocalFunction(lambda x, A=A: np.logaddexp(0, -A @ x).sum(), lambda x, A=A: -expit(-A @ x) @ A)
        for A in np.split(signed, 2)
    ]
    yield "functions", partial(thinwire.minimize, functions, np.zeros(10))


def real(folder, seed):
    rng = np.random.default_rng(seed)
    cases = {
        "a9a": [("logistic", 1e-3, 0, "shuffled"), ("logistic", 0, 1e-4, "shuffled"), ("squared", 1e-3, 0, "sorted")],
        "a1a": [("hinge", 0, 1e-2, "shuffled"), ("logistic", 1e-3, 0, "no rows")],
        "w8a": [("logistic", 1e-4, 0, "shuffled")],
        "mushrooms": [("logistic", 1e-3, 1e-3, "sorted"), ("hinge", 0, 1e-3, "shuffled")],
        "imdb_tfidf": [("logistic", 5e-5, 0, "shuffled"), ("logistic", 0, 1e-4, "shuffled")],
        "colon-cancer": [("logistic", 0.02, 0, "shuffled"), ("logistic", 0, 0.01, "shuffled")],
        "madelon": [("logistic", 0.1, 0, "shuffled"), ("logistic", 0, 1.0, "unlike rows")],
        "cadata": [("squared", 0, 0, "unlike rows"), ("huber:50000", 10.0, 0, "shuffled")],
        "abalone": [("quantile:0.5", 1e-3, 0, "shuffled"), ("poisson", 0, 1e-4, "sorted")],
        "randhie": [("poisson", 0, 0, "shuffled"), ("poisson", 1e-2, 0, "no rows")],
    }
    tables = {"cadata": "median_house_value", "abalone": "rings", "randhie": "mdvis"}
    for name, models in cases.items():
        if name in tables:
            table = pd.get_dummies(pd.read_csv(folder / f"{name}.csv"), drop_first=True).astype(float)
            y, X = table.pop(tables[name]).to_numpy(), table.to_numpy()
        else:
            X, y = load(folder, f"{name}.svm.gz")
            X = X.toarray() if X.nnz > 0.5 * np.prod(X.shape) else X
        for loss, l1, l2, layout in models:
            fit = partial(thinwire.fit, split(X, y, layout, rng), loss=loss, l1=l1, l2=l2)
            yield f"{name}, {loss}, {'l1' if l1 else 'l2' if l2 else 'none'}, {layout}", fit


def measure(fit):
    """Rounds, bytes, seconds, and whether it converged."""
    started = time.process_time()
    result = fit(max_rounds=MAX_ROUNDS, prefer="bytes")
    return result.rounds, result.bytes_per_link, time.process_time() - started, result.converged


def ablate(name, problems, details):
    pattern, switch = HEURISTICS[name]
    chosen, repeats = [problem for problem in problems if re.search(pattern, problem)], 1 + name.startswith("time")
    default, switched = [], []
    for problem in chosen:
        fit, known = problems[problem]
        with switch:
            switched.append(min(measure(fit) for _ in range(repeats)))
        default.append(min(measure(fit) for _ in range(repeats)) if repeats > 1 else known)
    default, switched = np.array(default, float), np.array(switched, float)
    ratios, changed = switched[:, :3] / default[:, :3], (default[:, :2] != switched[:, :2]).any(axis=1) | (repeats > 1)
    means = np.exp(np.log(ratios[changed]).mean(axis=0)) if changed.any() else np.ones(3)
    failures = np.count_nonzero(default[:, 3] > switched[:, 3])
    cells = [name, changed.sum(), *(f"{value:.2f}" for value in (*means, ratios[:, 0].max())), failures]
    cells[4] *= repeats > 1  # the other rows' defaults were timed minutes ago
    print("|", " | ".join(map(str, cells)), "|", flush=True)
    for at in np.argsort(-np.abs(np.log(ratios[:, 2 * (repeats > 1)])))[: 3 * details]:
        print(f"    {chosen[at]}: {default[at, 0]:.0f} rounds; ratios {ratios[at].round(2)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--only", nargs="+", choices=HEURISTICS, metavar="NAME")
    parser.add_argument("--details", action="store_true", help="show the problems that change most")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    fits = {}
    for seed in options.seeds:
        found = [*generated(seed), *special(seed), *(real(options.folder, seed) if options.folder else [])]
        fits |= {f"{name}, seed {seed}": fit for name, fit in found}
    problems = {name: (fit, measure(fit)) for name, fit in fits.items()}
    print(f"{len(problems)} problems; not converged: {[name for name, (_, known) in problems.items() if not known[3]]}")
    print("| switched off | fits | rounds | bytes | time | most rounds | failures |\n" + "|---" * 7 + "|")
    for name in options.only or HEURISTICS:
        ablate(name, problems, options.details)


if __name__ == "__main__":
    main()
