// The loss, master weights and Adam. This file is compiled without fused multiply-adds, so that an
// update gives the same bits here as on the CPU.
#include "backend/cuda/kernels.cuh"

static void loss_scan(backend *self, loss_state *states, matrix logits, int64_t first_id,
                      const int32_t *targets) {
    each_warp(self, logits.rows, [=] __device__(int64_t row, int lane) {
        const float *values = (const float *)matrix_row(logits, row);
        loss_state state = first_id ? states[row] : loss_state{-FLT_MAX, 0, 0};
        float maximum = state.maximum;
        for (int64_t i = lane; i < logits.columns; i += WARP)
            maximum = fmaxf(maximum, values[i]);
        maximum = lane_max(maximum);
        double sum = 0;
        for (int64_t i = lane; i < logits.columns; i += WARP)
            sum += expf(values[i] - maximum);
        sum = lane_sum(sum);
        if (lane)
            return;
        int64_t target = targets[row] - first_id;
        states[row] = {maximum,
                       target >= 0 && target < logits.columns ? values[target] : state.target_logit,
                       state.sum * exp((double)state.maximum - maximum) + sum};
    });
}

static void loss_backward(backend *self, matrix d_logits, matrix logits, int64_t first_id,
                          const int32_t *targets, const loss_state *states, float scale) {
    each_octet(self, logits.rows, logits.columns, [=] __device__(int64_t row, int64_t column) {
        octet slopes = {};
        if (targets[row] >= 0) {
            const float maximum = states[row].maximum, sum = (float)states[row].sum;
            const int64_t target = targets[row] - first_id - column;
            slopes = load_octet(logits, row, column);
            FOR_OCTET (i)
                slopes[i] = scale * (expf(slopes[i] - maximum) / sum - (i == target ? 1.0f : 0.0f));
        }
        store_octet(d_logits, row, column, slopes);
    });
}

static __device__ float load(const master &from, int64_t row, int64_t column) {
    if (!from.low_half.columns)
        return load(from.weight, row, column);
    if (from.low_half.type == DTYPE_F32)
        return at<float>(from.low_half, row, column);
    uint32_t high = at<uint16_t>(from.weight, row, column);
    uint32_t low_half = at<uint16_t>(from.low_half, row, column);
    return float_from_bits((high - (low_half >> 15)) << 16 | low_half); // undoes the rounding
}

static __device__ void store(const master &to, int64_t row, int64_t column, float value) {
    if (!to.low_half.columns || to.low_half.type == DTYPE_F32) {
        store(to.weight, row, column, value);
        if (to.low_half.columns)
            at<float>(to.low_half, row, column) = value;
        return;
    }
    uint32_t bits = value != value ? 0x7fc00000 : float_bits(value);
    at<uint16_t>(to.weight, row, column) = (uint16_t)((bits + 0x8000) >> 16);
    at<uint16_t>(to.low_half, row, column) = (uint16_t)bits;
}

static void master_store(backend *self, master to, matrix from) {
    each_element(self, from.rows, from.columns, [=] __device__(int64_t row, int64_t column) {
        store(to, row, column, load(from, row, column));
    });
}

static void master_load(backend *self, matrix to, master from) {
    each_element(self, to.rows, to.columns, [=] __device__(int64_t row, int64_t column) {
        store(to, row, column, load(from, row, column));
    });
}

// Moves the moments on, and returns the new value.
static __device__ float adam_element(const adam_step &step, float w, float gradient, float &m,
                                     float &v) {
    float g = step.gradient_scale * gradient + step.coupled_decay * w;
    m = step.beta1 * m + step.beta1_complement * g;
    v = step.beta2 * v + step.beta2_complement * g * g;
    return step.shrink * w - step.step_size * m / (sqrtf(v) * step.correction + step.epsilon);
}

static void adam(backend *self, const adam_step *host_step, master value, matrix first_moment,
                 matrix second_moment, matrix gradient) {
    const adam_step step = *host_step;
    each_element(self, gradient.rows, gradient.columns, [=] __device__(int64_t row, int64_t i) {
        store(value, row, i,
              adam_element(step, load(value, row, i), load(gradient, row, i),
                           at<float>(first_moment, row, i), at<float>(second_moment, row, i)));
    });
}

// ---- Packed moments, in the code that backend.h gives. Half a warp shares a block.

static __device__ void unpack_moments(uint32_t word, int place, float &m, float &v) {
    uint32_t scales = lane_sum((word >> 15) << place, PACKED_BLOCK);
    v = float_from_bits(((scales & 0xff) << 23) + ((word & 0xff) << 20));
    m = (float)((int32_t)(word << 17) >> 25) * float_from_bits(scales >> 8 << 23) * sqrtf(v);
}

static __device__ uint32_t top_exponent(float value, uint32_t least) {
    return (uint32_t)max64(float_bits(lane_max(value, PACKED_BLOCK)) >> 23 & 0xff, least);
}

static __device__ uint16_t pack_moments(float m, float v, uint32_t noise, int place) {
    v = float_from_bits((float_bits(v < 0x1p127f ? v : 0x1p127f) + (noise >> 12)) & 0xfff00000);
    uint32_t floor = top_exponent(v, 31) - 31;
    v = fmaxf(v, float_from_bits(floor << 23));
    float ratio = m / sqrtf(v);
    ratio = fabsf(ratio) < 0x1p64f ? ratio : 0;
    uint32_t unit = top_exponent(fabsf(ratio) * (66.0f / 64), 100) - 5;
    float raised =
        ratio * float_from_bits((254 - unit) << 23) + ((float)(noise & 0xfff) * 0x1p-12f + 64);
    return (uint16_t)(((unit << 8 | floor) >> place & 1) << 15 | ((uint32_t)raised ^ 64) << 8 |
                      (float_bits(v) - (floor << 23)) >> 20);
}

static __device__ uint32_t rounding_noise(uint32_t salt, float w, float m, float v) {
    uint32_t bits = (float_bits(w) ^ salt) * 0x9e3779b9 + float_bits(m);
    bits = ((bits ^ bits >> 16) + float_bits(v)) * 0x85ebca6b;
    bits = (bits ^ bits >> 13) * 0xc2b2ae35;
    return bits ^ bits >> 16;
}

static void adam_packed(backend *self, const adam_step *host_step, master value, matrix moments,
                        matrix gradient) {
    const adam_step step = *host_step;
    const int64_t warps_in_row = divide_up(gradient.columns, WARP);
    each_warp(self, gradient.rows * warps_in_row, [=] __device__(int64_t item, int lane) {
        const int64_t row = item / warps_in_row, i = item % warps_in_row * WARP + lane;
        const bool real = i < gradient.columns, kept = i < round_up(gradient.columns, PACKED_BLOCK);
        float w = real ? load(value, row, i) : 0, m, v;
        unpack_moments(kept ? at<uint16_t>(moments, row, i) : 0, lane % PACKED_BLOCK, m, v);
        float next = adam_element(step, w, real ? load(gradient, row, i) : 0, m, v);
        uint16_t word = pack_moments(m, v, rounding_noise(step.salt, w, m, v), lane % PACKED_BLOCK);
        if (real)
            store(value, row, i, next);
        if (kept)
            at<uint16_t>(moments, row, i) = word;
    });
}

void cuda_add_training_ops(backend_ops *ops) {
    ops->loss_scan = loss_scan;
    ops->loss_backward = loss_backward;
    ops->master_store = master_store;
    ops->master_load = master_load;
    ops->adam = adam;
    ops->adam_packed = adam_packed;
}
