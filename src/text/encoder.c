#include "text/encoder.h"

#include "text/chat/fitting.h"
#include "text/chat/labels.h"
#include "text/chat/marks.h"
#include "text/chat/message.h"
#include "text/row/chat.h"
#include "text/row/given_ids.h"
#include "text/row/refused_fields.h"
#include "text/row/renaming.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

struct encoder {
    char *folder;
    const tokenizer *words; // or NULL
    osp_error why_no_words;
    int64_t vocabulary_size;
    time_t now;
    bool continuing;
    const column_map *columns; // or NULL
    pthread_mutex_t lock;      // between workers, until the first of them has loaded the template
    bool template_sought, template_loaded;
    osp_error template_fault;
    chat_template template;
    turn_ends ends;
    reply_format *replies; // or NULL, until it is asked for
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
    const prompt_defaults *defaults; // or NULL
    json_object *given;              // the fields as they came
} job;

// ---- Text

static bool require_tokenizer(const encoder *shared, osp_error *error) {
    if (!shared->words)
        *error = shared->why_no_words;
    return shared->words;
}

// Empty for NULL.
static tokenizer_input input_of(json_object *string) {
    return (tokenizer_input){.text = json_object_get_string(string),
                             .bytes = (size_t)json_object_get_string_len(string)};
}

static bool encode_text(job *self, json_object *text, osp_error *error) {
    const char *column = row_context_column(self->fields, text);
    if (column)
        return FAIL(error, OSP_ERROR_UNSUPPORTED,
                    "\"%s\" has no place beside \"text\"; write the row as \"messages\", or remove "
                    "the field",
                    column);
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
    label_remaining_ids(&self->out, false);
    return append_further_text(&self->out, completion, error) && append_eos(&self->out, error);
}

static bool encode_plain_prompt(job *self, tokenizer_input prompt, osp_error *error) {
    if (!require_tokenizer(self->shared, error) || !append_opening_text(&self->out, prompt, error))
        return false;
    const tokenizer_facts *facts = self->out.facts;
    append_closing(&self->out, facts->after);
    if (!id_count(&self->out) && facts->bos != TOKEN_NONE)
        BUFFER_PUSH(&self->out.row->ids, int32_t, facts->bos);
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
    label_remaining_ids(&self->out, false);
    if (!buffer_check(&self->out.row->labels, error))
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
    truth continues = value_as_switch(row_field(self->fields, "continue_final_message"));
    if (continues == TRUTH_NEITHER ? self->shared->continuing : continues == TRUTH_TRUE)
        return fit_unfinished(chat, talk, error);
    truth adds_turn = value_as_switch(row_field(self->fields, "add_generation_prompt"));
    while (adds_turn != TRUTH_TRUE && talk->count && is_assistant(talk, talk->count - 1)) {
        conversation_drop_last(talk);
        self->out.row->dropped_answer = true;
    }
    if (!talk->count)
        return FAIL(error, OSP_ERROR_INPUT,
                    "the row holds only the assistant's answer, and no message to answer; to "
                    "continue that answer, pass --continue-final-message");
    return fit_prompt(chat, talk, error);
}

// Empty turns at the end would teach the model to say nothing.
static bool render_example(job *self, conversation *talk, rendered_chat *chat, osp_error *error) {
    for (int64_t i = talk->count - 1; i >= 0; i--) {
        if (!is_assistant(talk, i) || facts_at(talk, i)->untrained)
            continue;
        if (!message_is_empty(message_at(talk, i)))
            break;
        facts_at(talk, i)->untrained = self->out.row->empty_completion = true;
    }
    return fit_example(chat, talk, error);
}

static bool encode_conversation(job *self, conversation *talk, osp_error *error) {
    rendered_chat chat = {.template = &self->shared->template, .now = self->shared->now};
    bool ok = (chat.variant = chat_template_choose(chat.template, talk->tools, error)) &&
              (self->out.for_training ? render_example : render_prompt)(self, talk, &chat, error);
    tokenizer_input text = {buffer_text(&chat.whole.text), chat.whole.text.size,
                            BUFFER_ITEMS(&chat.outside, byte_range),
                            BUFFER_COUNT(&chat.outside, byte_range)};
    ok = ok && append_text(&self->out, text, self->out.for_training, error) &&
         (!self->out.for_training || label_chat(self, &chat, error));
    if (ok && chat.template->leaves_opening)
        prepend_opening(&self->out);
    rendered_chat_free(&chat);
    self->out.row->is_reply = true;
    return ok;
}

