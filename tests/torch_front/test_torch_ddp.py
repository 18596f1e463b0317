"""The hook under DistributedDataParallel, in real processes.

Starting torch is slow, so this file runs itself twice: two ranks go through every `@first_job` scenario, and then
three new ones through every `@second_job` scenario. Each scenario is reported as a test of its own.
"""

import copy
import json
import os
import subprocess
import sys
import traceback
from datetime import timedelta
from functools import partial
from itertools import pairwise
from pathlib import Path
from unittest import mock

import pytest

torch = pytest.importorskip("torch")

import numpy as np  # noqa: E402
import torch.distributed as dist  # noqa: E402
import torch.distributed.checkpoint as dcp  # noqa: E402
from thread_ranks import ThreadRanks  # noqa: E402
from torch import nn  # noqa: E402
from torch.testing import assert_close  # noqa: E402

import thinwire  # noqa: E402
from thinwire.compression import TopK  # noqa: E402
from thinwire.torch import CompressedUpdates, DualAveraging, EControlState, econtrol_hook  # noqa: E402

JOBS = {2: {}, 3: {}}  # by number of ranks: name -> scenario
WIDTH, SMALL_BUCKETS = 12, 0.0005
BLOCKS, TOPK, ETA = "block:8:1", "topk:0.1", 0.0625
assert_same = partial(assert_close, rtol=0, atol=0)


def scenario(ranks, *variants):
    def register(function):
        for variant in variants or [{}]:
            name = "-".join([function.__name__, *(f"{key}={value}" for key, value in variant.items())])
            JOBS[ranks][name] = partial(function, **variant)
        return function

    return register


first_job, second_job = partial(scenario, 2), partial(scenario, 3)


class Net(nn.Module):
    """Equal layers, defined out of order so that DDP's rebuilt buckets differ from its first ones."""

    def __init__(self, dtype=torch.float32, layers=4, width=WIDTH):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(width, width, dtype=dtype) for _ in range(layers))

    def forward(self, seed, skip=None):
        weight = self.layers[0].weight
        x = torch.randn(5, len(weight), generator=torch.Generator().manual_seed(seed)).to(weight.dtype)
        for place in [2, 0, 3, 1, *range(4, len(self.layers))]:
            x = x if place == skip or place >= len(self.layers) else self.layers[place](x).tanh()
        return (x.float() - seed % 10).square().mean()


def seed_of(step, rank=None):
    return 10 * step + (dist.get_rank() if rank is None else rank)


def wrap(network, state, hook=econtrol_hook, **options):
    model = nn.parallel.DistributedDataParallel(network, **{"bucket_cap_mb": SMALL_BUCKETS} | options)
    model.register_comm_hook(state, hook)
    return model


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        model(seed_of(step)).backward()
        optimizer.step()


