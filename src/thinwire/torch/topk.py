"""TopK over each whole parameter, with Elias-Fano coded indices."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from thinwire.compression import TopK
from thinwire.torch.codec import Codec, EtaRule

VALUE_TYPES = {16: torch.bfloat16, 32: torch.float32, 64: torch.float64}


class TopKCodec(Codec):
    """A message holds the values, the low bits of each sorted index, and the high bits in unary.

    That takes about 2 + log2(size / count) bits an index, and the length does not depend on the indices.
    Where the tensors are pieces of parameters, `whole` has the parameters' sizes and `counts` the shares of K.
    """

    def __init__(
        self,
        compressor: TopK,
        sizes: Sequence[int],
        eta: EtaRule,
        device: torch.device,
        whole: Sequence[int] = (),
        counts: Sequence[int] = (),
    ) -> None:
        self.counts = list(counts) or [min(compressor.count(size), size) for size in sizes]
        super().__init__(sizes, [eta(compressor.delta(size)) if size else 0.0 for size in whole or sizes])
        self._value_type = VALUE_TYPES[compressor.value_bits]
        self._count = count = sum(self.counts)
        self._value_bytes = count * self._value_type.itemsize
        self._low_bits = (sum(sizes) // count).bit_length() - 1
        self._index_bytes = (count * (self._low_bits + 1) + (sum(sizes) >> self._low_bits) + 7) // 8
        self.message_bytes = self._value_bytes + self._index_bytes
        self._order = torch.arange(count, device=device)
        self._low_shifts = torch.arange(self._low_bits, device=device)[:, None]
        self._byte_shifts = torch.arange(8, dtype=torch.uint8, device=device)

    def pack(self, difference: Tensor, message: Tensor) -> tuple[Tensor, Tensor]:
        pieces = difference.abs().nan_to_num_(torch.inf, torch.inf).split(self.sizes)
        starts = accumulate(self.sizes[:-1], initial=0)
        chosen = zip(pieces, self.counts, starts, strict=True)
        indices = torch.cat([_largest(piece, count) + start for piece, count, start in chosen if count])
        values = difference[indices].to(self._value_type)
        bits = message.new_zeros(8 * self._index_bytes)
        low, high = bits.tensor_split([self._count * self._low_bits])
        low.copy_((indices >> self._low_shifts & 1).flatten())
        high.index_fill_(0, (indices >> self._low_bits) + self._order, 1)
        message[: self._value_bytes] = values.view(torch.uint8)
        message[self._value_bytes : self.message_bytes] = (bits.view(-1, 8) << self._byte_shifts).sum(1)
        return indices, values

    def unpack(self, messages: Tensor) -> tuple[Tensor, Tensor]:
        ranks = len(messages)
        values = messages.new_empty((ranks, self._count), dtype=self._value_type)
        values.view(torch.uint8).copy_(messages[:, : self._value_bytes])
        bits = (messages[:, self._value_bytes : self.message_bytes, None] >> self._byte_shifts & 1).flatten(1)
        low, high = bits.tensor_split([self._count * self._low_bits], dim=1)
        # The place of each 1, found without nonzero(), which would wait for the device.
        ones = torch.searchsorted(high.cumsum(1), (self._order + 1).repeat(ranks, 1))
        lows = (low.reshape(ranks, self._low_bits, self._count) << self._low_shifts).sum(1)
        return (ones - self._order) << self._low_bits | lows, values


def _largest(magnitudes: Tensor, count: int) -> Tensor:
    """The sorted indices of the `count` largest entries. On the CPU, ties go to the lowest index."""
    if not magnitudes.is_cpu:
        return magnitudes.topk(count, sorted=False).indices.sort().values
    array = magnitudes.numpy()  # NumPy's vectorised partition is several times faster than torch.topk
    cut = np.partition(array, -count)[-count]
    candidates = np.flatnonzero(array >= cut)
    if surplus := len(candidates) - count:
        candidates = np.delete(candidates, np.flatnonzero(array[candidates] == cut)[-surplus:])
    return torch.from_numpy(candidates)
