"""The backend and the engine of workers that each have a link to the coordinator."""

import json
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import islice
from operator import or_

from thinwire.clusters.links import Address, Link, LinkError, Links
from thinwire.network.engine import Engine
from thinwire.runtime.backends import Backend


@dataclass(frozen=True)
class Roster:
    """The workers of a fit by rank, and where the first one listens."""

    names: Sequence[str]
    address: Address
    join_seconds: float  # how long they wait for each other to start


class StarBackend(Backend):
    """Joins the other workers. Its `peers` are all others for the coordinator, and the coordinator for those."""

    def __init__(self, links: Links, roster: Roster, rank: int, listener: socket.socket | None) -> None:
        self.rank, self.ranks, self.is_cancelled = rank, len(roster.names), links.is_cancelled
        self.peers: list[Link] = []
        if rank:
            self.peers = [links.dial(roster.address, roster.names[0], roster.join_seconds)]
            self.peers[0].send([rank.to_bytes(4)])
        elif listener is not None:
            with listener:
                callers = links.accept(listener, self.ranks - 1, roster.join_seconds)
            for other, link in sorted((int.from_bytes(link.receive()), link) for link in callers):
                link.peer = roster.names[other]
                self.peers.append(link)

    def make_engine(self, names: Sequence[str]) -> Engine:
        return StarEngine(self, names)


class StarEngine(Engine):
    """The coordinator also relays what neighbours in a graph send each other."""

    def __init__(self, backend: StarBackend, names: Sequence[str]) -> None:
        self.rank, self._peers, self._is_cancelled = backend.rank, backend.peers, backend.is_cancelled
        reports = self._collect(json.dumps(list(names)).encode())
        everyone = list(map(json.loads, reports))
        counts = json.loads(self.broadcast(json.dumps(list(map(len, everyone))).encode()))
        super().__init__(counts, self.rank, [name for own in everyone for name in own])

    def gather(self, messages: list[bytes]) -> list[bytes] | None:
        if self.rank:
            self._peers[0].send(messages)
            return None
        counted = zip(self._peers, self.counts[1:], strict=True)
        return messages + [link.receive() for link, count in counted for _ in range(count)]

    def broadcast(self, message: bytes | None) -> bytes:
        if self.rank:
            return self._peers[0].receive()
        if self._is_cancelled():  # a lone worker has no link that would notice
            raise LinkError("the fit was cancelled")
        assert message is not None
        for link in self._peers:
            link.send([message])
        return message

    def swap(self, outgoing: dict[int, list[bytes]], sources: Sequence[int]) -> dict[int, list[bytes]]:
        if self.rank:
            _post(self._peers[0], outgoing)
            return _fetch(self._peers[0])
        posted = [outgoing, *map(_fetch, self._peers)]
        own, *others = (
            {source: sent[rank] for source, sent in enumerate(posted) if rank in sent} for rank in range(len(posted))
        )
        for link, incoming in zip(self._peers, others, strict=True):
            _post(link, incoming)
        return own

    def confer(self) -> int:
        return self.broadcast(bytes([reduce(or_, b"".join(self._collect(bytes([self.flags]))), 0)]))[0]

    def barrier(self) -> None:
        self.confer()

    def _collect(self, message: bytes) -> list[bytes]:
        """One message from each process, on the coordinator."""
        if self.rank:
            self._peers[0].send([message])
            return []
        return [message, *(link.receive() for link in self._peers)]


def _post(link: Link, by_rank: dict[int, list[bytes]]) -> None:
    index = json.dumps([(int(rank), len(messages)) for rank, messages in by_rank.items()]).encode()
    link.send([index, *(message for messages in by_rank.values() for message in messages)])


def _fetch(link: Link) -> dict[int, list[bytes]]:
    return {rank: list(islice(iter(link.receive, None), count)) for rank, count in json.loads(link.receive())}
