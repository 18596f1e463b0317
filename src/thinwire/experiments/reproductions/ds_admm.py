"""The experiments of "Communication-Efficient Decentralized Optimization via Double-Communication Symmetric ADMM".

30 agents hold contiguous rows. Columns are raw, there is no intercept, and beta stays fixed in each run.
"""

import math
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import numpy as np

from thinwire.experiments import plots
from thinwire.experiments.harness import Harness, open_harness
from thinwire.experiments.output import count
from thinwire.experiments.reproductions import datasets
from thinwire.experiments.reproductions.rerun import FROM_START, Rerun, slope
from thinwire.experiments.tracing import Target, Trace, scaled, tune
from thinwire.methods import DSADMM, Method
from thinwire.methods.agents import AgentState
from thinwire.methods.base import objective_at
from thinwire.methods.baselines import NIDS, DProxADMM, PGExtra, ProxMudag
from thinwire.methods.ds_admm import DSADMMState
from thinwire.network import make_topology
from thinwire.protocols.run import Run
from thinwire.settings import Settings

AGENTS = 30
FIXED: dict[str, Any] = {"adaptations": 0, "precondition": False}
OURS = "DS-ADMM"
METHODS: dict[str, Method[Any]] = {
    OURS: DSADMM(**FIXED),
    "DProx-ADMM": DProxADMM(**FIXED),
    "NIDS": NIDS(precondition=False),
    "PG-EXTRA": PGExtra(precondition=False),
}
GRAPHS = {"random graph": ("random:0.5", 1e-6), "ring": ("ring", 1e-4)}  # with each one's target
AXES = ("steps", "rounds", "bytes")


def comparison(rerun: Rerun) -> None:
    problems = {}
    for task, name, loss, penalty in (("lasso", "a9a", "squared", "l1"), ("SVM", "a1a", "hinge", "l2")):
        if (path := rerun.libsvm_file(name)) is None:
            continue
        figure, grid = plots.panels(6)
        with _open(path, loss=loss) as unpenalised:
            harness = unpenalised.having(**{penalty: 1 / sum(len(part) for part in unpenalised.rows)})
            reference = harness.reference(1e-6)
            for row, (graph, (topology, tol)) in enumerate(GRAPHS.items()):
                rerun.announce(title := f"{task} on {name}, {graph}")
                target = reference.from_start(rerun.sized(tol, 100 * tol))
                traces = problems[title] = _contest(rerun, harness.having(topology=topology), target)
                for ax, axis in zip(grid[3 * row :], AXES, strict=False):
                    plots.draw_traces(ax, traces, axis, FROM_START, target.tol / 3)
                    ax.set_title(title)
        rerun.figure(task.lower(), figure)
    if not problems:
        return
    rerun.cost_table("comparison", problems)
    for graph in GRAPHS:
        for cost, wording in zip(AXES, ("fewer iterations", "fewer rounds", "fewer bytes"), strict=True):
            pairs = {}
            for title, traces in problems.items():
                best = min(list(traces)[1:], key=lambda label: getattr(traces[label][0].to_target, cost))
                if title.endswith(graph):
                    pairs[f"{title.split()[0]} ({best})"] = traces[OURS][0], traces[best][0]
            rerun.claim_cheaper(f"On the {graph} it needs {wording} than every baseline", cost, pairs)


def spectral_gap(rerun: Rerun) -> None:
    rerun.announce("a generated lasso on six graphs")
    graphs = ("ring", "grid", "random:0.2", "exponential", "random:0.5", "complete")
    gaps = {graph: make_topology(graph, AGENTS).spectral_gap for graph in graphs}
    gaps, labels, tol = dict(sorted(gaps.items(), key=lambda item: item[1])), list(METHODS)[:2], rerun.sized(1e-6, 1e-4)
    with _open(datasets.sparse_regression(600, 100), l1=0.05) as harness:
        target = harness.reference(tol).from_start(tol)
        steps = {
            label: [
                _tuned(rerun, harness.having(topology=graph), METHODS[label], target).to_target.steps for graph in gaps
            ]
            for label in labels
        }
    figure, (ax,) = plots.panels(1)
    for place, (label, line) in enumerate(steps.items()):
        plots.draw(ax, list(gaps.values()), line, label, place)
    ax.set(xscale="log", yscale="log", xlabel="spectral gap", ylabel=f"iterations to {tol:g}", title="generated lasso")
    rerun.figure("spectral-gap", figure)
    rows = [
        [graph, f"{gap:.3f}", *(count(line[at]) for line in steps.values())]
        for at, (graph, gap) in enumerate(gaps.items())
    ]
    rerun.table("spectral-gap", [["graph", "gap", *(f"{label} iterations" for label in labels)], *rows])
    ours, theirs = (slope(list(gaps.values()), line) for line in steps.values())
    measured = f"iterations go as gap^{ours:.2f}; DProx-ADMM's as gap^{theirs:.2f}"
    rerun.claim("A larger spectral gap speeds it up", measured, ours < 0)


