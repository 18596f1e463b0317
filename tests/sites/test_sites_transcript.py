"""The wire format is that of the recording.

If these tests fail, a site of the last release would misread this code's messages. Raise `frames.PROTOCOL`, and record
again with `python tests/sites/transcript.py`.
"""

import json

import numpy as np
import pytest
from transcript import FILE, JOBS, are_alike, envelope, read_rows, replay, sites_for

from thinwire.methods.auto.tuning import TUNING
from thinwire.network.remote import frames
from thinwire.sites.request import Request

RECORDING = json.loads(FILE.read_text())
ROWS = read_rows(RECORDING["rows"])


def test_the_recording_is_of_this_protocol():
    assert RECORDING["protocol"] == frames.PROTOCOL
    assert RECORDING["envelope"] == envelope()
    assert {name: job["request"] for name, job in RECORDING["jobs"].items()} == {
        name: Request.make(settings, False, sites_for(settings)).text for name, (_, settings) in JOBS.items()
    }


@pytest.mark.parametrize("name", JOBS)
@pytest.mark.parametrize("last_bit", [0, 1])
def test_a_site_answers_as_recorded(name, last_bit):
    """Rows that differ in their last bit stand in for another processor's rounding."""
    factors = 1 + last_bit * np.finfo(float).eps * np.random.default_rng(0).integers(-1, 2, len(ROWS))
    replay(RECORDING["jobs"][name], ROWS.assign(**{column: ROWS[column] * factors for column in ("a", "b", "level")}))


@pytest.mark.parametrize(
    ("constant", "value", "name"),
    [("thinwire.selection.folds.STREAM", 101, "path"), ("thinwire.protocols.setup.WIDE", 2, "penalised")],
)
def test_a_changed_constant_is_noticed(monkeypatch, constant, value, name):
    monkeypatch.setattr(constant, value)
    with pytest.raises(AssertionError, match="message"):
        replay(RECORDING["jobs"][name], ROWS)


@pytest.mark.parametrize(
    ("constant", "value", "name"),
    [
        ("first_precision", 4e-3, "penalised"),
        ("restart_precision", 6e-4, "path"),
        ("finest_restart", 0.9, "path"),
        ("inactive_error", 0.125, "path"),
    ],
)
def test_a_changed_constant_of_auto_is_noticed(monkeypatch, constant, value, name):
    monkeypatch.setitem(vars(TUNING), constant, value)
    with pytest.raises(AssertionError, match="message"):
        replay(RECORDING["jobs"][name], ROWS)


def test_only_the_last_bits_of_numbers_may_differ():
    numbers, packed = np.array([0.3, -7.0, 1e-17]), b"\x01\x02\x03"
    message = numbers.tobytes() + packed
    assert are_alike(message, (numbers + 1e-15).tobytes() + packed) and are_alike(b"[0.3]", b"[0.30000000000000004]")
    for other in (numbers * 1.000001).tobytes() + packed, numbers[::-1].tobytes() + packed, message[:-1] + b"\x04":
        assert not are_alike(message, other)
    assert not are_alike(message, message + b"\0") and not are_alike(b'[1,{"a":2}]', b'[1,{"b":2}]')
