"""Propensity weights, which stay on their rows' nodes, and the balance table that shows what they achieve."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse
from scipy.special import expit

from thinwire._utils.errors import InputError
from thinwire.data import Shard
from thinwire.network import Network
from thinwire.results.model import Model
from thinwire.study.cells import CELLS, are_binary, cell_counts, small_terms
from thinwire.study.parts import WeightsPart
from thinwire.study.records import Balance
from thinwire.study.sums import Sums, add_up, count_up, publish

SUMS = "by arm, before and after weighting: moments"
CERTAIN = 1e-8  # a propensity this near to 0 or 1 gives a weight that outweighs any study


def propensity_weights(part: WeightsPart, model: Model, shard: Shard) -> np.ndarray:
    """For each row that the model was fitted to, times any weight that it has already."""
    if len(model.schema.classes or ()) != 2:
        raise InputError("propensity weights need a treatment with two levels")
    treated, chance = shard.y == 1, expit(model.scores(shard)).clip(part.clip, 1 - part.clip)
    own = np.where(treated, chance, 1 - chance)
    if part.estimand != "overlap" and (own[shard.row_weights > 0] < CERTAIN).any():
        raise InputError("a row had almost no chance of its own treatment; give clip, or the estimand overlap")
    population = {"ate": 1.0, "att": chance, "overlap": chance * (1 - chance)}[part.estimand]
    shares = np.array(model.schema.counts.classes) / sum(model.schema.counts.classes) if part.stabilize else np.ones(2)
    return shard.row_weights * shares[treated.astype(np.intp)] * population / own.clip(1e-300)


def balance(
    network: Network,
    part: WeightsPart,
    model: Model,
    shards: Sequence[Shard],
    weights: Sequence[np.ndarray],
    least: int,
) -> Balance:
    """Costs one round trip. Both differences are in units of the unweighted deviation, so that they compare."""
    counts = count_up(network, [{CELLS: cell_counts(shard)} for shard in shards])
    sums = add_up(network, list(map(_sums, shards, weights)))

    def result() -> dict[str, Any]:
        schema, totals = model.schema, sums[SUMS]  # by weighting, arm, and then moment
        weight, squared = totals[..., 0], totals[..., 1]
        means, squares = np.split(totals[..., 2:] / weight[..., None], 2, axis=-1)
        cells = counts[CELLS][:2]
        is_binary = are_binary(cells)
        unbiased = np.where(is_binary, 1, (1 / (1 - squared[0] / weight[0] ** 2))[:, None])
        variances = (squares[0] - means[0] ** 2).clip(0) * unbiased
        with np.errstate(all="ignore"):
            differences = (means[:, 1] - means[:, 0]) / np.sqrt(variances.mean(axis=0))
        for term in small_terms(schema.terms, cells, least):  # one level's share would give another's back
            means[..., schema.terms[term]], differences[0, schema.terms[term]] = np.nan, np.nan
        assert part.source is not None
        return {
            "model": part.source.name,
            "estimand": part.estimand,
            "arms": list(map(str, schema.classes or ())),
            "rows": [None if count < least else count for count in cells[:, 0].tolist()],
            "mean_weight": weight[1] / weight[0],
            "effective_rows": weight[1] ** 2 / squared[1],
            "features": schema.features,
            "means_before": means[0],
            "means_after": means[1],
            "smd_before": differences[0],
            "smd_after": differences[1],
        }

    return Balance(**publish(network, result))


def _arms(shard: Shard) -> np.ndarray:
    return np.array([(shard.y == arm) & (shard.row_weights > 0) for arm in (0, 1)], np.float64)


def _sums(shard: Shard, weights: np.ndarray) -> Sums:
    squares = shard.X.multiply(shard.X) if sparse.issparse(shard.X) else np.square(shard.X, dtype=np.float64)
    both = _arms(shard) * shard.row_weights, _arms(shard) * weights
    return {SUMS: [np.column_stack([w.sum(axis=1), (w**2).sum(axis=1), w @ shard.X, w @ squares]) for w in both]}
