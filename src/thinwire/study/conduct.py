"""Running a plan. Each part has a lane, and one that waits for another's result runs in that part's lane."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from thinwire._utils.errors import InputError, NodeError
from thinwire.data import Rows, Shard
from thinwire.methods.driver import Callback
from thinwire.network import Network
from thinwire.network.lanes import side_by_side
from thinwire.results.model import Model
from thinwire.results.result import Result
from thinwire.runtime.job import Job
from thinwire.selection import fit_path
from thinwire.study.cells import revealing_terms
from thinwire.study.description import describe
from thinwire.study.heterogeneity import estimate_by_site
from thinwire.study.node import Node
from thinwire.study.parts import CurvePart, ModelPart, Part, TablePart, ValidationPart, WeightsPart, with_keys
from thinwire.study.plan import MAX_PARTS, Plan
from thinwire.study.records import Record
from thinwire.study.result import StudyResult
from thinwire.study.survival import estimate_curves
from thinwire.study.validation import predictions, validate
from thinwire.study.weighting import balance, propensity_weights

Agree = Callable[[Any, Network, list[Rows]], Job]
Admit = Callable[[Part, Rows], None]


def conduct(
    plan: Plan,
    network: Network,
    nodes: Sequence[Node],
    agree: Agree | None = None,
    admit: Admit | None = None,
    callback: Callback | None = None,
) -> StudyResult:
    """Run all parts in shared rounds. Every process gets all results.

    Parameters
    ----------
    nodes
        This process's own.
    agree
        ``agree(part, lane, rows)`` makes the `Job` of a model or a validation. A site checks the rows in it.
    admit
        ``admit(part, rows)`` is called before the first message of any other part, for the same purpose.
    callback
        As for `fit`, in every model's solve.
    """
    started = time.perf_counter()
    study = _Study(plan, nodes, agree or _agree, admit or (lambda part, rows: None), callback)
    study.run_parts(None, None, network)
    rounds, per_link, total = network.final_counts()

    def of(kind: type[Part]) -> dict[str, Any]:
        return {part.name: study.results[part.name] for part in plan.parts if isinstance(part, kind)}

    return StudyResult(
        plan=plan,
        tables=of(TablePart),
        curves=of(CurvePart),
        models=of(ModelPart),
        weights=of(WeightsPart),
        validations=of(ValidationPart),
        by_site={name: study.by_site[name] for name in of(ModelPart) if name in study.by_site},
        withheld={name: study.withheld[name] for name in of(ModelPart) if study.withheld[name]},
        sites=network.nodes - (not network.engine.is_trusted),
        nodes=network.nodes,
        masked=network.is_masked,
        rounds=rounds,
        bytes_per_link=per_link,
        bytes_total=total,
        seconds=time.perf_counter() - started,
    )


def _agree(part: Any, lane: Network, rows: list[Rows]) -> Job:
    return Job.agree(lane, rows, part.settings)


@dataclass(frozen=True)
class _Fitted:
    """A model, and this process's rows as it saw them."""

    model: Model
    shards: Sequence[Shard]
    rows: Sequence[Rows]


@dataclass
class _Study:
    plan: Plan
    nodes: Sequence[Node]
    agree: Agree
    admit: Admit
    callback: Callback | None
    results: dict[str, Any] = field(default_factory=dict)
    by_site: dict[str, Any] = field(default_factory=dict)
    withheld: dict[str, list[str]] = field(default_factory=dict)

    def run_parts(self, source: Part | None, fitted: _Fitted | None, network: Network, *beside: Any) -> None:
        """The parts that have waited for `source`, and any of its own tasks that can run `beside` them."""
        parts = [part for part in self.plan.parts if part.source is source]
        tasks = [*(partial(self._run, part, fitted) for part in parts), *beside]
        side_by_side(network, tasks, [part.name for part in parts] + [""] * len(beside), 2 * MAX_PARTS)

    def _run(self, part: Part, fitted: _Fitted | None, lane: Network) -> None:
        least = self.plan.min_cell
        if isinstance(part, ModelPart):
            with _named(part):
                fitted = self._fit(part, lane)
            self.run_parts(part, fitted, lane)
        elif isinstance(part, WeightsPart):
            assert fitted is not None
            with _named(part):
                weights = self._weigh(part, fitted)
            task = partial(
                self._record, part, lambda own: balance(own, part, fitted.model, fitted.shards, weights, least)
            )
            self.run_parts(part, None, lane, task)
        elif isinstance(part, ValidationPart):
            model = fitted.model if fitted else part.saved
            assert model is not None
            with _named(part):
                job = self.agree(part, lane, [predictions(part, model, node.raw[part.name]) for node in self.nodes])
            self._record(part, lambda _: validate(job, part, least), lane)
        else:
            analyse: Any = describe if isinstance(part, TablePart) else estimate_curves
            self._record(part, lambda own: analyse(own, part, self._admitted(part), least), lane)

    def _fit(self, part: ModelPart, lane: Network) -> _Fitted:
        rows = [node.rows_for(part) for node in self.nodes]
        job = self.agree(part, lane, list(rows))

        def fit(own: Network) -> Result:
            moved = replace(job, network=own)
            return moved.fit(self.callback) if part.path is None else fit_path(moved, part.path, self.callback)

        def by_site(own: Network) -> None:
            self.by_site[part.name] = _checked(
                own, lambda: estimate_by_site(replace(job, network=own), part, self.plan.min_cell)
            )

        def small_cells(own: Network) -> None:
            self.withheld[part.name] = revealing_terms(replace(job, network=own), part.title, self.plan.min_cell)

        tasks: list[Any] = [fit, small_cells, *[by_site] * bool(part.by_site)]
        result = self.results[part.name] = side_by_side(lane, tasks)[0]
        return _Fitted(result.model, job.shards, rows)

    def _weigh(self, part: WeightsPart, fitted: _Fitted) -> list[np.ndarray]:
        weights = [propensity_weights(part, fitted.model, shard) for shard in fitted.shards]
        for node, rows, own in zip(self.nodes, fitted.rows, weights, strict=True):
            self.admit(part, rows)
            node.weights[part.name] = np.full(len(node.raw[part.name]), np.nan)
            node.weights[part.name][rows.positions()] = own
        return weights

    def _admitted(self, part: Part) -> list[Rows]:
        rows = [node.rows_for(part) for node in self.nodes]
        for own in rows:
            self.admit(part, own)
        return rows

    def _record(self, part: Part, analyse: Callable[[Network], Record], lane: Network) -> None:
        with _named(part):
            self.results[part.name] = _checked(lane, lambda: analyse(lane))


def _checked(network: Network, analyse: Callable[[], Record]) -> Record:
    """A site trusts no message of the coordinator's to have the right form: a record must at least print."""
    if network.engine.is_trusted or network.is_coordinator:
        return analyse()
    try:
        (record := analyse()).sections()
    except InputError:
        raise
    except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError) as error:
        raise NodeError(f"{network.engine.names[0]} sent a malformed message") from error
    return record


@contextmanager
def _named(part: Part) -> Iterator[None]:
    """An error keeps its class, which tells a site's reason for declining."""
    try:
        yield
    except InputError as error:
        error.args = (f"{part.title}: {with_keys(error)}",)
        raise
