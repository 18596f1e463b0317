"""`thinwire certs`, `thinwire serve`, `thinwire join` and `thinwire check`."""

import os
import sys
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

import thinwire
from thinwire._utils.errors import InputError
from thinwire._utils.text import printable
from thinwire.cli.options import AsJson, with_options
from thinwire.cli.study import Report
from thinwire.settings.catalogue import FOR_JOIN, FOR_SERVE

Certs = Annotated[Path, Option(metavar="DIR", help="This process's folder of ca.pem, cert.pem and key.pem.")]
Exchange = Annotated[Path | None, Option(metavar="DIR", help="Exchange files in this folder, and open no connection.")]
Step = Annotated[
    bool, Option("--step", help="With --exchange and --checkpoint: do what can be done now; exit with 4 to wait.")
]
Columns = Annotated[str | None, Option(metavar="NAME,...", help="Refuse any job that uses another column.")]


def certs(
    folder: Annotated[Path, Argument(metavar="DIR", help="Gets a folder for the coordinator and one for each site.")],
    host: Annotated[
        str, Option(metavar="NAME,...", help="The coordinator's name or address, as sites will dial it.")
    ] = "",
    sites: Annotated[str, Option(metavar="NAME,...", help="The names of the sites whose keys are made here.")] = "",
    sign: Annotated[
        list[Path] | None, Option(metavar="FILE", help="A site's signing request; repeat for each.")
    ] = None,
    request: Annotated[
        str | None, Option(metavar="NAME", help="At a site: only make its own key, and a signing request, in DIR.")
    ] = None,
    days: Annotated[int, Option(help="How long the certificates last.")] = 365,
) -> None:
    """Make certificates for a coordinator and its sites.

    With --request, a site makes its own key, and a request for its certificate.
    """
    from thinwire.sites import make_certificates, request_certificate

    if request is not None:
        if host or sites or sign:
            raise InputError("--request makes one site's key, so it goes without --host, --sites and --sign")
        fingerprint = request_certificate(folder, request)
        print(printable(f"Send {folder / 'request.pem'} to whoever makes the certificates; key.pem stays here."))
        print(
            f"Put the ca.pem and cert.pem that come back beside it. Other sites can know it as {request}={fingerprint}"
        )
        return
    for path in make_certificates(folder, host, sites, days, sign or ()).values():
        print(printable(str(path)))
    print("Give each folder to its owner alone, over a channel that you trust: key.pem is its proof of identity.")


@with_options(FOR_SERVE, "checkpoint", "timeout", "out")
def serve(
    sites: Annotated[str, Option(metavar="COUNT|NAME,...", help="How many sites take part, or which.")],
    certs: Certs,
    file: Annotated[str | None, Argument(metavar="FILE", help="The coordinator's own rows, if any.")] = None,
    listen: Annotated[
        str | None, Option(metavar="HOST:PORT", help="Where to wait; 0.0.0.0:PORT is every interface.")
    ] = None,
    exchange: Exchange = None,
    step: Step = False,
    plan: Annotated[Path | None, Option(metavar="PLAN.toml", help="Run this study, in place of one model.")] = None,
    report: Report = None,
    path: Annotated[bool, Option("--path", help="Fit a path, as any of its options, such as --cv, implies.")] = False,
    as_json: AsJson = False,
    **keywords: Any,
) -> None:
    """Coordinate a fit, a path or a study at sites."""
    keywords |= {"listen": listen, "exchange": exchange, "step": step, "plan": plan, "report": report, "path": path}
    _take_part(thinwire.serve, as_json, file, sites=sites, certs=certs, **keywords)


@with_options(FOR_JOIN, "checkpoint", "timeout", "out", "log")
def join(
    where: Annotated[
        list[str],
        Argument(metavar="[HOST:PORT] FILE", help="The coordinator, unless --exchange; and the rows, which stay here."),
    ],
    certs: Certs,
    exchange: Exchange = None,
    step: Step = False,
    review: Annotated[bool, Option("--review", help="With --step: stop to let you read each upload first.")] = False,
    plan: Annotated[Path | None, Option(metavar="PLAN.toml", help="Run this study, and refuse any other job.")] = None,
    allow_columns: Columns = None,
    allow_unmasked: Annotated[
        bool, Option("--allow-unmasked", help="Take part even if the coordinator can read this site's own sums.")
    ] = False,
    sites: Annotated[
        str | None, Option(metavar="NAME[=FINGERPRINT],...", help="Take part only with exactly these other sites.")
    ] = None,
    yes: Annotated[
        bool, Option("--yes", help="Do not ask before taking part. Off a terminal, nobody is asked.")
    ] = False,
    report: Report = None,
    as_json: AsJson = False,
    **keywords: Any,
) -> None:
    """Take part in a coordinator's fit or study as a site."""
    if len(where) != 2 - (exchange is not None):
        raise InputError("join takes the coordinator's HOST:PORT and one FILE; or, with --exchange, the FILE alone")
    keywords |= {"exchange": exchange, "step": step, "review": review, "plan": plan, "report": report, "sites": sites}
    keywords |= {"allow_columns": allow_columns, "allow_unmasked": allow_unmasked}
    keywords["approve"] = _ask if not (yes or plan) and _has_terminal() else None
    _take_part(thinwire.join, as_json, None if exchange else where[0], where[-1], certs=certs, **keywords)


@with_options(FOR_JOIN)
def check(
    file: Annotated[str, Argument(metavar="FILE", help="This site's rows.")],
    plan: Annotated[Path, Option(metavar="PLAN.toml", help="The study.")],
    allow_columns: Columns = None,
    log: Annotated[Path | None, Option(metavar="FILE", help="The site's log, for the jobs it approved before.")] = None,
    **keywords: Any,
) -> None:
    """Show what a plan would take from a site's file.

    It also says what the site would decline. Nothing is sent.
    """
    from thinwire.sites import check_plan

    print(review := check_plan(plan, file, allow_columns=allow_columns, log=log, **keywords))
    if review.declined:
        raise Exit(InputError.status)


def _has_terminal() -> bool:
    """A command in the background of a shell cannot ask: reading would stop it."""
    if not (sys.stdin and sys.stdin.isatty()):
        return False
    try:
        return os.tcgetpgrp(sys.stdin.fileno()) == os.getpgrp()
    except (OSError, AttributeError):  # it is no controlling terminal, or the system has no process groups
        return True


def _ask(description: str) -> bool:
    """The description has been shown as notices."""
    print("Take part in this job? [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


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
