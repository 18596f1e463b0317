"""What every node does in a round of a window: evaluate all its points, send what has changed, take the next ones."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np

from thinwire._utils.errors import MessageError
from thinwire._utils.jit import exact_kernel
from thinwire._utils.simd import WIDTH
from thinwire.certificate import tangent_gap
from thinwire.certificate.duality import is_always_finite
from thinwire.certificate.rounding import checked_sum
from thinwire.certificate.verdict import GAP, Verdict
from thinwire.compression.integers import pack_scale
from thinwire.methods.auto.tuning import TUNING
from thinwire.methods.auto.windows.hessian import WindowHessian
from thinwire.methods.auto.windows.messages import Next, Window, middle_of, places_in, taken
from thinwire.methods.auto.windows.models import Models
from thinwire.methods.auto.windows.planner import WindowPlanner
from thinwire.methods.auto.windows.proofs import Planes
from thinwire.methods.auto.windows.tuning import WINDOW
from thinwire.methods.auto.windows.view import View
from thinwire.methods.auto.windows.working_set import Whole
from thinwire.methods.base import Method, Report
from thinwire.problem.hessians import from_triangle, triangle
from thinwire.problem.penalties import ElasticNetPenalty
from thinwire.protocols.certificate import Candidate
from thinwire.protocols.run import Run
from thinwire.protocols.setup import can_pool
from thinwire.protocols.tracked import Precision, Runs, TrackedSum

PURPOSE, CERTIFICATE = "updates", "certificate"
UNSENT = 1e30  # times a typical gradient: in such steps, every change rounds to zero


@dataclass
class WindowState:
    """What a process remembers between rounds, and from one strength's solve to the next.

    The sums are what both ends of each link know.
    """

    window: Window  # the last message
    gradients: TrackedSum  # each strength's, in the working set
    whole: TrackedSum  # the last coarse gradient in all coordinates
    start: np.ndarray  # of this solve
    planner: WindowPlanner | None = None  # the coordinator's part, after the first evaluation
    place: int = 0  # in the window, of the strength that is being solved
    has_anchors: bool = False
    view: View | None = field(default=None, compare=False)

    @property
    def is_closed(self) -> bool:
        """Whether the window has done all that it will for this strength."""
        return self.window.next == Next.CLOSE and self.place < len(self.window.points)

    @property
    def has_next(self) -> bool:
        """Whether it has for the next strength too."""
        return self.window.next == Next.CLOSE and self.place + 1 < len(self.window.points)

    def proof(self, tol: float) -> Verdict | None:
        """That of this strength, once the window has closed."""
        if self.window.proofs is None or not self.is_closed:
            return None
        objective, gap = self.window.proofs[:, self.place].tolist()
        return Verdict(objective, objective * (1 - gap), GAP, is_shared=True) if gap <= tol else None

    def point(self, run: Run) -> np.ndarray:
        point = np.zeros(run.problem.size)
        point[self.window.coordinates] = self.window.points[min(self.place, len(self.window.points) - 1)]
        return run.problem.penalty.project(point)


@dataclass(frozen=True)
class Windows(Method[WindowState]):
    """Proximal Newton steps at several strengths of a path at once, with one rounded Hessian for all.

    The solve of a window's first strength takes all the rounds. Those of the others only collect their proofs.
    """

    name = "windows"
    schedules_checks = True

    def start(self, run: Run, point: np.ndarray) -> WindowState:
        """With a window of this one point, which is evaluated once to open the first real one."""
        problem, network = run.problem, run.network
        coordinates = np.flatnonzero((point != 0) | (problem.penalty.thresholds(point.shape) == 0))
        exponent = np.frexp(TUNING.first_precision * problem.gradient_scale / network.nodes)[1]
        every, exponents = np.ones((1, len(coordinates)), bool), np.full((2, 1), exponent, np.int64)
        window = Window(
            coordinates, point[None, coordinates], every, exponents, np.ones(1, bool), WINDOW.coarse_errors[1]
        )
        window.next, window.hessian_precision = Next.SCOUT, pack_scale(WINDOW.first_hessian * problem.curvature)[1]
        gradients, whole = (TrackedSum.empty(network, size) for size in (len(coordinates), problem.size))
        return WindowState(window, gradients, whole, point)

    def restart(self, run: Run, state: WindowState, point: np.ndarray) -> WindowState:
        return replace(state, start=point, place=state.place + 1) if state.is_closed else self.start(run, point)

    def step(self, run: Run, state: WindowState) -> Report:
        if state.window.next == Next.CLOSE and not state.is_closed:
            planner, count = state.planner, size_of_window(run)
            _tell(run, state, None if planner is None else planner.open(run, state.window, count))
        x = state.point(run)
        if not state.is_closed:
            _tell(run, state, (_check if state.window.next == Next.CHECK else _upload)(run, state, _view(run, state)))
        if verdict := state.proof(run.tol):
            return Report(verdict.objective, x, verdict=verdict)
        loss = np.inf if state.planner is None else state.planner.loss
        return Report(loss + run.problem.penalty.value(x), x, not state.is_closed)

    def candidate(self, run: Run, state: WindowState) -> Candidate:
        """The point of the strength that is being solved."""
        return Candidate(state.point(run), tracked=TrackedSum.empty(run.network, run.problem.size))


def suits_windows(run: Run, point: np.ndarray, follows_one: bool) -> bool:
    """Every process says the same. Under masks or on a graph, a check's many sums would each cost rounds."""
    problem, network = run.problem.linear, run.network
    if run.ahead is None or network.is_masked or network.topology is not None:
        return False
    if problem.rows.outputs > 1 or not problem.has_gradient or problem.winsorised or problem.faint is not None:
        return False
    if not (isinstance(problem.penalty, ElasticNetPenalty) or problem.penalty.groups(point.shape)):
        return False
    is_dense = problem.penalty.thresholds(point.shape) == 0
    return bool(
        size_of_window(run) >= min(WINDOW.strengths[0], len(run.ahead) if follows_one else np.inf)
        and len(problem.free) <= WINDOW.most_anchored
        and np.count_nonzero(is_dense) <= WINDOW.most_dense
        and can_pool(network, int(WINDOW.growth * np.count_nonzero(is_dense | (point != 0))))
        and network.nodes * problem.size <= WINDOW.most_entries
        and is_always_finite(problem, point)
    )


