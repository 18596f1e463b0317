import itertools
import os
import signal
import stat
from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import thinwire
from thinwire import InputError
from thinwire.methods import METHODS
from thinwire.methods.auto.tuning import TUNING
from thinwire.runtime.checkpoint import supervisor
from thinwire.runtime.checkpoint.archive import pack, unpack
from thinwire.runtime.checkpoint.journal import Journal

pytestmark = pytest.mark.filterwarnings("ignore::thinwire.NotConvergedWarning")
RIDGE = {"loss": "logistic", "l2": 0.05}
MANY_STEPS = {**RIDGE, "prefer": "bytes"}
ECLK = {**RIDGE, "method": "eclk"}


class Crash(Exception):
    pass


def crash_after(steps):
    count = itertools.count(1)

    def callback(run, progress):
        if next(count) == steps:
            raise Crash

    return callback


def assert_same(resumed, unbroken):
    expected, found = unbroken.to_json(), resumed.to_json()
    assert found["resumed_from_round"] > 0 == expected["resumed_from_round"]
    assert found | {"seconds": 0, "resumed_from_round": 0} == expected | {"seconds": 0}


def crash_and_resume(solve, nodes, folder, every, **settings):
    for _ in range(12):
        try:
            return solve(nodes, checkpoint=folder, callback=crash_after(every), **settings)
        except Crash:
            continue
    return solve(nodes, checkpoint=folder, **settings)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("method", METHODS)
def test_every_method_resumes_to_the_same_bits(nodes, tmp_path, saving_every_step, method):
    settings = {**(MANY_STEPS if method == "auto" else RIDGE), "method": method, "tol": 1e-10, "max_rounds": 70}
    if METHODS[method].network_kind == "graph":
        settings["topology"] = "ring"
    assert_same(crash_and_resume(thinwire.fit, nodes, tmp_path, 6, **settings), thinwire.fit(nodes, **settings))


@pytest.mark.parametrize("prefer", ["rounds", "bytes"])
def test_newton_steps_resume_to_the_same_bits(nodes, tmp_path, saving_every_step, monkeypatch, prefer):
    monkeypatch.setitem(vars(TUNING), "rescue_steps", 1)
    settings = {"loss": "logistic", "l1": 1e-4, "tol": 1e-13, "prefer": prefer}
    data = [(nodes[0][0][:0], nodes[0][1][:0]), *nodes]
    unbroken = thinwire.fit(data, **settings)
    assert unbroken.details["newton_steps"] > 1
    assert_same(crash_and_resume(thinwire.fit, data, tmp_path, 2, **settings), unbroken)


