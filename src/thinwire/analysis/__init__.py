"""Choosing a model without pooling a row: paths and cross-validation. Every process runs the same functions."""

from thinwire.analysis.paths import PathResult, fit_path
from thinwire.analysis.plan import PathSettings

__all__ = ["PathResult", "PathSettings", "fit_path"]
