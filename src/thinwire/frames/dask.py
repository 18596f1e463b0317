"""Dask's DataFrames and arrays: blocks whose rows line up, and predictions as a Series or an array."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import dask
import dask.array as da
import numpy as np
from scipy import sparse

from thinwire._utils.errors import InputError
from thinwire.data import is_frame
from thinwire.frames.requests import Request, Share, library_of

UNPAIRED = (
    "X and the {} do not have the same rows in the same partitions; take both from one frame, after any filter, sort "
    "or repartition, or keep the column in X and give its name"
)


def aligned(request: Request) -> tuple[list[Any], Request]:
    """X and the vectors that are no columns of it, in blocks of the same rows; and the request for the workers."""
    if is_frame(request.X):
        return _aligned_frame(request)
    X, vectors = request.X, {role: _array(given, role) for role, given in request.vectors.items()}
    if not (isinstance(X, da.Array) and X.ndim == 2):
        raise InputError("X must have two dimensions, rows and columns")
    if np.isnan(X.shape[1]) or (vectors and any(np.isnan(each.shape).any() for each in (X, *vectors.values()))):
        X, *others = (each.compute_chunk_sizes() for each in dask.persist(X, *vectors.values()))
        vectors = dict(zip(vectors, others, strict=True))
    for role, vector in vectors.items():
        _check_length(role, vector, X.shape[0])
    blocks = [X.rechunk({1: -1}), *(each.rechunk((X.chunks[0], *each.shape[1:])) for each in vectors.values())]
    return blocks, replace(request, X=None, vectors=dict.fromkeys(vectors))


def _aligned_frame(request: Request) -> tuple[list[Any], Request]:
    """Vectors become columns. Computed apart, their rows might come in another order, or in other partitions."""
    frame, names = request.X, {}
    own = {str(name): name for name in frame.columns}
    is_matrix = not any(isinstance(name, str) for name in own.values())
    if not is_matrix and len(own) == len(frame.columns) and len(used := request.used(list(own))) < len(own):
        frame = frame[[own[name] for name in used]]
    for role, given in request.vectors.items():
        names[role] = given if isinstance(given, str) else f"__{role}__"
        if isinstance(given, str):
            continue
        if np.ndim(given) > 1:
            raise InputError(f"with a Dask DataFrame, the {role} must be one column")
        if hasattr(given, "to_dask_array"):
            if given.npartitions != frame.npartitions:
                raise InputError(UNPAIRED.format(role))
            paired = partial(_paired, name=names[role], role=role)
            meta = frame._meta.assign(**{names[role]: given._meta})
            frame = frame.map_partitions(paired, given, meta=meta, align_dataframes=False, enforce_metadata=False)
        else:
            frame, given = frame.persist(), _array(given, role)
            sizes = tuple(frame.map_partitions(len).compute().tolist())
            _check_length(role, given := given.compute_chunk_sizes(), sum(sizes))
            frame = frame.assign(**{names[role]: given.rechunk((sizes,))})
    return [frame], replace(request, X=None, vectors=names, header=() if is_matrix else list(own))


def _paired(partition: Any, vector: Any, name: str, role: str) -> Any:
    """`assign` would join the two on their index, and so pair the wrong rows where one was filtered or renumbered."""
    if not partition.index.equals(vector.index):
        raise InputError(UNPAIRED.format(role))
    paired = partition.copy(deep=False)
    paired[name] = vector.array
    return paired


def _array(given: Any, role: str) -> da.Array:
    if isinstance(given, str):
        raise InputError(f"an array has no column {given!r}; give the {role} as an array")
    if library_of(given) != "dask":
        return da.from_array(np.asarray(given), -1)
    return given if isinstance(given, da.Array) else given.to_dask_array()


def _check_length(role: str, vector: da.Array, rows: int) -> None:
    if vector.shape[:1] != (rows,):
        raise InputError(f"the {role} must have a value for each of the {rows:,} rows, but its shape is {vector.shape}")


def joined(blocks: Sequence[Sequence[Any]], request: Request) -> tuple[Any, dict[str, Any]]:
    """X and each vector of some partitions, end to end. A lone partition is not copied."""
    X, *vectors = map(_stacked, zip(*(own for own in blocks if own[0].shape[0]), strict=True))
    return X, dict(zip(request.vectors, vectors, strict=False))


def _stacked(blocks: Sequence[Any]) -> Any:
    blocks = [block.to_scipy_sparse() if hasattr(block, "to_scipy_sparse") else block for block in blocks]
    if len(blocks) == 1:
        return blocks[0]
    if is_frame(blocks[0]):
        from dask.dataframe.dispatch import concat  # which keeps categories that differ between partitions

        return concat(blocks, uniform=True, ignore_index=True)
    if any(map(sparse.issparse, blocks)):
        return sparse.vstack(list(map(sparse.csr_array, blocks)), format="csr")
    return (np.ma.concatenate if any(map(np.ma.isMaskedArray, blocks)) else np.concatenate)(blocks)


def predict(request: Request, function: Callable[..., np.ndarray], like: np.ndarray, labels: Any) -> Any:
    """A Series, or a DataFrame with a column for each label, on the frame's index; or an array."""
    (X, *vectors), own = aligned(request)
    scored = partial(_scored, own, function, like)
    if is_frame(X):
        return X.map_partitions(_indexed, scored, labels, meta=_indexed(X._meta, scored, labels))
    axes, others = ("ik", {"k": like.shape[1]}) if like.ndim > 1 else ("i", {})
    pairs = [part for vector in vectors for part in (vector, "i")]
    return da.blockwise(scored, axes, X, "ij", *pairs, new_axes=others, concatenate=True, align_arrays=False, meta=like)


def _scored(request: Request, function: Callable[..., np.ndarray], like: Any, *blocks: Any) -> Any:
    if not blocks[0].shape[0]:
        return like
    X, vectors = Share("", request, *joined([blocks], request)).arrays()
    return function(X, **vectors)


def _indexed(partition: Any, scored: Callable[[Any], np.ndarray], labels: Any) -> Any:
    import pandas as pd

    if (found := scored(partition)).ndim > 1:
        return pd.DataFrame(found, partition.index, list(map(str, labels)))
    return pd.Series(found, partition.index, name="prediction")


def collect(request: Request, function: Callable[..., Any]) -> list[Any]:
    """`function(X, **vectors)` of each partition that has rows, in this process."""
    collections, own = aligned(request)
    blocks = zip(
        *(each.to_delayed() if is_frame(each) else each.to_delayed().flat for each in collections), strict=True
    )
    found = dask.compute(*(dask.delayed(partial(_scored, own, function, None))(*each) for each in blocks))
    return [each for each in found if each is not None]
