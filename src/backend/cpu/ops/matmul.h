// Each output is one chain of additions in the order of the summed index, so the choice of kernel,
// blocks and threads below changes no bit.
#pragma once

#include "backend/cpu/ops/product_across.h"
#include "backend/cpu/ops/product_along.h"
#include "backend/cpu/ops/product_direct.h"
#include "backend/cpu/ops/product_packed.h"

enum {
    PIECE_ELEMENTS = 128 * 1024, // of b, at least
    BLOCK_ROWS = WORK_FLOATS / BLOCK_COLUMNS,
    TASK_PRODUCTS = 32 * 1024, // fewer are not worth handing to another thread
};

static bool is_streamed(int64_t rows, unsigned flags) {
    return !(flags & MATMUL_TRANSPOSE_A) &&
           rows <= (flags & MATMUL_TRANSPOSE_B ? ALONG_ROWS : ACROSS_ROWS);
}

// `again` says that this thread's last product had the same a.
static void multiply_streamed(product job, bool again, cpu_scratch *scratch) {
    const bool along = job.flags & MATMUL_TRANSPOSE_B, direct = along && job.a.rows <= DIRECT_ROWS;
    const int64_t count = summed_count(&job);
    const int64_t step = (direct ? DIRECT_DEPTH : STREAM_DEPTH) * cell_values(job.a.type);
    const bool is_packed = again && count <= step;
    for (int64_t first = 0; first < count; first += step) {
        product part = product_depth(job, first, min64(step, count - first));
        if (!is_packed && direct)
            pack_direct(scratch->packed, part.a);
        else if (!is_packed)
            read_along(scratch->packed, STREAM_STRIDE, part.a, part.a.type);
        (direct ? multiply_direct : along ? multiply_along : multiply_across)(part, scratch);
    }
}

// On one thread. It leaves scratch->work alone. The sums also go to `result`, if there is one.
static void multiply_into(matrix result, product job, bool again, cpu_scratch *scratch) {
    if (summed_count(&job) == 0) {
        if (!(job.flags & MATMUL_ACCUMULATE))
            zero_matrix(job.sums);
    } else if (is_streamed(job.sums.rows, job.flags)) {
        multiply_streamed(job, again, scratch);
    } else {
        multiply_packed(job, result, scratch);
        return;
    }
    convert_matrix(result, job.sums);
}

static void multiply(product job, cpu_scratch *scratch) {
    multiply_into(NO_MATRIX, job, false, scratch);
}

// A grid of tasks over c, which may be of any type here.
typedef struct {
    product whole;
    int64_t row_parts, column_parts;
    // The last few parts are cut into pieces that halve in size, so that the threads finish
    // together even if one of them is held up.
    int64_t last_parts, pieces;
    uint64_t serial;
    cpu_scratch *scratch;
} matmul_job;

// Where part `index` of `parts` starts, if `count` is shared evenly in multiples of `unit`.
static int64_t part_start(int64_t count, int64_t unit, int64_t parts, int64_t index) {
    return min64(divide_up(count, unit) * index / parts * unit, count);
}

enum { ROW_UNIT = TILE_ROWS, COLUMN_UNIT = TILE_COLUMNS };

static product piece_of(product part, int64_t index, int64_t pieces) {
    const int64_t whole = (int64_t)1 << pieces, first = whole - (whole >> index);
    const int64_t end = index + 1 < pieces ? whole - (whole >> (index + 1)) : whole;
    const bool by_rows =
        !is_streamed(part.sums.rows, part.flags) && part.sums.rows > part.sums.columns;
    const int64_t count = by_rows ? part.sums.rows : part.sums.columns;
    const int64_t unit = by_rows ? ROW_UNIT : COLUMN_UNIT;
    const int64_t from = part_start(count, unit, whole, first);
    return (by_rows ? product_rows : product_columns)(part, from,
                                                      part_start(count, unit, whole, end) - from);
}

static product part_of(const matmul_job *job, int64_t index) {
    const int64_t rows = job->whole.sums.rows, columns = job->whole.sums.columns;
    int64_t down = index % job->row_parts, across = index / job->row_parts;
    int64_t row = part_start(rows, ROW_UNIT, job->row_parts, down);
    int64_t row_end = part_start(rows, ROW_UNIT, job->row_parts, down + 1);
    int64_t column = part_start(columns, COLUMN_UNIT, job->column_parts, across);
    int64_t column_end = part_start(columns, COLUMN_UNIT, job->column_parts, across + 1);
    return product_columns(product_rows(job->whole, row, row_end - row), column,
                           column_end - column);
}

