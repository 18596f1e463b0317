"""Vectors of eight float64 for kernels. Numba vectorises long loops, but leaves short, fixed ones scalar."""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import models, register_model

from thinwire._utils.jit import exact_kernel, intrinsic

WIDTH = 8  # a cache line, and one or two registers
_VECTOR = ir.VectorType(ir.DoubleType(), WIDTH)


class _VectorType(numba.types.Type):
    pass


_vector = _VectorType("float64x8")
register_model(_VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _VECTOR))


@exact_kernel
def lines(count: int) -> np.ndarray:
    """Zeros, of which each line is one cache line."""
    memory = np.zeros((count + 1) * WIDTH)
    first = -np.int64(memory.ctypes.data) // 8 % WIDTH
    return memory[first : first + count * WIDTH].reshape(count, WIDTH)


def _place(context: Any, builder: Any, kind: Any, array: Any, line: Any) -> Any:
    data = context.make_array(kind)(context, builder, array).data
    return builder.gep(builder.bitcast(data, _VECTOR.as_pointer()), [line])


@intrinsic
def load(typing_context: Any, array: Any, line: Any) -> Any:
    """A line of a contiguous array whose lines have `WIDTH` entries."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_place(context, builder, array, *args), align=8, typ=_VECTOR)

    return _vector(array, numba.uint64), build


@intrinsic
def store(typing_context: Any, array: Any, line: Any, vector: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.store(args[2], _place(context, builder, array, *args[:2]), align=8)
        return context.get_dummy_value()

    return numba.void(array, numba.uint64, _vector), build


@intrinsic
def plus(typing_context: Any, total: Any, factor: Any, vector: Any) -> Any:
    """total + factor * vector. The factor is a number or a vector."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        factors = args[1] if factor == _vector else ir.Constant(_VECTOR, None)
        for at in range(0 if factor == _vector else WIDTH):
            factors = builder.insert_element(factors, args[1], cgutils.int32_t(at))
        return builder.fadd(args[0], builder.fmul(factors, args[2], flags=["contract"]), flags=["contract"])

    return _vector(_vector, _vector if factor == _vector else numba.float64, _vector), build


def _part(context: Any, builder: Any, kind: Any, array: Any, first: Any, count: Any) -> tuple[Any, Any]:
    """The address of a vector that starts at any entry, and a mask of its first `count` entries."""
    data, flags = context.make_array(kind)(context, builder, array).data, ir.VectorType(ir.IntType(1), WIDTH)
    vector = ir.VectorType(context.get_value_type(kind.dtype), WIDTH)
    bits = builder.trunc(builder.sub(builder.shl(count.type(1), count), count.type(1)), ir.IntType(WIDTH))
    return builder.bitcast(builder.gep(data, [first]), vector.as_pointer()), builder.bitcast(bits, flags)


def _masked(builder: Any, name: str, vector: Any, result: Any, *args: Any) -> Any:
    name = f"llvm.masked.{name}.v{WIDTH}{vector.element.intrinsic_name}.p0"
    function = cgutils.get_or_insert_function(builder.module, ir.FunctionType(result, [arg.type for arg in args]), name)
    return builder.call(function, args)


@intrinsic
def load_part(typing_context: Any, array: Any, first: Any, count: Any) -> Any:
    """Up to `WIDTH` entries of a flat array of float64 or float32, and then zeros. No memory beyond them is read."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        place, mask = _part(context, builder, array, *args)
        kind = ir.VectorType(context.get_value_type(array.dtype), WIDTH)
        loaded = _masked(builder, "load", kind, kind, place, cgutils.int32_t(1), mask, ir.Constant(kind, None))
        return loaded if kind == _VECTOR else builder.fpext(loaded, _VECTOR)

    return _vector(array, numba.uint64, numba.uint64), build


@intrinsic
def store_part(typing_context: Any, array: Any, first: Any, count: Any, vector: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        place, mask = _part(context, builder, array, *args[:3])
        _masked(builder, "store", _VECTOR, ir.VoidType(), args[3], place, cgutils.int32_t(1), mask)
        return context.get_dummy_value()

    return numba.void(array, numba.uint64, numba.uint64, _vector), build


@intrinsic
def less(typing_context: Any, vector: Any, other: Any) -> Any:
    """vector - other."""
    return _vector(_vector, _vector), lambda context, builder, signature, args: builder.fsub(*args)


@intrinsic
def zero(typing_context: Any) -> Any:
    return _vector(), lambda *_: ir.Constant(_VECTOR, None)


@intrinsic
def total(typing_context: Any, vector: Any) -> Any:
    """The sum of the entries, by halves."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        sums, count = args[0], WIDTH
        while count := count // 2:
            places = (
                ir.Constant(ir.VectorType(cgutils.int32_t, count), list(range(at, at + count))) for at in (0, count)
            )
            sums = builder.fadd(*[builder.shuffle_vector(sums, sums, half) for half in places])
        return builder.extract_element(sums, cgutils.int32_t(0))

    return numba.float64(_vector), build
