"""The engine for sites that open no connection: signed and encrypted files in a folder, however that is shared.

`letters` is the format, `mailbox` finds, checks and keeps the files, and `ends` has the two parts.
"""

from thinwire.network.files.ends import FileHub, FileSpoke
from thinwire.network.files.mailbox import Mailbox, Waiting

__all__ = ["FileHub", "FileSpoke", "Mailbox", "Waiting"]
