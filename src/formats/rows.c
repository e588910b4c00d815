#include "formats/rows.h"

#include "base/sizes.h"
#include "base/utf8.h"
#include "formats/csv.h"
#include "io/text_file.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

enum {
    COST_OF_BYTE = 6, // bytes of memory: our copy, the parser's, and the tree's
    PIECE_BYTES = 16 * 1024,
    KEPT_TEXT_BYTES = 48 * 1024, // a larger buffer is freed once its row is parsed
};

static const char blanks[] = " \t\n";
// CSV has no lists, so these columns hold them as JSON.
static const char *const list_fields[] = {
    "messages", "conversations", "input_ids", "attention_mask", "labels", "tools", NULL};
static const char *const text_fields[] = {"text", "prompt", "instruction", "chosen", NULL};

// Leaves row->fields NULL at the end.
typedef bool row_format(row_reader *self, input_row *row, osp_error *error);

struct row_reader {
    osp_rows rows;
    row_format *read;
    int64_t limit_bytes, largest_bytes;
    int64_t line; // of the next byte
    int64_t count;
    bool ended;
    buffer text;
    json_stream json;
    json_walk array; // without a bracket if the rows are not in one
    csv_reader csv;
    buffer header; // the names of the columns, each followed by a NUL
    int64_t column_count;
    text_file file;
};

static bool is_one_of(const char *name, const char *const *names) {
    while (*names && strcasecmp(name, *names) != 0)
        names++;
    return *names;
}

static bool is_blank(const char *text, size_t bytes) {
    return strspn(text, blanks) >= bytes;
}

// ---- A row's memory

static size_t text_limit_bytes(const row_reader *self) {
    return (size_t)min64(max64(self->limit_bytes, 0) / COST_OF_BYTE, GIB);
}

static bool charge(row_reader *self, input_row *row, int64_t bytes, osp_error *error) {
    row->memory_bytes += bytes;
    self->largest_bytes = max64(self->largest_bytes, row->memory_bytes);
    return row->memory_bytes <= self->limit_bytes ||
           FAIL(error, OSP_ERROR_BUDGET,
                "reading this row takes at least %s, and the budget leaves %s for a row; split it, "
                "or raise --memory",
                size_format(row->memory_bytes).text, size_format(max64(self->limit_bytes, 0)).text);
}

static bool charge_text(row_reader *self, input_row *row, size_t bytes, osp_error *error) {
    return charge(self, row, COST_OF_BYTE * (int64_t)bytes, error) &&
           ((int64_t)bytes <= GIB || FAIL(error, OSP_ERROR_INPUT, "the row is longer than 1 GiB"));
}

static bool parse(row_reader *self, input_row *row, const char *text, size_t bytes,
                  json_object **value, osp_error *error) {
    return charge_text(self, row, bytes, error) &&
           charge(self, row, json_tree_bytes(text, bytes), error) &&
           json_parse_exactly(text, bytes, value, error);
}

static bool add_text(row_reader *self, input_row *row, const char *key, const char *text,
                     size_t bytes, osp_error *error) {
    int64_t cost = JSON_ITEM_BYTES + JSON_KEY_BYTES + (int64_t)strlen(key) +
                   (row->fields ? 0 : JSON_OBJECT_BYTES);
    if (!charge(self, row, cost, error) || !charge_text(self, row, bytes, error))
        return false;
    size_t valid_bytes = utf8_valid_bytes(text, bytes);
    if (valid_bytes < bytes) {
        for (size_t i = 0; i < valid_bytes; i++)
            row->line += text[i] == '\n';
        return FAIL(error, OSP_ERROR_INPUT, "the text is not UTF-8; save the file as UTF-8");
    }
    if (!row->fields)
        row->fields = json_object_new_object();
    return json_put_text(row->fields, key, text, bytes) || FAIL_MEMORY(error);
}

// ---- JSON

static bool parse_row(row_reader *self, input_row *row, const char *text, size_t bytes,
                      osp_error *error) {
    return parse(self, row, text, bytes, &row->fields, error) &&
           (json_object_is_type(row->fields, json_type_object) ||
            FAIL(error, OSP_ERROR_INPUT,
                 "a row must be a JSON object, such as {\"text\": \"...\"}"));
}

