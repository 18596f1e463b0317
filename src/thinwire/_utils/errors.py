"""The errors that users are meant to read, each with the command's exit status."""

import importlib
from types import ModuleType


class ThinwireError(Exception):
    """A failure whose message is complete without a traceback."""

    status = 1


class InputError(ThinwireError, ValueError):
    """The data or the settings are wrong."""

    status = 2


class StorageError(InputError):
    """A file cannot be written, as on a full disk."""


class DataWarning(UserWarning):
    """The rows hold something that the user should know of before trusting the result."""


class NodeError(ThinwireError, RuntimeError):
    """A node or a link failed."""


class MessageError(NodeError):
    """A message does not follow its encoding."""


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or name the extra that installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"{module} is missing; install the '{extra}' extra, in a clone of thinwire: pip install \".[{extra}]\""
        ) from error
