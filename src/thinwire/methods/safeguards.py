"""What the driver does about huge cells, which could otherwise loosen a tolerance or stall a fit."""

from dataclasses import dataclass, field

import numpy as np

from thinwire._utils.errors import InputError
from thinwire.certificate import check as certificate
from thinwire.certificate.two_rounds import TwoRoundGap
from thinwire.certificate.verdict import EXACT_FIT, GAP, PURPOSE, Verdict
from thinwire.problem.base import Problem
from thinwire.problem.cox import IN_ORDER, CoxProblem
from thinwire.problem.linear import LinearProblem, Pooled
from thinwire.problem.winsorised import Winsorised
from thinwire.protocols import hidden_columns
from thinwire.protocols.certificate import Candidate
from thinwire.protocols.outliers import robust_moments
from thinwire.protocols.run import Run
from thinwire.protocols.tracked import TrackedSum

FIRST_LOOK = 32  # steps; most fits end sooner, and never pay for a look at their columns' scales
MOST_RESCALINGS = 12  # so that columns cannot change back and forth for ever
WIDENING = 1000  # of the limit on targets, when a prediction has come near it
ROOM = 1e6  # a Cox fit whose risk sets are within this factor of the smallest possible has come to that end
EXACT = 1e-8  # of the targets' robust deviation: the most error that an exact fit may have


@dataclass
class Safeguards:
    """The changes that a solve has made to its problem. Every process holds the same, and checkpoints save them."""

    scaling: Pooled | None = None  # other centres and scales than the set-up's
    rescalings: int = 0
    next_look: int = FIRST_LOOK
    wait: int = FIRST_LOOK
    further: float = 0.0  # see `Winsorised`
    constant: float = 0.0  # the user's objective less the one that is minimised
    negligible: float | None = None
    restart: np.ndarray | None = field(default=None, compare=False)  # where the method must start afresh, if at all

    @classmethod
    def of(cls, problem: Problem) -> "Safeguards":
        held = _winsorised(problem)
        return cls(further=held.further if held else 0.0, constant=problem.constant)

    def restore(self, problem: LinearProblem) -> None:
        """Make the changes again, to a problem that is resumed."""
        if self.scaling is not None:
            problem.rescale(self.scaling)
        if problem.winsorised:
            problem.winsorised.move(self.further)
        if self.negligible is not None:
            problem.negligible = self.negligible

    def rescale(self, run: Run, candidate: Candidate, steps: int) -> bool:
        """Give the columns other scales if huge cells hide the rest of them. Says whether the candidate is in doubt."""
        if not can_rescale(run):
            return False
        scaling, point, is_unresolved = hidden_columns.look(run, candidate.point, candidate.multipliers)
        self.wait = 2 * self.wait if scaling is None else FIRST_LOOK
        self.next_look = steps + self.wait
        if scaling is not None and self.rescalings < MOST_RESCALINGS:
            self.scaling, self.rescalings, self.restart = scaling, self.rescalings + 1, point
            run.problem.rowwise.rescale(scaling)
        return scaling is not None or is_unresolved

    def review(self, run: Run, candidate: Candidate, verdict: Verdict, steps: int) -> Verdict:
        """Let a check that has passed stand only if no huge cell can have helped it to."""
        problem, failed = run.problem.rowwise, Verdict(verdict.objective)
        if problem is None or verdict.is_shared:  # no window is opened where a huge cell could help
            return verdict
        if verdict.passed == EXACT_FIT and problem.loss.target_kind != "class" and verdict.objective > 0:
            rows = problem.rows
            deviation = robust_moments(run.network, rows, rows.targets, PURPOSE)[2]
            if (robust := problem.objective_of_error(EXACT * deviation)) < verdict.objective and deviation:
                problem.negligible = self.negligible = robust
                return failed
        if problem.winsorised:
            return self._confirm(run, problem, candidate, verdict)
        is_doubtful = verdict.passed != EXACT_FIT and (verdict.is_provisional or problem.faint is not None)
        is_doubtful &= not verdict.is_attained  # that proof has bounded what rounding could hide
        return failed if is_doubtful and self.rescale(run, candidate, steps) else verdict

    def conclude(self, run: Run, x: np.ndarray, objective: float) -> bool:
        """For a solve that ends unproven: find the user's objective. Says whether it differs from the one minimised."""
        problem, held = run.problem, _winsorised(run.problem)
        if held is None:
            return False
        with held.released():
            loss = run.network.all_sum(problem.evaluate(x)[0][:, None], PURPOSE)[0]
        self.constant = float(loss) + problem.penalty.value(x) - objective
        return True

    def _confirm(self, run: Run, problem: LinearProblem, candidate: Candidate, verdict: Verdict) -> Verdict:
        """The point is optimal with the far targets held in. It must also pass a check with the user's own."""
        held, x, network = problem.winsorised, candidate.point, run.network
        assert held is not None
        failed = Verdict(verdict.objective)
        if network.all_sum(held.sums(problem.rows.forward(x))[:, :1], PURPOSE)[0]:
            self.further, self.restart = WIDENING * (held.further or held.limit), x
            held.move(self.further)
            return failed
        with held.released():
            again = Candidate(
                x, candidate.multipliers if problem.is_piecewise_linear else None, has_small_residual=True
            )
            true = certificate.check(run, again, -np.inf, TrackedSum.empty(network, len(x)))
        if not true.passed:
            return failed
        self.constant = true.objective - verdict.objective
        share = true.lower_bound / true.objective if true.passed == GAP else -np.inf
        return verdict._replace(passed=true.passed, lower_bound=share * max(verdict.objective, 1e-300))


def check_hazards(run: Run, x: np.ndarray) -> None:
    """A Cox fit that has come to the end of float64's range would creep along it. This costs it a round."""
    if isinstance(problem := run.problem, CoxProblem):
        cramped = [[float(not own.has_room(ROOM))] for own in problem.likelihoods(x)]
        if run.network.all_sum(np.array(cramped), "adaptation")[0]:
            raise InputError(IN_ORDER)


def can_rescale(run: Run) -> bool:
    """Only where a row's loss can level off does the row lose its say."""
    return run.rescales and run.problem.rowwise is not None and run.problem.rowwise.loss.target_kind != "number"


def round_trips(run: Run) -> tuple[int, int]:
    """The most that a check and its review take, unless they lead to a fresh start; and what `conclude` takes."""
    check = certificate.round_trips(run)
    if _winsorised(run.problem):
        return 2 * check + 1, 1
    return check + (can_rescale(run) and (check > TwoRoundGap.round_trips or run.problem.rowwise.faint is not None)), 0


def _winsorised(problem: Problem) -> Winsorised | None:
    return problem.rowwise and problem.rowwise.winsorised
