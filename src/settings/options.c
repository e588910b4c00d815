#include "settings/options.h"

#include "base/decimal.h"
#include "base/range.h"
#include "base/sizes.h"
#include "base/spelling.h"
#include "settings/truth.h"

#include <assert.h>
#include <stdlib.h>
#include <strings.h>

typedef struct {
    const char *name;
    int value;
} choice;

typedef enum {
    AS_SWITCH,
    AS_NUMBER,
    AS_SIZE,
    AS_CHOICE,
    AS_TEXT,
    AS_STOP_STRING,
    AS_TRACKER,
    AS_COLUMN
} option_form;

typedef struct {
    osp_option public;
    const char *preset; // the default, as a user would write it; NULL for zero
    size_t offset, bytes;
    option_form form;
    range range;           // the field is an int64_t if this is whole, else a double
    const choice *choices; // the field is an enum
} option;

static const choice devices[] = {{"cpu", DEVICE_CPU}, {"cuda", DEVICE_CUDA}, {NULL, 0}};
static const choice float_types[] = {
    {"f32", DTYPE_F32},       {"bf16", DTYPE_BF16},   {"f16", DTYPE_F16},
    {"fp32", DTYPE_F32},      {"fp16", DTYPE_F16},    {"float32", DTYPE_F32},
    {"bfloat16", DTYPE_BF16}, {"float16", DTYPE_F16}, {NULL, 0},
};
static const choice quantizations[] = {
    {"int8", DTYPE_INT8}, {"int4", DTYPE_INT4}, {"none", DTYPE_F32}, {NULL, 0}};
static const choice schedules[] = {
    {"linear", SCHEDULE_LINEAR},
    {"cosine", SCHEDULE_COSINE},
    {"cosine_with_restarts", SCHEDULE_COSINE_WITH_RESTARTS},
    {"polynomial", SCHEDULE_POLYNOMIAL},
    {"constant", SCHEDULE_CONSTANT},
    {"constant_with_warmup", SCHEDULE_CONSTANT_WITH_WARMUP},
    {"inverse_sqrt", SCHEDULE_INVERSE_SQRT},
    {NULL, 0},
};
static const choice optimizers[] = {
    {"adamw", MOMENTS_F32},
    {"adamw_torch", MOMENTS_F32},
    {"adamw_torch_fused", MOMENTS_F32},
    {"adamw_apex_fused", MOMENTS_F32},
    {"adamw_hf", MOMENTS_F32},
    {"paged_adamw_32bit", MOMENTS_F32},
    {"adamw_8bit", MOMENTS_8BIT},
    {"adamw_bnb_8bit", MOMENTS_8BIT},
    {"adamw_torch_8bit", MOMENTS_8BIT},
    {"paged_adamw_8bit", MOMENTS_8BIT},
    {NULL, 0},
};
static const choice save_strategies[] = {{"steps", EVERY_N_STEPS},
                                         {"epoch", EVERY_EPOCH},
                                         {"best", EVERY_BEST},
                                         {"no", EVERY_NEVER},
                                         {NULL, 0}};
static const choice strategies[] = {
    {"steps", EVERY_N_STEPS}, {"epoch", EVERY_EPOCH}, {"no", EVERY_NEVER}, {NULL, 0}};
static const choice metrics[] = {
    {"loss", METRIC_LOSS},
    {"eval_loss", METRIC_LOSS},
    {"mean_token_accuracy", METRIC_ACCURACY},
    {"eval_mean_token_accuracy", METRIC_ACCURACY},
    {NULL, 0},
};

enum {
    TRAIN = OSP_FOR_TRAIN,
    WRITE = OSP_FOR_GENERATE | OSP_FOR_CHAT | OSP_FOR_SERVE,
    RUN = WRITE | TRAIN | OSP_FOR_EVAL,
    LOAD = RUN | OSP_FOR_MERGE,
    READ_ROWS = TRAIN | OSP_FOR_EVAL | OSP_FOR_TOKENIZE,
};

// clang-format off
#define PLAIN(name, value, commands, help) {name, value, help, commands}, NULL
#define PRESET(name, value, commands, preset, help) \
    {name, value, help " (default " preset ")", commands}, preset
#define FIELD(field, as) offsetof(osp_options, field), sizeof((osp_options){0}.field), .form = as
#define SWITCH(field) FIELD(field, AS_SWITCH)
#define NUMBER(field, within) FIELD(field, AS_NUMBER), .range = within
#define CHOICE(field, among) FIELD(field, AS_CHOICE), .choices = among

