"""The experiments of "Composite Optimization with Error Feedback: the Dual Averaging Approach"."""

from functools import partial
from typing import Any

import numpy as np

from thinwire.experiments import plots
from thinwire.experiments.harness import open_harness
from thinwire.experiments.reproductions import datasets
from thinwire.experiments.reproductions.rerun import Rerun, slope
from thinwire.experiments.reproductions.softmax import SIZE, softmax_optimum, softmax_run
from thinwire.experiments.tracing import Target, Trace, scaled, trace, tune
from thinwire.methods import DualAverage, EControlDA, Method
from thinwire.methods.base import objective_at
from thinwire.methods.baselines import DIANA, EF21, EFSGD, EControl
from thinwire.methods.econtrol import EControlState
from thinwire.problem.linear import LinearProblem
from thinwire.protocols.run import Run
from thinwire.settings import Settings

OURS, GAP = "EControl + dual averaging", "$F - F^*$"
CLIENTS = (4, 8, 16, 32)
PAPER_GAMMA = 1e4  # the paper's 0.0001, read as the step 1 / gamma


def contenders(**settings: Any) -> dict[str, Method[Any]]:
    """All with Top 10%."""
    ours = EControlDA(initial_step=False, **settings)
    return {OURS: ours, "proximal EF": EFSGD(**settings), "EF21": EF21(**settings)}


def softmax_methods(rerun: Rerun) -> None:
    rerun.announce("softmax + l1: three tuned methods on 8 clients")
    target, rounds = Target(softmax_optimum()[1]), rerun.sized(3000, 400)

    def attempt(method: Method[Any], factor: float, rounds: int) -> Trace:
        return trace(partial(softmax_run, 8, _unit_start()), scaled(method, factor), target, rounds, resolution=100)

    traces = {
        label: [tune(partial(attempt, method), rerun.sized(7, 3), rounds)]
        for label, method in contenders(gamma=500.0, batch=1).items()
    }
    figure, (ax,) = plots.panels(1)
    plots.draw_traces(ax, traces, "rounds", GAP)
    ax.set(xscale="linear", title="softmax + l1, 8 clients, Top 10%")
    rerun.figure("softmax", figure)
    _claim_lowest(rerun, "softmax + l1", "mean gap of the last quarter", traces)


def noise_floor(rerun: Rerun) -> None:
    rerun.announce("softmax + l1: the noise floor on 4 to 32 clients")
    (best, optimum), rounds = softmax_optimum(), rerun.sized(12_000, 600)
    method = EControlDA(gamma=PAPER_GAMMA, batch=1, initial_step=False, output="virtual")
    series = {
        "real iterates, from a random start": (_unit_start(), None),
        "real iterates, from the optimum": (best, None),
        "virtual iterates, from the optimum": (best, _virtual_objective),
    }
    figure, grid = plots.panels(3)
    floors = []
    for ax, (title, (start, measure)) in zip(grid, series.items(), strict=True):
        traces = {
            f"{n} clients": [trace(partial(softmax_run, n, start), method, Target(optimum), rounds, measure=measure)]
            for n in CLIENTS
        }
        plots.draw_traces(ax, traces, "rounds", GAP)
        ax.set(xscale="linear", title=title)
        floors.append(np.array([run.late_error(0.5) for (run,) in traces.values()]))
    for ax in grid[1:]:
        ax.set_ylim(floors[2].min() / 3, 3 * floors[1].max())
    rerun.figure("noise-floor", figure)
    rows = [[title, *(f"{floor:.1e}" for floor in line)] for title, line in zip(series, floors, strict=True)]
    rerun.table("noise-floor", [["mean gap of the last half", *(f"{n} clients" for n in CLIENTS)], *rows])
    cold, real, virtual = floors
    for where, line in (("from the optimum", real), ("from a random start", cold)):
        exponent = slope(CLIENTS, line)
        text = f"With gamma = 10,000 and {where}, the error settles at a level that falls as 1/n"
        rerun.claim(text, f"it goes as n^{exponent:.2f} after {rounds:,} rounds", -1.25 < exponent < -0.75)
    ratios = real / virtual
    measured = f"the real gap is {ratios.min():.2f} to {ratios.max():.2f} times the virtual one at the floor"
    rerun.claim("Real iterates do about as well as the virtual ones (within 2x)", measured, ratios.max() < 2)


