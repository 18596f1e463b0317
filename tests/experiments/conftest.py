import pytest
from sklearn.datasets import dump_svmlight_file, make_classification


@pytest.fixture(scope="session")
def rows_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("rows") / "rows.svm"
    dump_svmlight_file(*make_classification(200, 12, n_redundant=0, random_state=0), str(path), zero_based=False)
    return path
