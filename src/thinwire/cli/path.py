"""`thinwire path`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from thinwire.cli.options import AsJson, Checkpoint, Engine, Files, Out, path_options, with_settings

LEFT_OUT = ("l1", "l2", "group_l1", "l1_ball", "l2_ball", "simplex", "inference", "robust", "confidence", "weight_kind")
Plot = Annotated[Path | None, Option(metavar="FILE.png", help="Draw the coefficient path and the validation curve.")]


@with_settings(*LEFT_OUT, more=path_options)
def path(
    files: Files,
    keywords: dict[str, Any],
    plot: Plot = None,
    engine: Engine = "auto",
    checkpoint: Checkpoint = None,
    out: Out = None,
    as_json: AsJson = False,
) -> None:
    """Fit at many strengths of the penalty, and choose one by cross-validation."""
    from thinwire.cli.progress import live_progress
    from thinwire.cli.report import conclude
    from thinwire.data import check_outputs
    from thinwire.network import mpi
    from thinwire.runtime.backends import process
    from thinwire.runtime.job import open_job
    from thinwire.selection import PathSettings, fit_path
    from thinwire.selection.images import image_format

    with process(engine) as under_mpi:
        speaks = mpi.place(under_mpi).rank == 0
        settings, plan = PathSettings.split(keywords)
        if speaks:
            check_outputs(files, out, plot)
        if speaks and plot:
            image_format(plot)
        with (
            live_progress(speaks) as callback,
            open_job(files, settings, engine, checkpoint, interruptible=True) as job,
        ):
            result = fit_path(job, plan, callback)
    if speaks:
        try:
            conclude(result, out, as_json)
        finally:
            if plot:
                result.plot(plot)
