"""CompressedUpdates, with ranks as threads. `test_torch_ddp.py` shows that processes give the same bits."""

import copy
import io
from functools import cache, partial
from unittest import mock

import pytest

torch = pytest.importorskip("torch")

import numpy as np  # noqa: E402
import torch.distributed as dist  # noqa: E402
from hypothesis import given  # noqa: E402
from hypothesis import strategies as st  # noqa: E402
from thread_ranks import ThreadRanks  # noqa: E402
from torch import nn  # noqa: E402
from torch.testing import assert_close  # noqa: E402

from thinwire import InputError  # noqa: E402
from thinwire.torch import CompressedUpdates, rounds  # noqa: E402
from thinwire.torch.signs import SignCodec  # noqa: E402
from thinwire.torch.signs_cpu import CpuSignCodec  # noqa: E402

CPU = torch.device("cpu")
assert_same = partial(assert_close, rtol=0, atol=0)
ranks_of = cache(partial(ThreadRanks, patience=40))
PLAIN = {"correct_drift": False, "scale_rate": False}


def network(seed=0, norm=False, width=40):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(10, width), nn.BatchNorm1d(width) if norm else nn.Tanh(), nn.Linear(width, 3))


def loss_at(model, step, rank):
    x = torch.randn(16, 10, generator=torch.Generator().manual_seed(100 * step + rank)) + rank / 4
    return (model(x.to(model[0].weight.dtype)).float() - x[:, :3].sin()).square().mean()


def adamw(model, group, **options):
    return CompressedUpdates(torch.optim.AdamW(model.parameters(), 0.01), process_group=group, model=model, **options)


def train(model, optimizer, rank, steps, scheduler=None):
    for step in steps:
        optimizer.zero_grad()
        loss_at(model, step, rank).backward()
        optimizer.step()
        if scheduler:
            scheduler.step()


def on_ranks(count, work, make=network):
    """`work(model, group, rank)` on every rank. Returns the models and the results."""
    models, ranks = [make() for _ in range(count)], ranks_of(count)
    return models, ranks.each(work, models, ranks.groups, range(count))


def trained(steps, **options):
    def work(model, group, rank):
        optimizer = adamw(model, group, **options)
        train(model, optimizer, rank, range(steps))
        optimizer.synchronize()
        return optimizer

    return work


