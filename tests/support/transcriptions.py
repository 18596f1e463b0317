"""The methods' update rules in plain, vectorised NumPy: the tests' oracle, and the peer in benchmarks/rounds.py.

Each is a generator of iterates from x = 0, with no encoding, byte count or intercept. Nothing here imports thinwire.
"""

import itertools

import numpy as np
from scipy import sparse
from scipy.special import expit


class Rows:
    """A mean loss over equal shards. Node i's function is its share of the mean, so the functions add up."""

    def __init__(self, shards, loss):
        self.n, self.d, self.loss = len(shards), shards[0][0].shape[1], loss
        self.blocks = sparse.block_diag([sparse.csr_array(X) for X, _ in shards], format="csr")
        self.transposed = self.blocks.T.tocsr()
        self.y = np.concatenate([y for _, y in shards])
        self.dense = np.array([X.toarray() if sparse.issparse(X) else X for X, _ in shards])
        self.m, self.is_dense = self.dense.shape[1], not any(sparse.issparse(X) for X, _ in shards)

    def slopes(self, z, y):
        return z - y if self.loss == "squared" else -y * expit(-y * z)

    def gradients(self, x):
        """At one point, or one per node."""
        if self.is_dense:
            z = (self.dense @ x[..., None]).ravel()
            return (self.slopes(z, self.y).reshape(self.n, 1, self.m) @ self.dense)[:, 0] / len(self.y)
        z = self.blocks @ np.broadcast_to(x, (self.n, self.d)).ravel()
        return (self.transposed @ self.slopes(z, self.y)).reshape(self.n, self.d) / len(self.y)

    def differences(self, x, w, drawn):
        """One row's gradient at x less that at w, on each node."""
        a, y = self.dense[np.arange(self.n), drawn], self.y[np.arange(self.n) * self.m + drawn]
        return a * ((self.slopes(a @ x, y) - self.slopes(a @ w, y)) / self.n)[:, None]

    def squared_prox(self, t):
        scale, transposed = t / len(self.y), self.dense.transpose(0, 2, 1)
        inverses = np.linalg.inv(np.eye(self.d) + scale * transposed @ self.dense)
        shift = scale * (transposed @ self.y.reshape(self.n, self.m, 1))[..., 0]
        return lambda v: (inverses @ (v + shift)[..., None])[..., 0]


def prox(v, h, l1, l2=0.0):
    return np.sign(v) * np.maximum(np.abs(v) - h * l1, 0) / (1 + h * l2)


def top(k):
    def compress(v, t):
        places = np.arange(len(v))[:, None], np.argpartition(-np.abs(v), k - 1, axis=1)[:, :k]
        kept = np.zeros_like(v)
        kept[places] = v[places]
        return kept

    return compress


def metropolis(adjacency):
    degrees = adjacency.sum(axis=1)
    weights = adjacency / (1 + np.maximum.outer(degrees, degrees))
    return weights + np.diag(1 - weights.sum(axis=1))


def econtrol(rows, compress, gamma, eta, l1, l2=0.0, averaging=True):
    x, total = np.zeros(rows.d), np.zeros(rows.d)
    estimates, errors = rows.gradients(x), np.zeros((rows.n, rows.d))
    for t in itertools.count():
        gradients = rows.gradients(x)
        estimates = estimates + compress(gradients - estimates - eta * errors, t)
        errors = errors + estimates - gradients
        if averaging:
            total = total + estimates.sum(axis=0) + l2 * x
            x = prox(-total / gamma, (t + 1) / gamma, l1)
        else:
            x = prox(x - estimates.sum(axis=0) / gamma, 1 / gamma, l1, l2)
        yield x


def ef_sgd(rows, compress, h, l1, l2):
    x, errors = np.zeros(rows.d), np.zeros((rows.n, rows.d))
    for t in itertools.count():
        wanted = errors + h * rows.gradients(x)
        sent = compress(wanted, t)
        errors, x = wanted - sent, prox(x - sent.sum(axis=0), h, l1, l2)
        yield x


def diana(rows, unbiased, omega, h, l1, l2):
    x = np.zeros(rows.d)
    shifts = rows.gradients(x)
    for t in itertools.count():
        sent = unbiased(rows.gradients(x) - shifts, t)
        x, shifts = prox(x - h * (shifts + sent).sum(axis=0), h, l1, l2), shifts + sent / (1 + omega)
        yield x


