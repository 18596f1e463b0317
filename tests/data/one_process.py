"""Agreement among nodes that share a process, with every message passing through JSON."""

import json

import numpy as np

from thinwire.data import DataOptions, Schema, prepare, read_file


def through_json(value):
    return json.loads(json.dumps(value, allow_nan=False))


def agree(reports, decide):
    return through_json(decide(through_json(reports)))


def prepared(parts, **options):
    shards, schema = prepare(parts, DataOptions(**options), agree)
    return shards, Schema.from_json(through_json(schema.to_json()))


def loaded(*paths, **options):
    return prepared([read_file(path, DataOptions(**options)) for path in paths], **options)


def dense(X):
    return X if isinstance(X, np.ndarray) else X.toarray()


def pooled(shards):
    return np.vstack([dense(shard.X) for shard in shards]), np.concatenate([shard.y for shard in shards])


def write(path, text):
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path
