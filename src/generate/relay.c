#include "generate/relay.h"

#include <math.h>

// A meeting makes ranks wait for the end of the slowest one's pass, so they are many passes apart.
#define PASSES_BETWEEN_MEETINGS 20
#define LEAST_SECONDS_APART 0.5
#define MOST_SECONDS_APART 120

typedef struct {
    const generation *job;
    comm *ranks;
    spool *waiting; // of this rank's finished rows: the size of the text, the text, the JSON
    const generation_counts *counts;
    buffer text, record;
    int64_t emitted;
    double pass_began_at, pass_seconds, meeting_at;
    osp_error failure;
} relay;

prompts prompts_of_rank(const prompts *all, int rank, int ranks) {
    prompts own = *all;
    own.first += rank;
    own.skipped = ranks - 1;
    own.count = share_of(all->count, rank, ranks).count;
    own.tokens = min64(all->tokens, own.count * all->longest);
    return own;
}

// A lone prompt is rank 0's, and need not wait for anything.
static bool streams(const relay *self) {
    return self->job->prompts->count == 1 && !comm_rank(self->ranks);
}

static bool keep_text(void *context, const char *text, size_t bytes) {
    relay *self = context;
    const osp_sink *sink = self->job->sink;
    buffer_append(&self->text, text, bytes);
    return !streams(self) || !sink->text || sink->text(sink->context, text, bytes);
}

static bool keep_row(void *context, const char *json) {
    relay *self = context;
    int64_t text_bytes = (int64_t)self->text.size;
    bool kept = buffer_check(&self->text, &self->failure) &&
                spool_write(self->waiting, &text_bytes, sizeof text_bytes, &self->failure) &&
                spool_write(self->waiting, self->text.data, text_bytes, &self->failure) &&
                spool_append(self->waiting, json, (int64_t)strlen(json) + 1, &self->failure);
    buffer_truncate(&self->text, 0);
    return kept;
}

static bool emit_next(relay *self, osp_error *error) {
    const osp_sink *sink = self->job->sink;
    buffer *record = &self->record;
    const int owner = (int)(self->emitted % comm_ranks(self->ranks));
    if ((owner == comm_rank(self->ranks) &&
         !spool_read(self->waiting, self->emitted / comm_ranks(self->ranks), record, error)) ||
        !comm_share_buffer(self->ranks, owner, "a row", record, error))
        return false;
    self->emitted++;
    int64_t text_bytes;
    memcpy(&text_bytes, record->data, sizeof text_bytes);
    const char *text = record->data + sizeof text_bytes;
    return ((!text_bytes || !sink->text || streams(self) ||
             sink->text(sink->context, text, (size_t)text_bytes)) &&
            (!sink->row || sink->row(sink->context, text + text_bytes))) ||
           stopped_on_request(error);
}

static bool pool_rows(relay *self, osp_error *error) {
    enum { FINISHED, NEW_TOKENS, PASS_SECONDS };
    rank_note mine = {.counts = {spool_count(self->waiting), self->counts->new_tokens}};
    mine.reals[PASS_SECONDS] = self->pass_seconds;
    if (!comm_meet(self->ranks, "pooling rows", mine, error))
        return false;
    osp_progress progress = {"generating", "rows", .total = self->job->prompts->count};
    int64_t ready = progress.total;
    double apart = LEAST_SECONDS_APART;
    for (int rank = 0; rank < comm_ranks(self->ranks); rank++) {
        const rank_note *each = comm_note(self->ranks, rank);
        ready = min64(ready, each->counts[FINISHED] * comm_ranks(self->ranks) + rank);
        progress.done += each->counts[FINISHED];
        progress.tokens += each->counts[NEW_TOKENS];
        apart = fmax(apart, PASSES_BETWEEN_MEETINGS * each->reals[PASS_SECONDS]);
    }
    while (self->emitted < ready)
        if (!emit_next(self, error))
            return false;
    notify_progress(self->job->setup.observer, progress);
    self->meeting_at = monotonic_seconds() + fmin(apart, MOST_SECONDS_APART);
    return true;
}

static void after_pass(void *context, const osp_progress *own_progress) {
    relay *self = context;
    double now = monotonic_seconds();
    (void)own_progress;
    self->pass_seconds = now - self->pass_began_at;
    if (now >= self->meeting_at && self->failure.status == OSP_OK)
        (void)pool_rows(self, &self->failure);
    self->pass_began_at = monotonic_seconds();
}

static bool should_stop(void *context) {
    relay *self = context;
    return self->failure.status != OSP_OK ||
           !may_continue(self->job->setup.observer, &(osp_error){0});
}

bool generate_divided(const generation *job, comm *ranks, spool *waiting, generation_counts *counts,
                      osp_error *error) {
    relay self = {job, ranks, waiting, counts, .pass_began_at = monotonic_seconds()};
    prompts own = prompts_of_rank(job->prompts, comm_rank(ranks), comm_ranks(ranks));
    generation part = *job;
    part.prompts = &own;
    part.sink = &(osp_sink){&self, keep_row, keep_text};
    part.setup.observer =
        &(osp_observer){&self, .progress = after_pass, .should_stop = should_stop};
    bool done = generate(&part, counts, error);
    // A prompt that was too long fails the call only once every row is out.
    self.pass_seconds = 0;
    while (spool_count(waiting) == own.count && self.emitted < job->prompts->count &&
           self.failure.status == OSP_OK && may_continue(job->setup.observer, &self.failure))
        (void)pool_rows(&self, &self.failure);
    if (self.failure.status != OSP_OK)
        *error = self.failure;
    buffer_free(&self.text);
    buffer_free(&self.record);
    return done && self.failure.status == OSP_OK;
}