static const option table[] = {
    {PLAIN("memory", "SIZE", LOAD | OSP_FOR_TOKENIZE,
           "peak RAM of this process, such as 512MiB or 8GB (default: 80% of what is free)"),
     FIELD(memory_bytes, AS_SIZE)},
    {PLAIN("offload-dir", "DIR", RUN, "where state spills (default: under your cache folder)"),
     FIELD(offload_dir, AS_TEXT)},
    {PLAIN("dtype", "TYPE", RUN,
           "compute in f32, bf16 or f16 (default: bf16 to train, else the checkpoint's)"),
     CHOICE(dtype, float_types)},
    {PLAIN("bf16", NULL, RUN, "the same as --dtype bf16"), SWITCH(bf16)},
    {PLAIN("fp16", NULL, RUN, "the same as --dtype f16"), SWITCH(fp16)},
    {PLAIN("quantize", "TYPE", RUN,
           "int8 or int4: smaller and faster frozen weights, at some loss of quality"),
     CHOICE(quantize, quantizations)},
    {PRESET("device", "NAME", RUN, "cpu", "cpu, or cuda, which has not yet been run on a real GPU"),
     CHOICE(device, devices)},
    {PLAIN("gpu-memory", "SIZE", RUN,
           "peak GPU memory of this process, with --device cuda (default: what the card has free)"),
     FIELD(gpu_memory_bytes, AS_SIZE)},
    {PLAIN("threads", "N", LOAD | OSP_FOR_TOKENIZE,
           "compute threads (default: the cores, up to 64, as far as the budget allows)"),
     NUMBER(threads, RANGE_THREADS)},
    {PRESET("seed", "N", RUN, "42", "for sampling, shuffling and dropout"),
     NUMBER(seed, RANGE_SEED)},
    {PLAIN("deepspeed", "FILE", RUN,
           "a DeepSpeed configuration; its \"auto\" values come from the flags"),
     FIELD(deepspeed, AS_TEXT)},
    {PLAIN("adapter", "DIR", LOAD, "a LoRA adapter in PEFT's format, or a checkpoint of one"),
     FIELD(adapter, AS_TEXT)},
    {PLAIN("base-model", "MODEL", LOAD | OSP_FOR_TOKENIZE,
           "the base of a MODEL that is a checkpoint or an adapter (default: the one that it records)"),
     FIELD(base_model, AS_TEXT)},
    {PLAIN("tokenizer", "MODEL", LOAD | OSP_FOR_TOKENIZE,
           "take the tokenizer and the chat template from this model (default: MODEL's own)"),
     FIELD(tokenizer, AS_TEXT)},
    {PLAIN("dry-run", NULL, LOAD, "print the plan and stop"), SWITCH(dry_run)},
    {PLAIN("ranks", "N", LOAD | OSP_FOR_TOKENIZE,
           "with --dry-run, plan for N ranks; 1 makes each process of a launcher work alone"),
     NUMBER(ranks, RANGE_COUNT)},
    {PLAIN("zero-stage", "N", RUN,
           "ranks divide: 0 nothing, 1 or 2 the optimizer and gradients, 3 the weights too (default: the plan's choice)"),
     NUMBER(zero_stage, RANGE_ZERO_STAGE)},
    {PLAIN("tensor-parallel", NULL, WRITE & ~OSP_FOR_SERVE,
           "ranks divide every weight and answer each prompt together (default: they divide the prompts)"),
     SWITCH(tensor_parallel)},
    {PLAIN("max-length", "N", READ_ROWS,
           "cut longer rows (default: the model's context, at most 2048)"),
     NUMBER(max_length, RANGE_COUNT)},
    {PLAIN("column", "NAME=COLUMN", READ_ROWS | OSP_FOR_GENERATE,
           "read a file's COLUMN as NAME, as in prompt=question; NAME= ignores one; may be repeated"),
     FIELD(columns, AS_COLUMN)},
    {PLAIN("dataset-reader", "COMMAND", READ_ROWS | OSP_FOR_GENERATE,
           "what reads Parquet, Arrow and the hub's datasets; the overspill that pip installs sets it"),
     FIELD(dataset_reader, AS_TEXT)},

    {PLAIN("max-new-tokens", "N", WRITE, "most tokens to write (default: the model's, else 256; to serve, no limit)"),
     NUMBER(max_new_tokens, RANGE_COUNT)},
    {PLAIN("min-new-tokens", "N", WRITE, "allow no end token before so many tokens"),
     NUMBER(min_new_tokens, RANGE_COUNT_OR_ZERO)},
    {PLAIN("total-length", "N", WRITE,
           "most tokens of a row, its prompt included; transformers' --max-length means the same here"),
     NUMBER(total_length, RANGE_COUNT)},
    {PLAIN("min-length", "N", WRITE, "allow no end token before a row, its prompt included, has so many"),
     NUMBER(min_length, RANGE_COUNT_OR_ZERO)},
    {PLAIN("do-sample", NULL, WRITE, "sample, or with false decode greedily (default: the model's)"),
     SWITCH(do_sample)},
    {PLAIN("temperature", "T", WRITE,
           "0 is greedy, any other samples (default: the model's, else 0)"),
     NUMBER(temperature, RANGE_NOT_NEGATIVE)},
    {PLAIN("top-k", "N", WRITE,
           "sample among the N likeliest tokens; 0 for all (default: the model's, else 50)"),
     NUMBER(top_k, RANGE_COUNT_OR_OFF)},
    {PLAIN("top-p", "P", WRITE,
           "sample among the likeliest tokens that add up to P (default: the model's, else 1)"),
     NUMBER(top_p, RANGE_SHARE)},
    {PLAIN("min-p", "P", WRITE,
           "sample among tokens at least P times as likely as the likeliest (default: the model's, else 0)"),
     NUMBER(min_p, RANGE_SHARE)},
    {PLAIN("typical-p", "P", WRITE,
           "sample among the most typical tokens that add up to P (default: the model's, else 1)"),
     NUMBER(typical_p, RANGE_POSITIVE)},
    {PLAIN("frequency-penalty", "X", WRITE, "taken off a token's logit for each time that it was generated"),
     NUMBER(frequency_penalty, RANGE_PENALTY)},
    {PLAIN("presence-penalty", "X", WRITE, "taken off a token's logit once it has been generated"),
     NUMBER(presence_penalty, RANGE_PENALTY)},
    {PLAIN("logit-bias", "JSON", WRITE, "added to the logits of token ids, such as {\"13\": -100}"),
     FIELD(logit_bias, AS_TEXT)},
    {PLAIN("repetition-penalty", "X", WRITE,
           "above 1, tokens already in the row become less likely (default: the model's, else 1)"),
     NUMBER(repetition_penalty, RANGE_POSITIVE)},
    {PLAIN("no-repeat-ngram-size", "N", WRITE,
           "let no run of N tokens occur twice in a row's text; 0 for no limit (default: the model's, else 0)"),
     NUMBER(no_repeat_ngram_size, RANGE_COUNT_OR_ZERO)},
    {PLAIN("generation-config", "JSON", WRITE,
           "keys that replace those of the model's generation config, or a file of them"),
     FIELD(generation_config, AS_TEXT)},
    {PLAIN("ignore-generation-keys", "KEYS", WRITE,
           "do without these keys of the model's generation config, such as num_beams,max_length"),
     FIELD(ignore_generation_keys, AS_TEXT)},
    {PLAIN("stop", "TEXT", WRITE, "end the text before TEXT; may be repeated"),
     FIELD(stop, AS_STOP_STRING)},
    {PLAIN("stop-strings", "TEXT", WRITE, "the same as --stop"), FIELD(stop, AS_STOP_STRING)},
    {PLAIN("json-schema", "FILE", WRITE, "write only JSON that is valid under this schema"),
     FIELD(json_schema, AS_TEXT)},
    {PLAIN("num-return-sequences", "N", OSP_FOR_GENERATE, "write N rows for each prompt, one after another"),
     NUMBER(num_return_sequences, RANGE_SEQUENCES)},
    {PLAIN("top-logprobs", "N", OSP_FOR_GENERATE, "list the N likeliest tokens in the place of each new one"),
     NUMBER(top_logprobs, RANGE_TOP_LOGPROBS)},
    {PLAIN("system", "TEXT", WRITE, "the system message, for prompts that have none"),
     FIELD(system, AS_TEXT)},
    {PLAIN("chat-template-kwargs", "JSON", WRITE,
           "variables of the chat template, such as {\"enable_thinking\": false}"),
     FIELD(chat_template_kwargs, AS_TEXT)},
    {PLAIN("ignore-row-settings", NULL, OSP_FOR_GENERATE,
           "take a row's fields such as temperature and stop for data, and not for its own settings"),
     SWITCH(ignore_row_settings)},
    {PLAIN("ignore-eos", NULL, WRITE, "go on past the end token"), SWITCH(ignore_eos)},
    {PLAIN("continue-final-message", NULL, OSP_FOR_GENERATE,
           "continue a row's last message (default: a final assistant's message is answered anew)"),
     SWITCH(continue_final_message)},
    {PLAIN("batch-size", "N", WRITE, "most prompts in flight (default: the plan's choice)"),
     NUMBER(batch_size, RANGE_COUNT)},
    {PLAIN("draft", "MODEL", WRITE,
           "speculative decoding with a smaller model, with `self` in 4 bits, or `none`; the output is the same (default: draft tokens come from the text so far)"),
     FIELD(draft, AS_TEXT)},
    {PLAIN("context-length", "N", WRITE,
           "keep room for rows of N tokens, so that the KV cache lasts as they grow (default: 8192 in a chat; to serve, the model's context)"),
     NUMBER(context_length, RANGE_COUNT)},
    {PLAIN("cache-tokens", "N", OSP_FOR_SERVE,
           "tokens in the KV cache, which requests share and leave for later turns (default: up to 131072)"),
     NUMBER(cache_tokens, RANGE_COUNT)},
    {PLAIN("served-model-name", "NAME", OSP_FOR_SERVE, "what requests call the model (default: MODEL)"),
     FIELD(served_model_name, AS_TEXT)},

    {PRESET("learning-rate", "X", TRAIN, "5e-5", "the peak learning rate"),
     NUMBER(learning_rate, RANGE_NOT_NEGATIVE)},
    {PRESET("lr-scheduler-type", "NAME", TRAIN, "linear",
            "linear, cosine, cosine_with_restarts, polynomial, constant, constant_with_warmup "
            "or inverse_sqrt"),
     CHOICE(lr_scheduler_type, schedules)},
    {PRESET("warmup-steps", "N", TRAIN, "0", "steps of warm-up; below 1, a share of the run"),
     NUMBER(warmup_steps, RANGE_STEPS)},
    {PLAIN("warmup-ratio", "X", TRAIN, "the warm-up as a share of the run"),
     NUMBER(warmup_ratio, RANGE_SHARE)},
    {PRESET("num-train-epochs", "X", TRAIN, "3", "passes over the data"),
     NUMBER(num_train_epochs, RANGE_POSITIVE)},
    {PLAIN("max-steps", "N", TRAIN, "optimizer steps, in place of a number of epochs"),
     NUMBER(max_steps, RANGE_COUNT_OR_OFF)},
    {PRESET("per-device-train-batch-size", "N", TRAIN, "8", "rows in a micro-batch"),
     NUMBER(per_device_train_batch_size, RANGE_COUNT)},
    {PRESET("gradient-accumulation-steps", "N", TRAIN, "1", "micro-batches in a step"),
     NUMBER(gradient_accumulation_steps, RANGE_COUNT)},
    {PRESET("optim", "NAME", TRAIN, "adamw_torch",
            "any of Trainer's names for AdamW; adamw_8bit keeps its moments in 8 bits"),
     CHOICE(optim, optimizers)},
    {PRESET("weight-decay", "X", TRAIN, "0", "AdamW's decay; biases and norms are exempt"),
     NUMBER(weight_decay, RANGE_NOT_NEGATIVE)},
    {PRESET("adam-beta1", "X", TRAIN, "0.9", "decay of the first moment"),
     NUMBER(adam_beta1, RANGE_BELOW_ONE)},
    {PRESET("adam-beta2", "X", TRAIN, "0.999", "decay of the second moment"),
     NUMBER(adam_beta2, RANGE_BELOW_ONE)},
    {PRESET("adam-epsilon", "X", TRAIN, "1e-8", "added to the update's denominator"),
     NUMBER(adam_epsilon, RANGE_POSITIVE)},
    {PRESET("max-grad-norm", "X", TRAIN, "1", "clip the global gradient norm; 0 for no clipping"),
     NUMBER(max_grad_norm, RANGE_NOT_NEGATIVE)},
    {PLAIN("eval-fraction", "X", TRAIN,
           "hold out this share of the rows, such as 0.05, and evaluate on them"),
     NUMBER(eval_fraction, RANGE_BELOW_ONE)},
    {PLAIN("no-shuffle", NULL, TRAIN, "take the rows in the file's order"), SWITCH(no_shuffle)},
    {PLAIN("packing", NULL, TRAIN,
           "fill each batch slot with rows up to --max-length; rows do not see each other"),
     SWITCH(packing)},
    {PLAIN("gradient-checkpointing", NULL, TRAIN,
           "always recompute activations (default: the plan's choice)"),
     SWITCH(gradient_checkpointing)},
    {PLAIN("lora-rank", "N", TRAIN, "train a LoRA adapter of this rank over frozen weights"),
     NUMBER(lora.rank, RANGE_COUNT_OR_ZERO)},
    {PLAIN("lora-alpha", "X", TRAIN, "scales the adapter by X / rank (default: twice the rank)"),
     NUMBER(lora.alpha, RANGE_POSITIVE)},
    {PRESET("lora-dropout", "P", TRAIN, "0", "dropout on the adapter's input"),
     NUMBER(lora.dropout, RANGE_BELOW_ONE)},
    {PLAIN("lora-target-modules", "NAMES", TRAIN,
           "such as q_proj,v_proj (default: all linear layers but the head)"),
     FIELD(lora.target_modules, AS_TEXT)},
    {PLAIN("lora-target-parameters", "NAMES", TRAIN,
           "of a mixture's experts, such as gate_up_proj,down_proj (default: none)"),
     FIELD(lora.target_parameters, AS_TEXT)},
    {PRESET("logging-strategy", "NAME", TRAIN, "steps",
            "steps, epoch or no: when to print a line and to tell TensorBoard; log.jsonl has every step"),
     CHOICE(logging_strategy, strategies)},
    {PRESET("logging-steps", "N", TRAIN, "1", "steps between those lines; below 1, a share of the run"),
     NUMBER(logging_steps, RANGE_STEPS)},
    {PLAIN("logging-first-step", NULL, TRAIN, "the first step gets a line too"), SWITCH(logging_first_step)},
    {PLAIN("report-to", "NAME...", TRAIN, "tensorboard to write its events, or none"),
     FIELD(tensorboard, AS_TRACKER)},
    {PLAIN("logging-dir", "DIR", TRAIN, "where those events go (default: runs, in the output folder)"),
     FIELD(logging_dir, AS_TEXT)},
    {PLAIN("eval-strategy", "NAME", TRAIN,
           "steps, epoch, or no to score the held-out rows only at the end (default: by --eval-steps)"),
     CHOICE(eval_strategy, strategies)},
    {PLAIN("eval-steps", "N", TRAIN,
           "steps between scores of --eval-data; below 1, a share of the run (default: at the end)"),
     NUMBER(eval_steps, RANGE_STEPS)},
    {PLAIN("eval-delay", "N", TRAIN, "steps, or under --eval-strategy epoch epochs, before the first score"),
     NUMBER(eval_delay, RANGE_NOT_NEGATIVE)},
    {PLAIN("eval-on-start", NULL, TRAIN, "also score the model before the first step"), SWITCH(eval_on_start)},
    {PLAIN("load-best-model-at-end", NULL, TRAIN, "keep the checkpoint with the best score, and export it"),
     SWITCH(load_best_model_at_end)},
    {PRESET("metric-for-best-model", "NAME", TRAIN, "loss", "loss or mean_token_accuracy; keeps the best checkpoint"),
     CHOICE(metric_for_best_model, metrics)},
    {PLAIN("greater-is-better", NULL, TRAIN, "of that metric (default: false for the loss, else true)"),
     SWITCH(greater_is_better)},
    {PLAIN("early-stopping-patience", "N", TRAIN, "end the run after N scores in a row that are no better"),
     NUMBER(early_stopping_patience, RANGE_COUNT)},
    {PRESET("early-stopping-threshold", "X", TRAIN, "0", "to count as better, a score must gain more than X"),
     NUMBER(early_stopping_threshold, RANGE_NOT_NEGATIVE)},
    {PRESET("save-strategy", "NAME", TRAIN, "steps", "steps, epoch, best, or no for no checkpoints"),
     CHOICE(save_strategy, save_strategies)},
    {PRESET("save-steps", "N", TRAIN, "500",
            "steps between checkpoints; below 1, a share of the run"),
     NUMBER(save_steps, RANGE_STEPS)},
    {PRESET("save-minutes", "N", TRAIN, "60", "also save by the clock; 0 for never"),
     NUMBER(save_minutes, RANGE_NOT_NEGATIVE)},
    {PRESET("save-total-limit", "N", TRAIN, "2", "checkpoints to keep; 0 for all"),
     NUMBER(save_total_limit, RANGE_COUNT_OR_ZERO)},
    {PLAIN("save-dtype", "TYPE", TRAIN | OSP_FOR_MERGE, "export in f32, bf16 or f16 (default: the source's)"),
     CHOICE(save_dtype, float_types)},
    {PLAIN("resume", NULL, TRAIN | OSP_FOR_GENERATE,
           "go on where a stopped run of this job left off, if there was one"),
     SWITCH(resume)},
    {PLAIN("overwrite-output-dir", NULL, TRAIN | OSP_FOR_MERGE,
           "replace files in the output folder that are not this job's; never an input"),
     SWITCH(overwrite_output_dir)},
};
// clang-format on

