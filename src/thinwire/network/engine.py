"""What a transport must offer, and the transport that needs no set-up."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from thinwire._utils.errors import NodeError

STOP, NOT_YET = 1, 2  # control flags: to end the run; and not to save it yet


class Note(NamedTuple):
    """What is known of the message being gathered, for a site's log and for a site that wants to read it."""

    contents: Sequence[tuple[str, int]] = ()  # the names and lengths of its runs of numbers
    numbers: Any = None  # a function that gives the first local node's, unmasked
    is_masked: bool = False
    revealed: str = ""  # what the coordinator reads of a single node


NO_NOTE = Note()


class Engine:
    """Carries bytes between processes. A subclass defines `gather` and `broadcast`, and for graphs `swap`.

    Parameters
    ----------
    counts : sequence of int
        How many nodes each process holds. They are numbered in the order of the processes.
    rank : int
        This process's place. Process 0 is the coordinator.
    names : sequence of str, optional
        Of all nodes, for messages.
    """

    is_trusted = True  # whether all processes belong to one user
    purpose = ""  # of the messages being gathered
    note = NO_NOTE
    lane = ""  # the part of a study that they belong to
    masks: Any = None  # the `Masks` of this process's nodes, if their sums are masked
    checks_counts = False  # whether sites hold counts over all of them against their thresholds
    min_batch = 1  # the fewest rows that a message may describe: the strictest site's threshold
    flags = NOT_YET  # this process's, for `confer`

    def __init__(self, counts: Sequence[int], rank: int = 0, names: Sequence[str] | None = None) -> None:
        first = sum(counts[:rank])
        self.rank = rank
        self.counts = list(counts)
        self.nodes = sum(counts)
        self.owners = np.repeat(np.arange(len(counts)), counts)  # each node's process
        self.local = range(first, first + counts[rank])
        self.names = list(names or (f"node {node}" for node in range(self.nodes)))

    def gather(self, messages: list[bytes]) -> list[bytes] | None:
        """Take one message per local node; return every node's on process 0."""
        raise NotImplementedError

    def gather_rows(self, rows: np.ndarray) -> np.ndarray | None:
        """Gather messages of one known length, as the rows of a uint8 array."""
        messages = self.gather([row.tobytes() for row in rows])
        if messages is None:
            return None
        for name, message in zip(self.names, messages, strict=True):
            if len(message) != rows.shape[1]:
                raise NodeError(f"{name} sent {len(message)} bytes where {rows.shape[1]} were due")
        return np.frombuffer(bytearray().join(messages), np.uint8).reshape(self.nodes, rows.shape[1])

    def broadcast(self, message: bytes | None) -> bytes:
        """Return process 0's message in every process."""
        raise NotImplementedError

    def swap(self, outgoing: dict[int, list[bytes]], sources: Sequence[int]) -> dict[int, list[bytes]]:
        """Send to some other processes and receive from `sources`. Only graphs need this."""
        raise NotImplementedError

    def confer(self) -> int:
        """Called between steps: the union of all processes' recent `flags`, the same in each. It is no round.

        A union without NOT_YET also proves that every process has begun the step that just ended.
        """
        return self.flags

    def barrier(self) -> None:
        """Wait until every process has begun the step that just ended. On a star, its round has shown that."""


class LocalEngine(Engine):
    """All nodes in this process."""

    def __init__(self, nodes: int, names: Sequence[str] | None = None) -> None:
        super().__init__([nodes], names=names)

    def gather(self, messages: list[bytes]) -> list[bytes]:
        return messages

    def gather_rows(self, rows: np.ndarray) -> np.ndarray:
        return rows

    def broadcast(self, message: bytes | None) -> bytes:
        assert message is not None
        return message

    def swap(self, outgoing: dict[int, list[bytes]], sources: Sequence[int]) -> dict[int, list[bytes]]:
        return {}
