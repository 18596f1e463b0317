import numpy as np
import pytest


@pytest.fixture
def nodes():
    """Three unequal nodes with labels 0 and 1."""
    generator = np.random.default_rng(2)
    blocks = [generator.normal(size=(rows, 7)) * np.arange(1, 8) for rows in (60, 110, 80)]
    return [(X, (X[:, :3].sum(axis=1) + 2 * generator.normal(size=len(X)) > 0).astype(int)) for X in blocks]


@pytest.fixture
def saving_every_step(monkeypatch):
    monkeypatch.setattr("thinwire.runtime.checkpoint.supervisor.SAVE_SECONDS", 0)
    monkeypatch.setattr("thinwire.runtime.checkpoint.supervisor.SAVE_SHARE", np.inf)
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
