"""Run a job on the Dask or Spark cluster that holds its rows. Each worker's partitions form one node."""

from thinwire.clusters.dispatch import is_on_cluster, on_cluster, run

__all__ = ["is_on_cluster", "on_cluster", "run"]
