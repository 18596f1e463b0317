"""`thinwire compare`."""

import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from thinwire.cli.options import Engine, Files, with_settings


@with_settings("method", "metrics", "inference", "robust", "confidence", "weight_kind")
def compare(
    files: Files,
    keywords: dict[str, Any],
    methods: Annotated[list[str], Option(metavar="NAME[@COMPRESSOR],...", help="The methods to compare.")],
    out: Annotated[Path, Option(metavar="DIR", help="The folder for the CSV files and the plots.")],
    compressors: Annotated[
        list[str] | None, Option(metavar="SPEC,...", help="Run each method that takes a compressor with each.")
    ] = None,
    tune: Annotated[int, Option(metavar="TRIALS", help="First try this many step sizes for each method.")] = 0,
    seeds: Annotated[int, Option(help="Repeat each run with this many seeds.")] = 1,
    latency: Annotated[float, Option(metavar="MS", help="The modelled network's round trip.")] = 20.0,
    bandwidth: Annotated[float, Option(metavar="MBIT/S", help="The modelled network's bandwidth.")] = 10.0,
    engine: Engine = "auto",
) -> None:
    """Compare methods on your data: error against rounds, bytes and time. A run has 20,000 rounds by default."""
    from thinwire._utils.errors import require
    from thinwire._utils.storage import make_folder
    from thinwire._utils.text import comma_separated, printable
    from thinwire.cli.report import table
    from thinwire.data import check_outputs
    from thinwire.experiments import comparison
    from thinwire.network import mpi
    from thinwire.runtime.backends import process

    def announce(label: str) -> None:
        if speaks:
            print(f"running: {printable(label)}", file=sys.stderr, flush=True)

    with process(engine) as under_mpi:
        speaks = mpi.place(under_mpi).rank == 0
        if speaks:
            require("matplotlib", "plot")
            make_folder(out)
            check_outputs(files, *(out / name for name in comparison.FILES))
        del keywords["method"]
        keywords |= {"seeds": seeds, "tune": tune, "latency_ms": latency, "bandwidth_mbit": bandwidth}
        names, codecs = comma_separated(*methods), comma_separated(*compressors or ())
        result = comparison.compare(files, names, codecs, engine=engine, announce=announce, **keywords)
    if speaks:
        try:
            print(table(result.table(), left=2), "", *map(printable, result.notes()), sep="\n")
        finally:
            result.save(out)
        print(f"The CSV files and plots are in {printable(str(out))}.")
