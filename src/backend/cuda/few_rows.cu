// The product of a few tokens and weights of another type. Decoding is bound by the weights' bytes,
// so they are converted in registers, and not first copied for cuBLAS.
#include "backend/cuda/kernels.cuh"

static inline __device__ float rounded_to(float value, dtype type) {
    uint16_t half = round_to_half(value, type);
    return type == DTYPE_F32 ? value : load(&half, type, 0);
}

void cuda_multiply_few_rows(backend *self, matrix c, matrix a, matrix b, bool accumulate) {
    each_warp(self, c.columns, [=] __device__(int64_t column, int lane) {
        float sums[FEW_ROWS] = {};
        FOR_LANE (k, lane, a.columns) {
            octet weights = load_octet(b, column, k);
            if (b.type != a.type)
                FOR_OCTET (i)
                    weights[i] = rounded_to(weights[i], a.type);
            UNROLLED_FOR (int row = 0; row < FEW_ROWS; row++) {
                if (row >= c.rows)
                    break;
                const octet inputs = load_octet(a, row, k);
                FOR_OCTET (i)
                    sums[row] += inputs[i] * weights[i];
            }
        }
        UNROLLED_FOR (int row = 0; row < FEW_ROWS; row++) {
            float sum = row < c.rows ? lane_sum(sums[row]) : 0;
            if (row < c.rows && !lane)
                store(c, row, column, accumulate ? at<float>(c, row, column) + sum : sum);
        }
    });
}
