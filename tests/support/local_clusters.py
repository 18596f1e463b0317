"""Dask and Spark on this machine's loopback interface, without dashboards."""

import os
import re
import sys
from pathlib import Path


def dask_client(workers=2, threads=1, **options):
    from distributed import Client

    shape = {"n_workers": workers, "threads_per_worker": threads, "memory_limit": 0}
    quiet = {"dashboard_address": "127.0.0.1:0", "dashboard": False}
    return Client(host="127.0.0.1", scheduler_kwargs=quiet, **shape | options)


def spark_session(master="local[2]", **options):
    from pyspark.sql import SparkSession

    os.environ |= {"SPARK_LOCAL_IP": "127.0.0.1", "PYSPARK_PYTHON": sys.executable}
    quiet = {"spark.ui.enabled": "false", "spark.ui.showConsoleProgress": "false", "spark.log.level": "OFF"}
    loopback = {"spark.driver.host": "127.0.0.1", "spark.driver.bindAddress": "127.0.0.1"}
    small = {"spark.sql.shuffle.partitions": "4", "spark.sql.execution.arrow.pyspark.enabled": "false"}
    return SparkSession.builder.master(master).config(map=quiet | loopback | small | options).getOrCreate()


def run_example(library):
    """Run the manual's example for a library in this folder, on the demo's files. Returns its variables."""
    from thinwire.cli import demo

    demo._write(Path(), demo.example_tables())
    page = (Path(__file__).parents[2] / "docs" / "dask-and-spark.md").read_text()
    (code,) = (block for block in re.findall(r"^```py\n(.*?)^```", page, re.DOTALL | re.MULTILINE) if library in block)
    exec(code, names := {"__name__": "__main__"})
    return names
