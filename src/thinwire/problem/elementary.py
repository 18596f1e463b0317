"""exp and log for compiled loops, to within a few ulp. The C library's do not vectorise, and cost more than a row."""

import math
from typing import Any

import numba
import numpy as np
from numba.extending import register_jitable

from thinwire._utils.jit import intrinsic

ORDERED: dict[str, Any] = {"error_model": "numpy", "fastmath": {"contract"}}  # their arithmetic must keep its order
_EXP_TERMS = tuple(1 / math.factorial(k) for k in range(13, -1, -1))
_ATANH_TERMS = tuple(2 / k for k in range(21, 0, -2))
_LN2_HIGH, _LN2_LOW, _LN2, _ROOT2 = 6.93147180369123816490e-01, 1.90821492927058770002e-10, math.log(2), math.sqrt(2)


@intrinsic
def _reinterpret(typing_context: Any, value: Any) -> Any:
    """A float64's bits as an int64, or the reverse."""
    other = numba.int64 if value == numba.float64 else numba.float64
    return other(value), lambda context, builder, _, args: builder.bitcast(args[0], context.get_value_type(other))


@register_jitable(forceinline=True, **ORDERED)
def exp(x: float) -> float:
    x = min(max(x, -708.0), 709.0)
    twos = np.rint(x * (1 / _LN2))
    rest, total = x - twos * _LN2_HIGH - twos * _LN2_LOW, 0.0
    for term in _EXP_TERMS:
        total = total * rest + term
    return total * _reinterpret(_reinterpret(twos + (2.0**52 + 1023)) << 52)


@register_jitable(forceinline=True, **ORDERED)
def _log_ratio(s: float) -> float:
    """log((1 + s) / (1 - s)) for |s| <= 0.172."""
    total = 0.0
    for term in _ATANH_TERMS:
        total = total * (s * s) + term
    return total * s


@register_jitable(forceinline=True, **ORDERED)
def log1p(x: float) -> float:
    """For 0 <= x <= 1."""
    halved = x > _ROOT2 - 1
    return _log_ratio((x - 1 if halved else x) / (x + 3 if halved else x + 2)) + (_LN2 if halved else 0.0)


@register_jitable(forceinline=True, **ORDERED)
def log(x: float) -> float:
    """For normal, positive x."""
    twos = (_reinterpret(x * _ROOT2) >> 52) - 1023
    rest = _reinterpret(_reinterpret(x) - (twos << 52))
    return _log_ratio((rest - 1) / (rest + 1)) + twos * _LN2
