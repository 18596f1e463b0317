"""What the coordinator asks the sites to run, as plain values."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from thinwire._utils.errors import InputError, NodeError
from thinwire.data import READING
from thinwire.data.structure import matches
from thinwire.problem.losses import Loss
from thinwire.settings import PathSettings, Settings
from thinwire.settings.options import declared
from thinwire.study import Plan
from thinwire.study.parts import ModelPart

# A site takes these settings and no others. None is a path, and each name in them is looked up in a fixed table.
SENT, PLAN = ({name for name, option in declared(kind).items() if option.sent} for kind in (Settings, PathSettings))
REFUSED = {name: option.refusal for name, option in declared(Settings).items() if not option.sent}
DEPTH = 3  # of the lists and mappings in a setting


@dataclass(frozen=True)
class Request:
    """A fit, a `path` or a `study`, and the `sites` that are asked: how many, or their names in order."""

    settings: Settings
    path: PathSettings | None
    study: Plan | None
    sites: int | list[str]
    text: str

    @property
    def count(self) -> int:
        return self.sites if isinstance(self.sites, int) else len(self.sites)

    @property
    def is_masked(self) -> bool:
        """Sums are masked wherever they can be, unless the coordinator says otherwise."""
        models = [(self.settings, self.path)]
        if self.study is not None:
            models = [(part.settings, part.path) for part in self.study.parts if isinstance(part, ModelPart)]
        can_be = all(settings.can_be_masked and not (path and path.cv == "sites") for settings, path in models)
        return self.count > 1 and can_be and (self.study or self.settings).masked is not False

    @classmethod
    def make(
        cls, keywords: Mapping[str, Any], path: bool, sites: int | list[str] = 1, study: Plan | None = None
    ) -> "Request":
        """The coordinator, too, runs what it decodes, so that all run the same; but it reads its files its own way."""
        reading = {name: value for name, value in keywords.items() if name in READING}
        keywords = {name: value for name, value in keywords.items() if name not in READING}
        if study is not None and (keywords or path):
            raise InputError(f"a plan holds all settings of its models, so put {min(keywords, default='path')} in it")
        path = path or bool(PLAN & set(keywords))
        settings, plan = PathSettings.split(keywords) if path else (Settings.from_keywords(keywords), None)
        for name, reason in REFUSED.items():
            if keywords.get(name) is not None and getattr(settings, name) != getattr(_DEFAULTS, name):
                raise InputError(f"sites cannot take {name}: {reason}")
        _check_star(settings)
        if settings.masked and plan is not None and plan.cv == "sites":
            raise InputError("--cv sites shows each site's own sums, so it cannot be masked")
        given = {name: _plain(name, getattr(settings, name)) for name in sorted(SENT)}
        given = {name: value for name, value in given.items() if value != _plain(name, getattr(_DEFAULTS, name))}
        steps = plan and {name: _plain(name, value) for name, value in asdict(plan).items()}
        sent = cls.decode(json.dumps([given, steps, sites, study and study.text], separators=(",", ":")))
        return replace(sent, settings=replace(sent.settings, **reading))

    @classmethod
    def decode(cls, text: str) -> "Request":
        try:
            given, steps, sites, study = json.loads(text)
            if unknown := (set(given) - SENT) | (set(steps or ()) - PLAN):
                raise InputError(f"a site takes no setting {min(unknown)!r}")
            if not (sites and (matches(sites, int) or matches(sites, [str]))):
                raise InputError("they name no sites")
            settings = Settings(**{name: _restored(value) for name, value in given.items()})
            plan = None if steps is None else PathSettings(**{name: _restored(item) for name, item in steps.items()})
            _check_star(settings)
            if plan is not None and plan.at(settings, 1.0) != settings:
                raise InputError("they do not suit a path")
            if study is not None:
                study = Plan.parse(study)
        except (ValueError, TypeError, AttributeError, LookupError, ArithmeticError, RecursionError) as error:
            raise NodeError(f"the coordinator sent settings that cannot be used: {str(error)[:300]}") from error
        return cls(settings, plan, study, sites, text)

    def differences(self, other: "Request") -> list[str]:
        """The names of the settings that differ."""
        own, others = (
            given | (steps or {}) | {"sites": sites, "plan": study}
            for given, steps, sites, study in map(json.loads, (self.text, other.text))
        )
        return sorted(name for name in own | others if own.get(name) != others.get(name))


_DEFAULTS = Settings()


def _check_star(settings: Settings) -> None:
    if settings.solver.network_kind == "graph":
        raise InputError(f"{settings.solver.name} runs on a graph, which needs one process or MPI; sites can use auto")


def _plain(name: str, value: Any) -> Any:
    """A mapping becomes its pairs, since JSON would turn its keys into text."""
    if isinstance(value, Mapping):
        return {"pairs": _plain(name, list(value.items()))}
    if isinstance(value, Loss):
        return value.spec
    if hasattr(value, "__array__"):
        value = np.asarray(value).tolist()
    if isinstance(value, list | tuple | range):
        return [_plain(name, item) for item in value]
    if not (value is None or isinstance(value, str | int | float)):
        raise InputError(f"sites run no code that they receive; give {name} as a name or as numbers")
    return value


def _restored(value: Any, depth: int = DEPTH) -> Any:
    if value is None or isinstance(value, str | int | float):
        return value
    if depth and isinstance(value, list):
        return tuple(_restored(item, depth - 1) for item in value)
    if depth and isinstance(value, dict) and list(value) == ["pairs"]:
        return dict(_restored(value["pairs"], depth))
    raise InputError("a setting is not a plain value")
