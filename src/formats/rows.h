// Streams the rows of files, of standard input or of a callback as JSON objects. docs/rows.md
// describes the formats. What has been read is dropped from the page cache.
#pragma once

#include "formats/columns.h"

typedef struct row_reader row_reader;

enum { ROWS_MEMORY_BYTES = 256 * 1024 }; // of a reader, beside the memory_bytes of its rows

typedef enum {
    TEXT_AS_PROMPTS, // each line of a .txt file that is not blank is {"prompt": LINE}
    TEXT_AS_RUNNING, // the file comes as {"text": PIECE}, in pieces of some KiB
} text_reading;

typedef struct {
    json_object *fields;  // the caller's, to json_object_put; NULL after the last row
    const char *source;   // valid until the reader closes. Messages say "SOURCE:LINE: ..."
    int64_t line;         // where the row begins; for a callback, its number from 1
    int64_t number;       // among the rows of all sources, from 1
    int64_t memory_bytes; // an upper bound on what reading and holding it takes
    bool running;         // a piece of running text
    bool first, last;     // of the pieces
} input_row;

// All may be zero, and is borrowed.
typedef struct {
    const column_map *columns;  // which the caller applies
    bool needs_columns;         // a mapped column that no row has is an error
    const char *dataset_reader; // see dataset_reader.h
    const osp_observer *observer;
} row_options;

// It is an OSP_ERROR_BUDGET if a row's memory_bytes and rows_held_bytes would pass `limit_bytes`.
row_reader *rows_open(const osp_rows *rows, text_reading reading, row_options options,
                      int64_t limit_bytes, osp_error *error);
void rows_close(row_reader *self); // NULL is allowed

bool rows_next(row_reader *self, input_row *row, osp_error *error);
// The largest memory_bytes so far, a refused row's included.
int64_t rows_largest_bytes(const row_reader *self);
// The most so far for the list of files and for unpacking one, a refused one included.
int64_t rows_held_bytes(const row_reader *self);
bool rows_have_several_sources(const row_reader *self);
// In bytes of the files; the total is 0 when unknown.
void rows_position(const row_reader *self, int64_t *done_bytes, int64_t *total_bytes);

// Puts "SOURCE:LINE: " before the error's message, and returns false.
bool row_blame(const input_row *row, osp_error *error);
