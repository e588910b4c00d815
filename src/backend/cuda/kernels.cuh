// What the kernels share: reading and writing any type, and four ways to spread work over threads.
// None of them uses an atomic, so a call repeats bit for bit.
#pragma once

#include <assert.h>
#include <cuda_runtime.h>
#include <float.h>
#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

// The CPU's own conversions and hashes serve the kernels too, so that both give the same bits.
#define inline inline __host__ __device__
#include "base/matrix.h"
#include "base/quantized.h"
#include "base/random.h"
#include "base/sizes.h"
#undef inline

#include "backend/cuda/device.h"
#include "backend/cuda/instructions.cuh"

enum { WARP = 32, BLOCK_THREADS = 256, GRID_LIMIT = 65535 };

// An array stays in registers only if every index into it is a constant.
#define UNROLLED_FOR _Pragma("unroll") for
#define ROLLED_FOR _Pragma("unroll 1") for

template <class... Parameters, class... Arguments>
static void launch(backend *base, void (*kernel)(Parameters...), dim3 grid, dim3 block,
                   Arguments... arguments) {
    cuda_backend *self = cuda_of(base);
    cudaLaunchConfig_t config = {};
    config.gridDim = grid;
    config.blockDim = block;
    config.stream = self->queues[QUEUE_OPS].stream;
    if (grid.x && grid.y && grid.z)
        (void)CUDA(self, cudaLaunchKernelEx, &config, kernel, arguments...);
}

static inline __device__ float load(const void *row, dtype type, int64_t column) {
    if (type == DTYPE_F32)
        return ((const float *)row)[column];
    uint16_t half = ((const uint16_t *)row)[column];
    return type == DTYPE_BF16 ? bf16_to_float(half) : widen_f16(half);
}

static inline __device__ float load(const matrix &from, int64_t row, int64_t column) {
    return load(matrix_row(from, row), from.type, column);
}

static inline __device__ uint16_t round_to_half(float value, dtype type) {
    return type == DTYPE_BF16 ? bf16_from_float(value) : round_to_f16(value);
}

static inline __device__ uint32_t round_pair(float low, float high, dtype type) {
    return type == DTYPE_BF16 ? round_to_bf16_pair(low, high)
                              : round_to_f16(low) | (uint32_t)round_to_f16(high) << 16;
}

template <class Type>
static inline __device__ Type &at(const matrix &of, int64_t row, int64_t column) {
    return ((Type *)matrix_row(of, row))[column];
}

static inline __device__ void store(const matrix &to, int64_t row, int64_t column, float value) {
    if (to.type == DTYPE_F32)
        at<float>(to, row, column) = value;
    else
        at<uint16_t>(to, row, column) = round_to_half(value, to.type);
}

// ---- Eight elements of a row. With less in flight for each thread, memory would stand idle.

enum { OCTET = 8, VECTOR_BYTES = 16 };

#define FOR_OCTET(i) UNROLLED_FOR (int i = 0; i < OCTET; i++)

struct octet {
    float values[OCTET];

    __device__ float &operator[](int i) {
        return values[i];
    }
    __device__ float operator[](int i) const {
        return values[i];
    }
};

// The part of a row from some column on.
struct row_tail {
    char *start;
    int bytes; // up to those of an octet

    __device__ row_tail(const matrix &of, int64_t row, int64_t column)
        : start((char *)matrix_row(of, row) + column * dtype_bytes(of.type)),
          bytes((int)(min64(of.columns - column, OCTET) * dtype_bytes(of.type))) {
    }

