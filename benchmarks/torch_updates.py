"""Validation loss of CompressedUpdates, beside dense AdamW, PowerSGD and DiLoCo at equal bytes.

    python benchmarks/torch_updates.py RESULTS.jsonl [--tasks ...] [--ranks 2 8] [--seeds 0 1 2]

Each run is added to the file as it ends, and is not repeated. The pretrained task needs `transformers`.

Dense AdamW takes the best of three learning rates, and CompressedUpdates takes that rate and its defaults. Each peer
takes the best of three settings, on the first seed of the task itself. Ranks are threads that run the product's code
over real gloo groups; only their forward and backward passes are batched, to save time.
"""

import argparse
import copy
import json
import statistics
from functools import cache
from pathlib import Path

import common  # noqa: F401 (finds tests/support)
import torch
import torch.distributed as dist
from thread_ranks import ThreadRanks
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch_tasks import load, loss_of

from thinwire.torch import CompressedUpdates

LOCAL_STEPS = {100: 4, 500: 18}  # for at least that many times fewer bytes; 4 is the default
DILOCO_STEPS = {100: 50, 500: 250}  # it sends 16-bit changes
DILOCO_SETTINGS = [(0.7, 0.9), (0.7, 0.6), (1.0, 0.3)]  # outer rate and Nesterov momentum; the first is the paper's
ranks_of = cache(lambda count: ThreadRanks(count, patience=600))


def trained(model):
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def adamw(model, lr):
    return torch.optim.AdamW(trained(model).values(), lr, fused=True)


