// Jinja's filters, with transformers' tojson.
#include "text/jinja/value.h"

#include "base/decimal.h"
#include "base/sizes.h"

#include <math.h>
#include <stdlib.h>

typedef struct {
    value name, subject;
    const arguments *given;
    int variant; // tells apart the filters that one function serves
} filter_call;

static value option(run *self, const filter_call *call, size_t position, const char *name,
                    value fallback) {
    return argument(self, call->given, position, name, fallback);
}

static value call_with(run *self, value string, const char *method, const value *items,
                       size_t count) {
    arguments given = {.positional = items_value(VALUE_LIST, items, count)};
    return call_string_method(self, string, literal(method), &given);
}

// ---- Text

static value string_filter(run *self, const filter_call *call) {
    value string = string_of(self, call->subject);
    string.markup |= call->variant;
    return string;
}

static value escape_filter(run *self, const filter_call *call) {
    return escape_html(self, call->subject);
}

static value method_filter(run *self, const filter_call *call) {
    value name = spells(call->name, "trim") ? literal("strip") : call->name;
    return call_string_method(self, string_of(self, call->subject), name, call->given);
}

// Unlike the method, it starts a word only after white space, a dash or an opening bracket.
static value title_filter(run *self, const filter_call *call) {
    value characters = list_of(self, string_of(self, call->subject));
    size_t top = self->text.size;
    bool starts = true;
    for (size_t i = 0; i < characters.count; i++) {
        int32_t code;
        write_value(self,
                    call_with(self, characters.items[i], starts ? "upper" : "lower", NULL, 0));
        read_character(characters.items[i], 0, &code);
        starts = is_space_code(code) || contains(self, literal("-({[<"), characters.items[i]);
    }
    return pop_string(self, top);
}

static value replace_filter(run *self, const filter_call *call) {
    value count = option(self, call, 2, "count", NONE);
    value given[] = {string_of(self, option(self, call, 0, "old", UNDEFINED)),
                     string_of(self, option(self, call, 1, "new", UNDEFINED)), count};
    return call_with(self, string_of(self, call->subject), "replace", given,
                     count.kind == VALUE_NONE ? 2 : 3);
}

static value format_filter(run *self, const filter_call *call) {
    value operands = call->given->positional;
    operands.kind = VALUE_TUPLE;
    return format_percent(self, string_of(self, call->subject), operands);
}

static value indentation(run *self, value width) {
    return width.kind == VALUE_STRING ? width : arithmetic(self, '*', literal(" "), width);
}

static value indent_filter(run *self, const filter_call *call) {
    value indent = indentation(self, option(self, call, 0, "width", integer_value(4)));
    bool first = is_true(option(self, call, 1, "first", NONE));
    bool blank = is_true(option(self, call, 2, "blank", NONE));
    value lines =
        call_with(self, arithmetic(self, '+', call->subject, literal("\n")), "splitlines", NULL, 0);
    size_t top = self->text.size;
    for (size_t i = 0; i < lines.count; i++) {
        write_literal(self, i ? "\n" : "");
        if (i ? blank || lines.items[i].count : first)
            write_value(self, indent);
        write_value(self, lines.items[i]);
    }
    return pop_string(self, top);
}

static value json_filter(run *self, const filter_call *call) {
    value indent = option(self, call, 1, "indent", NONE),
          pair = option(self, call, 2, "separators", NONE);
    json_style style = {
        .indent = indent.kind == VALUE_NONE ? indent : indentation(self, indent),
        .item_separator = literal(indent.kind == VALUE_NONE ? ", " : ","),
        .key_separator = literal(": "),
        .ensure_ascii = is_true(option(self, call, 0, "ensure_ascii", NONE)),
        .sort_keys = is_true(option(self, call, 3, "sort_keys", NONE)),
    };
    if (pair.kind != VALUE_NONE) {
        style.item_separator = expect_string(self, get_item(self, pair, integer_value(0)));
        style.key_separator = expect_string(self, get_item(self, pair, integer_value(1)));
    }
    return json_of(self, call->subject, &style);
}

// ---- Numbers

