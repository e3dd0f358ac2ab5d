"""Machine operations for generated code.

A tensor is a plain integer address here. numba's arrays would cost reference counts, negative-index
tests that block vectorising, and most of the compile time. Nothing here checks bounds: the
translator writes those checks, once for a tensor where it can.
"""

import sys
import time
from collections.abc import Callable
from typing import Any

from llvmlite import ir  # type: ignore[import-untyped]
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

Typed = tuple[Any, Callable[..., Any]]
"""What numba asks of an intrinsic: its signature for the given argument types, and its IR generator."""

primitive: Callable[[Callable[..., Typed]], Any] = intrinsic

# For functions that only generated code calls: wrappers for Python would double their compile time.
INTERNAL: dict[str, Any] = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
# The clocks that the kernel updates at each tick take 5 ns to read, where the exact one takes 20 or more.
_CLOCK = {"linux": 6, "darwin": 5}.get(sys.platform, time.CLOCK_MONOTONIC)  # MONOTONIC_COARSE, MONOTONIC_RAW_APPROX


def element_pointer(builder: Any, element: Any, address: Any, position: Any) -> Any:
    return builder.gep(builder.inttoptr(address, element.as_pointer()), [position], inbounds=True)


def _compare(builder: Any, dtype: Any, symbol: str, a: Any, b: Any) -> Any:
    if isinstance(dtype, types.Float):
        return builder.fcmp_ordered(symbol, a, b)
    return (builder.icmp_signed if getattr(dtype, "signed", False) else builder.icmp_unsigned)(symbol, a, b)


def _second_if(dtype: Any, symbol: str) -> Callable[..., Any]:
    return lambda context, builder, signature, args: builder.select(
        _compare(builder, dtype, symbol, *args), *args[::-1]
    )


@primitive
def clock(typing: Any) -> Typed:
    """Nanoseconds, to within a few million."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        now = cgutils.alloca_once(builder, ir.ArrayType(cgutils.intp_t, 2))
        kind = ir.FunctionType(cgutils.int32_t, [cgutils.int32_t, now.type])
        builder.call(
            cgutils.get_or_insert_function(builder.module, kind, "clock_gettime"), [cgutils.int32_t(_CLOCK), now]
        )
        seconds, nanoseconds = (builder.load(cgutils.gep_inbounds(builder, now, 0, part)) for part in range(2))
        return builder.add(builder.mul(seconds, seconds.type(10**9)), nanoseconds)

    return types.int64(), generate


@primitive
def address(typing: Any, array: Any) -> Typed:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.ptrtoint(context.make_array(array)(context, builder, args[0]).data, cgutils.intp_t)

    return types.int64(array), generate


@primitive
def read(typing: Any, kind: Any, address: Any, position: Any) -> Typed:
    dtype = kind.instance_type

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return context.unpack_value(builder, dtype, element_pointer(builder, context.get_data_type(dtype), *args[1:]))

    return dtype(kind, types.int64, types.int64), generate


@primitive
def write(typing: Any, kind: Any, address: Any, position: Any, value: Any) -> Typed:
    dtype = kind.instance_type

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        context.pack_value(builder, dtype, args[3], element_pointer(builder, context.get_data_type(dtype), *args[1:3]))

    return types.void(kind, types.int64, types.int64, dtype), generate


@primitive
def copy(typing: Any, target: Any, source: Any, size: Any) -> Typed:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        target, source = (builder.inttoptr(arg, cgutils.voidptr_t) for arg in args[:2])
        cgutils.raw_memcpy(builder, target, source, args[2], 1)

    return types.void(types.int64, types.int64, types.int64), generate


@primitive
def convert(typing: Any, kind: Any, value: Any) -> Typed:
    """A C cast."""
    return kind.instance_type(kind, kind.instance_type), lambda context, builder, signature, args: args[1]


@primitive
def reinterpret(typing: Any, kind: Any, value: Any) -> Typed:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(args[1], context.get_value_type(kind.instance_type))

    return kind.instance_type(kind, value), generate


@primitive
def pick(typing: Any, condition: Any, a: Any, b: Any) -> Typed:
    return a(types.boolean, a, a), lambda context, builder, signature, args: builder.select(*args)


@primitive
def larger(typing: Any, a: Any, b: Any) -> Typed:
    """C++'s `std::max`: a NaN survives only as the first operand."""
    return a(a, a), _second_if(a, "<")


@primitive
def smaller(typing: Any, a: Any, b: Any) -> Typed:
    """C++'s `std::min`."""
    return a(a, a), _second_if(a, ">")


def _extreme(beats: str) -> Any:
    """A step of a maximum or minimum over numbers that are not NaN, which may be vectorised."""

    def step(typing: Any, best: Any, candidate: Any) -> Typed:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            if isinstance(best, types.Float):
                flags = ("nnan", "nsz")
                return builder.select(builder.fcmp_ordered(beats, *args, flags=flags), *args, flags=flags)
            return builder.select(_compare(builder, best, beats, *args), *args)

        return best(best, best), generate

    return primitive(step)


greatest, least = _extreme(">"), _extreme("<")


@primitive
def quotient(typing: Any, a: Any, b: Any) -> Typed:
    """Integer division towards zero. The caller has ruled out the cases that trap."""
    return a(a, a), lambda context, builder, signature, args: (builder.sdiv if a.signed else builder.udiv)(*args)


@primitive
def accumulate(typing: Any, total: Any, term: Any) -> Typed:
    """A step of a sum that may be reordered, and so vectorised. No other arithmetic is."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.fadd(*args, flags=["reassoc"]) if isinstance(total, types.Float) else builder.add(*args)

    return total(total, total), generate


@primitive
def from_end(typing: Any, i: Any, length: Any) -> Typed:
    """Counts a negative index from the end."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(cgutils.is_neg_int(builder, args[0]), builder.add(*args), args[0])

    return types.int64(types.int64, types.int64), generate


@primitive
def broadcast(typing: Any, a: Any, b: Any) -> Typed:
    """The length that two axes broadcast to, or -1."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        a, b = args
        fits = builder.or_(builder.icmp_signed("==", a, b), builder.icmp_signed("==", b, b.type(1)))
        return builder.select(builder.icmp_signed("==", a, a.type(1)), b, builder.select(fits, a, a.type(-1)))

    return types.int64(types.int64, types.int64), generate
