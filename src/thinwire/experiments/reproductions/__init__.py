"""Each paper's experiments, as plots and a table of claim against measurement."""

from collections.abc import Callable
from pathlib import Path

from thinwire._utils.errors import InputError, require
from thinwire._utils.storage import check_writable, make_folder
from thinwire.experiments.output import write_csv
from thinwire.experiments.reproductions import ds_admm, eclk, econtrol_da
from thinwire.experiments.reproductions.rerun import Rerun
from thinwire.runtime.backends import process

PAPERS = {"econtrol-da": econtrol_da.PARTS, "eclk": eclk.PARTS, "ds-admm": ds_admm.PARTS}


def reproduce(
    paper: str, out: Path, data: Path | None = None, quick: bool = False, announce: Callable[[str], None] = print
) -> Rerun:
    """Run the parts whose data is at hand, in this process, and write their plots and tables to `out`."""
    if paper.lower() not in PAPERS:
        raise InputError(f"unknown paper {paper!r}: use {', '.join(PAPERS)}")
    if data is not None and not data.is_dir():
        raise InputError(f"{data} is not a folder")
    require("matplotlib", "plot")
    rerun = Rerun(paper.lower(), out, data, quick, announce)
    make_folder(out)
    check_writable(rerun.path("claims.csv"))
    with process("local"):
        for part in PAPERS[rerun.paper]:
            part(rerun)
    mark = " (quick run: not settled)" * quick
    rows = [(claim.text, claim.measured, claim.verdict + mark) for claim in rerun.claims]
    write_csv(rerun.path("claims.csv"), [("claim", "measured", "reproduced"), *rows])
    return rerun
