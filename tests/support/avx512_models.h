// The instructions of x86.h in plain C++, after Intel's manual, so that a CPU with only AVX2 can run the AVX-512
// programs. It is included just where x86.h would define them.
#define EACH_LANE(Result, value)                     \
    Result result;                                   \
    for (int i = 0; i < LANES; i++) result[i] = (value); \
    return result

typedef float four_floats __attribute__((vector_size(16)));
typedef short eight_shorts __attribute__((vector_size(16)));

static float from_bits(uint32_t bits) { return __builtin_bit_cast(float, bits); }

// Rounds to nearest even, takes a subnormal as zero, and makes a NaN quiet.
static uint16_t to_bfloat16(float x) {
    uint32_t bits = __builtin_bit_cast(uint32_t, x);
    if (x != x) return bits >> 16 | 0x40;
    if (!(bits & 0x7f800000)) return bits >> 16 & 0x8000;
    return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// The high halves first, with a rounding after each product is added.
static float add_pair_products(float sum, uint32_t a, uint32_t b) {
    sum = __builtin_fmaf(from_bits(a & 0xffff0000), from_bits(b & 0xffff0000), sum);
    return __builtin_fmaf(from_bits(a << 16), from_bits(b << 16), sum);
}

#define MODEL static __attribute__((noinline))
MODEL words vpmovzxwd(halves a) { EACH_LANE(words, a[i]); }
MODEL words vpmovzxbd(const octets *a) { EACH_LANE(words, (*a)[i]); }
MODEL halves vpmovsxbw(const octets *a) { EACH_LANE(halves, int8_t((*a)[i])); }
MODEL wide_halves vpmovsxbw(halves a) {
    wide_halves result;
    for (int i = 0; i < 2 * LANES; i++) result[i] = int8_t(a[i / 2] >> i % 2 * 8);
    return result;
}
MODEL halves vpmovdw(words a) { EACH_LANE(halves, a[i]); }
MODEL vec vcvtph2ps(halves a) { EACH_LANE(vec, __builtin_ia32_vcvtph2ps(eight_shorts{short(a[i])})[0]); }
MODEL halves vcvtps2ph(vec a) { EACH_LANE(halves, __builtin_ia32_vcvtps2ph(four_floats{a[i]}, 0)[0]); }
MODEL halves vcvtneps2bf16(vec a) { EACH_LANE(halves, to_bfloat16(a[i])); }
MODEL vec vsqrtps(vec a) { EACH_LANE(vec, __builtin_sqrtf(a[i])); }
MODEL vec vrsqrt14ps(vec a) { EACH_LANE(vec, 1 / __builtin_sqrtf(a[i])); }
MODEL vec vmaxps(vec a, vec b) { EACH_LANE(vec, a[i] > b[i] ? a[i] : b[i]); }
MODEL words vpmuludq(words a, words b) { EACH_LANE(words, uint64_t(a[i & ~1]) * b[i & ~1] >> 32 * (i & 1)); }
static inline vec vfmadd231ps(vec sum, vec a, vec b) { return sum + a * b; }
MODEL vec vdpbf16ps(vec sum, vec a, vec b) { EACH_LANE(vec, add_pair_products(sum[i], words(a)[i], words(b)[i])); }
MODEL words vpmaddwd(words a, words b) {
    EACH_LANE(words, uint32_t(int16_t(a[i]) * int16_t(b[i])) + int16_t(a[i] >> 16) * int16_t(b[i] >> 16));
}
MODEL words vpdpwssd(words sum, words a, words b) { return sum + vpmaddwd(a, b); }
MODEL void vmovntps(vec *target, vec a) { (uintptr_t)target % sizeof a ? __builtin_trap() : void(*target = a); }
MODEL void vmovntdq(halves *target, halves a) { (uintptr_t)target % sizeof a ? __builtin_trap() : void(*target = a); }
MODEL vec in_register(vec a) { return a; }
