"""Masked sums in one process: their arithmetic, and what the coordinator can see of them."""

import math

import numpy as np
import pandas as pd
import pytest
from scipy import sparse, stats

import thinwire
from thinwire._utils.errors import InputError, NodeError
from thinwire.network import LocalEngine, Network, Revealed
from thinwire.network.masks import Masks, new_secret, public_key
from thinwire.protocols.masked_levels import Room
from thinwire.protocols.masked_moments import pool_masked
from thinwire.protocols.tracked import Precision, TrackedSum


class Watching(LocalEngine):
    """Keeps what each node sends, and lets a test change it on the way."""

    def __init__(self, nodes, meddle=lambda rows: rows):
        super().__init__(nodes)
        self.seen, self.meddle = [], meddle

    def gather_rows(self, rows):
        self.seen.append(rows.copy())
        return self.meddle(rows)


def masked(nodes, engine=None):
    network = Network(engine or Watching(nodes))
    network.mask()
    return network


@pytest.mark.parametrize("nodes", [3, 9])
def test_a_sum_keeps_every_digit_whatever_its_scale(nodes):
    draw = np.random.default_rng(nodes)
    values = draw.normal(size=(nodes, 300)) * 10.0 ** draw.integers(-40, 40, (nodes, 300))
    values[-1, :100] = -values[:-1, :100].sum(axis=0)  # all but the rounding errors cancel
    exact = [math.fsum(column) for column in values.T]
    np.testing.assert_allclose(masked(nodes).sum(values, "test"), exact, rtol=4e-16, atol=1e-60)


def test_entries_that_are_not_finite_spoil_only_their_own_totals():
    values = np.array([[1, 1, 1, 1, 1, 1.0], [2, np.inf, -np.inf, np.nan, np.inf, 1e200], [3, 1, 1, 1, -np.inf, 1]])
    np.testing.assert_array_equal(masked(3).sum(values, "test"), [6, np.inf, -np.inf, np.nan, np.nan, np.inf])


def test_a_bound_makes_an_entry_eight_bytes_and_is_never_silently_broken():
    network, values = masked(5), np.random.default_rng(0).uniform(-1e-9, 1e-9, (5, 1000))
    np.testing.assert_allclose(network.sum(values, "test", 1e-9), values.sum(axis=0), rtol=0, atol=1e-24)
    assert network.ledger.bytes_per_link <= 8 * 1000 + 5
    values[3, 7] = 1e-3
    assert np.isinf(network.sum(values, "test", 1e-9)).all()


def test_outliers_that_wrap_around_are_mended_or_noticed():
    draw, bits = np.random.default_rng(0), np.full(3000, 3)
    levels = draw.integers(-(10**9), 10**9, (4, 3000))
    totals = draw.integers(-4, 4, 3000)
    totals[:60] = draw.integers(-3000, 3000, 60)
    levels[0] += totals - levels.sum(axis=0)
    for room, expected in (Room(bits, 80), totals), (Room(bits, 10), None), (Room(bits), None):
        np.testing.assert_array_equal(room.read(*masked(4).sum_fields(room.fields(levels), "test")), expected)


def test_a_change_that_is_larger_than_forecast_is_sent_again():
    network, vectors = masked(4), np.random.default_rng(0).normal(size=(4, 50))
    tracked = TrackedSum.empty(network, 50)
    tracked.expect(1e-6)
    total, scalars = tracked.update(network, vectors, np.ones((4, 1)), Precision.even(50, 1e-7), "updates")
    assert np.abs(total - vectors.sum(axis=0)).max() <= 1.5e-7 and scalars[0] == 4 and network.ledger.rounds == 3


@pytest.mark.parametrize("own", [0.0, 1.0, -1e30])
def test_one_nodes_bytes_are_uniform_whatever_it_holds(own):
    network = masked(3)
    for _ in range(2):
        network.sum(np.full((3, 400), own), "test")
    first, second = (rows[1, :-1] for rows in network.engine.seen)
    for seen in first, first - second, first ^ second:
        assert stats.chisquare(np.bincount(seen, minlength=256)).pvalue > 1e-7


def test_a_replayed_message_is_an_error():
    def replay(rows):
        rows[2] = engine.seen[0][2]
        return rows

    network, ones = masked(3, engine := Watching(3, replay)), np.ones((3, 4))
    assert network.sum(ones, "test").tolist() == [3] * 4
    with pytest.raises(NodeError, match="masks do not cancel"):
        network.sum(ones, "test")


@pytest.mark.parametrize("fault", [None, "broadcast", "key", "run"])
def test_streams_cancel_only_between_nodes_that_agree_on_everything(fault):
    secrets, draws = {node: new_secret() for node in (1, 2, 3)}, []
    publics = list(map(public_key, secrets.values()))
    for node, secret in secrets.items():
        is_odd = {name: node == 2 and fault == name for name in ("broadcast", "key", "run")}
        masks = Masks({node: new_secret() if is_odd["key"] else secret}, publics, bytes([is_odd["run"]]))
        masks.hear(bytes([is_odd["broadcast"]]))
        draws.append(masks.draw(range(node, node + 1), 100, b""))
    assert np.count_nonzero(sum(draws)) == (0 if fault is None else 100)


