"""An exchange by files: step by step and by watching, and with files that are not what they should be."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

import thinwire
from thinwire import InputError, NodeError
from thinwire._utils.errors import MessageError
from thinwire.data import no_rows
from thinwire.network.files.letters import Letter, unseal
from thinwire.network.masks import public_key
from thinwire.network.remote import Credentials, Identity
from thinwire.sites import Waiting, make_certificates

JOB = {"target": "sick", "loss": "logistic", "inference": True}


def table(seed, rows=150):
    draw = np.random.default_rng(seed)
    frame = pd.DataFrame({"age": draw.normal(50, 9, rows), "ward": draw.choice(["east", "west"], rows)})
    return frame.assign(sick=1 * (frame.age / 9 + draw.logistic(size=rows) > 5.5))


class Exchange:
    """A step returns the result, or None while it is waiting."""

    def __init__(self, folder, job=JOB):
        self.root, self.folder, self.job = folder, folder / "shared", job
        self.certs, self.data = make_certificates(folder / "certs", "127.0.0.1", "a,b"), {"a": table(1), "b": table(2)}

    def step(self, name, **keywords):
        own = {"exchange": self.folder, "step": True, "checkpoint": self.root / name, "certs": self.certs[name]}
        try:
            if name == "coordinator":
                return thinwire.serve(sites=2, **(own | self.job | keywords))
            return thinwire.join(None, self.data[name], log=self.root / f"{name}.log", **(own | keywords))
        except Waiting as waiting:
            self.said = str(waiting)

    def turns(self, count):
        for _ in range(count):
            results = [self.step(name) for name in ("coordinator", "a", "b")]
            if all(results):
                return results

    def uploads(self, name="a"):
        return sorted(self.folder.glob(f"*-{name}-to-coordinator.tw"))


@pytest.fixture
def exchange(tmp_path):
    return Exchange(tmp_path)


@pytest.mark.parametrize("has_certificates", [True, False])
def test_steps_give_the_result_of_one_process(exchange, has_certificates):
    if not has_certificates:  # as in a folder of an earlier release
        (exchange.certs["coordinator"] / "sites.pem").unlink()
    alone = thinwire.fit([no_rows(), *exchange.data.values()], masked=True, **JOB)
    for result in [*exchange.turns(8), exchange.step("a")]:
        assert result.masked and (result.rounds, result.bytes_total) == (alone.rounds, alone.bytes_total)
        np.testing.assert_array_equal(result.inference.standard_error, alone.inference.standard_error)
    assert len(exchange.uploads()) == alone.rounds + (not has_certificates) and alone.rounds <= 4
    assert not any(b"ward" in file.read_bytes() for file in exchange.folder.iterdir())
    purposes = [json.loads(line)["purpose"] for line in (exchange.root / "a.log").read_text().splitlines()]
    assert purposes.count("approval") == purposes.count("thresholds") == 1  # a replay sends, and notes, nothing


def test_without_steps_the_folder_is_watched(exchange):
    exchange.job = {"target": "sick", "loss": "hinge", "l2": 0.1, "tol": 1e-2, "site_intercepts": True}
    with ThreadPoolExecutor() as pool:
        names = "a", "coordinator", "b"
        results = list(pool.map(lambda name: exchange.step(name, step=False, checkpoint=None, timeout=60), names))
    assert results[0].converged and (results[0].coef == results[1].coef).all()


def test_a_step_says_which_file_goes_where(exchange):
    exchange.step("a")
    assert "00-coordinator-to-a.tw" in exchange.said
    exchange.step("coordinator")
    assert "00-coordinator-to-b.tw to site b" in exchange.said and "01-a-to-coordinator.tw from site a" in exchange.said


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [
        ("altered", "altered"),
        ("stale", "of step 1"),
        ("swapped", "from b"),
        ("foreign", "another study"),
        ("junk", "not a file"),
    ],
)
def test_a_wrong_file_is_refused_by_name_and_can_be_replaced(exchange, tmp_path, fault, complaint):
    exchange.turns(2)
    first, file = exchange.uploads()
    right = file.read_bytes()
    if fault == "foreign":
        (other := Exchange(tmp_path / "other")).certs = exchange.certs
        other.turns(2)
    file.write_bytes(
        {
            "altered": lambda: right[:-200] + bytes([right[-200] ^ 1]) + right[-199:],
            "stale": first.read_bytes,
            "swapped": exchange.uploads("b")[1].read_bytes,
            "foreign": lambda: other.uploads()[1].read_bytes(),
            "junk": lambda: b"Dear coordinator, here are our numbers",
        }[fault]()
    )
    with pytest.raises(InputError, match=f"{file.name} is refused: .*{complaint}"):
        exchange.step("coordinator")
    file.write_bytes(right[: len(right) // 2])
    assert exchange.step("coordinator") is None and f"the rest of {file.name}" in exchange.said
    exchange.step("a")  # which puts its last file back
    assert file.read_bytes() == right and exchange.turns(4)


def test_an_upload_can_be_read_before_it_leaves(exchange):
    exchange.turns(1), exchange.step("coordinator")
    assert exchange.step("a", review=True) is None and len(exchange.uploads()) == 1
    lines = dict(
        line.split("\t") for line in (exchange.root / "a" / "upload-02.txt").read_text().splitlines() if "\t" in line
    )
    assert float(lines["sum of the column: age"]) == pytest.approx(exchange.data["a"].age.sum())
    assert "rows 1\t" in (exchange.root / "a" / "upload-01.txt").read_text()
    assert exchange.step("a", review=True) is None and len(exchange.uploads()) == 2


@pytest.mark.parametrize("record", ["kept", "rolled back", "lost"])
def test_no_mask_serves_two_messages_when_the_rows_change(exchange, record):
    exchange.turns(1)
    shutil.copytree(exchange.root / "a", exchange.root / "backup")
    exchange.turns(1)
    for file in exchange.uploads():
        file.unlink()
    if record != "kept":
        shutil.rmtree(exchange.root / "a")
    if record == "rolled back":
        (exchange.root / "backup").rename(exchange.root / "a")
    exchange.data["a"].loc[0, "age"] += 1  # no count changes
    with pytest.raises(InputError, match="must start afresh"):
        exchange.step("a")
    assert not exchange.uploads()


def test_a_refusal_reaches_the_coordinator_and_can_be_taken_back(exchange):
    exchange.step("coordinator")
    with pytest.raises(InputError, match="--min-rows"):
        exchange.step("a", min_rows=1000)
    with pytest.raises(NodeError, match="site a declines"):
        exchange.step("coordinator")
    with pytest.raises(NodeError, match="ended the run: a site declines"):
        exchange.step("b")
    with pytest.raises(NodeError):
        exchange.step("a")  # its upload has replaced the refusal, but the coordinator has not seen that yet
    assert exchange.turns(6)


def test_the_coordinator_cannot_change_the_job_between_steps(exchange):
    exchange.turns(1)
    with pytest.raises(InputError, match="would now be different"):
        exchange.step("coordinator", drop=["ward"])
    assert exchange.turns(6)


def test_no_damage_to_a_file_goes_unnoticed(exchange):
    sender, reader = (Identity(Credentials(exchange.certs[name])) for name in ("a", "coordinator"))
    letter = Letter("run", 3, "a", "coordinator", {"note": 1}, [b"", b"numbers"])
    content, draw = letter.seal(sender, public_key(reader.lasting_secret)), np.random.default_rng(0)
    assert unseal(content, reader, letter)[0] == letter
    with pytest.raises(MessageError, match="encrypted for another key"):
        unseal(content, Identity(Credentials(exchange.certs["b"])), letter)
    for at in range(len(content)):
        flipped = content[:at] + bytes([content[at] ^ 1 << draw.integers(8)]) + content[at + 1 :]
        for damaged in content[:at], flipped:
            with pytest.raises(MessageError):
                unseal(damaged, reader, letter)
