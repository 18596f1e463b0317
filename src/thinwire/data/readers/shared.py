"""Read one table once for several analyses."""

import os
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from thinwire.data.cells import match_names
from thinwire.data.options import READING, DataOptions
from thinwire.data.readers.arrays import from_arrays
from thinwire.data.readers.files import STATISTICAL, read_raw
from thinwire.data.rows import Rows


@dataclass(frozen=True)
class _Union(DataOptions):
    """Reads what any of the `parts` would. Text that one of them needs as numbers is converted as it cleans."""

    parts: Sequence[DataOptions] = field(default=())

    @property
    def named_columns(self) -> list[str]:
        return [name for part in self.parts for name in part.named_columns]

    def columns_used(self, header: Sequence[str], hidden: Collection[str] = ()) -> list[str]:
        used = {name for part in self.parts for name in part.columns_used(header, hidden)}
        return [name for name in header if name in used]

    def code_columns(self, header: Sequence[str]) -> set[str]:
        labels = [part.target for part in self.parts if part.target and part.target_kind == "class"]
        return set(match_names(labels, header).values()).union(*(part.code_columns(header) for part in self.parts))


def read_for(source: Any, analyses: Sequence[DataOptions], keys: Collection[str] = ()) -> list[Rows]:
    """The unchecked cells of a file or a DataFrame, for each analysis to `clean`. Most are the same object.

    Analyses that would read cells differently have a reading each. So do all of a file with value labels, since what a
    label stands for depends on its column's role.
    """
    is_file = isinstance(source, str | os.PathLike)
    is_labelled = is_file and not STATISTICAL.keys().isdisjoint(map(str.lower, Path(source).suffixes))
    alike = defaultdict[Any, list[int]](list)
    for at, own in enumerate(analyses):
        way = (own.missing == "error", *(getattr(own, name) for name in READING))
        alike[at if is_labelled or own.fitted else way].append(at)
    found: dict[int, Rows] = {}
    for places in alike.values():
        options = analyses[places[0]]
        if len(places) > 1:
            parts, reading = [analyses[at] for at in places], {name: getattr(options, name) for name in READING}
            declared = tuple(name for part in parts for name in part.text_columns)
            options = _Union(parts=parts, categorical=declared, missing=options.missing, **reading)
        rows = read_raw(source, options, keys) if is_file else from_arrays(source, None, options=options)
        found |= dict.fromkeys(places, rows)
    return [found[at] for at in range(len(analyses))]
