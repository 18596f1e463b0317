"""`thinwire evaluate`."""

import json
from typing import Any

from thinwire.cli.options import AsJson, Engine, Files, SavedModel, Site, with_reading


@with_reading
def evaluate(
    model: SavedModel,
    files: Files,
    reading: dict[str, Any],
    site: Site = None,
    engine: Engine = "auto",
    as_json: AsJson = False,
) -> None:
    """Measure a saved model on each file's rows, and on all."""
    from thinwire.api import selection as api
    from thinwire.cli.progress import live_progress
    from thinwire.cli.report import metrics_table
    from thinwire.network import mpi
    from thinwire.results.result import jsonable
    from thinwire.runtime.backends import process

    with process(engine) as under_mpi, live_progress(speaks := mpi.place(under_mpi).rank == 0):
        metrics = api.evaluate(model, files, site=site, engine=engine, **reading)
    if speaks:
        print(json.dumps(jsonable(metrics)) if as_json else metrics_table(metrics))
