"""Hiding small counts, and enough others that no total gives them back."""

import numpy as np


def is_small(counts: np.ndarray, least: int) -> np.ndarray:
    """A zero describes nobody, so it is shown."""
    return (counts > 0) & (counts < least)


def merge_groups(sizes: np.ndarray, least: int) -> list[list[int]]:
    """The groups that have rows, with each small one joined to the smallest other until none is small.

    >>> merge_groups(np.array([40, 2, 0, 9, 30]), 5)
    [[0], [1, 3], [4]]
    """
    groups = [[at] for at in np.flatnonzero(sizes).tolist()]
    while len(groups) > 1:
        groups.sort(key=lambda members: sizes[members].sum())
        if sizes[groups[0]].sum() >= least:
            break
        groups[:2] = [sorted(groups[0] + groups[1])]
    return sorted(groups)


def hidden_cells(counts: np.ndarray, least: int) -> np.ndarray:
    """For a line per level and a column per group: which cells to hide, with the levels' totals as a first column.

    The groups' sizes are shown, and none is small. Whole lines are hidden: those with a small cell, and then the
    smallest others, until the margins of the hidden block allow each small cell several values, and one of `least` or
    more (Frechet's bounds). If a line's total is itself small, the totals of all hidden lines are hidden too.

    >>> hidden_cells(np.array([[2, 9], [8, 7], [50, 60]]), 5).astype(int).tolist()
    [[0, 1, 1], [0, 1, 1], [0, 0, 0]]
    """
    totals, small = counts.sum(axis=1), is_small(counts, least)
    lines, hides_totals = small.sum(axis=1) > 0, bool(is_small(totals, least).any())

    def is_safe() -> bool:
        by_group, by_line = counts[lines].sum(axis=0), totals[:, None]
        if hides_totals:
            lower, upper = np.zeros(counts.shape), np.broadcast_to(by_group, counts.shape)
        else:
            lower, upper = (by_line + by_group - by_group.sum()).clip(0), np.minimum(by_line, by_group)
        return bool(lines.sum() > 1 and ((lower < upper) & (upper >= least))[small].all())

    for line in np.argsort(totals, kind="stable") if small.any() else ():
        if is_safe():
            break
        lines[line] = totals[line] > 0
    return np.column_stack([lines & hides_totals, np.repeat(lines[:, None], counts.shape[1], axis=1)])
