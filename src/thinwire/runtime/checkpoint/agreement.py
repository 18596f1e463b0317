"""What all processes must decide alike before they resume. The ledger does not count these messages."""

import logging
from collections.abc import Callable
from typing import Any

from thinwire._utils.errors import MessageError
from thinwire.data.structure import matches
from thinwire.network import Network
from thinwire.network.network import from_json, to_json
from thinwire.runtime.checkpoint.identity import digest
from thinwire.runtime.checkpoint.store import Position

log = logging.getLogger("thinwire")
PURPOSE = "checkpoint"


def agree_on_generation(
    network: Network, checksums: list[str], held: list[Position]
) -> tuple[list[str], Position | None]:
    """A digest of all processes' checksums for each format, and the newest generation that all hold.

    A checksum is empty if the process cannot give it, and then so is that digest.
    """

    def decide(reports: list[Any]) -> list[Any]:
        by_node, holdings = zip(*reports, strict=True)
        common = set.intersection(*(set(map(tuple, holding)) for holding in holdings))
        if any(holdings) and not common:
            lacking = [name for name, holding in zip(network.engine.names, holdings, strict=True) if not holding]
            log.warning(f"starting afresh: no checkpoint is held by {', '.join(lacking[:5]) or 'all nodes alike'}")
        return [[digest(parts) if all(parts) else "" for parts in zip(*by_node, strict=True)], sorted(common)[-1:]]

    everyone, named = _confer(network, [checksums, held], decide, ((str,) * len(checksums), [(int, int)]))
    newest = max(map(tuple, named), default=None)
    with network.reading(0):
        if newest is not None and newest not in held:
            raise MessageError("it names a checkpoint that is not here")
    return everyone, newest


def holds_everywhere(network: Network, holds_here: bool) -> bool:
    return bool(_confer(network, holds_here, all, bool))


def _confer(network: Network, report: Any, decide: Callable[[list[Any]], Any], pattern: Any) -> Any:
    """The coordinator's decision on every node's report. Reports and the decision have the same `pattern`."""

    def read(sender: int, message: bytes) -> Any:
        with network.reading(sender):
            if not matches(value := from_json(message), pattern):
                raise MessageError("it is not a report on checkpoints")
        return value

    engine = network.engine
    engine.purpose = PURPOSE
    messages = engine.gather([to_json(report)] * len(engine.local))
    reply = None if messages is None else to_json(decide([read(*sent) for sent in enumerate(messages)]))
    return read(0, engine.broadcast(reply))
