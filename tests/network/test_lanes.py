from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from threads import in_threads

from thinwire.network import LocalEngine, Network, make_topology
from thinwire.network.lanes import side_by_side

# A script is a list of gathers, broadcasts and groups of lanes, each of which is a script again.
STEPS = st.sampled_from(["gather", "broadcast"])
SCRIPTS = st.recursive(
    st.lists(STEPS, max_size=5), lambda inner: st.lists(STEPS | st.lists(inner, min_size=1, max_size=3), max_size=4)
)


def play(script, seed, network):
    heard, total = [], 0.0
    for at, step in enumerate(script):
        if step == "gather":
            found = network.sum(np.array([[seed + at * node] for node in network.local]), "up")
            total += 0 if found is None else found[0]
        elif step == "broadcast":
            heard.append(network.share(np.array([total + seed]) if network.is_coordinator else None, 1, "down")[0])
        else:
            heard.append(side_by_side(network, [partial(play, own, 7 * seed + n) for n, own in enumerate(step)]))
    return heard


def played(script, engine):
    network = Network(engine)
    return play(script, 1, network), network.ledger


@settings(max_examples=60)
@given(SCRIPTS)
def test_lanes_hear_the_same_on_every_engine_and_the_ledger_counts_the_real_rounds(script):
    heard, ledger = played(script, LocalEngine(3))
    futures, board = in_threads(lambda backend: played(script, backend.make_engine(["one"])))
    assert all(future.result()[0] == heard for future in futures)
    assert futures[0].result()[1].rounds == ledger.rounds == board.rounds
    assert futures[0].result()[1].bytes_by_purpose == ledger.bytes_by_purpose


def test_lanes_take_the_rounds_of_the_longest_within_their_width():
    tasks = [partial(play, ["gather", "broadcast"] * count, 0) for count in (3, 5, 2)]
    for width, rounds in [(3, 5), (2, 7), (1, 10)]:
        side_by_side(network := Network(LocalEngine(3)), tasks, width=width)
        assert (network.ledger.rounds, network.ledger.bytes_per_link) == (rounds, 160)
    assert side_by_side(Network(LocalEngine(3), make_topology("ring", 3, 0)), tasks) == side_by_side(network, tasks)


def test_an_error_ends_all_lanes_and_each_keeps_its_own_error_state():
    unwound = []

    def task(fails, network):
        try:
            with np.errstate(over="raise" if fails else "ignore"):
                play(["gather", "broadcast"] * (2 if fails else 9), 0, network)
                return np.float64(1e308) * 10
        finally:
            unwound.append(fails)

    def work(backend):
        return side_by_side(Network(backend.make_engine(["one"])), [partial(task, False), partial(task, True)])

    for future in in_threads(work, 2)[0]:
        with pytest.raises(FloatingPointError):
            future.result()
    assert sorted(unwound) == [False, False, True, True]
