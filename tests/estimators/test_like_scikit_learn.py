"""Changing the import gives the same model."""

import numpy as np
import pytest
from sklearn import linear_model, svm
from sklearn.datasets import make_classification, make_regression
from sklearn.model_selection import GridSearchCV, LeaveOneGroupOut, ShuffleSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import thinwire
from thinwire import estimators

pytestmark = pytest.mark.filterwarnings(
    "ignore::FutureWarning", "ignore:Inconsistent values", "ignore:Liblinear failed"
)

X, TARGETS = make_regression(120, 6, n_informative=3, n_targets=2, noise=60, bias=20, random_state=0)
X_CLASSES, THREE = make_classification(120, 6, n_informative=3, n_redundant=0, n_classes=3, flip_y=0.2, random_state=0)
QUANTITY, TWO = TARGETS[:, 0] / 50, THREE == 1
COUNTS = np.random.default_rng(0).poisson(np.exp(X[:, 0] / 2))
WEIGHTS, NODE = np.random.default_rng(1).uniform(0.2, 3, 120), np.arange(120) % 4
TIGHT = {"tol": 1e-11, "max_iter": 100_000}
SAGA = {"solver": "saga"}
FOLDS = {"Cs": [0.01, 3.0, 0.1], "cv": 3, "use_legacy_attributes": False}

CASES = [
    ("Lasso", QUANTITY, {"alpha": 0.1}),
    ("Lasso", TARGETS / 50, {"alpha": 0.05, "positive": True, "fit_intercept": False}),
    ("ElasticNet", QUANTITY, {"alpha": 0.2, "l1_ratio": 0.3}),
    ("Ridge", QUANTITY, {"alpha": 30}),
    ("Ridge", TARGETS / 50, {"alpha": np.array([1, 50])}),
    ("PoissonRegressor", COUNTS, {"alpha": 0.3}),
    ("GammaRegressor", COUNTS + 0.5, {"alpha": 0.3}),
    ("TweedieRegressor", COUNTS, {"alpha": 0.3, "power": 1.4}),
    ("TweedieRegressor", QUANTITY, {"alpha": 0.3}),
    ("LogisticRegression", TWO, {"C": 0.1, "class_weight": "balanced"}),
    ("LogisticRegression", TWO, {"C": 0.1, "l1_ratio": 1, **SAGA}),
    ("LogisticRegression", TWO, {"penalty": None}),
    ("LogisticRegression", THREE, {"C": 0.1, "class_weight": {0: 3}}),
    ("LogisticRegression", THREE, {"C": 0.1, "penalty": "elasticnet", "l1_ratio": 0.5, **SAGA}),
    ("LinearSVC", TWO, {"C": 0.05, "fit_intercept": False, "class_weight": "balanced"}),
    ("LinearSVC", TWO, {"C": 0.05, "fit_intercept": False, "loss": "hinge", "random_state": 0}),
    ("LinearSVC", TWO, {"C": 0.05, "intercept_scaling": 1000}),
    (
        "LinearSVC",
        THREE,
        {"C": 0.05, "fit_intercept": False, "penalty": "l1", "random_state": 0, "class_weight": {0: 3}},
    ),
    ("LassoCV", QUANTITY, {"alphas": 8}),
    ("LassoCV", QUANTITY, {"alphas": [0.01, 1, 0.1], "cv": ShuffleSplit(2, train_size=0.5, random_state=0)}),
    ("ElasticNetCV", QUANTITY, {"alphas": 5, "l1_ratio": [0.2, 0.9], "cv": 3, "positive": True}),
    ("RidgeCV", QUANTITY, {"alphas": [0.1, 3, 10, 100]}),
    ("RidgeCV", TARGETS / 50, {"fit_intercept": False}),
    ("RidgeCV", QUANTITY, {"alphas": [100, 0.1, 10], "cv": 3}),
    ("RidgeCV", QUANTITY, {"cv": 3, "scoring": "neg_mean_absolute_error"}),
    ("LogisticRegressionCV", THREE, {**FOLDS, "scoring": "neg_log_loss", "class_weight": "balanced"}),
    ("LogisticRegressionCV", TWO, {**FOLDS, "l1_ratios": [0.2, 1.0], **SAGA}),
]


