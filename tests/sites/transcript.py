"""A recording of small jobs between a coordinator and a site. `python tests/sites/transcript.py` records it again.

A replay gives today's site the recorded coordinator's messages, and compares what it answers with what it answered
then. So the coordinator's own tuning may change freely, and rounding errors cannot grow from round to round. Of a
masked message only the length can be compared; `envelope` pins the masks and the packing.
"""

import io
import json
import math
import sys
import warnings
from base64 import b64decode, b64encode
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
import pandas as pd

from thinwire import NotConvergedWarning
from thinwire._utils.interrupts import Interrupts
from thinwire.network import Engine
from thinwire.network.engine import NOT_YET, STOP
from thinwire.network.fields import Counts, FixedPoint, Message
from thinwire.network.files import letters
from thinwire.network.masks import Masks, new_secret, public_key
from thinwire.network.remote import frames, link, spoke
from thinwire.runtime.backends import process
from thinwire.sites import join, make_certificates, serve
from thinwire.sites.analyses import read_holding
from thinwire.sites.audit import Audit
from thinwire.sites.gate import Gate
from thinwire.sites.participant import attempt
from thinwire.sites.policy import Policy
from thinwire.sites.request import Request

FILE = Path(__file__).with_suffix(".json")
NUMBERS = {"drop": ["ward", "gaps", "sick", "grade"], "target": "level"}
SICK = {"drop": ["gaps", "level", "grade"], "target": "sick", "loss": "logistic"}
JOBS = {  # whether the coordinator has rows, and the settings
    "penalised": (
        True,
        SICK | {"l1": 0.02, "metrics": True, "drop": ["level", "grade"], "missing": "mean", "prefer": "bytes"},
    ),
    "inference": (False, SICK | {"inference": "robust"}),
    "least squares": (True, NUMBERS | {"inference": True, "metrics": True}),
    "path": (True, SICK | {"alphas": 3, "eps": 0.1, "cv": 2, "standardize": True, "class_weight": "balanced"}),
    "sites held out": (True, NUMBERS | {"alphas": 2, "eps": 0.1, "cv": "sites"}),
    "windows": (False, SICK | {"alphas": 8, "eps": 0.2}),
    "classes": (False, {"drop": ["gaps", "level", "sick"], "target": "grade", "loss": "multinomial", "l2": 0.1}),
    "kinked": (True, NUMBERS | {"loss": "quantile:0.5", "l2": 0.1, "tol": 1e-3}),
    "masked": (False, SICK | {"inference": True, "masked": True}),
    "masked gradients": (True, SICK | {"l1": 0.02, "prefer": "bytes", "masked": True}),
    "eclk": (True, NUMBERS | {"l2": 0.1, "method": "eclk", "max_rounds": 25}),
    "econtrol-da": (False, NUMBERS | {"l1": 0.05, "method": "econtrol-da", "max_rounds": 25}),
}
RELATIVE, ABSOLUTE = 1e-8, 1e-11  # far above rounding errors on rows of size 1, and far below any change of meaning
# Relative and absolute tolerances, and the largest decimal exponent: bytes that read as more are not such a number.
FLOATS = {np.float64: (RELATIVE, ABSOLUTE, 40), np.float32: (2e-7, 1e-14, 20)}


def envelope():
    """What surrounds a job's messages."""
    hello, start = (
        frames.Hello("p", "l", 1, True, 2, True, ["card"]),
        frames.Start(1, 2, True, 3, True, "a", [["card"]]),
    )
    notes, secrets = (hello, frames.Welcome("l", 1, "job"), start), [new_secret(bytes([at] * 32)) for at in (1, 2)]
    masks = Masks({1: secrets[0]}, list(map(public_key, secrets)), b"run")
    masks.hear(b"broadcast")
    message = Message([FixedPoint(np.array([[[-1.5]]]), -4, 40), Counts(np.array([[3]]), 5)], 3)
    return {
        "call": [frames.SERVICE, frames.METHOD],
        "greetings": {type(note).__name__: [*note._fields, frames.encode(note).decode()] for note in notes},
        "frame": frames.Frame(frames.Kind.DONE, STOP | NOT_YET, 258, b"x").encode(2**24 + 5).hex(),
        "numbers": {member.name: int(member) for member in (*frames.Kind, *frames.Reason)},
        "flags": [STOP, NOT_YET],
        "piece": link.PIECE,
        "masks": masks.draw(range(1, 2), 3, b"layout").tolist(),
        "fields": message.pack(message.limbs).tobytes().hex(),
        "letter": [letters.LENGTHS.format, letters.Letter("run", 1, "a", "b", {"k": 1}, [b"x"]).body.hex()],
    }


def figures(result):
    """What the coordinator's last messages mean to a site."""
    found = [result.coef, result.intercept, result.objective, result.converged, result.rounds, result.bytes_total]
    found += [result.inference.standard_error] if result.inference else []
    found += list(result.metrics.pooled.values()) if result.metrics else []
    found += [result.validation.mean] if getattr(result, "validation", None) else []
    return np.concatenate([np.ravel(part) for part in found]).tolist()


