"""The parts of a plan. Each knows its keys, the columns and rows that it reads, and what it sends, in plain words."""

import difflib
import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, ClassVar, Self

from thinwire._utils.errors import InputError
from thinwire._utils.text import listed, shown
from thinwire.data import DataOptions
from thinwire.data.cells import name_key
from thinwire.data.structure import matches
from thinwire.problem.losses import Loss
from thinwire.results.model import Model
from thinwire.settings import PathSettings, Settings
from thinwire.settings.options import declared

FIT_KEYS, PATH_KEYS = (
    {name for name, each in declared(kind).items() if each.sent} for kind in (Settings, PathSettings)
)
ROW_KEYS = {"where", "levels", "categorical", "missing", "weights", "weight_kind"}
OTHER_NAMES = {  # keys that users of R expect
    "family": 'loss, as in loss = "logistic"',
    "robust": 'inference = "robust"',
    "subset": "where",
    "vars": "columns",
    "strata": "by",
}
MAX_COLUMNS, MAX_TIMES = 200, 1_000  # of a table and of a curve
ESTIMANDS = {"ate": "all rows", "att": "the treated", "overlap": "the overlap population"}
# The loss that calibrates a model's linear predictions, by the model's own.
CALIBRATION = {name: name for name in ("logistic", "binomial", "cox", "squared")} | {"huber": "squared"}
CALIBRATION |= dict.fromkeys(("poisson", "negative-binomial", "gamma", "tweedie"), "poisson")


@dataclass(frozen=True, kw_only=True)
class Part:
    """One analysis of a study.

    Attributes
    ----------
    name : str
        Unique within the plan.
    options : DataOptions
        How it picks its rows and columns from a node's file.
    source : Part or None
        The part whose result it waits for.
    """

    kind: ClassVar[str]
    keys: ClassVar[set[str]]  # that it takes, beside its name
    inherited: ClassVar[set[str]]  # those that it also takes from the top of the plan
    statistics: ClassVar[str]  # what a site sends for it

    name: str
    options: DataOptions
    source: "Part | None" = None

    @classmethod
    def make(cls, name: str, given: dict[str, Any], earlier: Mapping[str, "Part"]) -> Self:
        """From its keys, and the `earlier` parts that it may name."""
        raise NotImplementedError

    @property
    def title(self) -> str:
        return f"{self.kind} {shown(self.name)}"

    @property
    def weighting(self) -> "WeightsPart | None":
        """The propensity weights that its rows take."""
        return self.source if isinstance(self.source, WeightsPart) else None

    @property
    def reveals(self) -> str | None:
        """What the others learn of a single site, beyond its columns and undeclared levels."""
        return None

    def columns(self, header: Sequence[str]) -> list[str]:
        """Those of a file's columns that it reads."""
        return self.options.columns_used(header)

    def describe(self) -> str:
        """What it does, to which rows, and what is sent for it."""
        rows = f"the rows where {self.options.where}" if self.options.where else "all rows"
        weights = self.weighting.name if self.weighting else self.options.weights
        weighted = f", weighted by {shown(weights)}" if weights else ""
        revealed = f" It also reveals {self.reveals}." if self.reveals else ""
        return f"{self.title}: {self.subject}, on {rows}{weighted}. A site sends {self.statistics}.{revealed}"

    @property
    def subject(self) -> str:
        """What it does, in a few words."""
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class ModelPart(Part):
    """A fit or, with a `path`, a path. `by_site` names the terms of which each site gives its own estimate."""

    kind = "model"
    inherited = FIT_KEYS | PATH_KEYS
    keys = inherited - {"masked"} | {"by_site"}
    statistics = (
        "counts of rows, also by outcome and level, the columns' means and variances, and sums of losses, gradients "
        "and Hessians"
    )

    settings: Settings
    path: PathSettings | None
    by_site: bool | tuple[str, ...]

    @classmethod
    def make(cls, name: str, given: dict[str, Any], earlier: Mapping[str, Part]) -> Self:
        by_site, source = given.pop("by_site", False), _weighting(given, earlier)
        if not matches(by_site, bool) and not matches(by_site, [str]):
            raise InputError('by_site is true, false, or a list of terms such as ["treatment"]')
        if by_site:
            given["inference"] = given.get("inference") or True
        settings, path = PathSettings.split(given) if PATH_KEYS & given.keys() else (Settings(**given), None)
        if path is None:
            settings.check_for_one_fit()
        options = settings.data_options
        if options.target is None:
            raise InputError("it needs a formula with a left side, or a target")
        if settings.solver.network_kind == "graph":
            raise InputError(f"{settings.solver.name} runs on a graph, and a study has a coordinator; use auto")
        if (
            settings.inference is True
            and settings.weights
            and not (settings.weight_kind or settings.loss_function.weight_kind)
        ):
            raise InputError("its standard errors need a weight_kind: sampling, frequency or precision")
        if isinstance(by_site, list) and options.parsed and not options.parsed.has_dot:
            _check_terms(by_site, list(options.parsed.variables))
        options = replace(options, weights=None) if source else options
        by_site = tuple(by_site) if isinstance(by_site, list) else by_site
        return cls(name=name, options=options, source=source, settings=settings, path=path, by_site=by_site)

    @property
    def reveals(self) -> str | None:
        terms = "every term" if self.by_site is True else listed(self.by_site or ())
        return f"each site's rows used, and its own estimate and standard error of {terms}" if self.by_site else None

    @property
    def subject(self) -> str:
        options, kind = (
            self.options,
            f"a {'path' if self.path else 'fit'} with the {self.settings.loss_function.name} loss",
        )
        others = f"all other columns but {listed(options.drop)}" if options.drop else "all other columns"
        model = options.formula or f"{shown(options.target)} from {listed(options.columns, 100) or others}"
        return f"{kind} of {model}" + (
            f", cross-validated on {self.path.cv} folds" if self.path and self.path.cv else ""
        )


