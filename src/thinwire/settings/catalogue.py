# ruff: noqa: RUF009 (option makes a field)
"""The options that each process sets for itself; and which options each function, and its command, takes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from thinwire._utils.storage import AnyPath
from thinwire.settings.fit import RunSettings, Settings
from thinwire.settings.options import CHECKS, POLICY, PROCESS, READING, declared, option
from thinwire.settings.path import PathSettings


@dataclass(frozen=True)
class ProcessOptions:
    """Only declarations: a function names those that it takes, as parameters of its own."""

    engine: Any = option("auto", PROCESS, "local, mpi, or auto: mpi under a launcher. In Python also a Backend.")
    callback: Any = option(None, PROCESS, "Gets (run, progress) after each step; True ends the fit.", flag=False)
    checkpoint: AnyPath | None = option(None, PROCESS, "Save the run in this folder, and resume from it.", "DIR")
    timeout: float | None = option(None, PROCESS, "Seconds that a peer may stay away: 60, but 600 to join.", "SECONDS")
    out: AnyPath | None = option(None, PROCESS, "Save the model in this file.", "MODEL.json")
    log: AnyPath | None = option(
        None, PROCESS, "Append an audit record of the job and each message to this file.", "FILE"
    )


@dataclass(frozen=True)
class Thresholds:
    """A site's thresholds. Each counts rows or, where rows have weights, the equal rows that they are worth."""

    min_rows: int = option(10, POLICY, "Take part only with this many rows.")
    min_batch: int = option(10, POLICY, "The fewest rows behind a sampled gradient, or in a fold.")
    min_level_rows: int = option(
        5, POLICY, "The fewest rows that a class or a column may set apart, also in a fold; 1 checks none."
    )


OPTIONS = declared(Settings, PathSettings, Thresholds, ProcessOptions)
FOR_MINIMIZE = list(declared(RunSettings).values())
FOR_FIT = list(declared(Settings).values())
FOR_PATH = [each for each in declared(Settings, PathSettings).values() if each.in_path]
FOR_COMPARE = [each for each in FOR_FIT if each.name != "method" and each.topic != CHECKS]
FOR_READING = [each for each in FOR_FIT if each.topic == READING]
FOR_SERVE = [each for each in OPTIONS.values() if each.sent or each.topic == READING]
FOR_JOIN = [*FOR_READING, *declared(Thresholds).values()]
