// Global functions, and the methods of dicts, lists and loops.
#include "text/jinja/value.h"

#include "base/sizes.h"

#include <locale.h>

enum { RANGE_LIMIT = 100000 }; // as in Jinja's sandbox

static value make_range(run *self, const arguments *given) {
    size_t bounds = given->positional.count;
    int64_t first = bounds > 1 ? expect_integer(self, given->positional.items[0]) : 0;
    int64_t end = expect_integer(self, argument(self, given, bounds > 1, "", NONE));
    int64_t step = expect_integer(self, argument(self, given, 2, "", integer_value(1)));
    if (!step)
        REJECT(self, "a range's step cannot be zero");
    __int128 count = ((__int128)end - first + step + (step < 0 ? 1 : -1)) / step;
    if (count > RANGE_LIMIT)
        REJECT(self, "a range has more than %d items", RANGE_LIMIT);
    value *items = take_values(self, count > 0 ? (size_t)count : 0);
    for (int64_t i = 0; i < count; i++)
        items[i] = integer_value(i ? items[i - 1].integer + step : first);
    return items_value(VALUE_VIEW, items, count > 0 ? (size_t)count : 0);
}

static value make_dict(run *self, const arguments *given) {
    if (given->positional.count > 1)
        REJECT(self, "a dict is made from at most one positional argument");
    value start = argument(self, given, 0, "", UNDEFINED);
    start = start.kind == VALUE_DICT ? dict_items(self, start, VALUE_LIST) : list_of(self, start);
    value all = arithmetic(self, '+', start, dict_items(self, given->named, VALUE_LIST));
    value *pairs = take_values(self, 2 * (size_t)all.count);
    for (size_t i = 0; i < all.count; i++) {
        value pair = list_of(self, all.items[i]);
        if (pair.count != 2)
            REJECT(self, "a dict is made from pairs");
        memcpy(&pairs[2 * i], pair.items, 2 * sizeof(value));
    }
    return dict_value(self, pairs, all.count);
}

static value make_namespace(run *self, const arguments *given) {
    value *fields = take_values(self, 1);
    *fields = make_dict(self, given);
    return (value){.kind = VALUE_NAMESPACE, .fields = fields};
}

static value raise_exception(run *self, const arguments *given) {
    value message = string_of(self, argument(self, given, 0, "message", UNDEFINED));
    REJECT(self, "%.*s", TEXT_OF(message));
}

static value strftime_now(run *self, const arguments *given) {
    value format = expect_string(self, argument(self, given, 0, "format", UNDEFINED));
    size_t room_bytes = 16 * (size_t)format.count + 64;
    char *pattern = memcpy(run_take(self, format.count + 1, 1), format.text, format.count);
    char *text = run_take(self, room_bytes, 1);
    run_spend(self, 100);
    struct tm local;
    locale_t english = localtime_r(&self->now, &local) ? newlocale(LC_ALL_MASK, "C", NULL) : NULL;
    if (!english)
        run_fail(self, OSP_ERROR_SYSTEM, "cannot tell the local time");
    size_t bytes = strftime_l(text, room_bytes, pattern, &local, english);
    freelocale(english);
    return string_value(text, bytes);
}

static const struct {
    const char *name, *parameters; // NULL takes any
    value (*call)(run *self, const arguments *given);
} functions[] = {
    {"range", "_ _ _ ", make_range},
    {"dict", NULL, make_dict},
    {"namespace", NULL, make_namespace},
    {"raise_exception", "message ", raise_exception},
    {"strftime_now", "format ", strftime_now},
    {"cycler", NULL, NULL},
    {"joiner", NULL, NULL},
    {"lipsum", NULL, NULL},
};

value find_function(value name) {
    name.kind = VALUE_UNDEFINED;
    for (int i = 0; i < COUNT_OF(functions); i++)
        if (spells(name, functions[i].name))
            name.kind = VALUE_FUNCTION;
    return name;
}

value call_function(run *self, value function, const arguments *given) {
    if (function.kind != VALUE_FUNCTION)
        reject_type(self, "call", function);
    for (int i = 0; i < COUNT_OF(functions); i++) {
        if (!spells(function, functions[i].name))
            continue;
        if (!functions[i].call)
            REFUSE(self, "the function '%s' is not supported", functions[i].name);
        if (functions[i].parameters)
            check_arguments(self, function, given, functions[i].parameters);
        return functions[i].call(self, given);
    }
    REFUSE(self, "calling a method through a variable is not supported");
}

// ---- Methods. Those that would change a list or a dict are forbidden in transformers too.

bool has_method(value object, value name) {
    switch (object.kind) {
    case VALUE_STRING:
        return has_string_method(name);
    case VALUE_DICT:
        return spells(name, "get") || spells(name, "items") || spells(name, "keys") ||
               spells(name, "values") || spells(name, "copy");
    case VALUE_LIST:
    case VALUE_TUPLE:
        return spells(name, "index") || spells(name, "count");
    case VALUE_LOOP:
        return spells(name, "cycle");
    default:
        return false;
    }
}

static value call_dict_method(run *self, value dict, value name, const arguments *given) {
    check_arguments(self, name, given, spells(name, "get") ? "_ _ " : "");
    if (spells(name, "get")) {
        const value *found = dict_find(self, dict, argument(self, given, 0, "", UNDEFINED));
        return found ? *found : argument(self, given, 1, "", NONE);
    }
    if (spells(name, "copy"))
        return dict;
    if (spells(name, "items"))
        return dict_items(self, dict, VALUE_VIEW);
    value *items = take_values(self, dict.count);
    for (size_t i = 0; i < dict.count; i++)
        items[i] = spells(name, "keys") ? key_at(dict, i) : value_at(dict, i);
    return items_value(VALUE_VIEW, items, dict.count);
}

static value call_list_method(run *self, value list, value name, const arguments *given) {
    check_arguments(self, name, given, "_ ");
    value wanted = argument(self, given, 0, "", UNDEFINED);
    int64_t count = 0;
    for (int64_t i = 0; i < list.count; i++)
        if (are_equal(self, list.items[i], wanted) && ++count && spells(name, "index"))
            return integer_value(i);
    if (spells(name, "index"))
        REJECT(self, "the item is not in the list");
    return integer_value(count);
}

value call_method(run *self, value object, value name, const arguments *given) {
    if (object.kind == VALUE_STRING)
        return call_string_method(self, object, name, given);
    if (object.kind == VALUE_UNDEFINED)
        reject_type(self, "call a method of", object);
    if (!has_method(object, name))
        REFUSE(self, "the method '%.*s' of %s is not supported", TEXT_OF(name), type_name(object));
    if (object.kind == VALUE_DICT)
        return call_dict_method(self, object, name, given);
    if (object.kind != VALUE_LOOP)
        return call_list_method(self, object, name, given);
    if (!given->positional.count)
        REJECT(self, "loop.cycle needs items");
    return given->positional.items[object.loop->index % given->positional.count];
}
