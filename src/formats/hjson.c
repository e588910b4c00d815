#include "formats/hjson.h"

#include "base/decimal.h"
#include "base/utf8.h"

#include <string.h>

typedef struct {
    const char *start, *at;
    buffer path; // the keys that lead here, each followed by a dot
    buffer word;
    osp_error *error;
} parser;

static bool starts_with(const char *text, const char *prefix) {
    return !strncmp(text, prefix, strlen(prefix));
}

// Puts the line before the error's message.
static bool fail_here(const parser *self) {
    int line = 1;
    for (const char *at = self->start; at < self->at; at++)
        line += *at == '\n' || (*at == '\r' && at[1] != '\n');
    return FAIL_WITHIN(self->error, "line %d", line);
}

static bool expected(const parser *self, const char *wanted) {
    error_set(self->error, OSP_ERROR_INPUT, "expected %s%s", wanted,
              *self->at ? "" : ", but the text ends");
    return fail_here(self);
}

static bool at_comment(const char *at) {
    return *at == '#' || starts_with(at, "//") || starts_with(at, "/*");
}

static bool skip_blanks(parser *self) {
    while (at_comment(self->at += strspn(self->at, " \t\r\n"))) {
        if (!starts_with(self->at, "/*")) {
            self->at += strcspn(self->at, "\r\n");
            continue;
        }
        const char *end = strstr(self->at + 2, "*/");
        if (!end)
            return expected(self, "*/ to close this comment");
        self->at = end + 2;
    }
    return true;
}

// Respells the string with double quotes, and leaves its escapes to json-c.
static bool parse_quoted(parser *self, json_object **string) {
    const char *quote = starts_with(self->at, "'''") ? "'''" : *self->at == '"' ? "\"" : "'";
    bool raw = quote[1];
    buffer_truncate(&self->word, 0);
    buffer_append_text(&self->word, "\"");
    const char *at = self->at + strlen(quote);
    for (; !starts_with(at, quote); at++) {
        if (!*at || (!raw && (*at == '\n' || *at == '\r')))
            return expected(self, "a quote to close this string");
        bool escaped = !raw && *at == '\\' && at[1];
        at += escaped;
        if (escaped && *at != '\'')
            buffer_format(&self->word, "\\%c", *at);
        else if (*at == '"' || *at == '\\' || (unsigned char)*at < ' ')
            buffer_format(&self->word, "\\u%04x", (unsigned)*at);
        else
            buffer_append(&self->word, at, 1);
    }
    buffer_append_text(&self->word, "\"");
    if (!buffer_check(&self->word, self->error) ||
        !json_parse(self->word.data, self->word.size, string, self->error))
        return fail_here(self);
    self->at = at + strlen(quote);
    return true;
}

static bool interpret_word(const char *word, json_object **value, osp_error *error) {
    char *end;
    double number = decimal_parse(word, &end);
    if (!strcmp(word, "null") || !strcmp(word, "None"))
        return true;
    if (!strcmp(word, "true") || !strcmp(word, "True"))
        *value = json_object_new_boolean(true);
    else if (!strcmp(word, "false") || !strcmp(word, "False"))
        *value = json_object_new_boolean(false);
    else
        *value = *end ? json_object_new_string(word) : json_object_new_double_s(number, word);
    return *value || FAIL_MEMORY(error);
}

static bool parse_unquoted(parser *self, json_object **value) {
    const char *end = self->at;
    // A comment may touch a number or a literal, but "//" in the middle of a path is no comment.
    bool path = *end == '/';
    while (!strchr(",]}\r\n", *end) && !(at_comment(end) && (!path || strchr(" \t", end[-1]))))
        end++;
    while (end > self->at && strchr(" \t", end[-1]))
        end--;
    if (end == self->at)
        return expected(self, "a value");
    buffer_truncate(&self->word, 0);
    buffer_append(&self->word, self->at, (size_t)(end - self->at));
    self->at = end;
    return buffer_check(&self->word, self->error) &&
           interpret_word(self->word.data, value, self->error);
}

