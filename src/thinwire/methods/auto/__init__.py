"""The default method: proximal Newton or quasi-Newton steps, whichever costs less on the link. See docs/auto.md."""

from thinwire.methods.auto.method import Auto

__all__ = ["Auto"]
