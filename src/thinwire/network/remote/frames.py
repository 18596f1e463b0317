"""What crosses a connection: one JSON greeting each way, then frames with an 8-byte header."""

import struct
from enum import IntEnum
from typing import Any, NamedTuple

from thinwire._utils.errors import MessageError
from thinwire.data.structure import matches
from thinwire.network.engine import NOT_YET, STOP
from thinwire.network.network import from_json, to_json

PROTOCOL = 3  # raise it whenever the bytes of any message change, a method's included
SERVICE, METHOD = "thinwire.Sites", "Talk"
MAX_MESSAGE = 2**30
HEADER = struct.Struct("<BBHI")
EPOCHS, COUNTS = 2**16, 2**32  # both numbers wrap around


class Kind(IntEnum):
    DATA = 0  # one message of a gather or a broadcast
    START = 1  # to a site: run the job from the top, in a new epoch
    DONE = 2  # from a site: it has the result. To a site: all have
    ABORT = 3  # from a site: a `Reason`. To a site: text
    PIECE = 4  # the start of a long payload, which the next frames go on with
    RECEIPT = 5  # for a piece: a sender that hears nothing would take a slow link for a dead one


class Reason(IntEnum):
    """All that a site says when it gives up. Its own error may quote a cell, and stays at the site."""

    FAILURE = 0
    INPUT = 1
    POLICY = 2
    CHECKPOINT = 3
    SETTINGS = 4
    FOLDS = 5
    STORAGE = 6
    MEMORY = 7
    JOB = 8
    UNMASKED = 9

    @classmethod
    def of(cls, number: Any) -> "Reason":
        return cls(number if matches(number, range(len(cls))) else 0)

    @property
    def is_refusal(self) -> bool:
        return self in (Reason.POLICY, Reason.FOLDS, Reason.JOB, Reason.UNMASKED)

    @property
    def text(self) -> str:
        return (
            "failed",
            "cannot use its data with these settings",
            "declines under its privacy thresholds",
            "has a checkpoint that is damaged, or was made with other data or settings",
            "joined this run under other settings",
            "declines folds that hold so few of its rows, or of a class or level (use fewer folds, or --cv sites)",
            "cannot write to its disk, which may be full",
            "ran out of memory",
            "does not agree to this job, or to its plan, columns or sites",
            "declines a job whose sums are not masked, as it has not been given --allow-unmasked",
        )[self]


class Frame(NamedTuple):
    kind: Kind
    flags: int
    epoch: int  # frames of an abandoned attempt are dropped
    payload: bytes

    def encode(self, received: int) -> bytes:
        """`received` acknowledges that many frames of the peer."""
        return HEADER.pack(self.kind, self.flags, self.epoch, received % COUNTS) + self.payload

    @classmethod
    def decode(cls, message: bytes) -> tuple["Frame", int]:
        if len(message) < HEADER.size:
            raise MessageError("a frame ends early")
        kind, flags, epoch, received = HEADER.unpack_from(message)
        if kind > max(Kind) or flags & ~(STOP | NOT_YET):
            raise MessageError("a frame is of an unknown kind")
        return cls(Kind(kind), flags, epoch, message[HEADER.size :]), received


class Hello(NamedTuple):
    """A site's greeting. Its name is in its certificate."""

    process: str  # random; tells a site that dials again from a second one with the same name
    link: str  # the conversation that it wants to go on with, if any
    received: int
    saves: bool  # whether it keeps checkpoints
    min_batch: int
    checks_counts: bool  # whether it has a threshold for counts
    card: list  # its certificate, and a fresh key for masks with its signature


class Welcome(NamedTuple):
    link: str
    received: int
    job: str  # JSON, which this layer does not read


class Start(NamedTuple):
    node: int
    nodes: int
    saves: bool  # whether every process keeps checkpoints
    min_batch: int  # the strictest site's; methods size their steps by it, so all must use the same
    checks_counts: bool  # whether any site has a threshold for counts
    attempt: str  # random; a site makes masks for it only once
    cards: list  # all sites'


def encode(note: Hello | Welcome | Start) -> bytes:
    return to_json([PROTOCOL, *note])


def decode(kind: Any, message: bytes) -> Any:
    items = from_json(message)
    if not (isinstance(items, list) and items and matches(items[0], int)):
        raise MessageError("it has no protocol version")
    if items[0] != PROTOCOL:
        raise MessageError(
            f"it speaks protocol {items[0]}, not {PROTOCOL}; run the same release of thinwire everywhere"
        )
    if not matches(items[1:], tuple(kind.__annotations__.values())):
        raise MessageError(f"it is not a {kind.__name__.lower()} message")
    return kind(*items[1:])
