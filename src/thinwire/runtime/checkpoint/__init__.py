"""Saving a job's solves and resuming them. Nothing here knows any one method, or what the solves are for."""

from thinwire.runtime.checkpoint.store import CheckpointError, Folder
from thinwire.runtime.checkpoint.supervisor import declare, supervise

__all__ = ["CheckpointError", "Folder", "declare", "supervise"]
