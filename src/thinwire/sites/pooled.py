"""A site's thresholds under masks, where a sum describes the rows of all sites and so their pooled counts decide.

The counts leave with the site's first message, masked, and no other sum leaves before their totals have passed. The
coordinator's own rows do not count, for it could subtract them.
"""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from thinwire._utils.errors import DataWarning, MessageError
from thinwire._utils.text import shown
from thinwire.data import OwnRows, Rows, Schema, encode_alone
from thinwire.data.cells import is_missing, name_key
from thinwire.data.hidden_counts import Outline, column_keys
from thinwire.settings import Settings
from thinwire.sites.disclosure import Tally, determined, effective_size, leverages, profile, tally
from thinwire.sites.policy import (
    FOLD_ADVICE,
    ISOLATED,
    MAX_COMBINED,
    OPT_OUT,
    Policy,
    PolicyError,
    SmallFoldError,
    first_levels,
    named,
    take,
    within_risk_sets,
)

ROLES = ("their target", "their weight", "their offset")
HEAD = ("rows", "how far the rows go towards outnumbering the features", "clusters", "small clusters")
MEANINGS = ("rows other than 0", "rows other than 1", "known cells", "rows apart from the rest", "is determined here")


class Counts(NamedTuple):
    """For each label, role and feature: so many rows, at one site or at all."""

    nonzero: np.ndarray
    not_one: np.ndarray
    known: np.ndarray
    apart: np.ndarray  # from a value that the site's other rows share, unless the first two count these few rows
    determining: np.ndarray  # sites whose rows alone determine the feature's coefficient


class PooledCheck:
    """The `Guard` for one model. `places` are the rows' folds, if there are `folds`.

    Given `agreed`, the rows in the agreed features, it counts those in place of the ones that an outline gives.
    """

    def __init__(
        self,
        policy: Policy,
        rows: Rows,
        settings: Settings,
        folds: int = 0,
        places: np.ndarray | None = None,
        agreed: OwnRows | None = None,
    ) -> None:
        self._policy, self._rows, self._settings, self._agreed = policy, rows, settings, agreed
        self._held = [np.flatnonzero(places == fold) for fold in range(folds)]
        self.has_passed = False
        self.contents: Sequence[tuple[str, int]] = ()

    def count(self, outline: Outline | None, cap: int) -> np.ndarray:
        own, labels = self._agreed or self._encoded(outline), len(outline.labels) if outline else 0
        views = {"": own}
        for fold, held in enumerate(self._held, 1):
            views[f"fold {fold}: "] = take(own, held)._replace(labels=None if own.labels is None else own.labels[held])
        if own.shard.time is not None:
            views |= dict(zip(("at risk: ", "at risk, centred: "), within_risk_sets(own), strict=True))
        self._parts = [_Part(rows, labels, cap, self._policy) for rows in views.values()]
        self.contents = contents = list[tuple[str, int]]()
        names = [*(f"label {label}" for label in (outline.labels if outline else ())), *ROLES, *own.columns]
        for view in views:
            contents += [(f"{view}{what}, up to {cap}", 1) for what in HEAD]
            for kind in MEANINGS:
                contents += [(f"{view}{kind}: {name}", 1) for name in names]
                contents += [(f"{view}{kind}: feature", own.shard.X.shape[1])] * (not own.columns)
        return np.concatenate([part.counts for part in self._parts])

    def check(self, totals: np.ndarray) -> None:
        policy, folds = self._policy, len(self._held)
        if len(totals) != sum(len(part.counts) for part in self._parts):
            raise MessageError("it has other counts than this site sent")
        whole, *held = zip(self._parts, np.split(totals, len(self._parts)), strict=True)
        if exposure := next(whole[0].exposures(whole[1], policy.min_level_rows), None):
            raise PolicyError(f"{exposure}; the coordinator can leave a column out, or merge its levels; {OPT_OUT}")
        # The outer products of a few clusters' gradients give those gradients, and a cluster may be one row.
        if self._settings.inference and whole[1][2] < policy.min_level_rows and whole[1][3]:
            raise PolicyError(
                f"all sites have fewer than {policy.min_level_rows} clusters (--min-level-rows); {OPT_OUT}"
            )
        for part, own in held[folds:]:
            if exposure := next(part.exposures(own, policy.min_level_rows), None):
                raise PolicyError(f"within the risk sets, {exposure}; {OPT_OUT}")
        for part, own in held[:folds]:
            if 0 < own[0] < policy.min_batch:
                few = f"fewer than {policy.min_batch} rows of all sites in one (--min-batch)"
                raise SmallFoldError(f"{folds} folds would leave {few}; {FOLD_ADVICE}")
            if exposure := next(part.exposures(own, policy.min_level_rows), None):
                raise SmallFoldError(f"in one of {folds} folds, {exposure}; {FOLD_ADVICE}")
        self.has_passed = True
        del self._parts

    def check_filling(self, schema: Schema) -> None:
        """A missing cell gets a share of every level. Of one that only the coordinator has, no other row has any."""
        own = dict(zip(column_keys(list(self._rows.columns)), self._rows.columns, strict=True))
        for column, key in zip(schema.columns, column_keys([each.name for each in schema.columns]), strict=True):
            if key in own and len(column.levels) > len(self._levels.get(key, ())):
                holes = np.count_nonzero(is_missing(self._rows.column(own[key]))[self._rows.weighted])
                if 0 < holes < self._policy.min_level_rows:
                    raise PolicyError(
                        f"the {holes} missing cells of column {shown(column.name)} would be all sites' only share of a "
                        f"level (--min-level-rows); the coordinator can use --missing drop; {OPT_OUT}"
                    )

    def _encoded(self, outline: Outline | None) -> OwnRows:
        """The features in an order, and to a width, that all sites with this outline share."""
        assert outline is not None
        self._levels = outline.columns
        with warnings.catch_warnings(action="ignore", category=DataWarning):  # of the levels that it lacks
            own = encode_alone(self._rows, self._settings.data_options, outline)
        X = own.shard.X
        if own.columns:
            order = np.argsort([name_key(name) + name for name in own.columns], kind="stable")
            return own._replace(shard=replace(own.shard, X=X[:, order]), columns=[own.columns[at] for at in order])
        if sparse.issparse(X):
            shape = X.shape[0], max(outline.width, X.shape[1] + own.first_index)
            X = sparse.csr_array((X.data, X.indices + own.first_index, X.indptr), shape)
        return own._replace(shard=replace(own.shard, X=X), first_index=0)


