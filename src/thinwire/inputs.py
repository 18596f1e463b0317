"""From what the user gives as data to the rows of this process's nodes."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from thinwire.data import Rows, clean, from_arrays, list_files, pool_labels, read_file, split_rows
from thinwire.errors import InputError
from thinwire.network import mpi
from thinwire.settings import Settings


def own_rows(data: Any, settings: Settings, place: mpi.Place = mpi.ALONE) -> list[Rows]:
    """Files are the whole job's, and each rank reads its share. Arrays are this rank's own already."""
    if isinstance(data, str | os.PathLike) or _is_one_shard(data):
        data = [data]
    parts = list(data) if isinstance(data, Iterable) and not isinstance(data, Mapping) else []
    if not parts:
        raise InputError("the data must be a list with a file or an (X, y) pair for each node")
    files = all(isinstance(part, str | os.PathLike) for part in parts)
    if files:
        parts = list_files(parts)
    count, (rank, ranks) = settings.nodes or len(parts), place
    if ranks > count and (files or settings.nodes):
        raise InputError(f"{ranks} ranks need at least {ranks} nodes, not {count}; give more files, or set the nodes")
    share = place.share(count)
    if settings.nodes is None and files:
        return [read_file(parts[node], settings.data_options) for node in share]
    prefix = f"rank {rank}, " if ranks > 1 else ""
    rows = [_rows(part, f"{prefix}node {node}", settings) for node, part in enumerate(parts)]
    if settings.nodes is None:
        return rows
    rows = pool_labels([clean(part, settings.data_options) for part in rows], settings.data_options)
    nodes, keep = (count, share) if files else (len(share), range(len(share)))
    return split_rows(rows, nodes, settings.split, settings.seed, keep, consume=files)  # type: ignore[arg-type]


def _is_one_shard(data: Any) -> bool:
    return hasattr(data, "shape") or (
        isinstance(data, tuple) and bool(data) and hasattr(data[0], "shape") and len(data) > 1 and np.ndim(data[1]) == 1
    )


def _rows(part: Any, name: str, settings: Settings) -> Rows:
    if isinstance(part, Rows):
        return part
    if isinstance(part, str | os.PathLike):
        return read_file(part, settings.data_options)
    if hasattr(part, "columns"):
        return from_arrays(part, None, name=name)
    if not (isinstance(part, tuple | list) and 2 <= len(part) <= 4):
        raise InputError(f"{name} must be a file, a DataFrame, or a tuple (X, y[, weights[, offset]])")
    return from_arrays(*part, name=name)  # type: ignore[misc]
