"""A site's part: dial the coordinator, and run its job on the site's own rows, within the site's policy."""

from __future__ import annotations

import json
import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from thinwire._utils.errors import InputError, NodeError, StorageError, ThinwireError
from thinwire._utils.interrupts import Interrupted, Interrupts
from thinwire._utils.storage import AnyPath
from thinwire.data import RareValueError, check_reading
from thinwire.methods.driver import Callback
from thinwire.network.files import FileSpoke, Mailbox, Waiting
from thinwire.network.remote import Address, Credentials, Identity, Patience, Reason, Restart, Spoke
from thinwire.network.remote.ends import SiteEnd
from thinwire.runtime.backends import process
from thinwire.runtime.checkpoint import CheckpointError
from thinwire.settings import takes
from thinwire.settings.catalogue import FOR_JOIN
from thinwire.sites.analyses import Holding, read_holding
from thinwire.sites.audit import Audit
from thinwire.sites.consent import Limits, Refusal, UnmaskedRefusal, cautions, describe
from thinwire.sites.gate import Gate
from thinwire.sites.participant import (
    attempt,
    check_outputs_suit,
    check_paths,
    check_transport,
    finish,
    load_plan,
    save,
)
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
    UnmaskedRefusal: Reason.UNMASKED,
    Refusal: Reason.JOB,
    InputError: Reason.INPUT,
}


