"""Class labels: what a node reveals of them, and the classes that all nodes share."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np

from thinwire.data import limits
from thinwire.data.cleaning import TRUTH
from thinwire.data.column import Column, Label, listed, name_key, parse_cell, shown, sorted_labels
from thinwire.data.options import DataOptions
from thinwire.data.rows import Rows
from thinwire.errors import InputError

TOO_MANY_CLASSES = f"the target has more than {limits.CLASSES:,} classes, the limit; is it an ID, or a quantity?"


class RareValueError(InputError):
    """A node would reveal a label, a level or a mean that describes fewer rows than `min_level_rows`."""


def refuse_rare(rows: Rows, counts: Sequence[int] | np.ndarray, min_rows: int, what: str, advice: str) -> None:
    if len(counts) and min(counts) < min_rows:
        problem = f"fewer than {min_rows} rows have {what}, so it stays private"
        raise RareValueError(str(rows.error(f"{problem}; {advice}, or lower --min-level-rows at this site")))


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


def positive_among(labels: Sequence[Label], options: DataOptions) -> list[Label]:
    typed = set(map(_loosely, options.positive))
    return [label for label in labels if _loosely(label) in typed]


def report_labels(rows: Rows, options: DataOptions, min_rows: int) -> tuple[list[Label], list[int]]:
    """The node's labels, and the rows with weight of each. Neither depends on `positive`, which could probe for one."""
    target = rows.target
    if options.target_kind != "class" or target is None or len(rows) == 0:
        return [], []
    labels = list(rows.pooled_labels or _own_labels(rows, target))
    counts = np.bincount(target.positions(labels)[rows.weighted], minlength=len(labels)).tolist()
    refuse_rare(rows, counts, min_rows, f"one of the labels of {_target(options)}", "remove or relabel those rows")
    return labels, counts


def pool_labels(parts: Sequence[Rows], options: DataOptions) -> list[Rows]:
    """Before rows are split over nodes: the labels must agree between the parts, not between the nodes."""
    own = [report_labels(part, options, 0)[0] for part in parts]
    labels = sorted_labels(label for labels in own for label in labels)
    _refuse_other_codings([part.name for part in parts], own, options)
    return [replace(part, pooled_labels=labels) for part in parts]


def agree_classes(
    names: Sequence[str], reports: Sequence[Sequence[Label]], rows: int, options: DataOptions
) -> tuple[list[Label], list[list[Label]]]:
    """The classes, and the labels that make up each. One label against one other keeps their names."""
    if options.target_kind != "class":
        return [], []
    labels = sorted_labels(label for report in reports for label in report)
    if len(labels) > limits.CLASSES:
        raise InputError(TOO_MANY_CLASSES)
    if not _is_declared(options) and (fractions := [label for label in labels if isinstance(label, float)]):
        raise InputError(
            f"{_target(options)} has fractions such as {fractions[0]}, which are not classes; for a share or a "
            "quantity use another loss, and for codes name the column in --categorical"
        )
    _refuse_other_codings(names, reports, options)
    if options.positive:
        sides = _two_sides(labels, options)
        return [side[0] for side in sides] if len(labels) == 2 else [0, 1], sides
    if len(labels) < 2:
        raise InputError(f"the target has only one class, {listed(labels)}; classification needs two or more")
    if options.target is not None:
        if limits.is_like_an_id(len(labels), rows) and not _is_declared(options):
            raise InputError(
                f"the target {shown(options.target)} has {len(labels):,} classes in {rows:,} rows, like an ID "
                "or a quantity; name it in --categorical if these are classes"
            )
        refuse_twins(options.target, labels, options)
    return labels, [[label] for label in labels]


def _target(options: DataOptions) -> str:
    return "the target" if options.target is None else f"the target {shown(options.target)}"


def _is_declared(options: DataOptions) -> bool:
    return options.target is not None and options.is_categorical(options.target)


def _refuse_other_codings(names: Sequence[str], reports: Sequence[Sequence[Label]], options: DataOptions) -> None:
    """Nodes may lack classes. But labels that never meet at a node may be one class in two codings."""
    nodes = {tuple(report): name for name, report in zip(names, reports, strict=True) if report}
    if len(nodes) < 2 or _is_declared(options):
        return
    sets: list[set[Hashable]] = [set(map(_loosely, labels) if options.positive else labels) for labels in nodes]
    every, positive = set.union(*sets), set(map(_loosely, options.positive))
    if every in sets:
        return
    one_kind = len({isinstance(label, str) for label in every}) == 1
    one_each = all(len(own) == 1 for own in sets) and len({twin_key(str(label)) for label in every}) == len(every)
    if positive and all(own - positive or len(own) == 1 for own in sets):  # the user has said that these are one class
        sets = [{None if label in positive else label for label in own} for own in sets]
    met: dict[Hashable, set[Hashable]] = defaultdict(set)
    for own in sets:
        for label in own:
            met[label] |= own
    if one_kind and (one_each or options.many_classes or all(len(others) == len(met) for others in met.values())):
        return
    fullest = max(nodes, key=len)
    other = next(labels for labels in nodes if not set(labels) <= set(fullest))
    advice = "name the target in --categorical" if options.positive or not one_kind else "use --loss multinomial"
    raise InputError(
        f"{_target(options)} has the labels {listed(fullest)} at {nodes[fullest]} but {listed(other)} at "
        f"{nodes[other]}; code them alike or, if all these really are different classes, {advice}"
    )


def _two_sides(labels: Sequence[Label], options: DataOptions) -> list[list[Label]]:
    present = set(map(_loosely, labels))
    if absent := [label for label in options.positive if _loosely(label) not in present]:
        raise InputError(f"no row has the label {listed(absent)} given in --positive; the labels are {listed(labels)}")
    positive = positive_among(labels, options)
    if len(positive) == len(labels):
        raise InputError(f"every row has the label {listed(options.positive)} given in --positive: only one class")
    return [[label for label in labels if label not in positive], positive]


def twin_key(word: str) -> str:
    """What spellings share that are probably one level, such as 'Male' and 'male.'."""
    return name_key(word).rstrip(".,")


def refuse_twins(column: str, labels: Sequence[Label], options: DataOptions) -> None:
    """'Male' and 'male.' are probably one level, but 'a' and 'A' may be two, so the user decides."""
    if options.is_categorical(column):
        return
    seen: dict[str, Label] = {}
    for label in labels:
        twin = seen.setdefault(twin_key(str(label)), label)
        if twin != label:
            raise InputError(
                f"column {shown(column)} has both {shown(twin)} and {shown(label)}; "
                "spell them alike, or name the column in --categorical to keep them apart"
            )


def respelled(column: Column, labels: Sequence[Label]) -> Column:
    """The column with each word that is a twin of exactly one of `labels` spelled as that label."""
    known, twins = set(labels), defaultdict(list)
    if known.issuperset(column.words):
        return column
    for label in labels:
        twins[twin_key(str(label))].append(str(label))
    alike = [twins[twin_key(word)] for word in column.words]
    words = [
        to[0] if len(to) == 1 and word not in known else word for word, to in zip(column.words, alike, strict=True)
    ]
    return replace(column, words=words)


def class_positions(rows: Rows, target: Column, classes: Sequence[Label], options: DataOptions) -> np.ndarray:
    """Each row's position in `classes`, in float32; NaN for a missing or unknown label."""
    if options.positive:
        positive = target.positions(positive_among(_own_labels(rows, target), options)) >= 0
        return np.where(target.is_missing(), np.float32("nan"), positive)
    positions = respelled(target, classes).positions(classes).astype(np.float32)
    positions[positions < 0] = np.nan
    return positions
