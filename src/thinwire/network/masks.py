"""The random streams that hide single nodes' sums.

Each pair of nodes, the coordinator aside, shares a key. For every sum, the earlier of the two adds the pair's stream to
its message and the later subtracts it, so the streams cancel in the total and nowhere else. This is the pairwise
masking of Bonawitz et al. (2017), without recovery from drop-outs: an exact fit needs every node anyway.
"""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from thinwire._utils.errors import NodeError, require
from thinwire.network.engine import Engine

KEY_BYTES = 32
FEWEST_NODES = 3  # the coordinator, and two nodes that can hide behind each other
MOST_NODES = 1_001  # every pair of them draws a stream for every sum


def new_secret(seed: bytes | None = None) -> Any:
    """An X25519 private key: a random one, or that of `KEY_BYTES` secret bytes."""
    kind = require("cryptography.hazmat.primitives.asymmetric.x25519", "sites").X25519PrivateKey
    return kind.generate() if seed is None else kind.from_private_bytes(seed)


def public_key(secret: Any) -> bytes:
    return bytes(secret.public_key().public_bytes_raw())


def shared_key(secret: Any, public: bytes, context: bytes) -> bytes:
    """The key that only the holders of `secret`, and of the secret behind `public`, can work out."""
    from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PublicKey

    try:
        return derive(secret.exchange(X25519PublicKey.from_public_bytes(public)), context)
    except ValueError as error:
        raise NodeError("a public key is malformed") from error


def derive(secret: bytes, context: bytes) -> bytes:
    """A key for one use, by HKDF."""
    from cryptography.hazmat.primitives.hashes import SHA256
    from cryptography.hazmat.primitives.kdf.hkdf import HKDF

    return HKDF(SHA256(), KEY_BYTES, None, b"thinwire " + context).derive(secret)


def digest(*parts: bytes) -> bytes:
    """SHA-256 of a sequence of byte strings, in which none can pass for the end of another."""
    whole = hashlib.sha256()
    for part in parts:
        whole.update(len(part).to_bytes(8))
        whole.update(part)
    return whole.digest()


class Masks:
    """A process's streams. Each depends on the run, the sum's number and layout, and every broadcast so far.

    So no stream serves two messages, and a coordinator that tells nodes different things gets noise.

    Parameters
    ----------
    secrets : mapping
        The private key of each local node but the coordinator, by the node's number.
    publics : sequence of bytes
        The public keys of nodes 1, 2, and so on.
    run : bytes
        Names the run. These keys must never meet it again.
    """

    def __init__(self, secrets: Mapping[int, Any], publics: Sequence[bytes], run: bytes) -> None:
        self._heard, self._sums = digest(run, *publics), 0
        self._keys = {
            (node, other): shared_key(secret, public, b"masks" + self._heard)
            for node, secret in secrets.items()
            for other, public in enumerate(publics, 1)
            if other > node or other not in secrets
        }

    @classmethod
    def among_trusted(cls, engine: Engine) -> "Masks":
        """Fresh keys for processes of one user, which need not prove whose they are."""
        secrets = {node: new_secret() for node in engine.local if node}
        engine.purpose = "keys"
        gathered = engine.gather([public_key(secrets[node]) if node else b"" for node in engine.local])
        publics = engine.broadcast(None if gathered is None else b"".join(gathered))
        return cls(secrets, [publics[at : at + KEY_BYTES] for at in range(0, len(publics), KEY_BYTES)], b"")

    def hear(self, broadcast: bytes) -> None:
        self._heard = digest(self._heard, broadcast)

    def draw(self, nodes: range, count: int, layout: bytes) -> np.ndarray:
        """For each of the local `nodes`, `count` integers. Over all nodes they add up to zero, and the last 32 bits of
        any node's are uniform."""
        from cryptography.hazmat.primitives.ciphers import Cipher, algorithms

        self._sums += 1
        context, zeros = digest(self._heard, self._sums.to_bytes(8), layout), bytes(4 * count)
        masks = np.zeros((len(nodes), count), np.int64)
        for (node, other), key in self._keys.items():
            cipher = Cipher(algorithms.ChaCha20(derive(key, context), bytes(16)), None)
            stream = np.frombuffer(cipher.encryptor().update(zeros), "<u4")
            for own, is_earlier in ((node, node < other), (other, other < node)):
                if own in nodes:
                    mask = masks[own - nodes.start]
                    (np.add if is_earlier else np.subtract)(mask, stream, out=mask)
        return masks
