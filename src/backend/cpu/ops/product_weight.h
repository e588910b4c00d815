// Products with a weight of any stored type. A type that has no kernel of its own is decoded to
// f32, a piece at a time, and gives the bits that its values would.
#pragma once

#include "backend/cpu/ops/product_quantized.h"

enum { DECODED_SIDE = 256 }; // of a piece; every type's blocks divide it
_Static_assert(WORK_FLOATS >= DECODED_SIDE * DECODED_SIDE, "a piece fits");

typedef struct {
    matrix c, a;
    weight_view b;
    unsigned flags;
    cpu_scratch *scratch;
} decoded_product;

// A task has some columns of c.
static void decoded_product_task(void *context, int64_t task, int thread) {
    const decoded_product *job = context;
    cpu_scratch *scratch = &job->scratch[thread];
    const int64_t first = task * DECODED_SIDE, count = min64(DECODED_SIDE, job->c.columns - first);
    for (int64_t done = 0; done < job->a.columns; done += DECODED_SIDE) {
        const int64_t depth = min64(DECODED_SIDE, job->a.columns - done);
        const weight_view piece =
            job->flags & MATMUL_TRANSPOSE_B
                ? weight_columns(weight_rows(job->b, first, count), done, depth)
                : weight_columns(weight_rows(job->b, done, depth), first, count);
        matrix values =
            matrix_dense(scratch->work, DTYPE_F32, piece.codes.rows, piece.codes.columns);
        dtypes[piece.codes.type].decode(values, piece);
        multiply((product){matrix_columns(job->c, first, count),
                           matrix_columns(job->a, done, depth), values,
                           job->flags | (done ? MATMUL_ACCUMULATE : 0)},
                 scratch);
    }
}

static void op_matmul_weight(backend *self, matrix c, matrix a, weight_view b, unsigned flags) {
    cpu_backend *cpu = cpu_of(self);
    assert(!(flags & MATMUL_TRANSPOSE_A) && c.rows == a.rows);
    if (!dtype_is_quantized(b.codes.type)) {
        op_matmul(self, c, a, b.codes, flags);
    } else if (dtypes[b.codes.type].decode) {
        assert(c.type == DTYPE_F32);
        pool_run(cpu->pool, divide_up(c.columns, DECODED_SIDE), decoded_product_task,
                 &(decoded_product){c, a, b, flags, cpu->scratch});
    } else if (flags & MATMUL_TRANSPOSE_B) {
        multiply_in_integers(self, (product){c, a, b.codes, flags});
    } else {
        multiply_dequantized(self, (product){c, a, b.codes, flags});
    }
}

typedef struct {
    matmul_job jobs[GROUP_LIMIT];
    int64_t first_tasks[GROUP_LIMIT + 1];
} product_group;

static void group_task(void *context, int64_t task, int thread) {
    product_group *group = context;
    int index = 0;
    while (task >= group->first_tasks[index + 1])
        index++;
    matmul_task(&group->jobs[index], task - group->first_tasks[index], thread);
}

// A product is cut only as finely as its place in the queue needs: the last for all the threads, so
// that they finish together, and the first not at all, if there are enough behind it.
static void op_matmul_group(backend *self, const weight_product *products, int count) {
    cpu_backend *cpu = cpu_of(self);
    product_group group;
    int grouped = 0;
    assert(count <= GROUP_LIMIT);
    group.first_tasks[0] = 0;
    for (const weight_product *each = products; each < products + count; each++) {
        if (dtype_is_quantized(each->b.codes.type)) {
            op_matmul_weight(self, each->c, each->a, each->b, each->flags);
            continue;
        }
        int64_t threads = min64(divide_up(2 * cpu->threads, products + count - each), cpu->threads);
        group.first_tasks[grouped + 1] =
            group.first_tasks[grouped] +
            prepare_product(&group.jobs[grouped], cpu,
                            (product){each->c, each->a, each->b.codes, each->flags}, (int)threads);
        grouped++;
    }
    pool_run(cpu->pool, group.first_tasks[grouped], group_task, &group);
}
