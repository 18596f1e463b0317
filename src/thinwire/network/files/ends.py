"""The coordinator's and a site's part in an exchange by files.

Step 0 is the coordinator's. If it has the sites' certificates, and those name keys, it sends each site the job at once.
Otherwise it calls for keys, which costs the sites one more upload. In each further step the sites write, and then the
coordinator does. A site's first letter also holds its terms and a fresh value that enters all later masks.
"""

import json
import logging
from collections import deque
from collections.abc import Sequence
from typing import Any

from thinwire._utils.errors import InputError, MessageError, NodeError
from thinwire._utils.storage import write_atomically
from thinwire.data.structure import matches
from thinwire.network.engine import NOT_YET, Engine
from thinwire.network.files.letters import EVERYONE, Letter
from thinwire.network.files.mailbox import STOP, Mailbox, Waiting, name_of
from thinwire.network.masks import derive
from thinwire.network.network import to_json
from thinwire.network.remote.ends import Outgoing, Outlet, RemoteEngine, coordinator_view, site_view
from thinwire.network.remote.frames import Reason, Start
from thinwire.network.remote.identity import COORDINATOR, Peer, pem
from thinwire.network.remote.tls import SITES

log = logging.getLogger("thinwire")
HELLO = {"fresh": str, "min_batch": int, "card": [str], "rows": str}
OUT_OF_STEP = "is out of step; run the same release of thinwire everywhere"


class FileHub:
    """The `CoordinatorEnd` of an exchange. `sites` is how many take part, or their names."""

    def __init__(self, mailbox: Mailbox, sites: int | Sequence[str], job: str) -> None:
        self._mailbox, self._expected, self._job, self._run = mailbox, sites, job, mailbox.remember("run")
        self._step, self._keys = 0, dict[str, bytes]()
        self._notes: dict[str, dict[str, Any]] = {}  # for each site's next letter
        self._outbox: list[bytes] = []
        self._inboxes: list[deque[bytes]] = []
        self._min_batch = 1

    def start(self, saves: bool, masked: bool) -> tuple[Engine, Start]:
        """No checkpoint of the solver is kept: the letters are the record."""
        cards = self._known_cards() or self._called_cards()
        start = Start(0, len(cards) + 1, False, self._min_batch, True, self._run, cards)
        for node, name in enumerate(self._keys, 1):
            self._notes.setdefault(name, {}).update(job=self._job, start=start._replace(node=node))
        self._engine = _HubEngine(self, start, *coordinator_view(list(self._keys), masked))
        return self._engine, start

    def send(self, message: bytes) -> None:
        self._outbox.append(message)

    def receive(self) -> list[bytes]:
        """The next message of each site."""
        if not any(self._inboxes):
            self._post()
            letters = self._fetch(list(self._keys))
            self._inboxes, self._engine.min_batch = [deque(letter.messages) for letter, _ in letters], self._min_batch
        for name, inbox in zip(self._keys, self._inboxes, strict=True):
            if not inbox:
                raise NodeError(f"site {name} {OUT_OF_STEP}")
        return [inbox.popleft() for inbox in self._inboxes]

    def conclude(self) -> None:
        self._post()
        self._mailbox.deliver_again()
        for line in self._mailbox.to_deliver() if self._mailbox.is_step else ():
            log.info(f"{line}, which then has the result too")

    def close(self, problem: str | None = None) -> None:
        for name, key in self._keys.items() if problem is not None else ():
            self._mailbox.post_notice(Letter(self._run, self._step, COORDINATOR, name, {STOP: problem}), key)
        self._mailbox.close()

    def _known_cards(self) -> list[list[str]]:
        """From the certificates that `thinwire certs` leaves with the coordinator, if they say who the sites are."""
        identity, known = self._mailbox.identity, {}
        try:
            has_file = (identity.credentials.folder / SITES).is_file()
            for chain in (pem([each]) for each in (identity.credentials.certificates(SITES) if has_file else ())):
                peer = identity.vouch(chain, is_site=True)
                known[peer.name] = peer.key, [chain, "", ""]
        except (ValueError, MessageError) as error:
            raise InputError(f"{identity.credentials.folder / SITES} cannot be used: {error}") from error
        names = sorted(
            known if self._expected == len(known) else () if isinstance(self._expected, int) else self._expected
        )
        if known and (unknown := set(names) - set(known)):
            raise InputError(
                f"{identity.credentials.folder / SITES} has no certificate for {', '.join(sorted(unknown))}"
            )
        if not all(name in known and known[name][0] for name in names):
            return []
        self._keys = {name: known[name][0] for name in names}
        return [known[name][1] for name in names]

    def _called_cards(self) -> list[list[str]]:
        self._mailbox.post([(Letter(self._run, 0, COORDINATOR, EVERYONE, {}), b"")])
        self._step = 1
        letters = self._fetch(self._expected)
        self._keys = {letter.sender: peer.key for letter, peer in letters}
        return [letter.note.get("card", []) for letter, _ in letters]

    def _post(self) -> None:
        notes, messages, self._notes, self._outbox = self._notes, self._outbox, {}, []
        letters = [
            Letter(self._run, self._step, COORDINATOR, name, notes.get(name, {}), messages) for name in self._keys
        ]
        self._mailbox.post(list(zip(letters, self._keys.values(), strict=True)))
        self._step += 1

    def _fetch(self, sites: int | Sequence[str]) -> list[tuple[Letter, Peer]]:
        def wanted() -> list[list[Letter]]:
            names = self._mailbox.senders(self._step) if isinstance(sites, int) else sites
            if isinstance(sites, int) and len(names) > sites:
                raise InputError(f"{len(names)} sites have answered, not {sites}; give --sites as a list of names")
            is_short = isinstance(sites, int) and len(names) < sites
            return [] if is_short else [[Letter(self._run, self._step, name, COORDINATOR, {})] for name in names]

        for name in self._keys:
            self._mailbox.withdraw_notice(Letter(self._run, self._step, COORDINATOR, name, {}))
        letters = self._mailbox.fetch(wanted, f"a file 01-NAME-to-{COORDINATOR}.tw from each of {sites} sites")
        if stopped := [(each.sender, each.note[STOP]) for each, _ in letters if STOP in each.note]:
            failures = [f"site {name} {Reason.of(reason).text}" for name, reason in stopped]
            raise NodeError("; ".join([*failures, "its own output says more"]))
        if self._step == 1:
            for letter, _ in letters:
                if not (matches(letter.note, HELLO) and {"fresh", "min_batch"} <= set(letter.note)):
                    raise NodeError(f"site {letter.sender} sent a malformed greeting")
            self._min_batch = max(1, *(letter.note["min_batch"] for letter, _ in letters))
            terms = [self._min_batch, [letter.note["fresh"] for letter, _ in letters]]
            self._notes = {letter.sender: {"terms": terms} for letter, _ in letters}
        return letters


