"""The sections of a result's summary: its rows, its terms and, for a path, its strengths."""

from typing import Any

import numpy as np

from thinwire._utils.text import byte_size, listed
from thinwire.data.counts import Counts
from thinwire.problem.losses import Cox, NegativeBinomial
from thinwire.results.model import Model
from thinwire.results.records import ChiSquared, Inference, Validation
from thinwire.results.tables import Section, Table, number
from thinwire.results.terms import INTERCEPT, Undetermined

LISTED = 30  # coefficients, classes or nodes in a summary
OVERDISPERSED = 1.5  # a dispersion from which classical errors are over a fifth too small
FEW_CLUSTERS = 30  # a common rule of thumb, below which clustered errors tend to be too small
CLASS_COLUMNS = 6  # the most classes that are counted by node, side by side


def loss_facts(model: Model) -> list[tuple[str, str]]:
    """What the coefficients alone do not say about the model."""
    loss, schema = model.loss, model.schema
    facts = [(name, text) for name in ("formula", "where") if (text := getattr(schema.options, name))]
    if isinstance(loss, NegativeBinomial):
        facts.append(("theta", f"{loss.theta:.6g}, where the variance is mean + mean^2 / theta"))
    if isinstance(loss, Cox):
        strata = "".join(f" and by {name}" for name in schema.strata)
        facts.append(("model", f"Cox regression with Efron's ties, stratified by site{strata}"))
        facts.append(("", f"each {'stratum of each ' * bool(strata)}node has a baseline hazard of its own"))
    return facts


def row_facts(model: Model) -> list[tuple[str, str]]:
    """How many rows were used, left out and filled in, and how many each class has."""
    counts, classes = model.schema.counts, model.schema.classes or []

    def count(name: str) -> str:
        rows = getattr(counts, name)
        return f"{rows:,}" if name not in counts.withheld else f"at least {rows:,}" if rows else "few or none"

    left_out = f"{count('dropped')} left out for missing cells"
    if model.schema.options.where:
        left_out += f", {count('excluded')} by the condition"
    if counts.zero_weight or "zero_weight" in counts.withheld:
        left_out += f", {count('zero_weight')} for a weight of zero"
    cells = f" ({count('filled_cells')} cells)" * bool(counts.filled_cells)
    facts = [("rows", f"{counts.used:,} used, {left_out}, {count('filled_rows')} filled in{cells}")]
    facts += [("events", count("events"))] * isinstance(model.loss, Cox)
    for at, (label, rows) in enumerate(zip(classes[:LISTED], counts.classes, strict=False)):
        members = f" = {listed(counts.members[at])}" if counts.members and list(counts.members[at]) != [label] else ""
        positive = " (positive)" * (at == 1 and model.coef.ndim == 1)
        facts.append(("" if at else "classes", f"{label}{members}: {rows:,} rows{positive}"))
    return facts + [("", f"and {len(classes) - LISTED:,} more")] * (len(classes) > LISTED)


def rows_by_node(counts: Counts, classes: list[Any]) -> list[Section]:
    """Only the coordinator has these."""
    classes, nodes, rows = classes * (len(classes) <= CLASS_COLUMNS), counts.by_node, []
    has_events = bool(counts.events) or "events" in counts.withheld
    for node in nodes[:LISTED]:
        reasons: list[Any] = [node.dropped, node.zero_weight, node.excluded]
        numbers = [node.used, None if None in reasons else sum(reasons), node.filled_rows, *[node.events] * has_events]
        numbers += (node.classes or [0] * len(classes))[: len(classes)]
        rows.append([node.name, *("withheld" if count is None else f"{count:,}" for count in numbers)])
    titles = ["node", "rows used", "left out", "filled in", *["events"] * has_events]
    table = Table([*titles, *(f"class {label}" for label in classes)], rows)
    more = [f"and {len(nodes) - LISTED:,} more nodes, which --json gives"] * (len(nodes) > LISTED)
    return [table, *more] if len(nodes) > 1 else []


def estimates(model: Model, undetermined: Undetermined | None) -> np.ndarray:
    """A row for each output, with the intercept first, and NaN for a term that has no estimate."""
    values = np.column_stack([np.atleast_1d(model.intercept), np.atleast_2d(model.coef)])
    return values if undetermined is None else np.where(undetermined.marks.any(axis=0), np.nan, values)


def coefficients(model: Model, undetermined: Undetermined | None) -> list[Section]:
    """All coefficients, or the largest if there are many."""
    sizes, values = np.abs(np.atleast_2d(model.coef)).max(axis=0, initial=0), estimates(model, undetermined)
    shown, count, features = np.arange(len(sizes)), int(np.count_nonzero(sizes)), model.schema.features
    if len(sizes) > LISTED:
        shown = np.argsort(-sizes, kind="stable")[: min(LISTED, count)]
    terms = ({} if isinstance(model.loss, Cox) else {0: INTERCEPT}) | {at + 1: features[at] for at in shown}
    rows = [[term, *(number(value, ".6g") for value in values[:, at])] for at, term in terms.items()]
    table = Table(["feature", *(model.schema.classes or () if len(values) > 1 else ["coefficient"])], rows)
    cut = f"; the {LISTED} largest are shown, and --json, --out or to_frame() gives all" * (count > len(shown))
    return [table, f"{count:,} of {len(sizes):,} features are in the model{cut}"]


