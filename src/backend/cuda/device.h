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
    STAGING_BYTES = 1 << 20,         // each half of the pinned buffer behind the upload op
    SCRATCH_BYTES = 32 << 20,        // any op's own, until the next op
    BLAS_WORKSPACE_BYTES = 32 << 20, // what NVIDIA advises for Hopper and later
    FEW_ROWS = 4,
};

typedef struct {
    cudaStream_t stream;
    cudaEvent_t events[MARKS]; // by serial number modulo MARKS
    int64_t marked, passed;    // serial numbers, from 1
} cuda_queue;

typedef struct {
    gpu card;
    int ordinal, capability; // such as 86 for 8.6
    char name[300];
    osp_error failure;

    cuda_queue queues[QUEUES];
    struct cublasContext *blas;
    char *scratch; // the start of the first allocation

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
// make a context on card 0. False once anything has failed.
bool cuda_enter(cuda_backend *self);
#define CUDA(self, call, ...) (cuda_enter(self) && cuda_succeeds(self, call(__VA_ARGS__), #call))

// ---- queues.c

bool cuda_queues_open(cuda_backend *self);
void cuda_queues_close(cuda_backend *self);

// ---- matmul.c

bool cuda_blas_open(cuda_backend *self);
bool cuda_blas_use_workspace(cuda_backend *self, void *workspace);
void cuda_blas_close(cuda_backend *self);

// ---- The kernels' files

void cuda_add_row_ops(backend_ops *ops);
void cuda_add_layer_ops(backend_ops *ops);
void cuda_add_attention_ops(backend_ops *ops);
void cuda_add_training_ops(backend_ops *ops);
void cuda_move_rows(gpu *card, matrix tile, int64_t first_row, const int32_t *host_rows,
                    matrix dense, bool write);
// c = a b' for at most FEW_ROWS rows, reading b once, in whatever type it has.
void cuda_multiply_few_rows(backend *self, matrix c, matrix a, matrix b, bool accumulate);
void cuda_multiply_quantized(backend *self, matrix c, matrix a, matrix b, bool accumulate);
void cuda_dequantize(backend *self, matrix to, matrix from);
// For the types of base/encodings.h.
void cuda_decode(backend *self, matrix to, weight_view from);

#ifdef __cplusplus
}
#endif
