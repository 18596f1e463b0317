"""Where compiled kernels are kept, when the install is read-only or many processes start together."""

import os
import subprocess
import sys

import pytest

from thinwire._utils import jit

KERNEL = "from thinwire._utils.jit import kernel\n\n@kernel\ndef double(x):\n    return 2 * x\n"
# Root may write anywhere, so the folder beside the source is refused by hand, as a read-only install refuses it.
READ_ONLY = """
import os
make = os.makedirs
def refuse(path, *args, **options):
    if os.path.basename(path) == "__pycache__":
        raise PermissionError(path)
    make(path, *args, **options)
os.makedirs = refuse
import doubling, thinwire.problem.losses as losses
print(doubling.double(21), len(doubling.double.stats.cache_hits), losses.Squared().address > 0)
"""


def run(code, folder, **variables):
    (folder / "doubling.py").exists() or (folder / "doubling.py").write_text(KERNEL)
    environment = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    environment |= {name: str(value) for name, value in variables.items()}
    command = [sys.executable, "-c", code]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=True)


def test_a_read_only_install_caches_under_the_home_folder(tmp_path):
    home = {"HOME": tmp_path / "home", "XDG_CACHE_HOME": tmp_path / "home"}
    assert [run(READ_ONLY, tmp_path, **home).stdout for _ in range(2)] == ["42 0 True\n", "42 1 True\n"]


def test_with_no_writable_home_kernels_still_run_and_leave_nothing(tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    done = run(READ_ONLY, tmp_path, HOME=os.devnull, XDG_CACHE_HOME=os.devnull, TMPDIR=scratch)
    assert done.stdout == "42 0 True\n"
    assert "NUMBA_CACHE_DIR" in done.stderr
    assert not list(scratch.iterdir())


@pytest.mark.parametrize("last_index", [0, 1])
def test_processes_that_save_at_once_never_swap_their_code(tmp_path, last_index):
    files = jit._SharedFiles(str(tmp_path), "kernel", 0)
    indexes = []
    for key in "dense", "sparse":  # each finds no index, as if the other had not yet written one
        files.flush()
        files.save(key, f"code for {key}")
        indexes.append(files._load_index())
    files._save_index(indexes[last_index])
    key = ("dense", "sparse")[last_index]
    assert files.load(key) == f"code for {key}"
