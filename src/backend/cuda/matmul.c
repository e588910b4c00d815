// Products, by cuBLAS. It wants a and b in one type, and c in that or in f32; other operands go
// through the scratch space, a piece at a time.
#include "backend/cuda/device.h"
#include "base/quantized.h"

#include <assert.h>
#include <cublas_v2.h>

// Tensor cores need rows that start at multiples of 16 bytes.
enum { ROW_ALIGNMENT = 16, PIECE_UNIT = QUANTIZED_BLOCK };
enum { B_SCRATCH_BYTES = SCRATCH_BYTES / 8 * 7, C_SCRATCH_BYTES = SCRATCH_BYTES / 8 };

static bool blas_succeeds(cuda_backend *self, cublasStatus_t status, const char *call) {
    return status == CUBLAS_STATUS_SUCCESS ||
           FAIL(&self->failure, OSP_ERROR_SYSTEM, "the GPU failed in %s: %s", call,
                cublasGetStatusString(status));
}

#define BLAS(self, call, ...) (cuda_enter(self) && blas_succeeds(self, call(__VA_ARGS__), #call))

static cudaDataType type_of(matrix values) {
    return values.type == DTYPE_F32    ? CUDA_R_32F
           : values.type == DTYPE_BF16 ? CUDA_R_16BF
                                       : CUDA_R_16F;
}

static int stride_of(matrix values) {
    return (int)max64(values.stride_bytes / dtype_bytes(values.type), values.columns);
}

// cuBLAS reads our rows as columns, so it is asked for c' = b' a'.
static void gemm(cuda_backend *self, matrix c, matrix a, matrix b, unsigned flags) {
    const float one = 1, kept = flags & MATMUL_ACCUMULATE ? 1 : 0;
    bool turn_a = flags & MATMUL_TRANSPOSE_A, turn_b = flags & MATMUL_TRANSPOSE_B;
    (void)BLAS(self, cublasGemmEx, self->blas, turn_b ? CUBLAS_OP_T : CUBLAS_OP_N,
               turn_a ? CUBLAS_OP_T : CUBLAS_OP_N, (int)c.columns, (int)c.rows,
               (int)(turn_a ? a.rows : a.columns), &one, b.data, type_of(b), stride_of(b), a.data,
               type_of(a), stride_of(a), &kept, c.data, type_of(c), stride_of(c),
               CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT);
}

static matrix aligned_in(char *memory, dtype type, int64_t rows, int64_t columns) {
    return (matrix){memory, type, rows, columns,
                    round_up(columns * dtype_bytes(type), ROW_ALIGNMENT)};
}

static matrix slice(matrix whole, bool of_columns, int64_t first, int64_t count) {
    if (of_columns && dtype_is_quantized(whole.type))
        return quantized_columns(whole, first, count);
    return of_columns ? matrix_columns(whole, first, count) : matrix_rows(whole, first, count);
}

static void multiply_into_any(cuda_backend *self, matrix c, matrix a, matrix b, unsigned flags) {
    if (c.type == DTYPE_F32 || c.type == a.type) {
        gemm(self, c, a, b, flags);
        return;
    }
    matrix sums = aligned_in(self->scratch + B_SCRATCH_BYTES, DTYPE_F32, 0, c.columns);
    assert(sums.stride_bytes <= C_SCRATCH_BYTES);
    for (int64_t row = 0; row < c.rows; row += sums.rows) {
        sums.rows = min64(C_SCRATCH_BYTES / sums.stride_bytes, c.rows - row);
        gemm(self, sums, slice(a, flags & MATMUL_TRANSPOSE_A, row, sums.rows), b, flags);
        self->card.base.ops.convert(&self->card.base, matrix_rows(c, row, sums.rows), sums);
    }
}

// How many lines of b, each of `length` elements, are converted at once. Once the back end has
// failed, nothing touches the scratch space.
static int64_t piece_lines(cuda_backend *self, dtype type, int64_t length) {
    const int64_t most = B_SCRATCH_BYTES / round_up(length * dtype_bytes(type), ROW_ALIGNMENT);
    if (most < PIECE_UNIT && cuda_enter(self))
        error_set(&self->failure, OSP_ERROR_UNSUPPORTED,
                  "the GPU has no room to convert a weight that is %lld wide; use --device cpu",
                  (long long)length);
    return max64(round_down(most, PIECE_UNIT), PIECE_UNIT);
}

