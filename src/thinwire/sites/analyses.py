"""A request as it bears on one process's rows: read once, and cleaned for each of its models and tables."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from thinwire.data import clean
from thinwire.data.rows import Layout
from thinwire.settings import PathSettings
from thinwire.sites.consent import Analysis
from thinwire.sites.participant import one_node
from thinwire.sites.request import Request
from thinwire.study import Plan, read_node
from thinwire.study.parts import ModelPart


class Holding(NamedTuple):
    node: Any  # what `participant.attempt` takes: the rows of a model, or the node of a study
    analyses: list[Analysis]


def read_holding(request: Request, data: Any, reading: Mapping[str, Any]) -> Holding:
    """The site's `data`, read with its own options. Every mistake that shows in it alone is raised here."""
    if request.study is not None:
        return _for_study(request.study, data, reading)
    settings = replace(request.settings, **reading)
    options, raw = settings.data_options, one_node(data, settings)
    rows = clean(raw, options)
    unread = set(raw.header) - set(raw.columns) if raw.cleaned_for is None else ()
    columns = options.columns_used(rows.header or list(rows.columns), unread) if rows.layout is Layout.TABLE else []
    subject = f"{settings.loss_function.name} regression " + (
        settings.formula or f"of {settings.target or 'the target'}"
    )
    described = columns, options.where, _statistics(request), subject
    return Holding(rows, [Analysis("", rows, *described, settings, _folds(request.path))])


def _for_study(plan: Plan, data: Any, reading: Mapping[str, Any]) -> Holding:
    node, analyses = read_node(plan, data, reading), []
    for part in plan.parts:
        rows, settings, folds = node.rows[part.name], None, 0
        if isinstance(part, ModelPart):
            settings, folds = part.settings, _folds(part.path)
            rows = replace(rows, cleaned_for=settings.data_options)
        described = (
            part.columns(node.raw[part.name].header),
            part.options.where,
            part.statistics,
            part.subject,
        )
        analyses.append(Analysis(part.name, rows, *described, settings, folds, part.reveals))
    return Holding(node, analyses)


def _folds(path: PathSettings | None) -> int:
    return path.cv if path and isinstance(path.cv, int) else 0


def _statistics(request: Request) -> str:
    settings, path = request.settings, request.path
    parts = ["counts of rows", "each column's mean and variance", "the loss, its gradient and its Hessian"]
    parts += [f"all that again for each penalty{' and fold' * bool(path.cv)}"] if path else []
    parts += ["sums for standard errors"] * bool(settings.inference)
    parts += ["sums of prediction errors"] * bool(settings.metrics or (path and path.cv))
    parts += [f"the messages of the method {settings.solver.name}"] * (settings.solver.name != "auto")
    return ", ".join(parts)
