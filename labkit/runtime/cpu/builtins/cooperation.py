"""Barriers and warp operations. A thread offers a value, waits, and gets a result.

A barrier's result counts the threads that offered 1, and a shuffle's is the source lane's offer. Any other
has two masks: above, the lanes that met; below, those that offered 1 or, in a match, the same as this one.
"""

import functools
from collections.abc import Callable

from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba import types

from labkit.base.numba_internals.compiler import Signature, cgutils
from labkit.runtime.cpu.builtins.table import BUILTINS, builtin, concrete
from labkit.runtime.cpu.complaints import Complaint, listed
from labkit.runtime.cpu.emitter import Emitter
from labkit.runtime.cpu.kinds import Named, Native
from labkit.runtime.cpu.state import I1, I32, I64, MET, WAIT_BITS, Wait, word

_EXCHANGED = (types.int32, types.int64, types.float32, types.float64)


def _wait(
    code: Emitter,
    kind: Wait,
    offer: Value | None = None,
    mask: Value | None = None,
    source: Value | None = None,
) -> Value:
    site = code.unit.site(("wait", code.lines), code.users_site())
    result = code.wait(site.number << WAIT_BITS | kind, offer or I64(0), mask or I32(-1), source or I32(0))
    if code.hooks:
        code.hooks.waited(kind)
    return result


def _masks(builder: IRBuilder, result: Value) -> tuple[Value, Value]:
    return builder.trunc(result, I32), builder.trunc(builder.lshr(result, I64(32)), I32)


def _bits(builder: IRBuilder, value: Value) -> Value:
    is_real = not isinstance(value.type, ir.IntType)
    return builder.bitcast(value, I32 if isinstance(value.type, ir.FloatType) else I64) if is_real else value


def _truth(builder: IRBuilder, value: Value) -> Value:
    return builder.zext(cgutils.is_not_null(builder, value), I64)


def _barrier(code: Emitter, _: Signature) -> None:
    _wait(code, Wait.BLOCK)


concrete("cuda.syncthreads", [types.none()], _barrier, cooperates=True)


def _counting_barrier(name: str, predicate: types.Type) -> Native:
    path = f"cuda.syncthreads_{name}"
    if not isinstance(predicate, types.Number | types.Boolean):
        raise Complaint(f"{path} takes an integer, but got {listed([predicate])}.")
    valid = isinstance(predicate, types.Integer)

    def generate(code: Emitter, vote: Value) -> Value:
        builder, flip = code.builder, I64(int(name == "and"))  # All agree if none objects.
        count = _wait(code, Wait.BLOCK, builder.xor(_truth(builder, vote), flip))
        return builder.trunc(count if name == "count" else builder.xor(_truth(builder, count), flip), I32)

    rejected = "" if valid else f"On a GPU, {path} takes an integer, not {predicate}. Put int() around it."
    return Native(
        types.int32, [types.int32 if valid else types.boolean], generate, cooperates=True, rejected=rejected
    )


for _name in ("count", "and", "or"):
    BUILTINS[f"cuda.syncthreads_{_name}"] = functools.partial(_counting_barrier, _name)


def _all(builder: IRBuilder, votes: Value, met: Value) -> Value:
    return builder.icmp_signed("==", votes, met)


def _any(builder: IRBuilder, votes: Value, met: Value) -> Value:
    return cgutils.is_not_null(builder, votes)


def _same(builder: IRBuilder, votes: Value, met: Value) -> Value:
    return builder.or_(_all(builder, votes, met), cgutils.is_null(builder, votes))


@builtin("cuda.cg.this_grid")
def _this_grid() -> Native:
    return Native(Named("grid_group"), [], lambda code: None)


def _sync_grid(code: Emitter, _: Signature) -> Value:
    _wait(code, Wait.GRID)
    return I32(0)


concrete("grid_group.sync", [types.int32()], _sync_grid, cooperates=True)


def _syncwarp(code: Emitter, _: Signature, mask: Value | None = None) -> None:
    _wait(code, Wait.SYNCWARP, mask=mask)


concrete("cuda.syncwarp", [types.none(), types.none(types.int32)], _syncwarp, cooperates=True)


def _active_mask(code: Emitter, _: Signature) -> Value:
    return _masks(code.builder, _wait(code, Wait.ACTIVE))[1]


concrete("cuda.activemask", [types.uint32()], _active_mask, cooperates=True)


