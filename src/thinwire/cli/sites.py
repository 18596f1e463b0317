"""`thinwire certs`, `thinwire serve` and `thinwire join`."""

import warnings
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from thinwire.cli.options import AsJson, Checkpoint, Out, path_options, with_reading, with_settings

Certs = Annotated[Path, Option(metavar="DIR", help="This process's folder of ca.pem, cert.pem and key.pem.")]
Timeout = Annotated[
    float | None,
    Option(metavar="SECONDS", help="How long a peer may stay away: 60, but 600 for sites to join at first."),
]


def certs(
    folder: Annotated[Path, Argument(metavar="DIR", help="Gets a folder for the coordinator and one for each site.")],
    host: Annotated[str, Option(metavar="NAME,...", help="The coordinator's name or address, as sites will dial it.")],
    sites: Annotated[str, Option(metavar="NAME,...", help="The sites' names.")],
    days: Annotated[int, Option(help="How long the certificates last.")] = 365,
) -> None:
    """Make the certificates for a coordinator and its sites."""
    from thinwire._utils.text import printable
    from thinwire.sites import make_certificates

    for path in make_certificates(folder, host, sites, days).values():
        print(printable(str(path)))
    print("Give each folder to its owner alone, over a channel that you trust: key.pem is its proof of identity.")


@with_settings("nodes", "split", more=path_options)
def serve(
    keywords: dict[str, Any],
    listen: Annotated[str, Option(metavar="HOST:PORT", help="Where to wait; 0.0.0.0:PORT is every interface.")],
    sites: Annotated[str, Option(metavar="COUNT|NAME,...", help="How many sites take part, or which.")],
    certs: Certs,
    file: Annotated[Path | None, Argument(metavar="[FILE]", help="The coordinator's own rows, if any.")] = None,
    path: Annotated[bool, Option("--path", help="Fit a path, as any of its options, such as --cv, implies.")] = False,
    checkpoint: Checkpoint = None,
    timeout: Timeout = None,
    out: Out = None,
    as_json: AsJson = False,
) -> None:
    """Coordinate a fit, or a path, to the rows of sites that join."""
    from thinwire.sites import serve

    own = {"listen": listen, "sites": sites, "certs": certs, "checkpoint": checkpoint, "timeout": timeout, "out": out}
    unasked = path_options()
    asked = {name: value for name, value in keywords.items() if name not in unasked or value != unasked[name]}
    _take_part(serve, as_json, file, path=path, **own, **asked)


@with_reading
def join(
    reading: dict[str, Any],
    address: Annotated[str, Argument(metavar="HOST:PORT", help="The coordinator.")],
    file: Annotated[Path, Argument(metavar="FILE", help="This site's rows, which stay here.")],
    certs: Certs,
    checkpoint: Checkpoint = None,
    timeout: Timeout = None,
    log: Annotated[Path | None, Option(metavar="FILE", help="Append each message's time, purpose and size.")] = None,
    min_rows: Annotated[int, Option(help="Take part only with this many rows.")] = 10,
    min_batch: Annotated[int, Option(help="The fewest rows behind a sampled gradient, or in a fold.")] = 10,
    min_level_rows: Annotated[
        int, Option(help="The fewest rows that a class or a column may set apart, also in a fold; 1 checks none.")
    ] = 5,
    out: Out = None,
    as_json: AsJson = False,
) -> None:
    """Take part in a coordinator's fit as a site."""
    from thinwire.sites import join

    own = reading | {"min_rows": min_rows, "min_batch": min_batch, "min_level_rows": min_level_rows}
    _take_part(
        join, as_json, address, file, certs=certs, checkpoint=checkpoint, timeout=timeout, out=out, log=log, **own
    )


def _take_part(role: Any, as_json: bool, *arguments: Any, **keywords: Any) -> None:
    from thinwire.cli.progress import live_progress
    from thinwire.cli.report import conclude
    from thinwire.results.result import NotConvergedWarning
    from thinwire.sites import ResultStorageError

    try:
        with live_progress() as callback, warnings.catch_warnings(action="ignore", category=NotConvergedWarning):
            result = role(*arguments, callback=callback, **keywords)
    except ResultStorageError as error:
        with suppress(Exit):  # the file matters more than the status of a fit that did not converge
            conclude(error.result, None, as_json)
        raise
    conclude(result, None, as_json)
