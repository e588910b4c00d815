// drive_replies < rows. Each row is a prompt with its settings, the "folder" of a tokenizer, and
// "forced" token ids, which are taken as if a model had chosen them, up to the first that a schema
// refuses. Prints the row's results, with the pieces that a stream would have sent, or its error.
#include "generate/output.h"
#include "settings/settings.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

enum { LIMIT_BYTES = 64 << 20 };

typedef struct {
    char *folder;
    tokenizer *words;
    encoder *encoder;
    encoder_worker *worker;
    request_defaults defaults;
} text_model;

static void close_model(text_model *self) {
    request_defaults_close(&self->defaults);
    encoder_worker_close(self->worker);
    encoder_close(self->encoder);
    tokenizer_free(self->words);
    free(self->folder);
    *self = (text_model){0};
}

static bool open_model(text_model *self, const char *folder, osp_error *error) {
    static osp_options options;
    if (self->folder && !strcmp(folder, self->folder))
        return true;
    close_model(self);
    options_init(&options);
    self->folder = strdup(folder);
    if (!tokenizer_load(folder, LIMIT_BYTES, &self->words, error))
        return false;
    const int32_t size = tokenizer_describe(self->words)->vocabulary_size;
    const bool done =
        (self->encoder = encoder_open(folder, self->words, size, error)) &&
        (self->worker = encoder_worker_open(self->encoder, error)) &&
        settings_resolve_requests(&self->defaults, &options, NULL, NULL, size, NULL, error);
    self->defaults.words = self->words;
    self->defaults.encoder = self->encoder;
    self->defaults.rules.sampling.eos_ids[self->defaults.rules.sampling.eos_count++] =
        tokenizer_describe(self->words)->eos;
    return done;
}

// The mask's shortcuts must agree with trying every token.
static bool is_allowed(constraint *rule, int32_t id, int64_t vocabulary) {
    static uint8_t allowed[1 << 18];
    constraint_mask(rule, allowed, vocabulary);
    for (int32_t each = 0; each < vocabulary; each++)
        assert(allowed[each] == constraint_allows(rule, each));
    return allowed[id];
}

static void take_tokens(completion *result, const request_rules *rules, json_object *forced,
                        buffer *line) {
    const tokenizer *words = rules->defaults->words;
    size_t sent = 0;
    result->decoder = token_decoder_begin(words, NULL, 0, true);
    buffer_append_text(line, "{\"pieces\":[\"\"");
    for (int64_t i = 0; i < sampling_list_count(forced) && !result->finish; i++) {
        const int32_t id = json_object_get_int(sampling_list_item(forced, i));
        if (result->constraint && !is_allowed(result->constraint, id, rules->defaults->vocabulary))
            break;
        completion_add(result, (sampled_token){id, 0}, words, &rules->stops);
        if (sampling_ends_row(&rules->sampling, id))
            completion_finish(result, FINISH_STOP, words);
        buffer_append_text(line, ",");
        append_json_string(line, buffer_text(&result->reply.content) + sent,
                           result->reply.content.size - sent);
        sent = result->reply.content.size;
    }
    completion_finish(result, FINISH_LENGTH, words);
    buffer_append_text(line, "]}");
}

static bool answer(text_model *model, json_object *row, buffer *line, osp_error *error) {
    request_rules rules = {0};
    encoded_row prompt = {0};
    completion result = {0};
    bool done =
        open_model(model, json_object_get_string(json_object_object_get(row, "folder")), error) &&
        request_rules_read(&rules, &model->defaults, row, LIMIT_BYTES, error) &&
        request_encode(&model->defaults, model->worker, row, LIMIT_BYTES, &prompt, error) &&
        completion_begin(&result, &rules, prompt.is_reply ? AS_REPLY : AS_TEXT,
                         BUFFER_ITEMS(&prompt.ids, int32_t), BUFFER_COUNT(&prompt.ids, int32_t),
                         error);
    if (done)
        take_tokens(&result, &rules, json_object_object_get(row, "forced"), line);
    done = done && completion_format(&result, NULL, line, error);
    completion_free(&result);
    encoded_row_free(&prompt);
    request_rules_free(&rules);
    return done;
}

int main(void) {
    static text_model model;
    char *text = NULL;
    size_t capacity = 0;
    json_object *row;
    osp_error error;
    for (ssize_t bytes; (bytes = getline(&text, &capacity, stdin)) > 0; json_object_put(row)) {
        buffer line = {0};
        if (!json_parse_exactly(text, (size_t)bytes, &row, &error) ||
            !answer(&model, row, &line, &error)) {
            buffer_truncate(&line, 0);
            buffer_append_text(&line, "{\"error\":");
            append_json_string(&line, error.message, strlen(error.message));
            buffer_append_text(&line, "}");
        }
        puts(line.data);
        buffer_free(&line);
    }
    free(text);
    close_model(&model);
    return 0;
}
