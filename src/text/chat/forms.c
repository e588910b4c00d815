#include "text/chat/forms.h"

#include "text/chat/message.h"

#include <string.h>

typedef struct {
    unsigned form;
    allowance *memory;
    osp_error *error;
} forming;

static const char *common_role(speaker who) {
    return who == SPEAKER_SYSTEM ? "system" : who == SPEAKER_TOOL ? "tool" : NULL;
}

static bool is_bare(json_object *item) {
    return is_object(item) && (function_of(item) == item || !row_field(item, "type"));
}

static bool is_data(json_object *message) {
    json_object *content = row_field(message, "content");
    return content && !is_text(content) && !has_parts(message);
}

// ---- Which changes apply

static unsigned changes_of_message(json_object *message, speaker who) {
    json_object *content = row_field(message, "content"), *calls = row_field(message, "tool_calls");
    unsigned changes = has_parts(message) ? FORM_PARTS_AS_TEXT | FORM_TEXT_AS_PARTS
                       : is_data(message) ? FORM_DATA_AS_TEXT
                       : content          ? FORM_TEXT_AS_PARTS
                                          : FORM_NULL_AS_EMPTY;
    if (common_role(who) && !row_field_is(message, "role", common_role(who)))
        changes |= FORM_COMMON_ROLES;
    if (calls && !has_parts(message) && !row_filled_field(message, "content"))
        changes |= FORM_EMPTY_AS_NULL;
    for (size_t i = 0; i < list_length(calls); i++)
        changes |= FORM_ARGUMENTS_AS_TEXT | (is_bare(list_item(calls, i)) ? FORM_WRAPPED : 0);
    return changes;
}

unsigned forms_that_apply(const conversation *talk, const jinja_template *template) {
    unsigned changes = 0;
    for (int64_t i = 0; i < talk->count; i++)
        changes |= changes_of_message(message_at(talk, i), facts_at(talk, i)->speaker);
    for (size_t i = 0; i < list_length(talk->tools); i++)
        changes |= is_bare(list_item(talk->tools, i)) ? FORM_WRAPPED : 0;
    int64_t reply = conversation_reply(talk);
    if (reply >= 0 && is_text(row_filled_field(message_at(talk, reply), "reasoning_content")) &&
        jinja_mentions(template, "think>"))
        changes |= FORM_REASONING_IN_TEXT;
    return changes;
}

// ---- Setting fields

static bool set(forming *self, json_object *object, const char *key, json_object *value) {
    return allow(self->memory, JSON_KEY_BYTES, self->error) &&
           (json_put(object, key, json_object_get(value)) || FAIL_MEMORY(self->error));
}

static bool set_text(forming *self, json_object *object, const char *key, const char *text,
                     size_t bytes) {
    return allow(self->memory, JSON_KEY_BYTES + JSON_ITEM_BYTES + (int64_t)bytes, self->error) &&
           (json_put_text(object, key, text, bytes) || FAIL_MEMORY(self->error));
}

// Sets the field to a new list, and gives it.
static json_object *set_list(forming *self, json_object *object, const char *key) {
    json_object *list = json_object_new_array();
    bool ok = (list || FAIL_MEMORY(self->error)) &&
              allow(self->memory, JSON_ARRAY_BYTES, self->error) && set(self, object, key, list);
    json_object_put(list);
    return ok ? list : NULL;
}

// Appends a copy of an object that shares its values, and gives it.
static json_object *push_copy(forming *self, json_object *list, json_object *object) {
    json_object *copy;
    bool ok = object_copy(object, true, self->memory, &copy, self->error) &&
              (json_push(list, json_object_get(copy)) || FAIL_MEMORY(self->error));
    json_object_put(copy);
    return ok ? copy : NULL;
}

// As a template's own tojson would spell it.
static bool set_json_text(forming *self, json_object *object, const char *key, json_object *value) {
    jinja_output json = {0};
    bool ok = jinja_dump_json(value, self->memory->limit_bytes - self->memory->held_bytes, &json,
                              self->error);
    ok = allow_briefly(self->memory, json.peak_bytes + (int64_t)json.text.size, self->error) &&
         ok && set_text(self, object, key, buffer_text(&json.text), json.text.size);
    jinja_output_free(&json);
    return ok;
}

// ---- Tool calls

static bool form_arguments(forming *self, json_object *function) {
    json_object *given = arguments_of(function), *parsed = NULL;
    if (!row_field(function, "arguments"))
        json_object_object_del(function, "parameters"); // `given` lives on in the row
    bool blank = !given || value_is_blank(given);
    if (self->form & FORM_ARGUMENTS_AS_TEXT)
        return blank            ? set_text(self, function, "arguments", "{}", 2)
               : is_text(given) ? set(self, function, "arguments", given)
                                : set_json_text(self, function, "arguments", given);
    bool ok = blank ? allow(self->memory, JSON_OBJECT_BYTES, self->error) &&
                          ((parsed = json_object_new_object()) || FAIL_MEMORY(self->error))
                    : value_as_json(given, self->memory, &parsed, self->error);
    ok = ok && set(self, function, "arguments", parsed);
    json_object_put(parsed);
    return ok;
}

