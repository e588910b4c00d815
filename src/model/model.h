// A model's parameters, and the passes over them. Nothing here knows where a tile lives.
#pragma once

#include "model/architecture.h"
#include "store/store.h"

enum {
    PAGE_TOKENS = ATTENTION_BLOCK, // of the KV cache
    LARGEST_CHUNK = 8192,          // tokens, unless a row is longer: more gains nothing
    LARGEST_PROMPT_CHUNK = 2048,
};

// A stage is called to rehearse it and to run it; with ranks, first also to survey it. What stages
// keep track of is kept for each turn.
typedef enum { TURN_RUN, TURN_REHEARSAL, TURN_SURVEY, TURNS } turn;

typedef struct {
    const struct parameter *of;
    int64_t tiles;
} copy_contents;

// Whole tiles of a weight that ranks share.
typedef struct {
    tensor tiles;
    copy_contents holds[TURNS];
} gathered_copy;

typedef struct parameter {
    parameter_shape shape;
    bool trainable;
    bool is_factor;                  // of a LoRA adapter
    struct parameter *down, *up;     // its LoRA factors A and B, or NULL
    bool transposed;                 // stored as [inputs, outputs]
    tensor source;                   // in the user's file, until the parameter has its own value
    bool has_value, has_moments;     // until then the value is the source's, and the moments zero
    tensor weight, rest, moments[2]; // `weight` and `rest` make a master
    tensor quantized; // if it has rows: the source as [outputs, inputs], in whole panels

    // Of the current placement.
    bool is_quantized; // products use `quantized`; looking rows up still uses the source
    tensor gradient, own_accumulator, *accumulator;
    gathered_copy own_copy, *copy;
    int64_t updated_tiles[TURNS]; // by the pending update
} parameter;

static inline int64_t parameter_outputs(const parameter *self) {
    return self->transposed ? self->shape.columns : self->shape.rows;
}

typedef enum { JOB_GENERATE, JOB_EVALUATE, JOB_TRAIN, JOB_ACCESS } job_kind;

// Bounds on one rank's part of a job. A placement serves any work within them.
typedef struct {
    job_kind kind;
    dtype compute;
    int64_t rows, tokens; // training: of one step; otherwise in all, and before any are generated
    int64_t longest;      // tokens in a row, generated ones included
    int64_t most_batch;   // generation: prompts in flight; 0 leaves it to the plan
    int64_t guesses;      // generation: most guessed tokens that follow a row in a pass
    bool evaluates;       // training: rows are also scored between steps
    int zero_stage;       // with other ranks; where the plan picks, the highest that it may
    bool picks_stage;
    bool recompute, optimizer_on_disk, parameters_on_disk;
    bool optimizer_off_gpu, parameters_off_gpu, unpinned;

    // These only guide the choice of a geometry.
    int64_t steps;        // of training; or tokens generated for each row
    int64_t usual_tokens; // of a training step; or of the prompts, where `tokens` leaves room

    // RAM that the caller holds meanwhile.
    int64_t other_bytes, other_bytes_per_prompt;
    int64_t reading_bytes; // of the former, for reading the rows of later jobs
} workload;

typedef struct {
    architecture shape;
    store *store;
    backend *device;
    comm *comm;            // NULL without other ranks
    parameter *parameters; // the architecture's, in its order, then LoRA factors
    int parameter_count;
    float lora_scale, lora_dropout;
    bool split_masters, shards_state; // set before any parameter gets a value of its own
    bool packs_moments;               // and this before any gets moments
    dtype split_type; // of a split master's weight; f16 is no half of an fp32, so its rest is whole

    // An update waits here until each tile is next used. [1] is for parameters that decay.
    bool update_pending;
    adam_step update[2];

    workload job;
    geometry geometry;
    struct workspace *workspace; // NULL unless placed
} model;

