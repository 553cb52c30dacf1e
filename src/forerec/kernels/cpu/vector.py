"""Float32 vectors of a fixed number of lanes, which LLVM keeps in registers of the host's width."""

import operator
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from forerec.kernels.cpu.memory import BYTE, INT, LONG, call, inline
from forerec.kernels.jobs import BF16, FORMATS, FP16, FP32, INT8
from forerec.specs import QUANTISED_HEADER

FLOAT, SHORT = ir.FloatType(), ir.IntType(16)
BITS = {form: data_type.bits for data_type, form in FORMATS.items()}  # Of one stored value.
ZERO, ONE = np.float32(0), np.float32(1)

constant = intrinsic(prefer_literal=True)  # For operations whose lanes or format must be known to compile.


class Vector(numba.types.Type):
    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        super().__init__(f"Vector({lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Vector) -> None:
        super().__init__(manager, kind, ir.VectorType(FLOAT, kind.lanes))


def over_columns(make: Callable[[int], Callable[..., Any]]) -> Any:
    """`run(width, *arguments)`: calls `make(lanes)(column, *arguments)` on blocks that cover a row.

    It adds up the floats that they return. One compiled kernel so serves every width.
    """
    by64, by16, by4, by1 = (inline(make(lanes)) for lanes in (64, 16, 4, 1))

    def run(width: int, arguments: Any) -> Any:
        column, result = 0, ZERO
        while column + 64 <= width:
            result += by64(column, *arguments)
            column += 64
        while column + 16 <= width:
            result += by16(column, *arguments)
            column += 16
        while column + 4 <= width:
            result += by4(column, *arguments)
            column += 4
        while column < width:
            result += by1(column, *arguments)
            column += 1
        return result

    return inline(run)


def _elementwise(symbol: Any, instruction: str) -> None:
    @type_callable(symbol)
    def typer(context: Any) -> Any:
        return lambda a, b: a if isinstance(a, Vector) and a == b else None

    @lower_builtin(symbol, Vector, Vector)
    def lower(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        return getattr(builder, instruction)(*given)


_elementwise(operator.add, "fadd")
_elementwise(operator.sub, "fsub")
_elementwise(operator.mul, "fmul")
_elementwise(operator.truediv, "fdiv")


def _repeat(builder: Any, value: Any, lanes: int) -> Any:
    kind = ir.VectorType(value.type, lanes)
    first = builder.insert_element(kind(ir.Undefined), value, INT(0))
    return builder.shuffle_vector(first, first, ir.VectorType(INT, lanes)(None))


def _words(value: int, lanes: int) -> Any:
    return ir.VectorType(INT, lanes)([value] * lanes)


def _at(builder: Any, row: Any, column: Any, element: Any, lanes: int) -> Any:
    start = builder.gep(builder.inttoptr(row, element.as_pointer()), [column])
    return builder.bitcast(start, ir.VectorType(element, lanes).as_pointer())


def _noise(builder: Any, key: Any, column: Any, lanes: int) -> Any:
    """32 random bits for each column of the row whose hash is `key`."""

    def repeated(word: Any) -> Any:
        return _repeat(builder, builder.trunc(word, INT), lanes)

    def folded(x: Any, shift: int) -> Any:
        return builder.xor(x, builder.lshr(x, _words(shift, lanes)))

    columns = builder.add(repeated(column), ir.VectorType(INT, lanes)(list(range(lanes))))
    x = builder.add(repeated(key), builder.mul(columns, _words(0x9E3779B9, lanes)))
    x = builder.mul(folded(x, 16), _words(0x21F0AAAD, lanes))
    x = builder.xor(x, repeated(builder.lshr(key, LONG(32))))
    return folded(builder.mul(folded(x, 15), _words(0x735A2D97, lanes)), 15)


def _load(builder: Any, form: int, row: Any, column: Any, lanes: int) -> Any:
    floats, words = ir.VectorType(FLOAT, lanes), ir.VectorType(INT, lanes)
    if form == FP32:
        return builder.load(_at(builder, row, column, FLOAT, lanes), align=4)
    if form == FP16:
        return builder.fpext(builder.load(_at(builder, row, column, ir.HalfType(), lanes), align=2), floats)
    if form == BF16:
        halves = builder.zext(builder.load(_at(builder, row, column, SHORT, lanes), align=2), words)
        return builder.bitcast(builder.shl(halves, _words(16, lanes)), floats)
    start = builder.add(row, LONG(QUANTISED_HEADER))
    if form == INT8:
        codes = builder.zext(builder.load(_at(builder, start, column, BYTE, lanes), align=1), words)
    else:  # A block of several lanes starts at an even column.
        pairs = builder.load(
            _at(builder, start, builder.lshr(column, LONG(1)), BYTE, -(-lanes // 2)), align=1
        )
        doubled = builder.shuffle_vector(pairs, pairs, words([lane // 2 for lane in range(lanes)]))
        odd = _repeat(builder, builder.trunc(builder.shl(builder.and_(column, LONG(1)), LONG(2)), INT), lanes)
        shifts = odd if lanes == 1 else words([4 * (lane % 2) for lane in range(lanes)])
        codes = builder.and_(builder.lshr(builder.zext(doubled, words), shifts), _words(15, lanes))
    header = builder.load(_at(builder, row, LONG(0), FLOAT, 2), align=1)
    scale, bias = (_repeat(builder, builder.extract_element(header, INT(at)), lanes) for at in (0, 1))
    return call(builder, f"llvm.fmuladd.v{lanes}f32", floats, builder.sitofp(codes, floats), scale, bias)


@constant
def splat(typing: Any, value: Any, lanes: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        return _repeat(builder, given[0], lanes.literal_value)

    return Vector(lanes.literal_value)(numba.float32, lanes), generate


@constant
def load(typing: Any, form: Any, row: Any, column: Any, lanes: Any) -> Any:
    """Columns of the row at this address, stored in the given format."""
    count = lanes.literal_value

    def generate(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        return _load(builder, form.literal_value, given[1], given[2], count)

    return Vector(count)(form, numba.int64, numba.int64, lanes), generate


@intrinsic
def store(typing: Any, row: Any, column: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, given: Any) -> None:
        builder.store(given[2], _at(builder, given[0], given[1], FLOAT, vector.lanes), align=4)

    return numba.void(numba.int64, numba.int64, vector), generate


@intrinsic
def stream(typing: Any, row: Any, column: Any, vector: Any) -> Any:
    """Store whole, aligned lines past the caches. The atomic operation that ends each task publishes them."""

    def generate(context: Any, builder: Any, signature: Any, given: Any) -> None:
        stored = builder.store(given[2], _at(builder, given[0], given[1], FLOAT, vector.lanes), align=64)
        stored.set_metadata("nontemporal", builder.module.add_metadata([INT(1)]))
        # Or LLVM merges it with a plain store in the other branch.
        builder.asm(ir.FunctionType(ir.VoidType(), []), "", "", [], side_effect=True)

    return numba.void(numba.int64, numba.int64, vector), generate


@intrinsic
def store_rounded(typing: Any, row: Any, column: Any, vector: Any, key: Any, table_column: Any) -> Any:
    """Store as bfloat16, rounding up with a chance equal to the part that is cut off."""
    lanes = vector.lanes

    def generate(context: Any, builder: Any, signature: Any, given: Any) -> None:
        noise = builder.lshr(_noise(builder, given[3], given[4], lanes), _words(16, lanes))
        words = builder.add(builder.bitcast(given[2], ir.VectorType(INT, lanes)), noise)
        not_a_number = builder.fcmp_unordered("uno", given[2], given[2])
        words = builder.select(not_a_number, _words(0x7FC0, lanes), builder.lshr(words, _words(16, lanes)))
        halves = builder.trunc(words, ir.VectorType(SHORT, lanes))
        builder.store(halves, _at(builder, given[0], given[1], SHORT, lanes), align=2)

    return numba.void(numba.int64, numba.int64, vector, numba.int64, numba.int64), generate


@constant
def uniform(typing: Any, key: Any, column: Any, lanes: Any) -> Any:
    """Values in [0, 1) for these columns of the row whose hash is `key`."""
    count = lanes.literal_value

    def generate(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        kind = ir.VectorType(FLOAT, count)
        bits = builder.lshr(_noise(builder, given[0], given[1], count), _words(8, count))
        return builder.fmul(builder.sitofp(bits, kind), kind([2.0**-24] * count))

    return Vector(count)(numba.int64, numba.int64, lanes), generate


@intrinsic
def multiply_add(typing: Any, a: Any, b: Any, c: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        return call(builder, f"llvm.fmuladd.v{a.lanes}f32", given[0].type, *given)

    return a(a, a, a), generate


@intrinsic
def sqrt(typing: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        return call(builder, f"llvm.sqrt.v{vector.lanes}f32", given[0].type, given[0])

    return vector(vector), generate


@intrinsic
def total(typing: Any, vector: Any) -> Any:
    """The sum of the lanes, by halves: an order that no processor or compiler may change."""

    def generate(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        value, lanes = given[0], vector.lanes
        while lanes := lanes // 2:
            masks = [ir.VectorType(INT, lanes)(list(range(at, at + lanes))) for at in (0, lanes)]
            value = builder.fadd(*(builder.shuffle_vector(value, value, mask) for mask in masks))
        return builder.extract_element(value, INT(0))

    return numba.float32(vector), generate


def _first_lanes(builder: Any, count: Any, lanes: int) -> Any:
    count = builder.trunc(
        builder.select(builder.icmp_signed("<", count, LONG(lanes)), count, LONG(lanes)), INT
    )
    return builder.icmp_signed(
        "<", ir.VectorType(INT, lanes)(list(range(lanes))), _repeat(builder, count, lanes)
    )


@constant
def load_some(typing: Any, address: Any, count: Any, lanes: Any) -> Any:
    """The first `count` floats at this address, then zeros. Nothing beyond them is read."""
    size = lanes.literal_value

    def generate(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        kind, mask = ir.VectorType(FLOAT, size), _first_lanes(builder, given[1], size)
        at = _at(builder, given[0], LONG(0), FLOAT, size)
        return call(builder, f"llvm.masked.load.v{size}f32.p0", kind, at, INT(4), mask, kind(None))

    return Vector(size)(numba.int64, numba.int64, lanes), generate


@intrinsic
def store_some(typing: Any, address: Any, count: Any, vector: Any) -> Any:
    size = vector.lanes

    def generate(context: Any, builder: Any, signature: Any, given: Any) -> None:
        at, mask = _at(builder, given[0], LONG(0), FLOAT, size), _first_lanes(builder, given[1], size)
        call(builder, f"llvm.masked.store.v{size}f32.p0", ir.VoidType(), given[2], at, INT(4), mask)

    return numba.void(numba.int64, numba.int64, vector), generate


@intrinsic
def gated(typing: Any, vector: Any, gate: Any) -> Any:
    """Zero in the lanes whose gate is zero or less. As in torch's ReLU, a gate that is NaN is open."""

    def generate(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        zeros = given[0].type(None)
        return builder.select(builder.fcmp_ordered("<=", given[1], zeros), zeros, given[0])

    return vector(vector, vector), generate
