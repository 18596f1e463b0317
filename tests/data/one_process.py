"""Agreement among nodes that share a process, with every message passing through JSON."""

import json

import numpy as np

from thinwire.data import DataOptions, prepare, read_file
from thinwire.results.model_file import from_record, to_record


def through_json(value):
    return json.loads(json.dumps(value, allow_nan=False))


def agree(reports, decide):
    return through_json(decide(through_json(reports)))


def prepared(parts, **options):
    shards, schema = prepare(parts, DataOptions(**options), agree)
    return shards, from_record(through_json(to_record(schema)))


def loaded(*paths, **options):
    return prepared([read_file(path, DataOptions(**options)) for path in paths], **options)


def dense(X):
    return X if isinstance(X, np.ndarray) else X.toarray()


def pooled(shards):
    return np.vstack([dense(shard.X) for shard in shards]), np.concatenate([shard.y for shard in shards])


def write(path, text):
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path