def size_of_window(run: Run) -> int:
    """How many of the strengths ahead it takes. Whole groups of `WIDTH` fill the passes."""
    ahead, span = run.ahead, WINDOW.span
    within = int(np.count_nonzero(ahead[: WINDOW.strengths[1]] >= span))
    count = max(WIDTH, within // WIDTH * WIDTH)
    count += len(ahead) % WIDTH if len(ahead) % WIDTH <= WINDOW.odd_strengths else 0
    return min(count, int(np.count_nonzero(ahead >= WINDOW.widest_span)))


def _tell(run: Run, state: WindowState, window: Window | None) -> None:
    """Broadcast the coordinator's message, and move the tracked gradients to its strengths and coordinates."""
    network, last, size = run.network, state.window, run.problem.size
    encoded = network.broadcast(None if window is None else window.encode(last, size), PURPOSE)
    with network.reading(0):
        window = state.window = Window.decode(encoded, last, size, size_of_window(run))
        if not can_pool(network, len(window.coordinates)):
            raise MessageError("it asks for too large a Hessian")
    if window.opens or window.coordinates is not last.coordinates:
        lines = np.full(len(window.points), len(last.points) - 1) if window.opens else np.arange(len(last.points))
        places = places_in(last.coordinates, window.coordinates)
        places = np.where(places < 0, -1, lines[:, None] * len(last.coordinates) + places).ravel()
        state.gradients, state.place = state.gradients.rearranged(network, lambda values: taken(values, places)), 0


def _view(run: Run, state: WindowState) -> View:
    """Evaluated at the window's points."""
    if state.view is None or state.view.coordinates is not state.window.coordinates:
        state.view = None  # frees its memory first
        state.view = View.of(run.problem.linear, state.window.coordinates)
    state.view.evaluate(state.window.points)
    return state.view


def _upload(run: Run, state: WindowState, view: View) -> Window | None:
    """Returns the coordinator's answer."""
    network, window, planner, count = run.network, state.window, state.planner, len(view.points)
    vectors = view.gradients.reshape(len(view.losses), -1)
    totals = state.gradients.update(network, vectors, view.losses[:, :1], _precision(run, window), PURPOSE)
    scouted = range((count - 1) % WINDOW.scout_stride, count * (window.next == Next.SCOUT), WINDOW.scout_stride)
    wholes = _pool_wholes(run, state, view, scouted, PURPOSE)
    entries = _pool_hessian(run, window, view) if window.hessian_precision else None
    if totals is None:
        return None
    gradients, loss = totals[0].reshape(view.points.shape), float(totals[1][0])
    if not loss + state.whole.round_off < np.inf or (window.hessian_precision and entries is None):
        return window.closed()
    if planner is not None:
        planner.loss = loss
        return planner.plan(run, window, view, gradients, wholes, entries)
    assert entries is not None
    hessian = WindowHessian.pooled(entries, window.hessian_precision, network.nodes)
    outlook = [(1.0, whole.gradient) for whole in wholes]
    state.planner = WindowPlanner(Models.at(view.points, gradients, window.is_fine), hessian, outlook, loss)
    return state.planner.open(run, window, size_of_window(run))


def _check(run: Run, state: WindowState, view: View) -> Window | None:
    """Each point's loss and products in float64, and its gradient in all coordinates."""
    problem, network, window, planner = run.problem.linear, run.network, state.window, state.planner
    free, points, nodes, count = problem.free, view.points, len(view.losses), len(view.points)
    if len(free) and not state.has_anchors:
        anchors, state.has_anchors = network.sum(tangent_gap.anchor_sums(problem, state.point(run)), CERTIFICATE), True
        if planner is not None and anchors is not None:
            planner.anchors = anchors.reshape(2 * len(free), -1)
    is_free, precision = window.coordinates.searchsorted(free), _precision(run, window)
    slopes = view.gradients[:, :, is_free].reshape(nodes, -1)
    scalars = np.hstack([view.losses, (view.gradients * points).sum(axis=2), slopes])
    totals = checked_sum(run, points.ravel(), state.gradients, view.gradients.reshape(nodes, -1), scalars, precision)
    wholes = _pool_wholes(run, state, view, range(count), CERTIFICATE)
    if planner is None or totals is None:
        return None
    if not (np.isfinite(totals[1]).all() and state.whole.round_off < np.inf):
        return window.closed()
    gradients, errors = (part.reshape(points.shape) for part in (totals[0], state.gradients.error(network, precision)))
    losses, products, slopes = np.split(totals[1], [count, 2 * count])
    gradients[:, is_free] = slopes.reshape(count, -1)
    return planner.judge(run, window, view, Planes(gradients, errors, wholes, losses, products))


def _pool_wholes(run: Run, state: WindowState, view: View, places: Iterable[int], purpose: str) -> list[Whole]:
    """Some strengths' gradients in all coordinates, each as its change from the one before."""
    network, wholes, group = run.network, [], -1
    for place in places if len(view.coordinates) < run.problem.size else ():
        if place // WIDTH != group:
            group, steps = place // WIDTH, _coarse_steps(run, state.window)
            gradients, steps[view.coordinates] = view.whole_gradients(group), UNSENT * run.problem.gradient_scale
        precision, own = Precision(steps * run.ahead[place], Runs.whole(len(steps))), gradients[:, place % WIDTH]
        if totals := state.whole.update(network, own, np.zeros((len(own), 0)), precision, purpose):
            wholes.append(Whole(run.ahead[place], totals[0], state.whole.error(network, precision)))
    return wholes


def _pool_hessian(run: Run, window: Window, view: View) -> np.ndarray | None:
    """On the coordinator: the matrix, or the lines that were asked for; None if a node's did not fit."""
    network, size, lines = run.network, len(view.coordinates), window.lines
    own = np.empty((len(view.losses), size * (size + 1) // 2 if lines is None else size * len(lines)))
    for line, matrix in zip(own, view.hessians(view.points[middle_of(window.is_live)], lines), strict=True):
        line[:] = triangle(matrix) if lines is None else matrix.ravel()
    network.describe(("Hessian in scaled columns", own.shape[1]))
    tracked, precision = TrackedSum.empty(network, own.shape[1]), Precision.even(own.shape[1], window.hessian_precision)
    totals = tracked.update(network, own, np.zeros((len(own), 0)), precision, PURPOSE)
    if totals is None or not tracked.round_off < np.inf:
        return None
    return from_triangle(totals[0]) if lines is None else totals[0].reshape(-1, size)


def _coarse_steps(run: Run, window: Window) -> np.ndarray:
    """Those that suffice to show that a gradient stays below its threshold, at the window's first strength."""
    return 2 * window.coarse_error / max(run.network.nodes - 1, 1) * run.problem.penalty.thresholds((run.problem.size,))


def _precision(run: Run, window: Window) -> Precision:
    """The live strengths' fine entries are one run, and their other entries a second."""
    coarse = _coarse_steps(run, window)[window.coordinates]
    steps, places, ends = _runs(window.is_fine, window.is_live, window.exponents[0], coarse, run.ahead)
    return Precision(steps, Runs(places, ends))


@exact_kernel
def _runs(
    is_fine: np.ndarray, is_live: np.ndarray, exponents: np.ndarray, coarse: np.ndarray, ratios: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    (count, size), at = is_fine.shape, 0
    steps, places, ends = np.empty(count * size), np.empty(count * size + 1, np.uint32), np.empty(2, np.int64)
    for run in range(2):
        for k in range(count):
            fine = 2.0 ** float(exponents[k])
            for j in range(size):
                steps[k * size + j], places[at] = fine if is_fine[k, j] else coarse[j] * ratios[k], k * size + j
                at += is_live[k] and is_fine[k, j] != run
        ends[run] = at
    return steps, places, ends
