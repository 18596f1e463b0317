"""How fast a window's steps converge, and what follows for its Hessian."""

import math
from dataclasses import dataclass, field

import numpy as np

from thinwire.compression.integers import pack_scale
from thinwire.methods.auto.tuning import TUNING
from thinwire.methods.auto.windows.hessian import WindowHessian
from thinwire.methods.auto.windows.tuning import WINDOW
from thinwire.protocols.run import Run


@dataclass
class Pace:
    """An excess is a step's size over that which would do for the proof."""

    excesses: list[float] = field(default_factory=list)  # the worst in each round since the last Hessian
    flattest: float = math.inf  # the least curvature of this window's steps,
    was_flattest: float = math.inf  # and of the last one's
    was_quick: bool = False  # whether those were so good that their Hessian will serve this window too
    doubts: int = 0  # about whether the coordinator's rows can stand for all

    def in_next_window(self) -> "Pace":
        steps = len(self.excesses) - 1
        is_quick = steps > 1 and self.excesses[-1] < WINDOW.quick_rate**steps * self.excesses[0]
        return Pace([], math.inf, self.flattest, is_quick, self.doubts * (self.doubts >= WINDOW.most_doubts))

    @property
    def fall(self) -> float:
        """The share of the excess that the last step left."""
        return self.excesses[-1] / self.excesses[-2] if len(self.excesses) > 1 and self.excesses[-2] else 1.0

    @property
    def is_slow(self) -> bool:
        steps, share, least = WINDOW.slow
        return len(self.excesses) > steps and self.excesses[-1] > max(share * self.excesses[-1 - steps], least)

    def is_flat(self, hessian: WindowHessian) -> bool:
        """Whether coordinate descent would crawl."""
        return min(self.flattest, self.was_flattest) < WINDOW.flat_share * hessian.typical

    def may_estimate(self, run: Run, size: int) -> bool:
        """Whether the coordinator's rows will do for a Hessian of this size. A lone node pools it, at no cost."""
        problem, is_trusted = run.problem.linear, run.network.nodes > 1 and self.doubts < WINDOW.most_doubts
        return bool(is_trusted and problem.first_share and problem.rows.starts[1] >= WINDOW.own_rows * size > 0)

    def needs_hessian(self, run: Run, hessian: WindowHessian, size: int, entering: int, opens: bool) -> bool:
        """Whether a new one is due, now that so many coordinates are `entering` that it does not know."""
        self.doubts += self.is_slow and hessian.is_own
        if hessian.is_own and not self.may_estimate(run, size):
            return True
        harmless = WINDOW.unknown_share * size * min(self._flattest(run, hessian) / (hessian.cautious or math.inf), 1)
        if entering > (0 if opens or self.may_estimate(run, size) else harmless):
            return True
        if run.problem.linear.loss.self_concordance:
            return self.is_slow or (opens and not self.was_quick)
        return hessian.precision > WINDOW.coarser * self._precision(run, hessian, size)

    def request(self, run: Run, hessian: WindowHessian) -> tuple[float, np.ndarray | None]:
        """The precision to ask the nodes for; and the lines, if a Hessian that never changes only lacks some."""
        size, lines = len(hessian.matrix), np.flatnonzero(~hessian.is_known)
        precision, is_constant = self._precision(run, hessian, size), not run.problem.linear.loss.self_concordance
        is_kept = is_constant and 0 < hessian.precision <= WINDOW.coarser * precision
        if is_kept and len(lines) <= WINDOW.most_lines * size:
            return pack_scale(min(hessian.precision, precision))[1], lines
        return pack_scale(precision)[1], None

    def _flattest(self, run: Run, hessian: WindowHessian) -> float:
        return min(self.flattest, self.was_flattest, hessian.typical or run.problem.curvature)

    def _precision(self, run: Run, hessian: WindowHessian, size: int) -> float:
        error = WINDOW.precision[run.problem.linear.loss.self_concordance > 0] * self._flattest(run, hessian)
        finest = TUNING.hessian_precision[0] * run.problem.curvature
        return max(error / math.sqrt(max(size, 1) * run.network.nodes), finest)
