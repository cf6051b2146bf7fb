// What users' kernels call. Before it, the printer defines INLINE, and one of ON_CPU, ON_CUDA and ON_EMULATOR.
#ifdef ON_CUDA
#define LIBM(name) name##f
#define INLINED
#else
#define LIBM(name) __builtin_##name##f
#define INLINED __attribute__((always_inline))
#endif

#if defined(ON_CPU) && defined(__GLIBC__)
// glibc has vector forms of these, which its own headers declare only under -ffast-math.
#define VECTORISED extern "C" __attribute__((simd("notinbranch"))) float
VECTORISED expf(float), logf(float), sinf(float), cosf(float), powf(float, float);
#if __GLIBC_PREREQ(2, 35)
VECTORISED exp2f(float), log2f(float), log10f(float), log1pf(float), tanf(float), tanhf(float), erff(float), erfcf(float);
#endif
#endif

#ifdef ON_EMULATOR  // for @hidet.script functions. One thread runs at a time, so a plain sum is atomic.
template <class T, class U> static T atomicAdd(T *target, U term) {
    T old = *target;
    return *target += term, old;
}
template <class T> static T __shfl_down_sync(unsigned mask, T value, int distance, int width) {
    return __shfl_sync(mask, value, simt::lane() + (simt::lane() % width + distance < width ? distance : 0), width);
}
#endif

