"""The coordinator's part of a window: step each strength, and say what the nodes send next."""

import math
from dataclasses import dataclass, field

import numpy as np

from thinwire.methods.auto.tuning import TUNING
from thinwire.methods.auto.windows import accuracy, working_set
from thinwire.methods.auto.windows.accuracy import Aims, Sizes
from thinwire.methods.auto.windows.hessian import WindowHessian
from thinwire.methods.auto.windows.messages import Next, Window, middle_of, places_in, taken
from thinwire.methods.auto.windows.models import Models
from thinwire.methods.auto.windows.pace import Pace
from thinwire.methods.auto.windows.proofs import Planes, prove, repair
from thinwire.methods.auto.windows.terms import THRESHOLDS, Terms
from thinwire.methods.auto.windows.tuning import WINDOW
from thinwire.methods.auto.windows.view import View
from thinwire.methods.auto.windows.working_set import Whole
from thinwire.protocols.run import Run
from thinwire.protocols.setup import can_pool


@dataclass
class WindowPlanner:
    """What the coordinator remembers between rounds."""

    models: Models
    hessian: WindowHessian
    outlook: list[tuple[float, np.ndarray]]  # two of the last check's whole gradients, by their ratios to the next
    loss: float  # at the first point
    anchors: np.ndarray | None = None
    pace: Pace = field(default_factory=Pace)
    # These start afresh with each window.
    rounds: int = 0
    is_done: np.ndarray = field(default_factory=lambda: np.zeros(0, bool))  # the strengths that need no further step
    strictness: np.ndarray = field(default_factory=lambda: np.zeros(0))  # divides their tolerances after a failed check
    shares: np.ndarray = field(default_factory=lambda: np.ones(0))  # of their steps that strengths take
    unscouted: float = 0.0  # how far gradients have moved since the last look at all, over their thresholds
    terms: tuple[Terms, Terms, np.ndarray] | None = field(default=None, compare=False)

    def open(self, run: Run, last: Window, count: int) -> Window:
        """The first message of a window, whose points all start from the `last` one's last."""
        self.models, self.pace, self.terms = self.models.spread(count), self.pace.in_next_window(), None
        self.rounds, self.is_done, self.strictness = 0, np.zeros(count, bool), np.ones(count)
        new = self._propose(run, last.spread(count), [Whole(ratio, whole, whole) for ratio, whole in self.outlook])
        new.opens, new.coarse_error = True, accuracy.coarse_error(run, len(new.coordinates), self.hessian.is_own)
        return new

    def plan(
        self,
        run: Run,
        window: Window,
        view: View,
        gradients: np.ndarray,
        wholes: list[Whole],
        entries: np.ndarray | None,
    ) -> Window:
        """The answer to an evaluation, with any `entries` of the Hessian."""
        is_back = ~self._learn(run, window, view, gradients)
        # A Hessian from a point that overshot would mislead.
        is_off = bool(run.problem.linear.loss.self_concordance and is_back[middle_of(window.is_live)])
        if entries is not None and window.lines is not None:
            self.hessian.extend(window.lines, entries, window.hessian_precision)
        elif entries is not None and not is_off:
            self._take(WindowHessian.pooled(entries, window.hessian_precision, run.network.nodes))
        if not is_back.any():
            return self._propose(run, window, wholes)
        self.pace.doubts += self.hessian.is_own and self.rounds > 1
        return self._propose(run, window, [], is_back)  # the wholes are from points that overshot

    def judge(self, run: Run, window: Window, view: View, planes: Planes) -> Window:
        """The answer to a check."""
        self.models.curvature[:] = 0.0  # accepts every step
        self._learn(run, window, view, planes.gradients)
        (whole_terms, terms), wholes, shortfalls = self._terms(run, window), planes.wholes, np.zeros(len(view.points))
        if (own := self.hessian.own) is not None:
            alone = Models.at(view.points, planes.gradients.copy(), self.models.is_fine)
            alone.scales, is_flat = self.models.scales.copy(), self.pace.is_flat(self.hessian)
            shortfalls = repair(run, view, planes, alone, own, terms, self._aims(run, terms), is_flat)
        proofs = prove(run, view, planes, shortfalls, self.anchors)
        self.rounds, self.is_done = self.rounds + WINDOW.check_rounds, proofs[1] <= run.tol
        if not self.is_done.all() and self.rounds <= WINDOW.most_rounds:
            if working_set.outside_pulls(whole_terms, window, wholes).max() < 1 - window.coarse_error:
                self.strictness[~self.is_done] *= WINDOW.stricter
                self.pace.doubts += bool(self.strictness.max() > WINDOW.stricter)
            return self._propose(run, window, wholes)

        following = float(run.ahead[: len(view.points) + 1][-1])
        wholes = wholes or [Whole(*each) for each in zip(run.ahead, planes.gradients, planes.errors, strict=False)]
        ends = wholes[-1 - WINDOW.scout_stride :][:1] + wholes[-1:]
        self.outlook = [(float(whole.ratio) / following, whole.gradient) for whole in ends]
        return window.closed(proofs)

    def _take(self, hessian: WindowHessian) -> None:
        self.is_done &= hessian.is_own == self.hessian.is_own  # without a repair, a proof needs far more digits
        self.hessian, self.pace.excesses = hessian, []

    def _terms(self, run: Run, window: Window) -> tuple[Terms, Terms]:
        """In all coordinates, and in the working set."""
        if self.terms is None or self.terms[2] is not window.coordinates:
            whole = self.terms[0] if self.terms else Terms.of(run.problem.penalty, run.problem.size)
            self.terms = whole, whole.at(window.coordinates), window.coordinates
        return self.terms[:2]

    def _aims(self, run: Run, terms: Terms) -> Aims:
        return Aims.of(run, terms, self.models.x, self.models.gradient, self.loss, self.strictness)

    def _learn(self, run: Run, window: Window, view: View, gradients: np.ndarray) -> np.ndarray:
        self.rounds, rounding = self.rounds + 1, np.ldexp(self.hessian.trace, 2 * window.exponents[1])
        coarse = 2 * window.coarse_error * self._terms(run, window)[1].table[THRESHOLDS]
        return self.models.learn(view.points, gradients, window.is_fine, window.is_live, rounding, coarse)

    def _propose(self, run: Run, last: Window, wholes: list[Whole], is_back: np.ndarray | None = None) -> Window:
        """`is_back` marks the strengths whose last steps were rejected."""
        window = self._in_working_set(run, last, wholes) if wholes else last
        if self.rounds > WINDOW.most_rounds or not can_pool(run.network, len(window.coordinates)):
            return last.closed()
        models, terms = self.models, self._terms(run, window)[1]
        aims, request = self._aims(run, terms), self._renew_hessian(run, last, window, terms)
        is_rough = len(window.coordinates) > TUNING.small_block and (bool(request[0]) or not self.rounds)
        if not (run.problem.linear.loss.self_concordance or self.hessian.is_own):  # the Hessian is all but exact
            models.steps[:], models.changes[:], models.scales[:] = 0.0, 0.0, 1.0
        chosen, is_exact = np.flatnonzero(~self.is_done), self.pace.is_flat(self.hessian) and not is_rough
        targets, changes = models.minimise(self.hessian, terms, aims, chosen, is_exact, not self.rounds)
        if is_back is None:
            self.shares = np.ones(len(targets))
        else:  # a rejected step may have taught the model nothing, so each further try is shorter
            self.shares = np.where(is_back, WINDOW.second_try * self.shares, 1.0)
            targets[is_back] = (models.x + self.shares[:, None] * (targets - models.x))[is_back]
        errors = np.ldexp((run.network.nodes - 1) / 2, window.exponents[0])
        sizes = Sizes.of(models.x, targets, changes, errors, aims)
        if not np.isfinite(sizes.residual).all():
            return last.closed()

        moves = self._unfinished(run, sizes, aims)
        targets[~moves], models.curvature = models.x[~moves], sizes.curvature * moves / self.shares
        pulls = terms.pulls(models.gradient + changes, aims.ratios)
        near = pulls >= 1 - window.coarse_error - np.where(window.is_fine, *WINDOW.fine_margins)
        is_fine = terms.whole_groups(targets != 0) | near
        is_live = moves | (window is not last) | (~self.is_done & (is_fine > window.is_fine).any(axis=1))
        is_fine[~is_live], self.is_done = window.is_fine[~is_live], ~is_live

        new = Window(window.coordinates, targets, is_fine, window.exponents, is_live, window.coarse_error)
        new.hessian_precision, new.lines = request
        rate = accuracy.rate(run, self.hessian.is_own)
        self.unscouted += sizes.residual[-1] / (aims.ratios[-1] * terms.typical_threshold or math.inf)
        new.next = self._next(rate, bool(new.hessian_precision))
        left = sizes.residual * (rate if self.rounds and not new.hessian_precision else WINDOW.first_rate)
        accuracy.round_window(run, new, moves, left, rate, aims, terms, self.hessian.typical)
        return new

    def _in_working_set(self, run: Run, window: Window, wholes: list[Whole]) -> Window:
        """The window, the models and the Hessian, in the working set that these gradients call for."""
        terms, ratios = self._terms(run, window)[0], run.ahead[: len(window.points)]
        if self.rounds:
            coordinates, is_short = working_set.widened(terms, window, wholes)
        else:
            coordinates, is_short = working_set.foreseen(terms, window, wholes, ratios[-1], not self.hessian.is_own)
        size = run.problem.size
        is_cheap = run.network.nodes == 1 or self.pace.may_estimate(run, size)
        if is_cheap and len(coordinates) > TUNING.submatrix_share * size and size <= TUNING.whole_hessian:
            coordinates, is_short = np.arange(size), False  # the passes read all columns anyway
        self.unscouted = math.inf if is_short else 0.0
        if coordinates is window.coordinates:
            return window
        places = places_in(window.coordinates, coordinates)
        self.models.move_to(places, working_set.continued(wholes, ratios, coordinates[places < 0]))
        self.is_done[:] = False
        return window.on(coordinates)

    def _renew_hessian(self, run: Run, last: Window, window: Window, terms: Terms) -> tuple[float, np.ndarray | None]:
        """If one is due: estimate it at once, or return the precision and any lines to ask the nodes for."""
        models, size, is_known = self.models, len(window.coordinates), self.hessian.is_known
        if window is not last:
            is_known = taken(is_known, places := places_in(last.coordinates, window.coordinates))
        is_entering = ~is_known
        if is_entering.any():
            is_entering &= ((terms.pulls(models.gradient, run.ahead[: len(models.x)]) > 1) | (models.x != 0)).any(
                axis=0
            )
        is_due = self.pace.needs_hessian(run, self.hessian, size, int(np.count_nonzero(is_entering)), not self.rounds)
        if is_due and self.pace.may_estimate(run, size):
            self._take(
                WindowHessian.estimated(
                    run.problem.linear, window.coordinates, models.middle(~self.is_done, not self.rounds)
                )
            )
            return 0.0, None
        if window is not last:
            self.hessian.move_to(places, run.problem.curvature)
        return self.pace.request(run, self.hessian) if is_due else (0.0, None)

    def _unfinished(self, run: Run, sizes: Sizes, aims: Aims) -> np.ndarray:
        """The strengths that take their steps. Where the own rows will repair a proof, a small error is enough."""
        excess = sizes.excess
        if self.hessian.is_own:
            affordable = WINDOW.repair_share * run.problem.linear.first_share * aims.budgets
            excess = np.minimum(excess, self.strictness * np.sqrt(sizes.curvature.clip(0) / affordable))
        moves = ~self.is_done & ((excess > 1) | (not self.rounds))
        self.pace.excesses.append(float(excess[~self.is_done].max(initial=0)))
        if self.rounds > 1:
            self.pace.flattest = float(sizes.flatness[moves].min(initial=self.pace.flattest))
        return moves

    def _next(self, rate: float, awaits_hessian: bool) -> Next:
        """A check once the steps should suffice; a look at all coordinates once gradients have moved far."""
        left = self.pace.excesses[-1] * min(WINDOW.check_margin * max(self.pace.fall, rate), 1)
        if self.rounds and not awaits_hessian and left <= 1:
            return Next.CHECK
        is_early = (awaits_hessian or not self.rounds) and self.unscouted < math.inf
        return Next.SCOUT if self.unscouted > WINDOW.scout_move and not is_early else Next.EVALUATE
