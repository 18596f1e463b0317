"""Frames and arrays of Dask and Spark, whose rows lie on workers. Nothing here imports either until it meets one."""

from thinwire.frames.predictions import collect, lazy_for_frames, options_for, predict_lazily
from thinwire.frames.requests import Request, Share, Work, library_of

__all__ = ["Request", "Share", "Work", "collect", "lazy_for_frames", "library_of", "options_for", "predict_lazily"]
