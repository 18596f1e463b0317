"""What error feedback remembers about each parameter, however DDP groups parameters into buckets."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from thinwire._utils.errors import InputError

# The parts of a Memory that each method keeps.
METHODS = {"econtrol": ("estimate", "error", "shared"), "ef": ("error",), "ef21": ("estimate", "shared")}


class Memory(NamedTuple):
    """Flat tensors in the units of an unscaled gradient. A part that the method does not keep is None."""

    estimate: Tensor | None = None  # this rank's estimate of its own gradient
    error: Tensor | None = None  # the sum, over all steps, of what this rank reported minus its gradient
    shared: Tensor | None = None  # the mean of all ranks' estimates

    def parts(self) -> dict[str, Tensor]:
        return {name: part for name, part in self._asdict().items() if part is not None}

    def map(self, change: Callable[[Tensor], Tensor]) -> "Memory":
        return Memory(**{name: change(part) for name, part in self.parts().items()})


class Snapshot:
    """A copy of a memory that can be put back without the host learning whether it was."""

    def __init__(self, memory: Memory) -> None:
        self._live, self._saved = memory, memory.map(torch.clone)

    def restore_if(self, condition: Tensor) -> None:
        if condition.is_cpu and not condition:
            return
        for live, saved in zip(self._live.parts().values(), self._saved.parts().values(), strict=True):
            torch.where(condition.to(live.device), saved, live, out=live)


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """Long sums stall in half precision, so they are kept in at least float32."""
    return torch.promote_types(dtype, torch.float32)


class MemoryStore:
    """One Memory per parameter.

    A hook never sees the model, so parameters are numbered as they first arrive. DDP's first step hands them over
    from the last to the first, whatever the bucket size, which makes the numbers the same in a restarted process.
    """

    def __init__(self, method: str) -> None:
        self._parts = METHODS[method]
        self._numbers: dict[Tensor, int] = {}
        self._memories: list[Memory] = []
        self._loaded = False

    def __getitem__(self, parameter: Tensor) -> Memory:
        return self._memories[self._numbers[parameter]]

    def join(self, parameters: Sequence[Tensor], sizes: list[int]) -> Memory:
        """Move these parameters' memories into flat tensors with pieces of these sizes, and return those."""
        first = parameters[0]
        flat = Memory(**{name: first.new_zeros(sum(sizes), dtype=working_dtype(first.dtype)) for name in self._parts})
        pieces = {name: part.split(sizes) for name, part in flat.parts().items()}
        for place in reversed(range(len(parameters))):
            number = self._numbers.setdefault(parameters[place], len(self._numbers))
            memory = Memory(**{name: pieces[name][place] for name in self._parts})
            if number == len(self._memories):
                self._require(not self._loaded)
                self._memories.append(memory)
                continue
            for name, old in self._memories[number].parts().items():
                self._require(old.numel() == sizes[place])
                pieces[name][place].copy_(old)
            self._memories[number] = memory
        return flat

    def check_all_claimed(self) -> None:
        self._require(len(self._numbers) == len(self._memories))

    def save(self) -> list[dict[str, Tensor]]:
        return [memory.map(torch.clone).parts() for memory in self._memories]

    def load(self, saved: list[dict[str, Tensor]]) -> None:
        """Take over saved memories. Every bucket has to be joined again afterwards."""
        self._memories = [Memory(**parts).map(torch.clone) for parts in saved]
        self._loaded = bool(saved)
        if not saved:  # saved before the first step: every known parameter starts from zero again
            self._memories = [Memory() for _ in self._numbers]
        self._require(len(self._memories) >= len(self._numbers))

    @staticmethod
    def _require(fits: bool) -> None:
        if not fits:
            raise InputError("the loaded hook state belongs to a model with other parameters")
