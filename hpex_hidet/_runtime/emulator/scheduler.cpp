// Runs a grid: blocks one after another, and the threads of a block as fibers.
#include <csignal>
#include <deque>
#include <numeric>
#include <random>

// Saves the callee-saved registers and changes stacks. swapcontext would make a system call at every switch.
extern "C" void simt_switch(void ***from, void ***to);
asm(".pushsection .text; simt_switch: push %rbx; push %rbp; push %r12; push %r13; push %r14; push %r15;"
    "mov %rsp, (%rdi); mov (%rsi), %rsp;"
    "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbp; pop %rbx; ret; .popsection");

namespace simt {
Index thread_index, block_index, block_size, grid_size;
constexpr int WARP = 32, MAX_THREADS = 1024;
constexpr size_t STACK_BYTES = 1 << 18;

struct Copy { uint32_t address; char *target, data[16]; size_t bytes; };
struct Thread {
    void **stack;
    const char *stack_end;
    int id;
    bool done;
    unsigned meetings;  // of its warp, at barriers and at the instructions that a warp runs together
    const unsigned *awaited;  // the thread sleeps while this counter equals `seen`
    unsigned seen;
    const char *waiting_at;
    std::vector<Copy> open_copies;
    std::deque<std::vector<Copy>> committed_copies;
};
struct Meeting { int arrived; unsigned round; void (*model)(void **); void *operands[WARP]; };

static struct Block {
    std::vector<Thread> threads;
    Meeting warps[MAX_THREADS / WARP], barrier;
    int live;
    bool barrier_opened;
} block;

// What a model keeps for the length of one block.
struct BlockState {
    static inline std::vector<BlockState *> all;
    BlockState() { all.push_back(this); }
    virtual void reset() = 0;
    virtual void finish() = 0;
};

static struct BankCounts { uint64_t accesses, conflicts; } bank_counts;
static bool is_watching;
static Thread *me;
static void **scheduler_stack;
static void (*kernel)(const uint64_t *);
static const uint64_t *kernel_arguments;

int lane() { return me->id % WARP; }

static bool is_on_my_stack(const char *pointer) { return size_t(me->stack_end - pointer) < STACK_BYTES - PAGE; }

static void sleep_while(const unsigned &counter, unsigned seen, const char *place) {
    me->awaited = &counter, me->seen = seen, me->waiting_at = place;
    simt_switch(&me->stack, &scheduler_stack);
}

static void sleep_through(const Meeting &meeting, unsigned round, const char *place) {
    me->meetings++;
    sleep_while(meeting.round, round, place);
}

static void open_barrier_if_full() {
    if (block.barrier.arrived && block.barrier.arrived == block.live)
        block.barrier.arrived = 0, block.barrier.round++, block.barrier_opened = true;
}

void block_barrier() {
    unsigned round = block.barrier.round;
    block.barrier.arrived++;
    open_barrier_if_full();
    sleep_through(block.barrier, round, "a barrier");
}

// The lanes of a warp meet, and the last to arrive runs `model` on the operands of all.
static void meet(const char *instruction, const void *operands, void (*model)(void **)) {
    Meeting &meeting = block.warps[me->id / WARP];
    if (meeting.arrived && meeting.model != model) fail("the threads of a warp diverge at %s", instruction);
    meeting.model = model, meeting.operands[lane()] = (void *)operands;
    unsigned round = meeting.round;
    if (++meeting.arrived == WARP) model(meeting.operands), meeting.arrived = 0, meeting.round++;
    sleep_through(meeting, round, instruction);
}

static void thread_main() {
    kernel(kernel_arguments);
    me->done = true, block.live--;
    open_barrier_if_full();
    simt_switch(&me->stack, &scheduler_stack);
}

static void **fresh_stack(int id) {
    static std::deque<Region> stacks;
    while ((int)stacks.size() <= id) stacks.emplace_back("a stack", STACK_BYTES, 0, true);
    // Staggered, or the tops of all stacks would share a few cache sets.
    void **top = (void **)(stacks[id].data + STACK_BYTES - id % 64 * 64) - 8;
    top[6] = (void *)thread_main;  // where simt_switch returns to, after its six pops
    return top;
}

// Order 0 is ascending and 1 descending. Any other is the seed of a shuffle.
static std::vector<int> arranged(int count, unsigned order, std::mt19937 &random) {
    std::vector<int> items(count);
    std::iota(items.begin(), items.end(), 0);
    if (order == 1) std::reverse(items.begin(), items.end());
    if (order > 1) std::shuffle(items.begin(), items.end(), random);
    return items;
}

static bool run_warp(int warp, const std::vector<int> &lanes) {
    bool ran = false;
    for (int lane : lanes) {
        size_t id = warp * WARP + lane;
        if (id >= block.threads.size()) continue;
        Thread &thread = block.threads[id];
        if (thread.done || (thread.awaited && *thread.awaited == thread.seen)) continue;
        me = &thread, thread_index.x = id, ran = true;
        simt_switch(&scheduler_stack, &thread.stack);
    }
    return ran;
}

// Unfair on purpose: the first warp that can run does so for as long as it can. Taking turns would keep the warps in
// step, and so hide a missing barrier.
static void run_block(int threads, unsigned order, std::mt19937 &random) {
    block = Block{};
    block.threads.resize(block.live = threads);
    for (int id = 0; id < threads; id++) {
        void **stack = fresh_stack(id);
        block.threads[id] = {stack, (char *)(stack + 8), id};
    }
    for (BlockState *state : BlockState::all) state->reset();
    auto warps = arranged((threads + WARP - 1) / WARP, order, random), lanes = arranged(WARP, order, random);
    for (size_t next = 0; block.live;) {
        block.barrier_opened = false;
        bool ran = run_warp(warps[next], lanes);
        if (block.barrier_opened) next = 0;
        else if (!ran && ++next == warps.size()) {
            me = &*std::find_if(block.threads.begin(), block.threads.end(), [](Thread &t) { return !t.done; });
            fail("deadlock: %d threads are stuck, the first at %s", block.live, me->waiting_at);
        }
    }
    me = nullptr;
    for (BlockState *state : BlockState::all) state->finish();
}

static void run_grid(unsigned blocks, unsigned threads, size_t shared_bytes, unsigned order) {
    if (threads > MAX_THREADS) fail("a block has %u threads", threads);
    grid_size = {blocks, 1, 1}, block_size = {threads, 1, 1}, guard_starts = order & 1;
    shared_region(DYNAMIC_BASE, "dynamic shared memory", shared_bytes);
    std::mt19937 random(order);
    for (int index : arranged(blocks, order, random)) {
        block_index.x = index;
        run_block(threads, order, random);
        retire_shared();
    }
    for (auto &[argument, region] : globals) region.check_slack();
}

// While it lives, a bad access or one of g++'s traps becomes a fault of the kernel.
class FaultHandler {
    static constexpr int SIGNALS[] = {SIGSEGV, SIGBUS, SIGILL, SIGFPE};
    struct sigaction previous[4];
    stack_t previous_stack;

