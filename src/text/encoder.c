#include "text/encoder.h"

#include "base/utf8.h"
#include "text/labels.h"
#include "text/row_fields.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

enum {
    ID_BYTES = sizeof(int32_t),
    HELD_BYTES_PER_ID = 24, // its id, label and offset, in buffers with room to grow
    // How far back from a cut in a text the tokens might differ from those of the whole text.
    CUT_MARGIN_IDS = 256,
};

struct encoder {
    char *folder;
    const tokenizer *words;
    const tokenizer_facts *facts; // NULL, like `words`, without a tokenizer
    int64_t vocabulary_size;
    time_t now;
    pthread_mutex_t lock; // between workers, until the first of them has loaded the template
    bool template_sought, template_loaded;
    osp_error template_fault;
    chat_template template;
};

struct encoder_worker {
    encoder *shared;
    tokenizer_worker *words;
    enum { START_UNKNOWN, START_PLAIN, START_MARKED } start; // whether a text gets a leading "▁"
};

// The encoding of one row.
typedef struct {
    encoder_worker *worker;
    encoder *shared;
    json_object *fields;
    bool for_training;
    int64_t max_length;
    allowance memory;
    encoded_row *row;
    buffer offsets;       // of the tokens of the latest text
    size_t covered_bytes; // of that text
} job;

// ---- Ids and labels

static int64_t id_count(const job *self) {
    return BUFFER_COUNT(&self->row->ids, int32_t);
}

static int32_t *ids_of(const job *self) {
    return BUFFER_ITEMS(&self->row->ids, int32_t);
}

// Gives labels to the ids that have none yet.
static void label_rest(job *self, bool targets) {
    buffer *labels = &self->row->labels;
    int64_t first = BUFFER_COUNT(labels, int32_t), count = id_count(self) - first;
    int32_t *fresh = self->for_training ? buffer_extend(labels, (size_t)count * ID_BYTES) : NULL;
    for (int64_t i = 0; fresh && i < count; i++)
        fresh[i] = targets ? ids_of(self)[first + i] : NO_TARGET;
}

static void drop_ids(job *self, int64_t first, int64_t count) {
    buffer *ids = &self->row->ids;
    if (count)
        memmove(ids_of(self) + first, ids_of(self) + first + count,
                ids->size - (size_t)(first + count) * ID_BYTES);
    buffer_truncate(ids, ids->size - (size_t)count * ID_BYTES);
}

static bool has_ids_at(const job *self, int64_t at, token_list list) {
    return list.count && at >= 0 && at + list.count <= id_count(self) &&
           !memcmp(ids_of(self) + at, list.ids, (size_t)list.count * ID_BYTES);
}

static void append_closing(job *self, token_list list) {
    if (!has_ids_at(self, id_count(self) - list.count, list))
        buffer_append(&self->row->ids, list.ids, (size_t)list.count * ID_BYTES);
}

static bool append_eos(job *self, osp_error *error) {
    const int32_t *eos = &self->shared->facts->eos;
    if (*eos == TOKEN_NONE)
        return FAIL(error, OSP_ERROR_INPUT,
                    "the tokenizer has no token to end a row with; set eos_token in the model's "
                    "tokenizer_config.json");
    append_closing(self, (token_list){eos, 1});
    label_rest(self, true);
    return true;
}

// ---- Text

static bool require_tokenizer(const encoder *shared, osp_error *error) {
    return shared->words ||
           FAIL(error, OSP_ERROR_INPUT, "%s has no tokenizer, so rows must hold \"input_ids\"",
                shared->folder);
}

static tokenizer_input input_of(json_object *string) {
    return (tokenizer_input){.text = json_object_get_string(string),
                             .bytes = (size_t)json_object_get_string_len(string)};
}

static tokenizer_input beginning_of(tokenizer_input whole, int64_t bytes) {
    if ((int64_t)whole.bytes <= bytes)
        return whole;
    for (whole.bytes = (size_t)bytes; utf8_is_continuation(whole.text[whole.bytes]);)
        whole.bytes--;
    while (whole.plain_count && whole.plain[whole.plain_count - 1].begin >= whole.bytes)
        whole.plain_count--;
    return whole;
}

