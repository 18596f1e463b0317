"""Addresses, certificate folders, and the gRPC options that both ends share."""

import logging
import os
import socket
import ssl
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from thinwire._utils.errors import InputError, require
from thinwire.network.remote.frames import MAX_MESSAGE
from thinwire.network.remote.link import Patience

FILES = AUTHORITY, CERTIFICATE, KEY = "ca.pem", "cert.pem", "key.pem"
SITES, REQUEST = "sites.pem", "request.pem"  # the sites' certificates, for a coordinator; a site's signing request
WINDOW = 16 << 20  # bytes in flight on one link; fixed, so that no probes are sent to find it
PROBE_SECONDS = 5.0
MIN_RSA_BITS = 2048
CURVES = ("secp256r1", "secp384r1")  # all that gRPC signs a handshake with
AUTHORITY_CURVES = (*CURVES, "secp224r1", "secp521r1")  # all that it checks a certificate's signature with
UNKNOWN_ISSUER, WRONG_HOST = (2, 20, 21), (62, 64)  # OpenSSL's verification codes

log = logging.getLogger("thinwire")


def load_grpc() -> Any:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # it would log every stranger's handshake
    return require("grpc", "sites")


def channel_options(patience: Patience) -> list[tuple[str, int]]:
    """Heartbeats are HTTP/2 pings, which gRPC's own threads answer however busy Python is."""
    heartbeat = round(1000 * patience.heartbeat)
    return [
        ("grpc.max_receive_message_length", MAX_MESSAGE),
        ("grpc.max_send_message_length", MAX_MESSAGE),
        ("grpc.keepalive_time_ms", heartbeat),
        ("grpc.keepalive_timeout_ms", 2 * heartbeat),
        ("grpc.http2.ping_timeout_ms", 2 * heartbeat),  # the one that gRPC obeys
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.http2.max_ping_strikes", 0),
        ("grpc.http2.bdp_probe", 0),
        ("grpc.http2.lookahead_bytes", WINDOW),
        ("grpc.enable_http_proxy", 0),
        ("grpc.enable_retries", 0),
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.so_reuseport", 0),
    ]


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        host, _, port = str(text).strip().rpartition(":")
        if not (host and "/" not in host and port.isdecimal() and len(port) < 6 and int(port) < 2**16):
            raise InputError(f"an address is HOST:PORT, such as fit.example.org:7070 or 0.0.0.0:7070, not {text!r}")
        return cls(host.strip("[]"), int(port))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True)
