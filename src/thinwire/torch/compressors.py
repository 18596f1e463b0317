"""Which compressors there are, and the fastest code for each on a given device."""

import warnings
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from typing import Literal

import torch
from torch import Tensor

from thinwire._utils.errors import InputError
from thinwire.compression import Identity, TopK, make_compressor
from thinwire.torch.blocks import BlockCodec, BlockTopK
from thinwire.torch.codec import Codec, DenseCodec, EtaRule
from thinwire.torch.memory import Memory
from thinwire.torch.signs import SignCodec
from thinwire.torch.topk import VALUE_TYPES, TopKCodec

Compressor = BlockTopK | TopK | Identity
UpdateCompressor = Compressor | Literal["sign"]
UpdateCodec = Codec | DenseCodec | SignCodec


def parse_compressor(spec: str | Compressor, user: str = "the hook", more: str = "") -> Compressor:
    """The core's names for TopK and for no compression, and "block:SIZE[:MIN_VALUES]"."""
    if isinstance(spec, BlockTopK):
        return spec
    name, *words = str(spec).strip().lower().split(":")
    if name == "block" and len(words) <= 2 and all(word.isdecimal() for word in words):
        return BlockTopK(*map(int, words))
    if name in ("topk", "none") or isinstance(spec, TopK | Identity):
        compressor = make_compressor(spec)
        if isinstance(compressor, Identity) or (isinstance(compressor, TopK) and compressor.value_bits in VALUE_TYPES):
            return compressor
    raise InputError(f"{user} cannot use the compressor {spec!r}: use {more}block:SIZE, topk:K[:16|32|64] or none")


def parse_update_compressor(spec: str | UpdateCompressor) -> UpdateCompressor:
    """The hook's compressors, and "sign"."""
    if str(spec).strip().lower() == "sign":
        return "sign"
    return parse_compressor(spec, "CompressedUpdates", "sign, ")


def make_codec(compressor: BlockTopK | TopK, sizes: Sequence[int], eta: EtaRule, bucket: Tensor) -> Codec:
    """The codec for a flat bucket that holds parameters of these sizes."""
    if isinstance(compressor, TopK):
        return TopKCodec(compressor, sizes, eta, bucket.device)
    return block_codec_class(bucket)(compressor, sizes, eta, bucket.device)


def make_update_codec(
    compressor: UpdateCompressor, sizes: Sequence[int], whole: Sequence[int], device: torch.device
) -> UpdateCodec:
    """The codec for float32 pieces of these sizes, cut from parameters of the sizes `whole`."""
    if isinstance(compressor, BlockTopK):
        return block_codec_class(torch.empty(0, dtype=torch.float32, device=device))(
            compressor, sizes, float, device, whole
        )
    if isinstance(compressor, TopK):
        counts = [-(-min(compressor.count(full), full) * size // full) for size, full in zip(sizes, whole, strict=True)]
        return TopKCodec(compressor, sizes, float, device, whole, counts)
    if isinstance(compressor, Identity):
        return DenseCodec(sizes)
    if device.type == "cpu":
        from thinwire.torch.signs_cpu import CpuSignCodec

        return CpuSignCodec(sizes, device)
    return SignCodec(sizes, device)


def block_codec_class(bucket: Tensor) -> type[BlockCodec]:
    """The fastest that works. All give the same bits, so ranks may differ in it."""
    if bucket.dtype != torch.float64 and bucket.is_cpu:
        from thinwire.torch.blocks_cpu import CpuBlockCodec

        return CpuBlockCodec
    if bucket.dtype != torch.float64 and bucket.is_cuda and find_spec("triton"):
        return _tried_triton(bucket.device)
    return BlockCodec


@cache
def _tried_triton(device: torch.device) -> type[BlockCodec]:
    """Triton comes with PyTorch, but it also needs a C compiler, Python's headers and a recent device. So try it."""
    try:
        from thinwire.torch.blocks_cuda import CudaBlockCodec

        codec, values = (
            CudaBlockCodec(BlockTopK(), [1], float, device),
            torch.ones(1, dtype=torch.float32, device=device),
        )
        messages = torch.zeros(1, codec.message_bytes, dtype=torch.uint8, device=device)
        codec.encode(values, Memory(), None, messages[0])
        codec.decode(messages, Memory(), None, values)
    except Exception as error:  # the compilers and the driver each raise their own kinds
        warnings.warn(f"Triton cannot run on {device}, so slower torch operations will: {error}", stacklevel=1)
        return BlockCodec
    return CudaBlockCodec
