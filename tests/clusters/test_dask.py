"""Fits to Dask's frames and arrays give the model of the pooled rows, and its users' faults give prompt errors."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from local_clusters import dask_client, run_example
from oracle import make_rows
from scipy import sparse
from sklearn import linear_model

import thinwire

pytest.importorskip("distributed")
import dask
import dask.array as da
import dask.dataframe as dd
from distributed import wait

MODEL = {"target": "y", "drop": ["z"], "weights": "w", "loss": "logistic", "l2": 0.01, "tol": 1e-10}
SLOW = {"method": "eclk", "tol": 1e-300, "max_rounds": 10**9}  # never ends by itself


@pytest.fixture(scope="module")
def client():
    with dask.config.set({"distributed.deploy.lost-worker-timeout": "10m"}), dask_client() as started:  # slow restarts
        yield started


def placed(client, *parts):
    """A frame whose partitions lie on given workers: each part is a worker's number and its rows."""
    workers = sorted(client.nthreads())
    futures = [client.submit(lambda rows: rows, rows, workers=[workers[at]], pure=False) for at, rows in parts]
    frame = dd.from_delayed(futures, meta=parts[0][1].iloc[:0], verify_meta=False).persist()
    wait(frame)
    return frame


@pytest.fixture
def frame(client, table):
    return placed(client, *((at // 3, table.iloc[at * 150 : (at + 1) * 150]) for at in range(6)))


def assert_pooled(result, table, nodes):
    pooled = thinwire.fit(table, **MODEL)
    assert result.converged and result.nodes == nodes and result.counts.used == len(table)
    assert result.features == pooled.features and result.objective == pytest.approx(pooled.objective, rel=1e-9)


def assert_idle(client):
    deadline = time.monotonic() + 20
    while any(client.run(lambda dask_worker: len(dask_worker.active_threads)).values()):
        assert time.monotonic() < deadline
        time.sleep(0.1)


@pytest.mark.filterwarnings("error")
def test_each_worker_is_a_node_and_no_row_moves(client, frame, table):
    def received():
        return sum(client.run(lambda dask_worker: dask_worker.state.transfer_incoming_count_total).values())

    before, result = received(), thinwire.fit(frame, **MODEL)
    assert received() == before
    assert_pooled(result, table, 2)
    assert result.history and result.bytes_total > 0
    found = thinwire.evaluate(result, frame)
    assert found.pooled == pytest.approx(thinwire.evaluate(result, table).pooled)


def test_a_path_and_a_graph_method(frame, table):
    settings = {"target": "z", "columns": ["a", "b", "kind"]}
    alone, found = (thinwire.path(data, alphas=4, cv=2, tol=1e-10, **settings) for data in (table, frame))
    np.testing.assert_allclose(found.coefs, alone.coefs, atol=1e-3)
    relayed = thinwire.fit(frame, l2=0.1, topology="ring", **settings)
    assert relayed.converged and relayed.objective == pytest.approx(thinwire.fit(table, l2=0.1, **settings).objective)


@pytest.mark.parametrize("block", [np.asarray, sparse.csr_array])
def test_arrays_in_any_chunks(client, block):
    X, y = make_rows("logistic")
    weights, lazy = np.linspace(1, 2, len(y)), da.from_array(X, (70, 5)).map_blocks(block)
    settings = {"loss": "logistic", "l1": 0.01, "tol": 1e-10}
    result = thinwire.fit((lazy, da.from_array(y, 33), weights), **settings)
    assert result.objective == pytest.approx(thinwire.fit((X, y, weights), **settings).objective, rel=1e-9)
    chances = result.predict_proba(lazy)
    assert isinstance(chances, da.Array)
    np.testing.assert_allclose(chances.compute(), result.predict_proba(X))
    with pytest.raises(thinwire.InputError, match="each of the 240 rows"):
        thinwire.fit((lazy, y[1:]), **settings)


def test_estimators_agree_with_scikit_learn(frame, table):
    names = ["a", "b", "c"]
    theirs = linear_model.LogisticRegression(tol=1e-10, solver="newton-cholesky").fit(table[names], table.y, table.w)
    for X, y, weights in [
        (frame[names], frame.y, frame.w),
        (frame[[*names, "y", "w"]], "y", "w"),
        (frame[names], table.y.to_numpy(), table.w.to_numpy()),
        (frame[names].values, frame.y, frame.w.values),
    ]:
        ours = thinwire.LogisticRegression(tol=1e-12).fit(X, y, weights)
        np.testing.assert_allclose(ours.coef_, theirs.coef_, atol=1e-4)
        assert ours.engine == "auto" and list(ours.classes_) == ["no", "yes"]
        assert list(ours.predict(X).compute()) == list(theirs.predict(table[names]))
        assert ours.score(X, y, weights) == pytest.approx(theirs.score(table[names], table.y, table.w))
    assert thinwire.LassoCV(alphas=3, cv=2).fit(frame[names], frame.z).converged_


def test_rows_are_paired_with_their_own_targets_or_refused(client, table):
    rows, names = dd.from_pandas(table, npartitions=4), ["a", "b"]
    expected, some = thinwire.Ridge().fit(table[names], table.z).coef_, rows[rows.w > 1]
    merged = rows.merge(dd.from_pandas(table[["kind"]].drop_duplicates(), 2), on="kind", broadcast=False)
    for X, y in (rows[names], dd.from_pandas(table.z, 4)), (merged[names], merged.z):
        np.testing.assert_allclose(thinwire.Ridge().fit(X, y).coef_, expected, rtol=1e-4)
    for X, y in [
        (some[names].reset_index(drop=True), rows.z.reset_index(drop=True)),
        (some[names], rows.z),
        (rows[names], some.z),
        (rows[names].repartition(npartitions=2), rows.z),
        (rows[names].sort_values("a"), rows.z),
    ]:
        with pytest.raises(thinwire.InputError, match="do not have the same rows"):
            thinwire.Ridge().fit(X, y)


def test_predictions_are_lazy_and_keep_the_index(frame, table):
    result = thinwire.fit(table, **MODEL)
    result.predict(frame.map_partitions(lambda rows: 1 / 0, meta=frame._meta))
    some = frame[frame.kind == "y"]  # which empties partitions
    scored = some.assign(label=result.predict(some), chance=result.predict_proba(some)["yes"]).compute()
    rows = table[table.kind == "y"]
    assert list(scored.label) == list(result.predict(rows))
    np.testing.assert_allclose(scored.chance, result.predict_proba(rows)[:, 1])


def test_empty_partitions_and_workers_without_rows(client, table):
    none = table.iloc[:0]
    assert_pooled(thinwire.fit(placed(client, (0, none), (0, table[:9]), (1, table[9:]), (1, none)), **MODEL), table, 2)
    assert_pooled(thinwire.fit(placed(client, (0, none), (1, table)), **MODEL), table, 1)
    assert_pooled(thinwire.fit(placed(client, (1, table)), **MODEL), table, 1)
    with pytest.raises(thinwire.InputError, match="no rows"):
        thinwire.fit(placed(client, (0, none), (1, none)), **MODEL)


@pytest.mark.filterwarnings("error")
def test_rows_sorted_by_class_are_one_coding(client, table):
    rows = table.assign(y=np.digitize(table.z, [0, 1]), b=table.b + 1e5 * (table.z > 1))
    result = thinwire.fit(placed(client, (0, rows[rows.y < 2]), (1, rows[rows.y == 2])), **MODEL | {"tol": 1e-6})
    assert result.classes == [0, 1, 2] and result.converged


def test_two_fits_at_once_on_one_thread_each(frame, table):
    with ThreadPoolExecutor(3) as pool:
        for future in [pool.submit(thinwire.fit, frame, **MODEL) for _ in range(6)]:
            assert_pooled(future.result(120), table, 2)


def test_one_workers_error_or_warning_reaches_the_user(client, frame, table):
    holed = table.assign(a=table.a.where(table.index != 700))
    with pytest.raises(thinwire.InputError, match=r"worker tcp:.*, partition 2, row 100: first of the missing"):
        thinwire.fit(placed(client, (0, holed[:500]), (1, holed[500:600]), (1, holed[600:])), **MODEL)
    with pytest.raises(thinwire.NodeError, match="ZeroDivisionError"):
        thinwire.fit(frame, callback=lambda run, _: 1 / run.network.is_coordinator < 0, **MODEL)
    with pytest.raises(ZeroDivisionError):
        thinwire.fit(frame.map_partitions(lambda rows: 1 / 0, meta=frame._meta), **MODEL)
    for _ in range(2):
        with pytest.warns(thinwire.NotConvergedWarning):
            thinwire.fit(frame, **MODEL | {"max_rounds": 3})
    assert_idle(client)


def test_formulas_masks_hashing_and_a_start(frame, table, tmp_path):
    settings = {"formula": "y ~ a * kind + ns(b, df = 3)", "where": "w < 1.9", "loss": "logistic", "inference": True}
    alone, found = thinwire.fit(table, **settings), thinwire.fit(frame, masked=True, **settings)
    np.testing.assert_allclose(found.to_frame(), alone.to_frame(), rtol=0.01, atol=1e-3)
    np.testing.assert_allclose(found.predict_proba(frame).compute(), found.predict_proba(table))
    (hashed := thinwire.fit(table, hashed={"kind": 8}, **MODEL)).save(tmp_path / "model.json")
    found = thinwire.fit(frame, hashed={"kind": 8}, start=tmp_path / "model.json", **MODEL)
    assert found.objective == pytest.approx(hashed.objective, rel=1e-9) and found.rounds <= 3


def test_repeated_partitions_count_each_time(frame, table):
    assert thinwire.fit(dd.concat([frame, frame]), **MODEL).counts.used == 2 * len(table)
    assert thinwire.fit(frame.partitions[[0, 0, 3, 5]], **MODEL).counts.used == 600


def test_the_manuals_example(client, monkeypatch, tmp_path):
    monkeypatch.setattr("distributed.Client", lambda: client)
    monkeypatch.chdir(tmp_path)
    client.run(os.chdir, tmp_path)
    names = run_example("distributed")
    assert names["result"].converged and dd.read_parquet("scored").risk.between(0, 1).all().compute()


def test_what_depends_on_placement_is_refused(frame):
    for keywords in {"site_intercepts": True}, {"nodes": 3}:
        with pytest.raises(thinwire.InputError, match="compute"):
            thinwire.fit(frame, **MODEL | keywords)
    with pytest.raises(thinwire.InputError, match="not several"):
        thinwire.fit([frame, frame], **MODEL)
    assert thinwire.fit(frame, nodes=3, engine="local", **MODEL).nodes == 3
    alone = thinwire.Ridge(engine="local").fit(frame[["b", "kind"]], frame.z)
    assert list(alone.feature_names_in_) == ["b", "kind"] and alone.score(frame, "z") > 0


def test_ctrl_c_frees_the_workers(client, frame, table):
    timer = threading.Timer(2, signal.pthread_kill, (threading.get_ident(), signal.SIGINT))
    timer.start()
    with pytest.raises(KeyboardInterrupt):
        thinwire.fit(frame, callback=lambda *_: time.sleep(0.05), **MODEL | SLOW)
    assert_idle(client)
    assert_pooled(thinwire.fit(frame, **MODEL), table, 2)


@pytest.mark.parametrize(("ranks", "victim"), [(2, 0), (2, 1), (1, 0)])
def test_a_worker_dies_and_is_restarted(client, table, ranks, victim):
    def die(run, _):
        if run.network.engine.rank == victim:
            os._exit(1)

    with pytest.raises(thinwire.NodeError, match=r"worker tcp:.* stopped during the fit"):
        thinwire.fit(placed(client, (0, table[:400]), (ranks - 1, table[400:])), callback=die, **MODEL)
    client.wait_for_workers(2, 120)
    assert_idle(client)


def test_the_cluster_is_restarted(client, frame):
    restart = threading.Timer(3, client.restart)
    restart.start()
    with pytest.raises(thinwire.NodeError):
        thinwire.fit(frame, callback=lambda *_: time.sleep(0.05), **MODEL | SLOW)
    restart.join()
