"""scikit-learn estimators, with its parameter names and its scaling of the penalties."""

from thinwire.estimators.classifiers import LinearSVC, LinearSVCCV, LogisticRegression, LogisticRegressionCV
from thinwire.estimators.regressors import (
    ElasticNet,
    ElasticNetCV,
    Lasso,
    LassoCV,
    PoissonRegressor,
    PoissonRegressorCV,
    Ridge,
    RidgeCV,
)

__all__ = [
    "ElasticNet",
    "ElasticNetCV",
    "Lasso",
    "LassoCV",
    "LinearSVC",
    "LinearSVCCV",
    "LogisticRegression",
    "LogisticRegressionCV",
    "PoissonRegressor",
    "PoissonRegressorCV",
    "Ridge",
    "RidgeCV",
]
