// a b' straight from the blocks of GGUF's types and of MXFP4. A slice of a panel of b's rows is
// unpacked into the L1 cache, and all rows of a take turns at it. A lane adds up one output, block
// after block, so no bit depends on which other rows of a or b are there.
//
// The integer kernel rounds every 32 columns of a to 8 bits, with a scale of their own. The exact
// one, for a few rows, forms the chains that matmul would with b's values.
#pragma once

#include "backend/cpu/ops/product_tile.h"
#include "backend/cpu/ops/unpack.h"

enum {
    PASS_ROWS = 4,     // of a, that meet each load of b
    EXACT_ROWS = 16,   // of a; for more, decoding b just once is quicker
    RUNNING_ROWS = 16, // of a; for more, scattering their sums costs more than long streams gain
    BAND_ROWS = 256,   // of a, at most
    UNPACKING_ROWS = 3 // of a, that take the integer kernel as long as unpacking takes
};
_Static_assert(TILE_VECTORS * sizeof(unpacked) <= sizeof(float) * SPARE_FLOATS, "a slice fits");
_Static_assert((BAND_ROWS * TILE_COLUMNS) <= WORK_FLOATS, "the sums fit");

// ---- The rows of a

// A slice of one. The last index is the block.
typedef struct {
    int32_t runs[BLOCK_RUNS][SLICE_BLOCKS];
    float scales[SLICE_BLOCKS];
    // Of the codes that meet each of b's offsets; NaN if a value was not finite.
    float sums[2][SLICE_BLOCKS];
} rounded_slice;

static bool rounds_inputs(const weight_product *job) {
    return dtype_is_gguf_block(job->b.codes.type) && job->a.type != DTYPE_F32;
}

static int64_t input_slice_bytes(const weight_product *job) {
    return rounds_inputs(job) ? sizeof(rounded_slice) : sizeof(float) * SLICE_COLUMNS;
}

// Whether this file takes the product. The exact kernel cannot round b's values to a's type.
static bool goes_by_slices(const weight_product *job) {
    const dtype a = job->a.type, b = job->b.codes.type;
    return job->flags & MATMUL_TRANSPOSE_B && b != DTYPE_FP8 &&
           (rounds_inputs(job) || (job->a.rows <= EXACT_ROWS && a != DTYPE_F16));
}

// How many rows of a it takes at once.
static int64_t slices_band_rows(const weight_product *job) {
    const int64_t row_bytes = divide_up(job->a.columns, SLICE_COLUMNS) * input_slice_bytes(job);
    const int64_t room = min64((int64_t)sizeof(float) * PACKED_FLOATS / row_bytes, BAND_ROWS);
    assert(room > 0);
    return room < PASS_ROWS ? room : round_down(room, PASS_ROWS);
}

// Each lane takes a block, so no sum or maximum has to cross lanes.
static void round_slice(rounded_slice *to, row_view from, bool by_16) {
    alignas(vec) float values[SLICE_COLUMNS];
    convert_row(row_of_floats(values, from.count), from);
    memset(values + from.count, 0, sizeof(float) * (size_t)(SLICE_COLUMNS - from.count));
    for (int64_t first = 0; first * SMALL_BLOCK < from.count; first += LANES) {
        vec x[BLOCK_RUNS][4], largest = vec_splat(0x1p-100f), sums[2] = {0};
        for (int run = 0; run < BLOCK_RUNS; run++) {
            vec *four = x[run];
            vec_load_columns(four, (char *)&values[first * SMALL_BLOCK + 4 * run], 4 * SMALL_BLOCK);
            largest = vec_max(largest, vec_max(vec_max(vec_abs(four[0]), vec_abs(four[1])),
                                               vec_max(vec_abs(four[2]), vec_abs(four[3]))));
        }
        const vec inverse = (float)INT8_MAX / largest, shifter = vec_splat(0x1.8p23f);
        for (int run = 0; run < BLOCK_RUNS; run++) {
            vec_bits word = {0};
            vec sum = {0};
            UNROLLED_FOR (int i = 0; i < 4; i++) {
                // Its low bits are the nearest integer.
                const vec shifted = vec_fma(x[run][i], inverse, shifter);
                word |= ((vec_bits)shifted & 0xff) << 8 * i;
                sum = i ? sum + (shifted - shifter) : shifted - shifter;
            }
            vec_store(&to->runs[run][first], (vec)word);
            sums[run / 4] += sum;
        }
        vec_store(&to->scales[first], largest * (1.0f / INT8_MAX));
        vec_store(&to->sums[0][first], by_16 ? sums[0] : sums[0] + sums[1]);
        vec_store(&to->sums[1][first], sums[1]);
    }
}

