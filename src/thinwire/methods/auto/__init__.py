"""The default method: proximal quasi-Newton steps from rounded differences of gradients."""

from thinwire.methods.auto.method import Auto

__all__ = ["Auto"]