// Appends the key to the path, and consumes the colon.
static bool parse_key(parser *self) {
    if (*self->at == '"' || *self->at == '\'') {
        json_object *key = NULL;
        if (!parse_quoted(self, &key))
            return false;
        buffer_append_text(&self->path, json_object_get_string(key));
        json_object_put(key);
    } else {
        size_t bytes = strcspn(self->at, ":,{}[] \t\r\n");
        if (!bytes || (unsigned char)*self->at > 127) // such as a word processor's curly quote
            return expected(self, "a key, bare or in straight quotes");
        buffer_append(&self->path, self->at, bytes);
        self->at += bytes;
    }
    if (!buffer_check(&self->path, self->error) || !skip_blanks(self))
        return false;
    if (*self->at != ':') {
        error_set(self->error, OSP_ERROR_INPUT, "expected ':' after the key %.200s",
                  buffer_text(&self->path));
        return fail_here(self);
    }
    self->at++;
    return true;
}

// Takes over `value`.
static bool add_member(parser *self, json_object *object, size_t key_start, json_object *value) {
    const char *key = buffer_text(&self->path) + key_start;
    json_object *earlier;
    bool is_comment = *key == '_' || at_comment(key) || !strcmp(key, "comment");
    if (!is_comment && !json_object_object_get_ex(object, key, &earlier))
        return json_put(object, key, value) || FAIL_MEMORY(self->error);
    bool harmless = is_comment || json_object_equal(earlier, value);
    json_object_put(value);
    if (harmless)
        return true;
    error_set(self->error, OSP_ERROR_INPUT, "%s is given twice, with different values",
              buffer_text(&self->path));
    return fail_here(self);
}

static bool parse_value(parser *self, int depth, json_object **value);

static bool parse_member(parser *self, int depth, json_object *object) {
    size_t key_start = self->path.size;
    if (!parse_key(self))
        return false;
    size_t key_end = self->path.size;
    buffer_append_text(&self->path, ".");
    json_object *value;
    if (!parse_value(self, depth, &value))
        return false;
    buffer_truncate(&self->path, key_end);
    bool ok = add_member(self, object, key_start, value);
    buffer_truncate(&self->path, key_start);
    return ok;
}

static bool parse_element(parser *self, int depth, json_object *array) {
    json_object *value;
    return parse_value(self, depth, &value) &&
           (json_push(array, value) || FAIL_MEMORY(self->error));
}

static bool parse_items(parser *self, int depth, char closing, json_object *container) {
    while (skip_blanks(self)) {
        if (*self->at == closing) {
            self->at += closing != 0;
            return true;
        }
        if (!*self->at)
            return expected(self, closing == ']' ? "']'" : "'}'");
        if (!(closing == ']' ? parse_element : parse_member)(self, depth, container) ||
            !skip_blanks(self))
            return false;
        self->at += *self->at == ',';
    }
    return false;
}

// A `closing` of 0 is the end of the text.
static bool parse_container(parser *self, int depth, char closing, json_object **value) {
    if (depth == JSON_DEPTH_LIMIT)
        return expected(self, "less deeply nested brackets");
    *value = closing == ']' ? json_object_new_array() : json_object_new_object();
    if (!*value)
        return FAIL_MEMORY(self->error);
    if (parse_items(self, depth + 1, closing, *value))
        return true;
    json_object_put(*value);
    *value = NULL;
    return false;
}

static bool parse_value(parser *self, int depth, json_object **value) {
    *value = NULL;
    if (!skip_blanks(self))
        return false;
    if (*self->at == '{' || *self->at == '[')
        return parse_container(self, depth, *self->at++ == '{' ? '}' : ']', value);
    if (*self->at == '"' || *self->at == '\'')
        return parse_quoted(self, value);
    return parse_unquoted(self, value);
}

static bool parse_root(parser *self, json_object **object) {
    if (!skip_blanks(self))
        return false;
    if (!*self->at || *self->at == '[')
        return expected(self, "an object");
    bool braced = *self->at == '{';
    self->at += braced;
    return parse_container(self, 0, braced ? '}' : 0, object) && skip_blanks(self) &&
           (!*self->at || expected(self, "nothing after the closing brace"));
}

bool hjson_parse(const char *text, json_object **object, osp_error *error) {
    parser self = {.start = text, .at = text + utf8_mark_bytes(text, strlen(text)), .error = error};
    *object = NULL;
    bool ok = parse_root(&self, object);
    buffer_free(&self.path);
    buffer_free(&self.word);
    if (!ok) {
        json_object_put(*object);
        *object = NULL;
    }
    return ok;
}
