// What CuTe says of the tensor cores' layouts, for test_cute_oracle.py. Nothing here knows a layout of its own.
//
// A `kernel_` runs in the emulator: it lays out operands as CuTe would, issues one instruction, and compares the result.
// A `tile_` and the `accumulator` give CuTe's numbers, for the tests to compare with the kernels' own.
#include "simt.h"

// CuTe builds descriptors from this intrinsic. Outside the emulator, `host_shared` stands for shared memory.
#define CUTE_CVTA_GENERIC_TO_SHARED_ACTIVATED 1
static bool is_emulated;
alignas(1024) static char host_shared[1 << 18];
static size_t __cvta_generic_to_shared(const void *pointer) {
    return is_emulated ? simt::shared_address(pointer) : (const char *)pointer - host_shared;
}

#include <cute/tensor.hpp>

#include <cute/atom/copy_atom.hpp>
#include <cute/atom/mma_atom.hpp>

using namespace cute;
using GMMA::Major;
using bf16 = bfloat16_t;
using e4m3 = float_e4m3_t;

extern "C" {
long compared, wrong;
}

namespace {
void expect(bool holds) { compared++, wrong += !holds; }

template <class T> constexpr simt::Format format = simt::tf32;
template <> constexpr simt::Format format<half_t> = simt::f16;
template <> constexpr simt::Format format<bf16> = simt::bf16;
template <> constexpr simt::Format format<e4m3> = simt::e4m3;
template <> constexpr simt::Format format<float_e5m2_t> = simt::e5m2;

// From -2 to 2, so that every format holds it and every sum is exact.
float scrambled(unsigned seed, unsigned row, unsigned k) {
    unsigned hash = (seed + 977 * row + 131071 * k) * 2654435761u;
    hash ^= hash >> 15;
    return int((hash * 2246822519u >> 20) % 5) - 2;
}
float a_value(int m, int k) { return scrambled(1, m, k); }
float b_value(int n, int k) { return scrambled(2, n, k); }

float product(int m, int n, int depth) {
    float sum = 0;
    for (int k = 0; k < depth; k++) sum += a_value(m, k) * b_value(n, k);
    return sum;
}

// The emulator takes the registers that it writes by their addresses.
template <class T, int count> struct Registers {
    T values[count] = {}, *addresses[count];
    Registers() {
        for (int i = 0; i < count; i++) addresses[i] = values + i;
    }
};

// A fragment's layout maps a thread and one of its values to an index into the matrix, column by column.
template <class Layout, int rows, class T> void fill(T *fragment, int thread, float (*value)(int, int)) {
    for (int v = 0; v < size<1>(Layout{}); v++) {
        int index = Layout{}(thread, v);
        fragment[v] = T(value(index % rows, index / rows));
    }
}

template <class Layout, int rows> void expect_product(const float *sums, int thread, int depth) {
    for (int v = 0; v < size<1>(Layout{}); v++) {
        int index = Layout{}(thread, v);
        expect(sums[v] == product(index % rows, index / rows, depth));
    }
}

template <class Op> void mma() {
    using Traits = MMA_Traits<Op>;
    using A = typename Traits::ValTypeA;
    using B = typename Traits::ValTypeB;
    constexpr int depth = get<2>(typename Traits::Shape_MNK{});
    uint32_t a[4], b[2];
    Registers<float, 4> sums;
    fill<typename Traits::ALayout, 16>((A *)a, simt::lane(), a_value);
    fill<typename Traits::BLayout, 8>((B *)b, simt::lane(), b_value);
    simt::mma({depth, format<A>, format<B>, false, sums.addresses, a, b, sums.values});
    expect_product<typename Traits::CLayout, 16>(sums.values, simt::lane(), depth);
}

// A copy's layouts map a thread and one of its bits to a bit of the whole. Each element here holds its own number.
template <class Layout> uint16_t element_number(int value) { return Layout{}(simt::lane(), 16 * value) / 16; }

template <class Op, class Copy> void copy_matrices(uint16_t *source, const uint16_t *target, Copy copy) {
    for (int v = 0; v < 8; v++) source[v] = element_number<typename Copy_Traits<Op>::SrcLayout>(v);
    simt::block_barrier();
    copy();
    simt::block_barrier();
    for (int v = 0; v < 8; v++) expect(target[v] == element_number<typename Copy_Traits<Op>::DstLayout>(v));
}

uint16_t *lanes_row() { return (uint16_t *)simt::dynamic_shared_start() + 8 * simt::lane(); }

template <class Op, bool transposed> void ldmatrix() {
    Registers<uint32_t, 4> words;
    auto load = [&] { simt::load_matrix(4, transposed, simt::shared_address(lanes_row()), words.addresses); };
    copy_matrices<Op>(lanes_row(), (uint16_t *)words.values, load);
}

template <class Op, bool transposed> void stmatrix() {
    uint32_t words[4];
    auto store = [&] { simt::store_matrices(transposed, simt::shared_address(lanes_row()), words); };
    copy_matrices<Op>((uint16_t *)words, lanes_row(), store);
}

// An operand in shared memory, with the widest swizzle that fits, as CUTLASS would choose.
template <class T, Major major, int rows, int depth> auto shared_tile(void *start) {
    constexpr int bytes = (major == Major::K ? depth : rows) * sizeof(T);
    using Narrow = conditional_t<bytes % 64 == 0, GMMA::Layout_SW64_Atom<T, major>, GMMA::Layout_SW32_Atom<T, major>>;
    using Atom = conditional_t<bytes % 128 == 0, GMMA::Layout_SW128_Atom<T, major>, Narrow>;
    using Order = conditional_t<major == Major::K, Step<_1, _2>, Step<_2, _1>>;
    return make_tensor(make_smem_ptr((T *)start), tile_to_shape(Atom{}, Shape<Int<rows>, Int<depth>>{}, Order{}));
}

template <class Tile> void fill_tile(Tile tile, float (*value)(int, int)) {
    for (int row = 0; row < size<0>(tile); row++)
        for (int k = 0; k < size<1>(tile); k++) tile(row, k) = typename Tile::value_type(value(row, k));
}

enum Source { IN_SHARED, HELD };

template <class Op, Source a_source, Major a_major, Major b_major, int depth> void wgmma() {
    using Traits = MMA_Traits<Op>;
    using T = typename Traits::ValTypeB;
    constexpr int columns = get<1>(typename Traits::Shape_MNK{}), step_depth = get<2>(typename Traits::Shape_MNK{});
    int thread = simt::thread_index.x;
    auto a = shared_tile<T, a_major, 64, depth>(simt::dynamic_shared_start());
    auto b = shared_tile<T, b_major, columns, depth>(simt::dynamic_shared_start() + (32 << 10));
    if (thread == 0) fill_tile(a, a_value), fill_tile(b, b_value);
    simt::proxy_fence();
    simt::block_barrier();

    auto mine = make_tiled_mma(Op{}).get_slice(thread);
    Registers<float, columns / 2> sums;
    for (int step = 0; step < depth / step_depth; step++) {
        Registers<uint32_t, 4> held;
        uint64_t a_descriptor = 0, b_descriptor = mine.make_fragment_B(mine.partition_B(b))(0, 0, step);
        if constexpr (a_source == HELD)
            for (int v = 0; v < step_depth / 2; v++) ((T *)held.values)[v] = mine.partition_A(a)(v, 0, step);
        else
            a_descriptor = mine.make_fragment_A(mine.partition_A(a))(0, 0, step);
        simt::wgmma_fence();
        simt::wgmma({columns, step_depth, format<T>, format<T>, true, a_major == Major::MN, b_major == Major::MN,
                     sums.addresses, a_source == HELD ? held.addresses : nullptr, a_descriptor, b_descriptor});
        simt::wgmma_commit();
        simt::wgmma_wait(0);
    }
    expect_product<typename Traits::CLayout, 64>(sums.values, thread, depth);
}

// A box that is swizzled over its whole width must read CuTe's tile in the order of its rows.
template <int width, int box_width = width> void tma() {
    constexpr int count = 16 * width;
    static uint16_t stored[count];
    if (simt::thread_index.x != 0) return;
    auto tile = shared_tile<uint16_t, Major::K, 16, width>(simt::dynamic_shared_start());
    for (int i = 0; i < count; i++) tile(i / width, i % width) = i;
    struct {  // as the emulator's launcher encodes a map
        void *start;
        int64_t rank, sizes[5], strides[5], box[5];
    } map{stored, 2, {box_width, count / box_width}, {2, 2 * box_width}, {box_width, count / box_width}};
    int corner[2] = {};
    simt::proxy_fence();
    simt::store_box(&map, 2, corner, simt::shared_address(simt::dynamic_shared_start()));
    simt::commit_stores();
    simt::wait_for_stores(0);
    for (int i = 0; i < count; i++) expect(stored[i] == i);
}

// A descriptor for each step of a product, and the byte offset of each element of the `rows` x `width` matrix.
template <class T, int rows, int width, Major major> void describe(int start, uint64_t *descriptors, int *offsets) {
    constexpr bool sums_along_rows = major == Major::K;
    constexpr int kept = sums_along_rows ? rows : width, depth = sums_along_rows ? width : rows;
    constexpr int step_depth = 32 / sizeof(T);
    is_emulated = false;
    auto tile = shared_tile<T, major, kept, depth>(host_shared + start);
    for (int step = 0; step < depth / step_depth; step++) {
        auto part = local_tile(tile, Shape<Int<kept>, Int<step_depth>>{}, make_coord(0, step));
        descriptors[step] = GMMA::make_gmma_desc<major>(part);
    }
    for (int row = 0; row < rows; row++)
        for (int column = 0; column < width; column++)
            *offsets++ = (char *)&(sums_along_rows ? tile(row, column) : tile(column, row)) - (host_shared + start);
}

constexpr Major K = Major::K, MN = Major::MN;
using bfloat16 = bf16;  // the kernels' names
using float8_e4m3fn = e4m3;
}  // namespace

