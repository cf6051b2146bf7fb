// CUDA's built-in names, in terms of simt.h.
#define threadIdx simt::thread_index
#define blockIdx simt::block_index
#define blockDim simt::block_size
#define gridDim simt::grid_size
#define dynamic_shared simt::dynamic_shared_start()
#define __syncthreads simt::block_barrier
#define __cvta_generic_to_shared simt::shared_address
#define __cvta_global_to_generic (void *)
#define __ballot_sync simt::ballot
#define __ffs __builtin_ffs
#define __popc __builtin_popcount
#define expf __builtin_expf
#define expm1f __builtin_expm1f
#define fmaf __builtin_fmaf
#define fmaxf __builtin_fmaxf
#define logf __builtin_logf
#define sqrtf __builtin_sqrtf

struct alignas(8) uint2 { uint32_t x, y; };
struct alignas(16) uint4 { uint32_t x, y, z, w; };

static float __uint_as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }
static uint32_t __float_as_uint(float value) { return __builtin_bit_cast(uint32_t, value); }
static float __fmul_rn(float a, float b) { return a * b; }
static float rsqrtf(float a) { return 1 / __builtin_sqrtf(a); }
static uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t choice) {
    uint32_t picked = 0;
    for (int i = 0; i < 4; i++) picked |= ((uint64_t(high) << 32 | low) >> 8 * (choice >> 4 * i & 7) & 0xff) << 8 * i;
    return picked;
}
static void __syncwarp() { simt::ballot(~0u, true); }

template <class T> static T __shfl_sync(unsigned mask, T value, int source, int width) {
    int source_lane = (simt::lane() & -width) | (source & (width - 1));
    return __builtin_bit_cast(T, simt::shuffle(mask, __builtin_bit_cast(uint32_t, value), source_lane));
}
template <class T> static T __shfl_xor_sync(unsigned mask, T value, int distance, int width) {
    return __shfl_sync(mask, value, simt::lane() ^ distance, width);
}

template <class T> static T atomicExch(T *target, T value) {
    return __atomic_exchange_n(target, value, __ATOMIC_RELAXED);
}
template <class T> static T atomicMax(T *target, T value) {
    return atomicExch(target, *target > value ? *target : value);
}
template <class T> static T atomicAdd(T *target, T term) { return __atomic_fetch_add(target, term, __ATOMIC_RELAXED); }