class _HubEngine(RemoteEngine):
    def __init__(self, hub: FileHub, *view: Any) -> None:
        super().__init__(*view)
        self._hub = hub

    def gather(self, messages: list[bytes]) -> list[bytes]:
        return messages + self._hub.receive()

    def broadcast(self, message: bytes | None) -> bytes:
        assert message is not None
        self._hub.send(message)
        return message

    def confer(self) -> int:
        return NOT_YET


class FileSpoke:
    """The `SiteEnd` of an exchange. With `review`, an upload leaves only at the step after it was put into words."""

    def __init__(self, mailbox: Mailbox, min_batch: int, outlet: Outlet, review: bool) -> None:
        self._mailbox, self._min_batch, self._outlet, self._review = mailbox, min_batch, outlet, review
        self._name, self._run, self._step, self._key = mailbox.identity.name, "", 0, b""
        self._inbox: deque[bytes] = deque()
        self._outbox: list[Outgoing] = []
        self._words: list[str] = []
        self._note: dict[str, Any] = {}  # of the last letter from the coordinator
        self._engine: Engine | None = None
        self._fresh = self.coordinator = ""
        self.peers: Sequence[Peer] = ()

    @property
    def is_under_way(self) -> bool:
        return self._mailbox.has_sent(self._next_letter())

    def job(self) -> str:
        wanted = [Letter("", 0, COORDINATOR, reader, {}) for reader in (self._name, EVERYONE)]
        peer = self._fetch(wanted)
        self.coordinator = (
            f"{peer.name}, whose files in {self._mailbox.folder} are signed with the key {peer.fingerprint}, "
            f"under the authority {self._mailbox.identity.authority}"
        )
        self._fresh = self._mailbox.remember("fresh")
        if "job" not in self._note:
            identity = self._mailbox.identity  # signatures are random, so the card is kept
            card = self._mailbox.remember("card", lambda: json.dumps(identity.card(identity.lasting_secret)))
            self._exchange({"card": json.loads(card)})
        if not matches(self._note.get("job"), str):
            raise NodeError(f"the coordinator {OUT_OF_STEP}")
        self._job = self._note["job"]
        return self._job

    def start(self, masked: bool, is_checked: bool, rows: bytes) -> tuple[Engine, Start]:
        """The digest of the `rows` is bound to the next letter, so that a file cannot change unnoticed."""
        identity, items = self._mailbox.identity, self._note.get("start", [])
        if not matches(items, tuple(Start.__annotations__.values())) or (start := Start(*items)).attempt != self._run:
            raise NodeError("the coordinator sent a malformed message: it does not start the run")
        names, masks, self.peers = site_view(start, self._job, identity, identity.lasting_secret, masked, is_checked)
        start, self._rows = start._replace(saves=False), derive(rows, self._mailbox.remember("salt").encode()).hex()
        self._engine = _SpokeEngine(self, start, names, masks)
        if self._step > 1:
            self._take_terms()
        return self._engine, start

    def send(self, message: Outgoing) -> None:
        self._outlet.admit(message)
        self._outbox.append(message)
        if self._mailbox.is_kept and not self._mailbox.has_sent(self._next_letter()):
            self._words.append(self._outlet.explain(message))

    def receive(self) -> bytes:
        if self._outbox:
            self._exchange({"rows": self._rows})
            if self._step == 2:
                self._take_terms()
        if not self._inbox:
            raise NodeError(f"the coordinator {OUT_OF_STEP}")
        return self._inbox.popleft()

    def confirm(self) -> None:
        """That would be one more file to carry."""

    def give_up(self, reason: Reason) -> None:
        """A step leaves word only of a refusal. Any other error can be mended before the next one."""
        if self._key and (reason.is_refusal or not self._mailbox.is_step) and not self.is_under_way:
            self._mailbox.post_notice(letter := self._next_letter({STOP: int(reason)}), self._key)
            self._outlet.record(Outgoing("refusal", bytes([reason])))
            log.info(f"{self._mailbox.folder / name_of(letter)} tells the coordinator that this site has stopped")

    def close(self) -> None:
        self._mailbox.close()

    def _next_letter(self, note: dict[str, Any] | None = None, messages: Sequence[bytes] = ()) -> Letter:
        return Letter(self._run, self._step, self._name, COORDINATOR, note or {}, messages)

    def _exchange(self, note: dict[str, Any]) -> None:
        """Release the next upload, and wait for its answer."""
        messages, words, self._outbox, self._words = self._outbox, self._words, [], []
        note = note | ({"fresh": self._fresh, "min_batch": self._min_batch} if self._step == 1 else {})
        letter = self._next_letter(note, [message.payload for message in messages])

        def release() -> None:
            if words:
                self._show("\n\n".join(words), letter)
            for message in messages or [Outgoing("greeting", to_json(note))]:
                self._outlet.record(message)

        self._mailbox.post([(letter, self._key)], release)
        self._fetch([Letter(self._run, self._step, COORDINATOR, self._name, {})])

    def _show(self, words: str, letter: Letter) -> None:
        path = self._mailbox.record / f"upload-{letter.step:02}.txt"
        content = f"What {name_of(letter)} holds, without its masks. Keep this file at the site.\n\n{words}\n".encode()
        is_new = not (path.is_file() and path.read_bytes() == content)
        write_atomically(path, content, 0o600)
        if is_new and self._review:
            raise Waiting(
                f"nothing has left yet: read the next upload in {path}, and run this command again to release it"
            )
        log.info(f"{path} shows the numbers in {name_of(letter)}")

    def _fetch(self, wanted: list[Letter]) -> Peer:
        ((letter, peer),) = self._mailbox.fetch(lambda: [wanted])
        if STOP in letter.note:
            self._key = b""  # it needs no answer
            raise NodeError(f"the coordinator ended the run: {str(letter.note[STOP])[:1000]}")
        if self._key not in (b"", peer.key):
            raise NodeError(f"{name_of(letter)} is from another coordinator than the files before it")
        self._run, self._key, self._step, self._note = letter.run, peer.key, self._step + 1, letter.note
        self._inbox = deque(letter.messages)
        return peer

    def _take_terms(self) -> None:
        terms, engine = self._note.get("terms", []), self._engine
        assert engine is not None
        if not (matches(terms, (int, [str])) and terms[0] >= self._min_batch and self._fresh in terms[1]):
            raise NodeError("the coordinator sent a malformed message: it ignores this site's terms")
        engine.min_batch = terms[0]
        if engine.masks is not None:
            engine.masks.hear(to_json(terms))


class _SpokeEngine(RemoteEngine):
    def __init__(self, spoke: FileSpoke, *view: Any) -> None:
        super().__init__(*view)
        self._spoke = spoke

    def gather(self, messages: list[bytes]) -> None:
        self._spoke.send(self.outgoing(messages[0]))

    def broadcast(self, message: bytes | None) -> bytes:
        return self._spoke.receive()

    def confer(self) -> int:
        return NOT_YET
