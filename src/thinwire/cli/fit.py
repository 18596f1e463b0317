"""`thinwire fit`."""

from typing import Any

from thinwire.cli.options import AsJson, Checkpoint, Engine, Files, Out, with_settings


@with_settings()
def fit(
    files: Files,
    keywords: dict[str, Any],
    engine: Engine = "auto",
    checkpoint: Checkpoint = None,
    out: Out = None,
    as_json: AsJson = False,
) -> None:
    """Fit a model. Under mpiexec, each rank reads only its own files."""
    from thinwire.cli.progress import live_progress
    from thinwire.cli.report import conclude
    from thinwire.data import check_outputs
    from thinwire.network import mpi
    from thinwire.runtime.backends import process
    from thinwire.runtime.job import open_job
    from thinwire.settings import Settings

    with process(engine) as under_mpi:
        speaks = mpi.place(under_mpi).rank == 0
        settings = Settings(**keywords)
        if speaks:
            check_outputs(files, out)
        with (
            live_progress(speaks) as callback,
            open_job(files, settings, engine, checkpoint, interruptible=True) as job,
        ):
            result = job.fit(callback)
    if speaks:
        conclude(result, out, as_json)
