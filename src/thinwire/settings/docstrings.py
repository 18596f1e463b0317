"""Giving functions and classes their options' keywords and descriptions, for `help` and `inspect.signature`.

Editors and type checkers do not run this. They read the outcome in `thinwire/_signatures.pyi`.
"""

import re
from collections.abc import Callable, Iterable
from functools import cache
from inspect import Parameter, cleandoc, signature
from typing import Any, TypeVar

from thinwire.settings.catalogue import OPTIONS
from thinwire.settings.options import Option

Target = TypeVar("Target", bound=Callable[..., Any])
SECTIONS = ("Parameters", "Attributes", "Returns", "Raises", "Warns", "See Also", "Notes", "Examples")


def takes(options: Iterable[Option]) -> Callable[[Target], Target]:
    """Spell out a function's ``**keywords`` as these options. The function itself is unchanged, and checks them."""

    def decorate(function: Any) -> Any:
        *own, _ = signature(function).parameters.values()
        own += [Parameter(o.name, Parameter.KEYWORD_ONLY, default=o.default, annotation=o.annotation) for o in options]
        function.__signature__ = signature(function).replace(parameters=own)
        return documented(function)

    return decorate


def documented(target: Target) -> Target:
    """Complete a numpydoc docstring's Parameters and Attributes from those of base classes, and from the options.

    Types and defaults come from the signature, so a parameter that is described by hand has only a name and a text.
    """
    kinds = getattr(target, "__mro__", [target])
    lineage = [_as_written(kind) for kind in kinds if kind.__module__.startswith("thinwire")]
    texts, entries = {name: f"    {option.text}" for name, option in OPTIONS.items()}, []
    for sections in reversed(lineage):
        for names, text in re.findall(r"^(\w.*)((?:\n .*)+)", sections.get("Parameters", ""), re.MULTILINE):
            texts |= dict.fromkeys(names.split(", "), text[1:])
    for name, parameter in signature(target).parameters.items():
        default = f", default={parameter.default!r}".replace("<factory>", "{}") * (
            parameter.default is not Parameter.empty
        )
        entries.append(f"{name} : {parameter.annotation}{default}\n{texts.get(name, '')}")
    attributes = (sections["Attributes"] for sections in lineage if "Attributes" in sections)
    sections = lineage[0] | {"Parameters": "\n".join(entries), "Attributes": "\n".join(attributes)}
    titled = (f"{title}\n{'-' * len(title)}\n{sections[title]}" for title in SECTIONS if sections.get(title))
    target.__doc__ = "\n\n".join([sections[""], *titled])
    return target


@cache
def _as_written(target: Any) -> dict[str, str]:
    """A docstring's sections by title, from before `documented` completed it."""
    parts = ["", *map(str.strip, re.split(r"(?m)^(.+)\n-{3,}$", cleandoc(target.__doc__ or "")))]
    return dict(zip(parts[::2], parts[1::2], strict=True))
