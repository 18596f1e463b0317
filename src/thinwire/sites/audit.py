"""A site's audit record: a line of JSON for each message and each event, with its meaning in plain words."""

import json
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np

from thinwire._utils.errors import StorageError
from thinwire._utils.storage import AnyPath
from thinwire._utils.text import printable
from thinwire.network import Revealed
from thinwire.network.remote.ends import Outgoing

MEANINGS = {
    "greeting": "this site's certificate, thresholds and public key; nothing about its rows",
    "refusal": "the kind of reason for which this site stops; nothing about its rows",
    "confirmation": "that this site has the result",
    "agreement": "counts of rows: used, by class, left out and filled in",
    "thresholds": "counts of the rows that each feature sets apart, for the sites' thresholds",
    "setup": "sums over rows that set up the model: means and variances, and a model's gradient and Hessian",
    "updates": "sums over rows at the coordinator's trial model: its loss, gradient and perhaps Hessian",
    "refresh": "the gradient, summed over all rows",
    "adaptation": "sums over rows by which the method adjusts its steps",
    "certificate": "sums over rows that prove the model to be the optimum",
    "inference": "sums over rows for standard errors and tests",
    "metrics": "sums over rows of the model's prediction errors",
    "checkpoint": "which checkpoints this site holds, and a SHA-256 digest of its rows",
}
# How the name of a run begins that has a number for each pair of features.
PAIRWISE = ("Hessian", "information", "meat")
COLUMNS = "the names of the columns, and those of their levels and labels that are declared or common here"


def meaning(message: Outgoing, is_masked_job: bool) -> str:
    note = message.note
    if note.revealed == Revealed.COLUMNS and is_masked_job:
        return COLUMNS
    if note.revealed:
        return f"of this site alone: {note.revealed}"
    names = "; ".join(dict.fromkeys(name for name, _ in note.contents))
    return MEANINGS.get(message.purpose) or f"sums over rows: {names or message.purpose}"


class Audit:
    """Appends to the file at `path`, or to none. Every line has a `time`, a `purpose`, `bytes` and a `meaning`."""

    def __init__(self, path: AnyPath | None) -> None:
        self.path = path
        self._append("")

    def write(self, purpose: str, meaning: str, size: int = 0, **details: Any) -> None:
        time = datetime.now(UTC).isoformat(timespec="milliseconds")
        details = {name: value for name, value in details.items() if value not in (None, "")}
        line = {"time": time, "purpose": purpose, "bytes": size, "meaning": meaning, **details}
        self._append(json.dumps(line) + "\n")

    @staticmethod
    def earlier_counts(path: AnyPath | None) -> Iterator[tuple[str, int]]:
        """The date of each job that the record at `path` shows as approved, with each analysis's count of rows."""
        is_file = path is not None and Path(path).is_file()
        for line in Path(str(path)).read_text("utf-8", "replace").splitlines() if is_file else ():
            if '"purpose": "approval"' in line:
                try:
                    entry = json.loads(line)
                    yield from [(str(entry["time"])[:10], int(count)) for count in entry["rows"].values()]
                except (ValueError, LookupError, TypeError, AttributeError):  # cut short by a crash
                    continue

    def _append(self, text: str) -> None:
        if self.path is None:
            return
        try:
            with open(self.path, "a", encoding="utf-8") as file:
                file.write(text)
        except OSError as error:
            raise StorageError(f"cannot write {self.path}: {error.strerror}") from error


def in_words(message: Outgoing, is_masked_job: bool, features: Sequence[str]) -> str:
    """A message as its site can read it: what it means, who can read it, and each number by name."""
    note, part = message.note, f"{printable(message.lane)}: " * bool(message.lane)
    seen = "masked, so only the total over all sites can be read" if note.is_masked else "the coordinator can read this"
    lines = [f"## {part}{meaning(message, is_masked_job)}", f"({len(message.payload):,} bytes; {seen})"]
    if note.numbers is None:
        is_text = message.payload[:1] in (b"[", b"{") and message.payload.isascii()
        return "\n".join([*lines, printable(message.payload.decode()) if is_text else message.payload.hex()])
    numbers = np.ravel(note.numbers()).tolist()
    contents = note.contents if sum(size for _, size in note.contents) == len(numbers) else [("sum", len(numbers))]
    labels = [label for name, size in contents if size for label in _labels(name, int(size), features)]
    return "\n".join([*lines, *(f"{printable(name)}\t{value!r}" for name, value in zip(labels, numbers, strict=True))])


def _labels(name: str, size: int, features: Sequence[str]) -> list[str]:
    """A run with one number for each feature, or for each pair of them, is labelled by those."""
    if size == 1:
        return [name]
    last = "the target" if name.startswith("sum of") else "intercept"
    for terms in (list(features), [*features, last]) if features else ():
        if name.startswith(PAIRWISE) and size == len(terms) * (len(terms) + 1) // 2:
            pairs = zip(*np.tril_indices(len(terms)), strict=True)
            return [f"{name}: {terms[row]}, {terms[column]}" for row, column in pairs]
        if not name.startswith(PAIRWISE) and size == len(terms):
            return [f"{name}: {term}" for term in terms]
    return [f"{name} [{at + 1}]" for at in range(size)]