// A number as Python's int() or float() reads it, or none.
static value parse_number(run *self, value string) {
    string = call_with(self, string, "strip", NULL, 0);
    char *text = memcpy(run_take(self, string.count + 1, 1), string.text, string.count), *end;
    if (!string.count || strpbrk(text, "xX("))
        return NONE;
    int64_t integer = strtoll(text, &end, 10);
    if (end == text + string.count && integer > INT64_MIN && integer < INT64_MAX)
        return integer_value(integer);
    double real = decimal_parse(text, &end);
    return end == text + string.count ? float_value(real) : NONE;
}

static value number_filter(run *self, const filter_call *call) {
    bool whole = call->variant;
    if (call->subject.kind == VALUE_UNDEFINED)
        reject_type(self, "make a number of", call->subject);
    value number =
        call->subject.kind == VALUE_STRING ? parse_number(self, call->subject) : call->subject;
    if (!is_number(number) || (whole && !isfinite(real_of(number))))
        return option(self, call, 0, "default", whole ? integer_value(0) : float_value(0));
    if (!whole)
        return float_value(real_of(number));
    if (!is_whole(number) && fabs(number.real) >= 0x1p63)
        REFUSE(self, "integers beyond 64 bits are not supported");
    return integer_value(is_whole(number) ? number.integer : (int64_t)number.real);
}

static value abs_filter(run *self, const filter_call *call) {
    if (call->subject.kind == VALUE_FLOAT)
        return float_value(fabs(call->subject.real));
    return arithmetic(self, '*', call->subject,
                      integer_value(expect_integer(self, call->subject) < 0 ? -1 : 1));
}

static value default_filter(run *self, const filter_call *call) {
    bool missing = is_true(option(self, call, 1, "boolean", NONE))
                       ? !is_true(call->subject)
                       : call->subject.kind == VALUE_UNDEFINED;
    return missing ? option(self, call, 0, "default_value", literal("")) : call->subject;
}

// ---- Lists

// Follows a path such as "function.name"; none leads to the item itself. Unless `fallback` is none,
// it stands for whatever is undefined on the way.
static value follow(run *self, value item, value path, value fallback) {
    bool dotted = path.kind == VALUE_STRING;
    value steps = dotted ? call_with(self, path, "split", (value[]){literal(".")}, 1)
                         : items_value(VALUE_LIST, &path, path.kind != VALUE_NONE);
    for (size_t i = 0; i < steps.count; i++) {
        value step = steps.items[i];
        bool numbered = dotted && is_true(call_with(self, step, "isdigit", NULL, 0));
        item = get_item(self, item, numbered ? parse_number(self, step) : step);
        item = item.kind == VALUE_UNDEFINED && fallback.kind != VALUE_NONE ? fallback : item;
    }
    return item;
}

static value *keys_of(run *self, value list, value path, bool keep_case) {
    value *keys = take_values(self, list.count);
    for (size_t i = 0; i < list.count; i++) {
        keys[i] = follow(self, list.items[i], path, NONE);
        if (!keep_case && keys[i].kind == VALUE_STRING)
            keys[i] = call_with(self, keys[i], "lower", NULL, 0);
    }
    return keys;
}

// For the filters whose arguments from `position` on are case_sensitive and attribute.
static value *chosen_keys(run *self, const filter_call *call, value list, size_t position) {
    return keys_of(self, list, option(self, call, position + 1, "attribute", NONE),
                   is_true(option(self, call, position, "case_sensitive", NONE)));
}

// A merge sort of indices. Comparing may fail with a longjmp, which must not cross qsort.
value sort_by(run *self, value list, const value *keys, bool reverse) {
    size_t count = list.count;
    uint32_t *from = run_take(self, count, sizeof *from), *to = run_take(self, count, sizeof *to);
    for (uint32_t i = 0; i < count; i++)
        from[i] = i;
    for (size_t width = 1; width < count; width *= 2) {
        run_spend(self, count);
        for (size_t start = 0; start < count; start += 2 * width) {
            size_t middle = start + width < count ? start + width : count;
            size_t end = middle + width < count ? middle + width : count;
            for (size_t at = start, a = start, b = middle; at < end; at++) {
                bool second =
                    a == middle || (b < end && !are_equal(self, keys[from[b]], keys[from[a]]) &&
                                    (compare(self, keys[from[b]], keys[from[a]]) < 0) != reverse);
                to[at] = from[second ? b++ : a++];
            }
        }
        uint32_t *merged = to;
        to = from;
        from = merged;
    }
    value *items = take_values(self, count);
    for (size_t i = 0; i < count; i++)
        items[i] = list.items[from[i]];
    return items_value(VALUE_LIST, items, count);
}