// The first slice of every row, then the second, and so on.
static void pack_slices(char *to, const weight_product *job) {
    const matrix a = job->a;
    for (int64_t row = 0; row < a.rows; row++)
        for (int64_t first = 0; first < a.columns; first += SLICE_COLUMNS) {
            const matrix part = matrix_columns(matrix_rows(a, row, 1), first,
                                               min64(SLICE_COLUMNS, a.columns - first));
            void *slice = to + (first / SLICE_COLUMNS * a.rows + row) * input_slice_bytes(job);
            if (rounds_inputs(job))
                round_slice(slice, row_of(part, 0), has_scales_by_16(job->b.codes.type));
            else
                read_along(slice, 0, part, a.type);
        }
}

// ---- The kernels

// One slice of a panel of b, and of some rows of a.
typedef struct {
    tile_row *sums;
    const char *a;
    const unpacked *b; // one for each vector
    int64_t blocks;
    dtype type; // b's
    lookahead ahead;
} slice_pass;

// The constants that shape a kernel.
typedef struct {
    int rows;       // of a
    int group_runs; // that share a scale of b; 0 in the exact kernel
    int bits;       // of b's codes
    bool extended, paired;
} pass_form;

INLINE int pass_steps(int64_t rows) {
    return rows == 1 ? 1 : 2;
}

typedef vec_ints pass_dots[PASS_ROWS][TILE_VECTORS];

INLINE void dot_runs(pass_dots dots, const slice_pass *job, int64_t block, int first, int count,
                     pass_form form) {
    const rounded_slice *a = (const rounded_slice *)job->a;
    UNROLLED_FOR (int run = first; run < first + count; run++)
        UNROLLED_FOR (int i = 0; i < form.rows; i++)
            UNROLLED_FOR (int v = 0; v < TILE_VECTORS; v++)
                dots[i][v] = dot_bytes(dots[i][v], job->b[v].runs[block * BLOCK_RUNS + run],
                                       a[i].runs[run][block], form.bits == 8, form.extended);
}

INLINE void dot_group(pass_dots dots, const slice_pass *job, int64_t block, int first,
                      pass_form form) {
#if HALF_SUMS
    if (form.bits < 8 && !form.extended) {
        const int room = runs_in_halves(form.bits);
        UNROLLED_FOR (int run = first; run < first + form.group_runs; run += room) {
            pass_dots halves = {0};
            dot_runs(halves, job, block, run, room, form);
            UNROLLED_FOR (int i = 0; i < form.rows; i++)
                UNROLLED_FOR (int v = 0; v < TILE_VECTORS; v++)
                    dots[i][v] += vec_add_halves(halves[i][v]);
        }
        return;
    }
#endif
    dot_runs(dots, job, block, first, form.group_runs, form);
}

// Adds the products with the 16 or 32 codes that share a scale and an offset.
INLINE vec add_group(vec sums, vec_ints dots, vec scale, vec offset, const rounded_slice *a,
                     int64_t block, int group) {
    const vec dot = vec_fma(vec_from_ints(dots), scale, offset * a->sums[group][block]);
    return vec_fma(dot, vec_splat(a->scales[block]), sums);
}

INLINE void add_in_integers(tile_row *sums, const slice_pass *job, int64_t block, pass_form form) {
    const rounded_slice *a = (const rounded_slice *)job->a;
    UNROLLED_FOR (int group = 0; group < BLOCK_RUNS / form.group_runs; group++) {
        pass_dots dots = {0};
        dot_group(dots, job, block, group * form.group_runs, form);
        UNROLLED_FOR (int i = 0; i < form.rows; i++)
            UNROLLED_FOR (int v = 0; v < TILE_VECTORS; v++)
                sums[i][v] = add_group(sums[i][v], dots[i][v], job->b[v].scales[2 * block + group],
                                       job->b[v].offsets[2 * block + group], &a[i], block, group);
    }
}

// Cell k of a run. Only MXFP4 comes in pairs, and bf16 holds its values as they are.
INLINE vec exact_cell(const unpacked *b, int64_t run, int64_t grid, int k, bool paired) {
    const vec scale = b->scales[grid], offset = b->offsets[grid];
    const vec first = vec_fma(code_of(b->runs[run], paired ? 2 * k : k), scale, offset);
    if (!paired)
        return first;
    return (vec)((vec_bits)first >> 16 |
                 (vec_bits)vec_fma(code_of(b->runs[run], 2 * k + 1), scale, offset));
}

