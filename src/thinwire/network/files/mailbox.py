"""The folder that is shared, and a process's own record of the letters that have passed through it.

A command that runs again replays that record from the start. Every process is deterministic, so it arrives where it had
stopped, and nothing else has to be saved. A letter that would now read differently is never written: two messages under
one mask would give their difference away.
"""

import logging
import math
import re
import secrets
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import quote, unquote

from thinwire._utils.errors import InputError, MessageError, NodeError, StorageError, ThinwireError
from thinwire._utils.interrupts import Interrupted, Interrupts
from thinwire._utils.storage import AnyPath, make_folder, write_atomically
from thinwire._utils.text import printable
from thinwire.network.files.letters import MAX_FILE, Incomplete, Letter, unseal
from thinwire.network.masks import digest
from thinwire.network.remote.identity import COORDINATOR, Identity, Peer

log = logging.getLogger("thinwire")
POLL_SECONDS = (0.02, 2.0)  # at first, and after a long wait
DIGEST_BYTES = 32
STOP = "stop"  # in a letter's note: why its sender has given up. Such a letter may be replaced by the real one
AFRESH = "the study must start afresh, with empty folders for the exchange and for every checkpoint"


class Waiting(ThinwireError):
    """A step has done what it can. The message says which files must go where before the next one."""

    status = 4


