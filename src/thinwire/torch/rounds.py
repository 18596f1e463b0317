"""One round of `CompressedUpdates`: average the ranks' changes to the weights, through the owners of slices."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from thinwire.torch.compressors import UpdateCodec, UpdateCompressor, make_update_codec
from thinwire.torch.exchange import SliceExchange
from thinwire.torch.memory import working_dtype
from thinwire.torch.signs import BLOCK

ERROR_KEPT = 0.8  # of what a round leaves unsent. Old errors describe a model that has moved on
CORRECTION_KEPT = 0.998  # in a round. Otherwise rounding would pile up in the corrections' sum, which should be zero
# Entries handled at once, which bounds the temporary memory: few enough for a CPU's cache, or enough to occupy a GPU.
CPU_CHUNK, GPU_CHUNK = 1 << 17, 1 << 24


class _Piece(NamedTuple):
    parameter: int
    entries: slice  # in the order of the parameter's memory


class _Chunk(NamedTuple):
    pieces: list[_Piece]
    entries: slice  # among all parameters' entries
    message: slice  # within its owner's slice of a message
    codec: UpdateCodec


class Rounds:
    """The weights that all ranks share, and two bfloat16 memories: 8 bytes for each float32 parameter.

    `errors` is what this rank has yet to send. On its own slice a rank sends itself nothing, so there the same memory
    holds the error of compressing the mean. `corrections` is for `CompressedUpdates` to add to the gradients.
    """

    def __init__(self, parameters: Sequence[Tensor], compressor: UpdateCompressor, group: dist.ProcessGroup) -> None:
        self.parameters, self._group = list(parameters), group
        self.anchors = [_flat(each).to(working_dtype(each.dtype), copy=True) for each in parameters]
        sizes, device = [parameter.numel() for parameter in parameters], parameters[0].device
        self.errors, self.corrections = (torch.zeros(sum(sizes), dtype=torch.bfloat16, device=device) for _ in range(2))
        pairs = zip(self.corrections.split(sizes), parameters, strict=True)
        self.correction_views = [flat.as_strided(like.shape, like.stride()) for flat, like in pairs]
        self._slices = _lay_out(sizes, compressor, group.size(), device)
        self._lengths = [chunks[-1].message.stop if chunks else 0 for chunks in self._slices]
        self._exchange = SliceExchange(self._lengths, 2 + len(sizes), torch.float32, group, keeps_work=False)
        self.message_bytes = self._exchange.message_bytes

    def anchor(self) -> None:
        """Take the present weights as the shared ones."""
        for anchor, parameter in zip(self.anchors, self.parameters, strict=True):
            anchor.copy_(_flat(parameter))

    def rewind(self) -> None:
        """Go back to the shared weights."""
        for anchor, parameter in zip(self.anchors, self.parameters, strict=True):
            _flat(parameter).copy_(anchor)

    def run(self, is_stepping: bool, gains: Tensor, outer_steps: Sequence[float]) -> tuple[bool, float | None]:
        """Move all ranks to the same new weights: each parameter by its outer step times the mean change.

        Return whether any rank is still stepping, and how many times longer a rank's change was than the mean,
        if all ranks made a whole round of steps. A parameter's correction grows by its mean gain times what this
        rank's change had beyond the mean. A gain of NaN on any rank holds it still.
        """
        weights, exchange, rank = [_flat(each) for each in self.parameters], self._exchange, self._group.rank()
        sent = self.errors.new_zeros(sum(self._lengths), dtype=torch.uint8).split(self._lengths)
        square = gains.new_zeros(())
        for owner, chunk in self._chunks():
            change = self._change(chunk, weights)
            square += change.dot(change)
            if owner != rank:
                self._compress(chunk, change, sent[owner])
        notes = torch.cat(
            [gains.new_tensor([is_stepping]), (square if is_stepping else square * torch.nan)[None], gains]
        )
        received, notes = exchange.owned(_arrived(*exchange.to_owners(sent, notes)))
        others = [row for sender, row in enumerate(received) if sender != rank]
        for chunk in self._slices[rank]:
            self._compress(chunk, _add(chunk, others, 1.0, self._change(chunk, weights)), sent[rank])
        totals, notes = exchange.replies(_arrived(*exchange.from_owners(sent[rank], notes.mean(0))))

        stepping, own_square, *mean_gains = notes.tolist()
        square.zero_()
        for owner, chunk in self._chunks():
            mean = _add(chunk, [totals[owner]], 1 / self._group.size(), square.new_zeros(sum(chunk.codec.sizes)))
            square += mean.dot(mean)
            for (at, entries), piece in zip(chunk.pieces, mean.split(chunk.codec.sizes), strict=True):
                weights[at][entries].copy_(self.anchors[at][entries].add_(piece, alpha=outer_steps[at]))
            # Exactly what each rank contributed, so that the corrections of all ranks add up to zero.
            if owner == rank:
                self._correct(chunk, _add(chunk, others, -1.0, mean.mul_(len(others))), mean_gains)
            else:
                self._correct(chunk, _add(chunk, [sent[owner]], 1.0, mean.neg_()), mean_gains)
        shared_square = square.item()
        return stepping > 0, (own_square / shared_square) ** 0.5 if own_square > 0 and shared_square > 0 else None

    def _chunks(self) -> Iterator[tuple[int, _Chunk]]:
        return ((owner, chunk) for owner, chunks in enumerate(self._slices) for chunk in chunks)

    def _change(self, chunk: _Chunk, weights: list[Tensor]) -> Tensor:
        """Measured from the anchor as the parameter holds it, so that rounding to half precision is no change."""
        change = self.errors.new_empty(sum(chunk.codec.sizes), dtype=torch.float32)
        for (at, entries), piece in zip(chunk.pieces, change.split(chunk.codec.sizes), strict=True):
            torch.sub(weights[at][entries], self.anchors[at][entries].to(weights[at].dtype), out=piece)
        return change

    def _compress(self, chunk: _Chunk, change: Tensor, message: Tensor) -> None:
        errors = self.errors[chunk.entries]
        chunk.codec.compress(change.add_(errors, alpha=ERROR_KEPT), message[chunk.message])
        errors.copy_(change)

    def _correct(self, chunk: _Chunk, excess: Tensor, gains: list[float]) -> None:
        corrections = self.corrections[chunk.entries]
        for (at, _), piece in zip(chunk.pieces, excess.split(chunk.codec.sizes), strict=True):
            piece.mul_(gains[at] if gains[at] < torch.inf else 0.0)
        corrections.copy_(excess.add_(corrections, alpha=CORRECTION_KEPT))


def _flat(parameter: Tensor) -> Tensor:
    """A view of its entries in the order of its memory, which is not that of its indices under `channels_last`."""
    return parameter.detach().as_strided((parameter.numel(),), (1,))


def _arrived(work: dist.Work, buffer: Tensor) -> Tensor:
    work.wait()
    return buffer


def _add(chunk: _Chunk, messages: Sequence[Tensor], weight: float, total: Tensor) -> Tensor:
    for message in messages:
        chunk.codec.add(message[chunk.message], weight, total)
    return total


def _lay_out(sizes: list[int], compressor: UpdateCompressor, ranks: int, device: torch.device) -> list[list[_Chunk]]:
    """Each owner's chunks. Owners get equal runs of the entries, and parameters are cut only between blocks."""
    longest, total = CPU_CHUNK if device.type == "cpu" else GPU_CHUNK, sum(sizes)
    per_owner = -(-total // (ranks * longest))
    groups: list[list[_Piece]] = [[] for _ in range(ranks * per_owner)]
    for at, (start, size) in enumerate(zip(accumulate(sizes, initial=0), sizes, strict=False)):
        done = 0
        while done < size:
            place = (start + done) * len(groups) // total
            room = -(-(place + 1) * total // len(groups)) - start
            stop = min(size, room + -room % BLOCK)
            groups[place].append(_Piece(at, slice(done, stop)))
            done = stop
    slices: list[list[_Chunk]] = [[] for _ in range(ranks)]
    start = 0
    for place, pieces in enumerate(groups):
        if pieces:
            own, lengths = slices[place // per_owner], [entries.stop - entries.start for _, entries in pieces]
            codec = make_update_codec(compressor, lengths, [sizes[at] for at, _ in pieces], device)
            offset = own[-1].message.stop if own else 0
            entries, message = slice(start, start + sum(lengths)), slice(offset, offset + codec.message_bytes)
            own.append(_Chunk(pieces, entries, message, codec))
            start = entries.stop
    return slices