def eclk(rows, compress, draw, coin, smoothness, theta1, theta2, p, l1, l2):
    """Yields z."""
    x = y = z = w = np.zeros(rows.d)
    s, errors, full = 1 / (3 * theta1 * smoothness), np.zeros((rows.n, rows.d)), rows.gradients(w).sum(axis=0)
    for t in itertools.count():
        wanted = s * rows.differences(x, w, draw(t)) + errors
        sent = compress(wanted, t)
        errors, previous_y, previous_z = wanted - sent, y, z
        z = prox(z - sent.sum(axis=0) - s * full, s, l1, l2)
        y = x + theta1 * (z - previous_z)
        if coin(t) < p:
            w, full = previous_y, rows.gradients(previous_y).sum(axis=0)
        x = theta1 * z + theta2 * w + (1 - theta1 - theta2) * y
        yield z


def ec_lsvrg(rows, compress, draw, coin, h, p, l1, l2):
    x = w = np.zeros(rows.d)
    errors = np.zeros((rows.n, rows.d))
    for t in itertools.count():
        wanted = h * rows.differences(x, w, draw(t)) + errors
        sent = compress(wanted, t)
        errors, previous = wanted - sent, x
        x = prox(x - sent.sum(axis=0) - h * rows.gradients(w).sum(axis=0), h, l1, l2)
        w = previous if coin(t) < p else w
        yield x


def ds_admm(rows, W, beta, l1, r=0.99, tau=0.01):
    """Yields v."""
    t = 1 / (beta * (2 + tau))
    u = v = lam1 = lam2 = Wv = Wb = np.zeros((rows.n, rows.d))
    loss_prox = rows.squared_prox(t)
    while True:
        lam2 = lam2 - beta * (u - Wv)
        u = loss_prox(((1 + tau) * u + Wv) / (2 + tau) + t * (Wb + lam2))
        violation = beta * (u - Wv)
        lam2 = lam2 - r * violation
        Wu, Wa = W @ u, W @ (lam2 - violation)
        lam1 = lam1 - r * beta * (Wu - v)
        v = prox(((1 + tau) * v + Wu) / (2 + tau) - t * (lam1 + Wa), t, l1 / rows.n)
        violation = beta * (Wu - v)
        lam1 = lam1 - violation
        Wv, Wb = W @ v, W @ (lam1 - violation)
        yield v


def dprox_admm(rows, W, beta, l1):
    M = (np.eye(rows.n) - W) / (1 - np.linalg.eigvalsh(W)[0])
    u = v = p = q = np.zeros((rows.n, rows.d))
    loss_prox = rows.squared_prox(1 / (2 * beta))
    while True:
        u = loss_prox((u - M @ u + v + (p + q) / beta) / 2)
        v = prox(u - q / beta, 1 / beta, l1 / rows.n)
        p, q = p - beta * M @ u, q - beta * (u - v)
        yield v


def pg_extra(rows, W, h, l1):
    x = y = np.zeros((rows.n, rows.d))
    while True:
        x, y = prox(W @ x - h * rows.gradients(x) - y, h, l1 / rows.n), y + (x - W @ x) / 2
        yield x


def nids(rows, W, h, l1):
    x, lazy = np.zeros((rows.n, rows.d)), (np.eye(rows.n) + W) / 2
    gradients = rows.gradients(x)
    z = x - h * gradients
    while True:
        previous, before, x = x, gradients, prox(z, h, l1 / rows.n)
        gradients = rows.gradients(x)
        z = z - x + lazy @ (2 * x - previous - h * (gradients - before))
        yield x


def prox_mudag(rows, W, h, l1, mixes, momentum):
    root = np.sqrt(1 - np.sort(np.abs(np.linalg.eigvalsh(W)))[-2] ** 2)
    q, older, mix = (1 - root) / (1 + root), np.eye(rows.n), np.eye(rows.n)
    for _ in range(mixes):
        older, mix = mix, (1 + q) * W @ mix - q * older
    x = y = np.zeros((rows.n, rows.d))
    s = rows.gradients(y)
    while True:
        previous, before, x = x, rows.gradients(y), prox(y - h * s, h, l1 / rows.n)
        y = mix @ (x + momentum * (x - previous))
        s = mix @ (s + rows.gradients(y) - before)
        yield x
