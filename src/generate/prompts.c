#include "generate/prompts.h"

#include "base/arena.h"
#include "base/random.h"
#include "base/sizes.h"
#include "formats/rows.h"

#include <string.h>
#include <xxhash.h>

enum { TALLY_SLOTS = 1 << 16, TALLY_PROBES = 64 };

typedef struct {
    uint64_t hash, count;
} tally;

// How many equal prompts came before. Once the table is full, the row's number keeps them apart.
static uint64_t count_repeat(tally *table, uint64_t hash, int64_t row) {
    for (uint64_t probe = 0; probe < TALLY_PROBES; probe++) {
        tally *slot = &table[(hash + probe) % TALLY_SLOTS];
        if (!slot->count || slot->hash == hash) {
            slot->hash = hash;
            return slot->count++;
        }
    }
    return (uint64_t)row;
}

// Each prompt is two records: its head and ids, then its fields.
static bool add_prompt(prompts *self, const input_row *row, const encoded_row *encoded,
                       const prompt_source *source, tally *repeats, osp_error *error) {
    static const char *const results[] = {"generated_text", "token_ids", "logprobs",
                                          "finish_reason"};
    for (int i = 0; i < COUNT_OF(results); i++)
        json_object_object_del(row->fields, results[i]);
    int64_t tokens = BUFFER_COUNT(&encoded->ids, int32_t);
    // A row keeps its own "error" unless it is refused, and gets ours.
    if (tokens > source->context || sampling_most_new_tokens(source->sampling, tokens) < 1)
        json_object_object_del(row->fields, "error");
    const char *json = json_text(row->fields, JSON_C_TO_STRING_NOSLASHESCAPE);
    if (!json)
        return FAIL_MEMORY(error);
    size_t bytes = strlen(json);

    uint64_t hash = XXH3_64bits(encoded->ids.data, encoded->ids.size);
    prompt_head head = {tokens, row->line,
                        random_derive(hash, count_repeat(repeats, hash, self->count))};
    self->count++;
    for (int i = prompts_digest_count(self->count - 1); i < PROMPT_DIGESTS; i++)
        self->digests[i] = random_derive(self->digests[i], hash);
    self->dropped_answers += encoded->dropped_answer;
    self->longest_bytes = max64(self->longest_bytes, (int64_t)bytes);
    if (head.tokens <= source->context) {
        self->tokens += head.tokens;
        self->longest = max64(self->longest, head.tokens);
    } else if (!self->too_long++) {
        self->first_too_long = head;
    }
    return spool_write(self->records, &head, sizeof head, error) &&
           spool_append(self->records, encoded->ids.data, (int64_t)encoded->ids.size, error) &&
           spool_append(self->records, json, (int64_t)bytes, error);
}

static bool add_all(prompts *self, const prompt_source *source, row_reader *reader,
                    encoder_worker *worker, tally *repeats, int64_t row_limit, osp_error *error) {
    int64_t fixed_bytes = source->memory_bytes - row_limit;
    encoded_row encoded = {0};
    input_row row;
    bool going = true;
    while (going && (going = rows_next(reader, &row, error)) && row.fields) {
        going = (encode_prompt(worker, row.fields, row_limit - row.memory_bytes, &encoded, error) ||
                 row_blame(&row, error)) &&
                add_prompt(self, &row, &encoded, source, repeats, error) &&
                may_continue(source->observer, error);
        self->minimum_memory_bytes = max64(self->minimum_memory_bytes,
                                           fixed_bytes + row.memory_bytes + encoded.memory_bytes);
        json_object_put(row.fields);
    }
    encoded_row_free(&encoded);
    return going;
}

bool prompts_build(prompts *self, const prompt_source *source, io_queue *queue,
                   const char *spill_folder, osp_error *error) {
    *self = (prompts){0};
    int64_t tally_bytes = TALLY_SLOTS * sizeof(tally);
    int64_t row_limit = source->memory_bytes - tally_bytes - ROWS_MEMORY_BYTES -
                        ENCODER_WORKER_BYTES - SPOOL_MEMORY_BYTES;
    arena repeats = {0};
    row_reader *reader = NULL;
    encoder_worker *worker = NULL;
    bool done =
        (reader = rows_open(source->rows, TEXT_AS_PROMPTS, row_limit, error)) &&
        (worker = encoder_worker_open(source->encoder, error)) &&
        (self->records = spool_open(queue, spill_folder, error)) &&
        arena_map(&repeats, tally_bytes, error) &&
        add_all(self, source, reader, worker, (tally *)(void *)repeats.base, row_limit, error);
    arena_unmap(&repeats);
    encoder_worker_close(worker);
    rows_close(reader);
    return done;
}

void prompts_close(prompts *self) {
    spool_close(self->records);
    self->records = NULL;
}

int prompts_digest_count(int64_t count) {
    int digests = 0;
    while (digests < PROMPT_DIGESTS && count >> digests)
        digests++;
    return digests;
}

void prompts_skip(prompts *self, int64_t count) {
    self->first += count;
    self->count -= count;
    self->tokens = min64(self->tokens, self->count * self->longest);
}

static int64_t record_of(const prompts *self, int64_t index) {
    return 2 * (self->first + index * (self->skipped + 1));
}

bool prompts_read_head(prompts *self, int64_t index, prompt_head *head, osp_error *error) {
    return spool_read_part(self->records, record_of(self, index), 0, head, sizeof *head, error);
}

bool prompts_read_ids(prompts *self, int64_t index, int32_t *ids, int64_t tokens,
                      osp_error *error) {
    return spool_read_part(self->records, record_of(self, index), sizeof(prompt_head), ids,
                           tokens * (int64_t)sizeof *ids, error);
}

bool prompts_read_fields(prompts *self, int64_t index, buffer *json, osp_error *error) {
    return spool_read(self->records, record_of(self, index) + 1, json, error);
}
