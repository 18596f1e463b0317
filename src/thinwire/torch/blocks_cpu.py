"""Block-wise TopK on the CPU, in one compiled pass to encode and one to decode."""

import numpy as np
import torch
from torch import Tensor

from thinwire._utils.jit import exact_kernel
from thinwire.torch.blocks import INFINITY, LARGEST_BLOCK, MAGNITUDE, SIGN, BlockCodec
from thinwire.torch.memory import Memory

_RUN = 128  # blocks decoded together: few enough to stay in the cache


class CpuBlockCodec(BlockCodec):
    """For float32 memories."""

    def encode(self, gradient: Tensor, memory: Memory, scale: Tensor | None, message: Tensor) -> None:
        _encode(
            gradient.float().numpy(),
            _array(memory.estimate),
            _array(memory.error),
            np.float32(1) / _number(scale),
            self.edges.numpy(),
            self.block_etas.numpy(),
            self.offset_bits,
            self.word_bytes,
            message.numpy(),
        )

    def decode(self, messages: Tensor, memory: Memory, scale: Tensor | None, output: Tensor) -> None:
        result = output if output.dtype == torch.float32 else torch.empty_like(output, dtype=torch.float32)
        _decode(
            messages.numpy(),
            _array(memory.shared),
            _number(scale),
            self.edges.numpy(),
            self.offset_bits,
            self.word_bytes,
            result.numpy(),
        )
        if result is not output:
            output.copy_(result)


def _array(part: Tensor | None) -> np.ndarray | None:
    return None if part is None else part.numpy()


def _number(scale: Tensor | None) -> np.float32:
    return np.float32(1 if scale is None else scale.item())


# Indices are unsigned throughout: a test for negative ones would stop the loops from vectorising.
@exact_kernel
def _encode(
    gradient: np.ndarray,
    estimate: np.ndarray | None,
    error: np.ndarray | None,
    unscale: np.float32,
    edges: np.ndarray,
    etas: np.ndarray,
    offset_bits: int,
    word_bytes: int,
    message: np.ndarray,
) -> None:
    blocks, offset_shift = etas.size, 32 - 8 * word_bytes
    step = 1 << (offset_shift + offset_bits)
    difference = np.empty(LARGEST_BLOCK, np.float32)
    patterns = difference.view(np.int32)
    for block in range(blocks):
        start, length, eta = np.uint64(edges[block]), np.uint64(edges[block + 1] - edges[block]), etas[block]
        largest = np.int32(0)
        for j in range(length):
            entry = gradient[start + j] * unscale
            if estimate is not None:
                entry -= estimate[start + j]
            if error is not None:
                entry -= error[start + j] * eta
            difference[j] = entry
            largest = max(largest, np.int32(np.float32(entry).view(np.int32) & MAGNITUDE))
        largest = min(largest, np.int32(INFINITY))
        first = np.int32(length)
        for j in range(length):
            first = min(first, np.int32(j) if np.int32(patterns[j] & MAGNITUDE) >= largest else np.int32(length))
        offset = np.uint64(first)

        rounded = (largest + step // 2) & -step | patterns[offset] & SIGN
        word = rounded >> offset_shift | first
        for byte in range(word_bytes):
            message[byte * blocks + block] = word >> 8 * byte & 255

        sent = _finite_or_zero(np.int32(rounded).view(np.float32))
        if estimate is not None:
            estimate[start + offset] += sent
        if error is not None:
            for j in range(length):
                reported = sent if j == offset else np.float32(0)
                if estimate is not None:
                    reported = estimate[start + j]
                error[start + j] += _finite_or_zero(reported - gradient[start + j] * unscale)


@exact_kernel
def _decode(
    messages: np.ndarray,
    shared: np.ndarray | None,
    scale: np.float32,
    edges: np.ndarray,
    offset_bits: int,
    word_bytes: int,
    output: np.ndarray,
) -> None:
    ranks, blocks, weight = messages.shape[0], edges.size - 1, np.float32(1 / messages.shape[0])
    faults = np.empty(ranks * _RUN, np.uint64)
    for first in range(0, blocks, _RUN):
        last, fault_count = min(first + _RUN, blocks), 0
        start, stop = np.uint64(edges[first]), np.uint64(edges[last])
        for j in range(start, stop):  # first in order, so that the scattered updates below hit the cache
            output[j] = np.float32(0) if shared is None else shared[j] * scale
        for rank in range(ranks):
            for block in range(first, last):
                word = np.int64(0)
                for byte in range(word_bytes):
                    word |= np.int64(messages[rank, byte * blocks + block]) << 8 * byte
                offset = word & (1 << offset_bits) - 1
                value = np.int32((word ^ offset) << 32 - 8 * word_bytes).view(np.float32)
                index = np.uint64(edges[block] + offset)
                if not np.isfinite(value):
                    faults[fault_count] = index
                    fault_count += 1
                elif shared is None:
                    output[index] += value * weight
                else:
                    shared[index] += value * weight
                    output[index] = shared[index] * scale
        if shared is None:
            for j in range(start, stop):
                output[j] *= scale
        for fault in range(fault_count):
            output[faults[fault]] = np.nan


@exact_kernel
def _finite_or_zero(value: np.float32) -> np.float32:
    return value if abs(value) < np.float32(np.inf) else np.float32(0)
