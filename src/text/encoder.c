#include "text/encoder.h"

#include "text/labels.h"
#include "text/marks.h"
#include "text/row_builder.h"
#include "text/row_fields.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

struct encoder {
    char *folder;
    const tokenizer *words; // or NULL
    int64_t vocabulary_size;
    time_t now;
    bool continuing;
    pthread_mutex_t lock; // between workers, until the first of them has loaded the template
    bool template_sought, template_loaded;
    osp_error template_fault;
    chat_template template;
    turn_ends ends;
};

struct encoder_worker {
    encoder *shared;
    text_worker tokenizing;
};

// The encoding of one row.
typedef struct {
    encoder *shared;
    json_object *fields;
    row_builder out;
} job;

// ---- Text

static bool require_tokenizer(const encoder *shared, osp_error *error) {
    return shared->words ||
           FAIL(error, OSP_ERROR_INPUT, "%s has no tokenizer, so rows must hold \"input_ids\"",
                shared->folder);
}

// Empty for NULL.
static tokenizer_input input_of(json_object *string) {
    return (tokenizer_input){.text = json_object_get_string(string),
                             .bytes = (size_t)json_object_get_string_len(string)};
}

static bool encode_text(job *self, json_object *text, osp_error *error) {
    return require_text(text, "text", error) && require_tokenizer(self->shared, error) &&
           append_opening_text(&self->out, input_of(text), error) && append_eos(&self->out, error);
}

// The two are tokenized apart, so that training sees the prompt as generation will.
static bool encode_pair(job *self, tokenizer_input prompt, tokenizer_input completion,
                        osp_error *error) {
    if (!require_tokenizer(self->shared, error) ||
        !append_opening_text(&self->out, prompt.bytes ? prompt : completion, error))
        return false;
    if (!prompt.bytes) {
        for (int i = 0; i < self->out.facts->before.count; i++)
            BUFFER_PUSH(&self->out.row->labels, int32_t, NO_TARGET);
        return append_eos(&self->out, error);
    }
    label_rest(&self->out, false);
    return append_further_text(&self->out, completion, error) && append_eos(&self->out, error);
}

static bool encode_plain_prompt(job *self, json_object *prompt, osp_error *error) {
    if (!require_text(prompt, "prompt", error) || !require_tokenizer(self->shared, error) ||
        !append_opening_text(&self->out, input_of(prompt), error))
        return false;
    const tokenizer_facts *facts = self->out.facts;
    append_closing(&self->out, facts->after);
    if (!id_count(&self->out) && facts->bos != TOKEN_NONE)
        BUFFER_PUSH(&self->out.row->ids, int32_t, facts->bos);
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
        bool ignored = id == NO_TARGET && numbers == &self->out.row->labels;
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
    json_object *labels = self->out.for_training ? row_filled_field(self->fields, "labels") : NULL;
    json_object *mask = row_filled_field(self->fields, "attention_mask");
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
    if (!allow(&self->out.memory, HELD_BYTES_PER_ID * (int64_t)count, error) ||
        !append_numbers(self, ids, "input_ids", mask, &self->out.row->ids, error))
        return false;
    if (labels)
        return append_numbers(self, labels, "labels", mask, &self->out.row->labels, error);
    label_rest(&self->out, true);
    return true;
}

// ---- Conversations

static bool load_shared_template(encoder *shared, osp_error *error) {
    if (!require_tokenizer(shared, error))
        return false;
    pthread_mutex_lock(&shared->lock);
    if (!shared->template_sought) {
        shared->template_sought = true;
        shared->template_loaded =
            chat_template_load(&shared->template, shared->folder, shared->words,
                               &shared->template_fault) &&
            turn_ends_init(&shared->ends, tokenizer_describe(shared->words)->vocabulary_size,
                           &shared->template_fault);
    }
    pthread_mutex_unlock(&shared->lock);
    if (!shared->template_loaded)
        *error = shared->template_fault;
    return shared->template_loaded;
}

static bool load_template(job *self, osp_error *error) {
    return load_shared_template(self->shared, error) &&
           allow(&self->out.memory, self->shared->template.memory_bytes + self->shared->ends.count,
                 error);
}

