#include "requests/request.h"

#include "base/machine.h"

#include <stdlib.h>

enum {
    CHOICE_LIMIT = 2048,
    TOKEN_BYTES = 48,       // that a token is expected to add, with its text in the response
    PARSED_COPIES = 6,      // of a request's text, while it is read
    PROMISED_TOKENS = 1024, // a choice starts only if it could grow so far beside the others
};

osp_request *request_new(request_reader *reader, osp_error *error) {
    osp_request *self = calloc(1, sizeof *self);
    if (self)
        self->reader = reader;
    else
        (void)FAIL_MEMORY(error);
    return self;
}

void request_drop_choices(osp_request *self, scheduler *from) {
    for (choice *each = self->choices; each && each < self->choices + self->started; each++) {
        if (each->is_running)
            scheduler_cancel(from, &each->result);
        completion_free(&each->result);
        completion_free(&each->echo);
    }
    for (int64_t i = 0; i < BUFFER_COUNT(&self->prompts, request_prompt); i++) {
        buffer_free(&BUFFER_ITEMS(&self->prompts, request_prompt)[i].ids);
        buffer_free(&BUFFER_ITEMS(&self->prompts, request_prompt)[i].text);
    }
    buffer_free(&self->prompts);
    request_rules_free(&self->rules);
    free(self->choices);
    self->rules = (request_rules){0};
    self->choices = NULL;
    self->choice_count = self->started = self->running = 0;
}

void request_free(osp_request *self) {
    request_drop_choices(self, NULL);
    buffer_free(&self->response);
    free(self);
}

// ---- Reading

static int64_t bytes_left(const osp_request *self) {
    return self->reader->reading_bytes - self->read_bytes;
}

static bool refuse_size(const osp_request *self, osp_error *error) {
    return FAIL(error, OSP_ERROR_BUDGET,
                "the request is too large to read in the %s that --memory leaves for one",
                size_format(self->reader->reading_bytes).text);
}

bool request_parse(osp_request *self, const char *json, size_t bytes, json_object **object,
                   osp_error *error) {
    *object = NULL;
    self->read_bytes = json_tree_bytes(json, bytes) + PARSED_COPIES * (int64_t)bytes;
    if (bytes_left(self) < 0)
        return refuse_size(self, error);
    return json_parse_exactly(json, bytes, object, error) &&
           (json_object_is_type(*object, json_type_object) ||
            FAIL(error, OSP_ERROR_INPUT, "a request must be a JSON object"));
}

bool request_read_rules(osp_request *self, json_object *row, osp_error *error) {
    if (!request_rules_read(&self->rules, &self->reader->defaults, row, bytes_left(self), error) ||
        !request_rules_check_text(&self->rules, error))
        return false;
    self->read_bytes += self->rules.memory_bytes;
    return self->rules.has_own_seed || !self->reader->draws_seeds ||
           machine_entropy(&self->rules.seed) || FAIL_SYSTEM(error, "cannot draw a seed");
}

static bool check_length(osp_request *self, int64_t tokens, osp_error *error) {
    const sampling *how = &self->rules.sampling;
    self->is_too_long = tokens > self->reader->context_tokens;
    if (self->is_too_long)
        return FAIL(error, OSP_ERROR_INPUT,
                    "the prompt has %lld tokens, and the maximum context length is %lld tokens",
                    (long long)tokens, (long long)self->reader->context_tokens);
    return !how->max_length || tokens < how->max_length ||
           FAIL(error, OSP_ERROR_INPUT,
                "the prompt has %lld tokens, and \"max_length\" ends a row at %lld",
                (long long)tokens, (long long)how->max_length);
}

static bool keep_prompt(osp_request *self, json_object *row, const encoded_row *encoded,
                        osp_error *error) {
    json_object *text = self->echoes ? json_object_object_get(row, "prompt") : NULL;
    request_prompt *added = buffer_extend(&self->prompts, sizeof *added);
    if (!added)
        return FAIL_MEMORY(error);
    *added = (request_prompt){.form = encoded->is_reply ? AS_REPLY : AS_TEXT};
    buffer_append(&added->ids, encoded->ids.data, encoded->ids.size);
    if (text)
        buffer_append(&added->text, json_object_get_string(text),
                      (size_t)json_object_get_string_len(text));
    self->usage.prompt_tokens += BUFFER_COUNT(&added->ids, int32_t);
    self->read_bytes += (int64_t)(added->ids.capacity + added->text.capacity);
    return buffer_check(&added->ids, error) && buffer_check(&added->text, error);
}

bool request_add_prompt(osp_request *self, json_object *row, bool plain, osp_error *error) {
    request_reader *reader = self->reader;
    const int64_t limit = bytes_left(self);
    if ((BUFFER_COUNT(&self->prompts, request_prompt) + 1) * self->rules.sequences > CHOICE_LIMIT)
        return FAIL(error, OSP_ERROR_INPUT,
                    "a request may ask for %d choices, over all that its \"prompt\" lists",
                    CHOICE_LIMIT);
    encoded_row encoded = {0};
    bool done =
        plain ? encode_prompt(reader->worker, row, NULL, limit, &encoded, error)
              : request_encode(&reader->defaults, reader->worker, row, limit, &encoded, error);
    if (!done && error->status == OSP_ERROR_BUDGET)
        refuse_size(self, error);
    done = done && check_length(self, BUFFER_COUNT(&encoded.ids, int32_t), error) &&
           keep_prompt(self, row, &encoded, error);
    encoded_row_free(&encoded);
    return done;
}

