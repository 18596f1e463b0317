"""One file of an exchange: a plain header, a body that is encrypted for its reader, and a signature over both."""

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

from thinwire._utils.errors import MessageError
from thinwire.data.structure import matches
from thinwire.network.masks import new_secret, public_key, shared_key
from thinwire.network.network import from_json, to_json
from thinwire.network.remote.frames import MAX_MESSAGE, PROTOCOL
from thinwire.network.remote.identity import COORDINATOR, Identity, Peer, from_hex

MAGIC = b"thinwire"
LENGTHS = struct.Struct("<8sIQH")  # the magic; then the sizes of the header, the body and the signature
SIZE = struct.Struct("<I")
MAX_FILE = 2 * MAX_MESSAGE - 2**20  # the cipher takes less than 2^31 bytes
EVERYONE = "all"  # the reader of a call for keys, which holds no secret and is not encrypted
NONCE = bytes(12)  # each file has a key of its own


class Incomplete(MessageError):
    """The rest of a file may still come."""


class Letter(NamedTuple):
    """All messages from one process to another between two of its waits."""

    run: str
    step: int
    sender: str
    reader: str
    note: dict[str, Any]  # for the engine itself
    messages: Sequence[bytes] = ()

    @property
    def body(self) -> bytes:
        return b"".join(SIZE.pack(len(part)) + part for part in (to_json(self.note), *self.messages))

    def seal(self, identity: Identity, key: bytes) -> bytes:
        """The file's content, for the holder of the public `key`."""
        secret, own = new_secret(), public_key(identity.lasting_secret)
        header = to_json([PROTOCOL, *self[:4], identity.chain, own.hex(), public_key(secret).hex()])
        body = self.body if self.reader == EVERYONE else _cipher(secret, key).encrypt(NONCE, self.body, header)
        signature = identity.sign(_signed(header, body))
        return LENGTHS.pack(MAGIC, len(header), len(body), len(signature)) + header + body + signature


def unseal(content: bytes, identity: Identity, expected: Letter) -> tuple[Letter, Peer]:
    """The letter and its sender, if the file is the one that is `expected`. Its run may be empty, for any."""
    if len(content) < LENGTHS.size and MAGIC.startswith(content[: len(MAGIC)]):
        raise Incomplete("it is not complete")
    if not content.startswith(MAGIC):
        raise MessageError("it is not a file of a thinwire exchange")
    (_, *sizes), rest = LENGTHS.unpack_from(content), content[LENGTHS.size :]
    if len(rest) < sum(sizes) <= MAX_FILE:
        raise Incomplete(f"it is not complete: {len(content):,} of {LENGTHS.size + sum(sizes):,} bytes")
    header, body, signature = rest[: sizes[0]], rest[sizes[0] : sizes[0] + sizes[1]], rest[sizes[0] + sizes[1] :]
    try:
        items = from_json(header)
    except MessageError:
        items = None
    if isinstance(items, list) and items and matches(items[0], int) and items[0] != PROTOCOL:
        raise MessageError(f"it is in protocol {items[0]}, not {PROTOCOL}; run the same release of thinwire everywhere")
    if len(signature) != sizes[2] or not matches(items, (int, str, int, *[str] * 5)):
        raise MessageError("it has been altered or damaged")
    _, run, step, sender, reader, chain, lasting, ephemeral = items
    peer = identity.vouch(chain, is_site=expected.sender != COORDINATOR)
    try:
        peer.check_signature(signature, _signed(header, body))
    except MessageError as error:
        raise MessageError(f"it has been altered or damaged: {error}") from error
    if expected.run not in ("", run):
        raise MessageError("it is from another study, or an earlier start of this one")
    if sender != expected.sender or (sender != COORDINATOR and sender != peer.name):
        raise MessageError(f"it is from {peer.name}, not from {expected.sender}")
    if reader != expected.reader:
        raise MessageError("it is meant for another reader")
    if step != expected.step:
        raise MessageError(f"it is the file of step {step} under the name of step {expected.step}")
    parts = _parts(body if reader == EVERYONE else _decrypted(body, header, identity, from_hex(ephemeral)))
    if not (parts and isinstance(note := from_json(parts[0]), dict)):
        raise MessageError("it is malformed")
    return Letter(run, step, sender, reader, note, parts[1:]), peer._replace(key=from_hex(lasting))


def _signed(header: bytes, body: bytes) -> bytes:
    return b"thinwire letter" + SIZE.pack(len(header)) + header + body


def _cipher(secret: Any, public: bytes) -> Any:
    from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305

    return ChaCha20Poly1305(shared_key(secret, public, b"letter" + b"".join(sorted([public, public_key(secret)]))))


def _decrypted(body: bytes, header: bytes, identity: Identity, public: bytes) -> bytes:
    from cryptography.exceptions import InvalidTag

    try:
        return bytes(_cipher(identity.lasting_secret, public).decrypt(NONCE, body, header))
    except InvalidTag as error:
        raise MessageError("it is encrypted for another key than this certificate folder's") from error


def _parts(body: bytes) -> list[bytes]:
    parts, at = [], 0
    while at < len(body):
        start = at + SIZE.size
        at = start + int.from_bytes(body[at:start], "little")
        if at > len(body):
            raise MessageError("it is malformed")
        parts.append(body[start:at])
    return parts
