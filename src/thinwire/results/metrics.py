"""How well a model predicts, from sums over each node's rows."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from thinwire._utils.errors import InputError, NodeError
from thinwire.compression.integers import pack_scale
from thinwire.data import Shard
from thinwire.network import Network, Revealed
from thinwire.problem import cox, many_points
from thinwire.problem.losses import Loss, Multinomial
from thinwire.problem.risk_sets import RiskSets
from thinwire.problem.rows import Keep, RowBlock
from thinwire.protocols.outliers import robust_moments
from thinwire.protocols.tracked import Precision, TrackedSum
from thinwire.results.model import Model
from thinwire.results.records import Metrics

PURPOSE = "metrics"
BINS = 256  # of the scores, for the area under the ROC curve
GRAIN = 2.0**-18  # a fold's counts in them are rounded to this share of its weight
RISING = ("r2", "accuracy", "balanced_accuracy", "auc", "concordance")  # higher is better


def offered(loss: Loss, guarded: bool = False) -> list[str]:
    """A bin or a class may hold a single row, so a `guarded` site, one with a threshold, does not count by them."""
    if loss.target_kind == "survival":
        return ["loss", "concordance"]
    if loss.target_kind != "class":
        return ["loss", "mse", "rmse", "mae", "r2"]
    by_class = [] if guarded else ["balanced_accuracy", *["auc"] * (not isinstance(loss, Multinomial))]
    return ["loss", "accuracy", *by_class, *["brier"] * loss.has_probabilities]


def check_metric(name: str, loss: Loss, min_rows: int = 1) -> None:
    if name not in offered(loss):
        raise InputError(f"the metric must be one of {', '.join(offered(loss))} for this model, not {name!r}")
    if name not in offered(loss, min_rows > 1):
        raise InputError(f"the {name} takes counts that may describe a single row, so it needs --min-batch 1 here")


class Scorer:
    """Scores models on the local rows. Rows count by their own weights, not by class weights."""

    def __init__(
        self,
        network: Network,
        shards: Sequence[Shard],
        model: Model,
        names: Sequence[str],
        trained: Sequence[Shard] = (),
    ) -> None:
        """`trained` are the same rows with the weights that the model was fitted to, if these were held out."""
        self._trained = trained
        self.network, self.names, self.classes = network, names, len(model.schema.classes or ())
        self.rows = rows = RowBlock(shards, True, 1 if model.coef.ndim == 1 else self.classes)
        self.labels = rows.targets.astype(np.intp) if self.classes else np.zeros(0, np.intp)
        if self.classes and rows.outputs == 1:
            rows.targets[:] = 2 * rows.targets - 1
        self.origin = robust_moments(network, rows, rows.targets, PURPOSE)[1] if "r2" in names else 0.0

    def pooled(self, model: Model) -> dict[str, float] | None:
        """On the coordinator. The sums ride on the next round; the area under the curve costs one of its own."""
        sums = self._sums(model)
        if "auc" not in sums:
            totals = self.network.sum(np.hstack(list(sums.values())), PURPOSE)
            return None if totals is None else self._metrics(totals, sums)
        counts = sums.pop("auc")
        precision = Precision.even(2 * BINS, pack_scale(self._weight * GRAIN / self.network.nodes**0.5)[1])
        tracked = TrackedSum.empty(self.network, 2 * BINS)
        both = tracked.update(self.network, counts, np.hstack(list(sums.values())), precision, PURPOSE)
        return None if both is None else self._metrics(np.append(both[1], both[0]), {**sums, "auc": counts})

    def pooled_each(self, models: Sequence[Model]) -> list[dict[str, float] | None]:
        """`pooled` for each. Their predictions take one pass, and are scored as the offsets of rows with no columns."""
        if self.rows.outputs > 1:
            return [self.pooled(model) for model in models]
        predictions = many_points.forward(
            self.rows, np.array([np.append(model.coef, model.intercept) for model in models])
        )
        (bare, kept), found = self._without_columns, []
        for model, z in zip(models, (z for group in predictions for z in group[kept].T), strict=False):
            for rows in (
                [rows for rows, _ in bare._survival_rows] if model.loss.target_kind == "survival" else [bare.rows]
            ):
                rows.offsets[:] = z
            found.append(bare.pooled(replace(model, coef=np.zeros(0), intercept=0.0)))
        return found

    @cached_property
    def _without_columns(self) -> "tuple[Scorer, np.ndarray]":
        """A scorer of the rows that count, and their places. Held-out survival times need the training rows too."""
        bare, rows = copy.copy(self), self.rows
        is_kept = (rows.weights > 0) | (rows.shards[0].time is not None)
        shards = [_bare(shard).take(is_kept[own]) for shard, own in zip(rows.shards, rows.node_rows, strict=True)]
        bare.rows, bare._trained = RowBlock(shards, True), [_bare(shard) for shard in self._trained]
        bare.rows.targets[:], bare.labels = rows.targets[is_kept], self.labels[is_kept] if self.classes else self.labels
        vars(bare).pop("_survival_rows", None)
        return bare, np.flatnonzero(is_kept)

    def by_node(self, model: Model) -> Metrics:
        """All processes learn the pooled metrics, and only the coordinator each node's, unless sums are masked."""
        sums, names, nodes = self._sums(model), self.network.engine.names, {}
        own = np.hstack(list(sums.values()))
        if self.network.is_masked:
            totals = self.network.sum(own, PURPOSE)
            found = None if totals is None else np.array(list(self._metrics(totals, sums).values()))
            return Metrics(dict(zip(sums, self.network.share(found, len(sums), PURPOSE).tolist(), strict=True)), {})

        def decide(reports: list[Any]) -> list[float]:
            lines = np.array(
                [_numbers(report, own.shape[1], name) for name, report in zip(names, reports, strict=True)]
            )
            for node, (name, line) in enumerate(zip(names, lines, strict=True)):
                if line[0] > 0:
                    nodes[f"{name} (node {node})" if name in nodes else name] = self._metrics(line, sums)
            return list(self._metrics(lines.sum(axis=0), sums).values())

        reports = [[int(value) if value.is_integer() else value for value in line] for line in own.tolist()]
        pooled = _numbers(self.network.agree(Revealed.METRICS, reports, decide, PURPOSE), 1 + len(self.names), names[0])
        return Metrics(dict(zip(["weight", *self.names], pooled.tolist(), strict=True)), nodes)

    def _sums(self, model: Model) -> dict[str, np.ndarray]:
        """For each kind of sum, a line per local node."""
        rows, loss = self.rows, model.loss
        if loss.target_kind == "survival":
            return self._survival_sums(np.append(model.coef, 0.0))
        found = rows.evaluate(loss, loss.parameters, np.append(model.coef.T, model.intercept), Keep.PREDICTIONS)
        scores = np.where(rows.weights > 0, found.predictions.T, 0.0).T

        def errors() -> np.ndarray:
            return rows.targets - loss.mean(scores)

        def hits() -> np.ndarray:
            return 1.0 * (self.labels == (scores.argmax(axis=1) if scores.ndim > 1 else scores > 0))

        def summed(*columns: np.ndarray) -> np.ndarray:
            return np.column_stack([rows.node_sums(column) for column in columns])

        def brier() -> np.ndarray:
            misses = model.probabilities(scores) - (self.labels[:, None] == np.arange(self.classes))
            return misses**2 / (2 if self.classes == 2 else 1)

        kinds = {
            "weight": lambda: summed(np.ones(len(scores))),
            "loss": lambda: found.losses[:, None],
            "mse": lambda: summed(errors() ** 2),
            "rmse": lambda: summed(errors() ** 2),
            "mae": lambda: summed(np.abs(errors())),
            "r2": lambda: summed(errors() ** 2, rows.targets - self.origin, (rows.targets - self.origin) ** 2),
            "accuracy": lambda: summed(hits()),
            "balanced_accuracy": lambda: self._counts(hits().astype(np.intp), 2),
            "auc": lambda: self._counts(self._bins(scores), BINS),
            "brier": lambda: summed(brier()),
        }
        with np.errstate(over="ignore"):
            return {name: kinds[name]() for name in ("weight", *self.names)}

    @cached_property
    def _survival_rows(self) -> list[tuple[RowBlock, list[RiskSets]]]:
        """The rows to score; and if they were held out, those together with the training rows, and the latter alone."""
        blocks = [self.rows]
        if self._trained and "loss" in self.names:
            blocks += [RowBlock(self._trained, True), RowBlock(self._trained, True)]
            blocks[1].weights += self.rows.weights
        return [(rows, cox.risk_sets(rows)) for rows in blocks]

    def _survival_sums(self, point: np.ndarray) -> dict[str, np.ndarray]:
        """Held-out rows make small risk sets by themselves. So their loss is what they add to the training rows' loss,
        as Verweij and van Houwelingen proposed."""
        (rows, sets), *trained = self._survival_rows
        others = [cox.likelihoods(*each, point) for each in trained]
        own = cox.likelihoods(rows, sets, point) if "concordance" in self.names or not others else []
        sums = {"weight": self.rows.node_sums(np.ones(self.rows.starts[-1]))[:, None]}
        if "loss" in self.names:
            added = [both.loss - trained.loss for both, trained in zip(*others, strict=True)] if others else None
            sums["loss"] = np.array(added or [each.loss for each in own])[:, None]
        if "concordance" in self.names:
            sums["concordance"] = np.array([each.pairs() for each in own])
        return sums

    def _metrics(self, line: np.ndarray, layout: dict[str, np.ndarray]) -> dict[str, float]:
        """From one line of sums. A metric that the rows do not define, such as the AUC of one class, is NaN."""
        parts = np.split(line, np.cumsum([sums.shape[1] for sums in layout.values()])[:-1])
        found = {"weight": float(line[0])}
        with np.errstate(all="ignore"):
            for name, sums in zip(list(layout)[1:], parts[1:], strict=True):
                found[name] = float(_FORMULAS.get(name, lambda means: means[0])(sums / line[0]))
        return found

    def _bins(self, scores: np.ndarray) -> np.ndarray:
        """Narrow near the mean score and ever wider in the tails. Outliers have no say in where they lie."""
        self._weight, mean, deviation, _ = robust_moments(self.network, self.rows, scores, PURPOSE)
        standard = ((scores - mean) / max(deviation, 1e-7 * abs(mean), 1e-100)).clip(-1e100, 1e100)
        return ((standard / (1 + np.abs(standard)) + 1) * (BINS / 2) + 0.5).astype(np.intp).clip(0, BINS - 1)

    def _counts(self, bins: np.ndarray, count: int) -> np.ndarray:
        """Each node's weight in each class and bin."""
        rows, cells = self.rows, self.labels * count + bins
        return np.array(
            [np.bincount(cells[at], rows.weights[at], self.classes * count) for at in rows.node_rows], float
        )


