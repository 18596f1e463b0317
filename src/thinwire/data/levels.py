"""The levels of a text column, or the labels of a target, over all nodes."""

import re
from collections.abc import Sequence

import numpy as np

from thinwire._utils.errors import InputError
from thinwire._utils.text import listed, shown
from thinwire.data import limits
from thinwire.data.cells import MISSING_WORDS, Label, by_value, locate, plain, spelled_alike, twin_key
from thinwire.data.options import DataOptions
from thinwire.data.rows import Rows

MEASUREMENT = re.compile(r"[+-]?\d[\d.,]*\s*(\D+)")


class RareValueError(InputError):
    """A node would reveal a label, a level or a mean that describes fewer rows than `min_level_rows`."""


def refuse_rare(rows: Rows, counts: Sequence[int] | np.ndarray, min_rows: int, what: str, advice: str) -> None:
    if len(counts) and min(counts) < min_rows:
        problem = f"fewer than {min_rows} rows have {what}, so it stays private"
        raise rows.error(f"{problem}; {advice}, or lower --min-level-rows at this site", kind=RareValueError)


def too_many_levels(column: str) -> str:
    return f"column {shown(column)} has more than {limits.LEVELS:,} levels, the limit; see --drop and --hashed"


def pool_levels(
    column: str | None,
    names: Sequence[str],
    nodes: Sequence[Sequence[Label]],
    ranks: Sequence[Sequence[int]],
    options: DataOptions,
) -> tuple[list[Label], list[list[Label]]]:
    """All levels in order, and each node's in that spelling. `ranks` are their places in a node's declared order.

    The option `levels` is checked here and not at the nodes, whose answers would show whether they have a named value.
    """
    levels, nodes = _ordered_levels(column, names, nodes, ranks, options)
    if column and options.parsed and (reference := options.parsed.variable(column).reference) and levels:
        if (at := locate([reference], levels)[0]) < 0:
            raise InputError(f"no row has the reference level of {shown(column)}, only {listed(levels)}")
        levels.insert(0, levels.pop(at))
    return levels, nodes


def _ordered_levels(
    column: str | None,
    names: Sequence[str],
    nodes: Sequence[Sequence[Label]],
    ranks: Sequence[Sequence[int]],
    options: DataOptions,
) -> tuple[list[Label], list[list[Label]]]:
    if given := list(map(plain, options.levels_of(column))):
        places = [locate(own, given) for own in nodes]
        for name, own, found in zip(names, nodes, places, strict=True):
            if others := [level for level, at in zip(own, found, strict=True) if at < 0]:
                raise InputError(f"{name}: column {shown(column)} has {listed(others)}, which --levels does not list")
        seen = set(np.concatenate(places).tolist())
        spelled = [[given[at] for at in found] for found in places]
        if options.where:  # as in R, a level goes with its rows
            return [level for at, level in enumerate(given) if at in seen], spelled
        for at, level in enumerate(given):
            if at not in seen and (at == 0 or column == options.target or str(level).casefold() in MISSING_WORDS):
                advice = "; to read it as a level, give --na-values" * (str(level).casefold() in MISSING_WORDS)
                raise InputError(f"no row has the level {shown(level)} of column {shown(column)}{advice}")
        return given, spelled
    nodes, first = spelled_alike(nodes), dict[str, Label]()
    nodes = [[first.setdefault(str(level), level) for level in own] for own in nodes]
    ranked = (pair for own, places in zip(nodes, ranks, strict=True) for pair in zip(own, places, strict=False))
    rank = dict(sorted(ranked, key=lambda pair: pair[1]))
    words = column in (None, options.target) and all(isinstance(level, str) for level in first.values())
    levels = sorted(first.values(), key=str if words else by_value)
    return sorted(levels, key=lambda level: rank.get(level, np.inf)), nodes


def refuse_twins(column: str, labels: Sequence[Label]) -> None:
    """'Male' and 'male.' are probably one level, but 'a' and 'A' may be two, so the user decides."""
    seen: dict[str, Label] = {}
    for label in labels:
        if (twin := seen.setdefault(twin_key(str(label)), label)) != label:
            advice = "spell them alike, or name the column in --categorical to keep them apart"
            raise InputError(f"column {shown(column)} has both {shown(twin)} and {shown(label)}; {advice}")


def refuse_false_levels(column: str, levels: Sequence[Label], rows: int, options: DataOptions) -> None:
    """Text that is more often a mistake than a set of levels."""
    if options.is_categorical(column):
        return
    what, advice = f"column {shown(column)}", "name the column in --drop, or in --categorical to keep it"
    units = {match and match[1] for match in map(MEASUREMENT.fullmatch, map(str, levels))}
    if len(levels) >= limits.MEASUREMENT_LEVELS and len(units) == 1 and None not in units:
        raise InputError(f"{what} has numbers with a unit, as in {shown(levels[0])}; remove it, or {advice}")
    if limits.is_like_an_id(len(levels), rows):
        raise InputError(f"{what} has {len(levels):,} values in {rows:,} rows, like an ID; {advice}, or in --hashed")
    refuse_twins(column, levels)