def inference(found: Inference, model: Model, undetermined: Undetermined | None) -> list[Section]:
    """The table of the terms, how well the model fits, and any joint tests."""
    notes = [f"{found.errors} standard errors" + (f", {found.clusters:,} clusters" if found.clusters else "")]
    if found.weight_kind:
        is_trials = found.weight_kind == model.loss.weight_kind
        notes.append("the weights are trials" if is_trials else f"{found.weight_kind} weights")
    notes += ["so few clusters tend to make them too small"] * (0 < (found.clusters or 0) < FEW_CLUSTERS)
    if found.errors == "robust" and "entry" in getattr(model.schema.options.parsed, "outcomes", ()):
        notes.append("if a person has several rows, name the persons in --cluster")
    notes += ["filled cells count as observed, so the errors are too small"] * bool(model.schema.counts.filled_cells)
    notes += ["- marks what the rows do not determine"] * int(np.isnan(found.standard_error).any() and not undetermined)
    parts: list[Section] = [found.table(found.names), "; ".join(notes), Table((), _fit_facts(found, model), left=2)]
    if joint := found.joint_tests:
        parts.append(_tests(joint, "Wald tests that all of a term's coefficients are zero:"))
    if found.proportional_hazards:
        parts.append(
            _tests(found.proportional_hazards, "Tests of proportional hazards; a small p speaks against them:")
        )
    return parts


def _fit_facts(found: Inference, model: Model) -> list[tuple[str, str]]:
    if isinstance(model.loss, Cox):
        facts = {"log partial likelihood": found.log_likelihood, "AIC": found.aic}
        gain = None if found.null_deviance is None or found.aic is None else found.null_deviance - found.deviance
        facts |= {"likelihood ratio statistic": gain, "concordance": found.concordance}
    else:
        facts = {"deviance": found.deviance, "residual degrees of freedom": found.residual_degrees_of_freedom}
        facts |= {"null deviance": found.null_deviance, "AIC": found.aic, "dispersion (Pearson)": found.dispersion}
    lines = [
        (name, number(value, ".7g" if value > 10 or value < -10 else ".4g"))
        for name, value in facts.items()
        if value is not None
    ]
    if found.errors == "classical" and model.loss.dispersion == "fixed" and (found.dispersion or 0) > OVERDISPERSED:
        advice = "robust errors" + " or the negative-binomial loss" * (model.loss.name == "poisson")
        lines.append(("", f"the errors assume a dispersion of 1, so they are too small; use {advice}"))
    return lines


def _tests(tests: dict[str, ChiSquared], title: str) -> Table:
    rows = [
        [name, number(test.statistic), test.degrees_of_freedom, number(test.p_value)] for name, test in tests.items()
    ]
    return Table(["term", "chi-squared", "df", "p"], rows, title=title)


def strengths(steps: list[dict[str, Any]], validation: Validation | None, chosen: int) -> list[Section]:
    """A line for each fit of a path, then a sentence that leads to the summary of the chosen model."""
    held_out, rows = [f"held-out {validation.metric}", "std. error"] if validation else [], []
    scores = np.column_stack([validation.mean, validation.standard_error]) if validation else [()] * len(steps)
    for at, step in enumerate(steps):
        fit = [f"{step['alpha']:.4g}", f"{step['features']:,}", f"{step['objective']:.6g}", number(step["gap"], ".0e")]
        notes = ["chosen"] * (at == chosen and bool(validation)) + ["not converged"] * (not step["converged"])
        costs = [f"{step['rounds']:,}", byte_size(step["bytes_per_link"])]
        rows.append([*fit, *costs, *map(number, scores[at], (".5g", ".2g")), ", ".join(notes)])
    table = Table(["alpha", "features", "objective", "gap", "rounds", "bytes", *held_out, ""], rows, left=0)
    how = f"chosen on {len(validation.folds)} folds" if validation else "the weakest penalty; --cv chooses one"
    return [table, f"The model at alpha = {steps[chosen]['alpha']:.6g}, {how}:"]


def held_out(validation: Validation | None, chosen: int) -> list[Section]:
    """Each site's score under the model of the others. Only the coordinator has them."""
    if validation is None or validation.summary is None or np.isnan(validation.weights).all():
        return []
    lines = zip(validation.folds, validation.weights, validation.scores[:, chosen], strict=True)
    rows = [[name, f"{weight:,.10g}", number(score)] for name, weight, score in lines]
    rows.append(["(mean)", "", number(validation.mean[chosen])])
    title = "On each node's rows, held out from a fit to the others at this alpha:"
    return [Table(["node", "weight", validation.metric], rows, title=title)]
