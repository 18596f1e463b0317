"""Small clusters on the loopback interface, and rows for them."""

import numpy as np
import pytest


@pytest.fixture(scope="session")
def table():
    pandas, rng = pytest.importorskip("pandas"), np.random.default_rng(0)
    rows = pandas.DataFrame(rng.normal(size=(900, 3)) * [1, 100, 0.01] + [0, 500, 0], columns=["a", "b", "c"])
    rows["kind"] = np.sort(rng.choice(["x", "y", "z"], len(rows)))  # so that workers see different levels
    rows["w"] = rng.uniform(0.5, 2, len(rows))
    z = rows.a + (rows.b - 500) / 100 + (rows.kind == "y") + rng.logistic(size=len(rows))
    return rows.assign(y=np.where(z > 0.5, "yes", "no"), z=z)
