"""The single-machine solvers, each tuned to the loosest tolerance that reaches 1e-6, and timed beside thinwire."""

import time
import warnings

import numpy as np
from common import best_times
from scipy import sparse
from scipy.special import logsumexp, xlogy
from sklearn import linear_model as sk
from sklearn.svm import LinearSVC

from thinwire._utils.jit import thread_count

ACCURACY = 1e-6
warnings.simplefilter("ignore")


def objective(X, y, w, b, loss, l1=0.0, l2=0.0, group_l1=0.0, groups=None, **constraints):
    """thinwire's objective, in plain NumPy. Binary targets are -1 and 1."""
    z = X @ w.T + b if loss == "multinomial" else X @ np.ravel(w) + np.ravel(b)
    values = {
        "squared": lambda: (z - y) ** 2 / 2,
        "logistic": lambda: np.logaddexp(0, -y * z),
        "hinge": lambda: np.maximum(0, 1 - y * z),
        "squared-hinge": lambda: np.maximum(0, 1 - y * z) ** 2,
        "poisson": lambda: np.exp(z) - y * z + xlogy(y, y) - y,
        "huber": lambda: np.where(abs(z - y) < 1.35, (z - y) ** 2 / 2, 1.35 * (abs(z - y) - 1.35 / 2)),
        "quantile": lambda: abs(z - y) / 2,
        "multinomial": lambda: logsumexp(z, axis=1) - z[np.arange(len(y)), y.astype(int)],
    }[loss]()
    grouped = group_l1 and group_l1 * np.sqrt(np.bincount(groups) * np.bincount(groups, w**2)).sum()
    return values.mean() + l1 * np.abs(w).sum() + l2 / 2 * np.sum(w**2) + grouped


def solvers(X, y, loss, l1=0.0, l2=0.0, intercept=True, nonnegative=False, group_l1=0.0, groups=None, **balls):
    """name -> (tolerance -> coefficients and intercept). Each gets the rows in the layout that it prefers, for free."""
    import skglm
    from glum import GeneralizedLinearRegressor

    alpha, (rows, width), dense = l1 + l2, X.shape, isinstance(X, np.ndarray)
    ratio, C = l1 / (alpha or 1), 1 / (alpha * rows) if alpha else np.inf
    by_column, by_row = (np.asfortranarray(X), X) if dense else (sparse.csc_matrix(X), sparse.csr_matrix(X))
    found = {}

    def add(name, make, data=by_column, target=y):
        def solve(tol):
            model = make(tol).fit(data, target)
            return model.coef_, model.intercept_

        found[name] = solve

    def with_skglm(datafit, penalty, solver):
        add(
            "skglm",
            lambda t: skglm.GeneralizedLinearEstimator(datafit, penalty, solver(tol=t, fit_intercept=intercept)),
        )

    common, smooth = (
        {"fit_intercept": intercept, "max_iter": int(np.clip(2e9 / X.size, 100, 20_000))},
        ["lbfgs"] + ["newton-cholesky"] * (width <= 2000),
    )
    if balls:
        found["CVXPY with Clarabel"] = lambda t: _with_cvxpy(X, y, t, **balls)
    elif group_l1:
        sizes = np.bincount(groups)
        add("skglm", lambda t: skglm.GroupLasso(sizes.tolist(), group_l1, np.sqrt(sizes), tol=t))
    elif loss == "squared" and l1:
        for gram in [False] + [True] * (dense and width <= 2000):
            options = {"l1_ratio": ratio, "precompute": gram, "positive": nonnegative, **common}
            add(f"scikit-learn{' Gram' * gram}", lambda t, o=options: sk.ElasticNet(alpha, tol=t, **o))
        add("skglm", lambda t: skglm.ElasticNet(alpha, ratio, tol=t, positive=nonnegative))
    elif loss == "squared":
        for name in ["lsqr", "sparse_cg"] + ["cholesky"] * (dense and width <= 5000):
            add(f"scikit-learn {name}", lambda t, s=name: sk.Ridge(alpha * rows, solver=s, tol=t), by_row)
    elif loss in ("logistic", "multinomial"):
        names = ["saga" if loss == "multinomial" else "liblinear"] if l1 else [*smooth, "newton-cg"]
        for name in names * (not (l1 and l2)):  # liblinear's intercept is nearly free once it is scaled up
            options = {
                "C": C,
                "l1_ratio": ratio,
                "solver": name,
                "intercept_scaling": 1000,
                "random_state": 0,
                **common,
            }
            options["max_iter"] //= 10 if name == "saga" else 1  # its passes are that much slower
            add(f"scikit-learn {name}", lambda t, o=options: sk.LogisticRegression(tol=t, **o), by_row)
        if loss == "logistic" and not dense and bool(l1) != bool(l2):
            found["multicore LIBLINEAR"] = multicore_liblinear(by_row, y, l1, l2, intercept)
        if l1 and loss == "logistic":
            with_skglm(skglm.datafits.Logistic(), skglm.penalties.L1_plus_L2(alpha, ratio), skglm.solvers.ProxNewton)
    elif loss == "poisson" and not l1:
        for name in smooth:
            add(
                f"scikit-learn {name}",
                lambda t, s=name: sk.PoissonRegressor(alpha=alpha, solver=s, tol=t, **common),
                by_row,
            )
    elif loss == "poisson":
        with_skglm(skglm.datafits.Poisson(), skglm.penalties.L1_plus_L2(alpha, ratio), skglm.solvers.ProxNewton)
    elif loss == "huber":
        with_skglm(skglm.datafits.Huber(1.35), skglm.penalties.L1_plus_L2(alpha, ratio), skglm.solvers.AndersonCD)
    elif loss == "quantile":
        add("scikit-learn HiGHS", lambda _: sk.QuantileRegressor(alpha=l1, solver="highs-ipm"))
    else:
        for dual in [True] + [False] * (loss != "hinge"):
            options = {"C": C, "loss": loss.replace("-", "_"), "dual": dual, "random_state": 0, **common}
            add(f"scikit-learn liblinear{' dual' * dual}", lambda t, o=options: LinearSVC(tol=t, **o), by_row)
    family = {"squared": "normal", "logistic": "binomial", "poisson": "poisson"}.get(loss)
    if family and width <= 2000 and not (balls or group_l1 or nonnegative):
        options = {"family": family, "alpha": alpha, "l1_ratio": ratio, "fit_intercept": intercept}
        add(
            "glum",
            lambda t: GeneralizedLinearRegressor(gradient_tol=t, **options),
            target=y.clip(0) if loss == "logistic" else y,
        )
    return found


