"""Fit regularised convex models to data split over machines, to a certified optimum, in few bytes.

Names load on first use, so that `thinwire --help` and plain fits do not wait for libraries that they do not need.
"""

import importlib

TYPE_CHECKING = False

if TYPE_CHECKING:
    from typing import Any

    from thinwire.api import fit as fit
    from thinwire.api import minimize as minimize

_NAMES = {
    "analysis.api": ("evaluate", "path"),
    "analysis.paths": ("PathResult",),
    "analysis.plan": ("PathSettings",),
    "api": ("fit", "minimize"),
    "errors": ("InputError", "NodeError", "ThinwireError"),
    "methods.dual_averaging": ("DualAverage",),
    "model": ("Model",),
    "problem.functions": ("LocalFunction",),
    "problem.losses": ("Loss",),
    "problem.penalties": ("ElasticNetPenalty", "Penalty"),
    "problem.structured": ("GroupLasso", "L1Ball", "L2Ball", "Simplex"),
    "result": ("NotConvergedWarning", "Result", "Solution"),
    "settings": ("Settings",),
}
_PACKAGES = ("compression", "methods", "torch")
_HOMES = {name: module for module, names in _NAMES.items() for name in names}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> "Any":
    if name in _PACKAGES:
        return importlib.import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *_PACKAGES]
