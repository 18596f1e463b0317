"""The checks that the settings ask for at the end of a fit."""

from collections.abc import Sequence
from typing import Any

from thinwire.data import Shard
from thinwire.protocols.run import Run
from thinwire.results.metrics import Scorer, offered
from thinwire.results.model import Model
from thinwire.settings import Settings


def extras(run: Run, shards: Sequence[Shard], model: Model, settings: Settings) -> dict[str, Any]:
    """The `metrics` of a `Result`. Every process must ask, before the final counts."""
    if not settings.metrics:
        return {}
    names = offered(model.loss, run.problem.min_batch > 1)
    return {"metrics": Scorer(run.network, shards, model, names).by_node(model)}
