"""The sign codec on the CPU, in compiled passes."""

import numpy as np
from torch import Tensor

from thinwire._utils.jit import exact_kernel, kernel
from thinwire.torch.signs import BLOCK, SMALLEST, SignCodec

_WORD = 32  # signs handled at once. Words are little-endian, so their bits lie as in the plain path's bytes


class CpuSignCodec(SignCodec):
    def compress(self, values: Tensor, message: Tensor) -> None:
        _pack(values.numpy(), self.edges.numpy(), *self._parts(message))
        self.add(message, -1.0, values)

    def add(self, message: Tensor, weight: float, total: Tensor) -> None:
        _add(total.numpy(), self.edges.numpy(), *self._parts(message), np.float32(weight))

    def _parts(self, message: Tensor) -> tuple[np.ndarray, np.ndarray]:
        array = message.numpy()
        return array[: 2 * self.blocks].view(np.uint16), array[2 * self.blocks :].view(np.uint32)


# The loops vectorise because indices are unsigned. One of constant length would be unrolled, and four times slower.
@kernel
def _pack(values: np.ndarray, edges: np.ndarray, magnitudes: np.ndarray, words: np.ndarray) -> None:
    for block in range(magnitudes.size):
        start, stop, total = np.uint64(edges[block]), np.uint64(edges[block + 1]), np.float32(0)
        for j in range(start, stop):
            total += abs(values[j])
        mean = np.float32(total / np.float32(stop - start))
        pattern = np.int64(np.float32(mean).view(np.uint32))
        rounded = (pattern + 0x7FFF + (pattern >> 16 & 1)) >> 16  # to the nearest bfloat16, and ties to the even one
        magnitudes[block] = 0 if mean < SMALLEST else rounded if mean == mean else 0x7FC0
        for place in range(BLOCK // _WORD):
            first, word = start + np.uint64(place * _WORD), np.uint32(0)
            if first < stop:
                for bit in range(min(np.uint64(_WORD), stop - first)):
                    word = np.uint32(word | np.uint32(np.uint32(values[first + bit] < 0) << np.uint32(bit)))
            words[block * (BLOCK // _WORD) + place] = word


@exact_kernel
def _add(total: np.ndarray, edges: np.ndarray, magnitudes: np.ndarray, words: np.ndarray, weight: np.float32) -> None:
    for block in range(magnitudes.size):
        start, stop = np.uint64(edges[block]), np.uint64(edges[block + 1])
        size = weight * np.uint32(np.uint32(magnitudes[block]) << 16).view(np.float32)
        for place in range(BLOCK // _WORD):
            first, word = start + np.uint64(place * _WORD), words[block * (BLOCK // _WORD) + place]
            if first < stop:
                for bit in range(min(np.uint64(_WORD), stop - first)):
                    total[first + bit] += -size if np.uint32(word >> np.uint32(bit)) & np.uint32(1) else size
