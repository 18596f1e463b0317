"""Read files and arrays, split rows over nodes, and agree on columns and labels between nodes."""

from thinwire.data.agreement import prepare
from thinwire.data.alone import OwnRows, encode_alone
from thinwire.data.cleaning import clean
from thinwire.data.counts import Counts, NodeCounts
from thinwire.data.disagreement import warn_of_other_units
from thinwire.data.formula.frame import select_rows
from thinwire.data.labels import pool_labels
from thinwire.data.levels import RareValueError
from thinwire.data.options import READING, DataOptions, check_reading
from thinwire.data.readers.arrays import from_arrays, has_named_columns, is_frame
from thinwire.data.readers.files import check_outputs, list_files, partition_keys, read_file
from thinwire.data.readers.shared import read_for
from thinwire.data.rows import Rows, no_rows
from thinwire.data.schema import Schema
from thinwire.data.shard import Shard
from thinwire.data.split import split_rows

__all__ = [
    "READING",
    "Counts",
    "DataOptions",
    "NodeCounts",
    "OwnRows",
    "RareValueError",
    "Rows",
    "Schema",
    "Shard",
    "check_outputs",
    "check_reading",
    "clean",
    "encode_alone",
    "from_arrays",
    "has_named_columns",
    "is_frame",
    "list_files",
    "no_rows",
    "partition_keys",
    "pool_labels",
    "prepare",
    "read_file",
    "read_for",
    "select_rows",
    "split_rows",
    "warn_of_other_units",
]
