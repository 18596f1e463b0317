"""Training over slow links: compressed updates for any optimizer, EControl as a DDP hook, and dual averaging."""

from thinwire._utils.errors import require

require("torch", "torch")

from thinwire.torch.blocks import BlockTopK  # noqa: E402
from thinwire.torch.hook import EControlState, econtrol_hook  # noqa: E402
from thinwire.torch.optimizer import DualAveraging  # noqa: E402
from thinwire.torch.updates import CompressedUpdates  # noqa: E402

__all__ = ["BlockTopK", "CompressedUpdates", "DualAveraging", "EControlState", "econtrol_hook"]
