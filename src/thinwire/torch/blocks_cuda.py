"""Block-wise TopK on CUDA: one Triton kernel to encode and one to decode.

A program works on a tile of neighbouring blocks of one parameter, one block to a row. Tiles that are full and aligned,
which most are, take a branch without masks, where loads and stores are 128 bits wide.
"""

# mypy: disable-error-code="no-untyped-def"
# (Triton reads annotations as argument types, and these kernels take several.)

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from thinwire.torch import blocks
from thinwire.torch.codec import EtaRule
from thinwire.torch.memory import Memory

TILE_ENTRIES = 1024
MAGNITUDE, INFINITY = tl.constexpr(blocks.MAGNITUDE), tl.constexpr(blocks.INFINITY)
ALIGNMENT = tl.constexpr(4)


class CudaBlockCodec(blocks.BlockCodec):
    """For float32 memories."""

    def __init__(
        self,
        compressor: blocks.BlockTopK,
        sizes: Sequence[int],
        eta: EtaRule,
        device: torch.device,
        whole: Sequence[int] = (),
    ) -> None:
        super().__init__(compressor, sizes, eta, device, whole)
        self._rows = max(1, TILE_ENTRIES >> self.offset_bits)
        tiles, start, block = [], 0, 0
        for size, length in zip(sizes, self.lengths, strict=True):
            for done in range(0, size, self._rows * length):
                tiles.append((start + done, min(size - done, self._rows * length), length, block + done // length))
            start, block = start + size, block + triton.cdiv(size, length)
        self._tiles = torch.tensor(tiles, device=device)

    def encode(self, gradient: Tensor, memory: Memory, scale: Tensor | None, message: Tensor) -> None:
        self._launch(encode_kernel, gradient, memory.estimate, memory.error, scale, self.block_etas, message)

    def decode(self, messages: Tensor, memory: Memory, scale: Tensor | None, output: Tensor) -> None:
        ranks = len(messages)
        self._launch(decode_kernel, messages, messages.stride(0), ranks, 1 / ranks, memory.shared, scale, output)

    def _launch(self, kernel: triton.JITFunction, *arguments: object) -> None:
        with torch.cuda.device_of(self._tiles):
            kernel[(len(self._tiles),)](
                *arguments,
                self._tiles,
                self.blocks,
                ROWS=self._rows,
                OFFSET_BITS=self.offset_bits,
                WORD_BYTES=self.word_bytes,
                num_warps=max(4, (1 << self.offset_bits) // 256),
                enable_fp_fusion=False,  # round as the plain path does
            )


@triton.jit
def encode_kernel(
    gradients, estimates, errors, scale, etas, message, tiles, blocks,
    ROWS: tl.constexpr, OFFSET_BITS: tl.constexpr, WORD_BYTES: tl.constexpr,
):  # fmt: skip
    """Difference, selection, packing and both memory updates: three reads and one write per entry."""
    tile, first_block, regular = _tile(tiles, ROWS << OFFSET_BITS)
    words, eta = message + first_block, tl.load(etas + first_block)
    if regular:
        _encode(gradients, estimates, errors, scale, eta, words, blocks, tile, ROWS, OFFSET_BITS, WORD_BYTES, True)
    else:
        _encode(gradients, estimates, errors, scale, eta, words, blocks, tile, ROWS, OFFSET_BITS, WORD_BYTES, False)


@triton.jit(do_not_specialize=["ranks"])
def decode_kernel(
    messages, stride, ranks, weight, shared, scale, output, tiles, blocks,
    ROWS: tl.constexpr, OFFSET_BITS: tl.constexpr, WORD_BYTES: tl.constexpr,
):  # fmt: skip
    """Adds the ranks' words in rank order, with no atomics, so that every rank gets the same bits."""
    tile, first_block, regular = _tile(tiles, ROWS << OFFSET_BITS)
    words = messages + first_block
    if regular:
        _decode(words, stride, ranks, weight, shared, scale, output, blocks, tile, ROWS, OFFSET_BITS, WORD_BYTES, True)
    else:
        _decode(words, stride, ranks, weight, shared, scale, output, blocks, tile, ROWS, OFFSET_BITS, WORD_BYTES, False)


@triton.jit
def _tile(tiles, FULL: tl.constexpr):
    """This program's (first index, entries, block length), its first block, and whether it is full and aligned."""
    record = tiles + 4 * tl.program_id(0)
    start, entries, length = tl.load(record), tl.load(record + 1).to(tl.int32), tl.load(record + 2).to(tl.int32)
    return (start, entries, length), tl.load(record + 3), (entries == FULL) & (start % ALIGNMENT == 0)


@triton.jit
def _places(tile, ROWS: tl.constexpr, OFFSET_BITS: tl.constexpr, REGULAR: tl.constexpr):
    """Rows, columns, the first index and each entry's distance from it, and which rows and entries exist."""
    start, entries, length = tile
    row, column = tl.arange(0, ROWS), tl.arange(0, 1 << OFFSET_BITS)[None, :]
    if REGULAR:
        start = start // ALIGNMENT * ALIGNMENT  # changes nothing, and tells the compiler
        place = row[:, None] * (1 << OFFSET_BITS) + column
        used, inside = tl.full(row.shape, True, tl.int1), tl.full(place.shape, True, tl.int1)
    else:
        place = row[:, None] * length + column
        used, inside = row * length < entries, (column < length) & (place < entries)
    return row, column, start, place, used, inside


@triton.jit
def _is_finite(value):
    return tl.abs(value) < float("inf")


@triton.jit
def _encode(
    gradients, estimates, errors, scale, eta, words, blocks, tile,
    ROWS: tl.constexpr, OFFSET_BITS: tl.constexpr, WORD_BYTES: tl.constexpr, REGULAR: tl.constexpr,
):  # fmt: skip
    OFFSET_SHIFT: tl.constexpr = 32 - 8 * WORD_BYTES
    STEP: tl.constexpr = 1 << (OFFSET_SHIFT + OFFSET_BITS)
    row, column, start, place, used, inside = _places(tile, ROWS, OFFSET_BITS, REGULAR)
    gradient = tl.load(gradients + start + place, inside, 0.0).to(tl.float32)
    if scale is not None:
        gradient *= tl.div_rn(1.0, tl.load(scale))
    difference = gradient
    if estimates is not None:
        estimate = tl.load(estimates + start + place, inside, 0.0)
        difference -= estimate
    if errors is not None:
        error = tl.load(errors + start + place, inside, 0.0)
        difference -= error * eta

    pattern = difference.to(tl.int32, bitcast=True)
    magnitude = tl.minimum(pattern & MAGNITUDE, INFINITY)
    largest = tl.max(magnitude, 1)
    # The first largest entry's offset, with its sign in the lowest bit.
    signed_offset = tl.min(tl.where(magnitude == largest[:, None], 2 * column + (pattern >> 31 & 1), MAGNITUDE), 1)
    offset = signed_offset >> 1
    rounded = (largest + STEP // 2) & -STEP | signed_offset << 31
    word = rounded >> OFFSET_SHIFT | offset
    for byte in tl.static_range(WORD_BYTES):
        tl.store(words + byte * blocks + row, (word >> 8 * byte & 255).to(tl.uint8), used)

    value = rounded.to(tl.float32, bitcast=True)
    chosen = column == offset[:, None]
    reported = tl.where(chosen, tl.where(_is_finite(value), value, 0.0)[:, None], 0.0)
    if estimates is not None:
        reported += estimate
        tl.store(estimates + start + place, reported, inside & chosen)
    if errors is not None:
        miss = reported - gradient
        tl.store(errors + start + place, error + tl.where(_is_finite(miss), miss, 0.0), inside)


@triton.jit
def _decode(
    words, stride, ranks, weight, shared, scale, output, blocks, tile,
    ROWS: tl.constexpr, OFFSET_BITS: tl.constexpr, WORD_BYTES: tl.constexpr, REGULAR: tl.constexpr,
):  # fmt: skip
    row, column, start, place, used, inside = _places(tile, ROWS, OFFSET_BITS, REGULAR)
    before = tl.zeros(place.shape, tl.float32)
    if shared is not None:
        before = tl.load(shared + start + place, inside, 0.0)
    mean = before
    faulty = tl.zeros(place.shape, tl.int1)
    for _ in range(ranks):
        word = tl.zeros(row.shape, tl.int32)
        for byte in tl.static_range(WORD_BYTES):
            word |= tl.load(words + byte * blocks + row, used, 0).to(tl.int32) << 8 * byte
        offset = word & (1 << OFFSET_BITS) - 1
        value = ((word ^ offset) << 32 - 8 * WORD_BYTES).to(tl.float32, bitcast=True)[:, None]
        chosen = column == offset[:, None]
        mean += tl.where(chosen & _is_finite(value), value * weight, 0.0)
        faulty |= chosen & ~_is_finite(value)
        words += stride
    if shared is not None:
        tl.store(shared + start + place, mean, inside & (mean != before))
    if scale is not None:
        mean *= tl.load(scale)
    tl.store(output + start + place, tl.where(faulty, float("nan"), mean), inside)
