"""Seeded problems, and their objective and optimum written independently in CVXPY."""

import cvxpy as cp
import numpy as np
from scipy.special import xlogy

LOSSES = ["squared", "logistic", "hinge", "squared-hinge", "poisson", "huber:0.8", "quantile:0.3", "multinomial"]
LOSSES += ["negative-binomial:2.5", "gamma", "tweedie:1.3", "binomial"]
WIDTH = 8
PENALTIES = {
    "l1": {"l1": 0.02},
    "l2": {"l2": 0.02},
    "elastic": {"l1": 0.02, "l2": 0.01},
    "free columns": {"l1": 0.03, "l1_weights": [0, 1, 2, 0, 1, 1, 0.5, 1]},
    "nonnegative": {"l2": 0.01, "nonnegative": True},
    "only signs": {"nonnegative": True},
    "bounds and l1": {"l1": 0.01, "lower": -0.2, "upper": [0.3, 0.1, 1, 1, 1, -0.1, 1, 1]},
    "groups": {"group_l1": 0.04, "groups": [0, 0, 1, 1, 1, 2, 2, -1]},
    "sparse groups": {"group_l1": 0.03, "l1": 0.01, "l2": 0.01, "groups": [0, 0, 1, 1, 1, 2, 2, 3]},
    "l1 ball": {"l1_ball": 0.8},
    "l1 ball and l2": {"l1_ball": 0.8, "l2": 0.05, "nonnegative": True},
    "l2 ball": {"l2_ball": 0.5, "l1": 0.01},
    "simplex": {"simplex": 1.0},
    "none": {},
}


