#include "text/reply/values.h"

#include "base/bytes.h"
#include "base/utf8.h"
#include "text/row/fields.h"

#include <string.h>
#include <strings.h>

enum { NESTING_LIMIT = 4 };

text_span span_strip(text_span text) {
    for (size_t space; text.bytes && (space = jinja_space_bytes(text.text, text.bytes));
         text.bytes -= space)
        text.text += space;
    for (size_t last = text.bytes; last--;) {
        if (utf8_is_continuation(text.text[last]))
            continue;
        if (!jinja_space_bytes(text.text + last, text.bytes - last))
            break;
        text.bytes = last;
    }
    return text;
}

text_span span_of(json_object *string) {
    return (text_span){is_text(string) ? json_object_get_string(string) : "", text_bytes(string)};
}

static bool option_is(json_object *arguments, const char *key, bool fallback) {
    json_object *given = json_object_object_get(arguments, key);
    return given ? json_object_get_boolean(given) : fallback;
}

static text_span as_text(text_span text, json_object *arguments) {
    return option_is(arguments, "strip", true) ? span_strip(text) : text;
}

// ---- Building

static bool spend(value_reader *self, int64_t bytes) {
    return (self->room_bytes -= bytes) >= 0;
}

static bool was_made(value_reader *self, bool made) {
    self->failed |= !made;
    return made;
}

static bool value_of_text(value_reader *self, text_span text, json_object **value) {
    *value = NULL;
    return spend(self, JSON_ITEM_BYTES) &&
           was_made(self, (*value = json_object_new_string_len(text.text, (int)text.bytes)));
}

bool value_put(value_reader *self, json_object *object, const char *key, json_object *value) {
    return was_made(self, json_put(object, key, value)) && spend(self, JSON_KEY_BYTES);
}

bool value_put_groups(value_reader *self, const pcre2_code *mark, const char *text,
                      json_object *object) {
    const char *name;
    byte_range group;
    json_object *value;
    for (uint32_t i = 0; search_group(self->searcher, mark, i, &name, &group); i++)
        if (group.begin != SIZE_MAX &&
            !(value_of_text(self, (text_span){text + group.begin, group.end - group.begin},
                            &value) &&
              value_put(self, object, name, value)))
            return false;
    return true;
}

// ---- JSON

bool value_parse_json(value_reader *self, text_span text, json_object **value) {
    const int64_t tree_bytes = json_tree_bytes(text.text, text.bytes);
    osp_error fault = {0};
    *value = NULL;
    const bool parsed =
        tree_bytes <= self->room_bytes && json_parse_exactly(text.text, text.bytes, value, &fault);
    self->failed |= fault.status == OSP_ERROR_SYSTEM;
    return parsed && spend(self, tree_bytes);
}

// Frees `json`.
static bool parse_rewritten(value_reader *self, buffer *json, json_object **value) {
    const bool parsed = was_made(self, !json->failed) &&
                        value_parse_json(self, (text_span){buffer_text(json), json->size}, value);
    buffer_free(json);
    return parsed;
}

static bool parse_lax_json(value_reader *self, text_span text, json_object *arguments,
                           json_object **value) {
    buffer json = {0};
    dialect_from_lax_json(text, arguments, &json);
    return parse_rewritten(self, &json, value) ||
           (option_is(arguments, "allow_non_json", false) &&
            value_of_text(self, as_text(text, arguments), value));
}

// ---- Keys and values

// `choice` is a value_parser: {"name": ..., "args": ...}. Without one, the value is the text.
static bool parse_by(value_reader *self, text_span text, json_object *choice, json_object **value) {
    json_object *name = json_object_object_get(choice, "name");
    return choice ? value_parse(self, text, name ? span_of(name).text : "text",
                                json_object_object_get(choice, "args"), value)
                  : value_of_text(self, text, value);
}

// A key that comes again gathers its values in a list, which `lists` then holds too.
static bool put_merged(value_reader *self, json_object *object, const char *key, json_object *value,
                       json_object *lists) {
    json_object *earlier, *list = json_object_object_get(lists, key);
    if (!json_object_object_get_ex(object, key, &earlier))
        return value_put(self, object, key, value);
    const bool has_list = list || (was_made(self, (list = json_object_new_array())) &&
                                   value_put(self, lists, key, list) &&
                                   was_made(self, json_push(list, json_object_get(earlier))) &&
                                   value_put(self, object, key, json_object_get(list)));
    return was_made(self, json_push(has_list ? list : NULL, value));
}

