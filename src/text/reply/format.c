#include "text/reply/format.h"

#include "base/bytes.h"
#include "base/model_file.h"
#include "base/path.h"
#include "text/chat/message.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

enum { OWN_TEMPLATE_LIMIT_BYTES = 16 * 1024 };

// `marks` has the text of them all, to look for added tokens in.
typedef struct {
    reply_format *result;
    const chat_template *template;
    buffer marks, spelling;
    osp_error *error;
} format_loader;

// ---- Marks

static void append_literal(buffer *expression, json_object *literal) {
    buffer_append_text(expression, expression->size ? "|" : "");
    for (const char *at = json_object_get_string(literal); *at; at++) {
        if (*at > 0 && ispunct((unsigned char)*at))
            buffer_append_byte(expression, '\\');
        buffer_append_byte(expression, *at);
    }
}

// A string or a list of them. The longest comes first, so that it wins where both match.
static bool append_literals(buffer *expression, json_object *given) {
    const size_t count = is_array(given) ? list_length(given) : 1;
    size_t left = count;
    for (size_t shorter_than = SIZE_MAX, longest = 1; longest; shorter_than = longest) {
        longest = 0;
        for (size_t i = 0; i < count; i++) {
            json_object *each = is_array(given) ? list_item(given, i) : given;
            if (text_bytes(each) == shorter_than) {
                append_literal(expression, each);
                left--;
            } else if (text_bytes(each) < shorter_than && text_bytes(each) > longest) {
                longest = text_bytes(each);
            }
        }
    }
    return count && !left;
}

// From `key`, or from `key`_pattern. Without either, *mark stays NULL.
static bool compile_mark(format_loader *self, json_object *spec, const char *key,
                         pcre2_code **mark) {
    char pattern_key[32];
    snprintf(pattern_key, sizeof pattern_key, "%s_pattern", key);
    json_object *literals = json_object_object_get(spec, key);
    json_object *written = json_object_object_get(spec, pattern_key);
    if (!literals && !written)
        return true;
    buffer expression = {0};
    buffer_append_text(&expression, is_text(written) ? json_object_get_string(written) : "");
    const bool done =
        ((literals ? !written && append_literals(&expression, literals) : is_text(written)) ||
         FAIL(self->error, OSP_ERROR_INPUT, "give \"%s\" as strings, or \"%s\" as one", key,
              pattern_key)) &&
        buffer_check(&expression, self->error) &&
        (*mark = search_compile(expression.data, self->error));
    for (size_t i = 0; i < expression.size; i++)
        if (expression.data[i] != '\\')
            buffer_append_byte(&self->marks, expression.data[i]);
    buffer_free(&expression);
    return done;
}

// ---- Fields

static field_role role_of(const char *name) {
    for (int i = 0; i < REASONING_FIELDS; i++)
        if (!strcmp(name, reasoning_fields[i]))
            return ROLE_REASONING;
    return !strcmp(name, "content")      ? ROLE_CONTENT
           : !strcmp(name, "tool_calls") ? ROLE_CALLS
                                         : ROLE_OTHER;
}

static bool add_field(format_loader *self, const char *name, json_object *spec) {
    reply_format *format = self->result;
    if (format->field_count == FIELD_LIMIT || !is_object(spec))
        return FAIL(self->error, OSP_ERROR_INPUT, "\"fields\" must hold up to %d objects",
                    FIELD_LIMIT);
    reply_field *field = &format->fields[format->field_count++];
    *field = (reply_field){role_of(name), json_object_get(spec), NULL, NULL};
    if (!compile_mark(self, spec, "open", &field->open) ||
        !compile_mark(self, spec, "close", &field->close))
        return FAIL_WITHIN(self->error, "%.40s", name);
    if (!field->open && format->implicit)
        return FAIL(self->error, OSP_ERROR_INPUT, "only one field may lack \"open\"");
    format->implicit = field->open ? format->implicit : field;
    return true;
}

static void drop_fields(reply_format *self) {
    while (self->field_count) {
        reply_field *field = &self->fields[--self->field_count];
        json_object_put(field->spec);
        pcre2_code_free(field->open);
        pcre2_code_free(field->close);
    }
    pcre2_code_free(self->anchor);
    self->anchor = NULL;
    self->implicit = NULL;
}

