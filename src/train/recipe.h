// Everything that decides a training result, besides the model and the data. Plain data.
#pragma once

#include "backend/adam.h"
#include "base/json.h"
#include "train/loss_scale.h"
#include "train/schedule.h"

typedef struct {
    int64_t rank; // 0: every weight is trained
    double alpha, dropout;
    char target_modules[512]; // names with a comma between; "" for all linear layers but the head
    char target_parameters[512]; // likewise, of experts and routers; "" for none
} lora_settings;

typedef struct {
    dtype compute_type;
    dtype frozen_type;                            // only if dtype_is_quantized
    int64_t micro_batch_rows, accumulation_steps; // only their product changes a result
    int64_t step_rows; // that product, times the ranks that the run began on
    int64_t max_steps; // 0: by epochs
    double epochs;
    int64_t total_steps;  // set by recipe_settle; 0 if unknown
    double max_grad_norm; // 0: no clipping
    adam_settings adam;
    schedule schedule;
    schedule unsettled; // the same before recipe_settle, which fits any length
    loss_scale_settings loss_scale;
    lora_settings lora;
    bool shuffle, packing;
    int64_t seed;
    int64_t max_length; // 0 until the engine puts the model's default here
} recipe;

static inline int64_t recipe_rank_rows(const recipe *self) {
    return self->micro_batch_rows * self->accumulation_steps;
}

// For resuming on another number of ranks: keeps the earlier run's rows per step, if its batch
// flags were the same. Returns whether that changed the recipe.
bool recipe_keep_batch(recipe *self, int64_t rank_rows, int64_t step_rows);
// Once, before the first step: fixes the run's length and the schedule. `rows` is the number in an
// epoch, or 0 where the caller brings each batch.
bool recipe_settle(recipe *self, int64_t rows, osp_error *error);

// What multiplies gradients whose norm, with the loss scale taken out, is `norm`.
double recipe_clip_factor(const recipe *self, double norm);
// The constants of applied update number `update` (from 1), for a matrix or for a vector.
adam_step recipe_adam_step(const recipe *self, int64_t update, double gradient_scale, bool vector);

// One flat object, which the caller owns; NULL if out of memory.
json_object *recipe_to_json(const recipe *self);
// The recipe that the same flags would give for a run as long as the `saved` one.
recipe recipe_at_saved_length(const recipe *self, json_object *saved);
// Fails, naming each setting with both values, unless `saved` describes the same recipe.
bool recipe_check_unchanged(const recipe *self, json_object *saved, osp_error *error);
