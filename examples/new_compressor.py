"""A new compressor, which sends the block of coordinates with the most energy, compared with TopK.

python examples/new_compressor.py FILE OUT
mpiexec -n 2 python examples/new_compressor.py FILE OUT
"""

import sys
from dataclasses import dataclass

import numpy as np

import thinwire
from thinwire.compression import Compressor, Identity

FLOAT32 = Identity(32)


@dataclass(frozen=True)
class TopBlock(Compressor):
    """A message is the block's number in one byte, then its values."""

    blocks: int = 4

    def delta(self, size):
        return 1 / self.blocks

    def encode(self, vectors, keys):
        padded = np.pad(vectors, [(0, 0), (0, -vectors.shape[1] % self.blocks)])
        blocks = padded.reshape(len(vectors), self.blocks, -1)
        best = (blocks**2).sum(axis=2).argmax(axis=1)
        return np.column_stack([best.astype(np.uint8), FLOAT32.encode(blocks[np.arange(len(best)), best], keys)])

    def decode(self, messages, size, keys):
        width = -(-size // self.blocks)
        blocks = np.zeros((len(messages), self.blocks, width))
        blocks[np.arange(len(messages)), messages[:, 0]] = FLOAT32.decode(messages[:, 1:], width, keys)
        return blocks.reshape(len(messages), -1)[:, :size]


if __name__ == "__main__":
    file, out = sys.argv[1:]
    problem = {"loss": "logistic", "l1": 0.01, "l2": 0.01, "nodes": 4}
    found = thinwire.compare([file], ["econtrol-da", "eclk"], [TopBlock(), "topk:0.25"], **problem)
    found.save(out)
    if found.is_coordinator:  # under MPI, only the first rank has the byte counts
        print(found)
