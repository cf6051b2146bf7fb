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
}  // namespace simt
