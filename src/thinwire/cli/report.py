"""What the command prints and writes when a fit ends."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import typer

from thinwire._utils.text import byte_size, listed, printable
from thinwire.results.records import Inference, Metrics, Validation
from thinwire.results.result import Result
from thinwire.selection import PathResult

NOT_CONVERGED = 3
LISTED = 30  # coefficients, classes or nodes in a summary
CLASS_COLUMNS = 6  # the most classes that are counted by node, side by side


def conclude(result: Result, out: Path | None, as_json: bool) -> None:
    """Save and print the result, and end with status 3 if it did not converge."""
    try:
        if out:
            result.save(out)
    finally:  # the work is not lost with a file that cannot be written
        print(json.dumps(result.to_json(), allow_nan=False) if as_json else summary(result))
    if not result.converged:
        print(f"thinwire: warning: {result.shortfall}", file=sys.stderr)
        raise typer.Exit(NOT_CONVERGED)


def summary(result: Result) -> str:
    if not result.converged:
        verdict = result.shortfall
    elif result.gap is None:
        verdict = f"converged: met the test of the {result.stopped_by}"
    else:
        verdict = f"converged: the duality gap proves it within {result.gap:.1e} of the optimum"
    purposes = sorted(result.bytes_by_purpose.items(), key=lambda item: -item[1])
    shares = ", ".join(f"{purpose} {size / result.bytes_total:.0%}" for purpose, size in purposes if size)
    facts = [
        ("objective", f"{result.objective:.10g}"),
        ("method", f"{result.method} on {result.nodes} node{'s' * (result.nodes > 1)}, {result.seconds:.2f} s"),
        (
            "rounds",
            f"{result.rounds:,}" + (f", resumed from {result.resumed_from_round:,}" * bool(result.resumed_from_round)),
        ),
        ("bytes", f"{byte_size(result.bytes_per_link)} on the busiest link, {byte_size(result.bytes_total)} in all"),
    ]
    facts += [("", shares)] * bool(shares)
    if "disagreement" in result.details:
        facts.append(("agents", f"differ by {result.details['disagreement']:.1e} of the model's length"))
    parts = [verdict, table(facts + _row_facts(result), left=2), *_rows_by_node(result)]
    parts.append(_inference(result, result.inference) if result.inference else _coefficients(result))
    if result.undetermined:
        parts.append("\n".join(printable(f"- marks {note}") for note in result.undetermined.notes()))
    if isinstance(result, PathResult) and result.validation and result.validation.summary is not None:
        parts += _held_out(result.validation, result.chosen)
    if result.metrics:
        parts.append(f"On the training rows, which flatter a model:\n{metrics_table(result.metrics)}")
    return (_path_table(result) if isinstance(result, PathResult) else "") + "\n\n".join(parts)


def _row_facts(result: Result) -> list[tuple[str, str]]:
    counts, classes = result.counts, result.classes or []

    def count(name: str) -> str:
        number = getattr(counts, name)
        return f"{number:,}" if name not in counts.withheld else f"at least {number:,}" if number else "few or none"

    left_out = f"{count('dropped')} left out for missing cells"
    if counts.zero_weight or "zero_weight" in counts.withheld:
        left_out += f", {count('zero_weight')} for a weight of zero"
    cells = f" ({count('filled_cells')} cells)" * bool(counts.filled_cells)
    facts = [("rows", f"{counts.used:,} used, {left_out}, {count('filled_rows')} filled in{cells}")]
    lines = []
    for at, (label, rows) in enumerate(zip(classes[:LISTED], counts.classes, strict=False)):
        members = f" = {listed(counts.members[at])}" if counts.members and list(counts.members[at]) != [label] else ""
        lines.append(f"{label}{members}: {rows:,} rows" + " (positive)" * (at == 1 and result.coef.ndim == 1))
    lines += [f"and {len(classes) - LISTED:,} more"] * (len(classes) > LISTED)
    return facts + [("" if at else "classes", line) for at, line in enumerate(lines)]


def _rows_by_node(result: Result) -> list[str]:
    """Only the coordinator has these."""
    nodes, classes = result.counts.by_node, result.classes or []
    if len(nodes) < 2:
        return []
    classes = classes * (len(classes) <= CLASS_COLUMNS)
    rows: list[list[Any]] = [["node", "rows used", "left out", "filled in", *(f"class {label}" for label in classes)]]
    for node in nodes[:LISTED]:
        left_out = None if node.dropped is None or node.zero_weight is None else node.dropped + node.zero_weight
        numbers = [node.used, left_out, node.filled_rows, *(node.classes or [0] * len(classes))[: len(classes)]]
        rows.append([node.name, *("withheld" if number is None else f"{number:,}" for number in numbers)])
    return [table(rows) + f"\nand {len(nodes) - LISTED:,} more nodes, which --json gives" * (len(nodes) > LISTED)]


def _held_out(validation: Validation, chosen: int) -> list[str]:
    """Each site's score under the model of the others. Only the coordinator has them."""
    if np.isnan(validation.weights).all():
        return []
    lines = zip(validation.folds, validation.weights, validation.scores[:, chosen], strict=True)
    rows = [[name, f"{weight:,.10g}", _number(score)] for name, weight, score in lines]
    rows = [["node", "weight", validation.metric], *rows, ["(mean)", "", _number(validation.mean[chosen])]]
    return [f"On each node's rows, held out from a fit to the others at this alpha:\n{table(rows)}"]