static_assert(COUNT_OF(table) <= OPTION_LIMIT, "every option needs a place in `given`");

static bool refuse(const option *row, const char *text, const char *rule, osp_error *error) {
    return FAIL(error, OSP_ERROR_USAGE, "--%s is \"%.80s\", but must be %s", row->public.name, text,
                rule);
}

static bool set_number(const option *row, void *field, const char *text, osp_error *error) {
    char *end;
    double value = decimal_parse(text, &end);
    if (end == text || *end || !range_holds(row->range, value))
        return refuse(row, text, range_rule(row->range), error);
    if (range_is_whole(row->range))
        *(int64_t *)field = (int64_t)value;
    else
        *(double *)field = value;
    return true;
}

static bool set_size(const option *row, int64_t *field, const char *text, osp_error *error) {
    int64_t bytes;
    if (!size_parse(text, &bytes) || !bytes)
        return refuse(row, text, "a size above 0, such as 512MiB, 1.5G or 8GB", error);
    *field = bytes;
    return true;
}

static bool set_choice(const option *row, void *field, const char *text, osp_error *error) {
    char rule[256] = "";
    for (const choice *each = row->choices; each->name; each++) {
        if (!strcasecmp(text, each->name)) {
            memcpy(field, &each->value, sizeof each->value);
            return true;
        }
        const char *joint = each == row->choices ? "" : each[1].name ? ", " : " or ";
        snprintf(rule + strlen(rule), sizeof rule - strlen(rule), "%s%s", joint, each->name);
    }
    return refuse(row, text, rule, error);
}

