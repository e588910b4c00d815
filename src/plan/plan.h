// From a budget to a placement. A pure function: it sees sizes, and no model, file or clock.
//
// A job can be cut up in several ways, its geometries. Each has a demand for memory; the plan
// spends the budget on each in turn, and keeps the one that a nominal machine finishes soonest,
// with a price on what it writes.
#pragma once

#include "base/buffer.h"
#include "base/sizes.h"
#include "plan/state.h"

// A modest NVMe drive. Only its ratio to the compute time matters, and that only to speed.
#define DISK_BYTES_PER_SECOND 2e9

// What a training step keeps for its backward pass. The rest is computed again, to the same bits.
typedef enum {
    KEEP_ACTIVATIONS, // all that each block needs
    KEEP_LOGITS_TOO,
    KEEP_BLOCK_INPUTS, // gradient checkpointing
} keeping;

typedef struct {
    int64_t tile_elements; // most in one tile of a parameter
    int64_t chunk_tokens;  // most that go through a block at once
    int64_t batch;         // most prompts in flight
    int64_t draft_tokens;  // most in a pass
    int zero_stage;        // 0 without ranks; from 1 they share the optimizer, and at 3 the weights
    keeping keeps;
    bool stays_on_gpu; // its tiles are too large to stream, so it serves only if none has to
} geometry;

// How often a byte that is not resident crosses to or from the disk in one pass.
typedef struct {
    double reads, writes;
} traffic;

typedef struct {
    int64_t bytes;       // that could be resident
    int64_t idle_bytes;  // of those, that a pass seldom touches
    int64_t spill_bytes; // of disk, unless all is resident
    int64_t tile_bytes;  // of the largest tile
    int64_t least_slots; // tiles in use at once; 0 where the job has no such state
    bool passing;        // some tiles are never resident, so the slots are always needed
    bool on_disk;        // the user asked for that
    bool off_gpu;        // or for that
    bool urgent;         // read back at once, so the rest of the pass cannot hide its traffic
    traffic moved;
    // With this many slots a block's tiles stay from one chunk to the next, and less is moved.
    int64_t holding_slots;
    traffic moved_when_held;
} state_demand;

typedef struct {
    geometry geometry;
    int64_t fixed_bytes; // all that is not a tile
    int64_t gpu_fixed_bytes;
    bool unpinned; // the user asked that no RAM be pinned for a GPU
    state_demand states[STATE_KINDS];
    double multiplications, compute_seconds; // of one pass
    double sent_bytes;                       // to other ranks, in one pass
    // The share of that compute in which tiles are updated, and so the optimizer's state moves.
    double update_window;
    double passes;
} demand;

enum { SLOT_RECORD_BYTES = 16 }; // that a slot in RAM takes beside its buffer

typedef struct {
    int64_t resident_bytes; // a cache makes more slots of them
    int64_t slots;          // buffers of tile_bytes that the rest streams through
} placement;

typedef struct {
    int64_t budget_bytes; // 0: there is no GPU
    int64_t minimum_bytes, memory_bytes;
    placement states[STATE_KINDS];
    bool updates_on_host;                    // some, so trained weights also stay below
    double uploaded_bytes, downloaded_bytes; // in one pass
    double seconds;                          // of one pass, the disk aside
} gpu_plan;

typedef struct {
    gpu_plan gpu;
    demand demand; // less what lives on the GPU
    placement states[STATE_KINDS];
    int64_t budget_bytes, free_disk_bytes;
    int64_t minimum_bytes; // the smallest budget in which some geometry fits
    int64_t memory_bytes;  // the most that this plan can hold
    int64_t disk_bytes;
    double read_bytes, written_bytes; // in one pass
    double update_traffic;            // the optimizer's share of the disk's time
    double seconds;                   // of the job, on the nominal machine
} plan;

// Start from a plan that holds only the budgets and the free disk, and offer every geometry's
// demand. A plan that needs more disk than is free is chosen only if all do.
void plan_consider(plan *best, const demand *offer);
bool plan_fits(const plan *self);
double plan_written_bytes(const plan *self, state_kind kind); // in one pass
double plan_all_written_bytes(const plan *self);
// Of a pass whose compute and traffic take so long. Where they overlap, the `exposed` share of the
// shorter still shows.
double plan_pass_seconds(const plan *self, double compute, double disk, double exposed);

// As size_format, for an estimate that may be beyond any integer.
size_text format_amount(double bytes);
// A few lines for people. `pass` is what to call one: "step" or "pass".
void plan_describe(const plan *self, int64_t least_budget_bytes, const char *pass, buffer *text);
