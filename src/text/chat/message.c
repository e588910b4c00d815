#include "text/chat/message.h"

#include "base/bytes.h"

#include <string.h>
#include <strings.h>

enum { PART_BYTES = JSON_OBJECT_BYTES + 2 * (JSON_KEY_BYTES + JSON_ITEM_BYTES) };

const char *const reasoning_fields[] = {"reasoning_content", "thinking", "reasoning"};

typedef struct {
    json_object *message;
    allowance *memory;
    json_object *calls; // so far, or NULL
    buffer reasoning;   // of the parts
} filling;

size_t reasoning_bytes(const char *text, size_t bytes) {
    static const char *const closers[] = {"</think>",     "</thinking>",      "</thought>",
                                          "</reasoning>", "</seed:think>",    "[/THINK]",
                                          "<channel|>",   "<|END_THINKING|>", "◁/think▷"};
    size_t end = 0;
    for (int i = 0; i < COUNT_OF(closers); i++) {
        size_t length = strlen(closers[i]);
        for (const char *found; (found = bytes_find(text + end, bytes - end, closers[i], length));)
            end = (size_t)(found - text) + length;
    }
    return end;
}

static json_object *first_field(json_object *object, const char *name, const char *other) {
    json_object *field = row_field(object, name);
    return field ? field : row_field(object, other);
}

json_object *given_content(json_object *given) {
    return first_field(given, "content", "value");
}

// ---- Tool calls

json_object *function_of(json_object *call) {
    json_object *function = row_field(call, "function");
    return is_object(function) ? function : call;
}

json_object *arguments_of(json_object *function) {
    return first_field(function, "arguments", "parameters");
}

static bool push_typed(json_object *list, const char *type, json_object *body, allowance *memory,
                       osp_error *error) {
    if (!allow(memory, PART_BYTES, error))
        return false;
    json_object *item = json_object_new_object();
    return (item && json_push(list, item) && json_put_text(item, "type", type, strlen(type)) &&
            json_put(item, type, json_object_get(body))) ||
           FAIL_MEMORY(error);
}

bool push_wrapped(json_object *list, json_object *function, allowance *memory, osp_error *error) {
    if (function_of(function) != function)
        return json_push(list, json_object_get(function)) || FAIL_MEMORY(error);
    return push_typed(list, "function", function, memory, error);
}

static bool add_call(filling *self, json_object *call, bool wrap, osp_error *error) {
    if (!is_object(call))
        return FAIL(error, OSP_ERROR_INPUT,
                    "a tool call must be a JSON object with \"name\" and \"arguments\"");
    if (!allow(self->memory, JSON_ARRAY_BYTES, error))
        return false;
    if (!self->calls)
        self->calls = json_object_new_array();
    if (!require_text(row_field(function_of(call), "name"), "name", error))
        return FAIL_WITHIN(error, "in a tool call");
    if (wrap)
        return push_wrapped(self->calls, call, self->memory, error);
    return json_push(self->calls, json_object_get(call)) || FAIL_MEMORY(error);
}

// One call or a list of them, either of which may be JSON in a string.
static bool add_calls(filling *self, json_object *given, bool wrap, osp_error *error) {
    json_object *calls;
    bool ok = value_as_json(given, self->memory, &calls, error) &&
              (!given || is_array(calls) || add_call(self, calls, wrap, error));
    for (size_t i = 0; ok && i < list_length(calls); i++)
        ok = add_call(self, list_item(calls, i), wrap, error);
    json_object_put(calls);
    return ok;
}

// LLaMA-Factory lets reasoning precede the JSON of the calls.
static bool add_written_calls(filling *self, json_object *content, osp_error *error) {
    const char *text = is_text(content) ? json_object_get_string(content) : "";
    bool is_json = strchr("[{", text[strspn(text, " \t\r\n")]);
    size_t bytes = text_bytes(content), thought = is_json ? 0 : reasoning_bytes(text, bytes);
    if (!allow(self->memory, thought ? (int64_t)bytes : 0, error))
        return false;
    json_object *calls = thought
                             ? json_object_new_string_len(text + thought, (int)(bytes - thought))
                             : json_object_get(content);
    bool ok =
        ((calls && json_put_text(self->message, "content", text, thought)) || FAIL_MEMORY(error)) &&
        add_calls(self, calls, true, error);
    json_object_put(calls);
    return ok;
}

// ---- Parts

static bool is_text_part(json_object *part) {
    return row_field_is(part, "type", "text") || row_field_is(part, "type", "input_text") ||
           row_field_is(part, "type", "output_text");
}

bool push_text_part(json_object *parts, json_object *text, allowance *memory, osp_error *error) {
    return push_typed(parts, "text", text, memory, error);
}

