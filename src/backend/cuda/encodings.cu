// Weights in the types of base/encodings.h, by the CPU's own definition of them.
#include "backend/cuda/kernels.cuh"

#define inline inline __host__ __device__
#include "base/encodings.h"
#undef inline

void cuda_decode(backend *self, matrix to, weight_view from) {
    each_element(self, to.rows, to.columns, [=] __device__(int64_t row, int64_t column) {
        store(to, row, column, encoded_weight(&from, row, column));
    });
}