// Of a long text, only enough to pass max_length is tokenized: a book costs what a page does.
static bool append_text(job *self, tokenizer_input whole, bool with_offsets, osp_error *error) {
    int64_t before = id_count(self), enough = min64(self->max_length, GIB) + CUT_MARGIN_IDS;
    for (int64_t bytes = 6 * enough;; bytes *= 2) {
        tokenizer_input part = beginning_of(whole, bytes);
        drop_ids(self, before, id_count(self) - before);
        buffer_truncate(&self->offsets, 0);
        if (!allow_briefly(&self->memory, TOKENIZER_BYTES_PER_INPUT_BYTE * (int64_t)part.bytes,
                           error) ||
            !tokenizer_encode(self->worker->words, &part, &self->row->ids,
                              with_offsets ? &self->offsets : NULL, error))
            return false;
        self->covered_bytes = part.bytes;
        if (part.bytes == whole.bytes || id_count(self) - before > enough)
            return allow(&self->memory, HELD_BYTES_PER_ID * (id_count(self) - before), error);
    }
}

// Puts what the tokenizer puts before a text, such as BOS, unless the text begins with it.
static bool append_opening_text(job *self, tokenizer_input text, osp_error *error) {
    token_list before = self->shared->facts->before;
    buffer_append(&self->row->ids, before.ids, (size_t)before.count * ID_BYTES);
    if (!append_text(self, text, false, error))
        return false;
    if (has_ids_at(self, before.count, before))
        drop_ids(self, 0, before.count);
    return true;
}

static bool find_start(encoder_worker *worker, osp_error *error) {
    buffer alone = {0}, later = {0};
    bool ok = tokenizer_encode(worker->words, &(tokenizer_input){.text = "a", .bytes = 1}, &alone,
                               NULL, error) &&
              tokenizer_encode(worker->words, &(tokenizer_input){.text = "\na", .bytes = 2}, &later,
                               NULL, error);
    bool same =
        alone.size <= later.size &&
        !memcmp(buffer_text(&alone), buffer_text(&later) + later.size - alone.size, alone.size);
    if (ok)
        worker->start = same ? START_PLAIN : START_MARKED;
    buffer_free(&alone);
    buffer_free(&later);
    return ok;
}

// Text that goes on from other text must not get the space that some tokenizers begin a text with.
// A line break takes that space upon itself, and is then dropped.
static bool append_further_text(job *self, tokenizer_input text, osp_error *error) {
    if (self->worker->start == START_UNKNOWN && !find_start(self->worker, error))
        return false;
    if (self->worker->start == START_PLAIN)
        return append_text(self, text, false, error);
    buffer led = {0};
    int64_t first = id_count(self), leading = 0;
    if (!allow(&self->memory, (int64_t)text.bytes, error))
        return false;
    buffer_append_text(&led, "\n");
    buffer_append(&led, text.text, text.bytes);
    bool ok =
        buffer_check(&led, error) &&
        append_text(self, (tokenizer_input){.text = led.data, .bytes = led.size}, true, error);
    buffer_free(&led);
    if (!ok)
        return false;
    const int32_t *offsets = BUFFER_ITEMS(&self->offsets, int32_t);
    int64_t count = id_count(self) - first;
    while (leading < count && offsets[leading] == 0)
        leading++;
    bool apart = leading < count && offsets[leading] == 1;
    drop_ids(self, first, apart ? leading : count);
    return apart || append_text(self, text, false, error);
}

static bool encode_text(job *self, json_object *text, osp_error *error) {
    return require_text(text, "text", error) && require_tokenizer(self->shared, error) &&
           append_opening_text(self, input_of(text), error) && append_eos(self, error);
}

// The two are tokenized apart, so that training sees the prompt as generation will.
static bool encode_pair(job *self, tokenizer_input prompt, tokenizer_input completion,
                        osp_error *error) {
    if (!require_tokenizer(self->shared, error) ||
        !append_opening_text(self, prompt.bytes ? prompt : completion, error))
        return false;
    if (!prompt.bytes) {
        for (int i = 0; i < self->shared->facts->before.count; i++)
            BUFFER_PUSH(&self->row->labels, int32_t, NO_TARGET);
        return append_eos(self, error);
    }
    label_rest(self, false);
    return append_further_text(self, completion, error) && append_eos(self, error);
}

static bool encode_plain_prompt(job *self, json_object *prompt, osp_error *error) {
    if (!require_text(prompt, "prompt", error) || !require_tokenizer(self->shared, error) ||
        !append_opening_text(self, input_of(prompt), error))
        return false;
    const tokenizer_facts *facts = self->shared->facts;
    append_closing(self, facts->after);
    if (!id_count(self) && facts->bos != TOKEN_NONE)
        BUFFER_PUSH(&self->row->ids, int32_t, facts->bos);
    return true;
}

// ---- Ids as given

