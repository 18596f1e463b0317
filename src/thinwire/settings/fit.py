# ruff: noqa: RUF009 (the calls make fields)
"""Everything that defines a fit, apart from its rows. Each field declares an option."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, Self

from thinwire._utils.errors import InputError
from thinwire.settings.options import CHECKS, COLUMNS, MODEL, NODES, PENALTY, READING, SOLVER, option, sent
from thinwire.settings.parsers import assignments, by_name, character, levels, names

if TYPE_CHECKING:
    from thinwire.compression import Compressor
    from thinwire.data import DataOptions
    from thinwire.methods import Method
    from thinwire.problem.losses import Loss
    from thinwire.problem.penalties import Penalty

MAX_NODES = 10_000
WEIGHT_KINDS = ("sampling", "frequency", "precision")
ONE_NODE = "each site is one node, so rows cannot be split into nodes"


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    """How a problem is solved."""

    method: str | Method[Any] = sent("auto", SOLVER, "auto, econtrol-da, eclk, ds-admm or a baseline.")
    compressor: str | Compressor | None = sent(
        None, SOLVER, "none, topk:K[:BITS], randk:K[:BITS] (K: a share or count), dither:N, natural, sign, quant:BITS."
    )
    method_options: Mapping[str, Any] = sent(
        {}, SOLVER, "The method's settings, such as batch=32.", "NAME=VALUE,...", assignments, flag="--set"
    )
    prefer: str | None = sent(
        None, SOLVER, "What auto saves: rounds or bytes. By default the model's size decides.", "rounds|bytes"
    )
    topology: Any = option(
        None, SOLVER, "A graph to talk along: ring, grid, star, complete, exponential, random:P, a file or NetworkX's."
    )
    masked: bool | None = sent(
        None, SOLVER, "Show the coordinator only totals over the other nodes. On by default between two or more sites."
    )
    tol: float = sent(1e-6, SOLVER, "Stop once (F - F*) / F is proven to be below this.")
    max_rounds: int | None = sent(None, SOLVER, "Stop after this many rounds; each method has a default.")
    seed: int = sent(0, SOLVER, "Seeds the split, the folds, the graph and the method.")

    def __post_init__(self) -> None:
        import numpy as np

        from thinwire.problem.penalties import Penalty

        accepted: dict[Any, tuple[Any, str]] = {  # by a setting's annotation: its types, and how to say so
            "bool": ((bool, np.bool_), "True or False"),
            "bool | None": ((bool, np.bool_, type(None)), "True, False or None"),
            "float | None": (Real | None, "a number"),
            "Mapping[str, Any]": (Mapping, "a mapping from names to values"),
            "Penalty | None": (Penalty | None, "a thinwire.Penalty; the usual ones are set with l1= and l2="),
        }
        for setting in fields(self):
            kinds, wanted = accepted.get(setting.type, (object, ""))
            if not isinstance(value := getattr(self, setting.name), kinds):
                raise InputError(f"{setting.name} takes {wanted}, not {value!r}")
        if not (isinstance(self.tol, Real) and 0 < self.tol < 1):
            raise InputError(f"tol must lie between 0 and 1, not {self.tol!r}")
        if not (self.max_rounds is None or (isinstance(self.max_rounds, Integral) and self.max_rounds > 0)):
            raise InputError(f"max_rounds must be a positive whole number, not {self.max_rounds!r}")
        if not (isinstance(self.seed, Integral) and 0 <= self.seed < 2**62):
            raise InputError(f"the seed must be a whole number from 0 to 2^62, not {self.seed!r}")
        self.solver  # noqa: B018 (checks the method and its options)
        if self.masked and not self.can_be_masked:
            raise InputError("only the method auto, without a topology, can mask its sums")

    @property
    def can_be_masked(self) -> bool:
        """The other methods need single nodes' messages."""
        return self.solver.name == "auto" and self.topology is None

    @cached_property
    def solver(self) -> Method[Any]:
        """The method, with its options and its compressor."""
        from thinwire.methods import make_method

        given = {name: value for name in ("compressor", "prefer") if (value := getattr(self, name)) is not None}
        return make_method(self.method, {**self.method_options, **given})

    @property
    def graph(self) -> Any:
        """The topology. Methods that need one default to the exponential graph."""
        return "exponential" if self.topology is None and self.solver.network_kind == "graph" else self.topology

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> Self:
        """As the constructor, but an unknown keyword raises `InputError`."""
        for name in sorted(keywords.keys() - (known := cls.__dataclass_fields__), key=str):
            raise InputError(f"unknown setting {name!r}; the settings are {', '.join(known)}")
        return cls(**keywords)


