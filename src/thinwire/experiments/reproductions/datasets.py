"""Finding the papers' data sets, and generating small ones."""

import gzip
import zlib
from pathlib import Path

import numpy as np

from thinwire._utils.errors import InputError

LIBSVM_SITE = "https://www.csie.ntu.edu.tw/~cjlin/libsvmtools/datasets/binary/"
DEBIAN_FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")


def find_libsvm(folder: Path | None, name: str) -> Path | None:
    endings = [kind + packing for kind in ("", ".svm", ".libsvm", ".txt") for packing in ("", ".gz", ".bz2", ".xz")]
    paths = [folder / (name + ending) for ending in endings] if folder else []
    return next(filter(Path.is_file, paths), None)


def find_fashion_mnist(folder: Path | None) -> Path | None:
    places = [*([folder, folder / "fashion-mnist"] if folder else []), DEBIAN_FASHION_MNIST]
    return next((place for place in places if (place / "train-images-idx3-ubyte.gz").is_file()), None)


def read_fashion_mnist(folder: Path, part: str, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The first images of the "train" or "t10k" part (Xiao, Rasul and Vollgraf) as rows in [0, 1], and their labels."""

    def read(name: str, header: int, width: int) -> np.ndarray:
        path = folder / f"{part}-{name}-ubyte.gz"
        try:
            with gzip.open(path) as file:
                return np.frombuffer(file.read(header + count * width), np.uint8, offset=header).reshape(count, width)
        except (OSError, EOFError, ValueError, zlib.error) as error:
            raise InputError(f"cannot read {count:,} entries from {path}: {error}") from error

    return read("images-idx3", 16, 784) / 255, read("labels-idx1", 8, 1)[:, 0].astype(np.int64)


def sparse_regression(rows: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Standard normal columns, of which a tenth matter, and noisy targets."""
    generator = np.random.default_rng(0)
    X = generator.standard_normal((rows, width))
    return X, X[:, : width // 10].sum(axis=1) + generator.standard_normal(rows)


def binary_features(rows: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Indicator columns from common to rare, like those of the LIBSVM sets, and labels from a logistic model."""
    generator = np.random.default_rng(0)
    X = (generator.random((rows, width)) < np.geomspace(0.6, 0.005, width)).astype(np.float64)
    margins = X @ generator.normal(0, 2, width)
    return X, np.sign(margins - np.median(margins) + generator.logistic(size=rows))
