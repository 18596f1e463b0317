"""Each loss, penalty, method and reader through each interface that offers it, on a small and a large generated set.

python benchmarks/interfaces.py [--seed S] [--scale F] [--only WORD...] [--data FOLDER]

One factor at a time departs from the lasso, fitted by `auto` to four LIBSVM files. `--only large loss` keeps the rows
whose size, factor and name have all of these words. With a folder of LIBSVM files, whole commands also run on its a9a,
a1a and mushrooms. Needs the `bench`, `mpi` and `sites` extras.
"""

import argparse
import gzip
import json
import sys
import tempfile
import time
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np
import peer_script
import pyarrow as pa
from common import COMMAND, MPIEXEC, best_times, print_row, random_sparse, run
from loopback import HOST, free_port
from models import settings_for, target
from pyarrow import csv, parquet
from single_machine import race
from sklearn.datasets import dump_svmlight_file

import thinwire
from thinwire.methods import METHODS

SCRIPT = [sys.executable, peer_script.__file__]
SITES = ["a", "b", "c"]
NODES = 1 + len(SITES)
MAX_ROUNDS = 1500  # some baselines stall by design
PATIENCE = 1.5  # seconds after which a peer's tuning stops
SIZES = {"small": (3000, 50, 8), "large": (80_000, 150, 20)}  # typical rows, columns and entries in a row
SUFFIXES = {"LIBSVM": ".svm", "gzip": ".svm.gz", "CSV": ".csv", "Parquet": ".parquet"}
LEGEND = f"""Cells are thinwire's time over the baseline's. * did not converge in {MAX_ROUNDS:,} rounds; - not offered.

The baseline is the fastest single-machine solver that reaches 1e-6, or the lasso's where none does in {PATIENCE} s.
Where thinwire reads files, scikit-learn's or pandas' loading is added. For processes that is a whole script, with its
start and imports; the solver's own imports and compiling are not charged. MPI has 2 ranks, and sites {NODES} processes.
"""
REAL_COMMANDS = [
    "a9a.svm.gz --loss logistic --l1 1e-3 --nodes 4",
    "mushrooms.svm.gz --loss logistic --l1 1e-3 --l2 1e-3 --nodes 20 --method eclk --compressor topk:0.1",
    "a9a.svm.gz --loss logistic --l1 1e-3 --l2 1e-3 --nodes 8 --method econtrol-da --compressor topk:0.1 --tol 1e-4",
    "a9a.svm.gz --loss squared --l1 1e-3 --nodes 30 --topology random:0.5 --method ds-admm --tol 1e-5",
    "a1a.svm.gz --loss hinge --l2 1e-2 --nodes 30 --topology random:0.5 --method ds-admm --tol 1e-5",
]


@dataclass(frozen=True)
class Case:
    loss: str = "squared"
    penalty: str = "l1"
    method: str = "auto"
    reader: str = "LIBSVM"

    @property
    def is_table(self):
        return self.reader in ("CSV", "Parquet")


FACTORS = {
    "loss": {  # with l2 where l1 has no estimator or no quick peer
        **{loss: Case(loss) for loss in ("squared", "logistic", "huber", "quantile")},
        **{f"{loss}, l2": Case(loss, "l2") for loss in ("poisson", "multinomial", "hinge", "squared-hinge")},
    },
    "penalty": {
        name: Case(penalty=name) for name in ("l2", "elastic", "nonnegative", "groups", "l1_ball", "l2_ball", "simplex")
    },
    "method": {name: Case(method=name) for name in METHODS if name != "auto"},
    "reader": {name: Case(reader=name) for name in SUFFIXES},
}


