"""One bit for each entry, and one magnitude for each block of neighbouring entries."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

BLOCK = 128  # its magnitude adds an eighth to the bits. A multiple of 8, so that a block's signs fill whole bytes
SMALLEST = 2.0**-126  # magnitudes below it are sent as zero: processors differ on numbers that are not normal


class SignCodec:
    """The plain torch path. A message holds each block's mean magnitude as a bfloat16, and then all the signs.

    No block spans two tensors, whose entries may differ widely in size. An infinity or NaN spreads over its block.
    """

    def __init__(self, sizes: Sequence[int], device: torch.device) -> None:
        self.sizes = list(sizes)
        tensors = zip(accumulate(sizes[:-1], initial=0), sizes, strict=True)
        starts = [torch.arange(start, start + size, BLOCK) for start, size in tensors]
        self.edges = torch.cat([*starts, torch.tensor([sum(sizes)])]).to(device)
        self.blocks = len(self.edges) - 1
        self.message_bytes = self.blocks * (2 + BLOCK // 8)

    def compress(self, values: Tensor, message: Tensor) -> None:
        """Fill the message, and leave in `values` what it does not carry."""
        padded = [torch.nn.functional.pad(piece, (0, -len(piece) % BLOCK)) for piece in values.split(self.sizes)]
        blocks = torch.cat(padded).view(-1, BLOCK)
        means = blocks.abs().sum(1) / self.edges.diff()
        magnitudes = means.masked_fill_(means < SMALLEST, 0).bfloat16()
        message[: 2 * self.blocks] = magnitudes.view(torch.uint8)
        message[2 * self.blocks :] = ((blocks < 0).view(-1, 8).byte() << _places(values)).sum(1)
        self.add(message, -1.0, values)

    def add(self, message: Tensor, weight: float, total: Tensor) -> None:
        """Add a multiple of what the message carries."""
        magnitudes = weight * message[: 2 * self.blocks].clone().view(torch.bfloat16).float()[:, None]
        negative = (message[2 * self.blocks :, None] >> _places(total) & 1).bool().view(-1, BLOCK)
        padded = torch.where(negative, -magnitudes, magnitudes).flatten()
        pieces = padded.split([size + -size % BLOCK for size in self.sizes])
        total.add_(torch.cat([piece[:size] for piece, size in zip(pieces, self.sizes, strict=True)]))


def _places(like: Tensor) -> Tensor:
    return torch.arange(8, dtype=torch.uint8, device=like.device)
