"""Predictions that stay on the workers, and are computed only when they are asked for."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial, wraps
from importlib import import_module
from typing import Any, TypeVar

import numpy as np

from thinwire.data import DataOptions, Schema, no_rows
from thinwire.frames.requests import Request, library_of

Method = TypeVar("Method", bound=Callable[..., Any])


def predict_lazily(request: Request, function: Callable[..., np.ndarray], like: np.ndarray, labels: Any) -> Any:
    """`function(X, **vectors)` of each partition, as a lazy column of the same library.

    `like` is its answer for no rows. If that has columns, the `labels` name them.
    """
    return _module(request).predict(request, function, like, labels)


def collect(request: Request, function: Callable[..., Any]) -> list[Any]:
    """`function(X, **vectors)` of each piece of the rows, computed now and brought to this process."""
    return list(_module(request).collect(request, function))


def _module(request: Request) -> Any:
    return import_module(f"thinwire.frames.{library_of(request.X)}")


def options_for(schema: Schema, X: Any, **how: Any) -> DataOptions:
    """The schema's options for new rows. A fit to one vector column keeps the `columns` that chose it."""
    options = schema.options_for_new_rows(**how)
    is_vector = not (schema.columns or options.formula) and library_of(X) == "spark"
    return replace(options, columns=schema.options.columns) if is_vector else options


def lazy_for_frames(method: Method) -> Method:
    """For a method of `Model` that gives a value, or a line of values, for each row."""

    @wraps(method)
    def wrapper(model: Any, X: Any, offset: Any = None, site: str | None = None, **reading: Any) -> Any:
        if library_of(X) is None:
            return method(model, X, offset, site, **reading)
        schema, function = model.schema, partial(getattr(model, method.__name__), site=site, **reading)
        options = options_for(schema, X, reading=reading)
        if offset is not None:
            options = replace(options, offset=None)
        request = Request(X, {} if offset is None else {"offset": offset}, options)
        return predict_lazily(request, function, function(no_rows()), schema.classes)

    return wrapper  # type: ignore[return-value]