// ---- The folder's own

static bool read_own(const char *folder, json_object **own, osp_error *error) {
    const path_text path = path_join(folder, "tokenizer_config.json");
    FILE *file = path_exists(path.text) ? model_file_open(path.text, NULL, error) : NULL;
    if (!file)
        return !path_exists(path.text);
    json_stream stream = json_stream_begin(file, path.text);
    json_walk walk = {.bracket = '{'};
    while (json_stream_item(&stream, &walk, error) &&
           (!*own && json_stream_key_is(&stream, "response_template")
                ? json_stream_value(&stream, OWN_TEMPLATE_LIMIT_BYTES, own, error)
                : json_stream_skip(&stream, error)))
        continue;
    json_stream_end(&stream);
    fclose(file);
    return walk.done;
}

static const char *literal_of(json_object *spec, const char *key) {
    json_object *literal = json_object_object_get(spec, key);
    return is_text(literal) ? json_object_get_string(literal) : NULL;
}

static bool add_own_fields(format_loader *self) {
    reply_format *format = self->result;
    json_object *version = json_object_object_get(format->own, "version");
    json_object *listed = json_object_object_get(format->own, "fields");
    if (version && json_object_get_int(version) != 1)
        return FAIL(self->error, OSP_ERROR_UNSUPPORTED, "only version 1 is supported");
    if (!compile_mark(self, format->own, "start_anchor", &format->anchor))
        return false;
    if (!format->anchor || !is_object(listed))
        return FAIL(self->error, OSP_ERROR_INPUT, "it needs \"start_anchor\" and \"fields\"");
    json_object_iter field;
    json_object_object_foreachC(listed, field) {
        if (!add_field(self, field.key, field.val))
            return false;
    }
    return true;
}

// Marks that are patterns cannot be written out, so for those the known formats still count.
static void frame_by_own(reply_format *self) {
    reply_framing *framing = &self->facts.framing;
    bool reasons = false;
    for (const reply_field *each = self->fields; each < self->fields + self->field_count; each++) {
        const char *open = literal_of(each->spec, "open"), *close = literal_of(each->spec, "close");
        reasons |= each->role == ROLE_REASONING;
        if (each->role == ROLE_REASONING && open && close) {
            framing->reasoning_open = open;
            framing->reasoning_close = close;
        }
        if (each->role == ROLE_CONTENT && open)
            framing->answer_open = open;
        if (each->role == ROLE_CALLS && open)
            framing->call_open = open;
    }
    if (!reasons)
        framing->reasoning_open = framing->reasoning_close = NULL;
}

// A template that we cannot follow must not stop a job that only wants the text.
static bool use_own(format_loader *self, const char *folder) {
    reply_format *format = self->result;
    if (read_own(folder, &format->own, self->error) && (!format->own || add_own_fields(self)))
        return true;
    format->facts.ignored = *self->error;
    error_prefix(&format->facts.ignored,
                 "the response_template in tokenizer_config.json is not used");
    drop_fields(format);
    json_object_put(format->own);
    format->own = NULL;
    return self->error->status != OSP_ERROR_SYSTEM;
}

// ---- Known formats

// The next added token after `id`, whose text is then in self->spelling; or TOKEN_NONE.
static int32_t next_added(format_loader *self, int32_t id) {
    const tokenizer *words = self->result->words;
    for (const int32_t end = tokenizer_describe(words)->vocabulary_size; ++id < end;) {
        if (!tokenizer_is_added(words, id))
            continue;
        buffer_truncate(&self->spelling, 0);
        tokenizer_append_bytes(words, id, &self->spelling);
        return id;
    }
    return TOKEN_NONE;
}

static bool mentions(const format_loader *self, const char *text) {
    const jinja_template *usual = self->template->usual.parsed,
                         *other = self->template->with_tools.parsed;
    return text &&
           ((usual && jinja_mentions(usual, text)) || (other && jinja_mentions(other, text)));
}