INLINE void add_exactly(tile_row *sums, const slice_pass *job, int64_t block, pass_form form) {
    const int cells = form.paired ? 2 : 4;
    const int64_t grids = has_scales_by_16(job->type) ? ~0 : ~1;
    for (int64_t run = block * BLOCK_RUNS; run < (block + 1) * BLOCK_RUNS; run++) {
        const float *a = (const float *)job->a + run * cells;
        UNROLLED_FOR (int k = 0; k < cells; k++)
            UNROLLED_FOR (int v = 0; v < TILE_VECTORS; v++) {
                const vec cell = exact_cell(&job->b[v], run, run >> 2 & grids, k, form.paired);
                UNROLLED_FOR (int i = 0; i < form.rows; i++)
                    sums[i][v] = add_product(sums[i][v], vec_splat(a[i * SLICE_COLUMNS + k]), cell,
                                             form.paired);
            }
    }
}

INLINE void pass_kernel(slice_pass *start, int rows, pass_form form) {
    slice_pass job = *start;
    tile_row sums[PASS_ROWS];
    form.rows = rows;
    UNROLLED_FOR (int i = 0; i < rows * TILE_VECTORS; i++)
        sums[i / TILE_VECTORS][i % TILE_VECTORS] = job.sums[i / TILE_VECTORS][i % TILE_VECTORS];
    for (int64_t block = 0; block < job.blocks; block++) {
        UNROLLED_FOR (int step = 0; step < pass_steps(rows); step++)
            look_ahead(&job.ahead, LANES / 4);
        if (form.group_runs)
            add_in_integers(sums, &job, block, form);
        else
            add_exactly(sums, &job, block, form);
    }
    UNROLLED_FOR (int i = 0; i < rows * TILE_VECTORS; i++)
        job.sums[i / TILE_VECTORS][i % TILE_VECTORS] = sums[i / TILE_VECTORS][i % TILE_VECTORS];
    start->ahead = job.ahead;
    start->sums += rows;
    start->a += rows * (form.group_runs ? sizeof(rounded_slice) : sizeof(float) * SLICE_COLUMNS);
}

INLINE void passes_as(slice_pass *job, int64_t rows, pass_form form) {
    for (; rows >= PASS_ROWS; rows -= PASS_ROWS)
        pass_kernel(job, PASS_ROWS, form);
    if (rows & 2)
        pass_kernel(job, 2, form);
    if (rows & 1)
        pass_kernel(job, 1, form);
}

// Only where sums are kept in halves do the codes' bits matter.
INLINE void integer_passes_as(slice_pass *job, int64_t rows, bool extended) {
    if (has_scales_by_16(job->type))
        passes_as(job, rows, (pass_form){.group_runs = 4, .bits = 6, .extended = extended});
    else if (HALF_SUMS && unpacked_bits(job->type) == 8)
        passes_as(job, rows, (pass_form){.group_runs = 8, .bits = 8, .extended = extended});
    else if (HALF_SUMS && !extended && unpacked_bits(job->type) == 5)
        passes_as(job, rows, (pass_form){.group_runs = 8, .bits = 5});
    else
        passes_as(job, rows, (pass_form){.group_runs = 8, .bits = 4, .extended = extended});
}

static __attribute__((noinline)) void integer_passes(slice_pass *job, int64_t rows, bool extended) {
    if (OPTIONAL_DOT && extended)
        integer_passes_as(job, rows, true);
    else
        integer_passes_as(job, rows, false);
}

static __attribute__((noinline)) void exact_passes(slice_pass *job, int64_t rows, dtype a_type) {
    if (is_paired(a_type))
        passes_as(job, rows, (pass_form){.paired = true});
    else
        passes_as(job, rows, (pass_form){.paired = false});
}

// ---- The loops around them

// What follows is fetched meanwhile, by unpacking and by the passes in proportion to their time.
typedef struct {
    int64_t unpacking, passing;
} fetch_steps;

