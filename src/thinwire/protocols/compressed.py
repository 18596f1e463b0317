"""Sums of compressed vectors over a star, for methods that take any compressor."""

import numpy as np

from thinwire._utils.errors import MessageError
from thinwire._utils.jit import exact_kernel
from thinwire.compression import Compressor, Identity
from thinwire.compression.base import FLOAT64_LIMIT, saturate
from thinwire.compression.integers import (
    EXPONENT_LIMIT,
    Reader,
    pack_integers,
    padded,
    read_integers,
    room_for,
    scale_exponent,
    scale_of,
    write_integers,
)
from thinwire.network import Revealed
from thinwire.protocols.run import Run
from thinwire.streams import COMPRESSION

DOWNLINK_LEVELS = 127  # on each side of zero, for the largest entry
_NO_KEYS, _FLOAT32, _FLOAT64 = np.zeros(0, np.uint64), Identity(32), Identity(64)


def send(
    run: Run, compressor: Compressor, vectors: np.ndarray, step: int, purpose: str
) -> tuple[np.ndarray, np.ndarray | None]:
    """Send C(row) for each local node. Returns those rows and, on the coordinator, their sum over all nodes."""
    sent = np.zeros(vectors.shape)
    return sent, send_and_add(run, compressor, vectors, step, purpose, 1.0, sent)


def send_and_add(
    run: Run, compressor: Compressor, vectors: np.ndarray, step: int, purpose: str, factor: float, out: np.ndarray
) -> np.ndarray | None:
    """`send`, which adds `factor` times each C(row) to that of `out`, as error feedback does, and returns the sum."""
    keys = run.keys(COMPRESSION, step) if compressor.is_random else _NO_KEYS
    messages = compressor.encode(vectors, keys)
    total = compressor.add_decoded(messages, keys, factor, out)
    arrived = run.network.reveal_rows(Revealed.COMPRESSED, messages, purpose)
    if arrived is messages:  # all nodes are here, and their messages are decoded already
        return total
    if arrived is None:
        return None
    keys, arrived = run.keys(COMPRESSION, step, everyone=True), np.ascontiguousarray(arrived)
    try:
        return compressor.add_decoded(arrived, keys, factor, out[:0])
    except MessageError:
        for node in range(len(arrived)):
            with run.network.reading(node):
                compressor.add_decoded(arrived[node : node + 1], keys[node : node + 1], factor, out[:0])
        raise


def spread(run: Run, total: np.ndarray | None, unsent: np.ndarray, exact: bool, purpose: str) -> np.ndarray:
    """Broadcast the coordinator's sum, paying little for its zeros.

    Unless `exact`, it is rounded; the coordinator keeps the remainder in `unsent` and adds it to the next sum.
    """
    if exact:
        return _spread_exactly(run, total, len(unsent), purpose)
    message = run.network.broadcast(None if total is None else _round_off(total, unsent).tobytes(), purpose)
    received = np.empty(len(unsent))
    if not _read_rounded(padded(message), len(message), received):
        with run.network.reading(0):  # too slow to enter in every round
            raise MessageError("its scale or its integers are cut short, too long or out of range")
    return received


def _spread_exactly(run: Run, total: np.ndarray | None, size: int, purpose: str) -> np.ndarray:
    message = None
    if total is not None:
        total = saturate(total[None], FLOAT64_LIMIT)[0]
        message = min(
            total.tobytes(), pack_integers(-(total != 0).astype(np.int64)) + total[total != 0].tobytes(), key=len
        )
    message = run.network.broadcast(message, purpose)
    with run.network.reading(0):
        reader = Reader(message)
        if len(message) == 8 * size:
            received = reader.floats(size).copy()
        else:
            places, received = np.flatnonzero(reader.integers(size)), np.zeros(size)
            received[places] = reader.floats(len(places))
        reader.finish()
    return received


def all_sum(
    run: Run, compressor: Compressor, vectors: np.ndarray, unsent: np.ndarray, step: int, purpose: str = "updates"
) -> tuple[np.ndarray, np.ndarray]:
    """One round: returns each local node's C(row) and, in every process, the sum over all nodes."""
    sent, total = send(run, compressor, vectors, step, purpose)
    return sent, spread(run, total, unsent, compressor.full_precision, purpose)


def dense_codec(compressor: Compressor) -> Identity:
    """How a method with this compressor sends the vectors that its paper leaves uncompressed."""
    return _FLOAT64 if compressor.full_precision else _FLOAT32


def spread_dense(run: Run, codec: Identity, total: np.ndarray | None, size: int, purpose: str) -> np.ndarray:
    message = run.network.broadcast(None if total is None else codec.encode(total[None], _NO_KEYS).tobytes(), purpose)
    with run.network.reading(0):
        if len(message) != size * codec.bits // 8:
            raise MessageError("its length is wrong")
        return codec.decode(np.frombuffer(message, np.uint8)[None], size, _NO_KEYS)[0]


def exact_sum(run: Run, vectors: np.ndarray, purpose: str) -> np.ndarray:
    """One round: the sum of float64 vectors, in every process."""
    return spread_dense(run, _FLOAT64, send(run, _FLOAT64, vectors, 0, purpose)[1], vectors.shape[1], purpose)


@exact_kernel
def _round_off(total: np.ndarray, unsent: np.ndarray) -> np.ndarray:
    """The message for `total` plus `unsent`, where its remainder stays: a scale, and then the levels."""
    levels, words, peak = np.empty(total.size, np.int64), np.empty(room_for(total.size), np.uint64), 0.0
    for j in range(total.size):
        unsent[j] += total[j]
        peak = max(peak, abs(unsent[j]))
    exponent = scale_exponent(peak / DOWNLINK_LEVELS)
    words[0], unit = exponent & 0xFFFF, scale_of(exponent)
    for j in range(total.size):
        levels[j] = np.rint(unsent[j] / unit)
        unsent[j] -= levels[j] * unit
    return words.view(np.uint8)[: write_integers(words, 2, levels)]


@exact_kernel
def _read_rounded(words: np.ndarray, length: int, received: np.ndarray) -> bool:
    """The reverse of `_round_off`. False if the message is malformed."""
    exponent, (levels, end) = int(np.int64(np.int16(words[0]))), read_integers(words, 2, length, received.size)
    unit = scale_of(exponent)
    for j in range(received.size):
        received[j] = unit * levels[j]
    return end == length and abs(exponent) <= EXPONENT_LIMIT
