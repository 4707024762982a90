"""Numbers on which the Triton kernels and the code beside them must agree."""

# Odd 64-bit constants, as signed integers: the golden ratio and SplitMix64's multipliers.
STRIDE = 0x9E3779B97F4A7C15 - 2**64
MIX_A = 0xBF58476D1CE4E5B9 - 2**64
MIX_B = 0x94D049BB133111EB - 2**64

DIGEST_TILE_BYTES = 1 << 15
FEW = 16  # Tensors that the digest kernel takes in its arguments, with no table.
# Triton specializes on the integers in a tuple. To it, `OPAQUE + 2 * n` looks alike for every n.
OPAQUE = 2**62 + 1

# Bin `i` takes the fp32 numbers with exponents 8i to 8i + 7, as whole multiples of 2^(8i - 150).
# Each adds less than 2^31, so 2^32 of them fit. The last two bins count infinities and NaNs.
FINITE_BINS = 32
BINS = FINITE_BINS + 2

FP16_TINY = 2.0**-16  # Below this, half an fp16 step is more than 2^15 fp32 steps.
