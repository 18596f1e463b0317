"""How nodes agree on columns under masks. `data.hidden_counts` says what is counted, and `network.counting` how."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from thinwire.data import DataOptions, Rows, limits
from thinwire.data.agreement import REPLY, REPORT, unpack
from thinwire.data.hidden_counts import Outline, SplitReport, find_gaps, with_means, with_totals, without_sums
from thinwire.network import Network
from thinwire.network.counting import AGREEMENT, Counting, Guard


class MaskedAgreement:
    """The `Masking` that `data.prepare` takes. A site gives its `guard`."""

    def __init__(self, network: Network, guard: Guard | None = None) -> None:
        self._network, self._counting = network, Counting(network, guard)
        self._has_agreed = False

    def add(self, values: np.ndarray) -> np.ndarray:
        """Until the sites' thresholds have passed, the `values` must be counts of rows."""
        what = "sums for the means that fill missing cells, or for centres and knots"
        self._network.describe((what if self._has_agreed else "rows of a level", values.shape[1]))
        return self._network.all_sum(values, "setup" if self._has_agreed else AGREEMENT)

    def agree(
        self,
        local: Sequence[Rows],
        reports: list[Any],
        options: DataOptions,
        min_rows: int,
        decide: Callable[[list[Any], DataOptions], list[Any]],
    ) -> list[Any]:
        """The coordinator's reply to the full `reports`, of which only bare ones leave. It takes one round, or two if
        the nodes' outlines differ; and one more for the means that fill missing cells."""
        network, counting, what = self._network, self._counting, "the coordinator's description of the columns"
        own = [
            SplitReport(rows, unpack(report, REPORT, "a report"), options, min_rows)
            for rows, report in zip(local, reports, strict=True)
        ]
        bare: list[Any] = []

        def send(outline: Outline) -> None:
            names = [" ".join(place).strip() for place in outline.places(options)]
            counting.send(outline, np.array([each.in_order(outline) for each in own], np.int64), names)

        def conclude(outline: Outline) -> list[Any]:
            """The coordinator's own counts need no mask, and may be of other levels."""
            places, whole = outline.places(options), Outline.union([outline, Outline.of(bare[0])])
            sites = dict(zip(places, counting.totals(len(places)), strict=True))
            totals = [sites.get(place, 0) + own[0].counts[place] for place in whole.places(options)]
            reply = unpack(decide(with_totals(bare, whole, totals, options), without_sums(options)), REPLY, what)
            gaps = find_gaps(reply[4].get("columns", []), whole, totals, options)
            return [*reply[:4], reply[4] | ({"gaps": gaps} if gaps else {})]

        def first(heard: list[Any]) -> Any:
            names = network.engine.names
            bare[:] = [unpack(each, REPORT, f"the report of {name}") for name, each in zip(names, heard, strict=True)]
            outlines = list(map(Outline.of, bare[1:]))
            is_same = all(each == outlines[0] for each in outlines)
            return conclude(outlines[0]) if is_same else {"again": Outline.union(outlines)}

        outline = Outline.of(own[-1].bare)
        send(outline)
        reply = counting.agree([each.bare for each in own], first)
        if is_again := isinstance(reply, dict):
            outline = Outline.decode(reply.get("again"), limits.COLUMNS)
        for each in own:
            each.check_covered(outline)
        if is_again:
            send(outline)
            reply = network.decide(lambda: conclude(outline))
        counting.check()
        self._has_agreed = True
        *head, extra = unpack(reply, REPLY, what)
        return [*head, extra | {"columns": with_means(extra.get("columns", []), local, options, self.add)}]
