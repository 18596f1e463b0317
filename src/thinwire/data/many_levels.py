"""Text with too many levels to list: hash it into buckets, or pool its rare levels into one."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from math import ceil
from typing import Any

import numpy as np

from thinwire._utils.errors import InputError
from thinwire._utils.text import shown
from thinwire.data import limits
from thinwire.data.cells import Label, as_text, factorize, text, whole
from thinwire.data.options import DataOptions
from thinwire.data.rows import Rows
from thinwire.data.structure import expect, matches
from thinwire.data.sums import Add, Agree, open_sum

OTHER = "(other)"  # the level of the rare ones
NO_VALUE = "(missing)"  # what is hashed for a missing cell
WHAT = "the description of the common levels"


def buckets_of(words: Sequence[Label], buckets: int) -> np.ndarray:
    """As scikit-learn's `FeatureHasher` places them."""
    from sklearn.utils import murmurhash3_32

    hashes = np.fromiter((murmurhash3_32(whole(str(word))) for word in words), np.int64, len(words))
    return np.abs(hashes) % buckets


def common_places(words: Sequence[Label], levels: Sequence[Label]) -> np.ndarray:
    """Each word's position in `levels`, of which the last takes all others."""
    places = {whole(str(level)): at for at, level in enumerate(levels)}
    return np.array([places.get(whole(str(word)), len(levels) - 1) for word in words], np.intp)


def pool_rare_levels(nodes: list[Rows], options: DataOptions, agree: Agree, add: Add | None, min_rows: int) -> None:
    """Replace the nodes by ones in which each level below its `min_frequency`, over all nodes, is `OTHER`.

    A level that has a share of all rows has at least that share at some node. So nodes name only such levels, and then
    all count those. That costs two rounds, and one more to count the rows if a frequency is not given as a share.
    """
    given, summed = list(options.min_frequency.items()), add or open_sum(agree)
    sizes = [len(rows.positions()[rows.weighted]) for rows in nodes]
    total = max(summed(np.array(sizes, np.float64)[:, None])[0], 1) if any(least >= 1 for _, least in given) else 1
    shares = [(least / total if least >= 1 else least) * (1 - 1e-12) for _, least in given]
    names = [[options.variable_of(name, rows.columns) for name, _ in given] for rows in nodes]
    counts = [
        [_counted(rows, name, min_rows * (add is None)) for name in own] for rows, own in zip(nodes, names, strict=True)
    ]
    reports = [
        [
            _nominated(own, max(ceil(share * size), min_rows, 1), add is None)
            for own, share in zip(node, shares, strict=True)
        ]
        for node, size in zip(counts, sizes, strict=True)
    ]
    least_rows = [least if least >= 1 and add is None else 0 for _, least in given]
    candidates = agree(reports, lambda heard: _candidates(heard, least_rows))
    expect(matches(candidates, ([str],) * len(given)), WHAT)
    own = [
        [size, *(found[word] for found, words in zip(node, candidates, strict=True) for word in words)]
        for size, node in zip(sizes, counts, strict=True)
    ]
    total, *totals = summed(np.array(own, np.float64)).round().tolist()
    for at, (words, share) in enumerate(zip(candidates, shares, strict=True)):
        kept = [word for word, count in zip(words, totals, strict=False) if count >= share * total and word != OTHER]
        del totals[: len(words)]
        if len(kept) >= limits.LEVELS:
            raise InputError(f"column {shown(given[at][0])} keeps over {limits.LEVELS:,} levels; raise --min-frequency")
        for node, rows in enumerate(nodes):
            if (name := names[node][at]) is not None:
                values, codes = factorize(as_text(rows.column(name)))
                spelled = np.array([*kept, OTHER], object)[common_places(values, [*kept, OTHER])].tolist()
                nodes[node] = replace(rows, columns=rows.columns | {name: text(spelled, codes)})


def _counted(rows: Rows, name: str | None, min_rows: int) -> Counter[str]:
    """In the open, a site says nothing of a level that fewer than `min_rows` of its rows have."""
    found = Counter[str]()
    if name is not None:
        words, codes = factorize(as_text(rows.column(name)))
        for word, count in zip(words, np.bincount(codes[rows.weighted] + 1)[1:].tolist(), strict=False):
            found[whole(word)] += count
    return found if min_rows <= 1 else Counter({word: count for word, count in found.items() if count >= min_rows})


def _nominated(counts: Counter[str], least: int, with_counts: bool) -> list[Any]:
    """The most rows that any other level has; the levels; and how many more than that they have."""
    words = sorted(word for word, count in counts.items() if count >= least)
    return [(least - 1) * with_counts, words, [counts[word] - least + 1 for word in words] * with_counts]


def _candidates(reports: list[Any], least_rows: Sequence[float]) -> list[list[str]]:
    """The levels that some node has named, but for those that cannot have enough rows."""
    expect(matches(reports, [((int, [str], [int]),) * len(least_rows)]), WHAT)
    candidates = []
    for least, nodes in zip(least_rows, zip(*reports, strict=True), strict=True):
        beyond, needed = Counter[str](), least - sum(most for most, _, _ in nodes)
        for _, words, counts in nodes:
            beyond.update(dict(zip(words, counts or [0] * len(words), strict=True)))
        candidates.append(sorted(word for word, count in beyond.items() if count >= needed))
    return candidates
