"""The parts of the default method, each against a plain calculation."""

from contextlib import contextmanager

import cvxpy as cp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import make_rows, shards
from scipy.optimize import BFGS

from thinwire._utils.errors import MessageError
from thinwire.compression.integers import pack_scale
from thinwire.methods.auto import quantiser
from thinwire.methods.auto.acceptance import Acceptance
from thinwire.methods.auto.active_set import fill
from thinwire.methods.auto.hessian_model import HessianModel
from thinwire.methods.auto.initial_hessian import InitialHessian
from thinwire.methods.auto.lbfgs import lbfgs_step
from thinwire.methods.auto.low_rank import solve_low_rank
from thinwire.methods.auto.messages import Action, Check, PooledEvaluation, StepMessage
from thinwire.methods.auto.profile import Profile
from thinwire.methods.auto.schedules import CheckSchedule, MultiplierSchedule
from thinwire.methods.auto.secant_pairs import SecantPair, SecantPairs, overlap
from thinwire.methods.auto.solvers import minimise
from thinwire.methods.auto.subproblem import Subproblem
from thinwire.methods.auto.tuning import TUNING
from thinwire.methods.auto.working_set import Screening, Thresholds
from thinwire.problem.base import Problem
from thinwire.problem.penalties import ElasticNetPenalty
from thinwire.problem.structured import GroupLasso, L1Ball
from thinwire.runtime.job import open_job
from thinwire.settings import Settings

seeds = st.integers(0, 10_000)
SIZE = 24
ALL = np.ones(SIZE, bool)


class Bare(Problem):
    """A problem of which the coordinator knows only the size and the penalty."""

    curvature = gradient_scale = 1.0

    def __init__(self, penalty=None, size=SIZE):
        self.size, self.penalty = size, penalty or ElasticNetPenalty()

    def evaluate(self, points, batch=0, keys=None):
        raise NotImplementedError


def positive_definite(rng, size=SIZE):
    root = rng.normal(size=(size, 2 * size)) + rng.normal(size=2 * size) / 2
    return root @ root.T / (2 * size)


def with_block(block):
    return InitialHessian(1.0, coordinates=np.arange(len(block)), block=block)


def pairs_of(hessian, steps):
    pairs = SecantPairs.empty(len(hessian))
    for step in steps:
        pairs.add(SecantPair(np.zeros(0, np.int64), step, hessian @ step), 1.0, 10_000)
    return pairs


def model_of(block, pairs=None, penalty=None):
    return HessianModel(Profile(Bare(penalty), 1), with_block(block), pairs or SecantPairs.empty(SIZE), ALL, ALL)


def at(x, gradient=None, value=1.0):
    return PooledEvaluation(x, np.zeros(len(x)) if gradient is None else gradient, np.ones(len(x), bool), value, value)


@contextmanager
def formulated(data, **given):
    with open_job(data, Settings(**given)) as job:
        yield job.formulate()


@given(seeds, st.sampled_from(Action), st.sampled_from(Check), st.booleans(), st.booleans())
def test_a_step_message_arrives_as_it_was_sent(seed, action, check, accepted, switches):
    rng = np.random.default_rng(seed)
    base, spacing = rng.normal(size=SIZE), pack_scale(10 ** rng.uniform(-9, 0))[1]
    last = StepMessage(rng.normal(size=SIZE), rng.random(SIZE) < 0.7, 1.0, 2.0)
    active = rng.random(SIZE) < 0.7 if switches else last.active.copy()
    point = active * np.rint(rng.normal(size=SIZE) / spacing) * spacing
    sent = StepMessage(point, active, 0.25, 8.0, action, check, accepted, seed % 2 == 0, spacing, 4.0)
    encoded = sent.encode(base, last)
    got = StepMessage.decode(encoded, base, last)
    assert (got.action, got.check, got.accepted, got.is_best) == (action, check, accepted, sent.is_best)
    assert got.precision == 0.25 and (got.active == active).all() and (switches or got.active is last.active)
    assert got.penalty_parameter == (8 if action == Action.UPDATE_MULTIPLIERS else 2)
    assert got.objective == (4 if check == Check.ONE_ROUND else None)
    assert (got.point == (point if action < Action.REPEAT else last.point if accepted else base)).all()
    for spoilt in (encoded[:-1], encoded + b"\0", b"\xe0" + encoded[1:]):
        with pytest.raises(MessageError):
            StepMessage.decode(spoilt, base, last)


