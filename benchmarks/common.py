"""What the benchmarks share: data, commands, and timing side by side."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from scipy import sparse

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))  # relays, processes and transcriptions
COMMAND, MPIEXEC = [sys.executable, "-m", "thinwire"], Path(sys.executable).with_name("mpiexec")


def best_times(works, repeats=5, turns=2):
    """The shortest time of each callable, over their turns. A pause lets the last one's threads stop spinning."""
    best = [np.inf] * len(works)
    for at in turns * list(range(len(works))):
        time.sleep(0.1)
        turn_ends, runs = time.perf_counter() + 0.1, 0
        while runs <= repeats // 2 or time.perf_counter() < turn_ends:
            runs += 1
            started = time.perf_counter()
            works[at]()
            best[at] = min(best[at], time.perf_counter() - started)
    return best


def least_times(works, repeats=5):
    """The least processor time of each callable, which the machine's load changes little. They take turns."""
    seconds = np.empty((repeats, len(works)))
    for turn, at in np.ndindex(seconds.shape):
        started = time.process_time()
        works[at]()
        seconds[turn, at] = time.process_time() - started
    return seconds.min(axis=0)


def run(*commands, folder=None):
    """Run the commands together, and return what the first prints. Only status 0, and 3 for not converged, pass."""
    with tempfile.TemporaryFile("w+") as errors:
        started = [
            subprocess.Popen(list(map(str, words)), stdout=subprocess.PIPE, stderr=errors, cwd=folder, text=True)
            for words in commands
        ]
        outputs = [process.communicate()[0] for process in started]
        errors.seek(0)
        assert all(process.returncode in (0, 3) for process in started), errors.read()
    return outputs[0]


def print_row(*cells, is_header=False):
    print(f"{chr(10) * is_header}| {' | '.join(cells)} |", flush=True)
    if is_header:
        print("|---" * len(cells) + "|")


def load(folder, name):
    """A LIBSVM file, read by scikit-learn."""
    from sklearn.datasets import load_svmlight_file

    X, y = load_svmlight_file(str(folder / name))
    return sparse.csr_array((X.data, X.indices.astype(np.int32), X.indptr.astype(np.int32)), X.shape), y


def encoded(source, **options):
    """The matrix that thinwire would fit, from a file or a frame."""
    from thinwire.data import DataOptions, from_arrays, prepare, read_file

    options = DataOptions(**options)
    rows = read_file(source, options) if isinstance(source, Path) else from_arrays(source, None, options=options)
    return prepare([rows], options, lambda reports, decide: decide(reports))[0][0].X


def random_sparse(rows, width, per_row, rng):
    """Rows of positive values in columns whose frequencies follow a power law, as words do."""
    edges = np.unique(np.geomspace(1, width + per_row, 4 * per_row).astype(int)) - 1
    edges = np.minimum(
        edges[np.linspace(0, len(edges) - 1, per_row + 1).astype(int)], width - np.arange(per_row, -1, -1)
    )
    indices = np.empty((rows, per_row), np.int32)
    for at in range(per_row):  # one entry in each band of columns, so indices are sorted and distinct
        indices[:, at] = rng.integers(edges[at], edges[at + 1], rows, np.int32)
    values = rng.random(rows * per_row)
    return sparse.csr_array((values, indices.ravel(), per_row * np.arange(rows + 1, dtype=np.int32)), (rows, width))


def shuffled_shards(X, y, nodes=4, seed=0):
    return [(X[part], y[part]) for part in np.array_split(np.random.default_rng(seed).permutation(len(y)), nodes)]


def shuffled_frames(frame, nodes=4, seed=0):
    order = np.random.default_rng(seed).permutation(len(frame))
    return [frame.take(part).reset_index(drop=True) for part in np.array_split(order, nodes)]


def people(rows, columns=4, levels=10, seed=0):
    """A made-up cohort: numbers x0, x1, ..., three text columns, and an outcome for each kind of loss."""
    import pandas as pd

    rng = np.random.default_rng(seed)
    X = (rng.normal(size=(rows, columns)) + rng.normal(size=(rows, 1)) / 2).round(4)
    frame, z = pd.DataFrame(X).add_prefix("x"), X @ rng.normal(size=columns) / (2 * columns**0.5)
    counts = {"arm": 3, "sex": 2, "town": levels}
    words = {name: np.char.add(name, rng.integers(count, size=rows).astype(str)) for name, count in counts.items()}
    event, censored = rng.exponential(1000 / np.exp(z)), rng.uniform(0, 3000, rows)
    days, cost = np.ceil(np.minimum(event, censored)), rng.gamma(2, np.exp(z))
    outcomes = {"days": days, "entry": np.floor(days * rng.random(rows) / 2), "dead": 1 * (event < censored)}
    outcomes |= {"cost": (cost + 0.01).round(2), "visits": rng.poisson(cost)}
    outcomes |= {"share": rng.binomial(5, 1 / (1 + np.exp(-z))) / 5, "id": np.arange(rows)}
    return pd.concat([frame, pd.DataFrame(words | outcomes)], axis=1)
