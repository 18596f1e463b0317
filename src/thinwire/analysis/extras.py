"""The checks that the settings ask for at the end of a fit."""

from typing import TYPE_CHECKING, Any

import numpy as np

from thinwire.analysis.inference import infer
from thinwire.analysis.metrics import PURPOSE, Scorer, offered
from thinwire.model import Model
from thinwire.protocols.run import Run

if TYPE_CHECKING:
    from thinwire.job import Job


def extras(job: "Job", run: Run, model: Model) -> dict[str, Any]:
    """The `metrics` and `inference` of a `Result`. Every process must ask, before the final counts."""
    found: dict[str, Any] = {}
    if job.settings.metrics:
        own = np.full((len(job.shards), 1), run.problem.min_batch)
        names = offered(model.loss, job.network.all_total(own, PURPOSE, np.maximum)[0] > 1)
        found["metrics"] = Scorer(job.network, job.shards, model, names).by_node(model)
    if job.settings.inference:
        found["inference"] = infer(run, model, job.settings)
    return found
