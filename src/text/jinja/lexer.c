#include "text/jinja/lexer.h"

#include "base/bytes.h"
#include "base/decimal.h"
#include "base/sizes.h"
#include "base/utf8.h"

#include <stdlib.h>

enum { NAME_LIMIT_BYTES = 256 }; // comparing two names counts as one step

static const char digits[] = "0123456789";
static const char name_characters[] =
    "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ_0123456789";

static const char *here(const lexer *self) {
    return self->source.text + self->at;
}

static void move_to(lexer *self, const char *end) {
    for (; here(self) < end; self->at++)
        self->run->line += *here(self) == '\n';
}

static bool skip(lexer *self, const char *text) {
    bool found = !strncmp(here(self), text, strlen(text));
    if (found)
        move_to(self, here(self) + strlen(text));
    return found;
}

static value stripped(lexer *self, value text, const char *method) {
    return call_string_method(self->run, text, literal(method), &(arguments){0});
}

static void skip_space(lexer *self) {
    move_to(self,
            stripped(self, substring(self->source, self->at, self->source.count), "lstrip").text);
}

static void emit(lexer *self, lexeme_kind kind, value token) {
    self->kind = kind;
    self->token = token;
}

// ---- Between tags

static const char *find_tag(const char *text) {
    while (*(text += strcspn(text, "{")) && (!text[1] || !strchr("{%#", text[1])))
        text++;
    return text;
}

// Leaves out the white space that the tag after the text takes.
static value trim_before_tag(lexer *self, value text) {
    const char *tag = text.text + text.count;
    if (!*tag || tag[2] == '+' || (tag[1] == '{' && tag[2] != '-'))
        return text;
    value kept = stripped(self, text, "rstrip");
    if (tag[2] == '-')
        return kept;
    const char *line_end = bytes_find_last(text.text + kept.count, '\n', text.count - kept.count);
    if (line_end)
        return substring(text, 0, (size_t)(line_end + 1 - text.text));
    bool starts_line = text.text == self->source.text || text.text[-1] == '\n';
    return starts_line && !kept.count ? kept : text;
}

static void read_text(lexer *self) {
    const char *tag = find_tag(here(self));
    emit(self, LEXEME_TEXT,
         trim_before_tag(self, string_value(here(self), (size_t)(tag - here(self)))));
    move_to(self, tag);
    self->place = AT_TAG;
}

static void trim_after_tag(lexer *self, char sign) {
    if (sign == '-')
        skip_space(self);
    else if (sign != '+')
        skip(self, "\n");
}

// Where a tag that holds only `name` ends, if one begins at `tag`.
static const char *bare_tag_end(const char *tag, const char *name) {
    static const char spaces[] = " \t\n\v\f";
    if (strncmp(tag, "{%", 2) != 0)
        return NULL;
    tag += 2 + (tag[2] == '-' || tag[2] == '+');
    tag += strspn(tag, spaces);
    if (strncmp(tag, name, strlen(name)) != 0)
        return NULL;
    tag += strlen(name);
    tag += strspn(tag, spaces);
    tag += *tag == '-' || *tag == '+';
    return strncmp(tag, "%}", 2) ? NULL : tag + 2;
}

// Unlike other tags, `raw` keeps the line break after it.
static void read_raw(lexer *self, const char *inside) {
    move_to(self, inside);
    if (inside[-3] == '-')
        skip_space(self);
    const char *tag = here(self), *end = NULL;
    while ((tag = strstr(tag, "{%")) && !(end = bare_tag_end(tag, "endraw")))
        tag++;
    if (!end)
        REJECT(self->run, "expected endraw");
    emit(self, LEXEME_TEXT,
         trim_before_tag(self, string_value(here(self), (size_t)(tag - here(self)))));
    move_to(self, end);
    trim_after_tag(self, end[-3]);
    self->place = IN_TEXT;
}

static void open_tag(lexer *self) {
    const char *tag = here(self);
    if (!*tag) {
        emit(self, LEXEME_END, literal(""));
        return;
    }
    const char *raw = bare_tag_end(tag, "raw");
    if (raw) {
        read_raw(self, raw);
        return;
    }
    move_to(self, tag + 2 + (tag[2] == '-' || tag[2] == '+'));
    if (tag[1] != '#') {
        self->place = tag[1] == '{' ? IN_PRINT : IN_STATEMENT;
        emit(self, LEXEME_SYMBOL, string_value(tag, 2));
        return;
    }
    const char *inside = here(self), *end = strstr(inside, "#}");
    if (!end)
        REJECT(self->run, "a comment is not closed");
    move_to(self, end + 2);
    trim_after_tag(self, (char)(end > inside ? end[-1] : ' '));
    read_text(self);
}

// ---- Within tags

static bool close_tag(lexer *self) {
    bool statement = self->place == IN_STATEMENT;
    const char *closer = statement ? "%}" : "}}", sign = *here(self);
    bool has_sign = sign == '-' || (sign == '+' && statement);
    if (self->open_braces || strncmp(here(self) + has_sign, closer, 2) != 0)
        return false;
    move_to(self, here(self) + has_sign + 2);
    if (statement || has_sign)
        trim_after_tag(self, sign);
    self->place = IN_TEXT;
    emit(self, LEXEME_SYMBOL, literal(closer));
    return true;
}

