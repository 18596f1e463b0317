"""A model's schema as a JSON record, and the migration of older records.

The keys are the format, whatever the classes call their fields. A change to them needs a new `FORMAT` and a migration.
"""

from typing import Any

from thinwire.data import limits
from thinwire.data.counts import TALLIES, Counts, NodeCounts
from thinwire.data.encoding import HASHED, POOLED, Encoding
from thinwire.data.formula.design import Design, Part
from thinwire.data.options import DataOptions
from thinwire.data.rows import Layout
from thinwire.data.schema import Schema
from thinwire.data.structure import LABEL, NOTHING, expect, matches

FORMAT = 2
LAYOUTS = {
    "dense": Layout.DENSE,
    "sparse": Layout.SPARSE,
    "libsvm_from_1": Layout.LIBSVM_FROM_1,
    "libsvm_from_0": Layout.LIBSVM_FROM_0,
    "table": Layout.TABLE,
}
OPTIONAL_TALLIES = ("excluded", "events")  # left out where they are 0
NAME, COUNT = {str, NOTHING}, {int, NOTHING}
RECORD = {
    "format": int,
    "layout": str,
    "inputs": range(limits.COLUMNS + 1),
    "target": {"column": NAME, "kind": str, "classes": [LABEL], "positive": [str]},
    "weights": {"column": NAME, "used": bool},
    "offset": {"column": NAME, "used": bool},
    "columns": [
        {
            "name": str,
            "levels": [LABEL],
            "reference": bool,
            "indicator": bool,
            "means": [float],
            "constants": [float],
            "buckets": range(2, limits.BUCKETS + 1),
            "pooled": bool,
        }
    ],
    "formula": str,
    "terms": [[{"column": int, "coding": str}]],
    "where": str,
    "cluster": str,
    "dropped_columns": [str],
    "chosen_columns": [str],
    "categorical": [str],
    "na_values": {"given": bool, "marks": [str]},
    "missing": str,
    "levels_by": str,
    "sites": {"names": [str], "reference": bool},
    "rows": {"used": COUNT, "classes": [int], "withheld": [str], "members": [[LABEL]], **dict.fromkeys(TALLIES, int)},
    "nodes": [{"name": str, "used": int, "classes": [int], **dict.fromkeys(TALLIES, COUNT)}],
}


def to_record(
    schema: Schema,
) -> dict[str, Any]:
    """The record is the same in every process, but for `nodes` and `na_values`, which are the process's own."""
    options, counts = schema.options, schema.counts
    optional: dict[str, Any] = {"formula": options.formula, "where": options.where, "cluster": options.cluster}
    if schema.design:
        optional["terms"] = [[{"column": at, "coding": how} for at, how in term] for term in schema.design.terms]
    return {
        "format": FORMAT,
        "layout": next(name for name, layout in LAYOUTS.items() if layout is schema.layout),
        "inputs": schema.inputs,
        "target": {
            "column": options.target,
            "kind": options.target_kind,
            "classes": list(schema.labels),
            "positive": list(options.positive),
        },
        "weights": {"column": options.weights, "used": schema.has_weights},
        "offset": {"column": options.offset, "used": schema.has_offset},
        "columns": [
            {
                "name": c.name,
                "levels": [] if c.others == HASHED else list(c.levels),
                "reference": bool(c.skipped),
                "indicator": c.indicator,
                "means": list(c.means),
                **({"constants": list(c.constants)} if c.constants else {}),
                **({"buckets": len(c.levels)} if c.others == HASHED else {"pooled": True} if c.others else {}),
            }
            for c in schema.columns
        ],
        **{key: value for key, value in optional.items() if value is not None},
        "dropped_columns": list(options.drop),
        "chosen_columns": list(options.columns),
        "categorical": options.text_columns,
        "na_values": {"given": options.na_values is not None, "marks": list(options.na_values or ())},
        "missing": options.missing,
        "levels_by": "value" if schema.levels_by_value else "spelling",
        "sites": {"names": list(schema.sites), "reference": bool(schema.skipped_sites)},
        "rows": _tallies(counts) | {"withheld": list(counts.withheld), "members": list(map(list, counts.members))},
        "nodes": [{"name": node.name} | _tallies(node) for node in counts.by_node],
    }


