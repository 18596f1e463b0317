"""`thinwire demo`, and the example files that the manual uses."""

import os
import shlex
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit

import thinwire
from thinwire._utils.errors import StorageError
from thinwire._utils.storage import error_text, make_folder, write_atomically
from thinwire._utils.text import byte_size, csv_text, printable

FILES = ("north.csv", "south.csv", "west.csv")
METHODS = {"auto": "the default", "econtrol-da": "", "eclk": "", "ds-admm": "", "fista": "uncompressed"}
ABOUT = """\
The data: 442 people with diabetes (Efron, Hastie, Johnstone and Tibshirani, 2004), as scikit-learn bundles it, cut
into three nodes. `sick` says whether the disease advanced by more than the median in a year.
The model: logistic regression with l1 = l2 = 0.01 on standardised columns.
"""


def demo(folder: Annotated[Path, Argument(metavar="DIR", help="Where to write the files.")] = Path()) -> None:
    """Write the manual's example files, and fit them."""
    import pyarrow

    from thinwire.cli.progress import live_progress
    from thinwire.cli.running import NOT_CONVERGED
    from thinwire.results.tables import Table

    tables = example_tables()
    try:
        _write(folder, tables)
        print(printable(f"The example files {', '.join(FILES)} are in {folder.absolute()}."))
    except StorageError as error:  # the fits need no files
        print(f"thinwire: warning: {error_text(error)}; for the example files, run thinwire demo DIR", file=sys.stderr)
    print(ABOUT)
    model: dict[str, Any] = {"target": "sick", "loss": "logistic", "l1": 0.01, "l2": 0.01, "standardize": True}
    with live_progress():
        nodes = list(map(pyarrow.table, tables))
        results = [thinwire.fit(nodes, method=method, engine="local", **model) for method in METHODS]
    header, rows = ("method", "", "objective", "proven within", "rounds", "bytes per link"), []
    for result in results:
        figures = f"{result.objective:.7f}", f"{result.gap:.0e}", f"{result.rounds:,}", byte_size(result.bytes_per_link)
        rows.append((result.method, METHODS[result.method], *figures))
    saving, sooner = results[-1].bytes_per_link / results[0].bytes_per_link, results[-1].rounds / results[0].rounds
    print(Table(header, rows, left=2), end="\n\n")
    print(f"Beside FISTA, the default sends {saving:.0f} times fewer bytes in {sooner:.0f} times fewer rounds.")
    files = shlex.join(str(folder / name) for name in FILES)
    print(printable(f"Next: thinwire fit {files} --target sick --loss logistic --inference"))
    if not all(result.converged for result in results):
        raise Exit(NOT_CONVERGED)


def example_tables() -> list[dict[str, list[Any]]]:
    """The columns of each of `FILES`. `build` is the body mass index in its usual bands, which start at 25 and 30."""
    import numpy as np
    from sklearn.datasets import load_diabetes

    X, progression = load_diabetes(return_X_y=True, scaled=False)
    age, _, bmi, pressure, cholesterol, _, hdl, _, _, glucose = X.T
    numbers = {"age": age, "pressure": pressure, "cholesterol": cholesterol, "hdl": hdl, "glucose": glucose}
    columns = {name: values.round().astype(int) for name, values in numbers.items()}
    columns["build"] = np.array(["normal", "overweight", "obese"])[np.digitize(bmi, [25, 30])]
    columns["sick"] = np.where(progression > np.median(progression), "yes", "no")
    parts = np.array_split(np.arange(len(X)), len(FILES))
    return [{name: values[rows].tolist() for name, values in columns.items()} for rows in parts]


def _write(folder: Path, tables: list[dict[str, list[Any]]]) -> None:
    """Write nothing if one name is taken: the manual's commands would mix the user's rows with these."""
    texts = (csv_text([list(table), *zip(*table.values(), strict=True)]).encode() for table in tables)
    files = dict(zip((folder / name for name in FILES), texts, strict=True))
    for path, text in list(files.items()):
        if os.path.lexists(path):
            is_alike = os.path.isfile(path) and os.access(path, os.R_OK) and path.stat().st_size == len(text)
            if not (is_alike and path.read_bytes() == files.pop(path)):
                raise StorageError(f"{path} holds something else, and is left as it is")
    for path, text in files.items():
        write_atomically(make_folder(folder) / path.name, text)