// Padding, which `mask` marks with 0, is left out.
static bool append_numbers(job *self, json_object *list, const char *name, json_object *mask,
                           buffer *numbers, osp_error *error) {
    size_t count = json_object_array_length(list);
    for (size_t i = 0; i < count; i++) {
        if (mask && !json_object_get_boolean(json_object_array_get_idx(mask, i)))
            continue;
        json_object *item = json_object_array_get_idx(list, i);
        int64_t id = json_object_get_int64(item);
        // pandas turns integers into 7.0.
        bool whole = json_object_is_type(item, json_type_double) &&
                     json_object_get_double(item) == (double)id;
        if (!whole && !json_object_is_type(item, json_type_int))
            return FAIL(error, OSP_ERROR_INPUT, "%s[%zu] is not an integer", name, i);
        bool ignored = id == NO_TARGET && numbers == &self->row->labels;
        if (!ignored && (id < 0 || id >= self->shared->vocabulary_size))
            return FAIL(error, OSP_ERROR_INPUT,
                        "%s[%zu] is %" PRId64 ", outside the model's vocabulary of %" PRId64
                        " tokens",
                        name, i, id, self->shared->vocabulary_size);
        BUFFER_PUSH(numbers, int32_t, (int32_t)id);
    }
    return true;
}

static bool encode_ids(job *self, json_object *ids, osp_error *error) {
    json_object *labels = self->for_training ? row_list_field(self->fields, "labels") : NULL;
    json_object *mask = row_list_field(self->fields, "attention_mask");
    if (!require_list(ids, "input_ids", error) ||
        (mask && !require_list(mask, "attention_mask", error)) ||
        (labels && !require_list(labels, "labels", error)))
        return false;
    size_t count = json_object_array_length(ids);
    if (labels && json_object_array_length(labels) != count)
        return FAIL(error, OSP_ERROR_INPUT, "there are %zu labels for %zu input_ids",
                    json_object_array_length(labels), count);
    if (mask && json_object_array_length(mask) != count)
        return FAIL(error, OSP_ERROR_INPUT, "attention_mask has %zu items for %zu input_ids",
                    json_object_array_length(mask), count);
    if (!allow(&self->memory, HELD_BYTES_PER_ID * (int64_t)count, error) ||
        !append_numbers(self, ids, "input_ids", mask, &self->row->ids, error))
        return false;
    if (labels)
        return append_numbers(self, labels, "labels", mask, &self->row->labels, error);
    label_rest(self, true);
    return true;
}

// ---- Conversations

static bool load_shared_template(encoder *shared, osp_error *error) {
    if (!require_tokenizer(shared, error))
        return false;
    pthread_mutex_lock(&shared->lock);
    if (!shared->template_sought) {
        shared->template_sought = true;
        shared->template_loaded = chat_template_load(&shared->template, shared->folder,
                                                     shared->words, &shared->template_fault);
    }
    pthread_mutex_unlock(&shared->lock);
    if (!shared->template_loaded)
        *error = shared->template_fault;
    return shared->template_loaded;
}

static bool load_template(job *self, osp_error *error) {
    return load_shared_template(self->shared, error) &&
           allow(&self->memory, self->shared->template.memory_bytes, error);
}

static bool label_chat(job *self, rendered_chat *chat, osp_error *error) {
    label_rest(self, false);
    if (!buffer_check(&self->row->labels, error) || !chat_find_turns(chat, error))
        return false;
    chat_tokens tokens = {
        .words = self->shared->words,
        .ids = ids_of(self),
        .offsets = BUFFER_ITEMS(&self->offsets, int32_t),
        .labels = BUFFER_ITEMS(&self->row->labels, int32_t),
        .count = id_count(self),
        .text_bytes = self->covered_bytes,
    };
    return !label_turns(chat, &tokens) || append_eos(self, error);
}

static bool encode_conversation(job *self, conversation *talk, osp_error *error) {
    talk->tools = row_list_field(self->fields, "tools");
    if (talk->tools && !require_list(talk->tools, "tools", error))
        return false;
    rendered_chat chat = {.template = &self->shared->template,
                          .talk = talk,
                          .now = self->shared->now,
                          .memory = &self->memory};
    bool ok = (chat.variant = chat_template_choose(chat.template, talk->tools, error)) &&
              chat_render(&chat, !self->for_training, error);
    tokenizer_input text = {buffer_text(&chat.whole.text), chat.whole.text.size,
                            BUFFER_ITEMS(&chat.outside, byte_range),
                            BUFFER_COUNT(&chat.outside, byte_range)};
    ok = ok && append_text(self, text, self->for_training, error) &&
         (!self->for_training || label_chat(self, &chat, error));
    rendered_chat_free(&chat);
    return ok;
}

