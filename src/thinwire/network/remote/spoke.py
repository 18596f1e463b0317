"""A site's end: it dials the coordinator, and dials again whenever the connection drops."""

import logging
import queue
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Protocol

from thinwire._utils.errors import InputError, MessageError, NodeError, StorageError, ThinwireError
from thinwire._utils.interrupts import Interrupted, Interrupts
from thinwire.network.engine import NOT_YET, Engine
from thinwire.network.remote import frames
from thinwire.network.remote.frames import Frame, Hello, Kind, Reason, Start, Welcome
from thinwire.network.remote.link import PARTING_SECONDS, POLL_SECONDS, Link, Patience, Restart
from thinwire.network.remote.tls import (
    AUTHORITY,
    CERTIFICATE,
    KEY,
    Address,
    Credentials,
    channel_options,
    diagnose,
    load_grpc,
)

log = logging.getLogger("thinwire")
RETRY_SECONDS = 0.25
DIAGNOSES = 3  # equal ones in a row are believed; a single one may be a coordinator's death in mid-handshake
MAX_NODES = 100_000


class Outlet(Protocol):
    """Is told the purpose and the size of every message that a site sends."""

    def release(self, purpose: str, size: int) -> None:
        """Before a message that may describe rows. An error keeps the message at the site."""

    def note(self, purpose: str, size: int) -> None:
        """For a greeting, a refusal or a confirmation, which describe none."""


