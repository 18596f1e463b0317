"""Comparing methods, plotting runs, and reproducing the papers' experiments."""

from thinwire.experiments.comparison import Comparison, compare
from thinwire.experiments.plots import plot_histories
from thinwire.experiments.tracing import Link, Trace

__all__ = ["Comparison", "Link", "Trace", "compare", "plot_histories"]
