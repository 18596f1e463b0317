"""What a fit returns."""

import math
import os
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from thinwire.data.counts import Counts
from thinwire.results.model import Model
from thinwire.results.records import Inference, Metrics
from thinwire.results.terms import Undetermined

_FIGURES = (
    "objective",
    "gap",
    "converged",
    "stopped_by",
    "method",
    "nodes",
    "rounds",
    "bytes_per_link",
    "bytes_total",
    "bytes_by_purpose",
    "seconds",
    "resumed_from_round",
    "details",
)


class NotConvergedWarning(UserWarning):
    """A fit ended before it met its tolerance."""


@dataclass(kw_only=True)
class Solution:
    """A point and the run that found it. Only the coordinator has the `history` and `bytes_by_purpose`."""

    coef: np.ndarray
    objective: float
    gap: float | None  # a proven bound on (F - F*) / F
    converged: bool
    stopped_by: str  # the test that was met, or why the run ended without one
    method: str
    nodes: int
    rounds: int
    bytes_per_link: int
    bytes_total: int
    bytes_by_purpose: dict[str, int]
    seconds: float
    history: list[dict[str, Any]] = field(repr=False)
    details: dict[str, Any]
    resumed_from_round: int = 0

    def figures(self) -> dict[str, Any]:
        return {name: jsonable(getattr(self, name)) for name in _FIGURES}

    @property
    def shortfall(self) -> str:
        """Says why the run did not converge."""
        proven = "" if self.gap is None else f", within {self.gap:.1e} of the optimum"
        return f"not converged: stopped by {self.stopped_by} after {self.rounds:,} rounds{proven}"


@dataclass(kw_only=True)
class Result(Solution):
    """A fitted linear model and the run that found it."""

    model: Model = field(repr=False)
    metrics: Metrics | None = field(default=None, repr=False)  # on the training rows, if the settings ask
    inference: Inference | None = field(default=None, repr=False)
    undetermined: Undetermined | None = field(default=None, repr=False)  # terms that have no estimate, if any

    @property
    def counts(self) -> Counts:
        """How many rows were used, left out and filled in."""
        return self.model.schema.counts

    @property
    def intercept(self) -> Any:
        return self.model.intercept

    @property
    def features(self) -> list[str]:
        return self.model.schema.features

    @property
    def classes(self) -> list[Any] | None:
        return self.model.schema.classes

    def predict(self, X: Any, **context: Any) -> np.ndarray:
        return self.model.predict(X, **context)

    def figures(self) -> dict[str, Any]:
        checks = {"metrics": self.metrics, "inference": self.inference, "undetermined": self.undetermined}
        return super().figures() | {name: jsonable(found) for name, found in checks.items() if found}

    def predict_proba(self, X: Any, **context: Any) -> np.ndarray:
        return self.model.predict_proba(X, **context)

    def save(self, path: str | os.PathLike[str]) -> None:
        self.model.save(path, self.figures())

    def to_json(self) -> dict[str, Any]:
        model = {
            "coef": self.coef.tolist(),
            "intercept": np.asarray(self.intercept).tolist(),
            "features": self.features,
        }
        return {
            **model,
            "classes": self.classes,
            "counts": asdict(self.counts),
            **self.figures(),
            "history": self.history,
        }


def jsonable(value: Any) -> Any:
    """Plain lists and dicts, with None for infinity and NaN, which JSON lacks."""
    if hasattr(value, "to_json"):
        value = value.to_json()
    if isinstance(value, np.ndarray):
        return value.tolist() if np.isfinite(value).all() else jsonable(value.tolist())
    if isinstance(value, dict):
        return {key: jsonable(item) for key, item in value.items()}
    if isinstance(value, list):
        return [jsonable(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
