"""Formulas, the further losses, masks and Table 1 through each interface, over the time of their fastest peer.

python benchmarks/features.py [--seed S] [--only WORD...] [--through INTERFACE...]

The function and the estimator get data frames, and are timed in this process. The command, MPI with 2 ranks, 3 sites
and a coordinator, and the same through a watched folder read CSV files; their peer is a script that reads those with
pandas. Dask and Spark hold a cached frame on two workers, which their peer first collects. A peer counts only if its
objective is within 1e-6. Needs the `bench`, `mpi`, `sites`, `dask` and `spark` extras.
"""

import argparse
import json
import sys
import tempfile
import warnings
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path

import feature_peers
import numpy as np
import pandas as pd
from common import COMMAND, MPIEXEC, best_times, least_times, people, print_row, run, shuffled_frames
from local_clusters import dask_client, spark_session
from loopback import HOST, free_port

import thinwire

SITES = ["a", "b", "c"]
SIZES = {"small": (2000, 10), "large": (200_000, 30)}  # typical rows and columns
INTERFACES = ["function", "estimator", "command", "MPI", "sites", "files", "Dask", "Spark"]
PROCESSES = {"command", "MPI", "sites", "files"}  # these take seconds, so they run once
TARGETS = {"gamma": "cost", "tweedie": "cost", "binomial": "share", "negative-binomial": "visits", "logistic": "dead"}


def settings_of(feature, columns):
    """The keywords of a fit; or for a table, its plan."""
    if feature == "Table 1":
        return {"table": [{"name": "one", "columns": [*columns, "sex", "town"], "by": "arm"}]}
    if feature == "formula":
        return {"formula": feature_peers.SPLINES, "loss": "poisson", "inference": True}
    if feature == "cox":
        return {"formula": "Surv(days, dead) ~ " + " + ".join(columns), "loss": "cox", "inference": True}
    loss = feature.removeprefix("masked ")
    masks = {"masked": True} if loss != feature else {}
    return {"loss": loss, "target": TARGETS[loss.partition(":")[0]], "columns": columns, **masks}


def as_words(settings, folder):
    """The command's options."""
    if tables := settings.get("table"):
        keys = (f"{key} = {json.dumps(value)}\n" for key, value in tables[0].items())
        (folder / "plan.toml").write_text("[[table]]\n" + "".join(keys))
        return ["--plan", folder / "plan.toml"]
    spelled = {name: ",".join(value) if name == "columns" else value for name, value in settings.items()}
    return [f"--{name}" if value is True else f"--{name}={value}" for name, value in spelled.items()]


def fastest_peer(feature, pooled, result):
    """Of those whose coefficients are so near to thinwire's that their objective is."""
    peers = {name: partial(peer, pooled) for name, peer in feature_peers.PEERS[feature].items()}
    for name, found in [(name, peer()) for name, peer in peers.items()]:
        if isinstance(found, np.ndarray):
            error = found - np.append(result.intercept, result.coef)[-len(found) :]
            changes = (
                feature_peers.numbers(pooled).to_numpy() @ error[-len(result.coef) :] + error[: -len(result.coef)].sum()
            )
            if np.mean(changes**2) / 2 > 1e-6 * result.objective:  # the curvatures here are about 1 or less
                del peers[name]
    return list(peers)[np.argmin(least_times(list(peers.values()), 5 if len(pooled) < 10_000 else 1))]


class Data:
    def __init__(self, size, seed, folder):
        rng = np.random.default_rng(seed)
        rows, width = (int(typical * rng.uniform(0.8, 1.25)) for typical in SIZES[size])
        self.title, self.folder, self.columns = f"{rows:,} x {width}", folder, [f"x{at}" for at in range(width)]
        self.frames = shuffled_frames(people(rows, width, seed=seed), 1 + len(SITES))
        self.pooled = pd.concat([own.assign(site=at) for at, own in enumerate(self.frames)], ignore_index=True)
        self.files = [folder / f"{size}-{at}.csv" for at in range(len(self.frames))]
        for frame, file in zip(self.frames, self.files, strict=True):
            frame.to_csv(file, index=False)
        self.on_dask, self.on_spark = cache(self._on_dask), cache(self._on_spark)

    def _on_dask(self):
        import dask.dataframe as dd

        return dd.from_pandas(self.pooled, npartitions=2).persist()

    def _on_spark(self):
        self.pooled.to_parquet(file := self.files[0].with_suffix(".parquet"))
        session = spark_session(**{"spark.sql.execution.arrow.pyspark.enabled": "true"})
        return session.read.parquet(str(file)).repartition(2).cache()


