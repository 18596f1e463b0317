import csv
import gzip
import subprocess
import sys

import numpy as np
import pytest
from scipy.optimize import approx_fprime
from sklearn.datasets import dump_svmlight_file

import thinwire
from thinwire.experiments.reproductions import datasets, reproduce
from thinwire.experiments.reproductions.softmax import SIZE, VARIANCE, Softmax

pytest.importorskip("matplotlib")


def verdicts(rerun):
    return {claim.text: claim.verdict for claim in rerun.claims}


def write_images(folder, part, count):
    labels = (np.arange(count) % 10).astype(np.uint8)
    images = 255 * (np.arange(784) % 10 == labels[:, None]).astype(np.uint8)
    (folder / f"{part}-images-idx3-ubyte.gz").write_bytes(gzip.compress(bytes(16) + images.tobytes(), 1))
    (folder / f"{part}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(bytes(8) + labels.tobytes(), 1))


def test_econtrol_da(tmp_path):
    write_images(tmp_path, "train", 1000)
    write_images(tmp_path, "t10k", 10_000)
    rerun = reproduce("econtrol-da", tmp_path / "out", tmp_path, quick=True)
    found = verdicts(rerun)
    assert found["Classical error feedback stalls on a composite problem, and this method does not"] == "yes"
    assert [verdict for text, verdict in found.items() if "1/n" in text] == ["yes", "no"]
    assert {row[3] for row in rerun.tables["fashion-mnist"][1:]} == {"100.0%"}
    assert len(list((tmp_path / "out").glob("*.png"))) == len(list((tmp_path / "out").glob("*.pdf"))) == 4


def test_ds_admm_with_one_of_its_data_sets(tmp_path):
    dump_svmlight_file(*datasets.binary_features(120, 10), str(tmp_path / "a9a"), zero_based=False)
    rerun = reproduce("ds-admm", tmp_path / "out", tmp_path, quick=True)
    assert len(rerun.skipped) == 1 and rerun.skipped[0].startswith("a1a: download https://")
    assert len(rerun.tables["comparison"]) == 1 + 2 * 5
    assert list(verdicts(rerun).values())[-3:] == ["yes"] * 3


def test_eclk_through_the_command_with_no_data(tmp_path):
    words = [sys.executable, "-m", "thinwire", "reproduce", "eclk", "--quick", "--out", tmp_path]
    done = subprocess.run(words, capture_output=True, text=True, check=True)
    assert done.stdout.count("skipped: ") == 3 and "generated data" in done.stdout
    claims = list(csv.DictReader((tmp_path / "eclk-claims.csv").read_text().splitlines()))
    found = {row["claim"]: row["reproduced"] for row in claims}
    assert found["ECLK Top10 needs fewer rounds than EC-SGD"] == "yes (quick run: not settled)"


def test_the_softmax_gradient_and_its_noise():
    x, problem = np.random.default_rng(0).normal(0, 0.01, SIZE), Softmax(50, np.zeros(SIZE))
    exact, noisy = problem.evaluate(x)[1], problem.evaluate(x, 1, np.arange(50, dtype=np.uint64))[1]
    np.testing.assert_allclose(exact.sum(axis=0), approx_fprime(x, lambda x: problem.evaluate(x)[0].sum()), atol=1e-5)
    assert ((50 * (noisy - exact)) ** 2).sum(axis=1).mean() == pytest.approx(VARIANCE, rel=0.05)


def test_bad_input(tmp_path):
    with pytest.raises(thinwire.InputError, match="unknown paper"):
        reproduce("admm", tmp_path)
    with pytest.raises(thinwire.InputError, match="not a folder"):
        reproduce("eclk", tmp_path, tmp_path / "absent")
    write_images(tmp_path, "train", 5)
    with pytest.raises(thinwire.InputError, match="train-images"):
        datasets.read_fashion_mnist(tmp_path, "train", 6)
