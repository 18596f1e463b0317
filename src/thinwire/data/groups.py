"""Clusters and strata stay whole when pooled rows are split over nodes."""

from collections.abc import Sequence

import numpy as np
from scipy.sparse import coo_array

from thinwire._utils.errors import InputError
from thinwire.data.cells import Cells, is_text, joined_text
from thinwire.data.rows import Rows


def joined_keys(parts: Sequence[Rows]) -> dict[str, Cells]:
    """The parts' times, strata and clusters end to end. A value means the same in all parts."""
    pieces = {key: [part.keys[key] for part in parts] for key in parts[0].keys}
    return {key: joined_text(own) if any(map(is_text, own)) else np.concatenate(own) for key, own in pieces.items()}


def deal(rows: Rows, order: np.ndarray, nodes: int, parts: int) -> tuple[np.ndarray, list[int]]:
    """The rows in this order, but each with the first of its group; and where each node starts, and the last ends.

    Nodes are near-equal, and without groups the larger come first. The rows were pooled from so many `parts`.
    """
    size, larger = divmod(len(rows), nodes)
    bounds = [at * size + min(at, larger) for at in range(nodes + 1)]
    if nodes == 1 or not (rows.keys and len(rows)):
        return order, bounds
    if "time" in rows.keys and (parts > 1 or "strata" not in rows.keys):
        advice = "give one file for each site, or one file with strata(COLUMN) in the formula"
        raise InputError(f"Cox regression has a baseline for each node, so nodes= would change the model; {advice}")
    groups = _groups(rows)[order]
    _, firsts, places = np.unique(groups, return_index=True, return_inverse=True)
    if len(firsts) < nodes:
        raise InputError(f"nodes={nodes} would cut a stratum or a cluster: the rows fall into {len(firsts)} groups")
    ends = np.append(0, np.bincount(places)[firsts.argsort()].cumsum())
    cuts, numbers = np.rint(np.interp(bounds, ends, np.arange(len(ends)))).astype(int), np.arange(nodes + 1)
    cuts = numbers + np.maximum.accumulate(cuts - numbers).clip(max=len(firsts) - nodes)  # no node is left empty
    return order[firsts[places].argsort(kind="stable")], ends[cuts].tolist()


def _groups(rows: Rows) -> np.ndarray:
    """Strata that share a cluster go together."""
    strata, clusters = map(rows.coded_keys().get, ("strata", "clusters"))
    if strata is None or clusters is None:
        return clusters if strata is None else strata  # type: ignore[return-value]
    from scipy.sparse.csgraph import connected_components

    clusters = clusters + strata.max() + 1
    links = coo_array((np.ones(len(rows)), (strata, clusters)), shape=(clusters.max() + 1,) * 2)
    return connected_components(links, directed=False)[1][strata]
