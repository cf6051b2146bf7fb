// A CPU model of CUDA's execution: one fiber a thread, one block at a time. This is what a kernel can call.
#include <stddef.h>
#include <stdint.h>

namespace simt {
constexpr int POISON = 0xff;  // bytes that nobody has written yet: a NaN in every float format

struct Index { unsigned x, y, z; };
extern Index thread_index, block_index, block_size, grid_size;

enum Format { f16, bf16, tf32, e4m3, e5m2 };
float decode(Format, uint32_t bits);
uint32_t encode(Format, float);

void *static_shared(uint32_t offset, size_t bytes);
uint8_t *dynamic_shared_start();
uint32_t shared_address(const void *);

int lane();
void block_barrier();
uint32_t shuffle(unsigned mask, uint32_t value, int source_lane);
uint32_t ballot(unsigned mask, bool vote);
void load_matrix(int count, bool transposed, uint32_t row_address, uint32_t **registers);
void store_matrices(bool transposed, uint32_t row_address, const uint32_t *words);

struct Mma {  // one thread's operands of an m16n8 product
    int k;
    Format a_format, b_format;
    bool short_fp8_sums;
    float **d;
    const uint32_t *a, *b;
    const float *c;
};
void mma(const Mma &);

void add_to_global(float *target, const float *terms, size_t count);

void copy_async(uint32_t target, const void *source, size_t bytes, size_t source_bytes);
void commit_copies();
void wait_for_copies(size_t groups_left);

// The rest is sm_90a's.
void named_barrier(int number, size_t threads, bool waits);
void set_registers(int count, bool increases);
void proxy_fence();
void mbarrier_init(uint32_t address, int count);
void mbarrier_update(uint32_t address, int arrivals, int expected_bytes);
bool mbarrier_wait(uint32_t address, unsigned parity);

void load_box(uint32_t target, const void *map, int rank, const int *corner, uint32_t barrier);
void store_box(const void *map, int rank, const int *corner, uint32_t source);
void load_run(uint32_t target, const void *source, int bytes, uint32_t barrier);
void add_run(void *target, uint32_t source, int bytes);
void commit_stores();
void wait_for_stores(size_t groups_left);

struct Wgmma {  // one thread's operands of an m64 product
    int n, k;
    Format a_format, b_format;
    bool adds, a_transposed, b_transposed;
    float **d;
    uint32_t **a;  // null if A is in shared memory
    uint64_t a_matrix, b_matrix;
};
void wgmma(const Wgmma &);
void wgmma_fence();
void wgmma_commit();
void wgmma_wait(size_t groups_left);
}  // namespace simt