bool request_make_choices(osp_request *self, osp_error *error) {
    const int64_t count = BUFFER_COUNT(&self->prompts, request_prompt) * self->rules.sequences;
    if (!(self->choices = calloc((size_t)count, sizeof *self->choices)))
        return FAIL_MEMORY(error);
    self->choice_count = count;
    return true;
}

// ---- Running

static int64_t prompt_tokens(const osp_request *self, int64_t index) {
    return BUFFER_COUNT(&request_prompt_of(self, index)->ids, int32_t);
}

static bool scores_prompts(const osp_request *self) {
    return self->echoes && self->bytes_per_logprob;
}

void request_start_choice(osp_request *self, scheduler *to) {
    const int64_t index = self->started++, sample = index % self->rules.sequences;
    const int64_t count = prompt_tokens(self, index);
    request_prompt *prompt = request_prompt_of(self, index);
    const int32_t *ids = BUFFER_ITEMS(&prompt->ids, int32_t);
    choice *own = &self->choices[index];
    const bool scores = scores_prompts(self) && count > 1;
    if (!completion_begin(&own->result, &self->rules, prompt->form, ids, count, &self->failure))
        return;
    if (!scores && !self->rules.sampling.max_new_tokens) {
        completion_finish(&own->result, FINISH_LENGTH, NULL);
        return;
    }
    own->echo.top_count = own->result.top_count;
    own->is_running = true;
    self->running++;
    scheduler_add(to, &(generation_request){.ids = ids,
                                            .id_count = (int32_t)count,
                                            .random_key = request_random_key(
                                                &self->rules, ids, count, (uint64_t)sample),
                                            .sampling = &self->rules.sampling,
                                            .stops = &self->rules.stops,
                                            .result = &own->result,
                                            .failure = &self->failure,
                                            .cached_tokens = sample ? NULL : &prompt->cached_tokens,
                                            .echo = scores ? &own->echo : NULL,
                                            .ends_at_first_call = self->ends_at_first_call});
}

void request_note_progress(osp_request *self) {
    self->usage.new_tokens = self->usage.cached_tokens = 0;
    for (int64_t i = 0; i < self->started; i++) {
        choice *each = &self->choices[i];
        self->usage.new_tokens += each->result.count;
        if (i % self->rules.sequences == 0)
            self->usage.cached_tokens += request_prompt_of(self, i)->cached_tokens;
        if (each->is_running && completion_check(&each->result, &self->failure))
            completion_check(&each->echo, &self->failure);
        if (each->is_running && each->result.finish) {
            each->is_running = false;
            self->running--;
        }
    }
}

// ---- Memory. What a choice needs only while it runs belongs to its slot.

static int64_t logprobs_bytes(const osp_request *self) {
    return (1 + self->rules.top_logprobs) * self->bytes_per_logprob;
}

static int64_t token_bytes(const osp_request *self) {
    return TOKEN_BYTES + 2 * self->rules.top_logprobs * (int64_t)sizeof(sampled_token) +
           logprobs_bytes(self);
}

// With what its response will take of the text that has not been sent.
static int64_t choice_bytes(const osp_request *self, int64_t index) {
    const choice *own = &self->choices[index];
    const completion *result = &own->result;
    const int64_t of_slot =
        own->is_running ? completion_measure(&self->rules, result->form, 0).running : 0;
    const int64_t unsent =
        (int64_t)result->text.size - (int64_t)(own->taken.text_bytes + own->taken.reasoning_bytes);
    return max64(completion_held_bytes(result) - of_slot, 0) + 2 * max64(unsent, 0) +
           (result->count - own->taken.tokens) * logprobs_bytes(self) +
           (self->echoes ? prompt_tokens(self, index) * token_bytes(self) : 0);
}

static int64_t promise_for(const osp_request *self, int64_t index) {
    const int64_t prompt = prompt_tokens(self, index);
    const int64_t most = min64(sampling_most_new_tokens(&self->rules.sampling, prompt),
                               self->reader->context_tokens - prompt + 1);
    const int64_t to_come = min64(most, PROMISED_TOKENS) - self->choices[index].result.count;
    return choice_bytes(self, index) + max64(to_come, 0) * token_bytes(self);
}

void request_measure(osp_request *self) {
    int64_t fixed = (int64_t)(sizeof *self + self->prompts.capacity + self->response.capacity) +
                    self->rules.memory_bytes + self->choice_count * (int64_t)sizeof(choice);
    const request_prompt *prompts = BUFFER_ITEMS(&self->prompts, request_prompt);
    for (int64_t i = 0; i < BUFFER_COUNT(&self->prompts, request_prompt); i++)
        fixed += (int64_t)(prompts[i].ids.capacity + prompts[i].text.capacity);
    self->held_bytes = self->promised_bytes = fixed;
    for (int64_t i = 0; i < self->started; i++) {
        const int64_t bytes = choice_bytes(self, i);
        self->held_bytes += bytes;
        self->promised_bytes += self->choices[i].is_running ? promise_for(self, i) : bytes;
    }
}

int64_t request_least_bytes(const osp_request *self) {
    int64_t bytes = 0;
    for (int64_t i = 0; i < self->choice_count; i++)
        bytes += choice_bytes(self, i);
    return bytes;
}

int64_t request_next_promise(const osp_request *self) {
    return promise_for(self, self->started);
}
