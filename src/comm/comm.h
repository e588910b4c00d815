// Communication between the ranks of one job. A NULL comm is a process on its own, for which all
// but the exchanges work.
//
// A meeting is a small collective: a barrier at which all ranks share a few numbers and their
// status. An exchange moves bulk data between meetings. No failure leaves a rank waiting:
//
// 1. Every run of exchanges follows a meeting, and a rank that has begun a run goes through with
//    it. If it fails meanwhile it raises the alarm, and then all hurry through with empty messages.
// 2. Elsewhere, a rank that fails just returns, up to comm_conclude. That is a meeting too, and
//    stands in for whichever the others come to next. Theirs fails with this rank's error, and so
//    does each later one until they have concluded.
#pragma once

#include "base/buffer.h"
#include "base/error.h"
#include "base/sizes.h"

typedef struct comm comm;

// Joins the job if a launcher started this process. `ranks` is 0, or what the user expects. With
// `pretend`, for a dry run, this is rank 0 of that many, and the others are taken to agree with it.
bool comm_open(comm **self, int64_t ranks, bool pretend, osp_error *error);
// The others' meetings fail from then on.
void comm_close(comm *self);

// From the launcher's environment variables; both are 0 without a launcher.
int comm_launched_rank(void);
int comm_launched_ranks(void);
int comm_rank(const comm *self);
int comm_ranks(const comm *self);
// The memory that MPI adds to the process. Call it only after a meeting.
int64_t comm_memory_bytes(const comm *self);
int64_t comm_sent_bytes(const comm *self);
// False once MPI has failed.
bool comm_is_in_touch(const comm *self);

// ---- Meetings. All ranks name the same topic. ----

enum { NOTE_VALUES = 8 };

typedef union {
    int64_t counts[NOTE_VALUES];
    double reals[NOTE_VALUES];
} rank_note;

bool comm_meet(comm *self, const char *topic, rank_note mine, osp_error *error);
// What a rank brought to the latest meeting.
const rank_note *comm_note(const comm *self, int rank);
bool comm_is_on_this_host(const comm *self, int rank);
// All-reduce in place, to the maximum or to the sum. Sums are in the order of the ranks.
bool comm_most(comm *self, const char *topic, int64_t *counts, int count, osp_error *error);
bool comm_sum(comm *self, const char *topic, double *reals, int count, osp_error *error);
// A meeting, and a broadcast from rank 0.
bool comm_share(comm *self, const char *topic, void *data, int64_t bytes, osp_error *error);
// The same from any rank, whose buffer replaces those of the others.
bool comm_share_buffer(comm *self, int from, const char *topic, buffer *data, osp_error *error);

// A meeting that fails unless all ranks are `done`. All get the error of the first rank whose
// failure was its own.
bool comm_vote(comm *self, const char *topic, bool done, osp_error *error);
// The same, after which the ranks can meet again whatever the outcome.
bool comm_conclude(comm *self, bool done, osp_error *error);
void comm_raise_alarm(comm *self);
// Whether some rank has failed since the latest meeting, as far as this one has heard.
bool comm_is_alarmed(comm *self);

// ---- Exchanges ----

// Channels carry exchanges that go on while the caller computes. Their memory is in use until
// comm_wait. `whole` has `count` things of so many bytes each, of which each rank has its share.
enum { COMM_CHANNELS = 7 };
// All-gather: fills in the other ranks' shares.
void comm_start_gather(comm *self, int channel, void *whole, int64_t count, int64_t bytes);
// All-to-all: fills `parts` with this rank's share of every rank's `whole`, in the order of the
// ranks.
void comm_start_scatter(comm *self, int channel, const void *whole, void *parts, int64_t count,
                        int64_t bytes);
void comm_wait(comm *self, int channel);

// The rank `shift` places further round the ring of all ranks.
int comm_neighbor(const comm *self, int shift);
// Sends to that neighbor, and receives from the one as far back.
void comm_shift(comm *self, int shift, const void *out, int64_t out_bytes, void *in,
                int64_t in_bytes);

// These two send all their bytes even after an alarm.
void comm_broadcast(comm *self, int from, void *data, int64_t bytes);
void comm_send(comm *self, int from, int to, void *data, int64_t bytes);