def table_row(data, feature, through, certs):
    settings, is_plan = settings_of(feature, data.columns), feature == "Table 1"
    ours = partial(thinwire.run_study, settings) if is_plan else partial(thinwire.fit, **settings)
    result, words = ours(data.frames), as_words(settings, data.folder)
    peer = feature_peers.PEERS[feature][name := fastest_peer(feature, data.pooled, result)]
    command = [*COMMAND, *(["study", words[1]] if is_plan else ["fit", *words]), *data.files]

    def at_sites(by_files):
        address, own = f"{HOST}:{free_port()}", words * is_plan
        place = ["--exchange", tempfile.mkdtemp(dir=data.folder)] if by_files else ["--listen", address]
        serve = ["serve", *place, data.files[0], "--sites", ",".join(SITES), "--certs", certs["coordinator"], *words]
        joins = [
            ["join", *place[1 - by_files :], file, "--certs", certs[site], "--yes", *own]
            for site, file in zip(SITES, data.files[1:], strict=True)
        ]
        run(*([*COMMAND, *line] for line in (serve, *joins)))

    def estimator():
        model = thinwire.GammaRegressor() if feature == "gamma" else thinwire.TweedieRegressor(power=1.5)
        model.set_params(alpha=0, nodes=len(data.frames)).fit(feature_peers.numbers(data.pooled), data.pooled.cost)

    def on_cluster(rows, collect):
        needed = (
            [*data.columns, settings["target"]]
            if "target" in settings
            else ["visits", "arm", "sex", "x0", "x1", "cost"]
        )
        return lambda: ours(rows()), lambda: peer(getattr(rows()[needed], collect)())

    here, script = (
        partial(peer, data.pooled),
        partial(run, [sys.executable, feature_peers.__file__, feature, name, *data.files]),
    )
    fits_on_clusters = feature not in (
        "Table 1",
        "cox",
        "masked logistic",
    )  # Cox depends on the split; masks need 3 nodes
    pairs = {
        "function": (partial(ours, data.frames), here),
        "estimator": feature in ("gamma", "tweedie:1.5") and (estimator, here),
        "command": (partial(run, command), script),
        "MPI": (partial(run, [MPIEXEC, "-n", 2, *command]), script),
        "sites": (partial(at_sites, False), script),
        "files": (partial(at_sites, True), script),
        "Dask": fits_on_clusters and on_cluster(data.on_dask, "compute"),
        "Spark": fits_on_clusters and on_cluster(data.on_spark, "toPandas"),
    }
    times = {}
    for turns, interfaces in (1, set(through) & PROCESSES), (2, set(through) - PROCESSES):
        works = list(dict.fromkeys(work for interface in sorted(interfaces) for work in pairs[interface] or ()))
        times |= zip(works, best_times(works, 0, turns), strict=True)
    seconds = [[times[work] for work in pairs[interface] or ()] for interface in through]
    return name, str(result.rounds), *(f"{own[0] / own[1]:.2f} ({own[0]:.2g} s)" if own else "-" for own in seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", default=[], metavar="WORD", help="in the size and the feature's name")
    parser.add_argument("--through", nargs="+", default=INTERFACES, choices=INTERFACES, metavar="INTERFACE")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        certs = thinwire.make_certificates(Path(folder, "certs"), HOST, SITES)
        if "Dask" in options.through:
            stack.enter_context(dask_client())
        for size in SIZES:
            if names := [
                name for name in feature_peers.PEERS if all(word in f"{size} {name}" for word in options.only)
            ]:
                data = Data(size, options.seed, Path(folder))
                print_row(data.title, "peer", "rounds", *options.through, is_header=True)
            for name in names:
                print_row(name, *table_row(data, name, options.through, certs))


if __name__ == "__main__":
    main()
