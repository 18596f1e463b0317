"""Who is who, beyond one connection: signatures by a certificate's key, and the keys with which masks are made."""

from collections.abc import Sequence
from datetime import UTC, datetime
from itertools import pairwise
from typing import Any, NamedTuple

from thinwire._utils.errors import MessageError
from thinwire._utils.text import printable
from thinwire.data.structure import matches
from thinwire.network.masks import derive, digest, new_secret, public_key
from thinwire.network.remote.tls import AUTHORITY, CERTIFICATE, KEY, Credentials

COORDINATOR = "coordinator"
KEY_NAME = "urn:thinwire:x25519:"  # with the key in hex, an alternative name in the certificates that thinwire makes
MAX_CHAIN = 8


class Peer(NamedTuple):
    """A participant for whom the authority vouches."""

    name: str
    fingerprint: str  # of its certificate's key, short enough to read out
    key: bytes  # its public X25519 key, if that is known
    certificate: Any

    def check_signature(self, signature: bytes, content: bytes) -> None:
        from cryptography.exceptions import InvalidSignature

        key = self.certificate.public_key()
        try:
            key.verify(signature, content, *_scheme(key))
        except (InvalidSignature, TypeError, ValueError) as error:
            raise MessageError(f"it is not what {self.name} signed") from error


class Identity:
    """This process's certificate and keys."""

    def __init__(self, credentials: Credentials) -> None:
        from cryptography.hazmat.primitives.serialization import load_pem_private_key

        self.credentials, self.chain = credentials, pem(credentials.certificates(CERTIFICATE))
        self._key = load_pem_private_key(credentials.read(KEY), None)
        self._authorities = credentials.certificates(AUTHORITY)
        self.name = _common_name(credentials.certificates(CERTIFICATE)[0])
        self.lasting_secret = lasting_secret(self._key)

    @property
    def authority(self) -> str:
        return printable(", ".join(each.subject.rfc4514_string() for each in self._authorities))

    def sign(self, content: bytes) -> bytes:
        return bytes(self._key.sign(content, *_scheme(self._key)))  # type: ignore[union-attr, call-arg]

    def card(self, secret: Any) -> list[str]:
        """What proves to other sites that the public key of `secret` is this site's."""
        key = public_key(secret)
        return [self.chain, key.hex(), self.sign(b"thinwire key" + key).hex()]

    def read_card(self, card: Any) -> Peer:
        """Check another site's card. One without a key of its own stands for the key that its certificate names."""
        if not matches(card, (str, str, str)):
            raise MessageError("a site's key is malformed")
        peer = self.vouch(card[0], is_site=True)
        if card[1]:
            peer = peer._replace(key=from_hex(card[1]))
            peer.check_signature(from_hex(card[2]), b"thinwire key" + peer.key)
        return peer

    def vouch(self, chain: str, is_site: bool) -> Peer:
        """The holder of these PEM certificates, if the authority has issued them, to a site or to a coordinator."""
        from cryptography import x509
        from cryptography.exceptions import UnsupportedAlgorithm

        try:
            own, *above = x509.load_pem_x509_certificates(chain.encode())[:MAX_CHAIN]
            name, now, path = _common_name(own), datetime.now(UTC), [own]
            while not (roots := [each for each in self._authorities if _has_issued(each, path[-1])]):
                if not (issuers := [each for each in above if each not in path and _has_issued(each, path[-1])]):
                    raise MessageError(f"the certificate of {name} is not from an authority in {AUTHORITY}")
                path.append(issuers[0])
            for depth, (_, issuer) in enumerate(pairwise([*path, roots[0]])):
                limits = _extension(issuer, x509.BasicConstraints)
                is_root = issuer is roots[0] and limits is None
                if not (
                    is_root or (limits and limits.ca and (limits.path_length is None or depth <= limits.path_length))
                ):
                    raise MessageError(f"the certificate of {name} is signed by one that may sign none")
            if not all(each.not_valid_before_utc <= now <= each.not_valid_after_utc for each in path):
                raise MessageError(f"the certificate of {name} has expired, or is not valid yet")
            uses, oids = _extension(own, x509.ExtendedKeyUsage), x509.ExtendedKeyUsageOID
            is_fit = uses is None or (oids.CLIENT_AUTH if is_site else oids.SERVER_AUTH) in uses
            if not is_fit or (is_site and name in ("", COORDINATOR)):
                raise MessageError(f"the certificate of {name} is not for a {'site' if is_site else COORDINATOR}")
            return Peer(name, fingerprint(own.public_key()), named_key(own), own)
        except (ValueError, KeyError, UnsupportedAlgorithm, x509.DuplicateExtension, x509.InvalidVersion) as error:
            raise MessageError("a certificate is malformed") from error


