"""What the command prints and writes when a fit ends."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import typer

from thinwire.result import Result
from thinwire.text import byte_size, printable

NOT_CONVERGED = 3
LISTED = 30  # coefficients in a summary


def conclude(result: Result, out: Path | None, as_json: bool) -> None:
    """Save and print the result, and end with status 3 if it did not converge."""
    if out:
        result.save(out)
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
    if result.classes and result.coef.ndim == 1:
        facts.append(("classes", f"{result.classes[1]} (positive) against {result.classes[0]}"))
    if result.model.schema.dropped_rows:
        facts.append(("dropped", f"{result.model.schema.dropped_rows:,} rows with missing cells"))
    return "\n".join([verdict, "", table(facts, left=2), "", _coefficients(result)])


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


def _coefficients(result: Result) -> str:
    coef = np.atleast_2d(result.coef)
    sizes = np.abs(coef).max(axis=0, initial=0)
    listed, count = np.arange(len(sizes)), int(np.count_nonzero(sizes))
    if len(sizes) > LISTED:
        listed = np.argsort(-sizes, kind="stable")[: min(LISTED, count)]
    rows = [["feature", *(result.classes or () if len(coef) > 1 else ["coefficient"])]]
    rows.append(["(intercept)", *(f"{value:.6g}" for value in np.atleast_1d(result.intercept))])
    rows += [[result.features[at], *(f"{value:.6g}" for value in coef[:, at])] for at in listed]
    cut = f"; the {LISTED} largest are shown, and --json or --out gives all" * (count > len(listed))
    return f"{table(rows)}\n\n{count:,} of {len(sizes):,} features are in the model{cut}"
