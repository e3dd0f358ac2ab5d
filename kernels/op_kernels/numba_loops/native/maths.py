"""Common float32 functions as plain arithmetic, which vectorises where calls to libm do not.

Each reduces its argument to a range where a short series is exact to float32, and is within a few
units in the last place. float64 goes to libm.
"""

import math
from collections.abc import Callable
from typing import Any

from numba import float32, int32, njit, types
from numba.extending import overload

from op_kernels.numba_loops.native.primitives import INTERNAL, larger, pick, reinterpret, smaller

_OPTIONS: Any = {"forceinline": True, "fastmath": {"contract"}, **INTERNAL}
_inlined: Callable[[Callable[..., Any]], Any] = njit(**_OPTIONS)

# Adding this rounds to an integer, and leaves that integer in the low bits.
_ROUNDER = 1.5 * 2**23
_LN2 = math.log(2)
# The high part has few bits, so that its product with n is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = _LN2 - _LN2_HIGH
_LOG2_E = 1 / _LN2
_ERF_SLOPE = 2 / math.sqrt(math.pi)


@_inlined
def _reduced(x: Any) -> tuple[Any, Any]:
    """n and exp(r) - 1, where x = n ln 2 + r and |r| <= ln 2 / 2."""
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


def _log32(x: Any) -> Any:
    is_subnormal = x < float32(2.0**-126)
    bits = reinterpret(int32, pick(is_subnormal, x * float32(2.0**23), x))
    # x = m * 2 ** n with m within a factor of sqrt(2) of 1, and log(m) = 2 atanh((m - 1) / (m + 1)).
    n = int32((bits - reinterpret(int32, float32(0.5**0.5))) >> 23)
    m = reinterpret(float32, int32(bits - (n << 23)))
    s = (m - float32(1)) / (m + float32(1))
    z = s * s
    series = s * (float32(2) + z * (float32(2 / 3) + z * (float32(2 / 5) + z * (float32(2 / 7) + z * float32(2 / 9)))))
    result = (float32(n) - pick(is_subnormal, float32(23), float32(0))) * float32(_LN2) + series
    special = pick(x == 0, float32(-math.inf), pick(x < 0, float32(math.nan), x))
    return pick((x > 0) & (x < float32(math.inf)), result, special)


def _erf32(x: Any) -> Any:
    z = x * x
    tail = float32(-1 / 42) + z * (float32(1 / 216) + z * (float32(-1 / 1320) + z * float32(1 / 9360)))
    near_zero = x * float32(_ERF_SLOPE) * (float32(1) + z * (float32(-1 / 3) + z * (float32(1 / 10) + z * tail)))
    # Abramowitz and Stegun, formula 7.1.26.
    t = float32(1) / (float32(1) + float32(0.3275911) * abs(x))
    tail = float32(1.421413741) + t * (float32(-1.453152027) + t * float32(1.061405429))
    complement = t * (float32(0.254829592) + t * (float32(-0.284496736) + t * tail)) * exp(-smaller(z, float32(20)))
    return pick(z < float32(0.5), near_zero, math.copysign(float32(1) - complement, x))


def _specialised(libm: Callable[[float], float], for_float32: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def function(x: Any) -> Any:
        return libm(x)

    def choose(x: Any) -> Any:
        return for_float32 if x == types.float32 else function

    # Machine code from two processes may meet in one, where only names keep these functions apart.
    function.__name__ = function.__qualname__ = f"{libm.__name__}64"
    overload(function, jit_options=_OPTIONS)(choose)
    return function


exp = _specialised(math.exp, _exp32)
log = _specialised(math.log, _log32)
tanh = _specialised(math.tanh, _tanh32)
erf = _specialised(math.erf, _erf32)
