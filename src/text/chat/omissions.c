#include "text/chat/omissions.h"

#include "text/chat/message.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum { TAG_LIMIT_BYTES = 64 };

static const char reasoning_part[] = "the reasoning", documents_part[] = "the text";

typedef struct {
    const rendered_chat *chat;
    jinja_copy *copies; // in the order of their sources
    size_t count;
    omissions *found;
} audit;

// ---- Strings

static int by_source(const void *a, const void *b) {
    uintptr_t left = (uintptr_t)((const jinja_copy *)a)->source,
              right = (uintptr_t)((const jinja_copy *)b)->source;
    return (left > right) - (left < right);
}

// The first copy from within these bytes, or NULL.
static const jinja_copy *first_copy(const audit *self, const void *source, size_t bytes) {
    size_t low = 0, high = self->count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if ((uintptr_t)self->copies[middle].source < (uintptr_t)source)
            low = middle + 1;
        else
            high = middle;
    }
    bool within =
        low < self->count && (uintptr_t)self->copies[low].source - (uintptr_t)source < bytes;
    return within ? &self->copies[low] : NULL;
}

// Whether a dropped stretch matters. The template may drop white space and its own markers, such as
// <think> or /no_think.
static bool says_something(const audit *self, const char *gap, size_t bytes) {
    for (size_t at = 0, length; at < bytes; at += length)
        if (!(length = jinja_space_bytes(gap + at, bytes - at)) &&
            !(length = jinja_marker_bytes(self->chat->variant->parsed, gap + at, bytes - at)))
            return true;
    return false;
}

// Templates cut reasoning at a tag that they spell, such as </think>.
static bool ends_in_tag(const audit *self, const char *gap, size_t bytes) {
    while (bytes && jinja_space_bytes(gap + bytes - 1, 1))
        bytes--;
    for (size_t length = 4; length <= bytes && length <= TAG_LIMIT_BYTES; length++)
        if (jinja_marker_bytes(self->chat->variant->parsed, gap + bytes - length, length) == length)
            return true;
    return false;
}

// Whether any of the text is missing from the output. If `thought_bytes` is given, missing
// reasoning does not count, and *thought_bytes becomes the offset at which it ends.
static bool is_missing(const audit *self, const char *text, size_t bytes, size_t *thought_bytes) {
    const jinja_copy *copy = first_copy(self, text, bytes);
    for (size_t reach = 0; reach < bytes; copy++) {
        bool more = copy && copy < self->copies + self->count &&
                    (uintptr_t)copy->source - (uintptr_t)text < bytes;
        size_t begin = more ? (size_t)(copy->source - text) : bytes;
        if (begin > reach && says_something(self, text + reach, begin - reach)) {
            if (!thought_bytes || !ends_in_tag(self, text + reach, begin - reach))
                return true;
            *thought_bytes = begin;
        }
        if (!more)
            break;
        reach = (size_t)max64((int64_t)reach, (int64_t)(begin + copy->source_bytes));
    }
    return false;
}

// Booleans and nulls are not checked: templates write words of their own for them.
static bool lacks_value(const audit *self, json_object *value, bool with_keys) {
    if (is_text(value))
        return is_missing(self, json_object_get_string(value), text_bytes(value), NULL);
    if (json_object_is_type(value, json_type_int) || json_object_is_type(value, json_type_double))
        return !first_copy(self, value, 1);
    for (size_t i = 0; i < list_length(value); i++)
        if (lacks_value(self, list_item(value, i), with_keys))
            return true;
    if (!is_object(value))
        return false;
    json_object_iter field;
    json_object_object_foreachC(value, field) {
        bool only_key = json_object_is_type(field.val, json_type_boolean);
        bool needs_key = field.val && (with_keys || only_key);
        if ((needs_key && is_missing(self, field.key, strlen(field.key), NULL)) ||
            lacks_value(self, field.val, with_keys))
            return true;
    }
    return false;
}

static const jinja_copy *first_key_copy(const audit *self, json_object *object) {
    if (!is_object(object) || !json_object_object_length(object))
        return NULL;
    struct json_object_iterator first = json_object_iter_begin(object);
    const char *key = json_object_iter_peek_name(&first);
    return first_copy(self, key, strlen(key));
}

// ---- Messages

static void note(audit *self, int64_t message, const char *part) {
    if (self->found->count++)
        return;
    self->found->message = message;
    self->found->part = part;
}

static bool lacks_text(const audit *self, json_object *text, bool may_reason,
                       size_t *thought_bytes) {
    return is_missing(self, json_object_get_string(text), text_bytes(text),
                      may_reason ? thought_bytes : NULL);
}

static bool lacks_content(const audit *self, json_object *message, bool may_reason,
                          size_t *thought_bytes) {
    json_object *content = row_field(message, "content");
    if (is_text(content))
        return lacks_text(self, content, may_reason, thought_bytes);
    if (!has_parts(message))
        return lacks_value(self, content, false);
    // A template that writes a part's keys has printed the list, and not its text.
    for (size_t i = 0; i < list_length(content); i++)
        if (first_key_copy(self, list_item(content, i)) ||
            lacks_text(self, row_field(list_item(content, i), "text"), may_reason, thought_bytes))
            return true;
    return false;
}

static bool lacks_reasoning(const audit *self, json_object *message) {
    bool has_any = false;
    for (int i = 0; i < REASONING_FIELDS; i++) {
        json_object *reasoning = row_filled_field(message, reasoning_fields[i]);
        if (is_text(reasoning) && !lacks_value(self, reasoning, false))
            return false;
        has_any |= is_text(reasoning);
    }
    return has_any;
}

