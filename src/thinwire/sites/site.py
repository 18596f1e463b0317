"""A site's part: dial the coordinator, and run its job on the site's own rows, within the site's policy."""

import logging
from typing import Any

from thinwire._utils.errors import InputError, NodeError, StorageError
from thinwire._utils.interrupts import Interrupted, Interrupts
from thinwire._utils.storage import AnyPath
from thinwire.data import RareValueError, check_reading
from thinwire.methods.driver import Callback
from thinwire.network.remote import Address, Credentials, Patience, Reason, Restart, Spoke
from thinwire.results.result import Result
from thinwire.runtime.backends import process
from thinwire.runtime.checkpoint import CheckpointError, Folder
from thinwire.sites.gate import Gate
from thinwire.sites.participant import attempt, check_paths, finish, one_node, save
from thinwire.sites.policy import Policy, PolicyError, SmallFoldError
from thinwire.sites.request import Request

logger = logging.getLogger("thinwire")


class ChangedRequest(InputError):
    """A site agrees to one job, not to a series of them."""


REASONS = {  # the first that fits
    SmallFoldError: Reason.FOLDS,
    PolicyError: Reason.POLICY,
    RareValueError: Reason.POLICY,
    StorageError: Reason.STORAGE,
    MemoryError: Reason.MEMORY,
    CheckpointError: Reason.CHECKPOINT,
    ChangedRequest: Reason.SETTINGS,
    InputError: Reason.INPUT,
}


def join(
    address: str,
    data: Any,
    *,
    certs: Folder,
    checkpoint: Folder | None = None,
    timeout: float | None = None,
    out: AnyPath | None = None,
    log: AnyPath | None = None,
    callback: Callback | None = None,
    min_rows: int = Policy.min_rows,
    min_batch: int = Policy.min_batch,
    min_level_rows: int = Policy.min_level_rows,
    **reading: Any,
) -> Result:
    """Take part in a coordinator's job as a site.

    Parameters
    ----------
    address : str
        The coordinator's ``HOST:PORT``.
    data : path, DataFrame or tuple
        The site's rows. A folder's files are pooled. A tuple is ``(X, y[, weights[, offset]])``.
    certs : path
        The site's certificate folder.
    checkpoint : path, optional
        A folder to save progress in and to resume from.
    timeout : float, optional
        The seconds for which the coordinator may stay away.
    out : path, optional
        Where to save the model before the coordinator is told that it has arrived.
    log : path, optional
        A file to which the time, purpose and size of each message are appended.
    callback : callable, optional
        Called after each step, as in `fit`.
    min_rows, min_batch, min_level_rows : int
        The site's thresholds, which `Policy` explains.
    **reading
        How to read the file, as in `fit`: `delimiter`, `decimal`, `na_values`, `encoding` and `sheet`. A site never
        takes these from the coordinator.

    Returns
    -------
    Result

    Raises
    ------
    InputError
        If the site declines, or cannot use its data. The coordinator learns only the kind of the reason.
    ResultStorageError
        If `out` cannot be written. The others get the model all the same, and the error holds the `result`.
    """
    policy, patience = Policy(min_rows, min_batch, min_level_rows), Patience.of(timeout)
    coordinator, credentials = Address.parse(address), Credentials.load(certs, "site")
    check_reading(reading)
    check_paths(data, checkpoint, out, log)
    gate = Gate(policy, log)
    with process("local"), Interrupts() as interrupts:
        spoke = Spoke(coordinator, credentials, checkpoint is not None, int(min_batch), patience, interrupts, gate)
        result: Result | None = None
        request: Request | None = None
        unwritten: StorageError | None = None
        try:
            while True:
                try:
                    asked = Request.decode(spoke.job())
                    if request is None:
                        request, rows = asked, one_node(data, asked.settings.with_reading(reading))
                    elif changed := request.differences(asked):
                        raise ChangedRequest(f"the coordinator came back with other settings: {', '.join(changed)}")
                    job, start = gate.open(rows, request, spoke.start)
                    result = attempt(request, job, start, checkpoint, interrupts, callback)
                    unwritten = save(result, out)
                    try:
                        spoke.confirm()
                    except StorageError as error:  # of the log's last line
                        unwritten = unwritten or error
                    break
                except Restart:
                    logger.info("a process has been started again; all go back to the last checkpoint, or to the start")
        except (Interrupted, NodeError) as error:
            if isinstance(error, NodeError):
                spoke.give_up(Reason.FAILURE)
            if result is None:
                raise
            logger.warning(f"the fit is complete, but the coordinator has not confirmed that all have it: {error}")
        except Exception as error:
            spoke.give_up(next((reason for kind, reason in REASONS.items() if isinstance(error, kind)), Reason.FAILURE))
            raise
        finally:
            spoke.close()
    assert result is not None
    return finish(result, unwritten)
