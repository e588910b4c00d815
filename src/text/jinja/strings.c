// The methods of Python's strings. All text is valid UTF-8.
#include "text/jinja/value.h"

#include "base/bytes.h"
#include "base/sizes.h"
#include "base/utf8.h"

// ---- Characters

bool is_space_code(int32_t code) {
    if (code < 0x80)
        return (code >= '\t' && code <= '\r') || (code >= 0x1c && code <= ' ');
    return code == 0x85 || utf8proc_category_string(code)[0] == 'Z';
}

size_t read_character(value string, size_t at, int32_t *code) {
    const uint8_t *bytes = (const uint8_t *)string.text + at;
    *code = *bytes;
    return *bytes < 0x80
               ? 1
               : (size_t)max64(utf8proc_iterate(bytes, (ssize_t)(string.count - at), code), 1);
}

// The character that ends at text[end].
static size_t read_backward(value string, size_t end, int32_t *code) {
    size_t at = end - 1;
    while (at && utf8_is_continuation(string.text[at]))
        at--;
    read_character(string, at, code);
    return end - at;
}

size_t jinja_space_bytes(const char *text, size_t bytes) {
    int32_t code;
    size_t length = read_character(string_value(text, bytes), 0, &code);
    return is_space_code(code) ? length : 0;
}

value substring(value string, size_t begin, size_t end) {
    string.text += begin;
    string.count = (uint32_t)(end - begin);
    return string;
}

int64_t find_text(run *self, value string, value part, size_t from) {
    const char *found = bytes_find(string.text + from, string.count - from, part.text, part.count);
    run_spend(self,
              1 + ((found ? (size_t)(found - string.text) : string.count) - from + part.count) /
                      32);
    return found ? found - string.text : -1;
}

static int64_t find_last(run *self, value string, value part) {
    for (int64_t at = (int64_t)string.count - part.count; at >= 0; at--) {
        run_spend(self, 1 + part.count / 64);
        if (same_text(substring(string, (size_t)at, (size_t)at + part.count), part))
            return at;
    }
    return -1;
}

// ---- Methods. Each serves a few names, which `variant` tells apart.

typedef value method(run *self, value string, const arguments *given, int variant);

enum { LEFT = 1, RIGHT = 2 };

static value text_argument(run *self, const arguments *given, size_t position) {
    return expect_string(self, argument(self, given, position, "", UNDEFINED));
}

static value strip_sides(run *self, value string, value set, int sides) {
    size_t begin = 0, end = string.count;
    for (int side = LEFT; side <= RIGHT; side++) {
        while (sides & side && begin < end) {
            int32_t code;
            size_t bytes = side == LEFT ? read_character(string, begin, &code)
                                        : read_backward(string, end, &code);
            size_t at = side == LEFT ? begin : end - bytes;
            run_spend(self, 1);
            if (set.kind == VALUE_NONE ? !is_space_code(code)
                                       : !contains(self, set, substring(string, at, at + bytes)))
                break;
            begin += side == LEFT ? bytes : 0;
            end -= side == RIGHT ? bytes : 0;
        }
    }
    return substring(string, begin, end);
}

static value strip(run *self, value string, const arguments *given, int sides) {
    value set = argument(self, given, 0, "chars", NONE);
    return strip_sides(self, string, set.kind == VALUE_NONE ? set : expect_string(self, set),
                       sides);
}

static bool has_at_side(run *self, value string, value part, int side) {
    size_t at = side == LEFT ? 0 : string.count - (size_t)part.count;
    return part.count <= string.count &&
           are_equal(self, substring(string, at, at + part.count), part);
}

static value has_affix(run *self, value string, const arguments *given, int side) {
    value wanted = argument(self, given, 0, "", UNDEFINED);
    value choices = wanted.kind == VALUE_TUPLE ? wanted : items_value(VALUE_TUPLE, &wanted, 1);
    for (size_t i = 0; i < choices.count; i++)
        if (has_at_side(self, string, expect_string(self, choices.items[i]), side))
            return boolean_value(true);
    return boolean_value(false);
}

static value remove_affix(run *self, value string, const arguments *given, int side) {
    value part = text_argument(self, given, 0);
    if (!has_at_side(self, string, part, side))
        return string;
    return side == LEFT ? substring(string, part.count, string.count)
                        : substring(string, 0, string.count - part.count);
}

