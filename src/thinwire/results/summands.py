"""The nodes' half of inference: sums over their rows, which may travel with any other sum. It sends no message."""

import copy
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from scipy import sparse

from thinwire.data import Schema, Shard
from thinwire.network import Network
from thinwire.problem import hessians
from thinwire.problem.evaluation import Evaluation
from thinwire.problem.linear import LinearProblem
from thinwire.problem.losses import Loss, Squared, estimates_theta
from thinwire.problem.rows import Keep
from thinwire.settings import Settings

CLUSTER_BLOCK = 4096  # clusters whose gradients are held at once

# The sums' names, as a site's audit record shows them.
ROWS = "the number of rows"
SATURATED = "the log-likelihood's constant"
NULL = "the loss without features"
CLUSTERS = "the number of clusters"
PEARSON = "Pearson's statistic"
INFORMATION = "information matrix"
MEAT = "information in the gradients' products, for robust errors"


class Summands:
    """What standard errors and the statistics of a fit need of each node, beside the Hessian and the objective.

    Attributes
    ----------
    weight_kind : str or None
        What the weights mean, if there are any.
    errors : {"classical", "robust", "clustered"}
        The kind of the standard errors.
    further_parameters : int
        How many the fit estimates beside the coefficients.
    compared : ndarray
        The coordinates of all classes but the first, which is the reference. Matrices are in these.
    sizes : dict
        The name and the length of each sum, in the order in which they are sent.
    """

    def __init__(self, problem: LinearProblem, settings: Settings, schema: Schema, with_hessian: bool = False) -> None:
        """`with_hessian` is for a coordinator that has no exact pooled Hessian at the point."""
        self.problem, loss, outputs = problem, problem.loss, problem.rows.outputs
        self.weight_kind = (settings.weight_kind or loss.weight_kind or "sampling") if schema.has_weights else None
        self.errors = "robust" if settings.inference == "robust" or self.weight_kind == "sampling" else "classical"
        if settings.cluster is not None:
            self.errors = "clustered"
        self.further_parameters = int(loss.dispersion == "estimated" or estimates_theta(settings.loss_function))
        self.compared = np.flatnonzero(np.arange(problem.size) % outputs >= (outputs > 1))
        self.pairs = len(self.compared) * (len(self.compared) + 1) // 2
        self.sizes = {
            ROWS: 1,
            SATURATED: 1,
            NULL: not (schema.has_offset and problem.rows.intercept),
            CLUSTERS: self.errors == "clustered",
            PEARSON: loss.target_kind in ("number", "count") and type(loss) is not Squared,  # there, the deviance
            INFORMATION: self.pairs * (with_hessian or type(loss).information is not Loss.information),
            MEAT: self.pairs * (self.errors != "classical"),
        }

    def for_problem(self, problem: LinearProblem) -> "Summands":
        """The same sums for a copy of the problem whose loss has other parameters."""
        other = copy.copy(self)
        other.problem = problem
        vars(other).pop("_counts", None)
        return other

    @property
    def size(self) -> int:
        return sum(self.sizes.values())

    @property
    def depends_on_point(self) -> bool:
        """Classical errors of least squares take the same sums at every point."""
        return type(self.problem.loss) is not Squared or self.errors != "classical"

    def at(self, point: np.ndarray) -> np.ndarray:
        """A line of `size` numbers for each local node."""
        with np.errstate(all="ignore"):
            sums = self._sums(point)
        lines = [np.reshape(sums[name], (-1, int(size))) for name, size in self.sizes.items() if size]
        return np.hstack(lines, dtype=np.float64)

    def split(self, totals: np.ndarray) -> dict[str, np.ndarray]:
        """The sum of all nodes' lines, by name. Those that are not sent are absent."""
        parts = np.split(totals, np.cumsum(list(self.sizes.values()))[:-1])
        return {name: part for name, part in zip(self.sizes, parts, strict=True) if len(part)}

    def _sums(self, point: np.ndarray) -> dict[str, np.ndarray]:
        problem, rows, sums = self.problem, self.problem.rows, dict(self._counts)
        if not (self.sizes[PEARSON] or self.sizes[INFORMATION] or self.sizes[MEAT]):
            return sums
        found = problem.evaluate(point, keep=Keep.PREDICTIONS)
        information = problem.loss.information(found.predictions, found.curvatures)
        if self.sizes[PEARSON]:
            sums[PEARSON] = rows.node_sums(np.where(rows.weights > 0, found.duals**2 / information, 0.0))
        if self.sizes[INFORMATION]:
            sums[INFORMATION] = hessians.triangles(rows, information, self.compared)
        if self.sizes[MEAT]:
            meat = self._cluster_meat if self.errors == "clustered" else self._row_meat
            sums[MEAT] = np.array([hessians.triangle(meat(node, found)) for node in range(len(rows.shards))])
        return sums

    @cached_property
    def _counts(self) -> dict[str, np.ndarray]:
        """The sums that do not depend on the point."""
        problem, rows = self.problem, self.problem.rows
        counted, weights = rows.weights > 0, rows.weights * problem.pooled.weight
        precisions = np.where(counted & (self.weight_kind != "frequency"), weights, 1.0)
        sums = {
            ROWS: np.array([np.count_nonzero(counted[own]) for own in rows.node_rows]),
            SATURATED: rows.node_sums(problem.loss.saturated(rows.targets, precisions) / precisions),
        }
        if self.sizes[NULL]:
            sums[NULL] = problem.evaluate(problem.start).losses
        if self.sizes[CLUSTERS]:
            own = zip(rows.shards, rows.node_rows, strict=True)
            sums[CLUSTERS] = np.array(
                [self._members(shard, counted[at]).sum(axis=1).astype(bool).sum() for shard, at in own]
            )
        return sums

    def _row_meat(self, node: int, found: Evaluation) -> np.ndarray:
        """The sum of the outer products of a node's rows' gradients."""
        rows, at = self.problem.rows, self.problem.rows.node_rows[node]
        duals, lines = self._duals(node, found), np.arange(rows.width + rows.intercept)
        again = 1.0 if self.weight_kind == "frequency" else rows.weights[at] * self.problem.pooled.weight
        products, outputs = np.empty((len(self.compared),) * 2), duals.shape[1]
        for a in range(outputs):
            for b in range(a + 1):
                factors = again * duals[:, a] * duals[:, b]
                gram = hessians.gram(rows, node, factors, lines) - hessians.gram(rows, node, -factors, lines)
                products[a::outputs, b::outputs] = products[b::outputs, a::outputs] = gram
        return products

    def _cluster_meat(self, node: int, found: Evaluation) -> np.ndarray:
        """The sum of the outer products of its clusters' gradients."""
        rows, shard = self.problem.rows, self.problem.rows.shards[node]
        weights, (scale, centre) = rows.weights[rows.node_rows[node]], rows.scaling
        by_class = [self._members(shard, weights * duals) for duals in self._duals(node, found).T]
        products = np.zeros((len(self.compared),) * 2)
        for first in range(0, by_class[0].shape[0], CLUSTER_BLOCK):
            gradients = []
            for members in (each[first : first + CLUSTER_BLOCK] for each in by_class):
                totals = members.sum(axis=1)[:, None]
                gradients.append(
                    np.hstack([(members @ shard.X - totals * centre) * scale, totals][: 1 + rows.intercept])
                )
            block = np.stack(gradients, axis=2).reshape(-1, len(products))
            products += block.T @ block
        return products * self.problem.pooled.weight

    def _duals(self, node: int, found: Evaluation) -> np.ndarray:
        """With a column for each class that is compared."""
        rows = self.problem.rows
        return found.duals[rows.node_rows[node]].reshape(-1, rows.outputs)[:, int(rows.outputs > 1) :]

    @staticmethod
    def _members(shard: Shard, factors: np.ndarray) -> sparse.csr_array:
        """A line for each cluster, with the factors of its rows."""
        codes = np.zeros(0, np.intp) if shard.clusters is None else shard.clusters  # a node without rows has none
        return sparse.csr_array((1.0 * factors, (codes, np.arange(len(codes)))), (codes.max(initial=0) + 1, len(codes)))


def sum_counts(network: Network, shards: Sequence[Shard], settings: Settings) -> np.ndarray | None:
    """Least squares may be proven by its set-up, so the sums for its standard errors go ahead, with no broadcast."""
    if type(loss := settings.loss_function) is not Squared:
        return None
    weights = [shard.row_weights[shard.row_weights > 0] for shard in shards]
    precisions = [np.ones(0) if settings.weight_kind == "frequency" else own for own in weights]
    sums = [[len(own), loss.saturated(given, given).sum()] for own, given in zip(weights, precisions, strict=True)]
    return network.sum(np.array(sums), "inference")


def totals_from_setup(problem: LinearProblem, counts: np.ndarray, schema: Schema) -> np.ndarray:
    """On the coordinator: the totals of `Summands.at` for classical errors of least squares."""
    assert problem.expansion is not None
    null = [] if schema.has_offset and problem.rows.intercept else [problem.expansion.moved(problem.start).value]
    return np.array([counts[0], counts[1] / problem.pooled.weight, *null])
