"""Random streams without state: a draw is a hash of the seed, its use, the step, the node and a counter.

Every engine, and a resumed run, therefore draws the same numbers, and a receiver can repeat a sender's draws.
"""

import numpy as np

from thinwire._utils.jit import exact_kernel

ROWS, COMPRESSION, COIN = range(3)


@exact_kernel
def mix(key: np.uint64, counter: int) -> np.uint64:
    """SplitMix64's output for a state."""
    z = key + np.uint64(counter + 1) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


@exact_kernel
def uniform(key: np.uint64, counter: int) -> float:
    """The counter-th draw from [0, 1) of the stream `key`."""
    return np.int64(mix(key, counter) >> np.uint64(11)) * 2.0**-53


@exact_kernel
def node_keys(seed: int, use: int, step: int, first_node: int, count: int) -> np.ndarray:
    """One stream for each of `count` consecutive nodes."""
    keys = np.empty(count, np.uint64)
    shared = mix(mix(mix(np.uint64(0), seed), use), step)
    for index in range(count):
        keys[index] = mix(shared, first_node + index)
    return keys


@exact_kernel
def shared_coin(seed: int, step: int) -> float:
    """A draw from [0, 1) that all nodes see."""
    return uniform(mix(mix(np.uint64(0), seed), COIN), step)


@exact_kernel
def uniforms(keys: np.ndarray, size: int) -> np.ndarray:
    """The first `size` draws of each stream."""
    draws = np.empty((keys.size, size))
    for row in range(keys.size):
        for j in range(size):
            draws[row, j] = uniform(keys[row], j)
    return draws
