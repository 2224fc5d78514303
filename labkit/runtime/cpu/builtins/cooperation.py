"""Barriers and warp operations. A thread puts a value in its slot and suspends, until it is resumed."""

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
from labkit.runtime.cpu.state import I32, I64, MASK, MET, OFFERED, OFFERS, VOTES, WAIT_BITS, Wait, word

_EXCHANGED = (types.int32, types.int64, types.float32, types.float64)


def _wait(code: Emitter, kind: Wait, offer: Value | None = None, mask: Value | None = None) -> None:
    builder, slot = code.builder, code.thread["slot"]
    site = code.unit.site(("wait", code.lines), code.users_site())
    code.unit.facts.waits.add(kind)
    if offer is not None:
        builder.store(offer, word(builder, slot, OFFERS))
    if mask is not None:
        builder.store(builder.zext(mask, I64), word(builder, slot, MASK))
    code.thread.suspend(site.number << WAIT_BITS | kind)
    if code.hooks:
        code.hooks.waited(kind)


def _read(code: Emitter, field: int, lane: Value | None = None) -> Value:
    """A word of this thread's slot, or of another lane's."""
    builder, thread = code.builder, code.thread
    slot = thread["slot"]
    if lane is not None:
        slot = word(builder, slot, builder.mul(builder.sub(lane, thread.lane()), thread["slot_words"]))
    return builder.load(word(builder, slot, field))


def _to_word(builder: IRBuilder, value: Value) -> Value:
    if not isinstance(value.type, ir.IntType):
        value = builder.bitcast(value, I32 if isinstance(value.type, ir.FloatType) else I64)
    return builder.zext(value, I64)


def _truth(builder: IRBuilder, value: Value) -> Value:
    return builder.zext(cgutils.is_not_null(builder, value), I64)


concrete("cuda.syncthreads", [types.none()], lambda code, _: _wait(code, Wait.BLOCK), cooperates=True)


def _counting_barrier(path: str, decide: Callable[..., Value], predicate: types.Type) -> Native:
    if not isinstance(predicate, types.Number | types.Boolean):
        raise Complaint(f"{path} takes an integer, but got {listed([predicate])}.")
    valid = isinstance(predicate, types.Integer)

    def generate(code: Emitter, vote: Value) -> Value:
        _wait(code, Wait.BLOCK, _truth(code.builder, vote))
        result = decide(code.builder, _read(code, VOTES), _read(code, MET))
        return code.builder.trunc(code.builder.zext(result, I64), I32)

    rejected = "" if valid else f"On a GPU, {path} takes an integer, not {predicate}. Put int() around it."
    return Native(
        types.int32, [types.int32 if valid else types.boolean], generate, cooperates=True, rejected=rejected
    )


def _all(builder: IRBuilder, votes: Value, met: Value) -> Value:
    return builder.icmp_signed("==", votes, met)


def _any(builder: IRBuilder, votes: Value, met: Value) -> Value:
    return cgutils.is_not_null(builder, votes)


def _same(builder: IRBuilder, votes: Value, met: Value) -> Value:
    return builder.or_(_all(builder, votes, met), cgutils.is_null(builder, votes))


for _name, _decide in {"count": lambda builder, votes, met: votes, "and": _all, "or": _any}.items():
    _path = f"cuda.syncthreads_{_name}"
    BUILTINS[_path] = functools.partial(_counting_barrier, _path, _decide)


@builtin("cuda.cg.this_grid")
def _this_grid() -> Native:
    return Native(Named("grid_group"), [], lambda code: None)


def _sync_grid(code: Emitter, _: Signature) -> Value:
    _wait(code, Wait.GRID)
    return I32(0)


concrete("grid_group.sync", [types.int32()], _sync_grid, cooperates=True)


def _syncwarp(code: Emitter, _: Signature, mask: Value | None = None) -> None:
    _wait(code, Wait.SYNCWARP, mask=mask or I32(-1))


concrete("cuda.syncwarp", [types.none(), types.none(types.int32)], _syncwarp, cooperates=True)


