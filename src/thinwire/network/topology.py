"""Graphs between nodes: building them, their mixing weights and their spanning tree."""

import math
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from thinwire._utils.errors import InputError

NAMES = "ring, grid, star, complete, exponential, random:P"
COMMENT = re.compile(r"#(?!N/A|[A-Z/0]+[!?]).*")  # but not a spreadsheet's #N/A or #REF!
DENSE_SPECTRUM_LIMIT = 2000


@dataclass(frozen=True)
class Topology:
    """A connected, undirected graph. Each row of `edges` is a link."""

    nodes: int
    edges: np.ndarray

    @cached_property
    def link_numbers(self) -> sparse.csr_array:
        """Entry (i, j) is one more than the number of the link between i and j."""
        return self._symmetric(np.arange(1, len(self.edges) + 1))

    @cached_property
    def weights(self) -> sparse.csr_array:
        """Metropolis weights: 1 / (1 + the larger degree) on an edge; the diagonal fills each row to 1."""
        degrees = np.bincount(self.edges.ravel(), minlength=self.nodes)
        between = self._symmetric(1 / (1 + degrees[self.edges].max(axis=1, initial=0)))
        return sparse.csr_array(between + sparse.diags_array(1 - between.sum(axis=1)))

    @cached_property
    def eigenvalues(self) -> tuple[float, float]:
        """The smallest and the second largest eigenvalue of the weights."""
        if self.nodes == 1:
            return 0.0, 0.0
        if self.nodes <= DENSE_SPECTRUM_LIMIT:
            values = np.linalg.eigvalsh(self.weights.toarray())
        else:
            from scipy.sparse.linalg import eigsh

            values = eigsh(self.weights, 3, which="BE", v0=np.cos(np.arange(self.nodes)), ncv=100, tol=1e-9)[0]
        return float(values[0]), float(values[-2])

    @property
    def spectral_gap(self) -> float:
        return 1 - self.eigenvalues[1]

    @cached_property
    def parents(self) -> np.ndarray:
        """A shallowest spanning tree from node 0; negative at the root and at nodes that it does not reach."""
        from scipy.sparse.csgraph import breadth_first_order

        return breadth_first_order(self.link_numbers, 0)[1]

    def _symmetric(self, values: np.ndarray) -> sparse.csr_array:
        upper = sparse.coo_array((values, tuple(self.edges.T)), (self.nodes, self.nodes))
        return sparse.csr_array(upper + upper.T)


def make_topology(spec: Any, nodes: int, seed: int = 0) -> Topology:
    """Build a graph from a name, the path of an edge list, or a NetworkX graph."""
    if isinstance(spec, str | Path):
        pairs = _named_pairs(str(spec), nodes, seed)
        if pairs is None:
            pairs = _file_pairs(Path(spec), nodes)
    else:
        pairs = _graph_pairs(spec, nodes)
    edges = np.unique(np.sort(np.array(pairs, np.int32).reshape(-1, 2), axis=1), axis=0)
    topology = Topology(nodes, edges[edges[:, 0] != edges[:, 1]])
    unreached = np.flatnonzero(topology.parents[1:] < 0) + 1
    if unreached.size:
        raise InputError(f"the topology is disconnected: no path joins node 0 to node {unreached[0]}")
    return topology


def _named_pairs(spec: str, nodes: int, seed: int) -> Any:
    name, _, argument = spec.lower().partition(":")
    everyone = range(nodes)
    match name:
        case "ring":
            return [(i, (i + 1) % nodes) for i in everyone]
        case "star":
            return [(0, i) for i in everyone]
        case "complete":
            return np.transpose(np.triu_indices(nodes, 1))
        case "exponential":
            return [(i, (i + 2**hop) % nodes) for i in everyone for hop in range((nodes - 1).bit_length())]
        case "grid":
            width = math.isqrt(nodes - 1) + 1
            return [(i - 1, i) for i in everyone if i % width] + [(i - width, i) for i in range(width, nodes)]
        case "random":
            return _random_pairs(argument or "0.5", nodes, seed)
    return None


def _random_pairs(argument: str, nodes: int, seed: int) -> np.ndarray:
    """An Erdos-Renyi graph, drawn again a few times if it is disconnected."""
    try:
        probability = float(argument)
    except ValueError:
        probability = math.nan
    if not 0 < probability <= 1:
        raise InputError(f"random:P needs an edge probability in (0, 1], not {argument!r}")
    generator, candidates = np.random.default_rng(seed), _named_pairs("complete", nodes, seed)
    for _ in range(20):
        pairs = candidates[generator.random(len(candidates)) < probability]
        if (Topology(nodes, pairs).parents[1:] >= 0).all():
            break
    return pairs


def _file_pairs(path: Path, nodes: int) -> list[tuple[int, int]]:
    if not path.is_file():
        raise InputError(f"unknown topology {str(path)!r}: use {NAMES}, or an edge-list file")
    pairs: list[tuple[int, int]] = []
    for number, line in enumerate(path.read_text("utf-8-sig", "replace").splitlines(), 1):
        cells = re.findall(r'[^\s,;"]+', COMMENT.sub("", line).removesuffix("{}"))
        words = [cell.removesuffix(".0") for cell in cells]
        if not words or not (pairs or any(word[-1].isdecimal() for word in words)):  # empty, or a header
            continue
        if len(words) != 2 or not all(word.isdecimal() and int(word) < nodes for word in words):
            raise InputError(f"{path}, line {number}: an edge is two node numbers from 0 to {nodes - 1}")
        pairs.append((int(words[0]), int(words[1])))
    if not pairs and nodes > 1:
        raise InputError(f"{path}: this file has no edges")
    return pairs


def _graph_pairs(graph: Any, nodes: int) -> list[tuple[int, int]]:
    """Nodes labelled 0 to n - 1 keep their numbers; other labels are numbered in the graph's order."""
    if not hasattr(graph, "is_directed") or graph.is_directed():
        raise InputError(f"a topology is one of {NAMES}, an edge-list file, or an undirected NetworkX graph")
    if len(graph) != nodes:
        raise InputError(f"the graph has {len(graph)} nodes, but the data has {nodes}")
    labels = range(nodes) if set(graph) == set(range(nodes)) else graph
    number = {label: position for position, label in enumerate(labels)}
    return [(number[a], number[b]) for a, b in graph.edges()]
