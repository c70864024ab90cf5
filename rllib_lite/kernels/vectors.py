"""The operations that are written as LLVM's own: blocks of vectors, and atomic counters.

Arrays are flat, and each comes with the position of its first entry. Nothing checks bounds.
"""

from collections.abc import Callable
from typing import Any

import numba.extending
from llvmlite import ir
from numba.core import cgutils

from rllib_lite.kernels.layout import LANES, ROWS

intrinsic: Any = numba.extending.intrinsic  # Its types do not drop the first argument.
_VECTOR = ir.VectorType(ir.FloatType(), LANES)
_INT, _INDEX = ir.IntType(64), ir.IntType(32)
_Generate = Callable[..., Any]


def _typed(result: Any, kinds: tuple[Any, ...], generate: _Generate) -> tuple[Any, _Generate]:
    """An intrinsic whose `generate` takes the context, the builder, and pointers for arrays."""

    def lowered(context: Any, build: Any, signature: Any, values: Any) -> Any:
        plain = [
            context.make_array(kind)(context, build, value).data
            if isinstance(kind, numba.types.Array)
            else value
            for kind, value in zip(signature.args, values, strict=True)
        ]
        return generate(context, build, *plain) or context.get_dummy_value()

    return result(
        *(numba.int64 if isinstance(k, numba.types.Integer) else k for k in kinds)
    ), lowered


def _ints(count: int) -> Any:
    return numba.types.UniTuple(numba.int64, count)


def _vector_at(build: Any, array: Any, at: Any, row: Any, stride: Any, column: int = 0) -> Any:
    offset = build.add(build.add(at, build.mul(row, stride)), _INT(LANES * column))
    return build.bitcast(build.gep(array, [offset]), _VECTOR.as_pointer())


def _shuffled(build: Any, first: Any, second: Any, picks: list[int]) -> Any:
    return build.shuffle_vector(first, second, ir.Constant(ir.VectorType(_INDEX, LANES), picks))


def _block_of(vectors: int) -> Any:
    """c[ROWS, vectors * LANES] is, or with `adds` grows by, a[ROWS, depth] times b[depth, ...].

    `b_is` and `c_is` are a position and the step between rows. `a_is` has that between columns too.
    """

    def generate(context: Any, build: Any, *given: Any) -> None:
        depth, a, a_is, b, b_is, c, c_is, adds = given
        (a_at, a_row, a_step), (b_at, b_row), (c_at, c_row) = (
            cgutils.unpack_tuple(build, own) for own in (a_is, b_is, c_is)
        )
        kind = ir.FunctionType(_VECTOR, [_VECTOR] * 3)
        fma = cgutils.get_or_insert_function(build.module, kind, f"llvm.fma.v{LANES}f32")
        zero = ir.Constant(_VECTOR, None)
        # AVX-512 holds the whole block in registers, and others one column of vectors at a time.
        together = vectors if "+avx512f" in context.codegen().magic_tuple()[2] else 1
        for first in range(0, vectors, together):
            columns = range(first, first + together)
            sums = {
                (i, j): cgutils.alloca_once_value(build, zero) for i in range(ROWS) for j in columns
            }
            with cgutils.for_range(build, depth) as loop:
                line = {
                    j: build.load(_vector_at(build, b, b_at, loop.index, b_row, j), align=4)
                    for j in columns
                }
                start = build.add(a_at, build.mul(loop.index, a_step))
                for i in range(ROWS):
                    one = build.load(build.gep(a, [build.add(start, build.mul(a_row, _INT(i)))]))
                    spread = _shuffled(
                        build, build.insert_element(zero, one, _INDEX(0)), zero, [0] * LANES
                    )
                    for j in columns:
                        total = build.call(fma, [spread, line[j], build.load(sums[i, j])])
                        build.store(total, sums[i, j])
            places = {(i, j): _vector_at(build, c, c_at, _INT(i), c_row, j) for i, j in sums}
            with build.if_then(adds):
                for cell, total in sums.items():
                    build.store(
                        build.fadd(build.load(total), build.load(places[cell], align=4)), total
                    )
            for cell, total in sums.items():
                build.store(build.load(total), places[cell], align=4)

    @intrinsic
    def block(
        _: Any, depth: Any, a: Any, a_is: Any, b: Any, b_is: Any, c: Any, c_is: Any, adds: Any
    ) -> Any:
        kinds = depth, a, _ints(3), b, _ints(2), c, _ints(2), numba.boolean
        return _typed(numba.void, kinds, generate)

    return block


wide_block, narrow_block = _block_of(4), _block_of(1)


@intrinsic
def turn_square(_: Any, a: Any, a_at: Any, a_row: Any, b: Any, b_at: Any, b_row: Any) -> Any:
    """b[LANES, LANES] is a[LANES, LANES] transposed."""

    def generate(context: Any, build: Any, *given: Any) -> None:
        a, a_at, a_row, b, b_at, b_row = given
        half = LANES // 2
        rows = [
            build.load(_vector_at(build, a, a_at, _INT(i), a_row), align=4) for i in range(LANES)
        ]
        for _ in range(half.bit_length()):  # Each perfect shuffle moves one bit of the indices.
            rows = [
                _shuffled(
                    build,
                    rows[i],
                    rows[i + half],
                    [n + k for n in range(at, at + half) for k in (0, LANES)],
                )
                for i in range(half)
                for at in (0, half)
            ]
        for i, row in enumerate(rows):
            build.store(row, _vector_at(build, b, b_at, _INT(i), b_row), align=4)

    return _typed(numba.void, (a, a_at, a_row, b, b_at, b_row), generate)


@intrinsic
def multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c in float32, rounded once on every CPU."""
    return _typed(numba.float32, (numba.float32,) * 3, lambda _, build, *terms: build.fma(*terms))


@intrinsic
def read_counter(_: Any, counters: Any, at: Any) -> Any:
    def generate(context: Any, build: Any, counters: Any, at: Any) -> Any:
        return build.load_atomic(build.gep(counters, [at]), "seq_cst", 8)

    return _typed(numba.int64, (counters, at), generate)


@intrinsic
def count_up(_: Any, counters: Any, at: Any) -> Any:
    def generate(context: Any, build: Any, counters: Any, at: Any) -> Any:
        return build.atomic_rmw("add", build.gep(counters, [at]), _INT(1), "seq_cst")

    return _typed(numba.int64, (counters, at), generate)


@intrinsic
def count_up_from(_: Any, counters: Any, at: Any, expected: Any) -> Any:
    """Only if the counter is as `expected`. Returns whether it was."""

    def generate(context: Any, build: Any, counters: Any, at: Any, expected: Any) -> Any:
        place, following = build.gep(counters, [at]), build.add(expected, _INT(1))
        return build.extract_value(build.cmpxchg(place, expected, following, "seq_cst"), 1)

    return _typed(numba.boolean, (counters, at, expected), generate)


give_way = numba.types.ExternalFunction("sched_yield", numba.int32())
