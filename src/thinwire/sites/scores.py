"""What a site keeps of the scores from holding out sites."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from thinwire.assessment.records import Validation


@dataclass(frozen=True)
class OwnValidation(Validation):
    """One site's own scores, with the mean and standard error over all. The other sites' scores and weights are NaN."""

    pooled: np.ndarray  # the mean, and its standard error

    @classmethod
    def of(cls, whole: Validation, site: str) -> "OwnValidation":
        """Keep the fold of this name."""
        kept = np.where(np.array(whole.folds) == site, 1.0, np.nan)
        blanked = {"scores": whole.scores * kept[:, None], "weights": whole.weights * kept}
        return cls(**vars(whole) | blanked, pooled=np.array([whole.mean, whole.standard_error]))

    @property
    def mean(self) -> np.ndarray:
        return self.pooled[0]

    @property
    def standard_error(self) -> np.ndarray:
        return self.pooled[1]

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in super().to_json().items() if name != "pooled"}