static bool set_text(const option *row, char *field, size_t room_bytes, const char *text,
                     osp_error *error) {
    size_t bytes = strlen(text);
    if (!bytes || bytes >= room_bytes)
        return FAIL(error, OSP_ERROR_USAGE, "--%s is %zu bytes long, but must be from 1 to %zu",
                    row->public.name, bytes, room_bytes - 1);
    memcpy(field, text, bytes + 1);
    return true;
}

static bool add_stop(const option *row, stop_strings *stops, const char *text, osp_error *error) {
    if (stops->count == STOP_STRING_LIMIT)
        return FAIL(error, OSP_ERROR_USAGE, "--stop may be given at most %d times",
                    STOP_STRING_LIMIT);
    if (!set_text(row, stops->strings[stops->count], STOP_STRING_BYTES, text, error))
        return false;
    stops->count++;
    return true;
}

// Trainer takes a list, which may be empty.
static bool set_tracker(bool *tensorboard, const char *text, osp_error *error) {
    bool named = !strcasecmp(text, "tensorboard");
    *tensorboard |= named;
    return named || !*text || !strcasecmp(text, "none") || !strcmp(text, "[]") ||
           FAIL(error, OSP_ERROR_USAGE,
                "--report-to %.80s is not supported: it takes tensorboard or none, and other "
                "trackers can be fed from log.jsonl or by callbacks",
                text);
}

