#include "jobs/scored_rows.h"

#include "base/decimal.h"

#include <math.h>
#include <stdlib.h>

enum { LINE_BYTES_PER_TOKEN = 64 }; // its id and log-probability as text, with room to grow

typedef struct {
    int32_t id;
    float logprob;
} scored_token;

typedef struct {
    comm *ranks;
    spool *fields, *waiting;
    const osp_sink *sink;
    int64_t next_input, next_scored; // the rows that have no target count only as the former
    buffer record, tokens, line;
} score_writer;

int64_t scored_rows_bytes(const dataset_facts *facts, int64_t tokens) {
    return 2 * SPOOL_MEMORY_BYTES + 4 * facts->longest_fields_bytes +
           LINE_BYTES_PER_TOKEN * facts->longest_row + tokens * (int64_t)sizeof(float);
}

static bool keep_scores(score_writer *self, const batch *scored, osp_error *error) {
    for (const sequence *row = scored->rows; row < scored->rows + scored->count; row++) {
        buffer_truncate(&self->tokens, 0);
        for (int32_t i = 0; i < row->count; i++)
            if (row->targets[i] >= 0)
                BUFFER_PUSH(&self->tokens, scored_token, {row->targets[i], row->logprobs[i]});
        if (!buffer_check(&self->tokens, error) ||
            !spool_append(self->waiting, self->tokens.data, (int64_t)self->tokens.size, error))
            return false;
    }
    return true;
}

// Of the next row that has targets, from the rank that scored it.
static bool fetch_scores(score_writer *self, osp_error *error) {
    const int64_t index = self->next_scored++;
    const int owner = (int)(index % comm_ranks(self->ranks));
    return (owner != comm_rank(self->ranks) ||
            spool_read(self->waiting, index / comm_ranks(self->ranks), &self->tokens, error)) &&
           comm_share_buffer(self->ranks, owner, "a row's scores", &self->tokens, error);
}

static void append_number(buffer *line, const char *before, double number) {
    buffer_format(line, "%s%s", before, isfinite(number) ? decimal_round(number, 9).text : "null");
}

static bool write_row(score_writer *self, const char *fields, osp_error *error) {
    const scored_token *tokens = BUFFER_ITEMS(&self->tokens, scored_token);
    const int64_t count = BUFFER_COUNT(&self->tokens, scored_token);
    buffer *line = &self->line;
    double loss = 0;
    for (int64_t i = 0; i < count; i++)
        loss -= tokens[i].logprob;
    buffer_truncate(line, 0);
    buffer_append(line, fields, strlen(fields) - strlen("}"));
    append_number(line, line->size > strlen("{") ? ",\"loss\":" : "\"loss\":",
                  count ? loss / (double)count : NAN);
    buffer_append_text(line, ",\"token_ids\":[");
    for (int64_t i = 0; i < count; i++)
        buffer_format(line, "%s%d", i ? "," : "", tokens[i].id);
    buffer_append_text(line, "],\"logprobs\":[");
    for (int64_t i = 0; i < count; i++)
        append_number(line, i ? "," : "", tokens[i].logprob);
    buffer_append_text(line, "]}");
    return buffer_check(line, error) &&
           (!self->sink->row || self->sink->row(self->sink->context, line->data) ||
            stopped_on_request(error));
}

// Writes the rows before the first that some rank has yet to score.
static bool take_pass(void *context, const batch *scored, int64_t next_own, osp_error *error) {
    score_writer *self = context;
    int64_t negated = -next_own;
    if (!keep_scores(self, scored, error) ||
        !comm_most(self->ranks, "scored rows", &negated, 1, error))
        return false;
    for (; self->next_input < spool_count(self->fields); self->next_input++) {
        if (!spool_read(self->fields, self->next_input, &self->record, error))
            return false;
        const bool has_targets = *self->record.data;
        if (has_targets && self->next_scored >= -negated)
            break;
        buffer_truncate(&self->tokens, 0);
        if ((has_targets && !fetch_scores(self, error)) ||
            !write_row(self, self->record.data + 1, error))
            return false;
    }
    return true;
}

bool evaluate_each(model *scorer, samples *all, batch *room, spool *waiting, const osp_sink *sink,
                   const osp_observer *observer, osp_score *score, osp_error *error) {
    score_writer self = {scorer->comm, all->fields, waiting, .sink = sink};
    const pass_listener listener = {malloc((size_t)scorer->geometry.chunk_tokens * sizeof(float)),
                                    take_pass, &self};
    const bool done = (listener.logprobs || FAIL_MEMORY(error)) &&
                      evaluate(scorer, all, room, &listener, observer, score, NULL, error);
    free(listener.logprobs);
    buffer_free(&self.record);
    buffer_free(&self.tokens);
    buffer_free(&self.line);
    return done;
}
