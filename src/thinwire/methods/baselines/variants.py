"""Baselines that are settings of EControl with dual averaging, or of ECLK. h is the step, 1 / gamma or s."""

from dataclasses import dataclass

from thinwire.compression import Compressor
from thinwire.methods.eclk import ECLK
from thinwire.methods.econtrol import EControlDA


@dataclass(frozen=True)
class EControl(EControlDA):
    """EControl with a plain step: x = prox(h; x - h estimate)."""

    name = "econtrol"

    update: str = "prox"
    initial_step: bool = False
    restarts: bool = False


@dataclass(frozen=True)
class EF21(EControl):
    """estimate += C(g - estimate): EControl with no steering."""

    name = "ef21"

    eta: float | None = 0.0


@dataclass(frozen=True)
class DIANA(EF21):
    """EF21's estimates, but the step takes the unbiased old estimate + (1 + omega) C(g - old estimate)."""

    name = "diana"

    compressor: str | Compressor = "randk:0.1"
    feedback: str = "unbiased"


@dataclass(frozen=True)
class EFSGD(EControl):
    """Proximal error feedback, or EC-SGD: send C(g + what is still unsent). It stalls short of a composite optimum."""

    name = "ef-sgd"

    eta: float | None = 1.0
    feedback: str = "classical"
    dense_start: bool = False


@dataclass(frozen=True)
class ECLSVRG(ECLK):
    """ECLK with no momentum, so that x = y = z, and with h = 1 / smoothness."""

    name = "ec-lsvrg"
    step_divisor = 1

    theta1: float | None = 1.0
    theta2: float | None = 0.0


@dataclass(frozen=True)
class LKatyusha(ECLK):
    """Loopless Katyusha: ECLK with nothing compressed."""

    name = "l-katyusha"
    compresses = False

    compressor: str | Compressor = "none"
    p: float | None = 0.1
