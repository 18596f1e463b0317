"""Choosing a model without pooling a row: paths and cross-validation. Every process runs the same functions."""

from thinwire.selection.paths import PathResult, fit_path
from thinwire.settings.path import PathSettings

__all__ = ["PathResult", "PathSettings", "fit_path"]
