"""The operations that are written directly in LLVM IR: SIMD blocks and atomic counters.

`dense.py` builds its matrix products from the blocks, and `scheduling.py` uses the counters. Each
operation is a Numba intrinsic, whose `generate` function emits instructions at compile time.
Arrays are flat, and each comes with the position of its first entry. Nothing checks bounds.
"""

import itertools
from collections.abc import Callable
from typing import Any

import numba.extending
from llvmlite import ir
from numba.core import cgutils

from rllib_lite.kernels.layout import LANES, ROWS

# Typed as Any, since callers do not pass an intrinsic's first argument and Numba's types say so.
intrinsic: Any = numba.extending.intrinsic
_VECTOR = ir.VectorType(ir.FloatType(), LANES)
_INT64 = ir.IntType(64)
_INT32 = ir.IntType(32)
_Generate = Callable[..., Any]


def _definition(
    result_type: Any, argument_types: tuple[Any, ...], generate: _Generate
) -> tuple[Any, _Generate]:
    """The signature and the code generator that an intrinsic must return.

    `generate` is called with Numba's context, the IR builder and the intrinsic's arguments.
    Among those, every array is a pointer to its data, and every integer has 64 bits.
    """

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        operands = []
        for numba_type, argument in zip(signature.args, arguments, strict=True):
            if isinstance(numba_type, numba.types.Array):
                operands.append(context.make_array(numba_type)(context, builder, argument).data)
            else:
                operands.append(argument)
        return generate(context, builder, *operands) or context.get_dummy_value()

    widened_types = [
        numba.int64 if isinstance(numba_type, numba.types.Integer) else numba_type
        for numba_type in argument_types
    ]
    return result_type(*widened_types), lower


def _vector_pointer(
    builder: Any, array: Any, start: Any, row: Any, stride: Any, vector: int = 0
) -> Any:
    """A pointer to the vector at `array[start + row * stride + vector * LANES]`."""
    row_start = builder.add(start, builder.mul(row, stride))
    offset = builder.add(row_start, _INT64(LANES * vector))
    return builder.bitcast(builder.gep(array, [offset]), _VECTOR.as_pointer())


