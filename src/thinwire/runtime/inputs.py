"""From what the user gives as data to the rows of this process's nodes."""

import os
from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import Any

import numpy as np

from thinwire._utils.errors import InputError
from thinwire.data import (
    DataOptions,
    Rows,
    clean,
    from_arrays,
    has_named_columns,
    is_frame,
    list_files,
    partition_keys,
    pool_labels,
    read_file,
    split_rows,
)
from thinwire.data.readers.files import data_set
from thinwire.data.readers.openers import as_path
from thinwire.data.split import read_parts
from thinwire.frames import Share
from thinwire.runtime.backends import ALONE, Backend
from thinwire.settings import Settings

NAMED_NODES = 32  # so many files, if named one by one, are meant as nodes; more come from a wildcard


def own_rows(data: Any, settings: Settings, backend: Backend = ALONE, saved_nodes: int = 0) -> list[Rows]:
    """Files are the whole job's, and each rank reads its share. Arrays are this rank's own already.

    A rank's part files of one data set make one node, unless the model has to tell them apart, or the job resumes
    a checkpoint with as many `saved_nodes` as files.
    """
    if isinstance(data, Share):
        return [data.rows(settings.data_options, for_fit=True)]
    parts = node_list(data)
    files = all(isinstance(part, str | os.PathLike) for part in parts)
    named = set(map(as_path, parts)) if files and len(parts) <= NAMED_NODES else set()
    if files:
        parts = list_files(parts)
    options, keys = settings.data_options, partition_keys(parts if files else (), settings.data_options)
    count, rank, ranks = settings.nodes or len(parts), backend.rank, backend.ranks
    if ranks > count and (files or settings.nodes):
        raise InputError(f"{ranks} ranks need at least {ranks} nodes, not {count}; give more files, or set the nodes")
    share = backend.share(count)
    if settings.nodes is None and files:
        own = parts[share.start : share.stop]
        if settings.node_per_file or why_nodes_matter(settings) or saved_nodes == len(own):
            return [read_file(file, options, keys) for file in own]
        groups = groupby(own, lambda file: file if file in named else data_set(file))
        return [read_parts(list(group), options, keys) for _, group in groups]
    prefix = f"rank {rank}, " if ranks > 1 else ""
    rows = [
        read_file(part, options, keys) if files else node_rows(part, f"{prefix}node {node}", options)
        for node, part in enumerate(parts)
    ]
    if settings.nodes is None:
        return rows
    rows = pool_labels([clean(rows.pop(0), options) for _ in parts], options)
    read = files or all(map(has_named_columns, parts))  # so the numbers are not the user's own arrays
    nodes, keep = (count, share) if files else (len(share), range(len(share)))
    return split_rows(rows, nodes, settings.split, settings.seed, keep, consume=read)


def own_files(files: list[Any], backend: Backend) -> list[Any]:
    """This process's share of a job's files, where each is a node."""
    if backend.ranks > len(files):
        raise InputError(f"{backend.ranks} ranks need at least {backend.ranks} files, not {len(files)}")
    return [files[at] for at in backend.share(len(files))]


def why_nodes_matter(settings: Settings, cv: Any = None) -> str | None:
    """What, if anything, makes the answer depend on which node holds a row."""
    reasons = {
        "an intercept for each site": settings.site_intercepts,
        "Cox regression, with a baseline hazard for each node,": settings.loss_function.target_kind == "survival",
        "a clustered standard error": settings.cluster,
        "cross-validation by sites": isinstance(cv, str) and cv == "sites",
    }
    return next(filter(reasons.get, reasons), None)


def node_list(data: Any) -> list[Any]:
    """One entry for each node. A single file, frame or `(X, y)` stands for a list of one."""
    if isinstance(data, str | os.PathLike | Share) or _is_matrix(data):
        return [data]
    if (
        isinstance(data, tuple)
        and len(data) > 1
        and _is_matrix(data[0])
        and not is_frame(data[1])
        and np.ndim(data[1]) == 1
    ):
        return [data]
    parts = list(data) if isinstance(data, Iterable) and not isinstance(data, Mapping) else []
    if not parts:
        raise InputError("the data must be a list with a file or an (X, y) pair for each node")
    return parts


def _is_matrix(data: Any) -> bool:
    return is_frame(data) or hasattr(data, "shape")


def node_rows(part: Any, name: str, options: DataOptions) -> Rows:
    """The rows of one entry of the data."""
    if isinstance(part, Rows):
        return part
    if isinstance(part, Share):
        return part.rows(options)
    if isinstance(part, str | os.PathLike):
        return read_file(part, options)
    if is_frame(part):
        return from_arrays(part, None, name=name, options=options)
    if not (isinstance(part, tuple | list) and 2 <= len(part) <= 4):
        raise InputError(f"{name} must be a file, a DataFrame, or a tuple (X, y[, weights[, offset]])")
    return from_arrays(*part, name=name, options=options)  # type: ignore[misc]
