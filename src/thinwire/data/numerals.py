"""Decimal text to numbers, correctly rounded, for the readers' kernels."""

import numpy as np

from thinwire.jit import exact_kernel

NEWLINE, PLUS, MINUS, ZERO, NINE, EXPONENT = b"\n+-09e"
POWERS_OF_TEN = np.array([float(10**power) for power in range(23)])  # all exact


@exact_kernel
def read_number(text: np.ndarray, at: np.uint64, decimal_mark: int) -> tuple[float, np.uint64]:
    """The number at `at`, and where it ends: `at` itself if it is malformed.

    Digits below 2^53 and a power of ten up to 10^22 are exact, so their product or quotient is correctly rounded
    (Clinger, 1990). Any other number is returned as NaN, for `spill` and `convert_spilled`.
    """
    one, start = np.uint64(1), at  # unsigned positions spare a test for negative indices
    sign = -1.0 if text[at] == MINUS else 1.0
    if text[at] == MINUS or text[at] == PLUS:
        at += one
    digits, count, point = 0, 0, -1
    while True:
        if ZERO <= text[at] <= NINE:
            if digits <= 2**53:
                digits = 10 * digits + (text[at] - ZERO)
            count += 1
        elif text[at] == decimal_mark and point < 0:
            point = count
        else:
            break
        at += one
    power = 0 if point < 0 else point - count
    if text[at] | 32 == EXPONENT:
        at += one
        direction = -1 if text[at] == MINUS else 1
        if text[at] == MINUS or text[at] == PLUS:
            at += one
        exponent, first = 0, at
        while ZERO <= text[at] <= NINE:
            exponent = 10 * exponent + (text[at] - ZERO) if exponent < 2**40 else exponent
            at += one
        if at == first:
            return 0.0, start
        power += direction * exponent
    if count == 0:
        return 0.0, start
    if digits > 2**53 or not -22 <= power <= 22:
        return np.nan, at
    return sign * (digits / POWERS_OF_TEN[-power] if power < 0 else digits * POWERS_OF_TEN[power]), at


@exact_kernel
def spill(text: np.ndarray, start: np.uint64, stop: np.uint64, out: np.ndarray, size: int) -> int:
    """Add `text[start:stop]` as a line to the first `size` bytes of `out`, and return the new size."""
    while start < stop:
        out[size] = text[start]
        size, start = size + 1, start + np.uint64(1)
    out[size] = NEWLINE
    return size + 1


def convert_spilled(spilled: np.ndarray) -> np.ndarray:
    return np.array(spilled.tobytes().replace(b",", b".").split(), np.float64)
