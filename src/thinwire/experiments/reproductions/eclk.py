"""The experiments of "Error Compensated Distributed SGD Can Be Accelerated": logistic regression on 20 nodes.

Columns are raw, there is no intercept, and each node draws one row a round.
"""

import math
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from thinwire.experiments import plots
from thinwire.experiments.harness import Harness, open_harness
from thinwire.experiments.output import count
from thinwire.experiments.reproductions import datasets
from thinwire.experiments.reproductions.rerun import FROM_START, Rerun, slope
from thinwire.experiments.tracing import Target, Trace, median_trace
from thinwire.methods import ECLK, Method, make_method
from thinwire.methods.base import objective_at
from thinwire.methods.baselines import ECLSVRG, EFSGD, FISTA, LKatyusha
from thinwire.methods.eclk import ECLKState
from thinwire.protocols.run import Run
from thinwire.settings import Settings

NODES = 20
PENALTIES = {"mushrooms": (0.0, 1e-3), "a9a": (1e-4, 1e-4), "w8a": (1e-4, 1e-4)}  # l1 and l2
COMPRESSORS = {"Top1": "topk:1", "Top10": "topk:10", "dithering": "dither:11"}
UNCOMPRESSED = ("L-Katyusha, p = 1/m", "L-Katyusha, p = 0.1", "FISTA")
FAMILIES = ("ECLK", "EC-LSVRG", "EC-SGD")
STYLES = dict(zip([*FAMILIES, *UNCOMPRESSED], [0, 1, 2, 6, 14, 3], strict=True))
RAW: dict[str, Any] = {"batch": 1, "precondition": False, "step_factor": 8.0}  # tuning starts from this factor


def comparison(rerun: Rerun) -> None:
    files = {name: rerun.libsvm_file(name) for name in PENALTIES}
    sets: dict[str, Any] = {name: path for name, path in files.items() if path}
    problems, tol = {}, rerun.sized(1e-6, 1e-3)
    for name, data in (sets or {"generated data": datasets.binary_features(4000, 100)}).items():
        rerun.announce(f"{name}: tuning 12 methods")
        l1, l2 = PENALTIES.get(name, (0.0, 1e-3))
        with open_harness([data], _settings(l1, l2), "local") as harness:
            target, rows = harness.reference(tol).from_start(tol), sum(len(part) for part in harness.rows) / NODES
            methods = _contenders(l2, rows)
            problems[name] = {label: _repeated(rerun, harness, method, target) for label, method in methods.items()}
    _draw(rerun, "comparison", problems, "bytes", tol)
    _draw(rerun, "rounds", problems, "rounds", tol)
    rerun.cost_table("comparison", problems)
    _judge(rerun, {name: {label: median_trace(runs) for label, runs in own.items()} for name, own in problems.items()})


def conditioning(rerun: Rerun) -> None:
    path = datasets.find_libsvm(rerun.data, "mushrooms")
    name, data = ("mushrooms", path) if path else ("generated data", datasets.binary_features(4000, 100))
    rerun.announce(f"{name}: rounds as mu falls")
    mus, tol = rerun.sized((1e-2, 1e-3, 1e-4, 1e-5, 1e-6), (1e-2, 1e-3, 1e-4)), rerun.sized(1e-6, 1e-3)
    rounds: dict[str, list[float]] = {"ECLK Top10": [], "EC-LSVRG Top10": []}
    with open_harness([data], _settings(0.0, 0.0), "local") as unpenalised:
        for mu in mus:
            harness = unpenalised.having(l2=mu)
            target, methods = harness.reference(tol).from_start(tol), _contenders(mu, 1)
            for label, line in rounds.items():
                line.append(median_trace(_repeated(rerun, harness, methods[label], target)).to_target.rounds)
    figure, (ax,) = plots.panels(1)
    for place, (label, line) in enumerate(rounds.items()):
        plots.draw(ax, 1 / np.array(mus), line, label, place)
    ax.set(xscale="log", yscale="log", xlabel=r"$1\,/\,\mu$", ylabel=f"rounds to {tol:g}", title=name)
    rerun.figure("conditioning", figure)
    rows = [[label, *map(count, line)] for label, line in rounds.items()]
    rerun.table("conditioning", [["rounds", *(f"mu = {mu:g}" for mu in mus)], *rows])
    ours, theirs = (slope(1 / np.array(mus), line) for line in rounds.values())
    measured = f"where the target was met, rounds go as (1/mu)^{ours:.2f}; EC-LSVRG's as (1/mu)^{theirs:.2f}"
    rerun.claim("Rounds grow no faster than 1/sqrt(mu)", measured, None if math.isnan(ours) else ours <= 0.55)


