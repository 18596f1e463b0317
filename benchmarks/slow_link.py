"""Time to within 1e-6 over slow links, against dense quasi-Newton: `python benchmarks/slow_link.py DATA_FOLDER`.

Four processes hold shuffled quarters of a case in the folder's optima.json. Either the first of them coordinates, or a
fifth without rows does. Each link passes through its own relay. The clock starts when the last site has joined, with
its rows in memory and its kernels loaded, and so includes the set-up rounds.
"""

import argparse
import json
import logging
import multiprocessing
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import common  # noqa: F401 (finds tests/support)
import numpy as np
from loopback import HOST, Relay, free_port
from scipy.sparse import load_npz, save_npz

import thinwire
from thinwire._utils.text import byte_size
from thinwire.compression import Identity
from thinwire.data import DataOptions, no_rows, read_file, split_rows
from thinwire.methods import METHODS, Method, Report
from thinwire.protocols.certificate import Candidate
from thinwire.protocols.compressed import send, spread_dense
from thinwire.sites import join, make_certificates, serve

SITES = "abcd"
TOLERANCE = 1e-6


@dataclass
class OWLQNState:
    trial: np.ndarray
    x: np.ndarray  # from here on, the coordinator's alone
    gradient: np.ndarray | None = None
    value: float = np.inf
    direction: np.ndarray | None = None
    length: float = 1.0
    pairs: list = field(default_factory=list)


@dataclass(frozen=True)
class OWLQN(Method):
    """Andrew and Gao's OWL-QN, as in Spark MLlib: each round, float64 gradients go up and a point comes down.

    Two changes save it rounds: only free coordinates give curvature, and only zeros must follow their slope.
    """

    name = "dense-owlqn"
    schedules_checks = True

    memory: int = 10
    scaled: bool = True  # whether it gets the same centred and scaled columns as auto

    @property
    def preconditioned(self):
        return self.scaled

    def start(self, run, point):
        return OWLQNState(point, point)

    def step(self, run, state):
        x, value, following = state.trial, 0.0, None
        losses, gradients = run.problem.evaluate(x)
        totals = send(run, Identity(), np.column_stack([losses, gradients]), 0, "updates")[1]
        if totals is not None:
            value = totals[0] + run.problem.penalty.value(x)
            ridge = run.problem.penalty.split_ridge()[0]
            following = self._next(state, totals[1:] + ridge * x, value, run.problem.penalty.thresholds(x.shape))
        state.trial = spread_dense(run, Identity(), following, x.size, "updates")
        return Report(value, x, is_best=True)

    def candidate(self, run, state):
        return Candidate(state.trial)

    def _next(self, state, gradient, value, l1):
        step = state.trial - state.x
        if state.gradient is None or value <= state.value + 1e-4 * _steepest(state.x, state.gradient, l1) @ step:
            if state.gradient is not None and step @ (gradient - state.gradient) > 0:
                state.pairs = [*state.pairs[1 - self.memory :], (step, gradient - state.gradient)]
            state.x, state.gradient, state.value = state.trial, gradient, value
            slope = _steepest(state.x, gradient, l1)
            free = (state.x != 0) | (slope != 0)
            pairs = [(step * free, change * free) for step, change in state.pairs]
            direction = -_inverse_hessian_times(slope, [pair for pair in pairs if pair[0] @ pair[1] > 0])
            state.direction = np.where((direction * slope < 0) | (state.x != 0) | (l1 == 0), direction, 0.0)
            state.length = 1.0 if state.pairs else 1 / np.linalg.norm(slope)
        else:
            state.length /= 2
        point = state.x + state.length * state.direction
        return np.where((point * state.x < 0) & (l1 > 0), 0.0, point)


def _steepest(x, gradient, l1):
    return np.where(x != 0, gradient + l1 * np.sign(x), gradient - gradient.clip(-l1, l1))


def _inverse_hessian_times(vector, pairs):
    vector, shares = vector.copy(), []
    for step, change in reversed(pairs):
        shares.append(step @ vector / (step @ change))
        vector -= shares[-1] * change
    for step, change in pairs[-1:]:
        vector *= step @ change / (change @ change)
    for (step, change), share in zip(pairs, reversed(shares), strict=True):
        vector += (share - change @ vector / (step @ change)) * step
    return vector


METHODS[OWLQN.name] = OWLQN
warnings.simplefilter("ignore", thinwire.NotConvergedWarning)


