"""Bytes on each rank's sockets, and the time of a step over a slow link. Linux only.

    python benchmarks/torch_traffic.py bytes      # on 2, 8 and 16 ranks
    python benchmarks/torch_traffic.py time       # on 2 ranks; needs `unshare`, `ip` and `tc`

Ranks are processes that talk through gloo on the loopback interface. For the time, that interface belongs to a new
network namespace, and its rate is limited. It adds no latency.
"""

import argparse
import multiprocessing
import os
import socket
import struct
import subprocess
import sys
import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import torch._dynamo  # which every optimizer imports: once here is quicker than once in each rank
import torch.distributed as dist
from torch import nn
from torch_accuracy import make_hook
from torch_tasks import LanguageModel, loss_of

from thinwire.torch import CompressedUpdates

WARM_UP, STEPS = 4, 4  # whole rounds of CompressedUpdates
METHODS = ["dense", "powersgd:1", "block:64", "block:64/gather", "CompressedUpdates"]


def bytes_sent():
    """Over all of this process's TCP sockets, by the kernel's count. It includes gloo's framing."""
    total = 0
    for path in filter(Path.is_socket, list(Path("/proc/self/fd").iterdir())):
        with suppress(OSError), socket.fromfd(int(path.name), socket.AF_INET, socket.SOCK_STREAM) as connection:
            total += struct.unpack_from("Q", connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 208), 200)[0]
    return total


def measure(method, tokens, steps):
    """The busiest rank's bytes and seconds for a step of a transformer with 0.8M parameters."""
    torch.manual_seed(0)
    model = LanguageModel(128, 4, tokens.shape[1])
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    if method == "CompressedUpdates":
        optimizer = CompressedUpdates(optimizer, model=model)
    else:
        model = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=100)  # PowerSGD on gloo needs one bucket
        model.register_comm_hook(*make_hook(method))
    readings = []
    for count in WARM_UP, steps:
        for _ in range(count):
            optimizer.zero_grad()
            loss_of(model(tokens), tokens.roll(1)).backward()
            optimizer.step()
        dist.barrier()
        readings.append(torch.tensor([bytes_sent(), time.perf_counter()], dtype=torch.float64))
    dist.all_reduce(cost := (readings[1] - readings[0]) / steps, dist.ReduceOp.MAX)
    return cost.tolist()


def run_rank(folder, ranks, rank, methods, shape, steps):
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo",
        store=dist.FileStore(str(Path(folder) / "store"), ranks),
        rank=rank,
        world_size=ranks,
        timeout=timedelta(minutes=3),
    )
    tokens, dense = torch.randint(128, shape, generator=torch.Generator().manual_seed(rank)), None
    for method in methods:
        cost = measure(method, tokens, steps)
        dense = dense or cost
        if rank == 0:
            sent = f"{cost[0]:11,.0f} bytes a step, {dense[0] / cost[0]:5.1f}x fewer"
            print(
                f"{ranks:3} ranks  {method:25}{sent}; {cost[1]:6.3f} s, {dense[1] / cost[1]:5.1f}x faster", flush=True
            )
    dist.destroy_process_group()


def run_job(ranks, *arguments):
    with TemporaryDirectory() as folder:
        fork = multiprocessing.get_context("fork")
        processes = [fork.Process(target=run_rank, args=(folder, ranks, rank, *arguments)) for rank in range(ranks)]
        for process in processes:
            process.start()
        for process in processes:
            process.join()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["bytes", "time", "time-here"], help="time-here leaves the link as it is")
    parser.add_argument("--mbit", type=float, default=10, help="for each direction")
    options = parser.parse_args()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    if options.what == "bytes":
        for ranks in 2, 8, 16:
            run_job(ranks, METHODS, (1, 4), STEPS)
    elif options.what == "time-here":
        run_job(2, [method for method in METHODS if "gather" not in method], (16, 32), 4 * STEPS)
    else:
        limit = f"tc qdisc add dev lo root tbf rate {2 * options.mbit}mbit burst 4kb latency 2s"
        script = f'ip link set lo mtu 1500 up && {limit} && exec "$0" "$1" time-here'
        subprocess.run(["unshare", "-rn", "sh", "-c", script, sys.executable, __file__], check=True)


if __name__ == "__main__":
    main()
