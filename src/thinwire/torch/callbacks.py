"""Collectives and their Python callbacks, made safe for the end of the process.

gloo's thread needs the interpreter to let go of a callback or a tensor, after the caller has already gone on. On a busy
machine Python can have begun to shut down by then, and the process aborts. So the exit waits for that thread.
"""

import atexit
import time
import weakref
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

_LONGEST_WAIT = 2.0  # seconds; a collective whose peer has died may never end
_held: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # by id, since tensors compare by entry


def lent(tensor: Tensor) -> Tensor:
    """The same entries, as a tensor to give to one collective. The exit waits until the collective has let go of it."""
    alias = tensor.detach()
    _held[id(alias)] = alias
    return alias


def after(work: dist.Work, finish: Callable[[], Tensor]) -> Future[Tensor]:
    """The future of `finish()`, called once the collective has succeeded. Keep `work` until the next step."""

    def callback(done: Future[Any]) -> Tensor:
        done.value()  # raises if the collective failed
        return finish()

    _held[id(callback)] = callback
    return work.get_future().then(callback)


@atexit.register
def _wait_for_release() -> None:
    deadline = time.monotonic() + _LONGEST_WAIT
    while _held and time.monotonic() < deadline:
        time.sleep(0.01)
