// What the files behind the public API share.
#pragma once

#include "base/machine.h"
#include "engine/forecast.h"
#include "engine/quantize.h"
#include "engine/settings.h"
#include "formats/adapter.h"
#include "formats/export_sources.h"
#include "generate/generate.h"
#include "io/disk.h"
#include "io/files.h"
#include "train/checkpoint.h"

// What each rank reports at the end of a call.
enum {
    MEASURE_PEAK_MEMORY,
    MEASURE_DISK_READ,
    MEASURE_DISK_WRITTEN,
    MEASURE_SPILLED,
    MEASURE_SENT
};

// What an adapter has of a parameter: nothing, a value that replaces the model's, or one to train.
typedef enum { NOT_HELD, HELD_FROZEN, HELD_TRAINED } adapter_holding;

struct osp_engine {
    osp_options options, opened_with;
    osp_observer observer;
    int64_t budget_bytes, gpu_budget_bytes;
    int64_t process_bytes; // that no job gives back: the program, its threads, and MPI
    int threads;
    double opened_at;

    comm *comm; // NULL without other ranks
    int local_rank, local_ranks, disk_sharers;
    osp_observer callers_observer; // with ranks, `observer` stands in front of it
    rank_note *by_rank;

    buffer name; // as the caller gave it
    path_text folder, spill_folder;
    // As the model runs: the weights or an adapter may have changed them. Either may be NULL.
    json_object *config, *generation_config;
    bool has_own_end_tokens; // so generation_config is not what the model's file holds
    export_sources *sources; // rank 0's, from the start of training or the first export
    osp_error no_model;      // why there is none, or none that can be used

    io_queue *io;
    backend *device;
    bool mentioned_gpu;
    int64_t draft_gpu_bytes, least_draft_gpu_bytes; // of the GPU budget, kept out of the plan
    store *store;
    model model;
    buffer earlier_models;   // see engine_reshape
    buffer files;            // of io_file pointers
    io_file *quantized_file; // from the first placement that needs it
    bool bound, same_everywhere, has_weights;
    dtype stored_type; // of most of the weights
    int64_t index_bytes;
    path_text largest_file; // of weights
    int64_t largest_file_bytes;
    adapter_config adapter;   // if its rank is not 0
    path_text adapter_folder; // of --adapter, or the model's own; or empty
    adapter_holding
        *holdings; // for each of the architecture's parameters; NULL without that folder
    bool adapter_has_tokenizer, adapter_has_template;

    tokenizer *tokenizer; // NULL if the folder has none
    encoder *encoder;
    bool same_tokenizer; // on all ranks, as has been checked

    settings settings; // for inference, until training begins
    bool resolved, trains, settled, optimizer_freed;
    trainer trainer;

    plan plan;
    workload planned;      // what the plan is for
    int64_t reading_bytes; // the least that reading the latest rows took
    int64_t spare_bytes;   // of the budget, kept out of the plan for files and later rows
    kv_cache cache;        // while placed for generation
    batch batch;           // while placed for training or evaluation
    osp_engine *draft;     // guesses for this one, within its budget
    bool is_draft;         // then the threads and the I/O queue are borrowed
    bool has_generated;
    int64_t chat_bytes; // set aside for the caller's conversation; 0 outside a chat
    generation_counts generated;
    double checkpoint_seconds; // of the latest that a run saved
    forecast forecast;         // only in a dry run
    buffer assumptions, text;
};

// ---- engine.c

// osp_open, over system calls that a test may make fail.
osp_engine *engine_open(const char *name, const osp_options *options, const osp_observer *observer,
                        const io_calls *calls, osp_error *error);
// An engine for a draft model, on its owner's threads.
osp_engine *engine_open_draft(osp_engine *owner, const char *name, const osp_options *options,
                              osp_error *error);

// ---- draft.c

