"""The fused kernels against the plain torch path, bit for bit.

The Triton kernels need a GPU, or Triton's interpreter (TRITON_INTERPRET=1).
"""

import os
import sys
from types import SimpleNamespace

import pytest

torch = pytest.importorskip("torch")

from thinwire.compression import TopK  # noqa: E402
from thinwire.torch import BlockTopK, compressors  # noqa: E402
from thinwire.torch.blocks import BlockCodec  # noqa: E402
from thinwire.torch.compressors import make_codec  # noqa: E402
from thinwire.torch.memory import METHODS, Memory  # noqa: E402

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
SIZES, RANKS = [5000, 1, 0, 333, 64, 2200], 3
CASES = [
    ("econtrol", 64, torch.float32, None),
    ("econtrol", 128, torch.float16, 48.0),
    ("econtrol", 1, torch.float32, None),
    ("econtrol", 4096, torch.float32, None),
    ("econtrol", 64, torch.bfloat16, None),
    ("ef", 50, torch.float32, 1024.0),
    ("ef21", 200, torch.float32, None),
]


def half(delta):
    return delta / 2


def zeros(method, device):
    return Memory(**{name: torch.zeros(sum(SIZES), device=device) for name in METHODS[method]})


def trace(codec, device, method, dtype, scale):
    """Messages, outputs and memories over steps with noise, ties, zeros, and then an infinity and a NaN."""
    generator = torch.Generator().manual_seed(0)
    memories, seen = [zeros(method, device) for _ in range(RANKS)], []
    scale = scale and torch.tensor(scale, device=device)
    for step in range(5):
        gradients = torch.randn(RANKS, sum(SIZES), generator=generator)
        gradients = {0: gradients.round(), 2: 0 * gradients}.get(step, gradients).to(device, dtype)
        if step == 3:
            gradients[0, 7], gradients[1, 5000], gradients[2, 5100:5103] = torch.inf, -torch.inf, torch.inf
            gradients[1, 4500] = torch.nan
        messages = torch.zeros(RANKS, codec.message_bytes + 5, dtype=torch.uint8, device=device)
        for gradient, memory, message in zip(gradients, memories, messages, strict=True):
            codec.encode(gradient, memory, scale, message)
        output = torch.ones_like(gradients[0])
        codec.decode(messages, memories[0], scale, output)
        parts = [part.clone() for memory in memories for part in memory.parts().values()]
        assert output.isfinite().all() == (step != 3) and all(part.isfinite().all() for part in parts)
        seen.append([output, *parts] + ([] if step == 3 else [messages]))  # a NaN's sign is the processor's choice
    return seen


def assert_matches_plain_path(codec_class, device, method, size, dtype, scale):
    fused, plain = (
        trace(kind(BlockTopK(size, 1 if size == 4096 else 8), SIZES, half, where), where, method, dtype, scale)
        for kind, where in [(codec_class, torch.device(device)), (BlockCodec, torch.device("cpu"))]
    )
    torch.testing.assert_close(fused, plain, rtol=0, atol=0, equal_nan=True, check_device=False)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_cpu_kernels(case):
    from thinwire.torch.blocks_cpu import CpuBlockCodec

    assert_matches_plain_path(CpuBlockCodec, "cpu", *case)


@pytest.mark.skipif(not (torch.cuda.is_available() or INTERPRETED), reason="needs a GPU or TRITON_INTERPRET=1")
@pytest.mark.parametrize("case", CASES, ids=str)
def test_triton_kernels(case):
    pytest.importorskip("triton")
    from thinwire.torch.blocks_cuda import CudaBlockCodec

    if INTERPRETED and torch.bfloat16 in case:
        pytest.skip("the interpreter truncates to bfloat16, where compiled code rounds")
    assert_matches_plain_path(CudaBlockCodec, "cpu" if INTERPRETED else "cuda", *case)


@pytest.mark.parametrize("works", [True, False])
def test_triton_is_chosen_only_if_its_kernels_run(monkeypatch, recwarn, works):
    class Kernels(BlockCodec):
        def encode(self, *arguments):
            if not works:
                raise RuntimeError("Failed to find C compiler")
            super().encode(*arguments)

    monkeypatch.setitem(sys.modules, "thinwire.torch.blocks_cuda", SimpleNamespace(CudaBlockCodec=Kernels))
    assert compressors._tried_triton.__wrapped__(torch.device("cpu")) is (Kernels if works else BlockCodec)
    assert any("C compiler" in str(warning.message) for warning in recwarn) != works


def one_step(compressor, device):
    gradient, memory = torch.ones(sum(SIZES), device=device), zeros("econtrol", device)
    codec, scale = make_codec(compressor, SIZES, half, gradient), torch.ones((), device=device)
    messages = torch.zeros(2, codec.message_bytes, dtype=torch.uint8, device=device)

    def step():
        codec.encode(gradient, memory, scale, messages[0])
        codec.decode(messages[:1], memory, scale, gradient)
        return gradient

    return step


@pytest.mark.parametrize("compressor", [BlockTopK(), TopK(0.01)], ids=str)
def test_the_plain_path_reads_no_value_on_the_host(compressor):
    assert one_step(compressor, "meta")().is_meta  # meta tensors hold no values, so any read raises


@needs_gpu
@pytest.mark.parametrize("compressor", [BlockTopK(), TopK(0.01)], ids=str)
def test_nothing_waits_for_the_gpu(compressor):
    step = one_step(compressor, "cuda")
    step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        output = step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert output.isfinite().all() and output.any()


@pytest.mark.skipif(INTERPRETED, reason="needs Triton's compiler")
@pytest.mark.parametrize(
    ("gradient", "offset_bits", "absent"),
    [("*fp32", 6, ["scale"]), ("*bf16", 7, []), ("*fp16", 0, ["errors"]), ("*fp32", 10, ["estimates", "shared"])],
)
def test_triton_kernels_compile_for_an_h100(gradient, offset_bits, absent):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    from thinwire.torch.blocks_cuda import decode_kernel, encode_kernel

    types = {"gradients": gradient, "output": gradient, "scale": "*fp32", "tiles": "*i64", "weight": "fp32"}
    types |= dict.fromkeys(["estimates", "errors", "shared", "etas"], "*fp32")
    types |= dict.fromkeys(["message", "messages"], "*u8") | dict.fromkeys(["blocks", "stride", "ranks"], "i32")
    shape = {"ROWS": 1024 >> offset_bits, "OFFSET_BITS": offset_bits, "WORD_BYTES": 2 + offset_bits // 8}
    for kernel in encode_kernel, decode_kernel:
        constants = shape | {name: None for name in absent if name in kernel.arg_names}
        signature = {name: "constexpr" if name in constants else types[name] for name in kernel.arg_names}
        aligned = {(at,): [["tt.divisibility", 16]] for at, kind in enumerate(signature.values()) if kind[0] == "*"}
        source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
        compiled = triton.compile(source, GPUTarget("cuda", 90, 32), {"enable_fp_fusion": False})
        assert compiled.asm["cubin"] and "fma." not in compiled.asm["ptx"] and "atom." not in compiled.asm["ptx"]
        assert "st.global.v" in compiled.asm["ptx"] or "errors" in absent  # the branch for aligned tiles is vectorised