@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["unweighted", "weighted"])
@pytest.mark.parametrize(("name", "y", "given"), CASES, ids=[case[0] for case in CASES])
def test_the_model_is_scikit_learns(name, y, given, weights):
    rows = X_CLASSES if name.startswith(("Logistic", "Linear")) else X
    peer = getattr(svm if name == "LinearSVC" else linear_model, name)(**given, **({} if name == "RidgeCV" else TIGHT))
    peer.fit(rows, y, sample_weight=weights)
    ours = getattr(thinwire, name)(**given, tol=1e-10).fit(rows, y, sample_weight=weights, node=NODE)
    assert ours.converged_
    for attribute in ("coef_", "intercept_", "alpha_", "alphas_", "C_", "Cs_", "mse_path_", "scores_", "best_score_"):
        if hasattr(peer, attribute):
            np.testing.assert_allclose(
                getattr(ours, attribute), getattr(peer, attribute), 2e-4, 5e-5, err_msg=attribute
            )
    assert ours.coef_.shape == peer.coef_.shape
    assert ours.score(rows, y) == pytest.approx(peer.score(rows, y), abs=1e-4)
    if hasattr(peer, "predict_proba"):
        np.testing.assert_allclose(ours.predict_proba(rows), peer.predict_proba(rows), atol=1e-4)


@pytest.mark.parametrize(
    ("name", "rows", "y", "grid", "scoring"),
    [
        ("PoissonRegressor", X, COUNTS, {"alpha": [10, 0.1, 0.001]}, "neg_mean_poisson_deviance"),
        ("LinearSVC", X_CLASSES, TWO, {"C": [0.001, 0.03, 1]}, "balanced_accuracy"),
    ],
)
def test_forms_that_scikit_learn_lacks_agree_with_a_grid_search(name, rows, y, grid, scoring):
    ((parameter, values),) = grid.items()
    search = GridSearchCV(getattr(thinwire, name)(tol=1e-10), grid, scoring=scoring, cv=LeaveOneGroupOut())
    search.fit(rows, y, groups=NODE)
    for cv in ("sites", LeaveOneGroupOut()):
        ours = getattr(thinwire, f"{name}CV")(**{f"{parameter}s": values}, scoring=scoring, cv=cv, tol=1e-10)
        ours.fit(rows, y, node=NODE)
        np.testing.assert_allclose(ours.scores_.mean(axis=0).ravel(), search.cv_results_["mean_test_score"], 1e-4)
        np.testing.assert_allclose(ours.coef_, search.best_estimator_.coef_, atol=1e-4)


def test_a_pipeline_in_a_grid_search_passes_on_the_nodes():
    def search(kind, **more):
        pipeline = make_pipeline(StandardScaler(), kind(tol=1e-10))
        return GridSearchCV(pipeline, {"lasso__alpha": [1, 0.1, 0.001]}, cv=3).fit(X, QUANTITY, **more)

    ours, peer = search(thinwire.Lasso, lasso__node=NODE), search(linear_model.Lasso)
    np.testing.assert_allclose(ours.cv_results_["mean_test_score"], peer.cv_results_["mean_test_score"], atol=1e-5)
    assert ours.best_estimator_[-1].results_[0].nodes == 4


@pytest.mark.filterwarnings(
    "ignore::sklearn.exceptions.SkipTestWarning", "ignore::sklearn.exceptions.ConvergenceWarning"
)
@pytest.mark.parametrize("name", [name for name in dir(estimators) if name[0].isupper()])
def test_estimator_checks(name):
    estimator = getattr(thinwire, name)(tol=1e-12)
    if name.endswith("CV") and name != "RidgeCV":  # the smallest search, since the checks fit hundreds of times
        estimator.set_params(cv=2, **{"Cs" if hasattr(estimator, "Cs") else "alphas": [0.5]})
    check_estimator(estimator)
