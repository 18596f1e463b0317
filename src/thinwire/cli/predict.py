"""`thinwire predict` and `thinwire evaluate`, which use a saved model."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import thinwire
from thinwire._utils.text import csv_text
from thinwire.cli.options import AsJson, Files, SavedModel, Site, with_options
from thinwire.settings.catalogue import FOR_READING


@with_options(FOR_READING)
def predict(
    model: SavedModel,
    file: Annotated[Path, Argument(metavar="FILE", help="Rows with the model's columns.")],
    probabilities: Annotated[bool, Option("--probabilities", help="Print CSV with each class's probability.")] = False,
    site: Site = None,
    **reading: Any,
) -> None:
    """Print one prediction for each row of a file."""
    from thinwire.cli.progress import live_progress

    with live_progress():
        fitted = thinwire.Model.load(model)
        if probabilities:
            rows: list[Any] = [fitted.schema.classes, *fitted.predict_proba(file, site=site, **reading).tolist()]
        else:
            rows = [[outcome] for outcome in fitted.predict(file, site=site, **reading).tolist()]
    print(csv_text(rows), end="")


@with_options(FOR_READING, "engine")
def evaluate(model: SavedModel, files: Files, site: Site = None, as_json: AsJson = False, **keywords: Any) -> None:
    """Measure a saved model on each file's rows, and on all."""
    from thinwire.cli.running import working
    from thinwire.results.result import jsonable

    with working(keywords.pop("engine")) as (backend, _):
        metrics = thinwire.evaluate(model, files, site=site, engine=backend, **keywords)
    print(json.dumps(jsonable(metrics)) if as_json else metrics)
