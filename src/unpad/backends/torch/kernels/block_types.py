"""Decodes each block type, from the two arrays of a PackedMatrix.

Every type gives a run of 16 weights in one form: four words that hold a level in each byte, a scale
and an offset. A weight is level * scale + offset. The bit fields of four weights are thus taken
apart together, and the matmuls are written once for all types. FP8's bytes are floats, not levels.
"""

import triton
import triton.language as tl


@triton.jit
def read(bytes_, index, TYPE: tl.constexpr):
    """An element of the array of TYPE that starts at `bytes_`, widened to 32 bits."""
    value = tl.load(bytes_.to(tl.pointer_type(TYPE)) + index)
    return value.to(tl.float32 if TYPE.is_floating() else tl.uint32)


@triton.jit
def vector(quants, index):
    """16 bytes, in one load. Each is read once, so it need not stay in the cache."""
    words = quants.to(tl.pointer_type(tl.uint32)) + index * 4 + tl.arange(0, 4)[None, None, :]
    return tl.load(words, eviction_policy="evict_first")


@triton.jit
def fields(words, shift, BITS: tl.constexpr):
    """A bit field of each byte."""
    return (words >> shift) & (((1 << BITS) - 1) * 0x01010101)


@triton.jit
def spread(bits):
    """The low four bits, one to a byte."""
    return ((bits & 15) * 0x00204081) & 0x01010101


@triton.jit
def small(integer):
    """As a float, if it is below 2 ** 23. A GPU's conversions are slower than its additions."""
    return (integer | 0x4B000000).to(tl.float32, bitcast=True) - 8388608.0


@triton.jit
def fp8(words, TYPE: tl.constexpr):
    """The top byte's value, times 2 ** -120 for E4M3 and 2 ** -112 for E5M2.

    Before sm_89, Triton has no E4M3.
    """
    bits = words.to(tl.int32, bitcast=True) >> (4 if TYPE == "e4m3" else 3)
    bits = bits.to(tl.uint32, bitcast=True) & (0x87F00000 if TYPE == "e4m3" else 0x8FE00000)
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def negated(levels, signs, ZERO: tl.constexpr):
    """Reflects about ZERO the bytes whose byte in `signs` is 1. ZERO is a power of two."""
    return (levels ^ (signs * (2 * ZERO - 1))) + signs


@triton.jit
def with_parity(signs):
    """Seven signs, and the eighth that makes their number even."""
    signs &= 127
    parity = signs ^ (signs >> 4)
    parity ^= parity >> 2
    return signs | (((parity ^ (parity >> 1)) & 1) << 7)


@triton.jit
def from_e2m1(codes):
    """Twice each value, plus 16. The magnitudes 0 to 7 stand for 0, 1, 2, 3, 4, 6, 8 and 12."""
    size = fields(codes, 0, 3)
    extra = (size & (fields(size, 2, 1) * 3)) + (((size + 0x01010101) >> 2) & 0x02020202)
    return negated(size + extra + 0x10101010, fields(codes, 3, 1), 16)


@triton.jit
def from_codebook(codes, codebook):
    levels = read(codebook, codes & 15, tl.uint8)
    for byte in tl.static_range(1, 4):
        levels |= read(codebook, (codes >> (8 * byte)) & 15, tl.uint8) << (8 * byte)
    return levels


