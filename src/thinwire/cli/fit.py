"""`thinwire fit`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from thinwire.cli.options import AsJson, Files, Out, with_settings

Checkpoint = Annotated[Path | None, Option(metavar="DIR", help="Save the run here; the same command resumes it.")]


@with_settings()
def fit(
    files: Files, keywords: dict[str, Any], checkpoint: Checkpoint = None, out: Out = None, as_json: AsJson = False
) -> None:
    """Fit a model. Under mpiexec, each rank reads only its own files."""
    from thinwire.cli.progress import live_progress
    from thinwire.cli.report import conclude
    from thinwire.job import open_job
    from thinwire.network import mpi
    from thinwire.settings import Settings
    from thinwire.storage import check_writable

    speaks = mpi.is_first_rank()
    with mpi.abort_if_launched():
        settings = Settings(**keywords)
        if out and speaks:
            check_writable(out, files)
    with live_progress(speaks) as callback, open_job(files, settings, checkpoint=checkpoint, interruptible=True) as job:
        result = job.fit(callback)
    if speaks:
        conclude(result, out, as_json)
