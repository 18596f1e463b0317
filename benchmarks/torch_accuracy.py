"""Test accuracy and bytes on Fashion-MNIST (Xiao, Rasul and Vollgraf; Debian's dataset-fashion-mnist) under DDP.

    torchrun --standalone --nproc-per-node 2 benchmarks/torch_accuracy.py

A hook is "dense", "fp16", "powersgd:RANK" or COMPRESSOR[/METHOD or ETA], such as "block:128/ef" or "topk:0.01/paper".
"block:64/gather" turns slices off.
Bytes are the tensors that one rank hands to collectives, counted the same way for every hook.
"""

import argparse
import itertools
import statistics
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

from thinwire.experiments.reproductions.datasets import read_fashion_mnist
from thinwire.torch import EControlState, econtrol_hook
from thinwire.torch.exchange import SliceExchange

OPTIMIZERS = {
    "sgd": lambda parameters: torch.optim.SGD(parameters, lr=0.1, fused=True),
    "momentum": lambda parameters: torch.optim.SGD(parameters, lr=0.01, momentum=0.9, fused=True),
    "adam": lambda parameters: torch.optim.Adam(parameters, lr=1e-3, fused=True),
}
POWERSGD_DENSE_STEPS = 2  # the fewest that PyTorch allows; left out of its byte count


def load(folder, part):
    images, labels = read_fashion_mnist(folder, part, 60_000 if part == "train" else 10_000)
    return (torch.tensor(images, dtype=torch.float32) - 0.286) / 0.353, torch.tensor(labels)


def make_hook(name):
    if name == "dense":
        return None, default_hooks.allreduce_hook
    if name == "fp16":
        return None, default_hooks.fp16_compress_hook
    if name.startswith("powersgd:"):
        state = powerSGD_hook.PowerSGDState(None, int(name.split(":")[1]), start_powerSGD_iter=POWERSGD_DENSE_STEPS)
        return state, powerSGD_hook.powerSGD_hook
    compressor, _, option = name.partition("/")
    if option in ("ef", "ef21"):
        return EControlState(compressor, method=option), econtrol_hook
    if option == "gather":
        return EControlState(compressor, slices=False), econtrol_hook
    eta = option if option == "paper" else float(option) if option else None
    return EControlState(compressor, eta=eta), econtrol_hook


class Traffic:
    """Counts this rank's messages. Like the second half of an all-reduce, an owner's reply is left out."""

    def __init__(self):
        self.sizes = []

    def counting(self, name, position):
        collective = getattr(dist, name)

        def counted(*arguments, **options):
            self.sizes.append(arguments[position].nbytes)
            return collective(*arguments, **options)

        return mock.patch.object(dist, name, counted)

    def counting_slices(self):
        to_owners = SliceExchange.to_owners

        def counted(exchange, *arguments):
            self.sizes.append(exchange.message_bytes)
            return to_owners(exchange, *arguments)

        return mock.patch.object(SliceExchange, "to_owners", counted)


def train(data, held_out, hook, optimizer_name, split, seed, options):
    """Return the final accuracy in percent and the bytes per step."""
    images, labels = data
    torch.manual_seed(seed)
    network = nn.Sequential(nn.Linear(784, options.width), nn.ReLU(), nn.Linear(options.width, 10))
    model = nn.parallel.DistributedDataParallel(network, gradient_as_bucket_view=True)
    model.register_comm_hook(*make_hook(hook))
    optimizer = OPTIMIZERS[optimizer_name](model.parameters())
    order = labels.argsort(stable=True) if split == "class" else torch.randperm(len(labels))
    share = len(order) // dist.get_world_size()
    rows = order[dist.get_rank() * share :][:share]
    batches = [batch for _ in range(options.epochs) for batch in rows[torch.randperm(share)].split(options.batch)]
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / len(batches))
    traffic = Traffic()
    with traffic.counting("all_reduce", 0), traffic.counting("all_gather", 1), traffic.counting_slices():
        for step, batch in enumerate(batches):
            if step == POWERSGD_DENSE_STEPS:
                traffic.sizes.clear()
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images.index_select(0, batch)), labels[batch]).backward()
            optimizer.step()
            schedule.step()
    with torch.no_grad():
        accuracy = 100 * (network(held_out[0]).argmax(1) == held_out[1]).double().mean().item()
    return accuracy, sum(traffic.sizes) / (len(batches) - POWERSGD_DENSE_STEPS)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--hooks", nargs="+", default=["dense", "block:64", "powersgd:1", "powersgd:2", "fp16"])
    parser.add_argument("--optimizers", nargs="+", choices=OPTIMIZERS, default=["momentum", "adam"])
    parser.add_argument("--splits", nargs="+", choices=["shuffled", "class"], default=["shuffled", "class"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--batch", type=int, default=64, help="rows per rank")
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--validate", action="store_true", help="score on 10,000 training rows, to choose settings")
    options = parser.parse_args()

    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # momentum of dead units decays into denormals, which are slow
    dist.init_process_group("gloo")
    data, held_out = load(options.data, "train"), load(options.data, "t10k")
    if options.validate:
        data, held_out = [part[:-10_000] for part in data], [part[-10_000:] for part in data]
    for optimizer, split, hook in itertools.product(options.optimizers, options.splits, options.hooks):
        runs = [train(data, held_out, hook, optimizer, split, seed, options) for seed in options.seeds]
        accuracies = [accuracy for accuracy, _ in runs]
        if dist.get_rank() == 0:
            each = " ".join(f"{accuracy:.2f}" for accuracy in accuracies)
            mean = statistics.mean(accuracies)
            print(f"{optimizer:9}{split:9}{hook:18}{runs[0][1]:9,.0f} bytes a step  {mean:.2f}%  ({each})", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