@given(seeds, st.integers(0, SIZE))
def test_the_model_is_scipys_bfgs_matrix(seed, inside):
    rng = np.random.default_rng(seed)
    hessian, block, steps = positive_definite(rng), positive_definite(rng)[:inside, :inside], rng.normal(size=(5, SIZE))
    start = np.eye(SIZE)
    if 2 * inside < SIZE:
        start *= np.sum((hessian @ steps[-1]) ** 2) / (steps[-1] @ hessian @ steps[-1])
    start[:inside, :inside] = block
    peer = BFGS(init_scale=start)
    peer.initialize(SIZE, "hess")
    conjugate = steps[0]
    for count, step in enumerate(steps):
        conjugate = step - bool(count) * (step @ hessian @ conjugate) / (conjugate @ hessian @ conjugate) * conjugate
        peer.update(conjugate, hessian @ conjugate)
    model = model_of(block.copy(), pairs_of(hessian, steps))
    fill(model.matrix, np.arange(SIZE), upper := np.zeros((SIZE, SIZE)))
    np.testing.assert_allclose(upper, np.triu(peer.get_matrix()), atol=1e-4)
    np.testing.assert_allclose(model.matrix.diagonal, peer.get_matrix().diagonal(), atol=1e-4)
    np.testing.assert_allclose(model.times(steps[0]), peer.dot(steps[0]), atol=1e-3)


@given(seeds)
def test_steps_become_conjugate_on_a_quadratic_and_only_there(seed):
    rng = np.random.default_rng(seed)
    hessian, (s, t) = positive_definite(rng), rng.normal(size=(2, SIZE))
    y, z = hessian @ s, hessian @ t
    assert (t - overlap(s @ y, t @ z, t @ y, s @ z, TUNING.conjugacy) * s) @ y == pytest.approx(0, abs=1e-9)
    assert overlap(s @ y, t @ z, t @ y, s @ (z + 10 * s), TUNING.conjugacy) == 0


@given(seeds)
def test_the_two_loops_are_scipys_inverse_bfgs_matrix(seed):
    rng = np.random.default_rng(seed)
    hessian, block, steps = positive_definite(rng), positive_definite(rng), rng.normal(size=(6, SIZE))
    (x, gradient), start = rng.normal(size=(2, SIZE)), np.linalg.inv(block + 0.3 * np.eye(SIZE))
    peer = BFGS(init_scale=(start + start.T) / 2)
    peer.initialize(SIZE, "inv_hess")
    for step in steps:
        peer.update(step, hessian @ step + 0.3 * step)
    profile = Profile(Bare(ElasticNetPenalty(l2=0.3)), 1)
    found = lbfgs_step(profile, with_block(block), pairs_of(hessian, steps), x, gradient, 0.0)
    np.testing.assert_allclose(found.target, x - peer.dot(gradient), atol=1e-4)
    assert found.predicted_decrease == pytest.approx(gradient @ peer.dot(gradient) / 2, rel=1e-4)


@given(seeds, st.integers(0, 4), st.integers(1, 3))
def test_woodbury(seed, rank, outputs):
    rng = np.random.default_rng(seed)
    diagonal, leading = rng.uniform(0.1, 2, 9).repeat(outputs), rng.normal(size=(9, rank))
    matrix, v = np.diag(diagonal) + np.kron(leading @ leading.T, np.eye(outputs)), rng.normal(size=9 * outputs)
    np.testing.assert_allclose(matrix @ solve_low_rank(diagonal, leading, v), v, atol=1e-10)


def test_old_pairs_are_dropped_and_unknown_changes_marked(monkeypatch):
    monkeypatch.setitem(vars(TUNING), "pair_counts", (2, 2))
    pairs = SecantPairs.empty(5)
    for j in range(3):
        pairs.add(SecantPair(np.array([j, 4]), np.array([2.0, 0]), np.array([6.0, 12])), 3.0, 100)
    assert pairs.moved().nonzero()[0].tolist() == [1, 2]
    np.testing.assert_array_equal(
        pairs.gather(np.array([4, 2]), 2.0, np.ones(2)), [[[0, 0], [0, 1]], [[4, np.nan], [4, 3]]]
    )


