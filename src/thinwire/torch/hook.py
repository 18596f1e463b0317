"""The DDP communication hook and its state."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from thinwire._utils.errors import InputError
from thinwire.compression import Identity
from thinwire.torch import saving
from thinwire.torch.blocks import BlockTopK
from thinwire.torch.callbacks import after
from thinwire.torch.codec import Codec, unscaled
from thinwire.torch.compressors import Compressor, make_codec, parse_compressor
from thinwire.torch.exchange import SliceExchange
from thinwire.torch.memory import METHODS, Memory, MemoryStore, Snapshot, working_dtype
from thinwire.torch.slicing import BlockSlicing, Slicing, TopKSlicing

_COUNTERS = ("steps", "bytes_sent", "bytes_uncompressed")
_Exchange = tuple[dist.Work, Callable[[], None]]  # a collective under way, and what to do once it has arrived


class _Ownership(NamedTuple):
    """An owner compresses the mean of its slice as a rank compresses its gradient, with a memory of the same kind."""

    memory: Memory
    slicing: Slicing
    exchange: SliceExchange


class _Layout(NamedTuple):
    """What is kept for a bucket for as long as DDP keeps its parameters together."""

    memory: Memory
    codec: Codec
    ownership: _Ownership | None = None


@dataclass
class _Step:
    """What one backward pass leaves for the next."""

    last_bucket: int = -1
    snapshots: list[Snapshot] = field(default_factory=list)  # under a scaler, the memories before the pass
    output_sums: list[Tensor] = field(default_factory=list)  # under a scaler, not finite if the step is skipped
    in_use: list[object] = field(default_factory=list)  # what other threads and CUDA streams may still read
    under_way: list[Iterator[None]] = field(default_factory=list)  # exchanges through owners

    def advance(self) -> None:
        """Take each exchange through owners to its next stage.

        Only the backward pass calls this. Callbacks would start the second collectives in another order on each rank.
        """
        self.under_way = [stages for stages in self.under_way if next(stages, True) is None]

    def complete(self) -> None:
        while self.under_way:
            self.advance()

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
    slices : bool, optional
        Whether each rank averages a slice of the entries and compresses it again, which keeps its traffic from
        growing with the number of ranks. Otherwise every rank receives every message. By default there are slices
        from 3 ranks on, except with `eta="paper"`: the proof does not cover them.
    scaler : torch.amp.GradScaler, optional
        Needed if the loss is scaled.
    process_group : ProcessGroup, optional
        The group that DDP was given, if not the default one.

    Attributes
    ----------
    steps : int
        Synchronised backward passes so far.
    bytes_sent : int
        The length of this rank's messages.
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
        slices: bool | None = None,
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
        self.method, self.eta, self.dense_start, self.slices = method, eta, dense_start, slices
        self.scaler, self.process_group = scaler, process_group
        self.steps = self.bytes_sent = self.bytes_uncompressed = 0
        self._store, self._owned = MemoryStore(method), MemoryStore(method)
        self._layouts: dict[tuple[int, ...], _Layout] = {}
        self._step: _Step | None = None

    def state_dict(self) -> dict[str, Any]:
        """A copy of this rank's memory and counters, as tensors and plain values. Every rank saves its own."""
        self._finish_step()
        state = {name: getattr(self, name) for name in ("method", *_COUNTERS)} | {"slices": self._has_slices}
        return saving.for_this_rank(state | {"memory": self._store.save(), "owned": self._owned.save()}, self._group)

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Continue from the `state_dict` of the same rank, in a job with as many ranks."""
        saved = saving.of_this_rank(saved, self._group, "the hook")
        if saved["method"] != self.method:
            raise InputError(f"the state of the hook was saved with method {saved['method']!r}, not {self.method!r}")
        self._step, self.slices = None, saved.get("slices", False)  # the memories fit only the exchange that made them
        self._layouts.clear()
        self._store.load(saved["memory"])
        self._owned.load(saved.get("owned", []))
        for name in _COUNTERS:
            setattr(self, name, saved[name])

    def __reduce__(self) -> tuple[Any, ...]:
        """Copies, such as those made of a whole DDP model, go through `state_dict` and its checks."""
        names = ("method", "eta", "dense_start", "scaler", "process_group")
        settings = {name: getattr(self, name) for name in names}
        return partial(type(self), self.compressor, **settings), (), self.state_dict()

    __setstate__ = load_state_dict

    @property
    def _group(self) -> dist.ProcessGroup:
        return self.process_group or dist.distributed_c10d._get_default_group()

    @property
    def _has_slices(self) -> bool:
        return self._group.size() > 2 and self.eta != "paper" if self.slices is None else self.slices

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
        self._step.advance()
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
            sizes = [parameter.numel() for parameter in parameters]
            memory = self._store.join(parameters, sizes)
            if self._has_slices:
                ownership = self._ownership(parameters, sizes, gradient)
                self._layouts[key] = _Layout(memory, ownership.slicing.sender, ownership)
            else:
                self._layouts[key] = _Layout(memory, make_codec(self.compressor, sizes, self._eta, gradient))
        return self._layouts[key]

    def _ownership(self, parameters: list[Tensor], sizes: list[int], gradient: Tensor) -> _Ownership:
        kind: Any = BlockSlicing if isinstance(self.compressor, BlockTopK) else TopKSlicing
        slicing = kind(self.compressor, sizes, self._eta, gradient, self._group.rank(), self._group.size())
        exchange = SliceExchange(slicing.lengths, len(parameters), torch.uint8, self._group, keeps_work=True)
        return _Ownership(self._owned.join(parameters, slicing.own_sizes), slicing, exchange)

    def _loss_scale(self, device: torch.device) -> Tensor | None:
        if self.scaler is None or not self.scaler.is_enabled():
            return None
        return self.scaler.scale(torch.ones((), dtype=torch.float32, device=device))  # get_scale() waits for the device

    def _average(self, tensor: Tensor) -> dist.Work:
        """Start to replace the tensor by its mean over ranks."""
        self.bytes_sent += tensor.nbytes
        tensor.div_(self._group.size())
        return dist.all_reduce(tensor, group=self.process_group, async_op=True)

    def _gather(self, message: Tensor) -> tuple[Tensor, dist.Work]:
        """Start to collect one row per rank."""
        self.bytes_sent += message.nbytes
        messages = message.new_empty((self._group.size(), len(message)))
        return messages, dist.all_gather(list(messages), message, self.process_group, async_op=True)


def econtrol_hook(state: EControlState, bucket: dist.GradBucket) -> Future[Tensor]:
    """Replace a bucket's all-reduce by an exchange of compressed corrections, while the backward pass goes on.

    With `DualAveraging` this is the method of "Composite Optimization with Error Feedback: the Dual Averaging
    Approach". Register it before the first backward pass: `model.register_comm_hook(EControlState(), econtrol_hook)`.
    """
    if isinstance(bucket, tuple):
        raise InputError(
            'the hook needs DDP\'s buckets, and torch._dynamo.config.optimize_ddp = "python_reducer" has none: '
            "leave that setting at its default, or use CompressedUpdates in place of DDP"
        )
    step = state._begin_bucket(bucket.index())
    future = _exchange(state, step, bucket.buffer(), bucket.parameters(), bucket.is_last())
    if bucket.is_last():
        step.complete()
    elif step.under_way and torch._C._current_graph_task_id() != -1:  # DDP may skip a last bucket that is unused
        torch.autograd.Variable._execution_engine.queue_callback(step.complete)
    return future


def _exchange(
    state: EControlState, step: _Step, gradient: Tensor, parameters: list[Tensor], is_last: bool
) -> Future[Tensor]:
    if isinstance(state.compressor, Identity) or not gradient.numel():
        state.bytes_uncompressed += gradient.nbytes
        return step.follow(state._average(gradient), lambda: gradient)

    layout, scale = state._layout(parameters, gradient), state._loss_scale(gradient.device)
    state.bytes_uncompressed += gradient.nbytes
    if is_last:
        state._store.check_all_claimed()
    if scale is not None:
        step.snapshots += [Snapshot(each.memory) for each in (layout, layout.ownership) if each is not None]
    output_sums = step.output_sums  # the step will hold finish, which must not hold the step in turn

    def finish(receive: Callable[[], None] = lambda: None) -> Tensor:
        receive()
        if scale is not None:
            output_sums.append(gradient.sum(dtype=torch.float32))
        return gradient

    if state.dense_start and state.steps == 1:
        work, receive = _send_in_full(state, gradient, layout, scale)
    elif layout.ownership is None:
        work, receive = _send_compressed(state, gradient, parameters, layout, scale)
    else:
        future: Future[Tensor] = Future(devices=[] if gradient.is_cpu else [gradient.device])
        stages = _send_to_owners(state, gradient, parameters, layout, scale, lambda: future.set_result(finish()))
        next(stages)
        step.under_way.append(stages)
        return future
    return step.follow(work, partial(finish, receive))


def _send_to_owners(
    state: EControlState,
    gradient: Tensor,
    parameters: list[Tensor],
    layout: _Layout,
    scale: Tensor | None,
    done: Callable[[], None],
) -> Iterator[None]:
    """Send the slices, reply as an owner, and decode the replies. The notes flag unused parameters, as below."""
    memory, codec, ownership = layout
    assert ownership is not None
    owned, slicing, exchange = ownership
    flags = gradient.new_zeros(len(parameters), dtype=torch.uint8)
    unused = []
    for place, parameter in enumerate(parameters):
        if parameter.grad is None:
            flags[place].fill_(1)
            unused += [(place, Snapshot(store[parameter])) for store in (state._store, state._owned)]
    message = flags.new_zeros(codec.message_bytes)
    codec.encode(gradient, memory, scale, message)
    state.bytes_sent += exchange.message_bytes
    work, buffer = exchange.to_owners(slicing.cut(message), flags)
    yield

    work.wait()
    messages, flags = exchange.owned(buffer)
    reply = flags.new_zeros(messages.shape[1])
    if slicing.owner is not None:
        mean = gradient.new_empty(sum(slicing.own_sizes), dtype=working_dtype(gradient.dtype))
        slicing.owner.decode(messages.contiguous(), owned, None, mean)
        slicing.owner.encode(mean, owned, None, reply)
    work, buffer = exchange.from_owners(reply, flags.amin(0))
    yield

    work.wait()
    replies, flags = exchange.replies(buffer)
    codec.decode(slicing.join(replies)[None], memory, scale, gradient)
    for place, snapshot in unused:
        snapshot.restore_if(flags[place].bool())
    done()


def _send_compressed(
    state: EControlState, gradient: Tensor, parameters: list[Tensor], layout: _Layout, scale: Tensor | None
) -> _Exchange:
    """A message ends with one byte per parameter, set if this rank did not use it.

    DDP gives no gradient to a parameter that no rank used, so its memory has to stand still as well.
    """
    memory, codec, _ = layout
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


def _send_in_full(state: EControlState, gradient: Tensor, layout: _Layout, scale: Tensor | None) -> _Exchange:
    """The dense start, in the memory's precision: a rounded mean would stay in the shared estimate as a bias."""
    own, memory = unscaled(gradient, scale), layout.memory
    mean = own.clone()

    def receive() -> None:
        assert memory.estimate is not None and memory.shared is not None
        finite = mean.isfinite()
        memory.estimate.copy_(own.where(finite, 0))
        memory.shared.copy_(mean.where(finite, 0))
        if layout.ownership is not None:
            owned, slicing, _ = layout.ownership
            assert owned.estimate is not None and owned.shared is not None
            owned.estimate.copy_(owned.shared.copy_(slicing.own(memory.shared)))
        gradient.copy_(mean if scale is None else mean * scale)

    return state._average(mean), receive
