// `wgmma`. Each warp multiplies its own 16 rows, so nothing here keeps the four of a warpgroup in step.
//
// The sums are computed at the issue, and their registers hold poison until the wait. Meanwhile no operand may change.
// A fence copies the thread's stack, which tells the next product whether its registers have changed since.
#include <memory>

namespace simt {
constexpr int STEP_BYTES = 32, WARP_ROWS = 16;

struct Sums { std::vector<float> values; std::vector<float *> registers; int in_flight; };
struct WarpProducts { Groups groups; std::map<float *, Sums> sums; };
struct StackCopy { const char *start; std::vector<char> bytes; };

static struct Products : BlockState {
    std::map<int, WarpProducts> of_warp;
    std::map<int, StackCopy> at_fence;

    void reset() override { of_warp.clear(), at_fence.clear(); }
    void finish() override {
        for (auto &[warp, own] : of_warp)
            if (!own.groups.is_idle()) fail("warp %d ends with a wgmma in flight", warp);
    }
} products;

static WarpProducts &my_products() { return products.of_warp[me->id / WARP]; }

void wgmma_fence() {
    const char *start = (char *)__builtin_frame_address(0);
    products.at_fence[me->id] = {start, {start, me->stack_end}};
    meet("wgmma.fence", nullptr, [](void **) {});
}
void wgmma_commit() { meet("wgmma.commit_group", nullptr, [](void **) { my_products().groups.commit(); }); }
void wgmma_wait(size_t groups_left) {
    meet("wgmma.wait_group", &groups_left, [](void **left) { my_products().groups.wait(*(size_t *)left[0]); });
}

static void require_fenced(int thread, const void *word) {
    const StackCopy &copy = products.at_fence[thread];
    size_t offset = (const char *)word - copy.start;
    if (offset >= copy.bytes.size() || memcmp(word, &copy.bytes[offset], WORD))
        fail("a wgmma takes a register that has changed since the last wgmma.fence");
}

// One step of some rows of a matrix in shared memory. They are `transposed` if they lie along its columns.
struct SharedOperand {
    std::vector<const char *> chunks;
    std::vector<char> bytes;
    int rows;
    bool transposed;

