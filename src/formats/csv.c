#include "formats/csv.h"

#include <string.h>

char csv_separator(const char *header) {
    static const char separators[] = ",;\t|";
    int counts[sizeof separators] = {0}, best = 0;
    for (bool quoted = false; *header && (quoted || *header != '\n'); header++) {
        const char *found = strchr(separators, *header);
        quoted ^= *header == '"';
        if (found && !quoted && ++counts[found - separators] > counts[best])
            best = (int)(found - separators);
    }
    return separators[best];
}

static bool keep(csv_reader *self, int c, osp_error *error) {
    buffer_append_byte(&self->cells, (char)c);
    return c ? buffer_check(&self->cells, error)
             : FAIL(error, OSP_ERROR_INPUT, "a cell holds a NUL byte; save the file as UTF-8 text");
}

static bool ends_cell(const csv_reader *self, int c) {
    return c == self->separator || c == '\n' || c == EOF;
}

// This and the reader of unquoted cells leave in *c the character after the cell.
static bool read_quoted(csv_reader *self, int *c, size_t limit_bytes, osp_error *error) {
    while (self->cells.size <= limit_bytes) {
        *c = getc_unlocked(self->stream);
        if (*c == EOF)
            return FAIL(error, OSP_ERROR_INPUT, "a quoted cell is never closed");
        if (*c == '"' && (*c = getc_unlocked(self->stream)) != '"') {
            while (*c == ' ')
                *c = getc_unlocked(self->stream);
            return ends_cell(self, *c) ||
                   FAIL(error, OSP_ERROR_INPUT,
                        "text follows a closing quote; write a quote inside a cell as \"\"");
        }
        self->line_count += *c == '\n';
        if (!keep(self, *c, error))
            return false;
    }
    return true;
}

static bool read_cell(csv_reader *self, int *c, size_t limit_bytes, osp_error *error) {
    size_t start = self->cells.size;
    for (bool blank = true; !ends_cell(self, *c) && self->cells.size <= limit_bytes;
         *c = getc_unlocked(self->stream)) {
        if (*c == '"' && blank) {
            buffer_truncate(&self->cells, start);
            return read_quoted(self, c, limit_bytes, error);
        }
        blank &= *c == ' ';
        if (!keep(self, *c, error))
            return false;
    }
    return true;
}

bool csv_next(csv_reader *self, size_t limit_bytes, osp_error *error) {
    buffer_truncate(&self->cells, 0);
    self->cell_count = self->line_count = 0;
    int c = getc_unlocked(self->stream);
    if (c == EOF)
        return true;
    for (self->line_count = 1;; c = getc_unlocked(self->stream)) {
        if (c == ' ' && self->spaced && self->cell_count)
            c = getc_unlocked(self->stream);
        if (!read_cell(self, &c, limit_bytes, error))
            return false;
        buffer_append(&self->cells, "", 1);
        self->cell_count++;
        if (c != self->separator || self->cells.size > limit_bytes)
            return buffer_check(&self->cells, error);
    }
}