static conversation begin_conversation(job *self) {
    return (conversation){.memory = &self->out.memory, .for_training = self->out.for_training};
}

static bool add_completion(job *self, conversation *talk, json_object *completion,
                           osp_error *error) {
    conversation_end_prompt(talk);
    if (is_array(completion) && !list_length(completion))
        return self->out.row->empty_completion = true;
    return value_is_blank(completion)
               ? conversation_add_text(talk, "assistant", completion, "completion", error)
               : row_chat_add_list(talk, self->fields, "completion", error);
}

// With a `completion`, only its turns are targets.
static bool encode_messages(job *self, const char *name, json_object *completion,
                            osp_error *error) {
    conversation talk = begin_conversation(self);
    bool ok = row_chat_from_list(&talk, self->fields, name, error) &&
              (!completion || add_completion(self, &talk, completion, error)) &&
              load_template(self, error) && encode_conversation(self, &talk, error);
    conversation_free(&talk);
    return ok;
}

// ---- A request and its answer

typedef struct {
    const char *request_column, *answer_column;
    const char *gap; // between the two, for a model with no chat template
} exchange_kind;

static const exchange_kind alpaca = {"instruction", "output", "\n\n"},
                           pair = {"prompt", "completion", ""};

static bool append_paragraph(job *self, buffer *text, json_object *string, const char *gap,
                             osp_error *error) {
    if (!allow(&self->out.memory, 4 * (int64_t)text_bytes(string), error))
        return false;
    buffer_append(text, json_object_get_string(string), text_bytes(string));
    buffer_append_text(text, gap);
    return buffer_check(text, error);
}

// With no chat template, the messages are the paragraphs of one prompt.
static bool encode_paragraphs(job *self, const conversation *talk, const char *last_gap,
                              json_object *answer, osp_error *error) {
    buffer text = {0};
    bool ok = true;
    for (int64_t i = 0; ok && i < talk->count; i++) {
        json_object *message = message_at(talk, i), *content = row_field(message, "content");
        if (!is_text(content) || row_field(message, "tool_calls") ||
            row_filled_field(message, "reasoning_content"))
            ok = FAIL(error, OSP_ERROR_INPUT,
                      "the model has no chat template, so \"%s\" can only hold plain text",
                      facts_at(talk, i)->column);
        ok = ok &&
             append_paragraph(self, &text, content, i + 1 < talk->count ? "\n\n" : last_gap, error);
    }
    tokenizer_input prompt = {.text = buffer_text(&text), .bytes = text.size};
    ok = ok && (answer ? encode_pair(self, prompt, input_of(answer), error)
                       : encode_plain_prompt(self, prompt, error));
    buffer_free(&text);
    return ok;
}

// A prompt for generation has no `answer`.
static bool encode_exchange(job *self, const exchange_kind *kind, json_object *request,
                            json_object *answer, osp_error *error) {
    conversation talk = begin_conversation(self);
    bool ok = load_template(self, error) &&
              row_chat_from_request(&talk, self->fields, request, kind->request_column, error);
    if (kind == &pair)
        conversation_end_prompt(&talk);
    if (ok && !self->shared->template.usual.file)
        ok = encode_paragraphs(self, &talk, kind->gap, answer, error);
    else if (ok)
        ok = (!answer ||
              conversation_add_text(&talk, "assistant", answer, kind->answer_column, error)) &&
             encode_conversation(self, &talk, error);
    conversation_free(&talk);
    return ok;
}

// The row keeps its tokens, so that `tokenize` can show them.
static bool skip_if_empty(job *self, json_object *answer) {
    if (value_is_blank(answer)) {
        self->out.row->empty_completion = true;
        buffer_truncate(&self->out.row->labels, 0);
        label_remaining_ids(&self->out, false);
    }
    return true;
}