def stall(rerun: Rerun) -> None:
    rerun.announce("a lasso whose clients differ: classical error feedback against EControl")
    generator, truth = np.random.default_rng(0), (np.arange(100) < 10).astype(np.float64)
    designs = generator.standard_normal((8, 50, 100))
    shards = [(X, X @ (truth + generator.standard_normal(100))) for X in designs]
    smoothness = float(np.linalg.norm(designs.reshape(-1, 100), 2)) ** 2 / 400
    rounds, gamma = rerun.sized(4000, 1500), 4 * smoothness
    with open_harness(shards, Settings(l1=0.1, intercept=False), "local") as harness:
        target = Target(harness.reference(1e-10).optimum, tol=1e-10)
        exact = {OURS: contenders(gamma=gamma)[OURS], "EControl + prox step": EControl(gamma=gamma)}
        exact |= {"EF21": EF21(gamma=gamma), "DIANA, Rand 10%": DIANA(gamma=gamma)}
        traces = {label: [harness.tune(method, target, rounds, rerun.sized(6, 3))] for label, method in exact.items()}
        classical = {f"proximal EF, gamma = {k}L": EFSGD(gamma=k * smoothness) for k in (4, 16, 64)}
        classical["classical EF + dual averaging, 16L"] = EFSGD(gamma=16 * smoothness, update="averaging")
        traces |= {label: [harness.trace(method, target, rounds)] for label, method in classical.items()}
    figure, (ax,) = plots.panels(1)
    figure.set_figwidth(6.4)
    plots.draw_traces(ax, traces, "rounds", GAP, 1e-11)
    ax.set_title("lasso, 8 unlike clients, exact gradients, Top 10%")
    rerun.figure("stall", figure)
    rerun.cost_table("stall", {"lasso": traces})
    stalled, needed = [traces[label][0].late_error() for label in classical], traces[OURS][0].to_target.rounds
    measured = f"classical EF stays at gaps of {min(stalled):.1e} to {max(stalled):.1e}; "
    measured += f"EControl with dual averaging reaches 1e-10 in {needed:,.0f} rounds"
    text = "Classical error feedback stalls on a composite problem, and this method does not"
    rerun.claim(text, measured, min(stalled) > 1e-6 and needed < rounds)


def fashion_mnist(rerun: Rerun) -> None:
    folder = datasets.find_fashion_mnist(rerun.data)
    if folder is None:
        advice = "install Debian's dataset-fashion-mnist, or put its four .gz files in the --data folder"
        rerun.skipped.append(f"Fashion-MNIST: {advice}")
        return
    rerun.announce("l1 logistic regression on Fashion-MNIST")
    images, rounds = rerun.sized(12_000, 1000), rerun.sized(1500, 80)
    X, y = datasets.read_fashion_mnist(folder, "train", images)
    test_images, test_labels = datasets.read_fashion_mnist(folder, "t10k", 10_000)
    mixed = images // 2  # each client has a tenth of these, and one class of the rest
    owners = np.where(np.arange(images) < mixed, np.arange(images) % 10, y)
    shards = [(X[owners == client], y[owners == client]) for client in range(10)]
    traces, rows = {}, [["method", "gamma", "objective", "test accuracy", "non-zeros"]]
    with open_harness(shards, Settings(loss="multinomial", l1=1e-3), "local") as harness:
        for label, method in contenders(gamma=16.0, batch=64).items():
            run = harness.tune(method, Target(), rounds, rerun.sized(7, 1), resolution=rerun.sized(12, 4))
            problem = harness.run(run.method).problem
            assert isinstance(problem, LinearProblem) and isinstance(run.method, EControlDA)
            coef, intercept = problem.model(run.point)
            accuracy = np.mean((test_images @ coef + intercept).argmax(axis=1) == test_labels)
            figures = f"{16 / run.method.step_factor:g}", f"{run.late_error():.4f}", f"{accuracy:.1%}"
            traces[label] = [run]
            rows.append([label, *figures, f"{np.count_nonzero(coef):,} of {coef.size:,}"])
    figure, (ax,) = plots.panels(1)
    plots.draw_traces(ax, traces, "rounds", "$F$")
    lowest = min(run.objectives.min() for (run,) in traces.values())
    ax.set(xscale="linear", yscale="linear", ylim=(0.97 * lowest, 1.6 * lowest), title="Fashion-MNIST, 10 clients")
    rerun.figure("fashion-mnist", figure)
    rerun.table("fashion-mnist", rows)
    _claim_lowest(rerun, "Fashion-MNIST", "mean objective of the last quarter", traces)


def _claim_lowest(rerun: Rerun, problem: str, what: str, traces: dict[str, list[Trace]]) -> None:
    errors = {label: run.late_error() for label, (run,) in traces.items()}
    for other in list(errors)[1:]:
        measured = f"{what}, both tuned: {errors[OURS]:.4g} against {errors[other]:.4g}"
        rerun.claim(f"On {problem} it ends lower than {other}", measured, errors[OURS] < errors[other])


def _unit_start() -> np.ndarray:
    direction = np.random.default_rng(1).standard_normal(SIZE)
    return direction / np.linalg.norm(direction)


def _virtual_objective(run: Run, state: EControlState) -> float:
    """At the point that dual averaging would have reached with the uncompressed gradients."""
    real = state.average
    virtual = DualAverage(real.origin, state.gradient_sums.sum(axis=0), real.weight_sum, real.gamma)
    return objective_at(run, virtual.point(run.problem.penalty))


PARTS = (softmax_methods, noise_floor, stall, fashion_mnist)