    __device__ bool has_vector(int offset) const {
        return bytes >= offset + VECTOR_BYTES && (uintptr_t)start % VECTOR_BYTES == 0;
    }
    // Zero past the row's end.
    __device__ uint4 read(int offset) const {
        if (has_vector(offset))
            return *(const uint4 *)(start + offset);
        uint64_t low = 0, high = 0;
        ROLLED_FOR (int at = (int)min64(bytes - offset, VECTOR_BYTES) - 2; at >= 0; at -= 2) {
            high = high << 16 | low >> 48;
            low = low << 16 | *(const uint16_t *)(start + offset + at);
        }
        return {(uint32_t)low, (uint32_t)(low >> 32), (uint32_t)high, (uint32_t)(high >> 32)};
    }
    __device__ void write(int offset, uint4 words) const {
        if (has_vector(offset)) {
            *(uint4 *)(start + offset) = words;
            return;
        }
        uint64_t low = words.x | (uint64_t)words.y << 32, high = words.z | (uint64_t)words.w << 32;
        ROLLED_FOR (int at = 0; at < min64(bytes - offset, VECTOR_BYTES); at += 2) {
            *(uint16_t *)(start + offset + at) = (uint16_t)low;
            low = low >> 16 | high << 48;
            high >>= 16;
        }
    }
};

static inline __device__ octet load_octet(const matrix &from, int64_t row, int64_t column) {
    const row_tail tail(from, row, column);
    const uint4 front = tail.read(0);
    const uint4 back = from.type == DTYPE_F32 ? tail.read(VECTOR_BYTES) : uint4{};
    const uint32_t words[] = {front.x, front.y, front.z, front.w, back.x, back.y, back.z, back.w};
    octet result;
    if (from.type == DTYPE_F32)
        FOR_OCTET (i)
            result[i] = float_from_bits(words[i]);
    else if (from.type == DTYPE_BF16)
        FOR_OCTET (i)
            result[i] = bf16_to_float((uint16_t)(words[i / 2] >> i % 2 * 16));
    else
        FOR_OCTET (i)
            result[i] = widen_f16((uint16_t)(words[i / 2] >> i % 2 * 16));
    return result;
}

static inline __device__ void store_octet(const matrix &to, int64_t row, int64_t column,
                                          const octet &values) {
    const row_tail tail(to, row, column);
    uint32_t words[OCTET / 2];
    UNROLLED_FOR (int i = 0; i < OCTET / 2; i++)
        words[i] = to.type == DTYPE_F32 ? float_bits(values[i])
                                        : round_pair(values[2 * i], values[2 * i + 1], to.type);
    tail.write(0, {words[0], words[1], words[2], words[3]});
    if (to.type == DTYPE_F32)
        tail.write(VECTOR_BYTES, {float_bits(values[4]), float_bits(values[5]),
                                  float_bits(values[6]), float_bits(values[7])});
}

// ---- Across lanes

// Over each aligned run of `lanes` threads; all of them get the result.
template <class Number> static inline __device__ Number lane_sum(Number value, int lanes = WARP) {
    for (int step = lanes / 2; step; step /= 2)
        value += __shfl_xor_sync(~0u, value, step);
    return value;
}

static inline __device__ float lane_max(float value, int lanes = WARP) {
    for (int step = lanes / 2; step; step /= 2)
        value = fmaxf(value, __shfl_xor_sync(~0u, value, step));
    return value;
}

// The same elements as the CPU drops.
static inline __device__ float dropout_factor(uint64_t key, int64_t index, float probability) {
    uint32_t bits = (uint32_t)index * 0x9e3779b9 + (uint32_t)key;
    bits = (bits ^ bits >> 16 ^ (uint32_t)(key >> 32)) * 0x85ebca6b;
    bits = (bits ^ bits >> 13) * 0xc2b2ae35;
    return float_from_bits(bits >> 9 | 0x3f800000) - 1 >= probability ? 1 / (1 - probability) : 0;
}

// ---- A thread for each element: work(row, column)

template <class Work> __global__ void element_kernel(int64_t rows, int64_t columns, Work work) {
    int64_t column = (int64_t)blockIdx.x * blockDim.x + threadIdx.x;
    for (int64_t row = (int64_t)blockIdx.y * blockDim.y + threadIdx.y;
         row < rows && column < columns; row += (int64_t)gridDim.y * blockDim.y)
        work(row, column);
}

