"""Block-wise TopK: the largest entry of each run of neighbouring entries, in one short word."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from thinwire._utils.errors import InputError
from thinwire.torch.codec import Codec, EtaRule

LARGEST_BLOCK = 4096
# Bit patterns of float32. Magnitudes order like these integers, with NaN above infinity.
MAGNITUDE, INFINITY, SIGN = 0x7FFFFFFF, 0x7F800000, -0x80000000


@dataclass(frozen=True)
class BlockTopK:
    """Send the largest of every `size` entries; "block:64" is `BlockTopK(64)`.

    A word is the top 16 bits of the float32 value, or 24 for blocks over 128, with the entry's offset in place of the
    last mantissa bits. Small tensors such as biases and output layers cost little and matter much, so they get
    shorter blocks: each sends at least `min_values` entries, or all that it has.
    """

    size: int = 64
    min_values: int = 256

    def __post_init__(self) -> None:
        if not (isinstance(self.size, int) and 1 <= self.size <= LARGEST_BLOCK):
            raise InputError(f"a block has from 1 to {LARGEST_BLOCK} entries, not {self.size!r}")
        if not (isinstance(self.min_values, int) and self.min_values >= 1):
            raise InputError(f"min_values is a whole number of at least 1, not {self.min_values!r}")

    @property
    def offset_bits(self) -> int:
        return (self.size - 1).bit_length()

    @property
    def word_bytes(self) -> int:
        return 2 if self.size <= 128 else 3

    def length(self, size: int) -> int:
        """The length of the blocks in a tensor of this size; its last block may be shorter."""
        return max(1, min(self.size, size // self.min_values))

    def delta(self, size: int) -> float:
        """The guaranteed contraction, rounding included."""
        mantissa_bits = 8 * self.word_bytes - 9 - self.offset_bits
        return (1 - (2 ** (mantissa_bits + 1) + 1) ** -2) / self.length(size)


class BlockCodec(Codec):
    """The plain torch path, which the fused kernels match. A message holds all first bytes, then all second ones.

    Where the tensors are pieces of parameters, `whole` has those parameters' sizes, which set the blocks' lengths.
    """

    def __init__(
        self, compressor: BlockTopK, sizes: Sequence[int], eta: EtaRule, device: torch.device, whole: Sequence[int] = ()
    ) -> None:
        super().__init__(sizes, [eta(compressor.delta(size)) for size in whole or sizes])
        self.offset_bits, self.word_bytes = compressor.offset_bits, compressor.word_bytes
        self.lengths = [compressor.length(size) for size in whole or sizes]
        tensors = zip(accumulate(sizes[:-1], initial=0), sizes, self.lengths, strict=True)
        starts = [start + length * torch.arange(-(-size // length)) for start, size, length in tensors]
        self.edges = torch.cat([*starts, torch.tensor([sum(sizes)])]).to(device)
        repeats = torch.tensor([len(blocks) for blocks in starts])
        self.block_etas = torch.tensor(self.etas, dtype=torch.float32).repeat_interleave(repeats).to(device)
        self.blocks = len(self.block_etas)
        self.message_bytes = self.word_bytes * self.blocks
        self._offset_shift = 32 - 8 * self.word_bytes
        self._step = 1 << (self._offset_shift + self.offset_bits)  # between the bit patterns that a word can hold

    def pack(self, difference: Tensor, message: Tensor) -> tuple[Tensor, Tensor]:
        patterns = difference.float().view(torch.int32)
        pieces = (patterns & MAGNITUDE).clamp_(max=INFINITY).split(self.sizes)
        offsets = torch.cat(
            [
                torch.nn.functional.pad(piece, (0, -len(piece) % length)).view(-1, length).argmax(1)
                for piece, length in zip(pieces, self.lengths, strict=True)
            ]
        )
        indices = self.edges[:-1] + offsets
        chosen = patterns[indices]
        rounded = ((chosen & MAGNITUDE).clamp_(max=INFINITY) + self._step // 2) & -self._step | chosen & SIGN
        words = rounded >> self._offset_shift | offsets
        for byte, plane in enumerate(message[: self.message_bytes].view(self.word_bytes, -1)):
            plane.copy_(words >> 8 * byte & 255)
        return indices, rounded.view(torch.float32)

    def unpack(self, messages: Tensor) -> tuple[Tensor, Tensor]:
        planes = messages[:, : self.message_bytes].int().unflatten(1, (self.word_bytes, -1)).unbind(1)
        words = torch.zeros_like(planes[0])
        for byte, plane in enumerate(planes):
            words |= plane << 8 * byte
        offsets = words & (1 << self.offset_bits) - 1
        return self.edges[:-1] + offsets, ((words ^ offsets) << self._offset_shift).view(torch.float32)
