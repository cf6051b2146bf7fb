// Vector types in GCC's notation, and the x86 instructions that the notation cannot express.
// <immintrin.h> has them too, but parsing it takes longer than compiling a whole kernel.
#include <stdint.h>

#define VECTOR(name, item, count) \
    typedef item name __attribute__((vector_size(sizeof(item) * (count)), aligned(1), may_alias))
VECTOR(vec, float, LANES);
VECTOR(words, uint32_t, LANES);
VECTOR(integers, int32_t, LANES);
VECTOR(halves, uint16_t, LANES);
VECTOR(octets, uint8_t, LANES);
VECTOR(wide_halves, uint16_t, 2 * LANES);
VECTOR(wide_octets, uint8_t, 4 * LANES);

#define INLINE static inline __attribute__((always_inline))
#define expm1f __builtin_expm1f
#define sqrtf __builtin_sqrtf

#if LANES == 8
static constexpr integers LANE = {0, 1, 2, 3, 4, 5, 6, 7};
#else
static constexpr integers LANE = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
#endif

#ifdef X86_MODELS  // the tests supply each instruction in plain C++, to run AVX-512 programs on any machine
#include X86_MODELS
#else
#define UNARY(instruction, Result, Operand, operands, constraint)               \
    INLINE Result instruction(Operand a) {                                      \
        Result result;                                                          \
        asm(#instruction " " operands : "=v"(result) : constraint(a));          \
        return result;                                                          \
    }
UNARY(vpmovzxwd, words, halves, "%1, %0", "vm")
UNARY(vpmovsxbw, wide_halves, halves, "%1, %0", "vm")  // for two vectors' worth of bytes
UNARY(vpmovdw, halves, words, "%1, %0", "v")
UNARY(vcvtph2ps, vec, halves, "%1, %0", "vm")
UNARY(vcvtps2ph, halves, vec, "$0, %1, %0", "v")  // $0: round to nearest even
UNARY(vcvtneps2bf16, halves, vec, "%1, %0", "v")
UNARY(vsqrtps, vec, vec, "%1, %0", "v")
UNARY(vrsqrtps, vec, vec, "%1, %0", "v")  // AVX2 only: good to 11 bits, and takes a subnormal as zero
UNARY(vrsqrt14ps, vec, vec, "%1, %0", "v")

INLINE words vpmovzxbd(const octets *a) {
    words result;
    asm("vpmovzxbd %1, %0" : "=v"(result) : "m"(*a));
    return result;
}

INLINE halves vpmovsxbw(const octets *a) {
    halves result;
    asm("vpmovsxbw %1, %0" : "=v"(result) : "m"(*a));
    return result;
}

// The larger of each pair of lanes, or `b` where either is NaN.
INLINE vec vmaxps(vec a, vec b) {
    vec result;
    asm("vmaxps %2, %1, %0" : "=v"(result) : "v"(a), "vm"(b));
    return result;
}

// The 64-bit products of the even lanes.
INLINE words vpmuludq(words a, words b) {
    words result;
    asm("vpmuludq %2, %1, %0" : "=v"(result) : "v"(a), "vm"(b));
    return result;
}

// Left to choose among the three forms, g++ moves a large tile's sums from register to register, and spills some.
INLINE vec vfmadd231ps(vec sum, vec a, vec b) {
    asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}

// Adds to each lane the dot product of two pairs of bfloat16 values.
INLINE vec vdpbf16ps(vec sum, vec a, vec b) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}

// In each lane, the dot product of two pairs of signed 16-bit integers.
INLINE words vpmaddwd(words a, words b) {
    words result;
    asm("vpmaddwd %2, %1, %0" : "=v"(result) : "v"(a), "v"(b));
    return result;
}

// The same, added to a sum. It is part of VNNI, which every CPU with AVX-512 BF16 has.
INLINE words vpdpwssd(words sum, words a, words b) {
    asm volatile("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}

// Stores that bypass the cache. The target must be aligned to its own size.
INLINE void vmovntps(vec *target, vec a) { asm("vmovntps %1, %0" : "=m"(*target) : "v"(a)); }
INLINE void vmovntdq(halves *target, halves a) { asm("vmovntdq %1, %0" : "=m"(*target) : "v"(a)); }

INLINE vec in_register(vec a) {
    asm("" : "+v"(a));
    return a;
}
#endif

INLINE void stream(vec *target, vec a) {
    if (__builtin_expect((uintptr_t)target % sizeof a, 0)) *target = a;
    else vmovntps(target, a);
}

INLINE void stream(halves *target, halves a) {
    if (__builtin_expect((uintptr_t)target % sizeof a, 0)) *target = a;
    else vmovntdq(target, a);
}

extern "C" int mincore(void *start, unsigned long length, unsigned char *pages) noexcept;

// Whether the page that holds this address has memory behind it yet.
INLINE bool is_resident(const void *address) {
    unsigned char page = 0;
    return mincore((void *)((uintptr_t)address & -4096), 1, &page) == 0 && page & 1;
}

INLINE void sfence() { asm volatile("sfence" ::: "memory"); }

#if LANES == 8
// AVX2 moves bfloat16 with one byte shuffle, where widening and shifting take two instructions.
INLINE vec spread_high_halves(const halves *source) {
    constexpr uint8_t Z = 0x80;  // selects zero
    constexpr wide_octets order = {Z, Z, 0, 1, Z, Z, 2,  3,  Z, Z, 4,  5,  Z, Z, 6,  7,
                                   Z, Z, 8, 9, Z, Z, 10, 11, Z, Z, 12, 13, Z, Z, 14, 15};
    vec result;
    asm("vbroadcasti128 %1, %0" : "=x"(result) : "m"(*source));
    asm("vpshufb %2, %1, %0" : "=x"(result) : "x"(result), "xm"(order));
    return result;
}

INLINE halves gather_high_halves(words a) {
    constexpr wide_octets order = {2, 3, 6, 7, 10, 11, 14, 15, 0, 0, 0, 0, 0, 0, 0, 0,
                                   2, 3, 6, 7, 10, 11, 14, 15, 0, 0, 0, 0, 0, 0, 0, 0};
    halves result;
    asm("vpshufb %2, %1, %0" : "=x"(a) : "x"(a), "xm"(order));
    asm("vpermq $8, %1, %t0" : "=x"(result) : "x"(a));
    return result;
}

INLINE octets gather_low_octets(words a) {
    constexpr wide_octets order = {0, 4, 8, 12, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 4, 8, 12};
    asm("vpshufb %2, %1, %0" : "=x"(a) : "x"(a), "xm"(order));
    return (octets)(a[0] | (uint64_t)a[4] << 32);
}
#else
INLINE octets gather_low_octets(words a) { return __builtin_convertvector(a, octets); }
#endif
