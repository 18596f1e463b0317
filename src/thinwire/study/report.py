"""A study's report: one HTML file that needs no other and runs no script, and its tables as CSV files."""

import json
import re
from collections.abc import Iterator, Sequence
from datetime import date
from importlib.metadata import PackageNotFoundError, version
from importlib.resources import files
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from thinwire._utils.storage import AnyPath, check_writable, make_folder, write_atomically
from thinwire._utils.text import byte_size, csv_text, listed
from thinwire.problem.losses import Cox
from thinwire.results import summary
from thinwire.results.result import Result, jsonable
from thinwire.results.tables import Section, Table
from thinwire.results.terms import INTERCEPT, term_names
from thinwire.selection import PathResult
from thinwire.study import figures
from thinwire.study.figures import escaped
from thinwire.study.parts import Part
from thinwire.study.records import HIDDEN, Balance, Curves, OfRows, Performance, SiteEstimates, count

REPORT = "report.html"
HEADINGS = {
    "table": "Table",
    "curve": "Kaplan-Meier curves on a grid",
    "model": "Model",
    "weights": "Weights",
    "validation": "Validation",
}
METHODS = {
    "table": "Quartiles are those of R's default rule, to about a thousandth of the deviation. The standardised "
    "difference of a column of levels is that of Yang and Dalton.",
    "curve": "Survival is the product of each interval's share of rows that remain free of the event. Its interval is "
    "Greenwood's, on the log(-log) scale.",
    "model": "Each model is the fit to the rows of all sites together, not an average of their own fits. Intervals and "
    "tests are Wald's.",
    "weights": "Propensity weights were computed and used at the sites. Models that take them have robust errors, "
    "which treat the weights as known.",
    "validation": "The AUC comes from at most 50 pooled bins, and its interval is DeLong's. The calibration slope is "
    "the coefficient of the linear prediction, and the intercept is fitted with that as an offset.",
}
BY_SITE = "The sites' own estimates are summarised by the random-effects method of DerSimonian and Laird."


def check_folder(folder: AnyPath) -> Path:
    """Make the folder, or fail before any work is done."""
    check_writable(path := make_folder(folder) / REPORT)
    return path


def write_report(study: Any, folder: AnyPath) -> Path:
    """`study` is a `StudyResult`. Files are named by the kind and the name of their part."""
    path, stems = check_folder(folder), _stems(study.plan.parts)
    tables = {"rows": _rows(study)}
    for part, found in study.by_part():
        withheld, saved = study.withheld.get(part.name), path.with_name(f"{stems[part.name]}.json")
        tables[stems[part.name]] = _coefficients(found, withheld) if isinstance(found, Result) else found.lines()
        if withheld:
            saved.unlink(missing_ok=True)  # that of an earlier run
        elif isinstance(found, Result):
            found.save(saved)
        if part.name in study.by_site and not withheld:
            tables[f"by-site-{stems[part.name]}"] = study.by_site[part.name].lines()
        if isinstance(found, Performance) and found.calibration:
            groups = found.calibration
            tables[f"calibration-{stems[part.name]}"] = Table(list(groups[0]), [list(each.values()) for each in groups])
    for stem, table in tables.items():  # the mark tells Excel that the text is UTF-8
        write_atomically(path.with_name(f"{stem}.csv"), csv_text([table.header, *table.rows]).encode("utf-8-sig"))
    write_atomically(path, _page(study).encode())
    return path


def _stems(parts: Sequence[Part]) -> dict[str, str]:
    """Different also where a file system ignores case."""
    stems: dict[str, str] = {}
    for number, part in enumerate(parts, 1):
        stem = f"{part.kind}-{re.sub(r'[^a-z0-9]+', '-', part.name.lower())[:60]}".strip("-")
        stems[part.name] = f"{stem}_{number}" if stem in stems.values() else stem
    return stems


