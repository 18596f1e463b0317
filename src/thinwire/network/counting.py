"""The first round of a masked job: reports that the coordinator reads, and counts of which it reads only the totals."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from thinwire._utils.errors import InputError, MessageError, NodeError
from thinwire.network.fields import Integers, Message
from thinwire.network.ledger import Ledger
from thinwire.network.network import CHECK_BITS, Network, Revealed, to_json

AGREEMENT, THRESHOLDS = "agreement", "thresholds"  # what engines are told of the purpose of these messages
COUNT_BITS, GUARD_BITS = 40, 16


class Guard(Protocol):
    """A site's check of counts over all sites. No other sum leaves before it has passed."""

    contents: Sequence[tuple[str, int]]  # what the last counts were, as `Network.describe` takes it

    def count(self, outline: Any, cap: int) -> np.ndarray:
        """This site's counts for the columns and levels of `outline`, none above `cap`."""

    def check(self, totals: np.ndarray) -> None:
        """Raise an error if the site declines."""


class Counting:
    """The masked counts that go with one agreement. Each process makes the same calls.

    Counts mean the same at two nodes only if they follow the same `outline`, which is any JSON value. It enters the
    masks, so counts that do not belong together cannot be added up. The guards' bytes are not in the ledger: like the
    greetings, they belong to the admission of sites, and a job in one process has none.
    """

    def __init__(self, network: Network, guard: Guard | None) -> None:
        self._network, self._guard, self._uncounted = network, guard, copy.copy(network)
        self._uncounted.ledger = Ledger(network.ledger.links)
        self._counts: list[bytes] | None = None
        self._guards: list[bytes] | None = None

    def send(self, outline: Any, counts: np.ndarray, names: Sequence[str]) -> None:
        """One row of `counts` for each local node, and their `names`. The coordinator's is ignored."""
        network, layout = self._network, to_json(outline)
        network.describe(*((name, 1) for name in names))
        self._counts = network.gather_masked(Integers(counts, COUNT_BITS), layout, "setup", AGREEMENT)
        if network.engine.checks_counts:
            self._send_guard(outline)

    def check_again(self) -> None:
        """One round for the guards alone, whose counts follow the agreed features."""
        self._network.ledger.rounds += 1
        self._send_guard(None)
        self.check()

    def agree(self, reports: list[Any], decide: Callable[[list[Any]], Any]) -> Any:
        return self._network.agree(Revealed.COLUMNS, reports, decide, label=AGREEMENT)

    def totals(self, size: int) -> list[int]:
        """On the coordinator, if all outlines were the same: the sum of the other nodes' `size` counts."""
        totals = self._added(self._counts, COUNT_BITS)
        if len(totals) != size or totals.min() < 0:
            raise NodeError("a site sent malformed counts")
        return totals.tolist()

    def check(self) -> None:
        """Tell the sites the totals of their guards' counts."""
        network = self._uncounted
        if not network.engine.checks_counts:
            return
        own = self._added(self._guards, GUARD_BITS).astype("<u2").tobytes() if network.is_coordinator else None
        message = network.broadcast(own, THRESHOLDS)
        if self._guard is not None:
            with network.reading(0):
                if len(message) % 2:
                    raise MessageError("its length is wrong")
                self._guard.check(np.frombuffer(message, "<u2").astype(np.int64))

    def _send_guard(self, outline: Any) -> None:
        network, cap = self._uncounted, min(255, (2**GUARD_BITS - 1) // self._network.nodes)
        own = np.zeros(0, np.int64) if self._guard is None else self._guard.count(outline, cap)
        network.describe(*self._guard.contents if self._guard else ())
        self._guards = network.gather_masked(Integers(own[None], GUARD_BITS), to_json(outline), THRESHOLDS, THRESHOLDS)

    def _added(self, messages: list[bytes] | None, bits: int) -> np.ndarray:
        assert messages is not None
        count, rest = divmod(8 * len(messages[1]) - CHECK_BITS, bits)
        if rest or count < 0 or len(set(map(len, messages[1:]))) > 1:
            raise InputError("the sites' counts do not fit together; run the same release of thinwire everywhere")
        fields = [Integers(np.zeros((1, size), np.int64), each) for size, each in ((count, bits), (1, CHECK_BITS))]
        rows = np.frombuffer(bytearray().join(messages[1:]), np.uint8).reshape(len(messages) - 1, -1)
        return self._network.read_masked(Message(fields, self._network.nodes), rows)[0]
