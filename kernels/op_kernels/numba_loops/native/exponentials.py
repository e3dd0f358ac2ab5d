"""`exp` and `tanh` for float32 as plain arithmetic, which vectorises where calls to libm do not.

Both write x as n ln 2 + r with |r| <= ln 2 / 2, where seven terms of the series for exp(r) - 1 are
exact to float32. Results are within a few units in the last place.
"""

import math
from collections.abc import Callable
from typing import Any

from numba import float32, int32, njit, types
from numba.extending import overload

from op_kernels.numba_loops.native.primitives import INTERNAL, larger, reinterpret, smaller

_OPTIONS: Any = {"forceinline": True, "fastmath": {"contract"}, **INTERNAL}
_inlined: Callable[[Callable[..., Any]], Any] = njit(**_OPTIONS)

# Adding this rounds to an integer, and leaves that integer in the low bits.
_ROUNDER = 1.5 * 2**23
# The high part has few bits, so that its product with n is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
_LOG2_E = 1 / math.log(2)


@_inlined
def _reduced(x: Any) -> tuple[Any, Any]:
    """n, and exp(r) - 1."""
    rounded = x * float32(_LOG2_E) + float32(_ROUNDER)
    n = rounded - float32(_ROUNDER)
    r = x - n * float32(_LN2_HIGH) - n * float32(_LN2_LOW)
    tail = float32(1 / 120) + r * (float32(1 / 720) + r * float32(1 / 5040))
    series = r + r * r * (float32(1 / 2) + r * (float32(1 / 6) + r * (float32(1 / 24) + r * tail)))
    return int32(reinterpret(int32, rounded) - reinterpret(int32, float32(_ROUNDER))), series


@_inlined
def _power_of_two(n: Any) -> Any:
    return reinterpret(float32, int32((n + 127) << 23))


def _exp32(x: Any) -> Any:
    n, series = _reduced(smaller(larger(x, float32(-104)), float32(89)))
    # In two steps, since 2 ** n alone may overflow or be subnormal.
    return (series + float32(1)) * _power_of_two(int32(n >> 1)) * _power_of_two(int32(n - (n >> 1)))


def _tanh32(x: Any) -> Any:
    n, series = _reduced(float32(2) * smaller(abs(x), float32(10)))
    scale = _power_of_two(n)
    expm1 = scale * series + (scale - float32(1))
    return math.copysign(expm1 / (expm1 + float32(2)), x)


def exp(x: Any) -> Any:
    return math.exp(x)


def tanh(x: Any) -> Any:
    return math.tanh(x)


def _specialise(function: Callable[[Any], Any], for_float32: Callable[[Any], Any]) -> None:
    def choose(x: Any) -> Any:
        return for_float32 if x == types.float32 else function

    overload(function, jit_options=_OPTIONS)(choose)


_specialise(exp, _exp32)
_specialise(tanh, _tanh32)
