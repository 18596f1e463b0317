"""From agreed shards and settings to the problem that methods solve."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from thinwire._utils.errors import InputError
from thinwire.data import Schema, Shard, warn_of_other_units
from thinwire.methods import Auto
from thinwire.network import Network
from thinwire.problem.basis import ROUNDING
from thinwire.problem.cox import CoxProblem
from thinwire.problem.linear import LinearProblem, Pooled
from thinwire.problem.losses import Logistic, Loss, Multinomial
from thinwire.problem.penalties import ElasticNetPenalty, Penalty
from thinwire.problem.rows import RowBlock
from thinwire.problem.structured import GroupLasso, L1Ball, L2Ball, Simplex
from thinwire.protocols.local_fits import LocalFits
from thinwire.protocols.masked_moments import Moments
from thinwire.protocols.orthogonalise import orthogonalise
from thinwire.protocols.outliers import winsorise
from thinwire.protocols.setup import CONSTANT, pool
from thinwire.results.inference import check_weights
from thinwire.runtime.start import starting_lines
from thinwire.settings import Settings

MAX_COEFFICIENTS = 100_000_000  # columns times classes
MAX_INFERRED = 2_000  # coefficients with standard errors; each pair of them costs 8 bytes a node
MAX_NODE_ENTRIES = 1_000_000_000  # coefficients times the nodes of one process, each of which keeps a few vectors


def formulate(
    network: Network, shards: Sequence[Shard], schema: Schema, settings: Settings, any_strength: bool = False
) -> LinearProblem:
    """Costs one round trip; and one more each for balanced class weights, a loss with straight tails, and a large
    model's unpenalised columns. With `any_strength`, the columns' scales suit every penalty, as a path needs."""
    loss, classes = loss_for(settings.loss_function, schema), schema.classes
    outputs, kind = _outputs(loss, schema), CoxProblem if loss.target_kind == "survival" else LinearProblem
    if not schema.width + settings.intercept:
        raise InputError("there is nothing to fit: no column and no intercept")
    size = schema.width * outputs
    if size > MAX_COEFFICIENTS or size * len(shards) > MAX_NODE_ENTRIES:
        raise InputError(
            f"{size:,} coefficients on {len(shards):,} nodes of one process pass the limits: "
            f"{MAX_COEFFICIENTS:,} coefficients, and {MAX_NODE_ENTRIES:,} over a process's nodes"
        )
    if settings.inference and (size > MAX_INFERRED or size**2 * len(shards) > MAX_NODE_ENTRIES):
        raise InputError(
            f"standard errors for {size:,} coefficients on {len(shards):,} nodes of one process pass the limits: "
            f"{MAX_INFERRED:,} coefficients, and {MAX_NODE_ENTRIES:,} pairs of them over a process's nodes"
        )
    check_weights(settings, schema, shards)
    for shard in shards:
        if (inside := loss.accepts(shard.y)) is not None and not inside.all():
            raise InputError(
                f"{shard.name or 'the data'}: {np.count_nonzero(~inside):,} targets, such as "
                f"{shard.y[inside.argmin()]:g}, lie outside the domain of the {loss.name} loss"
            )
    rows = RowBlock(equivalent := kind.equivalent_rows(shards), settings.intercept, outputs)
    if classes and settings.class_weight is not None:
        rows.weights *= _class_weights(network, rows, classes, settings.class_weight)[rows.targets.astype(np.intp)]
    if classes and outputs == 1:
        rows.targets[:] = 2 * rows.targets - 1
    floor, preconditioned = settings.l2 / loss.typical_curvature * (not any_strength), settings.solver.preconditioned
    held = winsorise(network, rows, loss) if loss.has_straight_tails and loss.is_of_residual else None
    compare = partial(warn_of_other_units, schema, network.engine.names) if schema.counts.by_node else None
    start = None if any_strength or settings.start is None else starting_lines(settings.start, loss, schema)
    if network.is_masked and not network.engine.is_trusted:
        compare = partial(warn_of_other_units, schema, ("this site", "the other sites"))
    moments, fits = rows.moments(), None
    if not any_strength and starts_from_local_fits(network, schema, settings):
        fits = LocalFits(network, partial(_unpenalised, kind, loss))
        fits.send(rows, point=None if start is None else start.ravel()[: rows.size], moments=moments)
    compare, rough_weight = compare if schema.columns else None, None if fits else schema.counts.used
    pooled = pool(network, rows, floor, settings.standardize, preconditioned, compare, rough_weight, moments)
    _check_constant(rows, moments, schema, pooled)
    del moments
    if settings.standardize and equivalent is not shards:  # by the deviations of the user's own columns
        pooled = replace(pooled, deviation=pool(network, RowBlock(shards, True), 0.0, True, False).deviation)
    if loss.is_of_residual and settings.intercept and preconditioned:
        rows.targets -= pooled.target_mean[0]
        pooled = replace(pooled, target_mean=np.zeros(1), target_shift=float(pooled.target_mean[0]))
    penalised = np.arange(schema.width - len(schema.free_columns))
    problem = kind(rows, loss, make_penalty(settings, schema, outputs, pooled.deviation), pooled, penalised)
    problem.expansion = fits.expansion(problem) if fits else None
    if preconditioned and (free := _free_columns(problem)).size > len(schema.free_columns):
        problem = orthogonalise(network, problem, free, fits)
    if held is not None:
        held.rows, held.held, problem.winsorised = problem.rows, rows.targets[held.far], held
        problem.constant = float(network.all_sum(held.sums(np.zeros(len(rows.targets)))[:, 1:], "setup")[0])
    if not loss.has_zero_minimum:
        _measure_from_minimum(network, problem)
    if type(loss).__module__ != Loss.__module__ and problem.has_gradient:
        _check_conjugate(problem)
    if start is not None and fits is None:
        problem.warm_start = problem.point(start[:-1], start[-1])
    return problem


def coefficient_count(schema: Schema, settings: Settings) -> int:
    """Of the model, with its intercepts."""
    return (schema.width + settings.intercept) * _outputs(loss_for(settings.loss_function, schema), schema)


def _outputs(loss: Loss, schema: Schema) -> int:
    return len(schema.classes or ()) if isinstance(loss, Multinomial) else 1


def starts_from_local_fits(network: Network, schema: Schema, settings: Settings) -> bool:
    """Whether the set-up of a single fit sums the nodes' own fits."""
    method, loss, size = settings.solver, loss_for(settings.loss_function, schema), coefficient_count(schema, settings)
    return isinstance(method, Auto) and method.wants_local_fits(network, loss, size, bool(settings.inference))