// A bare call keeps its own fields too, for the sake of its id.
static bool form_call(forming *self, json_object *calls, json_object *given) {
    json_object *call = push_copy(self, calls, given), *function = NULL;
    bool wrap = self->form & FORM_WRAPPED;
    if (!call)
        return false;
    if (function_of(given) == given && !wrap)
        return form_arguments(self, call);
    bool ok = object_copy(function_of(given), true, self->memory, &function, self->error) &&
              form_arguments(self, function) && set(self, call, "function", function) &&
              (!wrap || !is_bare(given) || set_text(self, call, "type", "function", 8));
    if (ok && function_of(given) == given) {
        json_object_object_del(function, "id");
        json_object_object_del(function, "type");
    }
    json_object_put(function);
    return ok;
}

static bool form_calls(forming *self, json_object *message, json_object *given) {
    json_object *calls = set_list(self, message, "tool_calls");
    for (size_t i = 0; calls && i < list_length(given); i++)
        if (!form_call(self, calls, list_item(given, i)))
            return false;
    return calls;
}

// ---- Content

static bool append_string(forming *self, buffer *text, json_object *string) {
    if (!allow_briefly(self->memory, 4 * (int64_t)(text->size + text_bytes(string)), self->error))
        return false;
    buffer_append(text, json_object_get_string(string), text_bytes(string));
    return true;
}

// Makes one text of the content, after the reasoning if that is given.
static bool join_content(forming *self, json_object *message, json_object *reasoning) {
    json_object *content = row_field(message, "content");
    buffer text = {0};
    buffer_append_text(&text, reasoning ? "<think>\n" : "");
    bool ok = append_string(self, &text, reasoning);
    buffer_append_text(&text, reasoning ? "\n</think>\n\n" : "");
    ok = ok && append_string(self, &text, content);
    for (size_t i = 0; ok && i < list_length(content); i++)
        ok = append_string(self, &text, row_field(list_item(content, i), "text"));
    ok = ok && buffer_check(&text, self->error) &&
         set_text(self, message, "content", buffer_text(&text), text.size);
    buffer_free(&text);
    for (int i = 0; reasoning && i < REASONING_FIELDS; i++)
        json_object_object_del(message, reasoning_fields[i]);
    return ok;
}

static bool form_content(forming *self, json_object *message, bool is_reply) {
    json_object *content = row_field(message, "content");
    if (self->form & FORM_REASONING_IN_TEXT && is_reply)
        return join_content(self, message, row_field(message, "reasoning_content"));
    if (has_parts(message))
        return !(self->form & FORM_PARTS_AS_TEXT) || join_content(self, message, NULL);
    if (is_data(message))
        return !(self->form & FORM_DATA_AS_TEXT) ||
               set_json_text(self, message, "content", content);
    if (self->form & FORM_EMPTY_AS_NULL && row_field(message, "tool_calls") &&
        !row_filled_field(message, "content"))
        return set(self, message, "content", NULL);
    return content || !(self->form & FORM_NULL_AS_EMPTY) ||
           set_text(self, message, "content", "", 0);
}

static bool wrap_text(forming *self, json_object *message) {
    json_object *text = json_object_get(row_field(message, "content")), *parts;
    bool ok = !is_text(text) || ((parts = set_list(self, message, "content")) &&
                                 push_text_part(parts, text, self->memory, self->error));
    json_object_put(text);
    return ok;
}

// ---- The whole

static bool form_message(forming *self, json_object *list, json_object *given, speaker who,
                         bool is_reply) {
    json_object *calls = row_field(given, "tool_calls");
    if (!self->form && !calls)
        return allow(self->memory, JSON_ITEM_BYTES, self->error) &&
               (json_push(list, json_object_get(given)) || FAIL_MEMORY(self->error));
    const char *role = self->form & FORM_COMMON_ROLES ? common_role(who) : NULL;
    json_object *message = push_copy(self, list, given);
    return message && (!role || set_text(self, message, "role", role, strlen(role))) &&
           (!calls || form_calls(self, message, calls)) && form_content(self, message, is_reply) &&
           (!(self->form & FORM_TEXT_AS_PARTS) || wrap_text(self, message));
}

bool form_apply(const conversation *talk, unsigned form, conversation *formed, osp_error *error) {
    forming self = {form, talk->memory, error};
    bool wrap_tools = talk->tools && form & FORM_WRAPPED;
    *formed = *talk;
    formed->messages = json_object_new_array();
    formed->tools = wrap_tools ? json_object_new_array() : json_object_get(talk->tools);
    for (size_t i = 0; wrap_tools && i < list_length(talk->tools); i++)
        if (!push_wrapped(formed->tools, list_item(talk->tools, i), talk->memory, error))
            return false;
    for (int64_t i = 0, reply = conversation_reply(talk); i < talk->count; i++)
        if (!form_message(&self, formed->messages, message_at(talk, i), facts_at(talk, i)->speaker,
                          i == reply))
            return false;
    return true;
}
