"""Class labels: what a node reveals of them, and the classes that all nodes share."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any

import numpy as np

from thinwire._utils.errors import InputError
from thinwire._utils.text import listed
from thinwire.data import limits
from thinwire.data.cells import Label, by_value, factorize, is_yes_or_no, locate, number, twin_key, whole
from thinwire.data.levels import pool_levels, refuse_rare, refuse_twins
from thinwire.data.options import DataOptions
from thinwire.data.rows import Rows

TOO_MANY_CLASSES = f"the target has more than {limits.CLASSES:,} classes, the limit; is it an ID, or a quantity?"


def report_labels(rows: Rows, options: DataOptions, min_rows: int) -> tuple[list[Label], list[int]]:
    """The node's labels, and the rows with weight of each. Neither depends on `positive`, which could probe for one."""
    if options.target_kind != "class" or rows.target is None or len(rows) == 0:
        return [], []
    own, codes = factorize(rows.target)
    if len(own) > limits.CLASSES:
        raise rows.error(TOO_MANY_CLASSES)
    labels = list(rows.pooled_labels or sorted(own, key=by_value))  # in no order that says anything of the rows
    counts = np.bincount(locate(own, labels)[codes[rows.weighted]], minlength=len(labels)).tolist()
    refuse_rare(rows, counts, min_rows, f"one of the labels of {options.target_name}", "remove or relabel those rows")
    return labels, counts


def pool_labels(parts: Sequence[Rows], options: DataOptions) -> list[Rows]:
    """Before rows are split over nodes: the labels must agree between the parts, not between the nodes."""
    names, own = [part.name for part in parts], [report_labels(part, options, 0)[0] for part in parts]
    labels, own = pool_levels(options.target, names, own, [[]] * len(parts), replace(options, levels={}, formula=None))
    _refuse_other_codings(names, own, options)
    refuse_other_codes(names, [part.coding for part in parts], options)
    return [replace(part, pooled_labels=labels) for part in parts]


def agree_classes(
    names: Sequence[str], reports: Sequence[Any], ranks: Sequence[Any], rows: int, options: DataOptions
) -> tuple[list[Label], list[list[Label]], list[list[Label]]]:
    """The classes, the labels that make up each, and each node's labels in that spelling."""
    if options.target_kind != "class":
        return [], [], list(reports)
    labels, nodes = pool_levels(options.target, names, reports, ranks, options)
    what, declared = options.target_name, options.is_categorical(options.target)
    if len(labels) > limits.CLASSES:
        raise InputError(TOO_MANY_CLASSES)
    if not declared and (fractions := [label for label in labels if isinstance(label, float) and label % 1]):
        advice = "for a share or a quantity use another loss, and for codes name the column in --categorical"
        raise InputError(f"{what} has fractions such as {fractions[0]}, which are not classes; {advice}")
    _refuse_other_codings(names, nodes, options)
    if options.positive:  # one label against one other keeps their names
        keys, positive = set(map(_key, labels)), positive_among(labels, options)
        if absent := [label for label in options.positive if _key(label) not in keys]:
            raise InputError(f"no row has the label {listed(absent)} given in --positive, only {listed(labels)}")
        if not (others := [label for label in labels if label not in positive]):
            raise InputError(f"every row has the label {listed(options.positive)} given in --positive: only one class")
        return others + positive if len(labels) == 2 else [0, 1], [others, positive], nodes
    if len(labels) < 2:
        raise InputError(f"the target has only one class, {listed(labels)}; classification needs two or more")
    if options.target is not None and not declared:
        if limits.is_like_an_id(len(labels), rows):
            advice = "like an ID or a quantity; name it in --categorical if these are classes"
            raise InputError(f"{what} has {len(labels):,} classes in {rows:,} rows, {advice}")
        refuse_twins(options.target, labels)
    return labels, [[label] for label in labels], nodes


def _key(label: Label) -> str:
    """How a label is matched to one typed in `positive`."""
    return twin_key(str(label).removeprefix("+") if number(str(label)) is not None else str(label))


def positive_among(labels: Sequence[Label], options: DataOptions) -> list[Label]:
    """In a categorical target, whose twins are kept apart, only the spelling given counts."""
    key = (lambda label: whole(str(label))) if options.is_categorical(options.target) else _key
    typed = set(map(key, options.positive))
    return [label for label in labels if key(label) in typed]


def _refuse_other_codings(names: Sequence[str], reports: Sequence[Sequence[Label]], options: DataOptions) -> None:
    """Nodes may lack classes. But labels that never meet at a node may be one class in two codings."""
    nodes = {tuple(report): name for name, report in zip(names, reports, strict=True) if report}
    if len(nodes) < 2 or options.is_categorical(options.target):
        return
    sets = [set(map(_key if options.positive else str, labels)) for labels in nodes]
    every, positive = set.union(*sets), set(map(_key, options.positive))
    if every in sets:
        return
    typed = all(isinstance(label, str) for own in nodes for label in own)
    one_kind = typed or len({number(label) is None for label in every}) == 1
    one_each = all(len(own) == 1 for own in sets) and len(set(map(twin_key, every))) == len(every)
    if positive and all(own - positive or len(own) == 1 for own in sets):  # the user has said that these are one class
        sets = [{min(positive) if label in positive else label for label in own} for own in sets]
    met: dict[str, set[str]] = defaultdict(set)
    for own in sets:
        for label in own:
            met[label] |= own
    if one_kind and (one_each or options.many_classes or all(len(others) == len(met) for others in met.values())):
        return
    fullest = max(nodes, key=len)
    other = next(labels for labels in nodes if not set(labels) <= set(fullest))
    advice = "name the target in --categorical" if options.positive or not one_kind else "use --loss multinomial"
    raise InputError(
        f"{options.target_name} has the labels {listed(fullest)} at {nodes[fullest]} but {listed(other)} at "
        f"{nodes[other]}; code them alike or, if all these really are different classes, {advice}"
    )


def refuse_other_codes(names: Sequence[str], codings: Sequence[Mapping[str, float]], options: DataOptions) -> None:
    """A numeric target's value labels must have the same codes at all nodes, and a class target's the same order."""
    is_class = options.target_kind == "class"
    if is_class and (options.positive or options.levels_of(options.target)):
        return
    distinct = {tuple(coding.items()): (name, coding) for name, coding in zip(names, codings, strict=True) if coding}
    for (name, own), (other, theirs) in combinations(distinct.values(), 2):
        shared = sorted(own.keys() & theirs.keys(), key=own.__getitem__)
        if is_class:
            differ = shared != sorted(shared, key=theirs.__getitem__) and not is_yes_or_no(shared)
        else:
            differ = any(own[label] != theirs[label] for label in shared)
        if differ:
            first, second = (listed(f"{codes[label]:g}={label}" for label in shared) for codes in (own, theirs))
            advice = "give their order in --levels" if is_class else "give any missing codes in --na-values"
            problem = f"{options.target_name} is coded {first} at {name} but {second} at {other}"
            raise InputError(f"{problem}; code them alike, or {advice}")


def class_positions(target: np.ndarray, classes: Sequence[Label], options: DataOptions) -> np.ndarray:
    """Each row's position in `classes`, in float32; NaN for a missing or unknown label."""
    labels, codes = factorize(target)
    if options.positive:
        positive = set(positive_among(labels, options))
        return np.array([*(label in positive for label in labels), np.nan], np.float32)[codes]
    return np.array([*(np.nan if at < 0 else at for at in locate(labels, classes).tolist()), np.nan], np.float32)[codes]