// Where the separator nearest to `side` is, or -1. None stands for any white space.
static int64_t find_separator(run *self, value string, value separator, int side, size_t *bytes) {
    *bytes = separator.count;
    if (separator.kind != VALUE_NONE)
        return side == LEFT ? find_text(self, string, separator, 0)
                            : find_last(self, string, separator);
    for (size_t seen = 0; seen < string.count; seen += *bytes) {
        int32_t code;
        run_spend(self, 1);
        *bytes = side == LEFT ? read_character(string, seen, &code)
                              : read_backward(string, string.count - seen, &code);
        if (is_space_code(code))
            return (int64_t)(side == LEFT ? seen : string.count - seen - *bytes);
    }
    return -1;
}

// Counts the parts, from `side` on, and stores them unless `parts` is NULL.
static size_t split_into(run *self, value rest, value separator, int64_t splits, int side,
                         value *parts) {
    for (size_t count = 0;; count++) {
        if (separator.kind == VALUE_NONE && !(rest = strip_sides(self, rest, NONE, side)).count)
            return count;
        size_t bytes;
        int64_t at =
            (int64_t)count == splits ? -1 : find_separator(self, rest, separator, side, &bytes);
        if (at < 0) {
            if (parts)
                parts[count] = rest;
            return count + 1;
        }
        value before = substring(rest, 0, (size_t)at),
              after = substring(rest, (size_t)at + bytes, rest.count);
        if (parts)
            parts[count] = side == LEFT ? before : after;
        rest = side == LEFT ? after : before;
    }
}

static value split_text(run *self, value string, value separator, int64_t splits, int side) {
    if (separator.kind != VALUE_NONE && !expect_string(self, separator).count)
        REJECT(self, "the separator is empty");
    size_t count = split_into(self, string, separator, splits, side, NULL);
    value *parts = take_values(self, count), list = items_value(VALUE_LIST, parts, count);
    split_into(self, string, separator, splits, side, parts);
    return side == LEFT ? list : get_slice(self, list, NONE, NONE, integer_value(-1));
}

static value split(run *self, value string, const arguments *given, int side) {
    int64_t splits = expect_integer(self, argument(self, given, 1, "maxsplit", integer_value(-1)));
    return split_text(self, string, argument(self, given, 0, "sep", NONE), splits, side);
}

static value partition(run *self, value string, const arguments *given, int side) {
    value separator = text_argument(self, given, 0), *parts = take_values(self, 3);
    value halves = split_text(self, string, separator, 1, side);
    parts[0] = parts[1] = parts[2] = literal("");
    parts[side == LEFT ? 0 : 2] = string;
    if (halves.count == 2) {
        parts[0] = halves.items[0];
        parts[1] = substring(string, parts[0].count, (size_t)parts[0].count + separator.count);
        parts[2] = halves.items[1];
    }
    return items_value(VALUE_TUPLE, parts, 3);
}

static bool is_line_end(int32_t code) {
    return (code >= '\n' && code <= '\r') || (code >= 0x1c && code <= 0x1e) || code == 0x85 ||
           code == 0x2028 || code == 0x2029;
}

static size_t lines_into(run *self, value string, bool keep_ends, value *lines) {
    size_t count = 0;
    run_spend(self, string.count / 2);
    for (size_t begin = 0, at = 0; at < string.count;) {
        int32_t code;
        size_t end = at;
        at += read_character(string, at, &code);
        at += code == '\r' && at < string.count && string.text[at] == '\n';
        if (!is_line_end(code) && at < string.count)
            continue;
        if (lines)
            lines[count] = substring(string, begin, keep_ends || !is_line_end(code) ? at : end);
        count++;
        begin = at;
    }
    return count;
}

static value split_lines(run *self, value string, const arguments *given, int unused) {
    (void)unused;
    bool keep_ends = is_true(argument(self, given, 0, "keepends", NONE));
    value *lines = take_values(self, lines_into(self, string, keep_ends, NULL));
    return items_value(VALUE_LIST, lines, lines_into(self, string, keep_ends, lines));
}