def check_cards(identity: Identity, cards: Sequence[Any], node: int, secret: Any) -> list[Peer]:
    """All sites of a run, in order, of which this one must be number `node`, with the key of `secret`."""
    peers = list(map(identity.read_card, cards))
    if not all(first.name < second.name for first, second in pairwise(peers)):
        raise MessageError("it names a site twice, or out of order")
    if not (node <= len(peers) and peers[node - 1].name == identity.name and peers[node - 1].key == public_key(secret)):
        raise MessageError("it gives this site another place or key")
    return peers


def lasting_secret(key: Any) -> Any:
    """The X25519 key that goes with a certificate's private `key`, so that there is no second secret to keep."""
    numbers = key.private_numbers()
    value = numbers.private_value if hasattr(numbers, "private_value") else numbers.d
    return new_secret(derive(value.to_bytes((value.bit_length() + 7) // 8), b"lasting key"))


def named_key(holder: Any) -> bytes:
    """The public X25519 key that a certificate or a request names, or nothing."""
    from cryptography import x509

    names = _extension(holder, x509.SubjectAlternativeName)
    uris = names.get_values_for_type(x509.UniformResourceIdentifier) if names else []
    return next((from_hex(uri.removeprefix(KEY_NAME)) for uri in uris if uri.startswith(KEY_NAME)), b"")


def fingerprint(key: Any) -> str:
    from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

    return digest(key.public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo))[:12].hex("-", 2)


def from_hex(text: str) -> bytes:
    try:
        return bytes.fromhex(text)
    except ValueError as error:
        raise MessageError("a key or a signature is malformed") from error


def pem(certificates: Sequence[Any]) -> str:
    """Certificates alone: a file of them may hold other things too."""
    from cryptography.hazmat.primitives.serialization import Encoding

    return "".join(each.public_bytes(Encoding.PEM).decode() for each in certificates)


def _common_name(certificate: Any) -> str:
    """As TLS gives it to the coordinator: the common name, or else the first alternative one."""
    from cryptography import x509

    names = [each.value for each in certificate.subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)]
    names += [each.value for each in _extension(certificate, x509.SubjectAlternativeName) or ()]
    return printable(str(names[0])) if names else ""


def _extension(holder: Any, kind: type) -> Any:
    return next((each.value for each in holder.extensions if isinstance(each.value, kind)), None)


def _has_issued(issuer: Any, certificate: Any) -> bool:
    from cryptography.exceptions import InvalidSignature

    try:
        certificate.verify_directly_issued_by(issuer)
    except (ValueError, TypeError, InvalidSignature):
        return False
    return True


def _scheme(key: Any) -> tuple[Any, ...]:
    """The further arguments of `sign` and `verify`, for the two kinds of key that TLS takes here."""
    from cryptography.hazmat.primitives.asymmetric import ec, padding
    from cryptography.hazmat.primitives.hashes import SHA256

    if hasattr(key, "curve"):
        return (ec.ECDSA(SHA256()),)
    return padding.PSS(padding.MGF1(SHA256()), padding.PSS.DIGEST_LENGTH), SHA256()
