"""The DDP communication hook and its state."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from thinwire._utils.errors import InputError
from thinwire.compression import Identity
from thinwire.torch.callbacks import after
from thinwire.torch.codec import Codec, unscaled
from thinwire.torch.compressors import Compressor, make_codec, parse_compressor
from thinwire.torch.memory import METHODS, Memory, MemoryStore, Snapshot

FORMAT_VERSION = 1
_COUNTERS = ("steps", "bytes_sent", "bytes_uncompressed")
_Exchange = tuple[dist.Work, Callable[[], None]]  # a collective under way, and what to do once it has arrived


class _Layout(NamedTuple):
    """What is kept for a bucket for as long as DDP keeps its parameters together."""

    memory: Memory
    codec: Codec


@dataclass
class _Step:
    """What one backward pass leaves for the next."""

    last_bucket: int = -1
    snapshots: list[Snapshot] = field(default_factory=list)  # under a scaler, the memories before the pass
    output_sums: list[Tensor] = field(default_factory=list)  # under a scaler, not finite if the step is skipped
    in_use: list[object] = field(default_factory=list)  # what other threads and CUDA streams may still read

    def follow(self, work: dist.Work, finish: Callable[[], Tensor]) -> Future[Tensor]:
        future = after(work, finish)
        self.in_use += [work, finish, future]
        return future


class EControlState:
    """Settings, error memory and byte count of `econtrol_hook` on one rank, for one model.

    Parameters
    ----------
    compressor : str or Compressor
        "block:SIZE" sends the largest of every SIZE entries, "topk:K[:BITS]" the K largest of each parameter (a
        fraction or a count), and "none" everything. `BlockTopK` and `TopK` objects work too.
    method : str
        "econtrol", "ef" for classical error feedback, or "ef21".
    eta : float or "paper", optional
        EControl's weight of the error. None is half of each parameter's contraction delta; "paper" is the smaller
        value that the convergence proof covers.
    dense_start : bool
        Send the first gradient in full, as the paper does.
    scaler : torch.amp.GradScaler, optional
        Needed if the loss is scaled.
    process_group : ProcessGroup, optional
        The group that DDP was given, if not the default one.

    Attributes
    ----------
    steps : int
        Synchronised backward passes so far.
    bytes_sent : int
        The length of this rank's messages. Every other rank receives each of them.
    bytes_uncompressed : int
        What DDP's own all-reduce would have been given.
    """

    def __init__(
        self,
        compressor: str | Compressor = "block:64",
        *,
        method: str = "econtrol",
        eta: float | Literal["paper"] | None = None,
        dense_start: bool = False,
        scaler: torch.amp.GradScaler | None = None,
        process_group: dist.ProcessGroup | None = None,
    ) -> None:
        if method not in METHODS:
            raise InputError(f"unknown method {method!r}: use {', '.join(METHODS)}")
        if eta is not None and method != "econtrol":
            raise InputError(f"eta belongs to the method 'econtrol', not {method!r}")
        if not (eta in (None, "paper") or (isinstance(eta, int | float) and 0 < eta <= 1)):
            raise InputError(f"eta is a number in (0, 1], 'paper' or None, not {eta!r}")
        if dense_start and method == "ef":
            raise InputError("dense_start sets the gradient estimate, and the method 'ef' keeps none")
        self.compressor = parse_compressor(compressor)
        self.method, self.eta, self.dense_start = method, eta, dense_start
        self.scaler, self.process_group = scaler, process_group
        self.steps = self.bytes_sent = self.bytes_uncompressed = 0
        self._store = MemoryStore(method)
        self._layouts: dict[tuple[int, ...], _Layout] = {}
        self._step: _Step | None = None

    def state_dict(self) -> dict[str, Any]:
        """A copy of this rank's memory and counters, as tensors and plain values. Every rank saves its own."""
        self._finish_step()
        return self._identity() | {name: getattr(self, name) for name in _COUNTERS} | {"memory": self._store.save()}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Continue from the `state_dict` of the same rank, in a job with as many ranks."""
        for name, here in self._identity().items():
            if saved.get(name) != here:
                raise InputError(
                    f"the hook state was saved with {name.replace('_', ' ')} {saved.get(name)!r}, and this process has "
                    f"{here!r}: each rank must load its own state, in a job with the same number of ranks and method"
                )
        self._step = None
        self._layouts.clear()
        self._store.load(saved["memory"])
        for name in _COUNTERS:
            setattr(self, name, saved[name])

    def __reduce__(self) -> tuple[Any, ...]:
        """Copies, such as those made of a whole DDP model, go through `state_dict` and its checks."""
        names = ("method", "eta", "dense_start", "scaler", "process_group")
        settings = {name: getattr(self, name) for name in names}
        return partial(type(self), self.compressor, **settings), (), self.state_dict()

    __setstate__ = load_state_dict

    def _identity(self) -> dict[str, Any]:
        return {
            "format": FORMAT_VERSION,
            "world_size": dist.get_world_size(self.process_group),
            "rank": dist.get_rank(self.process_group),
            "method": self.method,
        }

    def _eta(self, delta: float) -> float:
        if self.method == "ef":
            return 1.0
        if self.eta == "paper":
            from thinwire.methods.econtrol import default_eta

            return default_eta(delta)
        return delta / 2 if self.eta is None else self.eta

    def _begin_bucket(self, index: int) -> _Step:
        """DDP hands buckets over in rising order, so any other index opens a new step."""
        if self._step is None or index <= self._step.last_bucket:
            self._finish_step()
            self._step = _Step()
            self.steps += 1
        self._step.last_bucket = index
        return self._step

    def _finish_step(self) -> None:
        """If any bucket overflowed, the scaler skipped the step: forget it in all of them."""
        step, self._step = self._step, None
        if step is not None and step.output_sums:
            device = step.output_sums[0].device
            skipped = ~torch.stack([total.to(device) for total in step.output_sums]).isfinite().all()
            for snapshot in step.snapshots:
                snapshot.restore_if(skipped)

    def _layout(self, parameters: list[Tensor], gradient: Tensor) -> _Layout:
        assert not isinstance(self.compressor, Identity)
        key = tuple(map(id, parameters))
        if key not in self._layouts:
            if gradient.is_sparse or any(parameter.is_complex() for parameter in parameters):
                raise InputError("the hook needs dense, real gradients: no sparse=True and no complex parameters")
            members = set(key)
            self._layouts = {old: layout for old, layout in self._layouts.items() if members.isdisjoint(old)}
            codec = make_codec(self.compressor, [parameter.numel() for parameter in parameters], self._eta, gradient)
            self._layouts[key] = _Layout(self._store.join(parameters), codec)
        return self._layouts[key]

    def _loss_scale(self, device: torch.device) -> Tensor | None:
        if self.scaler is None or not self.scaler.is_enabled():
            return None
        return self.scaler.scale(torch.ones((), dtype=torch.float32, device=device))  # get_scale() waits for the device

    def _average(self, tensor: Tensor) -> dist.Work:
        """Start to replace the tensor by its mean over ranks."""
        self.bytes_sent += tensor.nbytes
        tensor.div_(dist.get_world_size(self.process_group))
        return dist.all_reduce(tensor, group=self.process_group, async_op=True)

    def _gather(self, message: Tensor) -> tuple[Tensor, dist.Work]:
        """Start to collect one row per rank."""
        self.bytes_sent += message.nbytes
        messages = message.new_empty((dist.get_world_size(self.process_group), len(message)))
        return messages, dist.all_gather(list(messages), message, self.process_group, async_op=True)


def econtrol_hook(state: EControlState, bucket: dist.GradBucket) -> Future[Tensor]:
    """Replace a bucket's all-reduce by an exchange of compressed corrections, while the backward pass goes on.

    With `DualAveraging` this is the method of "Composite Optimization with Error Feedback: the Dual Averaging
    Approach". Register it before the first backward pass: `model.register_comm_hook(EControlState(), econtrol_hook)`.
    """
    gradient, parameters = bucket.buffer(), bucket.parameters()
    step = state._begin_bucket(bucket.index())
    if isinstance(state.compressor, Identity) or not gradient.numel():
        state.bytes_uncompressed += gradient.nbytes
        return step.follow(state._average(gradient), lambda: gradient)

    layout, scale = state._layout(parameters, gradient), state._loss_scale(gradient.device)
    state.bytes_uncompressed += gradient.nbytes
    if bucket.is_last():
        state._store.check_all_claimed()
    if scale is not None:
        step.snapshots.append(Snapshot(layout.memory))
    if state.dense_start and state.steps == 1:
        work, receive = _send_in_full(state, gradient, layout.memory, scale)
    else:
        work, receive = _send_compressed(state, gradient, parameters, layout, scale)

    output_sums = step.output_sums  # the step will hold finish, which must not hold the step in turn

    def finish() -> Tensor:
        receive()
        if scale is not None:
            output_sums.append(gradient.sum(dtype=torch.float32))
        return gradient

    return step.follow(work, finish)


def _send_compressed(
    state: EControlState, gradient: Tensor, parameters: list[Tensor], layout: _Layout, scale: Tensor | None
) -> _Exchange:
    """A message ends with one byte per parameter, set if this rank did not use it.

    DDP gives no gradient to a parameter that no rank used, so its memory has to stand still as well.
    """
    memory, codec = layout
    unused = {
        codec.message_bytes + place: Snapshot(state._store[parameter])
        for place, parameter in enumerate(parameters)
        if parameter.grad is None
    }
    message = gradient.new_zeros(codec.message_bytes + len(parameters), dtype=torch.uint8)
    for flag in unused:
        message[flag].fill_(1)
    codec.encode(gradient, memory, scale, message)
    messages, work = state._gather(message)

    def receive() -> None:
        codec.decode(messages, memory, scale, gradient)
        for flag, snapshot in unused.items():
            snapshot.restore_if(messages[:, flag].bool().all())

    return work, receive


def _send_in_full(state: EControlState, gradient: Tensor, memory: Memory, scale: Tensor | None) -> _Exchange:
    """The dense start, in the memory's precision: a rounded mean would stay in the shared estimate as a bias."""
    own = unscaled(gradient, scale)
    mean = own.clone()

    def receive() -> None:
        assert memory.estimate is not None and memory.shared is not None
        finite = mean.isfinite()
        memory.estimate.copy_(own.where(finite, 0))
        memory.shared.copy_(mean.where(finite, 0))
        gradient.copy_(mean if scale is None else mean * scale)

    return state._average(mean), receive