def _unpenalised(kind: type[LinearProblem], loss: Loss, rows: RowBlock) -> LinearProblem:
    """The data term of rows whose moments have not been pooled."""
    scale, centre = 1 / rows.scaling[0], rows.scaling[1].copy()
    stand_in = Pooled(1.0, np.ones(rows.outputs), 1.0, scale, centre, np.zeros(rows.width, bool))
    return kind(rows, loss, ElasticNetPenalty(), stand_in, np.zeros(0, np.intp))


def _check_constant(rows: RowBlock, moments: Sequence[Moments], schema: Schema, pooled: Pooled) -> None:
    """A column that looks constant beside its mean may vary by more than rounding, which no proof would see."""
    constant = pooled.constant & (pooled.centre**2 > 1e8 * pooled.floor)  # under l2, small columns look constant too
    for shard, (_, means, variances) in zip(rows.shards, moments, strict=True) if constant.any() else ():
        deviations, sizes = np.sqrt(variances), np.abs(means)
        for column in np.flatnonzero(constant & (deviations > ROUNDING * sizes) & (deviations < 8 * CONSTANT * sizes)):
            raise InputError(
                f"{shard.name or 'the data'}: column {schema.features[column]!r} varies only beyond its 13th digit; "
                f"subtract about {means[column]:.13g} from it at every node, or drop it"
            )


def _free_columns(problem: LinearProblem) -> np.ndarray:
    """The columns that neither a penalty nor a bound touches."""
    rows, free = problem.rows, problem.penalty.always_free(problem.size)
    return np.flatnonzero(free.reshape(-1, rows.outputs)[: rows.width].all(axis=1))


def _measure_from_minimum(network: Network, problem: LinearProblem) -> None:
    """Bounds and tolerances take the lowest loss of every row to be zero, so the loss is shifted to that."""
    least = -problem.loss.conjugate(np.zeros(len(problem.rows.targets)), problem.rows.targets)
    if not np.isfinite(least[problem.rows.weights > 0]).all():
        raise InputError(f"the {problem.loss.name} loss must be bounded below: its conjugate at 0 is not finite")
    problem.least = np.where(problem.rows.weights > 0, least, 0.0)
    problem.constant += float(network.all_sum(problem.rows.node_sums(problem.least)[:, None], "setup")[0])


def _check_conjugate(problem: LinearProblem) -> None:
    """A user's conjugate that is too low would prove anything. Fenchel's equality shows that, at two trial points."""
    for x in (problem.start, problem.start + 0.3 * np.cos(np.arange(problem.size)) / problem.size**0.5):
        with np.errstate(all="ignore"):
            found = problem.evaluate_for_check(x)
            products, conjugates = found.gradients @ x, problem.conjugates(x, found, [1.0])[:, 0]
            if (products - found.losses - conjugates > 1e-7 * (np.abs(products) + np.abs(found.losses) + 1)).any():
                raise InputError(
                    f"the conjugate of {problem.description} is too low: where a is the derivative at z, it must "
                    "equal a z less the value that `row` gives, with any constant"
                )


