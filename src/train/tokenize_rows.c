// Three quarters of the memory are for one row at a time, on the calling thread. The last quarter
// buys speed: a batch of rows, and workers with a share each. A row that a worker cannot finish,
// for whatever reason, is encoded again alone. So neither results nor errors depend on threads.
#include "train/tokenize_rows.h"

#include "base/machine.h"
#include "base/path.h"
#include "base/sizes.h"

#include <assert.h>
#include <inttypes.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

enum {
    BATCH_ROWS = 1024,
    LEAST_WORKER_BYTES = ENCODER_WORKER_BYTES + (3 << 19), // enough for a piece of running text
    ID_BYTES = sizeof(int32_t),
};

typedef struct {
    input_row input;
    encoded_row output;
    bool encoded;
} slot;

typedef struct {
    int64_t count, first_line;
    const char *first_source;
} tally;

typedef struct {
    const dataset_source *source;
    row_choice choice;
    dataset_visitor *visit;
    void *context;
    dataset_facts *facts;

    row_reader *reader;
    const char *name;
    int64_t row_limit_bytes, largest_row_bytes;
    encoder_worker **workers;
    int worker_count;
    int64_t worker_limit_bytes, batch_limit_bytes; // the latter for inputs, and again for outputs

    slot *slots;
    int64_t slot_count;
    _Atomic int64_t next_slot, output_bytes; // shared by the workers

    buffer running; // ids of running text that do not fill a row yet
    XXH3_state_t *hash;
    tally cut, empty, without_targets;
} tokenizing;

// ---- Memory

static int64_t fixed_bytes(const tokenizing *self) {
    return (self->source->fields ? SPOOL_MEMORY_BYTES : 0) + ROWS_MEMORY_BYTES +
           DATASET_MEMORY_BYTES + ENCODER_WORKER_BYTES + BATCH_ROWS * (int64_t)sizeof(slot);
}

static void divide_memory(tokenizing *self) {
    const dataset_source *source = self->source;
    int64_t quarter = source->memory_bytes / 4;
    self->row_limit_bytes = 3 * quarter - fixed_bytes(self);
    int threads = source->threads ? pool_threads(source->threads) : 1;
    self->batch_limit_bytes = min64(quarter / 8, threads * MIB);
    int64_t shared = quarter - 2 * self->batch_limit_bytes;
    self->worker_count = (int)max64(min64(threads, shared / LEAST_WORKER_BYTES), 1);
    self->worker_limit_bytes = shared / self->worker_count - ENCODER_WORKER_BYTES;
}

static int64_t minimum_memory_bytes(const tokenizing *self) {
    int64_t row_bytes = max64(self->largest_row_bytes, rows_largest_bytes(self->reader));
    return 4 * divide_up(fixed_bytes(self) + rows_held_bytes(self->reader) + row_bytes, 3);
}

// ---- Encoding

// The memory that a row holds while it waits in a batch to be encoded.
static int64_t waiting_bytes(const tokenizing *self, const input_row *input) {
    int64_t carried_ids = input->running ? min64(self->source->max_length, GIB) : 0;
    return input->memory_bytes + carried_ids * 2 * ID_BYTES;
}

static int64_t alone_bytes(const tokenizing *self, const input_row *input) {
    return self->row_limit_bytes - rows_held_bytes(self->reader) - waiting_bytes(self, input);
}

static bool encode(tokenizing *self, encoder_worker *worker, slot *row, int64_t limit_bytes,
                   osp_error *error) {
    const input_row *input = &row->input;
    if (input->running)
        return encode_piece(worker, input->fields, input->first, input->last, limit_bytes,
                            &row->output, error);
    return encode_example(worker, input->fields, self->source->max_length, limit_bytes,
                          &row->output, error);
}

static void encode_slots(void *context, int64_t worker, int thread) {
    (void)thread;
    tokenizing *self = context;
    for (int64_t next; self->output_bytes < self->batch_limit_bytes &&
                       (next = self->next_slot++) < self->slot_count;) {
        slot *row = &self->slots[next];
        osp_error ignored;
        row->encoded =
            encode(self, self->workers[worker], row,
                   min64(self->worker_limit_bytes, alone_bytes(self, &row->input)), &ignored);
        if (!row->encoded)
            encoded_row_free(&row->output);
        self->output_bytes += (int64_t)(row->output.ids.capacity + row->output.labels.capacity);
    }
}

// ---- Delivery

static void count_row(tally *rows, const input_row *input) {
    if (!rows->count)
        *rows = (tally){.first_line = input->line, .first_source = input->source};
    rows->count++;
}

