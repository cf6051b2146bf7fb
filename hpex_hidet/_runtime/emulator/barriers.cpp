// How warps with different jobs wait for each other: mbarriers, named barriers, and the pool of registers.
#include <bitset>
#include <functional>

namespace simt {
using Actions = std::vector<std::function<void()>>;

static void run_all(Actions &actions) {
    for (auto &action : actions) action();
    actions.clear();
}

// What asynchronous instructions have left to do, in the groups that were committed.
struct Groups {
    Actions open;
    std::deque<Actions> committed;

    void commit() { committed.emplace_back().swap(open); }
    void wait(size_t groups_left) {
        for (; committed.size() > groups_left; committed.pop_front()) run_all(committed.front());
    }
    bool is_idle() const {
        auto is_empty = [](auto &group) { return group.empty(); };
        return open.empty() && std::all_of(committed.begin(), committed.end(), is_empty);
    }
};

struct Mbarrier {
    int count, pending, bytes;
    unsigned phase;
    Actions flying, complete;  // copies land only when a thread has waited for their phase
};
struct NamedBarrier { std::bitset<MAX_THREADS> arrived; size_t count; unsigned round; };

static struct Barriers : BlockState {
    std::map<uint32_t, Mbarrier> in_memory;
    std::map<int, NamedBarrier> named;
    int spare_registers;
    unsigned releases;

    void reset() override { in_memory.clear(), named.clear(), spare_registers = 0; }
    void finish() override {
        for (auto &[address, barrier] : in_memory)
            if (!barrier.flying.empty() || !barrier.complete.empty()) fail("a block ends with a bulk copy in flight");
        for (auto &[number, barrier] : named)
            if (barrier.arrived.any()) fail("a block ends with arrivals left at barrier %d", number);
    }
} barriers;

static Mbarrier &mbarrier_at(uint32_t address) {
    if (!barriers.in_memory.count(address)) fail("an mbarrier is used before its initialisation");
    return barriers.in_memory[address];
}

void mbarrier_init(uint32_t address, int count) {
    resolve_shared(address, 8), note_write(address, 8);
    barriers.in_memory[address] = {count, count};
}

void mbarrier_update(uint32_t address, int arrivals, int expected_bytes) {
    Mbarrier &barrier = mbarrier_at(address);
    barrier.pending -= arrivals, barrier.bytes += expected_bytes;
    if (barrier.pending < 0) fail("too many arrivals in one phase of an mbarrier");
    if (barrier.pending || barrier.bytes) return;
    barrier.complete.insert(barrier.complete.end(), barrier.flying.begin(), barrier.flying.end());
    barrier.flying.clear();
    barrier.pending = barrier.count, barrier.phase++, block.barrier_opened = true;
}

bool mbarrier_wait(uint32_t address, unsigned parity) {
    if (parity > 1) fail("the parity of an mbarrier's phase is %u", parity);
    Mbarrier &barrier = mbarrier_at(address);
    while (barrier.phase % 2 == parity) sleep_while(barrier.phase, barrier.phase, "an mbarrier");
    run_all(barrier.complete);
    return true;
}

void named_barrier(int number, size_t threads, bool waits) {
    if (number < 1 || number > 15 || threads % WARP) fail("there is no barrier %d of %zu threads", number, threads);
    NamedBarrier &barrier = barriers.named[number];
    if (barrier.arrived.any() && barrier.count != threads) fail("threads disagree on the size of barrier %d", number);
    if (barrier.arrived[me->id]) fail("a thread arrives twice at barrier %d", number);
    unsigned round = barrier.round;
    barrier.count = threads, barrier.arrived.set(me->id);
    if (barrier.arrived.count() == threads) barrier.arrived.reset(), barrier.round++, block.barrier_opened = true;
    if (waits) me->meetings++, sleep_while(barrier.round, round, "a named barrier");
}

// The block starts with the whole register file, shared out evenly. A thread that asks for more waits until it is free.
void set_registers(int count, bool increases) {
    int more = count - 65536 / int(block_size.x) / 8 * 8;
    if (count % 8 || count < 24 || count > 256 || (increases ? more < 0 : more > 0)) fail("setmaxnreg to %d", count);
    while (barriers.spare_registers < more) sleep_while(barriers.releases, barriers.releases, "setmaxnreg");
    barriers.spare_registers -= more;
    if (!increases) barriers.releases++, block.barrier_opened = true;
}
}  // namespace simt