static bool parse_list_fields(row_reader *self, input_row *row, osp_error *error) {
    json_object_iter field;
    json_object_object_foreachC(row->fields, field) {
        if (!json_object_is_type(field.val, json_type_string) || !is_one_of(field.key, list_fields))
            continue;
        const char *text = json_object_get_string(field.val);
        size_t bytes = (size_t)json_object_get_string_len(field.val);
        json_object *list = NULL;
        if (text[strspn(text, blanks)] != '[')
            continue;
        if (parse(self, row, text, bytes, &list, error))
            (void)json_object_object_add(row->fields, field.key, list); // replacing cannot fail
        else if (error->status != OSP_ERROR_INPUT)
            return false;
        // Text that is not JSON stays text: only the encoder knows whether the field is used.
    }
    return true;
}

static bool read_callback(row_reader *self, input_row *row, osp_error *error) {
    const char *json = NULL;
    row->line = self->count + 1;
    if (!self->rows.next(self->rows.context, &json))
        return FAIL(error, OSP_ERROR_STOPPED, "the source of rows asked to stop");
    return !json || parse_row(self, row, json, strlen(json), error);
}

// The next line that is not blank, or its start if it is too long; empty at the end of the file.
static bool read_line(row_reader *self, input_row *row, osp_error *error) {
    size_t limit_bytes = text_limit_bytes(self);
    for (int c = 0; c != EOF;) {
        buffer_truncate(&self->text, 0);
        row->line = self->line++;
        while (c != EOF && self->text.size <= limit_bytes) {
            char part[4096];
            size_t bytes = 0;
            while (bytes < sizeof part && (c = getc_unlocked(self->file.stream)) != EOF &&
                   c != '\n')
                part[bytes++] = (char)c;
            buffer_append(&self->text, part, bytes);
            if (!buffer_check(&self->text, error))
                return false;
            if (c == '\n')
                break;
        }
        if (self->text.size > limit_bytes || !is_blank(buffer_text(&self->text), self->text.size))
            return true;
    }
    buffer_truncate(&self->text, 0);
    return true;
}

static bool read_json_line(row_reader *self, input_row *row, osp_error *error) {
    return read_line(self, row, error) &&
           (!self->text.size || parse_row(self, row, self->text.data, self->text.size, error));
}

// Moves to the next item of the array, or to the next of several indented objects.
static bool find_json_value(row_reader *self, bool *more, osp_error *error) {
    json_stream *json = &self->json;
    if (!self->array.bracket) {
        *more = json_stream_peek(json) != EOF;
        return true;
    }
    *more = json_stream_item(json, &self->array, error);
    if (!*more && !self->array.done)
        return FAIL(error, OSP_ERROR_INPUT, "invalid JSON: %s",
                    json_stream_peek(json) == ']' ? JSON_LAST_COMMA
                                                  : "expected ',' or ']' after a row");
    return *more || json_stream_peek(json) == EOF ||
           FAIL(error, OSP_ERROR_INPUT, "invalid JSON: text follows the array of rows");
}

static bool read_json_value(row_reader *self, input_row *row, osp_error *error) {
    json_stream *json = &self->json;
    bool more = false, found = find_json_value(self, &more, error);
    (void)json_stream_peek(json);
    row->line = json->line;
    if (!found || !more)
        return found;
    // A value that is broken or too long fails again below, with a message in our own form.
    (void)json_stream_value(json, (int64_t)text_limit_bytes(self), NULL, error);
    return buffer_check(&json->text, error) &&
           parse_row(self, row, buffer_text(&json->text), json->text.size, error);
}

// ---- Plain text

static bool read_prompt(row_reader *self, input_row *row, osp_error *error) {
    return read_line(self, row, error) &&
           (!self->text.size ||
            add_text(self, row, "prompt", self->text.data, self->text.size, error));
}

static bool is_in_word(char c) {
    return (unsigned char)c > ' ';
}

// Ends a piece where a tokenizer would split anyway: before a lone space, else after a lone line
// break. Text with neither is cut between two characters.
static size_t piece_end(const char *text, size_t bytes) {
    for (const char *gap = " \n"; *gap; gap++)
        for (size_t at = bytes - 2; at > bytes / 2; at--)
            if (text[at] == *gap && is_in_word(text[at - 1]) && is_in_word(text[at + 1]))
                return at + (*gap == '\n');
    size_t end = bytes - 1;
    while (end > bytes - 4 && utf8_is_continuation(text[end]))
        end--;
    return end;
}

