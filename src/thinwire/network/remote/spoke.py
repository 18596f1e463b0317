"""A site's end: it dials the coordinator, and dials again whenever the connection drops."""

import logging
import queue
import secrets
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from thinwire._utils.errors import InputError, MessageError, NodeError, StorageError, ThinwireError
from thinwire._utils.interrupts import Interrupted, Interrupts
from thinwire.network.engine import NOT_YET, Engine
from thinwire.network.masks import new_secret
from thinwire.network.remote import frames
from thinwire.network.remote.ends import Outgoing, Outlet, RemoteEngine, site_view
from thinwire.network.remote.frames import Frame, Hello, Kind, Reason, Start, Welcome
from thinwire.network.remote.identity import Identity, Peer
from thinwire.network.remote.link import PARTING_SECONDS, POLL_SECONDS, Link, Patience, Restart
from thinwire.network.remote.tls import (
    AUTHORITY,
    CERTIFICATE,
    KEY,
    Address,
    channel_options,
    diagnose,
    load_grpc,
)

log = logging.getLogger("thinwire")
RETRY_SECONDS = 0.25
DIAGNOSES = 3  # equal ones in a row are believed; a single one may be a coordinator's death in mid-handshake


class Spoke:
    """The `SiteEnd` that dials from its creation until `close`. Its key for masks is never stored."""

    is_under_way = False

    def __init__(
        self,
        address: Address,
        identity: Identity,
        terms: tuple[bool, int, bool],
        patience: Patience,
        interrupts: Interrupts,
        outlet: Outlet,
    ) -> None:
        """The site's `terms` are those of its `Hello`, from `saves` on."""
        self._address, self._identity, self._credentials, self._terms = address, identity, identity.credentials, terms
        self._patience, self._interrupts, self._outlet = patience, interrupts, outlet
        self._secret, self._attempts = new_secret(), set[str]()
        self.peers: Sequence[Peer] = ()
        self.coordinator = f"the coordinator at {address}, certified for that host by {identity.authority}"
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
        link, self._job = self._latest
        if link is not self._link:
            self._link, self._start = link, b""
        if isinstance(self._failure, StorageError):
            raise self._failure
        return self._job

    def start(self, masked: bool, is_checked: bool, rows: bytes) -> tuple[Engine, Start]:
        """Wait for an attempt to begin. Each has masks of its own, so the `rows` do not matter."""
        while not self._start:
            self._next()
        (message, self._start), (saves, min_batch, checks_counts) = (self._start, b""), self._terms
        try:
            start = frames.decode(Start, message)
            if start.saves > saves or start.min_batch < min_batch or start.checks_counts < checks_counts:
                raise MessageError("it ignores this site's terms")
            if start.attempt in self._attempts:
                raise MessageError("it repeats an earlier attempt, whose masks are spent")
        except MessageError as error:
            raise NodeError(f"the coordinator sent a malformed message: {error}") from error
        self._attempts.add(start.attempt)
        if saves and not start.saves:
            log.warning("no checkpoint will be kept, since another process gave no folder for it")
        names, masks, self.peers = site_view(start, self._job, self._identity, self._secret, masked, is_checked)
        return _SpokeEngine(self, start, names, masks), start

    def send(self, message: Outgoing, flags: int) -> None:
        """The only call that puts a caller's bytes on the link."""
        self._outlet.admit(message)
        self._outlet.record(message)
        self._link.send(Frame(Kind.DATA, flags, self._epoch, message.payload))

    def confirm(self) -> None:
        """Say that this site has the result, and wait until all have."""
        self._link.send(Frame(Kind.DONE, 0, self._epoch, b""))
        self._outlet.record(Outgoing("confirmation", b""))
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
                self._outlet.record(Outgoing("refusal", bytes([reason])))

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
        hello = frames.encode(
            Hello(self._process, link.token, link.received, *self._terms, self._identity.card(self._secret))
        )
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
                    self._outlet.record(Outgoing("greeting", hello))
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


class _SpokeEngine(RemoteEngine):
    """A gather does not wait, so a round costs one round trip however many messages it has."""

    def __init__(self, spoke: Spoke, *view: Any) -> None:
        super().__init__(*view)
        self._spoke, self._told = spoke, NOT_YET

    def gather(self, messages: list[bytes]) -> None:
        self._spoke.send(self.outgoing(messages[0]), self.flags)

    def broadcast(self, message: bytes | None) -> bytes:
        frame = self._spoke.receive(Kind.DATA)
        self._told = frame.flags
        if self.masks is not None:  # also of what passes no `Network`, such as the choice of a checkpoint
            self.masks.hear(frame.payload)
        return frame.payload

    def confer(self) -> int:
        union, self._told = self._told, NOT_YET
        return union
