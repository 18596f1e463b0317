"""How files and arrays become features and a target."""

from dataclasses import dataclass
from typing import Literal

from thinwire.data.column import name_key
from thinwire.data.structure import NOTHING, matches
from thinwire.errors import InputError


@dataclass(frozen=True)
class DataOptions:
    """Plain values only, so that `DataOptions(**json.loads(json.dumps(asdict(options))))` gives them back."""

    target_kind: Literal["number", "count", "class"] = "number"
    target: str | None = None
    weights: str | None = None
    offset: str | None = None
    drop: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()
    positive: tuple[str, ...] = ()  # labels as typed; "1" matches 1.0
    missing: Literal["error", "drop", "mean"] = "error"
    site_intercepts: bool = False
    reference_levels: bool = False  # leave out the first level of each text column
    intercept: bool = True  # without one, the sites or else the first text column keep their first level
    many_classes: bool = False  # labels that no node holds together are different classes all the same

    def __post_init__(self) -> None:
        for name, choices in ("target_kind", ("number", "count", "class")), ("missing", ("error", "drop", "mean")):
            if getattr(self, name) not in choices:
                raise InputError(f"{name} must be one of {', '.join(choices)}, not {getattr(self, name)!r}")
        for name in "drop", "categorical", "positive":
            if not isinstance(getattr(self, name), list | tuple):
                raise InputError(f"{name} must be a list, not {getattr(self, name)!r}")
            object.__setattr__(self, name, tuple(map(str, getattr(self, name))))
        if not matches([self.target, self.weights, self.offset], [{str, NOTHING}]):
            raise InputError("target, weights and offset must be column names")
        if not all(isinstance(flag, bool) for flag in (self.site_intercepts, self.reference_levels)):
            raise InputError("site_intercepts and reference_levels must be true or false")
        if self.positive and self.target_kind != "class":
            raise InputError("--positive is for classification; choose a loss such as logistic")

    @property
    def role_columns(self) -> list[str]:
        return [name for name in (self.target, self.weights, self.offset) if name is not None]

    def is_categorical(self, column: str) -> bool:
        return name_key(column) in map(name_key, self.categorical)
