"""The options that several commands share, among them those that describe a fit and a path."""

import functools
import inspect
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from thinwire._utils.errors import InputError
from thinwire._utils.text import comma_separated

Files = Annotated[
    list[Path],
    Argument(
        metavar="FILE...", help="One node each: CSV, Parquet, LIBSVM, Excel, Stata, SPSS or SAS files, or folders."
    ),
]
Out = Annotated[Path | None, Option(metavar="MODEL.json", help="Save the model here.")]
SavedModel = Annotated[Path, Argument(metavar="MODEL.json", help="A model saved by --out.")]
Checkpoint = Annotated[Path | None, Option(metavar="DIR", help="Save the run here; the same command resumes it.")]
Site = Annotated[str | None, Option(help="With site intercepts: the rows' site, unless their file is named after it.")]
Engine = Annotated[str, Option(metavar="auto|local|mpi", help="auto uses MPI if a launcher started several ranks.")]
AsJson = Annotated[bool, Option("--json", help="Print one JSON object, not a summary.")]

_BY_COLUMN = "VALUE|COLUMN=VALUE,..."
_LOSSES = "squared, logistic, hinge, squared-hinge, multinomial, poisson, huber[:DELTA] or quantile[:LEVEL]."
_COMPRESSORS = "none, topk:K[:BITS], randk:K[:BITS], dither:LEVELS, natural, sign or quant:BITS. K: fraction or count."
_TOPOLOGIES = "Talk only along a graph: ring, grid, star, complete, exponential, random:P or an edge-list file."
_METRICS = "What --cv scores: loss; mse, rmse, mae or r2; accuracy, balanced_accuracy, auc or brier."


def _settings(
    loss: Annotated[str, Option(metavar="NAME", help=_LOSSES)] = "squared",
    l1: Annotated[float, Option(help="Weight of |w|_1.")] = 0.0,
    l2: Annotated[float, Option(help="Weight of |w|^2 / 2.")] = 0.0,
    intercept: Annotated[bool, Option(help="Fit an unpenalised intercept.")] = True,
    standardize: Annotated[bool, Option("--standardize", help="Penalise standardised coefficients.")] = False,
    l1_weights: Annotated[
        str | None, Option(metavar="COLUMN=VALUE,...", help="Factors on l1; 0 frees a column.")
    ] = None,
    nonnegative: Annotated[bool, Option("--nonnegative", help="Keep coefficients at 0 or above.")] = False,
    lower: Annotated[str | None, Option(metavar=_BY_COLUMN, help="Lower bounds.")] = None,
    upper: Annotated[str | None, Option(metavar=_BY_COLUMN, help="Upper bounds.")] = None,
    group_l1: Annotated[float, Option(help="Weight of the group lasso.")] = 0.0,
    groups: Annotated[
        str | None, Option(metavar="COLUMN=GROUP,...", help="Its groups; by default, each text column's levels.")
    ] = None,
    l1_ball: Annotated[float | None, Option(metavar="RADIUS", help="Keep |w|_1 within this.")] = None,
    l2_ball: Annotated[float | None, Option(metavar="RADIUS", help="Keep |w|_2 within this.")] = None,
    simplex: Annotated[float | None, Option(metavar="TOTAL", help="Keep w >= 0, with this sum.")] = None,
    target: Annotated[str | None, Option(metavar="COLUMN", help="The column to predict.")] = None,
    weights: Annotated[str | None, Option(metavar="COLUMN", help="The column of row weights.")] = None,
    offset: Annotated[str | None, Option(metavar="COLUMN", help="A column added to each prediction.")] = None,
    drop: Annotated[list[str] | None, Option(metavar="COLUMN,...", help="Columns to leave out.")] = None,
    columns: Annotated[
        list[str] | None, Option(metavar="COLUMN,...", help="The features; by default, all other columns.")
    ] = None,
    levels: Annotated[
        list[str] | None, Option(metavar="COLUMN=LEVEL,...", help="A column's levels, the reference first. Repeatable.")
    ] = None,
    categorical: Annotated[
        list[str] | None, Option(metavar="COLUMN,...", help="Coded columns to one-hot encode.")
    ] = None,
    positive: Annotated[list[str] | None, Option(metavar="LABEL,...", help="The labels of the positive class.")] = None,
    class_weight: Annotated[str | None, Option(metavar="balanced|LABEL=VALUE,...", help="Weights of classes.")] = None,
    missing: Annotated[
        str, Option(metavar="error|drop|mean|level|indicator", help="What to do with missing cells.")
    ] = "error",
    site_intercepts: Annotated[bool, Option("--site-intercepts", help="Give each node its own intercept.")] = False,
    nodes: Annotated[int | None, Option(help="Split the pooled rows over this many nodes.")] = None,
    split: Annotated[str, Option(metavar="shuffled|contiguous|sorted", help="How --nodes splits them.")] = "shuffled",
    metrics: Annotated[bool, Option("--metrics", help="Measure the model on each node's rows and on all.")] = False,
    inference: Annotated[bool, Option("--inference", help="Standard errors, intervals and p-values.")] = False,
    robust: Annotated[bool, Option("--robust", help="--inference, with sandwich standard errors.")] = False,
    confidence: Annotated[float, Option(help="The level of their intervals.")] = 0.95,
    weight_kind: Annotated[
        str | None, Option(metavar="sampling|frequency|precision", help="What --weights mean for standard errors.")
    ] = None,
    method: Annotated[str, Option(metavar="NAME", help="auto, econtrol-da, eclk, ds-admm or a baseline.")] = "auto",
    compressor: Annotated[str | None, Option(metavar="SPEC", help=_COMPRESSORS)] = None,
    method_options: Annotated[
        list[str] | None, Option("--set", metavar="NAME=VALUE,...", help="The method's settings, such as batch=32.")
    ] = None,
    topology: Annotated[str | None, Option(metavar="GRAPH", help=_TOPOLOGIES)] = None,
    tol: Annotated[float, Option(help="Stop once (F - F*) / F is proven to be below this.")] = 1e-6,
    max_rounds: Annotated[int | None, Option(help="Stop after this many rounds.")] = None,
    seed: Annotated[int, Option(help="Seeds the split, the graph and the method.")] = 0,
) -> dict[str, Any]:
    """The options as keywords for `Settings`."""
    keywords = dict(locals())
    for name in ("drop", "columns", "categorical", "positive"):
        keywords[name] = tuple(comma_separated(*keywords[name] or ()))
    keywords["levels"] = {}
    for text in levels or ():
        if not (found := re.fullmatch(r'\s*(?:"([^"]*)"|([^=]+))=(.+)', text)):
            raise InputError(f"--levels takes COLUMN=LEVEL,..., not {text!r}")
        keywords["levels"].setdefault(found[1] or found[2].strip().replace("\\,", ","), []).extend(
            comma_separated(found[3])
        )
    for name in ("l1_weights", "lower", "upper", "groups", "class_weight"):
        text = keywords[name]
        keywords[name] = text and (_assignments(text) if "=" in text else _value(text))
    keywords["inference"] = "robust" if keywords.pop("robust") else inference
    return keywords | {"method_options": _assignments(*method_options or ())}


