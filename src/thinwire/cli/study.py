"""`thinwire study`."""

import warnings
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import thinwire
from thinwire.cli.options import AsJson, with_options
from thinwire.settings.catalogue import FOR_READING

Report = Annotated[Path | None, Option(metavar="DIR", help="Write report.html there, with the tables as CSV files.")]
_FILES = "One node each: tables with named columns. With none, the plan is only checked and described."


@with_options(FOR_READING, "engine")
def study(
    plan: Annotated[Path, Argument(metavar="PLAN.toml", help="The study's tables, curves and models.")],
    files: Annotated[list[str] | None, Argument(metavar="FILE", help=_FILES)] = None,
    report: Report = None,
    as_json: AsJson = False,
    **keywords: Any,
) -> None:
    """Run a study's plan on files at hand.

    It runs in one process, or under mpiexec. With sites, use serve --plan.
    """
    from thinwire._utils.errors import InputError
    from thinwire._utils.text import printable
    from thinwire.cli.running import conclude, working
    from thinwire.study.report import check_folder

    with working(keywords.pop("engine"), files or ()) as (backend, callback), warnings.catch_warnings():
        checked = thinwire.Plan.load(plan)
        if not files:
            if report or as_json:
                raise InputError("give the files to run the plan on")
            print(*map(printable, checked.describe()), sep="\n\n")
            return
        if report and backend.rank == 0:
            check_folder(report)
        warnings.simplefilter("ignore", thinwire.NotConvergedWarning)
        result = thinwire.run_study(checked, files, engine=backend, callback=callback, **keywords)
    try:
        if report:
            result.report(report)
    finally:  # the work is not lost with a file that cannot be written
        conclude(result, None, as_json)  # type: ignore[arg-type]
