"""What a method gets beyond its update rule, and how to take that away."""

from dataclasses import fields, replace
from typing import Any

from thinwire.methods import ECLK, EControlDA, Method, driver
from thinwire.methods.base import ridge_convexity
from thinwire.protocols.run import Run

PLAIN = {"precondition": False, "restarts": False, "adaptations": 0, "guard": False}
SILENT_STEPS = 1000  # more than any method with local steps takes between two messages


def plain(method: Method[Any]) -> Method[Any]:
    """The method on the user's columns and with fixed parameters, as far as it has settings for that."""
    return replace(method, **{field.name: PLAIN[field.name] for field in fields(method) if field.name in PLAIN})


def with_fixed_momentum(method: Method[Any], run: Run) -> Method[Any]:
    """ECLK's family adapts its momentum unless it is told the strong convexity. That is the l2 penalty's here."""
    if isinstance(method, ECLK) and method.mu is None:
        return replace(method, mu=ridge_convexity(run.problem) + method.mu_f)
    return method


def aids(method: Method[Any]) -> list[str]:
    """What helps the method, in words."""
    found = {"scaled columns": method.preconditioned, "restarts": getattr(method, "restarts", False)}
    if isinstance(method, EControlDA):
        found["restarts"] = method._may_restart
    if isinstance(method, ECLK):
        found["restarts"] = method.mu is None and method.rule == "practical" and method.theta1 is None
        found["adaptive step"] = method.guard
    elif hasattr(method, "adaptations"):
        found["adaptive step"] = method.adaptations or (method.adaptations is None and not method.beta)  # type: ignore[attr-defined]
    else:
        found["adaptive step"] = method.schedules_checks
    return [name for name, given in found.items() if given]


def sends_nothing(run: Run, method: Method[Any]) -> bool:
    """Whether its steps bypass the network. In one process a method can add up the nodes' arrays itself, for free."""
    progress, ledger = driver.begin(run, method), run.network.ledger
    before = ledger.rounds, ledger.round_is_open
    for _ in range(SILENT_STEPS):
        method.step(run, progress.state)
        if (ledger.rounds, ledger.round_is_open) != before:
            return False
    return run.network.nodes > 1