static void matmul_task(void *context, int64_t task, int thread) {
    const matmul_job *job = context;
    cpu_scratch *scratch = &job->scratch[thread];
    const int64_t uncut = job->row_parts * job->column_parts - job->last_parts, late = task - uncut;
    product part = late < 0 ? part_of(job, task)
                            : piece_of(part_of(job, uncut + late % job->last_parts),
                                       late / job->last_parts, job->pieces);
    if (!part.sums.rows || !part.sums.columns)
        return;
    matrix result = NO_MATRIX;
    if (part.sums.type != DTYPE_F32) {
        result = part.sums;
        assert(result.rows * result.columns <= WORK_FLOATS);
        part.sums = matrix_dense(scratch->work, DTYPE_F32, result.rows, result.columns);
    }
    // Only a streamed product gives all its parts the whole of a.
    const bool again =
        scratch->last_product == job->serial && is_streamed(job->whole.sums.rows, part.flags);
    scratch->last_product = job->serial;
    multiply_into(result, part, again, scratch);
}

// The fewest tasks whose sums fit scratch->work and that keep all threads busy to the end. Every
// task packs its own operands, so the longer side is the one to cut.
static void choose_grid(matmul_job *job, int threads) {
    const int64_t rows = job->whole.sums.rows, columns = job->whole.sums.columns;
    const bool streamed = is_streamed(rows, job->whole.flags);
    const int64_t row_units = divide_up(rows, ROW_UNIT);
    const int64_t column_units = divide_up(columns, COLUMN_UNIT);
    const int64_t widest = streamed ? WORK_FLOATS / rows : BLOCK_COLUMNS;
    job->column_parts = divide_up(column_units, widest / COLUMN_UNIT);
    int64_t width = divide_up(column_units, job->column_parts) * COLUMN_UNIT;
    job->row_parts = streamed ? 1 : divide_up(row_units, divide_up(BLOCK_ROWS, ROW_UNIT));
    while (min64(divide_up(row_units, job->row_parts) * ROW_UNIT, rows) * width > WORK_FLOATS)
        job->row_parts++;

    int64_t worthwhile = rows * columns * summed_count(&job->whole) / TASK_PRODUCTS;
    for (;;) {
        int64_t tasks = job->row_parts * job->column_parts;
        bool balanced = round_up(tasks, threads) * 100 <= tasks * 107;
        bool cut_rows = !streamed && job->row_parts < row_units;
        bool cut_columns = job->column_parts < column_units;
        if (balanced || tasks >= worthwhile || !(cut_rows || cut_columns))
            return;
        if (cut_rows && (!cut_columns || rows / job->row_parts > columns / job->column_parts))
            job->row_parts++;
        else
            job->column_parts++;
    }
}

// A packed product is cut into fewer pieces, since each piece packs one operand again.
static void choose_pieces(matmul_job *job, int threads) {
    const int64_t part_elements = job->whole.b.rows * job->whole.b.columns / job->column_parts;
    const int most = is_streamed(job->whole.sums.rows, job->whole.flags) ? 5 : 3;
    job->last_parts = min64(job->row_parts * job->column_parts, threads);
    job->pieces = 1;
    while (job->last_parts > 1 && job->pieces < most &&
           part_elements >> job->pieces >= PIECE_ELEMENTS)
        job->pieces++;
}

// Cuts a product up for so many threads, and returns the number of its tasks.
static int64_t prepare_product(matmul_job *job, cpu_backend *cpu, product whole, int threads) {
    const matrix c = whole.sums, a = whole.a, b = whole.b;
    const unsigned flags = whole.flags;
    *job = (matmul_job){.whole = whole, .serial = ++cpu->products, .scratch = cpu->scratch};
    assert(c.type == DTYPE_F32 || !(flags & MATMUL_ACCUMULATE));
    assert(c.rows == (flags & MATMUL_TRANSPOSE_A ? a.columns : a.rows));
    assert(c.columns == (flags & MATMUL_TRANSPOSE_B ? b.rows : b.columns));
    assert(summed_count(&whole) == (flags & MATMUL_TRANSPOSE_B ? b.columns : b.rows));
    if (c.rows == 0 || c.columns == 0)
        return 0;
    choose_grid(job, threads);
    choose_pieces(job, threads == cpu->base.threads ? threads : 1);
    return job->row_parts * job->column_parts + job->last_parts * (job->pieces - 1);
}

static void op_matmul(backend *self, matrix c, matrix a, matrix b, unsigned flags) {
    cpu_backend *cpu = cpu_of(self);
    matmul_job job;
    pool_run(cpu->pool, prepare_product(&job, cpu, (product){c, a, b, flags}, self->threads),
             matmul_task, &job);
}
