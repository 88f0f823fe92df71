"""Intel's matrix unit, AMX, which multiplies tiles of bf16 numbers and sums in float32.

A tile is ``LANES`` vectors. Each 32-bit lane of an operand holds a pair of bf16 numbers, so a product of two tiles sums over
``DEPTH`` terms. A kernel that uses this module may only be called if ``has_amx()``.
"""

import ctypes
import functools
import sys
from collections.abc import Callable, Sequence

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import intrinsic

from sb3_ext.nn.kernels.jit import cpu_has, helper
from sb3_ext.nn.kernels.simd import LANES

DEPTH = 2 * LANES
TILE_SIZE = LANES * LANES

_ARCH_PRCTL = 158
_ARCH_REQ_XCOMP_PERM = 0x1023
_XFEATURE_XTILEDATA = 18

_N_REGISTERS = 8
_ROW_BYTES = 4 * LANES
_BYTE = ir.IntType(8)
_STRIDE = ir.IntType(64)(_ROW_BYTES)

_Values = Sequence[ir.Value]
_Intrinsic = tuple[Signature, Callable[..., ir.Value | None]]


@functools.cache
def has_amx() -> bool:
    """Whether Numba compiles for a CPU with AMX, and Linux grants this process's request to use it."""
    if sys.platform != "linux" or not cpu_has("amx-tile", "amx-bf16", "avx512bf16", "avx512bw"):
        return False
    request = map(ctypes.c_long, (_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA))
    return ctypes.CDLL(None).syscall(*request) == 0


def _call(builder: ir.IRBuilder, name: str, *arguments: ir.Value, result: ir.Type | None = None) -> ir.Value:
    function_type = ir.FunctionType(result or ir.VoidType(), [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, f"llvm.x86.{name}"), arguments)


@intrinsic
def pair(_: object, first: types.Type, second: types.Type) -> _Intrinsic:
    """Round two vectors to bf16 and interleave them: lane i of the result holds lane i of both."""

    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: _Values) -> ir.Value:
        halves_type = ir.VectorType(ir.IntType(16), DEPTH)
        halves = _call(builder, "avx512bf16.cvtne2ps2bf16.512", arguments[1], arguments[0], result=halves_type)
        picks = [half * LANES + lane for lane in range(LANES) for half in range(2)]
        pairs = builder.shuffle_vector(halves, halves, ir.Constant(ir.VectorType(ir.IntType(32), DEPTH), picks))
        return builder.bitcast(pairs, arguments[0].type)

    return first(first, second), generate


@intrinsic
def claim_tiles(_: object) -> _Intrinsic:
    """Configure this thread's tile registers. Every kernel must do so, since torch may have reconfigured them."""

    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: _Values) -> None:
        configuration = bytearray(64)
        configuration[0] = 1  # The only palette.
        for register in range(_N_REGISTERS):
            configuration[16 + 2 * register] = _ROW_BYTES
            configuration[48 + register] = LANES
        constant = context.insert_unique_const(builder.module, "tile_shapes", cgutils.make_bytearray(configuration))
        _call(builder, "ldtilecfg", builder.bitcast(constant, _BYTE.as_pointer()))

    return types.void(), generate


@intrinsic
def release_tiles(_: object) -> _Intrinsic:
    """Release the tile registers, so that the OS need not save them at each context switch."""

    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: _Values) -> None:
        _call(builder, "tilerelease")

    return types.void(), generate


def _transfer(instruction: str) -> Callable[..., None]:
    @intrinsic(prefer_literal=True)
    def transfer(_: object, register: types.IntegerLiteral, array: types.Type, offset: types.Type) -> _Intrinsic:
        def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: _Values) -> None:
            data = context.make_array(array)(context, builder, arguments[1]).data
            address = builder.bitcast(builder.gep(data, [arguments[2]]), _BYTE.as_pointer())
            _call(builder, instruction, _BYTE(register.literal_value), address, _STRIDE)

        return types.void(register, array, types.intp), generate

    return transfer


# Each takes ``(register, array, offset)``.
_load = _transfer("tileloadd64")
_store = _transfer("tilestored64")


@intrinsic(prefer_literal=True)
def _clear(_: object, register: types.IntegerLiteral) -> _Intrinsic:
    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: _Values) -> None:
        _call(builder, "tilezero", _BYTE(register.literal_value))

    return types.void(register), generate


@intrinsic(prefer_literal=True)
def _add_product(_: object, sums: types.IntegerLiteral, left: types.IntegerLiteral, right: types.IntegerLiteral) -> _Intrinsic:
    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: _Values) -> None:
        _call(builder, "tdpbf16ps", *(_BYTE(register.literal_value) for register in signature.args))

    return types.void(sums, left, right), generate


@helper
def multiply(left: np.ndarray, left_at: int, right: np.ndarray, right_at: int, n_steps: int, sums: np.ndarray) -> None:
    """Fill ``sums`` with the ``(DEPTH, LANES)`` product of two strips of tiles, over ``n_steps * DEPTH`` terms.

    For each step ``left`` has two tiles, with a vector for each row of the product and the terms in its lanes. ``right``
    has one, with the terms in its vectors and a lane for each column.
    """
    _clear(0)
    _clear(1)
    for step in range(n_steps):
        _load(2, right, right_at + step * TILE_SIZE)
        _load(3, left, left_at + 2 * step * TILE_SIZE)
        _add_product(0, 3, 2)
        _load(4, left, left_at + (2 * step + 1) * TILE_SIZE)
        _add_product(1, 4, 2)
    _store(0, sums, 0)
    _store(1, sums, TILE_SIZE)
