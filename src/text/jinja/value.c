#include "text/jinja/value.h"

#include "base/utf8.h"

const char *type_name(value v) {
    static const char *const names[] = {"an undefined value",
                                        "none",
                                        "a boolean",
                                        "an integer",
                                        "a float",
                                        "a string",
                                        "a list",
                                        "a tuple",
                                        "a view",
                                        "a generator",
                                        "a dict",
                                        "a namespace",
                                        "a loop",
                                        "a macro",
                                        "a function"};
    return names[v.kind];
}

void reject_type(run *self, const char *what, value v) {
    if (v.kind == VALUE_UNDEFINED && v.count)
        REJECT(self, "'%.*s' is undefined", TEXT_OF(v));
    REJECT(self, "cannot %s %s", what, type_name(v));
}

value expect_string(run *self, value v) {
    if (v.kind != VALUE_STRING)
        reject_type(self, "use as a string", v);
    return v;
}

int64_t expect_integer(run *self, value v) {
    if (!is_whole(v))
        reject_type(self, "use as an integer", v);
    return v.integer;
}

// ---- Making values

value *take_values(run *self, size_t count) {
    return run_take(self, count, sizeof(value));
}

static value string_from(run *self, const char *text, size_t bytes, text_origin origin) {
    self->steps_left += 16 * (int64_t)bytes; // the limit on steps grows with the input
    value string = string_value(text, bytes);
    string.origin = origin;
    return string;
}

static value dict_from_json(run *self, json_object *json, text_origin origin) {
    size_t count = (size_t)json_object_object_length(json);
    value *pairs = take_values(self, 2 * count), *next = pairs;
    json_object_iter field;
    json_object_object_foreachC(json, field) {
        *next++ = string_from(self, field.key, strlen(field.key), origin);
        *next++ = value_from_json(self, field.val, origin);
    }
    return items_value(VALUE_DICT, pairs, count);
}

static value number_from_json(run *self, json_object *json) {
    int64_t integer = json_object_get_int64(json);
    bool clamped = integer == INT64_MAX || integer == INT64_MIN;
    // An integer that is too long has kept its text, and is printed from that.
    if (json_object_is_type(json, json_type_double) && (clamped || !json_is_integer(json)))
        return float_value(json_object_get_double(json));
    if (clamped)
        REFUSE(self, "an integer in the row does not fit in 64 bits; write it as a string");
    return integer_value(integer);
}

value value_from_json(run *self, json_object *json, text_origin origin) {
    switch (json_object_get_type(json)) {
    case json_type_boolean:
        return boolean_value(json_object_get_boolean(json));
    case json_type_int:
    case json_type_double: {
        value number = number_from_json(self, json);
        number.source = json;
        return number;
    }
    case json_type_string:
        return string_from(self, json_object_get_string(json),
                           (size_t)json_object_get_string_len(json), origin);
    case json_type_array: {
        size_t count = json_object_array_length(json);
        value *items = take_values(self, count);
        for (size_t i = 0; i < count; i++)
            items[i] = value_from_json(self, json_object_array_get_idx(json, i), origin);
        return items_value(VALUE_LIST, items, count);
    }
    case json_type_object:
        return dict_from_json(self, json, origin);
    default:
        return NONE;
    }
}

value dict_value(run *self, value *pairs, size_t count) {
    value dict = items_value(VALUE_DICT, pairs, 0);
    for (size_t i = 0; i < count; i++) {
        const value *earlier = dict_find(self, dict, pairs[2 * i]);
        size_t slot = earlier ? (size_t)(earlier - pairs) : 2 * (size_t)dict.count++ + 1;
        if (!earlier)
            pairs[slot - 1] = pairs[2 * i];
        pairs[slot] = pairs[2 * i + 1];
    }
    return dict;
}

const value *dict_find(run *self, value dict, value key) {
    for (size_t i = 0; i < dict.count; i++)
        if (are_equal(self, key_at(dict, i), key))
            return &dict.items[2 * i + 1];
    return NULL;
}

value dict_items(run *self, value dict, value_kind kind) {
    value *items = take_values(self, dict.count);
    for (size_t i = 0; i < dict.count; i++)
        items[i] = items_value(VALUE_TUPLE, &dict.items[2 * i], 2);
    return items_value(kind, items, dict.count);
}

// ---- Asking about values

bool is_true(value v) {
    if (is_absent(v))
        return false;
    if (is_number(v))
        return real_of(v) != 0;
    return v.count || v.kind == VALUE_GENERATOR || v.kind > VALUE_DICT;
}

