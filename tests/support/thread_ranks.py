"""Ranks of torch.distributed as threads of one process, each with a real gloo group over the loopback interface."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch
import torch.distributed as dist


class ThreadRanks:
    def __init__(self, count, patience=60):
        self._pool, store = ThreadPoolExecutor(count), dist.HashStore()

        def connect(rank):
            options = dist.ProcessGroupGloo._Options()
            options._devices, options._threads = [dist.ProcessGroupGloo.create_device("127.0.0.1")], 1
            options._timeout = timedelta(seconds=patience)
            group, gloo = dist.ProcessGroup(store, rank, count), dist.ProcessGroup.BackendType.GLOO
            group._register_backend(torch.device("cpu"), gloo, dist.ProcessGroupGloo(store, rank, count, options))
            group._set_default_backend(gloo)
            return group

        self.groups = self.each(connect, range(count))

    def each(self, work, *arguments):
        """`work` on all ranks at once. Each argument has an item for each rank; by default, its group."""
        return list(self._pool.map(work, *arguments or [self.groups]))
