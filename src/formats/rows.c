#include "formats/rows.h"

#include "base/sizes.h"
#include "base/utf8.h"
#include "formats/csv.h"
#include "formats/dataset_reader.h"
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

// The reading of one source.
typedef struct {
    row_format *read; // NULL before the first, and between two
    const char *name;
    FILE *stream;
    int64_t line; // of the next byte
    int64_t count;
    json_stream json;
    json_walk array; // without a bracket if the rows are not in one
    csv_reader csv;
    buffer header; // the names of the columns, each followed by a NUL
    int64_t column_count;
    bool has_file;
    text_file file;
} open_source;

struct row_reader {
    osp_rows callback;
    text_reading reading;
    row_options options;
    row_sources list;
    int64_t opened, row_count;
    int64_t finished_bytes, total_bytes;
    int64_t whole_limit_bytes, limit_bytes; // the latter for a row
    int64_t unpacking_bytes, largest_bytes;
    bool ended;
    buffer text;
    child dataset_reader;
    unsigned columns_met; // a bit for each entry of the map
    column_list first_columns;
    open_source now;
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
    row->line = self->now.count + 1;
    if (!self->callback.next(self->callback.context, &json))
        return FAIL(error, OSP_ERROR_STOPPED, "the source of rows asked to stop");
    return !json || parse_row(self, row, json, strlen(json), error);
}