static bool label_chat(job *self, rendered_chat *chat, osp_error *error) {
    label_rest(&self->out, false);
    if (!buffer_check(&self->out.row->labels, error) || !chat_find_turns(chat, error))
        return false;
    chat_tokens tokens = {
        .words = self->shared->words,
        .ids = ids_of(&self->out),
        .offsets = BUFFER_ITEMS(&self->out.offsets, int32_t),
        .labels = BUFFER_ITEMS(&self->out.row->labels, int32_t),
        .count = id_count(&self->out),
        .text_bytes = self->out.covered_bytes,
        .ends = &self->shared->ends,
    };
    if (!label_turns(chat, &tokens))
        return true;
    turn_ends_note(tokens.ends, self->out.facts->eos, ENDS_REPLY);
    return append_eos(&self->out, error);
}

static bool render_prompt(job *self, conversation *talk, rendered_chat *chat, osp_error *error) {
    if (self->shared->continuing)
        return chat_render_unfinished(chat, error);
    while (talk->count && talk->speakers.data[talk->count - 1] == SPEAKER_ASSISTANT) {
        conversation_drop_last(talk);
        self->out.row->dropped_answer = true;
    }
    if (!talk->count)
        return FAIL(error, OSP_ERROR_INPUT,
                    "the row holds only the assistant's answer, and no message to answer; to "
                    "continue that answer, pass --continue-final-message");
    return chat_render(chat, true, error);
}

static bool encode_conversation(job *self, conversation *talk, osp_error *error) {
    talk->tools = row_filled_field(self->fields, "tools");
    if (talk->tools && !require_list(talk->tools, "tools", error))
        return false;
    rendered_chat chat = {.template = &self->shared->template,
                          .talk = talk,
                          .now = self->shared->now,
                          .memory = &self->out.memory};
    bool ok = (chat.variant = chat_template_choose(chat.template, talk->tools, error)) &&
              (self->out.for_training ? chat_render(&chat, false, error)
                                      : render_prompt(self, talk, &chat, error));
    tokenizer_input text = {buffer_text(&chat.whole.text), chat.whole.text.size,
                            BUFFER_ITEMS(&chat.outside, byte_range),
                            BUFFER_COUNT(&chat.outside, byte_range)};
    ok = ok && append_text(&self->out, text, self->out.for_training, error) &&
         (!self->out.for_training || label_chat(self, &chat, error));
    rendered_chat_free(&chat);
    return ok;
}