class Replay(Engine):
    """A site's engine whose coordinator is a recording. It fails at the first message that differs."""

    is_trusted = False

    def __init__(self, messages, request):
        super().__init__([1] * (1 + request.count), 1)
        self.min_batch, self.checks_counts = Policy.min_batch, request.is_masked
        self.masks = Masks({}, [], b"") if request.is_masked else None
        self.unplayed = list(enumerate(messages))[::-1]

    def gather(self, messages):
        at, recorded = self._next(self.purpose)
        is_alike = len(messages[0]) == len(recorded) if self.note.is_masked else are_alike(messages[0], recorded)
        assert is_alike, f"message {at} ({self.purpose}) was {recorded}, and is {messages[0]}"

    def broadcast(self, message):
        return self._next("broadcast")[1]

    def _next(self, purpose):
        assert self.unplayed, "the job has more messages than it had"
        at, line = self.unplayed.pop()
        recorded, _, payload = line.partition(" ")
        assert recorded == purpose, f"message {at} was for {recorded}, and is for {purpose}"
        return at, b64decode(payload)


def replay(job, rows):
    request, gate = Request.decode(job["request"]), Gate(Policy(), Audit(None))
    engine, (rows, analyses) = Replay(job["messages"], request), read_holding(request, rows, {})
    gate.check_alone(analyses, request.is_masked)
    with process("local"), Interrupts() as interrupts:
        result = attempt(
            request, engine, rows, lambda *given: gate.agree(analyses[0], *given[2:]), None, interrupts, None
        )
    assert not engine.unplayed, "the job has fewer messages than it had"
    assert _are_close(figures(result), job["result"]), "the site reads another result from the same messages"


def are_alike(first, second):
    """Equal but for the last bits of numbers: in JSON, or as floats in a run from either end of the message."""
    try:
        return first == second or _are_close(json.loads(first), json.loads(second))
    except ValueError:
        pass
    if len(first) != len(second):
        return False
    unexplained = np.frombuffer(first, np.uint8) != np.frombuffer(second, np.uint8)
    for kind, (relative, absolute, digits) in FLOATS.items():
        size = np.dtype(kind).itemsize
        for offset in {0, len(first) % size}:
            with np.errstate(all="ignore"):
                old, new = (np.frombuffer(message, kind, len(first) // size, offset) for message in (first, second))
                are_numbers = np.all([(x == 0) | (np.abs(np.log10(np.abs(x))) < digits) for x in (old, new)], axis=0)
                close = are_numbers & np.isclose(old, new, relative, absolute)
            unexplained[offset : offset + size * len(old)] &= ~close.repeat(size)
    return not unexplained.any()


def _are_close(first, second):
    if isinstance(first, dict) and isinstance(second, dict):
        return _are_close(*([list(pair) for pair in items.items()] for items in (first, second)))
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(_are_close, first, second))
    if isinstance(first, int | float) and isinstance(second, int | float):
        return math.isclose(first, second, rel_tol=RELATIVE, abs_tol=ABSOLUTE)
    return first == second


def sites_for(settings):
    return 2 if settings.get("masked") else 1


def read_rows(lines):
    return pd.read_csv(io.StringIO("\n".join(lines)))


def _draw_rows(seed, count=90):
    draw, turn = np.random.default_rng(seed), np.arange(count)
    rows = pd.DataFrame(draw.normal(size=(count, 3)) * [1, 3, 0.5] + [0, 2, -1], columns=["a", "b", "c"])
    level = rows.a - rows.b / 3 + draw.normal(size=count)
    rows = rows.assign(ward=np.where(turn % 3, "east", "west"), gaps=np.where(turn % 7, draw.random(count), np.nan))
    rows = rows.assign(level=level, sick=np.where(level > -0.5, "yes", "no"), grade=np.digitize(level, [-1.5, 0]))
    return rows.round(5).to_csv(index=False).splitlines()


def _record_job(certs, address, own, rows, settings):
    messages, engine, count = [], spoke._SpokeEngine, sites_for(settings)
    gather, broadcast = engine.gather, engine.broadcast

    def sending(self, sent):
        (messages if self.rank == 1 else []).append(f"{self.purpose} {b64encode(sent[0]).decode()}")
        gather(self, sent)

    def receiving(self, message):
        received = broadcast(self, message)
        (messages if self.rank == 1 else []).append(f"broadcast {b64encode(received).decode()}")
        return received

    with patch.multiple(engine, gather=sending, broadcast=receiving), ThreadPoolExecutor() as pool:
        site, *_ = [pool.submit(join, address, rows, certs=certs[name], timeout=30) for name in "ab"[:count]]
        serve(own, listen=address, sites=count, certs=certs["coordinator"], timeout=30, **settings)
    return {
        "request": Request.make(settings, False, count).text,
        "messages": messages,
        "result": figures(site.result()),
    }


def record():
    sys.path.append(str(Path(__file__).parents[1] / "support"))
    from loopback import HOST, free_port

    own, lines, jobs = read_rows(_draw_rows(0)), _draw_rows(1), {}
    with TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore", category=NotConvergedWarning):
        certs = make_certificates(folder, HOST, "a,b")
        for name, (has_rows, settings) in JOBS.items():
            address = f"{HOST}:{free_port()}"
            jobs[name] = _record_job(certs, address, own if has_rows else None, read_rows(lines), settings)
    recording = {"protocol": frames.PROTOCOL, "envelope": envelope(), "rows": lines, "jobs": jobs}
    FILE.write_text(json.dumps(recording, indent=1) + "\n")


if __name__ == "__main__":
    record()
