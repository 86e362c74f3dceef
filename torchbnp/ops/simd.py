"""A vector of numbers for Numba, held in registers.

Numba vectorises simple loops by itself, but cannot keep a block of accumulators in registers,
which is what a matrix product needs to approach the processor's peak. These vectors support
arithmetic and comparisons with each other and with a scalar on the right. LLVM maps any width
onto the registers that the processor has.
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
    def __init__(self, dtype: types.Type, lanes: int) -> None:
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


@intrinsic
def prefetch(typing: Any, array: Any, start: Any) -> Any:
    """Start fetching the cache line at flat index ``start``, which may be out of bounds."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        data = context.make_array(signature.args[0])(context, builder, args[0]).data
        address = builder.bitcast(builder.gep(data, [args[1]]), cgutils.voidptr_t)
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), address, *map(cgutils.int32_t, (0, 3, 1)))

    return types.void(array, types.intp), generate


@intrinsic
def where(typing: Any, mask: Any, left: Any, right: Any) -> Any:
    """Lanes of ``left`` where ``mask`` holds, and of ``right``, a vector or a scalar, elsewhere."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(args[0], args[1], _operand(builder, args[2], left.lanes))

    return left(mask, left, _operand_type(left, right)), generate


@intrinsic
def total(typing: Any, vector: Any) -> Any:
    """The sum of the lanes of a vector of floats, by halves."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value = args[0]
        while half := value.type.count // 2:
            lanes = ir.VectorType(cgutils.int32_t, half)
            low, high = (
                builder.shuffle_vector(value, value, lanes(list(range(first, first + half))))
                for first in (0, half)
            )
            value = builder.fadd(low, high)
        return builder.extract_element(value, cgutils.int32_t(0))

    return vector.dtype(vector), generate


def _conversion(instruction: str, dtype: types.Type) -> Any:
    @intrinsic
    def convert(typing: Any, vector: Any) -> Any:
        result = Vector(dtype, vector.lanes)
        return result(vector), lambda context, builder, _, args: getattr(builder, instruction)(
            args[0], context.get_value_type(result)
        )

    return convert


truncate = _conversion("fptosi", types.int32)
bits_of = _conversion("bitcast", types.int32)
from_bits = _conversion("bitcast", types.float32)


def _call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def _operand_type(left: Vector, right: types.Type) -> types.Type:
    return left if isinstance(right, Vector) else left.dtype


def _operand(builder: Any, value: Any, lanes: int) -> Any:
    return value if isinstance(value.type, ir.VectorType) else _broadcast(builder, value, lanes)


def _define(operation: Any, on_floats: str | None, on_integers: str | None) -> None:
    """Give vectors an operator, from LLVM's instructions or the sign of a comparison."""
    is_comparison = on_floats in ("==", "<", ">")

    @intrinsic
    def apply(typing: Any, left: Any, right: Any) -> Any:
        is_float = isinstance(left.dtype, types.Float)

        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            pair = args[0], _operand(builder, args[1], left.lanes)
            if is_comparison:
                return (builder.fcmp_ordered if is_float else builder.icmp_signed)(on_floats, *pair)
            if is_float:
                return getattr(builder, str(on_floats))(*pair, flags=("contract",))
            return getattr(builder, str(on_integers))(*pair)

        result = Vector(types.boolean, left.lanes) if is_comparison else left
        return result(left, _operand_type(left, right)), generate

    def implementation(left: Any, right: Any) -> Any:
        return apply(left, right)

    @overload(operation)
    def _(left: Any, right: Any) -> Any:
        return implementation if isinstance(left, Vector) else None


_define(operator.add, "fadd", "add")
_define(operator.sub, "fsub", "sub")
_define(operator.mul, "fmul", "mul")
_define(operator.truediv, "fdiv", None)
_define(operator.and_, None, "and_")
_define(operator.or_, None, "or_")
_define(operator.eq, "==", "==")
_define(operator.lt, "<", "<")
_define(operator.gt, ">", ">")
