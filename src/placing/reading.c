#include "placing/reading.h"

#include "base/machine.h"
#include "base/streams.h"
#include "formats/row_sources.h"
#include "placing/internal.h"

// What reading one row beside a placement may take.
#define READER_BYTES (4 * MIB)
#define READER_BYTES_PER_ROW_BYTE 192

void placed_begin_job(placed_model *self) {
    reserve_standard_streams();
    self->reading_bytes = 0;
    buffer_truncate(&self->assumptions, 0);
}

int64_t row_reading_bytes(int64_t row_bytes) {
    return READER_BYTES + READER_BYTES_PER_ROW_BYTE * row_bytes;
}

bool placed_open_text(placed_model *self, osp_error *error) {
    return self->loaded->text.encoder ||
           (placed_release(self, error) && loaded_open_text(self->loaded, error));
}

// ---- Rows within the budget

// The caller's rows, behind a callback that releases the placement when a row needs its memory.
typedef struct {
    const osp_rows *rows;
    osp_rows callback;
    row_options options;
    int64_t memory_bytes; // that reading may take
    placed_model *placed;
    const osp_rows *given;
    osp_error failure; // of releasing the placement
} row_feed;

static bool fits_beside_placement(const placed_model *self, int64_t row_bytes) {
    return row_reading_bytes(row_bytes) <=
           self->budget_bytes - self->plan.memory_bytes + self->planned.reading_bytes;
}

static bool next_row(void *context, const char **json) {
    row_feed *feed = context;
    if (!feed->given->next(feed->given->context, json))
        return false;
    return !*json || fits_beside_placement(feed->placed, (int64_t)strlen(*json)) ||
           placed_release(feed->placed, &feed->failure);
}

static bool feed_open(placed_model *self, const osp_rows *rows, row_feed *feed, osp_error *error) {
    const bool are_paths = rows_are_paths(rows);
    const osp_options *options = &self->runtime->options;
    if (!are_paths && !(rows && rows->next))
        return FAIL(error, OSP_ERROR_USAGE, "no rows were given");
    *feed = (row_feed){.rows = are_paths ? rows : &feed->callback,
                       .callback = {.next = next_row, .context = feed},
                       .options = {&options->columns, are_paths, options->dataset_reader,
                                   &self->runtime->observer},
                       .placed = self,
                       .given = rows};
    if ((are_paths || !self->loaded->text.encoder || !fits_beside_placement(self, 0)) &&
        !placed_release(self, error))
        return false;
    if (!loaded_open_text(self->loaded, error))
        return false;
    feed->memory_bytes = loaded_reading_limit(self->loaded);
    return true;
}

// Reading may overstep a small budget, so that the plan can then name the exact minimum. This is
// for a job that has no plan, or that goes on after a refusal.
static bool feed_keep_to_budget(placed_model *self, row_feed *feed, osp_error *error) {
    self->reading_bytes = READER_BYTES;
    feed->memory_bytes = self->budget_bytes - loaded_standing_bytes(self->loaded);
    return placed_least_to_start(self) <= self->budget_bytes ||
           placed_refuse_budget(self, placed_least_to_start(self), false, error);
}

// Returns `done`. Where the feed or the budget was the cause of a failure, the error then says so.
static bool feed_finish(placed_model *self, const row_feed *feed, bool done, int64_t least_bytes,
                        osp_error *error) {
    self->reading_bytes = max64(self->reading_bytes, least_bytes);
    release_free_heap();
    if (feed->failure.status != OSP_OK)
        *error = feed->failure;
    if (!done && error->status == OSP_ERROR_BUDGET && least_bytes > feed->memory_bytes) {
        osp_error row = *error;
        (void)placed_refuse_budget(self, placed_least_to_start(self), false, error);
        error_prefix(error, "%s", row.message);
    }
    return done;
}

// ---- Samples

static bool assume_samples(placed_model *self, int64_t rows, samples *assumed, osp_error *error) {
    int64_t length = loaded_max_length(self->loaded);
    *assumed = (samples){.facts = {.rows = rows, .longest_row = length, .tokens = rows * length},
                         .count = rows,
                         .most_rows = 1,
                         .most_tokens = length};
    buffer_format(&self->assumptions, "%lld rows of %lld tokens", (long long)rows,
                  (long long)length);
    return loaded_open_text(self->loaded, error);
}

