"""Block-wise TopK on CUDA: one Triton kernel to encode and one to decode. Each tile row is one block."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from thinwire.torch import blocks
from thinwire.torch.memory import Memory

TILE_ENTRIES = 2048
MAGNITUDE, INFINITY = tl.constexpr(blocks.MAGNITUDE), tl.constexpr(blocks.INFINITY)


class CudaBlockCodec(blocks.BlockCodec):
    """For float32 memories."""

    def encode(self, gradient: Tensor, memory: Memory, scale: Tensor | None, message: Tensor) -> None:
        self._launch(encode_kernel, gradient, memory.estimate, memory.error, scale, self.block_etas, message)

    def decode(self, messages: Tensor, memory: Memory, scale: Tensor | None, output: Tensor) -> None:
        ranks = len(messages)
        self._launch(decode_kernel, messages, messages.stride(0), ranks, 1 / ranks, memory.shared, scale, output)

    def _launch(self, kernel: triton.JITFunction, *arguments: object) -> None:
        rows = max(1, TILE_ENTRIES >> self.offset_bits)
        with torch.cuda.device_of(self.edges):
            kernel[(triton.cdiv(self.blocks, rows),)](
                *arguments,
                self.edges,
                self.blocks,
                ROWS=rows,
                OFFSET_BITS=self.offset_bits,
                WORD_BYTES=self.word_bytes,
                enable_fp_fusion=False,  # round as the plain path does
            )


@triton.jit
def _tile(edges, blocks, ROWS: tl.constexpr, OFFSET_BITS: tl.constexpr):  # type: ignore[no-untyped-def]
    """This program's blocks, the offsets within a block, each entry's index, and which entries exist."""
    block = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    start = tl.load(edges + block, block < blocks, 0)
    length = (tl.load(edges + block + 1, block < blocks, 0) - start).to(tl.int32)
    column = tl.arange(0, 1 << OFFSET_BITS)[None, :]
    return block, column, start[:, None] + column, column < length[:, None]


@triton.jit
def _is_finite(value):  # type: ignore[no-untyped-def]
    return (value.to(tl.int32, bitcast=True) & MAGNITUDE) < INFINITY


@triton.jit
def encode_kernel(  # type: ignore[no-untyped-def]
    gradients, estimates, errors, scale, etas, message, edges, blocks,
    ROWS: tl.constexpr, OFFSET_BITS: tl.constexpr, WORD_BYTES: tl.constexpr,
):  # fmt: skip
    """Difference, selection, packing and both memory updates: three reads and one write per entry."""
    OFFSET_SHIFT: tl.constexpr = 32 - 8 * WORD_BYTES
    STEP: tl.constexpr = 1 << (OFFSET_SHIFT + OFFSET_BITS)
    block, column, index, inside = _tile(edges, blocks, ROWS, OFFSET_BITS)
    gradient = tl.load(gradients + index, inside, 0.0).to(tl.float32)
    if scale is not None:
        gradient *= tl.div_rn(1.0, tl.load(scale))
    difference = gradient
    if estimates is not None:
        estimate = tl.load(estimates + index, inside, 0.0)
        difference -= estimate
    if errors is not None:
        error = tl.load(errors + index, inside, 0.0)
        difference -= error * tl.load(etas + block, block < blocks, 0.0)[:, None]

    pattern = difference.to(tl.int32, bitcast=True)
    magnitude = tl.minimum(pattern & MAGNITUDE, INFINITY)
    largest = tl.max(magnitude, 1)
    # The first largest entry's offset, with its sign in the lowest bit.
    signed_offset = tl.min(tl.where(magnitude == largest[:, None], 2 * column + (pattern >> 31 & 1), MAGNITUDE), 1)
    offset = signed_offset >> 1
    rounded = (largest + STEP // 2) & -STEP | signed_offset << 31
    word = rounded >> OFFSET_SHIFT | offset
    for byte in tl.static_range(WORD_BYTES):
        tl.store(message + (block + byte * blocks), (word >> 8 * byte & 255).to(tl.uint8), block < blocks)

    value = rounded.to(tl.float32, bitcast=True)
    chosen = column == offset[:, None]
    reported = tl.where(chosen, tl.where(_is_finite(value), value, 0.0)[:, None], 0.0)
    if estimates is not None:
        reported += estimate
        tl.store(estimates + index, reported, inside & chosen)
    if errors is not None:
        miss = reported - gradient
        tl.store(errors + index, error + tl.where(_is_finite(miss), miss, 0.0), inside)


@triton.jit(do_not_specialize=["ranks"])
def decode_kernel(  # type: ignore[no-untyped-def]
    messages, stride, ranks, weight, shared, scale, output, edges, blocks,
    ROWS: tl.constexpr, OFFSET_BITS: tl.constexpr, WORD_BYTES: tl.constexpr,
):  # fmt: skip
    """Adds the ranks' words in rank order, with no atomics, so that every rank gets the same bits."""
    block, column, index, inside = _tile(edges, blocks, ROWS, OFFSET_BITS)
    before = tl.zeros(index.shape, tl.float32)
    if shared is not None:
        before = tl.load(shared + index, inside, 0.0)
    mean = before
    faulty = tl.zeros(index.shape, tl.int1)
    message = messages
    for _ in range(ranks):
        word = tl.zeros(block.shape, tl.int32)
        for byte in tl.static_range(WORD_BYTES):
            word |= tl.load(message + (block + byte * blocks), block < blocks, 0).to(tl.int32) << 8 * byte
        offset = word & (1 << OFFSET_BITS) - 1
        value = ((word ^ offset) << 32 - 8 * WORD_BYTES).to(tl.float32, bitcast=True)[:, None]
        chosen = column == offset[:, None]
        mean += tl.where(chosen & _is_finite(value), value * weight, 0.0)
        faulty |= chosen & ~_is_finite(value)
        message += stride
    if shared is not None:
        tl.store(shared + index, mean, inside & (mean != before))
    if scale is not None:
        mean *= tl.load(scale)
    tl.store(output + index, tl.where(faulty, float("nan"), mean), inside)
