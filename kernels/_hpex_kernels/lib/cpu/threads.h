// Runs a kernel's workers on torch's OpenMP threads, each with enough stack for its tiles.

// Under names of our own, as <pthread.h> would lengthen every compile.
extern "C" unsigned long this_thread() asm("pthread_self");
extern "C" int get_attributes(unsigned long, void *) asm("pthread_getattr_np");
extern "C" int get_stack(void *, uintptr_t *, uintptr_t *) asm("pthread_attr_getstack");
extern "C" int drop_attributes(void *) asm("pthread_attr_destroy");

static constexpr uintptr_t STACK_BYTES = 4 << 20;  // no schedule takes more than 3 MiB

static __attribute__((noinline)) bool has_enough_stack() {
    static __thread uintptr_t bottom, size;
    if (uint64_t attributes[16]; !bottom && !get_attributes(this_thread(), attributes)) {
        get_stack(attributes, &bottom, &size);
        drop_attributes(attributes);
    }
    uintptr_t left = (uintptr_t)__builtin_frame_address(0) - bottom;
    return STACK_BYTES <= left && left <= size;
}

static __attribute__((naked, noinline)) void call_on_stack(void *argument, void (*function)(void *), char *top) {
    asm("push %rbp; mov %rsp, %rbp; mov %rdx, %rsp; call *%rsi; leave; ret");
}

// A thread with a small stack borrows one from the heap. `work` must keep its large arrays in what it calls.
template <class Work> INLINE void with_enough_stack(Work work) {
    char *stack = has_enough_stack() ? nullptr : (char *)__builtin_malloc(STACK_BYTES);
    if (!stack) return work();
    call_on_stack(&work, [](void *work) { (*(Work *)work)(); }, stack + STACK_BYTES);
    __builtin_free(stack);
}

// The body is passed by value so that g++ knows that no store changes what it captured.
template <class Body> static __attribute__((noinline)) void run_body(Body body, int32_t worker) { body(worker); }

template <class Body> INLINE void run_worker(const Body &body, int32_t worker) {
    with_enough_stack([&] { run_body(body, worker); });
}

// All of torch's threads or no team at all: libgomp ends the threads that a smaller team leaves out, and even a team
// of one costs a system call.
template <class Body> INLINE void parallel_for(int threads, int32_t count, bool uneven, Body body) {
    if (count == 1) {
        run_worker(body, 0);
    } else if (uneven) {
#pragma omp parallel for schedule(dynamic) num_threads(threads)
        for (int32_t worker = 0; worker < count; ++worker) run_worker(body, worker);
    } else {
#pragma omp parallel for schedule(static) num_threads(threads)
        for (int32_t worker = 0; worker < count; ++worker) run_worker(body, worker);
    }
}
