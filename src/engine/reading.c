// Reading a job's rows within the budget, and handing them to the other ranks.
#include "base/machine.h"
#include "base/streams.h"
#include "engine/engine.h"

// Rows are read with at least this much, so that a refusal can name the exact minimum.
#define LEAST_READING_BYTES (32 * MIB)
// What reading one row beside a placement may take.
#define READER_BYTES (4 * MIB)
#define READER_BYTES_PER_ROW_BYTE 192

void engine_begin_job(osp_engine *self) {
    reserve_standard_streams();
    self->reading_bytes = 0;
    buffer_truncate(&self->assumptions, 0);
}

int64_t engine_loading_bytes(const osp_engine *self) {
    return max64(self->budget_bytes - engine_standing_bytes(self), LEAST_READING_BYTES);
}

int64_t engine_reading_bytes(int64_t row_bytes) {
    return READER_BYTES + READER_BYTES_PER_ROW_BYTE * row_bytes;
}

static bool fits_beside_placement(const osp_engine *self, int64_t row_bytes) {
    return engine_reading_bytes(row_bytes) <=
           self->budget_bytes - self->plan.memory_bytes + self->planned.reading_bytes;
}

static bool next_row(void *context, const char **json) {
    row_feed *feed = context;
    if (!feed->given->next(feed->given->context, json))
        return false;
    return !*json || fits_beside_placement(feed->engine, (int64_t)strlen(*json)) ||
           engine_unplace(feed->engine, &feed->failure);
}

bool engine_feed(osp_engine *self, const osp_rows *rows, row_feed *feed, osp_error *error) {
    if (!rows || (!rows->path && !rows->next))
        return FAIL(error, OSP_ERROR_USAGE, "no rows were given");
    *feed = (row_feed){.rows = *rows, .engine = self, .given = rows};
    if (!rows->path)
        feed->rows = (osp_rows){.next = next_row, .context = feed};
    if ((rows->path || !self->encoder || !fits_beside_placement(self, 0)) &&
        !engine_unplace(self, error))
        return false;
    if (!engine_load_text(self, error))
        return false;
    feed->memory_bytes = engine_loading_bytes(self);
    return true;
}

bool engine_limit_feed(osp_engine *self, row_feed *feed, osp_error *error) {
    self->reading_bytes = READER_BYTES;
    feed->memory_bytes = self->budget_bytes - engine_standing_bytes(self);
    return engine_least_to_start(self) <= self->budget_bytes ||
           engine_refuse_budget(self, engine_least_to_start(self), false, error);
}

bool engine_fed(osp_engine *self, const row_feed *feed, bool done, int64_t least_bytes,
                osp_error *error) {
    self->reading_bytes = max64(self->reading_bytes, least_bytes);
    release_free_heap();
    if (feed->failure.status != OSP_OK)
        *error = feed->failure;
    if (!done && error->status == OSP_ERROR_BUDGET && least_bytes > feed->memory_bytes) {
        osp_error row = *error;
        (void)engine_refuse_budget(self, engine_least_to_start(self), false, error);
        error_prefix(error, "%s", row.message);
    }
    return done;
}

static bool assume_samples(osp_engine *self, int64_t rows, samples *assumed, osp_error *error) {
    int64_t length = engine_max_length(self);
    *assumed = (samples){.facts = {.rows = rows, .longest_row = length, .tokens = rows * length},
                         .count = rows,
                         .most_rows = 1,
                         .most_tokens = length};
    buffer_format(&self->assumptions, "%lld rows of %lld tokens", (long long)rows,
                  (long long)length);
    return engine_load_text(self, error);
}

bool engine_open_source(osp_engine *self, row_feed *feed, dataset_source *source,
                        osp_error *error) {
    *source = (dataset_source){&feed->rows, self->encoder, engine_max_length(self),
                               feed->memory_bytes, .observer = &self->observer};
    return !feed->rows.path || (source->threads = pool_open(self->threads, error));
}

static bool build_samples(osp_engine *self, const osp_rows *rows, bool packing, bool may_be_empty,
                          samples *read, osp_error *error) {
    row_feed feed;
    dataset_source source;
    if (!engine_feed(self, rows, &feed, error) || !engine_open_source(self, &feed, &source, error))
        return false;
    source.may_be_empty = may_be_empty;
    bool done = samples_build(read, &source, packing, self->io, self->spill_folder.text, error);
    pool_close(source.threads);
    return engine_fed(self, &feed, done, read->facts.minimum_memory_bytes, error);
}

