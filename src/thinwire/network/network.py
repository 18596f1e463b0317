"""The one object through which methods talk."""

import json
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import StrEnum
from functools import cached_property, partial
from typing import Any

import numpy as np

from thinwire._utils.errors import InputError, MessageError, NodeError
from thinwire._utils.jit import in_threads
from thinwire.network.engine import NO_NOTE, Engine
from thinwire.network.fields import Field, Integers, Message
from thinwire.network.ledger import Ledger
from thinwire.network.masked_sums import bounded_sum, wide_sum
from thinwire.network.masks import FEWEST_NODES, MOST_NODES, Masks, digest
from thinwire.network.neighbours import Neighbours
from thinwire.network.topology import Topology

Inbox = dict[int, bytes]  # messages by sending node
CHECK_BITS = 32  # of a zero that ends every masked message: unless the masks cancel, its total is not zero


class Revealed(StrEnum):
    """All that the coordinator can learn of a single node, rather than as a sum over all."""

    COLUMNS = "its columns, levels, labels and counts of rows"
    MOMENTS = "its columns' means and variances"
    FOLDS = "how many of its rows have weight"
    METRICS = "its metrics"
    MAXIMA = "its largest curvatures"
    COMPRESSED = "its compressed gradients"
    ESTIMATES = "the results for its rows alone that the plan asks for"


REVEALED_UNDER_MASKS = (Revealed.COLUMNS, Revealed.ESTIMATES)