def flat(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def assert_one_model(models):
    for model in models[1:]:
        assert_same(model.state_dict(), models[0].state_dict())


@given(st.lists(st.integers(0, 400), min_size=1, max_size=4).filter(sum), st.integers(0, 1000))
def test_signs_carry_each_blocks_mean_magnitude(sizes, seed):
    values = torch.randn(sum(sizes), generator=torch.Generator().manual_seed(seed)) * 10.0 ** (seed % 41 - 20)
    values = values.round() if seed % 5 == 0 else values
    blocks = [block for piece in values.split(sizes) for block in piece.split(128) if len(block)]
    expected = torch.cat([torch.where(block < 0, -1, 1) * block.abs().mean() for block in blocks])
    for writer, reader in (SignCodec, CpuSignCodec), (CpuSignCodec, SignCodec):
        left, received, message = values.clone(), 0 * values, torch.empty(18 * len(blocks), dtype=torch.uint8)
        writer(sizes, CPU).compress(left, message)
        reader(sizes, CPU).add(message, 1.0, received)
        assert_close(received, expected, rtol=2**-8 + 1e-6, atol=0)
        assert_same(left, values - received)


@pytest.mark.parametrize("kind", [SignCodec, CpuSignCodec])
@pytest.mark.parametrize("fault", [torch.nan, -torch.inf])
def test_signs_hide_no_fault(kind, fault):
    codec, values, received = kind([200], CPU), torch.ones(200), torch.zeros(200)
    values[130], message = fault, torch.empty(codec.message_bytes, dtype=torch.uint8)
    codec.compress(values, message)
    codec.add(message, 1.0, received)
    assert received.isfinite().tolist() == [True] * 128 + [False] * 72


def test_one_rank_is_the_plain_optimizer():
    (model,), _ = on_ranks(1, trained(9))
    train(twin := network(), torch.optim.AdamW(twin.parameters(), 0.01), 0, range(9))
    assert_same(flat(model), flat(twin))


@pytest.mark.parametrize("count", [2, 5])
def test_uncompressed_sgd_with_one_local_step_is_data_parallel_sgd(count):
    """The drift corrections are on, and must cancel."""

    def work(model, group, rank):
        inner = torch.optim.SGD(model.parameters(), 0.05, momentum=0.5)
        train(model, CompressedUpdates(inner, 1, "none", process_group=group, model=model), rank, range(10))

    models, twin = on_ranks(count, work)[0], network()
    optimizer = torch.optim.SGD(twin.parameters(), 0.05, momentum=0.5)
    for step in range(10):
        optimizer.zero_grad()
        (sum(loss_at(twin, step, rank) for rank in range(count)) / count).backward()
        optimizer.step()
    assert_close(flat(models[0]), flat(twin), rtol=0, atol=3e-4)  # the corrections are rounded to bfloat16


@pytest.mark.parametrize("compressor", ["sign", "block:8:4", "topk:0.1", "topk:2:16"])
@pytest.mark.parametrize("count", [2, 7])
def test_what_was_applied_and_what_is_owed_add_up_to_the_local_changes(compressor, count):
    def work(model, group, rank):
        start, changes = flat(model), torch.zeros_like(flat(model))
        inner = torch.optim.SGD(model.parameters(), 0.1)
        optimizer = CompressedUpdates(inner, 2, compressor, process_group=group, model=model, **PLAIN)
        for step in range(6):
            train(model, optimizer, rank, [step])
            changes -= 0.1 * torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
        return changes - optimizer._rounds.errors - (flat(model) - start)

    with mock.patch.multiple(rounds, ERROR_KEPT=1.0, CPU_CHUNK=100):
        models, unexplained = on_ranks(count, work)
    assert_one_model(models)
    assert (sum(unexplained) / count).abs().max() < 0.01 * (flat(models[0]) - flat(network())).abs().max()


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.RMSprop, partial(torch.optim.SGD, momentum=0.5)])
def test_unlike_ranks_reach_the_pooled_least_squares_only_with_the_correction(kind):
    random = np.random.default_rng(0)
    rows = [random.normal(size=(60, 20)) * scale for scale in (0.5, 1, 2)]
    targets = [own @ random.normal(size=20) for own in rows]
    expected = np.linalg.lstsq(np.concatenate(rows), np.concatenate(targets))[0]

    def work(model, group, rank, correct):
        inner = kind(model.parameters(), 0.03, weight_decay=0)
        optimizer = CompressedUpdates(inner, process_group=group, model=model, correct_drift=correct)
        scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, 400)
        x, y = (torch.tensor(part[rank], dtype=torch.float32) for part in (rows, targets))
        for _ in range(400):
            model.weight.grad = (x.T @ (x @ model.weight.detach()[0] - y) / 60)[None]
            optimizer.step()
            scheduler.step()

    def distance(correct):
        torch.manual_seed(0)
        model = on_ranks(3, partial(work, correct=correct), lambda: nn.Linear(20, 1, bias=False))[0][0]
        return np.linalg.norm(flat(model).numpy() - expected) / np.linalg.norm(expected)

    assert distance(True) < min(0.05, distance(False) / 3)


def test_the_rate_grows_only_for_noise_and_stays_as_the_user_set_it():
    def work(model, group, rank, same_data):
        optimizer = adamw(model, group, compressor="none", correct_drift=False)
        noise = torch.Generator().manual_seed(0 if same_data else rank)
        for _ in range(12):
            for parameter in model.parameters():
                parameter.grad = torch.randn(parameter.shape, generator=noise)
            optimizer.step()
        assert (optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["weight_decay"]) == (0.01, 0.01)
        return optimizer.rate_factor

    assert on_ranks(4, partial(work, same_data=True))[1] == pytest.approx([1] * 4)
    assert on_ranks(4, partial(work, same_data=False))[1] == pytest.approx([2] * 4, rel=0.1)


@pytest.mark.parametrize("count", [2, 8, 16])
def test_traffic_does_not_grow_with_the_ranks_and_memory_is_eight_bytes(count):
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as swap:
        models, optimizers = on_ranks(count, trained(4), partial(network, width=8192))
    sent, size = np.zeros(count), len(flat(models[0]))
    for call in swap.call_args_list:
        lengths, rank = call.args[3], call.args[4].rank()
        sent[rank] += sum(lengths) - lengths[rank]
    assert sent.mean() == pytest.approx(2 * (count - 1) / count * optimizers[0].bytes_sent)
    assert sent.max() / 2 < 2 * (count - 1) / count * 4 * (4 * size) / 110  # two rounds, against four gradients each
    held = optimizers[0]._rounds
    assert sum(part.nbytes for part in [*held.anchors, held.errors, held.corrections]) == 8 * size