def _reading(
    delimiter: Annotated[str | None, Option(metavar="CHARACTER|tab", help="Between a CSV file's cells.")] = None,
    decimal: Annotated[str | None, Option(metavar=".|,", help="A CSV file's decimal mark.")] = None,
    na_values: Annotated[
        list[str] | None, Option(metavar="MARK,...", help="Marks of a missing cell, in place of NA and the like.")
    ] = None,
    encoding: Annotated[str | None, Option(metavar="NAME", help="Of text that is not UTF-8, such as cp1252.")] = None,
    sheet: Annotated[str | None, Option(metavar="NAME", help="A workbook's sheet, if it has several.")] = None,
) -> dict[str, Any]:
    """The options for reading this process's own files, as keywords: those that were given."""
    keywords = dict(locals()) | {"na_values": na_values and tuple(comma_separated(*na_values))}
    keywords["delimiter"] = "\t" if delimiter in ("tab", "\\t") else delimiter
    return {name: value for name, value in keywords.items() if value is not None}


def path_options(
    cv: Annotated[str | None, Option(metavar="FOLDS|sites", help="Choose by cross-validation.")] = None,
    metric: Annotated[str, Option(metavar="NAME", help=_METRICS)] = "loss",
    rule: Annotated[str, Option(metavar="best|1se", help="1se prefers a stronger penalty that is as good.")] = "best",
    alphas: Annotated[str, Option(metavar="COUNT|ALPHA,...", help="How many strengths to try, or which.")] = "50",
    eps: Annotated[float | None, Option(help="The smallest automatic strength over the largest.")] = None,
    l1_ratio: Annotated[float, Option(help="1 is the lasso, 0 is ridge; between lies the elastic net.")] = 1.0,
    group: Annotated[bool, Option("--group", help="Use the group lasso in place of |w|_1.")] = False,
) -> dict[str, Any]:
    """The options as keywords for `PathSettings`."""
    keywords = dict(locals())
    try:
        keywords["alphas"] = int(alphas) if alphas.strip().isdecimal() else list(map(float, comma_separated(alphas)))
    except ValueError:
        raise InputError(f"--alphas is a count, or strengths separated by commas, not {alphas!r}") from None
    return keywords | {"cv": int(cv) if cv and len(cv) < 100 and cv.isdecimal() else cv}


Decorator = Callable[[Callable[..., None]], Callable[..., None]]


def with_settings(*left_out: str, more: Callable[..., dict[str, Any]] = lambda: {}) -> Decorator:
    """Give a command the options of a fit, but for some, and `more`'s. It receives them as its `keywords` argument."""
    return _with_options("keywords", [more, _settings, _reading], left_out)


def with_reading(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the options for reading files. It receives them as its `reading` argument."""
    return _with_options("reading", [_reading], ())(command)


def _with_options(argument: str, groups: list[Callable[..., dict[str, Any]]], left_out: tuple[str, ...]) -> Decorator:
    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        own = [p for p in inspect.signature(command).parameters.values() if p.name != argument]
        added = [
            [p for p in inspect.signature(group).parameters.values() if p.name not in left_out] for group in groups
        ]

        @functools.wraps(command)
        def wrapper(**given: Any) -> None:
            keywords: dict[str, Any] = {}
            for group, options in zip(groups, added, strict=True):
                keywords |= group(**{option.name: given.pop(option.name) for option in options})
            command(**{argument: keywords}, **given)

        parameters = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in sum(added, own)]
        wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return wrapper

    return decorate


def _assignments(*texts: str) -> dict[str, Any]:
    pairs = {}
    for word in comma_separated(*texts):
        name, _, value = word.rpartition("=")
        if not name:
            raise InputError(f"expected NAME=VALUE, not {word!r}")
        pairs[name.strip()] = _value(value.strip())
    return pairs


def _value(text: str) -> Any:
    for kind in (int, float):
        try:
            return kind(text)
        except ValueError:
            continue
    return {"true": True, "false": False}.get(text.lower(), text)