static bool read_piece(row_reader *self, input_row *row, osp_error *error) {
    buffer *text = &self->text;
    size_t held = text->size;
    char *room = buffer_extend(text, PIECE_BYTES - held);
    if (!room)
        return FAIL_MEMORY(error);
    buffer_truncate(text, held + fread(room, 1, PIECE_BYTES - held, self->file.stream));
    row->line = self->line;
    row->running = true;
    row->first = !self->count;
    row->last = text->size < PIECE_BYTES;
    size_t bytes = row->last ? text->size : piece_end(text->data, text->size);
    if (bytes && !add_text(self, row, "text", text->data, bytes, error))
        return false;
    for (size_t i = 0; i < bytes; i++)
        self->line += text->data[i] == '\n';
    memmove(text->data, text->data + bytes, text->size - bytes);
    buffer_truncate(text, text->size - bytes);
    return true;
}

// ---- CSV

static const char *next_cell(const char *cell) {
    return cell + strlen(cell) + 1;
}

// Reads the next record with something in it, if there is one.
static bool read_record(row_reader *self, input_row *row, osp_error *error) {
    csv_reader *csv = &self->csv;
    do {
        row->line = self->line;
        if (!csv_next(csv, text_limit_bytes(self), error))
            return false;
        if (csv->cells.size > text_limit_bytes(self))
            return charge_text(self, row, csv->cells.size, error);
        self->line += csv->line_count;
        const char *cell = csv->cells.data;
        for (int64_t i = 0; i < csv->cell_count; i++, cell = next_cell(cell))
            if (!is_blank(cell, strlen(cell)))
                return true;
    } while (csv->cell_count);
    return true;
}

static bool add_column(row_reader *self, const char *cell, bool *known, osp_error *error) {
    cell += strspn(cell, blanks);
    size_t bytes = strlen(cell), start = self->header.size;
    while (bytes && strchr(blanks, cell[bytes - 1]))
        bytes--;
    buffer_append(&self->header, cell, bytes);
    buffer_append(&self->header, "", 1);
    if (!buffer_check(&self->header, error))
        return false;
    const char *name = self->header.data + start;
    *known |= is_one_of(name, list_fields) || is_one_of(name, text_fields);
    for (const char *other = self->header.data; bytes && other < name; other = next_cell(other))
        if (!strcasecmp(other, name))
            return FAIL(error, OSP_ERROR_INPUT, "the header names the column \"%s\" twice", name);
    return true;
}

static bool read_header(row_reader *self, input_row *row, osp_error *error) {
    if (!read_record(self, row, error))
        return false;
    if (self->csv.cells.size > TEXT_FILE_HEAD_BYTES)
        return FAIL(error, OSP_ERROR_INPUT, "a CSV header may be at most 16 KiB long");
    self->column_count = self->csv.cell_count;
    bool known = !self->column_count;
    const char *cell = self->csv.cells.data;
    self->csv.spaced = true;
    for (int64_t i = 0; i < self->column_count; i++, cell = next_cell(cell)) {
        self->csv.spaced &= (*cell == ' ') == (i > 0);
        if (!add_column(self, cell, &known, error))
            return false;
    }
    if (utf8_valid_bytes(buffer_text(&self->header), self->header.size) < self->header.size)
        return FAIL(error, OSP_ERROR_INPUT, "the text is not UTF-8; save the file as UTF-8");
    return known || FAIL(error, OSP_ERROR_INPUT,
                         "expected a JSON row, or a CSV header with a column named text, prompt, "
                         "messages, conversations, instruction or input_ids, and no title above "
                         "it; plain text is read from a file whose name ends in .txt");
}

static bool read_csv(row_reader *self, input_row *row, osp_error *error) {
    if ((!self->count && !read_header(self, row, error)) || !read_record(self, row, error))
        return false;
    const csv_reader *csv = &self->csv;
    const char *name = self->header.data, *cell = csv->cells.data;
    bool fits = true;
    for (int64_t i = 0; csv->cell_count && i < max64(csv->cell_count, self->column_count); i++) {
        bool has_name = i < self->column_count, has_cell = i < csv->cell_count;
        bool named = has_name && *name;
        if (named && has_cell && !add_text(self, row, name, cell, strlen(cell), error))
            return false;
        // Spreadsheets pad lines with empty cells, and pandas gives its index no name.
        fits &= has_name ? has_cell || !named : !*cell;
        name = has_name ? next_cell(name) : name;
        cell = has_cell ? next_cell(cell) : cell;
    }
    return fits || FAIL(error, OSP_ERROR_INPUT,
                        "the row has %" PRId64 " cells and the header has %" PRId64
                        "; a cell that holds '%c' or a line break needs quotes",
                        csv->cell_count, self->column_count, csv->separator);
}

