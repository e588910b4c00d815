// From the body of a request to a row. Each field is obeyed, changes no answer, or is refused.
#include "requests/openai.h"

#include "base/fields.h"
#include "base/random.h"
#include "text/chat/message.h"

#include <math.h>
#include <stdarg.h>
#include <string.h>

enum { MOST_SAMPLES = 128 };
enum { CHAT = 1, TEXT = 2, BOTH = CHAT | TEXT };

typedef enum {
    TO_ROW,   // a row has the field too
    READ,     // by this file
    HARMLESS, // it changes no answer
    FIXED,    // only at the value that changes nothing, if it has one
} treatment;

static const struct {
    const char *names; // between spaces
    unsigned endpoints;
    treatment how;
    const char *neutral, *advice;
} known_fields[] = {
    {" temperature top_p top_k min_p typical_p do_sample seed stop max_tokens max_new_tokens "
     "max_completion_tokens min_tokens min_new_tokens repetition_penalty frequency_penalty "
     "presence_penalty logit_bias ignore_eos response_format json_schema "
     "no_repeat_ngram_size suppress_tokens bad_words_ids ",
     BOTH, TO_ROW, NULL, NULL},
    {" messages tools tool_choice documents chat_template_kwargs continue_final_message ", CHAT,
     TO_ROW, NULL, NULL},
    {" model n stream stream_options logprobs best_of ", BOTH, READ, NULL, NULL},
    {" top_logprobs parallel_tool_calls reasoning_effort add_generation_prompt ", CHAT, READ, NULL,
     NULL},
    {" prompt echo ", TEXT, READ, NULL, NULL},
    {" user metadata store service_tier safety_identifier prediction prompt_cache_key "
     "prompt_cache_retention prompt_cache_options cache_prompt ",
     BOTH, HARMLESS, NULL, NULL},
    {" suffix ", TEXT, FIXED, "\"\"", "write the model's own marks for a gap into the prompt"},
    {" echo ", CHAT, FIXED, "false", "/v1/completions has it"},
    {" modalities ", CHAT, FIXED, "[\"text\"]", "answers are text"},
    {" audio ", CHAT, FIXED, NULL, "answers are text"},
    {" verbosity ", CHAT, FIXED, "\"medium\"", "ask for a length in the messages"},
    {" functions function_call ", CHAT, FIXED, "[]", "use \"tools\" and \"tool_choice\""},
    {" web_search_options ", CHAT, FIXED, NULL, "declare a search among the \"tools\""},
    {" use_beam_search ", BOTH, FIXED, "false", "there is no beam search"},
    {" num_beams ", BOTH, FIXED, "1", "there is no beam search"},
    {" skip_special_tokens ", BOTH, FIXED, "true", "\"logprobs\" lists every token"},
    {" chat_template ", BOTH, FIXED, NULL, "the server has the model's own template"},
};

typedef struct {
    osp_request *request;
    openai_form *form;
    json_object *body, *row;
    osp_error *error;
} reading;

PRINTF_LIKE(3) static bool refuse(reading *self, const char *field, const char *rule, ...) {
    char text[256];
    va_list values;
    va_start(values, rule);
    vsnprintf(text, sizeof text, rule, values);
    va_end(values);
    snprintf(self->form->parameter, sizeof self->form->parameter, "%s", field);
    return FAIL(self->error, OSP_ERROR_INPUT, "\"%.60s\" %s", field, text);
}

static json_object *field_of(const reading *self, const char *name) {
    return json_object_object_get(self->body, name);
}

static bool put(reading *self, json_object *object, const char *name, json_object *value) {
    return json_put_new(object, name, value) || FAIL_MEMORY(self->error);
}

// As JSON, so that the quotes of "2" show.
static const char *shown(json_object *value) {
    const char *text = json_text(value, JSON_C_TO_STRING_NOSLASHESCAPE);
    return text ? text : "given";
}

// These two leave the result as it is if the field is absent.
static bool read_flag(reading *self, json_object *object, const char *name, bool *flag) {
    json_object *value = json_object_object_get(object, name);
    if (value && !json_object_is_type(value, json_type_boolean))
        return refuse(self, name, "is %.40s, but must be true or false", shown(value));
    *flag = value ? json_object_get_boolean(value) : *flag;
    return true;
}

static bool read_count(reading *self, const char *name, int least, int most, int *count) {
    json_object *value = field_of(self, name);
    const double number = value ? fields_number_of(value) : *count;
    if (value && !(number >= least && number <= most && number == (int)number))
        return refuse(self, name, "is %.40s, but must be a whole number from %d to %d",
                      shown(value), least, most);
    *count = (int)number;
    return true;
}

