// Adam with both moments in one 16-bit word. backend.h gives the code.
//
// Most steps move the second moment by a hundredth of the gap between two codes, so it has to be
// rounded at random or it would never move. Its grid is the same under every scale, so a change of
// scale adds no error. The first moment is kept relative to the second, so that rounding cannot
// pair a large numerator with a small denominator.
#pragma once

#include "backend/cpu/ops/optimizer.h"

enum { PACKED_VECTORS = PACKED_BLOCK / LANES };

typedef struct {
    vec means[PACKED_VECTORS], squares[PACKED_VECTORS];
    vec_bits noise[PACKED_VECTORS];
} moment_block;

// Which bit of the block's scales each word carries.
INLINE vec_bits scale_bits(int vector) {
    static const uint32_t bits[PACKED_BLOCK] = {1,   2,   4,    8,    16,   32,   64,    128,
                                                256, 512, 1024, 2048, 4096, 8192, 16384, 32768};
    return (vec_bits)vec_load(bits + vector * LANES);
}

INLINE void unpack_moments(moment_block *block, const uint16_t *from) {
    vec_bits words[PACKED_VECTORS], carried = {0};
    UNROLLED_FOR (int i = 0; i < PACKED_VECTORS; i++) {
        words[i] = vec_load_u16(from + i * LANES);
        carried |= -(words[i] >> 15) & scale_bits(i);
    }
    uint32_t scales = (uint32_t)vec_sum(vec_from_ints((vec_ints)carried));
    float unit = float_from_bits(scales >> 8 << 23);
    UNROLLED_FOR (int i = 0; i < PACKED_VECTORS; i++) {
        vec ratio = vec_from_ints((vec_ints)(words[i] << 17) >> 25) * unit;
        block->squares[i] = (vec)(((scales & 0xff) << 23) + ((words[i] & 0xff) << 20));
        block->means[i] = ratio * vec_sqrt(block->squares[i]);
    }
}

// The biased exponent of the largest lane, which is not negative, but at least `least`.
INLINE uint32_t top_exponent(vec values, uint32_t least) {
    return (uint32_t)max64(float_bits(vec_largest(values)) >> 23 & 0xff, least);
}

INLINE void pack_moments(uint16_t *to, const moment_block *block) {
    vec squares[PACKED_VECTORS], ratios[PACKED_VECTORS], top = {0};
    UNROLLED_FOR (int i = 0; i < PACKED_VECTORS; i++) {
        vec finite = vec_select((vec_bits)(block->squares[i] < 0x1p127f), block->squares[i],
                                vec_splat(0x1p127f));
        squares[i] = (vec)(((vec_bits)finite + (block->noise[i] >> 12)) & 0xfff00000);
        top = vec_max(top, squares[i]);
    }
    uint32_t floor = top_exponent(top, 31) - 31;
    top = (vec){0};
    UNROLLED_FOR (int i = 0; i < PACKED_VECTORS; i++) {
        squares[i] = vec_max(squares[i], vec_splat(float_from_bits(floor << 23)));
        vec ratio = block->means[i] / vec_sqrt(squares[i]);
        vec size = vec_abs(ratio);
        ratios[i] = vec_keep((vec_bits)(size < 0x1p64f), ratio); // 0 / 0 where nothing has moved
        top = vec_max(top, vec_keep((vec_bits)(size < 0x1p64f), size));
    }
    // The least unit lets an idle mean reach zero, and never a slow subnormal number.
    uint32_t unit = top_exponent(top * (66.0f / 64), 100) - 5;
    UNROLLED_FOR (int i = 0; i < PACKED_VECTORS; i++) {
        vec dither = vec_from_ints((vec_ints)(block->noise[i] & 0xfff));
        vec raised = ratios[i] * float_from_bits((254 - unit) << 23) + (dither * 0x1p-12f + 64);
        vec_bits mean = (vec_bits)vec_to_ints(raised) ^ 64;
        vec_bits square = ((vec_bits)squares[i] - (floor << 23)) >> 20;
        vec_bits carried = (vec_bits)((scale_bits(i) & (unit << 8 | floor)) != 0) & 0x8000;
        vec_store_u16(to + i * LANES, carried | mean << 8 | square);
    }
}

// A hash of the element's own numbers needs no position, so it is the same wherever the row is.
INLINE vec_bits rounding_noise(uint32_t salt, vec weight, vec mean, vec square) {
    vec_bits bits = ((vec_bits)weight ^ salt) * 0x9e3779b9 + (vec_bits)mean;
    bits = ((bits ^ bits >> 16) + (vec_bits)square) * 0x85ebca6b;
    bits = (bits ^ bits >> 13) * 0xc2b2ae35;
    return bits ^ bits >> 16;
}

static void adam_packed_task(const void *context, int64_t first, int64_t end) {
    const master_job *job = context;
    const adam_step step = job->step;
    for (int64_t row = first; row < end; row++) {
        master_row value = master_row_of(job->value, row);
        row_view gradient = row_of(job->plain, row);
        uint16_t *words = matrix_row(job->first_moment, row);
        for (int64_t start = 0; start < gradient.count; start += PACKED_BLOCK) {
            moment_block block;
            unpack_moments(&block, words + start);
            UNROLLED_FOR (int i = 0; i < PACKED_VECTORS; i++) {
                int64_t at = start + i * LANES;
                vec w = load_master(value, at);
                vec next =
                    adam_lanes(&step, w, load(gradient, at), &block.means[i], &block.squares[i]);
                if (LIKELY(at < gradient.count))
                    store_master(value, at, next);
                block.noise[i] = rounding_noise(step.salt, w, block.means[i], block.squares[i]);
            }
            pack_moments(words + start, &block);
        }
    }
}

static void op_adam_packed(backend *self, const adam_step *step, master value, matrix moments,
                           matrix gradient) {
    master_job job = {value, gradient, moments, .step = *step};
    cpu_split(self, gradient.rows, 1, 8 * gradient.columns, adam_packed_task, &job);
}
