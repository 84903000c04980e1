"""The machine-level pieces of the CPU loops that Numba does not offer."""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

# Sums may be reordered, which lets LLVM use vectors. NaN and infinity keep their meaning.
VECTOR_MATH = {"reassoc", "contract", "nsz"}
inlined = numba.njit(inline="always", error_model="numpy")
compiled = numba.njit(nogil=True, cache=True, fastmath=VECTOR_MATH, error_model="numpy")
EXP_LIMIT = np.float32(45)  # keeps later products clear of denormals, which are a hundred times slower


@intrinsic
def _float_pointer(typing_context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], ir.FloatType().as_pointer())

    return types.CPointer(types.float32)(types.int64), generate


@intrinsic
def _reinterpret(typing_context: Any, value: Any) -> Any:
    """An int32's bits as a float32, or the other way."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], context.get_value_type(signature.return_type))

    return (types.float32 if value == types.int32 else types.int32)(value), generate


@intrinsic
def prefer_wide_vectors(typing_context: Any) -> Any:
    """Let the calling function use AVX-512 where there is one. LLVM stops at 256 bits by default."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        set.add(builder.function.attributes, '"prefer-vector-width"="512"')  # llvmlite's own add knows no values
        return context.get_dummy_value()

    return types.void(), generate


@inlined
def floats(address: int, start: int, count: int) -> Any:
    """`count` float32 values from index `start` of the array at `address`."""
    return numba.carray(_float_pointer(address + 4 * start), count)


@inlined
def exp(x: Any) -> Any:
    """eˣ in float32, in operations that LLVM can vectorise. x is first clamped to ±EXP_LIMIT."""
    x = -EXP_LIMIT if x < -EXP_LIMIT else x
    x = EXP_LIMIT if x > EXP_LIMIT else x
    twos = np.rint(x * np.float32(1 / np.log(2)))
    rest = x - twos * np.float32(np.log(2))
    series = np.float32(1 / 720) + rest * np.float32(1 / 5040)
    series = np.float32(1 / 120) + rest * series
    series = np.float32(1 / 24) + rest * series
    series = np.float32(1 / 6) + rest * series
    series = np.float32(1 / 2) + rest * series
    series = np.float32(1) + rest * series
    series = np.float32(1) + rest * series
    return series * _reinterpret(np.int32((np.int32(twos) + np.int32(127)) << np.int32(23)))


@inlined
def log(x: Any) -> Any:
    """The logarithm of a positive, normal float32, likewise."""
    twos = np.int32((_reinterpret(x) - _reinterpret(np.float32(0.5**0.5))) >> np.int32(23))
    near_one = x * _reinterpret(np.int32((np.int32(127) - twos) << np.int32(23)))
    ratio = (near_one - np.float32(1)) / (near_one + np.float32(1))
    square = ratio * ratio
    series = np.float32(2 / 7) + square * np.float32(2 / 9)
    series = np.float32(2 / 5) + square * series
    series = np.float32(2 / 3) + square * series
    return ratio * (np.float32(2) + square * series) + np.float32(twos) * np.float32(np.log(2))
