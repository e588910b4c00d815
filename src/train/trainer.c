#include "train/trainer.h"

#include "base/random.h"

#include <math.h>

enum { RANDOM_FOR_DROPOUT, RANDOM_FOR_FACTORS };

trainer trainer_begin(const recipe *how) {
    return (trainer){.recipe = *how, .scale = loss_scale_begin(&how->loss_scale)};
}

static uint64_t random_key(const trainer *self, int purpose, int64_t index) {
    return random_derive(random_derive((uint64_t)self->recipe.seed, (uint64_t)purpose),
                         (uint64_t)index);
}

typedef struct {
    uint64_t key;
    double bound;
} uniform_values;

static bool fill_uniform(void *context, int64_t first_row, matrix rows, osp_error *error) {
    const uniform_values *values = context;
    (void)error;
    for (int64_t i = 0; i < rows.rows * rows.columns; i++) {
        uint64_t key = random_derive(values->key, (uint64_t)(first_row * rows.columns + i));
        ((float *)rows.data)[i] =
            values->bound > 0 ? (float)(values->bound * (2 * random_uniform(key) - 1)) : 0;
    }
    return true;
}

static bool initialize(model *trained, parameter *factor, uniform_values values, osp_error *error) {
    row_transfer all = {factor,       PART_VALUE, DTYPE_F32, 0, factor->shape.rows,
                        fill_uniform, &values};
    return factor->has_value || factor->source.rows || model_write(trained, &all, error);
}

bool trainer_initialize_factors(const trainer *self, model *trained, osp_error *error) {
    for (int i = 0; i < trained->shape.parameter_count; i++) {
        parameter *weight = &trained->parameters[i];
        if (!weight->down)
            continue;
        uniform_values down = {random_key(self, RANDOM_FOR_FACTORS, i),
                               1 / sqrt((double)weight->down->shape.columns)};
        if (!initialize(trained, weight->down, down, error) ||
            !initialize(trained, weight->up, (uniform_values){0}, error))
            return false;
    }
    return true;
}

static bool judge_divergence(trainer *self, bool skipped, osp_error *error) {
    return loss_scale_judge(&self->scale, &self->recipe.loss_scale, skipped,
                            &self->skipped_in_a_row, error) ||
           FAIL_WITHIN(error, "step %lld", (long long)self->steps);
}

static int64_t state_bytes_moved(const model *trained) {
    int64_t bytes = 0;
    for (state_kind kind = 0; kind < STATE_KINDS; kind++)
        bytes += state_kinds[kind].model_state ? store_moved_bytes(trained->store, kind) : 0;
    return bytes;
}

bool trainer_step(trainer *self, model *trained, batch *rows, osp_step *step, osp_error *error) {
    const recipe *how = &self->recipe;
    for (int64_t i = 0; i < rows->count; i++)
        rows->rows[i].random_key = random_derive(random_key(self, RANDOM_FOR_DROPOUT, self->steps),
                                                 rows->rows[i].random_key);
    double counts[] = {(double)rows->target_count, (double)rows->tokens};
    if (!comm_sum(trained->comm, "starting a step", counts, COUNT_OF(counts), error))
        return false;
    self->step_tokens = (int64_t)counts[1];

    double targets = counts[0], scale = self->scale.scale;
    int64_t moved_before = state_bytes_moved(trained), sent_before = comm_sent_bytes(trained->comm);
    gradient_totals totals;
    if (!model_differentiate(trained, rows->rows, rows->count, scale, targets, &totals, error))
        return false;
    double sums[] = {totals.loss, totals.squares, totals.balance, totals.correct};
    if (!comm_sum(trained->comm, "adding up a step", sums, COUNT_OF(sums), error))
        return false;
    // A NaN stays one.
    totals = (gradient_totals){sums[0], sums[1] < 0 ? 0 : sums[1], sums[2], sums[3]};
    self->step_accuracy = totals.correct / targets;
    self->step_state_bytes = state_bytes_moved(trained) - moved_before;
    self->step_sent_bytes = comm_sent_bytes(trained->comm) - sent_before;
    double norm = sqrt(totals.squares) / scale;
    *step = (osp_step){.step = ++self->steps,
                       .loss = totals.loss / targets + totals.balance,
                       .grad_norm = norm,
                       .learning_rate = schedule_rate(&how->schedule, self->updates + 1),
                       .tokens = (int64_t)targets,
                       .skipped = !isfinite(norm)};
    if (!step->skipped) {
        double gradient_scale = recipe_clip_factor(how, norm) / scale;
        self->updates++;
        model_update(trained, recipe_adam_step(how, self->updates, gradient_scale, true),
                     recipe_adam_step(how, self->updates, gradient_scale, false));
    }
    return judge_divergence(self, step->skipped, error);
}

osp_logged_step trainer_describe_step(const trainer *self, const osp_step *step, double epoch) {
    return (osp_logged_step){*step, self->step_accuracy, epoch,
                             (double)self->step_tokens / step->seconds};
}
