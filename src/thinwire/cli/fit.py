"""`thinwire fit` and `thinwire path`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from thinwire.cli.options import AsJson, Files, with_options
from thinwire.settings import PathSettings, Settings
from thinwire.settings.catalogue import FOR_FIT, FOR_PATH

OWN = ("engine", "checkpoint", "out")
Plot = Annotated[Path | None, Option(metavar="FILE.png", help="Draw the coefficient path and the validation curve.")]


@with_options(FOR_FIT, *OWN)
def fit(files: Files, as_json: AsJson = False, **keywords: Any) -> None:
    """Fit a model. Under mpiexec, each rank reads only its own files."""
    from thinwire.cli.running import conclude, working
    from thinwire.runtime.job import open_job

    engine, checkpoint, out = map(keywords.pop, OWN)
    with working(engine, files, out) as (backend, callback):
        settings = Settings(**keywords)
        with open_job(files, settings, backend, checkpoint, interruptible=True) as job:
            result = job.fit(callback)
    conclude(result, out, as_json)


@with_options(FOR_PATH, *OWN)
def path(files: Files, plot: Plot = None, as_json: AsJson = False, **keywords: Any) -> None:
    """Fit at many strengths of the penalty, and choose one.

    With --cv, it is chosen by cross-validation. Otherwise it is the weakest.
    """
    from thinwire.cli.running import conclude, working
    from thinwire.runtime.job import open_job
    from thinwire.selection import fit_path, images

    engine, checkpoint, out = map(keywords.pop, OWN)
    with working(engine, files, out, plot) as (backend, callback):
        settings, plan = PathSettings.split(keywords)
        if plot and backend.rank == 0:
            images.image_format(plot)
        with open_job(files, settings, backend, checkpoint, interruptible=True) as job:
            result = fit_path(job, plan, callback)
    try:
        conclude(result, out, as_json)
    finally:
        if plot:
            result.plot(plot)