#define KERNEL(name, ...) \
    extern "C" void kernel_##name(const uint64_t *) { is_emulated = true, __VA_ARGS__(); }

KERNEL(mma_f16, mma<SM80_16x8x16_F32F16F16F32_TN>)
KERNEL(mma_bf16, mma<SM80_16x8x16_F32BF16BF16F32_TN>)
KERNEL(mma_tf32, mma<SM80_16x8x8_F32TF32TF32F32_TN>)
KERNEL(mma_e4m3, mma<SM89_16x8x32_F32E4M3E4M3F32_TN>)
KERNEL(mma_e4m3_e5m2, mma<SM89_16x8x32_F32E4M3E5M2F32_TN>)
KERNEL(ldmatrix, ldmatrix<SM75_U32x4_LDSM_N, false>)
KERNEL(ldmatrix_transposed, ldmatrix<SM75_U16x8_LDSM_T, true>)
KERNEL(stmatrix, stmatrix<SM90_U32x4_STSM_N, false>)
KERNEL(stmatrix_transposed, stmatrix<SM90_U16x8_STSM_T, true>)
KERNEL(wgmma_k_k, wgmma<SM90_64x128x16_F32BF16BF16_SS<K, K>, IN_SHARED, K, K, 128>)
KERNEL(wgmma_k_k_swizzle_64, wgmma<SM90_64x128x16_F32BF16BF16_SS<K, K>, IN_SHARED, K, K, 96>)
KERNEL(wgmma_mn_mn, wgmma<SM90_64x64x16_F32BF16BF16_SS<MN, MN>, IN_SHARED, MN, MN, 128>)
KERNEL(wgmma_held_mn, wgmma<SM90_64x128x16_F32BF16BF16_RS<K, MN>, HELD, K, MN, 128>)
KERNEL(wgmma_held_mn_swizzle_64, wgmma<SM90_64x96x16_F32BF16BF16_RS<K, MN>, HELD, K, MN, 128>)
KERNEL(wgmma_e4m3, wgmma<SM90_64x128x32_F32E4M3E4M3_SS_TN<>, IN_SHARED, K, K, 128>)
KERNEL(wgmma_held_e4m3, wgmma<SM90_64x128x32_F32E4M3E4M3_RS_TN<>, HELD, K, K, 128>)
KERNEL(tma_swizzle_128, tma<64>)
KERNEL(tma_swizzle_64, tma<32>)
KERNEL(tma_swizzle_32, tma<16>)
KERNEL(planted_ldmatrix_that_does_not_transpose, ldmatrix<SM75_U16x8_LDSM_T, false>)
KERNEL(planted_tma_with_half_the_swizzle, tma<64, 32>)

#define TILE(dtype, rows, width, major)                                                                   \
    extern "C" void tile_##dtype##_##rows##_##width##_##major(int start, uint64_t *descriptors, int *offsets) { \
        describe<dtype, rows, width, major>(start, descriptors, offsets);                                 \
    }

TILE(bfloat16, 64, 128, K)
TILE(bfloat16, 64, 128, MN)
TILE(bfloat16, 128, 128, K)
TILE(bfloat16, 128, 128, MN)
TILE(bfloat16, 128, 64, K)
TILE(bfloat16, 128, 64, MN)
TILE(bfloat16, 176, 96, K)
TILE(bfloat16, 176, 96, MN)
TILE(bfloat16, 80, 256, K)
TILE(bfloat16, 80, 256, MN)
TILE(bfloat16, 128, 32, K)
TILE(bfloat16, 128, 32, MN)
TILE(float8_e4m3fn, 256, 128, K)

// The index, column by column, of a thread's value among the 64 x 128 sums of a `wgmma`.
extern "C" int accumulator(int thread, int value) { return GMMA::CLayout_64x128{}(thread, value); }
