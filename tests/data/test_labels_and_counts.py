"""Classes that nodes share, levels in new rows, and the account of what became of the rows."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from one_process import agree, prepared

import thinwire
from thinwire._utils.errors import DataWarning, InputError
from thinwire.data import DataOptions, RareValueError, from_arrays, prepare
from thinwire.results.model_file import to_record


def nodes(*labels):
    return [from_arrays(pd.DataFrame({"t": "a", "y": list(own)}), None) for own in labels]


def classes(*labels, **options):
    return prepared(nodes(*labels), target="y", target_kind="class", **options)[1].classes


@pytest.mark.parametrize(
    "north, south",
    [(["Yes", "No"], "YN"), ([0, 1], [1, 2]), ([1, 0], ["ill", "well"]), ([1, 0], [1, -1]), (["a"], [1])],
)
@pytest.mark.parametrize("option", ["none", "positive", "categorical"])
def test_labels_in_two_codings_are_refused(north, south, option):
    options = {"none": {}, "positive": {"positive": north[:1]}, "categorical": {"categorical": ["t"]}}[option]
    with pytest.raises(InputError, match=r"at node 0 but .* at node 1; code them alike"):
        classes(north, south, **options)


@pytest.mark.parametrize(
    "labels, options, expected",
    [
        (["abc", "ab", "c"], {}, list("abc")),
        (["a", "b", "c"], {}, list("abc")),
        (["ab", "bc", "ac"], {}, list("abc")),
        (["ab", "cd"], {"many_classes": True}, list("abcd")),
        (["ab", "cd"], {"categorical": ["y"]}, list("abcd")),
        ([[0, 1, 2], [0, 1, 3]], {"positive": [1, 2, 3]}, [0, 1]),
        ([["Yes", "No"], ["yes", "no"]], {"positive": ["yes"]}, [0, 1]),
    ],
)
def test_nodes_may_lack_classes(labels, options, expected):
    assert classes(*labels, **options) == expected


def test_a_sorted_split_of_one_table_keeps_its_classes_together():
    table = pd.DataFrame({"x": np.arange(12.0) % 5, "y": list("abc") * 4})
    settings = {"target": "y", "loss": "logistic", "l2": 1.0, "nodes": 2, "split": "sorted"}
    result = thinwire.fit([table], **settings)
    assert result.classes == list("abc") and not result.model.schema.counts.by_node
    with pytest.raises(InputError, match="code them alike"):
        thinwire.fit([table[table.y < "c"], table[table.y > "a"]], **settings)


def test_fractions_and_absent_positive_labels_are_refused():
    with pytest.raises(InputError, match=r"'y' has fractions such as 0\.5"):
        classes([0, 0.5, 1])
    with pytest.raises(InputError, match="no row has the label 'c'"):
        classes("ab", positive=["a", "c"])


def test_labels_in_another_coding_are_not_evaluated_as_negative():
    table = pd.DataFrame({"x": np.arange(6.0), "y": ["Yes", "No"] * 3})
    result = thinwire.fit([table], target="y", loss="logistic", l2=1.0, positive=["Yes"])
    assert thinwire.evaluate(result, table.assign(y=table.y.str.upper())) == thinwire.evaluate(result, table)
    with pytest.raises(InputError, match="a label that the model lacks"):
        thinwire.evaluate(result, table.assign(y=table.y.str[0]))


def sent(parts, min_rows, **options):
    """What the nodes send, or the error that they raise instead."""
    heard = []

    def listening(reports, decide):
        heard.append(reports)
        return agree(reports, decide)

    try:
        prepare(parts, DataOptions(**options), listening, min_rows)
    except InputError as error:
        heard.append(error)
    return heard[0]


@given(st.text("abc", min_size=1), st.sampled_from("abcd"))
def test_what_a_node_sends_does_not_depend_on_the_positive_labels(labels, named):
    plain, probed = (sent(nodes(labels), 2, target="y", target_kind="class", positive=p) for p in ([], [named]))
    assert repr(plain) == repr(probed)
    assert isinstance(plain, RareValueError) == (1 in map(labels.count, labels))


def test_a_mean_of_few_cells_is_not_sent():
    frame = pd.DataFrame({"load": [48213, 7, 7, np.nan], "y": 1.0, "w": [1, 0, 0, 1]})
    refusal = sent([from_arrays(frame, None)], 2, target="y", weights="w", missing="mean")
    assert isinstance(refusal, RareValueError) and "'load'" in str(refusal) and "48213" not in str(refusal)


@given(st.integers(0, 99), st.sampled_from(["drop", "mean"]))
def test_counts_are_those_of_pandas(seed, missing):
    draw = np.random.default_rng(seed)
    table = pd.DataFrame(draw.integers(0, 3, (90, 4)), columns=list("abwy")).mask(
        draw.random((90, 4)) < [0.1, 0.1, 0, 0.1]
    )
    parts = [from_arrays(table[:50], None, name="north"), from_arrays(table[50:], None, name="south")]
    options = DataOptions(target="y", weights="w", target_kind="class", positive=("1", "2"), missing=missing)
    counts = prepare(parts, options, agree)[1].counts
    for found, rows in zip([counts, *counts.by_node], [table, table[:50], table[50:]], strict=True):
        kept = rows.dropna(subset="y" if missing == "mean" else None)
        used = kept[kept.w > 0]
        assert (found.used, found.dropped, found.zero_weight) == (len(used), len(rows) - len(kept), sum(kept.w == 0))
        assert (found.filled_rows, found.filled_cells) == (used.isna().any(axis=1).sum(), used.isna().sum().sum())
        assert found.classes == [sum(used.y == 0), sum(used.y > 0)]
    assert counts.members == [[0], [1, 2]] and not counts.withheld


def test_small_counts_are_withheld_and_only_the_coordinator_has_counts_by_node():
    def rows(holes):
        return from_arrays(np.r_[np.full(holes, np.nan), 1:9][:, None], np.ones(holes + 8))

    options, replies = DataOptions(missing="drop"), []

    def recording(reports, decide):
        replies.append(agree(reports, decide))
        return replies[0]

    coordinator = prepare([rows(0), rows(2), rows(3)], options, recording, 3)[1]
    site = prepare([rows(2)], options, lambda *_: replies[0], 3)[1]
    assert [node.dropped for node in coordinator.counts.by_node] == [None, None, 3]
    assert (site.counts.dropped, site.counts.withheld, site.counts.by_node) == (3, ["dropped"], [])
    assert to_record(site) == to_record(coordinator) | {"nodes": []}


TRIAL = pd.DataFrame({"arm": list("abcabcabcabc"), "sex": ["Male", "Female"] * 6, "y": np.arange(12.0) ** 2})


@pytest.mark.parametrize("by_site", [False, True])
def test_without_an_intercept_the_fit_is_the_same(by_site):
    data = [TRIAL[:7], TRIAL[7:]]
    usual, bare = (
        thinwire.fit(data, target="y", intercept=i, site_intercepts=by_site, tol=1e-12) for i in (True, False)
    )
    assert len(bare.features) == len(usual.features) + 1
    assert ("site=node 0" if by_site else "arm=a") in bare.features
    assert_allclose(bare.predict(TRIAL, site="node 0"), usual.predict(TRIAL, site="node 0"), atol=1e-3)


def test_new_rows_may_spell_levels_in_another_case_and_unseen_ones_are_counted():
    model = thinwire.fit([TRIAL], target="y").model
    assert_array_equal(model.predict(TRIAL.assign(sex=TRIAL.sex.str.upper())), model.predict(TRIAL))
    with pytest.warns(DataWarning, match="'arm' .* such as 'z', in 4 of 12 rows, which count as 'a'"):
        assert_array_equal(model.predict(TRIAL.replace("a", "z")), model.predict(TRIAL))


def test_a_model_with_an_offset_needs_one(tmp_path):
    X, y = TRIAL[["arm"]], TRIAL.y
    thinwire.fit([(X, y, None, y / 2)]).save(tmp_path / "model.json")
    model = thinwire.Model.load(tmp_path / "model.json")
    assert model.schema.has_offset and not model.schema.has_weights
    for use in (lambda: model.predict(X)), (lambda: thinwire.evaluate(model, [(X, y)])):
        with pytest.raises(InputError, match="offset"):
            use()
    X.to_csv(tmp_path / "new.csv", index=False)
    plain = replace(model, schema=replace(model.schema, has_offset=False))
    assert_allclose(model.predict(tmp_path / "new.csv", offset=y), plain.predict(X) + y)
