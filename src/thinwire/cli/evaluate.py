"""`thinwire evaluate`."""

import json

from thinwire.cli.options import AsJson, Files, SavedModel, Site


def evaluate(model: SavedModel, files: Files, site: Site = None, as_json: AsJson = False) -> None:
    """Measure a saved model on each file's rows, and on all."""
    from thinwire.analysis import api
    from thinwire.cli.progress import live_progress
    from thinwire.cli.report import metrics_table
    from thinwire.network import mpi
    from thinwire.result import jsonable

    speaks = mpi.is_first_rank()
    with live_progress(speaks):
        metrics = api.evaluate(model, files, site=site)
    if speaks:
        print(json.dumps(jsonable(metrics)) if as_json else metrics_table(metrics))
