"""Made-up patients for the tests of studies."""

import numpy as np
import pandas as pd
from scipy.special import expit

import thinwire


def cohort(rows=600, seed=0):
    rng = np.random.default_rng(seed)
    age, stage = rng.integers(20, 90, rows), rng.choice(["I", "II", "III"], rows, p=[0.5, 0.3, 0.2])
    marker = rng.lognormal(0, 1.5, rows)
    treated = rng.random(rows) < expit((age - 55) / 25 + 0.5 * (stage == "III"))
    risk = (age - 55) / 30 - 0.5 * treated + 0.4 * (stage != "I")
    time, censored = rng.exponential(10 * np.exp(-risk)), rng.uniform(0, 30, rows)
    columns = {"age": age, "stage": stage, "marker": marker, "arm": np.where(treated, "treated", "control")}
    columns |= {"sick": (rng.random(rows) < expit(risk)).astype(int), "gain": risk + rng.normal(size=rows)}
    columns |= {"time": np.minimum(time, censored), "died": (time < censored).astype(int)}
    return pd.DataFrame(columns | {"visits": rng.poisson(np.exp(risk)), "w": rng.uniform(0.2, 3, rows)})


def sites(frame):
    first, second = len(frame) // 6, len(frame) // 2
    return [frame[:first], frame[first:second], frame[second:]]


def run_part(kind, frame, top=None, **keys):
    """The result of a plan with one part."""
    study = thinwire.run_study({**(top or {}), kind: [{"name": "one", **keys}]}, sites(frame))
    return next(study.by_part())[1]


PLAN = {
    "title": "A trial",
    "where": "age >= 25",
    "levels": {"stage": ["I", "II", "III"], "arm": ["control", "treated"]},
    "table": [{"name": "baseline", "columns": ["age", "stage", "marker"], "by": "arm"}],
    "curve": [{"name": "survival", "formula": "Surv(time, died) ~ arm", "times": [2, 5, 10], "weights": "ipw"}],
    "model": [
        {"name": "effect", "formula": "gain ~ arm", "weights": "ipw", "by_site": True},
        {"name": "propensity", "formula": "arm ~ age + stage", "loss": "logistic"},
        {"name": "death", "formula": "Surv(time, died) ~ arm + age", "loss": "cox", "inference": True},
    ],
    "weights": [{"name": "ipw", "model": "propensity"}],
    "validation": [{"name": "check", "model": "propensity"}],
}
