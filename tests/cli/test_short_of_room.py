"""A full disk, a closed stream or a lack of memory ends a command with one line."""

import json
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full and a cap on the address space")
FIT = "fit rows.svm --loss logistic --l1 0.1 --out model.json"


@pytest.fixture
def shell(tmp_path):
    (tmp_path / "rows.svm").write_text("1 1:1\n-1 2:1\n1 1:1 2:1\n")
    (tmp_path / "wide.svm").write_text("1 1:1\n-1 50000000:1\n")

    def run(words, before=""):
        script = f'{before} THINWIRE_THREADS=1 OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 "$0" -m thinwire {words}'
        done = subprocess.run(["sh", "-c", script, sys.executable], cwd=tmp_path, capture_output=True, text=True)
        assert "Traceback" not in done.stderr and "Exception" not in done.stderr
        return done

    return run


def test_running_out_of_memory_is_one_line(shell):
    done = shell("fit wide.svm --loss logistic --l1 0.1", "ulimit -v 2000000;")
    assert done.returncode == 1 and "thinwire: out of memory" in done.stderr


def test_a_path_past_its_limit_is_refused_before_it_takes_memory(shell):
    done = shell("path wide.svm --loss logistic", "ulimit -v 2000000;")
    assert done.returncode == 2 and "50 models of 50,000,000 coefficients pass the limit" in done.stderr


@pytest.mark.parametrize("buffering", ["", "PYTHONUNBUFFERED=1"])
def test_full_output_is_an_error_but_the_model_is_saved(shell, tmp_path, buffering):
    done = shell(f"{FIT} >/dev/full", buffering)
    assert done.returncode == 2 and "cannot write the output: No space left" in done.stderr
    assert (tmp_path / "model.json").exists()


@pytest.mark.parametrize("redirection", ["2>/dev/full", "2>&-"])
def test_a_full_or_closed_log_costs_no_result(shell, redirection):
    done = shell(f"{FIT} --json {redirection}")
    assert done.returncode == 0 and json.loads(done.stdout)["converged"]


@pytest.mark.parametrize("redirection", [">&-", "| true"])
def test_output_that_nobody_reads_is_no_error(shell, tmp_path, redirection):
    assert "thinwire:" not in shell(f"{FIT} {redirection}").stderr
    assert (tmp_path / "model.json").exists()
