"""The small cells behind a model: few rows with one level of a term, and one outcome.

A model of levels alone is a function of its table of counts, so its estimates give such a cell back exactly.
"""

import warnings
from collections.abc import Mapping

import numpy as np

from thinwire._utils.errors import DataWarning
from thinwire._utils.text import listed
from thinwire.data import Schema, Shard
from thinwire.data.structure import expect, matches
from thinwire.runtime.job import Job
from thinwire.study.sums import count_up, publish
from thinwire.study.suppression import is_small

CELLS = "by outcome: rows, and each feature's cells of 0 and of 1"
MAX_FEATURES = 500  # a wider model is no table of counts that a reader could solve


def cell_counts(shard: Shard, outcomes: int = 2) -> np.ndarray:
    """A line for each outcome from 0 on, and one for all other targets: the rows, then the features' zeros and ones."""
    codes = np.where(np.isin(shard.y, np.arange(outcomes)), shard.y, outcomes)
    members = np.array([(codes == code) & (shard.row_weights > 0) for code in range(outcomes + 1)], np.float64)
    rows = members.sum(axis=1, keepdims=True)
    return np.hstack([rows, rows - members @ (shard.X != 0), members @ (shard.X == 1)])


def are_binary(counts: np.ndarray) -> np.ndarray:
    """From `cell_counts`: which features hold only 0 and 1."""
    zeros, ones = np.split(counts[:, 1:], 2, axis=1)
    return np.asarray((zeros + ones == counts[:, :1]).all(axis=0))


def small_terms(terms: Mapping[str, range], counts: np.ndarray, least: int) -> list[str]:
    """From `cell_counts`: the terms that set few rows of some line apart, with the reference level among their own."""
    rows, (zeros, ones), is_binary = counts[:, :1], np.split(counts[:, 1:], 2, axis=1), are_binary(counts)

    def has_small_cell(places: list[int]) -> bool:
        reference = rows - ones[:, places].sum(axis=1, keepdims=True) * is_binary[places].all()
        return bool(is_small(np.hstack([rows - zeros[:, places], rows - ones[:, places], reference]), least).any())

    return [term for term, places in terms.items() if has_small_cell(list(places))]


def revealing_terms(job: Job, title: str, least: int) -> list[str]:
    """The terms whose estimates would give back a small count. Costs one round trip.

    A rehearsal also warns of a term that sets few of all rows apart, since sites would decline it.
    """
    schema, network = job.schema, job.network
    if least == 1 or not 0 < schema.width <= MAX_FEATURES:
        return []
    totals = count_up(network, [{CELLS: cell_counts(shard, len(schema.classes or (0, 1)))} for shard in job.shards])

    def decide() -> list[str]:
        counts, pooled = totals[CELLS], totals[CELLS].sum(axis=0, keepdims=True)
        if network.engine.is_trusted and (rare := small_terms(schema.terms, pooled, least)):
            problem = f"{listed(rare)} sets fewer than {least} rows apart, so sites would decline this model"
            warnings.warn(f"{title}: {problem}; merge levels, or leave the term out", DataWarning, stacklevel=2)
        if not _is_a_table(schema, counts):
            return []
        return small_terms(schema.terms, pooled if counts[-1, 0] else counts, least)

    found = publish(network, decide)
    expect(matches(found, [str]) and set(found) <= schema.terms.keys(), "the coordinator's list of terms")
    return list(found)


def _is_a_table(schema: Schema, counts: np.ndarray) -> bool:
    """Survival times, like any column of measurements, make the estimates depend on more than counts."""
    return bool(are_binary(counts).all()) and schema.options.target_kind != "survival"
