"""Single fits of the Gamma, Tweedie, negative binomial and binomial losses on 4 nodes, over the time of their peers.

    THINWIRE_THREADS=1 OMP_NUM_THREADS=1 python benchmarks/families.py

The peers fit the pooled rows: scikit-learn with each of its solvers, glum if it is installed, and statsmodels.
One counts only if it comes within 1e-6 of thinwire's objective. Times are the least processor time of a few runs.
"""

import importlib.util
import time
import warnings

import numpy as np
import statsmodels.api as sm
from common import shuffled_shards
from sklearn.linear_model import TweedieRegressor

import thinwire

SHAPES = (2_000, 10), (100_000, 30)
FAMILIES = {  # by loss: statsmodels' family, glum's, and the Tweedie power
    "gamma": (sm.families.Gamma(sm.families.links.Log()), "gamma", 2),
    "tweedie:1.5": (sm.families.Tweedie(var_power=1.5), "tweedie (1.5)", 1.5),
    "negative-binomial:2": (sm.families.NegativeBinomial(alpha=0.5), "negative.binomial (0.5)", None),
    "binomial": (sm.families.Binomial(), "binomial", None),
    "negative-binomial": (None, None, None),
}


def targets(loss, z, rng):
    if loss == "binomial":
        return rng.binomial(5, 1 / (1 + np.exp(-z))) / 5
    if loss.startswith("tweedie"):
        return rng.gamma(2.0 * rng.poisson(np.exp(z)))
    amounts = rng.gamma(2, np.exp(z))
    return amounts if loss == "gamma" else 1.0 * rng.poisson(amounts)


def peers(loss, X, y):
    """By name, a function that gives the intercept and the coefficients."""
    (family, name, power), design = FAMILIES[loss], sm.add_constant(X)

    def line(model):
        return lambda: np.append(model.fit(X, y).intercept_, model.coef_)

    if family is None:
        return {"statsmodels": lambda: sm.NegativeBinomial(y, design).fit(disp=0, maxiter=500).params[:-1]}
    found = {"statsmodels": lambda: sm.GLM(y, design, family).fit().params}
    for solver in ("lbfgs", "newton-cholesky") if power else ():
        found[f"scikit-learn {solver}"] = line(TweedieRegressor(power=power, alpha=0, solver=solver))
    if importlib.util.find_spec("glum"):
        from glum import GeneralizedLinearRegressor

        found["glum"] = line(GeneralizedLinearRegressor(family=name, alpha=0))
    return found


def least_time(work, repeats):
    times = []
    for _ in range(repeats):
        started, found = time.process_time(), work()
        times.append(time.process_time() - started)
    return min(times), found


def compare(loss, rows, width):
    rng, repeats = np.random.default_rng(0), 2 if rows > 10_000 else 7
    X = rng.normal(size=(rows, width)) + rng.normal(size=(rows, 3)) @ rng.normal(size=(3, width)) / 2
    y = targets(loss, X @ rng.normal(size=width) / (2 * width**0.5), rng)
    shards = shuffled_shards(X, y)
    own, result = least_time(lambda: thinwire.fit(shards, loss=loss), repeats + 1)
    family, times = FAMILIES[loss][0] or sm.families.NegativeBinomial(alpha=1 / result.theta), {}
    for name, work in peers(loss, X, y).items():
        seconds, line = least_time(work, repeats)
        if family.deviance(y, family.link.inverse(X @ line[1:] + line[0])) / (2 * rows) <= result.objective * (
            1 + 1e-6
        ):
            times[name] = seconds
    fastest = min(times, key=times.get)
    return f"{result.rounds} | {1000 * own:.1f} | {fastest}, {1000 * times[fastest]:.1f} | {own / times[fastest]:.2f}"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print("| loss | rows x columns | rounds | thinwire, ms | fastest peer, ms | ratio |\n|---|---|---|---|---|---|")
    for shape in SHAPES:
        for loss in FAMILIES:
            print(f"| `{loss}` | {shape[0]:,} x {shape[1]} | {compare(loss, *shape)} |", flush=True)