static bool put_tag(value_reader *self, json_object *groups, json_object *arguments,
                    json_object *object, json_object *lists) {
    json_object *by = json_object_object_get(arguments, "value_parser_by");
    json_object *chosen =
        json_object_object_get(groups, span_of(json_object_object_get(by, "group")).text);
    json_object *choice =
        chosen ? json_object_object_get(json_object_object_get(by, "parsers"), span_of(chosen).text)
               : NULL;
    json_object *key = json_object_object_get(groups, "key"), *value;
    if (!key ||
        !parse_by(self, span_of(json_object_object_get(groups, "value")),
                  choice ? choice : json_object_object_get(arguments, "value_parser"), &value))
        return false;
    return option_is(arguments, "merge_duplicates", false)
               ? put_merged(self, object, span_of(key).text, value, lists)
               : value_put(self, object, span_of(key).text, value);
}

static bool put_tags(value_reader *self, text_span text, json_object *arguments,
                     json_object *object) {
    osp_error fault = {0};
    pcre2_code *tag =
        search_compile(span_of(json_object_object_get(arguments, "tag_pattern")).text, &fault);
    json_object *lists = json_object_new_object();
    bool valid = was_made(self, lists && fault.status != OSP_ERROR_SYSTEM) && tag;
    byte_range found = {0};
    for (bool more = true; valid && more;) {
        const size_t from = found.end;
        more =
            search(self->searcher, tag, text.text, text.bytes, from, false, &found) == MARK_FOUND;
        const text_span between = {text.text + from, (more ? found.begin : text.bytes) - from};
        valid = !option_is(arguments, "strict", false) || !span_strip(between).bytes;
        if (!valid || !more)
            break;
        json_object *groups = json_object_new_object();
        valid = found.end > from && value_put_groups(self, tag, text.text, groups) &&
                put_tag(self, groups, arguments, object, lists);
        json_object_put(groups);
    }
    json_object_put(lists);
    pcre2_code_free(tag);
    return valid;
}

// Cuts `rest` after the first `separator`, and returns what came before it.
static text_span take_until(text_span *rest, json_object *given, const char *fallback,
                            bool *found) {
    const text_span separator = text_bytes(given) ? span_of(given) : (text_span){fallback, 1};
    const char *at = bytes_find(rest->text, rest->bytes, separator.text, separator.bytes);
    const text_span before = {rest->text, at ? (size_t)(at - rest->text) : rest->bytes};
    const size_t taken = before.bytes + (at ? separator.bytes : 0);
    *rest = (text_span){rest->text + taken, rest->bytes - taken};
    *found = at;
    return before;
}

static bool put_lines(value_reader *self, text_span text, json_object *arguments,
                      json_object *object) {
    bool valid = true, found;
    while (valid && text.bytes) {
        text_span line =
            as_text(take_until(&text, json_object_object_get(arguments, "line_sep"), "\n", &found),
                    arguments);
        const text_span name =
            take_until(&line, json_object_object_get(arguments, "kv_sep"), ":", &found);
        json_object *key = NULL, *value;
        valid = !found || (value_of_text(self, as_text(name, arguments), &key) &&
                           parse_by(self, as_text(line, arguments),
                                    json_object_object_get(arguments, "value_parser"), &value) &&
                           value_put(self, object, span_of(key).text, value));
        json_object_put(key);
    }
    return valid;
}

static bool parse_kind(value_reader *self, text_span text, const char *parser,
                       json_object *arguments, json_object **value) {
    const text_span word = as_text(text, arguments);
    if (!strcmp(parser, "text"))
        return value_of_text(self, word, value);
    if (!strcmp(parser, "json"))
        return parse_lax_json(self, text, arguments, value);
    if (!strcmp(parser, "xml-inline") || !strcmp(parser, "kv-lines"))
        return was_made(self, (*value = json_object_new_object())) &&
               spend(self, JSON_OBJECT_BYTES) &&
               (*parser == 'x' ? put_tags : put_lines)(self, text, arguments, *value);
    if (!strcmp(parser, "python-call-list")) {
        buffer json = {0};
        dialect_from_python(text, option_is(arguments, "lines", false), &json);
        return parse_rewritten(self, &json, value);
    }
    if (!strcmp(parser, "bool"))
        return was_made(self, (*value = json_object_new_boolean(
                                   (word.bytes == 4 && !strncasecmp(word.text, "true", 4)) ||
                                   (word.bytes == 1 && *word.text == '1'))));
    return (!strcmp(parser, "int") || !strcmp(parser, "float")) &&
           value_parse_json(self, text, value) &&
           (json_is_integer(*value) ||
            (*parser == 'f' && json_object_is_type(*value, json_type_double)));
}

bool value_parse(value_reader *self, text_span text, const char *parser, json_object *arguments,
                 json_object **value) {
    *value = NULL;
    const bool valid =
        ++self->nesting <= NESTING_LIMIT && parse_kind(self, text, parser, arguments, value);
    self->nesting--;
    if (!valid) {
        json_object_put(*value);
        *value = NULL;
    }
    return valid;
}
