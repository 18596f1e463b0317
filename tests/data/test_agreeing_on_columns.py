import contextlib
import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from one_process import agree, dense, prepared, through_json
from scipy.sparse import csr_array

from thinwire._utils.errors import InputError
from thinwire.data import DataOptions, RareValueError, from_arrays, no_rows, prepare
from thinwire.results.model_file import from_record, to_record

FRAME = pd.DataFrame({"x": [1.25, 2.5, np.nan, 7.75], "t": list("aabb")})
OPTIONS = DataOptions(target_kind="class", missing="mean")


def messages(parts, options, **settings):
    log = []

    def recording(reports, decide):
        log.append((reports, agree(reports, decide)))
        return log[-1][1]

    prepare(parts, options, recording, **settings)
    ((reports, reply),) = log
    return reports, reply


def test_arrays_agree_in_one_round_of_under_thirty_bytes():
    parts = [from_arrays(csr_array((8000, 123)), [-1, 1] * 4000, name="a long name")] * 4
    reports, reply = messages(parts, DataOptions(target_kind="class"))
    assert max(len(json.dumps(message, separators=(",", ":"))) for message in [*reports, reply]) < 30


def test_a_report_has_sums_only_if_cells_may_be_missing():
    assert "11.5" in str(messages([from_arrays(FRAME, [0, 0, 1, 1])], OPTIONS)[0])
    assert "." not in str(messages([from_arrays(FRAME.dropna(), [0, 0, 1])], DataOptions())[0])


@pytest.mark.parametrize(
    "frame, y, message",
    [(FRAME.assign(t=["Ann", "b", "b", "b"]), [0, 0, 1, 1], "column 't'.*--drop"), (FRAME, ["Ann", *"bbb"], "labels")],
)
def test_rare_values_are_refused_before_anything_is_sent(frame, y, message):
    with pytest.raises(RareValueError, match=message) as refusal:
        prepare([from_arrays(frame, y)], OPTIONS, lambda *_: pytest.fail("sent"), min_level_rows=2)
    assert "Ann" not in str(refusal.value)


def test_the_coordinator_names_nodes():
    parts = [from_arrays(np.eye(2), [1, 2]), from_arrays(np.eye(3), [1, 2, 3])]
    with pytest.raises(InputError, match="south has 3 columns but north has 2"):
        prepare(parts, DataOptions(), agree, names=["north", "south"])


@pytest.mark.parametrize("form", [np.asarray, csr_array])
def test_site_intercepts_when_a_node_is_in_another_process(form):
    options, names = DataOptions(site_intercepts=True), ["hub", "in/north.csv", "in/south.csv", "in/west.csv"]
    rows, kept = from_arrays(form([[5.0]]), [1]), {}

    def at_coordinator(reports, decide):
        def at_site(own, _):
            kept["reply"] = agree(reports + own, decide)
            return kept["reply"]

        kept["shards"], _ = prepare([rows], options, at_site)
        return kept["reply"]

    shards, schema = prepare([no_rows("hub"), rows, rows], options, at_coordinator, names=names)
    assert [dense(s.X).tolist() for s in shards + kept["shards"]] == [[], [[5, 0, 0]], [[5, 1, 0]], [[5, 0, 1]]]
    assert schema.features == ["x0", "site=in/south.csv", "site=in/west.csv"] and schema.free_columns == [1, 2]
    assert_array_equal(dense(schema.transform(rows, "west").X), [[5, 0, 1]])
    with pytest.raises(InputError, match="say which"):
        schema.transform(rows)


def test_options_survive_json_and_are_checked():
    assert DataOptions(**through_json({"drop": ("a",), "target": "y"})) == DataOptions(drop=("a",), target="y")
    for bad in {"missing": "median"}, {"drop": "name"}, {"target": 3}, {"positive": ["1"]}:
        with pytest.raises(InputError):
            DataOptions(**bad)


JUNK = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 6) | st.floats() | st.sampled_from([10**400, 1e308, "", "a", "x", "t"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["columns", "site", "a"]), inner),
    max_leaves=4,
)


def damaged(data, value):
    """`value` with one part, at any depth, replaced or repeated."""
    if not isinstance(value, list | dict) or not value or data.draw(st.integers(0, 7)) == 7:
        return value * 2 if isinstance(value, list) and data.draw(st.booleans()) else data.draw(JUNK)
    copy = value.copy()
    key = data.draw(st.sampled_from(list(copy) if isinstance(copy, dict) else range(len(copy))[::-1]))
    copy[key] = damaged(data, copy[key])
    return copy


@pytest.mark.filterwarnings("ignore::thinwire._utils.errors.DataWarning")
@settings(max_examples=300)
@given(st.data(), st.sampled_from(["report", "reply", "model"]))
def test_damaged_messages_and_models_give_an_error_or_valid_shards(data, part):
    rows = from_arrays(FRAME, [0, 0, 1, 1])

    def unreliable(reports, decide):
        reply = decide([reports[0], damaged(data, reports[1]) if part == "report" else reports[1]])
        return damaged(data, reply) if part == "reply" else reply

    with contextlib.suppress(InputError):
        shards, schema = prepare([rows, rows], OPTIONS, unreliable)
        assert np.isfinite(shards[0].y).all()
        if part == "model":
            schema = from_record(damaged(data, to_record(schema)))
            shards = [schema.transform(rows)]
        assert np.isfinite(dense(shards[0].X)).all() and shards[0].X.shape == (4, len(schema.features))


def test_a_model_of_another_format_is_refused():
    _, schema = prepared([from_arrays(np.eye(2), [1, 2])])
    with pytest.raises(InputError, match="another version"):
        from_record(to_record(schema) | {"format": 3})
