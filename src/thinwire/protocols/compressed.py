"""Sums of compressed vectors over a star, for methods that take any compressor."""

import numpy as np

from thinwire._utils.errors import MessageError
from thinwire._utils.jit import exact_kernel
from thinwire.compression import Compressor, Identity
from thinwire.compression.base import saturate
from thinwire.compression.integers import Reader, pack_integers, pack_scale
from thinwire.network import Revealed
from thinwire.protocols.run import Run
from thinwire.streams import COMPRESSION

DOWNLINK_LEVELS = 127  # on each side of zero, for the largest entry


def send(
    run: Run, compressor: Compressor, vectors: np.ndarray, step: int, purpose: str
) -> tuple[np.ndarray, np.ndarray | None]:
    """Send C(row) for each local node. Returns those rows and, on the coordinator, their sum over all nodes."""
    keys, size = run.keys(COMPRESSION, step), vectors.shape[1]
    messages = compressor.encode(vectors, keys)
    sent = compressor.decode(messages, size, keys)
    arrived = run.network.reveal_rows(Revealed.COMPRESSED, messages, purpose)
    if arrived is None:
        return sent, None
    if arrived is messages:  # all nodes are here, and their messages are decoded already
        return sent, np.add.reduce(sent)
    keys = run.keys(COMPRESSION, step, everyone=True)
    try:
        return sent, np.add.reduce(compressor.decode(arrived, size, keys))
    except MessageError:
        for node in range(len(arrived)):
            with run.network.reading(node):
                compressor.decode(arrived[node : node + 1], size, keys[node : node + 1])
        raise


def spread(run: Run, total: np.ndarray | None, unsent: np.ndarray, exact: bool, purpose: str) -> np.ndarray:
    """Broadcast the coordinator's sum, paying little for its zeros.

    Unless `exact`, it is rounded; the coordinator keeps the remainder in `unsent` and adds it to the next sum.
    """
    size, message = len(unsent), None
    if total is not None and exact:
        total = saturate(total[None], 1e300)[0]
        message = min(
            total.tobytes(), pack_integers(-(total != 0).astype(np.int64)) + total[total != 0].tobytes(), key=len
        )
    elif total is not None:
        head, unit = pack_scale(_add_and_peak(unsent, total) / DOWNLINK_LEVELS)
        message = head + pack_integers(_take_levels(unsent, unit))
    message = run.network.broadcast(message, purpose)
    with run.network.reading(0):
        reader = Reader(message)
        if not exact:
            received = reader.scale() * reader.integers(size)
        elif len(message) == 8 * size:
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
    return Identity(64 if compressor.full_precision else 32)


def spread_dense(run: Run, codec: Identity, total: np.ndarray | None, size: int, purpose: str) -> np.ndarray:
    keys = np.zeros(1, np.uint64)
    message = run.network.broadcast(None if total is None else codec.encode(total[None], keys).tobytes(), purpose)
    with run.network.reading(0):
        if len(message) != size * codec.bits // 8:
            raise MessageError("its length is wrong")
        return codec.decode(np.frombuffer(message, np.uint8)[None], size, keys)[0]


def exact_sum(run: Run, vectors: np.ndarray, purpose: str) -> np.ndarray:
    """One round: the sum of float64 vectors, in every process."""
    return spread_dense(run, Identity(), send(run, Identity(), vectors, 0, purpose)[1], vectors.shape[1], purpose)


@exact_kernel
def _add_and_peak(unsent: np.ndarray, total: np.ndarray) -> float:
    peak = 0.0
    for j in range(total.size):
        unsent[j] += total[j]
        peak = max(peak, abs(unsent[j]))
    return peak


@exact_kernel
def _take_levels(unsent: np.ndarray, unit: float) -> np.ndarray:
    levels = np.empty(unsent.size, np.int64)
    for j in range(unsent.size):
        levels[j] = np.rint(unsent[j] / unit)
        unsent[j] -= levels[j] * unit
    return levels