def _draw(rerun: Rerun, title: str, problems: dict[str, dict[str, list[Trace]]], axis: str, tol: float) -> None:
    """A column for each data set. A row for each compressor, and one for ECLK beside the uncompressed methods."""
    groups = {label: {family: f"{family} {label}" for family in FAMILIES} for label in COMPRESSORS}
    groups["Top1 or uncompressed"] = {"ECLK": "ECLK Top1"} | {label: label for label in UNCOMPRESSED}
    figure, grid = plots.panels(len(groups) * len(problems), columns=len(problems) if len(problems) > 1 else 2)
    for ax, (group, name) in zip(grid, product(groups, problems), strict=True):
        medians = {shown: median_trace(problems[name][label]) for shown, label in groups[group].items()}
        lines = {label: [_best_so_far(run)] for label, run in medians.items()}
        plots.draw_traces(ax, lines, axis, FROM_START, tol / 3, styles=[STYLES[label] for label in lines])
        ax.set_title(f"{name}, {group}")
        ax.set_xlim(left=min(getattr(run.total, axis) for run in medians.values()) / 10)
    figure.suptitle("The least error so far")
    rerun.figure(title, figure)


def _settings(l1: float, l2: float) -> Settings:
    return Settings(loss="logistic", l1=l1, l2=l2, intercept=False, nodes=NODES)


def _contenders(mu: float, rows: float) -> dict[str, Method[Any]]:
    """L-Katyusha sends float32, as the compressors do."""
    methods: dict[str, Method[Any]] = {}
    families: list[Method[Any]] = [ECLK(mu=mu, **RAW), ECLSVRG(**RAW), EFSGD(batch=1, gamma=16.0)]
    for name, method in zip(FAMILIES, families, strict=True):
        methods |= {f"{name} {label}": make_method(method, {"compressor": spec}) for label, spec in COMPRESSORS.items()}
    plain = [LKatyusha("none:32", p=p, mu=mu, **RAW) for p in (1 / rows, 0.1)]
    return methods | dict(zip(UNCOMPRESSED, [*plain, FISTA(precondition=False)], strict=True))


def _repeated(rerun: Rerun, harness: Harness, method: Method[Any], target: Target) -> list[Trace]:
    """Tune on one seed, then run two more."""
    rounds = rerun.sized(20_000, 1000)
    options: dict[str, Any] = {
        "measure": _objective_at_y if isinstance(method, ECLK) else None,
        "resolution": rerun.sized(25, 8),
    }
    tuned = harness.tune(method, target, rounds, rerun.sized(6, 2), **options)
    seeds = () if rerun.quick or isinstance(method, FISTA) else (1, 2)
    return [tuned, *(harness.trace(tuned.method, target, rounds, seed, **options) for seed in seeds)]


def _best_so_far(run: Trace) -> Trace:
    return replace(run, objectives=np.fmin.accumulate(run.objectives))


def _objective_at_y(run: Run, state: ECLKState) -> float:
    return objective_at(run, state.y)


def _judge(rerun: Rerun, problems: dict[str, dict[str, Trace]]) -> None:
    def pairs(ours: str, *others: str) -> dict[str, tuple[Trace, Trace]]:
        """Against the other that sends least."""
        return {
            name: (runs[ours], min((runs[other] for other in others), key=lambda run: run.to_target.bytes))
            for name, runs in problems.items()
        }

    for label in COMPRESSORS:
        ours = f"ECLK {label}"
        rerun.claim_cheaper(f"{ours} sends less than L-Katyusha (p = 1/m)", "bytes", pairs(ours, UNCOMPRESSED[0]))
        text = f"Beyond the paper: {ours} sends less than the best uncompressed method here"
        rerun.claim_cheaper(text, "bytes", pairs(ours, *UNCOMPRESSED))
        text = f"{ours} needs far fewer rounds than EC-LSVRG (by 1.5x or more)"
        rerun.claim_cheaper(text, "rounds", pairs(ours, f"EC-LSVRG {label}"), by=1.5)
        rerun.claim_cheaper(f"{ours} needs fewer rounds than EC-SGD", "rounds", pairs(ours, f"EC-SGD {label}"))


PARTS = (comparison, conditioning)