static void begin_csv(row_reader *self, const char *start) {
    self->read = read_csv;
    self->csv = (csv_reader){.stream = self->file.stream, .separator = csv_separator(start)};
    if (start == self->file.head && !strncmp(start, "sep=", 4) && start[4] && start[5] == '\n') {
        char hint[6]; // for Excel's first line, "sep=;"
        self->csv.separator = start[4];
        self->line += fread(hint, sizeof hint, 1, self->file.stream) == 1;
    }
}

// ---- The reader

static bool has_suffix(const char *path, const char *suffix) {
    const char *dot = strrchr(path, '.');
    return dot && !strcasecmp(dot, suffix);
}

static void choose_format(row_reader *self, text_reading reading) {
    const char *path = self->rows.path, *start = self->file.head + strspn(self->file.head, blanks);
    bool indented = *start == '{' && start[1 + strspn(start + 1, " \t")] == '\n';
    if (has_suffix(path, ".txt")) {
        self->read = reading == TEXT_AS_PROMPTS ? read_prompt : read_piece;
    } else if (*start == '[' || indented) {
        self->read = read_json_value;
        self->array.bracket = indented ? 0 : '[';
        self->json = json_stream_begin(self->file.stream, self->file.name);
    } else if (*start == '{' || !*start || has_suffix(path, ".jsonl") ||
               has_suffix(path, ".json")) {
        self->read = read_json_line;
    } else {
        begin_csv(self, start);
    }
}

row_reader *rows_open(const osp_rows *rows, text_reading reading, int64_t row_limit_bytes,
                      osp_error *error) {
    if (!rows || !rows->path == !rows->next) {
        error_set(error, OSP_ERROR_USAGE, "rows need either a path or a callback");
        return NULL;
    }
    row_reader *self = calloc(1, sizeof *self);
    if (!self) {
        (void)FAIL_MEMORY(error);
        return NULL;
    }
    self->rows = *rows;
    self->limit_bytes = row_limit_bytes;
    self->line = 1;
    self->read = read_callback;
    if (!rows->path)
        return self;
    if (!text_file_open(&self->file, rows->path, error)) {
        rows_close(self);
        return NULL;
    }
    choose_format(self, reading);
    return self;
}

void rows_close(row_reader *self) {
    if (!self)
        return;
    if (self->rows.path)
        text_file_close(&self->file);
    json_stream_end(&self->json);
    buffer_free(&self->text);
    buffer_free(&self->header);
    buffer_free(&self->csv.cells);
    free(self);
}

static void release_if_large(buffer *text) {
    if (text->capacity > KEPT_TEXT_BYTES)
        buffer_free(text);
}

bool rows_next(row_reader *self, input_row *row, osp_error *error) {
    *row = (input_row){.source = self->rows.path ? self->file.name : "rows"};
    if (self->ended)
        return true;
    bool ok = self->read(self, row, error) &&
              (!row->fields || self->read != read_csv || parse_list_fields(self, row, error));
    if (self->file.stream && ferror(self->file.stream))
        ok = FAIL_SYSTEM(error, "cannot read the file");
    release_if_large(&self->text);
    release_if_large(&self->json.text);
    release_if_large(&self->csv.cells);
    self->count++;
    self->ended = !ok || !row->fields;
    if (ok)
        return true;
    json_object_put(row->fields);
    row->fields = NULL;
    return row_blame(row, error);
}

int64_t rows_largest_bytes(const row_reader *self) {
    return self->largest_bytes;
}

void rows_position(const row_reader *self, int64_t *done_bytes, int64_t *total_bytes) {
    *done_bytes = self->file.read_bytes;
    *total_bytes = self->file.total_bytes;
}

bool row_blame(const input_row *row, osp_error *error) {
    return FAIL_WITHIN(error, "%s:%" PRId64, row->source, row->line);
}
