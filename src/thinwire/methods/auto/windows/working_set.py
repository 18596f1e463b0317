"""Which coordinates a window works in, from coarse gradients in all."""

from typing import NamedTuple

import numpy as np

from thinwire.methods.auto.windows.messages import Window
from thinwire.methods.auto.windows.terms import Terms
from thinwire.methods.auto.windows.tuning import WINDOW


class Whole(NamedTuple):
    """One strength's gradient in all coordinates, coarsely rounded."""

    ratio: float  # of that strength to the window's first
    gradient: np.ndarray
    error: np.ndarray


def continued(wholes: list[Whole], ratios: np.ndarray, where: np.ndarray | slice = slice(None)) -> np.ndarray:
    """The gradient at other strengths, on the line through the first and the last of the `wholes`."""
    first, last = wholes[0], wholes[-1]
    along = (ratios[:, None] - last.ratio) / (first.ratio - last.ratio or np.inf)
    return last.gradient[where] + along * (first.gradient[where] - last.gradient[where])


def outside_pulls(terms: Terms, window: Window, wholes: list[Whole]) -> np.ndarray:
    """The strongest pull on each coordinate that is not in the working set."""
    pulls = np.zeros(terms.table.shape[1])
    for ratio, gradient, _ in wholes:
        np.maximum(pulls, terms.pulls(gradient[None], np.array([ratio]))[0], out=pulls)
    pulls[window.coordinates] = 0.0
    return pulls


def widened(terms: Terms, window: Window, wholes: list[Whole]) -> tuple[np.ndarray, bool]:
    """The working set with the coordinates that are near their thresholds, and whether any had to wait.

    It stays the same object unless one of them could fail a check.
    """
    pulls, near = outside_pulls(terms, window, wholes), 1 - window.coarse_error - WINDOW.near_margin
    if pulls.max() < near + WINDOW.near_margin / 2:
        return window.coordinates, False
    return _with_strongest(window, window.coordinates, pulls, near)


def foreseen(
    terms: Terms, window: Window, wholes: list[Whole], ratio: float, is_pooled: bool
) -> tuple[np.ndarray, bool]:
    """Likewise for a new window that ends at this `ratio`. Zeros that are far from their thresholds leave."""
    ratios, near, old = np.array([ratio]), 1 - window.coarse_error, window.coordinates
    pulls = terms.pulls(continued(wholes, ratios), ratios)[0]
    stays = terms.at(old).whole_groups((window.points[-1] != 0) | (pulls[old] >= near - WINDOW.near_margin))
    pulls[old] = 0.0
    return _with_strongest(window, old[stays], pulls, near + WINDOW.foresight * is_pooled)


def _with_strongest(window: Window, kept: np.ndarray, pulls: np.ndarray, least: float) -> tuple[np.ndarray, bool]:
    """Ties, as in a group, enter together."""
    (fewest, multiple), entering = WINDOW.entering, pulls[pulls >= least]
    room = max(fewest, int(multiple * np.count_nonzero(window.points[-1])))
    chosen = pulls >= (np.partition(entering, -room)[-room] if len(entering) > room else least)
    chosen[kept] = True
    return np.flatnonzero(chosen), len(entering) > room
