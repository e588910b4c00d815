// From the blocks of base/encodings.h to one form that all kernels share: a byte for each code, and
// floats for the scales. LANES rows are read where they lie and transposed, a word at a time, so
// each lane is a row of its own, and no bit has to cross lanes.
#pragma once

#include "backend/cpu/ops/cells.h"

enum {
    SLICE_BLOCKS = 16, // of 32 columns, whatever the type's own are
    SLICE_COLUMNS = SLICE_BLOCKS * SMALL_BLOCK,
    BLOCK_RUNS = SMALL_BLOCK / 4,
    BYTE_BIAS = UNSIGNED_CODES ? 128 : 0, // added to codes that fill a signed byte
    FP4_BIAS = 12,
    MOST_GRIDS = 16,       // of a block
    SINGLE_ROW_AHEAD = 384 // bytes, along each row of b
};

// A slice of LANES rows. A weight is scale * code + offset, exactly.
typedef struct {
    vec_bits runs[SLICE_BLOCKS * BLOCK_RUNS]; // of four consecutive codes
    // For every 16 columns. A type that has them for 32 sets only the even ones.
    vec scales[2 * SLICE_BLOCKS], offsets[2 * SLICE_BLOCKS];
} unpacked;

INLINE bool has_scales_by_16(dtype type) {
    return type == DTYPE_Q2_K || type == DTYPE_Q3_K || type == DTYPE_Q6_K;
}

// What the codes of the other types fit in.
INLINE int unpacked_bits(dtype type) {
    if (type == DTYPE_Q4_0 || type == DTYPE_Q4_1 || type == DTYPE_Q4_K)
        return 4;
    return type == DTYPE_Q8_0 || type == DTYPE_IQ4_NL || type == DTYPE_IQ4_XS ? 8 : 5;
}

// How many runs a lane's 16-bit halves can add up: each adds up to 2 * 127 codes to a half.
INLINE int runs_in_halves(int bits) {
    return 128 >> bits;
}

INLINE vec unsigned_byte(vec_bits word, int i) {
    return vec_from_ints((vec_ints)(word >> 8 * i & 0xff));
}

INLINE vec signed_byte(vec_bits word, int i) {
    return vec_from_ints((vec_ints)(word << (24 - 8 * i)) >> 24);
}

INLINE vec code_of(vec_bits run, int i) {
    return UNSIGNED_CODES ? unsigned_byte(run, i) : signed_byte(run, i);
}

// Prefetches along the rows of a panel, a few rows at each step. The steps are spread evenly over
// the work, since bursts would stall it.
typedef struct {
    const char *start;
    int64_t stride_bytes;
    int64_t row, along, step; // the last two in 256ths of a byte
} lookahead;

INLINE void look_ahead(lookahead *self, int rows) {
    const char *at = self->start + self->row * self->stride_bytes + (self->along >> 8);
    UNROLLED_FOR (int i = 0; i < rows; i++)
        __builtin_prefetch(at + i * self->stride_bytes);
    self->row = (self->row + rows) & (TILE_VECTORS * LANES - 1);
    self->along += self->step;
}

// How many steps unpacking takes, for each LANES rows of b.
static int64_t unpacking_steps(matrix b) {
    const dtype_entry *type = &dtypes[b.type];
    return b.columns / type->block_columns * divide_up(type->block_bytes, 16);
}

// A single row of a meets the codes as they come, so that they need not be stored.
typedef struct {
    const int32_t *runs; // of its own codes, at this block; a block's runs lie SLICE_BLOCKS apart
    dtype type;
    bool extended;
    vec_ints dots[MOST_GRIDS], halves[MOST_GRIDS];
} single_row;

// One of the type's blocks, in LANES rows, and where it goes.
typedef struct {
    const char *block;
    int64_t stride_bytes;
    vec_bits *runs;
    vec *scales, *offsets;
    lookahead ahead;
    single_row *row; // in place of `runs` and `ahead`
} unpacking;

