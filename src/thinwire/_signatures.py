"""The public names whose parameters derive from declared options. Editors read them in the stub beside this file."""

import lazy_loader

HOMES = {
    "api.fitting": ["fit", "minimize"],
    "api.selection": ["evaluate", "path"],
    "sites": ["join", "serve"],
    "experiments": ["compare"],
    "settings": ["PathSettings", "Settings"],
    "estimators": [
        name + suffix
        for name in ("ElasticNet", "Lasso", "LinearSVC", "LogisticRegression", "PoissonRegressor", "Ridge")
        for suffix in ("", "CV")
    ]
    + ["GammaRegressor", "TweedieRegressor"],
}
__getattr__, __dir__, __all__ = lazy_loader.attach("thinwire", submod_attrs=HOMES)