// Takes over the architecture. The caller then gives each parameter its source.
bool model_open(model *self, architecture *shape, store *tiles, backend *device, osp_error *error);
void model_close(model *self);
// Whether a parameter is the weight of a projection, and so can be adapted.
bool model_is_projection(const model *self, int index);
// Adds the factors of a projection's weight, with no source and no name.
void model_adapt(model *self, parameter *weight, int rank);
// Makes later placements multiply by quantized copies of the blocks' weights and of the head's. The
// copies have no file yet: see engine/quantize.h.
bool model_quantize(model *self, dtype blocks, dtype head, osp_error *error);
// Lets later placements hold a value of the parameter's own, and perhaps its moments.
void model_make_room(model *self, parameter *target, bool moments);
// Whether a value of the parameter's own is kept in two halves.
bool model_splits_master(const model *self, const parameter *which);
// Whether the ranks divide that value, its moments and its gradient.
bool model_shards(const model *self, const parameter *which);
// 1 where both moments are packed into the first tensor, and otherwise 2.
int model_moment_tensors(const model *self, const parameter *which);
// Drops the moments. The model must not be placed.
void model_forget_moments(model *self);

// ---- Planning and placing: demand.c, layout.c ----

// Both need a model that is not placed. `chosen` comes with its budget, and may not fit.
bool model_plan(model *self, const workload *job, plan *chosen, osp_error *error);
bool model_place(model *self, const workload *job, const plan *chosen, osp_error *error);
// Applies the pending update, saves what has to last, and gives the memory back.
bool model_unplace(model *self, osp_error *error);
// Whether every rank has to take part in every pass, if need be with no rows.
bool model_is_in_step(const model *self);
int64_t model_kv_pages(const model *self);
// How many tokens of a pass can have logits.
int64_t model_logit_rows(const model *self);
// What a forward pass multiplies a token by, and the nominal time that takes.
double model_token_weights(const model *self);
double model_token_seconds(const model *self);

// ---- Passes: passes.c ----

// Consecutive tokens of one row.
typedef struct {
    const int32_t *ids;
    int32_t count;
    int32_t position; // of the first
    int32_t length;   // of the whole row so far, on which some rotary frequencies depend
    // For a loss: the id that should follow each token, or a negative number. The count is even,
    // so that pairs of tokens are summed alike in any chunk, and there is at least one target.
    const int32_t *targets;
    uint64_t random_key;
    // For generation: the row's KV pages, and how many of the last tokens need logits.
    const int32_t *pages;
    int32_t wanted;
} sequence;

// One chunk of tokens, whose keys and values join the cache.
bool model_extend(model *self, const sequence *rows, int64_t count, const osp_observer *observer,
                  osp_error *error);
// The logits of the `index`th wanted token of the latest model_extend.
void model_logits(model *self, int64_t index, float *host_logits);

// Adds the loss of every target in one chunk to *loss.
bool model_score(model *self, const sequence *rows, int64_t count, double *loss,
                 const osp_observer *observer, osp_error *error);

// Over all ranks.
typedef struct {
    double loss;    // summed over the targets
    double squares; // of all gradients
} gradient_totals;

// Applies the pending update on its way, and leaves the gradient of loss_scale * totals.loss.
bool model_differentiate(model *self, const sequence *rows, int64_t count, float loss_scale,
                         gradient_totals *totals, osp_error *error);
// Sets an update by the latest gradients pending.
void model_update(model *self, adam_step plain, adam_step decayed);
bool model_flush(model *self, osp_error *error);

// ---- Reading and replacing state: access.c ----

typedef enum { PART_VALUE, PART_FIRST_MOMENT, PART_SECOND_MOMENT } parameter_part;

// Takes or fills some dense rows in host memory.
typedef bool row_handler(void *context, int64_t first_row, matrix host_rows, osp_error *error);

typedef struct {
    parameter *target;
    parameter_part part;
    dtype type; // of the rows that the handler sees
    int64_t first_row, rows;
    row_handler *handle;
    void *context;
} row_transfer;

// Both need a placement for training or for access, and flush first. Moments are written whole.
// All ranks make the call, and only rank 0's handler hears of it.
bool model_read(model *self, const row_transfer *request, osp_error *error);
bool model_read_on_all_ranks(model *self, const row_transfer *request, osp_error *error);
bool model_write(model *self, const row_transfer *request, osp_error *error);