// 16 bytes of each row.
typedef struct {
    vec_bits words[4];
} quad;

INLINE quad quad_at(unpacking *self, int offset) {
    vec words[4];
    if (!self->row)
        look_ahead(&self->ahead, LANES / 4);
    else if (offset % CACHE_LINE_BYTES == 0)
        UNROLLED_FOR (int i = 0; i < LANES; i++)
            __builtin_prefetch(self->block + i * self->stride_bytes + offset + SINGLE_ROW_AHEAD);
    vec_load_columns(words, self->block + offset, self->stride_bytes);
    return (quad){{(vec_bits)words[0], (vec_bits)words[1], (vec_bits)words[2], (vec_bits)words[3]}};
}

// In each byte, `bits` bits from bit `from` on, moved to bit `to`.
INLINE vec_bits field(vec_bits word, int from, int bits, int to) {
    return (from > to ? word >> (from - to) : word << (to - from)) &
           0x01010101u * (((1u << bits) - 1) << to);
}

INLINE vec f16_half(vec_bits word, int half) {
    return cell_of((vec[4]){(vec)word}, half, WORD_TWO_F16);
}

// As halved_e8m0, of the lowest byte.
INLINE vec e8m0_scale(vec_bits word) {
    const vec_bits exponent = word & 0xff;
    return vec_select((vec_bits)((vec_ints)exponent < 2), (vec)((exponent + 1) << 21),
                      (vec)((exponent - 1) << 23));
}

// The runs that share a scale must come in rising order.
INLINE void set_run(unpacking *self, int index, vec_bits codes) {
    single_row *row = self->row;
    if (!row) {
        self->runs[index] = codes;
        return;
    }
    const bool by_16 = has_scales_by_16(row->type);
    const int group = index / 4 & (by_16 ? ~0 : ~1), bits = by_16 ? 6 : unpacked_bits(row->type);
    const int32_t inputs = row->runs[index % BLOCK_RUNS * SLICE_BLOCKS + index / BLOCK_RUNS];
#if HALF_SUMS
    if (bits < 8 && !row->extended) {
        row->halves[group] = dot_bytes(row->halves[group], codes, inputs, false, false);
        if ((index + 1) % runs_in_halves(bits) == 0) {
            row->dots[group] += vec_add_halves(row->halves[group]);
            row->halves[group] = (vec_ints){0};
        }
        return;
    }
#endif
    row->dots[group] = dot_bytes(row->dots[group], codes, inputs, bits == 8, row->extended);
}

INLINE void set_grid(unpacking *self, int index, vec scale, vec offset) {
    self->scales[index] = scale;
    self->offsets[index] = offset;
}

INLINE void set_centered(unpacking *self, int index, vec scale, int zero) {
    set_grid(self, index, scale, zero ? scale * (float)-zero : (vec){0});
}

INLINE vec_bits nibble_codes(vec_bits nibbles, dtype type) {
    if (type == DTYPE_IQ4_NL || type == DTYPE_IQ4_XS)
        return vec_lookup((byte_table)IQ4_LEVELS ^ (int8_t)-BYTE_BIAS, nibbles);
    if (type == DTYPE_GGUF_MXFP4 || type == DTYPE_MXFP4)
        return vec_lookup((byte_table)DOUBLED_FP4 + FP4_BIAS, nibbles);
    return nibbles;
}

// 16 bytes whose low halves are 16 columns, and whose high halves the next 16.
INLINE void unpack_nibbles(unpacking *self, int block, quad nibbles, vec_bits fifth_bits,
                           dtype type) {
    UNROLLED_FOR (int run = 0; run < BLOCK_RUNS; run++) {
        vec_bits codes = nibble_codes(field(nibbles.words[run % 4], run / 4 * 4, 4, 0), type);
        // The product puts each of four bits in a byte of its own.
        if (type == DTYPE_Q5_0 || type == DTYPE_Q5_1)
            codes |= (fifth_bits >> 4 * run & 15) * 0x02040810 & 0x10101010;
        set_run(self, BLOCK_RUNS * block + run, codes);
    }
}

