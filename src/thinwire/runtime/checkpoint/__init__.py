"""Saving a job's solves and resuming them. Nothing here knows any one method, or what the solves are for."""

from thinwire.runtime.checkpoint.store import CheckpointError, Folder, saved_nodes
from thinwire.runtime.checkpoint.supervisor import declare, is_in_turn, lend_interrupts, supervise

__all__ = ["CheckpointError", "Folder", "declare", "is_in_turn", "lend_interrupts", "saved_nodes", "supervise"]
