"""A site's own rules for what its messages may describe."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from numbers import Integral
from typing import Any

import numpy as np
from scipy.sparse import csc_array, csr_array

from thinwire._utils.errors import InputError
from thinwire.data import OwnRows, Rows
from thinwire.methods.eclk import ECLK, SMALLEST_DEFAULT_BATCH
from thinwire.problem.losses import Quantile
from thinwire.problem.risk_sets import RiskSets
from thinwire.settings import Settings
from thinwire.settings.catalogue import Thresholds
from thinwire.sites.disclosure import Profile, effective_size, leverages, profile

DOMINANCE = 0.99  # with this share of a variance, a row's distance from the mean can be read off to within 0.5%
ISOLATED = 1 - 1e-6  # a leverage of 1, but for rounding
MAX_COMBINED = 200  # columns whose combinations are searched; a row costs the square of their number
WEIGHED_BY_OFFSET = ("count", "survival")  # targets under which exp(offset) weighs each row
LARGEST_CODE = 20  # whole numbers up to this size are flags, codes or small counts, of which none is an outlier
NAMED = 8  # columns in one message
FOLD_ADVICE = "the coordinator can use fewer folds"
BATCH_ADVICE = "the coordinator can set a larger batch, or batch=0 for all rows"
OPT_OUT = "or this site can lower --min-level-rows, to 1 if sums over single rows may leave it"


class PolicyError(InputError):
    """A site declines what it is asked."""


class SmallFoldError(PolicyError):
    """Other folds may do."""


@dataclass(frozen=True)
class Policy(Thresholds):
    """The checks that hold a site's rows against its thresholds."""

    def __post_init__(self) -> None:
        for name in (threshold.name for threshold in fields(self)):
            if not (isinstance(getattr(self, name), Integral) and 0 <= getattr(self, name) < 2**31):
                raise InputError(f"{name} must be a whole number of rows, not {getattr(self, name)!r}")

    @classmethod
    def take_from(cls, keywords: dict[str, Any]) -> "Policy":
        """The thresholds among these keywords, which are removed from them."""
        return cls(**{field.name: keywords.pop(field.name) for field in fields(cls) if field.name in keywords})

    def check_plan(self, plan: Any) -> None:
        """A study's tables hold back small cells themselves, by the plan's threshold."""
        has_tables = plan is not None and any(part.kind != "model" or part.reveals for part in plan.parts)
        if has_tables and plan.min_cell < self.min_level_rows:
            raise PolicyError(
                f"the plan shows cells of {plan.min_cell} rows, and this site none of fewer than "
                f"{self.min_level_rows} (--min-level-rows); the plan can raise its min_cell"
            )

    def check_count(self, rows: Rows) -> None:
        """Raise `PolicyError` if there are too few rows."""
        if len(rows) < self.min_rows:
            dropped = f" once {rows.dropped:,} with missing cells are dropped" * bool(rows.dropped)
            dropped += " (is one of the job's columns empty here?)" * bool(rows.dropped and not len(rows))
            raise PolicyError(
                f"{rows.name} has {len(rows)} rows{dropped}, and a site takes part with at least {self.min_rows} "
                "(--min-rows), since sums over so few would give them away"
            )

    def check_rows(self, own: OwnRows, settings: Settings, is_pooled: bool = False) -> None:
        """Raise `PolicyError` if a fit to all these rows would send a sum that describes too few of them.

        Where the sums are pooled under masks, what counts can decide is left to `pooled.PooledCheck`.
        """
        shard, weights = own.shard, own.shard.row_weights
        if not weights.any():
            return
        self._check_worth(shard.name, "the weights", weights)
        if settings.loss_function.target_kind in WEIGHED_BY_OFFSET and shard.offset is not None:
            offset = np.where(weights > 0, shard.offset, -np.inf)
            self._check_worth(shard.name, "the exposures", weights * np.exp(offset - offset.max()))
        if exposure := next(self._exposures(own, is_pooled, settings.site_intercepts), None):
            advice = "the coordinator can --drop a column" if own.columns else "remove such columns at every node"
            raise PolicyError(f"{exposure}; {advice}; {OPT_OUT}")
        self._check_training(own, weights, settings, is_pooled)

    def check_folds(
        self, own: OwnRows, settings: Settings, places: np.ndarray, folds: int, is_pooled: bool = False
    ) -> None:
        """Raise `SmallFoldError` if a fold holds out too few rows of some kind. `places` are the rows' folds.

        A sum over all rows, less that over a fold's training rows, is a sum over the rows that it holds out. All folds
        are checked at once, since the others would give the last one's sums away.
        """
        weights = own.shard.row_weights
        by_fold = np.split(np.argsort(places, kind="stable"), np.bincount(places, minlength=folds).cumsum()[:-1])
        for fold, held in enumerate(by_fold if weights.any() else ()):
            if self.min_batch > 1 and not is_pooled and not self.min_batch <= effective_size(weights[held]) < np.inf:
                raise SmallFoldError(
                    f"{folds} folds would leave fewer than {self.min_batch} rows of {own.shard.name} in one "
                    f"(--min-batch); {FOLD_ADVICE}"
                )
            if exposure := next(self._exposures(take(own, held), is_pooled, settings.site_intercepts), None):
                raise SmallFoldError(f"in one of {folds} folds, {exposure}; {FOLD_ADVICE}")
            self._check_training(own, weights * (places != fold), settings, is_pooled)

    def _check_worth(self, name: str, what: str, weights: np.ndarray) -> None:
        if (worth := effective_size(weights)) < self.min_rows:
            raise PolicyError(
                f"{what} leave {name} the worth of {worth:.1f} equal rows, "
                f"and a site takes part with at least {self.min_rows} (--min-rows)"
            )

    def _exposures(self, own: OwnRows, is_pooled: bool, has_intercept: bool) -> Iterator[str]:
        """Each way in which sums over these rows describe too few of them.

        Labels come first, and all of them count, so that the answer is the same whichever label the job names. A
        site that `has_intercept` of its own shows the sum of its targets even under masks.
        """
        shard, weights, least = own.shard, own.shard.row_weights, self.min_level_rows
        if least <= 1 or not weights.any():
            return
        few, so = f"fewer than {least} rows of {shard.name}", "(--min-level-rows), so sums would give them away"
        is_target_pooled = is_pooled and not has_intercept
        if (
            own.labels is not None
            and not is_target_pooled
            and profile(_indicators(own.labels), weights).apart.min() < least
        ):
            yield f"{few} are in one of the classes {so}"

        def faults(X: Any, found: Profile, is_pooled: bool, what: str | None = None) -> Iterator[str]:
            if is_pooled:
                # A row is no outlier for being one of few: among known cells, with a code, or in an interaction.
                is_product = np.array([":" in name for name in own.columns] if own.columns and not what else False)
                is_few = (found.known < least) | (is_product & (found.apart < least))
                dominance = np.where(is_few | _are_codes(X, found.dominance > DOMINANCE), 0.0, found.dominance)
                found = found._replace(known=found.known + np.inf, apart=found.apart + np.inf, dominance=dominance)
            for marked, fault in (
                (found.known < least, f"{few} have a known cell for the mean of"),
                (found.apart < least, f"{few} differ from the rest in"),
                (found.dominance > DOMINANCE, f"a single row of {shard.name} holds nearly all the variance of"),
            ):
                if marked.any():
                    yield f"{fault} {what or named(own, marked)} {so}"

        for what, values, counted in (
            ("their target", shard.y if own.labels is None else None, weights),
            ("their weight", shard.weights, np.ones(len(weights))),
            ("their offset", shard.offset, weights),
        ):
            if values is not None:
                yield from faults(values[:, None], profile(values[:, None], counted), is_target_pooled, what)
        yield from faults(shard.X, features := profile(shard.X, weights), is_pooled)
        if is_pooled:
            return

        varying = np.flatnonzero((features.deviation > 0) & (features.deviation < np.inf) & ~first_levels(own))
        if len(varying) > MAX_COMBINED:
            is_isolated = effective_size(weights) <= len(varying) + 1
        else:
            is_isolated = len(varying) > 1 and leverages(shard.X, weights, varying, features).max() > ISOLATED
        if is_isolated:
            yield (
                f"a combination of {len(varying):,} features picks out one of {np.count_nonzero(weights):,} rows of "
                f"{shard.name} (--min-level-rows), as always where rows do not outnumber features"
            )

    def _check_training(self, own: OwnRows, weights: np.ndarray, settings: Settings, is_pooled: bool) -> None:
        """What depends on the loss and the method, for the rows of one fit."""
        loss, method = settings.loss_function, settings.solver
        if isinstance(loss, Quantile) and self.min_level_rows > 1:
            self._check_quantile(own, weights, loss.level)
        if own.shard.time is not None and self.min_level_rows > 1 and not is_pooled:
            self._check_risk_sets(own, weights)
        if own.shard.clusters is not None and settings.inference and not is_pooled:
            self._check_clusters(own, weights)
        if self.min_batch <= 1:
            return
        batch = getattr(method, "batch", 0)
        if isinstance(method, ECLK):
            if method.rule == "paper":
                raise PolicyError(
                    f"the paper's rule needs the exact length of the longest row of {own.shard.name} (--min-batch); "
                    "the coordinator can use the practical rule"
                )
            batch = max(self.min_batch, SMALLEST_DEFAULT_BATCH) if batch is None else batch  # the least it may choose
        if batch and batch < len(weights):
            self._check_batch(own, weights, batch)

    def _check_risk_sets(self, own: OwnRows, weights: np.ndarray) -> None:
        """Strata and late entries can leave few rows that Cox's sums compare."""
        parts, least = within_risk_sets(own._replace(shard=replace(own.shard, weights=weights))), self.min_level_rows
        if 0 < np.count_nonzero(parts[0].shard.y) < least:
            raise PolicyError(
                f"fewer than {least} events of {own.shard.name} have other rows at risk (--min-level-rows), so sums "
                f"would give them away; {OPT_OUT}"
            )
        for rows in parts:
            if exposure := next(self._exposures(rows, False, False), None):
                raise PolicyError(f"within its risk sets, {exposure}; {OPT_OUT}")

    def _check_clusters(self, own: OwnRows, weights: np.ndarray) -> None:
        """The outer products of a few clusters' gradients give those gradients, and a cluster may be one row."""
        assert own.shard.clusters is not None
        sizes = np.bincount(own.shard.clusters, weights > 0)
        if np.count_nonzero(sizes) < self.min_level_rows and sizes[sizes > 0].min(initial=np.inf) < self.min_rows:
            raise PolicyError(
                f"{own.shard.name} has fewer than {self.min_level_rows} clusters (--min-level-rows), so sums would "
                f"give a small one away; {OPT_OUT}"
            )

    def _check_quantile(self, own: OwnRows, weights: np.ndarray, level: float) -> None:
        """A quantile is one row's target, and so is that of each group of rows with a coefficient of its own."""
        tail, name = min(level, 1 - level), own.shard.name
        few = f"fewer than {self.min_level_rows} rows of {name} lie beyond the quantile {level:g}"
        advice = "(--min-level-rows), so it would give an extreme row away; the coordinator can ask for a milder one"
        needed = round(self.min_level_rows / tail, 6)  # 1 - 0.9 is slightly less than 0.1
        if effective_size(weights) < needed or weights.max() >= tail * weights.sum():
            raise PolicyError(f"{few} {advice}")
        if (marked := profile(own.shard.X, weights).apart + 1 < needed).any():  # + 1: distinct values differ from one
            raise PolicyError(f"{few} among those set apart by {named(own, marked)} {advice}")

    def _check_batch(self, own: OwnRows, weights: np.ndarray, batch: int) -> None:
        """The gradient of one row is that row up to scale, and so, nearly, is that of a heavy row among light ones."""
        counted, least = weights[weights > 0], self.min_level_rows
        if (rows := batch * len(counted) / len(weights)) < self.min_batch:
            raise PolicyError(
                f"a batch of {batch} would hold {rows:.3g} rows that count, and this site sends no gradient of "
                f"fewer than {self.min_batch} (--min-batch); {BATCH_ADVICE}"
            )
        if counted.max() > rows * counted.mean():
            raise PolicyError(f"one row's weight would outweigh the rest of a batch of {batch}; {BATCH_ADVICE}")
        if least > 1 and (rare := batch * profile(own.shard.X, weights).apart < least * len(weights)).any():
            raise PolicyError(
                f"in a batch of {batch}, fewer than {least} rows would differ from the rest in "
                f"{named(own, rare)} (--min-level-rows); {BATCH_ADVICE}"
            )


