"""The count of rounds and bytes."""

import numpy as np

EVERY_LINK = slice(None)


class Ledger:
    """Encoded bytes on each link, both directions, by purpose. Only the coordinator's ledger holds all of them."""

    def __init__(
        self, links: int, rounds: int = 0, spent: dict[str, np.ndarray] | None = None, round_is_open: bool = False
    ) -> None:
        self.links, self.rounds, self.spent = links, rounds, spent or {}
        self.round_is_open = round_is_open  # on a star: whether a gather has come since the last broadcast

    @property
    def spent(self) -> dict[str, np.ndarray]:
        """For each purpose, each link's bytes."""
        for purpose, size in self._on_every_link.items():
            self._spent[purpose] += size
        self._on_every_link.clear()
        return self._spent

    @spent.setter
    def spent(self, spent: dict[str, np.ndarray]) -> None:
        self._spent = spent
        self._on_every_link: dict[str, int] = {}  # not yet added: on a small model, that would be a tenth of a round

    def copy(self) -> "Ledger":
        spent = {purpose: sizes.copy() for purpose, sizes in self.spent.items()}
        return Ledger(self.links, self.rounds, spent, self.round_is_open)

    def charge(self, purpose: str, links: slice | np.ndarray, sizes: int | np.ndarray) -> None:
        if purpose not in self._spent:
            self._spent[purpose] = np.zeros(self.links, np.int64)
        if type(sizes) is int and type(links) is slice and links == EVERY_LINK:
            self._on_every_link[purpose] = self._on_every_link.get(purpose, 0) + sizes
        else:
            self._spent[purpose][links] += sizes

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
