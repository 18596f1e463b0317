"""The moments and quantiles that bases need, from sums in which every row of a node takes part.

Moments travel with the nodes' first reports, so they cost no round. Quantiles cost one, or more for very skewed
values. They are estimated from a cosine series of the values' density, since counts in bins would show single rows.
"""

from collections.abc import Mapping, Sequence
from functools import cache
from math import comb

import numpy as np

from thinwire._utils.errors import InputError
from thinwire.data.formula.bases import Basis
from thinwire.data.levels import refuse_rare
from thinwire.data.rows import Rows
from thinwire.data.structure import expect
from thinwire.data.sums import Add, Agree, open_sum

Bases = Mapping[str, Basis]

WAVES = 20  # terms of the series, which resolves about a twentieth of the rows
SLOPE = 1.7  # with it the logistic function nearly maps normal values to uniform ones
SQUEEZED = 0.5  # quartiles closer than this many scales are blurred, so the series is taken again, around them
MAX_ZOOMS = 6  # each gains a factor of ten on an outlier
GRID = np.linspace(0, 1, 2001)


def _values(rows: Rows, name: str) -> np.ndarray:
    values = rows.column(name)[rows.weighted] if name in rows.columns else np.empty(0)
    return values[~np.isnan(values)]


def _power_sums(values: np.ndarray, centre: float, order: int) -> list[float]:
    distances, power, sums = values - centre, np.ones(len(values)), []
    with np.errstate(over="ignore", invalid="ignore"):
        for _ in range(order + 1):
            sums.append(float(power.sum()))
            power *= distances
    return sums


def check_enough(rows: Rows, bases: Bases, min_rows: int) -> None:
    """So many sums of so few values could be solved for the values."""
    for name, basis in bases.items() if min_rows > 1 else ():
        if basis.moments and (count := len(_values(rows, name))):
            least = min_rows + (basis.moments + WAVES * bool(basis.shares)) * (basis.moments > 2 or bool(basis.shares))
            advice = "give knots= and Boundary.knots=" if basis.shares else "use a simpler term"
            refuse_rare(rows, [count], least, f"a value for {name}", advice)


def own_moments(rows: Rows, bases: Bases) -> list[list[float]]:
    """For each basis that needs moments: the node's mean, and then the sums of powers of the distances from it."""
    moments = []
    for name, basis in bases.items():
        if basis.moments:
            mean = float(values.mean()) if len(values := _values(rows, name)) else 0.0
            moments.append([mean, *_power_sums(values, mean, basis.moments)])
            if not np.isfinite(moments[-1]).all():
                raise rows.error(f"the values are too large for {name}")
    return moments


def pool_moments(nodes: Sequence[Sequence[Sequence[float]]]) -> list[list[float]]:
    """The moments of all rows, in the same form."""
    pooled = []
    for parts in map(np.array, zip(*nodes, strict=True)):
        means, sums = parts[:, 0], parts[:, 1:].T
        shifts = means - (mean := float(means @ sums[0] / max(sums[0].sum(), 1)))
        moved = (sum(comb(k, j) * sums[j] @ shifts ** (k - j) for j in range(k + 1)) for k in range(len(sums)))
        pooled.append([mean, *map(float, moved)])
    return pooled


def add_moments(nodes: Sequence[Rows], bases: Bases, add: Add) -> list[list[float]]:
    """`pool_moments` where only totals may be seen. It costs two rounds."""
    orders = {name: basis.moments for name, basis in bases.items() if basis.moments}
    if not orders:
        return []

    def about(centres: Sequence[float], highest: Sequence[int]) -> list[np.ndarray]:
        wanted = list(zip(orders, centres, highest, strict=True))
        own = [[s for name, mid, top in wanted for s in _power_sums(_values(rows, name), mid, top)] for rows in nodes]
        return np.split(add(np.array(own)), np.cumsum(np.add(highest, 1))[:-1])

    means = [float(total / max(count, 1)) for count, total in about([0.0] * len(orders), [1] * len(orders))]
    return [[mean, *sums.tolist()] for mean, sums in zip(means, about(means, list(orders.values())), strict=True)]