// ---- The types

INLINE void unpack_q8_0(unpacking *self) {
    set_centered(self, 0, f16_half(quad_at(self, 0).words[0], 0), BYTE_BIAS);
    UNROLLED_FOR (int half = 0; half < 2; half++) {
        const quad codes = quad_at(self, 2 + 16 * half);
        UNROLLED_FOR (int j = 0; j < 4; j++)
            set_run(self, 4 * half + j, codes.words[j] ^ 0x01010101u * BYTE_BIAS);
    }
}

// The other blocks of 32 end in their nibbles.
INLINE void unpack_small(unpacking *self, int bytes, dtype type) {
    const quad head = quad_at(self, 0);
    const vec_bits first = head.words[0], second = head.words[1];
    if (type == DTYPE_Q4_1 || type == DTYPE_Q5_1)
        set_grid(self, 0, f16_half(first, 0), f16_half(first, 1));
    else if (type == DTYPE_GGUF_MXFP4)
        set_centered(self, 0, e8m0_scale(first), FP4_BIAS);
    else
        set_centered(self, 0, f16_half(first, 0),
                     type == DTYPE_IQ4_NL ? BYTE_BIAS : 1 << (unpacked_bits(type) - 1));
    unpack_nibbles(self, 0, quad_at(self, bytes - 16),
                   type == DTYPE_Q5_0 ? first >> 16 | second << 16 : second, type);
}

// Q2_K's and Q3_K's: 32 bytes hold 128 columns, in four layers.
INLINE void unpack_two_bits(unpacking *self, int offset, bool has_third) {
    UNROLLED_FOR (int side = 0; side < 2; side++) {
        const quad third = has_third ? quad_at(self, 16 * side) : (quad){0};
        UNROLLED_FOR (int half = 0; half < 2; half++) {
            const quad low = quad_at(self, offset + 32 * half + 16 * side);
            UNROLLED_FOR (int i = 0; i < 16; i++) {
                const int layer = i / 4, block = 4 * half + layer;
                set_run(self, BLOCK_RUNS * block + 4 * side + i % 4,
                        field(low.words[i % 4], 2 * layer, 2, 0) |
                            field(third.words[i % 4], block, 1, 2));
            }
        }
    }
}

INLINE void unpack_q2_k(unpacking *self) {
    const quad factors = quad_at(self, 0);
    const vec_bits both = quad_at(self, Q2_K_BYTES - 16).words[3];
    const vec scale = f16_half(both, 0), minimum = -f16_half(both, 1);
    UNROLLED_FOR (int i = 0; i < 16; i++)
        set_grid(self, i, scale * unsigned_byte(field(factors.words[i / 4], 0, 4, 0), i % 4),
                 minimum * unsigned_byte(field(factors.words[i / 4], 4, 4, 0), i % 4));
    unpack_two_bits(self, 16, false);
}

INLINE void unpack_q3_k(unpacking *self) {
    const quad tail = quad_at(self, Q3_K_BYTES - 16);
    const vec scale = f16_half(tail.words[3], 1);
    vec_bits packed[3];
    UNROLLED_FOR (int j = 0; j < 3; j++)
        packed[j] = tail.words[j] >> 16 | tail.words[j + 1] << 16;
    UNROLLED_FOR (int i = 0; i < 16; i++) {
        const vec_bits factors =
            field(packed[i / 4 % 2], i / 8 * 4, 4, 0) | field(packed[2], i / 4 * 2, 2, 4);
        set_centered(self, i, scale * (unsigned_byte(factors, i % 4) - 32), 4);
    }
    unpack_two_bits(self, 32, true);
}

