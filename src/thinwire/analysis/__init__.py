"""Choosing and checking a model without pooling a row. Every process of a job runs the same functions.

Names load on first use: results and jobs import parts of this package, and paths import those in turn.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from thinwire.analysis.paths import PathResult as PathResult
    from thinwire.analysis.paths import fit_path as fit_path
    from thinwire.analysis.plan import PathSettings as PathSettings

_HOMES = {"PathResult": "paths", "fit_path": "paths", "PathSettings": "plan"}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
