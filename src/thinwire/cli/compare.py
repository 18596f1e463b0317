"""`thinwire compare`."""

import logging
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option

from thinwire._utils.errors import require
from thinwire._utils.storage import make_folder
from thinwire._utils.text import comma_separated, printable
from thinwire.cli.options import Files, with_options
from thinwire.settings.catalogue import FOR_COMPARE


@with_options(FOR_COMPARE, "engine")
def compare(
    files: Files,
    methods: Annotated[list[str], Option(metavar="NAME[@COMPRESSOR],...", help="The methods to compare.")],
    out: Annotated[Path, Option(metavar="DIR", help="The folder for the CSV files and the plots.")],
    compressors: Annotated[
        list[str] | None, Option(metavar="SPEC,...", help="Run each method that takes a compressor with each.")
    ] = None,
    tune: Annotated[int, Option(metavar="TRIALS", help="First try this many step sizes for each method.")] = 0,
    plain: Annotated[
        bool, Option("--plain", help="Bare update rules: no scaled columns, restarts or adaptive steps.")
    ] = False,
    x_scale: Annotated[Literal["log", "linear"], Option(help="The scale of the plots' horizontal axes.")] = "log",
    seeds: Annotated[int, Option(help="Repeat each run with this many seeds.")] = 1,
    latency: Annotated[float, Option(metavar="MS", help="The modelled network's round trip.")] = 20.0,
    bandwidth: Annotated[float, Option(metavar="MBIT/S", help="The modelled network's bandwidth.")] = 10.0,
    **keywords: Any,
) -> None:
    """Compare methods on your data.

    It plots the error against rounds, bytes and time. A run has 20,000 rounds by default.
    """
    from thinwire.cli.running import working
    from thinwire.data import check_outputs
    from thinwire.experiments import comparison

    with working(keywords["engine"]) as (backend, _):
        if backend.rank == 0:
            require("matplotlib", "plot")
            make_folder(out)
            check_outputs(files, *(out / name for name in comparison.FILES))
        keywords |= {"seeds": seeds, "tune": tune, "plain": plain, "latency_ms": latency, "bandwidth_mbit": bandwidth}
        keywords |= {"engine": backend, "announce": lambda run: logging.getLogger("thinwire").info(f"running: {run}")}
        result = comparison.compare(files, comma_separated(*methods), comma_separated(*compressors or ()), **keywords)
    try:
        print(result)
    finally:
        result.save(out, x_scale)
    print(f"The CSV files and plots are in {printable(str(out))}.")
