#include "requests/queue.h"

#define EACH_REQUEST(queue) for (osp_request *each = (queue)->first; each; each = each->next)

static int64_t measure_all(request_queue *self) {
    int64_t bytes = 0;
    EACH_REQUEST(self) {
        request_measure(each);
        bytes += each->held_bytes;
    }
    return bytes;
}

// Carries out the failures and removals so far. Only those in a pass wait for its end, since any
// number of others may come and go during a long one.
static void settle(request_queue *self) {
    for (osp_request **link = &self->first; *link;) {
        osp_request *each = *link;
        const bool is_busy = self->is_in_pass && each->running;
        if (!is_busy && (request_has_failed(each) || each->is_abandoned || each->gave_last_event))
            request_drop_choices(each, self->scheduler);
        if (!is_busy && each->is_abandoned) {
            *link = each->next;
            request_free(each);
        } else {
            link = &each->next;
        }
    }
}

// ---- Coming and going

static bool refuse_size(const request_queue *self, osp_error *error) {
    return FAIL(error, OSP_ERROR_BUDGET,
                "the request and its answer need more than the %s that --memory leaves for all "
                "requests",
                size_format(self->holding_bytes).text);
}

bool queue_add(request_queue *self, osp_request *added, osp_error *error) {
    request_measure(added);
    if (request_has_failed(added))
        request_drop_choices(added, NULL);
    else if (added->held_bytes > self->holding_bytes / 2 ||
             added->held_bytes + request_least_bytes(added) > self->holding_bytes)
        return refuse_size(self, error);
    else if (measure_all(self) + added->held_bytes > self->holding_bytes / 4 * 3)
        return FAIL(error, OSP_ERROR_BUSY,
                    "other requests hold the memory that this one needs; try again later");
    osp_request **link = &self->first;
    while (*link)
        link = &(*link)->next;
    *link = added;
    added->queue = self;
    return true;
}

int64_t queue_unfinished(const request_queue *self) {
    int64_t count = 0;
    EACH_REQUEST(self) {
        count += !request_has_ended(each);
    }
    return count;
}

void queue_cancel(osp_request *request) {
    if (!request_has_ended(request))
        error_set(&request->failure, OSP_ERROR_STOPPED, "the request was cancelled");
    settle(request->queue);
}

void queue_remove(osp_request *request) {
    request->is_abandoned = true;
    queue_cancel(request);
}

void queue_close(request_queue *self) {
    while (self->first)
        queue_remove(self->first);
    scheduler_close(self->scheduler);
    self->scheduler = NULL;
}

// ---- A pass

static osp_request *next_to_start(const request_queue *self) {
    osp_request *best = NULL;
    EACH_REQUEST(self) {
        if (!request_has_failed(each) && each->started < each->choice_count &&
            (!best || each->running < best->running))
            best = each;
    }
    return best;
}

static void start_choices(request_queue *self) {
    int64_t promised = 0;
    EACH_REQUEST(self) {
        promised += each->promised_bytes;
    }
    for (osp_request *next;
         scheduler_free_slots(self->scheduler) && (next = next_to_start(self));) {
        promised += request_next_promise(next);
        if (promised > self->holding_bytes && !scheduler_is_idle(self->scheduler))
            return;
        request_start_choice(next, self->scheduler);
    }
}

// A response that is being sent cannot be taken back, so only choices are.
static void keep_to_budget(request_queue *self) {
    while (measure_all(self) > self->holding_bytes) {
        osp_request *largest = NULL;
        EACH_REQUEST(self) {
            if (each->started && (!largest || each->held_bytes > largest->held_bytes))
                largest = each;
        }
        if (!largest)
            return;
        refuse_size(self, &largest->failure);
        settle(self);
    }
}

static bool run_pass(request_queue *self, pass_check *check, void *context, osp_error *error) {
    self->is_in_pass = true;
    const bool done = scheduler_step(self->scheduler, error) && check(context, error);
    self->is_in_pass = false;
    EACH_REQUEST(self) {
        if (!done && !request_has_ended(each))
            each->failure = *error;
        if (each->running)
            request_note_progress(each);
    }
    return done;
}

bool queue_advance(request_queue *self, pass_check *check, void *context, osp_error *error) {
    if (!queue_unfinished(self))
        return true;
    measure_all(self);
    start_choices(self);
    settle(self);
    keep_to_budget(self);
    const bool done = run_pass(self, check, context, error);
    settle(self);
    return done;
}