class Spoke:
    """Dials from its creation until `close`."""

    def __init__(
        self,
        address: Address,
        credentials: Credentials,
        saves: bool,
        min_batch: int,
        patience: Patience,
        interrupts: Interrupts,
        outlet: Outlet,
    ) -> None:
        self._address, self._credentials, self._saves, self._min_batch = address, credentials, saves, min_batch
        self._patience, self._interrupts, self._outlet = patience, interrupts, outlet
        self._grpc, self._process = load_grpc(), secrets.token_hex(8)
        self._latest = Link(""), ""  # the dialling thread's newest link, and its job
        self._link = self._latest[0]  # that of the attempt under way
        self._epoch, self._start = 0, b""
        self._failure: ThinwireError | MemoryError | None = None
        self._closed, self._call = threading.Event(), None
        self._dialler = threading.Thread(target=self._keep_dialling, daemon=True)
        self._dialler.start()

    def job(self) -> str:
        """Wait for a coordinator, and return what it asks for."""
        while not self._latest[0].token:
            with suppress(StorageError):  # it is raised below, once there is a link over which to report it
                self._check()
            time.sleep(POLL_SECONDS / 10)
        link, job = self._latest
        if link is not self._link:
            self._link, self._start = link, b""
        if isinstance(self._failure, StorageError):
            raise self._failure
        return job

    def start(self) -> tuple[Engine, Start]:
        """Wait for an attempt to begin."""
        while not self._start:
            self._next()
        message, self._start = self._start, b""
        try:
            start = frames.decode(Start, message)
            if not 0 < start.node < start.nodes <= MAX_NODES:
                raise MessageError("this site has no such place")
            if start.saves > self._saves or start.min_batch < self._min_batch:
                raise MessageError("it ignores this site's terms")
        except MessageError as error:
            raise NodeError(f"the coordinator sent a malformed message: {error}") from error
        if self._saves and not start.saves:
            log.warning("no checkpoint will be kept, since another process gave no folder for it")
        names = ["this site" if node == start.node else f"site {node}" for node in range(1, start.nodes)]
        return _SpokeEngine(self, start.node, ["the coordinator", *names]), start

    def send(self, purpose: str, payload: bytes, flags: int) -> None:
        """The only call that puts a caller's bytes on the link."""
        self._outlet.release(purpose, len(payload))
        self._link.send(Frame(Kind.DATA, flags, self._epoch, payload))

    def confirm(self) -> None:
        """Say that this site has the result, and wait until all have."""
        self._link.send(Frame(Kind.DONE, 0, self._epoch, b""))
        self._outlet.note("confirmation", 0)
        self.receive(Kind.DONE)

    def receive(self, kind: Kind) -> Frame:
        frame = self._next()
        if frame.kind == Kind.START:
            raise Restart
        if frame.kind != kind:
            raise NodeError("the coordinator is out of step; run the same release of thinwire everywhere")
        return frame

    def give_up(self, reason: Reason) -> None:
        """End the run for all."""
        if self._link.absent_since is None and not self._closed.is_set():
            self._link.send(Frame(Kind.ABORT, 0, self._epoch, bytes([reason])))
            with suppress(StorageError):  # the caller is raising the first error
                self._outlet.note("refusal", 1)

    def close(self) -> None:
        self._closed.set()
        self._latest[0].close()
        self._dialler.join(PARTING_SECONDS if self._latest[0].absent_since is None else 0)
        if self._call is not None:
            self._call.cancel()
        self._dialler.join(1)

    def _next(self) -> Frame:
        while (frame := self._link.receive()) is None:
            if self._latest[0] is not self._link:
                raise Restart
            self._check()
        if frame.kind == Kind.ABORT:
            raise NodeError(f"the coordinator ended the run: {frame.payload[:1000].decode(errors='replace')}")
        if frame.kind == Kind.START:
            self._epoch, self._start = frame.epoch, frame.payload or b"?"
        return frame

    def _check(self) -> None:
        link, seconds = self._latest[0], self._patience.absence
        if self._failure is not None:
            raise self._failure
        if link.absent_since is not None and self._interrupts.asked:
            raise Interrupted("interrupted while waiting for the coordinator")
        if link.away_for() > seconds:
            if link.token:
                raise NodeError(
                    f"lost the coordinator at {self._address}, which did not come back within {seconds:g} s"
                )
            raise NodeError(f"no coordinator answered at {self._address} within {seconds:g} s")

    def _keep_dialling(self) -> None:
        grpc = self._grpc
        diagnoses: list[str | None] = []
        try:
            while not self._closed.is_set():
                try:
                    self._converse()
                    diagnoses.clear()
                except grpc.RpcError as error:
                    if error.code() == grpc.StatusCode.PERMISSION_DENIED:
                        raise InputError(f"the coordinator turned this site away: {error.details()[:500]}") from error
                    if error.code() == grpc.StatusCode.UNIMPLEMENTED:
                        raise InputError(f"{self._address} is not a thinwire coordinator") from error
                    if not self._closed.is_set():
                        diagnoses = [*diagnoses[1 - DIAGNOSES :], diagnose(self._address, self._credentials)]
                    if diagnoses[-1:] * DIAGNOSES == diagnoses and any(diagnoses):
                        raise InputError(diagnoses[-1]) from error
                self._closed.wait(RETRY_SECONDS)
        except MessageError as error:
            self._failure = NodeError(f"the coordinator sent a malformed message: {error}")
        except (ThinwireError, MemoryError) as error:
            self._failure = error

    def _converse(self) -> None:
        """One connection. Raises gRPC's error if it ends before the welcome."""
        grpc, link, read = self._grpc, self._latest[0], self._credentials.read
        hello = frames.encode(Hello(self._process, link.token, link.received, self._saves, self._min_batch))
        after_hello: queue.SimpleQueue[Iterator[bytes]] = queue.SimpleQueue()

        def outgoing() -> Iterator[bytes]:
            yield hello
            yield from after_hello.get()

        secure = grpc.ssl_channel_credentials(read(AUTHORITY), read(KEY), read(CERTIFICATE))
        with grpc.secure_channel(f"dns:///{self._address}", secure, channel_options(self._patience)) as channel:
            call = self._call = channel.stream_stream(f"/{frames.SERVICE}/{frames.METHOD}")(outgoing())
            try:
                if (greeting := next(call, None)) is None:
                    return
                try:
                    self._outlet.note("greeting", len(hello))
                except StorageError as error:  # the link is still needed, to say so
                    self._failure = error
                welcome = frames.decode(Welcome, greeting)
                if not welcome.link:
                    raise MessageError("it names no link")
                log.info(f"{'rejoined' if link.token else 'joined'} the coordinator at {self._address}")
                link = link if welcome.link == link.token else Link(welcome.link)
                connection, _ = link.connect(welcome.received)
                self._latest = link, welcome.job
                after_hello.put(link.outgoing(connection))
                self._listen(link, connection, call)
            finally:
                after_hello.put(iter(()))

    def _listen(self, link: Link, connection: int, call: Any) -> None:
        try:
            for message in call:
                if link.accept(connection, message).kind in (Kind.DONE, Kind.ABORT):
                    self._closed.set()
        except self._grpc.RpcError:
            if not self._closed.is_set():
                log.warning("lost the coordinator; dialling again")
        finally:
            link.disconnect(connection)


class _SpokeEngine(Engine):
    """A gather does not wait, so a round costs one round trip however many messages it has."""

    is_trusted = False

    def __init__(self, spoke: Spoke, node: int, names: list[str]) -> None:
        super().__init__([1] * len(names), node, names)
        self._spoke, self._told = spoke, NOT_YET

    def gather(self, messages: list[bytes]) -> None:
        self._spoke.send(self.purpose, messages[0], self.flags)

    def broadcast(self, message: bytes | None) -> bytes:
        frame = self._spoke.receive(Kind.DATA)
        self._told = frame.flags
        return frame.payload

    def confer(self) -> int:
        union, self._told = self._told, NOT_YET
        return union
