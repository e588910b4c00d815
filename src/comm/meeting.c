// Meetings, at which the ranks compare notes and learn of each other's failures.
#include "base/sizes.h"
#include "comm/internal.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

void comm_raise_alarm(comm *self) {
    if (!self || !self->link || self->alarmed)
        return;
    self->raised_alarm = self->alarmed = true;
    for (int shift = 1; shift < self->ranks; shift++)
        self->link->send(self->link, WAITING_CHANNEL, comm_neighbor(self, shift), TAG_ALARM, NULL,
                         0);
    comm_wait(self, WAITING_CHANNEL); // an empty message completes without a matching receive
}

bool comm_is_alarmed(comm *self) {
    if (!self || !self->link)
        return false;
    return self->alarmed = self->alarmed || self->link->has_message(self->link, TAG_ALARM);
}

static void clear_alarms(comm *self) {
    for (int rank = 0; rank < self->ranks; rank++)
        if (rank != self->rank && self->present[rank].raised_alarm)
            self->link->receive(self->link, WAITING_CHANNEL, rank, TAG_ALARM, NULL, 0);
    comm_wait(self, WAITING_CHANNEL);
    self->raised_alarm = self->alarmed = false;
}

// The rank whose error to report, or -1. A real failure goes before a stop, which it may have
// caused.
static int first_to_fail(const comm *self) {
    int stopped = -1;
    for (int rank = 0; rank < self->ranks; rank++) {
        osp_status status = self->present[rank].status;
        if (status != OSP_OK && status != OSP_ERROR_STOPPED)
            return rank;
        if (status == OSP_ERROR_STOPPED && stopped < 0)
            stopped = rank;
    }
    return stopped;
}

static bool judge(comm *self, const osp_error *own, osp_error *verdict) {
    int failed = first_to_fail(self);
    if (failed >= 0) {
        *verdict = *own;
        comm_broadcast(self, failed, verdict, sizeof *verdict);
        if (failed > 0)
            error_prefix(verdict, "rank %d", failed);
        return false;
    }
    for (int rank = 1; rank < self->ranks; rank++)
        if (self->present[rank].topic != self->present[0].topic)
            return FAIL(verdict, OSP_ERROR_USAGE,
                        "ranks 0 and %d are doing different things; every rank must make the same "
                        "calls, with the same options",
                        rank);
    return true;
}

static bool attend(comm *self, const char *topic, attendance mine, const osp_error *own) {
    if (self->failure.status != OSP_OK)
        return false;
    mine.topic = XXH3_64bits(topic, strlen(topic));
    mine.status = own->status;
    if (!self->link) {
        for (int rank = 0; rank < self->ranks; rank++) {
            self->present[rank] = mine;
            self->present[rank].host = rank;
        }
        return judge(self, own, &self->failure);
    }
    mine.host = self->link->host;
    mine.raised_alarm = self->raised_alarm;
    self->link->all_gather(self->link, WAITING_CHANNEL, &mine, self->present, sizeof mine);
    self->sent_bytes += (self->ranks - 1) * (int64_t)sizeof mine;
    comm_wait(self, WAITING_CHANNEL);
    clear_alarms(self);
    for (int rank = 0; rank < self->ranks; rank++)
        self->closed |= self->present[rank].closing;
    bool agreed = judge(self, own, &self->failure);
    if (self->link->check(self->link, &self->failure))
        return agreed;
    self->closed = true;
    return false;
}

bool comm_meet(comm *self, const char *topic, rank_note mine, osp_error *error) {
    if (!self || attend(self, topic, (attendance){.note = mine}, &(osp_error){0}))
        return true;
    *error = self->failure;
    return false;
}

const rank_note *comm_note(const comm *self, int rank) {
    return &self->present[rank].note;
}

bool comm_is_on_this_host(const comm *self, int rank) {
    return self->present[rank].host == self->present[self->rank].host;
}

bool comm_most(comm *self, const char *topic, int64_t *counts, int count, osp_error *error) {
    rank_note mine = {0};
    memcpy(mine.counts, counts, (size_t)count * sizeof *counts);
    if (!comm_meet(self, topic, mine, error))
        return false;
    for (int rank = 0; self && rank < self->ranks; rank++)
        for (int i = 0; i < count; i++)
            counts[i] = max64(counts[i], comm_note(self, rank)->counts[i]);
    return true;
}

bool comm_sum(comm *self, const char *topic, double *reals, int count, osp_error *error) {
    rank_note mine = {0};
    memcpy(mine.reals, reals, (size_t)count * sizeof *reals);
    if (!comm_meet(self, topic, mine, error))
        return false;
    for (int rank = 0; self && rank < self->ranks; rank++)
        for (int i = 0; i < count; i++)
            reals[i] = (rank ? reals[i] : 0) + comm_note(self, rank)->reals[i];
    return true;
}

static bool share_from(comm *self, int from, const char *topic, void *data, int64_t bytes,
                       osp_error *error) {
    if (!comm_meet(self, topic, (rank_note){0}, error))
        return false;
    comm_broadcast(self, from, data, bytes);
    return !self || !self->link || self->link->check(self->link, error);
}

bool comm_share(comm *self, const char *topic, void *data, int64_t bytes, osp_error *error) {
    return share_from(self, 0, topic, data, bytes, error);
}

bool comm_share_buffer(comm *self, int from, const char *topic, buffer *data, osp_error *error) {
    const bool receives = from != comm_rank(self);
    if (receives)
        buffer_truncate(data, 0);
    int64_t bytes = (int64_t)data->size;
    if (!comm_most(self, topic, &bytes, 1, error))
        return false;
    if (receives)
        buffer_extend(data, (size_t)bytes);
    return buffer_check(data, error) && share_from(self, from, topic, data->data, bytes, error);
}

bool comm_vote(comm *self, const char *topic, bool done, osp_error *error) {
    if (!self)
        return done;
    bool was_told = self->failure.status != OSP_OK;
    if (!done && !was_told)
        comm_raise_alarm(self);
    bool agreed = attend(self, topic, (attendance){0}, done ? &(osp_error){0} : error);
    if (!agreed && (done || !was_told))
        *error = self->failure;
    return agreed;
}

bool comm_conclude(comm *self, bool done, osp_error *error) {
    bool agreed = comm_vote(self, "concluding", done, error);
    if (self && !self->closed)
        self->failure.status = OSP_OK;
    return agreed;
}

void comm_close(comm *self) {
    if (self && self->link) {
        osp_error reason;
        error_set(&reason, OSP_ERROR_STOPPED, "the engine was closed on one rank before the rest");
        attend(self, "closing", (attendance){.closing = true}, &reason);
        self->link->close(self->link);
    }
    free(self);
}
