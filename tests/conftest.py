from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")

# What `make test` leaves to `make test-slow`: tests whose names start so, and those that use one of these fixtures.
SLOW_TESTS = (
    "tests/cli/test_short_of_room.py",
    "tests/clusters/test_dask.py",
    "tests/clusters/test_spark.py",
    "tests/data/test_larger_than_memory.py::test_a_cap",
    "tests/data/test_larger_than_memory.py::test_float32_gives",  # it compiles kernels of its own
    "tests/data/test_formulas_on_every_engine.py::test_ranks",
    "tests/data/test_many_levels.py::test_more_ids",
    "tests/results/test_export.py::test_arrays_and_sites",
    "tests/results/test_export.py::test_onnx",
    "tests/results/test_predicting_for_files.py::test_memory",
    "tests/experiments/test_extension_examples.py",
    "tests/experiments/test_reproducing_papers.py",
    "tests/manual/test_pages.py::test_examples[comparing.md]",
    "tests/manual/test_pages.py::test_examples[exchange.md]",
    "tests/manual/test_pages.py::test_examples[study.md]",
    "tests/methods/test_practical_defaults.py",
    "tests/network/test_launchers.py",
    "tests/network/test_ranks.py",
    "tests/runtime/test_changed_code.py",
    "tests/runtime/test_killed_processes.py",
    "tests/sites/test_sites_by_files.py",
    "tests/sites/test_sites_failures.py",
    "tests/sites/test_sites_pooled_counts.py::test_what_is_rare_at_one",
    "tests/sites/test_sites_studies.py",
    "tests/study/test_plans_and_reports.py::test_the_command",
    "tests/torch_front/",
)
SLOW_FIXTURES = {"shared_data", "open_mpi", "s3"}


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    for item in items:
        if item.nodeid.startswith(SLOW_TESTS) or SLOW_FIXTURES.intersection(item.fixturenames):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def shared_data():
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("needs the real data sets in ../shared/data")
    return folder