static bool set_field(osp_options *options, const option *row, const char *text, osp_error *error) {
    void *field = (char *)options + row->offset;
    switch (row->form) {
    case AS_SWITCH:
        return truth_parse(text, field) || refuse(row, text, "true or false", error);
    case AS_NUMBER:
        return set_number(row, field, text, error);
    case AS_SIZE:
        return set_size(row, field, text, error);
    case AS_TEXT:
        return set_text(row, field, row->bytes, text, error);
    case AS_STOP_STRING:
        return add_stop(row, field, text, error);
    case AS_TRACKER:
        return set_tracker(field, text, error);
    case AS_COLUMN:
        return columns_add(field, text, error);
    default:
        return set_choice(row, field, text, error);
    }
}

// The rows of the table, and then Trainer's arguments.
static const osp_option *known_at(size_t index) {
    return index < COUNT_OF(table) ? &table[index].public
                                   : osp_trainer_option_at(index - COUNT_OF(table));
}

static bool find_known(const char *name, size_t *index, osp_error *error) {
    char dashed[64];
    snprintf(dashed, sizeof dashed, "%s", name);
    for (char *at = dashed; (at = strchr(at, '_'));)
        *at = '-';
    spelling suggestion = {.typed = dashed};
    for (*index = 0; known_at(*index); ++*index) {
        if (!strcmp(dashed, known_at(*index)->name))
            return true;
        spelling_consider(&suggestion, known_at(*index)->name);
    }
    if (suggestion.meant)
        return FAIL(error, OSP_ERROR_USAGE, "unknown option --%s; did you mean --%s?", name,
                    suggestion.meant);
    return FAIL(error, OSP_ERROR_USAGE, "unknown option --%.80s", name);
}