@dataclass(frozen=True, kw_only=True)
class TablePart(Part):
    """Table 1: some columns, overall and `by` a group."""

    kind = "table"
    inherited = ROW_KEYS
    keys = inherited | {"columns", "by"}
    statistics = "counts of rows by group and level, sums and sums of squares, and counts in bins for the quartiles"

    variables: tuple[str, ...]
    by: str | None
    weight_kind: str | None

    @classmethod
    def make(cls, name: str, given: dict[str, Any], earlier: Mapping[str, Part]) -> Self:
        columns, by, source = given.pop("columns", None), given.pop("by", None), _weighting(given, earlier)
        if not (matches(columns, [str]) and 0 < len(set(columns)) == len(columns) <= MAX_COLUMNS):
            raise InputError(f"columns must be a list of 1 to {MAX_COLUMNS} different names")
        if not (by is None or isinstance(by, str)):
            raise InputError("by must be the name of one column")
        if by in columns:
            raise InputError(f"{shown(by)} makes the groups, so leave it out of columns")
        settings = Settings(columns=[*columns, *filter(None, [by])], **given)
        options = replace(settings.data_options, weights=None) if source else settings.data_options
        return cls(
            name=name, options=options, source=source, variables=tuple(columns), by=by, weight_kind=settings.weight_kind
        )

    @property
    def subject(self) -> str:
        return f"a description of {listed(self.variables, MAX_COLUMNS)}" + f" by {shown(self.by)}" * bool(self.by)