@dataclass(frozen=True, kw_only=True)
class Settings(RunSettings):
    """A linear model and how it is fitted: the keywords of `fit`, checked.

    Settings with one entry per column (`l1_weights`, `lower`, `upper`, `groups`) take a sequence, or a mapping from
    the names of some columns, which may be a pandas Series. The name ``*`` stands for all others.

    Examples
    --------
    >>> Settings(loss="logistic", l1=0.01).is_penalised
    True
    """

    loss: str | Loss = sent(
        "squared",
        MODEL,
        "squared, logistic, hinge, squared-hinge, multinomial, poisson, huber[:DELTA], quantile[:LEVEL], cox, "
        "negative-binomial[:THETA], gamma, tweedie:POWER or binomial.",
        "NAME",
    )
    formula: str | None = sent(
        None, MODEL, "The target and the terms in R's syntax, such as 'log(y) ~ age + arm * sex'.", "FORMULA"
    )
    where: str | None = sent(None, MODEL, "The rows to use, such as 'age >= 18'.", "CONDITION")
    target: str | None = sent(None, MODEL, "The column to predict.", "COLUMN")
    intercept: bool = sent(True, MODEL, "Fit an unpenalised intercept.")
    site_intercepts: bool = sent(False, MODEL, "Give each node its own intercept.")
    positive: Sequence[Any] = sent((), MODEL, "The labels of the positive class.", "LABEL,...", names)
    class_weight: str | Mapping[Any, float] | None = sent(
        None, MODEL, "balanced, or a weight for each label.", "balanced|LABEL=VALUE,...", by_name
    )

    l1: float = sent(0.0, PENALTY, "The strength of the lasso penalty |w|_1.", in_path=False)
    l2: float = sent(0.0, PENALTY, "The strength of the ridge penalty |w|^2 / 2.", in_path=False)
    standardize: bool = sent(False, PENALTY, "Penalise the coefficients of standardised columns.")
    l1_weights: Any = sent(None, PENALTY, "Factors on l1; 0 frees a column.", "COLUMN=VALUE,...", by_name)
    lower: Any = sent(None, PENALTY, "Lower bounds, for all or by column.", "[COLUMN=]VALUE,...", by_name)
    upper: Any = sent(None, PENALTY, "Upper bounds, for all or by column.", "[COLUMN=]VALUE,...", by_name)
    nonnegative: bool = sent(False, PENALTY, "Keep coefficients at 0 or above.")
    group_l1: float = sent(0.0, PENALTY, "The strength of the group lasso.", in_path=False)
    groups: Any = sent(
        None, PENALTY, "The group lasso's groups; by default, each text column.", "COLUMN=GROUP,...", by_name
    )
    l1_ball: float | None = sent(None, PENALTY, "Keep |w|_1 within this.", "RADIUS", in_path=False)
    l2_ball: float | None = sent(None, PENALTY, "Keep |w|_2 within this.", "RADIUS", in_path=False)
    simplex: float | None = sent(None, PENALTY, "Keep w >= 0, with this sum.", "TOTAL", in_path=False)
    penalty: Penalty | None = option(None, PENALTY, "Your own, in place of all others.", in_path=False, flag=False)

    columns: Sequence[str] = sent((), COLUMNS, "The features; by default, all others.", "NAME,...", names)
    drop: Sequence[str] = sent((), COLUMNS, "Columns to leave out.", "NAME,...", names)
    weights: str | None = sent(None, COLUMNS, "The column of row weights.", "COLUMN")
    offset: str | None = sent(None, COLUMNS, "A column that is added to each linear prediction.", "COLUMN")
    categorical: Sequence[str] = sent((), COLUMNS, "Coded columns to one-hot encode.", "NAME,...", names)
    levels: Mapping[str, Any] = sent(
        {}, COLUMNS, "Each column's levels, the reference first.", "COLUMN=LEVEL,...", levels
    )
    hashed: Mapping[str, Any] = sent(
        {}, COLUMNS, "Hash a text column, such as an ID, into so many features.", "COLUMN=BUCKETS,...", assignments
    )
    min_frequency: Mapping[str, Any] = sent(
        {}, COLUMNS, "Pool a column's levels that have fewer rows, or a lower share.", "COLUMN=ROWS,...", assignments
    )
    missing: str = sent("error", COLUMNS, "For missing cells: error, drop, mean, level or indicator.")

    # No site takes these from the coordinator: a mark of missing cells could test for one value.
    delimiter: str | None = option(
        None, READING, "The character between a CSV file's cells.", "CHARACTER|tab", character
    )
    decimal: str | None = option(None, READING, "A CSV file's decimal mark.", ".|,")
    na_values: Sequence[str] | None = option(
        None, READING, "The marks of a missing cell, in place of NA and the like.", "MARK,...", names
    )
    encoding: str | None = option(None, READING, "The encoding of text that is not UTF-8, such as cp1252.", "NAME")
    sheet: str | None = option(None, READING, "A workbook's sheet, if it has several.", "NAME")

    start: Any = option(
        None, SOLVER, "An earlier model to start from; features are matched by name.", "MODEL.json", in_path=False
    )

    nodes: int | None = option(None, NODES, "Split the pooled rows over this many nodes.", refusal=ONE_NODE)
    node_per_file: bool = option(
        False, NODES, "Make a node of each part file of a data set, not of each process's parts.", refusal=ONE_NODE
    )
    split: str = option("shuffled", NODES, "How to split: shuffled, contiguous or sorted by target.", refusal=ONE_NODE)

    metrics: bool = sent(False, CHECKS, "Measure the model on each node's rows and on all.")
    inference: bool | str = sent(
        False,
        CHECKS,
        "Standard errors, intervals and p-values. In Python, 'robust' gives sandwich errors.",
        in_path=False,
    )
    confidence: float = sent(0.95, CHECKS, "The level of the intervals.", in_path=False)
    cluster: str | None = sent(
        None, CHECKS, "The column of clusters for the standard errors. Each lies within one node.", "COLUMN"
    )
    weight_kind: str | None = sent(
        None, CHECKS, "What `weights` mean for the errors: sampling, frequency or precision.", in_path=False
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("l1_weights", "lower", "upper", "groups", "class_weight"):
            if _is_labelled(series := getattr(self, name), by_any=name == "class_weight"):
                object.__setattr__(self, name, series.to_dict())
        if self.cluster == "":
            raise InputError("cluster must name a column")
        for name in ("l1", "l2", "group_l1"):
            if not (isinstance(getattr(self, name), Real) and 0 <= getattr(self, name) < math.inf):
                raise InputError(f"the {name} penalty must be a finite number, 0 or more, not {getattr(self, name)!r}")
        if not (self.nodes is None or (isinstance(self.nodes, Integral) and 1 <= self.nodes <= MAX_NODES)):
            raise InputError(f"nodes must be a whole number from 1 to {MAX_NODES:,}, not {self.nodes!r}")
        if sum([bool(self.group_l1), *(size is not None for size in (self.l1_ball, self.l2_ball, self.simplex))]) > 1:
            raise InputError("choose one of the group lasso, an l1 ball, an l2 ball and the simplex")
        if self.penalty is not None and (self._has_builtin_penalty or self.is_bounded):
            raise InputError("a penalty of your own replaces l1, l2, groups and constraints; include them in it")
        if self.class_weight is not None and self.loss_function.target_kind != "class":
            raise InputError("class weights are for classification; choose a loss such as logistic")
        if self.weight_kind not in (None, *WEIGHT_KINDS):
            raise InputError(f"weight_kind is one of {', '.join(WEIGHT_KINDS)}, not {self.weight_kind!r}")
        options = self.data_options  # checks the loss and the data options
        if self.formula is not None:  # it may say these too
            object.__setattr__(self, "cluster", options.cluster)
            object.__setattr__(self, "intercept", options.intercept)
        if options.target_kind == "survival":  # the baseline hazards take its place
            if self.site_intercepts:
                raise InputError("Cox regression gives each site its own baseline already; leave out site_intercepts")
            object.__setattr__(self, "intercept", False)
        if self.inference:
            self._check_inference()

    def check_for_one_fit(self) -> None:
        """A path sets the strengths itself, but a single fit would ignore these."""
        for name, strength in ("l1_weights", "l1"), ("groups", "group_l1"):
            if getattr(self, name) is not None and not getattr(self, strength):
                raise InputError(f"{name} does nothing without a {strength} penalty")

    def _check_inference(self) -> None:
        if self.inference not in (True, "robust"):
            raise InputError(f"inference is True, False or 'robust', not {self.inference!r}")
        if self.is_penalised or self.is_bounded or self.class_weight is not None:
            raise InputError("standard errors hold only for a fit with no penalty, constraint or class weights")
        if self.loss_function.dispersion is None:
            raise InputError("standard errors need a likelihood, such as the squared, logistic, poisson or cox loss")
        if not (isinstance(self.confidence, Real) and 0 < self.confidence < 1):
            raise InputError(f"the confidence must lie between 0 and 1, not {self.confidence}")

    @cached_property
    def loss_function(self) -> Loss:
        """The loss as an object."""
        from thinwire.problem.losses import make_loss

        return make_loss(self.loss)

    @property
    def is_bounded(self) -> bool:
        """Whether some coefficient has a bound of its own."""
        return self.nonnegative or self.lower is not None or self.upper is not None

    @property
    def is_confined(self) -> bool:
        """Whether constraints keep every coefficient finite."""
        return any([self.l1_ball, self.l2_ball, self.simplex]) or not (self.lower is None or self.upper is None)

    @property
    def is_penalised(self) -> bool:
        """Whether there is a penalty, a ball or the simplex."""
        return self._has_builtin_penalty or self.penalty is not None

    @property
    def _has_builtin_penalty(self) -> bool:
        return any([self.l1, self.l2, self.group_l1, self.l1_ball, self.l2_ball, self.simplex])

    @cached_property
    def data_options(self) -> DataOptions:
        """How files and arrays become features and a target. It takes each option that it has a field for."""
        from thinwire.data import DataOptions

        shared = {name: getattr(self, name) for name in DataOptions.__dataclass_fields__ if hasattr(self, name)}
        loss, shared["intercept"] = self.loss_function, bool(self.intercept)
        shared |= {"reference_levels": not self.is_penalised, "many_classes": loss.name == "multinomial"}
        return DataOptions(target_kind=loss.target_kind, **shared)


def _is_labelled(given: Any, by_any: bool) -> bool:
    """Whether it is a pandas Series whose index, and not its order, says what each value is for."""
    return hasattr(given, "iloc") and (by_any or all(isinstance(label, str) for label in given.index))
