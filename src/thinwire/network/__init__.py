"""Moving bytes between nodes and counting them. Nothing here knows what a message means."""

from thinwire.network.engine import Engine, LocalEngine
from thinwire.network.network import Inbox, Network, Revealed
from thinwire.network.topology import Topology, make_topology

__all__ = ["Engine", "Inbox", "LocalEngine", "Network", "Revealed", "Topology", "make_topology"]
