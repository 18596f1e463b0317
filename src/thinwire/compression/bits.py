"""Codes of up to 32 bits, packed into bytes with the least significant bit first; and floats at any byte."""

from typing import Any

import numba
import numpy as np
from numba.extending import register_jitable

from thinwire._utils.errors import MessageError
from thinwire._utils.jit import exact_kernel, intrinsic

WRONG_LENGTH, OUT_OF_RANGE = "its length is wrong", "a code is out of range"


def pack_codes(codes: np.ndarray, choices: int) -> np.ndarray:
    """Pack each row of int64 codes from range(choices) into as few bits a code as can hold them."""
    return _pack(codes, (choices - 1).bit_length())


def unpack_codes(messages: np.ndarray, start: int, count: int, choices: int) -> np.ndarray:
    """Read `count` codes from byte `start` to the end of each row."""
    width = (choices - 1).bit_length()
    if messages.shape[1] != start + packed_bytes(count, width):
        raise MessageError(WRONG_LENGTH)
    codes, largest = _unpack(np.ascontiguousarray(messages), start, count, width)
    if largest >= choices:
        raise MessageError(OUT_OF_RANGE)
    return codes


@register_jitable
def packed_bytes(count: int, width: int) -> int:
    return (count * width + 7) // 8


def _address(context: Any, builder: Any, signature: Any, args: Any, kind: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, args[0]).data
    return builder.bitcast(builder.gep(data, [args[1]]), context.get_value_type(kind).as_pointer())


@intrinsic
def put(typing_context: Any, message: Any, at: Any, value: Any) -> Any:
    """Write a number from byte `at` of a contiguous message."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.store(args[2], _address(context, builder, signature, args, value), align=1)
        return context.get_dummy_value()

    return (numba.void(message, numba.int64, value), build) if message.layout == "C" else None


@intrinsic
def get(typing_context: Any, message: Any, at: Any, kind: Any) -> Any:
    """The reverse of `put`, for a number of this NumPy type."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_address(context, builder, signature, args, kind.dtype), align=1)

    return (kind.dtype(message, numba.int64, kind), build) if message.layout == "C" else None


@exact_kernel
def write_codes(codes: np.ndarray, widths: np.ndarray, message: np.ndarray) -> None:
    """Write the low bits of each code, as many as its width."""
    pending = held = at = 0
    for j in range(codes.size):
        width = int(np.int64(widths[j]))
        pending |= (codes[j] & ((1 << width) - 1)) << held
        held += width
        if held >= 32:
            put(message, at, np.uint32(pending))
            pending, held, at = pending >> 32, held - 32, at + 4
    for byte in range((held + 7) // 8):
        message[at + byte] = pending >> 8 * byte & 255


@exact_kernel
def read_codes(message: np.ndarray, widths: np.ndarray, codes: np.ndarray) -> None:
    """The reverse of `write_codes`. The caller has checked the message's length."""
    pending = held = at = 0
    for j in range(codes.size):
        width = int(np.int64(widths[j]))
        while held < width:
            pending |= int(np.int64(message[np.uint64(at)])) << held
            held, at = held + 8, at + 1
        codes[j], pending, held = pending & ((1 << width) - 1), pending >> width, held - width


@exact_kernel
def _pack(codes: np.ndarray, width: int) -> np.ndarray:
    rows, count = codes.shape
    messages, widths = np.empty((rows, packed_bytes(count, width)), np.uint8), np.full(count, width, np.uint8)
    for row in range(rows):
        write_codes(codes[row], widths, messages[row])
    return messages


@exact_kernel
def _unpack(messages: np.ndarray, start: int, count: int, width: int) -> tuple[np.ndarray, int]:
    codes, widths, largest = np.empty((messages.shape[0], count), np.int64), np.full(count, width, np.uint8), 0
    for row in range(messages.shape[0]):
        read_codes(messages[row, start:], widths, codes[row])
        for j in range(count):
            largest = max(largest, codes[row, j])
    return codes, largest
