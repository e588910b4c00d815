// Generating from a set of prompts, to a sink or to a file, and the plan for a chat.
#pragma once

#include "jobs/generation_session.h"

bool generation_to_sink(generation_session *self, const osp_rows *rows, const osp_sink *sink,
                        osp_error *error);
// `steps_trained` tells the model from the one in its files, so that a later run cannot resume
// with that.
bool generation_to_file(generation_session *self, const osp_rows *rows, const char *path,
                        bool resume, int64_t steps_trained, osp_error *error);
// After a generation has failed on all ranks.
void generation_recover(generation_session *self);

// Sets memory aside for the caller's conversation, which may then grow to `most_bytes` of JSON.
bool generation_plan_chat(generation_session *self, size_t *most_bytes, osp_error *error);
