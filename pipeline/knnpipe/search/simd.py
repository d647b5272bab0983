"""Vector values for Numba kernels. Only this file and instructions.py speak LLVM.

A vector may be wider than the CPU's registers, since LLVM splits it, so all this compiles on any
CPU. Indices count elements from the start of a C-ordered array, and nothing is bounds-checked.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from knnpipe.jit import cpu_has

_I8, _I32, _I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)


class Vector(types.Type):
    """The Numba type of `lanes` numbers that are operated on together."""

    def __init__(self, element: types.Number, lanes: int) -> None:
        self.element, self.lanes = element, lanes
        super().__init__(name=f"{element}x{lanes}")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        element = manager.lookup(vector.element).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lanes))


def operation(define: Callable[..., Any]) -> Any:
    """Make a kernel operation from a function that maps its argument types to (result, emit).

    `emit(builder, result_type, *values)` writes the IR, and gets arrays as pointers.
    """

    def typed(_: Any, *arguments: Any) -> Any:
        result, emit = define(*arguments)

        def codegen(context: Any, builder: Any, _: Any, packed: Any) -> Any:
            values = [
                context.make_array(kind)(context, builder, value).data
                if isinstance(kind, types.Array)
                else value
                for kind, value in zip(
                    arguments, cgutils.unpack_tuple(builder, packed[0]), strict=True
                )
            ]
            value = emit(builder, context.get_value_type(result), *values)
            return context.get_dummy_value() if result == types.none else value

        return result(types.StarArgTuple.from_types(arguments)), codegen

    typed.__name__ = define.__name__
    return intrinsic(prefer_literal=True)(typed)


def call(builder: Any, name: str, result: ir.Type, *values: Any, **options: Any) -> Any:
    """Emit a call of one of LLVM's intrinsics."""
    kind = ir.FunctionType(result, [value.type for value in values])
    function = cgutils.get_or_insert_function(builder.module, kind, name)
    return builder.call(function, values, **options)


def _suffix(vector: ir.VectorType) -> str:
    return f"v{vector.count}{vector.element.intrinsic_name}"


def shuffle(builder: Any, first: Any, second: Any, lanes: Any) -> Any:
    """Emit a choice of lanes from two vectors."""
    lanes = list(lanes)
    return builder.shuffle_vector(first, second, ir.VectorType(_I32, len(lanes))(lanes))


def repeat(builder: Any, value: Any, lanes: int) -> Any:
    """Emit a vector with a value in every lane."""
    vector = builder.insert_element(ir.VectorType(value.type, lanes)(None), value, _I32(0))
    return shuffle(builder, vector, vector, [0] * lanes)


def _address(builder: Any, data: Any, index: Any, vector: ir.VectorType) -> Any:
    return builder.bitcast(builder.gep(data, [index]), vector.as_pointer())


def _first_lanes(builder: Any, count: Any, lanes: int) -> Any:
    numbers = ir.VectorType(_I32, lanes)(list(range(lanes)))
    return builder.icmp_signed("<", numbers, repeat(builder, builder.trunc(count, _I32), lanes))


@operation
def splat(value: Any, lanes: Any) -> Any:
    """Repeat a number in every lane."""
    result = Vector(types.unliteral(value), lanes.literal_value)
    return result, lambda builder, kind, value, _: repeat(builder, value, kind.count)


@operation
def splat_like(vector: Any, value: Any) -> Any:
    """Repeat a number in as many lanes as a vector has."""
    result = Vector(types.unliteral(value), vector.lanes)
    return result, lambda builder, kind, _, value: repeat(builder, value, kind.count)


@operation
def load(array: Any, index: Any, lanes: Any) -> Any:
    """Read `lanes` elements."""

    def emit(builder: Any, kind: Any, data: Any, index: Any, _: Any) -> Any:
        return builder.load(_address(builder, data, index, kind), align=1)

    return Vector(array.dtype, lanes.literal_value), emit