static bool encode_alpaca(job *self, json_object *instruction, json_object *output,
                          osp_error *error) {
    json_object *input = row_field(self->fields, "input"), *request = NULL;
    buffer text = {0};
    bool ok = require_text(instruction, "instruction", error) &&
              require_text(output, "output", error) &&
              (!input || require_text(input, "input", error)) &&
              append_paragraph(self, &text, instruction, text_bytes(input) ? "\n\n" : "", error) &&
              append_paragraph(self, &text, input, "", error) &&
              ((request = json_object_new_string_len(buffer_text(&text), (int)text.size)) ||
               FAIL_MEMORY(error));
    buffer_free(&text);
    ok =
        ok && encode_exchange(self, &alpaca, request, output, error) && skip_if_empty(self, output);
    json_object_put(request);
    return ok;
}

// A prompt is plain text, unless the row's "system" or "history" makes it a user's message.
static bool encode_prompted(job *self, json_object *prompt, json_object *completion,
                            osp_error *error) {
    if (is_array(prompt))
        return encode_messages(self, "prompt", completion, error);
    if (!require_text(prompt, "prompt", error) ||
        (completion && !require_text(completion, "completion", error)))
        return false;
    bool ok = row_context_column(self->fields, prompt)
                  ? encode_exchange(self, &pair, prompt, completion, error)
              : completion ? encode_pair(self, input_of(prompt), input_of(completion), error)
                           : encode_plain_prompt(self, input_of(prompt), error);
    return ok && skip_if_empty(self, completion);
}

// ---- Kinds of row

// Adds the row's columns to the error.
static bool refuse_kind(const job *self, osp_error *error) {
    const column_list found = column_list_of(self->given);
    return columns_explain(&found, error);
}

// pandas and datasets write a blank cell as null. A column that is not there at all is a mistake.
static bool encode_null_cell(job *self, json_object *prompt, json_object *instruction,
                             osp_error *error) {
    json_object *blank = json_object_new_string("");
    bool ok = (blank || FAIL_MEMORY(error)) &&
              (instruction ? encode_alpaca(self, instruction, blank, error)
               : prompt    ? encode_prompted(self, prompt, blank, error)
                           : encode_text(self, blank, error));
    json_object_put(blank);
    return ok;
}

static bool encode_training_kind(job *self, osp_error *error) {
    json_object *prompt = row_field(self->fields, "prompt"),
                *completion = row_field(self->fields, "completion");
    json_object *instruction = row_field(self->fields, "instruction"),
                *output = row_field(self->fields, "output"),
                *text = row_field(self->fields, "text");
    // A CSV file that mixes kinds of row has empty cells in the other kinds' columns.
    bool has_text = row_filled_field(self->fields, "text");
    bool has_pair =
        row_filled_field(self->fields, "prompt") || row_filled_field(self->fields, "completion");
    bool has_alpaca = row_filled_field(self->fields, "instruction") && output;
    if (prompt && completion && (has_pair || !(has_text || has_alpaca)))
        return encode_prompted(self, prompt, completion, error);
    if (has_alpaca || (instruction && !text))
        return output ? encode_alpaca(self, instruction, output, error)
               : row_field_is_null(self->fields, "output")
                   ? encode_null_cell(self, NULL, instruction, error)
                   : require_text(NULL, "output", error) || refuse_kind(self, error);
    if (text)
        return encode_text(self, text, error);
    if (!completion && row_field_is_null(self->fields, prompt ? "completion" : "text"))
        return encode_null_cell(self, prompt, NULL, error);
    if (prompt || completion)
        return require_text(NULL, prompt ? "completion" : "prompt", error) ||
               refuse_kind(self, error);
    return FAIL(error, OSP_ERROR_INPUT,
                "a row needs \"text\", \"prompt\" and \"completion\", \"messages\", "
                "\"conversations\", \"instruction\" and \"output\", or \"input_ids\"") ||
           refuse_kind(self, error);
}

// A conversation that stops short of its answer must not leave that answer behind in a column.
static bool encode_listed_chat(job *self, const char *name, osp_error *error) {
    static const char *const answers[] = {"completion", "output"};
    json_object *list = row_field(self->fields, name);
    bool lacks_answer = self->out.for_training && list_length(list) &&
                        speaker_of(list_item(list, list_length(list) - 1)) == SPEAKER_USER;
    for (int i = 0; lacks_answer && i < COUNT_OF(answers); i++)
        if (row_listed_field(self->fields, answers[i]))
            return FAIL(
                error, OSP_ERROR_INPUT,
                "\"%s\" ends without an answer, and \"%s\" would be left out; add it as the "
                "assistant's last message, or remove the field",
                name, answers[i]);
    return encode_messages(self, name, NULL, error);
}

