// Reading a row's fields. Letter case in a key does not matter, and a null is the same as no field.
// Nothing here changes the row, since generation repeats its fields in the output.
#pragma once

#include "base/json.h"
#include "text/allowance.h"

// The field's value, or NULL.
json_object *row_field(json_object *row, const char *name);
// The same, but a blank cell gives NULL too: a blank string in CSV, or NaN from pandas.
json_object *row_filled_field(json_object *row, const char *name);
// The same, but an empty list gives NULL too.
json_object *row_listed_field(json_object *row, const char *name);

// The row as the encoder reads it, for the caller to json_object_put. In the fields that hold
// text, a number is its text; in those that hold lists or objects, JSON in a string is parsed.
bool row_prepare(json_object *row, allowance *memory, json_object **prepared, osp_error *error);

// Each gives a new reference, to the same value if it needs no change.
// A number becomes its text, and NaN is empty.
bool value_as_text(json_object *value, allowance *memory, json_object **text, osp_error *error);
// A string that holds a JSON list or object is parsed.
bool value_as_json(json_object *value, allowance *memory, json_object **parsed, osp_error *error);
// Sets a field to a further reference to `value`.
bool object_share(json_object *object, const char *key, json_object *value, allowance *memory,
                  osp_error *error);
// A new object that shares the values of `object`, less the null ones unless `keep_nulls`.
bool object_copy(json_object *object, bool keep_nulls, allowance *memory, json_object **copy,
                 osp_error *error);

// A string of white space, or NaN.
bool value_is_blank(json_object *value);

typedef enum { TRUTH_FALSE, TRUTH_TRUE, TRUTH_NEITHER } truth;

// A boolean, or its name in a string.
truth value_as_boolean(json_object *value);
// The same, or the number 0 or 1.
truth value_as_switch(json_object *value);

static inline bool is_text(json_object *value) {
    return json_object_is_type(value, json_type_string);
}

static inline bool is_object(json_object *value) {
    return json_object_is_type(value, json_type_object);
}

static inline bool is_array(json_object *value) {
    return json_object_is_type(value, json_type_array);
}

// 0 for anything but a string.
static inline size_t text_bytes(json_object *value) {
    return (size_t)json_object_get_string_len(value);
}

// 0 for anything but a list.
static inline size_t list_length(json_object *value) {
    return is_array(value) ? json_object_array_length(value) : 0;
}

static inline json_object *list_item(json_object *list, size_t index) {
    return json_object_array_get_idx(list, index);
}

// An empty list is one.
static inline bool is_list_of(json_object *value, bool (*is_fit)(json_object *item)) {
    for (size_t i = 0; i < list_length(value); i++)
        if (!is_fit(list_item(value, i)))
            return false;
    return is_array(value);
}

// Whether the field is this text, in any letter case.
bool row_field_is(json_object *row, const char *name, const char *text);
// True if the row has the key, with null as its value.
bool row_field_is_null(json_object *row, const char *name);

// Both name the field in their error.
bool require_text(json_object *field, const char *name, osp_error *error);
bool require_list(json_object *field, const char *name, osp_error *error);
