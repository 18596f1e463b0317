"""How an option is declared, once. Keywords, docstrings, the command and a site's list all derive from that.

To add an option, add a field to `Settings` or `PathSettings`, and run `python tools/write_signatures.py` for editors.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any

TOPICS = (  # the headings of the command's help, in their order
    MODEL := "Model",
    PATH := "Path and cross-validation",
    PENALTY := "Penalty and constraints",
    COLUMNS := "Columns",
    READING := "Reading this process's files",
    NODES := "Nodes",
    CHECKS := "Metrics and standard errors",
    SOLVER := "Solver",
    POLICY := "This site's thresholds",
    PROCESS := "Running and saving",
)


@dataclass(frozen=True)
class Option:
    """All that is known of an option.

    Attributes
    ----------
    default : object
        Its value when it is not given.
    topic : str
        One of `TOPICS`.
    text : str
        The one description. The command's help turns a keyword in backticks into its option.
    metavar : str
        What stands for its value in the command's help.
    parse : callable, optional
        Makes its value of the texts that the command was given. Without it, the value is of the first of its types.
    sent : bool
        Whether a site takes it from the coordinator. Such an option must be a plain value, and never a path or code.
    refusal : str
        Why a site does not, for the message.
    in_path : bool
        Whether a regularisation path takes it too.
    flag : str or False
        Its name in the command, if that is not its own with dashes; False if the command cannot take it.
    name, annotation : str
        Those of the field that declares it.
    """

    default: Any
    topic: str
    text: str
    metavar: str = ""
    parse: Callable[..., Any] | None = None
    sent: bool = False
    refusal: str = "it needs one process or MPI"
    in_path: bool = True
    flag: str | bool = True
    name: str = ""
    annotation: str = ""


def option(default: Any, *details: Any, **named: Any) -> Any:
    """A dataclass field that declares an `Option`, from that class's arguments."""
    start: Any = {"default_factory": dict} if default == {} else {"default": default}
    return field(**start, metadata={Option: Option(default, *details, **named)})


sent = partial(option, sent=True)  # an option that a site takes from the coordinator


def declared(*records: Any) -> dict[str, Option]:
    """The options that these dataclasses declare, by name, and in the order of their topics."""
    found = [replace(f.metadata[Option], name=f.name, annotation=f.type) for kind in records for f in fields(kind)]
    return {each.name: each for each in sorted(found, key=lambda each: TOPICS.index(each.topic))}
