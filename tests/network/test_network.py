import networkx as nx
import numpy as np
import pytest
from oracle import Reference, make_rows

import thinwire
from thinwire.network import LocalEngine, Network, Revealed, make_topology

GRAPHS = ["ring", "grid", "star", "complete", "exponential", "random:0.4"]


@pytest.mark.parametrize("nodes", [1, 2, 7, 12])
@pytest.mark.parametrize("name", GRAPHS)
def test_metropolis_weights(name, nodes):
    topology = make_topology(name, nodes)
    graph, W = nx.Graph(topology.edges.tolist()), topology.weights.toarray()
    graph.add_nodes_from(range(nodes))
    assert nx.is_connected(graph)
    np.testing.assert_allclose(W.sum(axis=1), 1)
    for i, j in zip(*np.triu_indices(nodes, 1), strict=True):
        assert W[i, j] == W[j, i] == graph.has_edge(i, j) / (1 + max(graph.degree[i], graph.degree[j]))


def test_named_graphs_are_the_usual_ones():
    usual = {
        "ring": nx.cycle_graph(9),
        "grid": nx.grid_2d_graph(3, 3),
        "star": nx.star_graph(8),
        "complete": nx.complete_graph(9),
    }
    for name, graph in usual.items():
        np.testing.assert_array_equal(make_topology(name, 9).edges, make_topology(graph, 9).edges)
    assert make_topology("ring", 30).spectral_gap == pytest.approx(2 / 3 * (1 - np.cos(2 * np.pi / 30)))


@pytest.mark.parametrize(
    "text", ["0 1\n1 2\n", "\ufeffsource,target\r\n0,1\r\n\r\n2,1\r\n1,0", "# a path\n0\t1 {}\n1;2 # last\n"]
)
def test_edge_lists(tmp_path, text):
    (tmp_path / "edges").write_text(text)
    assert make_topology(str(tmp_path / "edges"), 3).edges.tolist() == [[0, 1], [1, 2]]


def test_bad_graphs(tmp_path):
    (tmp_path / "edges").write_text("0 1\n1 7\n")
    for spec, message in [
        (nx.Graph([(0, 1), (2, 3)]), "disconnected"),
        ("random:0.001", "disconnected"),
        ("random:2", "probability"),
        (nx.path_graph(3), "3 nodes"),
        (nx.DiGraph([(0, 1)]), "undirected"),
        ("torus", "unknown topology"),
        (tmp_path / "edges", "line 2"),
    ]:
        with pytest.raises(thinwire.InputError, match=message):
            make_topology(spec, 4)


def test_the_ledger_of_a_star():
    network = Network(LocalEngine(3))
    network.reveal_rows(Revealed.COMPRESSED, np.zeros((3, 5), np.uint8), "a")
    network.reveal(Revealed.MOMENTS, lambda node, _: bytes(10 * node), "b")
    network.broadcast(b"xy", "a")
    ledger = network.ledger
    assert (ledger.rounds, ledger.bytes_per_link, ledger.bytes_by_purpose) == (1, 27, {"a": 14, "b": 30})


def test_a_sum_over_a_graph_costs_a_round_per_hop():
    network = Network(LocalEngine(6), make_topology("ring", 6))
    assert network.all_sum(np.arange(12.0).reshape(6, 2), "sum").tolist() == [30, 36]
    assert network.ledger.rounds == 6
    assert sorted(network.ledger.spent["sum"]) == [0, 32, 32, 32, 32, 32]
    assert network.agree(Revealed.COLUMNS, list("abcdef"), "".join) == "abcdef"


@pytest.mark.parametrize("name", GRAPHS)
def test_auto_on_a_graph_uses_a_spanning_tree(name):
    X, y = make_rows("logistic")
    ledgers = []
    result = thinwire.fit(
        [(X, y)],
        nodes=11,
        topology=name,
        loss="logistic",
        l1=0.01,
        callback=lambda run, _: ledgers.append(run.network.ledger),
    )
    Reference(X, y, "logistic", l1=0.01).check(result)
    assert np.count_nonzero(sum(ledgers[0].spent.values())) == 10
    assert result.bytes_total == sum(result.bytes_by_purpose.values())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"loss": "hinge", "method": "eclk"}, "bounded curvature.*auto.*ds-admm"),
        ({"method": "econtrol-da", "topology": "ring"}, "coordinator.*auto.*ds-admm"),
        ({"compressor": "topk:1"}, "no compressor.*eclk"),
    ],
)
def test_bad_pairings_name_the_methods_that_work(settings, message):
    with pytest.raises(thinwire.InputError, match=message):
        thinwire.fit([make_rows("hinge")], l2=0.1, **settings)
