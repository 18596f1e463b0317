"""The entries of largest magnitude. Magnitudes order like their bit patterns, which vectorised loops can bisect."""

import numpy as np

from thinwire._utils.jit import exact_kernel
from thinwire.compression.integers import trailing_zeros

_BLOCK = 64  # entries whose flags fill a word. Loops run over whole blocks, which leaves them no scalar remainder
_MAGNITUDE = 0x7FFFFFFFFFFFFFFF
_OCTAVE = 1 << 52


@exact_kernel
def largest(vectors: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The indices and values of each row's `count` largest magnitudes, in index order. Ties go to the lowest index."""
    (rows, size), patterns = vectors.shape, vectors.view(np.int64)
    indices, values = np.empty((rows, count), np.int64), np.empty((rows, count))
    magnitudes, spare = np.full(size + -size % _BLOCK, -1), np.empty(size + _BLOCK, np.int64)
    for row in range(rows):
        peak = 0
        for j in range(size):
            magnitudes[j] = patterns[row, j] & _MAGNITUDE
        for j in range(magnitudes.size):
            peak = max(peak, magnitudes[j])
        (cut, ties), taken = _cut(magnitudes, peak, count, spare), np.uint64(0)
        for first in range(0, size, _BLOCK):
            kept = _exceeding(magnitudes, first, cut)
            tied = _exceeding(magnitudes, first, cut - 1) ^ kept if ties else 0
            while ties and tied:
                kept, tied, ties = kept | tied & -tied, tied & (tied - 1), ties - 1
            while kept:
                j = first + trailing_zeros(kept)
                indices[row, taken], values[row, taken] = j, vectors[row, np.uint64(j)]
                kept, taken = kept & (kept - 1), taken + np.uint64(1)
    return indices, values


@exact_kernel
def _cut(magnitudes: np.ndarray, high: int, count: int, spare: np.ndarray) -> tuple[int, int]:
    """A cut, and how many magnitudes that equal it are needed beside those above it. `high` is the largest.

    The last one wanted lies from `low` to `high`, which move to magnitudes that occur, so that ties cost nothing.
    """
    low, above, reaching, size, reach = 0, 0, magnitudes.size, magnitudes.size, _OCTAVE
    while low < high:
        if size > 4 * _BLOCK and 4 * (reaching - above) < size:  # only the open ones need be counted again
            size = _keep(magnitudes[:size], low, high, spare)
            magnitudes, count, above, reaching = spare, count - above, 0, reaching - above
        cut, exceeding, over, under = high - min((high - low) // 2 + 1, reach), 0, _MAGNITUDE, 0
        for j in range(size):
            exceeds = magnitudes[j] > cut
            exceeding += exceeds
            over, under = (
                min(over, magnitudes[j] if exceeds else _MAGNITUDE),
                max(under, 0 if exceeds else magnitudes[j]),
            )
        if exceeding == count:
            return cut, 0
        if exceeding > count:
            low, reaching = over, exceeding
        else:  # the cut is seldom far down
            high, above, reach = under, exceeding, min(2 * reach, 512 * _OCTAVE)
    return high, count - above


@exact_kernel
def _keep(magnitudes: np.ndarray, low: int, high: int, out: np.ndarray) -> int:
    """Copy those from `low` to `high`, and return their number, padded to whole blocks. `out` may be the source."""
    size = 0
    for first in range(0, magnitudes.size, _BLOCK):
        kept = _exceeding(magnitudes, first, low - 1) ^ _exceeding(magnitudes, first, high)
        while kept:
            out[size], size, kept = magnitudes[first + trailing_zeros(kept)], size + 1, kept & (kept - 1)
    while size % _BLOCK:
        out[size], size = -1, size + 1
    return size


@exact_kernel
def _exceeding(magnitudes: np.ndarray, first: int, cut: int) -> int:
    """A bit for each entry of the block that starts at `first`."""
    flags = 0
    for j in range(_BLOCK):
        flags |= int(magnitudes[np.uint64(first + j)] > cut) << j
    return flags
