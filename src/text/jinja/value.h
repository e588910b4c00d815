// Python's values, as far as templates can tell. They are small and passed by copy; what they
// point to belongs to the run, and never changes, except for a namespace.
#pragma once

#include "base/sizes.h"
#include "text/jinja/run.h"

#include <string.h>

typedef enum {
    VALUE_UNDEFINED,
    VALUE_NONE,
    VALUE_BOOLEAN,
    VALUE_INTEGER,
    VALUE_FLOAT,
    VALUE_STRING,
    VALUE_LIST,
    VALUE_TUPLE,
    VALUE_VIEW,      // range(), or a dict's keys, values or items
    VALUE_GENERATOR, // what map, select and their like give: always true, and without a length
    VALUE_DICT,
    VALUE_NAMESPACE,
    VALUE_LOOP,
    VALUE_MACRO,
    VALUE_FUNCTION, // a global function, or a method that is named but not called
} value_kind;

typedef struct value value;

struct value {
    uint8_t kind;
    uint8_t origin; // of a string that lies in the input; ORIGIN_TEMPLATE for any other
    bool markup;    // a string that went through `safe`: adding to it escapes HTML
    bool is_role;   // a message's role
    uint32_t count; // bytes of text, items of a list, or pairs of a dict
    union {
        int64_t integer; // also a boolean
        double real;
        const char *text;   // a string, or the name of a function or of what is undefined
        const value *items; // a dict has keys and values in turn
        value *fields;      // a namespace: one dict
        const struct loop_state *loop;
        const struct closure *macro;
    };
    union {
        const struct trail *trail; // for a string that was put together, partly from the input
        json_object *source;       // for a number of the input, and a message's null content
        int64_t message_number;    // from 1, for a dict that is one of the messages
    };
};

typedef struct loop_state {
    value items;
    int64_t index;
} loop_state;

// The arguments of a call, a filter or a test.
typedef struct {
    value positional; // a list
    value named;      // a dict
} arguments;

#define UNDEFINED ((value){.kind = VALUE_UNDEFINED})
#define NONE ((value){.kind = VALUE_NONE})
// For "%.*s".
#define TEXT_OF(string) (int)(string).count, (string).count ? (string).text : ""

static inline value boolean_value(bool truth) {
    return (value){.kind = VALUE_BOOLEAN, .integer = truth};
}

static inline value integer_value(int64_t integer) {
    return (value){.kind = VALUE_INTEGER, .integer = integer};
}

static inline value float_value(double real) {
    return (value){.kind = VALUE_FLOAT, .real = real};
}

static inline value string_value(const char *text, size_t bytes) {
    return (value){.kind = VALUE_STRING, .count = (uint32_t)bytes, .text = text};
}

static inline value literal(const char *text) {
    return string_value(text, strlen(text));
}

static inline value items_value(value_kind kind, const value *items, size_t count) {
    return (value){.kind = kind, .count = (uint32_t)count, .items = items};
}

static inline bool is_whole(value v) {
    return v.kind == VALUE_BOOLEAN || v.kind == VALUE_INTEGER;
}

static inline bool is_number(value v) {
    return is_whole(v) || v.kind == VALUE_FLOAT;
}

static inline bool is_list(value v) {
    return v.kind >= VALUE_LIST && v.kind <= VALUE_GENERATOR;
}

static inline bool is_absent(value v) {
    return v.kind == VALUE_UNDEFINED || v.kind == VALUE_NONE;
}

static inline double real_of(value number) {
    return number.kind == VALUE_FLOAT ? number.real : (double)number.integer;
}

static inline bool same_text(value a, value b) {
    return a.count == b.count &&
           (!a.count || (*a.text == *b.text && !memcmp(a.text, b.text, a.count)));
}

static inline bool spells(value string, const char *text) {
    return same_text(string, literal(text));
}

static inline value key_at(value dict, size_t pair) {
    return dict.items[2 * pair];
}

static inline value value_at(value dict, size_t pair) {
    return dict.items[2 * pair + 1];
}

// ---- value.c

const char *type_name(value v);
// Fails with "cannot WHAT TYPE", or by naming what is undefined.
_Noreturn void reject_type(run *self, const char *what, value v);
value expect_string(run *self, value v);
int64_t expect_integer(run *self, value v);

value *take_values(run *self, size_t count);
value value_from_json(run *self, json_object *json, text_origin origin);
// A later pair replaces the value of an earlier one with the same key. Reuses `pairs`.
value dict_value(run *self, value *pairs, size_t count);
const value *dict_find(run *self, value dict, value key);
value dict_items(run *self, value dict, value_kind kind);

bool is_true(value v);
bool are_equal(run *self, value a, value b);
int compare(run *self, value a, value b);
bool contains(run *self, value container, value item);
int64_t length_of(run *self, value v);
// What a `for` loop would visit.
value list_of(run *self, value v);

// The argument at `position` or called `name`, else `fallback`.
value argument(run *self, const arguments *given, size_t position, const char *name,
               value fallback);
// Fails unless the arguments fit `names`, a list with a space after each name.
void check_arguments(run *self, value function, const arguments *given, const char *names);

// ---- operators.c

value get_attribute(run *self, value object, value name);
value get_item(run *self, value object, value key);
value get_slice(run *self, value object, value start, value stop, value step);
// One of + - * / % ~, 'f' for // or 'p' for **.
value arithmetic(run *self, char operation, value a, value b);

// ---- writing.c: to the top of the run's text

void write_bytes(run *self, const char *text, size_t bytes); // the template's own
void write_literal(run *self, const char *text);
void write_string(run *self, value string);
// Bytes that stand for `original`, such as its escape, and so count as a copy of it.
void write_instead(run *self, const char *text, size_t bytes, value original);
// Says that the text since `start` spells this number, or none.
void note_source(run *self, value v, size_t start);
// Removes what was written since the text had `start` bytes, and returns it.
value pop_string(run *self, size_t start);
// Once the text is complete.
void write_origins(run *self);

// ---- print.c

void write_value(run *self, value v); // as str() shows it
value string_of(run *self, value v);
value escape_html(run *self, value v);

typedef struct {
    value indent; // a string, or none
    value item_separator, key_separator;
    bool ensure_ascii, sort_keys;
} json_style;

value json_of(run *self, value v, const json_style *style);

// ---- strings.c

bool is_space_code(int32_t code);
// The character at text[at]; returns its length.
size_t read_character(value string, size_t at, int32_t *code);
value substring(value string, size_t begin, size_t end);
// The first byte of `part` at or after `from`, or -1.
int64_t find_text(run *self, value string, value part, size_t from);
value format_percent(run *self, value format, value operands);
bool has_string_method(value name);
value call_string_method(run *self, value string, value name, const arguments *given);

// ---- filters.c, predicates.c and functions.c

value apply_filter(run *self, value name, value subject, const arguments *given);
// Stable. `keys` has one key for each item.
value sort_by(run *self, value list, const value *keys, bool reverse);
bool apply_test(run *self, value name, value subject, const arguments *given);
// The function of that name, or undefined.
value find_function(value name);
value call_function(run *self, value function, const arguments *given);
bool has_method(value object, value name);
value call_method(run *self, value object, value name, const arguments *given);