class Credentials:
    """A folder with the authority to trust, and this process's certificate and key, all as PEM."""

    folder: Path

    @classmethod
    def load(cls, folder: str | os.PathLike[str], role: str) -> "Credentials":
        """`role` is "coordinator" or "site"."""
        credentials = cls(Path(folder))
        if missing := [name for name in FILES if not (credentials.folder / name).is_file()]:
            raise InputError(f"{folder} lacks {', '.join(missing)}; give the {role}'s own folder from `thinwire certs`")
        x509 = require("cryptography.x509", "sites")
        try:
            certificate, *intermediates = credentials.certificates(CERTIFICATE)
            if unusable := _unusable_key(certificate, intermediates, credentials.certificates(AUTHORITY)):
                raise InputError(f"{folder}: {unusable}")
            credentials.context()
        except InputError:
            raise
        except (OSError, ValueError) as error:
            raise InputError(
                f"{folder} must hold readable PEM files, and {KEY} the unencrypted key of {CERTIFICATE} ({error})"
            ) from error
        first, last = certificate.not_valid_before_utc, certificate.not_valid_after_utc
        if not first <= datetime.now(UTC) <= last:
            raise InputError(f"the certificate in {folder} is valid only from {first:%F} to {last:%F}")
        wanted = x509.ExtendedKeyUsageOID.CLIENT_AUTH if role == "site" else x509.ExtendedKeyUsageOID.SERVER_AUTH
        if any(isinstance(e.value, x509.ExtendedKeyUsage) and wanted not in e.value for e in certificate.extensions):
            raise InputError(f"the certificate in {folder} is not for a {role}")
        if role == "coordinator" and (issuer := credentials.missing_issuer()):
            log.warning(f"sites may refuse the certificate in {folder}: {_lacking(issuer)}")
        return credentials

    def read(self, name: str) -> bytes:
        return (self.folder / name).read_bytes()

    def certificates(self, name: str) -> list[Any]:
        return require("cryptography.x509", "sites").load_pem_x509_certificates(self.read(name))

    def missing_issuer(self) -> str | None:
        """The signer of a certificate in cert.pem, if it is neither in that file nor a root in ca.pem."""
        chain = self.certificates(CERTIFICATE)
        roots = [root for root in self.certificates(AUTHORITY) if root.subject == root.issuer]
        present = {certificate.subject for certificate in chain + roots}
        return next((link.issuer.rfc4514_string() for link in chain if link.issuer not in present), None)

    def context(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.verify_flags = ssl.VERIFY_X509_PARTIAL_CHAIN  # as in gRPC, ca.pem need not hold a root
        context.load_verify_locations(self.folder / AUTHORITY)
        context.load_cert_chain(self.folder / CERTIFICATE, self.folder / KEY, password="")
        context.set_alpn_protocols(["h2"])
        return context


def _unusable_key(certificate: Any, intermediates: list[Any], authorities: list[Any]) -> str | None:
    """Why gRPC could not use these certificates, if their kind of key is the cause. It would only fail to connect."""
    if not has_usable_key(certificate, is_authority=False):
        return (
            f"the key of {CERTIFICATE} is of a kind that cannot be used; gRPC needs ECDSA on P-256 or P-384, or RSA "
            f"(of {MIN_RSA_BITS} bits or more), and takes no other curve, such as P-521, Ed25519 or Ed448"
        )
    if not (all(map(has_usable_key, intermediates)) and any(map(has_usable_key, authorities))):
        return (
            "an authority's key is of a kind that cannot be used; gRPC checks signatures by ECDSA on P-256, P-384 or "
            f"P-521, by Ed25519, or by RSA (of {MIN_RSA_BITS} bits or more)"
        )
    return None


def has_usable_key(certificate: Any, is_authority: bool = True) -> bool:
    from cryptography.exceptions import UnsupportedAlgorithm
    from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

    try:
        key = certificate.public_key()
    except UnsupportedAlgorithm:
        return False
    if isinstance(key, ec.EllipticCurvePublicKey):
        return key.curve.name in (AUTHORITY_CURVES if is_authority else CURVES)
    if isinstance(key, rsa.RSAPublicKey):
        return key.key_size >= MIN_RSA_BITS
    return is_authority and isinstance(key, ed25519.Ed25519PublicKey)


def _lacking(issuer: str) -> str:
    return (
        f"{CERTIFICATE} lacks the certificate of its signer, {issuer}; if that is an intermediate authority, "
        f"append its certificate to {CERTIFICATE}"
    )


def diagnose(address: Address, credentials: Credentials) -> str | None:
    """Why TLS fails with a server that is there; None if it works, or nothing answers. gRPC reports both alike."""
    try:
        with (
            socket.create_connection(address, PROBE_SECONDS) as plain,
            credentials.context().wrap_socket(plain, server_hostname=address.host) as secure,
        ):
            try:  # under TLS 1.3, a server judges the client after the client's handshake has ended
                accepted = bool(secure.recv(1))
            except (ssl.SSLError, ConnectionError):
                accepted = False
    except ssl.SSLCertVerificationError as error:
        advice = "both ends need valid certificates of one authority"
        if error.verify_code in WRONG_HOST:
            advice = "dial the host name that it was made for"
        elif error.verify_code in UNKNOWN_ISSUER:
            advice = (
                f"either the coordinator's {CERTIFICATE} lacks an intermediate certificate, "
                "or the two ends do not have certificates of one authority"
            )
        return (
            f"the certificate of {address} is not one that {credentials.folder / AUTHORITY} vouches for "
            f"({error.verify_message}); {advice}"
        )
    except ssl.SSLError as error:
        if isinstance(error, ssl.SSLEOFError | ssl.SSLZeroReturnError | ssl.SSLSyscallError):
            return None
        return f"TLS with {address} fails ({error.reason}); is a thinwire coordinator there?"
    except (OSError, UnicodeError):
        return None
    if accepted:
        return None
    refusal = f"the coordinator does not accept the certificate in {credentials.folder}"
    if issuer := credentials.missing_issuer():
        return f"{refusal}: {_lacking(issuer)}; otherwise it is from another authority than the coordinator trusts"
    return f"{refusal}: it is from another authority than the coordinator trusts, or one in its chain has expired"
