// Each takes what a kernel's `launch` does, and gives torch's bits. One that returns false leaves the op to torch.

namespace {

struct BFloat16 {
    uint16_t bits;

    BFloat16(float value) {
        const auto wide = std::bit_cast<uint32_t>(value);
        bits = (wide + 0x7FFF + (wide >> 16 & 1)) >> 16;
    }
    operator float() const { return std::bit_cast<float>(uint32_t(bits) << 16); }
};

template <class Number> struct Sum {
    const Number *a, *b;
    Number *total;
    int64_t size;

    // Which NaN torch gives depends on its instruction set.
    bool run() const {
        const auto [a, b, total, size] = *this;
        int has_nan = 0;
#pragma omp simd reduction(| : has_nan)
        for (int64_t i = 0; i < size; ++i) {
            const float sum = float(a[i]) + float(b[i]);
            has_nan |= sum != sum;
            total[i] = sum;
        }
        return !has_nan;
    }
};

struct RowCopy {
    struct Axis {
        int64_t size, target_bytes, source_bytes;
    };
    char *target;
    const int64_t *index;
    const char *source;
    Axis outer, inner, indexed;
    int64_t index_stride, target_rows, row_bytes;

    bool run() const {
        for (int64_t row = 0; row < indexed.size; ++row) {
            if (uint64_t(index[row * index_stride]) >= uint64_t(target_rows)) return false;
        }
        for (int64_t i = 0; i < outer.size; ++i) {
            for (int64_t j = 0; j < inner.size; ++j) {
                char *to = target + i * outer.target_bytes + j * inner.target_bytes;
                const char *from = source + i * outer.source_bytes + j * inner.source_bytes;
                for (int64_t row = 0; row < indexed.size; ++row) {
                    const int64_t place = index[row * index_stride] * indexed.target_bytes;
                    std::memmove(to + place, from + row * indexed.source_bytes, row_bytes);
                }
            }
        }
        return true;
    }
};

}  // namespace

extern "C" {
bool add_float32(int, const Sum<float> *sum) { return sum->run(); }
bool add_bfloat16(int, const Sum<BFloat16> *sum) { return sum->run(); }
bool copy_rows(int, const RowCopy *copy) { return copy->run(); }
}
