"""A vector of 16 floats that lives in registers, for use inside kernels.

Numba cannot keep a tile of a matrix product in registers by itself. With this type the products in ``layers.py``
are plain Python loops that run near the CPU's peak. LLVM maps the vector to AVX-512, AVX2, SSE or NEON.
Vectors take ``+``, ``-``, ``*`` and ``/``, with each other and with numbers.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import intrinsic, models, overload, register_model

LANES = 16
Vector = Any  # Vectors exist only in compiled code.

_IR_VECTOR = ir.VectorType(ir.FloatType(), LANES)
_IR_INDEX = ir.IntType(32)
_IR_INTEGERS = ir.VectorType(_IR_INDEX, LANES)

_Values = Sequence[ir.Value]
_Intrinsic = tuple[Signature, Callable[..., ir.Value | None]] | None


def aligned_zeros(*shape: int) -> np.ndarray:
    """Float32 zeros that start on a cache line, so that no vector straddles two."""
    size = int(np.prod(shape))
    memory = np.zeros(size + LANES, dtype=np.float32)
    start = -memory.ctypes.data % (4 * LANES) // 4
    return memory[start : start + size].reshape(shape)


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__(name=f"float32x{LANES}")


_VECTOR = _VectorType()


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: object, numba_type: types.Type) -> None:
        super().__init__(manager, numba_type, _IR_VECTOR)


def _shuffle(builder: ir.IRBuilder, first: ir.Value, second: ir.Value, picks: list[int]) -> ir.Value:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_IR_INDEX, len(picks)), picks))


def _as_vector(context: BaseContext, builder: ir.IRBuilder, value: ir.Value, numba_type: types.Type) -> ir.Value:
    if numba_type == _VECTOR:
        return value
    scalar = context.cast(builder, value, numba_type, types.float32)
    seed = builder.insert_element(ir.Constant(_IR_VECTOR, None), scalar, _IR_INDEX(0))
    return _shuffle(builder, seed, seed, [0] * LANES)


def _operands(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: _Values) -> list[ir.Value]:
    return [_as_vector(context, builder, *pair) for pair in zip(arguments, signature.args, strict=True)]


def _address(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: _Values) -> ir.Value:
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    return builder.gep(array.data, [arguments[1]])


def _is_dense_float32(array: types.Type) -> bool:
    return isinstance(array, types.Array) and array.dtype == types.float32 and array.layout == "C"


@intrinsic
def splat(_: object, value: types.Type) -> _Intrinsic:
    """``value`` in every lane."""
    return _VECTOR(value), lambda *call: _operands(*call)[0]


@intrinsic
def broadcast(_: object, array: types.Type, offset: types.Type) -> _Intrinsic:
    """``array.flat[offset]`` in every lane."""

    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: _Values) -> ir.Value:
        return _as_vector(context, builder, builder.load(_address(context, builder, signature, arguments)), types.float32)

    return (_VECTOR(array, types.intp), generate) if _is_dense_float32(array) else None


@intrinsic
def load(_: object, array: types.Type, offset: types.Type) -> _Intrinsic:
    """``array.flat[offset : offset + LANES]``."""

    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: _Values) -> ir.Value:
        return builder.load(
            builder.bitcast(_address(context, builder, signature, arguments), _IR_VECTOR.as_pointer()), align=4
        )

    return (_VECTOR(array, types.intp), generate) if _is_dense_float32(array) else None


@intrinsic
def store(_: object, array: types.Type, offset: types.Type, vector: types.Type) -> _Intrinsic:
    """``array.flat[offset : offset + LANES] = vector``."""

    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: _Values) -> None:
        address = builder.bitcast(_address(context, builder, signature, arguments), _IR_VECTOR.as_pointer())
        builder.store(arguments[2], address, align=4)

    return (types.void(array, types.intp, _VECTOR), generate) if _is_dense_float32(array) else None


def _first_lanes(builder: ir.IRBuilder, count: ir.Value) -> ir.Value:
    seed = builder.insert_element(ir.Constant(_IR_INTEGERS, None), builder.trunc(count, _IR_INDEX), _IR_INDEX(0))
    return builder.icmp_signed("<", ir.Constant(_IR_INTEGERS, [*range(LANES)]), _shuffle(builder, seed, seed, [0] * LANES))


def _masked(builder: ir.IRBuilder, operation: str, result: ir.Type, *operands: ir.Value) -> ir.Value:
    function_type = ir.FunctionType(result, [operand.type for operand in operands])
    name = f"llvm.masked.{operation}.v{LANES}f32.p0"
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), operands)


@intrinsic
def load_first(_: object, array: types.Type, offset: types.Type, count: types.Type) -> _Intrinsic:
    """As ``load``, but the lanes from ``count`` on are not read, and are 0."""

    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: _Values) -> ir.Value:
        address = builder.bitcast(_address(context, builder, signature, arguments), _IR_VECTOR.as_pointer())
        mask = _first_lanes(builder, arguments[2])
        return _masked(builder, "load", _IR_VECTOR, address, _IR_INDEX(4), mask, ir.Constant(_IR_VECTOR, None))

    return (_VECTOR(array, types.intp, types.intp), generate) if _is_dense_float32(array) else None


@intrinsic
def store_first(_: object, array: types.Type, offset: types.Type, vector: types.Type, count: types.Type) -> _Intrinsic:
    """As ``store``, but the lanes from ``count`` on are not written."""

    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: _Values) -> None:
        address = builder.bitcast(_address(context, builder, signature, arguments), _IR_VECTOR.as_pointer())
        _masked(builder, "store", ir.VoidType(), arguments[2], address, _IR_INDEX(4), _first_lanes(builder, arguments[3]))

    return (types.void(array, types.intp, _VECTOR, types.intp), generate) if _is_dense_float32(array) else None


@intrinsic
def where_less(_: object, left: types.Type, right: types.Type, then: types.Type, otherwise: types.Type) -> _Intrinsic:
    """``then if left < right else otherwise``, lane by lane."""

    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: _Values) -> ir.Value:
        left, right, then, otherwise = _operands(context, builder, signature, arguments)
        return builder.select(builder.fcmp_ordered("<", left, right), then, otherwise)

    return _VECTOR(left, right, then, otherwise), generate


@intrinsic
def truncate(_: object, vector: types.Type) -> _Intrinsic:
    """Each lane rounded towards 0. It must fit a 32-bit integer."""

    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: _Values) -> ir.Value:
        return builder.sitofp(builder.fptosi(arguments[0], _IR_INTEGERS), _IR_VECTOR)

    return _VECTOR(_VECTOR), generate


@intrinsic
def power_of_two(_: object, exponents: types.Type) -> _Intrinsic:
    """``2 ** exponents``, for whole numbers from -126 to 127."""

    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: _Values) -> ir.Value:
        biased = builder.add(builder.fptosi(arguments[0], _IR_INTEGERS), ir.Constant(_IR_INTEGERS, [127] * LANES))
        return builder.bitcast(builder.shl(biased, ir.Constant(_IR_INTEGERS, [23] * LANES)), _IR_VECTOR)

    return _VECTOR(_VECTOR), generate


@intrinsic
def total(_: object, vector: types.Type) -> _Intrinsic:
    """The sum of the lanes."""

    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: _Values) -> ir.Value:
        (vector,) = arguments
        while half := vector.type.count // 2:
            vector = builder.fadd(*(_shuffle(builder, vector, vector, [*range(start, start + half)]) for start in (0, half)))
        return builder.extract_element(vector, _IR_INDEX(0))

    return types.float32(_VECTOR), generate


def _transposed(builder: ir.IRBuilder, rows: list[ir.Value]) -> list[ir.Value]:
    """Transpose 4x4 blocks and then move them whole, since shuffles within 128 bits are the cheap ones on every CPU."""
    zips = [[lane // 4 * 4 + half + lane % 4 // 2 + lane % 2 * LANES for lane in range(LANES)] for half in (0, 2)]
    upper_rows = [row for row in range(LANES) if row % 4 < 2]
    for _ in range(2):
        rows = [_shuffle(builder, rows[row], rows[row + 2], picks) for row in upper_rows for picks in zips]
    for bit in (4, 8):
        lower = [LANES + lane - bit if lane & bit else lane for lane in range(LANES)]
        upper = [LANES + lane if lane & bit else lane + bit for lane in range(LANES)]
        rows = [_shuffle(builder, rows[row & ~bit], rows[row | bit], upper if row & bit else lower) for row in range(LANES)]
    return rows


@intrinsic
def transpose(
    _: object, target: types.Type, to: types.Type, source: types.Type, at: types.Type, count: types.Type
) -> _Intrinsic:
    """Transpose ``count`` vectors at ``source[at]`` into a square at ``target[to]``. The last vector pads the square."""

    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: _Values) -> None:
        def vectors(first: int) -> ir.Value:
            array = context.make_array(signature.args[first])(context, builder, arguments[first])
            return builder.bitcast(builder.gep(array.data, [arguments[first + 1]]), _IR_VECTOR.as_pointer())

        index = arguments[4].type
        last = builder.sub(arguments[4], index(1))
        picks = (builder.select(builder.icmp_signed("<", index(row), last), index(row), last) for row in range(LANES))
        rows = [builder.load(builder.gep(vectors(2), [pick]), align=4) for pick in picks]
        rows = _transposed(builder, rows)
        for row, vector in enumerate(rows):
            builder.store(vector, builder.gep(vectors(0), [index(row)]), align=4)

    is_valid = _is_dense_float32(target) and _is_dense_float32(source)
    return (types.void(target, types.intp, source, types.intp, types.intp), generate) if is_valid else None


def _define_operator(instruction: str, *operators: Callable[..., object]) -> None:
    @intrinsic
    def apply(_: object, left: types.Type, right: types.Type) -> _Intrinsic:
        def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: _Values) -> ir.Value:
            # "contract" lets `a * b + c` become one fused instruction.
            return getattr(builder, instruction)(*_operands(context, builder, signature, arguments), flags=("contract",))

        return _VECTOR(left, right), generate

    def choose(left, right):  # type: ignore[no-untyped-def]  # Numba compares this signature with the lambda's.
        return (lambda left, right: apply(left, right)) if _VECTOR in (left, right) else None

    for python_operator in operators:
        overload(python_operator, jit_options={"forceinline": True})(choose)


_define_operator("fadd", operator.add, operator.iadd)
_define_operator("fsub", operator.sub)
_define_operator("fmul", operator.mul)
_define_operator("fdiv", operator.truediv)
