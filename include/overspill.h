// Overspill: fine-tune and run Hugging Face language models under a hard memory budget.
//
// A call that can fail returns false (or NULL) and fills the osp_error that it was given. The
// library never prints or exits. An engine serves one thread at a time; engines share nothing.
#ifndef OVERSPILL_H
#define OVERSPILL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

const char *osp_version(void);

// ---- Errors ----

typedef enum {
    OSP_OK,
    OSP_ERROR_USAGE,       // a wrong option, or a call out of turn
    OSP_ERROR_INPUT,       // a broken model, dataset, configuration or checkpoint
    OSP_ERROR_UNSUPPORTED, // valid, but not something that Overspill does
    OSP_ERROR_BUDGET,      // the job does not fit in the memory budget or on the disk
    OSP_ERROR_SYSTEM,      // the operating system or the network failed
    OSP_ERROR_DIVERGED,    // training met non-finite gradients for too long
    OSP_ERROR_STOPPED,     // the observer asked to stop
} osp_status;

typedef struct {
    osp_status status;
    char message[1024];
} osp_error;

// ---- Options: the command's flags, by name ----

typedef struct osp_options osp_options;

enum {
    OSP_FOR_GENERATE = 1,
    OSP_FOR_TRAIN = 2,
    OSP_FOR_EVAL = 4,
    OSP_FOR_TOKENIZE = 8,
    OSP_FOR_CHAT = 16,
    OSP_FOR_MERGE = 32,
};

typedef struct {
    const char *name;  // "learning-rate"
    const char *value; // how help names the value ("SIZE"); NULL for a switch
    const char *help;
    unsigned commands; // OSP_FOR_* bits
} osp_option;

// Every option in turn; NULL past the last.
const osp_option *osp_option_at(size_t index);

// The words that an option takes, in turn; NULL past the last, or if it takes no fixed words.
const char *osp_option_choice(const char *name, size_t index);

osp_options *osp_options_new(osp_error *error);
// `_` may stand for `-` in the name. A switch takes "true" or "false".
bool osp_options_set(osp_options *options, const char *name, const char *value, osp_error *error);
void osp_options_free(osp_options *options);

// ---- Watching a job ----

typedef struct {
    const char *activity; // "downloading", "training", ...
    const char *unit;     // "bytes", "steps", "rows", ...
    int64_t done, total;  // total is 0 when unknown
    int64_t tokens;       // processed so far in this activity
} osp_progress;

typedef struct {
    int64_t step; // from 1
    double loss, grad_norm, learning_rate, seconds;
    int64_t tokens; // targets counted
    bool skipped;   // the gradient was not finite, so nothing changed
} osp_step;

// Any callback may be NULL. All are called on the thread that called the library.
typedef struct {
    void *context;
    void (*notice)(void *context, const char *text);
    void (*progress)(void *context, const osp_progress *progress);
    void (*step)(void *context, const osp_step *step);
    // Polled where a job can end cleanly; true ends it with OSP_ERROR_STOPPED.
    bool (*should_stop)(void *context);
} osp_observer;

// ---- Rows ----

// Where rows come from: set `path` or `next`.
typedef struct {
    const char *path; // JSON Lines, a JSON array, CSV or .txt; "-" is standard input
    // Sets *json to the next row, a JSON object valid until the next call, or to NULL after the
    // last. Returns false to end the job with OSP_ERROR_STOPPED.
    bool (*next)(void *context, const char **json);
    void *context;
} osp_rows;

// Where results go. Either callback may be NULL; false ends the job with OSP_ERROR_STOPPED.
typedef struct {
    void *context;
    // One output row as a line of JSON, without the newline. Rows come in input order.
    bool (*row)(void *context, const char *json);
    // Whole UTF-8 characters of the new text of the oldest unfinished row.
    bool (*text)(void *context, const char *text, size_t bytes);
} osp_sink;

// ---- The engine ----

typedef struct osp_engine osp_engine;

// `model_name` is a folder or a hub name. The options and the observer are copied; either may be
// NULL. No weight is read and no job's memory is taken until a job needs it.
osp_engine *osp_open(const char *model_name, const osp_options *options,
                     const osp_observer *observer, osp_error *error);
void osp_close(osp_engine *engine);

// Does now what the first job would: fetches and checks the weights' files, and reads the DeepSpeed
// configuration. `to_train` also fixes the recipe and the compute type, and adds LoRA's factors.
bool osp_prepare(osp_engine *engine, bool to_train, osp_error *error);

// Changes a generation option, such as "max-new-tokens", for later calls. NULL restores the value
// that the engine was opened with.
bool osp_set_option(osp_engine *engine, const char *name, const char *value, osp_error *error);

typedef struct {
    double loss, perplexity;
    int64_t tokens; // targets counted
} osp_score;

// Under the "dry-run" option, osp_generate, osp_evaluate and osp_fit make their plan and return;
// `rows` may then be NULL.
bool osp_tokenize(osp_engine *engine, const osp_rows *rows, const osp_sink *sink, osp_error *error);
bool osp_generate(osp_engine *engine, const osp_rows *rows, const osp_sink *sink, osp_error *error);
bool osp_evaluate(osp_engine *engine, const osp_rows *rows, osp_score *score, osp_error *error);

// A whole training run: epochs, log, checkpoints and the export. `eval_rows` may be NULL.
bool osp_fit(osp_engine *engine, const osp_rows *rows, const osp_rows *eval_rows,
             const char *output_dir, osp_error *error);
// One optimizer step over all of `rows`.
bool osp_train_batch(osp_engine *engine, const osp_rows *rows, osp_step *step, osp_error *error);
// Optimizer steps so far, with those of a checkpoint that was loaded.
int64_t osp_steps_taken(const osp_engine *engine);

// Moves the training state to disk and gives its RAM back. Generating and evaluating do this
// themselves, and the next training call goes on bit for bit.
bool osp_leave_training(osp_engine *engine, osp_error *error);
// Drops the optimizer and the scheduler for good, disk included. The trained weights stay.
bool osp_free_optimizer(osp_engine *engine, osp_error *error);

bool osp_save_checkpoint(osp_engine *engine, const char *folder, osp_error *error);
bool osp_load_checkpoint(osp_engine *engine, const char *folder, osp_error *error);
// Writes a model folder that transformers loads, or a PEFT adapter when training one.
bool osp_save_pretrained(osp_engine *engine, const char *folder, osp_error *error);

typedef struct {
    const char *name; // as transformers names it; valid until the engine closes
    int dimensions;   // 1 or 2; a vector has one row
    int64_t rows, columns;
} osp_parameter;

// Describes every parameter in turn; false past the last.
bool osp_parameter_at(const osp_engine *engine, size_t index, osp_parameter *parameter);
// Copies rows [first_row, first_row + rows) of a parameter's fp32 value.
bool osp_get_parameter(osp_engine *engine, const char *name, int64_t first_row, int64_t rows,
                       float *values, osp_error *error);
bool osp_set_parameter(osp_engine *engine, const char *name, int64_t first_row, int64_t rows,
                       const float *values, osp_error *error);
// Grows the token embedding and the head to `tokens` rows. A new row is the mean of the old ones.
bool osp_resize_vocabulary(osp_engine *engine, int64_t tokens, osp_error *error);

// The latest plan, as a few lines for people; and with what was measured, as one JSON object.
// Both stay valid until the next call on the engine.
const char *osp_plan_summary(osp_engine *engine);
const char *osp_report(osp_engine *engine);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
