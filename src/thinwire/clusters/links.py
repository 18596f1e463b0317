"""TLS connections between the processes of one fit, which all hold a key that was made for that fit alone."""

import secrets
import socket
import ssl
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from tempfile import NamedTemporaryFile
from typing import Any, TypeVar

from thinwire._utils.errors import NodeError

T = TypeVar("T")
Address = tuple[str, int]

POLL_SECONDS = 0.1  # how often a waiting process asks whether its fit was cancelled
DIAL_SECONDS = 30  # a firewall that drops packets is reported after this long
GREETING_SECONDS = 10  # for a caller to prove that it has the key; a silent one delays the others so long
KEY_DAYS = 30  # either side of now: a job may wait long in a queue, and clocks differ
LENGTH_BYTES = 5  # before each message


class LinkError(NodeError):
    """Another process is gone, or the fit was cancelled. Where there is another error, that is the cause."""


def make_key() -> bytes:
    """A private key and its self-signed certificate, in PEM."""
    from cryptography import x509
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
    from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

    key, now, life = Ed25519PrivateKey.generate(), datetime.now(UTC), timedelta(KEY_DAYS)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, secrets.token_hex(8))])
    certificate = x509.CertificateBuilder(name, name, key.public_key(), 1, now - life, now + life).sign(key, None)
    private = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    return private + certificate.public_bytes(Encoding.PEM)


def listen(host: str) -> socket.socket:
    """The system picks the port, and the socket stays open from then on, so no other program can take it."""
    family = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0][0]
    listener = socket.create_server((host, 0), family=family, backlog=socket.SOMAXCONN)
    listener.settimeout(POLL_SECONDS)
    return listener


class Link:
    """Messages to and from one peer. No wait outlasts the peer, or the cancelling of the fit."""

    def __init__(self, connection: ssl.SSLSocket, peer: str, is_cancelled: Callable[[], bool]) -> None:
        self.peer, self._connection, self._is_cancelled = peer, connection, is_cancelled
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        connection.settimeout(POLL_SECONDS)

    def greet(self, seconds: float) -> None:
        self._patiently(self._connection.do_handshake, seconds)

    def send(self, messages: Iterable[bytes]) -> None:
        rest = memoryview(b"".join(part for own in messages for part in (len(own).to_bytes(LENGTH_BYTES), own)))
        while rest:
            rest = rest[self._patiently(partial(self._connection.send, rest)) :]

    def receive(self) -> bytes:
        return self._read(int.from_bytes(self._read(LENGTH_BYTES)))

    def close(self) -> None:
        self._connection.close()

    def _read(self, size: int) -> bytes:
        rest = memoryview(whole := bytearray(size))
        while rest:
            if not (count := self._patiently(partial(self._connection.recv_into, rest))):
                raise LinkError(f"{self.peer} stopped during the fit")
            rest = rest[count:]
        return bytes(whole)

    def _patiently(self, operation: Callable[[], T], seconds: float = float("inf")) -> T:
        try:
            return _retried(operation, self._is_cancelled, seconds)
        except OSError as error:
            raise LinkError(f"{self.peer} stopped during the fit, or cannot be reached: {error}") from error


class Links:
    """Opens one process's links, and closes them all. A peer that lacks the `key` gets none."""

    def __init__(self, key: bytes, is_cancelled: Callable[[], bool] = bool) -> None:
        self._key, self._opened, self.is_cancelled = key, list[Link](), is_cancelled

    def dial(self, address: Address, peer: str, seconds: float) -> Link:
        """`seconds` are for the peer to answer, once its listener has taken the call."""
        try:
            connection = socket.create_connection(address, DIAL_SECONDS)
        except OSError as error:
            advice = "the machines of a cluster must be able to reach each other on any port"
            raise LinkError(f"cannot reach {peer} at {address[0]}, port {address[1]}: {error}; {advice}") from error
        return self._secured(connection, self._context(ssl.PROTOCOL_TLS_CLIENT), peer, seconds)

    def accept(self, listener: socket.socket, count: int, seconds: float = float("inf")) -> list[Link]:
        """The first `count` callers that hold the key. Others are turned away."""
        context, links, deadline = self._context(ssl.PROTOCOL_TLS_SERVER), list[Link](), time.monotonic() + seconds
        context.num_tickets = 0
        while len(links) < count:
            try:
                connection, _ = _retried(listener.accept, self.is_cancelled, deadline - time.monotonic())
            except TimeoutError:
                raise NodeError(f"{count - len(links)} workers did not join the fit within {seconds:g} s") from None
            with suppress(LinkError, OSError):
                links.append(self._secured(connection, context, "a worker", GREETING_SECONDS))
        return links

    def __enter__(self) -> "Links":
        return self

    def __exit__(self, *_: Any) -> None:
        for link in self._opened:
            link.close()

    def _secured(self, connection: socket.socket, context: ssl.SSLContext, peer: str, seconds: float) -> Link:
        is_server = context.protocol == ssl.PROTOCOL_TLS_SERVER
        link = Link(context.wrap_socket(connection, is_server, do_handshake_on_connect=False), peer, self.is_cancelled)
        try:
            link.greet(seconds)
        except LinkError:
            link.close()
            raise
        self._opened.append(link)
        return link

    def _context(self, protocol: Any) -> ssl.SSLContext:
        context = ssl.SSLContext(protocol)
        context.check_hostname, context.verify_mode = False, ssl.CERT_REQUIRED
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        with NamedTemporaryFile() as file:  # ssl reads keys only from files; this one is private and lives a moment
            file.write(self._key)
            file.flush()
            context.load_cert_chain(file.name)
            context.load_verify_locations(file.name)
        return context


def _retried(operation: Callable[[], T], is_cancelled: Callable[[], bool], seconds: float) -> T:
    """Repeat an operation for as long as its socket's short time-out ends it."""
    deadline = time.monotonic() + seconds
    while not is_cancelled():
        try:
            return operation()
        except TimeoutError as error:
            if error.errno or time.monotonic() > deadline:  # with a number, it is the system that has given up
                raise
    raise LinkError("the fit was cancelled")
