"""Dual averaging with a non-smooth penalty or bounds."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from thinwire._utils.errors import InputError
from thinwire.torch.memory import working_dtype


class DualAveraging(torch.optim.Optimizer):
    """Minimise loss + (l2/2) |w|^2 + psi(w), with psi = l1 |w|_1 + group_lasso * (sum of the groups' norms) + bounds.

        w_{t+1} = prox(lr_0 + ... + lr_t, psi; w_0 - lr_0 g_0 - ... - lr_t g_t),    g_t = gradient + l2 w_t

    In the paper's terms gamma = 1 / lr_0 and a_t = lr_t / lr_0, so a scheduler sets the weights a_t. Without psi this
    is plain SGD. Every argument can differ between parameter groups.

    If anything else writes to a parameter, as DDP's `join` does on all ranks, its sums start again from the new value.

    Parameters
    ----------
    params : iterable
        Parameters or parameter groups, as for any optimizer.
    lr : float
        The learning rate.
    l1, l2, group_lasso : float
        The strengths of the penalties. The group lasso zeroes whole slices.
    group_dim : int
        0 makes a group of each output unit or filter, and 1 of each input.
    bounds : tuple, optional
        (lowest, highest) for every entry; None leaves a side open.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.1,
        *,
        l1: float = 0.0,
        l2: float = 0.0,
        group_lasso: float = 0.0,
        group_dim: int = 0,
        bounds: tuple[float | None, float | None] | None = None,
    ) -> None:
        self._versions: dict[Tensor, int] = {}  # each parameter's count of writes, after this optimizer's last
        super().__init__(params, dict(lr=lr, l1=l1, l2=l2, group_lasso=group_lasso, group_dim=group_dim, bounds=bounds))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        try:
            _check(param_group)
        except InputError:
            self.param_groups.pop()
            raise

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self._forget_overwritten()
        for group in self.param_groups:
            lr = float(group["lr"])
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                state = self.state[parameter]
                if not state:
                    state.update(dual=parameter.to(working_dtype(parameter.dtype), copy=True), lr_sum=0.0)
                state["dual"].sub_(parameter.grad, alpha=lr)
                if group["l2"]:  # inside psi its weight would grow with time and slow the method down
                    state["dual"].sub_(parameter, alpha=lr * group["l2"])
                state["lr_sum"] += lr
                parameter.copy_(_prox(state["dual"], state["lr_sum"], group))
                self._versions[parameter] = parameter._version
        return loss

    def state_dict(self) -> dict[str, Any]:
        self._forget_overwritten()
        return super().state_dict()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._versions = {}  # loaded sums belong to the loaded weights, whichever come first

    def _forget_overwritten(self) -> None:
        for parameter, version in self._versions.items():
            if parameter._version != version:
                self.state[parameter].update(
                    dual=parameter.detach().to(working_dtype(parameter.dtype), copy=True), lr_sum=0.0
                )

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As in any optimizer, except that the sums are not rounded to a half-precision parameter's type."""
        super().load_state_dict(state_dict)
        for group, saved_group in zip(self.param_groups, state_dict["param_groups"], strict=True):
            for parameter, key in zip(group["params"], saved_group["params"], strict=True):
                if saved := state_dict["state"].get(key):
                    dual = saved["dual"].to(parameter.device, working_dtype(parameter.dtype), copy=True)
                    self.state[parameter]["dual"] = dual


def _prox(point: Tensor, weight: float, group: dict[str, Any]) -> Tensor:
    if group["l1"]:
        point = point - point.clamp(-weight * group["l1"], weight * group["l1"])
    if group["bounds"] is not None:
        point = point.clamp(*_limits(group))
    if threshold := weight * group["group_lasso"]:
        others = [dim for dim in range(point.ndim) if dim != group["group_dim"] % point.ndim]
        norms = torch.linalg.vector_norm(point, dim=others, keepdim=True) if others else point.abs()
        point = point * (1 - threshold / norms).clamp_(min=0)
    return point


def _limits(group: dict[str, Any]) -> tuple[float, float]:
    low, high = group["bounds"] or (None, None)
    return -math.inf if low is None else low, math.inf if high is None else high


def _check(group: dict[str, Any]) -> None:
    for name in ("lr", "l1", "l2", "group_lasso"):
        if not 0 <= group[name] < math.inf:
            raise InputError(f"{name} must be finite and not negative, not {group[name]}")
    for name in ("weight_decay", "momentum"):
        if group.get(name):
            raise InputError(f"DualAveraging has no {name}; it takes lr, l1, l2, group_lasso, group_dim and bounds")
    if group["bounds"] is not None and not (isinstance(group["bounds"], tuple | list) and len(group["bounds"]) == 2):
        raise InputError(f"bounds is a pair (lowest, highest), not {group['bounds']!r}")
    low, high = _limits(group)
    if not low <= high:
        raise InputError(f"no value lies within the bounds {group['bounds']}")
    if group["group_lasso"] and not (low in (0, -math.inf) and high in (0, math.inf)):
        raise InputError("group_lasso goes only with bounds on the sign: (0, None) or (None, 0)")
    for parameter in group["params"]:
        if parameter.is_complex():
            raise InputError("DualAveraging needs real parameters")
        if group["group_lasso"] and not -max(parameter.ndim, 1) <= group["group_dim"] < max(parameter.ndim, 1):
            raise InputError(
                f"a parameter of shape {tuple(parameter.shape)} has no group_dim {group['group_dim']}: "
                "put it in a parameter group without group_lasso"
            )
