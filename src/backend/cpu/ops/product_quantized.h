// Products with a b in int8 or int4.
//
// For a b', each block of a row of a is rounded to integers with a scale of its own. They have
// twice the bits of b's codes: with 8, an outlier among the activations would cost int8 more than
// its weights do. A lane adds up one output, block after block, so no bit depends on which other
// rows of a or b are there. For a b, pieces of b go back to floats.
#pragma once

#include "backend/cpu/ops/matmul.h"
#include "backend/cpu/ops/quantize.h"

enum {
    INPUT_GROUP = 4, // rows of a that meet each load of b
    DOT_VECTORS = LANES < QUANTIZED_PANEL ? 2 : 1,
    TASK_BLOCKS = 512, // of a panel, times rows of a: fewer are not worth another thread
    PIECE_ROWS = 256,  // of b, dequantized at once
    PIECE_COLUMNS = 256,
};

// A block of a row of a. A group's rows are interleaved, block by block.
typedef struct {
    float scale, sum; // of the codes; NaN if a value was not finite
    int32_t runs[];   // each meets a run of b's codes
} input_block;

INLINE int64_t input_bytes(dtype type) {
    return (int64_t)sizeof(input_block) + QUANTIZED_BLOCK * code_bits(type) / 4;
}

INLINE input_block *input_at(input_block *first, int64_t index, dtype type) {
    return (input_block *)((char *)first + index * input_bytes(type));
}

_Static_assert(4 * WORK_FLOATS >= 3 * QUANTIZED_MOST_COLUMNS, "a row of a fits");
_Static_assert(WORK_FLOATS >= PIECE_COLUMNS * (PIECE_ROWS + LINE_CELLS), "a piece of b fits");

typedef struct {
    product whole; // whose sums may be of any type
    input_block *inputs;
    int64_t blocks, tasks;
} integer_product;

INLINE void round_block(input_block *to, row_view from, int64_t column, dtype type) {
    vec x[QUANTIZED_BLOCK / LANES], largest = vec_splat(0x1p-100f), sum = {0};
    UNROLLED_FOR (int64_t v = 0; v < COUNT_OF(x); v++) {
        x[v] = load(from, column + v * LANES);
        largest = vec_max(largest, vec_abs(x[v]));
    }
    const float bound = vec_largest(largest), most = type == DTYPE_INT4 ? INT8_MAX : INT16_MAX;
    int16_t codes[QUANTIZED_BLOCK];
    UNROLLED_FOR (int64_t v = 0; v < COUNT_OF(x); v++) {
        vec shifted = x[v] * (most / bound) + 0x1.8p23f; // its low bits are the nearest integer
        vec_store_u16(codes + v * LANES, (vec_bits)shifted & 0xffff);
        sum += shifted - 0x1.8p23f;
    }
    if (type == DTYPE_INT8)
        memcpy(to->runs, codes, sizeof codes);
    for (int k = 0; type == DTYPE_INT4 && k < QUANTIZED_BLOCK; k++)
        ((char *)to->runs)[k] = (char)codes[k];
    to->scale = bound / most;
    to->sum = vec_sum(sum);
}

static void round_inputs_task(const void *context, int64_t first, int64_t end) {
    const integer_product job = *(const integer_product *)context;
    const dtype type = job.whole.b.type;
    for (int64_t row = first; row < end; row++) {
        int64_t group = round_down(row, INPUT_GROUP);
        int64_t rows = min64(INPUT_GROUP, job.whole.a.rows - group);
        input_block *to = input_at(job.inputs, group * job.blocks + row - group, type);
        row_view from = row_of(job.whole.a, row);
        for (int64_t column = 0; column < from.count; column += QUANTIZED_BLOCK) {
            if (type == DTYPE_INT4)
                round_block(to, from, column, DTYPE_INT4);
            else
                round_block(to, from, column, DTYPE_INT8);
            to = input_at(to, rows, type);
        }
    }
}

