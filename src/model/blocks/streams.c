#include "model/blocks/streams.h"

#include "model/weights.h"

// ---- Runs of columns

void repeat_in_runs(pass *p, matrix runs, matrix one) {
    for (int64_t at = 0; at < runs.columns; at += one.columns)
        OP(p, convert, matrix_columns(runs, at, one.columns), one);
}

void sum_runs(pass *p, matrix one, matrix runs) {
    OP(p, convert, one, matrix_columns(runs, 0, one.columns));
    for (int64_t at = one.columns; at < runs.columns; at += one.columns)
        OP(p, add, one, one, matrix_columns(runs, at, one.columns));
}

void weigh_into_runs(pass *p, matrix runs, matrix one, matrix weights) {
    for (int64_t i = 0; i < weights.columns; i++)
        OP(p, scale_runs, matrix_columns(runs, i * one.columns, one.columns), one,
           matrix_columns(weights, i, 1));
}

void weigh_into_runs_backward(pass *p, matrix d_one, matrix d_weights, matrix gradient, matrix one,
                              matrix weights, matrix scratch) {
    for (int64_t i = 0; i < weights.columns; i++)
        OP(p, dot_runs, matrix_columns(d_weights, i, 1),
           matrix_columns(gradient, i * one.columns, one.columns), one);
    OP(p, scale_runs, scratch, gradient, weights);
    sum_runs(p, d_one, scratch);
}

// ---- Joining

stream_buffers streams_carve(stream_set set, block_room *room) {
    const int64_t columns = set.count * room->model->shape.width;
    stream_buffers own = {.passed = matrix_columns(room->passed, 0, columns),
                          .passed_weights = matrix_columns(room->passed, columns, set.count)};
    own.joined = room->training ? room_kept(room, DTYPE_F32, columns) : own.passed;
    own.weights = room_kept(room, DTYPE_F32, set.count);
    own.wide = room_scratch(room, DTYPE_F32, columns);
    return own;
}

void streams_join(pass *p, stream_set set, const stream_buffers *own, const block_room *room) {
    if (set.begins) { // the passed columns are zero, and 2 * sigmoid(0) = 1
        OP(p, activate, ACTIVATION_SIGMOID, own->weights, own->passed_weights);
        OP(p, scale, own->weights, own->weights, 2);
    } else {
        OP(p, convert, own->weights, own->passed_weights);
    }
    weigh_into_runs(p, own->wide, room->input, own->weights);
    OP(p, add, own->passed, own->passed, own->wide);
    if (room->training)
        OP(p, convert, own->joined, own->passed);
}

void streams_join_backward(pass *p, const stream_buffers *own, const block_room *room, matrix dx) {
    weigh_into_runs_backward(p, dx, own->passed_weights, own->passed, room->input, own->weights,
                             own->wide);
}

// ---- Norms

void normalize_streams(pass *p, int weight, matrix y, matrix x) {
    const int64_t width = p->model->shape.width;
    const matrix scales = weight_acquire(p, parameter_at(p, weight), 0).codes;
    for (int64_t at = 0; at < x.columns; at += width)
        OP(p, norm, p->model->shape.norm, matrix_columns(y, at, width),
           matrix_columns(x, at, width), matrix_columns(scales, at, width), NO_MATRIX);
    weight_release(p, parameter_at(p, weight), 0);
}

void normalize_streams_backward(pass *p, int weight, matrix gradient, matrix x) {
    const int64_t width = p->model->shape.width;
    parameter *all = parameter_at(p, weight);
    const matrix scales = weight_acquire(p, all, 0).codes, sums = vector_gradient_acquire(p, all);
    for (int64_t at = 0; at < x.columns; at += width)
        OP(p, norm_backward, p->model->shape.norm, matrix_columns(gradient, at, width),
           matrix_columns(x, at, width), matrix_columns(scales, at, width),
           sums.columns ? matrix_columns(sums, at, width) : NO_MATRIX, NO_MATRIX,
           p->space->norm_sums);
    vector_gradient_release(p, all, sums);
    weight_release(p, all, 0);
}