static value sort_filter(run *self, const filter_call *call) {
    value list = list_of(self, call->subject);
    return sort_by(self, list, chosen_keys(self, call, list, 1),
                   is_true(option(self, call, 0, "reverse", NONE)));
}

static value items_filter(run *self, const filter_call *call) {
    if (call->subject.kind == VALUE_UNDEFINED)
        return items_value(VALUE_GENERATOR, take_values(self, 0), 0);
    if (call->subject.kind != VALUE_DICT)
        reject_type(self, "take the items of", call->subject);
    return dict_items(self, call->subject, VALUE_GENERATOR);
}

static value dictsort_filter(run *self, const filter_call *call) {
    if (call->subject.kind != VALUE_DICT)
        reject_type(self, "take the items of", call->subject);
    value pairs = dict_items(self, call->subject, VALUE_LIST);
    bool by_value = are_equal(self, option(self, call, 1, "by", NONE), literal("value"));
    value *keys = keys_of(self, pairs, integer_value(by_value),
                          is_true(option(self, call, 0, "case_sensitive", NONE)));
    return sort_by(self, pairs, keys, is_true(option(self, call, 2, "reverse", NONE)));
}

static value extreme_filter(run *self, const filter_call *call) {
    value list = list_of(self, call->subject);
    return list.count
               ? sort_by(self, list, chosen_keys(self, call, list, 0), call->variant).items[0]
               : UNDEFINED;
}

static value unique_filter(run *self, const filter_call *call) {
    value list = list_of(self, call->subject), *keys = chosen_keys(self, call, list, 0);
    value *items = take_values(self, list.count);
    size_t count = 0;
    for (size_t i = 0; i < list.count; i++)
        if (!contains(self, items_value(VALUE_LIST, keys, i), keys[i]))
            items[count++] = list.items[i];
    return items_value(VALUE_GENERATOR, items, count);
}

static value length_filter(run *self, const filter_call *call) {
    return integer_value(length_of(self, call->subject));
}

static value list_filter(run *self, const filter_call *call) {
    return list_of(self, call->subject);
}

static value end_filter(run *self, const filter_call *call) {
    return get_item(self, list_of(self, call->subject), integer_value(call->variant));
}

static value reverse_filter(run *self, const filter_call *call) {
    if (call->subject.kind == VALUE_STRING)
        return get_slice(self, call->subject, NONE, NONE, integer_value(-1));
    value reversed = get_slice(self, list_of(self, call->subject), NONE, NONE, integer_value(-1));
    reversed.kind = call->subject.kind == VALUE_GENERATOR ? VALUE_LIST : VALUE_GENERATOR;
    return reversed;
}

static value join_filter(run *self, const filter_call *call) {
    value list = list_of(self, call->subject), separator = option(self, call, 0, "d", literal(""));
    const value *parts = keys_of(self, list, option(self, call, 1, "attribute", NONE), true);
    size_t top = self->text.size;
    for (size_t i = 0; i < list.count; i++) {
        if (i)
            write_value(self, separator);
        write_value(self, parts[i]);
    }
    return pop_string(self, top);
}

static value sum_filter(run *self, const filter_call *call) {
    value list = list_of(self, call->subject),
          sum = option(self, call, 1, "start", integer_value(0));
    const value *parts = keys_of(self, list, option(self, call, 0, "attribute", NONE), true);
    for (size_t i = 0; i < list.count; i++)
        sum = arithmetic(self, '+', sum, parts[i]);
    return sum;
}

static arguments arguments_after(const arguments *given, size_t skipped) {
    arguments rest = *given;
    rest.positional.items += skipped;
    rest.positional.count -= (uint32_t)skipped;
    return rest;
}

// map, select and their like take anything false for an empty list.
static value list_or_empty(run *self, value v) {
    return list_of(self, is_true(v) ? v : UNDEFINED);
}

