"""Time formulas beside formulaic and statsmodels: `python benchmarks/formulas.py`.

Each time is the best of five, in processor seconds, from a pandas frame to the matrix, or to a fit with its errors.
"""

import time

import formulaic
import numpy as np
import pandas as pd
import statsmodels.api as sm
import statsmodels.formula.api as smf

import thinwire
from thinwire.data import DataOptions, from_arrays, prepare

FORMULAS = {
    "main effects": "y ~ age + weight + arm + sex",
    "products": "y ~ arm * sex * age + I(age**2) + np.log(weight)",
    "splines": "y ~ bs(age, df=6) * sex + scale(weight)",
    "500 levels": "y ~ town * sex + age",
}


def people(count):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"age": rng.uniform(20, 80, count), "weight": rng.lognormal(4.3, 0.2, count)})
    for name, levels in ("arm", 4), ("sex", 2), ("town", 500):
        frame[name] = rng.choice([f"{name}_{at}" for at in range(levels)], count)
    return frame.assign(y=rng.poisson(np.exp(frame.age / 50)))


def matrix(frame, formula):
    options = DataOptions(formula=formula, reference_levels=True)
    return prepare([from_arrays(frame, None, options=options)], options, lambda reports, decide: decide(reports))


def ratio(ours, theirs):
    seconds = np.empty((6, 2))
    for turn, side in np.ndindex(seconds.shape):
        started = time.process_time()
        (ours, theirs)[side]()
        seconds[turn, side] = time.process_time() - started
    best = seconds[1:].min(axis=0)
    return f"{best[0] / best[1]:.2f} ({1000 * best[0]:.0f} ms)"


def compare(frame, name, formula):
    output = "sparse" if "town" in formula else "numpy"
    built = ratio(lambda: matrix(frame, formula), lambda: formulaic.model_matrix(formula, frame, output=output))
    fitted = output == "numpy" and ratio(
        lambda: thinwire.fit(frame, formula=formula, loss="poisson", inference=True),
        lambda: smf.glm(formula, frame, family=sm.families.Poisson()).fit().bse,
    )
    print(f"{len(frame):,} rows, {name}: matrix {built} of formulaic; fit {fitted or '-'} of statsmodels", flush=True)


if __name__ == "__main__":
    for count in 1_000, 200_000:
        for case in FORMULAS.items():
            compare(people(count), *case)