    static void handle(int signal, siginfo_t *about, void *) {
        if (signal == SIGSEGV || signal == SIGBUS) blame_address(about->si_addr);
        fail("trap: an array index out of range, a misaligned access or a division by zero");
    }

public:
    FaultHandler() {
        static char memory[1 << 16];
        stack_t stack = {memory, 0, sizeof memory};
        sigaltstack(&stack, &previous_stack);
        struct sigaction action = {};
        action.sa_sigaction = handle, action.sa_flags = SA_SIGINFO | SA_ONSTACK;
        for (int i = 0; i < 4; i++) sigaction(SIGNALS[i], &action, &previous[i]);
    }
    ~FaultHandler() {
        for (int i = 0; i < 4; i++) sigaction(SIGNALS[i], &previous[i], nullptr);
        sigaltstack(&previous_stack, nullptr);
    }
};

// Returns the kernel's fault, or null. `watched` is null unless the program reports its accesses.
extern "C" const char *simt_launch(void (*entry)(const uint64_t *), const uint64_t *arguments, unsigned blocks,
                                   unsigned threads, size_t shared_bytes, unsigned order, BankCounts *watched) {
    FaultHandler handler;
    is_watching = watched, bank_counts = {};
    kernel = entry, kernel_arguments = arguments, me = nullptr, fault[0] = 0;
    if (!sigsetjmp(escape, 1)) run_grid(blocks, threads, shared_bytes, order);
    if (me) snprintf(fault + strlen(fault), 100, " (block %u, thread %d)", block_index.x, me->id);
    if (watched) *watched = bank_counts;
    shared.clear();
    return fault[0] ? fault : nullptr;
}
}  // namespace simt
