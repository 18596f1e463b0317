"""Finding an optimizer's model, and making its copies on all ranks equal."""

import gc
import hashlib
from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from thinwire._utils.errors import InputError
from thinwire.torch.callbacks import lent


def find_model(parameters: Sequence[Tensor]) -> nn.Module | None:
    """The outermost module that holds all these parameters. Neither they nor an optimizer know it, so ask Python."""
    wanted = set(map(id, parameters))
    modules = [each for each in gc.get_objects() if issubclass(type(each), nn.Module) and "_modules" in vars(each)]
    holders = [module for module in modules if wanted <= set(map(id, module.parameters()))]
    return max(holders, key=lambda module: len(list(module.modules())), default=None)


def refuse_ddp(parameters: Sequence[Tensor], group: dist.ProcessGroup) -> None:
    """DDP over another group is fine: it may join the devices of one machine."""
    wanted = set(map(id, parameters))
    for each in gc.get_objects():
        is_rival = (
            issubclass(type(each), nn.parallel.DistributedDataParallel) and vars(each).get("process_group") is group
        )
        if is_rival and not wanted.isdisjoint(map(id, each.parameters())):
            raise InputError("CompressedUpdates replaces DistributedDataParallel, which would send every gradient")


def saved_buffers(model: nn.Module | None) -> list[Tensor]:
    """Those in the model's `state_dict`. The others are caches, which may differ between ranks even in shape."""
    saved = set(map(id, model.state_dict(keep_vars=True).values())) if model is not None else set()
    return [buffer for buffer in model.buffers() if id(buffer) in saved] if model is not None else []


def digest(parts: Iterable[Tensor | str]) -> int:
    hashed = hashlib.sha256()
    for part in parts:
        if isinstance(part, Tensor):
            hashed.update(
                part.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data if part.numel() else b""
            )
        else:
            hashed.update(part.encode())
    return int.from_bytes(hashed.digest()[:7])


def differ(numbers: Sequence[int], group: dist.ProcessGroup, device: torch.device) -> list[bool]:
    """For each number, whether some rank has another."""
    extremes = torch.tensor([numbers, [-number for number in numbers]], device=device)
    dist.all_reduce(lent(extremes), dist.ReduceOp.MAX, group)
    return extremes.sum(0).bool().tolist()


def equalise(
    tensor: Tensor, group: dist.ProcessGroup, device: torch.device, average: bool = False, source: int = 0
) -> None:
    """Give all ranks the mean, if it is asked for and the tensor holds fractions, or else the source rank's."""
    if average and tensor.is_floating_point():
        value = (tensor.to(device, torch.promote_types(tensor.dtype, torch.float32)) / group.size()).contiguous()
        dist.all_reduce(lent(value), group=group)
    else:
        value = tensor.detach().to(device).contiguous()
        dist.broadcast(lent(value.view(-1).view(torch.uint8)), group=group, group_src=source)
    tensor.detach().copy_(value)
