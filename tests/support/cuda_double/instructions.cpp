// cp.async, ldmatrix and mma.
#include "double.h"

#include "base/number.h"

#include <vector>

namespace cuda_double {
namespace {

enum { WARP = 32, VECTOR_BYTES = 16 };

struct copy {
    void *to;
    const void *from;
};

std::vector<copy> pending_copies[1024]; // of each thread

struct matrix_load {
    uint32_t *to;
    const uint16_t *row;
    bool transposed;
};

struct product {
    float *c;
    const uint32_t *a;
    uint32_t b[2];
    bool bf16;
};

void check_alignment(const void *address) {
    if ((uintptr_t)address % VECTOR_BYTES)
        misuse("%p is not aligned to 16 bytes", address);
}

void load_for_warp(void *const *lanes) {
    auto of = [=](int lane) { return (const matrix_load *)lanes[lane]; };
    for (int lane = 0; lane < WARP; lane++) {
        for (int matrix = 0; matrix < 4; matrix++) {
            auto element = [&](int i) -> uint32_t {
                const int row = lane / 4, column = lane % 4 * 2 + i;
                return of(lane)->transposed ? of(8 * matrix + column)->row[row]
                                            : of(8 * matrix + row)->row[column];
            };
            of(lane)->to[matrix] = element(0) | element(1) << 16;
        }
    }
}

void multiply_for_warp(void *const *lanes) {
    count("mma");
    float a[16][16], b[16][8], c[16][8] = {};
    for (int lane = 0; lane < WARP; lane++) {
        const product *own = (const product *)lanes[lane];
        auto number = [=](uint32_t pair, int i) {
            return (own->bf16 ? bf16_to_float : f16_to_float)(uint16_t(pair >> i % 2 * 16));
        };
        const int group = lane / 4, k = lane % 4 * 2;
        for (int i = 0; i < 8; i++)
            a[group + (i & 2 ? 8 : 0)][k + i % 2 + (i >= 4 ? 8 : 0)] = number(own->a[i / 2], i);
        for (int i = 0; i < 4; i++)
            b[k + i % 2 + (i >= 2 ? 8 : 0)][group] = number(own->b[i / 2], i);
    }
    for (int row = 0; row < 16; row++)
        for (int k = 0; k < 16; k++)
            for (int column = 0; column < 8; column++)
                c[row][column] += a[row][k] * b[k][column];
    for (int lane = 0; lane < WARP; lane++)
        for (int i = 0; i < 4; i++)
            ((product *)lanes[lane])->c[i] += c[lane / 4 + (i >= 2 ? 8 : 0)][lane % 4 * 2 + i % 2];
}

} // namespace

// Until it is waited for, the target holds NaN.
void copy_later(void *to, const void *from, bool zeros) {
    check_alignment(to);
    check_alignment(from);
    memset(to, 0xff, VECTOR_BYTES);
    pending_copies[own_thread()].push_back({to, zeros ? nullptr : from});
}

void finish_copies() {
    static const char zeros[VECTOR_BYTES] = {};
    for (copy each : pending_copies[own_thread()])
        memcpy(each.to, each.from ? each.from : zeros, VECTOR_BYTES);
    pending_copies[own_thread()].clear();
}

void load_matrices(uint32_t to[4], const uint16_t *row, bool transposed) {
    check_alignment(row);
    matrix_load own = {to, row, transposed};
    with_warp(load_for_warp, &own);
}

void multiply_m16n8k16(float c[4], const uint32_t a[4], uint32_t b0, uint32_t b1, bool bf16) {
    static const bool has_bf16 = setting("CAPABILITY", 86) >= 80;
    if (bf16 && !has_bf16)
        misuse("this card's tensor cores lack bf16");
    product own = {c, a, {b0, b1}, bf16};
    with_warp(multiply_for_warp, &own);
}

} // namespace cuda_double
