// From a field's value to tool calls: its transform, the types that the tools declare, and the
// ways in which models spell a name and its arguments.
#include "text/reply/values.h"

#include "base/fields.h"
#include "text/chat/message.h"

#include <errno.h>
#include <math.h>
#include <string.h>

// ---- Transforms

// "{content.args}" is looked up in `scope`, and then in `groups`. *value is borrowed.
static bool look_up(const char *placeholder, json_object *scope, json_object *groups,
                    json_object **value) {
    *value = scope;
    for (const char *at = placeholder; *at != '}'; groups = NULL) {
        char key[128];
        const size_t bytes = strcspn(++at, ".}");
        snprintf(key, sizeof key, "%.*s", (int)bytes, at);
        at += bytes;
        if (!json_object_object_get_ex(*value, key, value) &&
            !json_object_object_get_ex(groups, key, value))
            return false;
    }
    return true;
}

// *value is the caller's, even after a failure.
static bool transform(value_reader *self, json_object *shape, json_object *scope,
                      json_object *groups, json_object **value) {
    const char *text = span_of(shape).text;
    if (!is_object(shape) && !is_array(shape)) {
        const bool found =
            *text != '{' || !strchr(text, '}') || look_up(text, scope, groups, &shape);
        *value = found ? json_object_get(shape) : NULL;
        return found;
    }
    *value = is_array(shape) ? json_object_new_array() : json_object_new_object();
    bool valid = (self->room_bytes -= JSON_OBJECT_BYTES) >= 0;
    json_object *part;
    for (size_t i = 0; valid && i < list_length(shape); i++) {
        valid = transform(self, list_item(shape, i), scope, groups, &part);
        self->failed |= !json_push(*value, part);
    }
    if (is_array(shape))
        return valid;
    json_object_iter field;
    json_object_object_foreachC(shape, field) {
        valid &= transform(self, field.val, scope, groups, &part);
        valid &= value_put(self, *value, field.key, part);
    }
    return valid;
}

// ---- Types

enum { REFERENCE_LIMIT = 16 }; // for one argument, since references may form circles

// The types that a tool declares for one of its arguments.
typedef struct {
    json_object *root; // the tool's "parameters"
    int references;    // followed so far
    unsigned types;    // a bit for each json_type
    bool failed;       // memory ran out
} declaration;

static bool allows(const declaration *self, json_type type) {
    return self->types >> type & 1;
}

static void declare_type(declaration *self, json_object *name) {
    static const char *const names[] = {
        [json_type_null] = "null",     [json_type_boolean] = "boolean",
        [json_type_double] = "number", [json_type_int] = "integer",
        [json_type_object] = "object", [json_type_array] = "array",
        [json_type_string] = "string"};
    for (int type = 0; type < COUNT_OF(names); type++)
        self->types |= (unsigned)!strcmp(span_of(name).text, names[type]) << type;
}

static void declare_schema(declaration *self, json_object *schema) {
    static const char *const combiners[] = {"anyOf", "oneOf", "allOf"};
    json_object *listed = json_object_object_get(schema, "type"), *target;
    declare_type(self, listed);
    for (size_t i = 0; i < list_length(listed); i++)
        declare_type(self, list_item(listed, i));
    if (json_object_get_boolean(json_object_object_get(schema, "nullable")))
        self->types |= 1u << json_type_null;
    for (int kind = 0; kind < COUNT_OF(combiners); kind++) {
        json_object *parts = json_object_object_get(schema, combiners[kind]);
        for (size_t i = 0; i < list_length(parts); i++)
            declare_schema(self, list_item(parts, i));
    }
    const char *path = span_of(json_object_object_get(schema, "$ref")).text;
    if (*path != '#' || self->references++ >= REFERENCE_LIMIT)
        return;
    if (!json_pointer_get(self->root, path + 1, &target))
        declare_schema(self, target);
    else
        self->failed |= errno == ENOMEM;
}

static bool is_allowed(const declaration *declared, json_object *value) {
    const double number = fields_number_of(value);
    if (!isnan(number))
        return isfinite(number) && (allows(declared, json_type_double) ||
                                    (number == floor(number) && allows(declared, json_type_int)));
    return !is_text(value) && allows(declared, json_object_get_type(value));
}

// The value of a declared type for which `text` stands; else the text. It is the caller's.
static json_object *coerce(value_reader *self, json_object *text, const declaration *declared,
                           bool guesses) {
    const text_span word = span_strip(span_of(text));
    const truth meant = value_as_switch(text);
    json_object *value;
    if (allows(declared, json_type_null) && word.bytes == 4 && !memcmp(word.text, "None", 4))
        return NULL;
    if (value_parse_json(self, word, &value) &&
        (is_allowed(declared, value) || (guesses && !(declared->types & ~(1u << json_type_null)) &&
                                         !is_text(value) && !json_is_nan(value))))
        return value;
    json_object_put(value);
    if (meant == TRUTH_NEITHER || !allows(declared, json_type_boolean))
        return json_object_get(text);
    value = json_object_new_boolean(meant == TRUTH_TRUE);
    self->failed |= !value;
    return value;
}

static json_object *parameters_of(json_object *tools, json_object *name) {
    for (size_t i = 0; i < list_length(tools); i++) {
        json_object *function = function_of(list_item(tools, i));
        if (json_object_equal(json_object_object_get(function, "name"), name))
            return json_object_object_get(function, "parameters");
    }
    return NULL;
}

