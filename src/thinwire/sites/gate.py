"""The one way out of a site: a gate that is closed until the site's checks pass, and the record of what passed."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from thinwire.data import OwnRows, Rows, encode_alone
from thinwire.network import Network, Revealed
from thinwire.network.counting import AGREEMENT, THRESHOLDS, Counting
from thinwire.network.masks import digest
from thinwire.network.remote.ends import Outgoing
from thinwire.runtime.checkpoint.identity import rows_digest
from thinwire.runtime.formulation import named_class_weights
from thinwire.runtime.job import Job
from thinwire.selection.folds import deal
from thinwire.sites.audit import Audit, in_words, meaning
from thinwire.sites.consent import Analysis
from thinwire.sites.participant import counts_again
from thinwire.sites.policy import Policy
from thinwire.sites.pooled import PooledCheck


class Gate:
    """The `Outlet` of a site's engine. An analysis's messages pass only once `agree` or `pass_table` has checked it.

    Under masks the thresholds apply to pooled counts, so until those have passed, only they may leave.
    """

    def __init__(self, policy: Policy, audit: Audit) -> None:
        self._policy, self._audit, self._is_masked = policy, audit, False
        self._open: dict[str, PooledCheck | None] = {}  # by analysis, with any check that must pass first
        self._features: dict[str, list[str]] = {}

    def check_alone(self, analyses: Iterable[Analysis], is_masked: bool) -> bytes:
        """Close the gate, and make the checks that need no other node. Returns a digest of the models' rows."""
        self._open, self._is_masked, digests = {}, is_masked, []
        for each in analyses:
            self._policy.check_count(each.rows)
            if each.settings is not None:
                own = encode_alone(each.rows, each.settings.data_options)
                self._policy.check_rows(own, each.settings, is_masked)
                digests.append(rows_digest(own.shard).encode())
        return digest(*digests)

    def agree(self, analysis: Analysis, network: Network, rows: Rows) -> Job:
        """Agree on a model's columns with the other nodes, and make the checks that depend on them."""
        policy, settings, folds, places = self._policy, analysis.settings, analysis.folds, None
        assert settings is not None
        is_pooled = self._is_masked
        if folds or rows is not analysis.rows:  # as with weights or predictions from another model
            policy.check_count(rows)
            own, node = encode_alone(rows, settings.data_options), network.engine.rank
            policy.check_rows(own, settings, is_pooled)
            if folds:
                places = (deal(own.shard, settings.seed, node, folds, own.labels is not None) + node) % folds
                policy.check_folds(own, settings, places, folds, is_pooled)
            del own
        guard = PooledCheck(policy, rows, settings, folds, places) if network.engine.checks_counts else None

        self._open[analysis.name] = guard
        # Site intercepts would send the name of the rows, which is a path; the coordinator has the certificate's.
        unnamed = replace(rows, name="this site") if settings.site_intercepts else rows
        job = Job.agree(network, [unnamed], settings, policy.min_level_rows, guard)
        self._features[analysis.name] = job.schema.features if job.schema.columns else []

        del self._open[analysis.name]
        if guard is not None and settings.missing == "mean":
            guard.check_filling(job.schema)
        # Other nodes have a say in the means that fill cells, a formula's knots, pooled levels and class weights.
        depends = settings.missing not in ("error", "drop") or settings.formula or settings.data_options.min_frequency
        if settings.class_weight is not None or (depends and not is_pooled):
            policy.check_rows(agreed := _as_fitted(job), settings, is_pooled)
            if places is not None:
                policy.check_folds(agreed, settings, places, folds, is_pooled)
        guard = PooledCheck(policy, rows, settings, folds, places, _as_fitted(job)) if counts_again(job) else None
        self._open[analysis.name] = guard
        if guard is not None:
            Counting(network, guard).check_again()
        return job

    def pass_table(self, analysis: Analysis, rows: Rows) -> None:
        """A table checks its own cells, against a threshold that the site has seen to be no lower than its own."""
        self._policy.check_count(rows)
        self._open[analysis.name] = None

    def admit(self, message: Outgoing) -> None:
        lane = message.lane if message.lane in self._open else ""
        guard = self._open.get(lane)
        is_checked = guard is None or guard.has_passed or message.purpose in (AGREEMENT, THRESHOLDS)
        is_checked |= message.note.revealed == Revealed.COLUMNS
        if lane not in self._open or not is_checked:
            raise RuntimeError(f"a {message.purpose} message was about to leave before the site's checks had passed")
        if self._is_masked and not (message.note.is_masked or message.note.revealed or message.purpose == "checkpoint"):
            raise RuntimeError(f"a {message.purpose} message was about to leave without its mask")

    def record(self, message: Outgoing) -> None:
        details = {"masked": message.note.is_masked, "part": message.lane}
        self._audit.write(message.purpose, meaning(message, self._is_masked), len(message.payload), **details)

    def explain(self, message: Outgoing) -> str:
        return in_words(message, self._is_masked, self._features.get(message.lane) or self._features.get("", []))


def _as_fitted(job: Job) -> OwnRows:
    """The site's rows in the agreed columns, with missing cells filled in and with class weights."""
    shard, schema, given = job.shards[0], job.schema, job.settings.class_weight
    if schema.classes and given is not None:
        labels = shard.y.astype(np.intp)
        if isinstance(given, Mapping):
            factors = named_class_weights(schema.classes, given)
        else:  # the pooled shares of the classes are not known before sums are sent, so the site's own stand in
            totals = (
                np.array(schema.counts.classes) if job.network.is_masked else np.bincount(labels, shard.row_weights)
            )
            factors = 1 / np.where(totals > 0, totals, np.inf)
        shard = replace(shard, weights=shard.row_weights * factors[labels])
    columns = [name for name, places in schema.terms.items() for _ in places] if schema.columns else []
    columns += schema.features[len(columns) :] if columns else []
    return OwnRows(shard, columns or schema.features, shard.y if schema.classes else None, 0)