static int find_by_field(size_t field_offset) {
    int index = 0;
    while (index < COUNT_OF(table) && table[index].offset != field_offset)
        index++;
    assert(index < COUNT_OF(table));
    return index;
}

void options_init(osp_options *options) {
    memset(options, 0, sizeof *options);
    for (const option *row = table; row < table + COUNT_OF(table); row++) {
        osp_error error;
        bool valid = !row->preset || set_field(options, row, row->preset, &error);
        assert(valid);
    }
}

bool option_given(const osp_options *options, size_t field_offset) {
    return options->given[find_by_field(field_offset)];
}

const char *option_name(size_t field_offset) {
    return table[find_by_field(field_offset)].public.name;
}

bool options_override(osp_options *options, const osp_options *original, const char *name,
                      const char *value, osp_error *error) {
    size_t index;
    if (!find_known(name, &index, error))
        return false;
    // In a call to generate, this name has transformers' meaning.
    if (index == (size_t)find_by_field(offsetof(osp_options, max_length)))
        return options_override(options, original, "total-length", value, error);
    const option *row = index < COUNT_OF(table) ? &table[index] : NULL;
    if (!row || (row->public.commands & ~WRITE && row->offset != offsetof(osp_options, seed)) ||
        row->offset == offsetof(osp_options, draft))
        return FAIL(error, OSP_ERROR_USAGE, "--%s cannot change once the engine is open",
                    known_at(index)->name);
    if (value)
        return osp_options_set(options, name, value, error);
    memcpy((char *)options + row->offset, (const char *)original + row->offset, row->bytes);
    options->given[row - table] = original->given[row - table];
    return true;
}

