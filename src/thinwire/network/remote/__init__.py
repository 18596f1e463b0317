"""The engine for sites: one gRPC stream from each site to the coordinator, under mutual TLS.

`frames` is the encoding, `link` keeps a conversation whole across dropped connections, `hub` is the coordinator's end
and `spoke` a site's. `identity` checks other sites' keys, and `ends` has what an exchange by files shares with them.
"""

from thinwire.network.remote.frames import Reason
from thinwire.network.remote.hub import Hub
from thinwire.network.remote.identity import Identity
from thinwire.network.remote.link import Patience, Restart
from thinwire.network.remote.spoke import Spoke
from thinwire.network.remote.tls import Address, Credentials

__all__ = ["Address", "Credentials", "Hub", "Identity", "Patience", "Reason", "Restart", "Spoke"]
