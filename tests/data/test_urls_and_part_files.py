"""Files at URLs read as local ones do, and the part files of a data set make one node."""

import functools
import gzip
import http.server
import logging
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from oracle import make_rows
from pyarrow import fs
from sklearn.datasets import dump_svmlight_file

import thinwire
from thinwire.runtime.inputs import own_rows

MODEL = {"target": "y", "loss": "logistic", "l2": 0.01, "tol": 1e-10}
X, Y = make_rows("logistic", width=3)
TABLE = pd.DataFrame(X, columns=["a", "b", "c"]).assign(y=Y, day=np.repeat(["mon", "tue we", "we%20d"], 80))


class Rank(thinwire.Backend):
    def __init__(self, rank):
        self.rank, self.ranks = rank, 2


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("store")
    TABLE.to_parquet(folder / "log", partition_cols=["day"], max_rows_per_file=20, row_group_size=20)
    (folder / "log" / "_SUCCESS").touch()
    TABLE.to_csv(folder / "all rows.csv", index=False)
    TABLE.to_excel(folder / "all.xlsx", index=False)
    TABLE.to_stata(folder / "all.dta", write_index=False)
    TABLE.to_feather(folder / "all.feather")
    (folder / "all.csv.gz").write_bytes(gzip.compress((folder / "all rows.csv").read_bytes()))
    dump_svmlight_file(X, Y, str(folder / "all.svm"), zero_based=False)
    (folder / "delta" / "_delta_log").mkdir(parents=True)
    (folder / "delta" / "_delta_log" / "0.json").write_text("{}")
    TABLE.to_parquet(folder / "delta" / "part-0.parquet")
    return folder


@pytest.fixture(scope="module")
def s3(folder):
    """The bucket of a server on the loopback interface, which holds the folder's files."""
    server = pytest.importorskip("moto.server").ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = "http://{}:{}".format(*server.get_host_and_port())
    keys = {"ACCESS_KEY_ID": "x", "SECRET_ACCESS_KEY": "x", "DEFAULT_REGION": "us-east-1"}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (keys | {"ENDPOINT_URL_S3": endpoint, "EC2_METADATA_DISABLED": "true"}).items():
            patch.setenv(f"AWS_{name}", value)
        store = fs.S3FileSystem(endpoint_override=endpoint, region="us-east-1", allow_bucket_creation=True)
        store.create_dir("bucket")
        for file in filter(lambda path: path.is_file(), folder.rglob("*")):
            with store.open_output_stream(f"bucket/{file.relative_to(folder)}", compression=None) as stream:
                stream.write(file.read_bytes())
        yield "s3://bucket"
    server.stop()


def assert_pooled(result, table=TABLE):
    pooled = thinwire.fit(table, **MODEL)
    assert result.counts.used == len(table) and result.objective == pytest.approx(pooled.objective, rel=1e-9)
    assert sorted(result.features) == sorted(pooled.features)


@pytest.mark.parametrize("name", ["all rows.csv", "all.csv.gz", "all.xlsx", "all.dta", "all.feather", "log", "log/"])
def test_every_format_from_s3(s3, name):
    assert_pooled(thinwire.fit(f"{s3}/{name}", **MODEL))


def test_the_command_predictions_and_metrics_take_urls(s3, folder, monkeypatch, tmp_path):
    from thinwire.cli import main

    saved = str(tmp_path / "model.json")
    monkeypatch.setattr("sys.argv", ["thinwire", "fit", f"{s3}/all.svm", "--loss=logistic", "--l2=1", "--out", saved])
    try:
        main()
    except SystemExit as ended:
        assert not ended.code
    model = thinwire.Model.load(saved)
    assert (model.predict(f"{s3}/all.svm") == model.predict(folder / "all.svm")).all()
    assert thinwire.evaluate(model, f"{s3}/all.svm").pooled == thinwire.evaluate(model, folder / "all.svm").pooled


def test_each_rank_fetches_only_its_own_files(s3, caplog):
    fetched = []
    for rank in range(2):
        caplog.clear()
        with caplog.at_level(logging.INFO, "werkzeug"):
            (rows,) = own_rows(f"{s3}/log", thinwire.Settings(**MODEL), Rank(rank))
        requests = (line.partition("GET /bucket/log/")[2] for line in caplog.messages)
        fetched.append({request.split()[0] for request in requests if request})
        assert len(rows) == 120
    assert len(fetched[0]) == len(fetched[1]) == 6 and not fetched[0] & fetched[1]


def test_errors_name_the_url_but_no_secret(s3):
    with pytest.raises(thinwire.InputError, match=r"^s3://bucket/absent.csv: cannot be read: No such file"):
        thinwire.fit("s3://user:secret@bucket/absent.csv?region=us-east-1", **MODEL)
    for name in "delta", "delta/part-0.parquet":
        with pytest.raises(thinwire.InputError, match="s3://bucket/delta: this is a table of the Delta format"):
            thinwire.fit(f"{s3}/{name}", **MODEL)
    with pytest.raises(thinwire.InputError, match="nothing://a/b: cannot be opened"):
        thinwire.fit("nothing://a/b", **MODEL)