def _tallies(counts: Counts | NodeCounts) -> dict[str, Any]:
    return {
        "used": counts.used,
        "classes": list(counts.classes),
        "dropped": counts.dropped,
        "zero_weight": counts.zero_weight,
        "filled_rows": counts.filled_rows,
        "filled_cells": counts.filled_cells,
        **{key: count for key in OPTIONAL_TALLIES if (count := getattr(counts, key)) != 0},
    }


def from_record(record: Any, what: str = "the model's description of its columns") -> Schema:
    """The schema of a record of any format. `what` names the record in an error."""
    try:
        if record["format"] == 1:
            record = _from_format_1(record)
        expect(matches(record, RECORD) and record["format"] == FORMAT, what)
        schema = _schema(record)
    except (LookupError, TypeError, ValueError):
        expect(False, what)
    schema.check(what)
    return schema


def _encoding(column: dict[str, Any]) -> Encoding:
    levels = range(column["buckets"]) if "buckets" in column else column["levels"]
    others = HASHED if "buckets" in column else POOLED if column.get("pooled") else None
    figures = column["means"], int(column["reference"]), column["indicator"], column.get("constants", ())
    return Encoding(column["name"], levels, *figures, others)


def _schema(record: dict[str, Any]) -> Schema:
    def tallies(rows: dict[str, Any]) -> list[Any]:
        known = dict.fromkeys(OPTIONAL_TALLIES, 0) | rows
        return [known[key] for key in ("used", "classes", *TALLIES)]

    target, rows, sites = record["target"], record["rows"], record["sites"]
    options = DataOptions(
        target_kind=target["kind"],
        target=target["column"],
        weights=record["weights"]["column"],
        offset=record["offset"]["column"],
        formula=record.get("formula"),
        where=record.get("where"),
        cluster=record.get("cluster"),
        drop=record["dropped_columns"],
        columns=record["chosen_columns"],
        categorical=record["categorical"],
        na_values=record["na_values"]["marks"] if record["na_values"]["given"] else None,
        positive=target["positive"],
        missing=record["missing"],
        site_intercepts=bool(sites["names"]),
        reference_levels=any(column["reference"] for column in record["columns"]),
    )
    nodes = [NodeCounts(node["name"], *tallies(node)) for node in record["nodes"]]
    columns = list(map(_encoding, record["columns"]))
    terms = [[Part(part["column"], part["coding"]) for part in term] for term in record.get("terms", ())]
    return Schema(
        options=options,
        layout=LAYOUTS[record["layout"]],
        inputs=record["inputs"],
        labels=target["classes"],
        columns=columns,
        design=Design(options.parsed, columns, terms) if terms and options.parsed else None,
        sites=sites["names"],
        skipped_sites=int(sites["reference"]),
        has_weights=record["weights"]["used"],
        has_offset=record["offset"]["used"],
        counts=Counts(*tallies(rows), withheld=rows["withheld"], members=rows["members"], by_node=nodes),  # type: ignore[misc]
        levels_by_value={"value": True, "spelling": False}[record["levels_by"]],
    )


def _from_format_1(old: dict[str, Any]) -> dict[str, Any]:
    """Format 1 read every cell that looked like a number as one. It did not note weights or offsets in arrays."""
    options = old["options"]
    unknown: dict[str, Any] = {"used": None, "classes": [], "withheld": [], "members": [], **dict.fromkeys(TALLIES, 0)}
    return {
        "format": 2,
        "layout": old["layout"],
        "inputs": old["inputs"],
        "target": {
            "column": options["target"],
            "kind": options["target_kind"],
            "classes": old["labels"],
            "positive": options["positive"],
        },
        **{role: {"column": options[role], "used": options[role] is not None} for role in ("weights", "offset")},
        "columns": [
            {
                "name": name,
                "levels": levels,
                "reference": options["reference_levels"],
                "indicator": False,
                "means": means,
            }
            for name, levels, means in old["columns"]
        ],
        "dropped_columns": options["drop"],
        "chosen_columns": [],
        "categorical": options["categorical"],
        "na_values": {"given": False, "marks": []},
        "missing": options["missing"],
        "levels_by": "value",
        "sites": {"names": old["sites"], "reference": True},
        "rows": unknown | {"dropped": old["dropped_rows"]},
        "nodes": [],
    }
