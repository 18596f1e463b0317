"""Train a sparse network on handwritten digits, with each rank holding different classes.

    torchrun --standalone --nproc-per-node 2 examples/torch_sparse_training.py

The data is scikit-learn's copy of the UCI optical digits (Alpaydin and Kaynak), so nothing is downloaded.
"""

import os

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn

import thinwire

STEPS, BATCH = 400, 64

on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu")
dist.init_process_group("nccl" if on_gpus else "gloo", device_id=device if on_gpus else None)
rank, ranks = dist.get_rank(), dist.get_world_size()

pixels, digits = load_digits(return_X_y=True)
images = torch.tensor((pixels - pixels.mean(0)) / 8, dtype=torch.float32, device=device)
labels = torch.tensor(digits, device=device)
torch.manual_seed(0)
test, train = torch.randperm(len(labels)).to(device).tensor_split([300])
own = train[labels[train].argsort(stable=True)].tensor_split(ranks)[rank]

network = nn.Sequential(nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 10)).to(device)
weights, biases = [network[0].weight, network[2].weight], [network[0].bias, network[2].bias]
model = nn.parallel.DistributedDataParallel(network)

# The two lines that differ from ordinary DDP training:
model.register_comm_hook(state := thinwire.torch.EControlState(), thinwire.torch.econtrol_hook)
optimizer = thinwire.torch.DualAveraging([{"params": weights, "l1": 2e-3}, {"params": biases}], lr=0.2)

for _ in range(STEPS):
    batch = own[torch.randint(len(own), (BATCH,))]
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
    optimizer.step()

if rank == 0:
    accuracy = (network(images[test]).argmax(1) == labels[test]).float().mean()
    zeros = torch.cat([weight.flatten() == 0 for weight in weights]).float().mean()
    print(f"test accuracy: {accuracy:.1%}")
    print(f"weights that are exactly zero: {zeros:.1%}")
    print(f"bytes sent: {state.bytes_sent / state.bytes_uncompressed:.1%} of plain DDP's")
dist.destroy_process_group()