def _active_mask(code: Emitter, _: Signature) -> Value:
    _wait(code, Wait.ACTIVE)
    return code.builder.trunc(_read(code, MET), I32)


concrete("cuda.activemask", [types.uint32()], _active_mask, cooperates=True)


def _need_integers(path: str, **arguments: types.Type) -> None:
    for name, kind in arguments.items():
        if not isinstance(kind, types.Integer | (types.Boolean if name == "predicate" else types.Integer)):
            raise Complaint(f"The {name} of {path} must be an integer, but is {listed([kind])}.")


def _vote(
    path: str, decide: Callable[..., Value] | None, mask_type: types.Type, predicate_type: types.Type
) -> Native:
    _need_integers(path, mask=mask_type, predicate=predicate_type)

    def generate(code: Emitter, mask: Value, vote: Value) -> Value:
        _wait(code, Wait.VOTE, _truth(code.builder, vote), mask)
        votes = _read(code, VOTES)
        return decide(code.builder, votes, _read(code, MET)) if decide else code.builder.trunc(votes, I32)

    return Native(
        types.boolean if decide else types.int32, [types.int32, predicate_type], generate, cooperates=True
    )


for _name, _decide in {"all": _all, "any": _any, "eq": _same, "ballot": None}.items():  # type: ignore[assignment]
    BUILTINS[f"cuda.{_name}_sync"] = functools.partial(_vote, f"cuda.{_name}_sync", _decide)


def _offered_by(code: Emitter, lane: Value) -> tuple[Value, Value]:
    """Whether a lane took part, and what it offered. One that did not may have no slot at all."""
    builder = code.builder
    present = builder.trunc(builder.lshr(_read(code, MET), lane), ir.IntType(1))
    return present, _read(code, OFFERED, builder.select(present, lane, code.thread.lane()))


def _shuffle(
    path: str, mask: types.Type, value: types.Type, operand: types.Type, source_of: Callable[..., Value]
) -> Native:
    _need_integers(path, mask=mask, lane=operand)
    if (value := types.unliteral(value)) not in _EXCHANGED:
        raise Complaint(f"{path} takes int32, int64, float32 and float64 values, but got {listed([value])}.")

    def generate(code: Emitter, lanes: Value, own: Value, distance: Value) -> Value:
        builder = code.builder
        _wait(code, Wait.SHUFFLE, _to_word(builder, own), lanes)
        lane = code.thread.lane()
        source = source_of(builder, lane, builder.and_(distance, I64(31)))
        present, found = _offered_by(
            code, builder.select(builder.icmp_unsigned("<", source, I64(32)), source, lane)
        )
        # A lane that has returned, or never started, has no defined value. Zero keeps a sum right.
        found = builder.select(present, found, I64(0))
        return builder.bitcast(builder.trunc(found, ir.IntType(value.bitwidth)), own.type)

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


def _match_any(code: Emitter, _: Signature, mask: Value, value: Value) -> Value:
    builder = code.builder
    _wait(code, Wait.MATCH, own := _to_word(builder, value), mask)
    matches = cgutils.alloca_once_value(builder, I64(0))
    with cgutils.for_range(builder, I64(32)) as loop:
        present, found = _offered_by(code, loop.index)
        same = builder.zext(builder.and_(present, builder.icmp_signed("==", found, own)), I64)
        builder.store(builder.or_(builder.load(matches), builder.shl(same, loop.index)), matches)
    return builder.trunc(builder.load(matches), I32)


def _match_all(code: Emitter, signature: Signature, mask: Value, value: Value) -> Value:
    builder, matches = code.builder, _match_any(code, signature, mask, value)
    same = builder.icmp_signed("==", matches, builder.trunc(_read(code, MET), I32))
    return code.context.make_tuple(
        builder, signature.return_type, [builder.select(same, matches, I32(0)), same]
    )


for _path, _result, _generate in [
    ("cuda.match_any_sync", types.int32, _match_any),
    ("cuda.match_all_sync", types.Tuple([types.int32, types.boolean]), _match_all),
]:
    concrete(_path, [_result(types.int32, kind) for kind in _EXCHANGED], _generate, cooperates=True)
