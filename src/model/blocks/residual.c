// What every kind of block shares: the norms and the dropout around it, its sum with the stream,
// and the tile that keeps its activations.
#include "model/blocks/block.h"
#include "model/experts/experts.h"
#include "model/weights.h"

static matrix take_rows(arena *memory, dtype type, int64_t rows, int64_t columns) {
    return matrix_dense(take_elements(memory, type, rows * columns), type, rows, columns);
}

matrix room_saved(block_room *room, dtype type, int64_t columns) {
    return take_rows(room->keeps ? &room->saved : &room->scratch, type, room->tokens, columns);
}

matrix room_scratch(block_room *room, dtype type, int64_t columns) {
    return take_rows(&room->scratch, type, room->tokens, columns);
}

matrix room_kept(block_room *room, dtype type, int64_t columns) {
    return take_rows(room->training ? &room->saved : &room->scratch, type, room->tokens, columns);
}

matrix room_rows(block_room *room, dtype type, int64_t rows, int64_t columns) {
    return take_rows(&room->scratch, type, rows, columns);
}

double all_block_weights(const block *self, const model *owner) {
    double weights = 0;
    for (int i = self->first_parameter; i < self->end_parameter; i++) {
        const parameter_shape *shape = &owner->parameters[i].shape;
        weights += shape->vector || shape->experts ? 0 : (double)(shape->rows * shape->columns);
    }
    return weights;
}

void block_input(pass *p, const block *self, const block_room *room, matrix x) {
    normalize(p, self->input_norm, x, room->input);
}

static bool has(normalizer which) {
    return which.weight != NO_PARAMETER;
}

// The block's own memory, and the room that is left for its kind.
typedef struct {
    matrix branch, sum; // f32: what goes into the branch norm and the sum norm, if it has them
    block_room room;
} frame;

// Each arena starts empty, at the memory that it is to carve.
static frame carve(const model *owner, const block *self, int64_t tokens, bool training,
                   arena saved, arena scratch, arena host_scratch) {
    const int64_t width = owner->shape.width;
    frame result = {.room = {owner, tokens, owner->job.compute, training,
                             .keeps = training && owner->geometry.keeps != KEEP_BLOCK_INPUTS, saved,
                             scratch, host_scratch}};
    if (training)
        result.room.input = take_rows(&result.room.saved, DTYPE_F32, tokens, width);
    if (has(self->branch_norm))
        result.branch = room_saved(&result.room, DTYPE_F32, width);
    if (has(self->sum_norm))
        result.sum = room_saved(&result.room, DTYPE_F32, width);
    return result;
}

static block_sizes measure(const model *owner, const block *self, int64_t tokens, bool training) {
    const arena counter = {0};
    block_room room = carve(owner, self, tokens, training, counter, counter, counter).room;
    self->kind->carve(self, &room);
    return (block_sizes){room.saved.used_bytes, room.scratch.used_bytes,
                         room.host_scratch.used_bytes};
}

block_sizes block_measure(const model *owner, const block *self, bool training) {
    return measure(owner, self, owner->geometry.chunk_tokens, training);
}

// To the store, a block's activations are plain bytes, in rows of one page.
static frame frame_acquire(pass *p, int index, bool backward) {
    const block *self = p->model->shape.blocks[index];
    block_tensors *own = &p->space->blocks[index];
    arena saved = {0};
    if (p->training) {
        int64_t bytes = measure(p->model, self, p->chunk.tokens, true).saved_bytes;
        matrix tile =
            backward ? store_acquire(p->store, &own->activations, p->chunk_index, ACCESS_CONSUME)
                     : store_fill(p->store, &own->activations, p->chunk_index, 0,
                                  divide_up(bytes, PAGE_BYTES));
        saved = (arena){tile.data, bytes, 0};
    }
    frame result = carve(p->model, self, p->chunk.tokens, p->training, saved, p->space->scratch,
                         p->space->host_scratch);
    result.room.cache = &own->cache;
    return result;
}

static void frame_release(pass *p, int index) {
    if (p->training)
        store_release(p->store, &p->space->blocks[index].activations, p->chunk_index);
}

static dropout_form branch_dropout(const pass *p, const block *self) {
    return dropout_at(p, self->dropout, self->last_weight, DROP_OUTPUT);
}

