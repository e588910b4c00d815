#include "generate/prompts.h"

#include "base/arena.h"
#include "base/random.h"
#include "base/sizes.h"
#include "formats/row_sources.h"
#include "generate/batch_lines.h"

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

void prompt_needs_add(prompt_needs *self, const request_rules *rules, completion_form form,
                      int64_t context) {
    const sampling *how = &rules->sampling;
    const int64_t new_tokens = min64(how->max_new_tokens, context);
    const completion_sizes sizes = completion_measure(rules, form, new_tokens);
    self->new_tokens = max64(self->new_tokens, new_tokens);
    self->row_tokens = max64(self->row_tokens, how->max_length ? how->max_length : context);
    self->sizes.running = max64(self->sizes.running, sizes.running + rules->memory_bytes);
    self->sizes.held = max64(self->sizes.held, sizes.held);
    self->sizes.line = max64(self->sizes.line, sizes.line);
    self->parses |= form != AS_TEXT;
    self->constrains |= request_rules_constrain(rules);
}

typedef struct {
    prompts *result;
    const prompt_source *source;
    encoder_worker *worker;
    tally *repeats;
    input_row row;
    request_rules rules;
    encoded_row encoded;
    bool told_of_setting, told_of_data;
    bool has_one_source;
} prompt_reader;

// Later messages name one source for all prompts, so among several, a prompt has its number.
static int64_t line_of(const prompt_reader *self) {
    return self->has_one_source ? self->row.line : self->row.number;
}

// The fields that generation sets are not the row's own.
static const char *own_fields(const prompt_reader *self, const prompt_head *head) {
    const char *const results[] = {"generated_text",
                                   "token_ids",
                                   "logprobs",
                                   "finish_reason",
                                   head->is_refused ? "error" : NULL,
                                   head->form == AS_REPLY ? "generated_message" : NULL,
                                   self->rules.top_logprobs ? "top_logprobs" : NULL};
    for (int i = 0; i < COUNT_OF(results); i++)
        if (results[i])
            json_object_object_del(self->row.fields, results[i]);
    return json_text(self->row.fields, JSON_C_TO_STRING_NOSLASHESCAPE);
}

static void count_prompt(prompts *self, const prompt_head *head, uint64_t hash, int64_t context) {
    self->count++;
    for (int i = prompts_digest_count(self->count - 1); i < PROMPT_DIGESTS; i++)
        self->digests[i] = random_derive(self->digests[i], hash);
    if (head->tokens <= context) {
        self->tokens += head->tokens;
        self->longest = max64(self->longest, head->tokens);
    }
    if (head->is_refused && !self->too_long++)
        self->first_too_long = *head;
}

// Each prompt is two records: its head, ids and settings, then its fields.
static bool add_prompts(prompt_reader *self, osp_error *error) {
    prompts *all = self->result;
    const request_rules *rules = &self->rules;
    const buffer *ids = &self->encoded.ids;
    const int64_t tokens = BUFFER_COUNT(ids, int32_t), context = self->source->context;
    const char *asked = rules->asked ? json_text(rules->asked, JSON_C_TO_STRING_NOSLASHESCAPE) : "";
    prompt_head head;
    memset(&head, 0, sizeof head); // its padding is written too
    head.tokens = tokens;
    head.line = line_of(self);
    head.max_length = rules->sampling.max_length;
    head.asked_bytes = asked ? (int64_t)strlen(asked) : 0;
    head.is_refused = tokens > context || sampling_most_new_tokens(&rules->sampling, tokens) < 1;
    head.form = !self->encoded.is_reply ? AS_TEXT : self->source->in_chat ? AS_CHAT : AS_REPLY;
    const char *json = own_fields(self, &head);
    if (!asked || !json)
        return FAIL_MEMORY(error);
    const int64_t bytes = (int64_t)strlen(json);
    const uint64_t hash = XXH3_64bits(ids->data, ids->size);
    all->dropped_answers += self->encoded.dropped_answer * rules->sequences;
    all->longest_bytes = max64(all->longest_bytes, bytes);
    prompt_needs_add(&all->needs, rules, head.form, context);
    for (int64_t i = 0; i < rules->sequences; i++) {
        const uint64_t sample =
            rules->has_own_seed ? (uint64_t)i : count_repeat(self->repeats, hash, all->count);
        head.random_key = request_random_key(rules, BUFFER_ITEMS(ids, int32_t), tokens, sample);
        count_prompt(all, &head, hash, context);
        if (!spool_write(all->records, &head, sizeof head, error) ||
            !spool_write(all->records, ids->data, (int64_t)ids->size, error) ||
            !spool_append(all->records, asked, head.asked_bytes, error) ||
            !spool_append(all->records, json, bytes, error))
            return false;
    }
    return true;
}

