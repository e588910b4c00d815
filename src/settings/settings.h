// What a job runs with: the options, merged with a DeepSpeed configuration and with the model's
// generation defaults.
#pragma once

#include "formats/deepspeed.h"
#include "generate/rules.h"
#include "settings/options.h"

typedef enum { SETTINGS_FOR_INFERENCE, SETTINGS_FOR_TRAINING } settings_purpose;

enum { ZERO_STAGE_BY_PLAN = -1 };

typedef struct {
    bool dtype_chosen; // false only for inference, which then uses the checkpoint's type
    dtype dtype;
    char offload_dir[OPTION_PATH_BYTES]; // "": the default
    bool optimizer_on_disk;              // master weights and moments, whatever the budget allows
    bool parameters_on_disk;
    bool optimizer_off_gpu, parameters_off_gpu, unpinned;
    int zero_stage;        // or ZERO_STAGE_BY_PLAN
    double optimizer_rate; // which a DeepSpeed scheduler may replace
    recipe recipe;         // zeroed for inference; else ready for recipe_settle
} settings;

// "auto" and missing keys come from the options; a value in the file replaces an option's default
// and is an error beside an option that says otherwise. For inference, keys that only concern
// training are never an error. Keys that were not needed are named in one notice.
bool settings_resolve(settings *self, const osp_options *options, settings_purpose purpose,
                      const osp_observer *observer, osp_error *error);
// The same, for a file that has been read.
bool settings_merge(settings *self, const osp_options *options, const deepspeed_config *file,
                    settings_purpose purpose, const osp_observer *observer, osp_error *error);
// As --fp16 would, unless a flag or a DeepSpeed configuration has had a say.
void settings_train_in_f16_by_default(settings *self, const osp_options *options);
// Where the file's scheduler takes its rates from the optimizer's, gives it another such rate.
void settings_follow_rate(schedule *rates, const deepspeed_config *file, double optimizer_rate);

// Options over generation_config.json over config.json. Either file may be NULL, and `self` borrows
// its lists from them. A key that would change the tokens, and that is not applied, is an error.
bool settings_resolve_sampling(sampling *self, const osp_options *options,
                               json_object *generation_config, json_object *model_config,
                               const osp_observer *observer, osp_error *error);

// The same, for requests, which also have --generation-config and may turn sampling on.
typedef struct {
    const osp_options *options;
    json_object *given_keys; // come before those of the files; may be NULL
    json_object *generation_config, *model_config;
    bool samples_anyway; // where decoding would be greedy
} sampling_sources;

bool settings_resolve_sampling_from(sampling *self, const sampling_sources *sources,
                                    const osp_observer *observer, osp_error *error);

// All that a job's requests share but their tokenizer. It borrows from both files. Close it
// whatever the outcome.
bool settings_resolve_requests(request_defaults *self, const osp_options *options,
                               json_object *generation_config, json_object *model_config,
                               int64_t vocabulary, const osp_observer *observer, osp_error *error);