def _r2(means: np.ndarray) -> float:
    error, mean, square = means
    return 1 - error / (square - mean**2) if square - mean**2 > 1e-14 * square else np.nan


def _balanced_accuracy(shares: np.ndarray) -> float:
    totals = shares[::2] + shares[1::2]
    return shares[1::2][totals > 0] @ (1 / totals[totals > 0]) / np.count_nonzero(totals)


def _auc(shares: np.ndarray) -> float:
    """Pairs within one bin count as ties."""
    negative, positive = shares.reshape(2, BINS)
    return positive @ (negative.cumsum() - negative / 2) / (positive.sum() * negative.sum())


_FORMULAS = {
    "concordance": lambda pairs: pairs[0] / pairs[1],
    "rmse": lambda means: means[0] ** 0.5,
    "r2": _r2,
    "balanced_accuracy": _balanced_accuracy,
    "auc": _auc,
}


def _bare(shard: Shard) -> Shard:
    return replace(shard, X=np.zeros((len(shard.y), 0)))


def _numbers(report: Any, count: int, sender: str) -> np.ndarray:
    if isinstance(report, list) and len(report) == count and all(isinstance(item, int | float) for item in report):
        try:
            return np.array(report, np.float64)
        except OverflowError:
            pass
    raise NodeError(f"{sender} sent malformed metrics")
