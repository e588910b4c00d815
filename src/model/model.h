// A model's parameters, and the passes over them. Nothing here knows where a tile lives, or whether
// other processes take part. sizing/sizing.h gives a model the memory to run in.
#pragma once

#include "model/architecture.h"
#include "plan/workload.h"
#include "store/store.h"

enum {
    PAGE_TOKENS = ATTENTION_BLOCK, // of the KV cache
    DRAFT_LIMIT = 7,               // draft tokens after a row
    SNAPSHOTS = 4,                 // recurrent states that are kept for prompts which start alike
};

#define DISK_SLOWDOWN 6.0 // roughly, against reading weights from RAM

typedef struct parameter {
    parameter_shape shape;
    bool trainable;
    bool is_factor;              // of a LoRA adapter
    struct parameter *down, *up; // its LoRA factors A and B, or NULL
    float lora_scale;            // of their product

    tensor source;    // in the user's files. It gives the value until the parameter has its own
    tensor quantized; // if it has rows: the source as [outputs, inputs], in whole panels

    bool has_value, has_moments; // until it has moments, they are zero
    tensor weight, low_half;     // its own value: the two parts of a `master`
    tensor moments[2];

    // Of the current placement.
    bool is_quantized; // products use `quantized`; looking rows up still uses the source
    bool is_decoded;   // it is trained, so its coded source becomes a value of its own at once
    bool is_chosen;    // a bank whose tiles are read as tokens need them, and not on a schedule
    tensor gradient;
    // The f32 sums of a gradient while there are more chunks to come. Blocks of one shape share
    // them. NULL if there is only one chunk, or the gradient can hold them itself.
    tensor *accumulator, own_accumulator;
    int64_t updated_tiles[TURNS]; // by the pending update
} parameter;

// Its factors are banks too. B is a transposed one, so that each has `rank` rows for an expert.
static inline bool is_adapted_bank(const parameter *self) {
    return self->shape.experts && self->down;
}

// Of a bank, these three are one expert's.
static inline int64_t parameter_rows(const parameter *self) {
    return self->shape.rows / max64(self->shape.experts, 1);
}

static inline int64_t parameter_outputs(const parameter *self) {
    return self->shape.transposed ? self->shape.columns : parameter_rows(self);
}

static inline int64_t parameter_inputs(const parameter *self) {
    return self->shape.transposed ? parameter_rows(self) : self->shape.columns;
}

// Those of one section, which its quantized copy pads to whole panels.
static inline int64_t parameter_section_outputs(const parameter *self) {
    return parameter_outputs(self) / max64(self->shape.expert_sections, 1);
}

typedef struct {
    architecture shape;
    store *store;
    backend *device;
    parameter *parameters; // the architecture's, in its order, then LoRA factors
    int parameter_count;
    float lora_scale, lora_dropout; // that scale is the usual one, and a weight has its own

    // An update waits here until each tile is next used. [1] is for parameters that decay.
    bool update_pending;
    adam_step update[2];
    int64_t revision; // rises with every change to the weights

    // How trained state is kept, for sizing/ and exchange/. Set before any parameter has some.
    struct comm *comm; // NULL for a process on its own
    bool shards_state, split_masters, packs_moments;
    dtype split_type; // of a split master's weight

    workload job;
    geometry geometry;
    struct workspace *workspace; // NULL unless placed
} model;

// Takes over the architecture. The caller then gives each parameter its source.
bool model_open(model *self, architecture *shape, store *tiles, backend *device, osp_error *error);
// It must not be placed.
void model_close(model *self);
// Whether a parameter is the weight of a projection, and so can be adapted.
bool model_is_projection(const model *self, int index);
// Whether it is a router's weight or a bank, which PEFT adapts through target_parameters.
bool model_is_routed(const model *self, int index);
// Whether it is one of the blocks' weights that may be quantized.
bool model_is_block_weight(const model *self, int index);
// The largest of the blocks' weights. Its type and its layout are taken for the model's.
const parameter *model_main_weight(const model *self);
// Adds the factors of either kind of weight, with no source and no name.
void model_adapt(model *self, parameter *weight, int rank, float scale);
// Makes later placements multiply by quantized copies of the blocks' weights and of the head's,
// where those are smaller than the sources. The caller gives the copies their file.
bool model_quantize(model *self, dtype blocks, dtype head, osp_error *error);

// ---- Passes, over a model that is placed ----

// Where a row's state is, among those of each recurrent block. A state cannot be cut back, so it
// takes in only the tokens that are certain, and keeps what it needs to catch up with the others.
typedef struct {
    int32_t index;
    int32_t source;                      // what it starts from in this pass: itself, or a snapshot
    int32_t position;                    // how many tokens that has taken in
    int32_t snapshot, snapshot_position; // where and when to leave a copy; at position 0, none
} recurrence;

// Consecutive tokens of one row.
typedef struct {
    const int32_t *ids; // the row's earlier ones lie before them
    int32_t count;
    int32_t position; // of the first
    int32_t length;   // of the whole row so far, on which some rotary frequencies depend. Any token
                      // past it is padding
    // For a loss: the id that should follow each token, or a negative number. The count is even,
    // so that pairs of tokens are summed alike in any chunk, and there is at least one target.
    const int32_t *targets;
    float *logprobs; // unless NULL, gets that of each target
    uint64_t random_key;
    // For generation: the row's KV pages, and how many of the last tokens need logits.
    const int32_t *pages;
    int32_t wanted;
    recurrence recurrence;
} sequence;

int64_t model_kv_pages(const model *self);
// One for each row of a batch, and then the snapshots; 0 if no block is recurrent.
int64_t model_recurrent_states(const model *self);
// The slowest tier that has any block's part of a KV page, or of a recurrent state.
tier model_cache_tier(const model *self, state_kind kind, int64_t index);
// How many tokens of a pass can have logits.
int64_t model_logit_rows(const model *self);

// One chunk of tokens, whose keys and values join the cache.
bool model_extend(model *self, const sequence *rows, int64_t count, const osp_observer *observer,
                  osp_error *error);
// The logits of the `index`th wanted token of the latest model_extend, in host memory.
const float *model_logits(const model *self, int64_t index);

typedef struct {
    double loss;
    double correct; // targets than which no token was likelier
} target_sums;

// Adds every target in one chunk to *sums.
bool model_score(model *self, const sequence *rows, int64_t count, target_sums *sums,
                 const osp_observer *observer, osp_error *error);

// This process's part of a step's sums.
typedef struct {
    double loss;    // over the targets
    double squares; // of the gradients; rounding can leave a sum near zero just below it
    double balance; // the routers' balancing loss, with its coefficient
    double correct; // as in target_sums
} gradient_totals;

// Applies the pending update on its way. With the totals of all processes, it leaves the gradient
// of scale * (loss / targets + balance).
bool model_differentiate(model *self, const sequence *rows, int64_t count, double scale,
                         double targets, gradient_totals *totals, osp_error *error);
// Sets an update by the latest gradients pending.
void model_update(model *self, adam_step plain, adam_step decayed);
// Applies it now.
bool model_flush(model *self, osp_error *error);