def _page(study: Any) -> str:
    title, parts = escaped(study.plan.title or "Study report"), list(study.by_part())
    chapters = [("Rows", _rows_chapter(study))]
    chapters += [(_heading(part), _chapter(study, part, found)) for part, found in parts]
    chapters.append(("Methods and traffic", _methods(study)))
    contents = "".join(f'<li><a href="#part-{at}">{escaped(name)}</a></li>' for at, (name, _) in enumerate(chapters))
    body = "\n".join(
        f'<section id="part-{at}"><h2>{escaped(name)}</h2>\n{"".join(pieces)}</section>'
        for at, (name, pieces) in enumerate(chapters)
    )
    warning = f'<p class="warning">{escaped(study.shortfall)}</p>' * (not study.converged)
    return f"""<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{title}</title>
<style>{files("thinwire.study").joinpath("report.css").read_text()}</style></head>
<body><h1>{title}</h1>
<p class="note">Made by {escaped(_program())} on {date.today().isoformat()}.</p>
{warning}<nav><ol>{contents}</ol></nav>
{body}
</body></html>
"""


def _heading(part: Part) -> str:
    is_weighted = part.kind in ("table", "curve", "model") and bool(part.weighting or part.options.weights)
    return f"{HEADINGS[part.kind]}{', weighted' * is_weighted}: {part.name}"


def _program() -> str:
    try:
        return f"thinwire {version('thinwire')}"
    except PackageNotFoundError:  # a source tree on the import path
        return "thinwire"


def _html(*sections: Section) -> Iterator[str]:
    for section in sections:
        if isinstance(section, str):
            yield f'<p class="note">{escaped(section)}</p>'
        else:
            yield f'<div class="table">{section._repr_html_()}</div>'


def _rows(study: Any) -> Table:
    """For each part, what became of the rows. Small counts are suppressed."""
    rows, least = [], study.plan.min_cell
    for part, found in study.by_part():
        if isinstance(found, Result):
            counts = found.counts
            tallies = [
                None if name in counts.withheld or 0 < getattr(counts, name) < least else getattr(counts, name)
                for name in ("excluded", "dropped", "used")
            ]
            rows.append([part.kind, part.name, part.options.where or "", *tallies])
        elif isinstance(found, OfRows):
            rows.append([part.kind, part.name, part.options.where or "", found.excluded, found.dropped, found.rows])
    return Table(["part", "name", "condition", "excluded by it", "missing cells", "included"], rows, left=3)


def _rows_chapter(study: Any) -> Iterator[str]:
    table = _rows(study)
    rows = [[*row[:3], *map(count, row[3:])] for row in table.rows]  # type: ignore[arg-type]
    yield from _html(Table(table.header, rows, left=3))
    if any(HIDDEN in row[3:] for row in rows):
        yield from _html(
            f"{HIDDEN} is fewer than {study.plan.min_cell} rows, or a count that a site has kept to itself."
        )


def _chapter(study: Any, part: Part, found: Any) -> Iterator[str]:
    if isinstance(found, Result):
        yield from _html(*_model(found, study.plan.min_cell, withheld := study.withheld.get(part.name)))
        if part.name in study.by_site and not withheld:
            yield from _forests(study.by_site[part.name], found)
        return
    if isinstance(found, Curves) and found.curves:
        yield figures.survival_plot(found)
    if isinstance(found, Balance):
        yield figures.balance_plot(found)
    yield from _html(*found.sections())
    if isinstance(found, Performance) and len(found.calibration) > 1:
        yield figures.calibration_plot(found)


def _model(found: Result, least: int, withheld: list[str] | None) -> list[Section]:
    """The summary for readers of a paper: without the solver's figures, or any single site's counts."""
    model, counts = found.model, found.counts
    facts = [("loss", model.loss.spec), *summary.loss_facts(model), ("rows", count(counts.used))]
    if found.classes:
        is_shown = min(counts.classes, default=0) >= least
        sizes = [
            f"{label} ({rows:,})" if is_shown else str(label)
            for label, rows in zip(found.classes, counts.classes, strict=True)
        ]
        facts.append(("outcome", f"{sizes[1]} against {sizes[0]}" if found.coef.ndim == 1 else ", ".join(sizes)))
    facts += [("events", count(counts.events if counts.events >= least else None))] * bool(counts.events)
    facts += [("weights", model.schema.options.weights or "")] * bool(model.schema.options.weights)
    references = [
        f"{column.name} = {column.levels[0]}" for column in model.schema.columns if column.levels and column.skipped
    ]
    facts += [("reference levels", ", ".join(references))] * bool(references)
    parts: list[Section] = [
        Table((), [(name, text if name else text.replace("node", "site")) for name, text in facts], left=2)
    ]
    if withheld:
        lines = _coefficients(found, withheld)
        note = (
            f"{HIDDEN} is withheld: with the model's other figures, the estimates of {listed(withheld)} would give "
            f"back a count of fewer than {least} rows. The rest are rounded. Merge the rare levels to see all."
        )
        return [
            *parts,
            Table(lines.header, [[HIDDEN if cell is None else cell for cell in row] for row in lines.rows]),
            note,
        ]
    if isinstance(found, PathResult):
        parts += summary.strengths(found.steps, found.validation, found.chosen)[1:]
    terms = model, found.undetermined
    parts += summary.inference(found.inference, *terms) if found.inference else summary.coefficients(*terms)
    parts += [f"- marks {note}" for note in found.undetermined.notes()] if found.undetermined else []
    if found.metrics:
        parts.append(
            Table(list(found.metrics.pooled), [[f"{value:.4g}" for value in found.metrics.pooled.values()]], 0)
        )
    proof = (
        f"Proven within {found.gap:.0e} of the optimum." if found.gap else f"It met the test of the {found.stopped_by}."
    )
    return [*parts, proof if found.converged else found.shortfall]


