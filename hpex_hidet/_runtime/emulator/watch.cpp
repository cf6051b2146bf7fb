// Watches accesses to shared memory, for bank conflicts and for writes that the asynchronous proxy cannot see yet, and
// on request those to global memory, for their widths.
// A watched program is built with g++'s address checks as calls, which end up here.

namespace simt {
constexpr int BANKS = 32, WORD = 4;

// One instruction of a warp. Lanes run one after another, so theirs are matched up by where in the code they are, and
// by how often each has been there since the warp last met.
struct WarpAccess { size_t bytes; uint32_t addresses[WARP]; };  // 0 for a lane that takes no part
struct Site { int visits[WARP]; std::vector<WarpAccess> accesses; };
struct WarpLog { unsigned meetings; std::map<const void *, Site> sites; };

// Wide accesses are served 128 bytes at a time: half a warp for 8 bytes a lane, and a quarter for 16.
static void count_conflicts(const WarpAccess &access) {
    int words = std::max<int>(access.bytes / WORD, 1), lanes = BANKS / words;
    for (int first = 0; first < WARP; first += lanes) {
        std::vector<uint32_t> wanted;
        for (int lane = first; lane < first + lanes; lane++)
            if (access.addresses[lane]) wanted.push_back(access.addresses[lane] / WORD);
        std::sort(wanted.begin(), wanted.end());
        wanted.erase(std::unique(wanted.begin(), wanted.end()), wanted.end());
        int turns[BANKS] = {1};
        if (!wanted.empty()) turns[0] = 0, bank_counts.accesses++;
        for (uint32_t word : wanted) turns[word % BANKS]++;
        bank_counts.conflicts += *std::max_element(turns, turns + BANKS) - 1;
    }
}

static void settle(WarpLog &log) {
    for (auto &[place, site] : log.sites)
        for (const WarpAccess &access : site.accesses) count_conflicts(access);
    log.sites.clear();
}

static struct Watch : BlockState {
    struct Write { int thread = -1; unsigned fences; };  // how many proxy fences the thread had passed
    std::vector<Write> last_writes;  // of each word of dynamic shared memory
    std::vector<unsigned> fences;
    std::vector<WarpLog> warps;

    void reset() override {
        last_writes.assign(is_watching ? shared.at(DYNAMIC_BASE).bytes / WORD + 1 : 0, {});
        fences.assign(block_size.x, 0);
        warps.assign(is_watching ? MAX_THREADS / WARP : 0, {});
    }
    void finish() override { std::for_each(warps.begin(), warps.end(), settle); }
} watch;

static void note_access(const void *place, uint32_t address, size_t bytes) {
    if (!is_watching) return;
    WarpLog &log = watch.warps[me->id / WARP];
    if (log.meetings != me->meetings) settle(log), log.meetings = me->meetings;
    Site &site = log.sites[place];
    size_t visit = site.visits[lane()]++;
    if (visit == site.accesses.size()) site.accesses.push_back({std::min<size_t>(bytes, 16)});
    site.accesses[visit].addresses[lane()] = address;
}

static void note_write(uint32_t address, size_t bytes) {
    size_t end = std::min<size_t>((address - DYNAMIC_BASE + bytes + WORD - 1) / WORD, watch.last_writes.size());
    for (size_t word = (address - DYNAMIC_BASE) / WORD; word < end; word++)
        watch.last_writes[word] = {me->id, watch.fences[me->id]};
}

void proxy_fence() { watch.fences[me->id]++; }

// Shared memory as the tensor cores and the copy engine reach it.
static char *resolve_async(const char *instruction, uint32_t address, size_t bytes) {
    char *memory = resolve_shared(address, bytes);
    size_t end = std::min<size_t>((address - DYNAMIC_BASE + bytes) / WORD, watch.last_writes.size());
    for (size_t word = (address - DYNAMIC_BASE) / WORD; word < end; word++)
        if (auto [thread, fences] = watch.last_writes[word]; thread >= 0 && watch.fences[thread] == fences)
            fail("%s uses shared memory that thread %d wrote, with no fence.proxy.async since", instruction, thread);
    return memory;
}

using Traffic = uint64_t[2][17];  // the bytes of one argument that are loaded and stored, by the width of the access
static Traffic *traffic;

// Until it is called with null, plain loads and stores are added to `table`, which has a row for each argument.
extern "C" void simt_count_traffic(Traffic *table) { traffic = table; }

static void note_traffic(const char *pointer, size_t bytes, bool is_write) {
    for (auto &[argument, region] : globals)
        if (size_t(pointer - region.data) < region.bytes)
            traffic[argument][is_write][std::min<size_t>(bytes, 16)] += bytes;
}

static void observe(const void *place, const char *pointer, size_t bytes, bool is_write) {
    if (is_on_my_stack(pointer)) return;
    if (traffic) note_traffic(pointer, bytes, is_write);
    for (auto &[base, region] : shared)
        if (size_t offset = pointer - region.data; offset < region.bytes) {
            note_access(place, base + offset, bytes);
            if (is_write) note_write(base + offset, bytes);
        }
}

#define OBSERVERS(size, bytes, ...)                                                 \
    extern "C" void __asan_load##size##_noabort(char *pointer, ##__VA_ARGS__) {     \
        observe(__builtin_return_address(0), pointer, bytes, false);                \
    }                                                                               \
    extern "C" void __asan_store##size##_noabort(char *pointer, ##__VA_ARGS__) {    \
        observe(__builtin_return_address(0), pointer, bytes, true);                 \
    }
OBSERVERS(1, 1) OBSERVERS(2, 2) OBSERVERS(4, 4) OBSERVERS(8, 8) OBSERVERS(16, 16) OBSERVERS(N, bytes, size_t bytes)
extern "C" void __asan_handle_no_return() {}
}  // namespace simt
