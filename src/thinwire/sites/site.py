"""A site's part: dial the coordinator, and run its job on the site's own rows, within the site's policy."""

from __future__ import annotations

import logging
from dataclasses import replace
from typing import Any

from thinwire._utils.errors import InputError, NodeError, StorageError
from thinwire._utils.interrupts import Interrupted, Interrupts
from thinwire._utils.storage import AnyPath
from thinwire.data import RareValueError, check_reading
from thinwire.methods.driver import Callback
from thinwire.network.remote import Address, Credentials, Patience, Reason, Restart, Spoke
from thinwire.results.result import Result
from thinwire.runtime.backends import process
from thinwire.runtime.checkpoint import CheckpointError
from thinwire.settings import takes
from thinwire.settings.catalogue import FOR_JOIN, Thresholds
from thinwire.settings.options import declared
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


@takes(FOR_JOIN)
def join(
    address: str,
    data: Any,
    *,
    certs: AnyPath,
    checkpoint: AnyPath | None = None,
    timeout: float | None = None,
    out: AnyPath | None = None,
    log: AnyPath | None = None,
    callback: Callback | None = None,
    **keywords: Any,
) -> Result:
    """Take part in a coordinator's job as a site. The rows stay here, and only sums over them leave.

    The thresholds count rows or, where rows have weights, the equal rows that they are worth. A site never takes them,
    or the options for reading its file, from the coordinator.

    Parameters
    ----------
    address
        The coordinator's ``HOST:PORT``.
    data
        The site's rows: a file, a DataFrame, ``(X, y[, weights[, offset]])``, or a folder, whose files are pooled.
    certs
        The site's certificate folder.
    out
        Where to save the model before the coordinator is told that it has arrived.

    Returns
    -------
    Result
        The model of all sites' rows, or a `PathResult` if the coordinator asks for a path.

    Raises
    ------
    InputError
        If the site declines, or cannot use its data. The coordinator learns only the kind of the reason.
    ResultStorageError
        If `out` cannot be written. The others get the model all the same, and the error holds the `result`.

    See Also
    --------
    serve : The coordinator's part, with an example that runs both.

    Examples
    --------
    >>> import thinwire
    >>> result = thinwire.join("127.0.0.1:7070", "north.csv", certs="certs/north", log="sent.log")  # doctest: +SKIP
    """
    policy = Policy(**{name: keywords.pop(name) for name in keywords.keys() & declared(Thresholds)})
    patience, reading = Patience.of(timeout), keywords
    coordinator, credentials = Address.parse(address), Credentials.load(certs, "site")
    check_reading(reading)
    check_paths(data, checkpoint, out, log)
    gate = Gate(policy, log)
    with process("local"), Interrupts() as interrupts:
        spoke = Spoke(
            coordinator, credentials, checkpoint is not None, int(policy.min_batch), patience, interrupts, gate
        )
        result: Result | None = None
        request: Request | None = None
        unwritten: StorageError | None = None
        try:
            while True:
                try:
                    asked = Request.decode(spoke.job())
                    if request is None:
                        request, own = asked, replace(asked, settings=replace(asked.settings, **reading))
                        rows = one_node(data, own.settings)
                    elif changed := request.differences(asked):
                        raise ChangedRequest(f"the coordinator came back with other settings: {', '.join(changed)}")
                    job, start = gate.open(rows, own, spoke.start)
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