@pytest.mark.parametrize("batches", [(3, 5, 0), (8, 4, 13), (0, 0, 0)])
def test_uneven_epochs_buffers_and_frozen_layers_end_in_one_model(batches):
    """The model is not named, and each rank starts from its own random weights."""
    seeds = iter(range(3))

    def work(model, group, rank):
        model[0].requires_grad_(False)
        optimizer = CompressedUpdates(torch.optim.AdamW(model[2].parameters(), 0.01), process_group=group)
        for _ in range(2):
            train(model, optimizer, rank, range(batches[rank]))
            own = model[1].running_mean.clone()
            optimizer.synchronize()
        before = copy.deepcopy(model.state_dict())
        optimizer.synchronize()
        assert_same(model.state_dict(), before)
        return own

    models, means = on_ranks(3, work, lambda: network(next(seeds), norm=True))
    assert_one_model(models)
    assert_same(models[0][0].weight, network(0)[0].weight)
    assert_close(models[0][1].running_mean, sum(means) / 3)
    assert torch.equal(models[0][2].weight, network(0)[2].weight) == (not any(batches))


def test_layers_may_be_thawed_added_or_unused():
    def work(model, group, rank):
        model[0].requires_grad_(False)
        model.register_parameter("spare", nn.Parameter(torch.ones(5)))
        optimizer = CompressedUpdates(torch.optim.AdamW([*model[0].parameters(), model.spare]), process_group=group)
        train(model, optimizer, rank, range(2))
        optimizer.add_param_group({"params": model[2].parameters()})
        train(model, optimizer, rank, range(3))
        model[0].requires_grad_(True)
        train(model, optimizer, rank, range(9))
        optimizer.synchronize()

    models = on_ranks(2, work)[0]
    assert_one_model(models)
    assert_same(models[0].spare, torch.ones(5))
    assert all((models[0][at].weight != network()[at].weight).all() for at in (0, 2))


def test_a_frozen_layer_that_keeps_its_gradient_stays_equal():
    def work(model, group, rank):
        optimizer = trained(5)(model, group, rank)
        model[0].requires_grad_(False)
        optimizer.zero_grad(set_to_none=False)
        optimizer.step()  # each rank's own momentum still moves the layer
        optimizer.synchronize()

    assert_one_model(on_ranks(2, work)[0])


def test_weights_loaded_after_synchronize_are_kept():
    other = network(5)

    def work(model, group, rank):
        optimizer = trained(5)(model, group, rank)
        if rank == 0:
            model.load_state_dict(other.state_dict())
        train(model, optimizer, rank, [0])
        optimizer.synchronize()

    models = on_ranks(2, work)[0]
    assert_one_model(models)
    assert_close(flat(models[0]), flat(other), rtol=0, atol=0.1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_other_precisions_learn(dtype):
    models = on_ranks(2, trained(60), lambda: network().to(dtype))[0]
    assert_one_model(models)
    assert loss_at(models[0], 99, 0) < 0.3 * loss_at(network(), 99, 0)


def test_channels_last_sparse_gradients_and_closures():
    def make():
        torch.manual_seed(0)
        return nn.ModuleList(
            [nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last), nn.Embedding(9, 4, sparse=True)]
        )

    def closure(model, rank):
        model.zero_grad()
        loss = (model[0](torch.ones(1, 3, 2, 2)).flatten() - model[1](torch.tensor(rank)) - rank).square().sum()
        loss.backward()
        return loss

    def work(model, group, rank):
        optimizer = CompressedUpdates(torch.optim.SGD(model.parameters(), 0.02), process_group=group, model=model)
        losses = [optimizer.step(partial(closure, model, rank)) for _ in range(300)]
        return losses[-1] / losses[0]

    models, shares = on_ranks(2, work, make)
    assert_one_model(models)
    assert max(shares) < 0.01