// Opens the model that the "draft" option names, if it names one.
bool draft_open(osp_engine *self, osp_error *error);
// Plans the draft's part of a job within `budget_bytes`, or else within the least that it needs.
bool draft_plan(osp_engine *self, const workload *job, int64_t budget_bytes, osp_error *error);

// ---- loading.c: each does its work once

// Resolves the settings, and ties every parameter to its place in a file.
bool engine_load_model(osp_engine *self, settings_purpose purpose, osp_error *error);
// The same, for a call that reads or changes parameters, which a dry run cannot.
bool engine_load_for_access(osp_engine *self, osp_error *error);

// ---- binding.c

#define HEAD_NAME "lm_head.weight" // in a file, even where the model ties it

typedef struct {
    struct weights *index;
    int64_t first_file; // among the engine's
} weight_files;

bool engine_is_from_hub(const osp_engine *self);
bool engine_is_multimodal(const osp_engine *self);
bool engine_is_tied(const osp_engine *self);
bool engine_open_files(osp_engine *self, struct weights *index, weight_files *opened,
                       osp_error *error);
// Makes the tensor of this name the parameter's source, and marks it as used.
bool engine_bind(osp_engine *self, weight_files from, const char *name, parameter *target,
                 osp_error *error);
bool engine_bind_weights(osp_engine *self, osp_error *error);
// Sets a key of `section`, which is self->config or a part of it, and opens the model again. It
// keeps its sources, and must have nothing else yet. Takes over `value`.
bool engine_reshape(osp_engine *self, json_object *section, const char *key, json_object *value,
                    osp_error *error);
// Gives the head a weight of its own, whose source is at first the embedding's.
bool engine_untie(osp_engine *self, osp_error *error);

// ---- adapting.c

// That of --adapter, or one beside the model, whose base may then become the model.
bool engine_find_adapter(osp_engine *self, osp_error *error);
bool engine_bind_adapter(osp_engine *self, osp_error *error);
// Adds the factors of a new self->adapter to the weights that it targets.
bool engine_adapt(osp_engine *self, osp_error *error);
adapter_holding engine_holding(const osp_engine *self, int index);
// A parameter's names in the adapter's export, and their number: none if the adapter does not hold
// it, and two for a tied embedding.
int engine_adapter_names(const osp_engine *self, int index, adapter_name names[2]);

// ---- text_source.c

// Looks at what the adapter brings.
bool engine_find_text(osp_engine *self, osp_error *error);
const char *engine_text_folder(const osp_engine *self); // that has the tokenizer
const char *engine_template_folder(const osp_engine *self);
bool engine_load_text(osp_engine *self, osp_error *error);
bool engine_read_generation_config(osp_engine *self, osp_error *error);
// Lets these end a text too, here and in exports.
bool engine_add_end_tokens(osp_engine *self, const end_tokens *ends, osp_error *error);
int64_t engine_max_length(const osp_engine *self);

// ---- ranks.c

static inline bool engine_leads(const osp_engine *self) {
    return !comm_rank(self->comm);
}

// Joins the other ranks, if there are any, and cuts `here` down to this one's part.
bool engine_join(osp_engine *self, machine *here, osp_error *error);
bool engine_agree_on_limits(osp_engine *self, osp_error *error);
bool engine_check_same_model(osp_engine *self, osp_error *error);
bool engine_check_same_tokenizer(osp_engine *self, osp_error *error);
bool engine_check_same_recipe(osp_engine *self, const recipe *how, osp_error *error);
bool engine_check_same_inference(osp_engine *self, osp_error *error);
bool engine_check_same_generation(osp_engine *self, const generation *job, osp_error *error);
// Of the spill folder. Free is what the spill files of every rank could take.
bool engine_inspect_disk(osp_engine *self, disk_facts *disk, osp_error *error);
// Ends a public call, alike on all ranks.
bool engine_conclude(osp_engine *self, bool done, osp_error *error);

// ---- placing.c

