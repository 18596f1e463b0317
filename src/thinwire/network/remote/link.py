"""One conversation between a site and the coordinator, which outlives the connections that carry it."""

import threading
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from numbers import Real

from thinwire._utils.errors import InputError, MessageError
from thinwire.network.remote.frames import COUNTS, MAX_MESSAGE, Frame, Kind

POLL_SECONDS = 0.1  # a wait looks up this often, for failures elsewhere
PARTING_SECONDS = 5.0  # for the last frames to arrive
MAX_BACKLOG = 2 * MAX_MESSAGE  # bytes received and not yet read
PIECE = 2**17  # bytes; a dropped connection loses no more of a long message than was under way
FRAME_COST = 200  # what a frame adds to the backlog beside its payload


class Restart(Exception):
    """A process was replaced by a new one, so all run the job again, from the checkpoint if there is one."""


@dataclass(frozen=True)
class Patience:
    """How long a peer may stay away, in seconds. One that answers heartbeats is waited for without limit."""

    absence: float = 60.0
    gathering: float = 600.0  # for the sites to arrive at first

    @classmethod
    def of(cls, timeout: float | None) -> "Patience":
        if timeout is not None and not (isinstance(timeout, Real) and 0 < timeout < 1e9):
            raise InputError(f"the timeout must be a positive number of seconds, not {timeout}")
        return cls() if timeout is None else cls(timeout, timeout)

    @property
    def heartbeat(self) -> float:
        """The silence after which a heartbeat is sent. Its answer may take twice as long."""
        return min(max(self.absence / 6, 1.0), 5.0)


class Link:
    """Frames are kept until the peer acknowledges them, and sent again on the next connection. Thread-safe.

    Connections are numbered, and only the latest may send or receive.
    """

    def __init__(self, token: str) -> None:
        self.token = token
        self.received = 0
        self.absent_since: float | None = time.monotonic()
        self._changed = threading.Condition()
        self._inbox: deque[Frame] = deque()
        self._outbox: deque[Frame] = deque()
        self._pieces: list[bytes] = []
        self._acknowledged = self._sent = self._connection = self._backlog = 0
        self._closing = False

    def send(self, frame: Frame) -> None:
        if len(frame.payload) > MAX_MESSAGE:
            raise InputError(f"a message of {len(frame.payload):,} bytes passes the limit of {MAX_MESSAGE:,}")
        *pieces, last = [frame.payload[at : at + PIECE] for at in range(0, len(frame.payload) or 1, PIECE)]
        with self._changed:
            self._outbox += [*(Frame(Kind.PIECE, 0, 0, piece) for piece in pieces), frame._replace(payload=last)]
            self._changed.notify_all()

    def receive(self, seconds: float = POLL_SECONDS) -> Frame | None:
        with self._changed:
            if not self._changed.wait_for(lambda: self._inbox, seconds):
                return None
            self._backlog -= len(self._inbox[0].payload) + FRAME_COST
            return self._inbox.popleft()

    def close(self) -> None:
        """Let `outgoing` end once all is sent."""
        with self._changed:
            self._closing = True
            self._changed.notify_all()

    def away_for(self) -> float:
        since = self.absent_since
        return 0.0 if since is None else time.monotonic() - since

    def connect(self, peer_received: int) -> tuple[int, int]:
        """Returns the new connection's number, and the frames that came on earlier ones."""
        with self._changed:
            self._acknowledge(peer_received)
            self._connection += 1
            self._sent, self.absent_since = self._acknowledged, None
            self._changed.notify_all()
            return self._connection, self.received

    def disconnect(self, connection: int) -> bool:
        """Returns whether it was the latest."""
        with self._changed:
            if connection != self._connection:
                return False
            self._connection += 1
            self.absent_since = time.monotonic()
            self._changed.notify_all()
            return True

    def outgoing(self, connection: int) -> Iterator[bytes]:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: connection != self._connection or self._unsent() or self._closing)
                if connection != self._connection or not self._unsent():
                    return
                frame = self._outbox[self._sent - self._acknowledged]
                self._sent += 1
            yield frame.encode(self.received)

    def accept(self, connection: int, message: bytes) -> Frame:
        frame, peer_received = Frame.decode(message)
        with self._changed:
            if connection == self._connection:
                self._acknowledge(peer_received)
                self._take(frame)
                self._changed.notify_all()
        return frame

    def _take(self, frame: Frame) -> None:
        self.received += 1
        if frame.kind == Kind.RECEIPT:
            return
        self._backlog += len(frame.payload) + FRAME_COST * (frame.kind != Kind.PIECE)
        if self._backlog > MAX_BACKLOG or (frame.kind == Kind.PIECE and len(frame.payload) != PIECE):
            raise MessageError("it sends more than was asked for, or in pieces of the wrong size")
        self._pieces.append(frame.payload)
        if frame.kind == Kind.PIECE:
            self._outbox.append(Frame(Kind.RECEIPT, 0, 0, b""))
        else:
            self._inbox.append(frame._replace(payload=b"".join(self._pieces)))
            self._pieces.clear()

    def _unsent(self) -> int:
        return self._acknowledged + len(self._outbox) - self._sent

    def _acknowledge(self, peer_received: int) -> None:
        count = (peer_received - self._acknowledged) % COUNTS
        if count > self._sent - self._acknowledged:
            raise MessageError("it acknowledges frames that were never sent")
        for _ in range(count):
            self._outbox.popleft()
        self._acknowledged += count
