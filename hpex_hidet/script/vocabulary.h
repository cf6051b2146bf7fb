// What atomics, argmax, scans and print call. It follows script.h.
namespace script {
template <int BYTES> struct Unsigned;
template <> struct Unsigned<2> { typedef uint16_t Type; };
template <> struct Unsigned<4> { typedef uint32_t Type; };
template <> struct Unsigned<8> { typedef uint64_t Type; };
template <class T> union Item { T value; typename Unsigned<sizeof(T)>::Type bits; };

template <class T> INLINE T peek(T *place) { return *(volatile T *)place; }

// Stores `wanted` if the place still holds `seen`, which otherwise learns what it holds.
template <class T> INLINE bool try_swap(T *place, T *seen, T wanted) {
    Item<T> old = {*seen}, next = {wanted};
    decltype(old.bits) expected = old.bits, *bits = (decltype(old.bits) *)place;
    if (next.bits == expected) return true;
#ifdef ON_CUDA
    old.bits = atomicCAS(bits, expected, next.bits);
#else
    __atomic_compare_exchange_n(bits, &old.bits, next.bits, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
#endif
    *seen = old.value;
    return old.bits == expected;
}

// For an array that no other thread sees. Being volatile keeps its loop out of vectors, whose lanes could collide.
template <class T> INLINE bool swap_own(T *place, T *seen, T wanted) { return *(volatile T *)place = wanted, true; }

#ifdef ON_CUDA
template <class T> INLINE T fetch_add(T *place, T term) { return atomicAdd(place, term); }
INLINE int64_t fetch_add(int64_t *place, int64_t term) { return atomicAdd((uint64_t *)place, (uint64_t)term); }
template <class T> INLINE T fetch_max(T *place, T value) { return atomicMax(place, value); }
template <class T> INLINE T fetch_min(T *place, T value) { return atomicMin(place, value); }
#else
template <class T> INLINE T fetch_add(T *place, T term) { return __atomic_fetch_add(place, term, __ATOMIC_RELAXED); }
#endif

// Marks an atomic's result, so that the reader can tell whether the kernel uses it.
template <int SITE, class T> INLINE T old_value(T value) { return value; }

// Orders floats as ints, with both zeros equal and every NaN above infinity.
INLINE int64_t rank_of(float a) {
    Item<float> item = {a};
    int32_t size = item.bits & 0x7fffffff;
    return a != a ? 0x7fffffff : a < 0 ? -size : size;
}

INLINE int64_t word_of(float a) { return Item<float>{a}.bits; }

#ifdef ON_CPU
template <int I> INLINE float lane_of(vec a) { return a[I]; }
#else
// The value of the lane that is `distance` lower. The lowest lanes get one of the highest's.
template <class T> INLINE T shuffle_up(T a, int distance) { return __shfl_sync(~0u, a, (threadIdx.x - distance) % 32, 32); }
INLINE int64_t shuffle_up(int64_t a, int distance) {
    return (uint64_t)shuffle_up(uint32_t(a >> 32), distance) << 32 | shuffle_up(uint32_t(a), distance);
}
#endif
}  // namespace script