@operation
def load_part(array: Any, index: Any, lanes: Any, count: Any) -> Any:
    """Read at most `count` elements, and leave the other lanes zero."""

    def emit(builder: Any, kind: Any, data: Any, index: Any, _: Any, count: Any) -> Any:
        address = _address(builder, data, index, kind)
        wanted = _first_lanes(builder, count, kind.count)
        name = f"llvm.masked.load.{_suffix(kind)}.p0"
        return call(builder, name, kind, address, _I32(1), wanted, kind(None))

    return Vector(array.dtype, lanes.literal_value), emit


@operation
def store(array: Any, index: Any, vector: Any) -> Any:
    """Write a vector's bytes from an element on."""

    def emit(builder: Any, _: Any, data: Any, index: Any, vector: Any) -> None:
        builder.store(vector, _address(builder, data, index, vector.type), align=1)

    return types.none, emit


@operation
def store_part(array: Any, index: Any, vector: Any, count: Any) -> Any:
    """Write at most `count` lanes."""

    def emit(builder: Any, _: Any, data: Any, index: Any, vector: Any, count: Any) -> None:
        address = _address(builder, data, index, vector.type)
        wanted = _first_lanes(builder, count, vector.type.count)
        name = f"llvm.masked.store.{_suffix(vector.type)}.p0"
        call(builder, name, ir.VoidType(), vector, address, _I32(1), wanted)

    return types.none, emit


@operation
def store_bits(array: Any, index: Any, bits: Any, count: Any) -> Any:
    """Write `count` bits, as if the array's elements had that size."""

    def emit(builder: Any, _: Any, data: Any, index: Any, bits: Any, __: Any) -> None:
        kind = ir.IntType(count.literal_value)
        address = builder.gep(builder.bitcast(data, kind.as_pointer()), [index])
        builder.store(builder.trunc(bits, kind), address)

    return types.none, emit


@operation
def prefetch(array: Any, index: Any) -> Any:
    """Start to bring an element's cache line in."""

    def emit(builder: Any, _: Any, data: Any, index: Any) -> None:
        address = builder.bitcast(builder.gep(data, [index]), _I8.as_pointer())
        call(builder, "llvm.prefetch.p0", ir.VoidType(), address, _I32(0), _I32(2), _I32(1))

    return types.none, emit


@operation
def convert(vector: Any, dtype: Any) -> Any:
    """Change each lane's type. Floats become integers by rounding to the nearest."""
    source, target = vector.element, dtype.instance_type

    def emit(builder: Any, kind: Any, value: Any, _: Any) -> Any:
        if source == target:
            return value
        if isinstance(source, types.Integer):
            return builder.sitofp(value, kind)
        if isinstance(target, types.Integer):
            whole = call(builder, f"llvm.rint.{_suffix(value.type)}", value.type, value)
            return builder.fptosi(whole, kind)
        resize = builder.fpext if target.bitwidth > source.bitwidth else builder.fptrunc
        return resize(value, kind)

    return Vector(target, vector.lanes), emit


def _define_arithmetic(symbol: Any, instruction: str) -> None:
    """Let an operator take two vectors, or a vector and a number, which is cast to its lanes."""

    @type_callable(symbol)
    def _type(_: Any) -> Any:
        def result(left: Any, right: Any) -> Any:
            fits = left == right or isinstance(right, types.Number)
            return left if isinstance(left, Vector) and fits else None

        return result

    @lower_builtin(symbol, Vector, Vector)
    @lower_builtin(symbol, Vector, types.Number)
    def _emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        (vector, kind), (left, right) = signature.args, values
        if kind != vector:
            right = repeat(
                builder, context.cast(builder, right, kind, vector.element), vector.lanes
            )
        prefix = "f" if isinstance(vector.element, types.Float) else ""
        return getattr(builder, prefix + instruction)(left, right)


_define_arithmetic(operator.add, "add")
_define_arithmetic(operator.sub, "sub")
_define_arithmetic(operator.mul, "mul")
_define_arithmetic(operator.truediv, "div")
_define_arithmetic(operator.and_, "and_")
_define_arithmetic(operator.or_, "or_")
_define_arithmetic(operator.lshift, "shl")


