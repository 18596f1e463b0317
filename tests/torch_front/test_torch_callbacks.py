import threading
from types import SimpleNamespace

import pytest

torch = pytest.importorskip("torch")

from thinwire.torch import callbacks  # noqa: E402


def test_the_exit_waits_until_another_thread_has_let_go_of_the_callback():
    collective = torch.futures.Future()
    result = callbacks.after(SimpleNamespace(get_future=lambda: collective), lambda: torch.ones(1))
    threading.Timer(0.1, collective.set_result, [None]).start()
    callbacks._wait_for_release()
    assert result.done() and not callbacks._held


def test_the_exit_waits_until_a_collective_has_let_go_of_its_tensor():
    values = torch.ones(3)
    collective = [torch.utils.dlpack.to_dlpack(callbacks.lent(values))]  # which holds it outside Python, as gloo does
    assert len(callbacks._held) == 1
    threading.Timer(0.1, collective.clear).start()
    callbacks._wait_for_release()
    assert not (collective or callbacks._held)


def test_a_failed_collective_is_reported_and_not_decoded():
    collective, decoded = torch.futures.Future(), []
    result = callbacks.after(SimpleNamespace(get_future=lambda: collective), lambda: decoded.append(1))
    collective.set_exception(RuntimeError("connection closed"))
    with pytest.raises(RuntimeError, match="connection closed"):
        result.wait()
    assert not decoded