LABELS = np.arange(SIZE) // 4
PENALTIES = {
    "none": (ElasticNetPenalty(), lambda u: (0, [])),
    "l1": (ElasticNetPenalty(0.5), lambda u: (0.5 * cp.norm1(u), [])),
    "bounds": (ElasticNetPenalty(0.2, 0, -0.1, 0.4), lambda u: (0.2 * cp.norm1(u), [u >= -0.1, u <= 0.4])),
    "groups": (GroupLasso(0.7, LABELS), lambda u: (1.4 * sum(cp.norm(u[k == LABELS]) for k in range(6)), [])),
    "ball": (L1Ball(2.0), lambda u: (0, [cp.norm1(u) <= 2])),
}


@pytest.mark.parametrize("may_factor", [True, False])
@pytest.mark.parametrize("name", PENALTIES)
@settings(max_examples=6)
@given(seeds)
def test_each_solver_finds_cvxpys_minimum(name, may_factor, seed):
    rng, (penalty, written) = np.random.default_rng(seed), PENALTIES[name]
    hessian, x, gradient = positive_definite(rng), penalty.prox(rng.normal(size=SIZE), 1.0), rng.normal(size=SIZE)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(vars(TUNING), "max_factored", SIZE * may_factor)
        step = minimise(model_of(hessian), x, gradient, penalty)
    u = cp.Variable(SIZE)
    value, constraints = written(u)
    objective = gradient @ (u - x) + cp.quad_form(u - x, hessian) / 2 + value
    least = cp.Problem(cp.Minimize(objective), constraints).solve(cp.CLARABEL)
    u.value, move = step.target, step.target - x
    assert all(np.max(constraint.violation()) < 1e-12 for constraint in constraints)
    assert objective.value - least < TUNING.step_loss * (penalty.value(x) - least)
    assert step.predicted_decrease == pytest.approx(move @ hessian @ move / 2)


def test_rounding_costs_the_share_of_the_decrease_that_it_should():
    rng, subproblem, shares = np.random.default_rng(0), Subproblem(Profile(Bare(), 5)), []
    for _ in range(200):
        hessian, (x, gradient) = positive_definite(rng), rng.normal(size=(2, SIZE))
        step = minimise(model_of(hessian), x, gradient, ElasticNetPenalty())
        spacing, point = quantiser.round_step(subproblem, at(x, gradient), step, 1.0)
        assert (np.rint(point / spacing) * spacing == point).all()
        step = step._replace(inverse_trace=np.trace(np.linalg.inv(hessian)))
        precision = quantiser.gradient_precision(subproblem.profile, step, step.predicted_decrease, 0.5)
        error, noise = point - step.target, precision * rng.uniform(-0.5, 0.5, (4, SIZE)).sum(axis=0)
        costs = np.array([error @ hessian @ error, noise @ np.linalg.solve(hessian, noise)]) / 2
        shares.append(costs / step.predicted_decrease)
    assert np.mean(shares, axis=0) == pytest.approx([TUNING.step_loss, TUNING.gradient_loss], rel=0.25)


@given(seeds)
def test_rounding_keeps_zeros_and_bounds_exactly(seed):
    rng, penalty = np.random.default_rng(seed), ElasticNetPenalty(0.5, 0, -0.1234, 0.4321)
    base = at(np.zeros(SIZE), rng.normal(size=SIZE))
    step = minimise(model_of(positive_definite(rng)), base.x, base.gradient, penalty)
    point = penalty.project(quantiser.round_step(Subproblem(Profile(Bare(penalty), 1)), base, step, 1.0)[1])
    special = np.isin(step.target, [0, -0.1234, 0.4321])
    assert special.any() and (point[special] == step.target[special]).all()


@pytest.mark.parametrize("penalty", [ElasticNetPenalty(1.0), GroupLasso(0.5, LABELS, base=ElasticNetPenalty(0.3))])
@given(seeds)
def test_the_working_set_holds_all_that_a_proximal_step_moves(penalty, seed):
    rng = np.random.default_rng(seed)
    x, gradient = rng.normal(size=SIZE) * (rng.random(SIZE) < 0.1), rng.normal(size=SIZE)
    moved, working = penalty.prox(x - gradient, 1.0) != x, Thresholds(penalty, SIZE).working_set(x, gradient, 1.0)
    if isinstance(penalty, GroupLasso):
        moved = np.isin(LABELS, LABELS[moved])
    assert (working == moved).all()


def test_only_the_strongest_of_many_violators_enter():
    gradient = np.random.default_rng(0).permutation(2000) * 1.0
    working = Thresholds(ElasticNetPenalty(1.0), 2000).working_set(np.zeros(2000), gradient, 1.0)
    assert (working == (gradient >= 2000 - TUNING.entering[0])).all()


