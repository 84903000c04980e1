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


@intrinsic
def _float_pointer(typing_context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], ir.FloatType().as_pointer())

    return types.CPointer(types.float32)(types.int64), generate


@intrinsic
def _float_from_bits(typing_context: Any, bits: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], ir.FloatType())

    return types.float32(types.int32), generate


@inlined
def floats(address: int, start: int, count: int) -> Any:
    """`count` float32 values from index `start` of the array at `address`."""
    return numba.carray(_float_pointer(address + 4 * start), count)


@inlined
def exp(x: Any) -> Any:
    """eˣ for float32 x ≤ 0, within 3 units in the last place, in operations that LLVM can vectorise.

    It is never less than e⁻⁶⁰, so that no later product is a denormal, which would be a hundred times slower.
    """
    x = np.float32(-60) if x < np.float32(-60) else x
    twos = np.rint(x * np.float32(1 / np.log(2)))
    rest = x - twos * np.float32(np.log(2))
    series = np.float32(1 / 720) + rest * np.float32(1 / 5040)
    series = np.float32(1 / 120) + rest * series
    series = np.float32(1 / 24) + rest * series
    series = np.float32(1 / 6) + rest * series
    series = np.float32(1 / 2) + rest * series
    series = np.float32(1) + rest * series
    series = np.float32(1) + rest * series
    return series * _float_from_bits(np.int32((np.int32(twos) + np.int32(127)) << np.int32(23)))
