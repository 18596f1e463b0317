"""The count of rounds and bytes."""

from dataclasses import dataclass, field, replace

import numpy as np


@dataclass
class Ledger:
    """Encoded bytes on each link, both directions, by purpose. Only the coordinator's ledger holds all of them."""

    links: int
    rounds: int = 0
    spent: dict[str, np.ndarray] = field(default_factory=dict)
    round_is_open: bool = False  # on a star: whether a gather has come since the last broadcast

    def copy(self) -> "Ledger":
        return replace(self, spent={purpose: sizes.copy() for purpose, sizes in self.spent.items()})

    def charge(self, purpose: str, links: slice | np.ndarray, sizes: int | np.ndarray) -> None:
        if purpose not in self.spent:
            self.spent[purpose] = np.zeros(self.links, np.int64)
        self.spent[purpose][links] += sizes

    @property
    def bytes_per_link(self) -> int:
        """The busiest link's total."""
        return int(np.max(sum(self.spent.values()), initial=0))

    @property
    def bytes_by_purpose(self) -> dict[str, int]:
        return {purpose: int(sizes.sum()) for purpose, sizes in self.spent.items()}

    @property
    def bytes_total(self) -> int:
        return sum(self.bytes_by_purpose.values())
