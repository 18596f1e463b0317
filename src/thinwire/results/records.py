"""What checking a model finds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from thinwire._utils.errors import InputError
from thinwire._utils.text import listed
from thinwire.problem.hessians import Spectrum
from thinwire.results.tables import Section, Summarised, Table, number

Combination = Mapping[str, float] | Sequence[float] | np.ndarray


@dataclass(frozen=True, repr=False)
class Metrics(Summarised):
    """How well a model predicts. It prints as a table.

    Attributes
    ----------
    pooled : dict
        Each metric by name for the rows of all nodes, beside their `weight`. One that they do not define is NaN.
    sites : dict
        The same for each node, by its name. Only the coordinator has these, and not if sums are masked.
    """

    pooled: dict[str, float]
    sites: dict[str, dict[str, float]]

    def to_json(self) -> dict[str, Any]:
        return {"pooled": self.pooled, "sites": self.sites}

    def to_frame(self) -> Any:
        """A pandas DataFrame with a column for each metric, a row for each node, and last the row ``(pooled)``."""
        import pandas

        frame = pandas.DataFrame([*self.sites.values(), self.pooled], [*self.sites, "(pooled)"])
        return frame.rename_axis("node")

    def sections(self, title: str = "") -> list[Section]:
        styles = [",.10g" if metric == "weight" else ".4g" for metric in self.pooled]
        nodes = [*self.sites.items(), ("(pooled)", self.pooled)]
        rows = [[node, *map(number, found.values(), styles)] for node, found in nodes]
        return [Table(["node", *self.pooled], rows, title=title)]


@dataclass(frozen=True)
class ChiSquared:
    """A test whose statistic has a chi-squared distribution under its hypothesis.

    Attributes
    ----------
    statistic : float
        NaN if the rows do not determine it.
    degrees_of_freedom : int
        The number of independent restrictions.
    residual_degrees_of_freedom : float or None
        Given where a dispersion was estimated. The p-value is then that of the F test.
    """

    statistic: float
    degrees_of_freedom: int
    residual_degrees_of_freedom: float | None = None

    @property
    def p_value(self) -> float:
        """The chance of so large a statistic under the hypothesis."""
        from scipy.special import chdtrc, fdtrc

        count, residual = self.degrees_of_freedom, self.residual_degrees_of_freedom
        if residual is None or not count:
            return float(chdtrc(count, self.statistic))
        return float(fdtrc(count, residual, self.statistic / count))

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "p_value": self.p_value}


@dataclass(frozen=True, repr=False)
class Estimates(Summarised):
    """Estimates with Wald intervals and tests. They print as a table.

    Attributes
    ----------
    terms : list of str
        The name of each entry.
    estimate, standard_error : ndarray
        NaN, with all that follows from them, where the rows do not determine a term.
    degrees_of_freedom : float or None
        Of the t distribution; None for the normal.
    level : float
        The confidence of the intervals.
    ratio_name : str or None
        What exp(estimate) is called, if it means anything.
    """

    terms: list[str]
    estimate: np.ndarray
    standard_error: np.ndarray
    degrees_of_freedom: float | None
    level: float
    ratio_name: str | None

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

    def columns(self) -> dict[str, np.ndarray]:
        """What is known of each term, by name. With several classes, one follows another."""
        columns = {name: getattr(self, name) for name in ("standard_error", "statistic", "p_value")}
        columns |= {"lower": self.interval[..., 0], "upper": self.interval[..., 1]}
        if (ends := self.ratio_interval) is not None:
            columns |= {"ratio": self.ratio, "ratio_lower": ends[..., 0], "ratio_upper": ends[..., 1]}
        return {name: values.ravel() for name, values in ({"coefficient": self.estimate} | columns).items()}

    def table(self, names: Sequence[str]) -> Table:
        """With a line for each of these names. The interval is that of the ratio, where there is one."""
        titles = {"coefficient": "coefficient", "standard_error": "std. error"}
        titles |= {"statistic": "z" if self.degrees_of_freedom is None else "t", "p_value": "p"}
        prefix, columns = "ratio_" if self.ratio_name else "", self.columns()
        titles |= {"ratio": self.ratio_name} if self.ratio_name else {}
        titles |= {f"{prefix}lower": f"{100 * self.level:g}% from", f"{prefix}upper": "to"}
        rows = [[term, *(number(columns[name][at]) for name in titles)] for at, term in enumerate(names)]
        return Table(["feature", *titles.values()], rows)

    def sections(self) -> list[Section]:
        return [self.table(self.terms)]

    def to_json(self) -> dict[str, Any]:
        derived = ("statistic", "p_value", "interval", "ratio", "ratio_interval")
        return {**vars(self), **{name: getattr(self, name) for name in derived}}

    def _exponential(self, values: np.ndarray) -> np.ndarray | None:
        with np.errstate(over="ignore"):
            return np.exp(values) if self.ratio_name else None


@dataclass(frozen=True, kw_only=True, repr=False)
class Inference(Estimates):
    """A fit's `Estimates`, their covariance, and how well it fits.

    The intercept comes first. With several classes, arrays have a row for each class but the first, against the first.

    Attributes
    ----------
    errors : {"classical", "robust", "clustered"}
        The kind of the standard errors.
    weight_kind : str or None
        "sampling", "frequency" or "precision"; None without weights.
    clusters : int or None
        How many there are, for clustered errors.
    covariance : ndarray
        Of the entries that `names` lists.
    names : list of str
        The `terms`; with several classes, those of one class after another, as in ``"b against a: age"``.
    groups : dict
        The places among `terms` of each text column or term of a formula.
    deviance, null_deviance : float or None
        Of the model, and of one with at most an intercept. That is None if there is both an intercept and an offset.
    residual_degrees_of_freedom : float
        The rows, or the sum of frequency weights, less the coefficients that they determine.
    log_likelihood, aic : float or None
        As in R. None with sampling weights, and for a loss without a likelihood in closed form.
    dispersion : float or None
        Pearson's statistic over the residual degrees of freedom. For counts and shares it does not enter the errors,
        and a value well above 1 shows that classical ones are too small.
    concordance : float or None
        For Cox regression: the share of comparable pairs within strata in which the higher risk had the earlier event.
    proportional_hazards : dict or None
        For Cox regression: a `ChiSquared` test for each of `groups`, and last for all, under the name ``(all)``.
    """

    errors: str
    weight_kind: str | None
    clusters: int | None = None
    covariance: np.ndarray
    names: list[str]
    groups: dict[str, list[int]]
    deviance: float
    null_deviance: float | None = None
    residual_degrees_of_freedom: float
    log_likelihood: float | None = None
    aic: float | None = None
    dispersion: float | None = None
    concordance: float | None = None
    proportional_hazards: dict[str, ChiSquared] | None = None

    def contrast(self, *combinations: Combination) -> Estimates:
        """Estimate linear combinations of the coefficients.

        Parameters
        ----------
        *combinations
            Each maps some of `names` to their factors, or is a sequence with a factor for every one.

        Examples
        --------
        >>> import thinwire
        >>> X, y = np.array([[0.0], [1.0], [2.0], [3.0]]), np.array([1.0, 3.0, 4.0, 8.0])
        >>> found = thinwire.fit((X, y), inference=True).inference
        >>> found.contrast({"(intercept)": 1, "x0": 1.5}).estimate.round(3)
        array([4.])
        """
        factors = self._factors(combinations)
        estimate, covariance = self._combined(factors)
        labels = [" ".join(f"{row[at]:+g} {self.names[at]}" for at in np.flatnonzero(row)) for row in factors]
        errors = np.sqrt(covariance.diagonal().clip(0))
        return Estimates(labels, estimate, errors, self.degrees_of_freedom, self.level, self.ratio_name)

    def wald_test(self, *hypotheses: str | Combination) -> ChiSquared:
        """Test that some coefficients, or combinations of them, are all zero.

        Parameters
        ----------
        *hypotheses
            Each is one of `groups`, `terms` or `names`, or a combination as `contrast` takes it. With several classes,
            a group or a term stands for its coefficients in all of them.

        Examples
        --------
        >>> import thinwire
        >>> X, y = np.array([[0.0], [1.0], [2.0], [3.0]]), np.array([1.0, 3.0, 4.0, 8.0])
        >>> round(thinwire.fit((X, y), inference=True).inference.wald_test("x0").p_value, 3)
        0.035
        """
        combinations: list[Combination] = []
        for given in hypotheses:
            combinations += [{name: 1} for name in self._members(given)] if isinstance(given, str) else [given]
        independent = np.linalg.svd(factors := self._factors(combinations), full_matrices=False)
        basis = independent.Vh[1e-12 * independent.S.max() < independent.S] * factors.any(axis=0)
        estimate, covariance = self._combined(factors if len(basis) == len(factors) else basis)
        return ChiSquared(quadratic_form(estimate, covariance), len(basis), self.degrees_of_freedom)

    @property
    def joint_tests(self) -> dict[str, ChiSquared]:
        """The `wald_test` of each of `groups` that has several coefficients."""
        outputs = len(self.names) // len(self.terms)
        return {name: self.wald_test(name) for name, places in self.groups.items() if len(places) * outputs > 1}

    def sections(self) -> list[Section]:
        return [self.table(self.names)]

    def to_json(self) -> dict[str, Any]:
        return {**super().to_json(), "joint_tests": self.joint_tests}

    def _members(self, name: str) -> list[str]:
        places = self.groups.get(name) or ([self.terms.index(name)] if name in self.terms else [])
        return [member for at in places for member in self.names[at :: len(self.terms)]] or [name]

    def _factors(self, combinations: Sequence[Combination]) -> np.ndarray:
        factors = np.zeros((len(combinations), len(self.names)))
        for row, given in zip(factors, combinations, strict=True):
            if isinstance(given, Mapping):
                for name in given.keys() - self.names:
                    raise InputError(f"the model has no coefficient {name!r}; it has {listed(self.names)}")
                given = [given.get(name, 0) for name in self.names]
            try:
                row[:] = np.reshape(given, row.shape)
            except (TypeError, ValueError):
                raise InputError(f"a combination maps names to numbers, or lists {len(row):,} numbers") from None
        if not (len(factors) and np.isfinite(factors).all() and factors.any(axis=1).all()):
            raise InputError("give one combination or more, each with finite factors that are not all zero")
        return factors

    def _combined(self, factors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The estimates and covariance of some combinations. A term that has none spoils only those that use it."""
        unknown = np.isnan(self.covariance.diagonal())
        spoilt = np.where(factors[:, unknown].any(axis=1), np.nan, 0.0)
        covariance = factors @ np.nan_to_num(self.covariance) @ factors.T
        return factors @ np.nan_to_num(self.estimate.ravel()) + spoilt, covariance + spoilt + spoilt[:, None]