@dataclass(frozen=True, kw_only=True)
class CurvePart(Part):
    """Kaplan-Meier curves at some `times`, one for each level of `by`."""

    kind = "curve"
    inherited = ROW_KEYS
    keys = inherited | {"formula", "times"}
    statistics = "counts of events and of rows at risk, and the sum of the time at risk, for each group and interval"

    times: tuple[float, ...]
    by: str | None
    weight_kind: str | None

    @classmethod
    def make(cls, name: str, given: dict[str, Any], earlier: Mapping[str, Part]) -> Self:
        times, source = given.pop("times", None), _weighting(given, earlier)
        if not (matches(times, [float]) and 0 < len(times) <= MAX_TIMES):
            raise InputError(f"times must be a list of 1 to {MAX_TIMES:,} numbers, such as [365, 730, 1095]")
        times = times[times[0] == 0 :]
        if not (times and all(0 <= earlier < later < float("inf") for earlier, later in pairwise([0, *times]))):
            raise InputError("the times must be positive, and rise")
        if not isinstance(given.get("formula"), str) or "Surv" not in given["formula"]:
            raise InputError('it needs a formula such as "Surv(time, event) ~ group", or "Surv(time, event) ~ 1"')
        settings = Settings(loss="cox", **given)
        formula, options = settings.data_options.parsed, settings.data_options
        assert formula is not None
        terms = [] if formula.has_dot else formula.terms([])
        if formula.has_dot or formula.bases or sum(map(len, terms)) > 1 or any(formula.specials.values()):
            raise InputError("the right side of its formula must be one group, or 1")
        options, by = replace(options, weights=None) if source else options, terms[0][0] if terms else None
        return cls(
            name=name, options=options, source=source, times=tuple(times), by=by, weight_kind=settings.weight_kind
        )

    @property
    def subject(self) -> str:
        return f"Kaplan-Meier curves of {self.options.formula} at the times {listed(self.times, 30)}"


@dataclass(frozen=True, kw_only=True)
class WeightsPart(Part):
    """Propensity weights from a logistic model, and the balance that they bring. The weights stay at the sites."""

    kind = "weights"
    inherited: ClassVar[set[str]] = set()
    keys: ClassVar[set[str]] = {"model", "estimand", "stabilize", "clip"}
    statistics = "each arm's counts, sums and sums of squares of the model's features, with and without the weights"

    estimand: str
    stabilize: bool
    clip: float

    @classmethod
    def make(cls, name: str, given: dict[str, Any], earlier: Mapping[str, Part]) -> Self:
        model = _model(given.get("model"), earlier)
        estimand, stabilize, clip = given.get("estimand", "ate"), given.get("stabilize", False), given.get("clip", 0.0)
        if model.settings.loss_function.name != "logistic" or model.settings.class_weight is not None:
            raise InputError(f'{model.title} must have loss = "logistic", and no class weights, to give propensities')
        if not (isinstance(estimand, str) and estimand in ESTIMANDS):
            raise InputError(f"the estimand is one of {', '.join(ESTIMANDS)}, not {shown(estimand)}")
        if not isinstance(stabilize, bool) or (stabilize and estimand != "ate"):
            raise InputError("stabilize is true or false, and is for the estimand ate")
        if not (matches(clip, float) and 0 <= clip < 0.5):
            raise InputError("clip must be a number from 0 to below 0.5")
        return cls(name=name, options=model.options, source=model, estimand=estimand, stabilize=stabilize, clip=clip)

    @property
    def subject(self) -> str:
        assert self.source is not None
        kind, clipped = "stabilised " * self.stabilize, f", with propensities kept {self.clip:g} from 0 and 1"
        weights = f"{kind}propensity weights for {ESTIMANDS[self.estimand]} from {self.source.title}"
        return f"{weights}{clipped * bool(self.clip)}, and their balance"


