// Weights in the blocks of base/quantized.h. Unlike on the CPU, activations keep their type.
#include "backend/cuda/kernels.cuh"

static_assert(QUANTIZED_VERSION == 2, "the layout that `codes` reads");

enum { SLICES = BLOCK_THREADS / QUANTIZED_PANEL, TOKENS = 8 };
static_assert(TOKENS <= SLICES, "in the end, a slice's threads add up one token");

// One row's part of a block.
template <dtype TYPE> struct codes {
    static constexpr int IN_WORD = TYPE == DTYPE_INT4 ? 8 : 4;
    const uint32_t *words;
    float scale, zero;

    __device__ codes(const matrix &from, int64_t row, int64_t first_column) {
        const int lane = (int)(row % QUANTIZED_PANEL);
        const uint16_t *headers =
            (const uint16_t *)matrix_row(quantized_columns(from, first_column, 0), row - lane);
        words = (const uint32_t *)(headers + QUANTIZED_PANEL) + lane;
        scale = float_from_bits(((uint32_t)(headers[lane] >> 6) << 18) + ((127 - 22) << 23));
        zero = (float)(headers[lane] & 63) * (TYPE == DTYPE_INT4 ? 0.25f : 4);
    }
    // Codes less the zero. Each is set into the fraction of a float, where a conversion from an
    // integer would run at a quarter of the speed.
    __device__ octet steps(int first_column) const {
        const uint32_t *own = words + first_column / IN_WORD * QUANTIZED_PANEL;
        const uint32_t mask = TYPE == DTYPE_INT4 ? 15 : 255;
        octet result;
        FOR_OCTET (column) {
            const int i = column % IN_WORD;
            const int shift = TYPE == DTYPE_INT4 ? i % 4 * 8 + i / 4 * 4 : i % 2 * 16 + i / 2 * 8;
            const uint32_t word = own[column / IN_WORD * QUANTIZED_PANEL];
            const uint32_t moved = shift < 8 ? word << (8 - shift) : word >> (shift - 8);
            result[column] =
                float_from_bits(float_bits(0x1p15f) | (moved & mask << 8)) - (0x1p15f + zero);
        }
        return result;
    }
};

// A warp takes eight rows of a block, so that it both reads and writes whole sectors of 32 bytes.
template <dtype TYPE> static void dequantize(backend *self, matrix to, matrix from) {
    constexpr int OCTETS = QUANTIZED_BLOCK / OCTET, IN_BLOCK = OCTETS * QUANTIZED_PANEL;
    each_element(self, divide_up(to.rows, QUANTIZED_PANEL),
                 divide_up(to.columns, QUANTIZED_BLOCK) * IN_BLOCK,
                 [=] __device__(int64_t panel, int64_t index) {
                     const int64_t row = panel * QUANTIZED_PANEL + index % IN_BLOCK / OCTETS;
                     const int64_t first = index / IN_BLOCK * QUANTIZED_BLOCK;
                     const int within = (int)(index % OCTETS) * OCTET;
                     if (row >= to.rows || first + within >= to.columns)
                         return;
                     const codes<TYPE> block(from, row, first);
                     octet weights = block.steps(within);
                     FOR_OCTET (i)
                         weights[i] *= block.scale;
                     store_octet(to, row, first + within, weights);
                 });
}

void cuda_dequantize(backend *self, matrix to, matrix from) {
    (from.type == DTYPE_INT4 ? dequantize<DTYPE_INT4> : dequantize<DTYPE_INT8>)(self, to, from);
}

// A block of threads takes one panel and up to TOKENS tokens, which share the work of decoding it.
// Each thread has a row of every so many blocks.
template <dtype A, dtype B>
__global__ void __launch_bounds__(BLOCK_THREADS)
    panel_kernel(matrix c, matrix a, matrix b, bool accumulate) {
    __shared__ float of_slices[TOKENS][SLICES][QUANTIZED_PANEL];
    const int groups = (int)divide_up(c.rows, TOKENS);
    const int first_token = (int)blockIdx.x % groups * TOKENS;
    const int tokens = (int)min64(c.rows - first_token, TOKENS);
    const int64_t row = (int64_t)blockIdx.x / groups * QUANTIZED_PANEL + threadIdx.x;
    a.type = A; // now a constant
    float sums[TOKENS] = {};
    for (int first = (int)threadIdx.y * QUANTIZED_BLOCK; first < a.columns;
         first += SLICES * QUANTIZED_BLOCK) {
        const codes<B> block(b, row, first);
        octet steps[QUANTIZED_BLOCK / OCTET]; // all read before any input is waited for
        UNROLLED_FOR (int part = 0; part < QUANTIZED_BLOCK / OCTET; part++)
            steps[part] = block.steps(part * OCTET);
        UNROLLED_FOR (int token = 0; token < TOKENS; token++) {
            if (token >= tokens)
                break;
            float dot = 0;
            UNROLLED_FOR (int part = 0; part < QUANTIZED_BLOCK / OCTET; part++) {
                const octet inputs = load_octet(a, first_token + token, first + part * OCTET);
                FOR_OCTET (i)
                    dot += inputs[i] * steps[part][i];
            }
            sums[token] += block.scale * dot;
        }
    }
    UNROLLED_FOR (int token = 0; token < TOKENS; token++)
        of_slices[token][threadIdx.y][threadIdx.x] = sums[token];
    __syncthreads();
    if ((int)threadIdx.y >= tokens || row >= c.columns)
        return;
    const int token = first_token + (int)threadIdx.y;
    float sum = 0;
    for (int slice = 0; slice < SLICES; slice++)
        sum += of_slices[threadIdx.y][slice][threadIdx.x];
    store(c, token, row, accumulate ? at<float>(c, token, row) + sum : sum);
}

void cuda_multiply_quantized(backend *self, matrix c, matrix a, matrix b, bool accumulate) {
    void (*const kernels[][2])(matrix, matrix, matrix, bool) = {
        {panel_kernel<DTYPE_F32, DTYPE_INT8>, panel_kernel<DTYPE_F32, DTYPE_INT4>},
        {panel_kernel<DTYPE_BF16, DTYPE_INT8>, panel_kernel<DTYPE_BF16, DTYPE_INT4>},
        {panel_kernel<DTYPE_F16, DTYPE_INT8>, panel_kernel<DTYPE_F16, DTYPE_INT4>}};
    launch(self, kernels[a.type][b.type == DTYPE_INT4],
           dim3(divide_up(c.rows, TOKENS) * divide_up(c.columns, QUANTIZED_PANEL)),
           dim3(QUANTIZED_PANEL, SLICES), c, a, b, accumulate);
}
