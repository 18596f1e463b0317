"""The `thinwire` command. Each command imports its machinery when it runs, so that help is instant."""

import atexit
import gc
import sys

import typer

from thinwire._utils.errors import ThinwireError
from thinwire._utils.storage import error_text, explained
from thinwire.cli import compare, demo, fit, options, predict, reproduce, sites, streams, study

COMMANDS = (
    demo.demo,
    fit.fit,
    fit.path,
    predict.predict,
    predict.evaluate,
    predict.export,
    study.study,
    sites.certs,
    sites.serve,
    sites.join,
    sites.check,
    compare.compare,
    reproduce.reproduce,
)
app = typer.Typer(
    help="Fit regularised convex models to data split over machines, to a certified optimum, in few bytes.",
    epilog="Exit status: 0 converged, 1 a node or link failed, 2 bad input, 3 not converged, 4 waiting for files.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in COMMANDS:
    app.command(cls=options.Command)(command)


def main() -> None:
    # Imports make many objects and little garbage: searching them, also at exit, took a quarter of a small fit.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    sys.stdout, sys.stderr = streams.output(), streams.diagnostics()
    try:
        try:
            app()
        finally:
            sys.stdout.flush()
    except Exception as raised:
        if not isinstance(error := explained(raised), ThinwireError):
            raise
        print(f"thinwire: {error_text(error)}", file=sys.stderr)
        sys.exit(error.status)
