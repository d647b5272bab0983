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
    largest: int  # the codes run from −largest − 1 to this
    accumulates: bool = True
    offset: int = 0  # that one side's codes must carry, as the CPU takes them to be unsigned
    sums: int = 1  # in a lane


INSTRUCTIONS = (  # the fastest first
    Instruction("avx512vnni", "llvm.x86.avx512.vpdpbusd.512", 16, 4, 127, offset=128),
    Instruction("avxvnni", "llvm.x86.avx512.vpdpbusd.256", 8, 4, 127, offset=128),
    Instruction("avx512bw", "llvm.x86.avx512.pmaddw.d.512", 16, 2, 2047, accumulates=False),
    Instruction("avx2", "llvm.x86.avx2.pmadd.wd", 8, 2, 2047, accumulates=False),
    Instruction("dotprod", "llvm.aarch64.neon.sdot.v4i32.v16i8", 4, 4, 127),
)
DOT = next((instruction for instruction in INSTRUCTIONS if cpu_has(instruction.feature)), None)

# AVX2 multiplies bytes too, but into two sums of 16 bits. Two products of these codes just fit.
SHORT_DOT = Instruction("avx2", "llvm.x86.avx2.pmadd.ub.sw", 8, 4, 89, False, offset=90, sums=2)
USABLE = [each for each in (SHORT_DOT, DOT) if DOT and each and each.feature == DOT.feature]

# A tile's sums stay in registers: 24 of the 32 of AVX-512 or Arm, or 12 of the 16 of AVX2.
TILE = 6  # test rows
STRIP = 64 if cpu_has("avx512f") else 16  # train rows


def _operation_of(instruction: Any) -> Any:
    def emit(builder: Any, kind: Any, sums: Any, word: Any, words: Any) -> Any:
        def divided(parts: int) -> ir.VectorType:
            return ir.VectorType(ir.IntType(32 // parts), parts * instruction.lanes)

        codes, result, parts = divided(instruction.codes), divided(instruction.sums), []
        left = builder.bitcast(repeat(builder, word, instruction.lanes), codes)
        for first in range(0, kind.count, instruction.lanes):
            lanes = range(first, first + instruction.lanes)
            right = builder.bitcast(shuffle(builder, words, words, lanes), codes)
            before = builder.bitcast(shuffle(builder, sums, sums, lanes), result)
            if instruction.accumulates:
                after = call(builder, instruction.intrinsic, result, before, left, right)
            else:
                products = call(builder, instruction.intrinsic, result, left, right)
                after = builder.add(before, products)
            parts.append(builder.bitcast(after, divided(1)))
        while len(parts) > 1:
            lanes = range(2 * parts[0].type.count)
            pairs = zip(parts[::2], parts[1::2], strict=True)
            parts = [shuffle(builder, *pair, lanes) for pair in pairs]
        return parts[0]

    return operation(lambda sums, word, words: (sums, emit))


# Each takes (sums, word, words), and adds to each lane the dot product of the word's codes with
# that lane's. The sums wrap around, so only their final values need fit.
dot, short_dot = _operation_of(DOT), _operation_of(SHORT_DOT)
