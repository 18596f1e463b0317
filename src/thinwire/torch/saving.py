"""State that differs between ranks, in a form that `torch.save` and `torch.distributed.checkpoint` both keep whole."""

from typing import Any

import torch.distributed as dist

from thinwire._utils.errors import InputError

FORMAT_VERSION = 2


def for_this_rank(state: dict[str, Any], group: dist.ProcessGroup) -> dict[str, Any]:
    """`torch.distributed.checkpoint` keeps one rank's value for each key, so the key names the rank. It loads into
    the tensors that a new object already has, which are none; but it takes a tuple as one opaque value.
    """
    return {"format": FORMAT_VERSION, "world_size": group.size(), f"rank {group.rank()}": (state,)}


def of_this_rank(saved: dict[str, Any], group: dist.ProcessGroup, owner: str) -> dict[str, Any]:
    """The inverse of `for_this_rank`. `owner` names whose state it is, in messages."""
    if saved.get("format") == 1:  # the hook's first format was flat
        saved = {"format": FORMAT_VERSION, "world_size": saved["world_size"], f"rank {saved['rank']}": (saved,)}
    rank = next((int(key[5:]) for key in saved if key.startswith("rank ")), None)
    found = {"format": saved.get("format"), "world size": saved.get("world_size"), "rank": rank}
    for (name, there), here in zip(found.items(), (FORMAT_VERSION, group.size(), group.rank()), strict=True):
        if there != here:
            raise InputError(
                f"the state of {owner} was saved with {name} {there!r}, and this process has {here!r}: "
                "each rank must load its own state, in a job with the same number of ranks"
            )
    return saved[f"rank {rank}"][0]
