"""Fit regularised convex models to data split over machines, to a certified optimum, in few bytes.

Names load on first use, so that `thinwire --help` and plain fits do not wait for libraries that they do not need.
"""

import importlib

TYPE_CHECKING = False

if TYPE_CHECKING:
    from typing import Any

    from thinwire import compression as compression
    from thinwire import methods as methods
    from thinwire import torch as torch
    from thinwire.analysis.api import evaluate as evaluate
    from thinwire.analysis.api import path as path
    from thinwire.analysis.paths import PathResult as PathResult
    from thinwire.analysis.plan import PathSettings as PathSettings
    from thinwire.api import fit as fit
    from thinwire.api import minimize as minimize
    from thinwire.errors import InputError as InputError
    from thinwire.errors import NodeError as NodeError
    from thinwire.errors import ThinwireError as ThinwireError
    from thinwire.estimators import ElasticNet as ElasticNet
    from thinwire.estimators import ElasticNetCV as ElasticNetCV
    from thinwire.estimators import Lasso as Lasso
    from thinwire.estimators import LassoCV as LassoCV
    from thinwire.estimators import LinearSVC as LinearSVC
    from thinwire.estimators import LinearSVCCV as LinearSVCCV
    from thinwire.estimators import LogisticRegression as LogisticRegression
    from thinwire.estimators import LogisticRegressionCV as LogisticRegressionCV
    from thinwire.estimators import PoissonRegressor as PoissonRegressor
    from thinwire.estimators import PoissonRegressorCV as PoissonRegressorCV
    from thinwire.estimators import Ridge as Ridge
    from thinwire.estimators import RidgeCV as RidgeCV
    from thinwire.experiments import compare as compare
    from thinwire.experiments import plot_histories as plot_histories
    from thinwire.methods.dual_averaging import DualAverage as DualAverage
    from thinwire.model import Model as Model
    from thinwire.problem.functions import LocalFunction as LocalFunction
    from thinwire.problem.losses import Loss as Loss
    from thinwire.problem.penalties import ElasticNetPenalty as ElasticNetPenalty
    from thinwire.problem.penalties import Penalty as Penalty
    from thinwire.problem.structured import GroupLasso as GroupLasso
    from thinwire.problem.structured import L1Ball as L1Ball
    from thinwire.problem.structured import L2Ball as L2Ball
    from thinwire.problem.structured import Simplex as Simplex
    from thinwire.result import NotConvergedWarning as NotConvergedWarning
    from thinwire.result import Result as Result
    from thinwire.result import Solution as Solution
    from thinwire.settings import Settings as Settings
    from thinwire.sites import join as join
    from thinwire.sites import make_certificates as make_certificates
    from thinwire.sites import serve as serve

_NAMES = {
    "analysis.api": ("evaluate", "path"),
    "analysis.paths": ("PathResult",),
    "analysis.plan": ("PathSettings",),
    "api": ("fit", "minimize"),
    "errors": ("InputError", "NodeError", "ThinwireError"),
    "estimators": (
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
    ),
    "experiments": ("compare", "plot_histories"),
    "methods.dual_averaging": ("DualAverage",),
    "model": ("Model",),
    "problem.functions": ("LocalFunction",),
    "problem.losses": ("Loss",),
    "problem.penalties": ("ElasticNetPenalty", "Penalty"),
    "problem.structured": ("GroupLasso", "L1Ball", "L2Ball", "Simplex"),
    "result": ("NotConvergedWarning", "Result", "Solution"),
    "settings": ("Settings",),
    "sites": ("join", "make_certificates", "serve"),
}
_PACKAGES = ("compression", "methods", "torch")
_HOMES = {name: module for module, names in _NAMES.items() for name in names}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> "Any":
    if name in _PACKAGES:
        return importlib.import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *_PACKAGES]