    SharedOperand(uint64_t descriptor, int first_row, int rows, bool transposed) : rows(rows), transposed(transposed) {
        auto field = [=](int bit) { return uint32_t(descriptor >> bit & 0x3fff) * CHUNK; };
        uint32_t start = field(0), leading = field(16), stride = field(32), pitch = 256 >> (descriptor >> 62);
        if (pitch == 256 || descriptor >> 49 & 7) fail("the emulator needs a swizzled matrix with no base offset");
        if (start % (8 * pitch) >= pitch) fail("a matrix must start in the first row of its swizzle");
        int line_bytes = transposed ? 2 * rows : STEP_BYTES;
        for (int at = 0; at < rows * STEP_BYTES; at += CHUNK) {
            int line = at / line_bytes + (transposed ? 0 : first_row);
            int byte = at % line_bytes + (transposed ? 2 * first_row : 0);
            uint32_t address = start + line / 8 * stride + line % 8 * pitch + byte / pitch * leading + byte % pitch;
            chunks.push_back(resolve_async("wgmma", swizzled(address, pitch), CHUNK));
            bytes.insert(bytes.end(), chunks.back(), chunks.back() + CHUNK);
        }
    }
    uint32_t code(int row, int k, int depth) const {
        if (depth == STEP_BYTES) return uint8_t(bytes[row * depth + k]);
        return ((uint16_t *)bytes.data())[transposed ? k * rows + row : row * depth + k];
    }
    void require_unchanged() const {
        for (size_t i = 0; i < chunks.size(); i++)
            if (memcmp(chunks[i], &bytes[i * CHUNK], CHUNK)) fail("shared memory changed under a wgmma in flight");
    }
};

using Rows = std::vector<double>;  // each `depth` long

static Rows read_shared(uint64_t descriptor, int first_row, int rows, bool transposed, Format format, int depth) {
    auto operand = std::make_shared<SharedOperand>(descriptor, first_row, rows, transposed);
    my_products().groups.open.push_back([=] { operand->require_unchanged(); });
    Rows values(rows * depth);
    for (int i = 0; i < rows * depth; i++) values[i] = decode(format, operand->code(i / depth, i % depth, depth));
    return values;
}

// A's registers are laid out as for `mma.sync`.
static Rows read_registers(Wgmma **lanes, int first_thread) {
    int depth = lanes[0]->k, per_word = depth / 8;
    Rows values(WARP_ROWS * depth);
    for (int i = 0; i < WARP; i++)
        for (int w = 0; w < 4; w++) {
            const uint32_t *word = lanes[i]->a[w];
            require_fenced(first_thread + i, word);
            my_products().groups.open.push_back([word, issued = *word] {
                if (*word != issued) fail("a register changed under a wgmma in flight");
            });
            for (int e = 0; e < per_word; e++)
                values[(i / 4 + w % 2 * 8) * depth + (w / 2 * 4 + i % 4) * per_word + e] =
                    decode(lanes[0]->a_format, *word >> 32 / per_word * e);
        }
    return values;
}

static void deliver(Sums &sums) {
    for (size_t i = 0; i < sums.values.size(); i++) {
        if (*(uint32_t *)sums.registers[i] != ~0u) fail("a register changed under a wgmma in flight");
        *sums.registers[i] = sums.values[i];
    }
}

// Lane by lane. A product may follow another of the same shape into the same registers, with no wait between.
static Sums &take_sums(Wgmma **lanes, int first_thread) {
    std::vector<float *> registers;
    for (int i = 0; i < WARP; i++) registers.insert(registers.end(), lanes[i]->d, lanes[i]->d + lanes[i]->n / 2);
    Sums &sums = my_products().sums[registers[0]];
    if (sums.in_flight && sums.registers != registers) fail("two wgmmas of different shapes share registers");
    if (!sums.in_flight++) {
        sums.registers = registers, sums.values.clear();
        for (size_t i = 0; i < registers.size(); i++) {
            require_fenced(first_thread + i / (lanes[0]->n / 2), registers[i]);
            sums.values.push_back(*registers[i]), memset(registers[i], POISON, WORD);
        }
    }
    my_products().groups.open.push_back([&sums] { if (!--sums.in_flight) deliver(sums); });
    return sums;
}

static void multiply_tiles(void **operands) {
    auto lanes = (Wgmma **)operands;
    const Wgmma &kind = *lanes[0];
    for (int i = 0; i < WARP; i++)
        if (lanes[i]->a_matrix != kind.a_matrix || lanes[i]->b_matrix != kind.b_matrix)
            fail("the lanes of a warp disagree on a matrix descriptor");
    int warp = me->id / WARP, depth = kind.k, count = kind.n / 2, first_row = warp % 4 * WARP_ROWS;
    Rows a = kind.a ? read_registers(lanes, warp * WARP)
                    : read_shared(kind.a_matrix, first_row, WARP_ROWS, kind.a_transposed, kind.a_format, depth);
    Rows b = read_shared(kind.b_matrix, 0, kind.n, kind.b_transposed, kind.b_format, depth);
    Sums &sums = take_sums(lanes, warp * WARP);
    for (int i = 0; i < WARP; i++)
        for (int j = 0; j < count; j++) {
            const double *row = &a[(i / 4 + j / 2 % 2 * 8) * depth];
            const double *column = &b[(j / 4 * 8 + i % 4 * 2 + j % 2) * depth];
            float &sum = sums.values[i * count + j];
            double start = kind.adds ? sum : 0;
            sum = depth == 32 ? short_sum(start, row, column, depth)
                              : toward_zero(std::inner_product(row, row + depth, column, start));
        }
}
void wgmma(const Wgmma &mine) { meet("wgmma", &mine, multiply_tiles); }
}  // namespace simt
