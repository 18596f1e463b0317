"""Every constant of `auto`, with its reason. `benchmarks/ablation.py` measures what the heuristics buy."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Tuning:
    """No constant can make a result wrong, because the certificate judges it; they decide rounds, bytes and time.

    Kernels take their constants as arguments, since Numba's cache would not notice a change in this file.
    """

    # Both ends of a link use these. A change needs a new `PROTOCOL`.
    first_precision: float = 2e-3  # times a typical gradient entry: finer would not improve the first, crude step
    restart_precision: float = 3e-4  # times the gradient's change along a path, whose first step is nearly the last
    finest_restart: float = 1e-5  # times the first precision, so that the integers of a restart fit
    inactive_error: float = 0.25  # of an inactive gradient, times its threshold: most of its changes round to zero
    max_block: int = 2000  # coordinates of a dense Hessian, which then takes 32 MB
    small_hessian: int = 64  # coefficients. That Hessian has 17 kB, which a slow link sends in the time of a round
    warm_hessian: int = 400  # from an earlier model. A slow link sends it in the time of the dozen rounds that it saves
    rescue_steps: int = 150  # or one for each active coordinate: so many cost more bytes than Newton's method would
    most_rescues: int = 2  # after which the quasi-Newton method is left to finish or to give up
    most_fitted: int = 500  # coefficients for which the nodes' own fits are worth their unrounded Hessian of 1 MB

    # Acceptance. Decreases and rises are multiples of the predicted decrease, unless said otherwise.
    visible_decrease: float = 1e-10  # times the objective: its round-off can hide a smaller one
    round_off_rise: float = 1e-9  # times the objective: a larger rise is real, whatever the gradients say
    tie: float = 1e-13  # times the objective: within it, the later point is the better one
    informative_rise: float = 30  # a rejected step that rose more went too far to describe the base
    flat_decrease: float = 1.5  # with `flat_ratio`, the sign of a model that is too stiff; a linear function gives 2
    flat_ratio: float = 0.4  # of the true curvature to the model's
    slight_damping: float = 1e-3  # times the mean curvature: more could itself explain a stiff model
    damping_factors: tuple[float, float] = (0.25, 2)  # after an accepted and a rejected step, so that it fades fast
    missed_rise: tuple[float, float] = (0.5, 10)  # limits on the rise that damping answers, which can be astronomical
    rejections_to_refine: int = 2  # in a row; then the base's rounded gradient is the likelier cause
    refine_factors: tuple[float, float] = (1 / 8, 1024)  # on the precision then, and if the integers did not fit

    # The initial Hessian.
    curvature_prior: float = 0.1  # rows' worth of the loss's typical curvature, which keeps the mean above zero
    least_mean_square: float = 1e-6  # of a scaled column, so that a constant one has some curvature
    prior_rows: float = 4  # rows' worth of the pooled diagonal, which steadies the columns that few own rows have
    prior_size: float = 0.5  # the diagonal's further weight where coordinates outnumber the own rows
    least_prior: float = 1e-9  # its weight at least, so that the block has a Cholesky factor
    jitter: float = 1e-11  # times the diagonal, added to any block for the same reason
    trust_factors: tuple[float, float] = (2, 0.25)  # after a flat and a rejected step; outlying rows cause flat ones
    max_trust: float = 1e4  # its square divides the prior, which is then as small as `least_prior`
    block_drift: float = 0.25  # the relative change of the rows' curvatures before which a new block saves no round
    block_missing: float = 0.05  # the share of its coordinates that a large block may lack, since a new one is dear
    block_credit: float = 3  # rounds' work that blocks may cost beyond that of all rounds so far
    block_surplus: float = 3  # a block also covers what earlier steps moved, up to this multiple of the working set
    block_sample: tuple[int, int] = (100, 4000)  # rows for each coordinate, and at least: more save no round
    partial_block: int = 300  # beyond `max_block`, a block on so many of the commonest columns is still cheap
    partial_rows: int = 8  # own rows for each of them, so that it is more than noise
    few_rows: float = 1.5  # with fewer own rows a coordinate, a block is mostly noise
    unlike_rows: float = 0.1  # of their means, in variances: their block then misleads for longer than BFGS needs alone
    dense_share: float = 0.25  # of entries that are non-zero; in sparser rows, leading directions do not stand out
    direction_counts: tuple[int, ...] = (16, 64)  # the leading directions sought: few at first, to save time
    directions_found: float = 0.75  # if this share of them stands out from noise, there are probably more
    direction_rows: int = 1000  # about how many rows are enough to find them
    least_unexplained: float = 0.02  # of a column's mean square, since the directions are only estimates
    rank_share: float = 0.5  # of all rows: the directions in which a wide model has more than the ridge's curvature
    ridge_iterations: int = 4  # of the fixed point for `ridge_multiple` at first; later rounds add one each

    # Secant pairs.
    pair_counts: tuple[int, int] = (12, 100)  # the fewest and most kept: memory and time against rounds
    bfgs_entries: int = 30_000  # in all pairs of a BFGS matrix, whose cost grows with the square of their number
    lbfgs_entries: int = 1_000_000  # likewise for L-BFGS, whose cost is linear
    fine_ratio: float = 4  # an inactive gradient rounded this nearly as finely as the active ones joins the pair
    conjugacy: tuple[float, float] = (0.01, 0.98)  # squared asymmetry and cosine beyond which pairs are left alone
    bfgs_limits: tuple[float, float, float] = (1e-8, 1e-10, 1e-12)  # of s'y, s'Bs and B's diagonal: below is round-off

    # The subproblem.
    small_block: int = 200  # up to this many coordinates, a block and its factor are cheap enough to need no thought
    small_model: int = 300  # up to this many, so is a BFGS matrix on all of them
    max_factored: int = 2000  # beyond, a Newton step costs more than coordinate descent ever does
    descent_tolerance: float = 1e-4  # a sweep that gains this share of all is the last: rounding loses more
    descent_sweeps: tuple[int, int, int] = (10, 8, 30)  # 10 and one for 8 coordinates cost a Newton step; the limit
    newton_steps: int = 30  # turns of descent and Newton, after which an inexact step must do
    group_sweeps: tuple[int, int] = (30, 40_000)  # at least, and more in small models, up to this many coordinates
    group_search: tuple[int, float] = (20, 1.5)  # tries for a group's step, and the overshoot that still descends
    fista_iterations: tuple[int, int] = (1000, 150)  # in a small and a large model, which bounds a round's time
    fista_tolerance: float = 1e-5  # of the squared step to the first one: rounding loses more
    fista_noise: tuple[float, float] = (1e-31, 1e-28)  # times x'x: squared steps that are round-off, and nearly so
    safe_move: float = 0.7  # of a prediction: within it, an exponential loss's curvature at most doubles
    unsafe_ratio: float = 1.3  # a move must exceed that by this factor to be worth solving again
    move_passes: int = 2  # of that, since stiffening some coordinates moves others
    flat_stiffness: float = 3  # it adds at most this multiple of the step's own curvature, so flat steps stay long

    # The working set and the active set.
    entering: tuple[int, int] = (300, 2)  # zeros that may enter in a step, or this multiple of the non-zeros if more
    hysteresis: float = 1.3  # on `inactive_error` for leaving the active set, because each switch costs bytes
    submatrix_share: float = 0.25  # of the columns: a copy of more would save too little
    submatrix_steps: int = 8  # by which that share is reached: a young fit may end before it repays a large copy
    submatrix_work: float = 1e6  # of a round, below which the interpreter takes the time
    screening_factor: float = 6  # gradients move about this many times less than Cauchy and Schwarz allow
    masked_inactive: tuple[int, int] = (1000, 10)  # so many, and times the active ones, take most of a masked message
    masked_steps: float = 3.5  # within that radius at most, however short they get
    masked_radius: float = 1.7  # times the next step: about every third then looks at them

    # The quantiser.
    step_loss: float = 0.01  # the share of a step's decrease that its rounding may cost: too little to add a round
    gradient_loss: float = 0.02  # likewise for the next gradients
    careful_multiple: float = 10  # from this `ridge_multiple` on, steps hardly remove earlier rounding errors
    first_rate: float = 0.3  # the share of its decrease that a first step is taken to leave
    best_rate: float = 0.01  # no step is taken to leave less, so that one lucky step wastes no bytes
    precision_change: tuple[float, float] = (1 / 64, 4)  # limits for one round, for the same reason
    grid_slack: float = 3  # under a constraint, the measured loss may exceed the allowed one by this factor
    grid_refinement: float = 4  # or else the grid gets two more bits
    resolution: float = 2.0**-50  # of a value: the finest step, just above float64's own
    tiny: float = 1e-200  # keeps grids and divisors above zero

    # Checks, and giving up. Errors and gaps are multiples of the tolerance.
    one_round_error: float = 0.03  # at which the one-round certificate, which is looser, will probably pass
    cheap_round_factor: float = 1 / 300  # where rounds take no time, a step or two more steady the coefficients
    steps_saved: float = 0.8  # by a one-round certificate, for each step taken: a full check needs a closer point
    check_gap: float = 0.8  # the forecast at which a full check will probably pass
    recheck: tuple[float, int] = (0.5, 5)  # after a failed one, wait for this fall or so many rounds: each costs two
    patience: int = 40  # idle rounds, or failed checks, that show float64 to allow no more
    idle_decrease: float = 1e-29  # times the objective: a step that changes only the last bits of the point

    # Newton's method. Decreases are shares of the objective.
    newton_jitter: float = 1e-14  # times the diagonal: lets dependent columns be factored, and bends no step
    objective_noise: float = 1e-13  # a rise this small is round-off
    backtracking: tuple[float, float] = (0.1, 0.5)  # the shortest and longest share of a rejected step to try
    newton_setbacks: int = 12  # after which the quasi-Newton method, which copes with anything, takes over
    check_setbacks: int = 5  # what a general check counts as, so that the third is not asked for
    tail_difference: float = 0.15  # of its length: a step so like the last one is on an exponential tail
    tail_steps: float = 6  # so many are then taken at once: a 400-fold fall, of which two reach the default tolerance
    trend_jitter: float = 1e-9  # times the diagonal: directions with less curvature are taken to have no trend
    most_trend: float = 2  # the most by which a trend changes a curvature; down a tail it is sqrt(e)
    slow_steps: float = 0.1  # a step this share of the last shows no quadratic convergence, as under separation
    last_step: tuple[float, float] = (20, 2e-5)  # times tol, and at most: the predicted objective then has 7 digits
    error_change: float = 0.006  # the most that a standard error may change in the last step, which has no upload
    reuse: tuple[float, float] = (0.1, 0.5)  # a decrease, times sqrt(tol), and a reach after which no Hessian is due
    maybe_last: float = 30  # times sqrt(tol): a step's error is about the square of its decrease, often much less
    refinements: int = 40  # of a last step's subproblem, each of which gains a digit or more
    residual_share: float = 1e-3  # of the tolerance, for that residual, which enters the gap and not its square
    round_off_share: float = 0.1  # of the tolerance, for the objective's worst-case round-off; a tenth of that is usual
    inference_resolution: float = 1e-3  # the Hessian's worst-case error over its least curvature, for standard errors
    whole_hessian: int = 400  # coefficients; beyond, it covers only the working set, and the proof takes two rounds
    near_threshold: float = 1.25  # times a gradient when the next working set is chosen, which saves rounds
    hessian_precision: tuple[float, float] = (2.0**-44, 2.0**-16)  # the finest and coarsest, of a typical curvature
    hessian_share: float = 1e-3  # between them, this times the last decrease
    blur_share: float = 0.2  # of a step's decrease: if the rounding can explain more, Hessians are sent exactly
    blur: float = 0.5  # a rounded Hessian's error has a norm of about this times step sqrt(size nodes)

    # The method of multipliers.
    multiplier_gap: float = 0.1  # their part of the gap is negligible below this share of the tolerance or decrease
    inner_gap: float = 0.3  # the smooth problem is solved well enough at this share of their part
    growth: tuple[float, float] = (0.1, 3)  # if more than this share of their part is left, the penalty parameter grows
    large_parameter: float = 60  # times the typical curvature: beyond it the smooth problem gets hard
    late_growth: tuple[float, float] = (0.5, 2)  # so from there it grows less readily

    # Costs, in entries of a pass over the rows. They decide what is worth computing, so that the clock never does.
    call_work: float = 2e5  # the interpreter's time in a round
    blas_speedup: float = 8  # multiplications of a matrix product in the time of one dense entry
    sparse_cost: float = 4  # dense entries in the time of a sparse one


TUNING = Tuning()