@dataclass(frozen=True, kw_only=True)
class ValidationPart(Part):
    """How well a `saved` model, or that of the `source`, predicts. `settings` are those of the calibration's fit."""

    kind = "validation"
    inherited: ClassVar[set[str]] = {"where", "masked"}
    keys: ClassVar[set[str]] = {"model", "file", "where"}
    statistics = "the sums of a fit to the model's predictions, and counts of rows and outcomes in coarse bins of them"

    settings: Settings
    saved: Model | None
    path: None = None

    @classmethod
    def make(cls, name: str, given: dict[str, Any], earlier: Mapping[str, Part]) -> Self:
        """`Plan.load` has put the content of a model's `file` in the place of its name."""
        if ("model" in given) == ("file" in given):
            raise InputError("it needs either model, the name of a model of this plan, or file, a saved one")
        source = _model(given.pop("model"), earlier) if "model" in given else None
        saved = None if source else Model.from_json(json.dumps(given.pop("file")), "its file")
        if saved is not None:
            loss, kind, own = saved.loss, None, saved.schema.options
            options = saved.schema.options_for_new_rows(True, {"na_values": None, "where": given.get("where")})
        else:
            assert source is not None
            loss, kind, own = source.settings.loss_function, source.settings.weight_kind, source.options
            options = replace(own, where=given.get("where"))
        if own.site_intercepts:
            raise InputError("a model with an intercept for each site cannot be validated")
        return cls(name=name, options=options, source=source, saved=saved, settings=_calibration(loss, kind, given))

    @property
    def subject(self) -> str:
        model = self.source.title if self.source else f"a saved model of {shown(self.options.target)}"
        columns = f" from {listed(self.options.columns, 100)}" if self.saved else ""
        return f"the discrimination and calibration of {model}{columns}"


KINDS: dict[str, type[Part]] = {
    kind.kind: kind for kind in (TablePart, CurvePart, ModelPart, WeightsPart, ValidationPart)
}


def with_keys(error: Exception) -> str:
    """A message with a plan's keys in the place of the command's options.

    >>> with_keys(InputError("use --missing drop, --weight-kind or --delimiter"))
    'use missing = "drop", weight_kind or --delimiter'
    """

    def as_key(option: re.Match[str]) -> str:
        key = option[1].replace("-", "_")
        return option[0] if key not in FIT_KEYS else f'{key} = "{option[2]}"' if option[2] else key

    return re.sub(r"(?<!\S)--([a-z0-9-]+)(?: (cox|binomial|drop|mean|indicator)\b)?", as_key, str(error))


def refuse_unknown(given: Collection[str], known: Collection[str]) -> None:
    for key in given:
        if key not in known:
            close = difflib.get_close_matches(key, known, 1)
            advice = f"did you mean {close[0]}?" if close else f"the keys are {', '.join(sorted(known))}"
            if key in OTHER_NAMES and re.split("[ ,]", OTHER_NAMES[key])[0] in known:
                advice = f"use {OTHER_NAMES[key]}"
            if key in declared(Settings) and key not in FIT_KEYS:
                advice = "it is for each site, or for the command, to say"
            raise InputError(f"{shown(key)} is no key here; {advice}")


def _check_terms(terms: Sequence[str], variables: Sequence[str]) -> None:
    """The features' names are known only once the levels are, but each begins with a variable's."""
    for term in terms:
        if not name_key(term).startswith(tuple(map(name_key, variables))):
            raise InputError(f"by_site names {shown(term)}, but the formula has {listed(variables, 30)}")


def _model(name: Any, earlier: Mapping[str, Part]) -> ModelPart:
    if not (isinstance(name, str) and isinstance(model := earlier.get(name), ModelPart)):
        raise InputError(f"model must name a model of this plan, not {shown(name)}")
    return model


def _weighting(given: dict[str, Any], earlier: Mapping[str, Part]) -> WeightsPart | None:
    """The part that `weights` names, if it is no column. Estimated weights need robust errors."""
    if not (isinstance(name := given.get("weights"), str) and isinstance(source := earlier.get(name), WeightsPart)):
        return None
    if given.setdefault("weight_kind", "sampling") != "sampling":
        raise InputError("propensity weights are of the weight_kind sampling")
    return source


def _calibration(loss: Loss, weight_kind: str | None, given: Mapping[str, Any]) -> Settings:
    if loss.name not in CALIBRATION:
        raise InputError(f"a model with the {loss.name} loss cannot be validated; `evaluate` gives its metrics")
    name = CALIBRATION[loss.name]
    weight_kind = None if name == "binomial" else weight_kind or "sampling"
    inference = "robust" if name in ("poisson", "squared") else True
    formula = "Surv(time, event) ~ prediction" if name == "cox" else "outcome ~ prediction"
    return Settings(loss=name, formula=formula, inference=inference, weight_kind=weight_kind, missing="drop", **given)
