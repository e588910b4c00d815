#include "model/head_products.h"

#include "model/parallelism.h"
#include "model/weights.h"

// y = x W or x W', a head at a time.
typedef struct {
    parameter *weight;
    head_rows rows;
    matrix y, x;
    bool back;
} head_product;

static bool is_divided(const pass *p, const parameter *weight) {
    return multiplied_tensor(p->model, weight)->shard.ranks;
}

// What the `held` rows of a tile add to each head. A tile may end in the middle of one.
static void add_tile(pass *p, const head_product *job, int64_t tile, portion held) {
    const int64_t run = job->weight->shape.rows / job->rows.heads, end = held.first + held.count;
    const int64_t columns = job->weight->shape.columns;
    const weight_view whole = weight_acquire(p, job->weight, tile);
    weight_product products[GROUP_LIMIT];
    int count = 0;
    for (int64_t head = held.first / run; head * run < end; head++) {
        const int64_t start = head * run + job->rows.first, first = max64(start, held.first);
        const int64_t rows = min64(start + job->rows.count, end) - first;
        if (rows <= 0)
            continue;
        const weight_view w = weight_rows(whole, first - held.first, rows);
        const int64_t column = head * job->rows.count + first - start;
        const matrix narrow = matrix_columns(job->back ? job->x : job->y, column, rows);
        const matrix wide = matrix_columns(job->back ? job->y : job->x, head * columns, columns);
        products[count++] =
            job->back ? (weight_product){wide, narrow, w, MATMUL_ACCUMULATE}
                      : (weight_product){narrow, wide, w, MATMUL_ACCUMULATE | MATMUL_TRANSPOSE_B};
        if (count == GROUP_LIMIT) {
            OP(p, matmul_group, products, count);
            count = 0;
        }
    }
    OP(p, matmul_group, products, count);
    weight_release(p, job->weight, tile);
}

static void add_product(pass *p, const head_product *job) {
    for (int64_t tile = 0; tile < parameter_tiles(job->weight); tile++) {
        const portion held = weight_held_span(p->model, job->weight, tile);
        if (held.count)
            add_tile(p, job, tile, held);
    }
}

// The sum of products with the same y. Those that ranks divide come first, and are added up once.
static void sum_products(pass *p, const head_product *jobs, int count) {
    bool divided = false;
    OP(p, zero, jobs->y);
    for (int i = 0; i < count; i++)
        if (is_divided(p, jobs[i].weight)) {
            add_product(p, &jobs[i]);
            divided = true;
        }
    if (divided)
        p->space->parallelism->add_up(p, by_head(jobs->y, jobs->rows.heads));
    for (int i = 0; i < count; i++)
        if (!is_divided(p, jobs[i].weight))
            add_product(p, &jobs[i]);
}

// B has the weight's rows. A is the same for every head, which so counts as one more token.
static void multiply_heads(pass *p, head_rows which, matrix y, matrix x, float *room, bool back) {
    parameter *weight = parameter_at(p, which.weight);
    head_product jobs[2] = {{weight, which, y, x, back}};
    if (weight->down) {
        const int heads = which.heads;
        const int64_t rank = weight->down->shape.rows;
        const head_rows all = {.heads = 1, .count = rank};
        const matrix low = per_token(p, room, DTYPE_F32, heads * rank), lows = by_head(low, heads);
        const head_product first =
            back ? (head_product){weight->up, which, low, x, true}
                 : (head_product){weight->down, all, lows, by_head(x, heads), false};
        sum_products(p, &first, 1);
        OP(p, scale, low, low, weight->lora_scale);
        jobs[1] = back ? (head_product){weight->down, all, by_head(y, heads), lows, true}
                       : (head_product){weight->up, which, y, low, false};
    }
    sum_products(p, jobs, weight->down ? 2 : 1);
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