class Data:
    """Sparse rows, which tables hold densely, and what the cases on them share."""

    def __init__(self, size, scale, seed, folder):
        rng = np.random.default_rng(seed)
        rows, width, per_row = (int(typical * rng.uniform(0.8, 1.25)) for typical in SIZES[size])
        self.X = random_sparse(max(400, int(rows * scale)), width, per_row, rng)
        self.X.data = (self.X.data + 0.01).round(4)
        self.title, self.stem, self.seed = f"{size}, {self.X.shape[0]:,} x {width}", folder / size, seed
        self.parts = np.array_split(np.arange(self.X.shape[0]), NODES)
        self.problem, self.files, self.peer, self.loading = map(
            cache, (self._problem, self._files, self._peer, self._loading)
        )

    def _problem(self, loss, penalty):
        y = target(self.X, loss, np.random.default_rng(self.seed))
        return y, settings_for(self.X, y, loss, penalty)

    def _files(self, loss, reader):
        y, paths = self.problem(loss, "l1")[0], [f"{self.stem}-{loss}-{at}{SUFFIXES[reader]}" for at in range(NODES)]
        for path, part in zip(paths, self.parts, strict=True):
            if reader in ("LIBSVM", "gzip"):
                with (partial(gzip.open, compresslevel=1) if reader == "gzip" else open)(path, "wb") as file:
                    dump_svmlight_file(self.X[part], y[part], file, zero_based=False)
            else:
                columns = {f"x{at}": column for at, column in enumerate(self.X[part].T.toarray(), 1)}
                (csv.write_csv if reader == "CSV" else parquet.write_table)(pa.table({"y": y[part], **columns}), path)
        return paths

    def _peer(self, loss, penalty, dense):
        """The optimum, and the fastest solver's name and seconds."""
        X, (y, model) = self.X.toarray() if dense else self.X, self.problem(loss, penalty)
        optimum, name = thinwire.fit([(X, y)], **model).objective, None
        if loss != "quantile" or len(y) < 10_000:  # the linear program would take minutes, and cannot be cut short
            _, name, seconds = race(lambda: None, X, y, optimum, PATIENCE, **model)
        if not name:
            name, seconds = "the lasso's", self.peer("squared", "l1", dense)[2]
        return optimum, name, seconds

    def _loading(self, reader):
        """Seconds to load the files: in this process, and in a script."""
        files = self.files("squared", reader)
        return best_times([lambda: peer_script.load(files), lambda: run([*SCRIPT, *files])], repeats=0)


def as_options(settings):
    for name, value in settings.items():
        if name == "groups":
            value = ",".join(f"x{at}={group}" for at, group in enumerate(value, 1))
        flag = name.replace("_", "-")
        yield f"--{flag}" if value is True else f"--no-{flag}" if value is False else f"--{flag}={value}"


def as_estimator(rows, loss, intercept, max_rounds, method, l1=0.0, l2=0.0, **further):
    """The estimator of this model, if there is one."""
    shared = {"fit_intercept": intercept, "max_iter": max_rounds, "method": method, "nodes": NODES}
    alpha = l1 + l2
    if loss == "squared":
        positive = further.pop("nonnegative", False)
        if l2 and not l1:
            return thinwire.Ridge(alpha * rows, **shared)
        return thinwire.ElasticNet(alpha, l1_ratio=l1 / (alpha or 1), positive=positive, settings=further, **shared)
    if loss in ("logistic", "multinomial"):
        return thinwire.LogisticRegression(C=1 / (alpha * rows), l1_ratio=l1 / alpha, **shared)
    if "hinge" in loss:
        return thinwire.LinearSVC(loss=loss.replace("-", "_"), C=1 / (alpha * rows), **shared)
    return thinwire.PoissonRegressor(alpha=alpha, **shared) if loss == "poisson" else None


