"""Tell data that lies on a cluster from other data, and hand its job to the right one."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from thinwire._utils.errors import InputError, require
from thinwire.data import DataOptions
from thinwire.frames import Request, Share, Work, library_of
from thinwire.frames.requests import ROLES
from thinwire.runtime.backends import Backend
from thinwire.runtime.inputs import why_nodes_matter
from thinwire.runtime.start import as_model
from thinwire.settings import Settings

T = TypeVar("T")
COLLECT = "to bring the rows to this process, call compute() or toPandas() first"


def is_on_cluster(data: Any, engine: str | Backend) -> bool:
    """Without a client, Dask computes in this process, so its rows are one node like any frame's."""
    entries = data if isinstance(data, list) or (isinstance(data, tuple) and _are_nodes(data)) else [data]
    libraries = {library_of(entry[0] if isinstance(entry, tuple | list) and entry else entry) for entry in entries}
    if libraries <= {None} or engine != "auto":
        return False
    if "spark" not in libraries and _client() is None:
        return False
    if len(entries) > 1:
        raise InputError(f"a cluster's workers are the nodes, so give one frame or array, not several; {COLLECT}")
    return True


def on_cluster(function: Callable[..., T], data: Any, settings: Settings | DataOptions, /, **keywords: Any) -> T:
    """`function(share, engine=backend, **keywords)` on each worker; the coordinator's value comes back."""
    entry = data[0] if isinstance(data, list) or (isinstance(data, tuple) and _are_nodes(data)) else data
    X, *vectors = entry if isinstance(entry, tuple | list) else [entry]
    if len(vectors) > len(ROLES):
        raise InputError("the data must be a frame, or a tuple (X, y[, weights[, offset]])")
    if isinstance(settings, Settings):
        check_settings(settings, keywords.get("cv"))
        keywords |= {} if settings.start is None else {"start": as_model(settings.start)}  # a file is on this machine
    options = settings.data_options if isinstance(settings, Settings) else settings
    given = {role: vector for role, vector in zip(ROLES, vectors, strict=False) if vector is not None}
    return run(Request(X, given, options), partial(_call, function, keywords))


def check_settings(settings: Settings, cv: Any = None) -> None:
    """Which worker holds a row is chance, so no result may depend on it."""
    if settings.nodes is not None:
        raise InputError(f"a cluster's workers are the nodes, so nodes= cannot be set; {COLLECT}")
    if reason := why_nodes_matter(settings, cv):
        raise InputError(f"{reason} depends on which node holds a row, which on a cluster is chance; {COLLECT}")


def run(request: Request, work: Work) -> Any:
    """The coordinator's value of `work`. Any worker's error and warnings are raised here."""
    library = library_of(request.X)
    require("cryptography", str(library))
    from thinwire.clusters.outcomes import conclude

    if library == "spark":
        from thinwire.clusters import spark

        return conclude(spark.run(request, work))
    from thinwire.clusters import dask

    return conclude(dask.run(_client(), request, work))


def _are_nodes(entries: tuple[Any, ...]) -> bool:
    """Rather than X, y and so on."""
    return len(entries) < 2 or isinstance(entries[0], tuple | list) or hasattr(type(entries[1]), "columns")


def _client() -> Any:
    """Dask's current client, or within a task its worker's."""
    try:
        from distributed import get_client

        return get_client()
    except (ImportError, ValueError):
        return None


def _call(function: Callable[..., Any], keywords: dict[str, Any], share: Share, backend: Backend) -> Any:
    return function(share, engine=backend, **keywords)