// Fills in all that is saved. If `wanted`, returns what the block adds to the stream.
static matrix compute_branch(pass *p, const block *self, const frame *own, bool wanted) {
    const int64_t width = p->model->shape.width;
    matrix x = per_token(p, p->space->operand, p->compute, width);
    matrix branch = wanted ? per_token(p, p->space->branch, DTYPE_F32, width) : NO_MATRIX;
    block_input(p, self, &own->room, x);
    self->kind->forward(p, self, own->room, has(self->branch_norm) ? own->branch : branch, x);
    if (!wanted)
        return NO_MATRIX;
    if (has(self->branch_norm))
        normalize(p, self->branch_norm, branch, own->branch);
    if (self->branch_scale != 1)
        OP(p, scale, branch, branch, self->branch_scale);
    drop(p, branch_dropout(p, self), branch);
    if (has(self->sum_norm))
        OP(p, add, own->sum, own->room.input, branch);
    return branch;
}

// This and the next serve the gradient too.
static void join(pass *p, const block *self, matrix stream, matrix branch) {
    if (self->skipless)
        OP(p, convert, stream, branch);
    else
        OP(p, add, stream, stream, branch);
}

static void scale_sum(pass *p, const block *self, matrix stream) {
    parameter *factor = parameter_at(p, self->sum_scale);
    if (!factor)
        return;
    OP(p, scale_runs, stream, stream, weight_acquire(p, factor, 0).codes);
    weight_release(p, factor, 0);
}

// A block changes the stream only a little, so the one after it can guess its experts beforehand.
// Without a skip, the stream tells nothing of what comes next.
static void expect_next(pass *p, int index, matrix stream) {
    const block *const *blocks = (const block *const *)p->model->shape.blocks + index;
    if (index + 1 == p->model->shape.block_count || !blocks[1]->kind->expect ||
        blocks[0]->skipless || !experts_are_awaited(p))
        return;
    pass first = *p;
    first.chunk.tokens = 1;
    block_room room = frame_acquire(&first, index + 1, false).room;
    room.input = matrix_rows(stream, 0, 1);
    const matrix x = per_token(&first, p->space->operand, p->compute, p->model->shape.width);
    block_input(&first, blocks[1], &room, x);
    blocks[1]->kind->expect(&first, blocks[1], room, x,
                            blocks[0]->kind->token_weights(blocks[0], p->model));
}

void block_forward(pass *p, int index) {
    const block *self = p->model->shape.blocks[index];
    const matrix whole = stream_acquire(p, ACCESS_UPDATE);
    matrix stream = matrix_columns(whole, 0, p->model->shape.width);
    expect_next(p, index, stream);
    frame own = frame_acquire(p, index, false);
    own.room.passed = passed_columns(p, whole);
    if (p->training)
        OP(p, convert, own.room.input, stream);
    else
        own.room.input = stream;
    matrix branch = compute_branch(p, self, &own, true);
    if (has(self->sum_norm))
        normalize(p, self->sum_norm, stream, own.sum);
    else
        join(p, self, stream, branch);
    scale_sum(p, self, stream);
    frame_release(p, index);
    stream_release(p);
}

// From the gradient of the sum to that of the kind's output, in the compute type.
static matrix branch_backward(pass *p, const block *self, const frame *own, matrix gradient) {
    if (has(self->branch_norm) || self->branch_scale != 1 ||
        branch_dropout(p, self).probability > 0) {
        matrix copy = per_token(p, p->space->branch, DTYPE_F32, gradient.columns);
        OP(p, scale, copy, gradient, self->branch_scale);
        drop(p, branch_dropout(p, self), copy);
        normalize_backward(p, self->branch_norm, copy, own->branch);
        gradient = copy;
    }
    matrix dy = per_token(p, p->space->operand, p->compute, gradient.columns);
    OP(p, convert, dy, gradient);
    return dy;
}

void block_backward(pass *p, int index) {
    const block *self = p->model->shape.blocks[index];
    const matrix whole = stream_acquire(p, ACCESS_UPDATE);
    matrix gradient = matrix_columns(whole, 0, p->model->shape.width);
    frame own = frame_acquire(p, index, true);
    own.room.passed = passed_columns(p, whole);
    own.room.again = true;
    if (!own.room.keeps)
        compute_branch(p, self, &own, has(self->branch_norm) || has(self->sum_norm));
    scale_sum(p, self, gradient);
    normalize_backward(p, self->sum_norm, gradient, own.sum);
    matrix dx = per_token(p, p->space->branch, DTYPE_F32, gradient.columns);
    self->kind->backward(p, self, own.room, dx, branch_backward(p, self, &own, gradient));
    normalize_backward(p, self->input_norm, dx, own.room.input);
    join(p, self, gradient, dx);
    frame_release(p, index);
    stream_release(p);
}
