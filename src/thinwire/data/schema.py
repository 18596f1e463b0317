"""The columns and classes that the nodes agreed on, and all that is needed to treat new rows alike."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from os import PathLike
from pathlib import PurePath
from typing import Any

import numpy as np
from scipy.sparse import csr_array, hstack

from thinwire.data import limits
from thinwire.data.alignment import aligned_matrix
from thinwire.data.cleaning import as_table, check_finite, check_matrix, numbers_of, target_numbers, truth_as_numbers
from thinwire.data.column import Label, listed, match_names, shown
from thinwire.data.counts import Counts
from thinwire.data.encoding import Encoding, encode
from thinwire.data.files import read_raw
from thinwire.data.labels import class_positions
from thinwire.data.options import DataOptions
from thinwire.data.rows import Layout, Matrix, Rows, sparse_rows
from thinwire.data.shard import Shard
from thinwire.data.structure import expect


@dataclass(frozen=True)
class Schema:
    """Features are the encoded input columns, then an indicator for each of `sites` but the skipped one."""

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

    @property
    def dropped_rows(self) -> int:
        return self.counts.dropped

    @property
    def classes(self) -> list[Label] | None:
        return list(self.labels) if self.options.target_kind == "class" else None

    @cached_property
    def width(self) -> int:
        encoded = sum(column.width for column in self.columns) if self.layout is Layout.TABLE else self.inputs
        return encoded + len(self.sites[self.skipped_sites :])

    @property
    def free_columns(self) -> list[int]:
        """The site indicators, which no penalty should touch."""
        return list(range(self.width - len(self.sites[self.skipped_sites :]), self.width))

    @cached_property
    def features(self) -> list[str]:
        """Names. Without a header, `x7` is an array's column 7 or a LIBSVM file's index 7."""
        if self.layout is Layout.TABLE:
            names = [feature for column in self.columns for feature in column.features()]
        else:
            first = int(self.layout is Layout.LIBSVM_FROM_1)
            names = [f"x{index}" for index in range(first, first + self.inputs)]
        return names + [f"site={site}" for site in self.sites[self.skipped_sites :]]

    @cached_property
    def groups(self) -> np.ndarray:
        """A group number for each feature, counting from 0; the levels of one text column share theirs."""
        if self.layout is not Layout.TABLE:
            return np.arange(self.width)
        sizes = [column.width for column in self.columns if column.width] + [1] * len(self.free_columns)
        return np.repeat(np.arange(len(sizes)), sizes)

    def to_json(self, by_node: bool = False) -> dict[str, Any]:
        """The record of a model file. Without the counts `by_node`, it is the same in every process."""
        from thinwire.data.stored import to_record

        return to_record(self, by_node)

    @classmethod
    def from_json(cls, stored: Any) -> "Schema":
        """The schema of a record of any format."""
        from thinwire.data.stored import from_record

        return from_record(stored)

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
            expect(len(set(column.levels)) == len(column.levels) <= limits.LEVELS, what)

    def read(self, path: str | PathLike[str]) -> Rows:
        """Read a new file as the training files were read. It need not have the target; other columns are ignored."""
        names = [column.name for column in self.columns] + self.options.role_columns
        if self.layout is not Layout.TABLE:
            return read_raw(path, names, lambda header: ())
        return read_raw(path, names, lambda header: set(header) - set(match_names(names, header).values()))

    def transform(self, rows: Rows, site: str | None = None) -> Shard:
        """New rows in the model's columns, one for each row given; `y` is NaN where the target is absent or unknown.

        A missing cell takes the training mean if the fit had `missing="mean"` or `"drop"`, and is an error otherwise.
        A model with site intercepts needs `site`, unless the rows bear the name of one of its sites.
        """
        rows = self._with_roles(rows)
        if self.layout is Layout.TABLE and rows.layout is not Layout.TABLE:
            rows = self._named(rows)
        elif self.layout is not Layout.TABLE and rows.layout is Layout.TABLE:
            rows = self._unnamed(rows)
        if rows.layout is not Layout.TABLE:
            check_matrix(rows)
        if self.has_offset and rows.offset is None:
            raise rows.error("the model was fitted with an offset, so these rows need one too; zeros ask for a rate")
        check_finite(rows, rows.offset, "the offset")
        return self.shard(rows, self._site_number(rows, site) if len(self.sites) > 1 else 0)

    def shard(self, rows: Rows, site: int) -> Shard:
        """Encode rows that have been checked, as those of `sites[site]`."""
        X = (
            encode(rows, self.columns, not self.levels_by_value)
            if self.layout is Layout.TABLE
            else aligned_matrix(rows, self.layout, self.inputs)
        )
        if rows.target is None:
            y = np.full(len(rows), np.nan)
        elif self.options.target_kind == "class":
            y = class_positions(rows, rows.target, self.labels, self.options)
        else:
            y = target_numbers(rows, rows.target, self.options)
        return Shard(
            _with_indicators(X, site - self.skipped_sites, len(self.free_columns)),
            y,
            rows.weights,
            rows.offset,
            rows.name,
        )

    def _with_roles(self, rows: Rows) -> Rows:
        if rows.layout is not Layout.TABLE:
            return rows
        options = self.options
        if options.offset is not None and rows.offset is None:
            column = rows.columns[rows.find([options.offset])[0]]
            rows = replace(rows, offset=numbers_of(rows, f"column {shown(options.offset)}", column))
        found = match_names([name for name in (options.target, options.weights) if name is not None], rows.columns)
        if options.target in found:
            target = rows.columns[found[options.target]]
            rows = replace(rows, target=target if self.classes else replace(truth_as_numbers(target), codes=None))
        if options.weights in found:
            rows = replace(rows, weights=truth_as_numbers(rows.columns[found[options.weights]]).numbers)
        return rows

    def _named(self, rows: Rows) -> Rows:
        """An array's columns are the table's, in order, or those of the array that the table was made from."""
        if rows.layout.is_libsvm:
            raise rows.error("this is a LIBSVM file, but the model was fitted to a table")
        names = [column.name for column in self.columns]
        numbered = [f"x{at}" for at in range(rows.width)]
        if set(numbered) == {*names, *self.options.drop}:
            return as_table(rows, numbered)
        if rows.width != len(names):
            raise rows.error(f"X has {rows.width} features, but the model expects {len(names)}")
        return as_table(rows, names)

    def _unnamed(self, rows: Rows) -> Rows:
        if self.layout.is_libsvm:
            raise rows.error("this is a table, but the model was fitted to LIBSVM files")
        matrix = encode(rows, [Encoding(name, (), (), 0) for name in rows.columns])
        return replace(rows, layout=Layout.DENSE, matrix=matrix)

    def _site_number(self, rows: Rows, site: str | None) -> int:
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


def _with_indicators(X: Matrix, site: int, sites: int) -> Matrix:
    if not sites:
        return X
    indicator = np.arange(sites) == site
    if isinstance(X, np.ndarray):
        return np.hstack([X, np.broadcast_to(indicator, (len(X), sites))])
    wide = hstack([X, csr_array(indicator[None, :])[np.zeros(X.shape[0], np.int32)]], format="csr")
    return sparse_rows(wide.data, wide.indices, wide.indptr, wide.shape[1])
