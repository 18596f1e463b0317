"""A site's part: dial the coordinator, and run its job on the site's own rows, within the site's policy."""

import logging
from dataclasses import replace
from typing import Any

from thinwire.analysis.folds import deal
from thinwire.api import warn_unless_converged
from thinwire.checkpoint import CheckpointError, Folder
from thinwire.data import Rows
from thinwire.driver import Callback
from thinwire.engines import process
from thinwire.errors import InputError, NodeError
from thinwire.interrupts import Interrupted, Interrupts
from thinwire.network import Engine
from thinwire.network.remote import Address, Credentials, Patience, Reason, Restart, Spoke
from thinwire.network.remote.frames import Kind
from thinwire.result import Result
from thinwire.sites.participant import attempt, check_paths, one_node
from thinwire.sites.policy import Policy, PolicyError, SiteJob, SmallFoldError, audit_log
from thinwire.sites.request import Request
from thinwire.storage import AnyPath

logger = logging.getLogger("thinwire")


class ChangedRequest(InputError):
    """A site agrees to one job, not to a series of them."""


REASONS = {
    SmallFoldError: Reason.FOLDS,
    PolicyError: Reason.POLICY,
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
) -> Result:
    """Take part, with a file, a DataFrame or `(X, y[, weights[, offset]])`, in the job of the coordinator at `address`.

    The coordinator may stay away for `timeout` seconds. The model is saved to `out` before the coordinator is told
    that it has arrived, and each message is noted in the file `log`. `Policy` explains the thresholds.
    """
    policy, patience = Policy(min_rows, min_batch, min_level_rows), Patience.of(timeout)
    coordinator, credentials = Address.parse(address), Credentials.load(certs, "site")
    check_paths(data, checkpoint, out, log)
    with process("local"), Interrupts() as interrupts, audit_log(log) as audit:
        spoke = Spoke(coordinator, credentials, checkpoint is not None, int(min_batch), patience, interrupts, audit)
        result: Result | None = None
        request: Request | None = None
        try:
            while True:
                try:
                    asked = Request.decode(spoke.job())
                    if request is None:
                        request, rows = asked, one_node(data, asked.settings)
                        policy.check_count(rows)
                    elif changed := request.differences(asked):
                        raise ChangedRequest(f"the coordinator came back with other settings: {', '.join(changed)}")
                    engine, start = spoke.start()
                    job = _agree(engine, rows, request, policy)
                    result = attempt(request, job, start, checkpoint, interrupts, callback, out)
                    spoke.send(Kind.DONE, "confirmation")
                    spoke.receive(Kind.DONE)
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
    return warn_unless_converged(result)


def _agree(engine: Engine, rows: Rows, request: Request, policy: Policy) -> SiteJob:
    """Site intercepts would send the name of the rows, which is a path; the coordinator has the certificate's."""
    shown = replace(rows, name="this site") if request.settings.site_intercepts else rows
    job = SiteJob.agree(engine, [shown], request.settings, policy.min_level_rows)
    job.policy = policy
    policy.check_shard(job.shards[0], job.schema)
    if request.plan and isinstance(folds := request.plan.cv, int):
        policy.check_folds(job.shards[0], job.schema, deal(job, folds)[0], folds)
    return job
