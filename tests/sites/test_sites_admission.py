import os
import stat
import subprocess
import sys

import grpc
import pytest
from loopback import HOST

import thinwire
from thinwire import InputError, NodeError
from thinwire.network.remote import frames
from thinwire.sites import join, make_certificates, serve

TALK = f"/{frames.SERVICE}/{frames.METHOD}"


def test_keys_are_private_and_never_overwritten(tmp_path):
    umask = os.umask(0)
    try:
        folders = make_certificates(tmp_path, "fit.example.org, 10.0.0.1", "a, zürich")
    finally:
        os.umask(umask)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "coordinator", "zürich"]
    for folder in folders.values():
        assert stat.S_IMODE((folder / "key.pem").stat().st_mode) == 0o600
        assert [path.name for path in folder.iterdir() if b"PRIVATE" in path.read_bytes()] == ["key.pem"]
    key = (folders["a"] / "key.pem").read_bytes()
    with pytest.raises(InputError, match="never overwritten"):
        make_certificates(tmp_path, HOST, "a")
    assert (folders["a"] / "key.pem").read_bytes() == key


@pytest.mark.parametrize(
    ("host", "sites"),
    [(HOST, name) for name in ("../up", "a,A", "coordinator", "", "3", "x" * 65)] + [("h:70", "a"), ("0.0.0.0", "a")],
)
def test_bad_names_are_refused_before_anything_is_written(tmp_path, host, sites):
    with pytest.raises(InputError):
        make_certificates(tmp_path / "certs", host, sites)
    assert not list(tmp_path.iterdir())


def test_strangers_are_turned_away_and_the_run_goes_on(consortium, shards, tmp_path):
    served = consortium.serve(None, "a,b", l2=0.1)
    first = consortium.join("a", shards[0])
    consortium.hear("site a joined")

    foreign = make_certificates(tmp_path, HOST, "b")["b"]
    with pytest.raises(InputError, match="one authority"):
        consortium.join("b", shards[2], certs=foreign).result(15)
    (foreign / "ca.pem").write_bytes((consortium.certs / "b" / "ca.pem").read_bytes())
    with pytest.raises(InputError, match="does not accept the certificate"):
        consortium.join("b", shards[2], certs=foreign).result(15)
    with pytest.raises(InputError, match="named a is connected already"):
        consortium.join("a", shards[2]).result(15)
    with pytest.raises(InputError, match="c is not one of this run's sites"):
        consortium.join("c", shards[2]).result(15)
    with pytest.raises(InputError, match="host name"):
        consortium.join("b", shards[2], f"localhost:{consortium.port}").result(15)

    ca, key, cert = ((consortium.certs / "b" / name).read_bytes() for name in ("ca.pem", "key.pem", "cert.pem"))
    hello, direct = frames.encode(frames.Hello("x", "", 0, False, 1, True, [])), [("grpc.enable_http_proxy", 0)]
    clients = [
        (None, hello, "UNAVAILABLE"),
        (grpc.ssl_channel_credentials(ca), hello, "UNAVAILABLE"),
        (grpc.ssl_channel_credentials(ca, key, cert), b"\x80\x04junk", "not JSON"),
        (grpc.ssl_channel_credentials(ca, key, cert), b'[99,"x"]', "protocol 99"),
    ]
    for secure, greeting, complaint in clients:
        address = consortium.address
        channel = grpc.secure_channel(address, secure, direct) if secure else grpc.insecure_channel(address, direct)
        with channel, pytest.raises(grpc.RpcError, match=complaint):
            next(channel.stream_stream(TALK)(iter([greeting]), timeout=10))

    second = consortium.join("b", shards[1])
    alone = thinwire.fit(shards[:2], l2=0.1)
    for future in (served, first, second):
        assert future.result(60).objective == pytest.approx(alone.objective, rel=1e-6)


def test_mistaken_folders_and_addresses_are_named(certs, shards, consortium):
    with pytest.raises(InputError, match="lacks ca"):
        join(consortium.address, shards[0], certs=certs)
    with pytest.raises(InputError, match="not for a site"):
        join(consortium.address, shards[0], certs=certs / "coordinator")
    with pytest.raises(InputError, match="not for a coordinator"):
        serve(listen=consortium.address, sites=1, certs=certs / "a")
    with pytest.raises(InputError, match="HOST:PORT"):
        join(HOST, shards[0], certs=certs / "a")
    with pytest.raises(NodeError, match="no coordinator answered"):
        join(consortium.address, shards[0], certs=certs / "a", timeout=0.2)
    served = consortium.serve(None, "a,b", timeout=2)
    consortium.hear("listening")
    with pytest.raises(InputError, match="in use"):
        serve(listen=consortium.address, sites=1, certs=certs / "coordinator")
    with pytest.raises(NodeError, match="site b stayed away"):
        consortium.join("a", shards[0]).result(15)
    with pytest.raises(NodeError, match="1 of 2 sites"):
        served.result(15)


@pytest.mark.parametrize(
    "settings",
    [{"method": "ds-admm"}, {"topology": "ring"}, {"nodes": 2}, {"penalty": thinwire.ElasticNetPenalty(1.0)}],
)
def test_what_sites_cannot_do_is_refused_before_listening(consortium, caplog, settings):
    with pytest.raises(InputError, match=r"one process or MPI|one node"):
        consortium.serve(**settings).result(15)
    assert "listening" not in caplog.text


def test_help_loads_no_heavy_library():
    check = "import sys, thinwire.cli; sys.exit(bool({'numpy', 'grpc', 'cryptography'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
