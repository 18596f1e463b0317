"""Writing by renaming must not destroy what is not an ordinary file."""

import os

import pytest

from thinwire import InputError
from thinwire._utils import storage

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs named pipes and links")
ATTEMPTS = [storage.check_writable, lambda path: storage.write_atomically(path, b"new")]


@pytest.mark.parametrize("attempt", ATTEMPTS)
@pytest.mark.parametrize("name", ["pipe", "link"])
def test_a_pipe_is_refused_and_kept(tmp_path, attempt, name):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "link").symlink_to(tmp_path / "pipe")
    with pytest.raises(InputError, match="ordinary file"):
        attempt(tmp_path / name)
    assert [path.is_fifo() for path in tmp_path.iterdir()] == [True, True]


@pytest.mark.parametrize("attempt", ATTEMPTS)
def test_a_link_among_the_devices_is_kept_even_if_it_leads_to_a_file(tmp_path, monkeypatch, attempt):
    monkeypatch.setattr(storage, "DEVICES", str(tmp_path.resolve()))
    (tmp_path / "log").write_text("old")
    (tmp_path / "stdout").symlink_to(tmp_path / "log")
    with pytest.raises(InputError, match="ordinary file"):
        attempt(tmp_path / "stdout")
    assert (tmp_path / "stdout").is_symlink() and (tmp_path / "log").read_text() == "old"
