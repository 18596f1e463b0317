"""The one way out of a site: a gate that is closed until the site's checks pass, and the log of what went through."""

import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from datetime import UTC, datetime

import numpy as np

from thinwire._utils.errors import StorageError
from thinwire._utils.storage import AnyPath
from thinwire.data import OwnRows, Rows, encode_alone
from thinwire.network import Engine
from thinwire.network.remote.frames import Start
from thinwire.runtime.formulation import named_class_weights
from thinwire.runtime.job import Job
from thinwire.selection.folds import deal
from thinwire.sites.policy import Policy
from thinwire.sites.request import Request


class Gate:
    """Every message that a site's engine sends passes `release`, and only `open` lets any through.

    Parameters
    ----------
    policy : Policy
        The site's thresholds.
    log : path or None
        A file that gets a line of JSON for each message.
    """

    def __init__(self, policy: Policy, log: AnyPath | None) -> None:
        self._policy, self._log, self._is_open = policy, log, False
        self._append("")

    def open(self, rows: Rows, request: Request, begin: Callable[[], tuple[Engine, Start]]) -> tuple[Job, Start]:
        """Check the rows for this request, and only then agree on columns with the other nodes.

        `begin` waits for the other sites. It also tells this one its number, on which its folds depend.
        """
        self._is_open = False
        policy, settings = self._policy, request.settings
        folds = request.plan.cv if request.plan and isinstance(request.plan.cv, int) else 0
        policy.check_count(rows)
        own = encode_alone(rows, settings.data_options)
        policy.check_rows(own, settings)
        engine, start = begin()
        if folds:
            places = deal(own.shard, settings.seed, engine.rank, folds, own.labels is not None)
            policy.check_folds(own, settings, places, folds)
        del own

        self._is_open = True
        # Site intercepts would send the name of the rows, which is a path; the coordinator has the certificate's.
        unnamed = replace(rows, name="this site") if settings.site_intercepts else rows
        job = Job.agree(engine, [unnamed], settings, policy.min_level_rows)

        self._is_open = False
        if settings.missing not in ("error", "drop") or settings.class_weight is not None:  # other nodes have a say
            agreed = _as_fitted(job)
            policy.check_rows(agreed, settings)
            if folds:
                policy.check_folds(agreed, settings, places, folds)
        self._is_open = True
        return job, start

    def release(self, purpose: str, size: int) -> None:
        """Let through a message that may describe rows, and note it. One that cannot be noted stays here."""
        if not self._is_open:
            raise RuntimeError(f"a {purpose} message was about to leave before the site's checks had passed")
        self.note(purpose, size)

    def note(self, purpose: str, size: int) -> None:
        """Add a message to the log."""
        time = datetime.now(UTC).isoformat(timespec="milliseconds")
        self._append(json.dumps({"time": time, "purpose": purpose, "bytes": size}) + "\n")

    def _append(self, text: str) -> None:
        if self._log is None:
            return
        try:
            with open(self._log, "a", encoding="utf-8") as file:
                file.write(text)
        except OSError as error:
            raise StorageError(f"cannot write {self._log}: {error.strerror}") from error


def _as_fitted(job: Job) -> OwnRows:
    """The site's rows in the agreed columns, with missing cells filled in and with class weights."""
    shard, schema, given = job.shards[0], job.schema, job.settings.class_weight
    if schema.classes and given is not None:
        labels = shard.y.astype(np.intp)
        if isinstance(given, Mapping):
            factors = named_class_weights(schema.classes, given)
        else:  # the pooled shares of the classes are not known before sums are sent, so the site's own stand in
            totals = np.bincount(labels, shard.row_weights)
            factors = 1 / np.where(totals > 0, totals, np.inf)
        shard = replace(shard, weights=shard.row_weights * factors[labels])
    columns = [column.name for column in schema.columns for _ in range(column.width)]
    return OwnRows(shard, columns or schema.features, shard.y if schema.classes else None, 0)
