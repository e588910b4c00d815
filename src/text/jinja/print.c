// Values as text: Python's str(), repr() and json.dumps(). Every byte keeps its origin.
#include "text/jinja/value.h"

#include "base/decimal.h"
#include "base/utf8.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

enum { FORMAT_STEPS = 10 }; // of a call of snprintf

// ---- Numbers

// The fewest digits that restore the value, with an exponent outside [1e-4, 1e16).
static void write_float(run *self, double real) {
    if (!isfinite(real)) {
        write_literal(self, isnan(real) ? "nan" : real < 0 ? "-inf" : "inf");
        return;
    }
    run_spend(self, 60 * (size_t)FORMAT_STEPS);
    int digits = 1;
    while (digits < 17 && decimal_parse(decimal_round(real, digits).text, NULL) != real)
        digits++;
    decimal_text shortest = decimal_round(real, digits);
    if (fabs(real) < 1e16 && real == floor(real))
        snprintf(shortest.text, sizeof shortest.text, "%.0f.0", real);
    else if (fabs(real) >= 1e16 && !strchr(shortest.text, 'e')) { // %g gave all 17 digits plainly
        char *first = shortest.text + (real < 0);
        memmove(first + 2, first + 1, 16);
        first[1] = '.';
        memcpy(first + 18, "e+16", 5);
    }
    write_literal(self, shortest.text);
}

static void write_integer(run *self, int64_t integer) {
    char text[24];
    run_spend(self, FORMAT_STEPS);
    snprintf(text, sizeof text, "%" PRId64, integer);
    write_literal(self, text);
}

static void write_number(run *self, value number, bool as_json) {
    size_t start = self->text.size;
    if (number.kind != VALUE_FLOAT)
        write_integer(self, number.integer);
    else if (json_is_integer(number.source))
        write_literal(self, json_object_get_userdata(number.source));
    else if (as_json && !isfinite(number.real))
        write_literal(self, isnan(number.real) ? "NaN"
                            : number.real < 0  ? "-Infinity"
                                               : "Infinity");
    else
        write_float(self, number.real);
    note_source(self, number, start);
}

// ---- Escaped strings

// Fills `escape` and returns true, unless the character stands for itself.
typedef bool escaper(int32_t code, int setting, char escape[16]);

static void write_escaped(run *self, value string, escaper *needs_escape, int setting) {
    size_t plain = 0;
    run_spend(self, string.count / 2);
    for (size_t at = 0, bytes; at < string.count; at += bytes) {
        int32_t code;
        char escape[16];
        bytes = read_character(string, at, &code);
        if (!needs_escape(code, setting, escape))
            continue;
        run_spend(self, FORMAT_STEPS);
        write_string(self, substring(string, plain, at));
        write_instead(self, escape, strlen(escape), substring(string, at, at + bytes));
        plain = at + bytes;
    }
    write_string(self, substring(string, plain, string.count));
}

static bool backslash_escape(int32_t code, const char *codes, const char *letters,
                             char escape[16]) {
    const char *found = code > 0 && code < 0x80 ? strchr(codes, code) : NULL;
    if (found)
        snprintf(escape, 16, "\\%c", letters[found - codes]);
    return found;
}

static bool repr_escape(int32_t code, int quote, char escape[16]) {
    if (backslash_escape(code, quote == '"' ? "\n\r\t\\" : "\n\r\t\\'", "nrt\\'", escape))
        return true;
    if (code == ' ' || !strchr("CZ", utf8proc_category_string(code)[0]))
        return false;
    snprintf(escape, 16,
             code < 0x100     ? "\\x%02x"
             : code < 0x10000 ? "\\u%04x"
                              : "\\U%08x",
             (unsigned)code);
    return true;
}

static bool json_escape(int32_t code, int ensure_ascii, char escape[16]) {
    if (backslash_escape(code, "\n\r\t\b\f\\\"", "nrtbf\\\"", escape))
        return true;
    if (code >= ' ' && (code < 0x7f || !ensure_ascii))
        return false;
    unsigned beyond = (unsigned)code - 0x10000;
    if (code < 0x10000)
        snprintf(escape, 16, "\\u%04x", (unsigned)code);
    else
        snprintf(escape, 16, "\\u%04x\\u%04x", 0xd800 | (beyond >> 10 & 0x3ff),
                 0xdc00 | (beyond & 0x3ff));
    return true;
}

static bool html_escape(int32_t code, int unused, char escape[16]) {
    (void)unused;
    static const char codes[] = "&<>'\"", *const entities[] = {"amp", "lt", "gt", "#39", "#34"};
    const char *found = code > 0 && code < 0x80 ? strchr(codes, code) : NULL;
    if (found)
        snprintf(escape, 16, "&%s;", entities[found - codes]);
    return found;
}

value escape_html(run *self, value v) {
    if (v.markup)
        return v;
    size_t top = self->text.size;
    write_escaped(self, string_of(self, v), html_escape, 0);
    value escaped = pop_string(self, top);
    escaped.markup = true;
    return escaped;
}