def quadratic_form(v: np.ndarray, covariance: np.ndarray) -> float:
    """v' covariance^-1 v, or NaN if the covariance is singular."""
    if not (len(v) and np.isfinite(covariance).all()) or (spectrum := Spectrum.of(covariance)).null_space.size:
        return np.nan
    return float(v @ spectrum.solve(v))


@dataclass(frozen=True)
class Validation:
    """The held-out scores of a cross-validated path.

    Attributes
    ----------
    metric : str
        What was scored.
    higher_is_better : bool
        As for the AUC; not for a loss or an error.
    folds : list of str
        The folds' names.
    scores : ndarray
        A row for each fold and a column for each strength. NaN where a fold defines none.
    weights : ndarray
        That of each fold's held-out rows.
    summary : ndarray or None
        The mean and its standard error, where only the coordinator has the scores.
    """

    metric: str
    higher_is_better: bool
    folds: list[str]
    scores: np.ndarray
    weights: np.ndarray
    summary: np.ndarray | None = None

    @property
    def mean(self) -> np.ndarray:
        """Over the folds, each weighted by its held-out rows."""
        return self._average(self.scores) if self.summary is None else self.summary[0, : self.scores.shape[1]]

    @property
    def standard_error(self) -> np.ndarray:
        """That of the `mean`."""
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
