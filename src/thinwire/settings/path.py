# ruff: noqa: RUF009 (the calls make fields)
"""The settings of a path and of its cross-validation. Each field declares an option."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any

from thinwire._utils.errors import InputError
from thinwire.settings.fit import Settings
from thinwire.settings.options import PATH, sent
from thinwire.settings.parsers import strengths, value

MAX_ALPHAS = 10_000
MAX_FOLDS = 1_000


@dataclass(frozen=True, kw_only=True)
class PathSettings:
    """The keywords that `path` takes beyond those of `fit`, checked.

    At strength alpha the penalty is alpha (l1_ratio |w|_1 + (1 - l1_ratio) |w|^2 / 2).

    Examples
    --------
    >>> PathSettings(alphas=[0.1, 1.0], cv=5).alphas
    (1.0, 0.1)
    """

    alphas: Any = sent(50, PATH, "How many strengths to try, or which.", "COUNT|ALPHA,...", strengths)
    eps: float | None = sent(None, PATH, "The smallest automatic strength over the largest.")
    l1_ratio: float = sent(1.0, PATH, "1 is the lasso and 0 is ridge; between lies the elastic net.")
    group: bool = sent(False, PATH, "Use the group lasso in place of |w|_1.")
    cv: int | str | None = sent(
        None, PATH, "Cross-validate on this many folds; sites leaves out each node.", "FOLDS|sites", value
    )
    metric: str = sent(
        "loss", PATH, "What `cv` scores: loss; mse, rmse, mae, r2; accuracy, balanced_accuracy, auc, brier."
    )
    rule: str = sent("best", PATH, "best; or 1se, the strongest penalty within a standard error of it.")

    def __post_init__(self) -> None:
        if not isinstance(self.alphas, Integral):
            object.__setattr__(self, "alphas", _descending(self.alphas))
        if not 1 <= self.count <= MAX_ALPHAS:
            raise InputError(f"a path takes from 1 to {MAX_ALPHAS:,} strengths, not {self.count:,}")
        if not (self.eps is None or (isinstance(self.eps, Real) and 0 < self.eps < 1)):
            raise InputError(f"eps must lie between 0 and 1, not {self.eps}")
        if not (isinstance(self.l1_ratio, Real) and 0 <= self.l1_ratio <= 1):
            raise InputError(f"l1_ratio must be a number from 0 to 1, not {self.l1_ratio}")
        if self.group and not self.l1_ratio:
            raise InputError("the group lasso needs an l1_ratio above 0")
        if not (2 <= self.cv <= MAX_FOLDS if isinstance(self.cv, Integral) else self.cv in (None, "sites")):  # type: ignore[operator]
            raise InputError(f"cv is a number of folds from 2 to {MAX_FOLDS:,}, or 'sites', not {self.cv!r}")
        if self.rule == "1se" and self.cv is None:
            raise InputError("the 1se rule chooses by cross-validation, so it needs cv")
        if self.rule not in ("best", "1se"):
            raise InputError(f"the rule is best or 1se, not {self.rule!r}")

    @property
    def count(self) -> int:
        """How many strengths the path has."""
        return len(self.alphas) if isinstance(self.alphas, Sequence) else int(self.alphas)

    @classmethod
    def split(cls, keywords: Mapping[str, Any]) -> tuple[Settings, PathSettings]:
        """The settings of the job and of its path, from the keywords of both."""
        own = cls.__dataclass_fields__
        plan = cls(**{name: value for name, value in keywords.items() if name in own})
        return plan.prepare(Settings.from_keywords({k: v for k, v in keywords.items() if k not in own})), plan

    def prepare(self, settings: Settings) -> Settings:
        """The settings to open the job with. They must be penalised, or text columns would lose a level."""
        if settings.is_penalised:
            raise InputError("a path sets the penalty itself; shape it with l1_ratio, group, l1_weights and bounds")
        if settings.l1_weights is not None and (self.group or not self.l1_ratio):
            raise InputError("l1_weights act on |w|_1, which a ridge or group lasso path does not have")
        if settings.groups is not None and not self.group:
            raise InputError("groups are for a group lasso path; ask for one with group")
        return self.at(replace(settings, node_per_file=True) if self.cv == "sites" else settings, 1.0)

    def at(self, settings: Settings, alpha: float) -> Settings:
        """The settings of a single fit at this strength."""
        sparse, l2 = float(alpha * self.l1_ratio), float(alpha * (1 - self.l1_ratio))
        strengths = {"group_l1" if self.group else "l1": sparse, "l2": l2}
        if not settings.is_penalised:
            return replace(settings, **strengths)  # type: ignore[arg-type]
        vars(other := copy.copy(settings)).update(strengths)  # checking them all again would take as long as a fit
        return other


def _descending(alphas: Any) -> tuple[float, ...]:
    import numpy as np

    try:
        values = np.asarray(alphas, np.float64)
    except (TypeError, ValueError):
        values = np.array(np.nan)
    if values.ndim != 1 or not ((values > 0) & (values < np.inf)).all():
        raise InputError("alphas is a whole number of strengths, or a list of positive strengths")
    return tuple(np.unique(values)[::-1].tolist())