// With a `completion`, only its turns are targets.
static bool encode_messages(job *self, json_object *list, const char *name, json_object *completion,
                            osp_error *error) {
    conversation talk = {0};
    bool ok = allow(&self->out.memory, conversation_bytes(list) + conversation_bytes(completion),
                    error) &&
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
    tokenizer_input task = input_of(instruction), detail = input_of(input);
    size_t copied_bytes = 4 * (task.bytes + detail.bytes) + input_of(output).bytes;
    if (!allow(&self->out.memory, (int64_t)copied_bytes, error))
        return false;
    buffer request = {0};
    buffer_append(&request, task.text, task.bytes);
    if (detail.bytes) {
        buffer_append_text(&request, "\n\n");
        buffer_append(&request, detail.text, detail.bytes);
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
    bool has_text = row_filled_field(self->fields, "text");
    bool has_pair =
        row_filled_field(self->fields, "prompt") || row_filled_field(self->fields, "completion");
    bool has_alpaca =
        row_filled_field(self->fields, "instruction") && row_field(self->fields, "output");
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
    if ((field = row_filled_field(self->fields, "input_ids")))
        return encode_ids(self, field, error);
    if ((field = row_filled_field(self->fields, "messages")))
        return encode_messages(self, field, "messages", NULL, error);
    if (self->out.for_training && (field = row_filled_field(self->fields, "conversations")))
        return encode_messages(self, field, "conversations", NULL, error);
    if (self->out.for_training)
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
    const tokenizer *words = worker->shared->words;
    row_builder out = {.tokenizing = &worker->tokenizing,
                       .facts = words ? tokenizer_describe(words) : NULL,
                       .for_training = true,
                       .max_length = INT64_MAX,
                       .memory = {.held_bytes = 8 * KIB, .limit_bytes = limit_bytes},
                       .row = row};
    return (job){worker->shared, fields, out};
}

static bool cut_and_check(job *self, osp_error *error) {
    encoded_row *row = self->out.row;
    if (!buffer_check(&row->ids, error) || !buffer_check(&row->labels, error))
        return false;
    row->cut = id_count(&self->out) > self->out.max_length;
    if (row->cut) {
        buffer_truncate(&row->ids, (size_t)self->out.max_length * ID_BYTES);
        buffer_truncate(&row->labels, row->ids.size);
    }
    for (int64_t i = 0; i < id_count(&self->out); i++)
        if (ids_of(&self->out)[i] >= self->shared->vocabulary_size)
            return FAIL(error, OSP_ERROR_INPUT,
                        "the tokenizer gives the id %" PRId32
                        ", outside the model's vocabulary of %" PRId64 " tokens",
                        ids_of(&self->out)[i], self->shared->vocabulary_size);
    return true;
}

static bool end_job(job *self, bool ok, osp_error *error) {
    buffer_free(&self->out.offsets);
    self->out.row->memory_bytes = self->out.memory.peak_bytes;
    return ok && cut_and_check(self, error);
}

bool encode_prompt(encoder_worker *worker, json_object *fields, int64_t limit_bytes,
                   encoded_row *row, osp_error *error) {
    job self = begin_job(worker, fields, limit_bytes, row);
    self.out.for_training = false;
    return end_job(&self, encode_kind(&self, error), error) &&
           (row->ids.size || FAIL(error, OSP_ERROR_INPUT, "the prompt is empty"));
}

bool encode_example(encoder_worker *worker, json_object *fields, int64_t max_length,
                    int64_t limit_bytes, encoded_row *row, osp_error *error) {
    job self = begin_job(worker, fields, limit_bytes, row);
    self.out.max_length = max_length;
    return end_job(&self, encode_kind(&self, error), error);
}

bool encode_piece(encoder_worker *worker, json_object *fields, bool first, bool last,
                  int64_t limit_bytes, encoded_row *row, osp_error *error) {
    job self = begin_job(worker, fields, limit_bytes, row);
    bool ok = require_tokenizer(self.shared, error) &&
              (first ? append_opening_text : append_further_text)(
                  &self.out, input_of(row_field(fields, "text")), error) &&
              (!last || append_eos(&self.out, error));
    label_rest(&self.out, true);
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

void encoder_set_continuing(encoder *self, bool continuing) {
    self->continuing = continuing;
}

bool encoder_wants_template(encoder *self, const char *text, bool *wants, osp_error *error) {
    *wants = false;
    if (!self->words)
        return true;
    bool marked = true;
    bool ok = load_shared_template(self, error) &&
              (!self->template.usual.file ||
               text_holds_marks(&self->template, text, self->now, &marked, error));
    *wants = ok && !marked;
    return ok;
}

int encoder_turn_ends(encoder *self, int32_t ids[EOS_ID_LIMIT]) {
    return turn_ends_list(&self->ends, ids);
}

void encoder_close(encoder *self) {
    if (!self)
        return;
    chat_template_free(&self->template);
    turn_ends_free(&self->ends);
    pthread_mutex_destroy(&self->lock);
    free(self->folder);
    free(self);
}

encoder_worker *encoder_worker_open(encoder *shared, osp_error *error) {
    encoder_worker *worker = calloc(1, sizeof *worker);
    if ((worker || FAIL_MEMORY(error)) &&
        (!shared->words ||
         tokenizer_worker_create(shared->words, &worker->tokenizing.worker, error))) {
        worker->shared = shared;
        return worker;
    }
    free(worker);
    return NULL;
}

void encoder_worker_close(encoder_worker *worker) {
    if (worker)
        tokenizer_worker_free(worker->tokenizing.worker);
    free(worker);
}