def _shuffle(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    """A vector of the given `lanes`, which count through `first` and then through `second`."""
    mask = ir.Constant(ir.VectorType(_INT32, len(lanes)), lanes)
    return builder.shuffle_vector(first, second, mask)


def _has_avx512(context: Any) -> bool:
    """Whether the CPU that Numba compiles for has AVX-512, with its 32 registers of 16 floats."""
    return "+avx512f" in context.codegen().magic_tuple()[2]


def _transposed(builder: Any, rows: list[Any]) -> list[Any]:
    """The rows of the transpose of a square, whose side is a power of two.

    Each round swaps one bit of the row's index with the same bit of the column's.
    """
    side = len(rows)
    rows = list(rows)
    bit = 1
    while bit < side:
        upper_lanes = [side + lane - bit if lane & bit else lane for lane in range(side)]
        lower_lanes = [side + lane if lane & bit else lane + bit for lane in range(side)]
        for i in range(side):
            if not i & bit:
                upper = rows[i]
                lower = rows[i + bit]
                rows[i] = _shuffle(builder, upper, lower, upper_lanes)
                rows[i + bit] = _shuffle(builder, upper, lower, lower_lanes)
        bit *= 2
    return rows


def _broadcast(builder: Any, scalar: Any) -> Any:
    """A vector with `scalar` in every lane."""
    zeros = ir.Constant(_VECTOR, None)
    return _shuffle(builder, builder.insert_element(zeros, scalar, _INT32(0)), zeros, [0] * LANES)


def _product_block(vectors: int) -> Any:
    """Make the intrinsic for one block of a matrix product, `vectors` SIMD vectors wide.

    The intrinsic computes c[ROWS, vectors * LANES] = a[ROWS, depth] @ b[depth, vectors * LANES],
    or adds that to c if `accumulate`. `a_view` is (start, row stride, column stride). `b_view` and
    `c_view` are (start, row stride), since their rows are contiguous.
    """

    def generate(context: Any, builder: Any, *operands: Any) -> None:
        depth, a, a_view, b, b_view, c, c_view, accumulate = operands
        a_start, a_row_stride, a_column_stride = cgutils.unpack_tuple(builder, a_view)
        b_start, b_stride = cgutils.unpack_tuple(builder, b_view)
        c_start, c_stride = cgutils.unpack_tuple(builder, c_view)
        fma_type = ir.FunctionType(_VECTOR, [_VECTOR] * 3)
        fma = cgutils.get_or_insert_function(builder.module, fma_type, f"llvm.fma.v{LANES}f32")
        zeros = ir.Constant(_VECTOR, None)

        # AVX-512 holds the whole block in registers, and other CPUs one column of vectors.
        columns_per_pass = vectors if _has_avx512(context) else 1
        for first in range(0, vectors, columns_per_pass):
            columns = range(first, first + columns_per_pass)
            cells = [(i, j) for i in range(ROWS) for j in columns]
            sums = {cell: cgutils.alloca_once_value(builder, zeros) for cell in cells}

            # For each k below depth: sums[i, j] += a[i, k] * b[k, j].
            with cgutils.for_range(builder, depth) as loop:
                b_row = {}
                for j in columns:
                    pointer = _vector_pointer(builder, b, b_start, loop.index, b_stride, j)
                    b_row[j] = builder.load(pointer, align=4)
                a_column = builder.add(a_start, builder.mul(loop.index, a_column_stride))
                for i in range(ROWS):
                    a_position = builder.add(a_column, builder.mul(a_row_stride, _INT64(i)))
                    a_entry = _broadcast(builder, builder.load(builder.gep(a, [a_position])))
                    for j in columns:
                        total = builder.call(fma, [a_entry, b_row[j], builder.load(sums[i, j])])
                        builder.store(total, sums[i, j])

            c_pointers = {
                (i, j): _vector_pointer(builder, c, c_start, _INT64(i), c_stride, j)
                for i, j in cells
            }
            with builder.if_then(accumulate):
                for cell in cells:
                    product = builder.load(sums[cell])
                    previous = builder.load(c_pointers[cell], align=4)
                    builder.store(builder.fadd(product, previous), sums[cell])
            for cell in cells:
                builder.store(builder.load(sums[cell]), c_pointers[cell], align=4)

    @intrinsic
    def block(
        _: Any,
        depth: Any,
        a: Any,
        a_view: Any,
        b: Any,
        b_view: Any,
        c: Any,
        c_view: Any,
        accumulate: Any,
    ) -> Any:
        triple = numba.types.UniTuple(numba.int64, 3)
        pair = numba.types.UniTuple(numba.int64, 2)
        argument_types = (depth, a, triple, b, pair, c, pair, numba.boolean)
        return _definition(numba.void, argument_types, generate)

    return block


wide_block = _product_block(4)
narrow_block = _product_block(1)


@intrinsic
def transpose_square(
    _: Any, a: Any, a_start: Any, a_stride: Any, b: Any, b_start: Any, b_stride: Any
) -> Any:
    """Write the transpose of a[LANES, LANES] to b[LANES, LANES]."""

    def generate(context: Any, builder: Any, *operands: Any) -> None:
        a, a_start, a_stride, b, b_start, b_stride = operands
        # A square must fit in the registers, so without AVX-512 it is moved in four quarters.
        side = LANES if _has_avx512(context) else LANES // 2
        row_type = ir.VectorType(ir.FloatType(), side)

        def pointer(array: Any, start: Any, stride: Any, row: int, column: int) -> Any:
            offset = builder.add(builder.mul(stride, _INT64(row)), _INT64(column))
            entry = builder.gep(array, [builder.add(start, offset)])
            return builder.bitcast(entry, row_type.as_pointer())

        for top, left in itertools.product(range(0, LANES, side), repeat=2):
            sources = [pointer(a, a_start, a_stride, top + i, left) for i in range(side)]
            rows = [builder.load(source, align=4) for source in sources]
            for i, row in enumerate(_transposed(builder, rows)):
                builder.store(row, pointer(b, b_start, b_stride, left + i, top), align=4)

    return _definition(numba.void, (a, a_start, a_stride, b, b_start, b_stride), generate)


@intrinsic
def multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c in float32, rounded once on every CPU."""

    def generate(context: Any, builder: Any, a: Any, b: Any, c: Any) -> Any:
        return builder.fma(a, b, c)

    return _definition(numba.float32, (numba.float32,) * 3, generate)


@intrinsic
def atomic_read(_: Any, counters: Any, index: Any) -> Any:
    """Read `counters[index]` atomically."""

    def generate(context: Any, builder: Any, counters: Any, index: Any) -> Any:
        return builder.load_atomic(builder.gep(counters, [index]), "seq_cst", 8)

    return _definition(numba.int64, (counters, index), generate)


@intrinsic
def atomic_increment(_: Any, counters: Any, index: Any) -> Any:
    """Add 1 to `counters[index]` atomically."""

    def generate(context: Any, builder: Any, counters: Any, index: Any) -> Any:
        return builder.atomic_rmw("add", builder.gep(counters, [index]), _INT64(1), "seq_cst")

    return _definition(numba.int64, (counters, index), generate)


@intrinsic
def compare_and_increment(_: Any, counters: Any, index: Any, expected: Any) -> Any:
    """Add 1 to `counters[index]` atomically if it equals `expected`. Returns whether it did."""

    def generate(context: Any, builder: Any, counters: Any, index: Any, expected: Any) -> Any:
        pointer = builder.gep(counters, [index])
        incremented = builder.add(expected, _INT64(1))
        outcome = builder.cmpxchg(pointer, expected, incremented, "seq_cst")
        return builder.extract_value(outcome, 1)

    return _definition(numba.boolean, (counters, index, expected), generate)


sched_yield = numba.types.ExternalFunction("sched_yield", numba.int32())
"""The C library's call that lets another thread run on this core."""
