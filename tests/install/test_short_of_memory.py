import subprocess
import sys

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="needs a cap on the address space")
def test_running_out_of_memory_is_one_line(tmp_path):
    (tmp_path / "wide.svm").write_text("1 1:1\n-1 50000000:1\n")
    threads = "THINWIRE_THREADS=1 OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1"
    script = f'ulimit -v 2000000; {threads} "$0" -m thinwire fit wide.svm --loss logistic --l1 0.1'
    done = subprocess.run(["sh", "-c", script, sys.executable], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1
    assert "thinwire: out of memory" in done.stderr and "Traceback" not in done.stderr