def _need_integers(path: str, **arguments: types.Type) -> None:
    for name, kind in arguments.items():
        if not (isinstance(kind, types.Integer) or (name == "predicate" and isinstance(kind, types.Boolean))):
            raise Complaint(f"The {name} of {path} must be an integer, but is {listed([kind])}.")


def _vote(
    path: str, decide: Callable[..., Value] | None, mask_type: types.Type, predicate_type: types.Type
) -> Native:
    _need_integers(path, mask=mask_type, predicate=predicate_type)

    def generate(code: Emitter, mask: Value, vote: Value) -> Value:
        votes, met = _masks(code.builder, _wait(code, Wait.VOTE, _truth(code.builder, vote), mask))
        return decide(code.builder, votes, met) if decide else votes

    return Native(
        types.boolean if decide else types.int32, [types.int32, predicate_type], generate, cooperates=True
    )


for _name, _decide in {"all": _all, "any": _any, "eq": _same, "ballot": None}.items():
    BUILTINS[f"cuda.{_name}_sync"] = functools.partial(_vote, f"cuda.{_name}_sync", _decide)


def _shuffle(
    path: str, mask: types.Type, value: types.Type, operand: types.Type, source_of: Callable[..., Value]
) -> Native:
    _need_integers(path, mask=mask, lane=operand)
    if (value := types.unliteral(value)) not in _EXCHANGED:
        raise Complaint(f"{path} takes int32, int64, float32 and float64 values, but got {listed([value])}.")

    def generate(code: Emitter, lanes: Value, own: Value, distance: Value) -> Value:
        # A source outside the warp is the lane itself. One that takes no part has no defined value, and gives
        # zero, which keeps a sum right.
        builder, lane = code.builder, code.builder.trunc(code.thread.lane(), I32)
        source = source_of(builder, lane, builder.and_(builder.trunc(distance, I32), I32(31)))
        found = _wait(code, Wait.SHUFFLE, _bits(builder, own), lanes, source)
        if code.hooks:
            source = builder.zext(
                builder.select(builder.icmp_unsigned("<", source, I32(32)), source, lane), I64
            )
            present = builder.trunc(
                builder.lshr(builder.load(word(builder, code.thread["slot"], MET)), source), I1
            )
            found = builder.trunc(code.hooks.shuffled(present, source, builder.zext(found, I64)), found.type)
        return builder.bitcast(found, own.type)

    return Native(value, [types.int32, value, types.int64], generate, cooperates=True)


@builtin("cuda.shfl_sync")
def _shuffle_from(mask: types.Type, value: types.Type, src_lane: types.Type) -> Native:
    return _shuffle("cuda.shfl_sync", mask, value, src_lane, lambda builder, lane, source: source)


@builtin("cuda.shfl_up_sync")
def _shuffle_up(mask: types.Type, value: types.Type, delta: types.Type) -> Native:
    return _shuffle("cuda.shfl_up_sync", mask, value, delta, ir.IRBuilder.sub)


@builtin("cuda.shfl_down_sync")
def _shuffle_down(mask: types.Type, value: types.Type, delta: types.Type) -> Native:
    return _shuffle("cuda.shfl_down_sync", mask, value, delta, ir.IRBuilder.add)


@builtin("cuda.shfl_xor_sync")
def _shuffle_xor(mask: types.Type, value: types.Type, lane_mask: types.Type) -> Native:
    return _shuffle("cuda.shfl_xor_sync", mask, value, lane_mask, ir.IRBuilder.xor)


def _match(code: Emitter, mask: Value, value: Value) -> tuple[Value, Value]:
    builder = code.builder
    return _masks(builder, _wait(code, Wait.MATCH, builder.zext(_bits(builder, value), I64), mask))


def _match_any(code: Emitter, _: Signature, mask: Value, value: Value) -> Value:
    return _match(code, mask, value)[0]


def _match_all(code: Emitter, signature: Signature, mask: Value, value: Value) -> Value:
    builder, (matches, met) = code.builder, _match(code, mask, value)
    same = builder.icmp_signed("==", matches, met)
    return code.context.make_tuple(
        builder, signature.return_type, [builder.select(same, matches, I32(0)), same]
    )


for _path, _result, _generate in [
    ("cuda.match_any_sync", types.int32, _match_any),
    ("cuda.match_all_sync", types.Tuple([types.int32, types.boolean]), _match_all),
]:
    concrete(_path, [_result(types.int32, kind) for kind in _EXCHANGED], _generate, cooperates=True)
