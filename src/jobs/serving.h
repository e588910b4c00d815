// A model that is placed for requests which are yet to come, and the queue that runs them.
#pragma once

#include "jobs/generation_session.h"
#include "requests/queue.h"

// It points into itself, so it must not be moved.
typedef struct {
    generation_session *generation;
    request_reader reader;
    request_queue queue; // it has a scheduler while the model is placed for it
    int64_t callers_bytes;
    osp_request_limits limits;
} serving_session;

void serving_open(serving_session *self, generation_session *session);
// Frees the requests that are left. Also takes one that is all zeros.
void serving_close(serving_session *self);

// Places the model, unless it is placed for this. A dry run only plans. For the requests of a
// `batch_file`, of which nobody waits for any one, only the total time counts.
bool serving_start(serving_session *self, const prompts *batch_file, osp_error *error);
// Reads the weights that stay in memory, if all do, so that the first request need not.
bool serving_warm_up(serving_session *self, osp_error *error);
// Before any other job, which may place the model anew. Fails while a request is unfinished.
bool serving_stop(serving_session *self, osp_error *error);

osp_request *serving_submit(serving_session *self, const char *json, osp_error *error);
// `form` has the request's id, its time, and is_in_batch.
osp_request *serving_submit_openai(serving_session *self, openai_form form, const char *url,
                                   const char *body, size_t bytes, osp_error *error);
bool serving_advance(serving_session *self, osp_error *error);
