"""Threading primitives that Numba lacks: atomics, a clock, locks, and kernel calls that are stored as data."""

import time
from collections.abc import Callable, Sequence

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import intrinsic

CALL_WORDS = 128
"""The int64 words of a stored call: the address of its unpacker, that of its kernel, and then the arguments."""
UNPACKER, ENTRY, _ARGUMENTS = range(3)

_WORD = ir.IntType(64)
_UNPACKER_TYPE = ir.FunctionType(ir.VoidType(), [_WORD.as_pointer(), _WORD, _WORD])
_CACHE_LINE = 64

_Values = Sequence[ir.Value]
_Intrinsic = tuple[Signature, Callable[..., ir.Value | None]]

yield_core = types.ExternalFunction("sched_yield", types.int32())
get_float_modes = types.ExternalFunction("fegetenv", types.int32(types.intp))
set_float_modes = types.ExternalFunction("fesetenv", types.int32(types.intp))
# Python's own locks, which need no GIL.
allocate_lock = types.ExternalFunction("PyThread_allocate_lock", types.intp())
acquire_lock = types.ExternalFunction("PyThread_acquire_lock", types.int32(types.intp, types.int32))
release_lock = types.ExternalFunction("PyThread_release_lock", types.void(types.intp))


def _word(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: _Values) -> ir.Value:
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    return builder.gep(array.data, [arguments[1]])


@intrinsic
def address_of(_: object, words: types.Type, index: types.Type) -> _Intrinsic:
    """The address of ``words.flat[index]``."""

    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: _Values) -> ir.Value:
        return builder.ptrtoint(_word(context, builder, signature, arguments), _WORD)

    return types.int64(words, types.int64), generate


@intrinsic
def atomic_read(_: object, words: types.Type, index: types.Type) -> _Intrinsic:
    """Load ``words[index]`` with acquire ordering, so that its writer's earlier writes are visible too."""

    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: _Values) -> ir.Value:
        return builder.load_atomic(_word(context, builder, signature, arguments), "acquire", align=8)

    return types.int64(words, types.int64), generate


def _atomic_update(operation: str) -> Callable[..., int]:
    @intrinsic
    def update(_: object, words: types.Type, index: types.Type, value: types.Type) -> _Intrinsic:
        def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: _Values) -> ir.Value:
            return builder.atomic_rmw(operation, _word(context, builder, signature, arguments), arguments[2], "acq_rel")

        return types.int64(words, types.int64, types.int64), generate

    return update


# Each takes ``(words, index, value)``, and returns the word's previous value.
atomic_add = _atomic_update("add")
atomic_exchange = _atomic_update("xchg")


@intrinsic
def nanoseconds(_: object) -> _Intrinsic:
    """As ``time.monotonic_ns``."""

    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: _Values) -> ir.Value:
        timespec = cgutils.alloca_once(builder, _WORD, size=2)
        function_type = ir.FunctionType(ir.IntType(32), [ir.IntType(32), timespec.type])
        clock_gettime = cgutils.get_or_insert_function(builder.module, function_type, "clock_gettime")
        builder.call(clock_gettime, [ir.IntType(32)(time.CLOCK_MONOTONIC), timespec])
        whole_seconds = builder.mul(builder.load(timespec), _WORD(10**9))
        return builder.add(whole_seconds, builder.load(builder.gep(timespec, [_WORD(1)])))

    return types.int64(), generate


@intrinsic(prefer_literal=True)
def stack_floats(_: object, count: types.IntegerLiteral) -> _Intrinsic:
    """An array of ``count`` float32 on the calling thread's stack, aligned to a cache line."""

    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: _Values) -> ir.Value:
        with builder.goto_entry_block():
            floats = builder.alloca(ir.FloatType(), size=count.literal_value)
        floats.align = _CACHE_LINE
        array = context.make_array(signature.return_type)(context, builder)
        itemsize = _WORD(4)
        shape = [_WORD(count.literal_value)]
        context.populate_array(array, data=floats, shape=shape, strides=[itemsize], itemsize=itemsize, meminfo=None)
        return array._getvalue()

    return types.float32[::1](count), generate


def _stored_arguments(context: BaseContext, builder: ir.IRBuilder, call: ir.Value, kinds: types.BaseTuple) -> ir.Value:
    data_type = context.get_data_type(kinds)
    if context.get_abi_sizeof(data_type) > 8 * (CALL_WORDS - _ARGUMENTS):
        raise ValueError(f"A stored call has no room for {kinds}. Raise CALL_WORDS.")
    return builder.bitcast(builder.gep(call, [_WORD(_ARGUMENTS)]), data_type.as_pointer())


def _define_unpacker(context: BaseContext, module: ir.Module, kinds: types.BaseTuple) -> ir.Function:
    """Emit a function that calls a stored kernel with its stored arguments, followed by ``part`` and ``n_parts``."""
    unpacker = ir.Function(module, _UNPACKER_TYPE, module.get_unique_name("unpacker"))
    unpacker.linkage = "internal"
    builder = ir.IRBuilder(unpacker.append_basic_block())
    call, *share = unpacker.args
    stored = context.unpack_value(builder, kinds, _stored_arguments(context, builder, call, kinds))
    all_kinds = (*kinds, types.int64, types.int64)
    entry_type = context.call_conv.get_function_type(types.none, all_kinds)
    entry = builder.inttoptr(builder.load(builder.gep(call, [_WORD(ENTRY)])), entry_type.as_pointer())
    values = [*cgutils.unpack_tuple(builder, stored, len(kinds)), *share]
    context.call_conv.call_function(builder, entry, types.none, all_kinds, values)
    builder.ret_void()
    return unpacker


@intrinsic
def store_arguments(_: object, calls: types.Type, index: types.Type, kinds: types.BaseTuple) -> _Intrinsic:
    """Store a call at ``calls.flat[index]``. The caller must set its ``ENTRY``, and keep its arrays alive."""

    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: _Values) -> None:
        call = _word(context, builder, signature, arguments)
        unpacker = _define_unpacker(context, builder.module, kinds)
        builder.store(builder.ptrtoint(unpacker, _WORD), builder.gep(call, [_WORD(UNPACKER)]))
        context.pack_value(builder, kinds, arguments[2], _stored_arguments(context, builder, call, kinds))

    return types.void(calls, types.int64, kinds), generate


@intrinsic
def call_stored(_: object, address: types.Type, part: types.Type, n_parts: types.Type) -> _Intrinsic:
    """Run one part of the call that is stored at ``address``."""

    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: _Values) -> None:
        call = builder.inttoptr(arguments[0], _WORD.as_pointer())
        unpacker = builder.inttoptr(builder.load(builder.gep(call, [_WORD(UNPACKER)])), _UNPACKER_TYPE.as_pointer())
        builder.call(unpacker, [call, *arguments[1:]])

    return types.void(types.int64, types.int64, types.int64), generate
