"""A fitted model and its file."""

from thinwire.model.linear import Model

__all__ = ["Model"]