static bool applies(format_loader *self, const known_format *known) {
    bool found = mentions(self, known->mention);
    for (int32_t id = TOKEN_NONE; !found && known->token && (id = next_added(self, id)) >= 0;)
        found = !strcmp(buffer_text(&self->spelling), known->token);
    return found && !mentions(self, known->unless);
}

static bool add_listed_fields(format_loader *self, const char *text) {
    json_object *listed;
    bool done = json_parse(text, strlen(text), &listed, self->error);
    for (size_t i = 0; done && i < list_length(listed); i++)
        done = add_field(self, literal_of(list_item(listed, i), "name"), list_item(listed, i));
    json_object_put(listed);
    return done;
}

static bool use_known(format_loader *self) {
    reply_format *format = self->result;
    reply_framing *framing = &format->facts.framing;
    for (const known_format *each = known_formats; each < known_formats + known_format_count;
         each++) {
        if (!applies(self, each))
            continue;
        if (!format->own && !add_listed_fields(self, each->fields))
            return false;
        if (!framing->reasoning_open && each->framing.reasoning_open)
            *framing = each->framing;
        framing->call_open = framing->call_open ? framing->call_open : each->framing.call_open;
    }
    format->facts.is_known = format->field_count;
    if (format->own) {
        frame_by_own(format);
        return true;
    }
    return (format->anchor = search_compile(known_anchors, self->error)) &&
           (framing->reasoning_open || add_listed_fields(self, unannounced_reasoning)) &&
           add_listed_fields(self, format->facts.is_known ? stripped_content : plain_content);
}

// ---- The whole

static bool find_controls(format_loader *self) {
    reply_format *format = self->result;
    reply_facts *facts = &format->facts;
    const reply_framing *framing = &facts->framing;
    const char *const framed[] = {framing->reasoning_open, framing->reasoning_close,
                                  framing->next_message, framing->answer_open, framing->call_open};
    for (int i = 0; i < COUNT_OF(framed); i++)
        buffer_append_text(&self->marks, framed[i] ? framed[i] : "");
    for (int32_t id = TOKEN_NONE;
         facts->control_count < CONTROL_LIMIT && (id = next_added(self, id)) >= 0;) {
        const char *text = buffer_text(&self->spelling);
        const size_t bytes = self->spelling.size;
        // A plain word, or white space, is the same text whether it was added or not.
        if (bytes < 3 || (!strpbrk(text, "<[") && !tokenizer_is_special(format->words, id)) ||
            !bytes_find(buffer_text(&self->marks), self->marks.size, text, bytes))
            continue;
        format->controls[facts->control_count++] = (control_token){id, NULL, bytes};
        buffer_append(&format->control_text, text, bytes);
        facts->hides_marks |= tokenizer_is_special(format->words, id) && framing->reasoning_open &&
                              !strncmp(framing->reasoning_open, text, bytes);
    }
    if (!buffer_check(&format->control_text, self->error))
        return false;
    for (size_t i = 0, at = 0; i < (size_t)facts->control_count; at += format->controls[i++].bytes)
        format->controls[i].text = format->control_text.data + at;
    facts->controls = format->controls;
    return buffer_check(&self->marks, self->error) && buffer_check(&self->spelling, self->error);
}

reply_format *reply_format_open(const char *folder, const chat_template *template,
                                const tokenizer *words, osp_error *error) {
    format_loader self = {calloc(1, sizeof *self.result), template, .error = error};
    if (!self.result) {
        (void)FAIL_MEMORY(error);
        return NULL;
    }
    self.result->words = words;
    const bool done = use_own(&self, folder) && use_known(&self) && find_controls(&self);
    buffer_free(&self.marks);
    buffer_free(&self.spelling);
    if (done)
        return self.result;
    reply_format_close(self.result);
    return NULL;
}

void reply_format_close(reply_format *self) {
    if (!self)
        return;
    drop_fields(self);
    json_object_put(self->own);
    buffer_free(&self->control_text);
    free(self);
}

const reply_facts *reply_format_describe(const reply_format *self) {
    return &self->facts;
}

bool reply_format_is_control(const reply_format *self, int32_t id) {
    for (int i = 0; i < self->facts.control_count; i++)
        if (self->controls[i].id == id)
            return true;
    return tokenizer_is_special(self->words, id);
}