// A row of running text has no fields.
static bool keep_fields(tokenizing *self, const input_row *input, bool has_targets,
                        osp_error *error) {
    static const char *const results[] = {"loss", "token_ids", "logprobs"};
    for (int i = 0; i < COUNT_OF(results); i++)
        json_object_object_del(input->fields, results[i]);
    const char *json =
        input->running ? "{}" : json_text(input->fields, JSON_C_TO_STRING_NOSLASHESCAPE);
    if (!json)
        return FAIL_MEMORY(error);
    const int64_t bytes = (int64_t)strlen(json);
    self->facts->longest_fields_bytes = max64(self->facts->longest_fields_bytes, bytes);
    return spool_write(self->source->fields, &(char){(char)has_targets}, 1, error) &&
           spool_append(self->source->fields, json, bytes, error);
}

void facts_count_row(dataset_facts *facts, XXH3_state_t *hash, labelled_row row) {
    facts->rows++;
    facts->tokens += row.length;
    facts->targets += row_count_targets(row);
    facts->longest_row = max64(facts->longest_row, row.length);
    XXH3_64bits_update(hash, &row.length, sizeof row.length);
    XXH3_64bits_update(hash, row.ids, (size_t)row.length * ID_BYTES);
    XXH3_64bits_update(hash, row.labels, (size_t)row.length * ID_BYTES);
}

static bool deliver(tokenizing *self, const input_row *input, const int32_t *ids,
                    const int32_t *labels, int64_t length, bool empty, osp_error *error) {
    const labelled_row row = {ids, labels, length};
    const int64_t targets = row_count_targets(row);
    if (empty || !targets)
        count_row(empty ? &self->empty : &self->without_targets, input);
    if (self->source->fields && !keep_fields(self, input, targets, error))
        return false;
    if (!targets && self->choice == ROWS_WITH_TARGETS)
        return true;
    facts_count_row(self->facts, self->hash, row);
    return self->visit(self->context, ids, labels, length, error);
}

static bool deliver_running(tokenizing *self, const slot *piece, osp_error *error) {
    const int32_t *ids = BUFFER_ITEMS(&piece->output.ids, int32_t);
    int64_t left = BUFFER_COUNT(&piece->output.ids, int32_t), max_length = self->source->max_length;
    buffer *row = &self->running;
    while (left || (piece->input.last && row->size)) {
        int64_t part = min64(left, max_length - BUFFER_COUNT(row, int32_t));
        buffer_append(row, ids, (size_t)part * ID_BYTES);
        if (!buffer_check(row, error))
            return false;
        ids += part;
        left -= part;
        int64_t length = BUFFER_COUNT(row, int32_t);
        if (length < max_length && !piece->input.last)
            break;
        const int32_t *whole = BUFFER_ITEMS(row, int32_t);
        if (!deliver(self, &piece->input, whole, whole, length, false, error))
            return false;
        buffer_truncate(row, 0);
    }
    return true;
}

static bool finish_slot(tokenizing *self, slot *row, osp_error *error) {
    const encoded_row *output = &row->output;
    int64_t input_bytes = waiting_bytes(self, &row->input);
    bool ok =
        row->encoded || encode(self, self->workers[0], row, alone_bytes(self, &row->input), error);
    self->largest_row_bytes = max64(self->largest_row_bytes, input_bytes + output->memory_bytes);
    if (!ok)
        return row_blame(&row->input, error);
    if (row->input.running)
        return deliver_running(self, row, error);
    if (output->cut)
        count_row(&self->cut, &row->input);
    return deliver(self, &row->input, BUFFER_ITEMS(&output->ids, int32_t),
                   BUFFER_ITEMS(&output->labels, int32_t), BUFFER_COUNT(&output->ids, int32_t),
                   output->empty_completion, error);
}

// ---- Batches

static void clear_slot(slot *row) {
    json_object_put(row->input.fields);
    encoded_row_free(&row->output);
    *row = (slot){0};
}

static bool read_batch(tokenizing *self, bool *more, osp_error *error) {
    self->slot_count = 0;
    self->next_slot = 0;
    for (int64_t bytes = 0; self->slot_count < BATCH_ROWS && bytes <= self->batch_limit_bytes;) {
        input_row *input = &self->slots[self->slot_count].input;
        bool ok = rows_next(self->reader, input, error);
        self->name = rows_have_several_sources(self->reader) ? "the data" : input->source;
        *more = input->fields;
        if (!*more)
            return ok;
        bytes += input->memory_bytes;
        self->slot_count++;
    }
    return true;
}

