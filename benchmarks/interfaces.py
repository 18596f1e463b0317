"""One l1 logistic fit through each interface and method, beside scikit-learn, on a small and a large generated set.

python benchmarks/interfaces.py [--seed S] [--data FOLDER]

With a folder of LIBSVM files, also the whole commands on its a9a, a1a and mushrooms.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from common import best_times, random_sparse, shuffled_shards
from loopback import HOST, free_port
from sklearn.datasets import dump_svmlight_file
from sklearn.linear_model import LogisticRegression

import thinwire

COMMAND, MPIEXEC = (Path(sys.executable).with_name(name) for name in ("thinwire", "mpiexec"))
PEER = {"l1_ratio": 1, "solver": "liblinear", "intercept_scaling": 1000, "tol": 1e-4, "random_state": 0}
SCRIPT = f"""
import sys, numpy as np, scipy.sparse as sp
from sklearn.datasets import load_svmlight_files
from sklearn.linear_model import LogisticRegression
parts = load_svmlight_files(sys.argv[2:])
X, y = sp.vstack(parts[::2], format="csr"), np.concatenate(parts[1::2])
X.indices, X.indptr = X.indices.astype(np.int32), X.indptr.astype(np.int32)
LogisticRegression(C=1 / float(sys.argv[1]) / len(y), **{PEER}).fit(X, y)
"""
PAPER_COMMANDS = [
    "mushrooms.svm.gz --loss logistic --l1 1e-3 --l2 1e-3 --nodes 20 --method eclk --compressor topk:0.1",
    "a9a.svm.gz --loss logistic --l1 1e-3 --l2 1e-3 --nodes 8 --method econtrol-da --compressor topk:0.1 --tol 1e-4",
    "a9a.svm.gz --loss squared --l1 1e-3 --nodes 30 --topology random:0.5 --method ds-admm --tol 1e-5",
    "a1a.svm.gz --loss hinge --l2 1e-2 --nodes 30 --topology random:0.5 --method ds-admm --tol 1e-5",
]


def processes(*commands, folder=None):
    """A callable that runs the commands together."""

    def run():
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "cwd": folder}
        started = [subprocess.Popen(list(map(str, command)), **quiet) for command in commands]
        assert not any([process.wait() for process in started]), commands

    return run


def report(data, peer_name, peer, works):
    theirs, *ours = best_times([peer, *works.values()], repeats=2)
    for name, seconds in zip(works, ours, strict=True):
        print(f"| {data} | {name} | {seconds:.3f} | {peer_name} | {seconds / theirs:.2f} |", flush=True)


def generated(rows, width, rng, folder):
    X = random_sparse(rows, width, 20, rng)
    y = np.sign(X @ (rng.normal(size=width) * (rng.random(width) < 0.3)) + rng.logistic(size=rows))
    shards, l1, name = shuffled_shards(X, y), 0.02 / rows**0.5, f"{rows:,} x {width:,}"
    C, model = 1 / (l1 * rows), {"loss": "logistic", "l1": l1}
    works = {
        "function": lambda: thinwire.fit(shards, **model),
        "estimator": lambda: thinwire.LogisticRegression(C=C, l1_ratio=1, nodes=4).fit(X, y),
    }
    for method in ("eclk", "econtrol-da", "ds-admm") if rows < 10_000 else ():
        works[f"function, {method}"] = lambda method=method: thinwire.fit(shards, method=method, **model)
    report(name, "liblinear", lambda: LogisticRegression(C=C, **PEER).fit(X, y), works)

    files = [folder / f"part-{node}.svm" for node in range(len(shards))]
    for file, shard in zip(files, shards, strict=True):
        dump_svmlight_file(*shard, str(file), zero_based=False)
    options, address = ["--loss", "logistic", "--l1", l1], f"{HOST}:{free_port()}"
    certs = thinwire.make_certificates(folder / f"certs-{rows}", host=HOST, sites=["a", "b", "c"])
    serve = [COMMAND, "serve", files[0], "--listen", address, "--sites", 3, "--certs", certs["coordinator"], *options]
    joins = [
        [COMMAND, "join", address, file, "--certs", certs[site]] for site, file in zip("abc", files[1:], strict=True)
    ]
    works = {
        "command": processes([COMMAND, "fit", *files, *options]),
        "command, 2 MPI ranks": processes([MPIEXEC, "-n", 2, COMMAND, "fit", *files, *options]),
        "4 site processes": processes(serve, *joins),
    }
    report(name, "a script with liblinear", processes([sys.executable, "-c", SCRIPT, l1, *files]), works)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--data", type=Path)
    options = parser.parse_args()
    rng = np.random.default_rng(options.seed)
    print("| data | through | seconds | peer | time / peer's |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for rows, width in (4000, 200), (400_000, 20_000):
            generated(int(rows * rng.uniform(0.8, 1.2)), int(width * rng.uniform(0.8, 1.2)), rng, Path(folder))
    report(
        "none",
        "Python importing NumPy",
        processes([sys.executable, "-c", "import numpy"]),
        {"`--help`": processes([COMMAND, "--help"])},
    )
    if options.data:
        script = processes([sys.executable, "-c", SCRIPT, 1e-3, "a9a.svm.gz"], folder=options.data)
        commands = ["a9a.svm.gz --loss logistic --l1 1e-3 --nodes 4", *PAPER_COMMANDS]
        works = {f"`{words}`": processes([COMMAND, "fit", *words.split()], folder=options.data) for words in commands}
        report("real", "the script on a9a", script, works)


if __name__ == "__main__":
    main()
