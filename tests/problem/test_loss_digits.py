"""The compiled deviances keep their digits near the optimum and far from it, against 50-digit arithmetic."""

from decimal import Decimal, localcontext

import numpy as np
import pytest

from thinwire.data import Shard
from thinwire.problem.losses import make_loss
from thinwire.problem.rows import RowBlock


def tweedie(z, y, power):
    mean = z.exp()
    return (
        y ** (2 - power) / (1 - power) / (2 - power)
        - y * mean ** (1 - power) / (1 - power)
        + mean ** (2 - power) / (2 - power)
    )


def negative_binomial(z, y, theta):
    return y * (y.ln() - z) + (y + theta) * ((z.exp() + theta) / (y + theta)).ln()


@pytest.mark.parametrize(
    ("spec", "exact"),
    [(f"tweedie:{power}", tweedie) for power in (1 + 1e-9, 1.2, 1.5, 2 - 1e-9)]
    + [(f"negative-binomial:{theta}", negative_binomial) for theta in (0.01, 2.0, 1e6)],
)
def test_deviances(spec, exact):
    loss, rng = make_loss(spec), np.random.default_rng(0)
    y = np.exp(rng.normal(size=200) * 3)
    excess = rng.choice([-1, 1], 200) * 10 ** rng.uniform(-2, 1.5, 200)
    rows = RowBlock([Shard(np.zeros((1, 0)), y[[at]], None, np.log(y[[at]]) + excess[at]) for at in range(200)], True)
    with localcontext(prec=50):
        expected = [
            float(exact(*map(Decimal, (z, own, loss.parameters[0])))) for z, own in zip(rows.offsets, y, strict=True)
        ]
    error = rows.evaluate(loss, loss.parameters, np.zeros(1)).losses - expected
    assert (np.abs(error) <= 1e-12 * np.abs(expected) + 1e-14 * y * (exact is negative_binomial)).all()