// With a `completion`, only its turns are targets.
static bool encode_messages(job *self, json_object *list, const char *name, json_object *completion,
                            osp_error *error) {
    conversation talk = {0};
    bool ok =
        allow(&self->memory, conversation_bytes(list) + conversation_bytes(completion), error) &&
        conversation_add_list(&talk, list, name, error);
    talk.first_target = completion ? talk.count : 0;
    ok = ok && (!completion || conversation_add_list(&talk, completion, "completion", error)) &&
         load_template(self, error) && encode_conversation(self, &talk, error);
    conversation_free(&talk);
    return ok;
}

static bool encode_exchange(job *self, buffer *request, tokenizer_input answer, osp_error *error) {
    bool has_template = self->shared->template.usual.file;
    if (!has_template)
        buffer_append_text(request, "\n\n");
    if (!buffer_check(request, error))
        return false;
    if (!has_template)
        return encode_pair(self, (tokenizer_input){.text = request->data, .bytes = request->size},
                           answer, error);
    conversation talk = {0};
    bool ok = conversation_add_text(&talk, "user", request->data, request->size, error) &&
              conversation_add_text(&talk, "assistant", answer.text, answer.bytes, error) &&
              encode_conversation(self, &talk, error);
    conversation_free(&talk);
    return ok;
}

static bool encode_alpaca(job *self, json_object *instruction, osp_error *error) {
    json_object *input = row_field(self->fields, "input"),
                *output = row_field(self->fields, "output");
    if (!require_text(instruction, "instruction", error) ||
        !require_text(output, "output", error) || (input && !require_text(input, "input", error)) ||
        !load_template(self, error))
        return false;
    size_t input_bytes = input ? input_of(input).bytes : 0;
    size_t copied_bytes = 4 * (input_of(instruction).bytes + input_bytes) + input_of(output).bytes;
    if (!allow(&self->memory, (int64_t)copied_bytes, error))
        return false;
    buffer request = {0};
    append_json_text(&request, instruction);
    if (input_bytes) {
        buffer_append_text(&request, "\n\n");
        append_json_text(&request, input);
    }
    bool ok = encode_exchange(self, &request, input_of(output), error);
    buffer_free(&request);
    return ok;
}

// ---- Kinds of row

static bool encode_completion(job *self, json_object *prompt, json_object *completion,
                              osp_error *error) {
    if (json_object_is_type(prompt, json_type_array) && completion)
        return encode_messages(self, prompt, "prompt", completion, error);
    return require_text(completion, "completion", error) && require_text(prompt, "prompt", error) &&
           encode_pair(self, input_of(prompt), input_of(completion), error);
}

static bool encode_training_kind(job *self, osp_error *error) {
    json_object *prompt = row_field(self->fields, "prompt"),
                *completion = row_field(self->fields, "completion");
    json_object *instruction = row_field(self->fields, "instruction"),
                *text = row_field(self->fields, "text");
    // A CSV file that mixes kinds of row has empty cells in the other kinds' columns.
    bool has_text = row_list_field(self->fields, "text");
    bool has_pair =
        row_list_field(self->fields, "prompt") || row_list_field(self->fields, "completion");
    bool has_alpaca =
        row_list_field(self->fields, "instruction") && row_field(self->fields, "output");
    if (prompt && completion && (has_pair || !(has_text || has_alpaca)))
        return encode_completion(self, prompt, completion, error);
    if (has_alpaca || (instruction && !text))
        return encode_alpaca(self, instruction, error);
    if (text)
        return encode_text(self, text, error);
    if (prompt || completion)
        return encode_completion(self, prompt, completion, error);
    return FAIL(error, OSP_ERROR_INPUT,
                "a row needs \"text\", \"prompt\" and \"completion\", \"messages\", "
                "\"conversations\", \"instruction\" and \"output\", or \"input_ids\"");
}

static bool encode_kind(job *self, osp_error *error) {
    json_object *field;
    if ((field = row_list_field(self->fields, "input_ids")))
        return encode_ids(self, field, error);
    if ((field = row_list_field(self->fields, "messages")))
        return encode_messages(self, field, "messages", NULL, error);
    if (self->for_training && (field = row_list_field(self->fields, "conversations")))
        return encode_messages(self, field, "conversations", NULL, error);
    if (self->for_training)
        return encode_training_kind(self, error);
    if (!(field = row_field(self->fields, "prompt")))
        return FAIL(error, OSP_ERROR_INPUT,
                    "a row needs \"prompt\", \"messages\" or \"input_ids\"");
    return json_object_is_type(field, json_type_array)
               ? encode_messages(self, field, "prompt", NULL, error)
               : encode_plain_prompt(self, field, error);
}