static fetch_steps fetch_steps_for(const weight_product *job) {
    const matrix b = job->b.codes;
    const int64_t rows = job->a.rows, time = rounds_inputs(job) ? rows : 4 * rows;
    const int64_t length = 256 * dtype_row_bytes(b.type, b.columns);
    const int64_t longest = 256 * CACHE_LINE_BYTES / (4 * TILE_VECTORS); // that skips no line
    const int64_t passing =
        b.columns / SMALL_BLOCK *
        ((rows / PASS_ROWS + rows / 2 % 2) * pass_steps(2) + rows % 2 * pass_steps(1));
    const int64_t step = min64(length * time / (time + UNPACKING_ROWS) / passing, longest);
    return (fetch_steps){divide_up(length - step * passing, TILE_VECTORS * unpacking_steps(b)),
                         step};
}

typedef struct {
    weight_product whole;
    fetch_steps steps;
    int64_t slice_bytes; // of a row of b
    bool extended;
    cpu_scratch *scratch;
} slices_job;

// Adds the products with up to TILE_COLUMNS rows to the sums in scratch->work.
static void add_panel(const slices_job *job, weight_view panel, int64_t ahead_bytes) {
    const matrix a = job->whole.a, b = panel.codes;
    unpacked *slice = (unpacked *)job->scratch->spare;
    slice_pass pass = {
        .a = (char *)job->scratch->packed,
        .b = slice,
        .type = b.type,
        .ahead = {.start = (char *)b.data + ahead_bytes, .stride_bytes = b.stride_bytes}};
    for (int64_t first = 0; first < a.columns; first += SLICE_COLUMNS) {
        const weight_view part =
            weight_columns(panel, first, min64(SLICE_COLUMNS, a.columns - first));
        pass.ahead.step = job->steps.unpacking;
        for (int64_t v = 0, row = 0; v < TILE_VECTORS; v++, row += LANES)
            unpack_slice(&slice[v], weight_rows(part, row, max64(min64(LANES, b.rows - row), 0)),
                         &pass.ahead);
        pass.ahead.step = job->steps.passing;
        pass.sums = (tile_row *)job->scratch->work;
        pass.blocks = part.codes.columns / SMALL_BLOCK;
        if (rounds_inputs(&job->whole))
            integer_passes(&pass, a.rows, job->extended);
        else
            exact_passes(&pass, a.rows, a.type);
    }
}

// Of floats that lie so many columns apart.
static void copy_spaced(matrix to, int64_t to_step, matrix from, int64_t from_step) {
    if (to_step == from_step) {
        convert_matrix(to, from);
        return;
    }
    for (int64_t row = 0; row < to.rows; row++) {
        float *target = matrix_row(to, row);
        const float *source = matrix_row(from, row);
        for (int64_t i = 0; i < to.columns; i++)
            target[i * to_step] = source[i * from_step];
    }
}

// For `count` rows of b, from `first` on and `run` apart. Few rows of a leave time only to fetch
// the next slice; many, the next panel.
static void multiply_panel(const slices_job *job, int64_t first, int64_t count, int64_t run) {
    const matrix c = matrix_columns(job->whole.c, first, count);
    const matrix sums = {job->scratch->work, DTYPE_F32, c.rows, count, sizeof(tile_row)};
    weight_view panel = weight_rows(job->whole.b, first, count);
    panel.codes.stride_bytes *= run;
    panel.scales.stride_bytes *= run;
    memset(sums.data, 0, (size_t)c.rows * sizeof(tile_row));
    if (job->whole.flags & MATMUL_ACCUMULATE)
        copy_spaced(sums, 1, c, run);
    add_panel(job, panel,
              c.rows <= RUNNING_ROWS ? job->slice_bytes : count * panel.codes.stride_bytes);
    copy_spaced(c, run, sums, 1);
}

// The length of the run of b's rows that each of so many lanes takes, so that memory sees long
// streams. It is odd: streams a power of two apart meet in one set of the caches, and overflow it.
static int64_t stream_rows(int64_t rows, int64_t lanes) {
    const int64_t run = max64(rows / lanes, 1);
    return run - (run % 2 == 0);
}

// pack_slices has put a in the scratch memory.
static void multiply_by_slices(weight_product whole, bool extended, cpu_scratch *scratch) {
    const slices_job job = {whole, fetch_steps_for(&whole),
                            dtype_row_bytes(whole.b.codes.type, SLICE_COLUMNS), extended, scratch};
    for (int64_t first = 0, run; first < whole.c.columns; first += run * TILE_COLUMNS) {
        const int64_t left = whole.c.columns - first;
        run = whole.a.rows <= RUNNING_ROWS ? stream_rows(left, TILE_COLUMNS) : 1;
        for (int64_t step = 0; step < run; step++)
            multiply_panel(&job, first + step, min64(TILE_COLUMNS, left), run);
    }
}
