"""What a user of one machine would run for each of `features.py`'s jobs: `feature_peers.py FEATURE PEER FILE...`.

A peer takes the pooled rows as a frame. One that fits a model returns the intercept, if any, and the coefficients.
Libraries are imported where they are used, so that a script pays for its own alone.
"""

import sys
from functools import partial
from itertools import product

import numpy as np
import pandas as pd

SPLINES = "visits ~ arm * sex * x0 + bs(x1, df=5) + np.log(cost)"


def numbers(frame):
    return frame[[name for name in frame if name[0] == "x"]]


def statsmodels_glm(target, family, parameter, frame):
    import statsmodels.api as sm

    link = sm.families.links.Logit() if family == "Binomial" else sm.families.links.Log()
    family = getattr(sm.families, family)(link, *parameter)
    return sm.GLM(frame[target].to_numpy(), sm.add_constant(numbers(frame).to_numpy()), family).fit().params


def statsmodels_theta(frame):
    import statsmodels.api as sm

    model = sm.NegativeBinomial(frame.visits.to_numpy(), sm.add_constant(numbers(frame).to_numpy()))
    return model.fit(disp=0, maxiter=500).params[:-1]


def statsmodels_formula(frame):
    import statsmodels.api as sm
    import statsmodels.formula.api as smf

    return smf.glm(SPLINES, frame, family=sm.families.Poisson()).fit().bse.to_frame()


def glum_formula(frame):
    from glum import GeneralizedLinearRegressor

    model = GeneralizedLinearRegressor(family="poisson", alpha=0, formula=SPLINES, drop_first=True, robust=False)
    return pd.DataFrame(model.fit(frame, context={"np": np}, store_covariance_matrix=True).covariance_matrix_)


def glum(target, family, frame):
    from glum import GeneralizedLinearRegressor

    return line(GeneralizedLinearRegressor(family=family, alpha=0).fit(numbers(frame), frame[target]))


def scikit_learn(target, power, solver, tol, frame):
    from sklearn.linear_model import LogisticRegression, TweedieRegressor

    model = TweedieRegressor(power=power, alpha=0) if power else LogisticRegression(C=np.inf)
    return line(model.set_params(solver=solver, tol=tol).fit(numbers(frame), frame[target]))


def line(model):
    return np.append(model.intercept_, model.coef_)


def lifelines(frame):
    from lifelines import CoxPHFitter

    used = numbers(frame).assign(days=frame.days, dead=frame.dead, site=frame.site)
    return CoxPHFitter().fit(used, "days", "dead", strata=["site"]).params_.to_numpy()


def table_one(frame):
    """Means, deviations, quartiles and counts, of all rows and of each arm."""
    values, by_arm = numbers(frame), numbers(frame).groupby(frame.arm)
    figures = [
        own for rows in (values, by_arm) for own in (rows.agg(["count", "mean", "std"]), rows.quantile(QUARTERS))
    ]
    return [*figures, *(frame.groupby(["arm", name]).size() for name in ("sex", "town"))]


def glms(target, family, parameter, glum_family, power=None):
    found = {
        "statsmodels": partial(statsmodels_glm, target, family, parameter),
        "glum": partial(glum, target, glum_family),
    }
    tuned = () if power is None else product(("lbfgs", "newton-cholesky"), (1e-3, 3e-4, 1e-4, 1e-5))
    return found | {f"scikit-learn {own[0]} {own[1]:g}": partial(scikit_learn, target, power, *own) for own in tuned}


QUARTERS = [0.25, 0.5, 0.75]
PEERS = {
    "formula": {"statsmodels": statsmodels_formula, "glum": glum_formula},
    "gamma": glms("cost", "Gamma", (), "gamma", 2),
    "tweedie:1.5": glms("cost", "Tweedie", (1.5,), "tweedie (1.5)", 1.5),
    "binomial": glms("share", "Binomial", (), "binomial"),
    "negative-binomial:2": glms("visits", "NegativeBinomial", (0.5,), "negative.binomial (0.5)"),
    "negative-binomial": {"statsmodels": statsmodels_theta},
    "cox": {"lifelines": lifelines},
    "masked logistic": glms("dead", "Binomial", (), "binomial", 0),
    "Table 1": {"pandas": table_one},
}

if __name__ == "__main__":
    feature, peer, *files = sys.argv[1:]
    PEERS[feature][peer](
        pd.concat([pd.read_csv(file).assign(site=at) for at, file in enumerate(files)], ignore_index=True)
    )