// The pieces of b go with columns of c, so each sum is whole and is rounded once.
static void multiply_converted(cuda_backend *self, matrix c, matrix a, matrix b, unsigned flags) {
    bool turn_b = flags & MATMUL_TRANSPOSE_B;
    const int64_t most = piece_lines(self, a.type, turn_b ? b.columns : b.rows);
    for (int64_t first = 0, count; first < c.columns; first += count) {
        count = min64(most, c.columns - first);
        matrix piece = slice(b, !turn_b, first, count);
        matrix converted = aligned_in(self->scratch, a.type, piece.rows, piece.columns);
        if (dtype_is_quantized(b.type))
            cuda_dequantize(&self->card.base, converted, piece);
        else
            self->card.base.ops.convert(&self->card.base, converted, piece);
        multiply_into_any(self, matrix_columns(c, first, count), a, converted, flags);
    }
}

static void matmul(backend *base, matrix c, matrix a, matrix b, unsigned flags) {
    if (!c.rows || !c.columns)
        return;
    bool few = c.rows <= (dtype_is_quantized(b.type) ? FEW_QUANTIZED_ROWS : FEW_ROWS) &&
               (flags & ~MATMUL_ACCUMULATE) == MATMUL_TRANSPOSE_B;
    // On Turing, cuBLAS has only a kernel for large matrices to offer bf16.
    bool has_kernel = a.type != DTYPE_BF16 || cuda_of(base)->capability >= 80;
    if (a.type == b.type && (has_kernel || !few))
        multiply_into_any(cuda_of(base), c, a, b, flags);
    else if (few && dtype_is_quantized(b.type))
        cuda_multiply_quantized(base, c, a, b, flags & MATMUL_ACCUMULATE);
    else if (few)
        cuda_multiply_few_rows(base, c, a, b, flags & MATMUL_ACCUMULATE);
    else
        multiply_converted(cuda_of(base), c, a, b, flags);
}

// The pieces are rows of b, which any of these types can be cut at.
static void multiply_decoded(backend *base, matrix c, matrix a, weight_view b, unsigned flags) {
    matrix values = aligned_in(cuda_of(base)->scratch, a.type, 0, b.codes.columns);
    const int64_t most = piece_lines(cuda_of(base), a.type, values.columns);
    assert(c.type == DTYPE_F32);
    for (int64_t first = 0; c.rows && first < b.codes.rows; first += most) {
        values.rows = min64(most, b.codes.rows - first);
        cuda_decode(base, values, weight_rows(b, first, values.rows));
        if (flags & MATMUL_TRANSPOSE_B)
            matmul(base, matrix_columns(c, first, values.rows), a, values, flags);
        else
            matmul(base, c, matrix_columns(a, first, values.rows), values,
                   flags | (first ? MATMUL_ACCUMULATE : 0));
    }
}

static void matmul_weight(backend *base, matrix c, matrix a, weight_view b, unsigned flags) {
    if (dtypes[b.codes.type].decode)
        multiply_decoded(base, c, a, b, flags);
    else
        matmul(base, c, a, b.codes, flags);
}

static void matmul_group(backend *base, const weight_product *host_products, int count) {
    for (const weight_product *each = host_products; each < host_products + count; each++)
        matmul_weight(base, each->c, each->a, each->b, each->flags);
}

// Weights are converted once, in RAM.
static bool quantize(backend *base, matrix host_to, matrix host_from, bool transposed) {
    backend *host = base->gpu->host;
    return host->ops.quantize(host, host_to, host_from, transposed);
}

// The default mode keeps f32 out of TF32. The flag keeps split sums in f32 when c has 16 bits.
bool cuda_blas_open(cuda_backend *self) {
    self->card.base.ops.matmul = matmul;
    self->card.base.ops.matmul_weight = matmul_weight;
    self->card.base.ops.matmul_group = matmul_group;
    self->card.base.ops.quantize = quantize;
    return BLAS(self, cublasCreate, &self->blas) &&
           BLAS(self, cublasSetStream, self->blas, self->queues[QUEUE_OPS].stream) &&
           BLAS(self, cublasSetMathMode, self->blas,
                CUBLAS_DEFAULT_MATH | CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION);
}

// Call this after cublasSetStream, which resets the workspace.
bool cuda_blas_use_workspace(cuda_backend *self, void *workspace) {
    return BLAS(self, cublasSetWorkspace, self->blas, workspace, BLAS_WORKSPACE_BYTES);
}

void cuda_blas_close(cuda_backend *self) {
    if (self->blas)
        cublasDestroy(self->blas);
}
