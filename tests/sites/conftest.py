"""Sites and their coordinator as threads of the test process, talking real TLS over 127.0.0.1."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from loopback import HOST, free_port

from thinwire.sites import join, make_certificates, serve


class Consortium:
    """`serve` and `join` return futures. Every wait has a timeout, so that a failed test leaves nothing running."""

    def __init__(self, certs, pool, caplog):
        self.certs, self.port, self.pool, self._caplog = certs, free_port(), pool, caplog
        self.address = f"{HOST}:{self.port}"

    def serve(self, data=None, sites=2, **keywords):
        keywords = {"certs": self.certs / "coordinator", "timeout": 20} | keywords
        return self.pool.submit(serve, data, listen=self.address, sites=sites, **keywords)

    def join(self, name, data, address=None, **keywords):
        keywords = {"certs": self.certs / name, "timeout": 20, "allow_unmasked": True} | keywords
        return self.pool.submit(join, address or self.address, data, **keywords)

    def start(self, own, shards, policy=None, **settings):
        """The coordinator's future, then those of sites a, b, ..."""
        served = self.serve(own, len(shards), **settings)
        self.hear("listening")
        return [served, *(self.join(name, data, **(policy or {})) for name, data in zip("abcd", shards, strict=False))]

    def run(self, *arguments, **keywords):
        return [future.result(120) for future in self.start(*arguments, **keywords)]

    def hear(self, words):
        deadline = time.monotonic() + 60
        while words not in self._caplog.text:
            assert time.monotonic() < deadline, f"nobody said {words!r}"
            time.sleep(0.005)


@pytest.fixture(scope="session")
def certs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("certs")
    make_certificates(folder, HOST, "a,b,c,d")
    return folder


@pytest.fixture
def consortium(certs, caplog):
    caplog.set_level("INFO", "thinwire")
    with ThreadPoolExecutor(40) as pool:
        yield Consortium(certs, pool, caplog)


@pytest.fixture
def shards():
    """Three unequal nodes with labels 0 and 1."""
    generator = np.random.default_rng(1)
    blocks = [generator.normal(size=(rows, 8)) for rows in (70, 120, 90)]
    return [(X, (X[:, :3].sum(axis=1) + generator.normal(size=len(X)) > 0).astype(int)) for X in blocks]
