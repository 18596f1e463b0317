"""One process's part in a fit. Every process of every engine runs the same functions on its own nodes."""

import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from thinwire._utils.errors import InputError
from thinwire._utils.interrupts import Interrupts
from thinwire.certificate.verdict import EXACT_FIT
from thinwire.data import Rows, Schema, Shard, prepare
from thinwire.methods import Auto, check_pairing, driver
from thinwire.network import Engine, Network, Revealed, make_topology
from thinwire.network.counting import Guard
from thinwire.problem.losses import estimates_theta
from thinwire.protocols.masked_agreement import MaskedAgreement
from thinwire.protocols.run import Run
from thinwire.results.extras import extras
from thinwire.results.inference import Uploaded, infer, summands_for
from thinwire.results.model import Model
from thinwire.results.result import Result
from thinwire.results.summands import sum_counts, totals_from_setup
from thinwire.results.terms import check_exact_fit, find_undetermined
from thinwire.runtime.backends import Backend, process
from thinwire.runtime.checkpoint import Folder, saved_nodes, supervise
from thinwire.runtime.dispersion import fit_with_theta, pilot_settings
from thinwire.runtime.formulation import bounds, coefficient_count, formulate, starts_from_local_fits
from thinwire.runtime.inputs import own_rows
from thinwire.runtime.start import solve_from_start
from thinwire.settings import MAX_NODES, RunSettings, Settings


@dataclass
class Job:
    """Agreed rows on a network."""

    settings: Settings
    network: Network
    shards: list[Shard]
    schema: Schema
    started: float
    min_batch: int = 1  # the fewest rows that a message may describe, the same in every process

    @classmethod
    def agree(
        cls,
        engine: Engine | Network,
        rows: Iterable[Rows],
        settings: Settings,
        min_level_rows: int = 0,
        guard: Guard | None = None,
    ) -> Self:
        """Costs one round trip, or two for some tables. A site gives its threshold and, under masks, its `guard`."""
        started, network = time.perf_counter(), engine if isinstance(engine, Network) else connect(engine, settings)
        agree, masking = partial(network.agree, Revealed.COLUMNS), None
        if network.is_masked:
            masking = MaskedAgreement(network, guard)
        shards, schema = prepare(
            rows, settings.data_options, agree, min_level_rows, network.engine.names, masking, network.local
        )
        return cls(settings, network, shards, schema, started)

    def formulate(self, any_strength: bool = False) -> Run:
        settings = self.settings
        problem = formulate(self.network, self.shards, self.schema, settings, any_strength)
        problem.min_batch = self.min_batch
        check_pairing(settings.solver, problem, self.network.topology is not None)
        summands = summands_for(problem, settings, self.schema) if settings.inference else None
        rescales = settings.solver.preconditioned
        return Run(problem, self.network, settings.seed, settings.tol, rescales, summands, is_series=any_strength)

    def fit(self, callback: driver.Callback | None = None) -> Result:
        self.settings.check_for_one_fit()
        if self.settings.start is not None and isinstance(auto := self.settings.solver, Auto):
            prefer = auto.preference_from_start(coefficient_count(self.schema, self.settings))
            self.settings = replace(self.settings, prefer=prefer)
        counts = None
        if self.settings.inference and starts_from_local_fits(self.network, self.schema, self.settings):
            counts = sum_counts(self.network, self.shards, self.settings)  # in the round of the set-up
        run, method = self.formulate(), self.settings.solver
        if estimates_theta(self.settings.loss_function):
            run, progress = fit_with_theta(run, method, self.settings.max_rounds, callback)
        else:
            progress = solve_from_start(run, method, self.settings.max_rounds, callback)
        model = self.model(run, progress)
        checks = extras(run, self.shards, model, self.settings)
        undetermined = checks["undetermined"] = find_undetermined(run, progress, self.schema)
        if self.settings.inference:
            uploaded = progress.uploaded and Uploaded(*progress.uploaded)
            if uploaded and uploaded.totals is None and counts is not None:  # proven with no upload of its own
                uploaded = uploaded._replace(totals=totals_from_setup(run.problem.linear, counts, self.schema))
            objective = progress.objective if uploaded else None
            checks["inference"] = infer(run, progress.point, model, self.settings, undetermined, uploaded, objective)
        if undetermined:
            undetermined.warn()
        return Result(coef=model.coef, model=model, **checks, **figures(run, self.settings, progress, self.started))

    def with_theta(self) -> Self:
        """For a path: the same job, in which a negative binomial's open theta is fixed by a pilot fit."""
        if not estimates_theta(self.settings.loss_function):
            return self
        pilot = replace(self, settings=pilot_settings(self.settings, self.schema))
        run = fit_with_theta(pilot.formulate(), pilot.settings.solver, None)[0]
        return replace(self, settings=replace(self.settings, loss=run.problem.linear.loss))

    def model(self, run: Run, progress: driver.Progress) -> Model:
        problem = run.problem.linear
        if progress.stopped_by == EXACT_FIT and self.schema.classes and not self.settings.is_confined:
            raise InputError("the classes are separable, so no unpenalised fit is the best one; add an l2 penalty")
        if progress.stopped_by == EXACT_FIT and not self.settings.is_confined:
            check_exact_fit(run)
        if problem.loss.target_kind == "count" and problem.rows.intercept and not problem.pooled.target_mean.any():
            raise InputError("every count is zero, so no finite intercept is the best one")
        coef, intercept = problem.model(progress.point)
        coef = np.ascontiguousarray(coef.T)
        if self.settings.is_bounded:  # rescaling may have crossed a bound by a rounding error
            penalised = coef[..., : len(problem.penalised)]
            penalised.clip(*bounds(self.settings, self.schema), out=penalised)
        return Model(coef + 0.0, intercept, problem.loss, self.schema)