const osp_option *osp_option_at(size_t index) {
    return index < COUNT_OF(table) ? &table[index].public : NULL;
}

const char *osp_option_choice(const char *name, size_t index) {
    size_t row;
    bool found = find_known(name, &row, &(osp_error){0}) && row < COUNT_OF(table);
    const choice *each = found ? table[row].choices : NULL;
    while (each && each->name && index--)
        each++;
    return each ? each->name : NULL;
}

osp_options *osp_options_new(osp_error *error) {
    osp_options *options = malloc(sizeof *options);
    if (options)
        options_init(options);
    else
        (void)FAIL_MEMORY(error);
    return options;
}

bool osp_options_set(osp_options *options, const char *name, const char *value, osp_error *error) {
    size_t index;
    if (!find_known(name, &index, error))
        return false;
    if (!value)
        return FAIL(error, OSP_ERROR_USAGE, "--%s needs a value", known_at(index)->name);
    if (index >= COUNT_OF(table)) {
        option_setting instead;
        return trainer_arguments_set(&options->trainer, index - COUNT_OF(table), value, &instead,
                                     error) &&
               (!instead.name || osp_options_set(options, instead.name, instead.value, error));
    }
    if (!set_field(options, &table[index], value, error))
        return false;
    options->given[index] = true;
    return true;
}

void osp_options_free(osp_options *options) {
    free(options);
}