@triton.jit
def decode_nibbles(quants, header, codebook, unit, PART: tl.constexpr, TYPE: tl.constexpr):
    """The types whose 16 bytes hold 32 consecutive weights."""
    levels = fields(vector(quants, unit), 4 * PART, 4)
    if TYPE == "mxfp4":
        exponent = tl.maximum(read(header, 0, tl.uint8), 1) - 1
        levels, scale = from_e2m1(levels), (exponent << 23).to(tl.float32, bitcast=True)
    else:
        scale = read(header, 0, tl.float16)
    if TYPE == "q5_0" or TYPE == "q5_1":
        high = read(header, PART + (1 if TYPE == "q5_0" else 2), tl.uint16)
        levels |= spread(high >> (4 * tl.arange(0, 4)[None, None, :])) << 4
    if TYPE == "iq4_xs":
        low = (read(header, 4 + unit // 2, tl.uint8) >> (unit % 2 * 4)) & 15
        scale *= small(low | (((read(header, 1, tl.uint16) >> (2 * unit)) & 3) << 4)) - 32
    if TYPE == "iq4_nl" or TYPE == "iq4_xs":
        levels, offset = from_codebook(levels, codebook), scale * -128
    elif TYPE == "q4_1" or TYPE == "q5_1":
        offset = read(header, 1, tl.float16)
    else:
        offset = scale * (-8 if TYPE == "q4_0" else -16)
    return levels, scale, offset


@triton.jit
def decode_q4_k(quants, header, unit, PART: tl.constexpr, FIVE_BITS: tl.constexpr):
    levels = fields(vector(quants, unit + 2 * FIVE_BITS), 4 * PART, 4)
    if FIVE_BITS:
        levels |= fields(vector(quants, unit % 2) >> (unit // 2 * 2), PART, 1) << 4
    # Both parts' 6-bit sub-scales are in the low half of a word, and their minimums in the high.
    pair = unit // 2 % 2
    early = read(header, 2 + pair, tl.uint16) | (read(header, 4 + pair, tl.uint16) << 16)
    nibbles = read(header, 6 + pair, tl.uint16)
    late = (nibbles & 0x0F0F) | ((nibbles & 0xF0F0) << 12) | ((early >> 2) & 0x30303030)
    both = tl.where(unit < 4, early, late) >> (8 * PART)
    scale = read(header, 0, tl.float16) * small(both & 63)
    return levels, scale, -read(header, 1, tl.float16) * small((both >> 16) & 63)


@triton.jit
def decode_q6_k(quants, header, unit, PART: tl.constexpr):
    high = fields(vector(quants, 8 + unit // 4 * 2 + unit % 2) >> (unit & 2), 4 * PART, 2)
    levels = fields(vector(quants, unit), 4 * PART, 4) | (high << 4)
    sub_scale = small(read(header, unit // 4 * 8 + 4 * PART + unit % 4, tl.uint8) ^ 128) - 128
    scale = read(header, 8, tl.float16) * sub_scale
    return levels, scale, scale * -32


@triton.jit
def decode_two_bits(quants, header, unit, PART: tl.constexpr, TYPE: tl.constexpr):
    run = unit // 2 * 8 + 2 * PART + unit % 2
    levels = fields(vector(quants, unit + (2 if TYPE == "q3_k" else 0)), 2 * PART, 2)
    if TYPE == "q2_k":
        both = read(header, run, tl.uint8)
        scale = read(header, 8, tl.float16) * small(both & 15)
        offset = -read(header, 9, tl.float16) * small(both >> 4)
    elif TYPE == "q3_k":
        levels |= fields(vector(quants, unit % 2) >> (unit // 2 * 4), PART, 1) << 2
        low = (read(header, run % 8, tl.uint8) >> (run // 8 * 4)) & 15
        high = (read(header, 8 + run % 4, tl.uint8) >> (run // 4 * 2)) & 3
        scale = read(header, 6, tl.float16) * (small(low | (high << 4)) - 32)
        offset = scale * -4
    else:
        scale = read(header, 0, tl.float16)
        offset = -scale
    return levels, scale, offset


@triton.jit
def decode_nvfp4(quants, header, run, SCALED: tl.constexpr):
    word = tl.arange(0, 4)[None, None, :]
    codes = read(quants, 2 * run + word % 2, tl.uint32) >> (word // 2 * 4)
    bits = read(header, run, tl.uint8)
    # E4M3's bits are the top of a float16 that is 256 times smaller.
    half = (tl.where(bits == 127, 0, bits & 127) << 7).to(tl.uint16).to(tl.float16, bitcast=True)
    scale = half.to(tl.float32) * 128
    if SCALED:
        scale *= read(header, 1, tl.float32)
    return from_e2m1(codes), scale, scale * -16


@triton.jit
def decode_ternary(quants, header, run, TYPE: tl.constexpr):
    """The types whose weights are -1, 0 or 1 times a scale, or 2 in Q2_0."""
    word = tl.arange(0, 4)[None, None, :]
    if TYPE == "q1_0":
        levels = spread(read(quants, run, tl.uint16) >> (4 * word)) * 2
    elif TYPE == "q2_0":
        codes = read(quants, 4 * run + word, tl.uint8)
        codes |= codes << 12
        levels = fields(codes | (codes << 6), 0, 2)
    else:
        # Each byte is a fraction of 256, and its base-3 digits are weights.
        last = read(header, 0, tl.uint16) | (read(header, 1, tl.uint16) << 16)
        codes = tl.where(run == 15, last, vector(quants, tl.where(run < 10, run % 2, 2)))
        digit = tl.where(run == 15, word, tl.where(run < 10, run // 2, run - 10))
        power = tl.where(digit == 4, 81, (0x1B090301 >> (digit % 4 * 8)) & 255).to(tl.uint32)
        even = (((codes & 0x00FF00FF) * power) & 0x00FF00FF) * 3
        odd = ((((codes >> 8) & 0x00FF00FF) * power) & 0x00FF00FF) * 3
        levels = ((even >> 8) & 0x00030003) | (odd & 0x03000300)
    scale = read(header, 2 if TYPE == "tq1_0" else 0, tl.float16)
    return levels, scale, -scale


@triton.jit
def decode_iq1(quants, header, codebook, run, TYPE: tl.constexpr):
    word = tl.arange(0, 4)[None, None, :]
    eight = 2 * run + word // 2
    if TYPE == "iq1_s":
        rest = read(quants, 16 + run // 2, tl.uint16)
        high, lowered, sub_scale = rest >> (eight % 4 * 3), rest >> 15, rest >> 12
        scale = read(header, 0, tl.float16)
    else:
        high = read(quants, 32 + run, tl.uint8) >> (word // 2 * 4)
        lowered, sub_scale = (high >> 3) & 1, read(header, run // 4, tl.uint16) >> (run % 4 * 3)
        bits = read(header, 0, tl.uint16) >> 12
        for quarter in tl.static_range(1, 4):
            bits |= (read(header, quarter, tl.uint16) >> 12) << (4 * quarter)
        scale = bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
    entry = read(quants, eight, tl.uint8) | ((high & 7) << 8)
    levels = read(codebook, 2 * entry + word % 2, tl.uint32) - lowered * 0x02020202
    scale *= small(2 * (sub_scale & 7) + 1) * 0.125
    return levels, scale, scale * -128


@triton.jit
def decode_grid(quants, header, codebook, run, TYPE: tl.constexpr):
    """IQ2 and IQ3: an entry of the codebook is eight magnitudes or four, and signs come apart."""
    word = tl.arange(0, 4)[None, None, :]
    four, eight, block = 4 * run + word, 2 * run + word // 2, run // 2
    if TYPE == "iq2_xxs":
        entry = read(quants, 8 * block + eight % 4, tl.uint8)
        rest = read(quants, 2 * block + 1, tl.uint32)
        signs, sub_scale = with_parity(rest >> (eight % 4 * 7)), rest >> 28
    elif TYPE == "iq2_xs":
        rest = read(quants, eight, tl.uint16)
        entry, signs = rest & 511, with_parity(rest >> 9)
        sub_scale = read(header, 2 + block, tl.uint8) >> (run % 2 * 4)
    elif TYPE == "iq2_s":
        high = (read(header, 2 + block, tl.uint8) >> (eight % 4 * 2)) & 3
        entry, signs = (
            read(quants, eight, tl.uint8) | (high << 8),
            read(quants, 32 + eight, tl.uint8),
        )
        sub_scale = read(header, 10 + block, tl.uint8) >> (run % 2 * 4)
    elif TYPE == "iq3_xxs":
        entry, rest = read(quants, four, tl.uint8), read(quants, 16 + block, tl.uint32)
        signs, sub_scale = with_parity(rest >> (eight % 4 * 7)), rest >> 28
    else:
        tl.static_assert(TYPE == "iq3_s")
        high = (read(header, 2 + block, tl.uint8) >> (four % 8)) & 1
        entry, signs = (
            read(quants, four, tl.uint8) | (high << 8),
            read(header, 10 + eight, tl.uint8),
        )
        sub_scale = read(header, 42 + block // 2, tl.uint8) >> (block % 2 * 4)
    scale = read(header, 0, tl.float16) * small(2 * (sub_scale & 15) + 1)
    if TYPE == "iq3_xxs":
        scale *= 0.25
    elif TYPE != "iq3_s":
        entry, scale = 2 * entry + word % 2, scale * 0.125
    levels = negated(read(codebook, entry, tl.uint32), spread(signs >> (word % 2 * 4)), 128)
    return levels, scale, scale * -128


@triton.jit
def decode_integers(
    quants, header, unit, PART: tl.constexpr, BITS: tl.constexpr, TYPE: tl.constexpr
):
    """The `Grouped` types, by the type of their scales and zero points."""
    if TYPE == "int_f16":
        scale, zero = read(header, 0, tl.float16), read(header, 1, tl.float16)
    elif TYPE == "int_bf16":
        both = read(header, 0, tl.uint32)
        scale = (both << 16).to(tl.float32, bitcast=True)
        zero = (both & 0xFFFF0000).to(tl.float32, bitcast=True)
    else:
        scale, zero = read(header, 0, tl.float32), read(header, 1, tl.float32)
    return fields(vector(quants, unit), BITS * PART, BITS), scale, -zero * scale


@triton.jit
def decode(
    quants, header, codebook, unit, PART: tl.constexpr, PARTS: tl.constexpr, TYPE: tl.constexpr
):
    """Levels [1, units, 4], and scales and offsets [1, units, 1], of one part of each unit.

    `quants` and `header` point to the unit's block, and `unit` counts from that block's start.
    """
    if TYPE == "q8_0":
        scale = read(header, 0, tl.float16)
        levels, offset = vector(quants, unit) ^ 0x80808080, scale * -128
    elif (TYPE == "int_f16" or TYPE == "int_bf16") or TYPE == "int_f32":
        levels, scale, offset = decode_integers(quants, header, unit, PART, 8 // PARTS, TYPE)
    elif TYPE == "e4m3" or TYPE == "e5m2":
        levels, scale = vector(quants, unit), read(header, 0, tl.float32)
        offset = tl.zeros_like(scale)
    elif TYPE == "q4_k" or TYPE == "q5_k":
        levels, scale, offset = decode_q4_k(quants, header, unit, PART, TYPE == "q5_k")
    elif TYPE == "q6_k":
        levels, scale, offset = decode_q6_k(quants, header, unit, PART)
    elif (TYPE == "q2_k" or TYPE == "q3_k") or TYPE == "tq2_0":
        levels, scale, offset = decode_two_bits(quants, header, unit, PART, TYPE)
    elif TYPE == "nvfp4" or TYPE == "nvfp4_scaled":
        levels, scale, offset = decode_nvfp4(quants, header, unit, TYPE == "nvfp4_scaled")
    elif (TYPE == "q1_0" or TYPE == "q2_0") or TYPE == "tq1_0":
        levels, scale, offset = decode_ternary(quants, header, unit, TYPE)
    elif TYPE == "iq1_s" or TYPE == "iq1_m":
        levels, scale, offset = decode_iq1(quants, header, codebook, unit, TYPE)
    elif (
        TYPE == "iq2_xxs"
        or TYPE == "iq2_xs"
        or TYPE == "iq2_s"
        or TYPE == "iq3_xxs"
        or TYPE == "iq3_s"
    ):
        levels, scale, offset = decode_grid(quants, header, codebook, unit, TYPE)
    else:
        levels, scale, offset = decode_nibbles(quants, header, codebook, unit, PART, TYPE)
    return levels, scale, offset