def connect(engine: Engine, settings: RunSettings) -> Network:
    if not 1 <= engine.nodes <= MAX_NODES:
        raise InputError(f"a fit takes from 1 to {MAX_NODES:,} nodes, not {engine.nodes:,}")
    graph = settings.graph
    network = Network(engine, None if graph is None else make_topology(graph, engine.nodes, settings.seed))
    if settings.masked:
        network.mask()
    return network


def figures(run: Run, settings: RunSettings, progress: driver.Progress, started: float) -> dict[str, Any]:
    """The fields of a `Solution` but its point. Every process must ask."""
    rounds, per_link, total = run.network.final_counts()
    return {
        "objective": float(progress.users_objective),
        "gap": progress.gap,
        "converged": progress.converged,
        "stopped_by": progress.stopped_by,
        "method": settings.solver.name,
        "nodes": run.network.nodes,
        "masked": run.network.is_masked,
        "rounds": rounds,
        "bytes_per_link": per_link,
        "bytes_total": total,
        "bytes_by_purpose": run.network.ledger.bytes_by_purpose if run.network.is_coordinator else {},
        "seconds": time.perf_counter() - started,
        "resumed_from_round": run.network.resumed_from_round,
        "history": progress.history,
        "details": {} if progress.state is None else settings.solver.details(run, progress.state),
    }


@contextmanager
def open_job(
    data: Any,
    settings: Settings,
    engine: str | Backend = "auto",
    checkpoint: Folder | None = None,
    interruptible: bool = False,
) -> Iterator[Job]:
    """Read this process's rows and agree on them with the others.

    The job's solves are saved in `checkpoint` and resumed from it. With a checkpoint, or if `interruptible`, Ctrl-C and
    SIGTERM end a solve at its best point so far.
    """
    if not isinstance(checkpoint, str | os.PathLike | None):
        raise InputError(f"checkpoint takes a folder, not {checkpoint!r}")
    with process(engine) as backend:
        rows = own_rows(data, settings, backend, saved_nodes(checkpoint, backend.rank))
        names, unread = [part.name for part in rows], iter(rows)
        del rows  # a table as read is then freed once it is encoded
        job = Job.agree(backend.make_engine(names), unread, settings)
        if checkpoint is None and not interruptible:
            yield job
            return
        with Interrupts() as interrupts:
            supervise(job, checkpoint, interrupts)
            yield job
