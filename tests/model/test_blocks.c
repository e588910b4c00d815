// A kind of block that the product has never heard of, among layers of differing sizes.
#include "bare_model.h"
#include "base/random.h"
#include "exchange/access.h"

#include <math.h>
#include <stdlib.h>

// ---- f(x) = second(first(x))

typedef struct {
    block base;
    projection first, second;
    int inner_width;
} bottleneck;

static void declare(block *base, builder *parts, const void *design) {
    bottleneck *self = (bottleneck *)base;
    self->inner_width = *(const int *)design;
    self->first = add_projection(parts, "first", BARE_WIDTH, self->inner_width, true);
    self->second = add_projection(parts, "second", self->inner_width, BARE_WIDTH, false);
}

typedef struct {
    matrix inner, d_inner;
} buffers;

static buffers take_buffers(const bottleneck *self, block_room *room) {
    matrix inner = room_saved(room, DTYPE_F32, self->inner_width);
    return (buffers){inner, room_scratch(room, DTYPE_F32, self->inner_width)};
}

static void carve(const block *base, block_room *room) {
    take_buffers((const bottleneck *)base, room);
}

static void forward(pass *p, const block *base, block_room room, matrix y, matrix x) {
    const bottleneck *self = (const bottleneck *)base;
    buffers own = take_buffers(self, &room);
    project(p, self->first, own.inner, x);
    if (y.columns)
        project(p, self->second, y, own.inner);
}

static void backward(pass *p, const block *base, block_room room, matrix dx, matrix dy) {
    const bottleneck *self = (const bottleneck *)base;
    buffers own = take_buffers(self, &room);
    project_backward(p, self->second, own.d_inner, false, dy, own.inner);
    block_input(p, base, &room, dy);
    project_backward(p, self->first, dx, false, own.d_inner, dy);
}

static const block_kind bottleneck_kind = {.bytes = sizeof(bottleneck),
                                           .declare = declare,
                                           .carve = carve,
                                           .token_weights = all_block_weights,
                                           .forward = forward,
                                           .backward = backward};

static void add_odd_blocks(builder *parts) {
    add_block(parts, &bottleneck_kind, &(int){21}, (residual_names){.branch_norm = "norm"}, 0);
    bare_add_attention(parts, 4, 2, 16);
    bare_add_mlp(parts, 700);
    bare_add_mlp(parts, 40);
    bare_add_attention(parts, 3, 3, 50);
    add_block(parts, &bottleneck_kind, &(int){300}, (residual_names){.input_norm = "norm"}, 0);
    bare_add_attention(parts, 4, 2, 16);
}

// ---- Its tests

enum { ROWS = 3, LENGTH = 90 };
#define AMPLE (256 * MIB)

static const workload training = {JOB_TRAIN,    DTYPE_F32, ROWS,
                                  ROWS *LENGTH, LENGTH,    .usual_tokens = ROWS * LENGTH};

static const sequence *some_rows(void) {
    static int32_t ids[ROWS * LENGTH + 1];
    static sequence rows[ROWS];
    for (int i = 0; i < COUNT_OF(ids); i++)
        ids[i] = (int32_t)(random_derive(1, (uint64_t)i) % BARE_VOCABULARY);
    for (int64_t i = 0; i < ROWS; i++)
        rows[i] = (sequence){ids + i * LENGTH, LENGTH, .targets = ids + i * LENGTH + 1};
    return rows;
}

static gradient_totals differentiate(bare_model *self) {
    gradient_totals totals;
    OK(model_differentiate(&self->model, some_rows(), ROWS, 1, 1, &totals, &error));
    return totals;
}

static geometry place_for_training(bare_model *self, int64_t budget_bytes) {
    for (int i = 0; i < self->model.parameter_count; i++)
        self->model.parameters[i].trainable = true;
    return bare_place(self, training, budget_bytes);
}

static bool copy_out(void *context, int64_t first_row, matrix rows, osp_error *error) {
    (void)error;
    memcpy((float *)context + first_row * rows.columns, rows.data,
           (size_t)(rows.rows * rows.stride_bytes));
    return true;
}

static bool copy_in(void *context, int64_t first_row, matrix rows, osp_error *error) {
    (void)error;
    memcpy(rows.data, (float *)context + first_row * rows.columns,
           (size_t)(rows.rows * rows.stride_bytes));
    return true;
}

typedef struct {
    store *store;
    tensor *gradient;
    float *to;
} gradient_reading;

static void read_gradient(void *context, int64_t stage) {
    const gradient_reading *job = context;
    matrix tile = store_acquire(job->store, job->gradient, stage, ACCESS_READ);
    for (int64_t row = 0; row < tile.rows && store_turn(job->store) == TURN_RUN; row++)
        memcpy(job->to + (stage * job->gradient->tile_rows + row) * tile.columns,
               matrix_row(tile, row), (size_t)tile.columns * sizeof(float));
    store_release(job->store, job->gradient, stage);
}

// Two rows, and short ones, since each parameter takes two passes.
static double short_loss(bare_model *self) {
    sequence rows[] = {some_rows()[0], some_rows()[1]};
    rows[0].count = 66;
    rows[1].count = 4;
    gradient_totals totals;
    OK(model_differentiate(&self->model, rows, COUNT_OF(rows), 1, 1, &totals, &error));
    return totals.loss;
}