def loss_for(loss: Loss, schema: Schema) -> Loss:
    """The logistic loss becomes the multinomial one for more than two classes."""
    if len(schema.classes or ()) <= 2 or isinstance(loss, Multinomial):
        return loss
    if isinstance(loss, Logistic):
        return Multinomial()
    raise InputError(
        f"the {loss.name} loss takes two classes, but the target has {len(schema.classes or ())}; "
        "use the multinomial loss, or name the positive labels"
    )


def make_penalty(settings: Settings, schema: Schema, outputs: int, deviation: np.ndarray | None) -> Penalty:
    """The penalty on the columns that are not site indicators. With `deviation`, its argument is standardised."""
    if settings.penalty is not None:
        return settings.penalty
    lower, upper = bounds(settings, schema)
    l1 = settings.l1 * _per_column("l1_weights", settings.l1_weights, 1.0, schema)
    if deviation is not None:
        if any(size is not None for size in (settings.l1_ball, settings.l2_ball, settings.simplex)):
            raise InputError("balls and the simplex hold in the user's units, so they cannot be standardised")
        lower, upper = (bound * deviation[: schema.width - len(schema.free_columns)] for bound in (lower, upper))
    l1, lower, upper = (part[:, None] if part.ndim and outputs > 1 else part for part in (l1, lower, upper))
    base = ElasticNetPenalty(l1, settings.l2, lower, upper)
    if settings.group_l1:
        return GroupLasso(settings.group_l1, column_groups(settings.groups, schema), base=base)
    for kind, size in ((L1Ball, settings.l1_ball), (L2Ball, settings.l2_ball), (Simplex, settings.simplex)):
        if size is not None:
            return kind(size, base)
    return base


def bounds(settings: Settings, schema: Schema) -> tuple[np.ndarray, np.ndarray]:
    """In the user's units, for the columns that are not site indicators."""
    lower = _per_column("lower", settings.lower, -np.inf, schema)
    return lower.clip(0) if settings.nonnegative else lower, _per_column("upper", settings.upper, np.inf, schema)


def _per_column(name: str, given: Any, default: float, schema: Schema) -> np.ndarray:
    """A number, or one for each penalised column."""
    width = schema.width - len(schema.free_columns)
    try:
        if not isinstance(given, Mapping):
            values = np.asarray(default if given is None else given, np.float64)
        else:
            values = np.full(width, float(given.get("*", default)))
            for column, value in given.items():
                values[_places(name, column, schema) if column != "*" else []] = value
    except InputError:
        raise
    except (TypeError, ValueError):
        raise InputError(f"{name} must hold numbers") from None
    if np.isnan(values).any():
        raise InputError(f"{name} must hold numbers; write inf or -inf for no bound")
    if values.shape not in ((), (width,)):
        raise InputError(f"{name} has {values.size} entries, but the data has {width} columns")
    return values


def _places(setting: str, column: str, schema: Schema) -> list[int]:
    """The feature of this name, or all levels of the text column."""
    features = schema.features[: schema.width - len(schema.free_columns)]
    wanted = str(column).strip().casefold()
    places = [at for at, feature in enumerate(features) if feature == column] or [
        at
        for at, feature in enumerate(features)
        if wanted in (feature.casefold(), feature.partition("=")[0].casefold())
    ]
    if not places:
        raise InputError(f"{setting} names the column {column!r}, which the data does not have")
    return places


def column_groups(given: Any, schema: Schema) -> np.ndarray:
    """The group of each column that is not a site indicator."""
    default = schema.groups[: schema.width - len(schema.free_columns)]
    if given is None:
        return default
    if not isinstance(given, Mapping):
        return np.broadcast_to(_per_column("groups", given, 0, schema), default.shape)
    groups, labels = default.copy(), list(dict.fromkeys(given.values()))
    for column, label in given.items():
        groups[_places("groups", column, schema)] = len(default) + labels.index(label)
    return groups


def _class_weights(network: Network, rows: RowBlock, classes: Sequence[Any], given: Any) -> np.ndarray:
    if given == "balanced":
        own = [np.bincount(rows.targets[at].astype(np.intp), rows.weights[at], len(classes)) for at in rows.node_rows]
        totals = network.all_sum(np.array(own), "setup")
        return totals.sum() / (len(classes) * np.where(totals > 0, totals, np.inf))
    return named_class_weights(classes, given)


def named_class_weights(classes: Sequence[Any], given: Any) -> np.ndarray:
    """Each class's weight, from a mapping of some labels."""
    if not isinstance(given, Mapping):
        raise InputError(f"class_weight is 'balanced' or a weight for each label, not {given!r}")
    weights = np.ones(len(classes))
    for label, weight in given.items():
        places = [at for at, known in enumerate(classes) if label in (known, str(known))]
        if not places or not 0 <= weight < np.inf:
            raise InputError(f"class_weight needs labels from {list(classes)} and weights of 0 or more: {label!r}")
        weights[places[0]] = weight
    return weights
