"""The columns and classes that the nodes agreed on, and all that is needed to treat new rows alike."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from os import PathLike
from pathlib import PurePath
from typing import Any

import numpy as np
from scipy.sparse import csr_array, hstack

from thinwire._utils.text import listed, shown
from thinwire.data import limits
from thinwire.data.alignment import aligned_matrix
from thinwire.data.cells import Label, factorize, match_names, twin_key
from thinwire.data.cleaning import assign_roles, check_matrix, checked
from thinwire.data.counts import Counts
from thinwire.data.encoding import HASHED, POOLED, Encoder, Encoding, is_mostly_levels
from thinwire.data.format1 import levels_by_value
from thinwire.data.formula.design import Design, DesignEncoder
from thinwire.data.formula.frame import select_rows
from thinwire.data.labels import class_positions
from thinwire.data.options import DataOptions
from thinwire.data.readers.files import read_raw
from thinwire.data.rows import NO_MATRIX, Layout, Matrix, Problems, Rows, sparse_rows
from thinwire.data.shard import Shard
from thinwire.data.structure import expect
from thinwire.data.words import numbers_of


@dataclass(frozen=True)
class Schema:
    """Features are the encoded input columns, then an indicator for each of `sites` but the skipped one.

    With a formula, `columns` are its variables; where its terms are more than those, `design` has them.
    """

    options: DataOptions
    layout: Layout
    inputs: int  # columns before encoding
    labels: Sequence[Label] = ()
    columns: Sequence[Encoding] = ()
    sites: Sequence[str] = ()
    skipped_sites: int = 1  # the first site has no indicator if the model has an intercept
    has_weights: bool = False  # at any node, as a column or as an array
    has_offset: bool = False
    counts: Counts = Counts()  # noqa: RUF009 (it is frozen)
    levels_by_value: bool = False  # as in models of format 1, to which 038 and 38 are one level
    design: Design | None = None

    @property
    def dropped_rows(self) -> int:
        return self.counts.dropped

    @property
    def classes(self) -> list[Label] | None:
        return list(self.labels) if self.options.target_kind == "class" else None

    @cached_property
    def terms(self) -> dict[str, range]:
        """The features of each of a table's columns, or of each term of a formula."""
        names = self.design.term_names if self.design else [column.name for column in self.columns]
        ends = [0, *accumulate(self._widths)]
        return {name: range(*span) for name, span in zip(names, pairwise(ends), strict=True)}

    @property
    def _widths(self) -> list[int]:
        return self.design.widths if self.design else [column.width for column in self.columns]

    @property
    def strata(self) -> list[str]:
        """What the formula's `strata()` name."""
        return [each.name for each in self.options.parsed.specials["strata"]] if self.options.parsed else []

    @cached_property
    def width(self) -> int:
        encoded = sum(self._widths) if self.layout is Layout.TABLE else self.inputs
        return encoded + len(self.sites[self.skipped_sites :])

    @property
    def free_columns(self) -> list[int]:
        """The site indicators, which no penalty should touch."""
        return list(range(self.width - len(self.sites[self.skipped_sites :]), self.width))

    @cached_property
    def features(self) -> list[str]:
        """Names. Without a header, `x7` is an array's column 7 or a LIBSVM file's index 7."""
        if self.design:
            names = self.design.features()
        elif self.layout is Layout.TABLE:
            names = [feature for column in self.columns for feature in column.features()]
        else:
            first = int(self.layout is Layout.LIBSVM_FROM_1)
            names = [f"x{index}" for index in range(first, first + self.inputs)]
        return names + [f"site={site}" for site in self.sites[self.skipped_sites :]]

    @cached_property
    def groups(self) -> np.ndarray:
        """A group number for each feature, counting from 0; those of one column or term share theirs."""
        if self.layout is not Layout.TABLE:
            return np.arange(self.width)
        sizes = [*filter(None, self._widths)] + [1] * len(self.free_columns)
        return np.repeat(np.arange(len(sizes)), sizes)

    def check(self, what: str) -> None:
        """Refuse a schema from a file or another node whose parts do not fit together."""
        labels, names = self.labels, {column.name for column in self.columns}
        expect(len(names) == len(self.columns) == (self.inputs if self.layout is Layout.TABLE else 0), what)
        expect(self.options.target_kind != "class" or 2 <= len(set(labels)) == len(labels) <= limits.CLASSES, what)
        for sizes in self.counts.classes, self.counts.members, *(node.classes for node in self.counts.by_node):
            expect(len(sizes) in (0, len(labels)), what)
        expect(self.layout is not Layout.NONE and (len(labels) == 2 or not self.options.positive), what)
        for column in self.columns:
            expect(len(column.means) in (0, len(column.levels) or 1), what)
            expect(column.others is None or (column.others in (HASHED, POOLED) and bool(column.levels)), what)
            if column.others != HASHED:
                expect(len(set(map(str, column.levels))) == len(column.levels) <= limits.LEVELS, what)
        expect(self.design is None or self.design.is_sound, what)

    def options_for_new_rows(self, labelled: bool = False, reading: Mapping[str, Any] | None = None) -> DataOptions:
        """The model's columns are read, and with `labelled` its target and weights. The fit's `na_values` hold.

        The fit's `where` does not, but `reading` may have one.
        """
        own, dot = self.options, (".",) * self.levels_by_value  # format 1 knew no such mark of a missing cell
        listed_ones = [column for column in self.columns if column.levels and column.others != HASHED]
        options = DataOptions(
            target_kind=own.target_kind,
            offset=own.offset,
            formula=own.formula,
            missing=own.missing,
            fitted=True,
            columns=tuple(column.name for column in self.columns),
            levels={c.name: tuple(dict.fromkeys((*map(str, c.levels), *dot))) for c in listed_ones},
            hashed={c.name: len(c.levels) for c in self.columns if c.others == HASHED},
            **{"na_values": own.na_values, **(reading or {})},
        )
        declared = (own.target,) if own.target and own.is_categorical(own.target) else ()
        return replace(options, target=own.target, weights=own.weights, categorical=declared) if labelled else options

    def read(self, path: str | PathLike[str], labelled: bool = False, reading: Mapping[str, Any] | None = None) -> Rows:
        """A new file's rows. Unless they are `labelled`, a row of empty cells counts, so that predictions line up."""
        return read_raw(path, self.options_for_new_rows(labelled, reading), keep_blank=not labelled)

    def transform(self, rows: Rows, site: str | None = None, labelled: bool = False, where: str | None = None) -> Shard:
        """New rows in the model's columns. `y` is NaN where the target is absent or unknown.

        Each row is kept that meets `where`, and a missing cell is filled in if the model holds means.
        `labelled` rows are instead left out or refused as in the fit. A model with site intercepts needs `site`,
        unless the rows bear a site's name.
        """
        if rows.layout is Layout.NONE:
            return self.shard(rows, 0)
        options, problems = self.options_for_new_rows(labelled), Problems(rows.problems)
        if self.layout is Layout.TABLE and rows.layout is not Layout.TABLE:
            rows = self._named(rows)
        if rows.layout is Layout.TABLE:
            # Arrays that came with the rows take the place of columns, and new rows need no weights.
            given = replace(
                options,
                target=options.target if rows.target is None else None,
                offset=options.offset if rows.offset is None else None,
                offset_given=rows.offset is not None,
                where=where,
                weights=options.weights if match_names([options.weights or ""], rows.header) else None,
                categorical=options.categorical if rows.target is None else (),
            )
            rows = assign_roles(select_rows(rows, given), given, problems)
            problems.refuse()
            if self.layout is not Layout.TABLE:
                rows = self._unnamed(rows)
            elif self.levels_by_value:
                rows = levels_by_value(rows, self.columns)
        if self.has_offset and rows.offset is None:
            raise rows.error("the model was fitted with an offset, so these rows need one too; zeros ask for a rate")
        if labelled:
            rows, keep = checked(rows, options, problems)
            problems.refuse()
            rows = rows if keep.all() else rows.take(np.flatnonzero(keep))
        if rows.offset is not None and not np.isfinite(rows.offset).all():
            raise rows.error("the offset is missing (NaN) or infinite", ~np.isfinite(rows.offset))
        check_matrix(rows)
        return self.shard(rows, self.site_number(rows, site) if len(self.sites) > 1 else 0)

    def shard(self, rows: Rows, site: int) -> Shard:
        """Encode rows that have been checked, as those of `sites[site]`."""
        indicators = [at == site for at in range(self.skipped_sites, len(self.sites))]
        if self.layout is Layout.TABLE:
            if rows.layout is Layout.NONE:
                rows = replace(rows, matrix=np.empty((0, self.inputs))).as_table([c.name for c in self.columns])
            found = rows.find([column.name for column in self.columns])
            rows = replace(rows, columns={name: rows.columns[name] for name in found})
            if self.design:
                encoder: Encoder = DesignEncoder(rows, self.design, indicators)
            else:
                encoder = Encoder(rows, self.columns, indicators, not self.levels_by_value)
            rows = replace(rows, matrix=NO_MATRIX)  # so that the encoder can free it
            X = encoder.matrix()
        else:
            X = _with_indicators(aligned_matrix(rows, self.layout, self.inputs), np.array(indicators))
        if rows.target is None:
            y = np.full(len(rows), np.nan)
        elif self.options.target_kind == "class":
            y = class_positions(rows.target, self.labels, self.options)
            if self.options.positive and self.counts.used is not None and not self._knows(rows.target):
                y[:] = np.nan
        else:
            y = numbers_of(rows, rows.target, self.options.target_name)
        return Shard(X, y, rows.weights, rows.offset, rows.name, **rows.coded_keys())

    def _knows(self, target: np.ndarray) -> bool:
        """With `positive`, labels in another coding would all pass for negative. A group may gain a new label."""
        known = {twin_key(str(label)) for side in self.counts.members or [self.labels] for label in side}
        return (any if self.counts.members else all)(twin_key(str(label)) in known for label in factorize(target)[0])

    def _named(self, rows: Rows) -> Rows:
        """An array's columns are the table's, in order, or those of the array that the table was made from."""
        if rows.layout.is_libsvm:
            raise rows.error("this is a LIBSVM file, but the model was fitted to a table")
        names, numbered = [column.name for column in self.columns], [f"x{at}" for at in range(rows.width)]
        if self.options.formula:
            return rows.as_table(numbered)
        if set(numbered) == {*names, *self.options.drop} or (self.options.columns and set(names) <= set(numbered)):
            return rows.as_table(numbered)
        if rows.width != len(names):
            raise rows.error(f"X has {rows.width} features, but the model expects {len(names)}")
        return rows.as_table(names)

    def _unnamed(self, rows: Rows) -> Rows:
        if self.layout.is_libsvm:
            raise rows.error("this is a table, but the model was fitted to LIBSVM files")
        matrix = Encoder(rows, [Encoding(name, (), (np.nan,), 0) for name in rows.columns]).matrix()
        return replace(rows, layout=Layout.DENSE, matrix=matrix, columns={})

    def site_number(self, rows: Rows, site: str | None) -> int:
        """A site that was a file also answers to the file's name, with or without its suffixes."""
        wanted = rows.name if site is None else site
        if wanted in self.sites:
            return self.sites.index(wanted)
        files = [PurePath(name).name for name in self.sites]
        for shortened in (str, lambda file: file.partition(".")[0]):
            found = [at for at, file in enumerate(files) if shortened(file) == shortened(PurePath(wanted).name)]
            if len(found) == 1:
                return found[0]
        advice = "use --site to say which this is" if site is None else f"{shown(site)} is not one"
        raise rows.error(f"the model has an intercept for each site; {advice}, of {listed(self.sites)}")


def _with_indicators(X: Matrix, indicators: np.ndarray) -> Matrix:
    if not len(indicators):
        return X
    if isinstance(X, np.ndarray) and not is_mostly_levels(X.shape[1] + len(indicators), X.shape[1] + 1):
        return np.hstack([X, np.broadcast_to(indicators, (len(X), len(indicators)))])
    wide = hstack([csr_array(X), csr_array(indicators[None, :])[np.zeros(X.shape[0], np.int32)]], format="csr")
    return sparse_rows(wide.data, wide.indices, wide.indptr, wide.shape[1])
