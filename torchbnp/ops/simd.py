"""A vector of floats for Numba, held in registers.

Numba vectorises simple loops by itself, but cannot keep a block of accumulators in registers,
which is what a matrix product needs to approach the processor's peak. These vectors support
``+``, ``-`` and ``*`` with each other and with a scalar on the right. LLVM maps any width onto
the registers that the processor has.
"""

import operator
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import extending, njit, types
from numba.core import cgutils
from numba.extending import models, overload, register_model

intrinsic: Any = extending.intrinsic  # its stubs take the typing function for the call

_HAS_AVX512 = binding.get_host_cpu_features().get("avx512f", False)
# Widths in bytes, such that eight narrow or four wide accumulators fit in the registers.
NARROW = 64
WIDE = 256 if _HAS_AVX512 else 64


class Vector(types.Type):
    def __init__(self, dtype: types.Float, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"Vector({dtype}, {lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lanes))


def _vector_of(dtype: types.Float, width: types.IntegerLiteral) -> Vector:
    return Vector(dtype, 8 * width.literal_value // dtype.bitwidth)


def _broadcast(builder: Any, scalar: Any, lanes: int) -> Any:
    blank = ir.Constant(ir.VectorType(scalar.type, lanes), ir.Undefined)
    first = builder.insert_element(blank, scalar, cgutils.int32_t(0))
    return builder.shuffle_vector(first, blank, ir.VectorType(cgutils.int32_t, lanes)(None))


def _address(context: Any, builder: Any, signature: Any, args: Any, vector: Vector) -> Any:
    data = context.make_array(signature.args[0])(context, builder, args[0]).data
    pointer = context.get_value_type(vector).as_pointer()
    return builder.bitcast(builder.gep(data, [args[1]]), pointer)


@intrinsic(prefer_literal=True)
def splat(typing: Any, scalar: Any, width: Any) -> Any:
    """A vector of ``width`` bytes with ``scalar`` in every lane."""
    vector = _vector_of(scalar, width)
    return vector(scalar, width), lambda _, builder, __, args: _broadcast(
        builder, args[0], vector.lanes
    )


@intrinsic(prefer_literal=True)
def load(typing: Any, array: Any, start: Any, width: Any) -> Any:
    """The ``width`` bytes of a contiguous array from flat index ``start``. Not bounds-checked."""
    vector = _vector_of(array.dtype, width)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_address(context, builder, signature, args, vector), align=1)

    return vector(array, types.intp, width), generate


@intrinsic
def store(typing: Any, array: Any, start: Any, vector: Any) -> Any:
    """Write ``vector`` into a contiguous array from flat index ``start``. Not bounds-checked."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _address(context, builder, signature, args, vector), align=1)

    return types.void(array, types.intp, vector), generate


@njit(cache=True)
def aligned_zeros(size: int, dtype: Any) -> np.ndarray[Any, Any]:
    """A buffer that starts on a cache line, so that no vector in it straddles two."""
    buffer = np.zeros(size + 16, dtype)
    skip = (64 - np.int64(buffer.ctypes.data) % 64) // buffer.itemsize
    return buffer[skip : skip + size]


def _define(operation: Any, instruction: str) -> None:
    @intrinsic
    def apply(typing: Any, left: Any, right: Any) -> Any:
        is_vector = isinstance(right, Vector)

        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            other = args[1] if is_vector else _broadcast(builder, args[1], left.lanes)
            return getattr(builder, instruction)(args[0], other, flags=("contract",))

        return left(left, left if is_vector else left.dtype), generate

    def implementation(left: Any, right: Any) -> Any:
        return apply(left, right)

    @overload(operation)
    def _(left: Any, right: Any) -> Any:
        return implementation if isinstance(left, Vector) else None


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