def within_risk_sets(own: OwnRows) -> list[OwnRows]:
    """The rows that Cox's sums compare with others at risk: as they are, and less the mean of those others."""
    shard = own.shard
    sets = RiskSets(shard, shard.row_weights > 0)
    compared = np.flatnonzero((sets.blocks >= 0) & (np.bincount(sets.blocks + 1)[sets.blocks + 1] > 1))
    return [take(own._replace(shard=rows), compared) for rows in (shard, replace(shard, X=sets.centred(shard.X)))]


def _are_codes(X: Any, marked: np.ndarray) -> np.ndarray:
    """Which of the `marked` columns hold only small whole numbers."""
    columns, found = csc_array(X[:, np.flatnonzero(marked)]), marked.copy()
    is_other = (np.abs(columns.data) > LARGEST_CODE) | (columns.data % 1 > 0)
    found[marked] = np.diff(np.append(0, is_other.cumsum())[columns.indptr]) == 0
    return found


def _indicators(labels: np.ndarray) -> csr_array:
    return csr_array((np.ones(len(labels)), labels.astype(np.intp), np.arange(len(labels) + 1)))


def first_levels(own: OwnRows) -> np.ndarray:
    """Marks the first feature of each column that has several. The others and the intercept imply it."""
    marked = np.zeros(own.shard.X.shape[1], bool)
    _, firsts, counts = np.unique(own.columns, return_index=True, return_counts=True)
    marked[firsts[counts > 1]] = True
    return marked


def take(own: OwnRows, rows: np.ndarray) -> OwnRows:
    """Some of the rows. Their labels are the classes that are fitted, since a fold's own labels are never sent."""
    shard = own.shard.take(rows)
    return own._replace(shard=shard, labels=None if own.labels is None else shard.y)


def named(own: OwnRows, marked: np.ndarray) -> str:
    """The columns of the marked features, for a message."""
    places = np.flatnonzero(marked).tolist()
    names = list(dict.fromkeys(own.columns[at] if own.columns else f"x{at + own.first_index}" for at in places))
    more = f" and {len(names) - NAMED:,} more" * (len(names) > NAMED)
    return f"the values of column{'s' * (len(names) > 1)} {', '.join(map(repr, names[:NAMED]))}{more}"
