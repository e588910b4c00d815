#include "base/fields.h"

#include <math.h>
#include <stdarg.h>
#include <string.h>

enum { KEY_BYTES = 64 };

// Tries each spelling in `keys`. `key` is left as the one that was found, or else as the last.
static json_object *find(const fields *self, const char *keys, char key[KEY_BYTES]) {
    for (;;) {
        const size_t length = strcspn(keys, "|");
        snprintf(key, KEY_BYTES, "%.*s", (int)length, keys);
        json_object *value = json_object_object_get(self->object, key);
        if (value || !keys[length])
            return value;
        keys += length + 1;
    }
}

void fields_reject(const fields *self, const char *keys, osp_status status, const char *reason,
                   ...) {
    if (!fields_ok(self))
        return;
    va_list arguments;
    va_start(arguments, reason);
    self->error->status = status;
    vsnprintf(self->error->message, sizeof self->error->message, reason, arguments);
    va_end(arguments);

    char key[KEY_BYTES];
    json_object *value = find(self, keys, key);
    error_prefix(self->error, "%s%s is %.120s", self->path, key,
                 value ? json_object_to_json_string(value) : "not set");
}

fields fields_begin(json_object *object, osp_error *error) {
    error->status = OSP_OK;
    return (fields){.object = object, .error = error};
}

json_object *fields_value(const fields *self, const char *keys) {
    char key[KEY_BYTES];
    return find(self, keys, key);
}

static json_object *value_of_type(const fields *self, const char *keys, json_type type,
                                  const char *type_name) {
    json_object *value = fields_value(self, keys);
    if (!value || json_object_is_type(value, type))
        return value;
    fields_reject(self, keys, OSP_ERROR_INPUT, "it must be %s", type_name);
    return NULL;
}

fields fields_child(const fields *self, const char *keys) {
    fields child = {.object = value_of_type(self, keys, json_type_object, "an object"),
                    .error = self->error};
    char key[KEY_BYTES];
    find(self, keys, key);
    snprintf(child.path, sizeof child.path, "%.60s%.32s.", self->path, key);
    return child;
}

bool fields_is_null(const fields *self, const char *key) {
    json_object *value;
    return json_object_object_get_ex(self->object, key, &value) && !value;
}

bool fields_is_set(const fields *self, const char *key) {
    json_object *value = fields_value(self, key);
    if (json_object_is_type(value, json_type_array))
        return json_object_array_length(value) > 0;
    if (json_object_is_type(value, json_type_object))
        return json_object_object_length(value) > 0;
    return json_object_get_boolean(value);
}

bool fields_flag(const fields *self, const char *keys, bool fallback) {
    json_object *value = value_of_type(self, keys, json_type_boolean, "true or false");
    return value ? json_object_get_boolean(value) : fallback;
}

double fields_number_of(json_object *value) {
    const json_type type = json_object_get_type(value);
    return type == json_type_int || type == json_type_double ? json_object_get_double(value) : NAN;
}

int fields_integer(const fields *self, const char *keys, int fallback, int least, int most) {
    json_object *value = fields_value(self, keys);
    const double number = fields_number_of(value);
    if (number >= least && number <= most && number == floor(number))
        return (int)number;
    if (value)
        fields_reject(self, keys, OSP_ERROR_INPUT, "it must be a whole number from %d to %d", least,
                      most);
    return fallback;
}

double fields_number(const fields *self, const char *keys, double fallback, double least,
                     double most) {
    json_object *value = fields_value(self, keys);
    const double number = fields_number_of(value);
    if (number >= least && number <= most)
        return number;
    if (value)
        fields_reject(self, keys, OSP_ERROR_INPUT, "it must be a number from %g to %g", least,
                      most);
    return fallback;
}

const char *fields_text(const fields *self, const char *keys, const char *fallback) {
    json_object *value = value_of_type(self, keys, json_type_string, "a string");
    return value ? json_object_get_string(value) : fallback;
}

json_object *fields_list(const fields *self, const char *keys, int count) {
    json_object *list = value_of_type(self, keys, json_type_array, "a list");
    if (!list || json_object_array_length(list) == (size_t)count)
        return list;
    fields_reject(self, keys, OSP_ERROR_INPUT, "it must have %d items, not %zu", count,
                  json_object_array_length(list));
    return NULL;
}
