// Products with a weight of any stored type, alone or several at once.
#pragma once

#include "backend/cpu/ops/product_blocks.h"
#include "backend/cpu/ops/product_decoded.h"
#include "backend/cpu/ops/product_quantized.h"
#include "backend/cpu/ops/product_single_row.h"

enum { READING_ROWS = 8, LEAST_BAND_ROWS = 32, TASK_WEIGHTS = 128 * 1024 };

// A grid of tasks over c, for a type of base/encodings.h. Each thread prepares the rows of a for
// itself, so no task waits for another.
typedef struct {
    weight_product whole;
    int64_t bands, parts; // of c's rows, and of its columns
    uint64_t serial;      // of the first band
    const cpu_backend *cpu;
} encoded_job;

// Where c's columns can be cut.
static int64_t column_unit(const weight_product *job) {
    const dtype_entry *type = &dtypes[job->b.codes.type];
    return job->flags & MATMUL_TRANSPOSE_B ? COLUMN_UNIT
                                           : max64(type->block_columns, type->scales.columns);
}

static int64_t band_unit(const weight_product *job) {
    if (!goes_by_slices(job))
        return ROW_UNIT;
    return min64(slices_band_rows(job), PASS_ROWS);
}

static void encoded_task(void *context, int64_t task, int thread) {
    const encoded_job *job = context;
    cpu_scratch *scratch = &job->cpu->scratch[thread];
    weight_product own = job->whole;
    const int64_t band = task / job->parts, part = task % job->parts;
    const int64_t height = band_unit(&own), width = column_unit(&own);
    const int64_t row = part_start(own.c.rows, height, job->bands, band);
    const int64_t rows = part_start(own.c.rows, height, job->bands, band + 1) - row;
    const int64_t first = part_start(own.c.columns, width, job->parts, part);
    const int64_t end = part_start(own.c.columns, width, job->parts, part + 1);
    const bool again = scratch->last_product == job->serial + (uint64_t)band;
    scratch->last_product = job->serial + (uint64_t)band;
    own.a = matrix_rows(own.a, row, rows);
    own.c = matrix_rows(own.c, row, rows);
    own = weight_product_columns(own, first, end - first);
    if (!goes_by_slices(&job->whole)) {
        multiply_decoded(own, scratch);
        return;
    }
    if (!again)
        pack_slices((char *)scratch->packed, &own);
    const bool extended = job->cpu->has_dot_extension;
    const int64_t done = rows == 1 ? multiply_single_row(&own, extended, scratch) : 0;
    if (done < own.c.columns)
        multiply_by_slices(weight_product_columns(own, done, own.c.columns - done), extended,
                           scratch);
}

// Returns the number of tasks. Every band unpacks b again, and every part may prepare a again; only
// beside the integer kernel is the second the dearer.
static int64_t prepare_encoded(encoded_job *job, cpu_backend *cpu, weight_product whole,
                               int threads) {
    const int64_t rows = whole.c.rows, columns = whole.c.columns;
    assert(whole.c.type == DTYPE_F32 && whole.a.columns > 0);
    if (!rows || !columns)
        return 0;
    *job = (encoded_job){whole, 1, 1, cpu->products + 1, cpu};
    const bool by_slices = goes_by_slices(&whole);
    if (by_slices)
        job->bands = divide_up(rows, slices_band_rows(&whole));
    const int64_t wanted = threads == 1 ? 1 : threads * (rows > DIRECT_ROWS && by_slices ? 4 : 2);
    const int64_t worthwhile = (rows + UNPACKING_ROWS) * columns * whole.a.columns / TASK_WEIGHTS;
    for (int64_t tasks; (tasks = job->bands * job->parts) < worthwhile;) {
        const bool cut_rows = rows / (job->bands + 1) >= LEAST_BAND_ROWS;
        const bool cut_columns = job->parts < divide_up(columns, column_unit(&whole));
        const bool balanced = tasks >= wanted && round_up(tasks, threads) * 100 <= tasks * 107;
        const int64_t height = rows / job->bands, width = columns / job->parts;
        if (balanced || !(cut_rows || cut_columns))
            break;
        if (cut_rows && (!cut_columns || (by_slices ? 4 * height > width : height > 2 * width)))
            job->bands++;
        else
            job->parts++;
    }
    cpu->products += (uint64_t)job->bands;
    return job->bands * job->parts;
}

typedef struct {
    pool_task *task;
    int64_t end;      // of its tasks, among the group's
    bool is_followed; // by one that adds to its c. That has no tasks, and is done by the same
    union {
        matmul_job plain;
        encoded_job encoded;
    } job;
} group_member;

static void group_task(void *context, int64_t task, int thread) {
    group_member *member = context;
    int64_t first = 0;
    for (; task >= member->end; member++)
        first = member->end;
    do
        member->task(&member->job, task - first, thread);
    while (member++->is_followed);
}

