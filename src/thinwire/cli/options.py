"""The commands' options, made from their declarations in `thinwire.settings`, and help that groups them by topic."""

import functools
import re
from collections.abc import Callable, Sequence
from inspect import Parameter, Signature, signature
from typing import Annotated, Any

import typer.core
from typer import Argument

from thinwire.settings.catalogue import OPTIONS
from thinwire.settings.options import CHECKS, PROCESS, TOPICS, Option

_FILES = "One node each: CSV, Parquet, LIBSVM, Excel, Stata, SPSS or SAS files. Also folders, and URLs such as s3://."
Files = Annotated[list[str], Argument(metavar="FILE", help=_FILES)]
SavedModel = Annotated[str, Argument(metavar="MODEL.json", help="A model saved by --out: a file or a URL.")]
Site = Annotated[str | None, typer.Option(help="With site intercepts: the rows' site, unless the file has its name.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object, not a summary.", rich_help_panel=PROCESS)]
ROBUST = Option(False, CHECKS, "`inference`, with sandwich standard errors.", name="robust", annotation="bool")
# By an annotation's first word. All else is text, paths too: `Path` would spoil a URL.
TYPES = {"bool": bool, "int": int, "float": float}


def with_options(options: Sequence[Option], *own: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """A command's ``**keywords`` get those `options` that differ from their defaults, and all that `own` names."""
    options = [each for each in options if each.flag] + [ROBUST] * (OPTIONS["inference"] in options)

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def wrapper(*arguments: Any, **given: Any) -> None:
            for option in options:
                if (value := given.pop(option.name, None)) not in (None, []):
                    value = option.parse(*value) if option.parse else value
                    given |= {} if value == option.default else {option.name: value}
            if given.pop("robust", False):
                given["inference"] = "robust"
            command(*arguments, **given)

        *parameters, _ = signature(command).parameters.values()
        parameters += map(_parameter, [*options, *(OPTIONS[name] for name in own)])
        wrapper.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return wrapper

    return decorate


def _parameter(option: Option) -> Parameter:
    kind: Any = list[str] if option.parse else TYPES.get(option.annotation.split()[0], str)
    default = ([str(option.default)] if option.default else None) if option.parse else option.default
    flags = [option.flag] if isinstance(option.flag, str) else [_flag(option.name)] * (option.default is False)
    text = re.sub(r"`(\w+)`", lambda name: _flag(name[1]), option.text)
    metavar = option.metavar or ("NAME" if kind is str else None)
    shown = typer.Option(*flags, metavar=metavar, help=text, rich_help_panel=option.topic)
    return Parameter(option.name, Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind | None, shown])


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


class Command(typer.core.TyperCommand):
    """Lists options by topic. Typer does so only through Rich, whose import would triple the wait for help."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        topics: dict[str, list[Any]] = {title: [] for title in ("Arguments", "Options", *TOPICS)}
        for parameter in self.get_params(ctx):
            title = getattr(parameter, "rich_help_panel", None) or f"{parameter.param_type_name.title()}s"
            name, text = parameter.get_help_record(ctx) or ("", "")
            topics[title].append((parameter.metavar if title == "Arguments" else name, text))  # without Python's type
        for title in filter(topics.get, topics):
            with formatter.section(title):
                formatter.write_dl(topics[title])
