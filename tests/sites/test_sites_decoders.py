"""Whatever a peer sends, a decoder returns a checked value or raises an error that names the fault."""

import json
from collections import deque
from contextlib import suppress
from dataclasses import fields

import numpy as np
import pytest
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

from thinwire import NodeError, Settings, ThinwireError
from thinwire._utils.errors import MessageError
from thinwire.data import from_arrays
from thinwire.network import Engine, LocalEngine
from thinwire.network.remote import frames
from thinwire.network.remote.frames import Frame, Kind
from thinwire.network.remote.link import Link
from thinwire.runtime.job import Job
from thinwire.sites.request import PLAN, REFUSED, SENT, Request

many = hypothesis_settings(max_examples=300)
WORDS = st.sampled_from(["eclk", "auto", "ds-admm", "logistic", "topk:1", "batch", "pairs", "/etc/passwd", "os.system"])
LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4) | WORDS
VALUES = st.recursive(LEAVES, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner), max_leaves=6)


@many
@given(st.binary(max_size=12) | st.builds(frames.HEADER.pack, *[st.integers(0, 4)] * 4))
def test_frames(message):
    link = Link("token")
    connection, _ = link.connect(0)
    try:
        frame = link.accept(connection, message)
    except MessageError:
        assert link.receive(0) is None
    else:
        assert frame.encode(0) == message and link.receive(0) == frame


@many
@given(
    st.sampled_from([frames.Hello, frames.Welcome, frames.Start]),
    st.binary() | st.lists(VALUES, max_size=4).map(lambda items: json.dumps([frames.PROTOCOL, *items]).encode()),
)
def test_greetings(kind, message):
    with suppress(MessageError):
        assert list(map(type, frames.decode(kind, message))) == list(kind.__annotations__.values())


@many
@given(
    st.dictionaries(st.sampled_from(sorted(SENT | set(REFUSED))), VALUES, max_size=2) | VALUES,
    st.none() | st.dictionaries(st.sampled_from(sorted(PLAN)), VALUES, max_size=2) | VALUES,
)
def test_requests(given, steps):
    with suppress(NodeError):
        settings = Request.decode(json.dumps([given, steps, 2, None])).settings
        assert settings.graph is None and settings.penalty is None and settings.nodes is None


def test_a_site_takes_no_path_and_no_code(tmp_path):
    (edges := tmp_path / "edges.txt").write_text("0 1\n")
    for hostile in ({"topology": str(edges)}, {"method": "os.system"}, {"loss": "builtins.eval"}, {"penalty": "x"}):
        with pytest.raises(NodeError, match="cannot be used"):
            Request.decode(json.dumps([hostile, None, 2, None]))
    with pytest.raises(NodeError):
        Request.decode("[" * 100_000)


def test_each_setting_is_either_sent_or_refused():
    assert {setting.name for setting in fields(Settings)} == SENT | set(REFUSED)


@given(st.lists(st.sampled_from(["send", "send", "carry", "carry", "cut"]), max_size=60), st.randoms())
def test_a_link_delivers_each_frame_once_and_in_order_however_it_is_cut(events, random):
    ends, sent = [Link(""), Link("")], [[], []]

    def connect():
        numbers = [end.connect(other.received)[0] for end, other in zip(ends, ends[::-1], strict=True)]
        unsent = [len(sent[side]) - ends[1 - side].received for side in (0, 1)]
        return numbers, [end.outgoing(number) for end, number in zip(ends, numbers, strict=True)], unsent

    numbers, streams, unsent = connect()
    for event, side in [(event, random.randrange(2)) for event in events] + [("carry", 0), ("carry", 1)] * 60:
        if event == "send":
            sent[side].append(Frame(Kind.DATA, 0, 0, bytes([len(sent[side])])))
            ends[side].send(sent[side][-1])
            unsent[side] += 1
        elif event == "cut":
            for _ in range(unsent[side]):
                next(streams[side])  # lost on the way
            numbers, streams, unsent = connect()
        elif unsent[side]:
            ends[1 - side].accept(numbers[1 - side], next(streams[side]))
            unsent[side] -= 1
    for side, end in enumerate(ends[::-1]):
        assert [end.receive(0) for _ in range(len(sent[side]) + 1)] == [*sent[side], None]


class Recorder(LocalEngine):
    gather_rows = Engine.gather_rows

    def __init__(self):
        super().__init__(2)
        self.heard = [[], []]  # by the coordinator, and by the site

    def gather(self, messages):
        self.heard[0].append(messages[1])
        return messages

    def broadcast(self, message):
        self.heard[1].append(message)
        return message


class Playback(Engine):
    """One of two processes, whose peer repeats a recording."""

    is_trusted = False

    def __init__(self, rank, messages):
        super().__init__([1, 1], rank)
        self.messages = deque(messages)

    def gather(self, messages):
        return None if self.rank else [*messages, self._next()]

    def broadcast(self, message):
        return self._next() if self.rank else message

    def _next(self):
        if not self.messages:
            raise NodeError("the peer has gone")
        return self.messages.popleft()


def damaged(message, generator):
    spoilt, at = bytearray(message or b"\0"), generator.integers(len(message) or 1)
    match generator.integers(5):
        case 0:
            return message[:at]
        case 1:
            return message + generator.bytes(generator.integers(1, 9))
        case 2:
            return generator.bytes(len(message))
        case 3:
            spoilt[at // 8 * 8 : at // 8 * 8 + 8] = generator.choice([np.nan, np.inf, -np.inf, -1.0, 1e300]).tobytes()
        case 4:
            spoilt[at] ^= 1 << generator.integers(8)
    return bytes(spoilt)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("method", ["auto", "econtrol-da", "eclk"])
def test_a_damaged_message_ends_in_a_plain_error_or_a_finite_model(shards, method, rank, trials=60):
    settings = Settings(loss="logistic", l1=0.01, l2=0.01, method=method, max_rounds=14, class_weight="balanced")
    rows, recorder, generator = [from_arrays(*shard) for shard in shards[:2]], Recorder(), np.random.default_rng(0)
    expected, refused = Job.agree(recorder, rows, settings).fit(), 0
    replayed = Job.agree(Playback(rank, recorder.heard[rank]), [rows[rank]], settings).fit()
    np.testing.assert_array_equal(replayed.coef, expected.coef)
    for trial in range(trials):
        messages = list(recorder.heard[rank])
        messages[trial % len(messages)] = damaged(messages[trial % len(messages)], generator)
        try:
            assert np.isfinite(Job.agree(Playback(rank, messages), [rows[rank]], settings).fit().coef).all()
        except ThinwireError:
            refused += 1
    assert refused > trials / 4
