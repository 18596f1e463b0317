"""Read files and arrays, split rows over nodes, and agree on columns and labels between nodes."""

from thinwire.data.agreement import prepare
from thinwire.data.arrays import from_arrays
from thinwire.data.files import check_outputs, list_files, read_file
from thinwire.data.options import DataOptions
from thinwire.data.rows import Rows, no_rows
from thinwire.data.schema import Schema
from thinwire.data.shard import Shard
from thinwire.data.split import split_rows

__all__ = [
    "DataOptions",
    "Rows",
    "Schema",
    "Shard",
    "check_outputs",
    "from_arrays",
    "list_files",
    "no_rows",
    "prepare",
    "read_file",
    "split_rows",
]
