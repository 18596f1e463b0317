"""The default method: proximal quasi-Newton steps from rounded differences of gradients. See docs/auto.md."""

from thinwire.methods.auto.method import Auto

__all__ = ["Auto"]
