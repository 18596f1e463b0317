"""Local steps of any optimizer, and a compressed exchange of the change that they made."""

import copy
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from thinwire._utils.errors import InputError
from thinwire.torch import replicas, saving
from thinwire.torch.callbacks import lent
from thinwire.torch.compressors import UpdateCompressor, parse_update_compressor
from thinwire.torch.memory import working_dtype
from thinwire.torch.rounds import Rounds

# The share of a rank's drift that one round corrects. Less follows the data too slowly, and more overshoots.
CORRECTION_GAIN = 0.5
_PROGRESS = (
    "steps",
    "bytes_sent",
    "bytes_uncompressed",
    "rate_factor",
    "_exchanges",
    "_pending",
    "_rate_sums",
    "_is_settled",
)


class CompressedUpdates(Optimizer):
    """Train one model on several ranks with little traffic, in place of `DistributedDataParallel`.

    Each rank takes `local_steps` steps of its own optimizer. Then the ranks average the change of their weights,
    compressed, with error feedback. Use this object wherever you used the optimizer, and call `synchronize` on all
    ranks before you evaluate, change or keep the model. Creating it gives all ranks the first rank's model.

    Parameters
    ----------
    optimizer : torch.optim.Optimizer
        With the learning rate that you would use under `DistributedDataParallel`.
    local_steps : int
        The steps between two exchanges. With signs, traffic is 28 times `local_steps` below float32 gradients'.
    compressor : str or Compressor
        "sign" sends a bit for each entry and a magnitude for every 128. The hook's compressors work too.
    model : torch.nn.Module, optional
        Whose buffers and frozen parameters to keep equal. By default, the outermost module that holds all the
        optimizer's parameters.
    correct_drift : bool
        Add to each rank's gradients a correction for how its data differs from the others'.
    scale_rate : bool
        For Adam and its kin, lengthen the steps by the factor that averaging shortens them.
    process_group : ProcessGroup, optional
        The ranks that train together, if not the default group.

    Attributes
    ----------
    optimizer : torch.optim.Optimizer
        The wrapped optimizer. Its parameter groups and state are this object's too.
    steps : int
        This rank's steps so far.
    bytes_sent, bytes_uncompressed : int
        The length of this rank's messages, and of the gradients that they replace. With n ranks, 2 (n - 1) / n times
        as many bytes would leave the rank in either case.
    rate_factor : float
        How much `scale_rate` lengthens the steps at present: from 1 to the square root of the number of ranks.

    Examples
    --------
    >>> optimizer = CompressedUpdates(torch.optim.AdamW(model.parameters()))  # doctest: +SKIP
    >>> for inputs, targets in own_batches:  # doctest: +SKIP
    ...     optimizer.zero_grad()
    ...     loss_function(model(inputs), targets).backward()
    ...     optimizer.step()
    >>> optimizer.synchronize()  # doctest: +SKIP
    """

    _step_supports_amp_scaling = True  # so a GradScaler calls `step` even after an overflow, and ranks stay in step

    def __init__(
        self,
        optimizer: Optimizer,
        local_steps: int = 4,
        compressor: str | UpdateCompressor = "sign",
        *,
        model: nn.Module | None = None,
        correct_drift: bool = True,
        scale_rate: bool = True,
        process_group: dist.ProcessGroup | None = None,
    ) -> None:
        if not isinstance(optimizer, Optimizer) or isinstance(optimizer, CompressedUpdates):
            raise InputError(f"CompressedUpdates wraps an optimizer, such as AdamW, not a {type(optimizer).__name__}")
        if not (isinstance(local_steps, int) and local_steps >= 1):
            raise InputError(f"local_steps is a whole number of at least 1, not {local_steps!r}")
        self.compressor = parse_update_compressor(compressor)
        if process_group is None and not dist.is_initialized():
            raise InputError("call torch.distributed.init_process_group() before creating CompressedUpdates")
        self.optimizer, self.local_steps, self.process_group = optimizer, local_steps, process_group
        self.correct_drift, self.scale_rate = correct_drift, scale_rate
        self.__setstate__({})  # Optimizer's tables of hooks, without parameter groups of this object's own
        self.steps = self.bytes_sent = self.bytes_uncompressed = 0
        self.rate_factor = 1.0
        self._exchanges = 0
        self._pending = 0  # steps since the last exchange
        self._rate_sums: dict[int, float] = {}  # over those steps, for each parameter group
        self._is_settled = True  # from `synchronize` to the next step, while the user may change the weights
        self._rounds: Rounds | None = None
        self._is_checked = False  # whether the ranks have compared their states since they were made or loaded
        self._stray_steps = strays = list[bool]()  # the wrapped optimizer's steps that this object did not ask for
        optimizer.register_step_post_hook(lambda *_: strays.append(True) if not strays else None)
        parameters = self._parameters()
        self._model = replicas.find_model(parameters) if model is None else model
        replicas.refuse_ddp(parameters, self._group)
        _check(self._trained())
        everything = dict.fromkeys([*parameters, *(() if self._model is None else self._model.parameters())])
        self._agree([*everything, *replicas.saved_buffers(self._model)])

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return self.optimizer.param_groups

    @property
    def state(self) -> Any:  # type: ignore[override]
        return self.optimizer.state

    @property
    def defaults(self) -> dict[str, Any]:  # type: ignore[override]
        return self.optimizer.defaults

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optimizer.add_param_group(param_group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.optimizer.zero_grad(set_to_none)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take a local step, and exchange changes if it is the last of its round."""
        self._check_use()
        trained = self._trained()
        if not self._is_settled and self._rounds is not None and not self._is_laid_out_for(trained):
            self.synchronize()  # parameters were frozen, thawed or added
        if self._is_settled or (self._rounds is None and trained and self._group.size() > 1):
            self._begin(is_stepping=True)
        loss, overflowed = None, self._unscale()
        ends_round = self._pending + 1 >= self.local_steps
        gains = self._no_gains() if ends_round else None
        with self._scaled_rates():
            for at, group in enumerate(self.param_groups):
                self._rate_sums[at] = self._rate_sums.get(at, 0.0) + float(group.get("lr") or 0)
            if not overflowed:
                loss = self._local_step(closure, gains)
                self._stray_steps.clear()
        self.steps, self._pending = self.steps + 1, self._pending + 1
        self.bytes_uncompressed += sum(parameter.nbytes for parameter in trained)
        if gains is not None:
            self._exchange(True, gains)
        return loss

    @torch.no_grad()
    def synchronize(self) -> None:
        """Leave all ranks with the same model. Every rank must call it, after any number of steps.

        A rank that arrives early serves the others' exchanges until they arrive too. Buffers are averaged.
        """
        self._check_use()
        if not self._is_settled or self._begin(is_stepping=False):
            while self._exchange(False, self._no_gains()):
                pass
        self._is_settled = True
        if buffers := replicas.saved_buffers(self._model):
            differing = replicas.differ([replicas.digest([buffer]) for buffer in buffers], self._group, self._device)
            for buffer in (buffer for buffer, differs in zip(buffers, differing, strict=True) if differs):
                replicas.equalise(buffer, self._group, self._device, average=True)
                self.bytes_sent += buffer.nbytes

    def state_dict(self) -> dict[str, Any]:
        """A copy of this rank's state, with the wrapped optimizer's. It sends nothing. Every rank saves its own."""
        state = {name: getattr(self, name) for name in _PROGRESS} | {"optimizer": self.optimizer.state_dict()}
        if rounds := self._rounds:
            state |= {"errors": rounds.errors, "corrections": rounds.corrections, "trained": self._places(rounds)}
            if not self._is_settled:  # the ranks' models differ, and a checkpoint may hold only one of them
                state |= {"anchors": rounds.anchors, "weights": [tensor.detach() for tensor in self._own(rounds)]}
        return saving.for_this_rank(copy.deepcopy(state), self._group)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Continue from the `state_dict` of the same rank, in a job with as many ranks. Load the model first."""
        if "param_groups" in state_dict:
            raise InputError(
                "this is the state of a plain optimizer: load it into the one that CompressedUpdates wraps"
            )
        state, rounds = saving.of_this_rank(state_dict, self._group, "CompressedUpdates"), None
        if "trained" in state:
            parameters = self._parameters()
            if any(at >= len(parameters) or parameters[at].shape != shape for at, shape in state["trained"]):
                raise InputError("the loaded state of CompressedUpdates belongs to a model with other parameters")
            rounds = Rounds([parameters[at] for at, _ in state["trained"]], self.compressor, self._group)
            pairs = [(rounds.errors, state["errors"]), (rounds.corrections, state["corrections"])]
            if "anchors" in state:
                pairs += zip([*rounds.anchors, *self._own(rounds)], [*state["anchors"], *state["weights"]], strict=True)
            for live, saved in pairs:
                live.detach().copy_(saved)
        self.optimizer.load_state_dict(copy.deepcopy(state["optimizer"]))
        self._rounds, self._is_checked = rounds, False
        self._stray_steps.clear()
        for name in _PROGRESS:
            setattr(self, name, copy.copy(state[name]))

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError("CompressedUpdates is tied to its process group: save or copy its state_dict()")

    @property
    def _group(self) -> dist.ProcessGroup:
        return self.process_group or dist.distributed_c10d._get_default_group()

    @property
    def _device(self) -> torch.device:
        return self._parameters()[0].device

    def _parameters(self) -> list[Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def _trained(self) -> list[Tensor]:
        """An optimizer also moves a frozen parameter that still has a gradient."""
        return [each for each in self._parameters() if (each.requires_grad or each.grad is not None) and each.numel()]

    def _own(self, rounds: Rounds) -> list[Tensor]:
        return [*rounds.parameters, *replicas.saved_buffers(self._model)]

    def _places(self, rounds: Rounds) -> list[tuple[int, tuple[int, ...]]]:
        places = {each: at for at, each in enumerate(self._parameters())}
        return [(places[parameter], tuple(parameter.shape)) for parameter in rounds.parameters]

    def _is_laid_out_for(self, trained: list[Tensor]) -> bool:
        return self._rounds is not None and list(map(id, trained)) == list(map(id, self._rounds.parameters))

    def _check_use(self) -> None:
        if self._stray_steps:
            raise InputError("the wrapped optimizer was stepped by itself: call step() on the CompressedUpdates object")
        if not self._is_checked:
            replicas.refuse_ddp(self._parameters(), self._group)
            self._reconcile()
            self._is_checked = True

    def _reconcile(self) -> None:
        """If the ranks loaded states from different exchanges, start again from the newest weights that all shared."""
        group, device = self._group, self._device
        anchors = [] if self._is_settled or self._rounds is None else self._rounds.anchors
        moment = replicas.digest([repr((self._exchanges, self._is_settled, self.rate_factor)), *anchors])
        if not replicas.differ([moment], group, device)[0]:
            return
        newest = torch.tensor(self._exchanges * group.size() + group.rank(), device=device)
        dist.all_reduce(lent(newest), dist.ReduceOp.MAX, group)
        self._exchanges, source = divmod(int(newest), group.size())
        if anchors and self._rounds is not None:
            self._rounds.rewind()
        for parameter in self._parameters():
            if parameter.numel():
                replicas.equalise(parameter, group, device, source=source)
        self._rounds, self._is_settled, self._pending, self._rate_sums, self.rate_factor = None, True, 0, {}, 1.0
        message = f"the ranks' states were saved at different exchanges, so all continue from rank {source}'s weights"
        warnings.warn(message, stacklevel=1)

    def _agree(self, tensors: list[Tensor], is_stepping: bool = False) -> bool:
        """Give all ranks the first rank's values, unless they have them. Return whether any rank is stepping."""
        layout = [(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.requires_grad) for tensor in tensors]
        settings = self.compressor, self.local_steps, self.correct_drift, self.scale_rate
        numbers = [replicas.digest([repr((layout, settings))]), replicas.digest(tensors), int(is_stepping)]
        other_layout, other_values, some_step = replicas.differ(numbers, self._group, self._device)
        if other_layout:
            raise InputError(
                "the ranks differ in their settings, or in their models' shapes, types or frozen parameters"
            )
        for tensor in tensors if other_values else ():
            if tensor.numel():
                replicas.equalise(tensor, self._group, self._device)
        return is_stepping or some_step

    def _begin(self, is_stepping: bool) -> bool:
        """Start from the weights as the user has left them. Return whether any rank is stepping."""
        trained = self._trained()
        _check(trained)
        self._is_settled = not self._agree(trained, is_stepping)
        if self._rounds is not None and self._is_laid_out_for(trained):
            self._rounds.anchor()
        else:
            self._rounds = None  # frees its memory first
            self._rounds = Rounds(trained, self.compressor, self._group) if trained and self._group.size() > 1 else None
        return not self._is_settled

    def _unscale(self) -> bool:
        """Do the part of a GradScaler that has left its results in this object. Return whether gradients overflowed."""
        if getattr(self, "found_inf", False):
            return True
        if (scale := getattr(self, "grad_scale", None)) is not None:
            for parameter in self._trained():
                if parameter.grad is not None:
                    parameter.grad.mul_(scale.double().reciprocal().float())
        return False

    def _local_step(self, closure: Callable[[], Any] | None, gains: Tensor | None) -> Any:
        def corrected_closure() -> Any:
            loss = closure()  # type: ignore[misc]
            self._correct_gradients(gains)
            return loss

        if closure is not None:
            return self.optimizer.step(corrected_closure)
        self._correct_gradients(gains)
        return self.optimizer.step()

    @torch.no_grad()
    def _correct_gradients(self, gains: Tensor | None) -> None:
        """Add the corrections. In a round's last step, also fill in the `gains` that will update them."""
        if self._rounds is None or not self.correct_drift:
            return
        rates = {}
        if gains is not None:
            groups = enumerate(self.param_groups)
            rates = {each: (group, self._rate_sums[at]) for at, group in groups for each in group["params"]}
        for at, parameter in enumerate(self._rounds.parameters):
            if (gradient := parameter.grad) is None or gradient.is_sparse:
                continue
            if gains is None:
                gradient.add_(self._rounds.correction_views[at])
                continue
            before = _size(gradient)
            after = _size(gradient.add_(self._rounds.correction_views[at]))
            gains[at] = _gain(self.optimizer, *rates[parameter], before, after)

    def _no_gains(self) -> Tensor:
        return torch.full(
            (len(self._rounds.parameters) if self._rounds else 0,), math.nan, dtype=torch.float32, device=self._device
        )

    @contextmanager
    def _scaled_rates(self) -> Iterator[None]:
        """Adam's steps have about the same length for any batch, but the mean of n noisy steps is up to sqrt(n) times
        shorter. The root of that factor goes on the learning rate here, and again on the mean change: all of it in
        either place overshoots sooner. Decoupled weight decay has no noise, so it keeps its strength.
        """
        scaled = [group for group in self.param_groups if self.rate_factor != 1 and _normalises(group)]
        saved: list[dict[str, Any]] = [
            {name: group[name] for name in ("lr", "weight_decay") if name in group} for group in scaled
        ]
        for group in scaled:
            group["lr"] = group["lr"] * self.rate_factor**0.5
            if group.get("decoupled_weight_decay"):
                group["weight_decay"] = group["weight_decay"] / self.rate_factor
        try:
            yield
        finally:
            for group, values in zip(scaled, saved, strict=True):
                group.update(values)

    def _exchange(self, is_stepping: bool, gains: Tensor) -> bool:
        """Return whether any rank is still stepping."""
        any_stepping = False
        if rounds := self._rounds:
            scaled = {each for group in self.param_groups if _normalises(group) for each in group["params"]}
            outer_steps = [self.rate_factor**0.5 if each in scaled else 1.0 for each in rounds.parameters]
            any_stepping, shrinkage = rounds.run(is_stepping, gains, outer_steps)
            self.bytes_sent += rounds.message_bytes
            if self.scale_rate and shrinkage is not None:
                self.rate_factor = min(max(1.0, shrinkage), self._group.size() ** 0.5)
        self._exchanges, self._pending, self._rate_sums = self._exchanges + 1, 0, {}
        return any_stepping


def _size(gradient: Tensor) -> Tensor:
    return torch.linalg.vector_norm(gradient, dtype=working_dtype(gradient.dtype)) / gradient.numel() ** 0.5


def _gain(optimizer: Optimizer, group: dict[str, Any], rate_sum: float, before: Tensor, after: Tensor) -> Any:
    """A share of the gradient that would have moved an entry by one unit in this round; NaN where that is unknown.

    `before` and `after` are the gradient's size without and with its correction.
    """
    if not rate_sum:
        return math.nan
    share = CORRECTION_GAIN / rate_sum * (-1 if group.get("maximize") else 1)
    if _normalises(group):
        # A correction that enlarges the gradient is noise. It must lower the gain, or it would feed on itself.
        return (share * after * (before / after).clamp(max=1) ** 2).nan_to_num(0.0)
    return share * (1 - group["momentum"]) if isinstance(optimizer, torch.optim.SGD) else math.nan


def _normalises(group: dict[str, Any]) -> bool:
    """Whether the optimizer divides by the gradients' size, as Adam, RMSprop, Adagrad, Lion and Muon do."""
    return ("eps" in group or "betas" in group) and group.get("lr") is not None


def _check(trained: list[Tensor]) -> None:
    if len({parameter.device for parameter in trained}) > 1:
        raise InputError("CompressedUpdates needs all of a rank's parameters on one device")
    for parameter in trained:
        if parameter.is_complex() or type(parameter.data) is not Tensor or parameter.layout != torch.strided:
            raise InputError("CompressedUpdates needs real, dense parameters that are whole on each rank")
        if torch.empty_like(parameter, device="meta").stride() != parameter.stride():
            raise InputError("CompressedUpdates needs parameters without gaps in their memory: use .contiguous()")
