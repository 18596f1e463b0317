"""Addresses, certificate folders, and the gRPC options that both ends share."""

import os
import socket
import ssl
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from thinwire.errors import InputError, require
from thinwire.network.remote.frames import MAX_MESSAGE
from thinwire.network.remote.link import Patience

FILES = AUTHORITY, CERTIFICATE, KEY = "ca.pem", "cert.pem", "key.pem"
WINDOW = 16 << 20  # bytes in flight on one link; fixed, so that no probes are sent to find it
PROBE_SECONDS = 5.0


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
            credentials.context()
            certificate = x509.load_pem_x509_certificate(credentials.read(CERTIFICATE))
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
        return credentials

    def read(self, name: str) -> bytes:
        return (self.folder / name).read_bytes()

    def context(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.load_verify_locations(self.folder / AUTHORITY)
        context.load_cert_chain(self.folder / CERTIFICATE, self.folder / KEY, password="")
        context.set_alpn_protocols(["h2"])
        return context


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
        return (
            f"the certificate of {address} is not one that {credentials.folder / AUTHORITY} vouches for "
            f"({error.verify_message}); both ends need certificates of one authority, made for this host name"
        )
    except ssl.SSLError as error:
        if isinstance(error, ssl.SSLEOFError | ssl.SSLZeroReturnError | ssl.SSLSyscallError):
            return None
        return f"TLS with {address} fails ({error.reason}); is a thinwire coordinator there?"
    except (OSError, UnicodeError):
        return None
    if accepted:
        return None
    return f"the coordinator does not accept the certificate in {credentials.folder}: it is from another authority"