// About its time. Reading a weight takes as long as multiplying a few rows by it.
static double work_of(const weight_product *job) {
    const int64_t rows = job->c.rows ? job->c.rows + READING_ROWS : 0;
    return (double)(rows * job->c.columns * (job->a.columns + 1));
}

static product plain_product(const weight_product *job) {
    return (product){job->c, job->a, job->b.codes, job->flags};
}

static bool is_same_matrix(matrix a, matrix b) {
    return a.data == b.data && a.type == b.type && a.rows == b.rows && a.columns == b.columns &&
           a.stride_bytes == b.stride_bytes;
}

static bool prepare_a_alike(const weight_product *one, const weight_product *other) {
    return is_same_matrix(one->a, other->a) && one->flags == other->flags &&
           one->b.codes.type == other->b.codes.type;
}

// A product is cut only as finely as its place in the queue needs: the last finely, so that the
// threads finish together, and the first not at all, if there are enough behind it. Cuts cost a
// streamed product less, since it packs no weights.
static int threads_for(const weight_product *job, double work, double left, double all,
                       int threads) {
    const double share =
        is_streamed(job->c.rows, job->flags) ? fmax(left / 2, all / 8) : fmax(left / 1.5, all / 4);
    const double worthwhile = fmin(READING_ROWS * TASK_WEIGHTS, all / threads);
    return (int)fmin(ceil(work / fmax(share / threads, worthwhile)), threads);
}

// Returns the number of its tasks. A `twin` prepares the same a, which a thread then need not do
// again.
static int64_t prepare_member(group_member *self, cpu_backend *cpu, const weight_product *job,
                              int threads, const group_member *twin) {
    if (dtypes[job->b.codes.type].decode) {
        const int64_t tasks = prepare_encoded(&self->job.encoded, cpu, *job, threads);
        self->task = encoded_task;
        if (twin && twin->job.encoded.bands == self->job.encoded.bands)
            self->job.encoded.serial = twin->job.encoded.serial;
        return tasks;
    }
    const int64_t tasks = prepare_product(&self->job.plain, cpu, plain_product(job), threads);
    self->task = matmul_task;
    if (twin)
        self->job.plain.serial = twin->job.plain.serial;
    return tasks;
}

// It is cut exactly as the one before it, so each part of c gets its terms in order on one thread.
static void prepare_follower(group_member *self, cpu_backend *cpu, const weight_product *job) {
    assert(job->flags == MATMUL_ACCUMULATE);
    *self = self[-1];
    self[-1].is_followed = true;
    if (self->task == matmul_task) {
        self->job.plain.whole = plain_product(job);
        self->job.plain.serial = ++cpu->products;
    } else {
        self->job.encoded.whole = *job;
        self->job.encoded.serial = cpu->products + 1;
        cpu->products += (uint64_t)self->job.encoded.bands;
    }
}

static void multiply_together(backend *self, const weight_product *products, int count) {
    cpu_backend *cpu = cpu_of(self);
    group_member members[GROUP_LIMIT], *next = members;
    const weight_product *last = NULL; // of the members
    int64_t tasks = 0;
    double left[GROUP_LIMIT + 1]; // the work from each product on
    assert(count <= GROUP_LIMIT);
    left[count] = 0;
    for (int i = count - 1; i >= 0; i--)
        left[i] = left[i + 1] + work_of(&products[i]);
    for (int i = 0; i < count; i++) {
        const weight_product *each = &products[i];
        const dtype type = each->b.codes.type;
        assert(!(each->flags & MATMUL_TRANSPOSE_A) && each->c.rows == each->a.rows);
        if (!each->c.rows || !each->c.columns)
            continue;
        if (dtype_is_quantized(type) && !dtypes[type].decode) {
            (each->flags & MATMUL_TRANSPOSE_B ? multiply_in_integers
                                              : multiply_dequantized)(self, plain_product(each));
            continue;
        }
        if (last && is_same_matrix(last->c, each->c)) {
            prepare_follower(next, cpu, each);
        } else {
            int end = i + 1;
            while (end < count && is_same_matrix(products[end].c, each->c))
                end++;
            const int threads =
                threads_for(each, left[i] - left[end], left[i], left[0], self->threads);
            tasks += prepare_member(next, cpu, each, threads,
                                    last && prepare_a_alike(last, each) ? next - 1 : NULL);
            next->end = tasks;
            next->is_followed = false;
        }
        next++;
        last = each;
    }
    pool_run(cpu->pool, tasks, group_task, members);
}

// Types differ in where they can be cut, so a product cannot follow one of another type.
static void op_matmul_group(backend *self, const weight_product *products, int count) {
    for (int first = 0, end = 1; end <= count; end++) {
        const weight_product *last = &products[end - 1];
        if (end == count ||
            (last->b.codes.type != last[1].b.codes.type && is_same_matrix(last->c, last[1].c))) {
            multiply_together(self, products + first, end - first);
            first = end;
        }
    }
}

static void op_matmul_weight(backend *self, matrix c, matrix a, weight_view b, unsigned flags) {
    op_matmul_group(self, &(weight_product){c, a, b, flags}, 1);
}
