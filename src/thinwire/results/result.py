"""What a fit returns."""

import math
import os
from dataclasses import asdict, dataclass, fields
from typing import Any

import numpy as np

from thinwire._utils.text import byte_size
from thinwire.data.counts import Counts
from thinwire.problem.losses import Cox, NegativeBinomial
from thinwire.results import summary
from thinwire.results.model import Model
from thinwire.results.records import Inference, Metrics
from thinwire.results.tables import Section, Summarised, Table
from thinwire.results.terms import Undetermined, term_names


class NotConvergedWarning(UserWarning):
    """A fit ended before it met its tolerance."""


@dataclass(kw_only=True, repr=False)
class Solution(Summarised):
    """A point and the run that found it. It prints as a summary, and shows as tables in a notebook.

    Attributes
    ----------
    coef : ndarray
        The point.
    objective : float
        The objective F there.
    gap : float or None
        A proven bound on (F - F*) / F, where F* is the optimum.
    converged : bool
        Whether a stopping test was met.
    stopped_by : str
        That test, or why the run ended without one.
    method : str
        The method's name.
    nodes, rounds : int
        How many nodes took part, and how many rounds of messages they needed.
    bytes_per_link, bytes_total : int
        The bytes sent in both directions, on the busiest link and on all.
    bytes_by_purpose : dict
        The total, split into set-up, updates and so on. Only the coordinator has it.
    seconds : float
        The time taken, without that for reading files.
    resumed_from_round : int
        The round of the checkpoint from which the run went on, or 0.
    masked : bool
        Whether the coordinator saw only totals over the other nodes.
    details : dict
        What the method says of its run.
    history : list of dict
        The `round`, `bytes_per_link` and `objective` whenever the objective was learnt. Only the coordinator has it.
    """

    coef: np.ndarray
    objective: float
    gap: float | None
    converged: bool
    stopped_by: str
    method: str
    nodes: int
    rounds: int
    bytes_per_link: int
    bytes_total: int
    bytes_by_purpose: dict[str, int]
    seconds: float
    resumed_from_round: int = 0
    masked: bool = False
    details: dict[str, Any]
    history: list[dict[str, Any]]

    @property
    def shortfall(self) -> str:
        """Says why the run did not converge."""
        proven = "" if self.gap is None else f", within {self.gap:.1e} of the optimum"
        return f"not converged: stopped by {self.stopped_by} after {self.rounds:,} rounds{proven}"

    def figures(self) -> dict[str, Any]:
        """The attributes that describe the run, as plain values for JSON."""
        names = (field.name for field in fields(Solution) if field.name not in ("coef", "history"))
        return {name: jsonable(getattr(self, name)) for name in names}

    def to_frame(self) -> Any:
        """The point as a pandas DataFrame, with a row for each coordinate and the column `coefficient`."""
        import pandas

        return pandas.DataFrame({"coefficient": self.coef.ravel()})

    def sections(self) -> list[Section]:
        point = np.array2string(self.coef.ravel(), precision=6, threshold=summary.LISTED)
        return self._run([("coef", " ".join(point.split()))])

    def _run(self, further: list[tuple[str, str]]) -> list[Section]:
        """The verdict, and a table of the run's figures and some `further` facts."""
        verdict = f"converged: met the test of the {self.stopped_by}" if self.converged else self.shortfall
        if self.converged and self.gap is not None:
            verdict = f"converged: the duality gap proves it within {self.gap:.1e} of the optimum"
        purposes = sorted(self.bytes_by_purpose.items(), key=lambda item: -item[1])
        shares = ", ".join(f"{purpose} {size / self.bytes_total:.0%}" for purpose, size in purposes if size)
        resumed = f", resumed from {self.resumed_from_round:,}" * bool(self.resumed_from_round)
        facts = [
            ("objective", f"{self.objective:.10g}"),
            ("method", f"{self.method} on {self.nodes} node{'s' * (self.nodes > 1)}, {self.seconds:.2f} s"),
            ("rounds", f"{self.rounds:,}{resumed}{', with masked sums' * self.masked}"),
            ("bytes", f"{byte_size(self.bytes_per_link)} on the busiest link, {byte_size(self.bytes_total)} in all"),
            *[("", shares)] * bool(shares),
        ]
        if "disagreement" in self.details:
            facts.append(("agents", f"differ by {self.details['disagreement']:.1e} of the model's length"))
        return [verdict, Table((), facts + further, left=2)]


