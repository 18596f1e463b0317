"""One bucket's step of error feedback in plain torch, for any sparse message format and any device."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from thinwire.torch.memory import Memory, working_dtype

EtaRule = Callable[[float], float]  # from a compressor's contraction delta to the weight of the error


class Codec(ABC):
    """Turns a bucket of gradients into a message of `message_bytes` bytes, and all ranks' messages into their mean.

    With gradient g, estimate h and error e, a rank sends D = C(g - h - eta e), then sets h += D and e += h - g.
    EF21 keeps no e. Classical error feedback keeps no h, so it sets e += D - g.

    Each parameter is compressed by itself, so results do not depend on the buckets. An infinity or NaN reaches every
    rank's output and no memory. `scale` is the loss scale: gradients carry it, memories and messages do not.
    """

    message_bytes: int

    def __init__(self, sizes: Sequence[int], etas: Sequence[float]) -> None:
        self.sizes, self.etas = list(sizes), list(etas)

    @abstractmethod
    def pack(self, difference: Tensor, message: Tensor) -> tuple[Tensor, Tensor]:
        """Fill the message. Return the distinct indices and the rounded values that it carries."""

    @abstractmethod
    def unpack(self, messages: Tensor) -> tuple[Tensor, Tensor]:
        """The indices and values in each row's message."""

    def encode(self, gradient: Tensor, memory: Memory, scale: Tensor | None, message: Tensor) -> None:
        """Write the start of `message` and update this rank's estimate and error."""
        estimate, error, _ = memory
        gradient = unscaled(gradient, scale)
        difference = gradient.clone() if estimate is None else gradient - estimate
        if error is not None:
            for piece, owed, eta in zip(difference.split(self.sizes), error.split(self.sizes), self.etas, strict=True):
                piece.sub_(owed * eta)
        indices, values = self.pack(difference, message)
        reported = difference.zero_() if estimate is None else estimate
        reported.index_add_(0, indices, _finite_or_zero(values.to(reported.dtype)))
        if error is not None:
            error.add_(_finite_or_zero(torch.sub(reported, gradient, out=difference)))

    def decode(self, messages: Tensor, memory: Memory, scale: Tensor | None, output: Tensor) -> None:
        """Update the shared estimate from one message per row and write the gradient that the optimizer sees."""
        dtype = working_dtype(output.dtype)
        mean = torch.zeros_like(output, dtype=dtype) if memory.shared is None else memory.shared
        indices, values = self.unpack(messages)
        shares = values.to(dtype) * (1 / len(messages))
        faults = torch.where(shares.isfinite(), 0.0, torch.nan).to(output.dtype)
        for places, share in zip(indices, _finite_or_zero(shares), strict=True):
            mean.index_add_(0, places, share)  # one rank at a time: atomic adds would round differently on each GPU
        output.copy_(mean if scale is None else mean * scale)
        output.index_add_(0, indices.flatten(), faults.flatten())

    def compress(self, values: Tensor, message: Tensor) -> None:
        """Fill the message, and leave in `values` what it does not carry."""
        self.encode(values, Memory(), None, message)
        self.add(message, -1.0, values)

    def add(self, message: Tensor, weight: float, total: Tensor) -> None:
        """Add a multiple of what the message carries."""
        (indices,), (values,) = self.unpack(message[None])
        total.index_add_(0, indices, values.to(total.dtype) * weight)


class DenseCodec:
    """`compress` and `add` for float32 values that are sent as they are."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self.sizes, self.message_bytes = list(sizes), 4 * sum(sizes)

    def compress(self, values: Tensor, message: Tensor) -> None:
        message.copy_(values.view(torch.uint8))
        values.zero_()

    def add(self, message: Tensor, weight: float, total: Tensor) -> None:
        total.add_(message.clone().view(torch.float32), alpha=weight)


def unscaled(gradient: Tensor, scale: Tensor | None) -> Tensor:
    """The gradient in the memory's precision and units; the same tensor if it is so already."""
    gradient = gradient.to(working_dtype(gradient.dtype))
    return gradient if scale is None else gradient * scale.reciprocal()


def _finite_or_zero(values: Tensor) -> Tensor:
    return values.nan_to_num_(0.0, 0.0, 0.0)