// ---- Jobs

static job begin_job(encoder_worker *worker, json_object *fields, int64_t limit_bytes,
                     encoded_row *row) {
    encoded_row_free(row);
    return (job){.worker = worker,
                 .shared = worker->shared,
                 .fields = fields,
                 .for_training = true,
                 .max_length = INT64_MAX,
                 .memory = {.held_bytes = 8 * KIB, .limit_bytes = limit_bytes},
                 .row = row};
}

static bool cut_and_check(job *self, osp_error *error) {
    encoded_row *row = self->row;
    if (!buffer_check(&row->ids, error) || !buffer_check(&row->labels, error))
        return false;
    row->cut = id_count(self) > self->max_length;
    if (row->cut) {
        buffer_truncate(&row->ids, (size_t)self->max_length * ID_BYTES);
        buffer_truncate(&row->labels, row->ids.size);
    }
    for (int64_t i = 0; i < id_count(self); i++)
        if (ids_of(self)[i] >= self->shared->vocabulary_size)
            return FAIL(error, OSP_ERROR_INPUT,
                        "the tokenizer gives the id %" PRId32
                        ", outside the model's vocabulary of %" PRId64 " tokens",
                        ids_of(self)[i], self->shared->vocabulary_size);
    return true;
}

static bool end_job(job *self, bool ok, osp_error *error) {
    buffer_free(&self->offsets);
    self->row->memory_bytes = self->memory.peak_bytes;
    return ok && cut_and_check(self, error);
}

bool encode_prompt(encoder_worker *worker, json_object *fields, int64_t limit_bytes,
                   encoded_row *row, osp_error *error) {
    job self = begin_job(worker, fields, limit_bytes, row);
    self.for_training = false;
    return end_job(&self, encode_kind(&self, error), error) &&
           (row->ids.size || FAIL(error, OSP_ERROR_INPUT, "the prompt is empty"));
}

bool encode_example(encoder_worker *worker, json_object *fields, int64_t max_length,
                    int64_t limit_bytes, encoded_row *row, osp_error *error) {
    job self = begin_job(worker, fields, limit_bytes, row);
    self.max_length = max_length;
    return end_job(&self, encode_kind(&self, error), error);
}

bool encode_piece(encoder_worker *worker, json_object *fields, bool first, bool last,
                  int64_t limit_bytes, encoded_row *row, osp_error *error) {
    job self = begin_job(worker, fields, limit_bytes, row);
    bool ok = require_tokenizer(self.shared, error) &&
              (first ? append_opening_text
                     : append_further_text)(&self, input_of(row_field(fields, "text")), error) &&
              (!last || append_eos(&self, error));
    label_rest(&self, true);
    return end_job(&self, ok, error);
}

void encoded_row_free(encoded_row *row) {
    buffer_free(&row->ids);
    buffer_free(&row->labels);
    *row = (encoded_row){0};
}

// ---- Lifetimes

encoder *encoder_open(const char *folder, const tokenizer *shared, int64_t model_vocabulary_size,
                      osp_error *error) {
    encoder *self = calloc(1, sizeof *self);
    if (!self || !(self->folder = strdup(folder))) {
        free(self);
        (void)FAIL_MEMORY(error);
        return NULL;
    }
    self->words = shared;
    self->facts = shared ? tokenizer_describe(shared) : NULL;
    self->vocabulary_size = min64(model_vocabulary_size, INT32_MAX);
    self->now = time(NULL);
    pthread_mutex_init(&self->lock, NULL);
    return self;
}

void encoder_set_time(encoder *self, time_t now) {
    self->now = now;
}

bool encoder_check_chat(encoder *self, osp_error *error) {
    return load_shared_template(self, error) && chat_template_choose(&self->template, false, error);
}

void encoder_close(encoder *self) {
    if (!self)
        return;
    chat_template_free(&self->template);
    pthread_mutex_destroy(&self->lock);
    free(self->folder);
    free(self);
}

encoder_worker *encoder_worker_open(encoder *shared, osp_error *error) {
    encoder_worker *worker = calloc(1, sizeof *worker);
    if ((worker || FAIL_MEMORY(error)) &&
        (!shared->words || tokenizer_worker_create(shared->words, &worker->words, error))) {
        worker->shared = shared;
        return worker;
    }
    free(worker);
    return NULL;
}

void encoder_worker_close(encoder_worker *worker) {
    if (worker)
        tokenizer_worker_free(worker->words);
    free(worker);
}
