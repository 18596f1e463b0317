import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from thinwire import InputError
from thinwire._utils.errors import MessageError
from thinwire.compression import RandK, TopK, make_compressor
from thinwire.compression.integers import INTEGER_LIMIT, Reader, pack_integers, pack_scale
from thinwire.streams import node_keys

EXACT = ["none", "none:32", "topk:0.1", "topk:1", "topk:500", "topk:0.3:4", "sign", "quant:2", "quant:8", "quant:4:7"]
RANDOM = ["randk:0.1", "randk:3:64", "dither:1", "dither:11", "natural"]
entries = st.sampled_from([0.0, 1.0, -1.0]) | st.floats(1e-9, 1e9) | st.floats(-1e9, -1e-9)
vectors = arrays(np.float64, st.integers(1, 150), elements=entries)


def compress(spec, v, draws=1):
    compressor, keys = make_compressor(spec), node_keys(0, 0, 0, 0, draws)
    messages = compressor.encode(np.tile(v, (draws, 1)), keys)
    assert messages.dtype == np.uint8 and messages.shape == (draws, compressor.message_bytes(len(v)))
    wire = np.frombuffer(bytearray(messages.tobytes()), np.uint8).reshape(messages.shape)
    return make_compressor(spec).decode(wire, len(v), keys)


@pytest.mark.parametrize("spec", EXACT)
@given(v=vectors)
def test_contraction(spec, v):
    assert np.sum((compress(spec, v) - v) ** 2) <= (1 - make_compressor(spec).delta(len(v)) + 1e-6) * (v @ v)


@pytest.mark.parametrize("size", [1, 7, 60])
@pytest.mark.parametrize("spec", RANDOM)
def test_random_compressors_contract_on_average_and_are_unbiased_once_scaled(spec, size):
    v, compressor = np.random.default_rng(size).normal(size=size), make_compressor(spec)
    draws = compress(spec, v, 20_000)
    assert np.mean(np.sum((draws - v) ** 2, axis=1)) <= (1.02 - compressor.delta(size)) * (v @ v)
    unbiased = (1 + compressor.omega(size)) * draws
    assert (np.abs(unbiased.mean(axis=0) - v) <= 5 * unbiased.std(axis=0) / np.sqrt(len(draws)) + 1e-2).all()


@pytest.mark.parametrize("spec", EXACT + RANDOM)
def test_zeros_stay_zero_and_overflow_stays_finite(spec):
    assert not compress(spec, np.zeros(9)).any()
    with np.errstate(all="ignore"):
        assert np.isfinite(compress(spec, np.array([np.inf, np.nan, -1e308, 1.0]))).all()


@given(vectors, st.integers(1, 200))
def test_topk_keeps_the_largest_and_breaks_ties_by_index(v, k):
    expected, kept = np.zeros_like(v), np.argsort(-np.abs(v), kind="stable")[:k]
    expected[kept] = v[kept]
    np.testing.assert_array_equal(compress(TopK(k, 64), v)[0], expected)


def test_randk_draws_distinct_indices_without_the_global_generator():
    before = np.random.get_state()[1].copy()
    assert (np.count_nonzero(compress(RandK(7), np.ones(9), 500), axis=1) == 7).all()
    np.testing.assert_array_equal(np.random.get_state()[1], before)


@pytest.mark.parametrize(
    ("spec", "length"),
    [
        ("none", 1024),
        ("topk:10", 49),
        ("randk:10", 40),
        ("dither:11", 84),
        ("natural", 144),
        ("sign", 20),
        ("quant:4", 72),
    ],
)
def test_message_lengths_for_128_entries(spec, length):
    assert make_compressor(spec).message_bytes(128) == length


@pytest.mark.parametrize("spec", ["topk", "topk:0", "topk:1.5", "topk:x", "dither:0", "quant:1", "zip", "sign:3"])
def test_bad_specs(spec):
    with pytest.raises(InputError):
        make_compressor(spec)


integers = st.just(0) | st.integers(-5, 5) | st.integers(-INTEGER_LIMIT, INTEGER_LIMIT)


@given(st.lists(arrays(np.int64, st.integers(0, 300), elements=integers), max_size=3))
def test_integer_runs_come_back(runs):
    reader = Reader(b"".join(map(pack_integers, runs)))
    for run in runs:
        np.testing.assert_array_equal(reader.integers(len(run)), run)
    reader.finish()


@pytest.mark.parametrize("spread", [0.25, 1, 5, 1000])
def test_integers_cost_little_more_than_their_entropy(spread):
    values = np.rint(np.random.default_rng(0).normal(size=100_000) * spread).astype(np.int64)
    shares = np.unique(values, return_counts=True)[1] / len(values)
    assert 8 * len(pack_integers(values)) / len(values) <= -shares @ np.log2(shares) + 0.4


@given(st.binary(max_size=60), st.integers(0, 200))
def test_any_bytes_decode_or_are_refused(message, count):
    try:
        assert Reader(message).integers(count).shape == (count,)
    except MessageError as error:
        assert "cut short" in str(error)


@given(st.floats(1e-200, 1e200))
def test_a_scale_is_near_and_stable(scale):
    message, received = pack_scale(scale)
    assert 0.8 * scale < received < 1.01 * scale
    assert pack_scale(received) == (message, received)


@pytest.mark.parametrize("size", [257, 3000])
@pytest.mark.parametrize("levels", [2, 50, 1e12])
def test_topk_on_long_vectors_with_ties_and_zeros(size, levels):
    rng = np.random.default_rng(size)
    v = np.round(levels * rng.normal(size=size) ** 3) * (rng.random(size) < 0.7)
    for k in (1, 17, size // 3, size - 9, size):
        expected, kept = np.zeros_like(v), np.argsort(-np.abs(v), kind="stable")[:k]
        expected[kept] = v[kept]
        np.testing.assert_array_equal(compress(TopK(k, 64), v)[0], expected)


@pytest.mark.parametrize("spec", [*EXACT, *RANDOM, "topk:3:64"])
def test_adding_what_is_decoded_equals_decoding(spec):
    compressor, keys, v = make_compressor(spec), node_keys(0, 0, 0, 0, 9), np.random.default_rng(0).normal(size=(9, 21))
    messages, out = compressor.encode(v, keys), v.copy()
    decoded, total = compressor.decode(messages, 21, keys), compressor.add_decoded(messages, keys, -1.0, out)
    np.testing.assert_array_equal(out, v - decoded)
    np.testing.assert_array_equal(total, sum(decoded))
    np.testing.assert_array_equal(total, compressor.add_decoded(messages, keys, -1.0, out[:0]))


@pytest.mark.parametrize(
    ("spoil", "fault"),
    [(lambda m: m[:-1], "length"), (lambda m: [*m[:-1], 255], "range"), (lambda m: [255] * 4 + m[4:], "finite")],
)
def test_a_malformed_topk_message_is_refused(spoil, fault):
    keys = np.zeros(1, np.uint64)
    message = np.array([spoil(TopK(2).encode(np.ones((1, 9)), keys)[0].tolist())], np.uint8)
    with pytest.raises(MessageError, match=fault):
        TopK(2).add_decoded(message, keys, 1.0, np.zeros((1, 9)))


def test_a_subclass_of_topk_keeps_its_own_messages():
    class Halved(TopK):
        def decode(self, messages, size, keys):
            return super().decode(messages, size, keys) / 2

    keys, v = np.zeros(1, np.uint64), np.array([[1.0, 4.0]])
    assert Halved(1).add_decoded(Halved(1).encode(v, keys), keys, 1.0, v).tolist() == [0, 2]