@dataclass(kw_only=True, repr=False)
class Result(Solution):
    """A fitted linear model and the run that found it, with all attributes of a `Solution`.

    It prints as the command's summary, and shows as tables in a notebook.

    Attributes
    ----------
    coef : ndarray
        One coefficient for each of `features`. A multinomial model has a row of them for each class.
    model : Model
        What predicts, and what `save` writes.
    metrics : Metrics or None
        On the training rows, with ``metrics=True``.
    inference : Inference or None
        Standard errors, intervals and tests, with ``inference=True``.
    undetermined : Undetermined or None
        The terms that have no estimate, if there are any.

    Examples
    --------
    >>> import thinwire
    >>> X, y = np.array([[0.0], [1.0], [2.0], [3.0]]), np.array([1.0, 3.0, 5.0, 7.0])
    >>> thinwire.fit((X, y), l1=0.25).to_frame().round(2)  # doctest: +NORMALIZE_WHITESPACE
                 coefficient
    term
    (intercept)          1.3
    x0                   1.8
    """

    model: Model
    metrics: Metrics | None = None
    inference: Inference | None = None
    undetermined: Undetermined | None = None

    @property
    def counts(self) -> Counts:
        """How many rows were used, left out and filled in."""
        return self.model.schema.counts

    @property
    def intercept(self) -> Any:
        """A number, or one for each class of a multinomial model."""
        return self.model.intercept

    @property
    def theta(self) -> float | None:
        """The negative binomial's, whether it was given or estimated."""
        return self.model.loss.theta if isinstance(self.model.loss, NegativeBinomial) else None

    @property
    def features(self) -> list[str]:
        """The coefficients' names. A level of a text column is named ``column=level``."""
        return self.model.schema.features

    @property
    def classes(self) -> list[Any] | None:
        """A classifier's labels. Of two, the second is the positive one."""
        return self.model.schema.classes

    def decision_function(self, X: Any, **context: Any) -> np.ndarray:
        """The linear predictor of each row. The arguments are those of `Model.decision_function`."""
        return self.model.decision_function(X, **context)

    def predict(self, X: Any, **context: Any) -> np.ndarray:
        """A label or an expected target for each row. The arguments are those of `Model.predict`."""
        return self.model.predict(X, **context)

    def predict_proba(self, X: Any, **context: Any) -> np.ndarray:
        """A probability for each row and each of `classes`. The arguments are those of `Model.predict_proba`."""
        return self.model.predict_proba(X, **context)

    def write_predictions(self, data: Any, out: Any, *choices: Any, **named: Any) -> int:
        """Predict for files of any size, and write one file. The arguments are those of `Model.write_predictions`."""
        return self.model.write_predictions(data, out, *choices, **named)

    def to_sklearn(self, site: str | None = None) -> Any:
        """The model as a pipeline of scikit-learn's own classes; see `Model.to_sklearn`."""
        return self.model.to_sklearn(site)

    def to_sql(self, output: str = "prediction", label: Any = None, site: str | None = None) -> str:
        """The model as an expression of SQL; see `Model.to_sql`."""
        return self.model.to_sql(output, label, site)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model and the run's figures as JSON, which `Model.load` reads."""
        self.model.save(path, self.figures())

    def figures(self) -> dict[str, Any]:
        checks: dict[str, Any] = {
            "metrics": self.metrics,
            "inference": self.inference,
            "undetermined": self.undetermined,
        }
        checks["theta"] = self.theta
        if isinstance(self.model.loss, Cox):
            checks["stratified_by"] = ["site", *self.model.schema.strata]
        return super().figures() | {name: jsonable(found) for name, found in checks.items() if found}

    def to_json(self) -> dict[str, Any]:
        """What the command prints with ``--json``, as plain values."""
        model = {"coef": self.coef.tolist(), "intercept": np.asarray(self.intercept).tolist()}
        model |= {"features": self.features, "classes": self.classes, "counts": asdict(self.counts)}
        return model | self.figures() | {"history": self.history}

    def to_frame(self) -> Any:
        """The coefficients, with any inference, as a pandas DataFrame.

        Returns
        -------
        DataFrame
            A row for each term, the intercept first, and the column `coefficient`, which is NaN where a term has no
            estimate. Inference adds `standard_error`, `statistic`, `p_value`, and the interval's `lower` and `upper`
            ends; for odds or rate ratios also `ratio`, `ratio_lower` and `ratio_upper`. A multinomial model is indexed
            by class and term. With inference its first class is the reference, and has no rows.
        """
        import pandas

        classes = self.classes or []
        if self.inference:
            terms, classes, columns = self.inference.terms, classes[1:], self.inference.columns()
        else:
            first = int(isinstance(self.model.loss, Cox))  # it has no intercept
            terms = term_names(self.model.schema, by_class=False)[first:]
            columns = {"coefficient": summary.estimates(self.model, self.undetermined)[:, first:].ravel()}
        if self.coef.ndim > 1:
            return pandas.DataFrame(columns, pandas.MultiIndex.from_product([classes, terms], names=["class", "term"]))
        return pandas.DataFrame(columns, pandas.Index(terms, name="term"))

    def sections(self) -> list[Section]:
        parts = self._run(summary.loss_facts(self.model) + summary.row_facts(self.model)) + summary.rows_by_node(
            self.counts, self.classes or []
        )
        terms = self.model, self.undetermined
        parts += summary.inference(self.inference, *terms) if self.inference else summary.coefficients(*terms)
        notes = self.undetermined.notes() if self.undetermined else []
        return [*parts, *(f"- marks {note}" for note in notes), *self._scores()]

    def _scores(self) -> list[Section]:
        return self.metrics.sections("On the training rows, which flatter a model:") if self.metrics else []


def jsonable(value: Any) -> Any:
    """Plain lists and dicts, with None for infinity and NaN, which JSON lacks."""
    if hasattr(value, "to_json"):
        value = value.to_json()
    if isinstance(value, np.ndarray):
        return value.tolist() if np.isfinite(value).all() else jsonable(value.tolist())
    if isinstance(value, dict):
        return {key: jsonable(item) for key, item in value.items()}
    if isinstance(value, list):
        return [jsonable(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
