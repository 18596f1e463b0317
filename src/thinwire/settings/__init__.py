"""Everything that defines a job, apart from its rows."""

from thinwire.settings.fit import MAX_NODES, RunSettings, Settings
from thinwire.settings.path import PathSettings

__all__ = ["MAX_NODES", "PathSettings", "RunSettings", "Settings"]
