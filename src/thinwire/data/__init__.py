"""Read files and arrays, split rows over nodes, and agree on columns and labels between nodes."""

from thinwire.data.agreement import prepare
from thinwire.data.alone import OwnRows, encode_alone
from thinwire.data.arrays import from_arrays
from thinwire.data.cleaning import clean
from thinwire.data.counts import Counts, NodeCounts
from thinwire.data.disagreement import warn_of_other_units
from thinwire.data.files import check_outputs, list_files, read_file
from thinwire.data.labels import RareValueError, pool_labels
from thinwire.data.options import DataOptions
from thinwire.data.rows import Rows, no_rows
from thinwire.data.schema import Schema
from thinwire.data.shard import Shard
from thinwire.data.split import split_rows

__all__ = [
    "Counts",
    "DataOptions",
    "NodeCounts",
    "OwnRows",
    "RareValueError",
    "Rows",
    "Schema",
    "Shard",
    "check_outputs",
    "clean",
    "encode_alone",
    "from_arrays",
    "list_files",
    "no_rows",
    "pool_labels",
    "prepare",
    "read_file",
    "split_rows",
    "warn_of_other_units",
]
