import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("torch")


def percentages_printed_by(name):
    example = Path(__file__).parents[2] / "examples" / name
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    done = subprocess.run([*torchrun, *loopback, example], env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return map(float, re.findall(r"([\d.]+)%", done.stdout))


def test_compressed_updates_learn_from_unequal_ranks_in_few_bytes():
    accuracy, traffic = percentages_printed_by("torch_compressed_updates.py")
    assert accuracy > 90 and traffic < 1.2


def test_the_hook_learns_a_sparse_network_in_few_bytes():
    accuracy, zeros, traffic = percentages_printed_by("torch_sparse_training.py")
    assert accuracy > 90 and zeros > 70 and traffic < 3
