"""One process's files in a checkpoint folder."""

import hashlib
import os
import re
from contextlib import suppress
from pathlib import Path

from thinwire._utils.errors import InputError
from thinwire._utils.storage import AnyPath, make_folder, write_atomically
from thinwire.runtime.checkpoint import format1
from thinwire.runtime.checkpoint.records import FORMAT, Generation

Folder = AnyPath
Position = tuple[int, int]  # a solve's number and its steps; runs are deterministic, so this names a generation
HEADING = b"thinwire checkpoint %d\n"  # then the SHA-256 of the rest
DECODERS = {1: format1.decode, FORMAT: Generation.decode}


class CheckpointError(InputError):
    """A checkpoint is damaged, or belongs to another run."""


class Store:
    """Processes may share a folder, or have one each."""

    def __init__(self, folder: Folder, rank: int, lane: str = "") -> None:
        self.folder, self._prefix = make_folder(folder), f"process{rank}-{lane}"

    def path(self, position: Position) -> Path:
        return self.folder / f"{self._prefix}solve{position[0]}-step{position[1]}.ckpt"

    def positions(self) -> list[Position]:
        pattern = re.compile(rf"{self._prefix}solve(\d+)-step(\d+)\.ckpt")
        return sorted((int(at[1]), int(at[2])) for at in map(pattern.fullmatch, os.listdir(self.folder)) if at)

    def read(self, position: Position) -> Generation:
        path = self.path(position)
        try:
            content = path.read_bytes()
        except OSError as error:
            raise CheckpointError(f"cannot read {path}: {error.strerror}") from error
        heading = re.match(HEADING.replace(b"%d", rb"([1-9]\d{0,5})"), content)
        number, start = (int(heading[1]), heading.end()) if heading else (0, 0)
        if number > FORMAT:
            raise CheckpointError(
                f"the checkpoint {path} has format {number}, from a later release of thinwire; this one reads up to "
                f"format {FORMAT}, so upgrade it, or use another folder to start afresh"
            )
        body = content[start + 32 :]
        if heading and content[start : start + 32] == hashlib.sha256(body).digest():
            with suppress(KeyError):  # the heading, which the digest does not cover, names another format
                return DECODERS[number](body)
        raise CheckpointError(f"the checkpoint {path} is damaged; remove it to go on without it")

    def write(self, position: Position, generation: Generation, previous: Position | None) -> None:
        """Then remove all but this generation and the `previous` one, which every process holds."""
        body = generation.encode()
        write_atomically(self.path(position), HEADING % FORMAT + hashlib.sha256(body).digest() + body, mode=0o600)
        self.remove([other for other in self.positions() if other not in (position, previous)])

    def remove(self, positions: list[Position]) -> None:
        """And whatever a killed process left half written."""
        for path in (*map(self.path, positions), *self.folder.glob(f".{self._prefix}solve*.partial")):
            path.unlink(missing_ok=True)


def saved_nodes(folder: Folder | None, rank: int) -> int:
    """How many nodes this process held when it saved; 0 if it has not. Faults are left for the journal to name."""
    if folder is not None and os.path.isdir(folder):
        with suppress(CheckpointError, OSError):
            store = Store(folder, rank)
            for position in store.positions()[-1:]:
                return len(store.read(position).identity.rows)
    return 0
