"""How many bits the next masked change of a tracked sum will need. A poor forecast costs bytes or a round, no more."""

import math
from dataclasses import dataclass

import numpy as np

from thinwire.compression.integers import Reader, pack_scale
from thinwire.network.fields import LIMB, WIDE_BITS, WIDE_UNIT
from thinwire.protocols.masked_levels import FULL_BITS, Room

LONG = 1000  # from this many coordinates on, mending a few outliers is cheaper than making room for the largest
MARGIN = 4  # times the largest change that is expected in a short vector: two bits cost less than asking again
LONG_MARGINS = (7, 4)  # times the root mean square of a long one, where it is rounded finely and coarsely
NOISE_MARGIN = 4.5  # times the deviation of the rounding errors
FEW = 32  # so few coordinates say too little about their run, which is then taken to change like the others
MEMORY = 0.6  # a change is not expected to fall below this share of the last forecast
OUTLIERS = 0.012  # the share of a long vector that may exceed its bits
RARE = 0.025  # coordinates that are less likely to change at all get no bits: an outlier costs about 54
RARE_MARGIN = 1.6  # on the number of those that do
WIDER = 4  # more bits at the second attempt; the third takes as many as can be needed
BELOW, ABOVE = 70, 12  # a scalar keeps so many bits below the least typical size, and may be so many above the largest
FALL = 16  # bits that the first scalar may fall by in a round and keep its digits


@dataclass
class Forecast:
    """Changes are taken to be in proportion to a `move`, the caller's measure of how far the point has gone."""

    steps: np.ndarray  # to which each coordinate was rounded last; 0 if it never was
    is_coarse: np.ndarray  # whether it was then in the second run
    spreads: np.ndarray  # of the next changes in units of `steps`, for each run
    change: np.ndarray  # on the coordinator: each coordinate's last,
    cause: np.ndarray  # the move behind it,
    moved: np.ndarray  # and the moves since
    extra: float = math.inf  # a change that every process expects beyond the spreads; infinite if nothing is known
    value: float = 0.0  # the size of the first scalar, roughly; 0 if it is not known
    least: float = 0.0  # the smallest and the largest size that the other scalars typically have
    most: float = 0.0

    @classmethod
    def empty(cls, size: int, is_coordinator: bool) -> "Forecast":
        return cls(np.zeros(size), np.zeros(size, bool), np.zeros(2), *np.zeros((3, size * is_coordinator)))

    def room(self, places: np.ndarray, steps: np.ndarray, nodes: int, attempt: int) -> Room:
        """For the changes of the coordinates at `places`, in these steps. The same in every process."""
        if attempt > 1 or self.extra == math.inf:
            return Room(np.full(len(places), FULL_BITS))
        ratios, is_coarse = self.steps[places] / steps, self.is_coarse[places]
        sizes = np.where(is_coarse, self.spreads[1], self.spreads[0]) * ratios + self.extra / steps
        is_long = len(self.steps) >= LONG
        noise = np.sqrt(nodes / 12 * (1 + ratios**2)) * ~(is_long & is_coarse & (ratios <= 1) & (ratios > 0))
        margins = np.where(is_coarse, *LONG_MARGINS[::-1]) if is_long else MARGIN
        reach = np.hypot(margins * sizes, NOISE_MARGIN * noise) + (not is_long)
        is_rare = is_long & (noise == 0) & (sizes**2 < RARE)
        bits = np.where(is_rare, 0, np.frexp(np.floor(reach).clip(1, 2.0**LIMB))[1] + 1) + WIDER * attempt
        outliers = OUTLIERS * np.count_nonzero(~is_rare) + RARE_MARGIN * np.square(sizes[is_rare]).sum() + 1
        return Room(bits, int(outliers) * is_long)

    def window(self, nodes: int, attempt: int) -> tuple[int, int]:
        """The unit and the bits of the scalars."""
        if attempt or not self.value:
            return WIDE_UNIT, WIDE_BITS
        unit = math.frexp(min(self.value, self.least))[1] - BELOW
        return unit, math.frexp(max(self.value, self.most))[1] + ABOVE + nodes.bit_length() - unit

    def keeps_digits(self, first: float) -> bool:
        """Whether the first scalar has fallen so little that the `window` holds its digits."""
        return abs(first) >= math.ldexp(min(self.value, self.least), -FALL)

    def note(self, places: np.ndarray, steps: np.ndarray, fine: int) -> None:
        """These coordinates have been sent, the first `fine` of them in the first run."""
        self.steps[places], self.is_coarse[places], self.extra = steps, np.arange(len(places)) >= fine, math.inf

    def learn(self, places: np.ndarray, change: np.ndarray) -> None:
        """On the coordinator: how they changed in a step. A step without a move teaches nothing."""
        moved, is_first = self.moved[places], self.cause[places] == 0
        seen = np.where(is_first, np.abs(change), np.maximum(np.abs(change), MEMORY * self._expected()[places]))
        self.change[places] = np.where(is_first | (moved > 0), seen, self.change[places])
        self.cause[places], self.moved[places] = np.where(moved > 0, moved, self.cause[places]), 0.0

    def encode(self, move: float | None, value: float) -> bytes:
        """On the coordinator. Without a `move`, the next change is taken to be like the last."""
        if move is None:
            self.moved[self.moved == 0] = self.cause[self.moved == 0]
        else:
            self.moved += move
            self.cause[self.cause == 0] = move
        expected, steps, spreads = self._expected(), np.where(self.steps > 0, self.steps, np.inf), []
        for run in (~self.is_coarse, self.is_coarse):
            least = expected.max(initial=0) / 2 if np.count_nonzero(run) < FEW and run is not self.is_coarse else 0
            levels = np.maximum(expected[run], least) / steps[run]
            spreads.append(
                np.sqrt(levels @ levels / max(len(levels), 1)) if len(run) >= LONG else levels.max(initial=0)
            )
        return b"".join(pack_scale(size)[0] for size in (*spreads, value))

    def decode(self, reader: Reader, typical: tuple[float, ...]) -> None:
        """`typical` are sizes that scalars other than the first may have."""
        self.spreads, value = np.array([reader.scale(), reader.scale()]), reader.scale()
        sizes = [pack_scale(size)[1] for size in typical]
        self.value, self.least, self.most = value * (1e-40 < value < 1e40), min(sizes), max(sizes)

    def _expected(self) -> np.ndarray:
        """Where rounding is coarse, a smaller move changes fewer coordinates, each by a whole step."""
        ratios = np.divide(self.moved, self.cause, out=np.ones(len(self.cause)), where=self.cause > 0)
        return self.change * np.where(self.is_coarse, np.maximum(ratios, np.sqrt(ratios)), ratios)
