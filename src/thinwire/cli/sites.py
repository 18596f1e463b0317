"""`thinwire certs`, `thinwire serve` and `thinwire join`."""

import warnings
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

import thinwire
from thinwire._utils.text import printable
from thinwire.cli.options import AsJson, with_options
from thinwire.settings.catalogue import FOR_JOIN, FOR_SERVE

Certs = Annotated[Path, Option(metavar="DIR", help="This process's folder of ca.pem, cert.pem and key.pem.")]


def certs(
    folder: Annotated[Path, Argument(metavar="DIR", help="Gets a folder for the coordinator and one for each site.")],
    host: Annotated[str, Option(metavar="NAME,...", help="The coordinator's name or address, as sites will dial it.")],
    sites: Annotated[str, Option(metavar="NAME,...", help="The sites' names.")],
    days: Annotated[int, Option(help="How long the certificates last.")] = 365,
) -> None:
    """Make the certificates for a coordinator and its sites."""
    for path in thinwire.make_certificates(folder, host, sites, days).values():
        print(printable(str(path)))
    print("Give each folder to its owner alone, over a channel that you trust: key.pem is its proof of identity.")


@with_options(FOR_SERVE, "checkpoint", "timeout", "out")
def serve(
    listen: Annotated[str, Option(metavar="HOST:PORT", help="Where to wait; 0.0.0.0:PORT is every interface.")],
    sites: Annotated[str, Option(metavar="COUNT|NAME,...", help="How many sites take part, or which.")],
    certs: Certs,
    file: Annotated[Path | None, Argument(metavar="[FILE]", help="The coordinator's own rows, if any.")] = None,
    path: Annotated[bool, Option("--path", help="Fit a path, as any of its options, such as --cv, implies.")] = False,
    as_json: AsJson = False,
    **keywords: Any,
) -> None:
    """Coordinate a fit, or a path, to the rows of sites that join."""
    _take_part(thinwire.serve, as_json, file, listen=listen, sites=sites, certs=certs, path=path, **keywords)


@with_options(FOR_JOIN, "checkpoint", "timeout", "out", "log")
def join(
    address: Annotated[str, Argument(metavar="HOST:PORT", help="The coordinator.")],
    file: Annotated[Path, Argument(metavar="FILE", help="This site's rows, which stay here.")],
    certs: Certs,
    as_json: AsJson = False,
    **keywords: Any,
) -> None:
    """Take part in a coordinator's fit as a site."""
    _take_part(thinwire.join, as_json, address, file, certs=certs, **keywords)


def _take_part(role: Any, as_json: bool, *arguments: Any, **keywords: Any) -> None:
    from thinwire.cli.progress import live_progress
    from thinwire.cli.running import conclude
    from thinwire.sites import ResultStorageError

    try:
        with live_progress() as callback, warnings.catch_warnings():
            warnings.simplefilter("ignore", thinwire.NotConvergedWarning)
            result = role(*arguments, callback=callback, **keywords)
    except ResultStorageError as error:
        with suppress(Exit):  # the file matters more than the status of a fit that did not converge
            conclude(error.result, None, as_json)
        raise
    conclude(result, None, as_json)
