"""The integer dot product, on each CPU that has one. Nothing else differs between them."""

from typing import Any, NamedTuple

from llvmlite import ir

from knnpipe.jit import cpu_has
from knnpipe.search.simd import call, operation, repeat, shuffle


class Instruction(NamedTuple):
    """It multiplies the codes in a 32-bit word with those in each lane, and adds them up."""

    feature: str
    intrinsic: str
    lanes: int
    codes: int  # in a word
    accumulates: bool = True
    offset: int = 0  # that one side's codes must carry, as the CPU takes them to be unsigned


INSTRUCTIONS = (  # the fastest first
    Instruction("avx512vnni", "llvm.x86.avx512.vpdpbusd.512", 16, 4, offset=128),
    Instruction("avxvnni", "llvm.x86.avx512.vpdpbusd.256", 8, 4, offset=128),
    Instruction("avx512bw", "llvm.x86.avx512.pmaddw.d.512", 16, 2, accumulates=False),
    Instruction("avx2", "llvm.x86.avx2.pmadd.wd", 8, 2, accumulates=False),
    Instruction("dotprod", "llvm.aarch64.neon.sdot.v4i32.v16i8", 4, 4),
)
DOT = next((instruction for instruction in INSTRUCTIONS if cpu_has(instruction.feature)), None)

# A tile's sums stay in registers: 24 of the 32 of AVX-512 or Arm, or 12 of the 16 of AVX2.
TILE = 6  # test rows
STRIP = 64 if cpu_has("avx512f") else 16  # train rows


@operation
def dot(sums: Any, word: Any, words: Any) -> Any:
    """Add to each lane the dot product of a word's codes with that lane's.

    The sums wrap around, so only their final values need fit in 32 bits.
    """

    def emit(builder: Any, kind: Any, sums: Any, word: Any, words: Any) -> Any:
        assert DOT is not None
        ints = ir.VectorType(kind.element, DOT.lanes)
        codes = ir.VectorType(ir.IntType(32 // DOT.codes), DOT.codes * DOT.lanes)
        left, parts = builder.bitcast(repeat(builder, word, DOT.lanes), codes), []
        for first in range(0, kind.count, DOT.lanes):
            lanes = range(first, first + DOT.lanes)
            right = builder.bitcast(shuffle(builder, words, words, lanes), codes)
            before = shuffle(builder, sums, sums, lanes)
            if DOT.accumulates:
                parts.append(call(builder, DOT.intrinsic, ints, before, left, right))
            else:
                parts.append(builder.add(before, call(builder, DOT.intrinsic, ints, left, right)))
        while len(parts) > 1:
            lanes = range(2 * parts[0].type.count)
            pairs = zip(parts[::2], parts[1::2], strict=True)
            parts = [shuffle(builder, *pair, lanes) for pair in pairs]
        return parts[0]

    return sums, emit