static value map_filter(run *self, const filter_call *call) {
    value list = list_or_empty(self, call->subject), *items = take_values(self, list.count);
    if (call->given->positional.count) {
        value name = expect_string(self, call->given->positional.items[0]);
        arguments rest = arguments_after(call->given, 1);
        for (size_t i = 0; i < list.count; i++)
            items[i] = apply_filter(self, name, list.items[i], &rest);
    } else {
        check_arguments(self, call->name, call->given, "attribute default ");
        for (size_t i = 0; i < list.count; i++)
            items[i] = follow(self, list.items[i], option(self, call, 0, "attribute", UNDEFINED),
                              option(self, call, 1, "default", NONE));
    }
    return items_value(VALUE_GENERATOR, items, list.count);
}

enum { BY_ATTRIBUTE = 1, REJECTING = 2 };

static value select_filter(run *self, const filter_call *call) {
    size_t test_position = call->variant & BY_ATTRIBUTE, count = 0;
    value list = list_or_empty(self, call->subject),
          test = option(self, call, test_position, "", NONE);
    value *items =
        keys_of(self, list, test_position ? option(self, call, 0, "", UNDEFINED) : NONE, true);
    for (size_t i = 0; i < list.count; i++) {
        bool passes = is_true(items[i]);
        if (test.kind != VALUE_NONE) {
            arguments rest = arguments_after(call->given, test_position + 1);
            passes = apply_test(self, expect_string(self, test), items[i], &rest);
        }
        if (passes == !(call->variant & REJECTING))
            items[count++] = list.items[i];
    }
    return items_value(VALUE_GENERATOR, items, count);
}

// ---- The table

static const struct {
    const char *name, *parameters; // NULL takes any
    value (*apply)(run *self, const filter_call *call);
    int variant;
} filters[] = {
    {"trim", "chars ", method_filter, 0},
    {"length", "", length_filter, 0},
    {"count", "", length_filter, 0},
    {"tojson", "ensure_ascii indent separators sort_keys ", json_filter, 0},
    {"default", "default_value boolean ", default_filter, 0},
    {"d", "default_value boolean ", default_filter, 0},
    {"string", "", string_filter, false},
    {"safe", "", string_filter, true},
    {"escape", "", escape_filter, 0},
    {"e", "", escape_filter, 0},
    {"lower", "", method_filter, 0},
    {"upper", "", method_filter, 0},
    {"capitalize", "", method_filter, 0},
    {"title", "", title_filter, 0},
    {"replace", "old new count ", replace_filter, 0},
    {"format", "_ _ _ _ _ _ _ _ ", format_filter, 0},
    {"indent", "width first blank ", indent_filter, 0},
    {"int", "default ", number_filter, true},
    {"float", "default ", number_filter, false},
    {"abs", "", abs_filter, 0},
    {"list", "", list_filter, 0},
    {"first", "", end_filter, 0},
    {"last", "", end_filter, -1},
    {"reverse", "", reverse_filter, 0},
    {"join", "d attribute ", join_filter, 0},
    {"sum", "attribute start ", sum_filter, 0},
    {"items", "", items_filter, 0},
    {"dictsort", "case_sensitive by reverse ", dictsort_filter, 0},
    {"sort", "reverse case_sensitive attribute ", sort_filter, 0},
    {"min", "case_sensitive attribute ", extreme_filter, false},
    {"max", "case_sensitive attribute ", extreme_filter, true},
    {"unique", "case_sensitive attribute ", unique_filter, 0},
    {"map", NULL, map_filter, 0},
    {"select", NULL, select_filter, 0},
    {"reject", NULL, select_filter, REJECTING},
    {"selectattr", NULL, select_filter, BY_ATTRIBUTE},
    {"rejectattr", NULL, select_filter, BY_ATTRIBUTE | REJECTING},
};

value apply_filter(run *self, value name, value subject, const arguments *given) {
    for (int i = 0; i < COUNT_OF(filters); i++) {
        if (!spells(name, filters[i].name))
            continue;
        if (filters[i].parameters)
            check_arguments(self, name, given, filters[i].parameters);
        run_enter(self);
        run_spend(self, (size_t)i);
        value result =
            filters[i].apply(self, &(filter_call){name, subject, given, filters[i].variant});
        run_leave(self);
        return result;
    }
    REFUSE(self, "the filter '%.*s' is not supported", TEXT_OF(name));
}