static value replace(run *self, value string, const arguments *given, int unused) {
    (void)unused;
    value old = text_argument(self, given, 0), fresh = text_argument(self, given, 1);
    int64_t left = expect_integer(self, argument(self, given, 2, "count", integer_value(-1)));
    size_t top = self->text.size, done = 0;
    for (size_t from = 0; left && from <= string.count; left -= left > 0) {
        int64_t at = find_text(self, string, old, from);
        if (at < 0)
            break;
        write_value(self, substring(string, done, (size_t)at));
        // What replaces a user's text is the user's text: it must not complete a special token.
        from = done = (size_t)at + old.count;
        if (!fresh.trail && fresh.origin == ORIGIN_TEMPLATE)
            write_instead(self, fresh.text, fresh.count, substring(string, (size_t)at, done));
        else
            write_value(self, fresh);
        int32_t code;
        if (!old.count)
            from += from < string.count ? read_character(string, from, &code) : 1;
    }
    write_value(self, substring(string, done, string.count));
    return pop_string(self, top);
}

enum { MUST_EXIST = 4 };

static value find(run *self, value string, const arguments *given, int variant) {
    value start = argument(self, given, 1, "", NONE), part = text_argument(self, given, 0);
    value within = get_slice(self, string, start, argument(self, given, 2, "", NONE), NONE);
    int64_t at = variant & LEFT ? find_text(self, within, part, 0) : find_last(self, within, part);
    if (at < 0 && variant & MUST_EXIST)
        REJECT(self, "substring not found");
    size_t skipped = (size_t)(within.text - string.text);
    return integer_value(at < 0 ? -1 : length_of(self, substring(string, 0, skipped + (size_t)at)));
}

static value count_parts(run *self, value string, const arguments *given, int unused) {
    (void)unused;
    value part = text_argument(self, given, 0);
    return integer_value(part.count ? (int64_t)split_into(self, string, part, -1, LEFT, NULL) - 1
                                    : length_of(self, string) + 1);
}

static value join(run *self, value string, const arguments *given, int unused) {
    (void)unused;
    value list = list_of(self, argument(self, given, 0, "", NONE));
    size_t top = self->text.size;
    run_spend(self, list.count);
    for (size_t i = 0; i < list.count; i++) {
        if (i)
            write_value(self, string);
        write_value(self, expect_string(self, list.items[i]));
    }
    return pop_string(self, top);
}

// ---- Letter case

enum { LOWER, UPPER, CAPITALIZE, TITLE, DIGITS, LETTERS, LETTERS_OR_DIGITS, SPACES };

static bool is_cased(int32_t code) {
    utf8proc_category_t category = utf8proc_category(code);
    return category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_LT;
}

static value change_case(run *self, value string, const arguments *given, int style) {
    (void)given;
    size_t top = self->text.size;
    run_spend(self, 2 * (size_t)string.count);
    int32_t code, previous = ' ';
    for (size_t at = 0, bytes; at < string.count; at += bytes, previous = code) {
        bytes = read_character(string, at, &code);
        bool up = style == UPPER || (style == CAPITALIZE && !at) ||
                  (style == TITLE && !is_cased(previous));
        int32_t changed = !up              ? utf8proc_tolower(code)
                          : style == UPPER ? utf8proc_toupper(code)
                                           : utf8proc_totitle(code);
        uint8_t text[4];
        value original = substring(string, at, at + bytes);
        if (up && code == 0xdf)
            write_instead(self, style == UPPER ? "SS" : "Ss", 2, original);
        else
            write_instead(self, (char *)text, (size_t)utf8proc_encode_char(changed, text),
                          original);
    }
    return pop_string(self, top);
}

static value is_all(run *self, value string, const arguments *given, int class) {
    (void)given;
    run_spend(self, string.count);
    bool any = false;
    for (size_t at = 0; at < string.count;) {
        int32_t code;
        at += read_character(string, at, &code);
        const char *category = utf8proc_category_string(code);
        if (class <= UPPER && !is_cased(code))
            continue;
        any = class == SPACES   ? is_space_code(code)
              : class == DIGITS ? !strcmp(category, "Nd")
              : class <= UPPER
                  ? category[1] == (class == UPPER ? 'u' : 'l')
                  : *category == 'L' || (class == LETTERS_OR_DIGITS && *category == 'N');
        if (!any)
            break;
    }
    return boolean_value(any);
}

// ---- Formatting, without widths or precisions

