"""`thinwire predict`, `export` and `evaluate`, which use a saved model."""

import json
import sys
from contextlib import ExitStack
from typing import Annotated, Any

from typer import Argument, Option

import thinwire
from thinwire._utils.errors import InputError
from thinwire._utils.text import comma_separated, csv_text
from thinwire.cli.options import AsJson, Files, SavedModel, Site, with_options
from thinwire.settings.catalogue import FOR_READING


@with_options(FOR_READING)
def predict(
    model: SavedModel,
    data: Annotated[list[str], Argument(metavar="DATA", help="Files, folders or URLs with the model's columns.")],
    keep: Annotated[list[str] | None, Option(metavar="NAME,...", help="Columns to copy, such as an ID.")] = None,
    out: Annotated[str | None, Option(metavar="FILE", help="Write a .parquet, .csv or .tsv file, or URL.")] = None,
    probabilities: Annotated[bool, Option("--probabilities", help="Give each class's probability.")] = False,
    site: Site = None,
    **reading: Any,
) -> None:
    """Predict for each row of some files, of any size."""
    from thinwire.cli.progress import live_progress
    from thinwire.data import check_outputs
    from thinwire.results.predictions import predicting

    kept = comma_separated(*keep or ())
    with ExitStack() as stack:
        with live_progress():
            fitted = thinwire.Model.load(model)
            if out is not None:
                check_outputs([model], out)
                fitted.write_predictions(data, out, kept, probabilities, site, **reading)
                return
            found = stack.enter_context(predicting(fitted, data, kept, probabilities, site, reading))
        if kept or probabilities:
            print(csv_text([found.schema.names if kept else fitted.schema.classes or ()]), end="")
        for piece in found.pieces():
            columns = piece.columns[1:] if probabilities and not kept else piece.columns
            print(csv_text(zip(*(column.to_pylist() for column in columns), strict=True)), end="")


def export(
    model: SavedModel,
    output: Annotated[str, Option(metavar="NAME", help="prediction, probability or score.")] = "prediction",
    label: Annotated[str | None, Option(help="The class whose probability or score is wanted.")] = None,
    site: Site = None,
) -> None:
    """Print a saved model as an expression of SQL."""
    expression = thinwire.Model.load(model).to_sql(output, label, site)
    if sys.stdout.isatty() and not expression.isprintable():
        raise InputError("a name or a level has control characters, so send the expression to a file")
    print(expression)


@with_options(FOR_READING, "engine")
def evaluate(model: SavedModel, files: Files, site: Site = None, as_json: AsJson = False, **keywords: Any) -> None:
    """Measure a saved model on each file's rows, and on all."""
    from thinwire.cli.running import working
    from thinwire.results.result import jsonable

    with working(keywords.pop("engine")) as (backend, _):
        metrics = thinwire.evaluate(model, files, site=site, engine=backend, **keywords)
    print(json.dumps(jsonable(metrics)) if as_json else metrics)
