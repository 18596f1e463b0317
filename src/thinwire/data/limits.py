"""The largest input that is accepted. Anything past a limit is refused before memory is spent on it."""

COLUMNS = 50_000_000  # of a matrix or a LIBSVM file, and of a table once its text columns are encoded
TABLE_COLUMNS = 50_000  # named columns of a file or a DataFrame
ROW_LENGTH = 2**24  # characters in one row of a CSV file
LINE_LENGTH = 2**26  # and in one line of a LIBSVM file
CLASSES = 1_000
LEVELS = 100_000  # of one text column
BUCKETS = 2**24  # of a hashed one
IDENTIFIER_LEVELS = 100  # this many levels or classes, nearly one for each row, are taken for an ID
MEASUREMENT_LEVELS = 10  # this many levels like '12 kg' or '1.5' are taken for numbers saved as text
ENTRIES = 2**31 - 1  # stored values of one node's sparse rows
FILLED_CELLS = 50_000_000  # missing cells times levels in one text column, if that is over 32 for each row
FORMULA_LENGTH = 100_000  # characters in a formula or a condition
FORMULA_DEPTH = 40  # calls and operators within each other; a sum of any length is one level
TERMS = 50_000  # of a formula, once it is expanded
DEGREE = 8  # of a polynomial or a spline; higher moments lose all their digits
KNOTS = 100  # of a spline
DESIGN_CELLS = 2**32  # rows times features that a formula makes at one node


def is_like_an_id(values: int, rows: int) -> bool:
    return values >= max(IDENTIFIER_LEVELS, 0.9 * rows)
