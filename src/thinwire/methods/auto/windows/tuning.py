"""Every constant of the windows, with its reason."""

from dataclasses import dataclass

from thinwire.methods.auto.active_set import Effort


@dataclass(frozen=True)
class WindowTuning:
    """As with `Tuning`, none can make a result wrong. Pulls are gradients over their thresholds."""

    # Both ends of a link use these. A change needs a new `PROTOCOL`.
    span: float = 0.3  # of a window's last strength to its first: over more, one Hessian serves badly
    widest_span: float = 0.12  # on a coarse grid, a window has fewer than eight strengths rather than pass this
    strengths: tuple[int, int] = (4, 32)  # fewer would leave most of a pass idle; more take 256 bytes for each row
    odd_strengths: int = 4  # so many beyond whole groups of eight join the first window, whose model is the smallest
    most_anchored: int = 32  # free coordinates, each of which costs two passes
    most_dense: int = 500  # coordinates without a threshold: with more, L-BFGS is quicker than any Hessian
    growth: float = 1.5  # of the working set over the non-zeros, for which a Hessian must have room
    most_entries: int = 20_000_000  # coefficients times nodes: eight whole gradients of each then take 1.3 GB
    first_hessian: float = 1e-3  # its precision, times a typical curvature: it only serves the first, crude step
    coarse_errors: tuple[float, float] = (1 / 64, 1 / 16)  # of a pull. Coarser would put too many in the working set
    scout_stride: int = 4  # a look at all coordinates takes every so many strengths: pulls change slowly along them

    # The working set.
    entering: tuple[int, float] = (40, 1.5)  # at once, or this multiple of the non-zeros: correlated pulls soon fall
    near_margin: float = 0.05  # of a pull: most that come this near to failing a check would later do so
    foresight: float = 0.3  # more of a foreseen pull, to enter a pooled Hessian: on wide data most turn back
    fine_margins: tuple[float, float] = (0.08, 0.02)  # likewise for staying and becoming fine; each switch costs bytes
    coarse_balance: float = 0.6  # times coordinates over the Hessian's entries: the coarse error with the fewest bytes
    scout_move: float = 0.2  # of the pulls inside it, after which those outside may have moved by `near_margin`

    # The Hessian.
    own_rows: float = 4  # for each coordinate: with fewer, the coordinator's estimate gains under a bit a round
    own_prior: tuple[float, float] = (2, 1.0)  # rows' worth of a diagonal; and its weight where size equals the rows
    most_doubts: int = 8  # slow spells, overshoots and failed repairs in a window: then own rows are not typical
    precision: tuple[float, float] = (0.005, 0.15)  # its error over the least curvature, if it never or soon changes
    coarser: float = 50  # one that never changes is kept until its error is this multiple of that, a quarter
    most_lines: float = 0.7  # of it that are asked for alone; more have as many entries as its whole triangle
    blur: float = 0.3  # rounding errors have a norm of about twice this times step sqrt(size nodes)
    single_blur: float = 2e-7  # times its norm: float32's own rounding
    unknown_share: float = 0.1  # of a well-conditioned one that may go with diagonal entries alone
    slow: tuple[int, float, float] = (3, 0.1, 10)  # a new one is due if so many steps leave this share, and this excess
    quick_rate: float = 0.04  # steps that left less would still beat a new Hessian's cost if they left thrice that

    # The steps.
    pairs: int = 6  # secant pairs of each strength: older ones are from too far away
    most_scale: float = 1000.0  # a pair whose curvature is off by more shows only noise
    second_try: float = 0.5  # shortens a strength's step after each rejection in a row, as in backtracking
    flat_share: float = 0.05  # of a typical curvature: with flatter directions, descent needs Newton steps to finish
    efforts: tuple[Effort, Effort] = (  # without and with flat directions
        (1e-3, (30, 10_000, 30), 1, 0, 0),  # descent alone, to the tenth or so that a round gains anyway
        (1e-5, (2, 1000, 300), 30, 4000, 4000),  # a few sweeps, and then Newton steps
    )
    shares: int = 2  # threads at most, whatever the machine, since a strength may start from the one before it
    most_rounds: int = 40  # of a window, which usually takes 5 to 10
    check_rounds: int = 3  # what a check counts as beyond its own round

    # Accuracy and rounding.
    inset: float = 0.4  # its share of the tolerance; missing the aim can cost as much again
    most_inset: tuple[float, float] = (30, 0.02)  # times tol, and at most: coefficients are biased in proportion
    free_share: float = 0.5  # of the least tolerance, for a free gradient, since anchors pass it on to all others
    repair_share: float = 1.0  # of the inset's budget for s'Bs, and so half that for the gap that a repair adds
    repair_steps: int = 8  # each gains about a digit, and three are usual
    stricter: float = 3  # after a failed check: about half a step's gain
    check_margin: float = 1.5  # on the last step's gain: a failed check costs more than one more step
    rates: tuple[float, float, float] = (0.005, 0.08, 0.15)  # left by a step on an exact, pooled or own Hessian
    first_rate: float = 0.2  # left by a step on an old one
    noise: float = 2.0  # times the residual: rounding steps whose errors are about half of it
    final_residual: float = 0.1  # of the tolerance: no step aims lower
    final_error: float = 0.8  # so that the worst rounding error of a gradient is under 0.4 of its tolerance
    finest_grid: float = 2.0**-50  # times the largest entry, so that a point's integers fit


WINDOW = WindowTuning()
