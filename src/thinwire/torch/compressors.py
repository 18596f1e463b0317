"""Which compressors the hook takes, and the fastest code for each on a given device."""

from collections.abc import Sequence
from importlib.util import find_spec

import torch
from torch import Tensor

from thinwire._utils.errors import InputError
from thinwire.compression import Identity, TopK, make_compressor
from thinwire.torch.blocks import BlockCodec, BlockTopK
from thinwire.torch.codec import Codec, EtaRule
from thinwire.torch.topk import VALUE_TYPES, TopKCodec

Compressor = BlockTopK | TopK | Identity


def parse_compressor(spec: str | Compressor) -> Compressor:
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
    raise InputError(f"the hook cannot use the compressor {spec!r}: use block:SIZE, topk:K[:16|32|64] or none")


def make_codec(compressor: BlockTopK | TopK, sizes: Sequence[int], eta: EtaRule, bucket: Tensor) -> Codec:
    """The codec for a flat bucket that holds parameters of these sizes."""
    if isinstance(compressor, TopK):
        return TopKCodec(compressor, sizes, eta, bucket.device)
    if bucket.dtype != torch.float64 and bucket.is_cpu:
        from thinwire.torch.blocks_cpu import CpuBlockCodec

        return CpuBlockCodec(compressor, sizes, eta, bucket.device)
    if bucket.dtype != torch.float64 and bucket.is_cuda and find_spec("triton"):
        from thinwire.torch.blocks_cuda import CudaBlockCodec

        return CudaBlockCodec(compressor, sizes, eta, bucket.device)
    return BlockCodec(compressor, sizes, eta, bucket.device)
