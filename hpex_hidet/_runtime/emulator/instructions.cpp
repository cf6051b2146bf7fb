// Models of single instructions, after the PTX manual.
#include <cmath>

namespace simt {
static float decode_e4m3(uint8_t code) {
    int exponent = code >> 3 & 15, mantissa = code & 7;
    if (exponent == 15 && mantissa == 7) return NAN;
    float size = exponent ? std::ldexp(8.0f + mantissa, exponent - 10) : std::ldexp(float(mantissa), -9);
    return code & 0x80 ? -size : size;
}

// `.satfinite`: what is too large becomes the largest finite value, infinity too.
static uint32_t encode_fp8(Format format, float value) {
    if (std::isnan(value)) return 0x7f;
    int mantissa_bits = format == e4m3 ? 3 : 2, lowest_exponent = format == e4m3 ? -6 : -14;
    float size = std::fmin(std::fabs(value), format == e4m3 ? 448.0f : 57344.0f);
    int exponent = std::ilogb(std::fmax(size, std::ldexp(1.0f, lowest_exponent)));
    int steps = std::nearbyint(std::ldexp(size, mantissa_bits - exponent));
    return std::signbit(value) << 7 | ((exponent - lowest_exponent) << mantissa_bits) + steps;
}

float decode(Format format, uint32_t bits) {
    if (format == e4m3) return decode_e4m3(bits);
    if (format == e5m2) return decode(f16, bits << 8);
    if (format == f16) return __builtin_ia32_vcvtph2ps((short __attribute__((vector_size(16)))){short(bits)})[0];
    return __builtin_bit_cast(float, format == bf16 ? bits << 16 : bits & ~0x1fffu);
}

uint32_t encode(Format format, float value) {  // to 16 or 8 bits, rounding to nearest even
    if (format == e4m3 || format == e5m2) return encode_fp8(format, value);
    if (std::isnan(value)) return 0x7fff;
    if (format == f16) return (uint16_t)__builtin_ia32_vcvtps2ph((float __attribute__((vector_size(16)))){value}, 0)[0];
    uint32_t bits = __builtin_bit_cast(uint32_t, value);
    return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

static void require_whole_warp(unsigned mask) {
    if (mask != ~0u) fail("the emulator has no model of a partial warp mask");
}

uint32_t shuffle(unsigned mask, uint32_t value, int source_lane) {
    require_whole_warp(mask);
    struct Lane { uint32_t offered, received; int source; } mine{value, 0, source_lane % WARP};
    meet("a shuffle", &mine, [](void **operands) {
        auto lanes = (Lane **)operands;
        for (int i = 0; i < WARP; i++) lanes[i]->received = lanes[lanes[i]->source]->offered;
    });
    return mine.received;
}

uint32_t ballot(unsigned mask, bool vote) {
    require_whole_warp(mask);
    uint32_t mine = uint32_t(vote) << lane();
    meet("a vote", &mine, [](void **operands) {
        uint32_t votes = 0;
        for (int i = 0; i < WARP; i++) votes |= *(uint32_t *)operands[i];
        for (int i = 0; i < WARP; i++) *(uint32_t *)operands[i] = votes;
    });
    return mine;
}

// Lane 8m + r points at row r of matrix m. Each lane receives two neighbouring cells of every matrix.
void load_matrix(int count, bool transposed, uint32_t row_address, uint32_t **registers) {
    struct Lane { int count; bool transposed; const uint16_t *row; uint32_t **registers; };
    Lane mine{count, transposed, lane() < 8 * count ? (uint16_t *)resolve_shared(row_address, 16) : nullptr, registers};
    if (mine.row) note_access(__builtin_return_address(0), row_address, 16);
    meet("ldmatrix", &mine, [](void **operands) {
        auto lanes = (Lane **)operands;
        for (int matrix = 0; matrix < lanes[0]->count; matrix++)
            for (int cell = 0; cell < 64; cell++) {
                int row = cell / 8, column = cell % 8;
                if (lanes[0]->transposed) std::swap(row, column);
                ((uint16_t *)lanes[cell / 2]->registers[matrix])[cell % 2] = lanes[8 * matrix + row]->row[column];
            }
    });
}

// The same layout, the other way.
void store_matrices(bool transposed, uint32_t row_address, const uint32_t *words) {
    struct Lane { bool transposed; uint16_t *row; const uint32_t *words; };
    Lane mine{transposed, (uint16_t *)resolve_shared(row_address, 16), words};
    note_access(__builtin_return_address(0), row_address, 16), note_write(row_address, 16);
    meet("stmatrix", &mine, [](void **operands) {
        auto lanes = (Lane **)operands;
        for (int matrix = 0; matrix < 4; matrix++)
            for (int cell = 0; cell < 64; cell++) {
                int row = cell / 8, column = cell % 8;
                if (lanes[0]->transposed) std::swap(row, column);
                lanes[8 * matrix + row]->row[column] = lanes[cell / 2]->words[matrix] >> cell % 2 * 16;
            }
    });
}

static float toward_zero(double value) {
    float nearest = value;
    bool too_far = std::isfinite(nearest) && std::fabs(nearest) > std::fabs(value);
    return __builtin_bit_cast(float, __builtin_bit_cast(uint32_t, nearest) - too_far);
}

// The 8-bit tensor core, as far as it is known: some products and the sum so far are each cut to the 14 bits from the
// largest one's first, and their total is cut to its own first 14.
static double short_sum(double sum, const double *a, const double *b, int count) {
    double largest = std::fabs(sum), exact = std::inner_product(a, a + count, b, sum);
    for (int k = 0; k < count; k++) largest = std::max(largest, std::fabs(a[k] * b[k]));
    if (largest == 0 || !std::isfinite(exact)) return exact;
    double units_in_one = std::ldexp(1.0, 13 - std::ilogb(largest));
    int units = sum * units_in_one;
    for (int k = 0; k < count; k++) units += int(a[k] * b[k] * units_in_one);
    int last_place = 1 << std::max(18 - __builtin_clz(std::abs(units) | 1), 0);
    return units / last_place * last_place / units_in_one;
}

// PTX leaves the rounding of the sum open. Tensor cores truncate, so that errors add up along a chain of products.
static float sum_of_products(const Mma &kind, float start, const double *a, const double *b) {
    bool is_fp8 = kind.k == 32;
    if (is_fp8 && kind.short_fp8_sums) return short_sum(short_sum(start, a, b, 16), a + 16, b + 16, 16);
    double sum = is_fp8 ? 0 : start;  // built from float16 products, it adds the start last, and rounds to nearest
    for (int k = 0; k < kind.k; k++) sum += a[k] * b[k];
    return is_fp8 ? start + toward_zero(sum) : toward_zero(sum);
}

// Lane 4g + t holds rows g and g + 8 of A and of the result, and column g of B.
static void multiply_fragments(void **operands) {
    auto lanes = (Mma **)operands;
    const Mma &kind = *lanes[0];
    int per_word = kind.k / 8, bits = 32 / per_word;
    double a[16][32], b[8][32];
    for (int i = 0; i < WARP; i++) {
        int g = i / 4, t = i % 4;
        for (int part = 0; part < 2; part++)
            for (int e = 0; e < per_word; e++) {
                int k = (4 * part + t) * per_word + e;
                a[g][k] = decode(kind.a_format, lanes[i]->a[2 * part] >> bits * e);
                a[g + 8][k] = decode(kind.a_format, lanes[i]->a[2 * part + 1] >> bits * e);
                b[g][k] = decode(kind.b_format, lanes[i]->b[part] >> bits * e);
            }
    }
    for (int i = 0; i < WARP; i++)
        for (int j = 0; j < 4; j++)
            *lanes[i]->d[j] = sum_of_products(kind, lanes[i]->c[j], a[i / 4 + j / 2 * 8], b[i % 4 * 2 + j % 2]);
}
void mma(const Mma &mine) { meet("mma.sync", &mine, multiply_fragments); }

static float flushed(float x) { return std::fpclassify(x) == FP_SUBNORMAL ? std::copysign(0.0f, x) : x; }

// One thread runs at a time, so a plain sum is atomic. `red` takes subnormal terms and results for zero.
void add_to_global(float *target, const float *terms, size_t count) {
    if ((uintptr_t)target % (4 * count)) fail("misaligned %zu-byte red", 4 * count);
    for (size_t i = 0; i < count; i++) target[i] = flushed(flushed(target[i]) + flushed(terms[i]));
}

// The target holds poison from the issue until the wait that covers it.
void copy_async(uint32_t target, const void *source, size_t bytes, size_t source_bytes) {
    if (source_bytes > bytes) fail("cp.async reads %zd bytes to fill %zu", source_bytes, bytes);
    if ((uintptr_t)source % bytes) fail("misaligned %zu-byte cp.async", bytes);
    Copy copy{target, resolve_shared(target, bytes), {}, bytes};
    note_access(__builtin_return_address(0), target, bytes);
    memcpy(copy.data, source, source_bytes);
    memset(copy.target, POISON, bytes);
    me->open_copies.push_back(copy);
}

void commit_copies() { me->committed_copies.emplace_back().swap(me->open_copies); }

void wait_for_copies(size_t groups_left) {
    for (auto &groups = me->committed_copies; groups.size() > groups_left; groups.pop_front())
        for (Copy &copy : groups.front()) {
            memcpy(copy.target, copy.data, copy.bytes);
            note_write(copy.address, copy.bytes);
        }
}
}  // namespace simt
