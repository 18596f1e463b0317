import io

import pytest

torch = pytest.importorskip("torch")

from hypothesis import given  # noqa: E402
from hypothesis import strategies as st  # noqa: E402

from thinwire._utils.errors import InputError  # noqa: E402
from thinwire.torch import DualAveraging  # noqa: E402


def descend(optimizer, loss, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        optimizer.step(lambda: loss().backward())


@pytest.mark.parametrize(
    "penalty",
    [
        {"l1": 0.2},
        {"l1": 0.1, "l2": 0.5},
        {"group_lasso": 0.45, "group_dim": 0},
        {"group_lasso": 0.4, "group_dim": -1, "l1": 0.05, "bounds": (0, None)},
        {"l1": 0.1, "bounds": (-0.1, 0.05)},
    ],
    ids=str,
)
def test_reaches_cvxpys_optimum_with_exact_zeros(penalty):
    cp = pytest.importorskip("cvxpy")
    torch.manual_seed(0)
    inputs, targets = torch.randn(30, 6).double(), torch.randn(30, 4).double()
    targets[:, :2] += inputs[:, :2]
    weights = torch.nn.Parameter(torch.randn(6, 4).double())
    descend(DualAveraging([weights], 0.3, **penalty), lambda: (inputs @ weights - targets).square().sum() / 60, 400)

    w = cp.Variable((6, 4))
    objective = cp.sum_squares(inputs.numpy() @ w - targets.numpy()) / 60 + penalty.get("l1", 0) * cp.sum(cp.abs(w))
    objective += penalty.get("l2", 0) / 2 * cp.sum_squares(w)
    objective += penalty.get("group_lasso", 0) * cp.sum(cp.norm(w, axis=1 - penalty.get("group_dim", 0) % 2))
    low, high = penalty.get("bounds", (-100, None))
    cp.Problem(cp.Minimize(objective), [w >= low, w <= (high or 100)]).solve(solver="CLARABEL")
    expected = torch.tensor(w.value)
    tolerance = 3e-3 if "group_lasso" in penalty else 1e-5  # a curved penalty converges like 1 / steps
    torch.testing.assert_close(weights.data, expected, atol=tolerance, rtol=0)
    assert torch.equal(weights == 0, expected.abs() < 1e-5) and 0 < (weights == 0).sum() < 24


@given(st.floats(0.01, 0.5), st.floats(0, 1), st.floats(0.5, 1))
def test_is_sgd_without_a_penalty_under_any_schedule(lr, l2, decay):
    ours, theirs = (torch.nn.Parameter(torch.linspace(-1, 2, 5).double()) for _ in range(2))
    for w, optimizer in (
        (ours, DualAveraging([ours], lr, l2=l2)),
        (theirs, torch.optim.SGD([theirs], lr, weight_decay=l2)),
    ):
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, decay)
        for _ in range(5):
            descend(optimizer, lambda w=w: w.sin().sum(), 1)
            schedule.step()
    torch.testing.assert_close(ours, theirs)


def test_a_schedule_sets_the_weights_of_the_numpy_core():
    from thinwire import DualAverage, ElasticNetPenalty

    torch.manual_seed(0)
    w = torch.nn.Parameter(torch.randn(9).double())
    core, optimizer = DualAverage.at(w.detach().numpy()), DualAveraging([w], 0.25, l1=0.5)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda t: 1 / (1 + t))
    for t in range(8):
        w.grad = torch.randn_like(w)
        optimizer.step()
        schedule.step()
        expected = core.step(w.grad.numpy(), ElasticNetPenalty(l1=0.5), gamma=4.0, weight=1 / (1 + t))
        torch.testing.assert_close(w.data, torch.tensor(expected))


def test_groups_have_their_own_penalties_and_no_gradient_means_no_step():
    penalised, free, unused = (torch.nn.Parameter(torch.ones(3)) for _ in range(3))
    optimizer = DualAveraging([{"params": [penalised, unused], "l1": 3.0}, {"params": [free]}], lr=0.5)
    descend(optimizer, lambda: ((penalised - 2).square() + (free - 2).square()).sum() / 2, 50)
    assert (penalised.tolist(), free.tolist(), unused.tolist()) == ([0] * 3, [2] * 3, [1] * 3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_continues_exactly_from_a_state_dict(dtype):
    w = torch.nn.Parameter(torch.linspace(-1, 1, 50, dtype=dtype))
    optimizer, file = DualAveraging([w], 0.01, l1=0.3), io.BytesIO()
    descend(optimizer, lambda: w.sin().sum(), 7)
    torch.save((w, optimizer.state_dict()), file)
    descend(optimizer, lambda: w.sin().sum(), 7)

    resumed, saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    second = DualAveraging([resumed])
    second.load_state_dict(saved)
    descend(second, lambda: resumed.sin().sum(), 7)
    assert torch.equal(resumed, w) and torch.equal(second.state[resumed]["dual"], optimizer.state[w]["dual"])


@pytest.mark.parametrize(
    ("group", "cause"),
    [
        ({"lr": -1}, "lr"),
        ({"l1": float("nan")}, "l1"),
        ({"bounds": (1, 0)}, "no value"),
        ({"bounds": 1.0}, "pair"),
        ({"bounds": (-1, 1), "group_lasso": 0.1}, "sign"),
        ({"group_lasso": 0.1, "group_dim": 1}, r"shape \(3,\)"),
        ({"weight_decay": 0.1}, "l2"),
    ],
)
def test_bad_settings_name_their_cause(group, cause):
    with pytest.raises(InputError, match=cause):
        DualAveraging([{"params": [torch.nn.Parameter(torch.ones(3))], **group}])
