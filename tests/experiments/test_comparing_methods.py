import csv
import math
import subprocess
import sys
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest

import thinwire
from thinwire.experiments import compare, plot_histories
from thinwire.experiments.comparison import FILES
from thinwire.experiments.tracing import Cost, tune
from thinwire.methods import ECLK, METHODS, EControlDA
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
        assert run.errors.min() >= 0 and not any((np.diff(cost) < 0).any() for cost in run.costs)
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


@pytest.mark.parametrize(("best", "found", "at_edge"), [(7, 7, False), (-6, -6, False), (40, 12, True)])
def test_tuning_goes_on_past_its_edge_or_says_that_it_stopped_there(best, found, at_edge):
    def attempt(factor, rounds):
        cost = Cost(rounds=100 + abs(math.log2(factor) - best))
        return SimpleNamespace(factor=factor, score=cost, to_target=cost, total=cost, stopped_by="")

    tuned = tune(attempt, 3, 1000, spare=10)
    assert (tuned.factor, tuned.at_edge) == (2.0**found, at_edge)


def test_the_table_shows_an_edge(rows_file):
    comparison = compare([rows_file], [FISTA(step_factor=2**-20)], tune=2, max_rounds=20, **PROBLEM)
    assert "(edge)" in comparison.table()[1][2] and "stopped at the edge" in str(comparison)


def test_plain_treats_every_method_alike(rows_file):
    comparison = compare([rows_file], list(METHODS), plain=True, max_rounds=40, **PROBLEM)
    assert "always scales" in comparison.refusals["auto"] and len(comparison.traces) > 12
    assert {record["given"] for record in comparison.summary()} == {"only the update rule", None}
    by_hand = {"eclk": ECLK(mu=0.01, guard=False), "fista": FISTA(restarts=False, precondition=False)}
    expected = compare([rows_file], by_hand, max_rounds=40, **PROBLEM).traces
    for ours, theirs in (("eclk topk:0.1", "eclk"), ("fista", "fista")):
        np.testing.assert_array_equal(comparison.traces[ours][0].objectives, expected[theirs][0].objectives)


def test_unequal_treatment_is_shown(rows_file):
    notes = compare([rows_file], "eclk,fista", method_options={"mu": 0.01}, max_rounds=20, **PROBLEM).notes()
    assert {"Given adaptive step: eclk topk:0.1.", "Given scaled columns, restarts: fista."} <= set(notes)
    assert any(note.startswith("Only some methods had scaled columns") for note in notes)


def test_a_method_that_bypasses_the_network_is_warned_about(rows_file):
    @dataclass(frozen=True)
    class Cheat(FISTA):
        name = "cheat"

        def step(self, run, state):
            gradient = run.problem.evaluate(state.x)[1].sum(axis=0)
            state.x = run.problem.penalty.prox(state.x - state.h * gradient, state.h)

    class Honest(FISTA):
        name = "honest"

    with pytest.warns(UserWarning, match="steps of cheat send nothing") as caught:
        comparison = compare([rows_file], [Cheat(), Honest()], max_rounds=60, **PROBLEM)
    assert len(caught) == 1 and "send nothing" in str(comparison)


@pytest.mark.parametrize("intercept", [True, False])
def test_gradients_are_counted_in_passes_and_axes_can_be_linear(intercept):
    X = 1 + np.random.default_rng(0).standard_normal((200, 3))
    methods = {"full": FISTA(), "tenth": EF21(batch=10), "admm": "ds-admm"}
    comparison = compare([(X, X[:, 0] ** 2)], methods, nodes=2, l2=0.1, intercept=intercept, max_rounds=60)
    for label, share in (("full", 1), ("tenth", 0.1)):  # a step that is followed by no check
        assert np.diff(comparison.traces[label][0].costs.gradients[:8]).min() == pytest.approx(share)
    assert comparison.summary()[2]["gradients"] is None
    (ax,) = comparison.plot("gradients", x_scale="linear").axes
    assert ax.get_xscale() == "linear" and [line.get_label() for line in ax.lines] == ["full", "tenth"]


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
        ({"plain": True, "method_options": {"precondition": True}}, "turns precondition off"),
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