static void write_code(lexer *self, const char **at, size_t least, size_t most, int base) {
    char number[9] = {0};
    size_t count = (size_t)min64(
        (int64_t)most, (int64_t)strspn(*at, base == 8 ? "01234567" : "0123456789abcdefABCDEF"));
    long code = strtol(memcpy(number, *at, count), NULL, base);
    if (count < least || code > 0x10ffff || !utf8proc_codepoint_valid((int32_t)code))
        REJECT(self->run, "a string has a broken escape");
    uint8_t bytes[4];
    write_bytes(self->run, (char *)bytes, (size_t)utf8proc_encode_char((int32_t)code, bytes));
    *at += count;
}

// Returns where the escape that follows a backslash ends.
static const char *write_escape(lexer *self, const char *at) {
    static const char letters[] = "ntr\\'\"abfv", meanings[] = "\n\t\r\\'\"\a\b\f\v";
    const char *simple = strchr(letters, *at);
    size_t hex_digits = *at == 'x' ? 2 : *at == 'u' ? 4 : *at == 'U' ? 8 : 0;
    if (*at == 'N' || (unsigned char)*at >= 0x80)
        REFUSE(self->run, "a backslash before N or a non-ASCII character is not supported");
    at += simple || hex_digits || *at == '\n';
    if (simple)
        write_bytes(self->run, &meanings[simple - letters], 1);
    else if (hex_digits)
        write_code(self, &at, hex_digits, hex_digits, 16);
    else if (at[-1] == '\\' && *at >= '0' && *at <= '7')
        write_code(self, &at, 1, 3, 8);
    else if (at[-1] == '\\')
        write_literal(self->run, "\\");
    return at;
}

static void read_string(lexer *self) {
    const char *at = here(self), quote = *at++;
    while (*at != quote) {
        if (!*at || (*at == '\\' && !at[1]))
            REJECT(self->run, "a string is not closed");
        if (*at == '\\')
            at = write_escape(self, at + 1);
        else
            write_bytes(self->run, at++, 1);
    }
    move_to(self, at + 1);
    emit(self, LEXEME_CONSTANT, pop_string(self->run, 0));
}

static void read_number(lexer *self) {
    const char *start = here(self), *after = start + strspn(start, digits);
    bool fraction = *after == '.' && strspn(after + 1, digits),
         exponent = *after == 'e' || *after == 'E';
    char *end;
    value number = (fraction || exponent) && start[-1] != '.'
                       ? float_value(decimal_parse(start, &end))
                       : integer_value(strtoll(start, &end, 10));
    if (strspn(end, name_characters) || (is_whole(number) && number.integer == INT64_MAX))
        REFUSE(self->run, "only plain decimal numbers within 64 bits are supported");
    move_to(self, end);
    emit(self, LEXEME_CONSTANT, number);
}

static void read_symbol(lexer *self) {
    static const char *const pairs[] = {"==", "!=", "<=", ">=", "//", "**"};
    const char *start = here(self);
    size_t bytes = 1;
    for (int i = 0; i < COUNT_OF(pairs); i++)
        bytes += !strncmp(start, pairs[i], 2);
    if (bytes == 1 && !strchr("+-*/%~[](){}<>=.:|,", *start))
        REJECT(self->run, "a tag holds an unexpected character");
    self->open_braces += (*start == '{') - (*start == '}');
    move_to(self, start + bytes);
    emit(self, LEXEME_SYMBOL, string_value(start, bytes));
}

static void read_within_tag(lexer *self) {
    skip_space(self);
    const char *start = here(self);
    size_t name_bytes = strspn(start, name_characters);
    if (!*start)
        REJECT(self->run, "a tag is not closed");
    if (close_tag(self))
        return;
    if (*start == '"' || *start == '\'') {
        read_string(self);
    } else if (strchr(digits, *start)) {
        read_number(self);
    } else if (name_bytes > NAME_LIMIT_BYTES) {
        REFUSE(self->run, "a name is longer than %d bytes", NAME_LIMIT_BYTES);
    } else if (name_bytes) {
        move_to(self, start + name_bytes);
        emit(self, LEXEME_NAME, string_value(start, name_bytes));
    } else {
        read_symbol(self);
    }
}

void lexer_advance(lexer *self) {
    (self->place == IN_TEXT ? read_text : self->place == AT_TAG ? open_tag : read_within_tag)(self);
}

lexer lexer_begin(run *owner, const char *source, size_t bytes) {
    if (bytes > JINJA_SOURCE_LIMIT_BYTES)
        REFUSE(owner, "the template is longer than %s", size_format(JINJA_SOURCE_LIMIT_BYTES).text);
    if (memchr(source, 0, bytes) || utf8_valid_bytes(source, bytes) < bytes)
        REJECT(owner, "the template is not UTF-8 text");
    // Jinja unifies line ends, and drops one at the very end.
    char *copy = run_take(owner, bytes + 1, 1);
    size_t kept = 0;
    for (size_t i = 0; i < bytes; i++)
        if (source[i] != '\n' || !i || source[i - 1] != '\r')
            copy[kept++] = (char)(source[i] == '\r' ? '\n' : source[i]);
    if (kept && copy[kept - 1] == '\n')
        copy[--kept] = 0;
    owner->line = 1;
    lexer self = {.run = owner, .source = string_value(copy, kept)};
    lexer_advance(&self);
    return self;
}
