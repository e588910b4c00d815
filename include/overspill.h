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
    OSP_ERROR_STOPPED,     // the observer asked to stop, or a request was cancelled
    OSP_ERROR_BUSY,        // there is no room for a request until others are freed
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
    OSP_FOR_SERVE = 64,
};

typedef struct {
    const char *name;  // "learning-rate"
    const char *value; // how help names the value ("SIZE"); NULL for a switch
    const char *help;
    unsigned commands; // OSP_FOR_* bits
} osp_option;

// Every option in turn; NULL past the last.
const osp_option *osp_option_at(size_t index);

// The same for the arguments of transformers' Trainer that are no options, but that osp_options_set
// knows: it accepts one that changes no result, and refuses what Overspill cannot do. A `value` in
// brackets may be left out, and one that ends in "..." may be set several times.
const osp_option *osp_trainer_option_at(size_t index);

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

// Where rows come from: set `path`, `next` or `paths`.
typedef struct {
    // JSON Lines, a JSON array, CSV or .txt, also under gzip or zstd; a folder of them; or "-" for
    // standard input. With the option "dataset-reader", also what the datasets package reads.
    const char *path;
    // Sets *json to the next row, a JSON object valid until the next call, or to NULL after the
    // last. Returns false to end the job with OSP_ERROR_STOPPED.
    bool (*next)(void *context, const char **json);
    void *context;
    const char *const *paths; // several, read in turn; the list ends with NULL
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

// `model_name` is a folder, a GGUF file or a hub name. The options and the observer are copied;
// either may be NULL. No weight is read and no job's memory is taken until a job needs it.
osp_engine *osp_open(const char *model_name, const osp_options *options,
                     const osp_observer *observer, osp_error *error);
void osp_close(osp_engine *engine);

// Under mpirun or srun, osp_open joins the other ranks. All of them then make the same calls, and a
// call that fails on one fails on all. Without an engine, these say what the launcher does.
int osp_rank(const osp_engine *engine);
int osp_ranks(const osp_engine *engine);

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
// osp_evaluate, which also gives the sink each row with its loss and its tokens' log-probabilities.
bool osp_evaluate_rows(osp_engine *engine, const osp_rows *rows, const osp_sink *sink,
                       osp_score *score, osp_error *error);

// osp_tokenize for people: calls the sink's `text` once for each row, with its targets marked.
bool osp_show_rows(osp_engine *engine, const osp_rows *rows, const osp_sink *sink,
                   osp_error *error);

// osp_generate into a regular file of JSON Lines. It replaces a finished file, and refuses that of
// a run that was stopped. With `resume`, it keeps the whole rows of the same job and makes the
// rest.
bool osp_generate_file(osp_engine *engine, const osp_rows *rows, const char *path, bool resume,
                       osp_error *error);

// Whether a text that a person typed is better sent as a user's message than as a "prompt": the
// model has a chat template, and the text holds none of its marks.
bool osp_wants_chat_template(osp_engine *engine, const char *text, bool *wants, osp_error *error);

// Optional, before a user is asked for a first message: finds the tokenizer, the chat template and
// the weights that osp_generate needs for "messages", and fails as it would without them.
bool osp_prepare_chat(osp_engine *engine, osp_error *error);
// Optional too: refuses a budget that one turn would not fit in. Gives the most bytes of a
// conversation worth keeping, and sets four times that aside for the caller. A turn that then fails
// with OSP_ERROR_BUDGET has kept within the budget, and can be tried again with fewer messages.
bool osp_plan_chat(osp_engine *engine, size_t *most_bytes, osp_error *error);

// A row of log.jsonl.
typedef struct {
    osp_step step;
    double mean_token_accuracy; // the share of targets that were the likeliest token
    double epoch;               // 0 in osp_train_batch
    double tokens_per_second;   // all that went through the model, targets or not
} osp_logged_step;

// A row of eval.jsonl.
typedef struct {
    int64_t step; // 0 under "eval-on-start"
    osp_score score;
    double mean_token_accuracy, epoch;
    bool is_best; // so far, in a run that chooses a best checkpoint
} osp_evaluation;

// Any may be NULL. In osp_fit, `step` and `evaluation` may generate, evaluate, read parameters and
// save with the engine, which changes no bit of the run. All ranks then make the same calls.
typedef struct {
    void *context;
    void (*step)(void *context, const osp_logged_step *step); // also in osp_train_batch
    void (*evaluation)(void *context, const osp_evaluation *evaluation);
    // On rank 0, every "logging-steps": the latest step, with the means since the last call in
    // place of its loss, accuracy and speed.
    void (*log)(void *context, const osp_logged_step *line);
} osp_callbacks;

// They are copied. NULL removes them.
void osp_set_callbacks(osp_engine *engine, const osp_callbacks *callbacks);

// A whole training run: epochs, log, checkpoints and the export. `eval_rows` may be NULL.
bool osp_fit(osp_engine *engine, const osp_rows *rows, const osp_rows *eval_rows,
             const char *output_dir, osp_error *error);
// One optimizer step over all of `rows`, and those of the other ranks.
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
// Writes a model folder that transformers loads, or a PEFT adapter when training one. It replaces
// an earlier export there, and without the "overwrite-output-dir" option no other file.
bool osp_save_pretrained(osp_engine *engine, const char *folder, osp_error *error);
// Writes the model with its adapter folded in. Without "overwrite-output-dir", it replaces only
// what the same merge wrote.
bool osp_merge(osp_engine *engine, const char *output_dir, osp_error *error);

// Fails if writing to `path` would create or change a file that the engine reads: one of the model,
// the adapter, the tokenizer or the draft, or the DeepSpeed configuration. Ranks call it alone.
bool osp_check_destination(osp_engine *engine, const char *path, osp_error *error);
// Fails if `path` holds the rows of an unfinished osp_generate_file, or is a name that osp_fit or
// osp_merge needs in `output_dir`, which may be NULL.
bool osp_check_replaceable(const char *path, const char *output_dir, osp_error *error);
// Whether writing to `path` would change the rows, be it by adding a file to their folder.
bool osp_rows_include(const osp_rows *rows, const char *path);
// Whether both paths lead to one regular file, or would once it is made.
bool osp_same_file(const char *path, const char *other);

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

// ---- Requests, which come and go and share the passes over the model ----
//
// A request's answer does not depend on the others. While one is unfinished, the engine's other
// jobs fail with OSP_ERROR_USAGE. During osp_advance, the observer's should_stop may submit, read,
// cancel and free requests, and so keep up with a network while a long pass runs.

typedef struct osp_request osp_request;

typedef struct {
    const char *model_name; // in OpenAI's requests; valid until the engine closes
    int64_t running;        // sequences at once; further ones wait
    int64_t context_tokens; // of a prompt with its new tokens
    size_t request_bytes;   // of a request's JSON. Four times as much is set aside for the caller
} osp_request_limits;

// Optional: places the model for requests now, and sets `callers_bytes` of the budget aside.
bool osp_prepare_requests(osp_engine *engine, size_t callers_bytes, osp_request_limits *limits,
                          osp_error *error);
// Takes a row of osp_generate, with its own settings. It samples anew unless it has a "seed", and
// runs to its end token unless it has a limit. Only osp_advance computes anything.
osp_request *osp_submit(osp_engine *engine, const char *row, osp_error *error);
int64_t osp_unfinished_requests(const osp_engine *engine);
// Runs one pass, if any request is unfinished. If it fails, they all end with its error.
bool osp_advance(osp_engine *engine, osp_error *error);
// Ends a request with OSP_ERROR_STOPPED, unless it has finished.
void osp_cancel(osp_request *request);
// Cancels it too. osp_close frees those that are left.
void osp_request_free(osp_request *request);

typedef struct {
    int32_t id;
    float logprob;
} osp_token;

typedef struct {
    int64_t prompt_tokens, cached_tokens; // of those, that did not have to be computed
    int64_t new_tokens;
} osp_usage;

// What is new in one of a request's sequences. Pointers are valid until the next call.
typedef struct {
    int64_t sequence;             // from 0
    const char *text, *reasoning; // whole UTF-8 characters, with no NUL after them
    size_t text_bytes, reasoning_bytes;
    const char *tool_name, *tool_arguments; // of one whole call, or NULL. The latter is JSON
    const osp_token *tokens;
    const osp_token *likeliest; // in each token's place, best first
    size_t token_count, likeliest_count;
    const char *finish_reason; // in a sequence's last event: "stop", "length" or "tool_calls"

    // A request's last event has only these.
    bool is_last;
    osp_usage usage;
    const osp_error *error; // NULL unless it failed or was cancelled
} osp_event;

// False if nothing is new. What is not taken waits, within the budget, and comes in fewer events.
bool osp_next_event(osp_request *request, osp_event *event);

// The body of a POST to "/v1/chat/completions" or "/v1/completions" of OpenAI's API. One that is
// refused is still a request, whose response says why.
osp_request *osp_submit_openai(osp_engine *engine, const char *url, const char *body, size_t bytes,
                               osp_error *error);

// A part of the HTTP response to such a request: all of its JSON, or some server-sent events.
typedef struct {
    int status;
    bool is_stream, is_last;
    const char *data; // valid until this request's next part is taken, or it is freed
    size_t bytes;
} osp_response;

// In place of osp_next_event. A stream's first part comes at once, and may be empty.
bool osp_next_response(osp_request *request, osp_response *part);
// Writes the body of an error in OpenAI's shape, for a server's own refusals. `code` may be NULL.
// Returns its length, which is 0 if it does not fit.
size_t osp_openai_error(int status, const char *code, const char *message, char *body,
                        size_t room_bytes);

// ---- A DeepSpeed configuration, for the training loop of another framework ----

typedef enum { OSP_F32, OSP_BF16, OSP_F16 } osp_type;

typedef struct osp_deepspeed osp_deepspeed;

// All that a checkpoint has to keep of the loss scale, which is 1 unless the type is f16.
typedef struct {
    double scale;
    int64_t hysteresis_left, clean_steps, skipped_in_a_row;
} osp_loss_scale;

typedef struct {
    const char *offload_dir; // "" for the default; valid until the configuration closes
    bool has_type;           // otherwise the model keeps its own
    osp_type type;
    bool casts_inputs; // fp16.auto_cast
    int zero_stage;

    // Only to train.
    int64_t micro_batch_rows, accumulation_steps;
    bool steps_at_every_call; // managed_gradient_accumulation is false
    double max_grad_norm;     // 0: no clipping
    bool has_optimizer, has_scheduler;
    double learning_rate, beta1, beta2, epsilon, weight_decay;
    osp_loss_scale loss_scale; // of the first step
} osp_deepspeed_settings;

// Reads the option "deepspeed", and merges it with the others as an engine does, for a job on so
// many `ranks`. It refuses what osp_optimizer_step, or sums in the model's type, would not obey.
osp_deepspeed *osp_deepspeed_open(const osp_options *options, bool to_train, int ranks,
                                  const osp_observer *observer, osp_error *error);
void osp_deepspeed_close(osp_deepspeed *config);
osp_deepspeed_settings osp_deepspeed_describe(const osp_deepspeed *config);
// Changes *rate from a parameter group's own to the scheduler's, for applied update number `update`
// (from 1). `run_steps` stands for "auto", and is 0 if unknown.
bool osp_deepspeed_schedule(const osp_deepspeed *config, int64_t update, int64_t run_steps,
                            double *rate, osp_error *error);
// Once after every step. Fails with OSP_ERROR_DIVERGED when skipping steps can no longer help.
bool osp_deepspeed_rescale(const osp_deepspeed *config, osp_loss_scale *state, bool skipped,
                           osp_error *error);

// ---- A heap under a budget, for the tensors of another framework ----
//
// A heap holds arrays of bytes, which together may be far larger than its budget. Each has a fixed
// address, but only what is pinned is sure to be there. The heap learns the order in which arrays
// are pinned, reads ahead by it, and keeps in RAM what will be wanted soonest.
//
// It needs no engine, and any thread may call it. A call that fails has lost no value.

typedef struct osp_heap osp_heap;
typedef struct osp_array osp_array;

// Heeds the options "memory", "offload-dir" and "threads", and the observer's notices. The default
// budget leaves room for the caller, and is divided among the `ranks_on_host` that open one.
osp_heap *osp_heap_open(const osp_options *options, int ranks_on_host, const osp_observer *observer,
                        osp_error *error);
// The heap lasts until its arrays are freed and its optimizers are closed too.
void osp_heap_close(osp_heap *heap);
// Keeps room to pin so many bytes at once, or refuses the budget and names one that would do.
bool osp_heap_require(osp_heap *heap, int64_t pinned_bytes, osp_error *error);
// Counts memory of the caller's against the budget, if that leaves room for every array.
bool osp_heap_borrow(osp_heap *heap, int64_t bytes);
void osp_heap_repay(osp_heap *heap, int64_t bytes);

typedef struct {
    const char *offload_dir; // valid while the heap lasts
    int64_t budget_bytes;
    int64_t memory_bytes, peak_memory_bytes, disk_bytes;
    int64_t array_bytes; // of all arrays, wherever they are
    int64_t disk_read_bytes, disk_written_bytes;
    int64_t read_ahead_bytes; // of those read, asked of the disk before the caller wanted them
    double waited_seconds;    // for the disk
    bool all_fits;            // so nothing has to leave RAM
} osp_heap_usage;

osp_heap_usage osp_heap_measure(osp_heap *heap);

// A run of an array's first value, in a file that is only ever read.
typedef struct {
    const char *path;
    int64_t offset; // in the file
    int64_t bytes;  // in the array
    osp_type type;  // if it is not the array's, the numbers are converted as they are read
} osp_source;

// Each use has its own spill file. Activations are expected back in the reverse of their making.
typedef enum { OSP_WEIGHTS, OSP_GRADIENTS, OSP_OPTIMIZER_STATE, OSP_ACTIVATIONS } osp_use;

typedef struct {
    int64_t bytes;
    osp_use use;
    int64_t part_bytes;        // if data chooses among equal parts of it, such as experts; or 0
    const osp_source *sources; // end to end; without any, the array starts as zeros
    size_t source_count;
    osp_type type; // matters only beside that of a source
} osp_array_form;

osp_array *osp_array_new(osp_heap *heap, const osp_array_form *form, osp_error *error);
void osp_array_free(osp_array *array);           // once no span of it is pinned
void *osp_array_address(const osp_array *array); // page-aligned, unless it has a 16-bit source

typedef struct {
    osp_array *array;
    int64_t first, bytes;
    bool write;
    bool held; // set by osp_pin and cleared by osp_unpin, which does nothing without it
} osp_span;

// Pins all or none of some spans, whose arrays are of one heap.
bool osp_pin(osp_span *spans, size_t count, osp_error *error);
void osp_unpin(osp_span *spans, size_t count);
// Starts to read spans that will soon be pinned, as far as there is room.
void osp_prefetch(const osp_span *spans, size_t count);
// Gives the order in which spans will probably be pinned, for a first pass.
void osp_foresee(const osp_span *spans, size_t count);

// An array without sources can be a cache of a value that is kept elsewhere, such as on other
// ranks. Pin a span for reading, fill what osp_unfilled gives, and say so. It leaves RAM with no
// write.
osp_span osp_unfilled(osp_span pinned); // whole pages, or no bytes
void osp_set_filled(osp_span span, bool filled);

// Copies `count` runs of `bytes` each, such as rows, to lie end to end. It needs no room in the
// budget, and reads no more than the disk blocks that hold them.
bool osp_array_read(osp_array *array, const int64_t *firsts, size_t count, int64_t bytes, void *to,
                    osp_error *error);
// Needs no more room than a few pages. After a failure, a front part has been written.
bool osp_array_write(osp_array *array, int64_t first, int64_t bytes, const void *from,
                     osp_error *error);

// ---- AdamW for tensors that the caller holds ----
//
// An optimizer keeps the two moments of flat tensors in a heap, and fp32 master weights for those
// of 16 bits. It serves one thread at a time. A step or a load that fails midway leaves an
// optimizer that can only be closed.

typedef struct osp_optimizer osp_optimizer;

typedef struct {
    int64_t elements;
    osp_type type;
} osp_flat_tensor;

// One tensor's part in a step.
typedef struct {
    size_t tensor;
    int64_t step; // of this tensor, from 1; step 1 forgets its earlier state
    double learning_rate, beta1, beta2, epsilon, weight_decay;
    double gradient_scale; // 1 to descend
    // Stepped in place; a weight that the caller has changed replaces its master. If `weights` is
    // NULL, both pass through windows.
    void *weights;
    const void *gradient;
    osp_type gradient_type;
} osp_update;

// A run of one tensor's elements, in the optimizer's own buffer for the length of a callback.
typedef struct {
    size_t item; // in the list that the call was given
    int64_t first, elements;
    void *weights, *gradient;                     // in a step
    float *first_moment, *second_moment, *master; // in a save or a load; f32 has no master
} osp_window;

// Windows come in order. False ends the call with OSP_ERROR_STOPPED.
typedef struct {
    void *context;
    bool (*fill)(void *context, const osp_window *window);  // before a step, and in a load
    bool (*drain)(void *context, const osp_window *window); // after a step, and in a save
} osp_mover;

typedef struct {
    const char *offload_dir; // valid until the optimizer closes
    int64_t budget_bytes;
    int64_t memory_bytes, disk_bytes; // the most that it may hold now
    int64_t disk_read_bytes, disk_written_bytes;
} osp_optimizer_usage;

// With a heap of its own, as osp_heap_open makes it.
osp_optimizer *osp_optimizer_open(const osp_options *options, int ranks_on_host,
                                  const osp_observer *observer, osp_error *error);
osp_optimizer *osp_optimizer_open_in(osp_heap *heap, osp_error *error);
void osp_optimizer_close(osp_optimizer *optimizer);
// Adds all or none. Tensors are numbered from 0, in the order added.
bool osp_optimizer_add(osp_optimizer *optimizer, const osp_flat_tensor *tensors, size_t count,
                       osp_error *error);
// `mover` may be NULL if every update has its weights.
bool osp_optimizer_step(osp_optimizer *optimizer, const osp_update *updates, size_t count,
                        const osp_mover *mover, osp_error *error);
// A step of tensors whose weights and gradients are whole arrays of the optimizer's heap, in place
// of the updates' pointers. Unless all fits in RAM, each page is stepped when it is next used, so
// the disk works behind the caller's next pass. The gradients may be freed or changed at once.
bool osp_optimizer_step_arrays(osp_optimizer *optimizer, const osp_update *updates,
                               osp_array *const *weights, osp_array *const *gradients, size_t count,
                               osp_error *error);
// Does what osp_optimizer_step_arrays has left for later. No result depends on calling it.
bool osp_optimizer_settle(osp_optimizer *optimizer, osp_error *error);
// Copies out the state of tensors that were stepped or loaded.
bool osp_optimizer_save(osp_optimizer *optimizer, const size_t *tensors, size_t count,
                        const osp_mover *mover, osp_error *error);
// Replaces the state of tensors. A master that is filled with zeros starts from the weights.
bool osp_optimizer_load(osp_optimizer *optimizer, const size_t *tensors, size_t count,
                        const osp_mover *mover, osp_error *error);
osp_optimizer_usage osp_optimizer_measure(const osp_optimizer *optimizer);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