// A dataset's column may have a setting's name by chance.
static void explain_fields(prompt_reader *self) {
    const request_rules *rules = &self->rules;
    const input_row *row = &self->row;
    if (rules->everyday_setting && !self->told_of_setting && rows_are_paths(self->source->rows))
        notify(self->source->observer,
               "%s:%lld: \"%s\" is this row's own setting; if it is only data, give "
               "--ignore-row-settings",
               row->source, (long long)row->line, rules->everyday_setting);
    if (rules->everyday_data && !self->told_of_data)
        notify(self->source->observer,
               "%s:%lld: \"%s\" has not the type of that setting, so it is only data", row->source,
               (long long)row->line, rules->everyday_data);
    self->told_of_setting |= rules->everyday_setting != NULL;
    self->told_of_data |= rules->everyday_data != NULL;
}

static bool refuse_setting(const prompt_reader *self, osp_error *error) {
    const osp_error cause = *error;
    if (cause.status == OSP_ERROR_INPUT || cause.status == OSP_ERROR_UNSUPPORTED)
        error_set(error, cause.status, "%s; if the field is only data, give --ignore-row-settings",
                  cause.message);
    return row_blame(&self->row, error);
}

static bool add_batch_line(prompt_reader *self, osp_error *error) {
    prompts *all = self->result;
    if (all->count && !all->is_batch_file)
        return FAIL(
            error, OSP_ERROR_INPUT,
            "this is a line of one of OpenAI's batch files, and the rows before it are not");
    const char *json = json_text(self->row.fields, JSON_C_TO_STRING_NOSLASHESCAPE);
    if (!json)
        return FAIL_MEMORY(error);
    if (!batch_line_check(self->row.fields, error))
        return false;
    const int64_t bytes = (int64_t)strlen(json);
    prompt_head head;
    memset(&head, 0, sizeof head);
    head.line = line_of(self);
    all->is_batch_file = true;
    all->batch_sequences += batch_line_sequences(self->row.fields);
    all->longest_bytes = max64(all->longest_bytes, bytes);
    count_prompt(all, &head, XXH3_64bits(json, (size_t)bytes), self->source->context);
    return spool_append(all->records, &head, sizeof head, error) &&
           spool_append(all->records, json, bytes, error);
}

static bool read_row(prompt_reader *self, int64_t limit_bytes, osp_error *error) {
    request_defaults *defaults = self->source->defaults;
    if (self->result->is_batch_file || batch_line_is_meant(self->row.fields))
        return add_batch_line(self, error) || row_blame(&self->row, error);
    if (!request_rules_read(&self->rules, defaults, self->row.fields, limit_bytes, error))
        return refuse_setting(self, error);
    if ((self->rules.asked && !request_rules_check_text(&self->rules, error)) ||
        !request_encode(defaults, self->worker, self->row.fields,
                        limit_bytes - self->rules.memory_bytes, &self->encoded, error))
        return row_blame(&self->row, error);
    explain_fields(self);
    return add_prompts(self, error);
}

static bool add_all(prompt_reader *self, row_reader *reader, int64_t row_limit, osp_error *error) {
    const int64_t fixed_bytes = self->source->memory_bytes - row_limit;
    int64_t *minimum = &self->result->minimum_memory_bytes;
    self->has_one_source = rows_only_source(self->source->rows);
    bool going = true;
    while (going && (going = rows_next(reader, &self->row, error)) && self->row.fields) {
        const int64_t held_bytes = rows_held_bytes(reader) + self->row.memory_bytes;
        going = read_row(self, row_limit - held_bytes, error) &&
                may_continue(self->source->observer, error);
        *minimum = max64(*minimum, fixed_bytes + held_bytes + self->rules.memory_bytes +
                                       self->encoded.memory_bytes);
        request_rules_free(&self->rules);
        encoded_row_free(&self->encoded);
        json_object_put(self->row.fields);
    }
    *minimum = max64(*minimum, fixed_bytes + rows_held_bytes(reader) + rows_largest_bytes(reader));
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
        (reader = rows_open(source->rows, TEXT_AS_PROMPTS, source->options, row_limit, error)) &&
        (worker = encoder_worker_open(source->encoder, error)) &&
        (self->records = spool_open(queue, spill_folder, error)) &&
        arena_map(&repeats, tally_bytes, error) &&
        add_all(&(prompt_reader){self, source, worker, .repeats = (tally *)(void *)repeats.base},
                reader, row_limit, error);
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

bool prompts_read_rules(prompts *self, int64_t index, const prompt_head *head,
                        request_defaults *defaults, request_rules *rules, osp_error *error) {
    const int64_t offset = (int64_t)sizeof *head + head->tokens * (int64_t)sizeof(int32_t);
    json_object *asked = NULL;
    buffer text = {0};
    *rules = (request_rules){0};
    const bool done = (!head->asked_bytes ||
                       ((buffer_extend(&text, (size_t)head->asked_bytes) || FAIL_MEMORY(error)) &&
                        spool_read_part(self->records, record_of(self, index), offset, text.data,
                                        head->asked_bytes, error) &&
                        json_parse_exactly(text.data, text.size, &asked, error))) &&
                      request_rules_read(rules, defaults, asked, INT64_MAX, error);
    json_object_put(asked);
    buffer_free(&text);
    return done;
}

bool prompts_read_fields(prompts *self, int64_t index, buffer *json, osp_error *error) {
    return spool_read(self->records, record_of(self, index) + 1, json, error);
}
