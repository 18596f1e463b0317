"""How the hook cuts a bucket's message among owners.

Each parameter is shared out by itself, so that who owns an entry does not depend on DDP's buckets.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from thinwire.compression import TopK
from thinwire.torch.blocks import BlockTopK
from thinwire.torch.codec import Codec, EtaRule
from thinwire.torch.compressors import block_codec_class
from thinwire.torch.exchange import shares
from thinwire.torch.topk import TopKCodec


class Slicing(ABC):
    """`sender` codes the whole bucket. `owner` codes this rank's pieces of the parameters, if it has any."""

    sender: Codec
    owner: Codec | None
    lengths: list[int]  # of each owner's slice of a message, in bytes

    def __init__(self, edges: list[list[int]], rank: int) -> None:
        """`edges` has, for each parameter, where each rank's piece starts and where the last one ends."""
        self._pieces = [stop - start for cuts in edges for start, stop in pairwise(cuts)]
        self._ranks, self._rank = len(edges[0]) - 1, rank
        self.own_sizes = self._pieces[rank :: self._ranks]

    def own(self, entries: Tensor) -> Tensor:
        """This rank's pieces of a tensor that is laid out like the bucket."""
        return torch.cat(entries.split(self._pieces)[self._rank :: self._ranks])

    @abstractmethod
    def cut(self, message: Tensor) -> Sequence[Tensor]:
        """A message of the sender's, as one message for each owner."""

    @abstractmethod
    def join(self, slices: Sequence[Tensor]) -> Tensor:
        """The inverse of `cut`."""


class BlockSlicing(Slicing):
    """An owner gets whole blocks, so slicing only reorders the words of a message."""

    def __init__(
        self, compressor: BlockTopK, sizes: Sequence[int], eta: EtaRule, bucket: Tensor, rank: int, ranks: int
    ) -> None:
        kind, lengths = block_codec_class(bucket), [compressor.length(size) for size in sizes]
        blocks = [shares(-(-size // length), ranks) for size, length in zip(sizes, lengths, strict=True)]
        tensors = zip(sizes, lengths, blocks, strict=True)
        super().__init__(
            [[min(size, length * at) for at in accumulate(own, initial=0)] for size, length, own in tensors], rank
        )
        self.sender = kind(compressor, sizes, eta, bucket.device)
        self.owner = kind(compressor, self.own_sizes, eta, bucket.device, sizes) if any(self.own_sizes) else None
        counts, self._word_bytes = torch.tensor(blocks), compressor.word_bytes
        owners = torch.arange(ranks).repeat(len(sizes)).repeat_interleave(counts.flatten())
        self._order, self._counts = owners.argsort(stable=True).to(bucket.device), counts.sum(0).tolist()
        self.lengths = [self._word_bytes * count for count in self._counts]

    def cut(self, message: Tensor) -> Sequence[Tensor]:
        planes = message.view(self._word_bytes, -1).index_select(1, self._order)
        return [own.flatten() for own in planes.split(self._counts, dim=1)]

    def join(self, slices: Sequence[Tensor]) -> Tensor:
        planes = torch.cat([own.view(self._word_bytes, len(own) // self._word_bytes) for own in slices], dim=1)
        return torch.empty_like(planes).index_copy_(1, self._order, planes).flatten()


class TopKSlicing(Slicing):
    """A parameter's K entries are shared out too: each piece sends its own largest."""

    def __init__(
        self, compressor: TopK, sizes: Sequence[int], eta: EtaRule, bucket: Tensor, rank: int, ranks: int
    ) -> None:
        whole = TopKCodec(compressor, sizes, eta, bucket.device)
        counts = [shares(count, ranks) for count in whole.counts]
        tensors = zip(sizes, counts, strict=True)
        super().__init__(
            [[size * at // (sum(own) or 1) for at in accumulate(own, initial=0)] for size, own in tensors], rank
        )
        codecs: list[TopKCodec | None] = []
        for owner, own in enumerate(zip(*counts, strict=True)):
            pieces = self._pieces[owner::ranks]
            codecs.append(TopKCodec(compressor, pieces, eta, bucket.device, sizes, own) if any(own) else None)
        self.sender, self.owner = _PiecewiseTopK(whole, self._pieces, codecs, bucket.device), codecs[rank]
        self.lengths = [codec.message_bytes if codec else 0 for codec in codecs]

    def cut(self, message: Tensor) -> Sequence[Tensor]:
        return message.split(self.lengths)

    def join(self, slices: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(slices))


class _PiecewiseTopK(Codec):
    """The owners' messages, one after another."""

    def __init__(self, whole: Codec, pieces: list[int], codecs: list[TopKCodec | None], device: torch.device) -> None:
        super().__init__(whole.sizes, whole.etas)
        self._pieces, self._ranks = pieces, len(codecs)
        self._codecs = {owner: codec for owner, codec in enumerate(codecs) if codec}
        self._lengths = [codec.message_bytes for codec in self._codecs.values()]
        self.message_bytes = sum(self._lengths)
        sizes = torch.tensor(pieces)
        shifts = []  # from each value's index among its owner's pieces to that in the bucket
        for owner, codec in self._codecs.items():
            own = slice(owner, None, self._ranks)
            shifts.append((sizes.cumsum(0)[own] - sizes[own].cumsum(0)).repeat_interleave(torch.tensor(codec.counts)))
        self._shifts = torch.cat(shifts).to(device)

    def pack(self, difference: Tensor, message: Tensor) -> tuple[Tensor, Tensor]:
        pieces, parts = (
            difference.split(self._pieces),
            zip(self._codecs.items(), message.split(self._lengths), strict=True),
        )
        return self._together([codec.pack(torch.cat(pieces[at :: self._ranks]), part) for (at, codec), part in parts])

    def unpack(self, messages: Tensor) -> tuple[Tensor, Tensor]:
        parts = zip(self._codecs.values(), messages.split(self._lengths, dim=1), strict=True)
        return self._together([codec.unpack(part) for codec, part in parts])

    def _together(self, parts: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
        indices, values = zip(*parts, strict=True)
        return torch.cat(indices, dim=-1) + self._shifts, torch.cat(values, dim=-1)