def metrics_table(metrics: Metrics) -> str:
    rows = [["node", *metrics.pooled]]
    for name, found in [*metrics.sites.items(), ("(pooled)", metrics.pooled)]:
        rows.append([name, *(_number(value, ",.10g" if key == "weight" else ".4g") for key, value in found.items())])
    return table(rows)


def _path_table(result: PathResult) -> str:
    """A line for each strength, then a sentence that leads to the summary of the chosen model."""
    validation = result.validation
    held_out = [f"held-out {validation.metric}", "std. error"] if validation else []
    scores = np.column_stack([validation.mean, validation.standard_error]) if validation else [()] * len(result.steps)
    rows = [["alpha", "features", "objective", "gap", "rounds", "bytes", *held_out, ""]]
    for at, step in enumerate(result.steps):
        fit = [f"{step['alpha']:.4g}", f"{step['features']:,}", f"{step['objective']:.6g}", _number(step["gap"], ".0e")]
        notes = ["chosen"] * (at == result.chosen and bool(validation)) + ["not converged"] * (not step["converged"])
        costs = [f"{step['rounds']:,}", byte_size(step["bytes_per_link"])]
        rows.append([*fit, *costs, *map(_number, scores[at], (".5g", ".2g")), ", ".join(notes)])
    how = f"chosen on {len(validation.folds)} folds" if validation else "the weakest penalty; --cv chooses one"
    return f"{table(rows, left=0)}\n\nThe model at alpha = {result.alpha:.6g}, {how}:\n"


def table(rows: Sequence[Sequence[Any]], left: int = 1) -> str:
    """Aligned columns of plain text; those after the first `left` are flush right."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = [
        [
            cell.ljust(width) if at < left else cell.rjust(width)
            for at, (cell, width) in enumerate(zip(row, widths, strict=True))
        ]
        for row in cells
    ]
    return "\n".join("  ".join(line).rstrip() for line in lines)


def _number(value: float | None, style: str = ".4g") -> str:
    return "-" if value is None or np.isnan(value) else format(value, style)


def _inference(result: Result, found: Inference) -> str:
    ends = found.interval if found.ratio_interval is None else found.ratio_interval
    columns = {
        "coefficient": found.estimate,
        "std. error": found.standard_error,
        "z" if found.degrees_of_freedom is None else "t": found.statistic,
        "p": found.p_value,
        **({found.ratio_name: found.ratio} if found.ratio_name and found.ratio is not None else {}),
        f"{100 * found.level:g}% from": ends[..., 0],
        "to": ends[..., 1],
    }
    terms, classes = found.terms, result.classes or []
    if found.estimate.ndim > 1:
        terms = [f"{label} against {classes[0]}: {term}" for label in classes[1:] for term in terms]
    lines = np.column_stack([values.ravel() for values in columns.values()])
    rows = [["feature", *columns], *([term, *map(_number, line)] for term, line in zip(terms, lines, strict=True))]
    notes = [f"{found.errors} standard errors"]
    notes += [f"{found.weight_kind} weights"] * bool(found.weight_kind)
    notes += ["filled cells count as observed, so the errors are too small"] * bool(result.counts.filled_cells)
    if np.isnan(found.standard_error).any() and not result.undetermined:
        notes.append("- marks what the rows do not determine")
    return f"{table(rows)}\n\n{'; '.join(notes)}"


def _coefficients(result: Result) -> str:
    coef = np.atleast_2d(result.coef)
    sizes = np.abs(coef).max(axis=0, initial=0)
    shown, count = np.arange(len(sizes)), int(np.count_nonzero(sizes))
    if len(sizes) > LISTED:
        shown = np.argsort(-sizes, kind="stable")[: min(LISTED, count)]
    values = np.column_stack([np.atleast_1d(result.intercept), coef])
    if result.undetermined:
        values[:, result.undetermined.marks.any(axis=0)] = np.nan
    rows = [["feature", *(result.classes or () if len(coef) > 1 else ["coefficient"])]]
    rows.append(["(intercept)", *(_number(value, ".6g") for value in values[:, 0])])
    rows += [[result.features[at], *(_number(value, ".6g") for value in values[:, at + 1])] for at in shown]
    cut = f"; the {LISTED} largest are shown, and --json or --out gives all" * (count > len(shown))
    return f"{table(rows)}\n\n{count:,} of {len(sizes):,} features are in the model{cut}"
