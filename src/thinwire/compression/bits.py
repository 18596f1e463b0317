"""Codes of a fixed bit width, packed into bytes, least significant bit first."""

import numpy as np

from thinwire._utils.errors import MessageError
from thinwire._utils.jit import exact_kernel


def pack_codes(codes: np.ndarray, choices: int) -> np.ndarray:
    """Pack each row of int64 codes from range(choices) into as few bits a code as can hold them."""
    return _pack(codes, (choices - 1).bit_length())


def unpack_codes(messages: np.ndarray, start: int, count: int, choices: int) -> np.ndarray:
    """Read `count` codes from byte `start` to the end of each row."""
    width = (choices - 1).bit_length()
    if messages.shape[1] != start + (count * width + 7) // 8:
        raise MessageError("its length is wrong")
    codes, largest = _unpack(messages, start, count, width)
    if largest >= choices:
        raise MessageError("a code is out of range")
    return codes


@exact_kernel
def _pack(codes: np.ndarray, width: int) -> np.ndarray:
    messages = np.empty((codes.shape[0], (codes.shape[1] * width + 7) // 8), np.uint8)
    for row in range(codes.shape[0]):
        pending = held = at = 0
        for j in range(codes.shape[1]):
            pending |= codes[row, j] << held
            held += width
            while held >= 8:
                messages[row, at] = pending & 255
                pending, held, at = pending >> 8, held - 8, at + 1
        if held:
            messages[row, at] = pending
    return messages


@exact_kernel
def _unpack(messages: np.ndarray, start: int, count: int, width: int) -> tuple[np.ndarray, int]:
    codes, largest = np.empty((messages.shape[0], count), np.int64), 0
    for row in range(messages.shape[0]):
        pending, held, at = 0, 0, start
        for j in range(count):
            while held < width:
                pending |= int(np.int64(messages[row, at])) << held
                held, at = held + 8, at + 1
            codes[row, j] = pending & ((1 << width) - 1)
            largest = max(largest, codes[row, j])
            pending, held = pending >> width, held - width
    return codes, largest
