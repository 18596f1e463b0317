"""Formulas, the further losses, masks and Table 1 through each interface, over the time of their fastest peer.

python benchmarks/features.py [--seed S] [--only WORD...] [--through process|processes|clusters ...]

In one process, the function and the estimator get data frames, and the time is the processor's. The command, MPI with 2
ranks, 3 sites with a coordinator, and the same through a watched folder read CSV files; their peer is a script that
reads those with pandas. Dask and Spark hold a cached frame on two workers, which their peer first collects. A peer
counts only if its objective is within 1e-6. Needs the `bench`, `mpi`, `sites`, `dask` and `spark` extras.
"""

import argparse
import json
import sys
import tempfile
import warnings
from contextlib import nullcontext
from functools import cache, cached_property, partial
from itertools import product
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
WAYS = ["process", "processes", "clusters"]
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


class Data:
    """The rows of one size, in each form."""

    def __init__(self, size, seed, folder):
        rng = np.random.default_rng(seed)
        rows, width = (int(typical * rng.uniform(0.8, 1.25)) for typical in SIZES[size])
        self.title, self.folder, self.columns = f"{rows:,} x {width}", folder, [f"x{at}" for at in range(width)]
        self.frames = shuffled_frames(people(rows, width, seed=seed), 1 + len(SITES))
        self.pooled = pd.concat([own.assign(site=at) for at, own in enumerate(self.frames)], ignore_index=True)
        self.files = [folder / f"{size}-{at}.csv" for at in range(len(self.frames))]
        for frame, file in zip(self.frames, self.files, strict=True):
            frame.to_csv(file, index=False)

    @cached_property
    def on_dask(self):
        import dask.dataframe as dd

        return dd.from_pandas(self.pooled, npartitions=2).persist()

    @cached_property
    def on_spark(self):
        self.pooled.to_parquet(file := self.files[0].with_suffix(".parquet"))
        session = spark_session(**{"spark.sql.execution.arrow.pyspark.enabled": "true"})
        return session.read.parquet(str(file)).repartition(2).cache()


class Case:
    """A feature on some rows, and its fastest peer. Each interface gives thinwire's call and the peer's, or None."""

    def __init__(self, data, feature):
        self.data, self.feature, self.is_plan = data, feature, feature == "Table 1"
        self.settings = settings = settings_of(feature, data.columns)
        self.ours = partial(thinwire.run_study, settings) if self.is_plan else partial(thinwire.fit, **settings)
        self.result = self.ours(data.frames)
        peers = {name: partial(peer, data.pooled) for name, peer in feature_peers.PEERS[feature].items()}
        peers = {name: peer for name, peer in peers.items() if self._is_near(peer())}
        self.peer_name = list(peers)[np.argmin(least_times([*peers.values()], 5 if len(data.pooled) < 10_000 else 1))]
        self.peer = feature_peers.PEERS[feature][self.peer_name]

    def _is_near(self, found):
        """Whether these coefficients give the objective to 1e-6. The curvatures here are about 1, or less."""
        if not isinstance(found, np.ndarray):
            return True
        error, width = found - np.append(self.result.intercept, self.result.coef)[-len(found) :], len(self.result.coef)
        changes = feature_peers.numbers(self.data.pooled).to_numpy() @ error[-width:] + error[:-width].sum()
        return np.mean(changes**2) / 2 <= 1e-6 * self.result.objective

    def process(self):
        pooled, peer = self.data.pooled, partial(self.peer, self.data.pooled)
        kinds = {"gamma": thinwire.GammaRegressor, "tweedie:1.5": partial(thinwire.TweedieRegressor, power=1.5)}
        model = self.feature in kinds and kinds[self.feature](alpha=0, nodes=len(self.data.frames))
        estimator = self.feature in kinds and (lambda: model.fit(feature_peers.numbers(pooled), pooled.cost), peer)
        return {"function": (partial(self.ours, self.data.frames), peer), "estimator": estimator}

    def processes(self):
        files, words = self.data.files, as_words(self.settings, self.data.folder)
        command = [*COMMAND, *(["study", words[1]] if self.is_plan else ["fit", *words]), *files]
        script = partial(run, [sys.executable, feature_peers.__file__, self.feature, self.peer_name, *files])
        works = {"command": partial(run, command), "MPI": partial(run, [MPIEXEC, "-n", 2, *command])}
        works |= {name: partial(self._at_sites, words, name == "files") for name in ("sites", "files")}
        return {name: (work, script) for name, work in works.items()}

    def _at_sites(self, words, by_files):
        certs, (first, *others) = self.data.folder / "certs", self.data.files
        exchange, address = ["--exchange", tempfile.mkdtemp(dir=self.data.folder)], f"{HOST}:{free_port()}"
        listening, joining = (exchange, exchange) if by_files else (["--listen", address], [address])
        serve = ["serve", *listening, first, "--sites", ",".join(SITES), "--certs", certs / "coordinator", *words]
        joins = [
            ["join", *joining, file, "--certs", certs / site, "--yes", *words * self.is_plan]
            for site, file in zip(SITES, others, strict=True)
        ]
        run(*([*COMMAND, *line] for line in (serve, *joins)))

    def clusters(self):
        """Studies do not run on them, Cox's model would depend on the split, and masks need three nodes."""
        if self.feature in ("Table 1", "cox", "masked logistic"):
            return {"Dask": None, "Spark": None}
        target = self.settings.get("target")
        needed = [*self.data.columns, target] if target else ["visits", "arm", "sex", "x0", "x1", "cost"]
        on_dask, on_spark = self.data.on_dask, self.data.on_spark
        return {
            "Dask": (partial(self.ours, on_dask), lambda: self.peer(on_dask[needed].compute())),
            "Spark": (partial(self.ours, on_spark), lambda: self.peer(on_spark[needed].toPandas())),
        }


def table(cases, through):
    timer = least_times if through == "process" else partial(best_times, repeats=0, turns=1 + (through == "clusters"))
    for at, case in enumerate(cases):
        pairs = getattr(case, through)()
        works = list(dict.fromkeys(work for pair in pairs.values() for work in pair or ()))
        if not at:
            print_row("feature", "rows x columns", "rounds", "peer", *pairs, is_header=True)
            least_times(works, 1)  # compiles what these interfaces need, and starts the workers
        times = dict(zip(works, timer(works), strict=True))
        cells = [
            f"{times[own[0]] / times[own[1]]:.2f} ({times[own[0]]:.2g} s)" if own else "-" for own in pairs.values()
        ]
        print_row(case.feature, case.data.title, str(case.result.rounds), case.peer_name, *cells)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", default=[], metavar="WORD", help="in the size and the feature's name")
    parser.add_argument("--through", nargs="+", default=WAYS, choices=WAYS)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        thinwire.make_certificates(Path(folder, "certs"), HOST, SITES)
        data = cache(partial(Data, seed=options.seed, folder=Path(folder)))
        named = [pair for pair in product(SIZES, feature_peers.PEERS) if all(w in " ".join(pair) for w in options.only)]
        cases = [Case(data(size), feature) for size, feature in named]
        for through in options.through:
            with dask_client() if through == "clusters" else nullcontext():
                table(cases, through)


if __name__ == "__main__":
    main()
