"""One process's files in a checkpoint folder."""

import hashlib
import os
import re
from pathlib import Path
from typing import Any

from thinwire.checkpoint.records import pack, unpack
from thinwire.errors import InputError
from thinwire.storage import AnyPath, make_folder, write_atomically

Folder = AnyPath
Position = tuple[int, int]  # a solve's number and its steps; runs are deterministic, so this names a generation
FORMAT = b"thinwire checkpoint 1\n"  # then the SHA-256 of the rest


class CheckpointError(InputError):
    """A checkpoint is damaged, or belongs to another run."""


class Store:
    """Processes may share a folder, or have one each."""

    def __init__(self, folder: Folder, rank: int) -> None:
        self.folder, self._prefix = make_folder(folder), f"process{rank}-"

    def path(self, position: Position) -> Path:
        return self.folder / f"{self._prefix}solve{position[0]}-step{position[1]}.ckpt"

    def positions(self) -> list[Position]:
        pattern = re.compile(rf"{self._prefix}solve(\d+)-step(\d+)\.ckpt")
        return sorted((int(at[1]), int(at[2])) for at in map(pattern.fullmatch, os.listdir(self.folder)) if at)

    def read(self, position: Position) -> Any:
        path = self.path(position)
        try:
            content = path.read_bytes()
        except OSError as error:
            raise CheckpointError(f"cannot read {path}: {error.strerror}") from error
        body = content[len(FORMAT) + 32 :]
        if not content.startswith(FORMAT + hashlib.sha256(body).digest()):
            raise CheckpointError(
                f"the checkpoint {path} is damaged, or in another release's format; remove it to go on without it"
            )
        return unpack(body)

    def write(self, position: Position, generation: Any, previous: Position | None) -> None:
        """Then remove all but this generation and the `previous` one, which every process holds."""
        body = pack(generation)
        write_atomically(self.path(position), FORMAT + hashlib.sha256(body).digest() + body, mode=0o600)
        outdated = [self.path(other) for other in self.positions() if other not in (position, previous)]
        for path in (*outdated, *self.folder.glob(f".{self._prefix}*.partial")):
            path.unlink(missing_ok=True)
