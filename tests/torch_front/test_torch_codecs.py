"""One bucket's encode and decode steps, without processes."""

import pytest

torch = pytest.importorskip("torch")

import numpy as np  # noqa: E402
from hypothesis import given  # noqa: E402
from hypothesis import strategies as st  # noqa: E402

from thinwire._utils.errors import InputError  # noqa: E402
from thinwire.compression import TopK  # noqa: E402
from thinwire.torch import BlockTopK, EControlState  # noqa: E402
from thinwire.torch.blocks import BlockCodec  # noqa: E402
from thinwire.torch.topk import TopKCodec  # noqa: E402

CPU = torch.device("cpu")
sizes = st.lists(st.integers(0, 700), min_size=1, max_size=4).filter(sum)
seeds = st.integers(0, 1000)


def vector(size, seed):
    """Normal entries of any scale, or few distinct values with many ties, or zeros."""
    entries = torch.randn(size, generator=torch.Generator().manual_seed(seed))
    return [entries * 10.0 ** (seed % 41 - 20), entries.round(), 0 * entries][seed % 3]


def through_the_wire(codec, original):
    message = torch.zeros(codec.message_bytes, dtype=torch.uint8)
    packed = codec.pack(original, message)
    (indices,), (values,) = codec.unpack(message[None])
    assert torch.equal(indices, packed[0]) and torch.equal(values, packed[1])
    assert len(indices.unique()) == len(indices)
    return torch.zeros_like(original).index_put_((indices,), values.float())


@given(sizes, seeds, st.sampled_from([1, 3, 5000, 0.01, 0.3, 1.0]))
def test_topk_sends_what_the_numpy_core_sends(sizes, seed, k):
    original, core, keys = vector(sum(sizes), seed), TopK(k), np.zeros(1, np.uint64)
    received = through_the_wire(TopKCodec(core, sizes, float, CPU), original)
    for piece, got in zip(original.split(sizes), received.split(sizes), strict=True):
        if len(piece):
            expected = core.decode(core.encode(piece.double().numpy()[None], keys), len(piece), keys)[0]
            np.testing.assert_array_equal(got.numpy(), expected)


def test_a_topk_index_takes_under_nine_bits_at_one_percent():
    assert TopKCodec(TopK(0.01, 16), [1_000_000], float, CPU).message_bytes < 10_000 * (16 + 9) / 8


@given(sizes, seeds, st.sampled_from([1, 2, 50, 64, 128, 129, 4096]), st.sampled_from([1, 16]))
def test_blocks_send_their_first_largest_entry_and_contract(sizes, seed, size, min_values):
    original, compressor = vector(sum(sizes), seed), BlockTopK(size, min_values)
    received = through_the_wire(BlockCodec(compressor, sizes, float, CPU), original).double()
    for piece, got in zip(original.double().split(sizes), received.split(sizes), strict=True):
        length = compressor.length(len(piece))
        for block, sent in zip(piece.split(length), got.split(length), strict=True):
            assert sent.nonzero().flatten().tolist() == ([block.abs().argmax().item()] if block.any() else [])
        assert (got - piece).square().sum() <= (1 - compressor.delta(len(piece))) * piece.square().sum() * (1 + 1e-9)


def test_small_tensors_get_shorter_blocks():
    codec = BlockCodec(BlockTopK(64), [64_000, 2560, 10], float, CPU)
    assert codec.message_bytes == 2 * (1000 + 256 + 10)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"compressor": "randk:0.1"}, "block:SIZE"),
        ({"compressor": "topk:0.1:8"}, "16|32|64"),
        ({"compressor": "topk:0"}, "fraction"),
        ({"compressor": "block:0.01"}, "block:SIZE"),
        ({"compressor": "block:5000"}, "4096"),
        ({"compressor": "block:64:0"}, "min_values"),
        ({"compressor": 0.01}, "block:SIZE"),
        ({"method": "sgd"}, "ef21"),
        ({"eta": 2}, "eta"),
        ({"eta": float("nan")}, "eta"),
        ({"eta": 0.1, "method": "ef21"}, "econtrol"),
        ({"dense_start": True, "method": "ef"}, "dense_start"),
    ],
)
def test_bad_settings_name_their_cause(settings, cause):
    with pytest.raises(InputError, match=cause):
        EControlState(**settings)
