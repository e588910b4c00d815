#include "model/head_products.h"

#include "model/layers.h"
#include "model/parallelism.h"
#include "model/weights.h"

// Where each head has its columns. With no step, all have the same.
typedef struct {
    matrix all;
    int64_t first, step;
} head_columns;

// y += x W or x W', a head at a time.
typedef struct {
    parameter *weight;
    head_rows rows;
    head_columns y, x;
    bool back;
} head_product;

static head_columns side_by_side(matrix all, int heads) {
    return (head_columns){all, 0, all.columns / heads};
}

static matrix columns_of(head_columns self, int64_t head, int64_t first, int64_t count) {
    return matrix_columns(self.all, self.first + head * self.step + first, count);
}

static bool is_divided(const pass *p, const parameter *weight) {
    return p->space->parallelism->add_up && multiplied_tensor(p->model, weight)->shard.ranks;
}

// What the `held` rows of a tile add to each head. A tile may end in the middle of one.
static void add_tile(pass *p, const head_product *job, int64_t tile, portion held) {
    const int64_t run = job->weight->shape.rows / job->rows.heads, end = held.first + held.count;
    const weight_view whole = weight_acquire(p, job->weight, tile);
    weight_product products[GROUP_LIMIT];
    int count = 0;
    for (int64_t head = held.first / run; head * run < end; head++) {
        const int64_t start = head * run + job->rows.first, first = max64(start, held.first);
        const int64_t rows = min64(start + job->rows.count, end) - first;
        if (rows <= 0)
            continue;
        const weight_view w = weight_rows(whole, first - held.first, rows);
        const matrix narrow = columns_of(job->back ? job->x : job->y, head, first - start, rows);
        const matrix wide =
            columns_of(job->back ? job->y : job->x, head, 0, job->weight->shape.columns);
        products[count++] =
            job->back ? (weight_product){wide, narrow, w, MATMUL_ACCUMULATE}
                      : (weight_product){narrow, wide, w, MATMUL_ACCUMULATE | MATMUL_TRANSPOSE_B};
        if (count == GROUP_LIMIT || !job->y.step) {
            OP(p, matmul_group, products, count);
            count = 0;
        }
    }
    OP(p, matmul_group, products, count);
    weight_release(p, job->weight, tile);
}

static void add_product(pass *p, const head_product *job) {
    for (int64_t tile = 0; tile < parameter_tiles(job->weight); tile++) {
        const portion held = (is_divided(p, job->weight) ? weight_held_span : weight_tile_span)(
            p->model, job->weight, tile);
        if (held.count)
            add_tile(p, job, tile, held);
    }
}

// With all of a head's rows of one part of a weight. The first part is stored transposed.
static head_product part_product(parameter *part, head_columns y, head_columns x, bool back) {
    const int heads = part->shape.stored.runs;
    const head_rows all = {.heads = heads, .count = part->shape.rows / heads};
    return (head_product){part, all, y, x, back != part->shape.transposed};
}

// The sum of products with the same y. Those that ranks divide come first, and are added up once.
static void sum_products(pass *p, const head_product *jobs, int count) {
    bool divided = false;
    OP(p, zero, jobs->y.all);
    for (int i = 0; i < count; i++)
        if (is_divided(p, jobs[i].weight)) {
            add_product(p, &jobs[i]);
            divided = true;
        }
    if (divided)
        p->space->parallelism->add_up(p, by_head(jobs->y.all, jobs->rows.heads));
    for (int i = 0; i < count; i++)
        if (!is_divided(p, jobs[i].weight))
            add_product(p, &jobs[i]);
}

static head_product product_of(parameter *weight, head_rows which, matrix y, matrix x, bool back) {
    const head_columns to = side_by_side(y, which.heads), from = side_by_side(x, which.heads);
    return weight->shape.stored.runs
               ? part_product(which.first ? weight : weight - 1, to, from, back)
               : (head_product){weight, which, to, from, back};
}

// B has the weight's rows. A is the same for every head, which so counts as one more token.
static void multiply_heads(pass *p, head_rows which, matrix y, matrix x, float *room, bool back) {
    parameter *weight = parameter_at(p, which.weight);
    head_product jobs[2];
    int count = 0;
    jobs[count++] = product_of(weight, which, y, x, back);
    if (weight->down) {
        const int heads = which.heads;
        const int64_t rank = weight->down->shape.rows;
        const head_rows all = {.heads = 1, .count = rank};
        const matrix low = per_token(p, room, DTYPE_F32, heads * rank), lows = by_head(low, heads);
        const head_product first =
            back ? product_of(weight->up, which, low, x, true)
                 : product_of(weight->down, all, lows, by_head(x, heads), false);
        sum_products(p, &first, 1);
        OP(p, scale, low, low, weight->lora_scale);
        jobs[count++] = back ? product_of(weight->down, all, by_head(y, heads), lows, true)
                             : product_of(weight->up, which, y, low, false);
    }
    sum_products(p, jobs, count);
}

int64_t head_products_room(const model *owner, head_rows which) {
    const parameter *down = owner->parameters[which.weight].down;
    return down ? which.heads * down->shape.rows : 0;
}

void project_heads(pass *p, head_rows which, matrix y, matrix x, float *room) {
    multiply_heads(p, which, y, x, room, false);
}

void project_heads_back(pass *p, head_rows which, matrix y, matrix x, float *room) {
    multiply_heads(p, which, y, x, room, true);
}

// The same x for every head, or the sum of their y on the way back.
static void multiply_parts(pass *p, parameter *weight, matrix y, matrix x, bool back) {
    head_product jobs[2];
    for (int i = 0; i < 2; i++) {
        parameter *part = weight - 1 + i;
        const stored_form *stored = &part->shape.stored;
        const head_columns outputs = {back ? x : y, stored->first_output, stored->all_outputs};
        const head_columns inputs = {.all = back ? y : x};
        jobs[i] = part_product(part, back ? inputs : outputs, back ? outputs : inputs, back);
    }
    sum_products(p, jobs, 2);
}

void project_parts(pass *p, projection which, matrix y, matrix x) {
    multiply_parts(p, parameter_at(p, which.weight), y, x, false);
    add_adapter_term(p, which, y, x);
}

void project_parts_backward(pass *p, projection which, matrix dx, matrix dy, matrix x) {
    multiply_parts(p, parameter_at(p, which.weight), dx, dy, true);
    adapter_backward(p, which, dx, dy, x);
}