value format_percent(run *self, value format, value operands) {
    value list = operands.kind == VALUE_TUPLE ? operands : items_value(VALUE_TUPLE, &operands, 1);
    size_t top = self->text.size, used = 0;
    for (int64_t at; (at = find_text(self, format, literal("%"), 0)) >= 0;) {
        int letter = at + 1 < format.count ? format.text[at + 1] : ' ';
        write_value(self, substring(format, 0, (size_t)at + (letter == '%')));
        if (letter != '%' && used == list.count)
            REJECT(self, "too few values for the format");
        if (letter == 's')
            write_value(self, list.items[used++]);
        else if (letter == 'd' && is_whole(list.items[used]))
            write_value(self, integer_value(list.items[used++].integer));
        else if (letter != '%')
            REFUSE(self, "formats other than %%s and %%d are not supported");
        format = substring(format, (size_t)at + 2, format.count);
    }
    if (used < list.count)
        REJECT(self, "too many values for the format");
    write_value(self, format);
    return pop_string(self, top);
}

static value format_field(run *self, value field, const arguments *given, size_t *next) {
    bool numbered = field.count == 1 && *field.text >= '0' && *field.text <= '9';
    size_t position = numbered ? (size_t)(*field.text - '0') : field.count ? SIZE_MAX : (*next)++;
    const value *found = position < given->positional.count ? &given->positional.items[position]
                                                            : dict_find(self, given->named, field);
    if (!found)
        REFUSE(self, "the format field {%.*s} has no value, or is not supported", TEXT_OF(field));
    return *found;
}

static value format_braces(run *self, value string, const arguments *given, int unused) {
    (void)unused;
    size_t top = self->text.size, next = 0;
    run_spend(self, string.count);
    for (size_t at = 0; at < string.count; at++) {
        char c = string.text[at];
        bool brace = c == '{' || c == '}';
        if (!brace || (at + 1 < string.count && string.text[at + 1] == c)) {
            write_string(self, substring(string, at, at + 1));
            at += brace;
            continue;
        }
        int64_t end = c == '{' ? find_text(self, string, literal("}"), at) : -1;
        if (end < 0)
            REJECT(self, "the format has a single '%c'", c);
        write_value(self, format_field(self, substring(string, at + 1, (size_t)end), given, &next));
        at = (size_t)end;
    }
    return pop_string(self, top);
}

// ---- The table

typedef struct {
    const char *name, *parameters; // NULL takes any
    method *call;
    int variant;
} string_method;

static const string_method methods[] = {
    {"strip", "chars ", strip, LEFT | RIGHT},
    {"lstrip", "chars ", strip, LEFT},
    {"rstrip", "chars ", strip, RIGHT},
    {"split", "sep maxsplit ", split, LEFT},
    {"rsplit", "sep maxsplit ", split, RIGHT},
    {"splitlines", "keepends ", split_lines, 0},
    {"partition", "_ ", partition, LEFT},
    {"rpartition", "_ ", partition, RIGHT},
    {"startswith", "_ ", has_affix, LEFT},
    {"endswith", "_ ", has_affix, RIGHT},
    {"removeprefix", "_ ", remove_affix, LEFT},
    {"removesuffix", "_ ", remove_affix, RIGHT},
    {"replace", "_ _ count ", replace, 0},
    {"find", "_ _ _ ", find, LEFT},
    {"rfind", "_ _ _ ", find, RIGHT},
    {"index", "_ _ _ ", find, LEFT | MUST_EXIST},
    {"rindex", "_ _ _ ", find, RIGHT | MUST_EXIST},
    {"count", "_ ", count_parts, 0},
    {"join", "_ ", join, 0},
    {"format", NULL, format_braces, 0},
    {"lower", "", change_case, LOWER},
    {"upper", "", change_case, UPPER},
    {"capitalize", "", change_case, CAPITALIZE},
    {"title", "", change_case, TITLE},
    {"islower", "", is_all, LOWER},
    {"isupper", "", is_all, UPPER},
    {"isdigit", "", is_all, DIGITS},
    {"isalpha", "", is_all, LETTERS},
    {"isalnum", "", is_all, LETTERS_OR_DIGITS},
    {"isspace", "", is_all, SPACES},
};

static const string_method *find_method(value name) {
    for (int i = 0; i < COUNT_OF(methods); i++)
        if (spells(name, methods[i].name))
            return &methods[i];
    return NULL;
}

bool has_string_method(value name) {
    return find_method(name);
}

value call_string_method(run *self, value string, value name, const arguments *given) {
    const string_method *found = find_method(name);
    if (!found)
        REFUSE(self, "the string method '%.*s' is not supported", TEXT_OF(name));
    run_spend(self, (size_t)(found - methods));
    if (found->parameters)
        check_arguments(self, name, given, found->parameters);
    return found->call(self, string, given, found->variant);
}
