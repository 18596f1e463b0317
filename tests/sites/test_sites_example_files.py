import pyarrow
import pytest

from thinwire.cli.demo import example_tables


@pytest.mark.parametrize("job", [{"inference": True}, {"cv": 3, "alphas": 3}, {"cv": "sites", "alphas": 3}])
def test_default_sites_accept_the_example_files(consortium, job):
    results = consortium.run(None, list(map(pyarrow.table, example_tables())), target="sick", loss="logistic", **job)
    assert all(result.converged and not result.undetermined for result in results)
