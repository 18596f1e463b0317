"""`run_study`."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from thinwire._utils.errors import DataWarning, InputError
from thinwire._utils.storage import AnyPath
from thinwire.data import check_reading, list_files, partition_keys
from thinwire.data.rows import Problems
from thinwire.methods.driver import Callback
from thinwire.network import Network
from thinwire.results.result import NotConvergedWarning
from thinwire.runtime.backends import Backend, process
from thinwire.runtime.inputs import node_list, own_files
from thinwire.runtime.job import connect
from thinwire.study import Node, Plan, StudyResult, conduct, read_node
from thinwire.study.node import row_differences
from thinwire.study.sums import count_up
from thinwire.study.suppression import is_small

SHOWN_PAIRS = 5


def run_study(
    plan: Plan | AnyPath | Mapping[str, Any],
    data: Any,
    *,
    engine: str | Backend = "auto",
    callback: Callback | None = None,
    **reading: Any,
) -> StudyResult:
    """Run a study's plan on files or DataFrames that are at hand, as a rehearsal for the sites or in their place.

    Parameters
    ----------
    plan
        The path of a TOML file, a mapping with the same keys, or a `Plan`.
    data
        A file or a DataFrame for each node, as for `fit`.
    engine, callback
        As for `fit`.
    **reading
        How to read the files, as for `fit`: `delimiter`, `decimal`, `na_values`, `encoding` and `sheet`.

    Returns
    -------
    StudyResult
        Every part's result. Its `report` writes the HTML report and the CSV tables.

    Raises
    ------
    InputError
        If the plan or the data is wrong. It names all mistakes that show before the first round.

    Examples
    --------
    >>> import pandas as pd, thinwire
    >>> rows = pd.DataFrame({"dose": range(40), "response": [2 * dose + dose % 3 for dose in range(40)]})
    >>> plan = {
    ...     "table": [{"name": "doses", "columns": ["dose"]}],
    ...     "model": [{"name": "line", "formula": "response ~ dose"}],
    ... }
    >>> study = thinwire.run_study(plan, [rows[:15], rows[15:]])
    >>> study.tables["doses"].variables[0]["median"], study.models["line"].coef.round(2)
    ([19.5], array([2.]))
    """
    check_reading(reading)
    with process(engine) as backend:
        plan = as_plan(plan)
        nodes = _own_nodes(plan, data, reading, backend)
        network = connect(backend.make_engine([node.name for node in nodes]), plan.settings)
        _warn_of_close_parts(plan, network, nodes)
        result = conduct(plan, network, nodes, callback=callback)
    if not result.converged:
        warnings.warn(result.shortfall, NotConvergedWarning, stacklevel=2)
    return result


def as_plan(given: Plan | AnyPath | Mapping[str, Any]) -> Plan:
    """From its file or its mapping, unless it is one already."""
    if isinstance(given, Plan):
        return given
    if not isinstance(given, str | os.PathLike | Mapping):
        raise InputError(f"a plan is the path of a TOML file, a dict or a Plan, not a {type(given).__name__}")
    return Plan.from_mapping(given) if isinstance(given, Mapping) else Plan.load(given)


def _warn_of_close_parts(plan: Plan, network: Network, nodes: list[Node]) -> None:
    """As sites do of their own rows. The sum rides on the first round."""
    if len(plan.parts) > 1 and (totals := count_up(network, [{"rows": row_differences(plan, node)} for node in nodes])):
        differences = totals["rows"]
        firsts = np.unique((differences == 0).argmax(axis=1))  # one for all parts with the same rows
        close = np.argwhere(np.triu(is_small(differences[np.ix_(firsts, firsts)], plan.min_cell)))
        if pairs := [" and ".join(plan.parts[at].title for at in firsts[pair]) for pair in close[:SHOWN_PAIRS]]:
            problem = f"the rows of these parts differ by fewer than {plan.min_cell}: {'; '.join(pairs)}"
            advice = "A reader can subtract their figures to describe those people; give them the same rows"
            warnings.warn(f"{problem}. {advice}", DataWarning, stacklevel=3)


def _own_nodes(plan: Plan, data: Any, reading: Mapping[str, Any], backend: Backend) -> list[Node]:
    """Files are the whole job's, and each rank reads its share. DataFrames are this rank's own already."""
    parts, keys = node_list(data), set[str]()
    prefix = f"rank {backend.rank}, " if backend.ranks > 1 else ""
    names: list[str | None] = [f"{prefix}node {node}" for node in range(len(parts))]
    if all(isinstance(part, str | os.PathLike) for part in parts):
        files = list_files(parts)
        parts, keys = own_files(files, backend), partition_keys(files, plan.parts[0].options)
        names = [None] * len(parts)
    nodes, problems = [], Problems()
    for part, name in zip(parts, names, strict=True):
        with problems.noted():
            nodes.append(read_node(plan, part, reading, name, keys))
    problems.refuse()
    return nodes