INLINE void unpack_q4_k(unpacking *self, bool has_fifth) {
    const quad head = quad_at(self, 0);
    const vec scale = f16_half(head.words[0], 0), minimum = -f16_half(head.words[0], 1);
    vec_bits factors[2][2]; // of the scales and the minimums, for four blocks each
    UNROLLED_FOR (int j = 0; j < 2; j++) {
        factors[j][0] = field(head.words[1 + j], 0, 6, 0);
        factors[j][1] = field(head.words[3], 4 * j, 4, 0) | field(head.words[1 + j], 6, 2, 4);
    }
    UNROLLED_FOR (int side = 0; side < 2; side++) {
        const quad fifth = has_fifth ? quad_at(self, 16 + 16 * side) : (quad){0};
        UNROLLED_FOR (int pair = 0; pair < 4; pair++) {
            const quad low = quad_at(self, (has_fifth ? 48 : 16) + 32 * pair + 16 * side);
            UNROLLED_FOR (int i = 0; i < 8; i++) {
                const int block = 2 * pair + i / 4;
                set_run(self, BLOCK_RUNS * block + 4 * side + i % 4,
                        field(low.words[i % 4], i / 4 * 4, 4, 0) |
                            field(fifth.words[i % 4], block, 1, 4));
            }
            set_grid(self, 2 * (4 * side + pair), scale * unsigned_byte(factors[0][side], pair),
                     minimum * unsigned_byte(factors[1][side], pair));
        }
    }
}

INLINE void unpack_q6_k(unpacking *self) {
    const quad factors = quad_at(self, 192);
    const vec scale = f16_half(quad_at(self, Q6_K_BYTES - 16).words[3], 1);
    UNROLLED_FOR (int part = 0; part < 4; part++) {
        const int half = part / 2, side = part % 2;
        const quad upper = quad_at(self, 128 + 16 * part);
        UNROLLED_FOR (int odd = 0; odd < 2; odd++) {
            const quad low = quad_at(self, 64 * half + 32 * odd + 16 * side);
            UNROLLED_FOR (int i = 0; i < 8; i++) {
                const int layer = odd + i / 4 * 2;
                set_run(self, BLOCK_RUNS * (4 * half + layer) + 4 * side + i % 4,
                        field(low.words[i % 4], i / 4 * 4, 4, 0) |
                            field(upper.words[i % 4], 2 * layer, 2, 4));
            }
        }
        UNROLLED_FOR (int i = 0; i < 4; i++)
            set_centered(self, 4 * part + i, scale * signed_byte(factors.words[part], i), 32);
    }
}

INLINE void unpack_iq4_xs(unpacking *self) {
    const quad head = quad_at(self, 0);
    const vec scale = f16_half(head.words[0], 0);
    vec_bits low = head.words[1], upper = head.words[0] >> 12;
    UNROLLED_FOR (int block = 0; block < 8; block++, low >>= 4, upper >>= 2) {
        const vec factor = vec_from_ints((vec_ints)((low & 15) | (upper & 48))) - 32;
        set_centered(self, 2 * block, scale * factor, BYTE_BIAS);
        unpack_nibbles(self, block, quad_at(self, 8 + 16 * block), (vec_bits){0}, DTYPE_IQ4_XS);
    }
}

// In safetensors, a byte's halves are neighbours.
INLINE void unpack_mxfp4(unpacking *self) {
    const quad nibbles = quad_at(self, 0);
    UNROLLED_FOR (int run = 0; run < BLOCK_RUNS; run++) {
        const vec_bits word = nibbles.words[run / 2], two = run % 2 ? word >> 16 : word & 0xffff;
        const vec_bits apart = (two | two << 8) & 0x00ff00ff;
        set_run(self, run, nibble_codes((apart | apart << 4) & 0x0f0f0f0f, DTYPE_MXFP4));
    }
}

INLINE void unpack_block(unpacking *self, dtype type) {
    if (type == DTYPE_MXFP4)
        unpack_mxfp4(self);
    else if (type == DTYPE_Q8_0)
        unpack_q8_0(self);
    else if (type == DTYPE_Q2_K)
        unpack_q2_k(self);
    else if (type == DTYPE_Q3_K)
        unpack_q3_k(self);
    else if (type == DTYPE_Q4_K || type == DTYPE_Q5_K)
        unpack_q4_k(self, type == DTYPE_Q5_K);
    else if (type == DTYPE_Q6_K)
        unpack_q6_k(self);
    else if (type == DTYPE_IQ4_XS)
        unpack_iq4_xs(self);
    else
        unpack_small(self, dtypes[type].block_bytes, type);
}