def multicore_liblinear(X, y, l1, l2, intercept=True):
    """Logistic regression with one of the two penalties, on as many threads as thinwire has. The intercept is free."""
    from liblinear import liblinearutil as liblinear

    rows, width = X.shape
    problem = liblinear.problem(y, sparse.csr_matrix(X))
    options = f"-q -s {6 if l1 else 0} -c {1 / ((l1 + l2) * rows)} -m {thread_count()}" + " -B 1 -R" * intercept

    def solve(tol):
        model = liblinear.train(problem, f"{options} -e {tol}")
        w = np.ctypeslib.as_array(model.w, (width + intercept,)) * model.get_labels()[0]
        return w[:width], w[width:].sum()

    return solve


def _with_cvxpy(X, y, tol, l1_ball=None, l2_ball=None, simplex=None):
    """Least squares under a constraint, from the Gram matrix."""
    import cvxpy as cp

    means = X.mean(axis=0)
    centred, w = X - means, cp.Variable(X.shape[1])
    loss = cp.quad_form(w, cp.psd_wrap(centred.T @ centred / len(y))) / 2 - (y @ centred / len(y)) @ w
    rule = [w >= 0, cp.sum(w) == simplex] if simplex else [cp.norm(w, 1 if l1_ball else 2) <= (l1_ball or l2_ball)]
    cp.Problem(cp.Minimize(loss), rule).solve(cp.CLARABEL, tol_gap_rel=tol, tol_gap_abs=tol)
    return w.value, y.mean() - means @ w.value


def race(ours, X, y, optimum, patience=20.0, **model):
    """Our time, and the name and time of the fastest peer that reaches the accuracy; None if none does in time."""
    tuned, fastest = {}, patience
    for name, solve in solvers(X, y, **model).items():
        if name == "skglm":
            solve(1e-1)  # compiles
        for tol in 10 ** -np.arange(1, 11, 0.5):
            started = time.perf_counter()
            w, b = solve(tol)
            seconds = time.perf_counter() - started
            if objective(X, y, w, b, **model) - optimum <= ACCURACY * optimum:
                tuned[name], fastest = (
                    (seconds, lambda solve=solve, tol=tol: solve(tol)),
                    min(fastest, 2 * seconds + 0.05),
                )
                break
            if seconds > fastest:
                break
    names = [name for name, (seconds, _) in tuned.items() if seconds <= fastest]
    times = best_times([ours, *(tuned[name][1] for name in names)], repeats=int(np.clip(1 / fastest, 0, 15)))
    return (
        (times[0], *min(zip(names, times[1:], strict=True), key=lambda pair: pair[1]))
        if names
        else (times[0], None, None)
    )