def pooled(task, model, seed, lr, saving=None):
    """Dense AdamW, or PyTorch's rank-1 PowerSGD. Both are linear in the gradients, so one rank stands for many.

    To save more bytes than rank 1 does, PowerSGD accumulates the gradients of several batches. Its two dense steps
    at the start are not counted.
    """
    optimizer, network, together, ratio = adamw(model, lr), model, 1, 1.0
    if saving is not None:
        shapes = [(len(each), each.numel() // len(each)) for each in trained(model).values()]
        ratio = sum(n * m for n, m in shapes) / sum(n + m if 2 * (n + m) < n * m else n * m for n, m in shapes)
        together = max(1, round(saving / ratio))
        network = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=100)  # with more buckets, it hangs on gloo
        state = powerSGD_hook.PowerSGDState(None, 1, start_powerSGD_iter=2)
        network.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    for step, rows in enumerate(task.batches(seed).split(together)):
        optimizer.param_groups[0]["lr"] = lr * task.rate(step * together)
        optimizer.zero_grad()
        loss_of(network(task.inputs[rows.flatten()]), task.targets[rows.flatten()]).backward()
        optimizer.step()
    return ratio * together


def local_steps(task, model, seed, lr, ranks):
    """Yield a model for each rank. Then, for each step, set their gradients and yield the learning rate."""
    stacked = {name: torch.stack([each.detach()] * ranks).requires_grad_() for name, each in trained(model).items()}
    gradients = [torch.zeros_like(each) for each in stacked.values()]
    models = [model, *(copy.deepcopy(model) for _ in range(ranks - 1))]
    for rank, own in enumerate(models):
        for parameter, values, gradient in zip(trained(own).values(), stacked.values(), gradients, strict=True):
            parameter.data, parameter.grad = values.data[rank], gradient[rank]
    yield models
    forward = torch.vmap(lambda weights, inputs: torch.func.functional_call(model, weights, inputs))
    for step, rows in enumerate(task.batches(seed).unflatten(1, (ranks, -1))):
        loss = ranks * loss_of(forward(stacked, task.inputs[rows]), task.targets[rows])
        torch._foreach_copy_(gradients, torch.autograd.grad(loss, list(stacked.values())))
        yield lr * task.rate(step)


def updates(task, model, seed, lr, ranks, **options):
    def wrap(own, group):
        return CompressedUpdates(adamw(own, lr), model=own, process_group=group, **options)

    steps, threads = local_steps(task, model, seed, lr, ranks), ranks_of(ranks)
    optimizers = threads.each(wrap, next(steps), threads.groups)
    for step, rate in enumerate(steps, 1):
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = rate
        sends = step == 1 or step % optimizers[0].local_steps == 0
        list((threads.each if sends else map)(CompressedUpdates.step, optimizers))
    threads.each(CompressedUpdates.synchronize, optimizers)
    return optimizers[0].bytes_uncompressed / optimizers[0].bytes_sent


def diloco(task, model, seed, lr, ranks, every, outer):
    """Local AdamW steps, and Nesterov's momentum on the mean change (Douillard and others, 2023)."""
    shared = [parameter.detach().clone() for parameter in trained(model).values()]
    steps, exchanges = local_steps(task, model, seed, lr, ranks), round(task.steps / every)
    inner = [adamw(own, lr) for own in next(steps)]
    optimizer = torch.optim.SGD(shared, outer[0], momentum=outer[1], nesterov=True)
    for step, rate in enumerate(steps, 1):
        for own in inner:
            own.param_groups[0]["lr"] = rate
            own.step()
        if step * exchanges % task.steps < exchanges:  # evenly spaced, and after the last step
            copies = list(zip(*(own.param_groups[0]["params"] for own in inner), strict=True))
            for weight, local in zip(shared, copies, strict=True):
                weight.grad = (weight - torch.stack(local).detach()).bfloat16().float().mean(0)
            optimizer.step()
            for weight, local in zip(shared, copies, strict=True):
                torch._foreach_copy_([each.data for each in local], [weight] * ranks)
    return 2 * task.steps / exchanges


class Results:
    def __init__(self, path):
        self.path = path
        lines = map(json.loads, path.read_text().splitlines() if path.exists() else [])
        self.known = {json.dumps(line["run"]): line for line in lines}

    def get(self, name, method, seed, **settings):
        run = [name, method.__name__, seed, dict(sorted(settings.items()))]
        if (key := json.dumps(run)) not in self.known:
            task = load(name)
            torch.manual_seed(seed)
            model = task.make_model()
            saving = method(task, model, seed, **settings)
            with torch.no_grad():
                logits, targets = model(task.held_out[0]), task.held_out[1]
            loss, accuracy = loss_of(logits, targets).nan_to_num(1e9), (logits.argmax(-1) == targets).float().mean()
            self.known[key] = {"run": run, "loss": loss.item(), "accuracy": accuracy.item(), "saving": saving}
            with self.path.open("a") as file:
                print(json.dumps(self.known[key]), file=file)
        return self.known[key]

    def best(self, name, method, seed, choices):
        return min(choices, key=lambda settings: self.get(name, method, seed, **settings)["loss"])


def contenders(results, name, seed, options):
    """Each row's label, method and settings, tuned on this seed."""
    lr = results.best(name, pooled, seed, [{"lr": load(name).lr * by} for by in (1 / 3, 1, 3)])["lr"]
    yield "dense AdamW", pooled, {"lr": lr}
    for saving in options.savings:
        for ranks in options.ranks:
            settings = {"lr": lr, "ranks": ranks, "local_steps": LOCAL_STEPS[saving]}
            yield f"CompressedUpdates, {ranks} ranks", updates, settings
        yield (
            "PowerSGD",
            pooled,
            results.best(name, pooled, seed, [{"lr": lr * by, "saving": saving} for by in (0.5, 1, 2)]),
        )
        for ranks in options.ranks:
            choices = [
                {"lr": lr, "ranks": ranks, "every": DILOCO_STEPS[saving], "outer": outer} for outer in DILOCO_SETTINGS
            ]
            yield f"DiLoCo, {ranks} ranks", diloco, results.best(name, diloco, seed, choices)
    yield "PowerSGD in every step", pooled, {"lr": lr, "saving": 1}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("--tasks", nargs="+", default=["fashion", "language", "pretrained"])
    parser.add_argument("--ranks", nargs="+", type=int, choices=[2, 4, 8], default=[2, 8])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--savings", nargs="+", type=int, choices=LOCAL_STEPS, default=list(LOCAL_STEPS))
    options = parser.parse_args()
    results = Results(options.results)
    for name in options.tasks:
        dense = None
        for label, method, settings in contenders(results, name, options.seeds[0], options):
            runs = [results.get(name, method, seed, **settings) for seed in options.seeds]
            loss, accuracy = (statistics.mean(run[key] for run in runs) for key in ("loss", "accuracy"))
            dense, each = dense or loss, " ".join(f"{run['loss']:.3f}" for run in runs)
            figures = (
                f"{runs[0]['saving']:4.0f}x  loss {loss:.3f} {loss / dense - 1:+6.1%} ({each})  accuracy {accuracy:.1%}"
            )
            print(f"{name:11}{label:28}{figures}  {settings}", flush=True)


def start():
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # the moments of dead units decay into denormals, which are slow
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)


if __name__ == "__main__":
    start()
    main()