// Adds one block to the sums of DOT_VECTORS * LANES of the panel's rows, from `row` on.
INLINE void add_block(vec sums[][DOT_VECTORS], input_block *inputs, int rows, const char *block,
                      int64_t row, dtype type) {
    dot_sums dots[INPUT_GROUP][DOT_VECTORS] = {0};
    const int64_t runs = QUANTIZED_BLOCK / run_codes(type);
    UNROLLED_FOR (int64_t run = 0; run < runs; run++) {
        vec_bits codes[DOT_VECTORS];
        UNROLLED_FOR (int64_t v = 0; v < DOT_VECTORS; v++)
            codes[v] = load_run(block, row + v * LANES, run, type);
        UNROLLED_FOR (int i = 0; i < rows; i++)
            UNROLLED_FOR (int v = 0; v < DOT_VECTORS; v++)
                dots[i][v] =
                    dot_add(dots[i][v], codes[v], input_at(inputs, i, type)->runs[run], type);
    }
    UNROLLED_FOR (int64_t v = 0; v < DOT_VECTORS; v++) {
        grid values = load_grid(block, row + v * LANES, type);
        UNROLLED_FOR (int i = 0; i < rows; i++) {
            const input_block *input = input_at(inputs, i, type);
            vec dot = vec_fma(-values.zero, vec_splat(input->sum), dot_total(dots[i][v], type));
            sums[i][v] = vec_fma(dot, values.scale * input->scale, sums[i][v]);
        }
    }
}

// A panel of b and a group of rows of a.
typedef struct {
    const char *panel;
    input_block *inputs;
    int64_t blocks;
    const char *ahead; // what to prefetch, step_bytes at a time
    int64_t step_bytes;
} dot_operands;

INLINE int64_t prefetches_a_block(dtype type) {
    return divide_up(quantized_block_bytes(type) * DOT_VECTORS * LANES / QUANTIZED_PANEL,
                     CACHE_LINE_BYTES);
}

// The micro-kernel.
INLINE void dot_kernel(vec sums[][DOT_VECTORS], dot_operands *operands, int64_t row, int rows,
                       dtype type) {
    dot_operands at = *operands;
    for (; at.blocks > 0; at.blocks--) {
        UNROLLED_FOR (int i = 0; i < prefetches_a_block(type); i++, at.ahead += at.step_bytes)
            __builtin_prefetch(at.ahead, 0, 2);
        add_block(sums, at.inputs, rows, at.panel, row, type);
        at.panel += quantized_block_bytes(type);
        at.inputs = input_at(at.inputs, rows, type);
    }
    operands->ahead = at.ahead;
}

INLINE void dot_rows(vec sums[][DOT_VECTORS], dot_operands *operands, int64_t row, int64_t rows,
                     dtype type) {
    if (rows == 4)
        dot_kernel(sums, operands, row, 4, type);
    else if (rows == 3)
        dot_kernel(sums, operands, row, 3, type);
    else if (rows == 2)
        dot_kernel(sums, operands, row, 2, type);
    else
        dot_kernel(sums, operands, row, 1, type);
}

// `c` is the group's rows, and the panel's columns.
static void multiply_group(matrix c, bool accumulate, dot_operands *operands, dtype type) {
    for (int64_t row = 0; row < c.columns; row += DOT_VECTORS * LANES) {
        vec sums[INPUT_GROUP][DOT_VECTORS];
        for (int64_t i = 0; i < c.rows; i++)
            for (int64_t v = 0; v < DOT_VECTORS; v++)
                sums[i][v] = accumulate ? load(row_of(c, i), row + v * LANES) : (vec){0};
        if (type == DTYPE_INT4)
            dot_rows(sums, operands, row, c.rows, DTYPE_INT4);
        else
            dot_rows(sums, operands, row, c.rows, DTYPE_INT8);
        for (int64_t i = 0; i < c.rows; i++)
            for (int64_t v = 0; v < DOT_VECTORS; v++)
                store(row_of(c, i), row + v * LANES, sums[i][v]);
    }
}

// A panel stays in the cache while all groups pass it, and they share the fetching of the next.
static void integer_product_task(void *context, int64_t task, int thread) {
    (void)thread;
    const integer_product *job = context;
    const matrix c = job->whole.sums, b = job->whole.b;
    const int64_t panels = divide_up(b.rows, QUANTIZED_PANEL);
    const int64_t prefetches = divide_up(c.rows, INPUT_GROUP) * prefetches_a_block(b.type) *
                               (QUANTIZED_PANEL / (DOT_VECTORS * LANES));
    for (int64_t i = panels * task / job->tasks; i < panels * (task + 1) / job->tasks; i++) {
        int64_t first = i * QUANTIZED_PANEL;
        matrix outputs = matrix_columns(c, first, min64(QUANTIZED_PANEL, b.rows - first));
        dot_operands operands = {matrix_row(b, first), job->inputs, job->blocks,
                                 matrix_row(b, first + QUANTIZED_PANEL),
                                 divide_up(quantized_block_bytes(b.type), prefetches)};
        for (int64_t row = 0; row < c.rows; row += INPUT_GROUP) {
            operands.inputs = input_at(job->inputs, row * job->blocks, b.type);
            multiply_group(matrix_rows(outputs, row, min64(INPUT_GROUP, c.rows - row)),
                           job->whole.flags & MATMUL_ACCUMULATE, &operands, b.type);
        }
    }
}

