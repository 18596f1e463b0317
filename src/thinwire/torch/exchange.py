"""Averaging compressed messages with traffic that does not grow with the number of ranks.

Compressed messages cannot be added up in transit. So each rank owns a slice of the entries. It receives that slice of
every rank's message, compresses their mean again, and sends the result to all. As in a ring all-reduce, a rank sends
and receives 2 (n - 1) / n messages' worth of bytes.
"""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from thinwire.torch.callbacks import lent


def shares(count: int, ranks: int) -> list[int]:
    """How many of `count` things each rank gets."""
    return [count * (rank + 1) // ranks - count * rank // ranks for rank in range(ranks)]


class SliceExchange:
    """The two collectives, for slices of these lengths in bytes. Wait for each `Work` before reading its buffer.

    A short vector of uncompressed notes travels along, and is sliced among the owners too. Unless the caller
    `keeps_work` to the end of the process, the exit waits until the collectives have let go of their tensors.
    """

    def __init__(
        self, lengths: Sequence[int], notes: int, note_type: torch.dtype, group: dist.ProcessGroup, keeps_work: bool
    ) -> None:
        self._keeps_work = keeps_work
        self._group, self._note_type, self._own = group, note_type, lengths[group.rank()]
        self._note_counts = shares(notes, group.size())
        self._pieces = [
            size
            for pair in zip(lengths, self._note_counts, strict=True)
            for size in (pair[0], pair[1] * note_type.itemsize)
        ]
        self._totals = [sum(self._pieces[2 * rank : 2 * rank + 2]) for rank in range(group.size())]
        self.message_bytes = sum(self._totals)

    def to_owners(self, slices: Sequence[Tensor], notes: Tensor) -> tuple[dist.Work, Tensor]:
        pairs = zip(slices, notes.split(self._note_counts), strict=True)
        outgoing = torch.cat([piece.view(torch.uint8) for pair in pairs for piece in pair if len(piece)])
        return self._swap(outgoing, self._totals, [self._totals[self._group.rank()]] * self._group.size())

    def owned(self, buffer: Tensor) -> tuple[Tensor, Tensor]:
        """What `to_owners` brought: this rank's slice and its notes, with a row from each rank."""
        rows = buffer.view(self._group.size(), self._totals[self._group.rank()])
        return rows[:, : self._own], self._as_notes(rows[:, self._own :].flatten()).view(
            len(rows), self._note_counts[self._group.rank()]
        )

    def from_owners(self, own_slice: Tensor, own_notes: Tensor) -> tuple[dist.Work, Tensor]:
        reply = torch.cat([own_slice, *([own_notes.view(torch.uint8)] if len(own_notes) else [])])
        return self._swap(reply.repeat(self._group.size()), [len(reply)] * self._group.size(), self._totals)

    def replies(self, buffer: Tensor) -> tuple[Sequence[Tensor], Tensor]:
        """What `from_owners` brought: each owner's slice, and all the notes."""
        pieces = buffer.split(self._pieces)
        return pieces[::2], self._as_notes(torch.cat(pieces[1::2]))

    def _swap(self, outgoing: Tensor, sent: list[int], received: list[int]) -> tuple[dist.Work, Tensor]:
        buffer = outgoing.new_empty(sum(received))
        into, outgoing = (buffer, outgoing) if self._keeps_work else (lent(buffer), lent(outgoing))
        return dist.all_to_all_single(into, outgoing, received, sent, self._group, async_op=True), buffer

    def _as_notes(self, raw: Tensor) -> Tensor:
        notes = raw.new_empty(len(raw) // self._note_type.itemsize, dtype=self._note_type)  # aligned, unlike `raw`
        if len(notes):
            notes.view(torch.uint8).copy_(raw)
        return notes
