"""The coordinator's end: it admits sites by their certificates, and notices those that leave or are replaced."""

import logging
import math
import secrets
import threading
import time
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from thinwire._utils.errors import InputError, MessageError, NodeError
from thinwire._utils.interrupts import Interrupted, Interrupts
from thinwire._utils.text import printable
from thinwire.network.engine import NOT_YET, Engine
from thinwire.network.remote import frames
from thinwire.network.remote.ends import RemoteEngine, coordinator_view
from thinwire.network.remote.frames import Frame, Hello, Kind, Reason, Start, Welcome
from thinwire.network.remote.identity import COORDINATOR
from thinwire.network.remote.link import PARTING_SECONDS, POLL_SECONDS, Link, Patience, Restart
from thinwire.network.remote.tls import AUTHORITY, CERTIFICATE, KEY, Address, Credentials, channel_options, load_grpc

log = logging.getLogger("thinwire")
LATECOMER_SECONDS = 10.0  # sites that come this long after another has declined still learn of it


class _Site(Link):
    def __init__(self, name: str, hello: Hello) -> None:
        super().__init__(secrets.token_hex(8))
        self.name, self.hello = name, hello
        self.failure: str | None = None  # what it did, to follow its name


class Hub:
    """The `CoordinatorEnd` that listens from its creation until `close`. `sites` is a count, or their names."""

    def __init__(
        self,
        address: Address,
        credentials: Credentials,
        sites: int | Collection[str],
        job: str,
        patience: Patience,
        interrupts: Interrupts,
    ) -> None:
        self._job, self._patience, self._interrupts = job, patience, interrupts
        self._count = sites if isinstance(sites, int) else len(sites)
        self._roster = None if isinstance(sites, int) else set(sites)  # fixed from the first attempt on
        self._sites: dict[str, _Site] = {}
        self._attempt: list[_Site] = []  # the sites of the current epoch, by name
        self._lock, self._epoch = threading.Lock(), 0
        self._last_frame: Frame | None = None
        grpc = self._grpc = load_grpc()
        handler = grpc.method_handlers_generic_handler(
            frames.SERVICE, {frames.METHOD: grpc.stream_stream_rpc_method_handler(self._talk)}
        )
        # Each site takes a thread; the spare ones serve those that dial again or are turned away.
        pool = ThreadPoolExecutor(2 * self._count + 8, "thinwire-site")
        self._server = grpc.server(pool, [handler], options=channel_options(patience))
        own = credentials.read(KEY), credentials.read(CERTIFICATE)
        secure = grpc.ssl_server_credentials([own], credentials.read(AUTHORITY), require_client_auth=True)
        try:
            port = self._server.add_secure_port(str(address), secure)
        except RuntimeError as error:
            raise InputError(f"cannot listen on {address}: it is in use, or not this machine's address") from error
        self._server.start()
        log.info(f"listening on {address._replace(port=port)} for {self._count} site{'s' * (self._count > 1)}")

    def start(self, saves: bool, masked: bool) -> tuple[Engine, Start]:
        """Wait for all sites and begin an attempt."""
        self._attempt, self._epoch = self._gather_sites(), (self._epoch + 1) % frames.EPOCHS
        lacking = [COORDINATOR] * (not saves) + [site.name for site in self._attempt if not site.hello.saves]
        if 0 < len(lacking) <= self._count:
            log.warning(f"no checkpoint will be kept, since {', '.join(lacking)} gave no folder for it")
        hellos = [site.hello for site in self._attempt]
        terms = max(hello.min_batch for hello in hellos), any(hello.checks_counts for hello in hellos)
        start = Start(0, self._count + 1, not lacking, *terms, secrets.token_hex(16), [hello.card for hello in hellos])
        for node, site in enumerate(self._attempt, 1):
            site.send(Frame(Kind.START, 0, self._epoch, frames.encode(start._replace(node=node))))
        return _HubEngine(self, start, *coordinator_view([site.name for site in self._attempt], masked)), start

    def send(self, flags: int, payload: bytes) -> None:
        frame = Frame(Kind.DATA, flags, self._epoch, payload)
        for site in self._attempt:
            site.send(frame)

    def receive(self, kind: Kind) -> list[Frame]:
        """The next frame of each site. Once one has failed, the others get some time to say whether they have too."""
        arrived, deadline = [], math.inf
        for site in self._attempt:
            while (frame := self._next(site, kind)) is None:
                if any(self._sites[other.name] is not other for other in self._attempt):
                    raise Restart
                if _failures(self._attempt):
                    deadline = min(deadline, time.monotonic() + self._patience.absence)
                    if site.failure or site.absent_since or self._interrupts.asked or time.monotonic() > deadline:
                        break
                else:
                    self._check(self._attempt)
            if frame is not None:
                arrived.append(frame)
        if len(arrived) < len(self._attempt):
            raise NodeError(_failures(self._attempt))
        return arrived

    def conclude(self) -> None:
        self.receive(Kind.DONE)

    def close(self, problem: str | None = None) -> None:
        """Tell the sites that all have the result, or of the `problem` that ends the run."""
        with self._lock:
            kind, text = (Kind.DONE, "") if problem is None else (Kind.ABORT, problem)
            self._last_frame = Frame(kind, 0, self._epoch, text.encode(errors="replace"))
            for site in self._sites.values():
                site.send(self._last_frame)
                site.close()
        self._server.stop(PARTING_SECONDS).wait()

    def _next(self, site: _Site, kind: Kind) -> Frame | None:
        """The site's next frame of this attempt, or None after a short wait."""
        while (frame := site.receive(0 if site.failure else POLL_SECONDS)) and frame.kind != Kind.ABORT:
            if frame.epoch == self._epoch:
                if frame.kind != kind:
                    raise NodeError(f"site {site.name} is out of step; run the same release of thinwire everywhere")
                return frame
        return None

    def _check(self, sites: list[_Site]) -> None:
        if failures := _failures(sites):
            raise NodeError(failures)
        absent = [site for site in sites if site.absent_since is not None]
        if absent and self._interrupts.asked:
            raise Interrupted(f"interrupted while waiting for {_named([site.name for site in absent])}")
        if any(site.away_for() > self._patience.absence for site in absent):
            names = _named([site.name for site in absent])
            raise NodeError(f"lost {names}, which did not come back within {self._patience.absence:g} s")

    def _gather_sites(self) -> list[_Site]:
        """Sites that have declined count as present: the attempt's first round then hears every site's answer."""
        deadline, failures = time.monotonic() + self._patience.gathering, ""
        while True:
            with self._lock:
                here = {name: site for name, site in self._sites.items() if site.absent_since is None or site.failure}
                if len(here) == self._count:
                    self._sites, self._roster = here, set(here)
                    return [here[name] for name in sorted(here)]
            if self._attempt:
                self._check(list(self._sites.values()))
            elif time.monotonic() > deadline:
                raise NodeError(_failures(here.values()) or failures or self._shortfall(here))
            elif not failures and (failures := _failures(here.values())):
                deadline = min(deadline, time.monotonic() + LATECOMER_SECONDS)
            time.sleep(POLL_SECONDS / 10)

    def _shortfall(self, here: Collection[str]) -> str:
        missing = sorted((self._roster or set(self._sites)) - set(here))
        joined = f"{len(here)} of {self._count} sites joined within {self._patience.gathering:g} s"
        return (
            joined + f" ({', '.join(sorted(here))})" * bool(here) + f"; {_named(missing)} stayed away" * bool(missing)
        )

    def _talk(self, incoming: Iterator[bytes], context: Any) -> Iterator[bytes]:
        """One connection, in a thread of its own. TLS has checked the certificate by now."""
        names = context.auth_context().get("x509_common_name") or context.peer_identities() or [b""]
        name = printable(names[0].decode(errors="replace"))
        try:
            site, connection, received = self._admit(name, frames.decode(Hello, next(incoming, b"")))
        except NodeError as error:
            log.warning(f"turned away {name or 'a client'}: {error}")
            context.abort(self._grpc.StatusCode.PERMISSION_DENIED, str(error))
        threading.Thread(target=self._listen, args=(site, connection, incoming), daemon=True).start()
        yield frames.encode(Welcome(site.token, received, self._job))
        yield from site.outgoing(connection)

    def _admit(self, name: str, hello: Hello) -> tuple[_Site, int, int]:
        with self._lock:
            site = self._sites.get(name)
            present = {other.name for other in self._sites.values() if other.absent_since is None or other.failure}
            if name in ("", COORDINATOR):
                raise NodeError("its certificate does not name a site")
            if self._roster is not None and name not in self._roster:
                raise NodeError(f"{name} is not one of this run's sites")
            if name not in present and len(present) == self._count:
                raise NodeError(f"this run has its {self._count} sites already")
            if site is None or site.hello.process != hello.process:
                if site is not None and site.absent_since is None:
                    raise NodeError(
                        f"a site named {name} is connected already; "
                        f"if that one has died, its name is free within {3 * self._patience.heartbeat:g} s"
                    )
                site = self._sites[name] = _Site(name, hello)
                log.info(f"site {name} joined ({len(present | {name})} of {self._count})")
                if self._last_frame is not None:
                    site.send(Frame(Kind.ABORT, 0, 0, b"the run has ended"))
                    site.close()
            elif site.absent_since is not None:
                log.info(f"site {name} is back")
            return site, *site.connect(hello.received if hello.link == site.token else 0)

    def _listen(self, site: _Site, connection: int, incoming: Iterator[bytes]) -> None:
        try:
            for message in incoming:
                frame = site.accept(connection, message)
                if frame.kind == Kind.ABORT:
                    site.failure = Reason.of(frame.payload[0] if frame.payload else 0).text
        except MessageError as error:
            site.failure = f"sent a malformed message: {error}"
        except MemoryError:
            site.failure = "sent a message for which the coordinator has no memory left"
        except self._grpc.RpcError:
            pass
        if site.disconnect(connection) and not site.failure and self._last_frame is None:
            log.warning(f"lost site {site.name}; waiting for it to come back")


class _HubEngine(RemoteEngine):
    """The sites' flags ride on their gathers, and the union on the broadcasts."""

    def __init__(self, hub: Hub, *view: Any) -> None:
        super().__init__(*view)
        self._hub, self._heard, self._told = hub, NOT_YET, NOT_YET

    def gather(self, messages: list[bytes]) -> list[bytes]:
        arrived, self._heard = self._hub.receive(Kind.DATA), self.flags
        for frame in arrived:
            self._heard |= frame.flags
        return messages + [frame.payload for frame in arrived]

    def broadcast(self, message: bytes | None) -> bytes:
        assert message is not None
        self._told = self._heard
        self._hub.send(self._told, message)
        return message

    def confer(self) -> int:
        union, self._heard, self._told = self._told, NOT_YET, NOT_YET
        return union


def _failures(sites: Iterable[_Site]) -> str:
    """What each site that has failed did; empty if none has."""
    failed = sorted(f"site {site.name} {site.failure}" for site in sites if site.failure)
    if not failed:
        return ""
    return "; ".join([*failed, "its own output says more" if len(failed) == 1 else "their own outputs say more"])


def _named(names: list[str]) -> str:
    return f"site{'s' * (len(names) > 1)} {', '.join(names)}"