static bool have_equal_items(run *self, value a, value b) {
    run_enter(self);
    bool equal = a.count == b.count;
    for (size_t i = 0; equal && i < a.count; i++) {
        if (a.kind == VALUE_DICT) {
            const value *other = dict_find(self, b, key_at(a, i));
            equal = other && are_equal(self, value_at(a, i), *other);
        } else {
            equal = are_equal(self, a.items[i], b.items[i]);
        }
    }
    run_leave(self);
    return equal;
}

static void note_known_role(run *self, const char *role) {
    jinja_roles *known = &self->known_roles;
    if (known->count < COUNT_OF(known->names) && !jinja_knows_role(known, role))
        known->names[known->count++] = role;
}

bool are_equal(run *self, value a, value b) {
    run_spend(self, 1);
    if (is_number(a) && is_number(b))
        return is_whole(a) && is_whole(b) ? a.integer == b.integer : real_of(a) == real_of(b);
    if (a.kind != b.kind)
        return false;
    if (a.kind == VALUE_STRING) {
        run_spend(self, a.count == b.count ? a.count / 64 : 0);
        bool same = same_text(a, b);
        if (same && a.is_role != b.is_role)
            note_known_role(self, a.is_role ? a.text : b.text);
        return same;
    }
    if (is_list(a) || a.kind == VALUE_DICT)
        return have_equal_items(self, a, b);
    return is_absent(a) || a.text == b.text;
}

#define ORDER(a, b) (((a) > (b)) - ((a) < (b)))

int compare(run *self, value a, value b) {
    if (is_number(a) && is_number(b))
        return is_whole(a) && is_whole(b) ? ORDER(a.integer, b.integer)
                                          : ORDER(real_of(a), real_of(b));
    if (a.kind != b.kind || a.kind < VALUE_STRING || a.kind > VALUE_TUPLE)
        REJECT(self, "cannot order %s and %s", type_name(a), type_name(b));
    size_t shared = a.count < b.count ? a.count : b.count;
    run_enter(self);
    run_spend(self, shared / 64);
    int order = a.kind == VALUE_STRING && shared ? memcmp(a.text, b.text, shared) : 0;
    for (size_t i = 0; a.kind != VALUE_STRING && !order && i < shared; i++)
        if (!are_equal(self, a.items[i], b.items[i]))
            order = compare(self, a.items[i], b.items[i]);
    run_leave(self);
    return order ? order : ORDER(a.count, b.count);
}

bool contains(run *self, value container, value item) {
    if (container.kind == VALUE_STRING)
        return find_text(self, container, expect_string(self, item), 0) >= 0;
    if (container.kind == VALUE_DICT)
        return dict_find(self, container, item);
    value list = list_of(self, container);
    for (size_t i = 0; i < list.count; i++)
        if (are_equal(self, list.items[i], item))
            return true;
    return false;
}

int64_t length_of(run *self, value v) {
    if (v.kind == VALUE_UNDEFINED)
        return 0;
    if (v.kind < VALUE_STRING || v.kind > VALUE_DICT || v.kind == VALUE_GENERATOR)
        reject_type(self, "take the length of", v);
    int64_t length = v.count;
    if (v.kind == VALUE_STRING) {
        run_spend(self, v.count / 8);
        for (size_t i = 0; i < v.count; i++)
            length -= utf8_is_continuation(v.text[i]);
    }
    return length;
}

value list_of(run *self, value v) {
    if (is_list(v))
        return items_value(VALUE_LIST, v.items, v.count);
    if (v.kind != VALUE_UNDEFINED && v.kind != VALUE_STRING && v.kind != VALUE_DICT)
        reject_type(self, "loop over", v);
    size_t count = (size_t)length_of(self, v);
    value *items = take_values(self, count);
    for (size_t i = 0, at = 0; i < count; i++) {
        int32_t code;
        size_t begin = at;
        items[i] = v.kind == VALUE_DICT
                       ? key_at(v, i)
                       : substring(v, begin, at += read_character(v, begin, &code));
    }
    return items_value(VALUE_LIST, items, count);
}

// ---- Arguments

value argument(run *self, const arguments *given, size_t position, const char *name,
               value fallback) {
    if (position < given->positional.count)
        return given->positional.items[position];
    const value *named = dict_find(self, given->named, literal(name));
    return named ? *named : fallback;
}

void check_arguments(run *self, value function, const arguments *given, const char *names) {
    size_t count = 0, known = 0;
    for (const char *end; (end = strchr(names, ' ')); names = end + 1)
        if (++count > given->positional.count)
            known +=
                dict_find(self, given->named, string_value(names, (size_t)(end - names))) != NULL;
    if (given->positional.count > count || known < given->named.count)
        REFUSE(self, "'%.*s' is not supported with these arguments", TEXT_OF(function));
}
