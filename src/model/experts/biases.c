#include "model/experts/biases.h"

#include "model/parallelism.h"
#include "model/weights.h"

static matrix rows_of(const int32_t *first_rows, matrix all, int64_t expert) {
    return matrix_rows(all, first_rows[expert], first_rows[expert + 1] - first_rows[expert]);
}

// Processes that divide the weights each fill in the rows of their own experts.
static void spread(pass *p, parameter *bias, const int32_t *first_rows, matrix all) {
    const parallelism *team = p->space->parallelism;
    const bool divided = team->add_up && multiplied_tensor(p->model, bias)->shard.ranks;
    OP(p, zero, all);
    for (int64_t tile = 0; tile < parameter_tiles(bias); tile++) {
        const portion span = (divided ? weight_held_span : weight_tile_span)(p->model, bias, tile);
        if (!span.count)
            continue;
        const matrix values = weight_acquire(p, bias, tile).codes;
        for (int64_t i = 0; i < span.count; i++) {
            const matrix own = rows_of(first_rows, all, span.first + i);
            if (own.rows)
                OP(p, add, own, own, matrix_rows(values, i, 1));
        }
        weight_release(p, bias, tile);
    }
    if (divided)
        team->add_up(p, all);
}

void biases_spread(pass *p, parameter *bias, const int32_t *first_rows, matrix all) {
    const int64_t leading = bias->shape.stored.first_output;
    if (leading)
        spread(p, bias - 1, first_rows, matrix_columns(all, 0, leading));
    spread(p, bias, first_rows, matrix_columns(all, leading, all.columns - leading));
}

void biases_backward(pass *p, parameter *bias, const int32_t *first_rows, matrix all, float *room) {
    const matrix sum = matrix_dense(room, DTYPE_F32, 1, all.columns);
    for (int64_t tile = 0; bias->trainable && tile < parameter_tiles(bias); tile++) {
        const portion span = weight_tile_span(p->model, bias, tile);
        const matrix sums = gradient_acquire(p, bias, tile);
        if (p->first)
            OP(p, zero, sums);
        for (int64_t i = 0; i < span.count; i++) {
            const matrix own = rows_of(first_rows, all, span.first + i);
            if (!own.rows)
                continue;
            OP(p, convert, sum, matrix_rows(sums, i, 1));
            OP(p, sum_rows, sum, own);
            OP(p, convert, matrix_rows(sums, i, 1), sum);
        }
        gradient_release(p, bias, tile, sums);
    }
}