namespace script {
#ifdef ON_CPU
#define ON_LANES(name, parameters, arguments)                       \
    INLINE vec name parameters {                                    \
        float result[LANES];                                        \
        _Pragma("GCC unroll 1")                                     \
        for (int i = 0; i < LANES; i++) result[i] = name arguments; \
        return *(vec *)result;                                      \
    }
#else
#define ON_LANES(name, parameters, arguments)
#endif
#define OF_ONE(name)                                     \
    INLINE float name(float a) { return LIBM(name)(a); } \
    ON_LANES(name, (vec a), (a[i]))
#define OF_TWO(name)                                                 \
    INLINE float name(float a, float b) { return LIBM(name)(a, b); } \
    ON_LANES(name, (vec a, vec b), (a[i], b[i]))

OF_ONE(sqrt) OF_ONE(exp) OF_ONE(exp2) OF_ONE(expm1) OF_ONE(log) OF_ONE(log2) OF_ONE(log10) OF_ONE(log1p)
OF_ONE(sin) OF_ONE(cos) OF_ONE(tan) OF_ONE(asin) OF_ONE(acos) OF_ONE(atan) OF_ONE(sinh) OF_ONE(cosh) OF_ONE(tanh)
OF_ONE(erf) OF_ONE(erfc) OF_ONE(fabs) OF_ONE(floor) OF_ONE(ceil) OF_ONE(trunc) OF_ONE(rint)
OF_TWO(pow) OF_TWO(atan2) OF_TWO(copysign) OF_TWO(fmod)

// As in torch, a NaN wins.
template <class T> INLINE T maximum(T a, T b) { return (a > b) | (a != a) ? a : b; }
template <class T> INLINE T minimum(T a, T b) { return (a < b) | (a != a) ? a : b; }
INLINE float max(float a, float b) { return maximum(a, b); }
INLINE float min(float a, float b) { return minimum(a, b); }
INLINE int64_t max_int(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t min_int(int64_t a, int64_t b) { return a < b ? a : b; }

// Python's rounding. The two divisors that would end the process give 0 and the wrapped quotient.
INLINE int64_t floor_divide_int(int64_t a, int64_t b) {
    if (b == 0 || b == -1) return (uint64_t)a * b;
    return a / b - (a % b != 0 && (a < 0) != (b < 0));
}
INLINE int64_t modulo_int(int64_t a, int64_t b) { return b ? a - (uint64_t)floor_divide_int(a, b) * b : 0; }
INLINE int64_t shift_left(int64_t a, int64_t count) { return (uint64_t)count < 64 ? (uint64_t)a << count : 0; }
INLINE int64_t shift_right(int64_t a, int64_t count) { return a >> ((uint64_t)count < 64 ? count : 63); }
INLINE float modulo_float(float a, float b) {
    float rest = fmod(a, b);
    return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}
INLINE float floor_divide_float(float a, float b) {
    float rest = fmod(a, b);
    return b == 0 ? a / b : rint((a - rest) / b) - (rest != 0 && (rest < 0) != (b < 0));
}

template <int N, class T> INLINE T power(T a) {
    if constexpr (N == 1) return a;
    else return power<N - 1, T>(a) * a;
}
template <int N> INLINE int64_t power(int64_t a) { return power<N, uint64_t>(a); }
INLINE int64_t power_int(int64_t base, int64_t exponent) {
    if (exponent < 0 && base != 1 && base != -1) return 0;
    uint64_t result = 1, factor = base;
    for (uint64_t bits = exponent; bits; bits >>= 1, factor *= factor) result *= bits & 1 ? factor : 1;
    return result;
}

INLINE int64_t wrapping_add(uint64_t a, uint64_t b) { return a + b; }
INLINE int64_t wrapping_subtract(uint64_t a, uint64_t b) { return a - b; }
INLINE int64_t wrapping_multiply(uint64_t a, uint64_t b) { return a * b; }
INLINE int64_t wrapping_negate(uint64_t a) { return -a; }

struct Sum { template <class T> INLINE T of(T a, T b) { return a + b; } };
struct Max { template <class T> INLINE T of(T a, T b) { return maximum(a, b); } };
struct Min { template <class T> INLINE T of(T a, T b) { return minimum(a, b); } };

#ifdef ON_CPU
INLINE vec max(vec a, vec b) { return maximum(a, b); }
INLINE vec min(vec a, vec b) { return minimum(a, b); }

// The 16-bit formats, without branches or special instructions, so that g++ can vectorise a loop around them.
INLINE uint32_t bits_of(float a) { return __builtin_bit_cast(uint32_t, a); }
INLINE float float_of(uint32_t a) { return __builtin_bit_cast(float, a); }
INLINE float from_bfloat16(uint16_t a) { return float_of((uint32_t)a << 16); }
INLINE uint16_t to_bfloat16(float a) {
    return (bits_of(a) + 0x7fff + (bits_of(a) >> 16 & 1) | (a != a ? ~0u : 0u)) >> 16;
}
INLINE float from_float16(uint16_t a) {
    int32_t shifted = (a & 0x7fff) << 13;
    uint32_t normal = shifted + (shifted >= 31 << 23 ? 224 << 23 : 112 << 23);
    uint32_t subnormal = bits_of(float_of(shifted + (113 << 23)) - 0x1p-14f);
    return float_of((shifted < 1 << 23 ? subnormal : normal) | (uint32_t)(a & 0x8000) << 16);
}
INLINE uint16_t to_float16(float a) {
    int32_t size = bits_of(a) & 0x7fffffff;
    int32_t normal = (size < 143 << 23 ? size : 143 << 23) - (112 << 23) + 0xfff + (size >> 13 & 1) >> 13;
    int32_t subnormal = bits_of(float_of(size) + 0.5f) - bits_of(0.5f);  // the addition rounds to its last place
    return (size > 255 << 23 ? 0x7e00 : size < 113 << 23 ? subnormal : normal) | bits_of(a) >> 16 & 0x8000;
}

template <class Op> INLINE float reduce_lanes(vec a) {
    for (int distance = LANES / 2; distance; distance /= 2) a = Op::of(a, __builtin_shuffle(a, LANE ^ distance));
    return a[0];
}

template <class Op, int N, class T> INLINE T reduce_array(T *items) {
    if constexpr (N == 1) {
        return items[0];
    } else {
        _Pragma("GCC unroll 1")
        for (int i = 0; i < N / 2; i++) items[i] = Op::of(items[i], items[i + N / 2]);
        return reduce_array<Op, N / 2>(items);
    }
}
#else
INLINE int64_t thread() { return threadIdx.x; }
INLINE int64_t block() { return blockIdx.x; }

INLINE float shuffle_xor(float a, int distance) { return __shfl_xor_sync(~0u, a, distance, 32); }
INLINE int64_t shuffle_xor(int64_t a, int distance) {
    uint32_t low = __shfl_xor_sync(~0u, (uint32_t)a, distance, 32);
    return (uint64_t)__shfl_xor_sync(~0u, (uint32_t)(a >> 32), distance, 32) << 32 | low;
}

template <class Op, int WARPS, class T> INLINE T reduce_block(T a, T *of_warps) {
    for (int distance = 16; distance; distance /= 2) a = Op::of(a, shuffle_xor(a, distance));
    if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = a;
    __syncthreads();
    a = of_warps[0];
    for (int warp = 1; warp < WARPS; warp++) a = Op::of(a, of_warps[warp]);
    return a;
}
#endif
}  // namespace script