def find_constants(
    nodes: Sequence[Rows], bases: Bases, moments: Sequence[Sequence[float]], add: Add | None, agree: Agree
) -> dict[str, list[float]]:
    """Each basis's constants, the same in every process. Without `add`, the pooled `moments` are known already."""
    moments, add = (moments, open_sum(agree)) if add is None else (add_moments(nodes, bases, add), add)
    orders = {name: basis.moments for name, basis in bases.items() if basis.moments}
    is_whole = [len(own) - 2 for own in moments] == list(orders.values()) and all(own[1] > 0 for own in moments)
    expect(is_whole, "the description of the formula's variables")
    pooled = dict(zip(orders, moments, strict=True))
    frames = {
        name: (own[0], (own[3] / own[1]) ** 0.5) for name, own in pooled.items() if bases[name].shares and own[3] > 0
    }
    quantiles = _quantiles(nodes, frames, {name: bases[name].shares for name in frames}, add) if frames else {}
    constants = {}
    for name, basis in bases.items():
        mean, *sums = pooled.get(name, (0.0, 0.0))
        try:
            constants[name] = basis.constants(sums[0], mean, np.array(sums), quantiles.get(name, []))
        except InputError as error:
            raise InputError(f"{name}: {error}") from None
    return constants


def _quantiles(
    nodes: Sequence[Rows], frames: dict[str, tuple[float, float]], shares: Mapping[str, Sequence[float]], add: Add
) -> dict[str, list[float]]:
    """`frames` has a centre and a scale for each variable. Results are rounded, to read well and to hide round-off."""

    from scipy.special import logit

    found = {}
    for _ in range(MAX_ZOOMS):
        if not frames:
            break
        own = [[_waves(_values(rows, name), *frame) for name, frame in frames.items()] for rows in nodes]
        totals, squeezed = add(np.reshape(own, (len(nodes), -1))).reshape(len(frames), -1), {}
        for (name, (centre, scale)), sums in zip(frames.items(), totals, strict=True):
            uniform = np.interp([0.25, 0.5, 0.75, *shares[name]], _distribution(sums), GRID)
            lower, median, upper, *wanted = (centre + scale / SLOPE * logit(uniform.clip(1e-3, 1 - 1e-3))).tolist()
            spread = max(upper - lower, scale / 1000)
            found[name] = [round(value, 2 - int(np.floor(np.log10(spread)))) for value in wanted]
            if spread < SQUEEZED * scale:
                squeezed[name] = median, spread / 1.35  # a normal's deviation
        frames = squeezed
    return found


def _waves(values: np.ndarray, centre: float, scale: float) -> list[float]:
    """The sums of cos(k pi u), by Chebyshev's recurrence, where u is the value mapped to the unit interval."""
    from scipy.special import expit

    first = np.cos(np.pi * expit(SLOPE * (values - centre) / scale))
    before, wave, sums = np.ones(len(values)), first, [float(len(values))]
    for _ in range(WAVES):
        sums.append(float(wave.sum()))
        before, wave = wave, 2 * first * wave - before
    return sums


def _distribution(sums: np.ndarray) -> np.ndarray:
    """The share of the rows up to each point of `GRID`. Jackson's damping keeps it rising."""
    return np.maximum.accumulate(GRID + (_damped_sines() * (sums[1:] / max(sums[0], 1))).sum(axis=1))


@cache
def _damped_sines() -> np.ndarray:
    k, angle = np.arange(1, WAVES + 1), np.pi / (WAVES + 2)
    damping = ((WAVES + 2 - k) * np.cos(k * angle) + np.sin(k * angle) / np.tan(angle)) / (WAVES + 2)
    return np.sin(np.pi * GRID[:, None] * k) * (2 * damping / (np.pi * k))
