"""A model with an offset or site intercepts never predicts or scores without them."""

import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn.metrics import d2_tweedie_score, log_loss
from sklearn.model_selection import GridSearchCV, KFold

import thinwire

RNG = np.random.default_rng(0)
X, EXPOSURE, NODE = RNG.normal(size=(300, 3)), RNG.normal(size=300), np.arange(300) % 3
OFFSET = EXPOSURE - X[:, 0]
COUNTS = RNG.poisson(np.exp(OFFSET + X[:, 0]))
KINDS = [thinwire.Ridge, thinwire.PoissonRegressor, thinwire.LogisticRegression, thinwire.LinearSVC]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("name", "values"), [("offset", OFFSET), ("node", NODE)])
def test_what_the_fit_had_is_needed(kind, name, values):
    y, settings = COUNTS > 0, {"site_intercepts": True} if name == "node" else None
    model = kind(settings=settings).fit(X, y, **{name: values})
    for use in (lambda **given: model.predict(X, **given), lambda **given: model.score(X, y, **given)):
        with pytest.raises(ValueError, match=f"need {name}="):
            use()
        assert np.isfinite(use(**{name: values})).all()


def test_searches_choose_the_penalty_with_the_offset():
    alphas, folds = [1e3, 1e-3], list(KFold(3).split(X))

    def held_out(alpha, train, test):
        model = thinwire.PoissonRegressor(alpha=alpha).fit(X[train], COUNTS[train], offset=OFFSET[train])
        expected = np.exp(X[test] @ model.coef_ + model.intercept_ + OFFSET[test])
        return d2_tweedie_score(COUNTS[test], expected, power=1)

    scores = [np.mean([held_out(alpha, *fold) for fold in folds]) for alpha in alphas]
    with sklearn.config_context(enable_metadata_routing=True):
        routed = GridSearchCV(thinwire.PoissonRegressor(), {"alpha": alphas}, cv=folds).fit(X, COUNTS, offset=OFFSET)
    in_column = GridSearchCV(thinwire.PoissonRegressor(settings={"offset": "years"}), {"alpha": alphas}, cv=folds)
    in_column.fit(pd.DataFrame(X, columns=list("abc")).assign(years=OFFSET), COUNTS)
    for search in (routed, in_column):
        assert search.cv_results_["mean_test_score"] == pytest.approx(scores, abs=1e-3)
        assert search.best_params_ == {"alpha": 1e-3}


def test_a_named_scoring_gets_the_offset():
    y = COUNTS > 0
    model = thinwire.LogisticRegressionCV(Cs=2, cv=2, scoring="neg_log_loss").fit(X, y, offset=OFFSET)
    assert model.score(X, y, offset=OFFSET) == pytest.approx(-log_loss(y, model.predict_proba(X, offset=OFFSET)))
