"""Several methods on the same rows, network and budget."""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any

from thinwire._utils.errors import InputError
from thinwire._utils.storage import make_folder
from thinwire.experiments import fairness, plots
from thinwire.experiments.entries import Compressors, Methods, make_entries
from thinwire.experiments.harness import Harness, Reference, open_harness
from thinwire.experiments.output import count, size, write_csv
from thinwire.experiments.tracing import Cost, Link, Target, Trace, median_trace
from thinwire.methods import METHODS, Method, TunableMethod, check_pairing, driver
from thinwire.results.tables import Section, Summarised, Table
from thinwire.runtime.backends import Backend
from thinwire.runtime.job import connect
from thinwire.selection.images import save_figure
from thinwire.settings import Settings, takes
from thinwire.settings.catalogue import FOR_COMPARE

DEFAULT_ROUNDS = 20_000
MAX_REPEATS = 100  # seeds, and tuning trials
SPARE_TRIALS = 10  # for a search that ends at its edge: enough to move a step size a thousandfold
WARM_UP_ROUNDS = 60
AXES = ("rounds", "bytes", "seconds", "modelled_seconds")
FILES = ("summary.csv", "histories.csv", "comparison.png", *(f"{axis}.pdf" for axis in (*AXES, "gradients")))

SILENT = (
    "The steps of {} send nothing, so its rounds and bytes are too low, and it would not work across machines. "
    "Combine the nodes' values through run.network."
)


@dataclass(repr=False)
class Comparison(Summarised):
    """What `compare` measured. It prints as a table.

    Attributes
    ----------
    traces : dict
        Each label's runs, one for each seed.
    refusals : dict
        Why other labels could not run.
    reference : Reference
        The optimum that errors are measured against.
    tol : float
        The error to which costs are counted.
    link : Link
        The modelled network.
    """

    traces: dict[str, list[Trace]]
    refusals: dict[str, str]
    reference: Reference
    tol: float
    link: Link
    is_coordinator: bool = True  # under MPI only the first rank has the byte counts, and only it saves
    silent: list[str] = field(default_factory=list)  # the labels of methods whose steps send nothing

    def table(self) -> list[list[str]]:
        """A header and a row per label, for its median run."""
        rows = [["method", "outcome", "step", "least error", "rounds", "bytes", "seconds", "modelled", "proven at"]]
        for label, traces in self.traces.items():
            run = median_trace(traces)
            cost, outcome = run.to_target, _outcome(run)
            alike = sum(_outcome(other) == outcome for other in traces)
            times = [f"{value:.3g}" if value < math.inf else "-" for value in (cost.seconds, self.link.seconds(cost))]
            edge = " (edge)" * run.at_edge
            rows.append([
                label,
                outcome + (f" ({alike} of {len(traces)})" if alike < len(traces) else ""),
                f"x{run.method.step_factor:g}{edge}" if isinstance(run.method, TunableMethod) else "-",
                f"{_least_error(run):.1e}",
                *(count(cost.rounds), size(cost.bytes), *times),
                f"{count(run.total.rounds)} / {size(run.total.bytes)}" if run.converged else "-",
            ])  # fmt: skip
        return rows + [[label, "refused", *["-"] * 7] for label in self.refusals]

    def notes(self) -> list[str]:
        gap, link = self.reference.gap, self.link
        proof = "which no duality gap confirms" if gap is None else f"proven within {gap:.0e}"
        return [
            f"Errors are relative to the best objective found, {self.reference.optimum:.10g}, {proof}.",
            f"Costs are to the first error below {self.tol:g}; bytes are the busiest link's, both ways.",
            f"Modelled seconds add {link.latency_ms:g} ms a round and the bytes at {link.bandwidth_mbit:g} Mbit/s.",
            *self._fairness_notes(),
            *self.refusals.values(),
        ]

    def _fairness_notes(self) -> list[str]:
        firsts, given = {label: traces[0] for label, traces in self.traces.items()}, dict[str, list[str]]()
        for label, run in firsts.items():
            given.setdefault(_given(run), []).append(label)
        notes = [f"Given {aids}: {', '.join(labels)}." for aids, labels in given.items()]
        if len({run.method.preconditioned for run in firsts.values()}) > 1:
            notes.append("Only some methods had scaled columns, which can decide the order; --plain scales none.")
        if edges := [label for label, run in firsts.items() if run.at_edge]:
            notes.append(f"Tuning stopped at the edge of its search, so a better step may exist: {', '.join(edges)}.")
        return notes + [SILENT.format(label) for label in self.silent]

    def sections(self) -> list[Section]:
        header, *rows = self.table()
        return [Table(header, rows, left=2), *self.notes()]

    def summary(self) -> list[dict[str, Any]]:
        """A record per run. Costs are None where the target was not met."""
        records = []
        for label, traces in self.traces.items():
            for run in traces:
                factor = getattr(run.method, "step_factor", None)
                record = {"method": label, "seed": run.seed, "outcome": _outcome(run), "step_factor": factor}
                record |= {"least_error": _least_error(run)} | self._costs(run.to_target, "_to_tol")
                record |= self._costs(run.total) | {"given": _given(run), "tuned_to_edge": run.at_edge}
                records.append(record | {"settings": repr(run.method)})
        blank = dict.fromkeys(records[0])
        return records + [blank | {"method": label, "outcome": why} for label, why in self.refusals.items()]

    def histories(self) -> list[dict[str, Any]]:
        """A record per measurement."""
        return [
            {"method": label, "seed": run.seed, "objective": objective, "error": error} | self._costs(Cost(*cost))
            for label, traces in self.traces.items()
            for run in traces
            for objective, error, *cost in zip(run.objectives.tolist(), run.errors.tolist(), *run.costs, strict=True)
        ]

    def plot(self, *axes: str, x_scale: str = "log") -> Any:
        """A Matplotlib figure of the error against "gradients" or some of `AXES`; by default, those four.

        `x_scale` is "log" or "linear". On a linear axis, linear convergence is a straight line.
        """
        return plots.plot_traces(self.traces, axes or AXES, self.link, self.tol / 100, x_scale)

    def save(self, folder: str | os.PathLike[str], x_scale: str = "log") -> None:
        """Write `FILES`."""
        if not self.is_coordinator:
            return
        folder = make_folder(folder)
        for name, records in (("summary.csv", self.summary()), ("histories.csv", self.histories())):
            write_csv(folder / name, [list(records[0]), *(record.values() for record in records)])
        save_figure(self.plot(x_scale=x_scale), folder / "comparison.png")
        for axis in (*AXES, "gradients"):
            save_figure(self.plot(axis, x_scale=x_scale), folder / f"{axis}.pdf")

    def _costs(self, cost: Cost, suffix: str = "") -> dict[str, Any]:
        names = [name + suffix for name in ("rounds", "bytes_per_link", "seconds", "modelled_seconds", "gradients")]
        if cost.rounds == math.inf:
            return dict.fromkeys(names)
        values = int(cost.rounds), int(cost.bytes), float(cost.seconds), float(self.link.seconds(cost))
        return dict(zip(names, (*values, None if math.isnan(cost.gradients) else float(cost.gradients)), strict=True))