// The next line that is not blank, or its start if it is too long; empty at the end of the file.
static bool read_line(row_reader *self, input_row *row, osp_error *error) {
    size_t limit_bytes = text_limit_bytes(self);
    for (int c = 0; c != EOF;) {
        buffer_truncate(&self->text, 0);
        row->line = self->now.line++;
        while (c != EOF && self->text.size <= limit_bytes) {
            char part[4096];
            size_t bytes = 0;
            while (bytes < sizeof part && (c = getc_unlocked(self->now.stream)) != EOF && c != '\n')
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

static bool read_answer(row_reader *self, input_row *row, osp_error *error) {
    if (!read_line(self, row, error))
        return false;
    const char *line = buffer_text(&self->text);
    if (*line == '{' && !feof(self->now.stream))
        return parse_row(self, row, line, self->text.size, error);
    return dataset_reader_check_end(&self->dataset_reader, line, error);
}

// Moves to the next item of the array, or to the next of several indented objects.
static bool find_json_value(row_reader *self, bool *more, osp_error *error) {
    json_stream *json = &self->now.json;
    if (!self->now.array.bracket) {
        *more = json_stream_peek(json) != EOF;
        return true;
    }
    *more = json_stream_item(json, &self->now.array, error);
    if (!*more && !self->now.array.done)
        return FAIL(error, OSP_ERROR_INPUT, "invalid JSON: %s",
                    json_stream_peek(json) == ']' ? JSON_LAST_COMMA
                                                  : "expected ',' or ']' after a row");
    return *more || json_stream_peek(json) == EOF ||
           FAIL(error, OSP_ERROR_INPUT, "invalid JSON: text follows the array of rows");
}

static bool read_json_value(row_reader *self, input_row *row, osp_error *error) {
    json_stream *json = &self->now.json;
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
    buffer_truncate(text, held + fread(room, 1, PIECE_BYTES - held, self->now.stream));
    row->line = self->now.line;
    row->running = true;
    row->first = !self->now.count;
    row->last = text->size < PIECE_BYTES;
    size_t bytes = row->last ? text->size : piece_end(text->data, text->size);
    if (bytes && !add_text(self, row, "text", text->data, bytes, error))
        return false;
    for (size_t i = 0; i < bytes; i++)
        self->now.line += text->data[i] == '\n';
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
    csv_reader *csv = &self->now.csv;
    do {
        row->line = self->now.line;
        if (!csv_next(csv, text_limit_bytes(self), error))
            return false;
        if (csv->cells.size > text_limit_bytes(self))
            return charge_text(self, row, csv->cells.size, error);
        self->now.line += csv->line_count;
        const char *cell = csv->cells.data;
        for (int64_t i = 0; i < csv->cell_count; i++, cell = next_cell(cell))
            if (!is_blank(cell, strlen(cell)))
                return true;
    } while (csv->cell_count);
    return true;
}

static bool add_column(row_reader *self, const char *cell, bool *known, osp_error *error) {
    cell += strspn(cell, blanks);
    size_t bytes = strlen(cell), start = self->now.header.size;
    while (bytes && strchr(blanks, cell[bytes - 1]))
        bytes--;
    buffer_append(&self->now.header, cell, bytes);
    buffer_append(&self->now.header, "", 1);
    if (!buffer_check(&self->now.header, error))
        return false;
    const char *name = self->now.header.data + start;
    *known |= is_one_of(name, list_fields) || is_one_of(name, text_fields) ||
              columns_find(self->options.columns, name) >= 0;
    for (const char *other = self->now.header.data; bytes && other < name; other = next_cell(other))
        if (!strcasecmp(other, name))
            return FAIL(error, OSP_ERROR_INPUT, "the header names the column \"%s\" twice", name);
    return true;
}

static bool refuse_header(const row_reader *self, osp_error *error) {
    column_list found = {""};
    const char *name = self->now.header.data;
    for (int64_t i = 0; i < self->now.column_count; i++, name = next_cell(name))
        column_list_add(&found, name);
    error_set(error, OSP_ERROR_INPUT,
              "expected a JSON row, or a CSV header with a column named text, prompt, messages, "
              "conversations, instruction or input_ids, and no title above it (plain text is read "
              "from a file whose name ends in .txt)");
    return columns_explain(&found, error);
}

static bool read_header(row_reader *self, input_row *row, osp_error *error) {
    if (!read_record(self, row, error))
        return false;
    if (self->now.csv.cells.size > TEXT_FILE_HEAD_BYTES)
        return FAIL(error, OSP_ERROR_INPUT, "a CSV header may be at most 16 KiB long");
    self->now.column_count = self->now.csv.cell_count;
    bool known = !self->now.column_count;
    const char *cell = self->now.csv.cells.data;
    self->now.csv.spaced = true;
    for (int64_t i = 0; i < self->now.column_count; i++, cell = next_cell(cell)) {
        self->now.csv.spaced &= (*cell == ' ') == (i > 0);
        if (!add_column(self, cell, &known, error))
            return false;
    }
    if (utf8_valid_bytes(buffer_text(&self->now.header), self->now.header.size) <
        self->now.header.size)
        return FAIL(error, OSP_ERROR_INPUT, "the text is not UTF-8; save the file as UTF-8");
    return known || refuse_header(self, error);
}

static bool read_csv(row_reader *self, input_row *row, osp_error *error) {
    if ((!self->now.count && !read_header(self, row, error)) || !read_record(self, row, error))
        return false;
    const csv_reader *csv = &self->now.csv;
    const char *name = self->now.header.data, *cell = csv->cells.data;
    bool fits = true;
    for (int64_t i = 0; csv->cell_count && i < max64(csv->cell_count, self->now.column_count);
         i++) {
        bool has_name = i < self->now.column_count, has_cell = i < csv->cell_count;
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
                        csv->cell_count, self->now.column_count, csv->separator);
}

static void begin_csv(row_reader *self, const char *start) {
    self->now.read = read_csv;
    self->now.csv = (csv_reader){.stream = self->now.stream, .separator = csv_separator(start)};
    if (start == self->now.file.head && !strncmp(start, "sep=", 4) && start[4] &&
        start[5] == '\n') {
        char hint[6]; // for Excel's first line, "sep=;"
        self->now.csv.separator = start[4];
        self->now.line += fread(hint, sizeof hint, 1, self->now.stream) == 1;
    }
}

// ---- From source to source

static int64_t source_count(const row_reader *self) {
    return self->callback.next ? 1 : BUFFER_COUNT(&self->list.sources, row_source);
}

static void choose_format(row_reader *self, const char *path) {
    open_source *now = &self->now;
    const char *start = now->file.head + strspn(now->file.head, blanks);
    bool indented = *start == '{' && start[1 + strspn(start + 1, " \t")] == '\n';
    now->stream = now->file.stream;
    if (row_file_has_suffix(path, ".txt")) {
        now->read = self->reading == TEXT_AS_PROMPTS ? read_prompt : read_piece;
    } else if (*start == '[' || indented) {
        now->read = read_json_value;
        now->array.bracket = indented ? 0 : '[';
        now->json = json_stream_begin(now->stream, now->name);
    } else if (*start == '{' || !*start || row_file_has_suffix(path, ".jsonl") ||
               row_file_has_suffix(path, ".json")) {
        now->read = read_json_line;
    } else {
        begin_csv(self, start);
    }
}

// A file may ask for a larger window at any frame.
static void note_held_memory(row_reader *self) {
    self->unpacking_bytes = max64(self->unpacking_bytes, text_file_memory_bytes(&self->now.file));
    self->limit_bytes = self->whole_limit_bytes - rows_held_bytes(self);
}

static bool open_file(row_reader *self, const char *path, osp_error *error) {
    open_source *now = &self->now;
    const int64_t room_bytes =
        self->whole_limit_bytes - self->list.memory_bytes - self->largest_bytes;
    const bool opened = text_file_open(&now->file, path, room_bytes, error);
    now->has_file = true;
    now->name = now->file.name;
    note_held_memory(self);
    if (opened)
        choose_format(self, path);
    return opened;
}

static bool open_next_source(row_reader *self, osp_error *error) {
    open_source *now = &self->now;
    const int64_t index = self->opened++;
    now->line = 1;
    if (self->callback.next) {
        now->name = "rows";
        now->read = read_callback;
        return true;
    }
    row_source *source = &BUFFER_ITEMS(&self->list.sources, row_source)[index];
    if (source->place == ROWS_IN_FILE) {
        const bool opened = open_file(self, source->name, error);
        if (opened || !now->file.is_table)
            return opened;
        source->place = ROWS_IN_TABLE; // which its name did not say
        self->total_bytes = 0;
    }
    now->name = source->name;
    now->read = read_answer;
    if (!dataset_reader_ask(&self->dataset_reader, self->options.dataset_reader, source, error))
        return false;
    now->stream = self->dataset_reader.answers;
    return true;
}

static void close_source(row_reader *self) {
    open_source *now = &self->now;
    self->finished_bytes += now->file.read_bytes;
    if (now->has_file)
        text_file_close(&now->file);
    json_stream_end(&now->json);
    buffer_free(&now->header);
    buffer_free(&now->csv.cells);
    buffer_free(&self->text);
    memset(now, 0, sizeof *now);
}

static void release_if_large(buffer *text) {
    if (text->capacity > KEPT_TEXT_BYTES)
        buffer_free(text);
}

static bool read_from_source(row_reader *self, input_row *row, osp_error *error) {
    open_source *now = &self->now;
    *row = (input_row){.source = now->name, .number = self->row_count + 1};
    bool ok = now->read(self, row, error) &&
              (!row->fields || now->read != read_csv || parse_list_fields(self, row, error));
    if (!ok && error->status == OSP_ERROR_INPUT)
        text_file_seek_damage(&now->file);
    if (now->file.failure.status != OSP_OK) { // whatever the row made of it
        *error = now->file.failure;
        ok = false;
    }
    note_held_memory(self);
    release_if_large(&self->text);
    release_if_large(&now->json.text);
    release_if_large(&now->csv.cells);
    now->count++;
    if (ok)
        return true;
    json_object_put(row->fields);
    row->fields = NULL;
    const bool of_no_row = now->read == read_answer && !row->memory_bytes;
    return of_no_row ? FAIL_WITHIN(error, "%s", now->name) : row_blame(row, error);
}

// ---- Mapped columns

static void note_columns(row_reader *self, json_object *fields) {
    const column_map *map = self->options.columns;
    if (!map || !map->count)
        return;
    if (!self->row_count)
        self->first_columns = column_list_of(fields);
    json_object_iter field;
    json_object_object_foreachC(fields, field) {
        for (int i = 0; i < map->count; i++)
            self->columns_met |= (unsigned)!strcasecmp(field.key, map->entries[i].theirs) << i;
    }
}

// A mistyped name would otherwise let some other column be read in its place.
static bool check_columns_met(const row_reader *self, osp_error *error) {
    const column_map *map = self->options.columns;
    for (int i = 0; self->options.needs_columns && self->row_count && i < map->count; i++) {
        const column_entry *entry = &map->entries[i];
        if (*entry->theirs && !(self->columns_met >> i & 1) &&
            !(self->reading == TEXT_AS_PROMPTS && column_is_answer(entry->ours)))
            return FAIL(error, OSP_ERROR_INPUT,
                        "--column %s=%s: no row has the column \"%s\"; the first has %s",
                        entry->ours, entry->theirs, entry->theirs, self->first_columns.text);
    }
    return true;
}

// ---- The reader

// A mistake in the last path is found before the first is read.
static bool list_sources(row_reader *self, const osp_rows *rows, osp_error *error) {
    if (!row_sources_list(&self->list, rows, self->options.observer, error))
        return false;
    bool all_known = true;
    for (int64_t i = 0; i < source_count(self); i++) {
        const row_source *source = &BUFFER_ITEMS(&self->list.sources, row_source)[i];
        if (!dataset_reader_check(self->options.dataset_reader, source, error))
            return false;
        all_known &= source->bytes > 0;
        self->total_bytes = all_known ? self->total_bytes + source->bytes : 0;
    }
    return true;
}

row_reader *rows_open(const osp_rows *rows, text_reading reading, row_options options,
                      int64_t limit_bytes, osp_error *error) {
    if (!rows || rows_are_paths(rows) == (rows->next != NULL)) {
        error_set(error, OSP_ERROR_USAGE, "rows need either a path or a callback");
        return NULL;
    }
    row_reader *self = calloc(1, sizeof *self);
    if (!self) {
        (void)FAIL_MEMORY(error);
        return NULL;
    }
    self->callback = (osp_rows){.next = rows->next, .context = rows->context};
    self->reading = reading;
    self->options = options;
    self->whole_limit_bytes = limit_bytes;
    if (!rows->next && !list_sources(self, rows, error)) {
        rows_close(self);
        return NULL;
    }
    note_held_memory(self);
    return self;
}

void rows_close(row_reader *self) {
    if (!self)
        return;
    close_source(self);
    child_end(&self->dataset_reader);
    row_sources_free(&self->list);
    free(self);
}

static bool next_row(row_reader *self, input_row *row, osp_error *error) {
    while (self->now.read || self->opened < source_count(self)) {
        if ((!self->now.read && !open_next_source(self, error)) ||
            !read_from_source(self, row, error))
            return false;
        if (row->fields) {
            note_columns(self, row->fields);
            self->row_count++;
            return true;
        }
        close_source(self);
    }
    return check_columns_met(self, error);
}

bool rows_next(row_reader *self, input_row *row, osp_error *error) {
    *row = (input_row){0};
    const bool ok = self->ended || next_row(self, row, error);
    self->ended = !row->fields;
    return ok;
}

int64_t rows_largest_bytes(const row_reader *self) {
    return self->largest_bytes;
}

int64_t rows_held_bytes(const row_reader *self) {
    return self->list.memory_bytes + self->unpacking_bytes;
}

bool rows_have_several_sources(const row_reader *self) {
    return source_count(self) > 1;
}

void rows_position(const row_reader *self, int64_t *done_bytes, int64_t *total_bytes) {
    *done_bytes =
        self->finished_bytes + self->now.file.read_bytes + self->dataset_reader.answered_bytes;
    *total_bytes = self->total_bytes;
}

bool row_blame(const input_row *row, osp_error *error) {
    return FAIL_WITHIN(error, "%s:%" PRId64, row->source, row->line);
}
