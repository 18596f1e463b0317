"""A site's look at a plan before any coordinator asks: what it would send, and what it would decline."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from thinwire._utils.errors import InputError
from thinwire._utils.storage import AnyPath
from thinwire.data import check_reading, encode_alone
from thinwire.selection.folds import deal
from thinwire.settings import takes
from thinwire.settings.catalogue import FOR_JOIN
from thinwire.sites.analyses import read_holding
from thinwire.sites.audit import Audit
from thinwire.sites.consent import Analysis, Limits, cautions, describe
from thinwire.sites.participant import check_paths, load_plan
from thinwire.sites.policy import Policy
from thinwire.sites.request import Request

SOME_SITES = 3  # the words differ only for one site and for two


@dataclass(frozen=True)
class Review:
    """What `check_plan` found. It prints as a page of text.

    Attributes
    ----------
    description : list of str
        The columns and rows that each part would use, and what would leave the site.
    declined : list of str
        Why the site would decline, whatever the other sites hold.
    depends : list of str
        Why it would decline on its own rows alone. Under masks, it does so only if the other sites have too few
        such rows as well.
    cautions : list of str
        Analyses whose rows differ by so few that subtracting their sums could describe those people.
    """

    description: list[str]
    declined: list[str]
    depends: list[str]
    cautions: list[str]

    def __str__(self) -> str:
        lines = [*self.description, *(f"Caution: {each}." for each in self.cautions)]
        lines += [f"Depends on the other sites' counts: {each}." for each in self.depends]
        lines += [f"Declined: {each}." for each in self.declined]
        verdict = "would take part" + " if the pooled counts are large enough" * bool(self.depends)
        return "\n".join([*lines, f"This site {'would decline the plan' if self.declined else verdict}."])


@takes(FOR_JOIN)
def check_plan(
    plan: Any,
    data: Any,
    *,
    allow_columns: str | Sequence[str] | None = None,
    log: AnyPath | None = None,
    **keywords: Any,
) -> Review:
    """Hold a site's rows against a plan and the site's own limits. Nothing is sent, and nothing is written.

    Parameters
    ----------
    plan
        A study's plan, or its TOML file.
    data
        The site's rows: a file or a DataFrame.
    allow_columns
        The only columns that a job may use.
    log
        The site's audit record, for the jobs that it has approved before.

    Returns
    -------
    Review

    Raises
    ------
    InputError
        If the plan has a mistake, or cannot be applied to these rows.

    Examples
    --------
    >>> import thinwire.sites
    >>> print(thinwire.sites.check_plan("plan.toml", "north.csv", min_rows=50))  # doctest: +SKIP
    """
    policy, request = Policy.take_from(keywords), Request.make({}, False, SOME_SITES, load_plan(plan))
    check_reading(keywords)
    check_paths(data, None)
    analyses, limits = read_holding(request, data, keywords).analyses, Limits.of(None, allow_columns, True, None, "")
    declined, depends = _objection(policy.check_plan, request.study), list[str]()
    for each in analyses:
        is_pooled = request.is_masked
        declined += _objection(limits.check_columns, [each])
        certain = _objection(_check, policy, each, is_pooled)
        declined += [f"in {each.title}, {text}" for text in certain]
        if is_pooled and not certain:
            depends += [f"in {each.title}, {text.split('; ')[0]}" for text in _objection(_check, policy, each, False)]
    found = cautions(analyses, Audit.earlier_counts(log), policy.min_level_rows)
    return Review(describe(request, analyses, None), declined, depends, found)


def _check(policy: Policy, analysis: Analysis, is_pooled: bool) -> None:
    policy.check_count(analysis.rows)
    if (settings := analysis.settings) is not None:
        policy.check_rows(own := encode_alone(analysis.rows, settings.data_options), settings, is_pooled)
        if analysis.folds:
            places = deal(own.shard, settings.seed, 1, analysis.folds, own.labels is not None)
            policy.check_folds(own, settings, places, analysis.folds, is_pooled)


def _objection(check: Any, *arguments: Any) -> list[str]:
    try:
        check(*arguments)
    except InputError as error:
        return [str(error)]
    return []
