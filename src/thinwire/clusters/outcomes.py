"""What a worker hands back to the user's process: a value or an error, and its warnings."""

import threading
import traceback
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from thinwire._utils.errors import NodeError, ThinwireError
from thinwire._utils.storage import explained
from thinwire.clusters.links import LinkError

_TASK = threading.local()  # `notes` is set in the threads that run a fit


@dataclass
class Outcome:
    """The end of one worker's part."""

    value: Any = None
    error: ThinwireError | None = None
    notes: list[tuple[str, type[Warning]]] = field(default_factory=list)

    @classmethod
    def of(cls, work: Callable[[], Any], name: str, keep: bool = True) -> "Outcome":
        """An error is returned, not raised, so that the cluster neither retries the task nor wraps the message."""
        outcome = cls()
        _note_warnings(outcome.notes)
        try:
            value = work()
            outcome.value = value if keep else None
        except Exception as raised:
            error = explained(raised)
            if isinstance(error, ThinwireError):
                outcome.error = type(error)(str(error) if error is raised else f"{name}: {error}")
            else:
                outcome.error = NodeError(f"{name} failed: {raised!r}\n{traceback.format_exc()}")
        finally:
            del _TASK.notes
        return outcome

    @property
    def is_cause(self) -> bool:
        """Whether this worker failed by itself, and not because another did."""
        return self.error is not None and not isinstance(self.error, LinkError)


def conclude(outcomes: Sequence[Outcome]) -> Any:
    """Raise the first cause of any failure. Else repeat each warning once, and return the coordinator's value."""
    for outcome in sorted(outcomes, key=lambda outcome: not outcome.is_cause):
        if outcome.error is not None:
            raise outcome.error
    for text, category in dict.fromkeys(note for outcome in outcomes for note in outcome.notes):
        warnings.warn(text, category, stacklevel=4)
    return next(outcome.value for outcome in outcomes if outcome.value is not None)


def _note_warnings(notes: list[Any]) -> None:
    """Collect this thread's warnings. `catch_warnings` would take those of every task in the process."""
    _TASK.notes = notes
    warnings.filterwarnings("always", category=UserWarning, module="thinwire", append=True)
    if getattr(warnings.showwarning, "func", None) is not _show:
        warnings.showwarning = partial(_show, warnings.showwarning)


def _show(otherwise: Callable[..., None], message: Any, category: type[Warning], *details: Any) -> None:
    if hasattr(_TASK, "notes"):
        _TASK.notes.append((str(message), category))
    else:
        otherwise(message, category, *details)