// A file gets threads to tokenize it, which the caller closes.
static bool open_source(placed_model *self, row_feed *feed, dataset_source *source,
                        osp_error *error) {
    *source = (dataset_source){
        feed->rows,         self->loaded->text.encoder,           loaded_max_length(self->loaded),
        feed->memory_bytes, .observer = &self->runtime->observer, .options = feed->options};
    return !rows_are_paths(feed->rows) ||
           (source->threads = pool_open(self->runtime->threads, error));
}

typedef enum { TO_SCORE, FOR_RUN, HELD_OUT, FOR_STEP } sample_use;

static bool build_samples(placed_model *self, const osp_rows *rows, sample_use use, samples *read,
                          osp_error *error) {
    row_feed feed;
    dataset_source source;
    if (!feed_open(self, rows, &feed, error) || !open_source(self, &feed, &source, error))
        return false;
    source.may_be_empty = use == FOR_STEP && self->runtime->comm;
    if (use == FOR_RUN || use == HELD_OUT) // --column may be meant for the training rows alone
        source.options.needs_columns = use == FOR_RUN;
    source.fields = read->fields;
    bool done =
        samples_build(read, &source, self->runtime->io, self->runtime->spill_folder.text, error);
    pool_close(source.threads);
    return feed_finish(self, &feed, done, read->facts.minimum_memory_bytes, error);
}

bool placed_read_own_samples(placed_model *self, const osp_rows *rows, samples *read,
                             osp_error *error) {
    return build_samples(self, rows, FOR_STEP, read, error);
}

static bool broadcast(void *context, void *data, int64_t bytes, osp_error *error) {
    return comm_share(context, "handing out rows", data, bytes, error);
}

static bool share_spool(placed_model *self, spool **records, osp_error *error) {
    return (runtime_is_leader(self->runtime) ||
            (*records = spool_open(self->runtime->io, self->runtime->spill_folder.text, error))) &&
           spool_mirror(*records, runtime_is_leader(self->runtime), broadcast, self->runtime->comm,
                        error);
}

static bool share_samples(placed_model *self, samples *read, bool packing, osp_error *error) {
    samples figures = *read;
    if (!broadcast(self->runtime->comm, &figures, sizeof figures, error))
        return false;
    figures.data = read->data;
    figures.packs = read->packs;
    figures.fields = read->fields;
    *read = figures;
    if (self->runtime->options.dry_run)
        return true;
    return (runtime_is_leader(self->runtime) ||
            (read->data =
                 dataset_open(self->runtime->io, self->runtime->spill_folder.text, error))) &&
           spool_mirror(read->data->records, runtime_is_leader(self->runtime), broadcast,
                        self->runtime->comm, error) &&
           (!packing || share_spool(self, &read->packs, error));
}

static bool read_on_leader(placed_model *self, const osp_rows *rows, sample_use use,
                           int64_t assumed_rows, samples *read, osp_error *error) {
    return !runtime_is_leader(self->runtime) ? placed_open_text(self, error)
           : !rows && self->runtime->options.dry_run
               ? assume_samples(self, assumed_rows, read, error)
               : build_samples(self, rows, use, read, error);
}

bool placed_read_samples(placed_model *self, const osp_rows *rows, int64_t assumed_rows,
                         samples *read, osp_error *error) {
    return read_on_leader(self, rows, TO_SCORE, assumed_rows, read, error) &&
           (!self->runtime->comm || share_samples(self, read, false, error));
}

bool placed_read_held_out(placed_model *self, const osp_rows *rows, samples *read,
                          osp_error *error) {
    return read_on_leader(self, rows, HELD_OUT, 0, read, error) &&
           (!self->runtime->comm || share_samples(self, read, false, error));
}

static bool hold_out(placed_model *self, samples *training, samples *held, osp_error *error) {
    const runtime *shared = self->runtime;
    if (!samples_hold_out(training, shared->options.eval_fraction, held, shared->io,
                          shared->spill_folder.text, error))
        return false;
    notify(&shared->observer, "Holding out %lld of the %lld rows for evaluation",
           (long long)held->count, (long long)held->count + training->count);
    return true;
}

static bool show_first_row(const placed_model *self, samples *training, osp_error *error) {
    buffer record = {0}, text = {0};
    bool done = spool_read(training->data->records, 0, &record, error);
    if (done)
        row_display_briefly(self->loaded->text.tokenizer, dataset_record_row(&record), &text);
    if ((done = done && buffer_check(&text, error)))
        notify(&self->runtime->observer, "The first row, with its ⟦targets⟧: %s", text.data);
    buffer_free(&record);
    buffer_free(&text);
    return done;
}

