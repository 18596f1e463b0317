"""The checks that the settings ask for at the end of a fit."""

from collections.abc import Sequence
from typing import Any

from thinwire.assessment.inference import infer
from thinwire.assessment.metrics import Scorer, offered
from thinwire.data import Shard
from thinwire.model import Model
from thinwire.protocols.run import Run
from thinwire.settings import Settings


def extras(run: Run, shards: Sequence[Shard], model: Model, settings: Settings) -> dict[str, Any]:
    """The `metrics` and `inference` of a `Result`. Every process must ask, before the final counts."""
    found: dict[str, Any] = {}
    if settings.metrics:
        names = offered(model.loss, run.problem.min_batch > 1)
        found["metrics"] = Scorer(run.network, shards, model, names).by_node(model)
    if settings.inference:
        found["inference"] = infer(run, model, settings)
    return found
