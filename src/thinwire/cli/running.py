"""What surrounds a command's work, and what it prints and writes when a fit ends."""

import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from typer import Exit

from thinwire._utils.storage import AnyPath
from thinwire.cli.progress import live_progress
from thinwire.data import check_outputs
from thinwire.methods.driver import Callback
from thinwire.results.result import Result
from thinwire.runtime.backends import Backend, process

NOT_CONVERGED = 3


@contextmanager
def working(
    engine: str, files: Sequence[str] = (), *outputs: AnyPath | None
) -> Iterator[tuple[Backend, Callback | None]]:
    """All processes do the work inside. The first alone checks the `outputs`, shows progress, and goes on after it."""
    with process(engine) as backend, live_progress(backend.rank == 0) as callback:
        if backend.rank == 0:
            check_outputs(files, *outputs)
        yield backend, callback
    if backend.rank:
        raise Exit


def conclude(result: Result, out: AnyPath | None, as_json: bool) -> None:
    """Save and print the result, and end with status 3 if it did not converge."""
    try:
        if out is not None:
            result.save(out)
    finally:  # the work is not lost with a file that cannot be written
        print(json.dumps(result.to_json(), allow_nan=False) if as_json else result)
    if not result.converged:
        print(f"thinwire: warning: {result.shortfall}", file=sys.stderr)
        raise Exit(NOT_CONVERGED)