// ---- Which fields there are

static bool lists(const char *names, const char *name) {
    char word[64];
    return !strchr(name, ' ') && snprintf(word, sizeof word, " %s ", name) < (int)sizeof word &&
           strstr(names, word);
}

static bool sort_field(reading *self, const char *name, json_object *value) {
    const unsigned endpoint = self->form->is_chat ? CHAT : TEXT;
    for (int i = 0; i < COUNT_OF(known_fields); i++) {
        if (!(known_fields[i].endpoints & endpoint) || !lists(known_fields[i].names, name))
            continue;
        if (known_fields[i].how != FIXED)
            return known_fields[i].how != TO_ROW ||
                   put(self, self->row, name, json_object_get(value));
        const char *neutral = known_fields[i].neutral;
        return (neutral && !strcmp(shown(value), neutral)) ||
               refuse(self, name, "is not supported; %s", known_fields[i].advice);
    }
    return refuse(self, name, "is no field of a %s completion that this server knows",
                  self->form->is_chat ? "chat" : "text");
}

static bool sort_fields(reading *self) {
    json_object_iter field;
    json_object_object_foreachC(self->body, field) {
        if (field.val && !sort_field(self, field.key, field.val))
            return false;
    }
    return true;
}

// A batch file is run by the model on the command line, whichever it was written for.
static bool check_model(reading *self) {
    json_object *given = field_of(self, "model");
    const char *served = self->request->reader->model_name, *asked = json_object_get_string(given);
    if (given && !is_text(given))
        return refuse(self, "model", "must be a string");
    if (!given || self->form->is_in_batch || !strcmp(asked, served) ||
        (strrchr(served, '/') && *asked && !strcmp(asked, strrchr(served, '/') + 1)))
        return true;
    self->form->status = HTTP_NOT_FOUND;
    self->form->code = "model_not_found";
    return refuse(self, "model", "is \"%.80s\", but this server has only \"%.120s\"", asked,
                  served);
}

// ---- Fields of both kinds

static bool read_streaming(reading *self) {
    json_object *options = field_of(self, "stream_options");
    if (!read_flag(self, self->body, "stream", &self->form->streams))
        return false;
    if (self->form->streams && self->form->is_in_batch)
        return refuse(self, "stream", "must be false in a batch file");
    if (options && !is_object(options))
        return refuse(self, "stream_options", "must be an object");
    return read_flag(self, options, "include_usage", &self->form->streams_usage);
}

static bool read_samples(reading *self) {
    int samples = 1, best_of = 0;
    if (!read_count(self, "n", 1, MOST_SAMPLES, &samples) ||
        !read_count(self, "best_of", 1, MOST_SAMPLES, &best_of))
        return false;
    if (best_of && best_of != samples)
        return refuse(self, "best_of",
                      "is only supported where it equals \"n\"; ask for all, with \"logprobs\"");
    return put(self, self->row, "num_return_sequences", json_object_new_int(samples));
}

static bool exceeds(const reading *self, const char *name, double bound) {
    return fields_number_of(field_of(self, name)) > bound;
}

static bool is_fraction(const reading *self, const char *name) {
    return exceeds(self, name, 0) && fields_number_of(field_of(self, name)) < 1;
}

// OpenAI samples by default, so its clients send these fields without a temperature. A model that
// is greedy by default would drop them.
static bool imply_sampling(reading *self) {
    const bool is_meant = exceeds(self, "n", 1) || exceeds(self, "top_k", 1) ||
                          is_fraction(self, "top_p") || is_fraction(self, "min_p") ||
                          is_fraction(self, "typical_p");
    return !is_meant || !self->request->reader->may_start_sampling ||
           field_of(self, "temperature") || field_of(self, "do_sample") ||
           put(self, self->row, "do_sample", json_object_new_boolean(true));
}

static bool read_logprobs(reading *self) {
    openai_form *form = self->form;
    int likeliest = 0;
    form->has_logprobs = field_of(self, "logprobs");
    if ((form->is_chat && !read_flag(self, self->body, "logprobs", &form->has_logprobs)) ||
        !read_count(self, form->is_chat ? "top_logprobs" : "logprobs", 0, MOST_TOP_LOGPROBS,
                    &likeliest))
        return false;
    if (likeliest && !form->has_logprobs)
        return refuse(self, "top_logprobs", "needs \"logprobs\": true");
    if (form->has_logprobs)
        self->request->bytes_per_logprob = form->is_chat ? CHAT_LOGPROB_BYTES : TEXT_LOGPROB_BYTES;
    return put(self, self->row, "top_logprobs", json_object_new_int(likeliest));
}

// ---- Chat completions

