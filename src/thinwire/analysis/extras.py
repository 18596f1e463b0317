"""The checks that the settings ask for at the end of a fit."""

from typing import TYPE_CHECKING, Any

from thinwire.analysis.inference import infer
from thinwire.analysis.metrics import Scorer, offered
from thinwire.model import Model
from thinwire.protocols.run import Run

if TYPE_CHECKING:
    from thinwire.job import Job


def extras(job: "Job", run: Run, model: Model) -> dict[str, Any]:
    """The `metrics` and `inference` of a `Result`. Every process must ask, before the final counts."""
    found: dict[str, Any] = {}
    if job.settings.metrics:
        scorer = Scorer(job.network, job.shards, model, offered(model.loss, run.problem.min_batch))
        found["metrics"] = scorer.by_node(model)
    if job.settings.inference:
        found["inference"] = infer(run, model, job.settings)
    return found
