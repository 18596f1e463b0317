"""What the coordinator and a site do alike."""

import os
from dataclasses import replace
from typing import Any

from thinwire._utils.errors import InputError, StorageError
from thinwire._utils.interrupts import Interrupts
from thinwire._utils.storage import AnyPath, make_folder
from thinwire.api.fitting import warn_unless_converged
from thinwire.data import Rows, check_outputs
from thinwire.methods.driver import Callback
from thinwire.network.remote.frames import Start
from thinwire.results.result import Result
from thinwire.runtime.checkpoint import Folder, supervise
from thinwire.runtime.inputs import own_rows
from thinwire.runtime.job import Job
from thinwire.selection import fit_path
from thinwire.settings import Settings
from thinwire.sites.request import Request


class ResultStorageError(StorageError):
    """The fit is complete, but a file could not be written. The fit is in `result`."""

    def __init__(self, error: StorageError, result: Result) -> None:
        super().__init__(str(error))
        self.result = result


def check_paths(data: Any, checkpoint: Folder | None, *outputs: AnyPath | None) -> None:
    """Fail before anyone else is kept waiting."""
    inputs = [data] if isinstance(data, str | os.PathLike) else []
    if inputs and not os.path.exists(data):
        raise InputError(f"{data}: there is no such file")
    check_outputs(inputs, *outputs)
    if checkpoint is not None:
        make_folder(checkpoint)


def one_node(data: Any, settings: Settings) -> Rows:
    """A folder, such as a partitioned Parquet set, is one node here."""
    if isinstance(data, str | os.PathLike) and os.path.isdir(data):
        (pooled,) = own_rows(data, replace(settings, nodes=1, split="contiguous"))
        return replace(pooled, name=str(data), pooled_labels=None)
    rows = own_rows(data, settings)
    if len(rows) != 1:
        raise InputError(f"a site or coordinator holds one file, folder, DataFrame or (X, y), not {len(rows)}")
    return rows[0]


def attempt(
    request: Request,
    job: Job,
    start: Start,
    checkpoint: Folder | None,
    interrupts: Interrupts,
    callback: Callback | None,
) -> Result:
    """Run the request on the terms of `start`."""
    job.min_batch = max(start.min_batch, 1)
    supervise(job, checkpoint if start.saves else None, interrupts)
    return job.fit(callback) if request.plan is None else fit_path(job, request.plan, callback)


def save(result: Result, out: AnyPath | None) -> StorageError | None:
    """Save the model. An error is returned, to be raised once the other processes have been released."""
    try:
        if out is not None:
            result.save(out)
    except StorageError as error:
        return error
    return None


def finish(result: Result, unwritten: StorageError | None) -> Result:
    """Hand over the result, inside an error if a file is `unwritten`."""
    if unwritten is not None:
        raise ResultStorageError(unwritten, result) from unwritten
    return warn_unless_converged(result)