// Whether the template gives two prompts for two values of a variable. Both are JSON.
static bool template_heeds(const reading *self, const char *variable, const char *value,
                           const char *other) {
    request_reader *reader = self->request->reader;
    encoded_row encoded[2] = {0};
    bool rendered = true;
    for (int i = 0; i < 2; i++) {
        char text[256];
        json_object *row = NULL;
        osp_error ignored;
        snprintf(text, sizeof text,
                 "{\"messages\": [{\"role\": \"user\", \"content\": \"Hello\"}], "
                 "\"chat_template_kwargs\": {\"%s\": %s}}",
                 variable, i ? other : value);
        rendered &=
            json_parse(text, strlen(text), &row, &ignored) &&
            encode_prompt(reader->worker, row, NULL,
                          reader->reading_bytes - self->request->read_bytes, &encoded[i], &ignored);
        json_object_put(row);
    }
    const bool differs =
        rendered && (encoded[0].ids.size != encoded[1].ids.size ||
                     memcmp(encoded[0].ids.data, encoded[1].ids.data, encoded[0].ids.size));
    encoded_row_free(&encoded[0]);
    encoded_row_free(&encoded[1]);
    return differs;
}

// Takes over `value`. One that the request sets itself comes first.
static bool set_template_variable(reading *self, const char *name, json_object *value) {
    if (!json_object_object_get(self->row, "chat_template_kwargs") &&
        !put(self, self->row, "chat_template_kwargs", json_object_new_object())) {
        json_object_put(value);
        return false;
    }
    json_object *variables = json_object_object_get(self->row, "chat_template_kwargs");
    if (!json_object_object_get(variables, name))
        return put(self, variables, name, value);
    json_object_put(value);
    return true;
}

static bool may_reason(const reading *self) {
    const reply_format *format =
        self->request->reader->defaults.words
            ? encoder_reply_format(self->request->reader->defaults.encoder, &(osp_error){0})
            : NULL;
    return format && reply_format_describe(format)->framing.reasoning_open;
}

static bool read_effort(reading *self) {
    static const char *const switches[] = {"enable_thinking", "thinking"};
    json_object *effort = field_of(self, "reasoning_effort");
    const char *level = json_object_get_string(effort);
    if (!effort)
        return true;
    if (!lists(" none minimal low medium high xhigh max ", level))
        return refuse(self, "reasoning_effort", "must be such as none, low, medium or high");
    const bool is_off = !strcmp(level, "none");
    for (int i = 0; i < COUNT_OF(switches) && is_off; i++)
        if (template_heeds(self, switches[i], "true", "false"))
            return set_template_variable(self, switches[i], json_object_new_boolean(false));
    if (template_heeds(self, "reasoning_effort", "\"low\"", "\"high\""))
        return set_template_variable(self, "reasoning_effort", json_object_get(effort));
    return (is_off && !may_reason(self)) ||
           refuse(self, "reasoning_effort",
                  "cannot be \"%s\" with this model, whose chat template has no such setting",
                  level);
}

static bool is_message(json_object *item) {
    return is_text(json_object_object_get(item, "role"));
}

static bool is_function(json_object *item) {
    return is_text(json_object_object_get(function_of(item), "name")) &&
           (!row_field(item, "type") || row_field_is(item, "type", "function"));
}

static bool check_list(reading *self, const char *name, bool (*is_fit)(json_object *item),
                       const char *items) {
    json_object *list = field_of(self, name);
    return !list || is_list_of(list, is_fit) || refuse(self, name, "must be a list of %s", items);
}

// A row's columns may also hold their lists as text, or data that no template is meant to get.
static bool check_chat_types(reading *self) {
    json_object *variables = field_of(self, "chat_template_kwargs");
    if (!list_length(field_of(self, "messages")))
        return refuse(self, "messages", "must be a list of one or more messages");
    return check_list(self, "messages", is_message, "objects with a role") &&
           check_list(self, "tools", is_function, "functions with a name") &&
           check_list(self, "documents", is_object, "objects") &&
           (!variables || is_object(variables) ||
            refuse(self, "chat_template_kwargs", "must be an object"));
}

// A row keeps them quietly, since they may be there to score its answer.
static bool check_documents(reading *self) {
    return !list_length(field_of(self, "documents")) ||
           template_heeds(self, "documents", "[{\"title\": \"a\", \"text\": \"a\"}]", "[]") ||
           refuse(self, "documents", "has no place in this chat template; put them in a message");
}