def site(address, folder, name):
    join(address, _own_rows(folder / f"{name}.npz"), certs=folder / name, min_level_rows=1, allow_unmasked=True)


@cache
def _own_rows(path):
    return load_npz(path), np.load(path.with_suffix(".npy"))


def first_within(history, optimum):
    return next((entry for entry in history if entry["objective"] <= optimum * (1 + TOLERANCE)), None)


def over_links(own, pools, folder, settings, optimum, link=()):
    """Returns the seconds to the tolerance, and the result. `pools` has a process for each site that dials."""
    port, times, log = free_port(), {}, logging.getLogger("thinwire")

    def joined(record):
        if f"({len(pools)} of" in record.getMessage():
            times["start"] = time.perf_counter()

    def note(run, progress):
        if "reached" not in times and first_within(progress.history[-2:], optimum):
            times["reached"] = time.perf_counter()

    log.setLevel(logging.INFO)
    log.filters = [joined]
    with ExitStack() as stack:
        relays = {name: stack.enter_context(Relay(port, *link)) for name in pools}
        sites = [pool.submit(site, relays[name].address, folder, name) for name, pool in pools.items()]
        place = {"listen": f"{HOST}:{port}", "sites": len(pools), "certs": folder / "coordinator"}
        result = serve(own, callback=note, **place, **{"masked": False} | settings)
        for outcome in sites:
            outcome.result()
    return times["reached"] - times["start"], result


def best_peer(nodes, settings, optimum):
    """The settings with which OWL-QN needs the fewest rounds, found in one process, and stopped right there."""

    def reached(run, progress):
        return bool(first_within(progress.history[-1:], optimum))

    found = []
    for scaled, memory in ((True, 5), (True, 10), (True, 30), (False, 10)):
        own = {"method": OWLQN.name, "method_options": {"scaled": scaled, "memory": memory}}
        history = thinwire.fit(nodes, **settings, **own, max_rounds=300, callback=reached).history
        if entry := first_within(history, optimum):
            found.append(own | {"max_rounds": entry["round"]})
    return settings | min(found, key=lambda own: own["max_rounds"])


def race(nodes, pools, folder, case, link, repeats):
    settings, optimum = {name: case[name] for name in ("loss", "l1", "l2")}, case["optimum"]
    best = {}
    for name, own in {
        "auto": settings,
        "auto, masked": settings | {"masked": True},
        "dense OWL-QN": best_peer(nodes, settings, optimum),
    }.items():
        over_links(nodes[:1], pools, folder, own, optimum)  # loads rows and kernels
        runs = [over_links(nodes[:1], pools, folder, own, optimum, link) for _ in range(repeats)]
        best[name], result = min(runs, key=lambda run: run[0])
        entry = first_within(result.history, optimum)
        certified = f"; certified after {result.seconds:.2f} s and {result.rounds} rounds" * result.converged
        print(f"  {name}: {best[name]:.2f} s, {entry['round']} rounds, {byte_size(entry['bytes_per_link'])}{certified}")
    print(f"  auto is {best['dense OWL-QN'] / best['auto']:.1f} times sooner", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--case", default="imdb-l1")
    parser.add_argument("--round-trip-ms", type=float, default=50)
    parser.add_argument("--megabits", type=float, default=10)
    parser.add_argument("--repeats", type=int, default=3, help="the best run of each method counts")
    options = parser.parse_args()
    case = json.loads((options.data / "optima.json").read_text())[options.case]
    link = options.round_trip_ms / 1000, options.megabits * 1e6
    parts = split_rows([read_file(options.data / case["file"], DataOptions())], 4, "shuffled", 0, range(4))
    shards = [(part.matrix, part.target) for part in parts]

    with TemporaryDirectory() as name, ExitStack() as stack:
        folder, context = Path(name), multiprocessing.get_context("spawn")
        make_certificates(folder, HOST, list(SITES))
        for name, (X, y) in zip(SITES, shards, strict=True):
            save_npz(folder / f"{name}.npz", X, compressed=False)
            np.save(folder / f"{name}.npy", y)
        pools = {name: stack.enter_context(ProcessPoolExecutor(1, context)) for name in SITES}
        print("the first of four sites coordinates")
        race(shards, {name: pools[name] for name in SITES[1:]}, folder, case, link, options.repeats)
        print("four sites, and a coordinator without rows")
        race([no_rows(), *shards], pools, folder, case, link, options.repeats)


if __name__ == "__main__":
    main()