static bool add_part(filling *self, json_object *parts, json_object *part, osp_error *error) {
    json_object *type = row_field(part, "type"), *text;
    json_object *body = is_object(part) ? first_field(part, "text", "value") : part;
    bool reasons =
        row_field_is(part, "type", "reasoning") || row_field_is(part, "type", "thinking");
    if (row_field_is(part, "type", "tool_call"))
        return add_calls(self, body ? body : part, true, error);
    if (type && !reasons && !is_text_part(part))
        return FAIL(error, OSP_ERROR_UNSUPPORTED,
                    "the content has a part of type \"%.40s\", but only text is supported",
                    json_object_get_string(type));
    if (reasons && !body)
        body = first_field(part, "thinking", "reasoning");
    bool ok =
        value_as_text(body, self->memory, &text, error) &&
        (require_text(text, "text", error) || FAIL_WITHIN(error, "in a part of the content")) &&
        allow(self->memory, reasons ? 4 * (int64_t)text_bytes(text) : 0, error) &&
        (reasons || push_text_part(parts, text, self->memory, error));
    if (ok && reasons)
        buffer_append(&self->reasoning, json_object_get_string(text), text_bytes(text));
    json_object_put(text);
    return ok;
}

static bool add_parts(filling *self, json_object *given, osp_error *error) {
    json_object *parts = json_object_new_array();
    if (!json_put_new(self->message, "content", parts))
        return FAIL_MEMORY(error);
    for (size_t i = 0; i < list_length(given); i++)
        if (!add_part(self, parts, list_item(given, i), error))
            return false;
    return list_length(parts) || json_put_text(self->message, "content", "", 0) ||
           FAIL_MEMORY(error);
}

// A tool's list is its data, unless it looks like parts.
static bool looks_like_parts(json_object *list) {
    json_object *first = list_length(list) ? list_item(list, 0) : NULL;
    return (is_text_part(first) && first_field(first, "text", "value")) ||
           row_field_is(first, "type", "image") || row_field_is(first, "type", "image_url");
}

bool has_parts(json_object *message) {
    return looks_like_parts(row_field(message, "content"));
}

// ---- The whole

static bool add_content(filling *self, json_object *given, content_kind kind, osp_error *error) {
    json_object *content = given_content(given), *text;
    if (!content && kind != CONTENT_CALLS && (row_field(given, "tool_calls") || self->calls)) {
        bool is_null = json_object_object_get_ex(given, "content", NULL);
        return !is_null || json_put(self->message, "content", NULL) || FAIL_MEMORY(error);
    }
    if (!content)
        return require_text(content, "content", error);
    if (kind == CONTENT_CALLS)
        return add_written_calls(self, content, error);
    if (kind == CONTENT_DATA ? looks_like_parts(content) : is_array(content))
        return add_parts(self, content, error);
    return value_as_text(content, self->memory, &text, error) &&
           (json_put(self->message, "content", text) || FAIL_MEMORY(error)) &&
           (kind == CONTENT_DATA || require_text(text, "content", error));
}

// Null fields are padding from Arrow tables, and would mislead `'tool_calls' in message`.
static bool copy_other_fields(filling *self, json_object *given, osp_error *error) {
    static const char *const keys[] = {"role",  "from",       "content",
                                       "value", "tool_calls", "function_call"};
    json_object_iter field;
    json_object_object_foreachC(given, field) {
        bool skipped = !field.val || json_is_nan(field.val);
        for (int i = 0; i < COUNT_OF(keys); i++)
            skipped |= !strcasecmp(field.key, keys[i]);
        if (!skipped && !object_share(self->message, field.key, field.val, self->memory, error))
            return false;
    }
    return true;
}

// As transformers does, since templates know the reasoning under different names.
static bool alias_reasoning(json_object *message) {
    json_object *reasoning = NULL;
    for (int i = 0; i < REASONING_FIELDS && !reasoning; i++)
        reasoning = row_field(message, reasoning_fields[i]);
    return !reasoning || (json_put(message, "reasoning_content", json_object_get(reasoning)) &&
                          (row_field(message, "thinking") ||
                           json_put(message, "thinking", json_object_get(reasoning))));
}

static bool add_reasoning(filling *self, osp_error *error) {
    const buffer *written = &self->reasoning;
    if (written->size && row_filled_field(self->message, "reasoning_content"))
        return FAIL(error, OSP_ERROR_INPUT,
                    "there is both a part with reasoning and \"reasoning_content\"");
    return (!written->failed &&
            (!written->size ||
             json_put_text(self->message, "reasoning_content", written->data, written->size)) &&
            alias_reasoning(self->message)) ||
           FAIL_MEMORY(error);
}

bool message_fill(json_object *message, json_object *given, content_kind kind, allowance *memory,
                  osp_error *error) {
    filling self = {.message = message, .memory = memory};
    bool ok = add_calls(&self, row_filled_field(given, "tool_calls"), false, error) &&
              add_calls(&self, row_filled_field(given, "function_call"), true, error) &&
              add_content(&self, given, kind, error) &&
              (self.calls || row_field(message, "content") ||
               json_put_text(message, "content", "", 0) || FAIL_MEMORY(error)) &&
              (!self.calls || json_put(message, "tool_calls", json_object_get(self.calls)) ||
               FAIL_MEMORY(error)) &&
              copy_other_fields(&self, given, error) && add_reasoning(&self, error);
    json_object_put(self.calls);
    buffer_free(&self.reasoning);
    return ok;
}

bool message_is_empty(json_object *message) {
    json_object *content = row_filled_field(message, "content");
    for (size_t i = 0; i < list_length(content); i++)
        if (row_filled_field(list_item(content, i), "text"))
            return false;
    return (!content || is_array(content)) && !row_field(message, "tool_calls") &&
           !row_filled_field(message, "function_calls") &&
           !row_filled_field(message, "reasoning_content");
}
