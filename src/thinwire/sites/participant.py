"""What the coordinator and a site do alike."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from thinwire._utils.errors import InputError, StorageError
from thinwire._utils.interrupts import Interrupts
from thinwire._utils.storage import AnyPath, make_folder
from thinwire.api.fitting import warn_unless_converged
from thinwire.api.study import as_plan
from thinwire.data import Rows, check_outputs
from thinwire.data.formula.bases import Spline
from thinwire.data.readers.openers import as_path
from thinwire.methods.driver import Callback
from thinwire.network import Engine, Network
from thinwire.results.result import Result
from thinwire.runtime.checkpoint import Folder, supervise
from thinwire.runtime.inputs import own_rows
from thinwire.runtime.job import Job
from thinwire.selection import fit_path
from thinwire.settings import Settings
from thinwire.sites.request import Request
from thinwire.study import Plan, conduct
from thinwire.study.report import check_folder

Agree = Callable[[str, Settings, Network, Rows], Job]  # takes the name of a study's part, or none


class ResultStorageError(StorageError):
    """The fit is complete, but a file could not be written. The fit is in `result`."""

    def __init__(self, error: StorageError, result: Any) -> None:
        super().__init__(str(error))
        self.result = result


def check_paths(data: Any, checkpoint: Folder | None, *outputs: AnyPath | None) -> None:
    """Fail before anyone else is kept waiting."""
    inputs = [data] if isinstance(data, str | os.PathLike) else []
    if inputs and not (place := as_path(data)).exists():
        raise InputError(f"{place}: there is no such file")
    check_outputs(inputs, *outputs)
    if checkpoint is not None:
        make_folder(checkpoint)


def check_transport(address: str | None, what: str, exchange: AnyPath | None, **for_files: bool) -> None:
    if (address is None) == (exchange is None):
        raise InputError(f"give either {what}, or a folder for files with --exchange")
    if exchange is None and (given := [name for name, is_given in for_files.items() if is_given]):
        raise InputError(f"--{given[0]} is for an exchange by files, so give --exchange")


def load_plan(plan: Any) -> Plan | None:
    return None if plan is None else as_plan(plan)


def one_node(data: Any, settings: Settings) -> Rows:
    """A folder, such as a partitioned Parquet set, is one node here."""
    if isinstance(data, str | os.PathLike) and (folder := as_path(data)).is_dir():
        (pooled,) = own_rows(data, replace(settings, nodes=1, split="contiguous"))
        return replace(pooled, name=str(folder), pooled_labels=None)
    rows = own_rows(data, settings)
    if len(rows) != 1:
        raise InputError(f"a site or coordinator holds one file, folder, DataFrame or (X, y), not {len(rows)}")
    return rows[0]


def counts_again(job: Job) -> bool:
    """Whether pooled counts take a round of their own: where features or weights depend on the agreement."""
    formula = job.settings.data_options.parsed
    has_splines = formula is not None and any(isinstance(basis, Spline) for basis in formula.bases.values())
    depends = has_splines or job.settings.data_options.min_frequency or isinstance(job.settings.class_weight, Mapping)
    return job.network.engine.checks_counts and bool(depends)


def attempt(
    request: Request,
    engine: Engine,
    node: Any,
    agree: Agree,
    checkpoint: Folder | None,
    interrupts: Interrupts,
    callback: Callback | None,
    admit: Callable[[str, Rows], None] = lambda name, rows: None,
) -> Any:
    """Run the request on this process's `node`. A study's tables pass `admit`, and every model `agree`."""

    def agreed(name: str, settings: Settings, network: Network, rows: Rows) -> Job:
        job = agree(name, settings, network, rows)
        job.min_batch = engine.min_batch  # by files, that is known only now
        return job

    if request.study is not None:
        return conduct(
            request.study,
            Network(engine),
            [node],
            agree=lambda part, network, rows: agreed(part.name, part.settings, network, rows[0]),
            admit=lambda part, rows: admit(part.name, rows),
            callback=callback,
        )
    job = agreed("", request.settings, Network(engine), node)
    supervise(job, checkpoint, interrupts)
    return job.fit(callback) if request.path is None else fit_path(job, request.path, callback)


def save(result: Any, out: AnyPath | None, report: AnyPath | None) -> StorageError | None:
    """Save the model, or a study's report. An error is returned, to be raised once the others have been released."""
    try:
        if out is not None:
            result.save(out)
        if report is not None:
            result.report(report)
    except StorageError as error:
        return error
    return None


def check_outputs_suit(request: Request, out: AnyPath | None, report: AnyPath | None) -> None:
    if request.study is None and report is not None:
        raise InputError("--report is for a study, and this job is a single model; --out saves that")
    if request.study is not None and out is not None:
        raise InputError("--out is for a single model, and this job is a study; --report saves all its results")
    if report is not None:
        check_folder(report)


def finish(result: Any, unwritten: StorageError | None) -> Any:
    """Hand over the result, inside an error if a file is `unwritten`."""
    if unwritten is not None:
        raise ResultStorageError(unwritten, result) from unwritten
    return warn_unless_converged(result) if isinstance(result, Result) else result
