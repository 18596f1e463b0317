"""Time each reader beside its peer on generated files: `python benchmarks/readers.py [--scale 10]`.

Prints the best of three runs, from the path to a matrix with its text columns encoded. Needs the `test` extra.
"""

import argparse
import gzip
import shutil
import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from scipy.sparse import random_array
from sklearn.datasets import load_svmlight_file

from thinwire.data import DataOptions, prepare, read_file


def with_thinwire(path, target):
    options = DataOptions(target=target)
    return prepare([read_file(path, options)], options, lambda reports, decide: decide(reports))[0][0].X


def with_pandas(path):
    frame = pd.read_parquet(path) if path.suffix == ".parquet" else pd.read_csv(path)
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


def best_of_three(read):
    seconds = []
    for _ in range(3):
        start = time.perf_counter()
        X = read()
        seconds.append(time.perf_counter() - start)
    return min(seconds), X


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=int, default=1, help="multiplies the number of rows")
    print("| file | thinwire, s | peer | peer, s | ratio |\n|---|---|---|---|---|")
    with TemporaryDirectory() as folder:
        for name, path in cases(Path(folder), parser.parse_args().scale):
            libsvm = name.startswith("LIBSVM")
            ours, X = best_of_three(partial(with_thinwire, path, None if libsvm else "y"))
            theirs, reference = best_of_three(partial(with_scikit_learn if libsvm else with_pandas, path))
            assert X.shape == reference.shape and abs(X - reference).max() < 1e-12
            peer = "scikit-learn" if libsvm else "pandas"
            print(f"| {name} | {ours:.3f} | {peer} | {theirs:.3f} | {ours / theirs:.2f} |", flush=True)


if __name__ == "__main__":
    main()
