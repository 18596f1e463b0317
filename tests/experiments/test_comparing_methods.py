import csv
import math
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import thinwire
from thinwire.experiments import compare, plot_histories
from thinwire.experiments.comparison import FILES
from thinwire.experiments.tracing import Cost, tune
from thinwire.methods import METHODS, EControlDA
from thinwire.methods.baselines import EF21, FISTA, NIDS

pytest.importorskip("matplotlib")
PROBLEM = {"loss": "logistic", "l1": 0.01, "l2": 0.01, "nodes": 4}


def command(*words):
    return subprocess.run(
        [sys.executable, "-m", "thinwire", "compare", *map(str, words)], capture_output=True, text=True
    )


def read(path):
    return list(csv.DictReader(path.read_text().splitlines()))


@pytest.mark.filterwarnings("ignore::thinwire.NotConvergedWarning")
def test_measuring_changes_no_run(rows_file):
    comparison = compare([rows_file], list(METHODS), max_rounds=1500, **PROBLEM)
    assert len(comparison.traces) == len(METHODS)
    for (run,) in comparison.traces.values():
        fit = thinwire.fit([rows_file], method=run.method, max_rounds=1500, **PROBLEM)
        assert (run.total.rounds, run.total.bytes, run.converged) == (fit.rounds, fit.bytes_per_link, fit.converged)
        assert run.errors.min() >= 0 and all((np.diff(cost) >= 0).all() for cost in run.costs)
        assert not run.converged or run.to_target.rounds <= fit.rounds


def test_divergence_and_refusals_are_rows(rows_file, tmp_path):
    wild = {f"wild {kind.name}": kind(step_factor=1e4) for kind in (EF21, FISTA, NIDS)}
    methods = wild | {"=1+1 $\\bad{$\x1b[2J": "fista", "diana": "diana"}
    comparison = compare([rows_file], methods, "topk:2", **PROBLEM | {"loss": "squared", "l2": 0})
    assert [row[1] for row in comparison.table()[1:]] == ["diverged"] * 3 + ["converged", "refused"]
    comparison.save(tmp_path)
    summary = read(tmp_path / "summary.csv")
    assert summary[3]["method"] == "'=1+1 $\\bad{$\\x1b[2J" and "unbiased" in summary[4]["outcome"]
    assert summary[0]["rounds_to_tol"] == ""


def test_compressors_seeds_options_and_the_topology_go_where_they_apply(rows_file):
    methods, options = "eclk,eclk@sign,l-katyusha,ds-admm", {"p": 0.5}
    comparison = compare(
        [rows_file], methods, ["topk:2", "randk:6"], seeds=2, topology="ring", method_options=options, **PROBLEM
    )
    assert list(comparison.traces) == ["eclk topk:2", "eclk randk:6", "eclk sign", "l-katyusha", "ds-admm"]
    first, second = comparison.traces["eclk randk:6"]
    assert first.method.p == 0.5 and first.objectives[5] != second.objectives[5]
    ring = thinwire.fit([rows_file], method="ds-admm", topology="ring", **PROBLEM)
    assert [run.total.bytes for run in comparison.traces["ds-admm"]] == [ring.bytes_per_link] * 2


def test_tuning_mends_a_poor_step_from_either_side(rows_file):
    methods = {"short": EF21(step_factor=1 / 16), "long": EF21(step_factor=256)}
    problem = PROBLEM | {"loss": "squared", "max_rounds": 400}
    untuned, tuned = (compare([rows_file], methods, tune=trials, **problem).traces for trials in (0, 8))
    assert not any(run.converged for (run,) in untuned.values()) and all(run.converged for (run,) in tuned.values())


@pytest.mark.parametrize("best", [-3, 0, 4])
def test_tuning_climbs_to_the_best_power_within_its_trials(best):
    tried = []

    def attempt(factor, rounds):
        tried.append(factor)
        cost = Cost(rounds=100 + abs(math.log2(factor) - best))
        return SimpleNamespace(factor=factor, score=cost, to_target=cost, total=cost, stopped_by="")

    assert tune(attempt, 6, 1000).factor == 2.0**best and len(set(tried)) == len(tried) == 6


def test_an_exact_fit_is_measured_against_the_start():
    X = np.random.default_rng(0).standard_normal((40, 3))
    (run,) = compare([(X, X @ [1.0, 2, 3])], "fista", nodes=2).traces["fista"]
    assert run.errors[0] < 1 and run.to_target.rounds < 100


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"methods": "eclk,nonesuch"}, "unknown method"),
        ({"methods": []}, "at least one"),
        ({"methods": [EControlDA(), EControlDA(eta=0.1)]}, "listed twice"),
        ({"compressors": "top"}, "unknown compressor"),
        ({"methods": "fista", "compressors": "sign"}, "none of these methods"),
        ({"method_options": {"beta": 1}}, "none of these methods"),
        ({"loss": "hinge"}, "cannot fit the hinge loss"),
        ({"topology": "ring"}, "none of these methods"),
        ({"seeds": 0}, "seeds must be"),
        ({"bandwidth_mbit": 0}, "bandwidth"),
        ({"methods": "eclk,ds-admm", "topology": "torus"}, "unknown topology"),
        ({"groups": 0}, "does nothing"),
    ],
)
def test_bad_input_is_refused_before_any_run(rows_file, arguments, message):
    with pytest.raises(thinwire.InputError, match=message):
        compare([rows_file], **PROBLEM | {"methods": "eclk", "announce": pytest.fail} | arguments)


def test_the_command(rows_file, tmp_path):
    out, options = tmp_path / "new" / "folder", ["--loss", "logistic", "--l2", 0.01, "--nodes", 4, "--seeds", 2]
    done = command(rows_file, "--methods", "auto, eclk", "--out", out, "--latency", 100, "--bandwidth", 2, *options)
    assert done.returncode == 0 and "eclk topk:0.1  converged" in done.stdout
    assert sorted(path.name for path in out.iterdir()) == sorted(FILES)
    assert len(read(out / "summary.csv")) == 4
    for row in read(out / "histories.csv"):
        waiting = 0.1 * int(row["rounds"]) + 8 * int(row["bytes_per_link"]) / 2e6
        assert float(row["modelled_seconds"]) == pytest.approx(float(row["seconds"]) + waiting)


def test_the_command_does_not_write_over_its_input(tmp_path):
    (data := tmp_path / "summary.csv").write_text("x,y\n1,2\n2,3\n")
    done = command(data, "--target", "y", "--methods", "fista", "--out", tmp_path)
    assert done.returncode == 2 and "one of the input files" in done.stderr and data.read_text().startswith("x,y")


def test_histories_are_plotted_from_python(rows_file, tmp_path):
    fits = [thinwire.fit([rows_file], method=method, **PROBLEM) for method in ("auto", "eclk")]
    figure = plot_histories(fits, "bytes", optimum=0.1, path=tmp_path / "histories.svg")
    for line, fit in zip(figure.axes[0].lines, fits, strict=True):
        expected = [(entry["bytes_per_link"], entry["objective"] / 0.1 - 1) for entry in fit.history]
        np.testing.assert_allclose(line.get_xydata(), expected)
    assert b"<svg" in (tmp_path / "histories.svg").read_bytes()
    assert plot_histories({"_mine": fits[0].history}).legends[0].get_texts()[0].get_text() == "_mine"
    with pytest.raises(thinwire.InputError, match="must end in"):
        plot_histories(fits[0], path=tmp_path / "histories.doc")
