// The requests of an engine, from their submission until they are freed.
//
// 1. Together they hold at most `holding_bytes`. New ones are refused before that is reached, and
//    new choices wait. If those that run still grow past it, the largest request fails.
// 2. A free slot goes to the request with the fewest running choices, and among those the oldest.
// 3. During a pass, requests may be added, read, cancelled and freed. The scheduler and the memory
//    that it points to are left alone until the pass is over.
#pragma once

#include "requests/request.h"

typedef struct request_queue {
    scheduler *scheduler; // NULL while no request can run
    int64_t holding_bytes;
    osp_request *first; // oldest
    bool is_in_pass;
} request_queue;

// Takes over a request that has been read, or has failed. Fails if there is no room for its
// choices; the request is then still the caller's.
bool queue_add(request_queue *self, osp_request *added, osp_error *error);
int64_t queue_unfinished(const request_queue *self);

// One pass, and then `check` on what it read. If either fails, so do all that were unfinished.
typedef bool pass_check(void *context, osp_error *error);
bool queue_advance(request_queue *self, pass_check *check, void *context, osp_error *error);

void queue_cancel(osp_request *request);
void queue_remove(osp_request *request);
// Frees all requests, and closes the scheduler.
void queue_close(request_queue *self);
