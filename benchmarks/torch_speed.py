"""How long one bucket takes to compress, against peers in the same run, and the share of a training step.

    python benchmarks/torch_speed.py            # on a GPU if there is one

Nothing crosses a network: this measures computation alone. The goals on a GPU, for buckets of 25 MB and more, are an
encode step 6 times faster than with torch.topk, twice as fast as rank-4 PowerSGD, and within 1.3 memory floors.
"""

import argparse
import copy
import math
import time

import common  # noqa: F401 (finds tests/support)
import torch
import torch.distributed as dist
from thread_ranks import ThreadRanks
from torch import nn

from thinwire.compression import TopK
from thinwire.torch import BlockTopK, CompressedUpdates, EControlState, econtrol_hook
from thinwire.torch.compressors import make_codec
from thinwire.torch.memory import Memory


def best_times(jobs, device, repeats):
    """Milliseconds per call of each job: the best of rounds in which the jobs take turns."""
    calls = 10 if device.type == "cuda" else 1  # a queue of calls hides the time to launch one
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    clock = time.perf_counter if device.type == "cuda" else time.process_time
    best = dict.fromkeys(jobs, math.inf)
    for _ in range(repeats + 1):  # the first round compiles
        for name, job in jobs.items():
            wait()
            start = clock()
            for _ in range(calls):
                job()
            wait()
            best[name] = min(best[name], (clock() - start) * 1e3 / calls)
    return best


def bucket_jobs(size, block, device):
    gradient, *parts = torch.randn(4, size, device=device)

    def codec_steps(compressor):
        codec = make_codec(compressor, [size], lambda delta: delta / 2, gradient)
        memory, output = Memory(*parts).map(torch.clone), torch.empty_like(gradient)
        messages = torch.zeros(2, codec.message_bytes, dtype=torch.uint8, device=device)
        codec.encode(gradient, memory, None, messages[1])
        return (
            lambda: codec.encode(gradient, memory, None, messages[0]),
            lambda: codec.decode(messages, memory, None, output),
        )

    def with_torch_topk(shape, count):
        rows, estimate, error = (part.clone().view(shape) for part in (gradient, *parts[:2]))

        def step():
            difference = (rows - estimate).sub_(error, alpha=0.5 / block)
            indices = difference.abs().topk(count, sorted=False).indices
            estimate.scatter_add_(1, indices, difference.gather(1, indices))
            error.add_(estimate).sub_(rows)

        return step

    matrix, residual, right = gradient.view(2048, -1), parts[0].view(2048, -1), torch.randn(size // 2048, 4).to(device)
    residual = residual.clone()

    def powersgd():
        """One step of power iteration with error feedback, in place."""
        left = torch.linalg.qr(residual.add_(matrix) @ right).Q
        torch.mm(residual.T, left, out=right)
        residual.addmm_(left, right.T, alpha=-1)

    encode, decode = codec_steps(BlockTopK(block))
    return {
        f"encode, block:{block}": encode,
        "the same step with torch.topk in blocks": with_torch_topk((-1, block), 1),
        "the same step with torch.topk over the bucket": with_torch_topk((1, -1), size // block),
        "PowerSGD step, rank 4": powersgd,
        "memory floor: three reads and a write": lambda: parts[2].addcmul_(gradient, parts[1]),
        f"decode, block:{block}, 2 ranks": decode,
        f"encode, topk:{1 / block:g}": codec_steps(TopK(1 / block))[0],
    }


def training_jobs(block, device, batch):
    """Whole steps of a 6-layer transformer encoder with 19M parameters, on sequences of 128 tokens."""
    network = nn.TransformerEncoder(nn.TransformerEncoderLayer(512, 8, batch_first=True), 6).to(device)
    tokens = torch.randn(batch, 128, 512, device=device)

    def training_step(state):
        model = nn.parallel.DistributedDataParallel(copy.deepcopy(network))
        if state is not None:
            model.register_comm_hook(state, econtrol_hook)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)

        def step():
            optimizer.zero_grad()
            with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
                loss = (model(tokens) - tokens.flip(1)).square().mean()
            loss.backward()
            optimizer.step()

        return step

    return {"plain": training_step(None), "hooked": training_step(EControlState(BlockTopK(block)))}


def update_jobs(ranks=2):
    """A round of AdamW's steps on the same transformer's weights, plain and wrapped, on ranks that are threads."""
    threads, network = (
        ThreadRanks(ranks),
        nn.TransformerEncoder(nn.TransformerEncoderLayer(512, 8, batch_first=True), 6),
    )
    models = [copy.deepcopy(network) for _ in range(ranks)]
    for parameter in nn.ModuleList(models).parameters():
        parameter.grad = torch.randn_like(parameter)
    plain, inner = ([torch.optim.AdamW(model.parameters(), fused=True) for model in models] for _ in range(2))
    wrapped = threads.each(lambda *own: CompressedUpdates(own[0], process_group=own[1]), inner, threads.groups)
    steps = wrapped[0].local_steps

    def one_round(optimizers):
        return lambda: threads.each(lambda optimizer: [optimizer.step() for _ in range(steps)], optimizers)

    return {"plain": one_round(plain), "wrapped": one_round(wrapped)}, ranks * steps


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", type=torch.device, default="cuda:0" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--megabytes", nargs="*", type=int, default=[25, 100])
    parser.add_argument("--block", type=int, choices=[2**power for power in range(1, 13)], default=64)
    parser.add_argument("--batch", type=int, help="sequences in a training step: 64 on a GPU, 4 on a CPU")
    parser.add_argument("--repeats", type=int, default=7)
    options = parser.parse_args()
    device, on_gpu = options.device, options.device.type == "cuda"

    torch.set_num_threads(1)
    if on_gpu:
        torch.cuda.set_device(device)
    print(f"torch {torch.__version__} on {torch.cuda.get_device_name() if on_gpu else 'one CPU thread'}")
    for megabytes in options.megabytes:
        times = best_times(bucket_jobs(megabytes << 18, options.block, device), device, options.repeats)
        print(f"\n{megabytes} MB of float32")
        for name, milliseconds in times.items():
            print(f"  {name:48}{milliseconds:9.3f} ms {milliseconds / next(iter(times.values())):7.2f} x encode")

    dist.init_process_group("nccl" if on_gpu else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    jobs = training_jobs(options.block, device, options.batch or (64 if on_gpu else 4))
    plain, hooked = best_times(jobs, device, options.repeats).values()
    print(f"\ntransformer step on one rank: {plain:.1f} ms plain, {hooked:.1f} ms with the hook")
    print(f"the hook's share: {1 - plain / hooked:.1%}")
    if not on_gpu:
        jobs, steps = update_jobs()
        bare, wrapped = best_times(jobs, device, options.repeats).values()
        added = (wrapped - bare) / steps
        print(f"CompressedUpdates adds {added:.1f} ms to a rank's step, a share of {added / (plain + added):.1%}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