@takes(FOR_JOIN)
def join(
    address: str | None,
    data: Any,
    *,
    certs: AnyPath,
    plan: Any = None,
    allow_columns: str | Sequence[str] | None = None,
    allow_unmasked: bool = False,
    sites: str | Sequence[str] | None = None,
    approve: Callable[[str], bool] | None = None,
    exchange: AnyPath | None = None,
    step: bool = False,
    review: bool = False,
    checkpoint: AnyPath | None = None,
    timeout: float | None = None,
    out: AnyPath | None = None,
    report: AnyPath | None = None,
    log: AnyPath | None = None,
    callback: Callback | None = None,
    **keywords: Any,
) -> Any:
    """Take part in a coordinator's job as a site. The rows stay here, and only sums over them leave.

    The job is put into words, and logged, before anything about the rows is sent. The thresholds count rows or, where
    rows have weights, the equal rows that they are worth. A site never takes them, or the options for reading its file,
    from the coordinator.

    Parameters
    ----------
    address
        The coordinator's ``HOST:PORT``, or None with `exchange`.
    data
        The site's rows: a file, a DataFrame, ``(X, y[, weights[, offset]])``, or a folder, whose files are pooled.
    certs
        The site's certificate folder.
    plan
        A study's plan, or its TOML file. The site then runs that plan, and refuses any other job.
    allow_columns
        The only columns that a job may use.
    allow_unmasked
        Take part even if there are other sites and the coordinator can read this one's own sums.
    sites
        The names of all sites that must take part. ``NAME=FINGERPRINT`` also fixes a site's key.
    approve
        Is given the job in words, and returns whether to take part. Without it, the site does.
    exchange
        A folder for files, in place of the `address`.
    step
        With `exchange`: do what can be done now, and raise `Waiting` for the rest. It needs a `checkpoint`.
    review
        With `step`: first only write each upload in words to the checkpoint folder, and release it at the next step.
    report
        A folder for a study's report and tables.
    out
        Where to save the model before the coordinator is told that it has arrived.

    Returns
    -------
    Result
        The model of all sites' rows, or the `PathResult` or `StudyResult` that the coordinator asks for.

    Raises
    ------
    InputError
        If the site declines, or cannot use its data. The coordinator learns only the kind of the reason.
    Waiting
        If a `step` has done what it can. Its message says which files go where.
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
    policy, patience, reading = Policy.take_from(keywords), Patience.of(timeout), keywords
    check_transport(address, "the coordinator's HOST:PORT", exchange, step=step, review=review)
    if review and not step:
        raise InputError("--review holds each upload back until the next step, so it needs --step")
    coordinator, identity = address and Address.parse(address), Identity(Credentials.load(certs, "site"))
    check_reading(reading)
    check_paths(data, checkpoint, out, log)
    limits = Limits.of(load_plan(plan), allow_columns, allow_unmasked, sites, identity.name)
    site = _Site(policy, limits, Audit(log), approve)
    if limits.plan is not None:  # a mistake in the file then keeps nobody waiting
        check_outputs_suit(limits.plan, out, report)
        site.holding = read_holding(limits.plan, data, reading)
    with process("local"), Interrupts() as interrupts:
        end: SiteEnd
        if coordinator:
            terms = checkpoint is not None, int(policy.min_batch), max(policy.min_level_rows, policy.min_batch) > 1
            end = Spoke(coordinator, identity, terms, patience, interrupts, site.gate)
        else:
            mailbox = Mailbox(str(exchange), checkpoint, identity, step, timeout, interrupts)
            end = FileSpoke(mailbox, int(policy.min_batch), site.gate, review)
        result = unwritten = None
        try:
            while True:
                try:
                    request = site.consider(end, data, reading)
                    check_outputs_suit(request, out, report)
                    result = site.take_part(end, request, checkpoint, interrupts, callback)
                    unwritten = save(result, out, report)
                    try:
                        end.confirm()
                        site.conclude(result)
                    except StorageError as error:  # of the log's last lines
                        unwritten = unwritten or error
                    break
                except Restart:
                    logger.info("a process has been started again; all go back to the last checkpoint, or to the start")
        except Waiting:
            raise
        except (Interrupted, NodeError) as error:
            if isinstance(error, NodeError):
                end.give_up(Reason.FAILURE)
            site.note_failure(error)
            if result is None:
                raise
            logger.warning(f"the fit is complete, but the coordinator has not confirmed that all have it: {error}")
        except Exception as error:
            end.give_up(_reason(error))
            site.note_failure(error)
            raise
        finally:
            end.close()
    return finish(result, unwritten)


class _Site:
    """What a site decides and records in one `join`."""

    def __init__(self, policy: Policy, limits: Limits, audit: Audit, approve: Callable[[str], bool] | None) -> None:
        self._policy, self._limits, self._audit, self._approve = policy, limits, audit, approve
        self.gate = Gate(policy, audit)
        self.holding: Holding | None = None
        self._request: Request | None = None  # once it is approved

    def consider(self, end: SiteEnd, data: Any, reading: Mapping[str, Any]) -> Request:
        """Hear the job, show it, check it and approve it. One that was approved before is only checked."""
        request = Request.decode(end.job())
        if self._request is not None and (changed := self._request.differences(request)):
            raise ChangedRequest(f"the coordinator came back with other settings: {', '.join(changed)}")
        is_new = self._request is None and not end.is_under_way
        if is_new:
            asked = json.loads(request.study.text) if request.study else json.loads(request.text)[:2]
            self._audit.write("request", "the coordinator asks for this job", coordinator=end.coordinator, job=asked)
        self._limits.check_request(request)
        self.holding = self.holding or read_holding(request, data, reading)
        analyses = self.holding.analyses
        self._limits.check_columns(analyses)
        if is_new:
            found = cautions(analyses, Audit.earlier_counts(self._audit.path), self._policy.min_level_rows)
            lines = [*describe(request, analyses, end.coordinator), *(f"Caution: {each}." for each in found)]
            for line in lines:
                logger.log(logging.WARNING if line.startswith("Caution") else logging.INFO, line)
        self._policy.check_plan(request.study)
        self._rows = self.gate.check_alone(analyses, request.is_masked)
        if is_new:
            if self._approve is not None and not self._approve("\n".join(lines)):
                raise Refusal("the job was not approved, so nothing about the rows has been sent")
            how = "by its --plan" if self._limits.plan else "when asked" if self._approve else "without being asked"
            counts, thresholds = {each.title: len(each.rows) for each in analyses}, vars(self._policy)
            thresholds = {name: int(value) for name, value in thresholds.items()}
            self._audit.write("approval", f"the site approved {how}", shown=lines, rows=counts, thresholds=thresholds)
        self._request, self._is_new = request, is_new or not isinstance(end, FileSpoke)
        return replace(request, settings=replace(request.settings, **reading))

    def take_part(
        self, end: SiteEnd, request: Request, checkpoint: Any, interrupts: Interrupts, callback: Callback | None
    ) -> Any:
        assert self.holding is not None
        engine, start = end.start(request.is_masked, bool(self._limits.sites), self._rows)
        self._limits.check_sites(request, start.nodes, end.peers)
        if end.peers and self._is_new:
            keys = {peer.name: peer.fingerprint for peer in end.peers}
            self._audit.write("sites", "the authority vouches for the keys of these sites", sites=keys)
            logger.info("the sites and their keys: " + ", ".join(f"{name}={key}" for name, key in keys.items()))
        analyses, gate = {each.name: each for each in self.holding.analyses}, self.gate
        return attempt(
            request,
            engine,
            self.holding.node,
            lambda name, settings, network, rows: gate.agree(replace(analyses[name], settings=settings), network, rows),
            checkpoint if start.saves else None,
            interrupts,
            callback,
            lambda name, rows: gate.pass_table(analyses[name], rows),
        )

    def conclude(self, result: Any) -> None:
        outcome = "finished" if result.converged else f"finished, but {result.shortfall}"
        self._audit.write("outcome", f"the job has {outcome}, and this site has the result")

    def note_failure(self, error: BaseException) -> None:
        """The log stays at the site, so it may hold the whole message."""
        what = "the site declined" if _reason(error).is_refusal else "the job ended without a result"
        with suppress(StorageError):  # the caller is raising the first error
            self._audit.write(
                "outcome", f"{what}: {error if isinstance(error, ThinwireError) else type(error).__name__}"
            )


def _reason(error: BaseException) -> Reason:
    return next((reason for kind, reason in REASONS.items() if isinstance(error, kind)), Reason.FAILURE)
