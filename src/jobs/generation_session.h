// What the jobs that generate share: the defaults of their requests, and their scheduler's parts.
#pragma once

#include "generate/generate.h"
#include "placing/placed_model.h"

// It holds no memory of its own, so there is nothing to close.
typedef struct {
    runtime *runtime;
    loaded_model *loaded;
    placed_model *placed;
    path_text model_name;     // as the user gave it
    generation_counts counts; // of all calls so far
} generation_session;

void generation_open(generation_session *self, placed_model *placed, const char *model_name);

// Prepares the model and its draft. Notices go to `told`. Close the defaults whatever the outcome.
bool generation_begin(generation_session *self, request_defaults *defaults,
                      const osp_observer *told, osp_error *error);
scheduler_setup generation_setup(const generation_session *self);

// These two come once the tokenizer is loaded.
bool generation_complete_defaults(const generation_session *self, bool is_chat,
                                  request_defaults *defaults, osp_error *error);
bool generation_check_reply_format(generation_session *self, osp_error *error);

// All of that, and loading the tokenizer, for requests that may be conversations.
bool generation_open_defaults(generation_session *self, request_defaults *defaults,
                              const osp_observer *told, osp_error *error);