class _Part:
    """The rows behind one sum: all of the site's, or those of a fold."""

    def __init__(self, own: OwnRows, labels: int, cap: int, policy: Policy) -> None:
        shard, weights = own.shard, own.shard.row_weights
        self._own, self._labels, self._cap, self._first = own, labels, cap, labels + len(ROLES)
        self.rows = effective_size(weights) if weights.any() else 0.0
        classes = np.full(len(weights), -1) if own.labels is None else own.labels
        indicators = sparse.csr_array(
            (np.ones(np.count_nonzero(classes >= 0)), (np.flatnonzero(classes >= 0), classes[classes >= 0])),
            (len(weights), max(labels, int(classes.max(initial=-1)) + 1)),
        )[:, :labels]
        roles = shard.y * (own.labels is None), shard.weights, shard.offset
        blocks = [indicators, *(np.zeros((len(weights), 1)) if role is None else role[:, None] for role in roles)]
        counted = [weights, weights, np.ones(len(weights)), weights, weights]
        profiles = list(map(profile, [*blocks, shard.X], counted))
        tallies = Tally(*map(np.concatenate, zip(*map(tally, [*blocks, shard.X], counted), strict=True)))
        apart, self._features = np.concatenate([each.apart for each in profiles]), profiles[-1]
        deviation = self._features.deviation
        self._varying = np.flatnonzero((deviation > 0) & (deviation < np.inf) & ~first_levels(own))
        is_determined = np.zeros(len(apart), bool)
        if self.rows and 0 < len(self._varying) <= MAX_COMBINED:
            is_determined[self._first + self._varying] = determined(shard.X, weights, self._varying, self._features)
        is_counted = (apart < policy.min_level_rows) & (np.minimum(tallies.nonzero, tallies.not_one) <= apart)
        self._counts = Counts(*tallies, np.where(is_counted | (apart == np.inf), 0, apart), is_determined)
        clusters = np.zeros(0) if shard.clusters is None else np.bincount(shard.clusters, weights > 0)
        head = [self.rows, cap * self.rows / (shard.X.shape[1] + 1), np.count_nonzero(clusters)]
        head.append(np.count_nonzero(clusters[clusters < policy.min_rows]))
        self.counts = np.concatenate([head, *self._counts]).clip(0, cap).astype(np.int64)

    def exposures(self, totals: np.ndarray, least: int) -> Iterator[str]:
        """Each way in which too few of all sites' rows stand apart.

        What counts can show is judged by the totals alone. So all sites decline alike, and nobody learns whose rows
        they are.
        """
        if least <= 1:
            return
        own, pooled = self._counts, Counts(*totals[len(HEAD) :].reshape(len(Counts._fields), -1))
        few, so = f"fewer than {least} rows of all sites", "(--min-level-rows), so sums would give them away"
        is_few = Counts(*((counts > 0) & (counts < least) for counts in pooled))
        for marked, fault in (
            (is_few.known, "have a known cell for the mean of"),
            (is_few.nonzero | is_few.not_one | is_few.apart, "differ from the rest in"),
        ):
            if marked[: self._labels].any():
                yield f"{few} are in one of the classes {so}"
            for role in np.flatnonzero(marked[self._labels : self._first]):
                yield f"{few} {fault} {ROLES[role]} {so}"
            if marked[self._first :].any():
                yield f"{few} {fault} {named(self._own, marked[self._first :])} {so}"
        elsewhere = (pooled.determining > own.determining)[self._first :]
        if self.rows and self._isolates(self._varying[~elsewhere[self._varying]], least, totals[1] > self._cap):
            yield f"a combination of features picks out one row of {self._own.shard.name}, and no other site's {so}"

    def _isolates(self, columns: np.ndarray, least: int, rows_outnumber_features: bool) -> bool:
        """A combination that picks out one of all rows is constant at every other site, so it can hold only these
        `columns`, which no other site determines. A row that a rare value picks out has passed by its count."""
        shard, weights = self._own.shard, self._own.shard.row_weights
        if len(columns) > MAX_COMBINED or (len(columns) > 1 and self.rows <= len(columns) + 1):
            return self.rows <= len(columns) + 1 and not rows_outnumber_features
        if len(columns) <= 1:
            return False
        isolated = np.flatnonzero(leverages(shard.X, weights, columns, self._features) > ISOLATED)
        values = shard.X[isolated] if isinstance(shard.X, np.ndarray) else shard.X[isolated].toarray()
        nonzero, not_one = (counts[self._first :] < least for counts in self._counts[:2])
        return not (((values != 0) & nonzero) | ((values != 1) & not_one)).any(axis=1).all()
