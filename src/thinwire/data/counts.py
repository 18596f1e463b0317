"""What became of the rows: how many were used, left out and filled in."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from thinwire.data.cells import Label

TALLIES = ("dropped", "zero_weight", "filled_rows", "filled_cells", "excluded", "events")


@dataclass(frozen=True)
class NodeCounts:
    """One node's rows. The fields are those of `Counts`; None is a count too small for a site to send."""

    name: str
    used: int
    classes: Sequence[int]
    dropped: int | None
    zero_weight: int | None
    filled_rows: int | None
    filled_cells: int | None
    excluded: int | None = 0
    events: int | None = 0


@dataclass(frozen=True)
class Counts:
    """The rows of all nodes.

    Attributes
    ----------
    used : int or None
        Rows that were fitted with a weight above zero. None in a model of format 1, which holds `dropped` alone.
    classes : sequence of int
        The rows used of each of `Schema.classes`.
    dropped : int
        Rows left out for missing cells.
    zero_weight : int
        Rows left out for their weight.
    filled_rows, filled_cells : int
        Rows used in which missing cells were filled in, and those cells.
    excluded : int
        Rows that `where` left out.
    events : int
        Rows used that end in an event, in Cox regression.
    withheld : sequence of str
        The fields that are only lower bounds, because a site kept a small count to itself.
    members : sequence of sequence
        The labels that make up each class, where `positive` grouped them.
    by_node : sequence of NodeCounts
        Only the coordinator has these, and only for nodes that were not split from pooled rows.
    """

    used: int | None = None
    classes: Sequence[int] = ()
    dropped: int = 0
    zero_weight: int = 0
    filled_rows: int = 0
    filled_cells: int = 0
    excluded: int = 0
    events: int = 0
    withheld: Sequence[str] = ()
    members: Sequence[Sequence[Label]] = ()
    by_node: Sequence[NodeCounts] = field(default=(), compare=False)
