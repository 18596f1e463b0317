"""Which terms the rows do not determine: those that other columns explain, and those whose best value is infinite."""

import warnings
from dataclasses import dataclass

import numpy as np

from thinwire._utils.errors import DataWarning, InputError
from thinwire._utils.text import listed
from thinwire.certificate import free_gap
from thinwire.certificate.verdict import GAP, PURPOSE
from thinwire.compression.integers import Reader, pack_integers
from thinwire.data import Schema
from thinwire.methods.driver import Progress
from thinwire.problem.cox import IN_ORDER, CoxProblem
from thinwire.problem.linear import LinearProblem
from thinwire.problem.losses import Binomial
from thinwire.protocols.run import Run

INTERCEPT = "(intercept)"
SHARE = 1e-5  # of a flat direction, in standard units: a term with more is part of it, and one with less is rounding


@dataclass(frozen=True)
class Undetermined:
    """The terms that have no estimate. Their coefficients serve for predicting, and mean nothing by themselves.

    Attributes
    ----------
    not_identified : list of str
        Terms whose columns are combinations of others.
    separated : list of str
        Terms that fit some rows ever better as they grow, such as a level in which everyone is sick.
    marks : ndarray of bool
        Both kinds, with a column for the intercept and each feature. With several classes there is a row for each
        but the first, against the first.
    """

    not_identified: list[str]
    separated: list[str]
    marks: np.ndarray

    def notes(self) -> list[str]:
        """A sentence for each kind that occurs."""
        kinds = {
            "not identified, as other columns explain them wholly; drop one, or add a penalty": self.not_identified,
            "no finite estimate, as they predict some rows perfectly (separation); merge rare levels, or add a "
            "penalty": self.separated,
        }
        return [f"{listed(terms)}: {why}" for why, terms in kinds.items() if terms]

    def warn(self) -> None:
        for note in self.notes():
            warnings.warn(note, DataWarning, stacklevel=4)

    def to_json(self) -> dict[str, list[str]]:
        return {"not_identified": self.not_identified, "separated": self.separated}


def find_undetermined(run: Run, progress: Progress, schema: Schema) -> Undetermined | None:
    """In every process. It costs messages only where rows may be separated."""
    problem, network = run.problem.linear, run.network
    directions = progress.separation
    if directions is None and progress.stopped_by == GAP and not (problem.penalty.is_zero or progress.is_attained):
        directions = free_gap.find_separation(run, problem, progress.point)
    basis, outputs = problem.basis, problem.rows.outputs
    if directions is None and (basis is None or not basis.aliased.any()):
        return None
    aliased = separated = np.zeros((max(outputs - 1, 1), problem.rows.width + 1), bool)
    if basis is not None and basis.aliased.any():
        flat = np.zeros((problem.rows.width + 1, 1, np.count_nonzero(basis.aliased)))
        flat[basis.lines, 0] = basis.matrix[:, basis.aliased]
        aliased = aliased | _marks(problem, flat)
    if directions is not None:
        own = pack_integers(-terms_along(problem, directions).ravel().astype(np.int64))
        reader = Reader(network.broadcast(own if network.is_coordinator else None, PURPOSE))
        with network.reading(0):
            separated = (reader.integers(aliased.size) != 0).reshape(aliased.shape) & ~aliased
            reader.finish()
    terms, by_class = (np.array(term_names(schema, each), object) for each in (False, outputs > 1))
    found = Undetermined(terms[aliased[0]].tolist(), by_class[separated.ravel()].tolist(), aliased | separated)
    return found if found.marks.any() else None


def check_exact_fit(run: Run) -> None:
    """Refuse a loss of zero that only infinite coefficients give."""
    problem = run.problem.linear
    if isinstance(problem, CoxProblem):
        is_informed = (
            run.network.all_sum(problem.evaluate(problem.start).losses[:, None], PURPOSE)[0] > problem.negligible
        )
        raise InputError(IN_ORDER if is_informed else "no event has another row at risk that outlives it")
    if isinstance(problem.loss, Binomial):
        extremes = problem.rows.node_sums(1.0 * np.isin(problem.rows.targets, (0, 1)))
        if run.network.all_sum(np.sign(extremes)[:, None], PURPOSE)[0]:
            raise InputError("the model fits shares of 0 or 1 exactly, so no finite coefficients are the best ones")


def term_names(schema: Schema, by_class: bool) -> list[str]:
    names, classes = [INTERCEPT, *schema.features], schema.classes or []
    return [f"{label} against {classes[0]}: {name}" for label in classes[1:] for name in names] if by_class else names


def term_groups(schema: Schema) -> dict[str, list[int]]:
    """The places of the features that belong together: a text column's levels, or those of a formula's term."""
    terms = schema.terms or {name: range(at, at + 1) for at, name in enumerate(schema.features)}
    return {name: list(places) for name, places in terms.items() if len(places)}


def terms_along(problem: LinearProblem, directions: np.ndarray) -> np.ndarray:
    """The terms that change along some of these directions of the point, laid out as `Undetermined.marks`."""
    directions = directions * (np.abs(directions) > SHARE / 100 * np.abs(directions).max(axis=0, initial=0))
    changes = problem.direction(directions)
    return _marks(problem, changes if problem.rows.outputs == 1 else changes[:, 1:] - changes[:, :1])


def _marks(problem: LinearProblem, changes: np.ndarray) -> np.ndarray:
    """`changes` has a line for each of the user's columns and last the intercept, by output and direction."""
    deviations = np.append(problem.pooled.scale, 1.0)
    sizes = np.hypot(deviations, np.append(problem.pooled.centre, 0.0))
    if (basis := problem.basis) is not None:
        deviations[basis.lines[:-1]], sizes[basis.lines] = basis.deviations[:-1], basis.sizes
    standard, raw = (np.abs(changes) * units[:, None, None] for units in (deviations, sizes))
    length = standard[:-1].max(axis=(0, 1), initial=0)
    marks = standard > SHARE * length
    marks[-1] &= standard[-1] > SHARE**2 * raw.max(axis=(0, 1), initial=0)  # it gathers the rounding of large means
    return np.roll(marks.any(axis=2), 1, axis=0).T
