// This follows completion_format byte by byte, as a JSON parser could not in a fixed space.
#include "generate/earlier_rows.h"

#include "base/random.h"
#include "generate/batch_lines.h"

#include <string.h>

#define TOKENS_KEY "token_ids\":["

typedef struct {
    line_file *file;
    int next;      // the byte that has not been taken, or EOF
    uint64_t hash; // of those taken
} cursor;

static void advance(cursor *self) {
    self->hash = random_derive(self->hash, (uint64_t)self->next);
    self->next = line_file_get(self->file);
}

static bool take_bytes(cursor *self, const char *text, size_t bytes) {
    for (size_t i = 0; i < bytes; i++, advance(self))
        if (self->next != (unsigned char)text[i])
            return false;
    return true;
}

static bool take(cursor *self, const char *text) {
    return take_bytes(self, text, strlen(text));
}

static bool take_string(cursor *self) {
    if (!take(self, "\""))
        return false;
    for (bool escaped = false; self->next >= ' ' && (escaped || self->next != '"'); advance(self))
        escaped = !escaped && self->next == '\\';
    return take(self, "\"");
}

static bool take_numbers(cursor *self) {
    while (self->next > 0 && strchr("0123456789,.+-enul", self->next))
        advance(self);
    return take(self, "]");
}

// An array or an object.
static bool take_nested(cursor *self) {
    int64_t depth = 0;
    do {
        depth +=
            (self->next == '[' || self->next == '{') - (self->next == ']' || self->next == '}');
        if (self->next == '"' ? !take_string(self)
                              : self->next < ' ' || !take_bytes(self, &(char){(char)self->next}, 1))
            return false;
    } while (depth > 0);
    return true;
}

// A field that only some rows have. It is told from the one that follows by its first letter.
static bool take_optional(cursor *self, const char *key) {
    return take(self, ",\"") && (self->next != *key || (take(self, key) && take(self, "\":") &&
                                                        take_nested(self) && take(self, ",\"")));
}

// Up to the newline. The hash starts anew at the tokens.
static bool take_results(cursor *self, bool *ran) {
    if (!take_string(self) || !take_optional(self, "generated_message") || !take(self, TOKENS_KEY))
        return false;
    self->hash = 0;
    if (!take_numbers(self) || !take(self, ",\"logprobs\":[") || !take_numbers(self) ||
        !take_optional(self, "top_logprobs") || !take(self, "finish_reason\":") ||
        !take_string(self))
        return false;
    *ran = self->next != ',';
    return (*ran || (take(self, ",\"error\":") && take_string(self))) && take(self, "}") &&
           self->next == '\n';
}

// The same for the output of a batch file. Of its body, what follows the model's name is hashed.
static bool take_response(cursor *self, bool *ran) {
    if (!take_string(self) || !take(self, ",\"response\":{\"status_code\":"))
        return false;
    *ran = self->next == '2';
    while (self->next >= ' ' && self->next != '{')
        advance(self);
    while (*ran && self->next >= ' ' && !take(self, BATCH_RESULTS_KEY))
        if (self->next != *BATCH_RESULTS_KEY)
            advance(self);
    self->hash = 0;
    return take_nested(self) &&
           (!*ran || (take(self, ",\"usage\":") && take_nested(self) && take(self, "}"))) &&
           take(self, BATCH_LINE_END) && self->next == '\n';
}

// What a line is that went wrong at the cursor. `is_own`: it began as its prompt's row does.
static rest_kind judge_rest(cursor *self, bool is_own) {
    if (self->next == EOF)
        return REST_TORN;
    if (!self->next)
        return is_own ? REST_TORN : REST_RAGGED;
    while (self->next != '\n' && self->next != EOF)
        advance(self);
    if (self->next == EOF)
        return is_own ? REST_TORN : REST_RAGGED;
    advance(self);
    return is_own && self->next == EOF ? REST_TORN : REST_FOREIGN;
}

static void read_row(earlier_rows *self, cursor *at, const buffer *fields) {
    bool ran, is_own = self->is_batch_file
                           ? take(at, batch_line_opening(fields).text)
                           : take_bytes(at, fields->data, fields->size - strlen("}")) &&
                                 take(at, ",\"generated_text\":");
    if (!is_own || !(self->is_batch_file ? take_response : take_results)(at, &ran)) {
        self->rest = judge_rest(at, is_own);
        return;
    }
    if (ran) {
        self->last_run = self->count;
        self->last_run_hash = at->hash;
    }
    self->count++;
    self->bytes = at->file->read_bytes;
    advance(at);
}

bool earlier_rows_read(earlier_rows *self, line_file *file, prompts *all,
                       const osp_observer *observer, osp_error *error) {
    *self = (earlier_rows){.last_run = -1, .is_batch_file = all->is_batch_file};
    cursor at = {file, .next = line_file_get(file)};
    buffer fields = {0};
    bool going = true;
    while (going && at.next != EOF && !self->rest) {
        if (self->count == all->count)
            self->rest = REST_FOREIGN;
        else if ((going = may_continue(observer, error) &&
                          prompts_read_fields(all, self->count, &fields, error)))
            read_row(self, &at, &fields);
    }
    buffer_free(&fields);
    if (self->last_run < 0)
        self->last_run = self->count;
    return going && line_file_end_reading(file, error);
}

bool earlier_rows_agree(const earlier_rows *self, const char *row) {
    const char *results = row; // the row's own fields may hold the key too
    const char *key = self->is_batch_file ? BATCH_RESULTS_KEY : TOKENS_KEY;
    for (const char *found = row; (found = strstr(found, key)); found++)
        results = found + strlen(key);
    uint64_t hash = 0;
    for (; *results; results++)
        hash = random_derive(hash, (unsigned char)*results);
    return hash == self->last_run_hash;
}