def _forests(found: SiteEstimates, model: Result) -> Iterator[str]:
    """A site that was a file goes by the file's name, without the folders of whoever ran the study."""
    inference, short = model.inference, [PurePath(site).name for site in found.sites]
    assert inference is not None
    names = short if len(set(short)) == len(short) else found.sites
    estimate = inference.estimate if inference.ratio is None else inference.ratio
    interval = inference.interval if inference.ratio_interval is None else inference.ratio_interval
    yield "<h3>At each site</h3>"
    for term in found.terms:
        at = inference.terms.index(term["term"])
        yield figures.forest_plot(found, term, names, jsonable(np.append(estimate[at], interval[at])))
        yield from _html(found.heterogeneity(term))


def _coefficients(found: Result, withheld: list[str] | None) -> Table:
    """The intercept goes with any `withheld` terms. All digits of the others would allow a search for the counts."""
    if found.inference:
        names, columns = found.inference.names, found.inference.columns()
    else:
        estimates, terms = (
            summary.estimates(found.model, found.undetermined),
            term_names(found.model.schema, by_class=False),
        )
        prefixes = [f"{label}: " for label in found.classes or ()] if len(estimates) > 1 else [""]
        names = [prefix + term for prefix in prefixes for term in terms]
        columns = {"coefficient": estimates[:, -len(terms) :].ravel()}
        if isinstance(found.model.loss, Cox):  # it has no intercept
            names, columns = found.features, {"coefficient": estimates[0, 1:]}
    rows = list(map(list, zip(names, *map(jsonable, columns.values()), strict=True)))
    schema = found.model.schema
    hidden = {INTERCEPT, *(schema.features[at] for term in withheld or () for at in schema.terms[term])}
    for row in rows if withheld else ():
        is_hidden = row[0] in hidden or row[0].partition(": ")[2] in hidden
        row[1:] = [None if is_hidden or value is None else float(f"{value:.2g}") for value in row[1:]]
    return Table(["term", *columns], rows)


def _methods(study: Any) -> Iterator[str]:
    plan, kinds = study.plan, {part.kind for part in study.plan.parts}
    seen = "Sums were masked, so the coordinator saw only their totals over the sites."
    seen = seen if study.masked else "Sums were not masked, so the coordinator could see each site's."
    texts = [text for kind, text in METHODS.items() if kind in kinds] + [BY_SITE] * bool(study.by_site)
    texts.append(f"Descriptive counts of fewer than {plan.min_cell} rows are suppressed. {seen}")
    yield f"<p>{escaped(' '.join(texts))}</p>"
    yield f"<ul>{''.join(f'<li>{escaped(line)}</li>' for line in plan.describe())}</ul>"
    traffic = [
        ("sites", f"{study.sites:,}"),
        ("rounds, shared by all parts", f"{study.rounds:,}"),
        ("bytes on the busiest link", byte_size(study.bytes_per_link)),
        ("bytes on all links", byte_size(study.bytes_total)),
    ]
    yield from _html(Table((), traffic))
    written = json.loads(plan.text)
    for validation in written.get("validation", ()):
        validation |= {"file": "(a saved model)"} if "file" in validation else {}
    lines = json.dumps(written, indent=2, ensure_ascii=False).split("\n")
    yield f"<details><summary>The plan</summary><pre>{chr(10).join(map(escaped, lines))}</pre></details>"
