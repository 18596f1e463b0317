"""Time each reader beside its peer, and measure peak memory: `python benchmarks/readers.py [--scale 10] [--memory]`.

Times are the least processor time of five runs on generated files, from the path to a matrix with its text columns
encoded. Memory is the peak of a process that reads and encodes 300,000 rows, less that for 2,000 rows. Needs the `test`
extra, and Linux for the memory.
"""

import argparse
import gzip
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import pyarrow as pa
import pyreadstat
from common import encoded, least_times, print_row
from pyarrow.csv import write_csv
from pyarrow.parquet import write_table
from scipy.sparse import random_array
from sklearn.datasets import load_svmlight_file

PANDAS = {".parquet": pd.read_parquet, ".feather": pd.read_feather, ".dta": pd.read_stata, ".sav": pd.read_spss}
PANDAS |= {".xpt": pd.read_sas, ".xlsx": partial(pd.read_excel, engine="calamine")}
WRITERS = {
    "Feather": (".feather", pd.DataFrame.to_feather),
    "Stata": (".dta", partial(pd.DataFrame.to_stata, write_index=False)),
    "SPSS": (".sav", pyreadstat.write_sav),
    "SAS transport": (".xpt", partial(pyreadstat.write_xport, file_format_version=5)),
    "Excel": (".xlsx", lambda frame, path: frame[:10_000].to_excel(path, index=False)),
}


def with_pandas(path):
    frame = PANDAS.get(path.suffix, pd.read_csv)(path)
    return np.ascontiguousarray(pd.get_dummies(frame.drop(columns="y")).to_numpy(float))


def with_scikit_learn(path):
    return load_svmlight_file(str(path))[0]


def write_libsvm(path, X, digits):
    with open(path, "w") as file:
        for start, stop in zip(X.indptr[:-1], X.indptr[1:], strict=True):
            pairs = zip(X.indices[start:stop].tolist(), X.data[start:stop].tolist(), strict=True)
            print(1, *(f"{index + 1}:{value:.{digits}g}" for index, value in pairs), file=file)
    return path


def compressed(path):
    with open(path, "rb") as plain, gzip.open(f"{path}.gz", "wb", compresslevel=1) as packed:
        shutil.copyfileobj(plain, packed)
    return Path(f"{path}.gz")


def cases(folder, scale):
    rng = np.random.default_rng(0)
    X = random_array((40_000 * scale, 100_000), density=5e-4, format="csr", rng=rng)
    short = write_libsvm(folder / "short.svm", X, 6)
    yield "LIBSVM, 6 digits", short
    yield "LIBSVM, 6 digits, gzip", compressed(short)
    yield "LIBSVM, 17 digits", write_libsvm(folder / "long.svm", X, 17)

    def numbers(rows, columns):
        return pd.DataFrame(rng.normal(size=(rows, columns)).round(5)).add_prefix("c").rename(columns={"c0": "y"})

    tall = numbers(50_000 * scale, 40)
    words = {f"t{at}": rng.choice(["north", "south", "east", "west"], len(tall)) for at in range(5)}
    mixed = tall.iloc[:, :15].assign(**words)
    tables = {"300 rows": mixed[:300], "numbers": tall, "with text": mixed, "2,000 columns": numbers(200 * scale, 2000)}
    for name, frame in tables.items():
        frame.to_csv(folder / "table.csv", index=False)
        yield f"CSV, {name}", folder / "table.csv"
        if frame is tall:
            yield f"CSV, {name}, gzip", compressed(folder / "table.csv")
        frame.to_parquet(folder / "table.parquet")
        yield f"Parquet, {name}", folder / "table.parquet"
        for kind, (suffix, write) in WRITERS.items() if name in ("300 rows", "with text") else ():
            write(frame, folder / f"table{suffix}")
            yield f"{kind}, {name}", folder / f"table{suffix}"


def speed(folder, scale):
    print_row("file", "thinwire, ms", "peer", "ratio", is_header=True)
    for name, path in cases(folder, scale):
        libsvm = name.startswith("LIBSVM")
        own = partial(encoded, path, target=None if libsvm else "y")
        other = partial(with_scikit_learn if libsvm else with_pandas, path)
        X, reference = own(), other()
        assert X.shape == reference.shape and abs(X - reference).max() < 1e-12
        ours, theirs = least_times([own, other])
        print_row(name, f"{1000 * ours:.0f}", "scikit-learn" if libsvm else "pandas", f"{ours / theirs:.2f}")


PEAK = """
import re, sys
from thinwire.runtime.job import open_job
from thinwire.settings import Settings

with open_job(sys.argv[1], Settings(target="y", l2=1.0, nodes=int(sys.argv[2]) or None, missing=sys.argv[3])) as job:
    size = sum(s.X.data.nbytes + s.X.indices.nbytes if hasattr(s.X, "indices") else s.X.nbytes for s in job.shards)
print(size, 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]))
"""
SHAPES = [(100, 0, 0), (96, 1, 4), (60, 10, 4), (40, 20, 50), (0, 40, 50)]  # numbers, text columns, their levels
WAYS = {  # the suffix, the number of files, of nodes to split them over, and what to do with missing cells
    "one CSV": ("csv", 1, 0, "error"),
    "`--nodes 4`": ("csv", 1, 4, "error"),
    "`--missing drop`": ("csv", 1, 0, "drop"),
    "one Parquet": ("parquet", 1, 0, "error"),
    "four, `--nodes 2`": ("parquet", 4, 2, "mean"),
}


def peak(folder, table, suffix, files, nodes, missing):
    """The bytes of the encoded matrix, and of the process at its largest."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    if missing != "error":
        table = table.set_column(1, table.column_names[1], pa.array([None, *table[1].to_pylist()[1:]]))
    for at in range(files):
        part = table.slice(at * len(table) // files, len(table) // files)
        (write_csv if suffix == "csv" else write_table)(part, folder / f"{at}.{suffix}")
    output = subprocess.check_output([sys.executable, "-c", PEAK, folder, str(nodes), missing])
    return np.array(output.split(), float)


def memory(folder):
    print("| numbers + text x levels | matrix, MB |", " | ".join(WAYS), "|\n" + "|---" * (2 + len(WAYS)) + "|")
    rng, rows = np.random.default_rng(0), 300_000
    for numbers, texts, levels in SHAPES:
        columns = {f"c{at}" if at else "y": rng.normal(size=rows).round(3) for at in range(numbers + 1)}
        words = np.char.add("level ", np.arange(levels).astype(str))
        table = pa.table(columns | {f"t{at}": rng.choice(words, rows) for at in range(texts)})
        found = [peak(folder, table, *way) - peak(folder, table[:2000], *way) for way in WAYS.values()]
        ratios = " | ".join(f"{used / size:.2f}" for size, used in found)
        print(f"| {numbers} + {texts} x {levels} | {found[0][0] / 1e6:.0f} | {ratios} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=int, default=1, help="multiplies the number of rows that are timed")
    parser.add_argument("--memory", action="store_true", help="measure memory, not time")
    options = parser.parse_args()
    with TemporaryDirectory() as folder:
        memory(Path(folder) / "rows") if options.memory else speed(Path(folder), options.scale)


if __name__ == "__main__":
    main()
