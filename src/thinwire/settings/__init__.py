"""Everything that defines a job, apart from its rows. Importing it loads no numerical library, so help is instant."""

from thinwire.settings.docstrings import documented, takes
from thinwire.settings.fit import MAX_NODES, RunSettings, Settings
from thinwire.settings.path import PathSettings

__all__ = ["MAX_NODES", "PathSettings", "RunSettings", "Settings", "documented", "takes"]

documented(Settings)
documented(PathSettings)