@pytest.mark.parametrize("penalty", [{"l1": 0.3}, {"l2": 0.3}, {"group_l1": 0.2, "groups": np.arange(600) // 3}])
def test_wide_fits_resume_to_the_same_bits(tmp_path, saving_every_step, monkeypatch, penalty):
    monkeypatch.setitem(vars(TUNING), "submatrix_work", 0)
    generator = np.random.default_rng(0)
    X = generator.normal(size=(120, 600)) + generator.normal(size=(120, 1))
    data = list(zip(np.split(X, 3), np.split(X[:, :5].sum(axis=1) + generator.normal(size=120), 3), strict=True))
    assert_same(crash_and_resume(thinwire.fit, data, tmp_path, 3, **penalty), thinwire.fit(data, **penalty))


@pytest.mark.parametrize(
    "settings",
    [
        {"loss": "hinge", "l2": 0.1},
        {"loss": "hinge", "l2": 0.1, "method": "ds-admm"},
        {"loss": "squared", "l1": 0.01, "method": "ds-admm"},
        {"loss": "multinomial", "l1": 0.01, "topology": "ring", "prefer": "bytes"},
        {**ECLK, "compressor": "randk:0.3", "l1": 0.01},
        {**RIDGE, "method": "econtrol-da", "method_options": {"batch": 12, "output": "virtual"}},
    ],
)
def test_multipliers_errors_and_random_streams_resume(nodes, tmp_path, saving_every_step, settings):
    settings = {**settings, "max_rounds": 80}
    assert_same(crash_and_resume(thinwire.fit, nodes, tmp_path, 5, **settings), thinwire.fit(nodes, **settings))


@pytest.mark.parametrize(
    "settings",
    [
        {"loss": "logistic", "cv": 2},
        {"loss": "hinge", "l1_ratio": 0.5, "cv": 2, "tol": 1e-3},
        {"loss": "logistic", "method": "eclk", "max_rounds": 30},
    ],
)
def test_paths_and_cross_validation_resume(nodes, tmp_path, saving_every_step, settings):
    resumed = crash_and_resume(thinwire.path, nodes, tmp_path, 9, alphas=3, **settings)
    assert_same(resumed, thinwire.path(nodes, alphas=3, **settings))
    before = contents(tmp_path)
    for changed in ({"alphas": 4}, {"cv": 3}, {"max_rounds": 999}):
        with pytest.raises(InputError, match="other settings"):
            thinwire.path(nodes, checkpoint=tmp_path, **{"alphas": 3, **settings, **changed})
    assert contents(tmp_path) == before


@pytest.mark.parametrize("kind", ["cell", "target", "collinear"])
@pytest.mark.parametrize("solve", [thinwire.fit, thinwire.path])
def test_fits_that_change_their_coordinates_resume(nodes, tmp_path, saving_every_step, kind, solve):
    data = [(X, X[:, :3].sum(axis=1) + y) for X, y in nodes]
    for X, _ in data if kind == "collinear" else ():
        X[:, 1] = X[:, 0] + 1e-7 * X[:, 1]
    data[1][0][3, 2] *= 1e9 if kind == "cell" else 1
    data[1][1][3] *= 1e9 if kind == "target" else 1
    settings = {"loss": "huber" if kind == "target" else "squared", "prefer": "bytes"}
    settings |= {"alphas": [0.1, 0.01], "cv": 2} if solve is thinwire.path else {}
    every = 9 if solve is thinwire.path else 2
    assert_same(crash_and_resume(solve, data, tmp_path, every, **settings), solve(data, **settings))


@pytest.mark.parametrize("method", ["auto", "eclk", "ds-admm"])
def test_a_run_cut_short_goes_on_under_a_higher_limit(nodes, tmp_path, method):
    settings = {**(MANY_STEPS if method == "auto" else RIDGE), "method": method, "tol": 1e-12}
    for limit in (7, 8) if method == "auto" else range(26, 50, 3):
        assert not thinwire.fit(nodes, checkpoint=tmp_path, max_rounds=limit, **settings).converged
    assert_same(thinwire.fit(nodes, checkpoint=tmp_path, **settings), thinwire.fit(nodes, **settings))


def test_a_finished_run_is_answered_without_a_step(nodes, tmp_path):
    first = thinwire.fit(nodes, checkpoint=tmp_path, **ECLK)
    assert_same(thinwire.fit(nodes, checkpoint=tmp_path, callback=crash_after(1), **ECLK), first)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_gives_the_best_model_so_far(nodes, tmp_path, number):
    def interrupt(run, progress):
        if progress.steps == 25:
            signal.raise_signal(number)

    handler, unbroken = signal.getsignal(number), thinwire.fit(nodes, **ECLK)
    with pytest.warns(thinwire.NotConvergedWarning, match="interruption"):
        cut = thinwire.fit(nodes, checkpoint=tmp_path, callback=interrupt, **ECLK)
    assert not cut.converged and unbroken.objective < cut.objective < np.log(2)
    assert signal.getsignal(number) == handler
    assert_same(thinwire.fit(nodes, checkpoint=tmp_path, **ECLK), unbroken)


@pytest.mark.parametrize(
    ("changed", "named"),
    [
        ({"l2": 0.06}, "l2 was 0.05 and is now 0.06"),
        ({"seed": 1}, "seed was 0"),
        ({"compressor": "topk:2"}, "compressor was"),
        ({"method": "auto"}, "method was eclk"),
        ({"nodes": 3}, "nodes was None"),
        ({"l1_weights": np.arange(7)}, "l1_weights"),
    ],
)
def test_changed_settings_are_refused_by_name(nodes, tmp_path, changed, named):
    thinwire.fit(nodes, checkpoint=tmp_path, max_rounds=30, **ECLK)
    before = contents(tmp_path)
    with pytest.raises(InputError, match=named):
        thinwire.fit(nodes, checkpoint=tmp_path, **ECLK | changed)
    assert contents(tmp_path) == before


def test_one_changed_cell_is_refused_by_its_node(nodes, tmp_path):
    thinwire.fit(nodes, checkpoint=tmp_path, max_rounds=30, **ECLK)
    before = contents(tmp_path)
    with pytest.raises(InputError, match="number of nodes was 3"):
        thinwire.fit(nodes[:2], checkpoint=tmp_path, **ECLK)
    nodes[1][0][17, 3] += 1e-9
    with pytest.raises(InputError, match="node 1 have changed"):
        thinwire.fit(nodes, checkpoint=tmp_path, **ECLK)
    assert contents(tmp_path) == before


def test_a_damaged_generation_is_refused_by_name_and_the_other_still_serves(nodes, tmp_path, saving_every_step):
    with pytest.raises(Crash):
        thinwire.fit(nodes, checkpoint=tmp_path, callback=crash_after(15), **ECLK)
    _, newest = sorted(tmp_path.iterdir())
    whole = newest.read_bytes()
    assert stat.S_IMODE(newest.stat().st_mode) == 0o600
    flipped = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in range(0, len(whole), len(whole) // 9)]
    for damaged in (b"", whole[:-1], whole + b"\0", *flipped):
        newest.write_bytes(damaged)
        before = contents(tmp_path)
        with pytest.raises(InputError, match=f"{newest.name} is damaged"):
            thinwire.fit(nodes, checkpoint=tmp_path, **ECLK)
        assert contents(tmp_path) == before
    newest.unlink()
    assert_same(thinwire.fit(nodes, checkpoint=tmp_path, **ECLK), thinwire.fit(nodes, **ECLK))


def test_a_full_disk_leaves_the_earlier_generations(nodes, tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, os.strerror(28))

    (tmp_path / "notes.txt").write_text("mine")
    thinwire.fit(nodes, checkpoint=tmp_path, max_rounds=30, **ECLK)
    before = contents(tmp_path)
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(InputError, match="cannot write"):
        thinwire.fit(nodes, checkpoint=tmp_path, **ECLK)
    assert contents(tmp_path) == before and "notes.txt" in before


@pytest.mark.parametrize("cost", [0.01, 0.09, 1.0])
def test_saves_come_within_two_seconds_unless_they_would_take_a_twentieth(nodes, tmp_path, monkeypatch, cost):
    clock, saves = SimpleNamespace(now=0.0), []

    def spend(seconds):
        clock.now += seconds

    monkeypatch.setattr(supervisor, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(Journal, "save", lambda *_: (saves.append(clock.now), spend(cost)))
    settings = {**RIDGE, "method": "econtrol-da", "method_options": {"batch": 10}, "max_rounds": 900}
    thinwire.fit(nodes, checkpoint=tmp_path, callback=lambda *_: spend(0.1), **settings)
    gaps = np.diff(saves[:-1])
    assert len(gaps) and cost / gaps.min() <= 0.05 + 1e-9
    assert gaps.max() <= max(2.0, 21 * cost)


@dataclass
class Inner:
    values: object


@dataclass
class Outer:
    later: Inner | None = None
    cache: object = field(default=None, compare=False)


PLAIN = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3)
ARRAYS = arrays.arrays(arrays.floating_dtypes() | arrays.integer_dtypes(), arrays.array_shapes(min_dims=0, min_side=0))
TREES = st.recursive(
    PLAIN | ARRAYS | ARRAYS.map(np.transpose) | st.floats().map(np.float64),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.integers() | st.text(), inner),
    max_leaves=6,
)


@given(TREES)
def test_records_come_back_as_they_were(tree):
    restored = unpack(pack(Outer(Inner(tree), cache=print)), like=Outer())
    assert restored.cache is None
    with np.printoptions(floatmode="unique", threshold=10**6):
        assert repr(restored.later) == repr(Inner(tree))


def test_shared_arrays_stay_shared_and_nothing_is_pickled():
    first, second = unpack(pack([np.ones(3)] * 2))
    assert first is second
    with pytest.raises(ValueError, match="Outer"):
        unpack(pack(Outer()), like=Inner(0))
    with pytest.raises(ValueError, match="pickle"):
        pack(np.array([print]))


def test_a_checkpoint_with_a_node_for_each_part_file_resumes_so(tmp_path):
    """As all that release 0.1.0 saved of such files are."""
    rows = np.random.default_rng(0).normal(size=(3, 50, 3))
    (folder := tmp_path / "rows").mkdir()
    for at, part in enumerate(rows):
        np.savetxt(folder / f"part-0000{at}.csv", part, delimiter=",", header="a,b,y", comments="")
    given = {"target": "y", "loss": "huber", "l2": 0.1, "checkpoint": tmp_path / "saved"}
    with pytest.warns(thinwire.NotConvergedWarning):
        thinwire.fit(folder, node_per_file=True, max_rounds=7, tol=1e-10, **given)
    resumed = thinwire.fit(folder, tol=1e-10, **given)
    assert resumed.converged and resumed.nodes == 3 and resumed.resumed_from_round
    assert thinwire.fit(folder, target="y").nodes == 1