// What the engine holds between jobs.
int64_t engine_standing_bytes(const osp_engine *self);
// What the phases before the plan take.
int64_t engine_least_to_start(const osp_engine *self);
bool engine_refuse_budget(const osp_engine *self, int64_t least_bytes, bool exact,
                          osp_error *error);
// What a file is written or read through.
int64_t engine_buffer_bytes(const osp_engine *self);
// Completes a workload with the compute type, the user's wishes and the engine's own memory.
workload engine_workload(const osp_engine *self, workload job);
// Gives up the placement and plans a job. Fails if it does not fit in memory or on disk.
bool engine_plan(osp_engine *self, const workload *job, osp_error *error);
bool engine_carry_out_plan(osp_engine *self, osp_error *error);
// Keeps a placement that serves the job, or makes one; for `roomy` if that is not NULL and fits.
bool engine_place(osp_engine *self, const workload *job, const workload *roomy, osp_error *error);
// Any placement in which parameters can be read and replaced.
bool engine_place_for_access(osp_engine *self, int64_t other_bytes, osp_error *error);
bool engine_unplace(osp_engine *self, osp_error *error);

// ---- reading.c

enum { ASSUMED_PROMPT_TOKENS = 512 };

// Forgets what was assumed, and what reading took, in the job before.
void engine_begin_job(osp_engine *self);

// Rows that are read within the budget, beside the placement or in its stead.
typedef struct {
    osp_rows rows;
    int64_t memory_bytes;
    osp_engine *engine;
    const osp_rows *given;
    osp_error failure;
} row_feed;

// What loading the tokenizer, or reading rows with nothing placed, may take.
int64_t engine_loading_bytes(const osp_engine *self);
// A bound on what reading a row of so many bytes takes.
int64_t engine_reading_bytes(int64_t row_bytes);
bool engine_feed(osp_engine *self, const osp_rows *rows, row_feed *feed, osp_error *error);
// For a job with no plan, which would refuse a budget that reading has to overstep.
bool engine_limit_feed(osp_engine *self, row_feed *feed, osp_error *error);
// Passes on whether the reading was `done`, with the right error if not.
bool engine_fed(osp_engine *self, const row_feed *feed, bool done, int64_t least_bytes,
                osp_error *error);
// With the threads that tokenize a file. The caller closes those.
bool engine_open_source(osp_engine *self, row_feed *feed, dataset_source *source, osp_error *error);
// Close what these read even after a failure. The first takes this rank's own rows, which may be
// none if there are other ranks.
bool engine_read_own_samples(osp_engine *self, const osp_rows *rows, samples *read,
                             osp_error *error);
// Rank 0 reads for all. Without rows, a dry run assumes some: of samples, `assumed_rows` long ones.
bool engine_read_samples(osp_engine *self, const osp_rows *rows, bool packing, int64_t assumed_rows,
                         samples *read, osp_error *error);
bool engine_read_prompts(osp_engine *self, const osp_rows *rows, prompts *read, osp_error *error);

// ---- report.c

// Tells the observer of a new plan, unless this is a dry run.
void engine_announce(osp_engine *self);

// ---- training.c

// For a failure that leaves the weights half changed. Returns false, as will every later job.
bool engine_give_up(osp_engine *self, const osp_error *error);
// Fixes the recipe and which parameters it trains. The caller then settles the recipe.
bool engine_begin_training(osp_engine *self, osp_error *error);
// After reading rows to train on: the model is to stop where their turns end, on all ranks.
bool engine_learn_end_tokens(osp_engine *self, osp_error *error);
workload engine_training_workload(const osp_engine *self, const samples *all, int64_t step_samples);
run_state engine_run_state(osp_engine *self, uint64_t data_hash);

// ---- vocabulary.c

bool engine_resize_vocabulary(osp_engine *self, int64_t tokens, osp_error *error);

// ---- saving.c

// Takes hold of the files that an export copies.
bool engine_hold_sources(osp_engine *self, osp_error *error);