def weights(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def memory_of(state, name="memory"):
    return state.state_dict()[f"rank {dist.get_rank()}"][0][name]


def assert_same_on_all_ranks(tensor):
    other = tensor.clone()
    dist.broadcast(other, 0)
    assert_same(tensor, other)


def compress(spec, vector, owners=1):
    """TOPK and BLOCKS, written out in NumPy. Each owner's piece gets its share of TOPK's entries."""
    sent = np.zeros_like(vector)
    if spec == TOPK:
        count = round(0.1 * len(vector))
        for first, last in pairwise(count * np.arange(owners + 1) // owners):
            start, stop = len(vector) * first // count, len(vector) * last // count
            kept = start + np.argsort(-abs(vector[start:stop]), kind="stable")[: last - first]
            sent[kept] = vector[kept]
        return sent
    for start in range(0, len(vector), 8):
        index = start + abs(vector[start : start + 8]).argmax()
        fraction, exponent = np.frexp(abs(float(vector[index])))
        sent[index] = np.sign(vector[index]) * np.ldexp(np.floor(32 * fraction + 0.5) / 32, exponent)
    return sent


class Reference:
    """The three methods as published, for one parameter on all ranks."""

    def __init__(self, spec, method, size, rows, owners):
        self.compress = partial(np.apply_along_axis, partial(compress, spec, owners=owners), 1)
        self.method, self.shared = method, np.zeros(size, np.float32)
        self.estimates, self.errors = np.zeros((2, rows, size), np.float32)

    def step(self, gradients):
        if self.method == "ef":
            sent = self.compress(self.errors + gradients)
            self.errors += gradients - sent
            return self.add_mean(sent, 0 * self.shared)
        eta = ETA if self.method == "econtrol" else 0
        sent = self.compress(gradients - self.estimates - eta * self.errors)
        self.estimates += sent
        self.errors += self.estimates - gradients
        return self.add_mean(sent, self.shared).copy()

    @staticmethod
    def add_mean(rows, total):
        """In the hook's order: means of coarse values often tie, and the last bit then decides what an owner sends."""
        for row in rows:
            total += row * np.float32(1 / len(rows))
        return total


@first_job(
    *({"spec": spec, "method": method} for spec in (BLOCKS, TOPK) for method in ("econtrol", "ef", "ef21")),
    *({"spec": spec, "dtype": dtype} for spec in (BLOCKS, TOPK) for dtype in (torch.bfloat16, torch.float16)),
    {"gradient_as_bucket_view": True},
    {"static_graph": True},
    {"find_unused_parameters": True},
    {"find_unused_parameters": True, "gradient_as_bucket_view": True, "spec": TOPK},
    {"micro_batches": 3},
)
@second_job(
    *({"spec": spec, "method": method} for spec in (BLOCKS, TOPK) for method in ("econtrol", "ef", "ef21")),
    {"spec": BLOCKS, "slices": False},
    {"spec": TOPK, "slices": False},
    {"dtype": torch.bfloat16},
    {"static_graph": True},
    {"find_unused_parameters": True},
    {"find_unused_parameters": True, "gradient_as_bucket_view": True, "spec": TOPK},
)
def matches_a_reference(
    folder, spec=BLOCKS, method="econtrol", dtype=torch.float32, micro_batches=1, slices=None, **options
):
    """From step 0, across the rebuilding of buckets. A layer is unused on no rank, on one, or on all.

    With three ranks, the mean passes through the method a second time, at its owners.
    """
    count = dist.get_world_size()
    owners = count if count > 2 and slices is None else 1
    layouts, network = set(), Net(dtype)

    def watching(state, bucket):
        layouts.add((bucket.index(), *map(id, bucket.parameters())))
        return econtrol_hook(state, bucket)

    def skipped(step, rank):
        return 3 if options.get("find_unused_parameters") and rank < [3, 0, 1, 3, 0, 0][step] else None

    def local_gradients(step, rank):
        twin.zero_grad()
        for part in range(micro_batches):
            twin(seed_of(step + 100 * part, rank), skipped(step, rank)).backward()
        return [parameter.grad for parameter in twin.parameters()]

    twin, state = (
        copy.deepcopy(network),
        EControlState(spec, method=method, eta=ETA if method == "econtrol" else None, slices=slices),
    )
    model, optimizer = wrap(network, state, watching, **options), torch.optim.SGD(network.parameters(), 0.05)
    references = [
        [Reference(spec, method, parameter.numel(), rows, owners) for rows in (count, 1)]
        for parameter in network.parameters()
    ]
    got, expected = [], []
    for step in range(6):
        twin.load_state_dict(network.state_dict())
        ranks = [local_gradients(step, rank) for rank in range(dist.get_world_size())]
        for (reference, at_owners), parameter, *gradients in zip(references, network.parameters(), *ranks, strict=True):
            rows = torch.stack([torch.zeros_like(parameter) if row is None else row for row in gradients])
            used = any(row is not None for row in gradients)
            mean = reference.step(rows.flatten(1).float().numpy()) if used else None
            mean = at_owners.step(mean[None]) if used and owners > 1 else mean
            expected.append(torch.tensor(mean).view_as(parameter).to(dtype) if used else None)
        optimizer.zero_grad()
        for part in range(micro_batches - 1):
            with model.no_sync():
                model(seed_of(step + 100 * part)).backward()
        model(seed_of(step + 100 * (micro_batches - 1)), skipped(step, dist.get_rank())).backward()
        got += [None if parameter.grad is None else parameter.grad.clone() for parameter in network.parameters()]
        optimizer.step()
    replicas = [weights(network) for _ in range(dist.get_world_size())]
    dist.all_gather(replicas, weights(network))
    assert_close(got, expected)
    assert_same(replicas[0], replicas[-1])
    assert state.steps == 6
    buckets = {layout[0] for layout in layouts}
    assert len(buckets) > 1 and (len(layouts) > len(buckets) or options.get("find_unused_parameters"))


@first_job()
def no_compression_is_plain_ddp(folder):
    state = EControlState("none")
    models = [wrap(Net(), state), nn.parallel.DistributedDataParallel(Net())]
    for model in models:
        train(model, torch.optim.Adam(model.parameters()), range(4))
    assert_same(*map(weights, models))
    assert state.bytes_sent == state.bytes_uncompressed == 4 * weights(models[0]).nbytes


@first_job()
def counts_the_bytes_that_it_hands_to_the_network(folder):
    state = EControlState()
    model = wrap(Net(width=256), state, bucket_cap_mb=0.3)
    with mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as gather:
        train(model, torch.optim.SGD(model.parameters(), 0.01), range(3))
    assert state.bytes_sent == sum(call.args[1].nbytes for call in gather.call_args_list)
    assert state.bytes_sent == 3 * 4 * (2 * (256 * 256 // 64 + 256) + 2)
    assert state.bytes_uncompressed == 3 * weights(model).nbytes


@first_job()
def returns_before_the_other_rank_has_sent(folder):
    """Rank 1 starts its backward pass only once rank 0's hook has returned, so a hook that waited would hang."""
    pending, signal = [], dist.FileStore(str(folder / "signal"), 2)

    def watching(state, bucket):
        future = econtrol_hook(state, bucket)
        pending.append(not future.done())
        if bucket.is_last():
            signal.set(f"returned{dist.get_rank()}", "")
        return future

    model = wrap(Net(), EControlState(), watching, find_unused_parameters=True)
    loss = model(0, skip=3)
    if dist.get_rank() == 1:
        signal.wait(["returned0"], timedelta(seconds=20))
    loss.backward()
    assert len(pending) > 2 and (all(pending) or dist.get_rank() == 1)


@first_job({"spec": BLOCKS}, {"spec": TOPK}, {"spec": BLOCKS, "method": "ef"}, {"spec": TOPK, "dense_start": True})
@second_job({"spec": BLOCKS}, {"spec": TOPK, "dense_start": True})
def an_overflow_on_one_rank_is_forgotten_everywhere(folder, spec, **settings):
    """With scales that are powers of two, the run equals an unscaled one that never saw the bad step."""
    scaler, scales = torch.amp.GradScaler("cpu", 2.0**10, growth_interval=2), []
    states = [EControlState(spec, scaler=scaler, **settings), EControlState(spec, **settings)]
    scaled, plain = (wrap(Net(), state) for state in states)
    optimizer, weight = torch.optim.SGD(scaled.parameters(), 0.05, momentum=0.9), scaled.module.layers[0].weight
    for step in range(8):
        optimizer.zero_grad()
        poison = torch.zeros_like(weight)
        poison[0, :2] = torch.tensor([1e30, torch.inf]) if (step, dist.get_rank()) in [(3, 1), (7, 0)] else 0
        with weight.register_hook(poison.add):
            scaler.scale(scaled(seed_of(step))).backward()
        scaler.step(optimizer)
        scaler.update()
        scales.append(scaler.get_scale() / 2**10)
    train(plain, torch.optim.SGD(plain.parameters(), 0.05, momentum=0.9), [0, 1, 2, 4, 5, 6])
    assert scales == [1, 2, 2, 1, 1, 2, 2, 1]
    assert_same(weights(scaled), weights(plain))
    for name in "memory", "owned":
        assert_same(*(memory_of(state, name) for state in states))


@first_job()
def float16_autocast_finds_its_scale_and_learns(folder):
    scaler, losses = torch.amp.GradScaler("cpu", 2.0**24), []
    model = wrap(Net(), EControlState(BLOCKS, scaler=scaler))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(40):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            losses.append(model(seed_of(step, 1 + dist.get_rank())))
        scaler.scale(losses[-1]).backward()
        scaler.step(optimizer)
        scaler.update()
    assert 1 < scaler.get_scale() < 2**22 and losses[-1] < 0.7 * losses[0]


@first_job({"spec": BLOCKS}, {"spec": TOPK}, {"spec": BLOCKS, "dense_start": True})
def a_nan_without_a_scaler_reaches_every_rank_and_no_memory(folder, spec, **settings):
    state = EControlState(spec, **settings)
    model = wrap(Net(), state)
    (model(seed_of(0)) * (torch.nan if dist.get_rank() else 1)).backward()
    seen = all(parameter.grad.isnan().any() for parameter in model.parameters())
    train(model, torch.optim.SGD(model.parameters(), 0.05), range(3))
    memory = memory_of(state)
    estimates = torch.cat([parts["estimate"] for parts in memory])
    dist.all_reduce(estimates)
    assert seen and all(part.isfinite().all() for parts in memory for part in parts.values())
    assert_close(estimates / 2, torch.cat([parts["shared"] for parts in memory]))


@first_job()
@second_job()
def ranks_may_run_out_of_batches_at_different_steps(folder):
    state = EControlState(BLOCKS)
    model = wrap(Net(), state)
    with model.join():
        train(model, torch.optim.SGD(model.parameters(), 0.05), range(5 if dist.get_rank() == 1 else 3))
    shared = torch.cat([parts["shared"] for parts in memory_of(state)])
    other = shared.clone()
    dist.broadcast(other, 0)
    assert state.steps == 5 and torch.equal(shared, other)


@first_job({"batches": (3, 5)}, {"batches": (5, 3)})
def dual_averaging_keeps_replicas_equal_after_uneven_epochs(folder, batches):
    model = wrap(Net(), EControlState(BLOCKS))
    optimizer = DualAveraging(model.parameters(), 0.05, l1=0.05)
    for _ in range(4):
        with model.join():
            train(model, optimizer, range(batches[dist.get_rank()]))
    resumed = DualAveraging(model.parameters(), 0.05, l1=0.05)
    resumed.load_state_dict(optimizer.state_dict())
    train(model, resumed, range(2))
    assert_same_on_all_ranks(weights(model))
    assert (weights(model) == 0).any()


@second_job()
def an_unused_last_bucket_may_be_skipped(folder):
    options = {"find_unused_parameters": True, "skip_all_reduce_unused_params": True}
    model = wrap(Net(), EControlState(BLOCKS), **options)
    for step in range(2):
        model(seed_of(step), skip=0).backward()
    assert_same_on_all_ranks(model.module.layers[1].weight.grad)


@second_job()
def slices_keep_a_ranks_traffic_below_two_messages(folder):
    model = wrap(Net(width=256), state := EControlState(), bucket_cap_mb=0.3)
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as swap:
        train(model, torch.optim.SGD(model.parameters(), 0.01), range(3))
    sent = sum(sum(call.args[3]) - call.args[3][dist.get_rank()] for call in swap.call_args_list)
    assert state.bytes_sent == 3 * 4 * (2 * (256 * 256 // 64 + 256) + 2)
    assert sent == pytest.approx(2 * 2 / 3 * state.bytes_sent, rel=0.01)


@first_job()
def the_python_reducer_is_refused(folder):
    with torch._dynamo.config.patch(optimize_ddp="python_reducer"):
        model = wrap(Net(), EControlState())
        with pytest.raises(thinwire.InputError, match="python_reducer"):
            model(0).backward()


@first_job({"hook": True})
@second_job({"hook": True}, {"hook": False})
def resumes_from_a_distributed_checkpoint(folder, hook):
    """Into new objects, and for CompressedUpdates in the middle of a round, when the ranks' weights differ."""

    def parts():
        if hook:
            model = wrap(Net(), state := EControlState(BLOCKS))
            return {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 0.05), "hook": state}
        return {"model": (model := Net()), "optimizer": CompressedUpdates(torch.optim.AdamW(model.parameters()))}

    first, second, path = parts(), parts(), folder / f"distributed-{hook}-{dist.get_world_size()}"
    train(first["model"], first["optimizer"], range(6))
    dcp.save(first, checkpoint_id=path)
    dcp.load(second, checkpoint_id=path)
    for each in first, second:
        train(each["model"], each["optimizer"], range(6, 12))
    assert_same(weights(first["model"]), weights(second["model"]))


@second_job()
def a_state_in_the_first_format_continues_without_slices(folder):
    model = wrap(Net(), state := EControlState(BLOCKS, slices=False))
    train(model, torch.optim.SGD(model.parameters(), 0.05), range(3))
    old = {"format": 1, "world_size": 3, "rank": dist.get_rank(), "method": "econtrol", "memory": memory_of(state)}
    twin = wrap(copy.deepcopy(model.module), resumed := EControlState(BLOCKS))
    resumed.load_state_dict(old | {"steps": 3, "bytes_sent": 1, "bytes_uncompressed": 2})
    for each in model, twin:
        train(each, torch.optim.SGD(each.parameters(), 0.05), range(3, 6))
    assert_same(weights(twin), weights(model))


@second_job()
def compressed_updates_give_the_same_bits_in_processes_and_in_threads(folder):
    def work(model, group, rank):
        optimizer = CompressedUpdates(torch.optim.AdamW(model.parameters(), 0.01), process_group=group)
        for step in range(10 + 3 * rank):
            optimizer.zero_grad()
            model(seed_of(step, rank)).backward()
            optimizer.step()
        optimizer.synchronize()
        return weights(model)

    threads = ThreadRanks(3)
    assert_same(
        work(Net(), None, dist.get_rank()), threads.each(work, [Net(), Net(), Net()], threads.groups, range(3))[0]
    )


@first_job()
def compressed_updates_refuse_a_model_under_ddp(folder):
    model = nn.parallel.DistributedDataParallel(Net())
    with pytest.raises(thinwire.InputError, match="replaces DistributedDataParallel"):
        CompressedUpdates(torch.optim.AdamW(model.parameters()))
    optimizer = CompressedUpdates(torch.optim.AdamW((network := Net()).parameters()))
    with pytest.raises(thinwire.InputError, match="replaces DistributedDataParallel"):
        train(nn.parallel.DistributedDataParallel(network), optimizer, [0])


@first_job()
def sparse_gradients_are_refused(folder):
    model = wrap(nn.Embedding(9, 2, sparse=True), EControlState())
    with pytest.raises(thinwire.InputError, match="sparse=True"):
        model(torch.tensor([1])).sum().backward()


def lasso_shard(rank):
    random = np.random.default_rng(rank)
    rows = random.normal(size=(40, 20)) / 40**0.5
    return rows, rows @ (np.repeat([1.0, 0.0], [4, 16]) + 0.1 * random.normal(size=20))


def fit_lasso(state, steps, lr, **penalty):
    """The iterates for the mean of the two ranks' |Ax - b|^2 / 2."""
    rows, targets = map(torch.tensor, lasso_shard(dist.get_rank()))
    model = wrap(nn.Linear(20, 1, bias=False, dtype=torch.float64), state)
    nn.init.zeros_(model.module.weight)
    optimizer, iterates = DualAveraging(model.parameters(), lr, **penalty), []
    for _ in range(steps):
        optimizer.zero_grad()
        ((model(rows)[:, 0] - targets).square().sum() / 2).backward()
        optimizer.step()
        iterates.append(weights(model).numpy())
    return iterates


@first_job({"dense_start": True}, {"dense_start": False}, {"dense_start": True, "l2": 0.3})
def matches_the_numpy_core_step_for_step(folder, dense_start, l2=0.0):
    compressor, expected = TopK(3, value_bits=64), []
    got = fit_lasso(EControlState(compressor, eta="paper", dense_start=dense_start), 40, 1 / 8, l1=0.1, l2=l2)
    halves = [
        thinwire.LocalFunction(
            value=lambda x, a=a, b=b: np.sum((a @ x - b) ** 2) / 4, gradient=lambda x, a=a, b=b: a.T @ (a @ x - b) / 2
        )
        for a, b in map(lasso_shard, range(2))
    ]
    method = thinwire.methods.EControlDA(gamma=8.0, initial_step=False, dense_start=dense_start, compressor=compressor)
    penalty = thinwire.ElasticNetPenalty(l1=0.1, l2=l2)

    def record(run, progress):
        expected.append(progress.state.x.copy())
        return len(expected) == 40

    thinwire.minimize(halves, np.zeros(20), penalty=penalty, method=method, callback=record)
    np.testing.assert_allclose(got, expected, rtol=0, atol=1e-12)


@first_job({"spec": "block:64"}, {"spec": "block:4:1"}, {"spec": "topk:0.2"})
def finds_scikit_learns_lasso_with_exact_zeros(folder, spec):
    got = fit_lasso(EControlState(spec), 300, 0.2, l1=0.1)[-1]
    from sklearn.linear_model import Lasso

    rows, targets = map(np.concatenate, zip(*map(lasso_shard, range(2)), strict=True))
    expected = Lasso(0.1 / 40, fit_intercept=False, tol=1e-12).fit(rows, targets).coef_
    np.testing.assert_allclose(got, expected, atol=1e-6)
    assert np.array_equal(got == 0, expected == 0) and (got == 0).sum() >= 8


def restartable(spec, group=None, network=None, **options):
    state = EControlState(spec, dense_start=True, process_group=group)
    model = wrap(network or Net(), state, process_group=group, **options)
    return model, DualAveraging(model.parameters(), 0.05, l1=0.01), state


def checkpoint(folder, spec, rank):
    return folder / f"{spec.partition(':')[0]}-{rank}.pt"


def resume(parts, path):
    saved, final = torch.load(path, weights_only=True)
    for part, state in zip(parts, saved, strict=True):
        part.load_state_dict(state)
    train(*parts[:2], range(4, 8))
    assert_same((weights(parts[0]), memory_of(parts[2])), final)
    assert parts[2].steps == 8


@first_job({"spec": BLOCKS}, {"spec": TOPK})
def saves_and_goes_back_in_the_same_process(folder, spec):
    model, optimizer, state = parts = restartable(spec)
    train(model, optimizer, range(4))
    saved = [copy.deepcopy(model.state_dict()), copy.deepcopy(optimizer.state_dict()), state.state_dict()]
    train(model, optimizer, range(4, 8))
    torch.save((saved, (weights(model), memory_of(state))), checkpoint(folder, spec, dist.get_rank()))
    resume(parts, checkpoint(folder, spec, dist.get_rank()))


@first_job()
def a_copy_of_the_state_serves_a_copy_of_the_model(folder):
    model = wrap(Net(), state := EControlState(BLOCKS))
    train(model, torch.optim.SGD(model.parameters(), 0.05), range(3))
    twin = wrap(copy.deepcopy(model.module), copy.deepcopy(state))
    for each in model, twin:
        train(each, torch.optim.SGD(each.parameters(), 0.05), range(3, 6))
    assert_same(weights(twin), weights(model))


@second_job({"spec": BLOCKS}, {"spec": TOPK}, {"spec": BLOCKS, "find_unused_parameters": True, "bucket_cap_mb": 0.001})
def continues_exactly_after_a_restart(folder, spec, **options):
    pair = dist.new_group([0, 1])
    if dist.get_rank() < 2:
        resume(restartable(spec, pair, **options), checkpoint(folder, spec, dist.get_rank()))


@second_job()
def refuses_another_world_size_rank_method_or_model(folder):
    pair = dist.new_group([0, 1])
    saved = [torch.load(checkpoint(folder, BLOCKS, rank), weights_only=True)[0][2] for rank in range(2)]
    with pytest.raises(thinwire.InputError, match="world size 2, and this process has 3"):
        EControlState().load_state_dict(saved[0])
    if (rank := dist.get_rank()) == 2:
        return
    with pytest.raises(thinwire.InputError, match=f"rank {1 - rank}, and this process has {rank}"):
        EControlState(process_group=pair).load_state_dict(saved[1 - rank])
    with pytest.raises(thinwire.InputError, match="method 'econtrol'"):
        EControlState(method="ef21", process_group=pair).load_state_dict(saved[rank])
    for network in Net(layers=3), Net(layers=5), Net(width=7):
        model, optimizer, state = restartable(BLOCKS, pair, network)
        state.load_state_dict(saved[rank])
        with pytest.raises(thinwire.InputError, match="other parameters"):
            train(model, optimizer, [0])


def run_rank(folder, ranks, rank):
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / f"store{ranks}"), ranks)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks, timeout=timedelta(seconds=120))
    failures = {}
    for name, play in JOBS[ranks].items():
        try:
            play(folder)
        except (Exception, pytest.fail.Exception):
            failures[name] = traceback.format_exc()
    dist.barrier()
    dist.destroy_process_group()
    (folder / f"{ranks}-{rank}.json").write_text(json.dumps(failures))


def run_job(folder, ranks):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    command = [sys.executable, __file__, str(folder), str(ranks)]
    processes = [subprocess.Popen([*command, str(rank)], env=environment) for rank in range(ranks)]
    try:
        assert [process.wait(400) for process in processes] == [0] * ranks
    finally:
        for process in processes:
            process.kill()
    return [json.loads((folder / f"{ranks}-{rank}.json").read_text()) for rank in range(ranks)]


def test_every_scenario(tmp_path, subtests):
    for ranks, scenarios in JOBS.items():
        failures = run_job(tmp_path, ranks)
        for name in scenarios:
            with subtests.test(name, ranks=ranks):
                if tracebacks := [failed[name] for failed in failures if name in failed]:
                    pytest.fail("\n".join(tracebacks), pytrace=False)


if __name__ == "__main__":
    run_rank(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