// ---- str() and repr()

static void write_repr(run *self, value v) {
    if (v.kind == VALUE_UNDEFINED) {
        write_literal(self, "Undefined");
    } else if (v.kind == VALUE_STRING) {
        bool doubled = memchr(v.text, '\'', v.count) && !memchr(v.text, '"', v.count);
        const char *quote = doubled ? "\"" : "'";
        write_literal(self, v.markup ? "Markup(" : "");
        write_literal(self, quote);
        write_escaped(self, v, repr_escape, *quote);
        write_literal(self, quote);
        write_literal(self, v.markup ? ")" : "");
    } else {
        write_value(self, v);
    }
}

static void write_container(run *self, value v) {
    const char *brackets = v.kind == VALUE_DICT ? "{}" : v.kind == VALUE_LIST ? "[]" : "()";
    run_enter(self);
    write_bytes(self, brackets, 1);
    for (size_t i = 0; i < v.count; i++) {
        run_spend(self, 1);
        write_literal(self, i ? ", " : "");
        if (v.kind == VALUE_DICT) {
            write_repr(self, key_at(v, i));
            write_literal(self, ": ");
        }
        write_repr(self, v.kind == VALUE_DICT ? value_at(v, i) : v.items[i]);
    }
    write_literal(self, v.kind == VALUE_TUPLE && v.count == 1 ? ",)" : brackets + 1);
    run_leave(self);
}

static void write_none(run *self, value none) {
    size_t start = self->text.size;
    write_literal(self, "None");
    note_source(self, none, start);
}

void write_value(run *self, value v) {
    if (v.kind == VALUE_STRING)
        write_string(self, v);
    else if (v.kind == VALUE_NONE)
        write_none(self, v);
    else if (v.kind == VALUE_BOOLEAN)
        write_literal(self, v.integer ? "True" : "False");
    else if (is_number(v))
        write_number(self, v, false);
    else if (v.kind == VALUE_LIST || v.kind == VALUE_TUPLE || v.kind == VALUE_DICT)
        write_container(self, v);
    else if (v.kind != VALUE_UNDEFINED)
        REFUSE(self, "printing %s is not supported", type_name(v));
}

value string_of(run *self, value v) {
    if (v.kind == VALUE_STRING)
        return v;
    size_t top = self->text.size;
    write_value(self, v);
    return pop_string(self, top);
}

// ---- json.dumps()

static void write_json(run *self, value v, const json_style *style, int level);

static void write_json_break(run *self, const json_style *style, int level) {
    if (style->indent.kind == VALUE_NONE)
        return;
    run_spend(self, (size_t)level);
    write_literal(self, "\n");
    while (level--)
        write_string(self, style->indent);
}

static void write_json_pair(run *self, value pair, const json_style *style, int level) {
    value key = pair.items[0];
    if (key.kind > VALUE_STRING)
        reject_type(self, "use as a JSON key", key);
    write_literal(self, key.kind == VALUE_STRING ? "" : "\"");
    write_json(self, key, style, level);
    write_literal(self, key.kind == VALUE_STRING ? "" : "\"");
    write_string(self, style->key_separator);
    write_json(self, pair.items[1], style, level);
}

static void write_json_container(run *self, value v, const json_style *style, int level) {
    bool dict = v.kind == VALUE_DICT;
    value list = dict ? dict_items(self, v, VALUE_LIST) : v;
    if (dict && style->sort_keys)
        list = sort_by(self, list, list_of(self, v).items, false);
    write_literal(self, dict ? "{" : "[");
    for (size_t i = 0; i < list.count; i++) {
        if (i)
            write_string(self, style->item_separator);
        write_json_break(self, style, level + 1);
        (dict ? write_json_pair : write_json)(self, list.items[i], style, level + 1);
    }
    if (list.count)
        write_json_break(self, style, level);
    write_literal(self, dict ? "}" : "]");
}

static void write_json(run *self, value v, const json_style *style, int level) {
    run_enter(self);
    if (v.kind == VALUE_STRING) {
        write_literal(self, "\"");
        write_escaped(self, v, json_escape, style->ensure_ascii);
        write_literal(self, "\"");
    } else if (v.kind == VALUE_NONE || v.kind == VALUE_BOOLEAN) {
        write_literal(self, v.kind == VALUE_NONE ? "null" : v.integer ? "true" : "false");
    } else if (is_number(v)) {
        write_number(self, v, true);
    } else if (v.kind == VALUE_LIST || v.kind == VALUE_TUPLE || v.kind == VALUE_DICT) {
        write_json_container(self, v, style, level);
    } else {
        reject_type(self, "make JSON of", v);
    }
    run_leave(self);
}

value json_of(run *self, value v, const json_style *style) {
    size_t top = self->text.size;
    write_json(self, v, style, 0);
    return pop_string(self, top);
}
