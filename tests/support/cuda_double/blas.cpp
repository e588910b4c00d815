// cuBLAS: one product, column-major, with the combinations of types that its manual lists.
#include "double.h"

#include <cublas_v2.h>
#include <vector>

using namespace cuda_double;

struct cublasContext {
    cudaStream_t stream;
    void *workspace;
    cublasMath_t mode;
};

namespace {

struct operand {
    void *data;
    cudaDataType type;
    int64_t rows, columns, leading; // after any transposing
    bool turned;

    int64_t index(int64_t row, int64_t column) const {
        return turned ? row * leading + column : column * leading + row;
    }
    bool is_valid() const {
        size_t bytes = type == CUDA_R_32F ? 4 : 2;
        return rows > 0 && columns > 0 && leading >= (turned ? columns : rows) &&
               (uintptr_t)data % bytes == 0 &&
               is_on_device(data, (index(rows - 1, columns - 1) + 1) * bytes);
    }
    // As the quickest kernels need it.
    bool is_aligned() const {
        return (uintptr_t)data % 16 == 0 && leading % (type == CUDA_R_32F ? 4 : 8) == 0;
    }
    float get(int64_t row, int64_t column) const {
        int64_t at = index(row, column);
        return type == CUDA_R_32F   ? ((float *)data)[at]
               : type == CUDA_R_16F ? float(((__half *)data)[at])
                                    : float(((__nv_bfloat16 *)data)[at]);
    }
    void put(int64_t row, int64_t column, float value) const {
        int64_t at = index(row, column);
        if (type == CUDA_R_32F)
            ((float *)data)[at] = value;
        else if (type == CUDA_R_16F)
            ((__half *)data)[at] = value;
        else
            ((__nv_bfloat16 *)data)[at] = value;
    }
};

void multiply(operand c, operand a, operand b, float alpha, float beta) {
    std::vector<float> left(a.rows * a.columns), sums;
    for (int64_t k = 0; k < a.columns; k++)
        for (int64_t i = 0; i < a.rows; i++)
            left[k * a.rows + i] = a.get(i, k);
    for (int64_t j = 0; j < c.columns; j++) {
        sums.assign(c.rows, 0);
        for (int64_t k = 0; k < a.columns; k++) {
            const float factor = b.get(k, j), *column = &left[k * a.rows];
            for (int64_t i = 0; i < c.rows; i++)
                sums[i] += column[i] * factor;
        }
        for (int64_t i = 0; i < c.rows; i++)
            c.put(i, j, alpha * sums[i] + (beta ? beta * c.get(i, j) : 0));
    }
}

} // namespace

const char *cublasGetStatusString(cublasStatus_t status) {
    return status == CUBLAS_STATUS_NOT_SUPPORTED ? "not supported" : "invalid value";
}

cublasStatus_t cublasCreate(cublasHandle_t *handle) {
    use_context();
    *handle = new cublasContext{};
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasDestroy(cublasHandle_t handle) {
    use_context();
    delete handle;
    return CUBLAS_STATUS_SUCCESS;
}

// Which also goes back to the default workspace.
cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) {
    *handle = {stream, nullptr, handle->mode};
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetWorkspace(cublasHandle_t handle, void *workspace, size_t bytes) {
    if ((uintptr_t)workspace % 256 || !is_on_device(workspace, bytes))
        return CUBLAS_STATUS_INVALID_VALUE;
    handle->workspace = workspace;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetMathMode(cublasHandle_t handle, cublasMath_t mode) {
    handle->mode = mode;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t turn_a,
                            cublasOperation_t turn_b, int m, int n, int k, const void *alpha,
                            const void *a_data, cudaDataType a_type, int a_leading,
                            const void *b_data, cudaDataType b_type, int b_leading,
                            const void *beta, void *c_data, cudaDataType c_type, int c_leading,
                            cublasComputeType_t compute, cublasGemmAlgo_t) {
    use_context();
    if (handle->mode != CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION)
        misuse("cuBLAS would be free to sum in less than f32");
    if (!is_on_device(handle->workspace, 1))
        misuse("cuBLAS would use a workspace outside the budget");
    if (compute != CUBLAS_COMPUTE_32F || a_type != b_type ||
        (c_type != a_type && c_type != CUDA_R_32F))
        return CUBLAS_STATUS_NOT_SUPPORTED;
    const operand a = {(void *)a_data, a_type, m, k, a_leading, turn_a != CUBLAS_OP_N};
    const operand b = {(void *)b_data, b_type, k, n, b_leading, turn_b != CUBLAS_OP_N};
    const operand c = {c_data, c_type, m, n, c_leading, false};
    if (!a.is_valid() || !b.is_valid() || !c.is_valid())
        return CUBLAS_STATUS_INVALID_VALUE;
    if (!a.is_aligned() || !b.is_aligned() || !c.is_aligned())
        count("unaligned_products");
    const float scale = *(const float *)alpha, kept = *(const float *)beta;
    enqueue(handle->stream, 2.0 * m * n * k / FLOPS_PER_TICK,
            [=] { multiply(c, a, b, scale, kept); });
    return CUBLAS_STATUS_SUCCESS;
}