@given(seeds)
def test_a_coarse_gradient_cannot_hide_a_violator(seed):
    rng, thresholds = np.random.default_rng(seed), Thresholds(ElasticNetPenalty(1.0), SIZE)
    true, x, last = rng.normal(size=SIZE), np.eye(SIZE)[0], StepMessage(np.zeros(SIZE), rng.random(SIZE) < 0.5, 1, 1)
    active = Screening().active_set(thresholds, last, true + TUNING.inactive_error * rng.uniform(-1, 1, SIZE), x)
    assert active[0] and active[np.abs(true) > 1].all() and not active[1:][np.abs(true[1:]) < 0.4].any()


@pytest.mark.parametrize("size", [1.0, 1e-7])  # the second step's decrease is lost in the objective's round-off
@pytest.mark.parametrize(("ratio", "accepted", "is_flat"), [(0.1, True, True), (1, True, False), (3, False, False)])
def test_a_step_on_a_parabola_is_accepted_if_it_falls(size, ratio, accepted, is_flat):
    """The model's curvature is 1, and the parabola's is `ratio`."""
    base = at(np.zeros(1), np.array([-size]))
    new = at(np.array([size]), np.array([size * (ratio - 1)]), 1 + size**2 * (ratio / 2 - 1))
    acceptance = Acceptance(size**2 / 2, damping=1e-4)
    outcome = acceptance.judge(Profile(Bare(size=1), 1), base, new, SecantPair.between(base, new), 1.0)
    assert outcome == (accepted, True, is_flat) and (acceptance.damping < 1e-4) == accepted


def test_two_rejections_fetch_the_gradient_again_more_finely():
    acceptance, base, new, fetches = Acceptance(1.0), at(np.zeros(1)), at(np.ones(1), value=np.inf), []
    for _ in range(4):
        assert not any(acceptance.judge(Profile(Bare(size=1), 1), base, new, SecantPair.between(base, new), 1.0))
        fetches.append(acceptance.distrusts(base))
    assert fetches == [False, True, False, True] and 0 < acceptance.damping < np.inf
    assert quantiser.retry_precision(Bare(), base, 1.0) < 1 < quantiser.retry_precision(Bare(), new, 1.0)


@pytest.mark.parametrize(("share", "error"), [(1, 1e-7), (0.25, 0.1)])
@pytest.mark.parametrize("loss", ["squared", "logistic", "poisson", "multinomial"])
def test_the_initial_hessian_is_near_the_derivative_of_the_pooled_gradient(loss, share, error):
    X, y = make_rows(loss, rows=3000)
    with formulated(shards(X, y, cuts=(share,)), loss=loss, l2=0.01) as run:
        problem, everything = run.problem, np.ones(run.problem.size, bool)
        profile, point = Profile(problem, 2), at(np.random.default_rng(0).normal(size=problem.size) / 10)
        point.curvatures = problem.evaluate_for_check(point.x).curvatures[: profile.own_rows].copy()
        initial = InitialHessian(curvatures=point.curvatures)
        initial.mean_curvature = initial.measure(profile, point)
        initial.update(profile, everything, everything)
        moves = 1e-5 * np.eye(problem.size)
        exact = [(problem.evaluate(point.x + h)[1] - problem.evaluate(point.x - h)[1]).sum(0) / 2e-5 for h in moves]
    assert np.linalg.norm(initial.block - exact) < error * np.linalg.norm(exact)


def test_a_failed_check_waits_for_progress_and_patience_ends():
    with formulated(shards(*make_rows("squared")), l1=0.1) as run:
        schedule, profile, base = CheckSchedule(), Profile(run.problem, 4, run.tol), at(np.ones(9))
        checks = [schedule.choose(profile, base, ALL[:9], 5, 1.0, gap) for gap in [2, 0.5, 0.4] + [0.2] * 8]
    assert [step for step, check in enumerate(checks) if check == Check.FULL] == [1, 3, 9]
    assert [schedule.gives_up(True) for _ in range(50)].index(True) == TUNING.patience


def test_the_penalty_parameter_grows_only_while_multipliers_converge_slowly():
    schedule, base, factors = MultiplierSchedule(), at(np.zeros(1)), []
    for base.multiplier_gap, parameter in ((1.0, 1), (0.01, 1), (0.003, 1), (0.001, 100), (0.0009, 100)):
        factors.append(schedule.growth(Bare(), base, parameter))
    assert factors == [1, 1, 3, 1, 2]