static bool lacks_calls(const audit *self, json_object *message) {
    json_object *calls = row_field(message, "tool_calls");
    for (size_t i = 0; i < list_length(calls); i++) {
        json_object *function = function_of(list_item(calls, i));
        if (lacks_value(self, row_field(function, "name"), false) ||
            lacks_value(self, arguments_of(function), true))
            return true;
    }
    return !calls && lacks_value(self, row_field(message, "function_calls"), false); // OLMo's
}

static void audit_message(audit *self, int64_t index, bool is_reply) {
    const conversation *talk = &self->chat->talk;
    json_object *message = message_at(talk, index);
    size_t thought_bytes = 0;
    if (lacks_calls(self, message))
        note(self, index, "the tool calls");
    if (lacks_content(self, message, is_assistant(talk, index), &thought_bytes))
        note(self, index, "the text");
    if (!thought_bytes && !(is_assistant(talk, index) && lacks_reasoning(self, message)))
        return;
    if (!is_reply) {
        self->found->past_reasonings++;
        return;
    }
    note(self, index, reasoning_part);
    self->found->reply_thought_bytes = is_text(row_field(message, "content")) ? thought_bytes : 0;
}

// DeepSeek's templates write calls, but leave it to the system prompt to describe the tools.
static bool lacks_tools(const audit *self) {
    const jinja_template *template = self->chat->variant->parsed;
    json_object *tools = self->chat->talk.tools;
    if (jinja_mentions(template, "tool_calls") && !jinja_reads(template, "tools"))
        return false;
    for (size_t i = 0; i < list_length(tools); i++)
        if (lacks_value(self, row_field(function_of(list_item(tools, i)), "name"), false))
            return true;
    return false;
}

static bool lacks_document(const audit *self, json_object *document) {
    bool has_text = false;
    json_object_iter field;
    json_object_object_foreachC(document, field) {
        if (!is_text(field.val) || value_is_blank(field.val))
            continue;
        if (!lacks_value(self, field.val, false))
            return false; // templates differ in which of its fields they write
        has_text = true;
    }
    return has_text;
}

// Beside a prompt, they may be there only to score the answer.
static bool lacks_documents(const audit *self) {
    const conversation *talk = &self->chat->talk;
    for (size_t i = 0; talk->for_training && i < list_length(talk->documents); i++)
        if (lacks_document(self, list_item(talk->documents, i)))
            return true;
    return false;
}

// ---- Blemishes

// JSON that the row gave as text has come out as a Python dict.
static bool has_python_arguments(const audit *self, json_object *message, json_object *given) {
    json_object *calls = row_field(message, "tool_calls");
    for (size_t i = 0; i < list_length(calls); i++) {
        const jinja_copy *key =
            first_key_copy(self, arguments_of(function_of(list_item(calls, i))));
        if (key && key->begin >= 2 &&
            !memcmp(self->chat->whole.text.data + key->begin - 2, "{'", 2) &&
            is_text(arguments_of(function_of(list_item(row_field(given, "tool_calls"), i)))))
            return true;
    }
    return false;
}

static bool has_unknown_role(const audit *self, json_object *message) {
    return (row_field_is(message, "role", "developer") ||
            row_field_is(message, "role", "function")) &&
           !jinja_knows_role(&self->chat->whole.known_roles,
                             json_object_get_string(row_field(message, "role")));
}

static bool has_printed_none(const audit *self, json_object *message) {
    return first_copy(self, message, 1);
}

static int64_t count_blemishes(const audit *self, const conversation *given) {
    const conversation *talk = &self->chat->talk;
    int64_t count = 0;
    for (int64_t i = 0; i < talk->count; i++) {
        json_object *message = message_at(talk, i);
        count += has_unknown_role(self, message) + has_printed_none(self, message) +
                 has_python_arguments(self, message, message_at(given, i));
    }
    return count;
}

// ---- The whole

bool find_omissions(const rendered_chat *chat, const conversation *given, omissions *found,
                    osp_error *error) {
    const buffer *copies = &chat->whole.copies;
    *found = (omissions){0};
    if (!allow_briefly(chat->talk.memory, 2 * (int64_t)copies->size, error)) // and qsort's own
        return false;
    audit self = {chat, malloc(copies->size + 1), copies->size / sizeof(jinja_copy), found};
    if (!self.copies)
        return FAIL_MEMORY(error);
    memcpy(self.copies, buffer_text(copies), copies->size);
    qsort(self.copies, self.count, sizeof *self.copies, by_source);
    int64_t reply = chat->prompted ? -1 : conversation_reply(&chat->talk);
    for (int64_t i = 0; i < chat->talk.count; i++)
        audit_message(&self, i, i == reply);
    if (lacks_tools(&self))
        note(&self, -1, "the definitions");
    if (lacks_documents(&self))
        note(&self, -1, documents_part);
    found->blemishes = count_blemishes(&self, given);
    free(self.copies);
    return true;
}

bool report_omission(const rendered_chat *chat, const omissions *found, osp_error *error) {
    const message_facts *facts = found->message < 0 ? NULL : facts_at(&chat->talk, found->message);
    const char *advice = found->part == reasoning_part
                             ? "; remove it, or if the template has a switch for thinking, set "
                               "that in \"chat_template_kwargs\""
                             : "";
    const char *argument = found->part == documents_part ? "documents" : "tools";
    if (facts && !facts->column)
        return FAIL(error, OSP_ERROR_INPUT,
                    "the chat template in %s leaves out %s of message %" PRId64
                    " (counted from 0)%s",
                    chat->variant->file, found->part, facts->number, advice);
    return FAIL(error, OSP_ERROR_INPUT, "the chat template in %s leaves out %s in \"%s\"%s",
                chat->variant->file, found->part, facts ? facts->column : argument, advice);
}