static bool finish_batch(tokenizing *self, osp_error *error) {
    bool ok = true;
    for (int64_t i = 0; i < self->slot_count; i++) {
        if (ok && i >= self->next_slot && self->worker_count > 1 && self->slot_count > 1) {
            self->output_bytes = 0;
            pool_run(self->source->threads, self->worker_count, encode_slots, self);
        }
        ok = ok && finish_slot(self, &self->slots[i], error);
        clear_slot(&self->slots[i]);
    }
    return ok;
}

static bool run_batches(tokenizing *self, osp_error *error) {
    for (bool more = true; more;) {
        // A fault in an earlier row comes first, wherever batches happen to end.
        bool read = read_batch(self, &more, error);
        if (!finish_batch(self, error) || !read || !may_continue(self->source->observer, error))
            return false;
        osp_progress progress = {"tokenizing", "bytes", .tokens = self->facts->tokens};
        rows_position(self->reader, &progress.done, &progress.total);
        if (progress.done)
            notify_progress(self->source->observer, progress);
    }
    return true;
}

static path_text first_of(const tokenizing *self, const tally *rows) {
    return rows_have_several_sources(self->reader)
               ? path_format("first at %s:%" PRId64, rows->first_source, rows->first_line)
               : path_format("first at line %" PRId64, rows->first_line);
}

static bool sum_up(tokenizing *self, osp_error *error) {
    const tally *cut = &self->cut, *empty = &self->empty, *bare = &self->without_targets;
    dataset_facts *facts = self->facts;
    facts->content_hash = XXH3_64bits_digest(self->hash);
    if (cut->count)
        notify(self->source->observer, "%s: %" PRId64 " %s cut to --max-length %" PRId64 " (%s)",
               self->name, cut->count, cut->count == 1 ? "row was" : "rows were",
               self->source->max_length, first_of(self, cut).text);
    if (empty->count)
        notify(self->source->observer,
               "%s: %" PRId64 " %s an empty completion, which is left out of training and "
               "evaluation (%s)",
               self->name, empty->count, empty->count == 1 ? "row has" : "rows have",
               first_of(self, empty).text);
    if (!facts->rows && self->choice == ROWS_WITH_TARGETS && !self->source->may_be_empty) {
        if (!bare->count && !empty->count)
            return FAIL(error, OSP_ERROR_INPUT, "%s: there are no rows", self->name);
        return FAIL(error, OSP_ERROR_INPUT, "%s: no row has a target token; %s", self->name,
                    cut->count ? "raise --max-length"
                               : "a row needs a completion, an assistant's turn or labels, "
                                 "and at least two tokens");
    }
    if (bare->count)
        notify(self->source->observer,
               "%s: %" PRId64 " %s no target tokens, and %s left out of training and evaluation "
               "(%s)",
               self->name, bare->count, bare->count == 1 ? "row has" : "rows have",
               bare->count == 1 ? "is" : "are", first_of(self, bare).text);
    return true;
}

static bool begin(tokenizing *self, osp_error *error) {
    divide_memory(self);
    self->slots = calloc(BATCH_ROWS, sizeof *self->slots);
    self->workers = calloc((size_t)self->worker_count, sizeof(encoder_worker *));
    self->hash = XXH3_createState();
    if (!self->slots || !self->workers || !self->hash)
        return FAIL_MEMORY(error);
    XXH3_64bits_reset(self->hash);
    for (int i = 0; i < self->worker_count; i++)
        if (!(self->workers[i] = encoder_worker_open(self->source->encoder, error)))
            return false;
    self->reader = rows_open(self->source->rows, TEXT_AS_RUNNING, self->source->options,
                             self->row_limit_bytes, error);
    return self->reader;
}

static void end(tokenizing *self) {
    if (self->reader)
        self->facts->minimum_memory_bytes = minimum_memory_bytes(self);
    rows_close(self->reader);
    for (int i = 0; self->workers && i < self->worker_count; i++)
        encoder_worker_close(self->workers[i]);
    free(self->workers);
    free(self->slots);
    buffer_free(&self->running);
    XXH3_freeState(self->hash);
    release_free_heap(); // the next phase plans with this memory
}

bool tokenize_rows(const dataset_source *source, row_choice choice, dataset_visitor *visit,
                   void *context, dataset_facts *facts, osp_error *error) {
    assert(source->max_length > 0);
    *facts = (dataset_facts){0};
    tokenizing self = {
        .source = source, .choice = choice, .visit = visit, .context = context, .facts = facts};
    bool ok = begin(&self, error) && run_batches(&self, error) && sum_up(&self, error);
    end(&self);
    return ok;
}