static bool read_chat(reading *self) {
    bool parallel = true, continues = false, opens_turn = true;
    if (!check_chat_types(self) || !read_effort(self) || !check_documents(self) ||
        !read_flag(self, self->body, "parallel_tool_calls", &parallel) ||
        !read_flag(self, self->body, "continue_final_message", &continues) ||
        !read_flag(self, self->body, "add_generation_prompt", &opens_turn))
        return false;
    if (!opens_turn && !continues)
        return refuse(self, "add_generation_prompt", "can be false only to continue_final_message");
    self->request->ends_at_first_call = !parallel;
    return put(self, self->row, "add_generation_prompt", json_object_new_boolean(true)) &&
           request_read_rules(self->request, self->row, self->error) &&
           request_add_prompt(self->request, self->row, false, self->error);
}

// ---- Text completions

static bool is_number(json_object *item) {
    return !isnan(fields_number_of(item));
}

// The reader of rows checks each.
static bool is_ids(json_object *list) {
    return list_length(list) && is_list_of(list, is_number);
}

static bool add_prompt(reading *self, json_object *prompt) {
    if (!is_text(prompt) && !is_ids(prompt))
        return refuse(self, "prompt", "must be a string or a list of token ids, or a list of such");
    json_object *row = json_object_new_object();
    const bool done =
        put(self, row, is_text(prompt) ? "prompt" : "input_ids", json_object_get(prompt)) &&
        request_add_prompt(self->request, row, true, self->error);
    json_object_put(row);
    return done;
}

static bool read_text(reading *self) {
    json_object *prompt = field_of(self, "prompt"), *limit = field_of(self, "max_tokens");
    const bool only_reads = limit && fields_number_of(limit) == 0;
    if (only_reads)
        json_object_object_del(self->row, "max_tokens");
    if (!read_flag(self, self->body, "echo", &self->request->echoes) ||
        !request_read_rules(self->request, self->row, self->error))
        return false;
    if (only_reads)
        self->request->rules.sampling.max_new_tokens = 0;
    if (is_ids(prompt) || !list_length(prompt))
        return add_prompt(self, prompt);
    for (size_t i = 0; i < list_length(prompt); i++)
        if (!add_prompt(self, list_item(prompt, i)))
            return false;
    return true;
}

// ---- The whole

// The readers of rows name a field in their messages. Any other fault of a row lies in its prompt.
static void blame_field(reading *self) {
    openai_form *form = self->form;
    const char *blamed = form->is_chat ? "messages" : "prompt", *first = NULL;
    json_object_iter field;
    json_object_object_foreachC(self->body, field) {
        char quoted[64];
        snprintf(quoted, sizeof quoted, "\"%s\"", field.key);
        const char *found = strstr(self->error->message, quoted);
        if (found && (!first || found < first))
            first = found, blamed = field.key;
    }
    snprintf(form->parameter, sizeof form->parameter, "%s", blamed);
}

static bool read_body(reading *self) {
    if (!sort_fields(self) || !check_model(self) || !read_streaming(self) || !read_samples(self) ||
        !imply_sampling(self) || !read_logprobs(self))
        return false;
    request_rules *rules = &self->request->rules;
    if ((self->form->is_chat ? read_chat : read_text)(self)) {
        if (self->form->is_in_batch && !rules->has_own_seed)
            rules->seed = random_derive(rules->seed, self->form->id);
        return request_make_choices(self->request, self->error);
    }
    if (!*self->form->parameter)
        blame_field(self);
    if (self->request->is_too_long)
        self->form->code = "context_length_exceeded";
    return false;
}

static bool read_url(reading *self, const char *url) {
    self->form->is_chat = !strcmp(url, "/v1/chat/completions");
    if (self->form->is_chat || !strcmp(url, "/v1/completions"))
        return true;
    self->form->status = HTTP_NOT_FOUND;
    return refuse(self, "url", "is %.80s, but must be /v1/chat/completions or /v1/completions",
                  url);
}

void openai_read(osp_request *request, const char *url, const char *body, size_t bytes) {
    osp_error error;
    reading self = {request, &request->openai, .row = json_object_new_object(), .error = &error};
    if (!read_url(&self, url) || !request_parse(request, body, bytes, &self.body, &error) ||
        !read_body(&self))
        openai_refuse(request, &error);
    json_object_put(self.row);
    json_object_put(self.body);
}

void openai_refuse(osp_request *self, const osp_error *cause) {
    openai_form *form = &self->openai;
    self->failure = *cause;
    form->streams = false;
    if (!form->status)
        form->status = cause->status == OSP_ERROR_BUDGET   ? HTTP_TOO_LARGE
                       : cause->status == OSP_ERROR_BUSY   ? HTTP_TOO_MANY_REQUESTS
                       : cause->status == OSP_ERROR_SYSTEM ? HTTP_SERVER_ERROR
                                                           : HTTP_BAD_REQUEST;
}