def rates(rerun: Rerun) -> None:
    rerun.announce("rates on a generated SVM and lasso")
    figure, (left, right) = plots.panels(2)
    method = DSADMM(**FIXED)
    with _open(datasets.binary_features(900, 60), loss="hinge", l2=1 / 900, topology="random:0.5") as harness:
        run = harness.trace(method, Target(), 1500, measure=_Differences(), resolution=math.inf)
    t, squares = run.costs.steps[1:], run.objectives[1:]
    plots.draw(left, t, squares, OURS, 0)
    plots.draw(left, t, squares[0] * t[0] / t, "1 / t", 7, marker="", linestyle="--")
    left.set(xscale="log", yscale="log", xlabel="iterations", ylabel="squared change of the iterate", title="SVM")
    early, late = np.array_split(t * squares, [len(t) // 10])
    measured = f"on an SVM, t times them peaks at {early.max():.1e} in the first tenth of {t[-1]:,.0f} iterations, "
    measured += f"and at {late.max():.1e} after that"
    rerun.claim("Squared successive differences fall at least as 1/t", measured, late.max() <= early.max())

    with _open(datasets.sparse_regression(600, 100), l1=0.05, topology="random:0.5") as harness:
        target = harness.reference(1e-11).from_start(1e-11)
        run = harness.trace(method, target, 2000, measure=_agents_objective, resolution=math.inf)
    plots.draw_traces(right, {OURS: [run]}, "steps", FROM_START, 1e-12)
    right.set(xscale="linear", title="lasso")
    rerun.figure("rates", figure)
    middle, last = (np.exp(np.diff(part).mean()) for part in np.array_split(np.log(run.errors.clip(1e-12)), 3)[1:])
    measured = f"the error shrinks by {middle:.3f} an iteration in the middle third and {last:.3f} in the last, "
    measured += f"down to {run.errors[-1]:.0e}"
    rerun.claim("On the lasso it converges linearly", measured, last < middle**0.75 < 1)  # a power law gives 0.58


def _open(data: Any, **settings: Any) -> AbstractContextManager[Harness]:
    return open_harness([data], Settings(intercept=False, nodes=AGENTS, split="contiguous", **settings), "local")


def _contest(rerun: Rerun, harness: Harness, target: Target) -> dict[str, list[Trace]]:
    traces = {label: [_tuned(rerun, harness, method, target)] for label, method in METHODS.items()}
    if harness.problem.is_smooth:
        traces["ProxMudag"] = [_tuned_mudag(rerun, harness, target)]
    return traces


def _budget(rerun: Rerun) -> tuple[int, dict[str, Any]]:
    return rerun.sized(20_000, 600), {"measure": _agents_objective, "resolution": rerun.sized(25, 4)}


def _tuned(rerun: Rerun, harness: Harness, method: Method[Any], target: Target) -> Trace:
    """A gradient step on the loss starts at its limit, so its trials lie a quarter octave apart."""
    rounds, options = _budget(rerun)
    if not (isinstance(method, NIDS | PGExtra) and harness.problem.is_smooth):
        return harness.tune(method, target, rounds, rerun.sized(7, 3), **options)

    def attempt(factor: float, rounds: int) -> Trace:
        return harness.trace(scaled(method, factor**0.25), target, rounds, **options)

    return tune(attempt, rerun.sized(4, 1), rounds)


def _tuned_mudag(rerun: Rerun, harness: Harness, target: Target) -> Trace:
    """Its step is 1 / L. Tune the exchanges in a Mix, then the momentum."""
    (rounds, options), trials = _budget(rerun), rerun.sized(5, 1)
    method = ProxMudag(precondition=False, momentum=0.98)
    usual = method.step_rounds(harness.run(method)) / 2

    def mixing(factor: float, rounds: int) -> Trace:
        return harness.trace(replace(method, mixes=math.ceil(usual / factor)), target, rounds, **options)

    def pushing(factor: float, rounds: int) -> Trace:
        return harness.trace(replace(mixed, momentum=max(0.0, 1 - 0.02 / factor)), target, rounds, **options)

    mixed: Any = tune(mixing, trials, rounds).method
    return tune(pushing, trials, rounds)


def _agents_objective(run: Run, state: AgentState) -> float:
    """The mean objective at the answers of five evenly spaced agents."""
    return float(np.mean([objective_at(run, point) for point in state.v[:: AGENTS // 5]]))


class _Differences:
    """beta (|du|^2 + |dv|^2) + |d lambda|^2 / beta since the last call."""

    last: Any = 0.0

    def __call__(self, run: Run, state: DSADMMState) -> float:
        before = self.last
        self.last = np.array([state.u, state.v, state.lam1 / state.beta, state.lam2_half / state.beta])
        return state.beta * float(np.sum((self.last - before) ** 2))


PARTS = (comparison, spectral_gap, rates)