def test_nothing_additive_can_be_read_node_by_node():
    with pytest.raises(InputError, match="masks forbid"):
        masked(3).maximum(np.ones((3, 1)), "test")
    assert masked(3).agree(Revealed.ESTIMATES, [1, 2, 3], sum) == 6


@pytest.mark.parametrize("width, weight", [(6, None), (90, 60.0), (90, 1e-3)])
def test_moments_survive_large_means_and_odd_scales(width, weight):
    X = np.random.default_rng(0).normal(size=(60, width + 1))
    X[:, :5] = X[:, :5] * [1, 1e-12, 1e12, 1e-3, 0] + [2e9, 0, 0, 500, 7]
    own = [(float(len(part)), part.mean(axis=0), part.var(axis=0)) for part in np.split(X, [10, 35])]
    total, means, variances = pool_masked(masked(3), own, width, 0.0, weight)
    assert total == 60 and variances[4] == 0
    np.testing.assert_allclose(variances, X.var(axis=0), rtol=0.05 if weight else 1e-6)
    assert (np.abs(means - X.mean(axis=0)) <= 0.01 * X.std(axis=0)).all()


def table(rows=400):
    draw = np.random.default_rng(0)
    frame = pd.DataFrame({"age": draw.normal(60, 9, rows), "ward": draw.choice(["a", "b", "c"], rows)})
    frame["gaps"] = np.where(draw.random(rows) < 0.1, np.nan, draw.normal(size=rows))
    frame["y"] = (frame.age / 9 + (frame.ward == "b") + draw.logistic(size=rows) > 7).astype(int)
    frame.loc[draw.random(rows) < 0.05, "ward"] = None
    return frame


@pytest.mark.filterwarnings("ignore:.*not identified")
@pytest.mark.parametrize(
    "settings",
    [
        {"loss": "logistic", "missing": "drop", "inference": True, "levels": {"ward": ["c", "b", "a", "unused"]}},
        {"loss": "logistic", "missing": "mean", "l1": 0.01, "class_weight": "balanced", "standardize": True},
        {"loss": "hinge", "missing": "indicator", "l2": 0.1, "site_intercepts": True},
        {"loss": "squared", "missing": "level", "drop": ["gaps"], "l2": 0.1, "prefer": "bytes"},
    ],
)
def test_a_masked_fit_is_the_unmasked_one(settings):
    frame = table().sort_values("ward")  # so the nodes have different levels
    parts = [frame[::4], *(frame.drop(frame.index[::4])[at : at + 100] for at in (0, 100, 200))]
    hidden, plain = (thinwire.fit(parts, target="y", masked=masked, **settings) for masked in (True, False))
    assert hidden.masked and hidden.converged and not plain.masked and not hidden.counts.by_node
    assert hidden.features == plain.features and hidden.counts == plain.counts
    assert hidden.objective == pytest.approx(plain.objective, rel=2e-6)


def test_moving_rows_between_nodes_changes_no_total(monkeypatch):
    frame, read, seen = table().dropna(), Network.read_masked, []
    monkeypatch.setattr(Network, "read_masked", lambda *given: seen.append(read(*given)) or seen[-1])
    runs = []
    for cut in (100, 250):
        seen.clear()
        thinwire.fit([frame[:20], frame[20:cut], frame[cut:]], target="y", inference=True, masked=True)
        runs.append([np.ravel(totals[0][0] if isinstance(totals[0], tuple) else totals[0]) for totals in seen])
    for first, second in zip(*runs, strict=True):
        np.testing.assert_allclose(first, second, rtol=1e-9, atol=1e-9)


def test_wide_sparse_rows_cost_under_two_bytes_a_coordinate_and_round():
    draw = np.random.default_rng(0)
    X = sparse.random_array((2000, 6000), density=0.01, rng=draw, format="csr")
    data = X, X[:, :300] @ draw.normal(size=300) + 0.3 * draw.normal(size=2000)
    hidden, plain = (thinwire.fit(data, l1=2e-3, nodes=4, masked=masked) for masked in (True, False))
    assert hidden.converged and hidden.objective == pytest.approx(plain.objective, rel=2e-6)
    assert hidden.bytes_per_link < 2 * 6000 * hidden.rounds


def test_what_cannot_be_masked_is_refused_or_said(caplog):
    X = np.random.default_rng(0).normal(size=(40, 2))
    with pytest.raises(InputError, match="only the method auto"):
        thinwire.fit((X, X[:, 0]), l2=0.1, nodes=4, masked=True, method="eclk")
    with pytest.raises(InputError, match="rescale them"):
        thinwire.fit((1e-40 * X, X[:, 0]), nodes=4, masked=True)
    assert not thinwire.fit((X, X[:, 0]), l2=0.1, nodes=2, masked=True).masked and "nothing is masked" in caplog.text
