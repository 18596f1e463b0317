"""Everything that defines a fit, apart from its rows."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from numbers import Integral, Real
from typing import Any

import numpy as np

from thinwire._utils.errors import InputError
from thinwire.compression import Compressor
from thinwire.data import READING, DataOptions, check_reading
from thinwire.methods import Method, make_method
from thinwire.problem.losses import Loss, make_loss
from thinwire.problem.penalties import Penalty

MAX_NODES = 10_000
WEIGHT_KINDS = ("sampling", "frequency", "precision")
KINDS: dict[Any, tuple[Any, str]] = {  # by a setting's annotation: what it accepts, and how to say so
    bool: (bool | np.bool_, "True or False"),
    float | None: (Real | None, "a number"),
    Mapping[str, Any]: (Mapping, "a mapping from names to values"),
    Penalty | None: (Penalty | None, "a thinwire.Penalty; the usual ones are set with l1= and l2="),
}


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    """How a problem is solved."""

    method: str | Method[Any] = "auto"
    compressor: str | Compressor | None = None
    method_options: Mapping[str, Any] = field(default_factory=dict)
    topology: Any = None  # a name, an edge-list file or a NetworkX graph; graph methods default to "exponential"
    tol: float = 1e-6
    max_rounds: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        for setting in fields(self):
            kinds, wanted = KINDS.get(setting.type, (object, ""))
            if not isinstance(value := getattr(self, setting.name), kinds):
                raise InputError(f"{setting.name} takes {wanted}, not {value!r}")
        if not (isinstance(self.tol, Real) and 0 < self.tol < 1):
            raise InputError(f"tol must lie between 0 and 1, not {self.tol!r}")
        if not (self.max_rounds is None or (isinstance(self.max_rounds, Integral) and self.max_rounds > 0)):
            raise InputError(f"max_rounds must be a positive whole number, not {self.max_rounds!r}")
        if not (isinstance(self.seed, Integral) and 0 <= self.seed < 2**62):
            raise InputError(f"the seed must be a whole number from 0 to 2^62, not {self.seed!r}")
        self.solver  # noqa: B018 (checks the method and its options)

    @cached_property
    def solver(self) -> Method[Any]:
        compressor = {} if self.compressor is None else {"compressor": self.compressor}
        return make_method(self.method, {**self.method_options, **compressor})

    @property
    def graph(self) -> Any:
        return "exponential" if self.topology is None and self.solver.network_kind == "graph" else self.topology

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> Any:
        known = [setting.name for setting in fields(cls)]
        for name in keywords:
            if name not in known:
                raise InputError(f"unknown setting {name!r}; the settings are {', '.join(known)}")
        return cls(**keywords)


@dataclass(frozen=True, kw_only=True)
class Settings(RunSettings):
    """A linear model and how it is fitted.

    Settings with one entry per column (`l1_weights`, `lower`, `upper`, `groups`) take a sequence, or a mapping from
    the names of some columns.
    """

    loss: str | Loss = "squared"
    intercept: bool = True
    standardize: bool = False  # penalties then act on the coefficients of standardised columns
    class_weight: str | Mapping[Any, float] | None = None  # "balanced", or a weight for each label

    l1: float = 0.0
    l2: float = 0.0
    l1_weights: Any = None
    lower: Any = None
    upper: Any = None
    nonnegative: bool = False
    group_l1: float = 0.0
    groups: Any = None  # by default, the levels of each text column
    l1_ball: float | None = None
    l2_ball: float | None = None
    simplex: float | None = None  # the sum of the coefficients
    penalty: Penalty | None = None  # the user's own, in place of all the above

    target: str | None = None
    weights: str | None = None
    offset: str | None = None
    drop: tuple[str, ...] = ()
    columns: tuple[str, ...] = ()  # the features; by default, all columns without another role
    categorical: tuple[str, ...] = ()
    levels: Mapping[str, Any] = field(default_factory=dict)  # by column; the first is the reference
    positive: tuple[Any, ...] = ()
    missing: str = "error"
    site_intercepts: bool = False

    # How this process reads its own files. They are never sent to a site.
    delimiter: str | None = None
    decimal: str | None = None
    na_values: tuple[str, ...] | None = None  # the marks of a missing cell, in place of the usual ones
    encoding: str | None = None
    sheet: str | None = None

    nodes: int | None = None  # split the pooled rows over this many nodes
    split: str = "shuffled"

    metrics: bool = False  # measure the model on each node's rows and on all
    inference: bool | str = False  # standard errors of an unpenalised fit: True, or "robust" for the sandwich
    confidence: float = 0.95  # of their intervals
    weight_kind: str | None = None  # what weights mean for them: one of WEIGHT_KINDS

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("l1", "l2", "group_l1"):
            if not (isinstance(getattr(self, name), Real) and 0 <= getattr(self, name) < np.inf):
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
        if self.inference:
            self._check_inference()
        self.data_options  # noqa: B018 (checks the loss and the data options)

    def with_reading(self, reading: Mapping[str, Any]) -> "Settings":
        """These settings with a process's own options for reading files."""
        check_reading(reading)
        return replace(self, **reading)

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
            raise InputError("standard errors need the squared, logistic, multinomial or poisson loss, or their kin")
        if not (isinstance(self.confidence, Real) and 0 < self.confidence < 1):
            raise InputError(f"the confidence must lie between 0 and 1, not {self.confidence}")

    @cached_property
    def loss_function(self) -> Loss:
        return make_loss(self.loss)

    @property
    def is_bounded(self) -> bool:
        return self.nonnegative or self.lower is not None or self.upper is not None

    @property
    def is_confined(self) -> bool:
        """Whether constraints keep every coefficient finite."""
        return any([self.l1_ball, self.l2_ball, self.simplex]) or not (self.lower is None or self.upper is None)

    @property
    def is_penalised(self) -> bool:
        return self._has_builtin_penalty or self.penalty is not None

    @property
    def _has_builtin_penalty(self) -> bool:
        return any([self.l1, self.l2, self.group_l1, self.l1_ball, self.l2_ball, self.simplex])

    @cached_property
    def data_options(self) -> DataOptions:
        names = ("target", "weights", "offset", "drop", "categorical", "positive", "missing", "site_intercepts")
        return DataOptions(
            target_kind=self.loss_function.target_kind,
            reference_levels=not self.is_penalised,
            intercept=bool(self.intercept),
            many_classes=self.loss_function.name == "multinomial",
            **{name: getattr(self, name) for name in (*names, "columns", "levels", *READING)},
        )
