// The options behind osp_options_set. The struct holds no pointer, so assignment copies it.
#pragma once

#include "base/number.h"
#include "formats/columns.h"
#include "generate/stop_text.h"
#include "settings/trainer_arguments.h"
#include "train/recipe.h"
#include "train/scoreboard.h"

enum {
    OPTION_LIMIT = 160,
    OPTION_KEYS_BYTES = 512,
    OPTION_PATH_BYTES = 4096,
    OPTION_CONFIG_BYTES = 16384,
    OPTION_PROMPT_BYTES = 32768
};

typedef enum { DEVICE_CPU, DEVICE_CUDA } device_kind;
// When a run logs, evaluates or saves. Only saving knows EVERY_BEST.
typedef enum { EVERY_N_STEPS, EVERY_EPOCH, EVERY_NEVER, EVERY_BEST } strategy;

// A field that was not given holds its default. Where the default depends on the machine or the
// model, that is zero or "". Fields marked * also depend on a DeepSpeed or generation config:
// read them through settings/settings.h.
struct osp_options {
    int64_t memory_bytes, gpu_memory_bytes, threads, seed, max_length;
    double eval_fraction;
    column_map columns;
    char dataset_reader[OPTION_PATH_BYTES];
    int64_t ranks;      // an engine's own copies hold how many there are
    int64_t zero_stage; // *
    bool tensor_parallel;
    device_kind device;
    bool dry_run;
    dtype quantize; // only if dtype_is_quantized
    char adapter[OPTION_PATH_BYTES], tokenizer[OPTION_PATH_BYTES], base_model[OPTION_PATH_BYTES];
    char offload_dir[OPTION_PATH_BYTES]; // *
    char deepspeed[OPTION_CONFIG_BYTES]; // * a path, or the configuration itself
    dtype dtype;                         // *
    bool bf16, fp16;                     // *

    int64_t batch_size, context_length, cache_tokens;
    char served_model_name[OPTION_KEYS_BYTES];
    char draft[OPTION_PATH_BYTES]; // a model, "self", "none", or "" to draft from the text
    stop_strings stop;
    int64_t max_new_tokens, min_new_tokens, top_k; // *
    double temperature, top_p, repetition_penalty; // *
    bool ignore_eos;                               // *
    int64_t no_repeat_ngram_size;                  // *
    double min_p;                                  // *
    char ignore_generation_keys[OPTION_KEYS_BYTES];
    bool continue_final_message, ignore_row_settings;
    // * Read these through settings_resolve_requests. Each JSON object may also be a path.
    bool do_sample;
    int64_t total_length, min_length, num_return_sequences, top_logprobs;
    double typical_p, frequency_penalty, presence_penalty;
    char system[OPTION_PROMPT_BYTES], json_schema[OPTION_PROMPT_BYTES];
    char chat_template_kwargs[OPTION_CONFIG_BYTES];
    char logit_bias[OPTION_PATH_BYTES], generation_config[OPTION_PATH_BYTES];

    // * These make the recipe.
    double learning_rate, weight_decay, max_grad_norm, adam_beta1, adam_beta2, adam_epsilon;
    double warmup_steps, warmup_ratio, num_train_epochs;
    schedule_kind lr_scheduler_type;
    moment_format optim;
    int64_t max_steps, per_device_train_batch_size, gradient_accumulation_steps;
    bool no_shuffle, packing;
    lora_settings lora;

    bool gradient_checkpointing, resume, overwrite_output_dir;
    strategy logging_strategy, eval_strategy;
    double logging_steps;
    bool logging_first_step, tensorboard;
    char logging_dir[OPTION_PATH_BYTES];
    double eval_steps, eval_delay;
    bool eval_on_start, load_best_model_at_end;
    metric_kind metric_for_best_model;
    bool greater_is_better; // only if given
    int64_t early_stopping_patience;
    double early_stopping_threshold;
    strategy save_strategy;   // EVERY_NEVER also turns off saving by the clock
    double save_steps;        // 0: never by steps
    double save_minutes;      // 0: never by the clock
    int64_t save_total_limit; // 0: keep all
    dtype save_dtype;         // only if given

    trainer_arguments trainer;
    bool given[OPTION_LIMIT]; // by row of the table
};

// All defaults.
void options_init(osp_options *options);

#define OPTION_GIVEN(options, field) option_given(options, offsetof(osp_options, field))
bool option_given(const osp_options *options, size_t field_offset);
// The flag behind a field, without its dashes.
const char *option_name(size_t field_offset);

// osp_set_option: changes a generation option, or with a NULL value takes it from `original`.
bool options_override(osp_options *options, const osp_options *original, const char *name,
                      const char *value, osp_error *error);
