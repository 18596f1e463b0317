"""`thinwire reproduce`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from thinwire._utils.text import printable


def reproduce(
    paper: Annotated[str, Argument(metavar="econtrol-da|eclk|ds-admm", help="The method whose paper to follow.")],
    out: Annotated[Path, Option(metavar="DIR", help="The folder for the plots and tables.")],
    data: Annotated[Path | None, Option(metavar="DIR", help="The folder of LIBSVM and Fashion-MNIST files.")] = None,
    quick: Annotated[bool, Option("--quick", help="Short runs and loose targets: under a minute.")] = False,
) -> None:
    """Run a paper's experiments again, and test its claims."""
    from thinwire.experiments import reproductions
    from thinwire.network.launcher import launch
    from thinwire.results.tables import Table

    if launch().rank:  # the experiments run in one process
        return
    rerun = reproductions.reproduce(paper, out, data, quick, lambda line: print(printable(line), file=sys.stderr))
    for name, rows in rerun.tables.items():
        print(Table(rows[0], rows[1:], left=2, title=name), end="\n\n")
    for claim in rerun.claims:
        print(f"{claim.verdict:>3}  {claim.text}\n     {claim.measured}")
    for reason in rerun.skipped:
        print(f"skipped: {printable(reason)}")
    if quick:
        print("\nQuick runs are too short to settle a claim; leave out --quick for that.")
    print(f"\nThe plots and tables are in {printable(str(out))}.")
