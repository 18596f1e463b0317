"""The methods. Each file holds one: its state record, its parameter rule and its step."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from thinwire._utils.errors import InputError
from thinwire.methods.auto import Auto
from thinwire.methods.base import CompressingMethod, Method, Report, TunableMethod, pooled_constants, takes_compressor
from thinwire.methods.baselines import BASELINES
from thinwire.methods.ds_admm import DSADMM
from thinwire.methods.dual_averaging import DualAverage
from thinwire.methods.eclk import ECLK
from thinwire.methods.econtrol import EControlDA
from thinwire.problem.base import Problem

__all__ = [
    "DSADMM",
    "ECLK",
    "METHODS",
    "Auto",
    "CompressingMethod",
    "DualAverage",
    "EControlDA",
    "Method",
    "Report",
    "TunableMethod",
    "make_method",
    "pooled_constants",
]

METHODS: dict[str, type[Method[Any]]] = {kind.name: kind for kind in (Auto, EControlDA, ECLK, DSADMM, *BASELINES)}


def make_method(spec: str | Method[Any], options: Mapping[str, Any] | None = None) -> Method[Any]:
    """A method by name, or a copy of one, with some of its settings changed."""
    if not isinstance(spec, Method) and str(spec).lower() not in METHODS:
        raise InputError(f"unknown method {spec!r}: use {', '.join(METHODS)}")
    method = spec if isinstance(spec, Method) else METHODS[spec.lower()]()
    known = [setting.name for setting in dataclasses.fields(method)]
    for name in options or ():
        if name == "compressor" and name not in known:
            takers = [other.name for other in METHODS.values() if takes_compressor(other)]
            raise InputError(f"{method.name} takes no compressor; these methods do: {', '.join(takers)}")
        if name not in known:
            raise InputError(f"{method.name} has no setting {name!r}; it has {', '.join(known) or 'none'}")
    return dataclasses.replace(method, **(options or {}))


def check_pairing(method: Method[Any], problem: Problem, on_graph: bool) -> None:
    """Refuse a method that cannot do the job, naming those that can."""

    def objection(kind: type[Method[Any]]) -> str | None:
        if on_graph and kind.network_kind == "star":
            return "needs a coordinator, and cannot run on a topology"
        reason = kind.objection(problem)
        return reason and f"{reason}, so it cannot fit {problem.description}"

    if reason := objection(type(method)):
        fitting = [name for name, kind in METHODS.items() if not objection(kind)]
        raise InputError(
            f"{method.name} {reason}; " + (f"use {' or '.join(fitting)}" if fitting else "nor can another")
        )
