"""The header comes from the file alone, and no line is longer than the limit."""

import gzip

import pytest
from one_process import loaded, write

from thinwire._utils.errors import InputError
from thinwire.data import DataOptions, limits
from thinwire.data.readers.files import read_raw

ROWS = "".join(f"{30 + at},{at}.5,{'sick' if at % 3 else 'well'}\n" for at in range(8))
WORDS = "a,sick\nb,well\nb,sick\na,well\n"


@pytest.mark.parametrize(
    "text, names",
    [
        ("age,dose,state\n" + ROWS, "age dose state"),
        ("Trial,,\nExported by,Ann,\nYear,2024,\n\nage,dose,state\n" + ROWS, "age dose state"),
        ("age,dose,state\nyears,mg,\n" + ROWS, "age dose state"),
        ("2019,2020,state\n" + ROWS, "2019 2020 state"),
        ("A title\narm,state\n" + WORDS, "arm state"),
        ("0,1,2\n5,3,1\n2,2,7\n", "0 1 2"),
        ("dose, mg;y\n1,5;2\n2,5;3\n", "dose, mg y"),
        ("x\n1\n2\n", "x"),
        ("x,y\n", "x y"),
    ],
)
def test_headers(tmp_path, text, names):
    assert " ".join(read_raw(write(tmp_path / "a.csv", text), DataOptions()).header) == names


@pytest.mark.parametrize(
    "text", [ROWS, "A title\n" + ROWS, WORDS, "1\n2\n", "?,1.5,rare\n" + ROWS, ROWS + "x,y,z\n" + ROWS]
)
def test_a_row_of_data_is_no_header(tmp_path, text):
    with pytest.raises(InputError, match="a header of column names is needed"):
        loaded(write(tmp_path / "a.csv", text), target="sick")


def test_a_target_that_is_a_cell_does_not_move_the_header(tmp_path):
    with pytest.raises(InputError, match=r"no column 'sick'; the columns are 'age', 'dose', 'state'$"):
        loaded(write(tmp_path / "a.csv", "age,dose,state\n" + ROWS), target="sick")


@pytest.mark.parametrize(
    "name, start", [("a.csv", ""), ("a.csv", "x,y\n" + "1,2\n" * 99_999), ("a.svm", "1 1:")], ids=len
)
def test_an_endless_line_is_refused(tmp_path, monkeypatch, name, start):
    monkeypatch.setattr(limits, "ROW_LENGTH", 1000)
    monkeypatch.setattr(limits, "LINE_LENGTH", 1000)
    path = write(tmp_path / f"{name}.gz", gzip.compress(start.encode() + b"1" * 5_000_000))
    with pytest.raises(InputError, match="longer than 1,000 characters"):
        loaded(path, target="y")