@operation
def multiply_add(left: Any, right: Any, addend: Any) -> Any:
    """Return left·right + addend, fused where the CPU can: for bounds, never for distances."""
    return left, lambda b, kind, *values: call(b, f"llvm.fmuladd.{_suffix(kind)}", kind, *values)


@operation
def absolute(vector: Any) -> Any:
    """Take each lane's magnitude."""
    return vector, lambda b, kind, value: call(b, f"llvm.fabs.{_suffix(kind)}", kind, value)


@operation
def sqrt(vector: Any) -> Any:
    """Take each lane's square root."""
    return vector, lambda b, kind, value: call(b, f"llvm.sqrt.{_suffix(kind)}", kind, value)


def _either(builder: Any, order: str, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered(order, right, left), right, left)


@operation
def maximum(left: Any, right: Any) -> Any:
    """Take the larger float in each lane, or the left one if either is NaN."""
    return left, lambda builder, _, *values: _either(builder, ">", *values)


@operation
def minimum(left: Any, right: Any) -> Any:
    """Take the smaller float in each lane, or the left one if either is NaN."""
    return left, lambda builder, _, *values: _either(builder, "<", *values)


@operation
def clip(vector: Any, limit: Any) -> Any:
    """Bring each lane within ±limit. A NaN becomes the limit."""

    def emit(builder: Any, kind: Any, value: Any, limit: Any) -> Any:
        limits = repeat(builder, builder.fptrunc(limit, kind.element), kind.count)
        return _either(builder, ">", builder.fneg(limits), _either(builder, "<", limits, value))

    return vector, emit


def _reduction(name: str) -> Callable[..., Any]:
    def emit(builder: Any, kind: Any, value: Any) -> Any:
        intrinsic = f"llvm.vector.reduce.{name}.{_suffix(value.type)}"
        return call(builder, intrinsic, kind, value, fastmath=("nnan", "nsz"))

    return emit


@operation
def largest(vector: Any) -> Any:
    """Return the largest lane of floats, none of them NaN."""
    return vector.element, _reduction("fmax")


@operation
def smallest(vector: Any) -> Any:
    """Return the smallest lane of floats, none of them NaN."""
    return vector.element, _reduction("fmin")


@operation
def total(vector: Any) -> Any:
    """Add up the lanes of floats, in any order."""

    def emit(builder: Any, kind: Any, value: Any) -> Any:
        name = f"llvm.vector.reduce.fadd.{_suffix(value.type)}"
        return call(builder, name, kind, kind(-0.0), value, fastmath=("reassoc",))

    return vector.element, emit


def _bits(builder: Any, flags: Any) -> Any:
    return builder.zext(builder.bitcast(flags, ir.IntType(flags.type.count)), _I64)