def test_other_filesystems(folder):
    assert_pooled(thinwire.fit((folder / "log").as_uri(), **MODEL))
    memory = pytest.importorskip("fsspec").filesystem("memory")
    memory.put(str(folder / "log"), "/thinwire/log", recursive=True)
    assert_pooled(thinwire.fit("memory://thinwire/log", **MODEL))


def test_a_web_server_without_ranges(folder):
    pytest.importorskip("aiohttp")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        for name in "all.csv.gz", "all.feather":
            result = thinwire.fit(f"http://127.0.0.1:{server.server_port}/{name}?token=secret", **MODEL)
            assert_pooled(result)
            assert "secret" not in str(result.to_json())
        server.shutdown()


def test_part_files_are_one_node_unless_nodes_matter(folder):
    grouped, apart = (thinwire.fit(folder / "log", node_per_file=each, **MODEL) for each in (False, True))
    assert_pooled(grouped)
    assert (grouped.nodes, apart.nodes) == (1, 12)
    assert thinwire.fit(folder / "log", site_intercepts=True, drop=["day"], **MODEL).nodes == 12
    assert thinwire.path(folder / "log", target="y", alphas=2, cv="sites").nodes == 12


def test_each_data_set_is_a_node_and_named_files_stay_nodes(tmp_path):
    table = TABLE.assign(note=lambda rows: np.where(rows.a > 0, "high", "low"))
    for at, rows in enumerate(np.array_split(np.arange(len(table)), 80)):
        (tmp_path / ("north" if at < 70 else "south")).mkdir(exist_ok=True)
        table.iloc[rows].to_csv(tmp_path / ("north" if at < 70 else "south") / f"part-{at:05}.csv", index=False)
    (tmp_path / "north" / "part-00099.csv").touch()
    table.iloc[:0].to_csv(tmp_path / "north" / "part-00098.csv", index=False)
    result = thinwire.fit([tmp_path / "north", tmp_path / "south"], **MODEL)
    assert_pooled(result, table)
    assert result.nodes == 2
    for name in "site1.csv", "site2.csv", "particles.csv":
        table.to_csv(tmp_path / "south" / name, index=False)
    assert thinwire.fit(tmp_path / "south", **MODEL).nodes == 4
    assert thinwire.fit(sorted((tmp_path / "south").glob("part-*")), **MODEL).nodes == 10
    assert thinwire.fit(sorted((tmp_path / "north").glob("part-*")), **MODEL).nodes == 1


@pytest.mark.parametrize("keywords", [{}, {"categorical": ["hour"]}, {"hashed": {"hour": 64}}])
def test_padded_keys_are_the_numbers_that_arrow_reads(tmp_path, keywords):
    TABLE.assign(hour=np.tile(["00", "01", "09", "10"], 60)).to_parquet(tmp_path / "log", partition_cols=["hour"])
    (tmp_path / "log" / "hour=01_$folder$").touch()  # as Hadoop marks a folder in a store
    result = thinwire.fit(tmp_path / "log", **MODEL, **keywords)
    (tmp_path / "log" / "hour=01_$folder$").unlink()
    rows = pd.read_parquet(tmp_path / "log")
    np.testing.assert_allclose(result.predict_proba(rows), result.predict_proba(tmp_path / "log"))
    (tmp_path / "log" / "hour=10").rename(tmp_path / "log" / "hour=late")
    with pytest.raises(thinwire.InputError, match="both hour=late and hour=00"):
        thinwire.fit(tmp_path / "log", **MODEL, **keywords)


def test_models_at_urls(s3):
    (result := thinwire.fit(TABLE, **MODEL)).save(f"{s3}/models/today.json")
    assert (thinwire.Model.load(Path(f"{s3}/models/today.json")).coef == result.coef).all()
    assert thinwire.fit(TABLE, start=f"{s3}/models/today.json", **MODEL).converged
    with pytest.raises(thinwire.InputError, match="cannot write s3://absent/m"):
        result.save("s3://absent/m.json")


def test_what_is_no_file_is_named_as_such(tmp_path):
    with pytest.raises(thinwire.InputError, match="wildcards are not expanded"):
        thinwire.fit(tmp_path / "*.parquet", **MODEL)
    with pytest.raises(thinwire.InputError, match="not a frame"):
        thinwire.fit(TABLE, **MODEL).model.write_predictions(TABLE, tmp_path / "scored.csv")
    with pytest.raises(thinwire.InputError, match="not a URL"):
        thinwire.fit(TABLE, checkpoint="memory://saved", **MODEL)
