"""`thinwire predict`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from thinwire.cli.options import SavedModel, Site, with_reading


@with_reading
def predict(
    model: SavedModel,
    file: Annotated[Path, Argument(metavar="FILE", help="Rows with the model's columns.")],
    reading: dict[str, Any],
    probabilities: Annotated[bool, Option("--probabilities", help="Print CSV with each class's probability.")] = False,
    site: Site = None,
) -> None:
    """Print one prediction for each row of a file."""
    from thinwire._utils.text import csv_text
    from thinwire.cli.progress import live_progress
    from thinwire.results.model import Model

    with live_progress():
        fitted = Model.load(model)
        rows: list[Any]
        if probabilities:
            rows = fitted.predict_proba(file, site=site, **reading).tolist()
            rows.insert(0, fitted.schema.classes)
        else:
            rows = [[outcome] for outcome in fitted.predict(file, site=site, **reading).tolist()]
    print(csv_text(rows), end="")