def interfaces(data, case, from_files, certs):
    """For each interface, a callable that fits the case and returns its figures; None if it does not offer the case."""
    (y, model), files = data.problem(case.loss, case.penalty), data.files(case.loss, case.reader)
    settings = model | {"method": case.method, "max_rounds": MAX_ROUNDS} | ({"target": "y"} if case.is_table else {})
    shards = files if from_files else [(data.X[part], y[part]) for part in data.parts]
    estimator = None if from_files else as_estimator(len(y), **settings)
    options = [*as_options(settings), "--json"]

    def at_sites():
        address = f"{HOST}:{free_port()}"
        serve = ["serve", files[0], "--listen", address, "--sites", len(SITES), "--certs", certs["coordinator"]]
        join = ["join", "--min-level-rows", "1", "--allow-unmasked", address]  # sparse columns are rare
        joins = [[*join, file, "--certs", certs[site]] for site, file in zip(SITES, files[1:], strict=True)]
        return json.loads(run(*([*COMMAND, *words] for words in ([*serve, "--no-masked", *options], *joins))))

    return {
        "function": lambda: thinwire.fit(shards, **settings).figures(),
        "estimator": estimator and (lambda: estimator.fit(data.X, y).results_[0].figures()),
        "command": lambda: json.loads(run([*COMMAND, "fit", *files, *options])),
        "MPI": lambda: json.loads(run([MPIEXEC, "-n", 2, *COMMAND, "fit", *files, *options])),
        "sites": None if METHODS[case.method].network_kind == "graph" else at_sites,
    }


def timed(work):
    """The best time of as many runs as begin within 0.1 s, so of one for a process, and what the last returned."""
    best, ends = np.inf, time.perf_counter() + 0.1
    while (started := time.perf_counter()) < ends:
        figures = work()
        best = min(best, time.perf_counter() - started)
    return best, figures


def table_row(data, case, from_files, certs):
    optimum, peer, fitting = data.peer(case.loss, case.penalty, case.is_table)
    loading, script = data.loading(case.reader)
    works = interfaces(data, case, from_files, certs)
    baselines = {"function": fitting + loading * from_files, "estimator": fitting}
    cells = [peer, f"{1000 * baselines['function']:,.1f}", f"{works['function']()['rounds']:,}"]  # this run compiles
    for name, work in works.items():
        if work is None:
            cells.append("-")
            continue
        seconds, figures = timed(work)
        assert not figures["converged"] or abs(figures["objective"] / optimum - 1) < 1e-5, f"{name} fits another model"
        ratio = seconds / baselines.get(name, script + fitting)
        cells.append(f"{ratio:,.{2 if ratio < 10 else 0}f}{'' if figures['converged'] else '*'}")
    return cells


def whole_commands(folder):
    tables = [("Python importing NumPy", [sys.executable, "-c", "import numpy"], ["--help"])]
    if folder:
        script = [*SCRIPT, "--l1", 1e-3, "a9a.svm.gz"]
        tables.append(("a liblinear script on a9a", script, [f"fit {words}" for words in REAL_COMMANDS]))
    print_row("command", "seconds", "baseline", "time / baseline's", is_header=True)
    for name, baseline, lines in tables:
        commands = [baseline, *([*COMMAND, *line.split()] for line in lines)]
        theirs, *ours = best_times([partial(run, command, folder=folder) for command in commands], repeats=0)
        for line, seconds in zip(lines, ours, strict=True):
            print_row(f"`{line}`", f"{seconds:.2f}", name, f"{seconds / theirs:.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the numbers of rows")
    parser.add_argument("--only", nargs="+", default=[], metavar="WORD")
    parser.add_argument("--data", type=Path)
    options = parser.parse_args()

    def is_wanted(title):
        return all(word in title for word in options.only)

    print(LEGEND, end="")
    with tempfile.TemporaryDirectory() as folder:
        certs = thinwire.make_certificates(Path(folder, "certs"), HOST, SITES)
        table_row(Data("small", 0, options.seed, Path(folder)), Case(), True, certs)  # fills the caches
        for size in SIZES:
            data = Data(size, options.scale, options.seed, Path(folder))
            for factor, cases in FACTORS.items():
                if names := [name for name in cases if is_wanted(f"{size} {factor} {name}")]:
                    columns = "baseline", "its ms", "rounds", "function", "estimator", "command", "MPI", "sites"
                    print_row(f"{factor}: {data.title}", *columns, is_header=True)
                for name in names:
                    print_row(name, *table_row(data, cases[name], factor == "reader", certs))
    if is_wanted("commands"):
        whole_commands(options.data)


if __name__ == "__main__":
    main()
