// The copy engine (TMA). A target holds poison from the issue until a wait, and a source must not change meanwhile.

namespace simt {
constexpr int CHUNK = 16, MAX_RANK = 5;

// As the launcher writes it. The innermost axis comes first, and strides are in bytes.
struct TensorMap { char *start; int64_t rank, sizes[MAX_RANK], strides[MAX_RANK], box[MAX_RANK]; };

// Rows of `pitch` bytes have their chunks permuted by the low bits of the number of their 128-byte line.
static uint32_t swizzled(uint32_t address, uint32_t pitch) {
    return address ^ (address >> 7) % (pitch / CHUNK) * CHUNK;
}

struct Piece { char *shared, *global; size_t bytes; };  // a chunk, of which only `bytes` lie within the tensor
using Pieces = std::vector<Piece>;

static Pieces pieces_of_box(uint32_t address, const TensorMap &map, int rank, const int *corner) {
    int64_t item = map.strides[0], pitch = map.box[0] * item;
    if (rank != map.rank) fail("a copy names %d axes of a tensor map with %ld", rank, map.rank);
    if (address % (8 * pitch)) fail("a swizzled box must start at a multiple of %ld bytes", 8 * pitch);
    if (corner[0] < 0 || corner[0] * item % CHUNK) fail("a box must start at a whole chunk of its row");
    Pieces pieces;
    int64_t rows = std::accumulate(map.box + 1, map.box + rank, 1, std::multiplies<>());
    for (int64_t row = 0; row < rows; row++) {
        char *start = map.start + corner[0] * item;
        int64_t within = (map.sizes[0] - corner[0]) * item;
        for (int64_t axis = 1, rest = row; axis < rank; rest /= map.box[axis++]) {
            int64_t index = corner[axis] + rest % map.box[axis];
            if (index < 0 || index >= map.sizes[axis]) within = 0;
            start += index * map.strides[axis];
        }
        for (int64_t byte = 0; byte < pitch; byte += CHUNK) {
            char *chunk = resolve_async("TMA", swizzled(address + row * pitch + byte, pitch), CHUNK);
            pieces.push_back({chunk, start + byte, (size_t)std::clamp<int64_t>(within - byte, 0, CHUNK)});
        }
    }
    return pieces;
}

static Pieces pieces_of_run(uint32_t address, const void *global, int bytes) {
    if (bytes <= 0 || bytes % CHUNK || (uintptr_t)global % CHUNK) fail("a bulk copy takes whole, aligned chunks");
    Pieces pieces;
    for (int byte = 0; byte < bytes; byte += CHUNK)
        pieces.push_back({resolve_async("a bulk copy", address + byte, CHUNK), (char *)global + byte, CHUNK});
    return pieces;
}

static void start_load(const Pieces &pieces, uint32_t barrier) {
    resolve_async("a bulk copy's mbarrier", barrier, 8);
    std::vector<char> data(pieces.size() * CHUNK);
    for (size_t i = 0; i < pieces.size(); i++)
        memcpy(&data[i * CHUNK], pieces[i].global, pieces[i].bytes), memset(pieces[i].shared, POISON, CHUNK);
    mbarrier_at(barrier).flying.push_back([=] {
        for (size_t i = 0; i < pieces.size(); i++) memcpy(pieces[i].shared, &data[i * CHUNK], CHUNK);
    });
    mbarrier_update(barrier, 0, -int(data.size()));
}

static struct Stores : BlockState {
    std::map<int, Groups> of_thread;

    void reset() override { of_thread.clear(); }
    void finish() override {
        for (auto &[thread, groups] : of_thread)
            if (!groups.is_idle()) fail("a block ends while a bulk store of thread %d reads its shared memory", thread);
    }
} stores;

static void start_store(const Pieces &pieces, bool adds) {
    std::vector<char> data;
    for (const Piece &piece : pieces) data.insert(data.end(), piece.shared, piece.shared + CHUNK);
    stores.of_thread[me->id].open.push_back([=] {
        for (size_t i = 0; i < pieces.size(); i++) {
            auto [source, target, bytes] = pieces[i];
            if (memcmp(source, &data[i * CHUNK], CHUNK)) fail("shared memory changed under a bulk store in flight");
            if (adds) add_to_global((float *)target, (float *)source, bytes / WORD);
            else memcpy(target, source, bytes);
        }
    });
}

void load_box(uint32_t target, const void *map, int rank, const int *corner, uint32_t barrier) {
    start_load(pieces_of_box(target, *(TensorMap *)map, rank, corner), barrier);
}
void store_box(const void *map, int rank, const int *corner, uint32_t source) {
    start_store(pieces_of_box(source, *(TensorMap *)map, rank, corner), false);
}
void load_run(uint32_t target, const void *source, int bytes, uint32_t barrier) {
    start_load(pieces_of_run(target, source, bytes), barrier);
}
void add_run(void *target, uint32_t source, int bytes) { start_store(pieces_of_run(source, target, bytes), true); }
void commit_stores() { stores.of_thread[me->id].commit(); }
void wait_for_stores(size_t groups_left) { stores.of_thread[me->id].wait(groups_left); }
}  // namespace simt