template <class Work>
static void each_element(backend *self, int64_t rows, int64_t columns, Work work) {
    int64_t width = WARP;
    while (width < min64(columns, BLOCK_THREADS / 2))
        width *= 2;
    int64_t height = min64(BLOCK_THREADS / width, max64(rows, 1));
    dim3 grid(divide_up(columns, width), min64(divide_up(rows, height), GRID_LIMIT));
    launch(self, element_kernel<Work>, grid, dim3(width, height), rows, columns, work);
}

// ---- A thread for each octet: work(row, its first column)

template <class Work> struct by_octets {
    Work work;
    __device__ void operator()(int64_t row, int64_t index) const {
        work(row, index * OCTET);
    }
};

template <class Work>
static void each_octet(backend *self, int64_t rows, int64_t columns, Work work) {
    each_element(self, rows, divide_up(columns, OCTET), by_octets<Work>{work});
}

// ---- A team of threads for each item: work(item, lane)

// The first columns of a lane's share of a row's octets.
#define FOR_LANE(column, lane, columns)                                                            \
    for (int64_t column = (lane)*OCTET; column < (columns); column += blockDim.x * OCTET)

template <class Work> __global__ void team_kernel(int64_t items, Work work) {
    int64_t item = (int64_t)blockIdx.x * blockDim.y + threadIdx.y;
    if (item < items)
        work(item, (int)threadIdx.x);
}

template <class Work> static void each_warp(backend *self, int64_t items, Work work) {
    const int warps = 4;
    launch(self, team_kernel<Work>, dim3(divide_up(items, warps)), dim3(WARP, warps), items, work);
}

// A wide row gets a whole block. When one token is decoded, a warp would walk it all alone.
template <class Work>
static void each_row(backend *self, int64_t rows, int64_t columns, Work work) {
    if (columns <= 2 * WARP * OCTET)
        each_warp(self, rows, work);
    else
        launch(self, team_kernel<Work>, dim3(rows), dim3(BLOCK_THREADS), rows, work);
}

// All of the team get the result.
static inline __device__ float team_sum(float value) {
    __shared__ float of_warps[BLOCK_THREADS / WARP];
    value = lane_sum(value);
    if (blockDim.x == WARP)
        return value;
    __syncthreads(); // the last sum has been read
    if (threadIdx.x % WARP == 0)
        of_warps[threadIdx.x / WARP] = value;
    __syncthreads();
    float sum = 0;
    UNROLLED_FOR (int warp = 0; warp < BLOCK_THREADS / WARP; warp++)
        sum += of_warps[warp];
    return sum;
}

// ---- to[0] += the octets term(row, column) of all rows: slab by slab, then over the slabs

template <class Term> struct slab_sums {
    matrix sums;
    int64_t rows, slab_rows;
    Term term;
    __device__ void operator()(int64_t slab, int64_t column) const {
        octet sum = {};
        for (int64_t row = slab * slab_rows; row < min64((slab + 1) * slab_rows, rows); row++) {
            const octet terms = term(row, column);
            FOR_OCTET (i)
                sum[i] += terms[i];
        }
        store_octet(sums, slab, column, sum);
    }
};

struct slab_total {
    matrix to, sums;
    __device__ void operator()(int64_t, int64_t column) const {
        float sum = 0;
        for (int64_t slab = 0; slab < sums.rows; slab++)
            sum += at<float>(sums, slab, column);
        at<float>(to, 0, column) += sum;
    }
};

template <class Term>
static void add_column_sums(backend *self, matrix to, int64_t rows, Term term) {
    assert(to.type == DTYPE_F32 && to.columns * 4 <= SCRATCH_BYTES);
    int64_t most_slabs = min64(512, SCRATCH_BYTES / (to.columns * 4));
    int64_t slab_rows = max64(divide_up(rows, most_slabs), 16), slabs = divide_up(rows, slab_rows);
    matrix sums = matrix_dense(cuda_of(self)->scratch, DTYPE_F32, slabs, to.columns);
    each_octet(self, slabs, to.columns, slab_sums<Term>{sums, rows, slab_rows, term});
    each_element(self, 1, to.columns, slab_total{to, sums});
}
