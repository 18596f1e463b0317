"""Warn on the coordinator where what the nodes have sent shows that they measure a column in different ways."""

import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from thinwire._utils.errors import DataWarning
from thinwire._utils.text import listed, shown

if TYPE_CHECKING:
    from thinwire.data.schema import Schema

ENOUGH_ROWS = 5  # for a node's moments to mean anything, and for each level to have had its chance
OTHER_UNIT = 15  # a ratio of sizes that populations seldom reach; mg/dL against mmol/L is 18 or more
APART = 2  # means this many times the sum of the deviations apart, and in this ratio, as with pounds and kilograms


def warn_of_other_units(schema: "Schema", names: Sequence[str], means: np.ndarray, variances: np.ndarray) -> None:
    """`means` and `variances` have a row for each of the nodes `names`: its features, and then its target."""
    enough = {node.name for node in schema.counts.by_node if node.used >= ENOUGH_ROWS}
    nodes = [at for at, name in enumerate(names) if name in enough or not schema.counts.by_node]
    variables = {
        c.name: schema.options.parsed and schema.options.parsed.variable(c.name) for c in schema.columns if not c.levels
    }
    numeric = {
        name: schema.terms[name].start
        for name, v in variables.items()
        if name in schema.terms and (not v or v.is_column)
    }
    if schema.options.target and schema.options.target_kind == "number":
        numeric[schema.options.target] = schema.width
    for column, at in numeric.items() if len(nodes) > 1 else ():
        sizes = {node: np.sqrt(means[node, at] ** 2 + variances[node, at]) for node in nodes if variances[node, at] > 0}
        if len(sizes) > 1:
            low, *_, high = sorted(sizes, key=sizes.__getitem__)
            apart = abs(means[high, at] - means[low, at]) > APART * np.sqrt(variances[[low, high], at]).sum()
            if sizes[high] > (APART if apart else OTHER_UNIT) * sizes[low]:
                found = f"about {sizes[high]:.2g} at {names[high]} but {sizes[low]:.2g} at {names[low]}"
                question = "is it in the same unit at both?"
                warnings.warn(f"column {shown(column)} has values of {found}; {question}", DataWarning, stacklevel=2)


def warn_of_other_levels(column: str, names: Sequence[str], levels: Sequence[Any], rows: Sequence[int]) -> None:
    """For each node with the column: its name, its levels and its number of rows."""
    fullest = max(range(len(names)), key=lambda node: len(levels[node]))
    for name, own, count in zip(names, levels, rows, strict=True):
        alone = set(own) - set(levels[fullest])
        had_the_chance = min(count, rows[fullest]) >= ENOUGH_ROWS * len(levels[fullest])
        if len(alone) > max(1, len(own) / 2) and (had_the_chance or len(alone) == len(own)):
            found = f"{listed(levels[fullest], 5)} at {names[fullest]} but {listed(own, 5)} at {name}"
            advice = "code them alike or, if they really differ, list them all in --levels"
            warnings.warn(f"column {shown(column)} has the levels {found}; {advice}", DataWarning, stacklevel=2)
            return