bool engine_read_own_samples(osp_engine *self, const osp_rows *rows, samples *read,
                             osp_error *error) {
    return build_samples(self, rows, false, self->comm, read, error);
}

// What the other ranks do while rank 0 reads.
static bool stand_by(osp_engine *self, osp_error *error) {
    return self->encoder || (engine_unplace(self, error) && engine_load_text(self, error));
}

static bool carry(void *context, void *data, int64_t bytes, osp_error *error) {
    return comm_share(context, "handing out rows", data, bytes, error);
}

static bool share_spool(osp_engine *self, spool **records, osp_error *error) {
    return (engine_leads(self) ||
            (*records = spool_open(self->io, self->spill_folder.text, error))) &&
           spool_mirror(*records, engine_leads(self), carry, self->comm, error);
}

static bool share_samples(osp_engine *self, samples *read, bool packing, osp_error *error) {
    samples figures = *read;
    if (!carry(self->comm, &figures, sizeof figures, error))
        return false;
    figures.data = read->data;
    figures.packs = read->packs;
    *read = figures;
    if (self->options.dry_run)
        return true;
    return (engine_leads(self) ||
            (read->data = dataset_open(self->io, self->spill_folder.text, error))) &&
           spool_mirror(read->data->records, engine_leads(self), carry, self->comm, error) &&
           (!packing || share_spool(self, &read->packs, error));
}

bool engine_read_samples(osp_engine *self, const osp_rows *rows, bool packing, int64_t assumed_rows,
                         samples *read, osp_error *error) {
    bool done = !engine_leads(self) ? stand_by(self, error)
                : !rows && self->options.dry_run
                    ? assume_samples(self, assumed_rows, read, error)
                    : build_samples(self, rows, packing, false, read, error);
    return done && (!self->comm || share_samples(self, read, packing, error));
}

static bool assume_prompts(osp_engine *self, prompts *assumed, osp_error *error) {
    int64_t count = max64(self->options.batch_size, 1);
    int64_t length = min64(ASSUMED_PROMPT_TOKENS, self->model.shape.context / 2);
    *assumed = (prompts){.count = count, .tokens = count * length, .longest = length};
    buffer_format(&self->assumptions, "%lld prompt%s of %lld tokens", (long long)count,
                  count == 1 ? "" : "s", (long long)length);
    return engine_load_text(self, error);
}

static bool build_prompts(osp_engine *self, const osp_rows *rows, prompts *read, osp_error *error) {
    row_feed feed;
    // A chat goes on after a refusal, so it may not overstep the budget even to learn a minimum.
    if (!engine_feed(self, rows, &feed, error) ||
        (self->chat_bytes && !engine_limit_feed(self, &feed, error)))
        return false;
    encoder_set_continuing(self->encoder, self->options.continue_final_message);
    prompt_source source = {&feed.rows, self->encoder, self->model.shape.context, feed.memory_bytes,
                            &self->observer};
    bool done = prompts_build(read, &source, self->io, self->spill_folder.text, error);
    if (done && read->dropped_answers)
        notify(&self->observer,
               "%lld of the %lld rows end%s in the assistant's answer. The model is not shown it, "
               "and answers the turn before; --continue-final-message would continue it",
               (long long)read->dropped_answers, (long long)read->count,
               read->dropped_answers == 1 ? "s" : "");
    return engine_fed(self, &feed, done, read->minimum_memory_bytes, error);
}

static bool share_prompts(osp_engine *self, prompts *read, osp_error *error) {
    prompts figures = *read;
    if (!carry(self->comm, &figures, sizeof figures, error))
        return false;
    figures.records = read->records;
    *read = figures;
    return self->options.dry_run || share_spool(self, &read->records, error);
}

bool engine_read_prompts(osp_engine *self, const osp_rows *rows, prompts *read, osp_error *error) {
    bool done = !engine_leads(self)              ? stand_by(self, error)
                : !rows && self->options.dry_run ? assume_prompts(self, read, error)
                                                 : build_prompts(self, rows, read, error);
    return done && (!self->comm || share_prompts(self, read, error));
}
