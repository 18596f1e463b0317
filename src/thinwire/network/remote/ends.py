"""What the two ends of a run do alike, whether their messages travel over connections or in files."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from thinwire._utils.errors import MessageError, NodeError
from thinwire.network.engine import NO_NOTE, Engine, Note
from thinwire.network.masks import Masks, digest
from thinwire.network.remote.frames import Reason, Start
from thinwire.network.remote.identity import COORDINATOR, Identity, Peer, check_cards

MAX_NODES = 100_000


class Outgoing(NamedTuple):
    """A message on its way out of a site."""

    purpose: str
    payload: bytes
    lane: str = ""
    note: Note = NO_NOTE


class Outlet(Protocol):
    """Is shown every message that a site sends."""

    def admit(self, message: Outgoing) -> None:
        """Before a message that may describe rows. An error keeps the message at the site."""

    def record(self, message: Outgoing) -> None:
        """As any message leaves, also a greeting, a refusal or a confirmation. An error keeps it at the site too."""

    def explain(self, message: Outgoing) -> str:
        """What a message holds, unmasked and in words."""


class CoordinatorEnd(Protocol):
    """Admits sites, and carries the coordinator's messages."""

    def start(self, saves: bool, masked: bool) -> tuple[Engine, Start]:
        """Wait for all sites and begin an attempt."""

    def conclude(self) -> None:
        """The result is saved. Wait until the sites have it too, if that can be known."""

    def close(self, problem: str | None = None) -> None:
        """Tell the sites that all is over, or of the `problem` that ends the run."""


class SiteEnd(Protocol):
    """Finds the coordinator, and carries a site's messages."""

    coordinator: str  # who that is, in words
    peers: Sequence[Peer]  # all sites of the attempt under way, if they were checked

    @property
    def is_under_way(self) -> bool:
        """Whether an earlier command has sent anything for the job, which the site had then approved."""

    def job(self) -> str:
        """Wait for a coordinator, and return what it asks for."""

    def start(self, masked: bool, is_checked: bool, rows: bytes) -> tuple[Engine, Start]:
        """Wait for an attempt to begin. `rows` is a digest of what the site holds, which never leaves it."""

    def confirm(self) -> None:
        """Say that this site has the result, and wait until all have, if that can be known."""

    def give_up(self, reason: Reason) -> None:
        """End the run for all."""

    def close(self) -> None: ...


class RemoteEngine(Engine):
    """One process for each node, of which none trusts another."""

    is_trusted = False

    def __init__(self, start: Start, names: list[str], masks: Masks | None) -> None:
        super().__init__([1] * len(names), start.node, names)
        self.masks, self.min_batch = masks, max(start.min_batch, 1)
        self.checks_counts = start.checks_counts and masks is not None

    def outgoing(self, payload: bytes) -> Outgoing:
        note, self.note = self.note, NO_NOTE
        return Outgoing(self.purpose, payload, self.lane, note)


def coordinator_view(sites: Sequence[str], masked: bool) -> tuple[list[str], Masks | None]:
    """The nodes' names, and masks without any key."""
    return [COORDINATOR, *sites], Masks({}, [], b"") if masked else None


def site_view(
    start: Start, job: str, identity: Identity, secret: Any, masked: bool, is_checked: bool
) -> tuple[list[str], Masks | None, list[Peer]]:
    """The nodes' names, this site's masks, and the sites, once their keys have been held against the authority."""
    try:
        if not 0 < start.node < start.nodes <= MAX_NODES or len(start.cards) != start.nodes - 1:
            raise MessageError("this site has no such place")
        peers = check_cards(identity, start.cards, start.node, secret) if masked or is_checked else []
    except MessageError as error:
        raise NodeError(f"the coordinator's list of sites cannot be used: {error}") from error
    run = digest(start.attempt.encode(errors="replace"), job.encode(errors="replace"))
    masks = Masks({start.node: secret}, [peer.key for peer in peers], run) if masked else None
    names = ["this site" if node == start.node else f"site {node}" for node in range(1, start.nodes)]
    return ["the coordinator", *names], masks, peers
