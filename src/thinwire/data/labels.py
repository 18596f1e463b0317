"""Class labels and text levels: what a node reveals of them, and the classes that all nodes share."""

from collections.abc import Sequence

import numpy as np

from thinwire.data import limits
from thinwire.data.cleaning import TRUTH
from thinwire.data.column import Column, Label, as_label, listed, name_key, parse_cell, shown, sorted_labels
from thinwire.data.options import DataOptions
from thinwire.data.rows import Rows
from thinwire.errors import InputError

TOO_MANY_CLASSES = f"the target has more than {limits.CLASSES:,} classes, the limit; is it an ID, or a quantity?"
POSITIVE, OTHER, BOTH = 1, 2, 3  # with --positive, the sides that a node has


def rarest(column: Column, labels: Sequence[Label]) -> int:
    """The fewest rows that any of these labels has."""
    return int(np.bincount(column.positions(labels) + 1, minlength=len(labels) + 1)[1:].min())


def _own_labels(rows: Rows, target: Column) -> list[Label]:
    labels = target.labels(limits.CLASSES)
    if labels is None:
        raise rows.error(TOO_MANY_CLASSES)
    return labels


def _loosely(label: Label) -> float | str:
    value = parse_cell(label)
    if isinstance(value, str):
        return TRUTH.get(value.casefold(), value.casefold())
    return str(label) if np.isnan(value) else value


def _positive_among(labels: Sequence[Label], options: DataOptions) -> list[Label]:
    typed = set(map(_loosely, options.positive))
    return [label for label in labels if _loosely(label) in typed]


def report_labels(rows: Rows, options: DataOptions, min_rows: int) -> list[Label]:
    """The node's labels. With --positive, only which sides occur, then a side's only label unless it is rare."""
    target = rows.target
    if options.target_kind != "class" or target is None or len(rows) == 0:
        return []
    labels = _own_labels(rows, target)
    if options.positive:
        positive = _positive_among(labels, options)
        others = [label for label in labels if label not in positive]
        sides = (others, positive) if len(options.positive) == 1 else ()
        named = [side[0] for side in sides if len(side) == 1 and rarest(target, side) >= min_rows]
        return [POSITIVE * bool(positive) + OTHER * bool(others), *named]
    if min_rows and rarest(target, labels) < min_rows:
        raise rows.error(
            f"fewer than {min_rows} rows have one of the labels of {shown(options.target or 'the target')}, "
            "so it stays private; remove those rows, or group the labels with --positive"
        )
    return labels


def agree_classes(reports: Sequence[Sequence[Label]], rows: int, options: DataOptions) -> list[Label]:
    if options.target_kind != "class":
        return []
    if options.positive:
        return _two_sides([report for report in reports if report], options)
    classes = sorted_labels(label for report in reports for label in report)
    if len(classes) > limits.CLASSES:
        raise InputError(TOO_MANY_CLASSES)
    if len(classes) < 2:
        raise InputError(f"the target has only one class, {listed(classes)}; classification needs two or more")
    if {tuple(report) for report in reports if report} == {(0, 1), (-1, 1)}:
        raise InputError("the labels are 0 and 1 at some nodes but -1 and 1 at others; use --positive 1")
    if len(classes) > 20 and sum(isinstance(label, float) for label in classes) > len(classes) / 2:
        raise InputError(f"the target has {len(classes)} values with fractions; for a quantity, use the squared loss")
    if isinstance(classes[0], str) != isinstance(classes[-1], str) and not options.categorical:
        raise InputError(f"the labels are numbers at some nodes and words at others: {listed(classes)}")
    if options.target is not None:
        if limits.is_like_an_id(len(classes), rows) and not options.is_categorical(options.target):
            raise InputError(
                f"the target {shown(options.target)} has {len(classes):,} classes in {rows:,} rows, like an ID "
                "or a quantity; name it in --categorical if these are classes"
            )
        refuse_twins(options.target, classes, options)
    return classes


def _two_sides(reports: Sequence[Sequence[Label]], options: DataOptions) -> list[Label]:
    """One label against one other keeps their names. Groups of labels become 0 and 1."""
    if not any(report[0] in (POSITIVE, BOTH) for report in reports):
        raise InputError(f"no row has the label {listed(options.positive)} given in --positive")
    positive = _positive_among([label for report in reports for label in report[1:]], options)
    others = {frozenset(report[1:]) - set(positive) for report in reports if report[0] in (OTHER, BOTH)}
    if not others:
        raise InputError(f"every row has the label {listed(options.positive)} given in --positive: only one class")
    if len(others) > 1 or len(other := others.pop()) != 1:
        return [0, 1]
    typed = parse_cell(options.positive[0])
    return [*other, positive[0] if positive else as_label(typed) if isinstance(typed, float) else typed]


def refuse_twins(column: str, labels: Sequence[Label], options: DataOptions) -> None:
    """'Male' and 'male.' are probably one level, but 'a' and 'A' may be two, so the user decides."""
    if options.is_categorical(column):
        return
    seen: dict[str, Label] = {}
    for label in labels:
        twin = seen.setdefault(name_key(str(label)).rstrip(".,"), label)
        if twin != label:
            raise InputError(
                f"column {shown(column)} has both {shown(twin)} and {shown(label)}; "
                "spell them alike, or name the column in --categorical to keep them apart"
            )


def class_positions(rows: Rows, target: Column, classes: Sequence[Label], options: DataOptions) -> np.ndarray:
    """Each row's position in `classes`, in float32; NaN for a missing or unknown label."""
    if options.positive:
        positive = target.positions(_positive_among(_own_labels(rows, target), options)) >= 0
        return np.where(target.is_missing(), np.float32("nan"), positive)
    positions = target.positions(classes).astype(np.float32)
    positions[positions < 0] = np.nan
    return positions
