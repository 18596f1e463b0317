"""Spark DataFrames: the columns that tasks read, and predictions as a column."""

import pickle
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame, functions, types
from pyspark.sql.pandas.types import from_arrow_type

from thinwire._utils.errors import InputError
from thinwire._utils.text import listed
from thinwire.frames.requests import Request, Share
from thinwire.frames.vectors import VECTOR_FIELDS

VECTOR = "VectorUDT"  # of pyspark.ml, or of the older pyspark.mllib


def projected(request: Request) -> tuple[DataFrame, Request]:
    """The columns that are used, and the request for the workers."""
    columns, own = _columns(request)
    return request.X.select(columns), own


def predict(request: Request, function: Callable[..., np.ndarray], like: np.ndarray, labels: Any) -> Any:
    """A `Column` for `withColumn` or `select`. Several values for each row are an array."""
    columns, own = _columns(request)
    kind = pa.array(np.array(labels) if like.dtype == object else like.ravel()).type

    def scored(*cells: pa.Array) -> pa.Array:
        X, vectors = Share("", own, pa.table(list(cells), list(own.columns))).arrays()
        found = function(X, **vectors)
        flat = pa.array(found.ravel(), kind)
        return flat if found.ndim == 1 else pa.ListArray.from_arrays(np.arange(0, found.size + 1, len(labels)), flat)

    answer = from_arrow_type(kind if like.ndim == 1 else pa.list_(kind))
    return functions.arrow_udf(scored, answer)(*columns).alias("prediction")  # type: ignore[call-overload]


def collect(request: Request, function: Callable[..., Any]) -> list[Any]:
    """`function(X, **vectors)` of each batch of rows, in this process."""
    frame, own = projected(request)

    def task(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in filter(len, batches):
            X, vectors = Share("", own, pa.table(batch)).arrays()
            yield pa.record_batch({"value": [pickle.dumps(function(X, **vectors))]})

    return [pickle.loads(row.value) for row in frame.mapInArrow(task, "value binary").collect()]


def _check(request: Request) -> None:
    if not isinstance(request.X, DataFrame):
        kind = f"{type(request.X).__module__}.{type(request.X).__name__}"
        raise InputError(f"Spark's rows must be a pyspark.sql.DataFrame, not a {kind}; use to_spark() or toDF()")
    if request.X.isStreaming and not request.options.fitted:
        raise InputError("a streaming DataFrame has no last row to fit to")
    for role, given in request.vectors.items():
        if not isinstance(given, str):
            raise InputError(f"with a Spark DataFrame, give the {role} as the name of one of its columns")


def _is_vector(kind: types.DataType) -> bool:
    return type(kind).__name__ == VECTOR or isinstance(kind, types.ArrayType)


def _columns(request: Request) -> tuple[list[Any], Request]:
    """They go by numbers, since `mapInArrow` takes a dot in a name for a field of a struct."""
    _check(request)
    frame, schema, options, columns = request.X, request.X.schema, request.options, []
    vectors = [field.name for field in schema if _is_vector(field.dataType)]
    if vectors and options.fitted and not (options.columns or options.formula):  # the model was fitted to a matrix
        if len(vectors) > 1 and "features" not in vectors:
            raise InputError(f"select the one of the vector columns {listed(vectors)} that the model takes")
        request = replace(request, options=replace(options, columns=("features" if vectors[1:] else vectors[0],)))
    for name in request.used(schema.names):
        column = frame["`{}`".format(name.replace("`", "``"))]
        if type(schema[name].dataType).__name__ == VECTOR:  # Spark converts the fields five times as fast as the struct
            columns += [(name, functions.unwrap_udt(column)[part]) for part in VECTOR_FIELDS]
        else:
            columns.append((name, column))
    numbered = [column.alias(f"c{at}") for at, (_, column) in enumerate(columns)]
    return numbered, replace(request, X=None, header=schema.names, columns=[name for name, _ in columns])