class Network:
    """Collective operations over a star (no topology) or a graph. Every process makes the same calls in order.

    What goes to the coordinator is either added up, by `sum` and `sum_encoded`, or read node by node, by the
    operations that name what is `Revealed`. With `masks`, the coordinator can read only the total of a sum, and only
    `REVEALED_UNDER_MASKS` may be read node by node.

    On a star, all gathers up to the next broadcast are one round. On a graph, messages to and from node 0 follow
    a spanning tree and cost a round per hop.
    """

    def __init__(self, engine: Engine, topology: Topology | None = None) -> None:
        self.engine = engine
        self.topology = topology
        self.nodes = engine.nodes
        self.local = engine.local
        self.is_coordinator = engine.rank == 0
        self.ledger = Ledger(self.nodes - 1 if topology is None else len(topology.edges))
        self.supervisor: Any = None  # a `driver.Supervisor`, for all solves on this network
        self.resumed_from_round = 0
        self.revealed: set[Revealed] = set()
        self.masks: Masks | None = engine.masks
        self._note = NO_NOTE
        self._owners = engine.owners.tolist()
        self._parents: list[int] = [0] * self.nodes if topology is None else topology.parents.tolist()
        self._levels = self._tree_levels()
        self._tree_links: slice | np.ndarray = slice(None)
        if topology is not None and self.nodes > 1:
            self._tree_links = topology.link_numbers[np.arange(1, self.nodes), topology.parents[1:]] - 1

    @property
    def round_trip(self) -> int:
        """The rounds that one gather and its broadcast cost."""
        return 1 if self.topology is None else max(1, 2 * len(self._levels))

    @property
    def is_masked(self) -> bool:
        return self.masks is not None

    def mask(self) -> None:
        """Mask all further sums. Sites' engines come with their keys; other processes exchange them here, uncounted."""
        if self.topology is not None or self.nodes > MOST_NODES:
            raise InputError(f"masked sums need a coordinator, no topology, and at most {MOST_NODES:,} nodes")
        if self.nodes < FEWEST_NODES:
            if self.is_coordinator:
                logging.getLogger("thinwire").warning("nothing is masked: that takes two nodes beside the coordinator")
        elif self.masks is None:
            assert self.engine.is_trusted
            self.masks = self.engine.masks = Masks.among_trusted(self.engine)

    def broadcast(self, message: bytes | None, purpose: str) -> bytes:
        """Return the coordinator's message in every process."""
        if self.topology is None:
            message = self.engine.broadcast(message)
            if self.masks is not None:
                self.masks.hear(message)
        else:
            message = self._descend(message)
            self.ledger.rounds += len(self._levels)
        self.ledger.round_is_open = False
        self.ledger.charge(purpose, self._tree_links, len(message))
        return message

    def mix(self, vectors: np.ndarray, purpose: str) -> np.ndarray:
        """Send each local node's float64 row to its neighbours; return the weighted neighbour sums, W @ vectors."""
        self.ledger.rounds += 1
        self.ledger.charge(purpose, slice(None), 2 * 8 * vectors.shape[1])
        return self._neighbours.mix(vectors)

    def sum(self, values: np.ndarray, purpose: str, bound: float | np.ndarray | None = None) -> np.ndarray | None:
        """The sum over all nodes of one float64 row each, on the coordinator.

        Under masks an entry takes 48 bytes, keeps all its digits from 1e-46 to 1e48, and is infinite beyond. A `bound`
        on every node's entries, the same in all processes, makes that 8 bytes, with errors of about 1e-16 times the
        bound. If a node exceeds it by far, all totals are infinite.
        """
        if self.masks is None:
            return self._combine(values, purpose, np.add)
        values = np.asarray(values, np.float64)
        self.describe(numbers=lambda: values[0])
        if bound is None:
            both = self.sum_twofold(values[:, None], purpose)
            return None if both is None else both[0]
        return bounded_sum(partial(self.sum_fields, purpose=purpose), values, bound, self.nodes)

    def all_sum(self, values: np.ndarray, purpose: str, bound: float | np.ndarray | None = None) -> np.ndarray:
        """`sum`, in every process."""
        return self.share(self.sum(values, purpose, bound), values.shape[1], purpose)

    def sum_twofold(self, terms: np.ndarray, purpose: str) -> tuple[np.ndarray, np.ndarray] | None:
        """Under masks: `sum` for `terms` of the shape (local nodes, terms, size), of which nothing is rounded until the
        end. Returns the totals, and what their rounding has left over."""
        return wide_sum(partial(self.sum_fields, purpose=purpose), terms, self.nodes)

    def sum_fields(self, fields: Sequence[Field], purpose: str) -> list[Any] | None:
        """Under masks: the total of each field, on the coordinator. Every masked message is made here."""
        message, rows = self._masked(fields, b"")
        self._count_ascent(purpose, message.size)
        arrived = self._send(self.engine.gather_rows, rows, purpose, fields)
        return None if arrived is None else self.read_masked(message, arrived)

    def gather_masked(self, field: Field, layout: bytes, purpose: str, label: str) -> list[bytes] | None:
        """For a sum whose meaning, the `layout`, may differ between nodes. Only if it does not do the masks cancel."""
        messages = self._send(self.engine.gather, list(map(bytes, self._masked([field], layout)[1])), label, [field])
        self._count_ascent(purpose, _lengths(messages[1:]) if messages else 0)
        return messages

    def read_masked(self, message: Message, rows: np.ndarray) -> list[Any]:
        """The totals of a `message`'s fields, from all its masked `rows`."""
        *totals, zero = message.totals(rows)
        if zero[0]:
            raise NodeError(
                "the masks do not cancel, so a sum is lost: a site has another key, or heard another broadcast, or a "
                "message was repeated or altered; run the same, unchanged release of thinwire everywhere"
            )
        return totals

    def sum_encoded(
        self, encode: Callable[[int], bytes], add: Callable[[int, bytes], None], purpose: str, heavy: bool = False
    ) -> None:
        """A sum in the caller's own encoding. Each local node `add`s its children's messages to its subtotal, and then
        sends `encode` of that; both take its local index. With `heavy`, the nodes of a star encode in threads."""
        assert self.masks is None

        def receive(index: int, inbox: Inbox) -> int:
            for child, message in inbox.items():
                try:
                    add(index, message)
                except MessageError:
                    with self.reading(child):  # too slow to enter for every message
                        raise
            return index

        def send(index: int, inbox: Inbox) -> bytes:
            return encode(receive(index, inbox) if inbox else index)

        receive(0, self._reduce(send, purpose, heavy) or {})

    def reveal(
        self, what: Revealed, send: Callable[[int, Inbox], bytes], purpose: str, heavy: bool = False
    ) -> Inbox | None:
        """Each node but node 0 sends `send(local index, its children's messages)`. The coordinator gets node 0's."""
        self._note_revealed(what)
        return self._reduce(send, purpose, heavy)

    def reveal_rows(self, what: Revealed, rows: np.ndarray, purpose: str) -> np.ndarray | None:
        """`reveal` for one uint8 row of a fixed length per node, on a star. The coordinator gets all nodes' rows."""
        self._note_revealed(what)
        return self._gather_rows(rows, purpose)

    def maximum(self, values: np.ndarray, purpose: str) -> np.ndarray | None:
        """Like `sum`, but the coordinator must read each node's row."""
        self._note_revealed(Revealed.MAXIMA)
        return self._combine(values, purpose, np.maximum)

    def share(self, values: np.ndarray | None, count: int, purpose: str) -> np.ndarray:
        """Broadcast `count` float64 values."""
        message = self.broadcast(None if values is None else np.asarray(values, np.float64).tobytes(), purpose)
        received = self.floats(message, count)
        if purpose == "setup" and not self.engine.is_trusted:
            self._expect_finite(0, received)
        return received

    def floats(self, message: bytes, count: int) -> np.ndarray:
        """A broadcast as `count` float64 values."""
        if len(message) != 8 * count:
            raise NodeError(f"{self.engine.names[0]} sent {len(message)} bytes where {8 * count} were due")
        return np.frombuffer(bytearray(message))

    def agree(
        self,
        what: Revealed,
        reports: list[Any],
        decide: Callable[[list[Any]], Any],
        purpose: str = "setup",
        label: str = "",
    ) -> Any:
        """Reveal one JSON value per node, and return the coordinator's `decide(all reports)` everywhere.

        The engine is told the `label`, if there is one, in place of the purpose.
        """

        def relay(index: int, inbox: Inbox) -> bytes:
            return b",".join([to_json(reports[index]), *inbox.values()])

        self._note_revealed(what)
        inbox, heard = self._reduce(relay, purpose, label=label), [reports[0]]
        for child, message in (inbox or {}).items():
            with self.reading(child):
                heard += from_json(b"[" + message + b"]")
        if inbox is not None and len(heard) != self.nodes:
            raise NodeError(f"{len(heard)} reports came from {self.nodes} nodes")
        return self.decide(lambda: decide([heard[place] for place in np.argsort(self._walk())]), purpose)

    def decide(self, decision: Callable[[], Any], purpose: str = "setup") -> Any:
        """The JSON value that `decision` gives on the coordinator, or its `InputError`, everywhere."""
        reply = None
        if self.is_coordinator:
            try:
                reply = to_json(decision())
            except InputError as error:
                if not self.engine.is_trusted:  # the error may quote one node's cells, so the others are not told it
                    raise
                reply = b"!" + str(error).encode(errors="replace")
            except (TypeError, ValueError, LookupError, OverflowError) as error:
                if self.engine.is_trusted:
                    raise
                raise NodeError("a site sent a malformed report") from error
        reply = self.broadcast(reply, purpose)
        if reply.startswith(b"!"):
            raise InputError(reply[1:].decode(errors="replace"))
        with self.reading(0):
            return from_json(reply)

    def describe(self, *contents: tuple[str, int], numbers: Callable[[], np.ndarray] | None = None) -> None:
        """For a site that wants to read its next message: the names and lengths of the runs of numbers in it, and a
        function that gives those. What is said first holds."""
        if not self.engine.is_trusted:
            self._note = self._note._replace(
                contents=self._note.contents or contents, numbers=self._note.numbers or numbers
            )

    def announce(self, values: np.ndarray | None, count: int) -> np.ndarray:
        """`share` for figures of the result, which ride on the last broadcast and so cost no round."""
        rounds, received = self.ledger.rounds, self.share(values, count, "result")
        self.ledger.rounds = rounds
        return received

    def final_counts(self) -> tuple[int, int, int]:
        """Tell every process the rounds, the busiest link's bytes and all bytes, this message included."""
        after = self.ledger.copy()
        after.charge("result", self._tree_links, 3 * 8)
        own = np.array([after.rounds, after.bytes_per_link, after.bytes_total]) if self.is_coordinator else None
        rounds, per_link, total = np.nan_to_num(self.announce(own, 3)).tolist()
        return int(rounds), int(per_link), int(total)

    @contextmanager
    def reading(self, sender: int) -> Iterator[None]:
        """Name the sender if its message turns out malformed."""
        try:
            yield
        except MessageError as error:
            raise NodeError(f"{self.engine.names[sender]} sent a malformed message: {error}") from error

    def _masked(self, fields: Sequence[Field], layout: bytes) -> tuple[Message, np.ndarray]:
        assert self.masks is not None
        message = Message([*fields, Integers(np.zeros((len(self.local), 1), np.int64), CHECK_BITS)], self.nodes)
        masks = self.masks.draw(self.local, len(message.bits), digest(message.bits.tobytes(), layout))
        return message, message.pack(message.limbs + masks)

    def _send(self, gather: Callable[[Any], Any], messages: Any, purpose: str, fields: Sequence[Field] = ()) -> Any:
        """Tell the engine what it is given."""
        if fields:
            self.describe(numbers=partial(_own_numbers, fields))
            self._note = self._note._replace(is_masked=True)
        self.engine.purpose, self.engine.note, self._note = purpose, self._note, NO_NOTE
        return gather(messages)

    def _note_revealed(self, what: Revealed) -> None:
        if self.masks is not None and what not in REVEALED_UNDER_MASKS:
            raise InputError(f"this job reads of each node {what}, which masks forbid; it can run with --no-masked")
        if not self.engine.is_trusted:
            self._note = self._note._replace(revealed=what)
        self.revealed.add(what)

    def _gather_rows(self, rows: np.ndarray, purpose: str) -> np.ndarray | None:
        """Send one uint8 row per local node; the coordinator gets all nodes' rows. For stars."""
        assert self.topology is None
        self._count_ascent(purpose, rows.shape[1])
        return self._send(self.engine.gather_rows, rows, purpose)

    def _reduce(
        self, send: Callable[[int, Inbox], bytes], purpose: str, heavy: bool = False, label: str = ""
    ) -> Inbox | None:
        """Pass messages up the tree. Each node but node 0 sends `send(local index, its children's messages)`.

        The coordinator gets node 0's inbox. With `heavy`, the nodes of a star encode in threads.
        """
        if self.topology is not None:
            return self._reduce_on_graph(send, purpose)
        senders = range(self.is_coordinator, len(self.local))
        own = in_threads(lambda index: send(index, {}), senders) if heavy else [send(index, {}) for index in senders]
        messages = self._send(self.engine.gather, [b""] * self.is_coordinator + own, label or purpose)
        self._count_ascent(purpose, _lengths(messages[1:]) if messages else 0)
        return None if messages is None else dict(enumerate(messages[1:], 1))

    def _combine(self, values: np.ndarray, purpose: str, combine: np.ufunc) -> np.ndarray | None:
        values = np.ascontiguousarray(values, np.float64)
        if self.topology is None:
            self.describe(numbers=lambda: values[0])
            rows = self._gather_rows(values.view(np.uint8), purpose)
            if rows is not None and purpose == "setup" and not self.engine.is_trusted:
                for node, row in enumerate(rows.view(np.float64)):
                    self._expect_finite(node, row)
            return None if rows is None else combine.reduce(rows.view(np.float64))

        def subtotal(index: int, inbox: Inbox) -> np.ndarray:
            return combine.reduce([values[index], *map(np.frombuffer, inbox.values())])

        inbox = self._reduce(lambda index, inbox: subtotal(index, inbox).tobytes(), purpose)
        return None if inbox is None else subtotal(0, inbox)

    def _expect_finite(self, sender: int, values: np.ndarray) -> None:
        """Only for set-up. Later, a sum that is not finite means overflow, which methods and checks handle."""
        if not np.isfinite(values).all():
            raise NodeError(f"{self.engine.names[sender]} sent a malformed message: a value is not finite")

    def _count_ascent(self, purpose: str, sizes: int | np.ndarray) -> None:
        if self.topology is not None:
            self.ledger.rounds += max(1, len(self._levels))
        elif not self.ledger.round_is_open:
            self.ledger.rounds += 1
            self.ledger.round_is_open = True
        self.ledger.charge(purpose, self._tree_links, sizes)

    def _reduce_on_graph(self, send: Callable[[int, Inbox], bytes], purpose: str) -> Inbox | None:
        inboxes: dict[int, Inbox] = defaultdict(dict)
        sizes = [b""] * len(self.local)
        for level in reversed(self._levels):
            sent = {}
            for node in filter(self.local.__contains__, level):
                sent[node] = send(node - self.local.start, inboxes.pop(node, {}))
                sizes[node - self.local.start] = len(sent[node]).to_bytes(8)
            for (child, parent), message in self._deliver([(node, self._parents[node]) for node in level], sent):
                inboxes[parent][child] = message
        measured = self.engine.gather(sizes)  # bookkeeping for the ledger, of which no method learns
        self._count_ascent(purpose, np.array(list(map(int.from_bytes, measured[1:])), np.int64) if measured else 0)
        return inboxes[0] if self.is_coordinator else None

    def _descend(self, message: bytes | None) -> bytes:
        for level in self._levels if len(self.engine.counts) > 1 else ():
            hops = [(self._parents[node], node) for node in level]
            for _, received in self._deliver(hops, dict.fromkeys(self.local, message or b"")):
                message = received
        assert message is not None
        return message

    def _deliver(self, hops: list[tuple[int, int]], sent: dict[int, bytes]) -> list[tuple[tuple[int, int], bytes]]:
        """Carry `sent[source]` over each (source, destination) hop; return the hops that end here."""
        outgoing: dict[int, list[bytes]] = defaultdict(list)
        for source, destination in hops:
            if source in self.local:
                outgoing[self._owners[destination]].append(sent[source])
        arriving = [hop for hop in hops if hop[1] in self.local]
        own = outgoing.pop(self.engine.rank, [])
        sources = sorted({self._owners[source] for source, _ in arriving} - {self.engine.rank})
        incoming = self.engine.swap(outgoing, sources) | {self.engine.rank: own}
        queues = {rank: iter(messages) for rank, messages in incoming.items()}
        return [(hop, next(queues[self._owners[hop[0]]])) for hop in arriving]

    @cached_property
    def _neighbours(self) -> Neighbours:
        assert self.topology is not None
        return Neighbours(self.topology.weights, self.engine)

    @cached_property
    def _children(self) -> dict[int, list[int]]:
        children = defaultdict(list)
        for node, parent in enumerate(self._parents[1:], 1):
            children[parent].append(node)
        return children

    def _tree_levels(self) -> list[list[int]]:
        levels, level = [], self._children[0]
        while level:
            levels.append(level)
            level = sorted(child for node in level for child in self._children.get(node, ()))
        return levels

    def _walk(self) -> list[int]:
        """Nodes in the order in which relayed messages arrive: each before its children."""
        order, pending = [], [0]
        while pending:
            order.append(pending.pop())
            pending += reversed(self._children.get(order[-1], []))
        return order


def _own_numbers(fields: Sequence[Any]) -> np.ndarray:
    """What the first local node has put into the first field; the others hold flags."""
    return np.atleast_2d(fields[0].values[0]).sum(axis=0)


def _lengths(messages: list[bytes]) -> np.ndarray:
    return np.fromiter(map(len, messages), np.int64, len(messages))


def to_json(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def from_json(message: bytes) -> Any:
    try:
        return json.loads(message)
    except (ValueError, RecursionError) as error:
        raise MessageError("it is not JSON") from error
