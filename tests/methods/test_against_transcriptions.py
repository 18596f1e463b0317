"""Every method takes the same steps as its update rule written out in NumPy."""

import numpy as np
import pytest
import transcriptions as plain
from stepping import make_run, make_shards, states

from thinwire.compression import RandK, TopK
from thinwire.methods import DSADMM, ECLK, EControlDA, baselines
from thinwire.streams import COMPRESSION, ROWS, node_keys, shared_coin, uniforms

NODES, HEIGHT, SIZE, L1, L2, STEPS = 5, 12, 8, 0.03, 0.02, 60
TOP, RAND, TOP_PLAIN = TopK(2, 64), RandK(2, 64), plain.top(2)
RING = plain.metropolis(np.roll(np.eye(NODES), 1, 0) + np.roll(np.eye(NODES), -1, 0))
KATYUSHA = {"batch": 1, "smoothness": 9.0, "p": 0.3, "guard": False}


def draw(t):
    return (uniforms(node_keys(0, ROWS, t, 0, NODES), 1)[:, 0] * HEIGHT).astype(int)


def coin(t):
    return shared_coin(0, t)


def unbiased(v, t):
    keys = node_keys(0, COMPRESSION, t, 0, NODES)
    return SIZE / 2 * v * RAND.decode(RAND.encode(np.ones_like(v), keys), SIZE, keys)


ON_A_STAR = [
    (EControlDA(TOP, gamma=9, eta=0.1, initial_step=False), "x", plain.econtrol, (TOP_PLAIN, 9, 0.1, L1, L2)),
    (baselines.EControl(TOP, gamma=9, eta=0.1), "x", plain.econtrol, (TOP_PLAIN, 9, 0.1, L1, L2, False)),
    (baselines.EF21(TOP, gamma=9), "x", plain.econtrol, (TOP_PLAIN, 9, 0, L1, L2, False)),
    (baselines.EFSGD(TOP, gamma=9), "x", plain.ef_sgd, (TOP_PLAIN, 1 / 9, L1, L2)),
    (baselines.DIANA(RAND, gamma=9), "x", plain.diana, (unbiased, 3, 1 / 9, L1, L2)),
    (ECLK(TOP, theta1=0.2, **KATYUSHA), "z", plain.eclk, (TOP_PLAIN, draw, coin, 9, 0.2, 1 / 3, 0.3, L1, L2)),
    (
        baselines.LKatyusha(theta1=0.2, **KATYUSHA),
        "z",
        plain.eclk,
        (lambda v, t: v, draw, coin, 9, 0.2, 1 / 3, 0.3, L1, L2),
    ),
    (baselines.ECLSVRG(TOP, **KATYUSHA), "x", plain.ec_lsvrg, (TOP_PLAIN, draw, coin, 1 / 9, 0.3, L1, L2)),
]
ON_A_GRAPH = [
    (DSADMM(beta=0.3), "v", plain.ds_admm, (RING, 0.3, L1)),
    (baselines.DProxADMM(beta=0.3), "v", plain.dprox_admm, (RING, 0.3, L1)),
    (baselines.PGExtra(step_size=0.5), "v", plain.pg_extra, (RING, 0.5, L1)),
    (baselines.NIDS(step_size=0.5), "v", plain.nids, (RING, 0.5, L1)),
    (baselines.ProxMudag(step_size=0.5, mixes=3, momentum=0.6), "v", plain.prox_mudag, (RING, 0.5, L1, 3, 0.6)),
]


@pytest.mark.parametrize("case", ON_A_STAR + ON_A_GRAPH, ids=lambda case: case[0].name)
def test_same_iterates(case):
    method, part, transcription, arguments = case
    loss, l2 = ("logistic", L2) if method.network_kind == "star" else ("squared", 0.0)
    shards = make_shards(loss, NODES, HEIGHT, SIZE)
    seen = list(states(make_run(shards, method, loss=loss, l1=L1, l2=l2, topology="ring"), method, STEPS))[1:]
    for state, expected in zip(seen, transcription(plain.Rows(shards, loss), *arguments), strict=False):
        np.testing.assert_allclose(getattr(state, part), expected, rtol=0, atol=1e-11)
    assert np.abs(expected).max() > 0.1


def test_fista_meets_its_bound():
    shards, method = make_shards(width=30), baselines.FISTA(restarts=False, precondition=False)
    run = make_run(shards, method, l1=L1)
    seen = list(states(run, method, 1500))
    values = np.array([run.problem.evaluate(s.x)[0].sum() + run.problem.penalty.value(s.x) for s in seen])
    k = np.arange(1, 200)
    assert (values[k] - values.min() <= 2 * np.sum(seen[-1].x ** 2) / (seen[0].h * (k + 1) ** 2)).all()
