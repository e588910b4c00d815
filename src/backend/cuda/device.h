// The CUDA back end's state. Only this folder and its test double know CUDA.
#pragma once

#include <cuda_runtime_api.h>

#ifdef __cplusplus
extern "C" {
#endif

#include "backend/gpu.h"
#include "base/sizes.h"

enum {
    MARKS = 1024,                    // outstanding in one queue, which bounds the host's lead
    STAGING_BYTES = 1 << 20,         // each half of the pinned buffer behind small copies
    SCRATCH_BYTES = 32 << 20,        // any op's own, until the next op
    BLAS_WORKSPACE_BYTES = 32 << 20, // what NVIDIA advises for Hopper and later
    MOVES = 96,                      // in one launch, whose parameters may take 4 KiB
    FEW_ROWS = 4,
    FEW_QUANTIZED_ROWS = 16, // beyond them, decoding all weights for cuBLAS costs less
};

typedef struct {
    cudaStream_t stream;
    cudaEvent_t events[MARKS]; // by serial number modulo MARKS
    int64_t marked, passed;    // serial numbers, from 1
} cuda_queue;

typedef struct {
    char *to;
    const char *from; // NULL for a fill
    int32_t rows, row_bytes, to_stride, from_stride;
    uint32_t even_words; // of a filled row; the odd ones are zero
    int32_t end_block;   // of the launch
} cuda_move;

typedef struct {
    cuda_move each[MOVES];
    int64_t count; // leaves no padding, which GCC 12 clears in the wrong place for the test double
} cuda_moves;

typedef struct {
    gpu card;
    int ordinal, multiprocessors;
    int capability; // such as 86 for 8.6
    char name[300];
    osp_error failure;

    cuda_queue queues[QUEUES];
    struct cublasContext *blas;
    char *scratch; // the start of the first allocation

    cuda_moves moves; // ops that have yet to be launched
    char *staging;
    int64_t staging_used_bytes; // in the half being filled
    int staging_half;
    gpu_mark other_half_free;
} cuda_backend;

static inline cuda_backend *cuda_of(const void *backend_or_gpu) {
    return (cuda_backend *)backend_or_gpu;
}

// ---- device.c

// Keeps the first failure.
bool cuda_succeeds(cuda_backend *self, cudaError_t status, const char *call);
// Comes before every call. The current card belongs to the calling thread, and a new thread would
// make a context on card 0. Launches the waiting moves. False once anything has failed.
bool cuda_enter(cuda_backend *self);
#define CUDA(self, call, ...) (cuda_enter(self) && cuda_succeeds(self, call(__VA_ARGS__), #call))

// ---- queues.c

bool cuda_queues_open(cuda_backend *self);
void cuda_queues_close(cuda_backend *self);

// ---- matmul.c

bool cuda_blas_open(cuda_backend *self);
bool cuda_blas_use_workspace(cuda_backend *self, void *workspace);
void cuda_blas_close(cuda_backend *self);

// ---- moves.cu

// Each is an op. The matrices have one type, and a fill of other than zero is f32.
void cuda_copy_soon(cuda_backend *self, matrix to, matrix from);
void cuda_copy_bytes_soon(cuda_backend *self, void *to, const void *from, int64_t bytes);
void cuda_fill_soon(cuda_backend *self, matrix to, float even_columns);
void cuda_send_moves(cuda_backend *self);

// ---- The other kernels' files

void cuda_add_row_ops(backend_ops *ops);
void cuda_add_layer_ops(backend_ops *ops);
void cuda_add_attention_ops(backend_ops *ops);
void cuda_add_training_ops(backend_ops *ops);
void cuda_move_rows(gpu *card, matrix tile, int64_t first_row, const int32_t *host_rows,
                    matrix dense, bool write);
// c = a b' for at most FEW_ROWS rows, reading b once, in whatever type it has.
void cuda_multiply_few_rows(backend *self, matrix c, matrix a, matrix b, bool accumulate);
// The same for at most FEW_QUANTIZED_ROWS, and b in int8 or int4.
void cuda_multiply_quantized(backend *self, matrix c, matrix a, matrix b, bool accumulate);
void cuda_dequantize(backend *self, matrix to, matrix from);
// For the types of base/encodings.h.
void cuda_decode(backend *self, matrix to, weight_view from);

#ifdef __cplusplus
}
#endif