static void coerce_arguments(value_reader *self, json_object *arguments, json_object *parameters,
                             json_object *spec) {
    json_object *properties = json_object_object_get(parameters, "properties");
    json_object *options = json_object_object_get(spec, "content_args");
    // Where strings have quotes, one is meant as a string if that is allowed.
    const bool is_typed = !spec || row_field_is(spec, "content", "json") ||
                          row_field_is(spec, "content", "python-call-list");
    if (json_object_object_get(options, "value_parser_by"))
        return;
    json_object_iter field;
    json_object_object_foreachC(arguments, field) {
        declaration declared = {.root = parameters};
        declare_schema(&declared, json_object_object_get(properties, field.key));
        self->failed |= declared.failed;
        if (is_typed && allows(&declared, json_type_string))
            continue;
        for (size_t i = 0; i < list_length(field.val) && !allows(&declared, json_type_array); i++)
            if (is_text(list_item(field.val, i))) // of a key that came several times
                json_object_array_put_idx(field.val, i,
                                          coerce(self, list_item(field.val, i), &declared, false));
        if (is_text(field.val))
            self->failed |= !json_put(
                arguments, field.key,
                coerce(self, field.val, &declared, json_object_object_get(options, "guess")));
    }
}

// ---- Calls

typedef struct {
    value_reader *reader;
    json_object *spec, *tools;
    reply *result;
} collecting;

static bool add_call(collecting *self, json_object *name, json_object *given) {
    json_object *arguments = NULL;
    if (!is_text(given))
        arguments = json_object_get(given);
    else
        value_parse_json(self->reader, span_of(given), &arguments);
    const bool valid = text_bytes(name) &&
                       strlen(json_object_get_string(name)) == text_bytes(name) &&
                       (!given || is_object(arguments));
    buffer *calls = &self->result->calls;
    if (valid) {
        BUFFER_PUSH(&self->result->call_starts, size_t, calls->size);
        buffer_append(calls, json_object_get_string(name), text_bytes(name) + 1);
        if (arguments) {
            coerce_arguments(self->reader, arguments, parameters_of(self->tools, name), self->spec);
            json_append(calls, arguments, JSON_C_TO_STRING_NOSLASHESCAPE);
        }
        buffer_append(calls, arguments ? "" : "{}", arguments ? 1 : sizeof "{}");
    }
    json_object_put(arguments);
    return valid;
}

// A call, with or without {"function": ...} around it, or a list of them. An object with a name
// and other keys, but no arguments, is some other JSON.
static bool add_calls(collecting *self, json_object *value) {
    bool valid = list_length(value);
    for (size_t i = 0; valid && i < list_length(value); i++)
        valid = add_calls(self, list_item(value, i));
    json_object *function = function_of(value);
    if (!is_object(function))
        return valid;
    return (arguments_of(function) || json_object_object_length(function) == 1) &&
           add_call(self, json_object_object_get(function, "name"), arguments_of(function));
}

static bool add_transformed(collecting *self, json_object *shape, json_object *scope,
                            json_object *groups) {
    json_object *value = NULL;
    const bool valid = is_object(scope) && transform(self->reader, shape, scope, groups, &value) &&
                       add_calls(self, value);
    json_object_put(value);
    return valid;
}

static bool add_value(collecting *self, json_object *value, json_object *groups) {
    json_object *shape = json_object_object_get(self->spec, "transform");
    json_object *name = json_object_object_get(groups, "name");
    if (!shape)
        return name ? value && add_call(self, name, value) : add_calls(self, value);
    if (!json_object_get_boolean(json_object_object_get(self->spec, "transform_each")))
        return value_put(self->reader, groups, "content", json_object_get(value)) &&
               add_transformed(self, shape, groups, NULL);
    bool valid = list_length(value);
    for (size_t i = 0; valid && i < list_length(value); i++)
        valid = add_transformed(self, shape, list_item(value, i), groups);
    return valid;
}

bool calls_parse(value_reader *self, text_span body, json_object *spec, json_object *groups,
                 json_object *tools, reply *result) {
    json_object *parser = json_object_object_get(spec, "content"), *value;
    const size_t bytes_before = result->calls.size;
    const bool valid = value_parse(self, body,
                                   parser ? json_object_get_string(parser)
                                   : spec ? "text"
                                          : "json",
                                   json_object_object_get(spec, "content_args"), &value) &&
                       add_value(&(collecting){self, spec, tools, result}, value, groups) &&
                       !result->calls.failed && !result->call_starts.failed;
    json_object_put(value);
    if (!valid) {
        buffer_truncate(&result->calls, bytes_before);
        buffer_truncate(&result->call_starts, (size_t)result->call_count * sizeof(size_t));
    }
    result->call_count = BUFFER_COUNT(&result->call_starts, size_t);
    return valid;
}

// ---- The result

tool_call reply_call(const reply *self, int64_t index) {
    const char *name = self->calls.data + BUFFER_ITEMS(&self->call_starts, size_t)[index];
    return (tool_call){name, name + strlen(name) + 1};
}

void reply_append_json(const reply *self, buffer *json) {
    buffer_append_text(json, "{\"role\":\"assistant\",\"content\":");
    append_json_string(json, buffer_text(&self->content), self->content.size);
    if (self->reasoning.size) {
        buffer_append_text(json, ",\"reasoning_content\":");
        append_json_string(json, self->reasoning.data, self->reasoning.size);
    }
    for (int64_t i = 0; i < self->call_count; i++) {
        const tool_call call = reply_call(self, i);
        buffer_append_text(json, i ? "," : ",\"tool_calls\":[");
        buffer_append_text(json, "{\"type\":\"function\",\"function\":{\"name\":");
        append_json_string(json, call.name, strlen(call.name));
        buffer_format(json, ",\"arguments\":%s}}", call.arguments);
    }
    buffer_append_text(json, self->call_count ? "]}" : "}");
}

void reply_free(reply *self) {
    buffer_free(&self->content);
    buffer_free(&self->reasoning);
    buffer_free(&self->calls);
    buffer_free(&self->call_starts);
    *self = (reply){0};
}