class Mailbox:
    """One process's side of an exchange.

    Parameters
    ----------
    folder : path
        Where letters are written and looked for.
    record : path or None
        The process's own folder. Without one, it cannot run again.
    is_step : bool
        Raise `Waiting` for a letter that is not there, rather than watch for it.
    timeout : float or None
        The most seconds to watch for one.
    """

    def __init__(
        self,
        folder: AnyPath,
        record: AnyPath | None,
        identity: Identity,
        is_step: bool,
        timeout: float | None,
        interrupts: Interrupts,
    ) -> None:
        if is_step and record is None:
            raise InputError("--step needs --checkpoint, a folder in which to keep what has been exchanged so far")
        self.folder, self.identity, self.is_step = make_folder(folder), identity, is_step
        self._timeout, self._interrupts, self.is_kept = timeout or math.inf, interrupts, record is not None
        self._scratch = TemporaryDirectory(prefix="thinwire-") if record is None else None
        self.record = Path(record) if record is not None else Path(self._scratch.name)  # type: ignore[union-attr]
        if self.record.resolve().is_relative_to(self.folder.resolve()):
            raise InputError("the checkpoint folder holds this process's own numbers, so keep it out of the exchange")
        self._letters = make_folder(self.record / f"letters-{quote(identity.name, safe='')}")
        self._last: list[Letter] = []  # written, and perhaps not yet delivered

    def remember(self, name: str, make: Callable[[], str] = lambda: secrets.token_hex(16)) -> str:
        """A value, by default a random one, that stays the same when the command runs again."""
        if not (path := self._letters / name).exists():
            write_atomically(path, make().encode(), 0o600)
        return path.read_bytes().decode(errors="replace")

    def has_sent(self, letter: Letter) -> bool:
        return (self._letters / name_of(letter)).exists()

    def post(self, letters: Sequence[tuple[Letter, bytes]], before: Callable[[], None] = lambda: None) -> None:
        """Write letters for the holders of these keys, or check that they are the ones that were written before.

        `before` is called before any new one leaves.
        """
        self._last = [letter for letter, _ in letters]
        for letter, key in letters:
            kept, summary = self._letters / name_of(letter), digest(letter.run.encode(), letter.body)
            if not kept.exists():
                self._check_unused(letter, summary)
                before()
                self._mark_used(letter, summary)
                write_atomically(kept, summary + self._sealed(letter, key), 0o600)
                write_atomically(self.folder / kept.name, kept.read_bytes()[DIGEST_BYTES:])
            elif kept.read_bytes()[:DIGEST_BYTES] != summary:
                raise InputError(
                    f"{kept.name} has been written already, and would now be different: the data, the options, the "
                    f"release or the kind of processor has changed since. Put back what it was, or else {AFRESH}"
                )

    def post_notice(self, letter: Letter, key: bytes) -> None:
        """Write a letter with a `STOP`, unless the real one has gone."""
        if not self.has_sent(letter):
            with suppress(StorageError):  # the caller is raising the first error
                write_atomically(self.folder / name_of(letter), self._sealed(letter, key))

    def withdraw_notice(self, letter: Letter) -> None:
        """Remove a `STOP` that an earlier command has left in this letter's place."""
        if not self.has_sent(letter):
            with suppress(OSError):
                (self.folder / name_of(letter)).unlink()

    def fetch(self, wanted: Callable[[], Sequence[Sequence[Letter]]], lacking: str = "") -> list[tuple[Letter, Peer]]:
        """Wait for one letter out of each group that is `wanted`. While none is, wait for what is `lacking`."""
        started, said, is_first = time.monotonic(), set[str](), True
        while True:
            found, absent, faults = self._look(groups := wanted())
            if (groups and len(found) == len(groups)) or any(STOP in letter.note for letter, _ in found):
                return found
            if is_first:
                self.deliver_again()
            awaited = ", ".join(absent) or lacking
            if self.is_step:
                raise InputError("; ".join(faults)) if faults else Waiting(self._instructions(awaited))
            for notice in {*faults} - said:
                log.warning(f"{notice}; waiting for the right file")
            said, is_first, waited = said | {*faults}, False, time.monotonic() - started
            if self._interrupts.asked:
                raise Interrupted(f"interrupted while waiting for {awaited}")
            if waited > self._timeout:
                raise NodeError("; ".join([*faults, f"waited {self._timeout:g} s in vain for {awaited or 'others'}"]))
            time.sleep(min(max(waited / 10, POLL_SECONDS[0]), POLL_SECONDS[1]))

    def senders(self, step: int) -> list[str]:
        """The sites whose letters for the coordinator are here, by the files' names."""
        pattern = re.compile(rf"{step:02}-(.+)-to-{COORDINATOR}\.tw")
        names = (pattern.fullmatch(path.name) for folder in (self._letters, self.folder) for path in folder.iterdir())
        return sorted({printable(unquote(name[1])) for name in names if name})

    def deliver_again(self) -> None:
        """Put back the last letters, in case they were lost on their way."""
        for letter in self._last:
            content, path = (self._letters / name_of(letter)).read_bytes()[DIGEST_BYTES:], self.folder / name_of(letter)
            if _read(path) != content:
                write_atomically(path, content)

    def to_deliver(self) -> list[str]:
        return [f"give {self.folder / name_of(letter)} to {_who(letter.reader)}" for letter in self._last]

    def close(self) -> None:
        if self._scratch is not None:
            self._scratch.cleanup()

    def _look(self, groups: Sequence[Sequence[Letter]]) -> tuple[list[tuple[Letter, Peer]], list[str], list[str]]:
        """The letters that are here, the names of those that are not yet, and what is wrong with any others."""
        found, absent, faults = [], [], []
        for group in groups:
            places = [(folder / name_of(each), each) for folder in (self._letters, self.folder) for each in group]
            for path, expected in places:
                if (content := _read(path)) is not None:
                    try:
                        found.append(unseal(content, self.identity, expected))
                        if path.parent == self.folder and STOP not in found[-1][0].note:
                            write_atomically(self._letters / path.name, content, 0o600)
                    except Incomplete as error:
                        absent.append(f"the rest of {path.name} ({error})")
                    except MessageError as error:
                        faults.append(f"{path} is refused: {error}")
                    break
            else:
                absent.append(f"{' or '.join(map(name_of, group))} from {_who(group[0].sender)}")
        return found, absent, faults

    def _instructions(self, awaited: str) -> str:
        steps = [*self.to_deliver(), f"wait for {awaited}, to be put in {self.folder}", "then run this command again"]
        return "\n".join(["this step is done, and the study is not yet:", *steps])

    def _sealed(self, letter: Letter, key: bytes) -> bytes:
        if sum(map(len, letter.messages)) > MAX_FILE - 2**20:
            raise InputError(f"{name_of(letter)} would pass the limit of {MAX_FILE:,} bytes")
        return letter.seal(self.identity, key)

    def _check_unused(self, letter: Letter, summary: bytes) -> None:
        """The record may have been lost or rolled back, so a site also keeps a mark beside its key."""
        is_other = _read(self._mark(letter)) not in (None, summary)
        if letter.sender == COORDINATOR:
            is_other = letter.step == 0 and (self.folder / name_of(letter)).exists()
        if is_other:
            raise InputError(
                f"{name_of(letter)} has been written before, but {self.record if self.is_kept else 'this command'} has "
                f"no record of it. Give the --checkpoint folder of that run, or else {AFRESH}"
            )

    def _mark_used(self, letter: Letter, summary: bytes) -> None:
        if letter.sender != COORDINATOR:
            with suppress(StorageError):  # a folder of keys may be read-only; the record alone must then do
                make_folder(self._mark(letter).parent)
                write_atomically(self._mark(letter), summary)

    def _mark(self, letter: Letter) -> Path:
        return self.identity.credentials.folder / "used" / f"{digest(letter.run.encode())[:16].hex()}-{letter.step}"


def name_of(letter: Letter) -> str:
    """A name from another authority's certificate may hold any character."""
    return f"{letter.step:02}-{quote(letter.sender, safe='')}-to-{quote(letter.reader, safe='')}.tw"


def _who(name: str) -> str:
    return {COORDINATOR: "the coordinator", "all": "every site"}.get(name, f"site {name}")


def _read(path: Path) -> bytes | None:
    """Only an ordinary file is opened, for a pipe would never end."""
    try:
        if not path.is_file():
            return None
        if path.stat().st_size > MAX_FILE:
            return b"too large"
        return path.read_bytes()
    except FileNotFoundError:
        return None
    except OSError as error:
        raise StorageError(f"cannot read {path}: {error.strerror}") from error