// Sets the parameter to value + length * direction.
static void move(bare_model *self, parameter *each, const float *value, const float *direction,
                 float length) {
    int64_t count = each->shape.rows * each->shape.columns;
    float *moved = malloc((size_t)count * sizeof *moved);
    for (int64_t i = 0; i < count; i++)
        moved[i] = value[i] + length * direction[i];
    OK(model_write(
        &self->model,
        &(row_transfer){each, PART_VALUE, DTYPE_F32, 0, each->shape.rows, copy_in, moved}, &error));
    free(moved);
}

static void assert_is_slope(bare_model *self, parameter *each, const float *gradient) {
    int64_t count = each->shape.rows * each->shape.columns;
    float *value = calloc((size_t)count, sizeof *value);
    OK(model_read(
        &self->model,
        &(row_transfer){each, PART_VALUE, DTYPE_F32, 0, each->shape.rows, copy_out, value},
        &error));
    double squares = 0;
    for (int64_t i = 0; i < count; i++)
        squares += (double)gradient[i] * gradient[i];
    // A gentle slope takes a longer step, so that the rise stands clear of rounding.
    float length = (float)((squares < 1 ? 0.1 : 0.01) / sqrt(squares));
    move(self, each, value, gradient, length);
    double rise = short_loss(self);
    move(self, each, value, gradient, -length);
    rise -= short_loss(self);
    assert_true(fabs(rise / (2 * length * squares) - 1) < 0.01);
    move(self, each, value, gradient, 0);
    free(value);
}

static void each_gradient_is_the_slope_of_the_loss(void **state) {
    bare_model self;
    bare_open(&self, *state, add_odd_blocks, DTYPE_F32);
    place_for_training(&self, AMPLE);
    const int count = self.model.parameter_count;
    float **gradients = calloc((size_t)count, sizeof *gradients);
    short_loss(&self);
    for (int i = 0; i < count; i++) {
        parameter *each = &self.model.parameters[i];
        gradients[i] = calloc((size_t)(each->shape.rows * each->shape.columns), sizeof(float));
        gradient_reading job = {self.store, &each->gradient, gradients[i]};
        OK(store_run(self.store, tensor_tiles(&each->gradient), read_gradient, &job, NULL, &error));
    }
    for (int i = 0; i < count; i++) {
        assert_is_slope(&self, &self.model.parameters[i], gradients[i]);
        free(gradients[i]);
    }
    free(gradients);
    bare_close(&self);
}

static void the_budget_changes_no_bit_of_training(void **state) {
    bare_model ample, tight;
    bare_open(&ample, *state, add_odd_blocks, DTYPE_F32);
    bare_open(&tight, *state, add_odd_blocks, DTYPE_F32);
    assert_int_equal(place_for_training(&ample, AMPLE).keeps, KEEP_LOGITS_TOO);
    assert_int_equal(place_for_training(&tight, 0).chunk_tokens, LENGTH);
    gradient_totals expected = differentiate(&ample), got = differentiate(&tight);
    assert_memory_equal(&got, &expected, sizeof got);
    bare_close(&ample);
    bare_close(&tight);
}

// Of the first row's last token, fed `step` tokens at a time.
static void last_logits(const char *folder, dtype type, int64_t budget_bytes, int32_t step,
                        float *logits) {
    bare_model self;
    bare_open(&self, folder, add_odd_blocks, type);
    bare_place(&self, (workload){JOB_GENERATE, DTYPE_F32, 1, LENGTH, LENGTH, .steps = 1},
               budget_bytes);
    for (int32_t at = 0; at < LENGTH; at += step) {
        sequence next = {some_rows()->ids + at, step, at, .pages = (int32_t[]){1, 0}, .wanted = 1};
        OK(model_extend(&self.model, &next, 1, NULL, &error));
    }
    memcpy(logits, model_logits(&self.model, 0),
           (size_t)self.model.shape.vocabulary * sizeof *logits);
    bare_close(&self);
}

static void each_block_has_a_cache_of_its_own_size(void **state) {
    float whole[BARE_VOCABULARY], in_steps[BARE_VOCABULARY];
    last_logits(*state, DTYPE_F32, AMPLE, LENGTH, whole);
    last_logits(*state, DTYPE_F32, 0, 9, in_steps);
    assert_memory_equal(in_steps, whole, sizeof whole);
}

static void weights_with_scales_give_what_their_values_do(void **state) {
    float plain[BARE_VOCABULARY], ample[BARE_VOCABULARY], tight[BARE_VOCABULARY];
    last_logits(*state, DTYPE_F32, AMPLE, LENGTH, plain);
    last_logits(*state, DTYPE_FP8, AMPLE, LENGTH, ample);
    last_logits(*state, DTYPE_FP8, 0, 9, tight);
    assert_memory_equal(ample, plain, sizeof plain);
    assert_memory_equal(tight, plain, sizeof plain);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(each_gradient_is_the_slope_of_the_loss),
        scratch_test(the_budget_changes_no_bit_of_training),
        scratch_test(each_block_has_a_cache_of_its_own_size),
        scratch_test(weights_with_scales_give_what_their_values_do),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