bool placed_read_training(placed_model *self, const osp_rows *rows, bool packing,
                          int64_t assumed_rows, samples *training, samples *held,
                          osp_error *error) {
    const runtime *shared = self->runtime;
    const bool holds_out = shared->options.eval_fraction > 0;
    if (!read_on_leader(self, rows, FOR_RUN, assumed_rows, training, error))
        return false;
    if (training->data &&
        ((holds_out && !hold_out(self, training, held, error)) ||
         !show_first_row(self, training, error) ||
         (packing && !samples_pack(training, loaded_max_length(self->loaded), shared->io,
                                   shared->spill_folder.text, error))))
        return false;
    return !shared->comm || (share_samples(self, training, packing, error) &&
                             (!holds_out || share_samples(self, held, false, error)));
}

bool placed_read_samples_and_fields(placed_model *self, const osp_rows *rows, int64_t assumed_rows,
                                    samples *read, osp_error *error) {
    const runtime *shared = self->runtime;
    if (rows && runtime_is_leader(shared) &&
        !(read->fields = spool_open(shared->io, shared->spill_folder.text, error)))
        return false;
    return placed_read_samples(self, rows, assumed_rows, read, error) &&
           (!shared->comm || shared->options.dry_run || share_spool(self, &read->fields, error));
}

bool placed_stream_tokens(placed_model *self, const osp_rows *rows, dataset_visitor *visit,
                          void *context, osp_error *error) {
    row_feed feed;
    dataset_source source;
    if (!feed_open(self, rows, &feed, error) || !feed_keep_to_budget(self, &feed, error) ||
        !open_source(self, &feed, &source, error))
        return false;
    dataset_facts facts = {0};
    bool done = dataset_stream(&source, visit, context, &facts, error);
    pool_close(source.threads);
    return feed_finish(self, &feed, done, facts.minimum_memory_bytes, error);
}

// ---- Prompts

static bool assume_prompts(placed_model *self, prompts *assumed, osp_error *error) {
    int64_t count = max64(self->runtime->options.batch_size, 1);
    int64_t length = min64(ASSUMED_PROMPT_TOKENS, self->loaded->model.shape.context / 2);
    *assumed = (prompts){.count = count, .tokens = count * length, .longest = length};
    buffer_format(&self->assumptions, "%lld prompt%s of %lld tokens", (long long)count,
                  count == 1 ? "" : "s", (long long)length);
    return loaded_open_text(self->loaded, error);
}

static bool build_prompts(placed_model *self, const osp_rows *rows, request_defaults *defaults,
                          prompts *read, osp_error *error) {
    row_feed feed;
    // A chat goes on after a refusal, so it may not overstep the budget even to learn a minimum.
    if (!feed_open(self, rows, &feed, error) ||
        (self->runtime->chat_bytes && !feed_keep_to_budget(self, &feed, error)))
        return false;
    encoder_set_continuing(self->loaded->text.encoder,
                           self->runtime->options.continue_final_message);
    prompt_source source = {feed.rows,
                            self->loaded->text.encoder,
                            self->loaded->model.shape.context,
                            feed.memory_bytes,
                            &self->runtime->observer,
                            defaults,
                            self->runtime->chat_bytes > 0,
                            feed.options};
    defaults->words = self->loaded->text.tokenizer;
    bool done =
        prompts_build(read, &source, self->runtime->io, self->runtime->spill_folder.text, error);
    if (done && read->dropped_answers)
        notify(&self->runtime->observer,
               "%lld of the %lld rows end%s in the assistant's answer. The model is not shown it, "
               "and answers the turn before; --continue-final-message would continue it",
               (long long)read->dropped_answers, (long long)read->count,
               read->dropped_answers == 1 ? "s" : "");
    return feed_finish(self, &feed, done, read->minimum_memory_bytes, error);
}

static bool share_prompts(placed_model *self, prompts *read, osp_error *error) {
    prompts figures = *read;
    if (!broadcast(self->runtime->comm, &figures, sizeof figures, error))
        return false;
    figures.records = read->records;
    *read = figures;
    return self->runtime->options.dry_run || share_spool(self, &read->records, error);
}

bool placed_read_prompts(placed_model *self, const osp_rows *rows, request_defaults *defaults,
                         prompts *read, osp_error *error) {
    bool done = !runtime_is_leader(self->runtime) ? placed_open_text(self, error)
                : !rows && self->runtime->options.dry_run
                    ? assume_prompts(self, read, error)
                    : build_prompts(self, rows, defaults, read, error);
    return done && (!self->runtime->comm || share_prompts(self, read, error));
}
