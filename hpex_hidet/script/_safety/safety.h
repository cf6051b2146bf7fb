// Tests and their reports. It follows script.h. A record has FAULT_WORDS: faults.py says what they hold.
namespace script {
#ifdef ON_CUDA
INLINE uint64_t exchange_if(uint64_t *word, uint64_t old, uint64_t next) { return atomicCAS(word, old, next); }
INLINE void fence() { __threadfence_system(); }
#else
INLINE uint64_t exchange_if(uint64_t *word, uint64_t old, uint64_t next) { return __sync_val_compare_and_swap(word, old, next); }
INLINE void fence() { __atomic_thread_fence(__ATOMIC_RELEASE); }
#endif

// Only the first fault is kept. The host may be looking, so the site goes last, and then the bell rings.
INLINE bool claim(volatile int64_t *record) { return !record[0] && !exchange_if((uint64_t *)record, 0, 1); }
INLINE void publish(volatile int64_t *record, int64_t site) {
    fence();
    record[1] = site;
    fence();
    if (int64_t bell = record[7]) *(volatile int64_t *)bell = 1;
}

#ifdef ON_CPU
// A fault ends its thread's share. As that never returns, g++ may still move loads out of the loop that tests.
struct Escape { void *context[5]; int64_t *record; };
INLINE int64_t *record_of(int64_t *fault) { return ((Escape *)fault)->record; }
static __attribute__((noinline, cold, noreturn)) void report(int64_t *fault, int64_t site, int64_t index, int64_t size) {
    if (int64_t *record = record_of(fault); claim(record)) record[2] = index, record[3] = size, publish(record, site);
    __builtin_longjmp(((Escape *)fault)->context, 1);
}
template <class Run> static __attribute__((noinline)) void run_share(int64_t *record, const Run &run, int64_t first, int64_t last) {
    Escape escape = {{}, record};
    if (!__builtin_setjmp(escape.context)) run((int64_t *)&escape, first, last);
}

// Gives each thread one run of consecutive workers. With little to do, waking the others would take longer.
template <class Run> INLINE void share_out(int threads, int64_t *record, int64_t workers, float accesses, Run run) {
    if (workers <= 0 || (record && record[0])) return;
    int parts = accesses < 16384 ? 1 : min_int(threads, workers);
    auto start = [=](int part) { return workers / parts * part + workers % parts * part / parts; };
    parallel_for(threads, parts, false, [=](int part) { run_share(record, run, start(part), start(part + 1)); });
}

INLINE __int128 wide(int64_t high, uint64_t low) { return (__int128)high << 64 | low; }
#else
INLINE int64_t *record_of(int64_t *fault) { return fault; }
INLINE void report(volatile int64_t *record, int64_t site, int64_t index, int64_t size) {
    if (claim(record)) record[2] = index, record[3] = size, publish(record, site);
}

template <class T> INLINE int64_t items_between(const void *start, T *item) {
    return ((int64_t)item - (int64_t)start) / (int64_t)sizeof(T);
}

// Barriers and shuffles wait only for the threads that have not ended.
INLINE bool or_stop(bool is_good) {
#ifdef ON_CUDA
    if (!is_good) asm volatile("exit;");
#else
    if (!is_good) __builtin_trap();
#endif
    return is_good;
}

// The others could wait for ever for a result from a thread that has stopped. In the emulator, all stop with the first.
INLINE void barrier_or_stop(volatile int64_t *record) {
#ifdef ON_CUDA
    or_stop(__syncthreads_count(1) == blockDim.x || !record[0]);
#else
    __syncthreads();
#endif
}
#endif

INLINE bool in_bounds(int64_t *fault, int64_t site, int64_t index, int64_t size) {
    if (__builtin_expect((uint64_t)index < (uint64_t)size, 1)) return true;
    return report(fault, site, index, size), false;
}
INLINE bool holds(int64_t *fault, int64_t site, bool condition) {
    if (__builtin_expect(condition, 1)) return true;
    return report(fault, site, 0, 0), false;
}

// The rest is for `check`.
INLINE void poison(void *memory, int bytes) {
    for (int i = 0; i < bytes; i++) ((uint8_t *)memory)[i] = 0xff;
}

// Who has touched an element in this round. For workers a round is a whole loop, and for the threads or inner workers
// of one it ends at a barrier. The stamp has the round, the first to come, whether others have too, and the use.
struct Visits { uint64_t stamp; uint32_t access, second; };
enum : uint64_t { USE = 3, WRITE = 3, SHARED = 4 };

// Whether it races with an earlier one. If so, `access` and `who` become that one's.
template <int WHO_BITS> INLINE bool races(volatile Visits *seen, uint64_t round, int64_t &who, int64_t &access, uint64_t use) {
    constexpr uint64_t WHO = (1ull << WHO_BITS) - 1;
    uint64_t mine = (round << WHO_BITS | (who & WHO)) << 3 | use, old = seen->stamp;
    for (;;) {
        uint64_t next = old | use;
        if (!old || (old ^ mine) >> (WHO_BITS + 3)) {
            next = mine;
        } else if ((old ^ mine) >> 3) {
            if ((old & USE) != use || use == WRITE) return who = old >> 3 & WHO, access = seen->access, true;
            if (!(old & SHARED)) seen->second = who, fence(), next = old | SHARED;
        } else if (old & SHARED && next != old) {
            return who = seen->second, access = 0, true;
        }
        if (next == old) return false;
        if (!(next & SHARED)) seen->access = access;
        uint64_t found = exchange_if((uint64_t *)&seen->stamp, old, next);
        if (found == old) return false;
        old = found;
    }
}

// After the record comes one of these for each tensor. Its places are counted in `Visits`, from the record.
struct Shadow { int64_t start, elements, cells, levels; };

// `stage` is 0 for an array, which only one worker has. `member` is negative outside an inner loop.
#ifdef ON_CUDA
static __device__ __noinline__
#else
static __attribute__((noinline))
#endif
void touch(int64_t *fault, int64_t tensor, int64_t element, int64_t access, int64_t use, int64_t stage, int64_t worker, int64_t round, int64_t member) {
    volatile int64_t *record = record_of(fault);
    Shadow shadow = ((Shadow *)(record + 8))[tensor];
    if (element >= shadow.elements) return;
    for (int64_t cell = element * shadow.cells; cell < (element + 1) * shadow.cells; cell++) {
        Visits *seen = (Visits *)record + shadow.start + cell * shadow.levels;
        int64_t other_worker = worker, other_member = member, earlier = access;
        bool is_across = stage && races<44>(seen, stage, other_worker, earlier, use);
        if (!is_across && !(member >= 0 && races<28>(seen + shadow.levels - 1, round, other_member, earlier, use))) continue;
        if (!claim(record)) return;
        record[2] = element, record[3] = earlier, record[4] = worker, record[5] = is_across ? -1 : member;
        record[6] = is_across ? other_worker : other_member;
        return publish(record, -access);
    }
}
}  // namespace script