def make_rows(loss, seed=0, rows=240, width=WIDTH, uneven=True):
    """Correlated columns of different scales and centres, and a noisy target that suits the loss."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, width)) + 0.6 * rng.normal(size=(rows, 1))
    z = X @ (rng.normal(size=width) * (rng.random(width) < 0.6)) / np.sqrt(width / 4)
    if uneven:
        X = (X + rng.normal(size=width)) * np.exp(rng.normal(size=width))
    noisy = z + rng.logistic(size=rows)
    if loss in ("logistic", "hinge", "squared-hinge"):
        return X, np.where(noisy > 0.3, 1.0, -1.0)
    if loss == "multinomial":
        return X, np.digitize(noisy, [-1, 1]).astype(float)
    mean = np.exp(0.4 * z + 0.5)
    if loss.startswith(("negative-binomial", "gamma")):
        return X, rng.gamma(2.0, mean / 2) if loss == "gamma" else 1.0 * rng.poisson(rng.gamma(2.0, mean / 2))
    if loss.startswith("tweedie"):
        return X, rng.gamma(2.0 * rng.poisson(mean), 30.0)
    if loss == "binomial":
        return X, rng.binomial(4, 1 / (1 + np.exp(-z))) / 4
    return X, rng.poisson(mean).astype(float) if loss == "poisson" else noisy + 3


def shards(X, y, *others, cuts=(0.2, 0.2, 0.7)):
    """Four unequal shards, one of them empty."""
    edges = [int(cut * len(y)) for cut in cuts]
    parts = np.split(np.arange(len(y)), edges)
    return [tuple(array[part] for array in (X, y, *others)) for part in parts]


def _negative_binomial(z, y, theta):
    constant = xlogy(y, y) - (y + theta) * np.log1p(y / theta)
    return cp.multiply(y + theta, cp.logistic(z - np.log(theta))) - cp.multiply(y, z) + constant


def _tweedie(z, y, power):
    up, down = 2 - power, power - 1
    return cp.exp(up * z) / up + cp.multiply(y, cp.exp(-down * z)) / down - y**up / (up * down)


def _row_losses(loss, z, y):
    name, _, parameter = loss.partition(":")
    if name == "multinomial":
        return cp.log_sum_exp(z, axis=1) - cp.sum(cp.multiply(z, np.eye(z.shape[1])[y.astype(int)]), axis=1)
    return {
        "squared": lambda: cp.square(z - y) / 2,
        "logistic": lambda: cp.logistic(-cp.multiply(y, z)),
        "hinge": lambda: cp.pos(1 - cp.multiply(y, z)),
        "squared-hinge": lambda: cp.square(cp.pos(1 - cp.multiply(y, z))),
        "poisson": lambda: cp.exp(z) - cp.multiply(y, z) + y * np.log(np.maximum(y, 1)) - y,
        "negative-binomial": lambda: _negative_binomial(z, y, float(parameter)),
        "gamma": lambda: cp.exp(np.log(y) - z) + z - np.log(y) - 1,
        "tweedie": lambda: _tweedie(z, y, float(parameter)),
        "binomial": lambda: cp.logistic(z) - cp.multiply(y, z) + xlogy(y, y) + xlogy(1 - y, 1 - y),
        "huber": lambda: cp.huber(z - y, float(parameter)) / 2,
        "quantile": lambda: cp.maximum(float(parameter) * (y - z), (1 - float(parameter)) * (z - y)),
    }[name]()


class Reference:
    def __init__(self, X, y, loss, weights=None, offset=None, intercept=True, standardize=False, **penalty):
        outputs = (int(y.max()) + 1,) if loss == "multinomial" else ()
        self.w, self.b = w, b = cp.Variable((X.shape[1], *outputs)), cp.Variable((1, *outputs))
        shares = np.full(len(y), 1 / len(y)) if weights is None else weights / weights.sum()

        def column(values):
            return np.broadcast_to(np.reshape(values, (-1,) + (1,) * len(outputs)), w.shape)

        z = X @ w + np.ones((len(y), 1)) @ b + (0 if offset is None else offset)
        deviation = np.sqrt(shares @ (X - shares @ X) ** 2) if standardize else 1.0
        u = cp.multiply(column(np.where(deviation > 1e-12, deviation, 1.0)), w)
        objective = shares @ _row_losses(loss, z, y) + penalty.get("l2", 0) / 2 * cp.sum_squares(u)
        objective += penalty.get("l1", 0) * cp.sum(cp.multiply(column(penalty.get("l1_weights", 1)), cp.abs(u)))
        groups = np.array(penalty.get("groups", []))
        for members in (np.flatnonzero(groups == label) for label in set(groups[groups >= 0])):
            objective += penalty["group_l1"] * np.sqrt(len(members)) * cp.norm(cp.vec(u[members], order="C"))
        rules = {
            "nonnegative": lambda _: [w >= 0],
            "lower": lambda bound: [w >= column(bound)],
            "upper": lambda bound: [w <= column(bound)],
            "l1_ball": lambda radius: [cp.sum(cp.abs(w)) <= radius],
            "l2_ball": lambda radius: [cp.norm(cp.vec(w, order="C")) <= radius],
            "simplex": lambda total: [w >= 0, cp.sum(w) == total],
        }
        constraints = [rule for name in rules.keys() & penalty for rule in rules[name](penalty[name])]
        self.problem = cp.Problem(cp.Minimize(objective), constraints + ([] if intercept else [b == 0]))
        self.optimum = self.problem.solve(cp.CLARABEL, tol_gap_abs=1e-10, tol_gap_rel=1e-10, tol_feas=1e-10)

    def check(self, result, tol=1e-6):
        """The result is feasible, has the objective that it reports, and is as good as it claims."""
        self.w.value, self.b.value = result.coef.T, np.reshape(result.intercept, self.b.shape)
        objective = self.problem.objective.value
        assert all(np.max(constraint.violation()) <= 1e-12 for constraint in self.problem.constraints)
        assert abs(result.objective - objective) <= max(1e-9, bool(result.details) * (result.gap or 0)) * objective
        error = (objective - self.optimum) / objective
        assert result.gap is None or error <= result.gap + 2e-8
        if tol is not None:
            assert result.converged, result.shortfall
            assert error <= tol + 2e-8