// The rounded rows of a, a band at a time, are in the first thread's memory for all to read.
static void multiply_in_integers(backend *self, product whole) {
    cpu_backend *cpu = cpu_of(self);
    integer_product job = {whole, (input_block *)cpu->scratch->work,
                           .blocks = divide_up(whole.a.columns, QUANTIZED_BLOCK)};
    const int64_t panels = divide_up(whole.b.rows, QUANTIZED_PANEL);
    const int64_t room =
        (int64_t)sizeof cpu->scratch->work / (job.blocks * input_bytes(whole.b.type));
    const int64_t band = room < INPUT_GROUP ? room : round_down(room, INPUT_GROUP);
    for (int64_t first = 0; first < whole.a.rows; first += band) {
        int64_t rows = min64(band, whole.a.rows - first);
        job.whole.a = matrix_rows(whole.a, first, rows);
        job.whole.sums = matrix_rows(whole.sums, first, rows);
        cpu_split(self, rows, INPUT_GROUP, whole.a.columns, round_inputs_task, &job);
        int64_t worthwhile = divide_up(panels * job.blocks * rows, TASK_BLOCKS);
        job.tasks = min64(min64(panels, worthwhile), (int64_t)self->threads * (rows > 8 ? 8 : 2));
        pool_run(cpu->pool, job.tasks, integer_product_task, &job);
    }
}

typedef struct {
    product whole;
    int64_t columns; // of b, for each task
    cpu_scratch *scratch;
} dequantized_product;

// Of f32, and transposed.
static matrix dequantize_piece(float *to, matrix from) {
    matrix piece = {to, DTYPE_F32, from.columns, from.rows, 4 * (int64_t)(PIECE_ROWS + LINE_CELLS)};
    for (int64_t row = 0; row < from.rows; row += QUANTIZED_PANEL)
        for (int64_t column = 0; column < from.columns; column += QUANTIZED_BLOCK) {
            matrix part = matrix_columns(matrix_rows(piece, column, QUANTIZED_BLOCK), row, 0);
            const char *block = matrix_row(quantized_columns(from, column, QUANTIZED_BLOCK), row);
            if (from.type == DTYPE_INT4)
                dequantize_block(part, block, DTYPE_INT4);
            else
                dequantize_block(part, block, DTYPE_INT8);
        }
    return piece;
}

static void dequantized_product_task(void *context, int64_t task, int thread) {
    const dequantized_product *job = context;
    const product *whole = &job->whole;
    cpu_scratch *scratch = &job->scratch[thread];
    const int64_t column = task * job->columns;
    matrix b = quantized_columns(whole->b, column, min64(job->columns, whole->b.columns - column));
    for (int64_t first = 0; first < b.rows; first += PIECE_ROWS) {
        int64_t rows = min64(PIECE_ROWS, b.rows - first);
        multiply((product){matrix_columns(whole->sums, column, b.columns),
                           matrix_columns(whole->a, first, rows),
                           dequantize_piece(scratch->work, matrix_rows(b, first, rows)),
                           whole->flags | MATMUL_TRANSPOSE_B | (first ? MATMUL_ACCUMULATE : 0)},
                 scratch);
    }
}

static void multiply_dequantized(backend *self, product whole) {
    cpu_backend *cpu = cpu_of(self);
    const int64_t columns = whole.b.columns;
    const int64_t parts = round_up(divide_up(columns, PIECE_COLUMNS), self->threads);
    dequantized_product job = {whole, round_up(divide_up(columns, parts), QUANTIZED_BLOCK),
                               cpu->scratch};
    assert(whole.sums.type == DTYPE_F32 && whole.a.columns == whole.b.rows);
    pool_run(cpu->pool, divide_up(columns, job.columns), dequantized_product_task, &job);
}