static bool encode_kind(job *self, osp_error *error) {
    json_object *prompt = row_field(self->fields, "prompt"),
                *completion = row_listed_field(self->fields, "completion");
    bool training = self->out.for_training;
    if (row_filled_field(self->fields, "input_ids"))
        return append_given_ids(&self->out, self->fields, self->shared->vocabulary_size, error);
    if (training && is_array(prompt) && is_array(completion)) // before "messages", as in TRL
        return encode_prompted(self, prompt, completion, error);
    if (row_filled_field(self->fields, "messages"))
        return encode_listed_chat(self, "messages", error);
    if ((training || !prompt) && row_filled_field(self->fields, "conversations"))
        return encode_listed_chat(self, "conversations", error);
    if (training)
        return encode_training_kind(self, error);
    return prompt ? encode_prompted(self, prompt, NULL, error)
                  : FAIL(error, OSP_ERROR_INPUT,
                         "a row needs \"prompt\", \"messages\" or \"input_ids\"") ||
                        refuse_kind(self, error);
}

static bool encode_row(job *self, osp_error *error) {
    json_object *renamed = NULL;
    self->fields = NULL;
    bool ok = row_rename(self->given, self->shared->columns, &self->out.memory, &renamed, error) &&
              row_prepare(renamed, &self->out.memory, &self->fields, error) &&
              (!self->defaults ||
               row_add_defaults(&self->fields, self->defaults->system, self->defaults->variables,
                                &self->out.memory, error)) &&
              refuse_fields(self->fields, self->out.for_training, error) &&
              encode_kind(self, error);
    json_object_put(self->fields);
    json_object_put(renamed);
    return ok;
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
    return (job){worker->shared, fields, out, .given = fields};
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

bool encode_prompt(encoder_worker *worker, json_object *fields, const prompt_defaults *defaults,
                   int64_t limit_bytes, encoded_row *row, osp_error *error) {
    job self = begin_job(worker, fields, limit_bytes, row);
    self.out.for_training = false;
    self.defaults = defaults;
    return end_job(&self, encode_row(&self, error), error) &&
           (row->ids.size || FAIL(error, OSP_ERROR_INPUT, "the prompt is empty"));
}

bool encode_example(encoder_worker *worker, json_object *fields, int64_t max_length,
                    int64_t limit_bytes, encoded_row *row, osp_error *error) {
    job self = begin_job(worker, fields, limit_bytes, row);
    self.out.max_length = max_length;
    return end_job(&self, encode_row(&self, error), error);
}

bool encode_piece(encoder_worker *worker, json_object *fields, bool first, bool last,
                  int64_t limit_bytes, encoded_row *row, osp_error *error) {
    job self = begin_job(worker, fields, limit_bytes, row);
    bool ok = require_tokenizer(self.shared, error) &&
              (first ? append_opening_text : append_further_text)(
                  &self.out, input_of(row_field(fields, "text")), error) &&
              (!last || append_eos(&self.out, error));
    label_remaining_ids(&self.out, true);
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
    error_set(&self->why_no_words, OSP_ERROR_INPUT,
              "%s has no tokenizer, so rows must hold \"input_ids\"", folder);
    self->vocabulary_size = min64(model_vocabulary_size, INT32_MAX);
    self->now = time(NULL);
    pthread_mutex_init(&self->lock, NULL);
    return self;
}

void encoder_explain_no_tokenizer(encoder *self, const osp_error *cause) {
    self->why_no_words = *cause;
}

void encoder_set_time(encoder *self, time_t now) {
    self->now = now;
}

bool encoder_check_chat(encoder *self, osp_error *error) {
    return load_shared_template(self, error) && chat_template_choose(&self->template, false, error);
}

const reply_format *encoder_reply_format(encoder *self, osp_error *error) {
    if (!self->replies && load_shared_template(self, error))
        self->replies = reply_format_open(self->folder, &self->template, self->words, error);
    return self->replies;
}

void encoder_set_columns(encoder *self, const column_map *columns) {
    self->columns = columns;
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
    reply_format_close(self->replies);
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