@pytest.mark.parametrize("clip", [False, True])
def test_an_overflow_on_one_rank_skips_only_its_own_step(clip):
    """With scales that are powers of two, the run equals an unscaled one without that step's gradient."""

    def work(model, group, rank, scaled):
        optimizer, scaler = adamw(model, group), torch.amp.GradScaler("cpu", 2.0**10, enabled=scaled)
        for step in range(12):
            optimizer.zero_grad()
            overflows = (step, rank) in [(2, 0), (7, 1)]
            if scaled or not overflows:
                scaler.scale(loss_at(model, step, rank) * (torch.inf if overflows else 1)).backward()
                if clip:
                    scaler.unscale_(optimizer)
                    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
            dist.all_reduce(torch.ones(1), group=group)  # as for logging: it would hang if ranks fell out of step

    scaled, plain = (on_ranks(2, partial(work, scaled=scaled))[0] for scaled in (True, False))
    assert_one_model([*scaled, *plain])


@pytest.mark.parametrize(("stop", "settled"), [(0, False), (6, False), (8, False), (6, True)])
def test_resuming_is_exact(stop, settled):
    files = [io.BytesIO() for _ in range(3)]

    def work(model, group, rank, resumes):
        optimizer = adamw(model, group)
        parts = model, optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 15)
        if resumes:
            for part, saved in zip(parts, torch.load(io.BytesIO(files[rank].getvalue())), strict=True):
                part.load_state_dict(saved)
        else:
            train(model, optimizer, rank, range(stop), parts[2])
            if settled:
                optimizer.synchronize()
            torch.save([part.state_dict() for part in parts], files[rank])
        train(model, optimizer, rank, range(stop, 15), parts[2])
        optimizer.synchronize()
        return optimizer.steps, optimizer.bytes_sent

    first = on_ranks(3, partial(work, resumes=False), partial(network, norm=True))
    second = on_ranks(3, partial(work, resumes=True), partial(network, 1, norm=True))
    assert_one_model(first[0] + second[0])
    assert first[1] == second[1]


@pytest.mark.parametrize(("saved_at", "newest"), [((17, 6), 0), ((0, 18), 1), ((5, 9), 1)])
@pytest.mark.parametrize("more", [0, 7])
def test_states_from_different_exchanges_continue_from_the_newest(saved_at, newest, more):
    states, shared = [None, None], {}

    def save(model, group, rank):
        optimizer = adamw(model, group)
        for step in range(20):
            shared[step] = shared.get(step, flat(model))
            if step == saved_at[rank]:
                states[rank] = copy.deepcopy(model.state_dict()), optimizer.state_dict()
            train(model, optimizer, rank, [step])

    def resume(model, group, rank):
        optimizer = adamw(model, group)
        for part, state in zip((model, optimizer), states[rank], strict=True):
            part.load_state_dict(state)
        train(model, optimizer, rank, range(more))
        optimizer.synchronize()

    on_ranks(2, save)
    with mock.patch("warnings.warn") as warn:
        models = on_ranks(2, resume)[0]
    assert_one_model(models)
    assert any(f"rank {newest}'s weights" in str(call) for call in warn.call_args_list)
    assert torch.equal(flat(models[0]), shared[saved_at[newest] // 4 * 4]) == (not more)


def test_stepping_the_wrapped_optimizer_and_unequal_settings_are_refused():
    def bypass(model, group, rank):
        optimizer = adamw(model, group)
        train(model, optimizer.optimizer, rank, range(2))
        optimizer.synchronize()

    with pytest.raises(InputError, match="stepped by itself"):
        on_ranks(2, bypass)
    with pytest.raises(InputError, match="differ in their settings"):
        on_ranks(2, lambda model, group, rank: adamw(model, group, local_steps=4 + rank))


def test_foreign_states_and_unequal_models_are_refused():
    pair, three, wide = (
        on_ranks(count, trained(1), partial(network, width=width))[1] for count, width in [(2, 4), (3, 4), (2, 5)]
    )
    for other, cause in (
        (pair[1], "rank 1"),
        (three[0], "world size 3"),
        (wide[0], "other parameters"),
        (pair[0].optimizer, "plain"),
    ):
        with pytest.raises(InputError, match=cause):
            pair[0].load_state_dict(other.state_dict())
    widths = iter([4, 5])
    with pytest.raises(InputError, match="ranks differ"):
        on_ranks(2, trained(0), lambda: network(width=next(widths)))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"local_steps": 0}, "local_steps"),
        ({"compressor": "zip"}, "sign, block"),
        ({"optimizer": []}, "wraps"),
        ({}, "init_process_group"),
    ],
)
def test_bad_settings_name_their_cause(options, cause):
    with pytest.raises(InputError, match=cause):
        CompressedUpdates(**{"optimizer": torch.optim.AdamW(network().parameters())} | options)