@takes(FOR_COMPARE)
def compare(
    data: Any,
    methods: Methods,
    compressors: Compressors = (),
    *,
    seeds: int = 1,
    tune: int = 0,
    plain: bool = False,
    latency_ms: float = Link.latency_ms,
    bandwidth_mbit: float = Link.bandwidth_mbit,
    engine: str | Backend = "auto",
    announce: Callable[[str], None] | None = None,
    **settings: Any,
) -> Comparison:
    """Fit the same rows with several methods, and measure the error against rounds, bytes and time.

    Every run may take `max_rounds` rounds, 20,000 by default. Under ``mpiexec``, every rank makes this call.

    Parameters
    ----------
    data
        One entry for each node, as for `fit`.
    methods
        Names, such as "eclk" or "eclk@topk:1", and `Method` objects. A dict gives them labels.
    compressors
        Each method that takes a compressor runs with each of these.
    seeds
        Each run is repeated with this many seeds.
    tune
        Each method first gets this many trials of its step size, and up to 10 more while the best is at the edge.
    plain
        Compare the bare update rules: no scaling of the columns, no restarts and no adaptive steps, for any method.
    latency_ms, bandwidth_mbit
        The round trip and the bandwidth of the network for which seconds are modelled.
    announce
        Called with each run's label as it starts.

    Returns
    -------
    Comparison
        It prints as a table, and has `summary`, `plot` and `save`.

    Examples
    --------
    >>> import thinwire
    >>> from sklearn.datasets import load_diabetes
    >>> comparison = thinwire.compare(load_diabetes(return_X_y=True), ["auto", "fista"], l1=0.1, nodes=2)
    >>> [(run["method"], run["outcome"]) for run in comparison.summary()]
    [('auto', 'converged'), ('fista', 'converged')]
    """
    for name, value, least in (("seeds", seeds, 1), ("tune", tune, 0)):
        if not (isinstance(value, Integral) and least <= value <= MAX_REPEATS):
            raise InputError(f"{name} must be a whole number from {least} to {MAX_REPEATS}, not {value!r}")
    if "method" in settings:
        raise InputError("a comparison takes its `methods`, not a `method`")
    link, single = Link(latency_ms, bandwidth_mbit), settings.pop("compressor", None)
    if single and compressors:
        raise InputError("give either one compressor or a list of compressors")
    options = settings.pop("method_options", {})
    entries = make_entries(methods, [single] if single else compressors, options)
    if plain and (against := [name for name in fairness.PLAIN if options.get(name)]):
        raise InputError(f"a plain comparison turns {against[0]} off: leave out one of the two")
    shared = Settings.from_keywords({"method": "auto"} | settings)
    shared.check_for_one_fit()
    with open_harness(data, shared, engine) as harness:
        if plain:
            entries = {label: _plain(harness, entry) for label, entry in entries.items()}
        refusals = {label: reason for label, entry in entries.items() if (reason := _refusal(harness, entry))}
        if len(refusals) == len(entries):
            raise InputError(next(iter(refusals.values())))
        if shared.topology is not None:
            if all(getattr(entry, "network_kind", "star") == "star" for entry in entries.values()):
                raise InputError("none of these methods runs on a topology; they all need a coordinator")
            connect(harness.engine, shared)  # refuses a bad graph now, not after the first runs
        announce = announce or (lambda label: None)
        announce("the optimum")
        reference, traces, silent = harness.reference(shared.tol), {}, []
        for label, method in entries.items():
            if label not in refusals and isinstance(method, Method):
                announce(label)
                if type(method) not in METHODS.values() and fairness.sends_nothing(harness.run(method), method):
                    warnings.warn(SILENT.format(label), stacklevel=2)
                    silent.append(label)
                traces[label] = _runs(harness, method, reference.relative(shared.tol), seeds, tune)
    runs = [run for some in traces.values() for run in some]
    reference = replace(reference, optimum=float(min(reference.optimum, *(min(run.objectives) for run in runs))))
    for run in runs:
        run.target = reference.relative(shared.tol)
    return Comparison(traces, refusals, reference, shared.tol, link, harness.engine.rank == 0, silent)


