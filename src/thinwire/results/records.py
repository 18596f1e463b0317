"""What checking a model finds."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from thinwire._utils.errors import require
from thinwire.results.tables import Section, Summarised, Table, number


@dataclass(frozen=True, repr=False)
class Metrics(Summarised):
    """How well a model predicts. It prints as a table.

    Attributes
    ----------
    pooled : dict
        Each metric by name for the rows of all nodes, beside their `weight`. One that they do not define is NaN.
    sites : dict
        The same for each node, by its name. Only the coordinator has these.
    """

    pooled: dict[str, float]
    sites: dict[str, dict[str, float]]

    def to_json(self) -> dict[str, Any]:
        return {"pooled": self.pooled, "sites": self.sites}

    def to_frame(self) -> Any:
        """A pandas DataFrame with a column for each metric, a row for each node, and last the row ``(pooled)``."""
        frame = require("pandas", "pandas").DataFrame([*self.sites.values(), self.pooled], [*self.sites, "(pooled)"])
        return frame.rename_axis("node")

    def sections(self, title: str = "") -> list[Section]:
        styles = [",.10g" if metric == "weight" else ".4g" for metric in self.pooled]
        nodes = [*self.sites.items(), ("(pooled)", self.pooled)]
        rows = [[node, *map(number, found.values(), styles)] for node, found in nodes]
        return [Table(["node", *self.pooled], rows, title=title)]


@dataclass(frozen=True)
class Inference:
    """Wald inference. With several classes, arrays have a row for each class but the first, against the first.

    Attributes
    ----------
    terms : list of str
        The name of each entry. The intercept comes first.
    estimate, standard_error : ndarray
        NaN, with all that follows from them, where the rows do not determine a term.
    degrees_of_freedom : float or None
        Of the t distribution; None for the normal.
    level : float
        The confidence of the intervals.
    ratio_name : str or None
        What exp(estimate) is called, if it means anything.
    errors : {"classical", "robust"}
        The kind of the standard errors.
    weight_kind : str or None
        "sampling", "frequency" or "precision"; None without weights.
    """

    terms: list[str]
    estimate: np.ndarray
    standard_error: np.ndarray
    degrees_of_freedom: float | None
    level: float
    ratio_name: str | None
    errors: str
    weight_kind: str | None

    @property
    def statistic(self) -> np.ndarray:
        """z or t: the estimate over its standard error."""
        with np.errstate(all="ignore"):
            return self.estimate / self.standard_error

    @property
    def p_value(self) -> np.ndarray:
        """Two-sided, for a coefficient of zero."""
        from scipy.special import stdtr

        return 2 * stdtr(self.degrees_of_freedom or np.inf, -np.abs(self.statistic))

    @property
    def interval(self) -> np.ndarray:
        """The last axis holds the lower and the upper end."""
        from scipy.special import stdtrit

        reach = stdtrit(self.degrees_of_freedom or np.inf, (1 + self.level) / 2) * self.standard_error
        return np.stack([self.estimate - reach, self.estimate + reach], axis=-1)

    @property
    def ratio(self) -> np.ndarray | None:
        """exp(estimate), if that has a `ratio_name`."""
        return self._exponential(self.estimate)

    @property
    def ratio_interval(self) -> np.ndarray | None:
        """The `interval` of the `ratio`."""
        return self._exponential(self.interval)

    def to_json(self) -> dict[str, Any]:
        derived = ("statistic", "p_value", "interval", "ratio", "ratio_interval")
        return {**vars(self), **{name: getattr(self, name) for name in derived}}

    def _exponential(self, values: np.ndarray) -> np.ndarray | None:
        with np.errstate(over="ignore"):
            return np.exp(values) if self.ratio_name else None


@dataclass(frozen=True)
class Validation:
    """Held-out scores, with a row for each fold and a column for each strength. NaN where a fold defines none."""

    metric: str
    higher_is_better: bool
    folds: list[str]
    scores: np.ndarray
    weights: np.ndarray  # of each fold's held-out rows
    summary: np.ndarray | None = None  # the mean and its standard error, where only the coordinator has the scores

    @property
    def mean(self) -> np.ndarray:
        """Over the folds, each weighted by its held-out rows."""
        return self._average(self.scores) if self.summary is None else self.summary[0, : self.scores.shape[1]]

    @property
    def standard_error(self) -> np.ndarray:
        if self.summary is not None:
            return self.summary[1, : self.scores.shape[1]]
        with np.errstate(all="ignore"):
            return np.sqrt(self._average((self.scores - self.mean) ** 2) / ((~np.isnan(self.scores)).sum(axis=0) - 1))

    def choose(self, rule: str) -> int:
        """The place of the best score or, by the rule "1se", of the first within a standard error of it."""
        badness = np.where(np.isnan(self.mean), np.inf, -self.mean if self.higher_is_better else self.mean)
        best = int(badness.argmin())
        slack = np.nan_to_num(self.standard_error[best]) if rule == "1se" else 0.0
        return int(np.argmax(badness <= badness[best] + slack))

    def to_json(self) -> dict[str, Any]:
        names = ("metric", "higher_is_better", "folds", "scores", "weights", "mean", "standard_error")
        return {name: getattr(self, name) for name in names}

    def _average(self, values: np.ndarray) -> np.ndarray:
        known = ~np.isnan(values)
        with np.errstate(all="ignore"):
            return (self.weights[:, None] * np.where(known, values, 0)).sum(axis=0) / (self.weights @ known)