def _flags(builder: Any, bits: Any, count: int) -> Any:
    if cpu_has("avx512f"):
        flags = builder.trunc(bits, ir.IntType(count))
        return builder.bitcast(flags, ir.VectorType(ir.IntType(1), count))
    # Without mask registers, LLVM would take a long mask apart bit by bit.
    halves, words = builder.bitcast(bits, ir.VectorType(_I32, 2)), ir.VectorType(_I32, count)
    spread = shuffle(builder, halves, halves, (lane // 32 for lane in range(count)))
    own = words([1 << lane % 32 for lane in range(count)])
    return builder.icmp_unsigned("==", builder.and_(spread, own), own)


@operation
def not_above(left: Any, right: Any) -> Any:
    """Return a bit for each lane of float32, set unless left > right. So a NaN sets its bit."""

    def emit(builder: Any, _: Any, *sides: Any) -> Any:
        if cpu_has("avx512f") or not cpu_has("avx2"):
            return _bits(builder, builder.fcmp_unordered("<=", *sides))
        # LLVM would pack AVX2's registers into one before it takes their signs, which is slower.
        binding.initialize_native_asmparser()
        bits, register = _I64(0), ir.VectorType(ir.FloatType(), 8)
        kind = ir.FunctionType(ir.LiteralStructType([_I64, register]), [register] * 2)
        for first in range(0, left.lanes, 8):
            parts = [shuffle(builder, side, side, range(first, first + 8)) for side in sides]
            code = "vcmpngtps $3, $2, $1; vmovmskps $1, ${0:k}"
            own = builder.extract_value(builder.asm(kind, code, "=r,=x,x,x", parts, False), 0)
            bits = builder.or_(bits, builder.shl(own, _I64(first)))
        return bits

    return types.int64, emit


@operation
def above(left: Any, right: Any) -> Any:
    """Return a bit for each lane of floats, set if left > right."""
    return types.int64, lambda b, _, *values: _bits(b, b.fcmp_ordered(">", *values))


@operation
def select(bits: Any, if_set: Any, otherwise: Any) -> Any:
    """Take each lane from one of two vectors, as its bit says."""

    def emit(builder: Any, kind: Any, bits: Any, *vectors: Any) -> Any:
        return builder.select(_flags(builder, bits, kind.count), *vectors)

    return if_set, emit


@operation
def nonzero(vector: Any) -> Any:
    """Return a bit for each lane of integers, set unless the lane is zero."""
    return types.int64, lambda b, _, value: _bits(b, b.icmp_signed("!=", value, value.type(None)))


@operation
def lowest_bit(bits: Any) -> Any:
    """Return the position of the lowest bit that is set."""
    return types.int64, lambda builder, _, value: builder.cttz(value, ir.IntType(1)(1))


@operation
def count_bits(bits: Any) -> Any:
    """Return how many bits are set."""
    return types.int64, lambda builder, _, value: builder.ctpop(value)


def _exchanged(builder: Any, first: Any, second: Any, bit: int) -> tuple[Any, Any]:
    """Swap the first vector's lanes that have a bit set with the second's that do not."""
    size = first.type.count
    low = (size + lane - bit if lane & bit else lane for lane in range(size))
    high = (size + lane if lane & bit else lane + bit for lane in range(size))
    return shuffle(builder, first, second, low), shuffle(builder, first, second, high)


def _transposed(builder: Any, vectors: list[Any]) -> list[Any]:
    for bit in (1 << power for power in range(len(vectors).bit_length() - 1)):
        for low, high in ((n - bit, n) for n in range(len(vectors)) if n & bit):
            vectors[low], vectors[high] = _exchanged(builder, vectors[low], vectors[high], bit)
    return vectors


@operation
def totals(*vectors: Any) -> Any:
    """Add up the lanes of each of n vectors of floats, n a power of two, into a vector of n."""

    def emit(builder: Any, kind: Any, *values: Any) -> Any:
        while half := len(values) // 2:
            pairs = zip(values[:half], values[half:], strict=True)
            values = tuple(builder.fadd(*_exchanged(builder, *pair, half)) for pair in pairs)
        [sums] = values
        starts = range(0, sums.type.count, kind.count)
        parts = (shuffle(builder, sums, sums, range(at, at + kind.count)) for at in starts)
        return functools.reduce(builder.fadd, parts)

    return Vector(vectors[0].element, len(vectors)), emit


@operation
def transpose(*rows: Any) -> Any:
    """Turn n vectors of n lanes, n a power of two, into the tuple of their columns."""
    result = types.UniTuple(rows[0], len(rows))
    return result, lambda b, _, *values: cgutils.pack_array(b, _transposed(b, list(values)))


@operation
def transpose_square(array: Any, index: Any, side: Any) -> Any:
    """Transpose side × side consecutive elements in place."""
    size = side.literal_value

    def emit(builder: Any, _: Any, data: Any, index: Any, __: Any) -> None:
        kind = ir.VectorType(
            ir.FloatType() if array.dtype.bitwidth == 32 else ir.DoubleType(), size
        )
        starts = (builder.add(index, index.type(row * size)) for row in range(size))
        places = [_address(builder, data, start, kind) for start in starts]
        rows = [builder.load(place, align=1) for place in places]
        for place, column in zip(places, _transposed(builder, rows), strict=True):
            builder.store(column, place, align=1)

    return types.none, emit
