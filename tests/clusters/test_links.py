"""Only the processes of one fit can link up, and no wait outlasts a peer."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from oracle import make_rows, shards

import thinwire
from thinwire.clusters.links import LinkError, Links, listen, make_key
from thinwire.clusters.star import Roster, StarBackend

pytest.importorskip("cryptography")


def test_strangers_are_turned_away_and_the_fit_goes_on():
    key, message = make_key(), np.random.default_rng(0).bytes(3_000_000)
    with listen("127.0.0.1") as listener, Links(key) as hub, ThreadPoolExecutor() as pool:
        address, accepted = listener.getsockname(), pool.submit(hub.accept, listener, 1, 60)
        with socket.create_connection(address) as stranger:
            stranger.sendall(b"GET / HTTP/1.0\r\n\r\n")
        with pytest.raises(LinkError), Links(make_key()) as other_fit:
            other_fit.dial(address, "the hub", 60)
        with Links(key) as own:
            sent = pool.submit(own.dial(address, "the hub", 60).send, [message, b""])
            (link,) = accepted.result()
            assert (link.receive(), link.receive(), sent.result()) == (message, b"", None)
        with pytest.raises(LinkError, match="stopped"):
            link.receive()


def test_a_wait_ends_with_its_time_or_its_fit():
    with listen("127.0.0.1") as listener:
        with pytest.raises(thinwire.NodeError, match="2 workers did not join"):
            Links(make_key()).accept(listener, 2, 0.01)
        threading.Timer(0.01, (cancelled := threading.Event()).set).start()
        with pytest.raises(LinkError, match="cancelled"):
            Links(make_key(), cancelled.is_set).accept(listener, 1)


@pytest.mark.parametrize("keywords", [{"l1": 0.01}, {"l2": 0.1, "method": "ds-admm", "topology": "ring"}])
def test_linked_processes_give_the_bits_of_one(keywords, tmp_path):
    nodes, key, listener = shards(*make_rows("logistic")), make_key(), listen("127.0.0.1")
    roster, keywords = Roster("abc", listener.getsockname(), 60), keywords | {"loss": "logistic"}

    def take_part(rank):
        with Links(key) as links:
            backend = StarBackend(links, roster, rank, listener)
            own = [nodes[at] for at in backend.share(len(nodes))]
            return thinwire.fit(own, engine=backend, checkpoint=tmp_path, **keywords)

    alone = thinwire.fit(nodes, **keywords)
    with ThreadPoolExecutor(3) as pool:
        for result in pool.map(take_part, range(3)):
            assert (result.coef == alone.coef).all() and result.rounds == alone.rounds