// For the cases of a switch, so that each type gets code of its own.
#define EACH_GGUF_BLOCK(AS)                                                                        \
    AS(DTYPE_Q8_0);                                                                                \
    AS(DTYPE_Q4_0);                                                                                \
    AS(DTYPE_Q4_1);                                                                                \
    AS(DTYPE_Q5_0);                                                                                \
    AS(DTYPE_Q5_1);                                                                                \
    AS(DTYPE_IQ4_NL);                                                                              \
    AS(DTYPE_GGUF_MXFP4);                                                                          \
    AS(DTYPE_Q2_K);                                                                                \
    AS(DTYPE_Q3_K);                                                                                \
    AS(DTYPE_Q4_K);                                                                                \
    AS(DTYPE_Q5_K);                                                                                \
    AS(DTYPE_Q6_K);                                                                                \
    AS(DTYPE_IQ4_XS)

INLINE void unpack_as(unpacking *start, int64_t columns, dtype type) {
    const int blocks = gguf_block_columns(type) / SMALL_BLOCK, bytes = dtypes[type].block_bytes;
    unpacking self = *start;
    self.row = NULL; // so that the compiler knows
    for (; columns > 0; columns -= blocks * SMALL_BLOCK) {
        unpack_block(&self, type);
        self.block += bytes;
        self.runs += blocks * BLOCK_RUNS;
        self.scales += 2 * blocks;
        self.offsets += 2 * blocks;
        __asm__("" : "+r"(self.block)); // or the compiler keeps a pointer for every row
    }
    start->ahead = self.ahead;
}

// Points at LANES rows of at least 16 bytes: those of `from`, or else a copy, padded with zeros.
static void aim_at_rows(unpacking *self, matrix from, char *room) {
    self->block = from.data;
    self->stride_bytes = from.stride_bytes;
    if (from.rows == LANES && from.columns >= 16)
        return;
    const int64_t bytes = dtype_row_bytes(from.type, from.columns);
    self->block = room;
    self->stride_bytes = max64(bytes, 16);
    memset(room, 0, (size_t)(LANES * self->stride_bytes));
    for (int64_t row = 0; row < from.rows; row++)
        memcpy(room + row * self->stride_bytes, matrix_row(from, row), (size_t)bytes);
}

static void unpack_exponents(unpacked *to, matrix exponents, char *room) {
    unpacking self = {.scales = to->scales, .offsets = to->offsets, .ahead.start = room};
    aim_at_rows(&self, exponents, room);
    const quad all = quad_at(&self, 0);
    for (int block = 0; block < exponents.columns; block++)
        set_centered(&self, 2 * block, e8m0_scale(all.words[block / 4] >> block % 4 * 8), FP4_BIAS);
}

// Up to LANES rows and SLICE_COLUMNS columns, of MXFP4 or any of GGUF's types.
static __attribute__((noinline)) void unpack_slice(unpacked *to, weight_view from,
                                                   lookahead *ahead) {
    char room[LANES * SLICE_BLOCKS * Q8_0_BYTES];
    if (from.codes.type == DTYPE_MXFP4)
        unpack_exponents(to, from.scales, room);
    unpacking self = {NULL, 0, to->runs, to->scales, to->offsets, *ahead, NULL};
    aim_at_rows(&self, from.codes, room);
#define AS(type)                                                                                   \
    case type:                                                                                     \
        unpack_as(&self, from.codes.columns, type);                                                \
        break
    switch (from.codes.type) {
        AS(DTYPE_MXFP4);
        EACH_GGUF_BLOCK(AS);
    default:
        assert(false);
    }
#undef AS
    *ahead = self.ahead;
}
