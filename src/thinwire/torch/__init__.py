"""EControl as a communication hook for DistributedDataParallel, and dual averaging as an optimizer."""

from thinwire._utils.errors import require

require("torch", "torch")

from thinwire.torch.blocks import BlockTopK  # noqa: E402
from thinwire.torch.hook import EControlState, econtrol_hook  # noqa: E402
from thinwire.torch.optimizer import DualAveraging  # noqa: E402

__all__ = ["BlockTopK", "DualAveraging", "EControlState", "econtrol_hook"]
