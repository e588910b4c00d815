// The instructions that C++ cannot name. The test double has its own file of this name.
#pragma once

#ifndef __CUDA_ARCH__
#define HAS_AMPERE_INSTRUCTIONS 0
#else
#define HAS_AMPERE_INSTRUCTIONS (__CUDA_ARCH__ >= 800)
#endif

static inline __device__ float widen_f16(uint16_t half) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
    return value;
}

static inline __device__ uint16_t round_to_f16(float value) {
    uint16_t half;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(value));
    return half;
}

static inline __device__ uint32_t round_to_bf16_pair(float low, float high) {
#if HAS_AMPERE_INSTRUCTIONS
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
#else
    return bf16_from_float(low) | (uint32_t)bf16_from_float(high) << 16;
#endif
}

// 16 bytes, or zeros without reading `from`. They have arrived after await_shared_copies.
static inline __device__ void copy_to_shared(void *to, const void *from, bool zeros) {
#if HAS_AMPERE_INSTRUCTIONS
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :
                 : "r"((uint32_t)__cvta_generic_to_shared(to)), "l"(__cvta_generic_to_global(from)),
                   "r"(zeros ? 0 : 16)
                 : "memory");
#else
    *(uint4 *)to = zeros ? uint4{} : __ldg((const uint4 *)from);
#endif
}

static inline __device__ void await_shared_copies() {
#if HAS_AMPERE_INSTRUCTIONS
    asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

// Four squares of 8 by 8 halves in shared memory. Lane l names row l % 8 of square l / 8, and gets
// from each square the elements (l / 4, l % 4 * 2 + {0, 1}), or those of its transpose.
template <bool TRANSPOSED>
static inline __device__ void load_squares(uint32_t (&to)[4], const uint16_t *row) {
    const uint32_t address = (uint32_t)__cvta_generic_to_shared(row);
    if constexpr (TRANSPOSED)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                     : "r"(address)
                     : "memory");
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                     : "r"(address)
                     : "memory");
}

#define MULTIPLY_16_DEEP(type)                                                                     \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "                    \
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                 \
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                  \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_front), "r"(b_back))

#define MULTIPLY_8_DEEP(a_top, a_bottom, b)                                                        \
    asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "                               \
                 "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"                             \
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                  \
                 : "r"(a_top), "r"(a_bottom), "r"(b))

// c += a b', by a whole warp, in such squares. a is 16 by 16: its top and bottom left, then right.
// b is 8 by 16. c is 16 by 8: two floats of its top, then two of its bottom.
template <dtype TYPE>
static inline __device__ void multiply_squares(float (&c)[4], const uint32_t (&a)[4],
                                               uint32_t b_front, uint32_t b_back) {
#if HAS_AMPERE_INSTRUCTIONS
    if constexpr (TYPE == DTYPE_BF16)
        MULTIPLY_16_DEEP("bf16");
    else
        MULTIPLY_16_DEEP("f16");
#else
    if constexpr (TYPE == DTYPE_BF16)
        __trap(); // Turing is never given such a kernel, but must compile one
    MULTIPLY_8_DEEP(a[0], a[1], b_front);
    MULTIPLY_8_DEEP(a[2], a[3], b_back);
#endif
}