def _plain(harness: Harness, entry: Method[Any] | str) -> Method[Any] | str:
    if isinstance(entry, str):
        return entry
    method = fairness.plain(entry)
    if method.preconditioned:
        return f"{method.name} always scales the columns, so it has no place in a plain comparison"
    return _refusal(harness, method) or fairness.with_fixed_momentum(method, harness.run(method))


def _refusal(harness: Harness, entry: Method[Any] | str) -> str | None:
    if isinstance(entry, str):
        return entry
    problem = harness.problem  # faults of the data or the settings stop everything
    try:
        check_pairing(entry, problem, on_graph=False)
    except InputError as refusal:
        return str(refusal)
    return None


def _runs(harness: Harness, method: Method[Any], target: Target, seeds: int, trials: int) -> list[Trace]:
    budget, first = harness.settings.max_rounds or DEFAULT_ROUNDS, harness.settings.seed
    harness.trace(method, target, WARM_UP_ROUNDS, certify=True)  # so that no run's time includes compiling
    at_edge = False
    if trials > 1 and isinstance(method, TunableMethod):
        best = harness.tune(method, target, budget, trials, SPARE_TRIALS, seed=first)
        method, at_edge = best.method, best.at_edge
    runs = [harness.trace(method, target, budget, seed, certify=True) for seed in range(first, first + seeds)]
    return [replace(run, at_edge=at_edge) for run in runs]


def _given(run: Trace) -> str:
    return ", ".join(fairness.aids(run.method)) or "only the update rule"


def _outcome(run: Trace) -> str:
    return "converged" if run.converged else "diverged" if run.stopped_by == driver.DIVERGED else run.stopped_by


def _least_error(run: Trace) -> float:
    return min(error if error < math.inf else math.inf for error in run.errors.tolist())
