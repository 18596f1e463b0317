"""Train with AdamW on handwritten digits, with ranks that hold different classes and different numbers of images.

    torchrun --standalone --nproc-per-node 2 examples/torch_compressed_updates.py

The data is scikit-learn's copy of the UCI optical digits (Alpaydin and Kaynak), so nothing is downloaded.
"""

import os

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn

import thinwire

EPOCHS, BATCH = 8, 16

on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu")
dist.init_process_group("nccl" if on_gpus else "gloo", device_id=device if on_gpus else None)
rank, ranks = dist.get_rank(), dist.get_world_size()

pixels, digits = load_digits(return_X_y=True)
images = torch.tensor((pixels - pixels.mean(0)) / 8, dtype=torch.float32, device=device)
labels = torch.tensor(digits, device=device)
torch.manual_seed(0)
test, train = torch.randperm(len(labels)).to(device).tensor_split([300])
own = train[labels[train] % ranks == rank]

model = nn.Sequential(nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 10)).to(device)  # no DistributedDataParallel
optimizer = thinwire.torch.CompressedUpdates(torch.optim.AdamW(model.parameters()))

for _ in range(EPOCHS):
    for batch in own[torch.randperm(len(own))].split(BATCH):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimizer.step()
    optimizer.synchronize()  # on every rank, before the model is evaluated or saved

if rank == 0:
    accuracy = (model(images[test]).argmax(1) == labels[test]).float().mean()
    print(f"test accuracy: {accuracy:.1%}")
    print(f"bytes sent: {optimizer.bytes_sent / optimizer.bytes_uncompressed:.2%} of plain DDP's")
dist.destroy_process_group()
