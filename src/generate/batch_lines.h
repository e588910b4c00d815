// The lines of OpenAI's batch files, and those of their output. What lies within a line's "body" is
// known to requests/ alone.
#pragma once

#include "base/json.h"

// Of an output line: where its results begin, and how it ends.
#define BATCH_RESULTS_KEY ",\"choices\":"
#define BATCH_LINE_END "},\"error\":null}"

// Whether a row is meant as such a line, and whether it is a whole one.
bool batch_line_is_meant(json_object *row);
bool batch_line_check(json_object *row, osp_error *error);
// How many sequences it probably asks for.
int64_t batch_line_sequences(json_object *row);

// `input` is the text of an input line. Its id names its output, which so has a known opening.
uint64_t batch_line_id(const buffer *input);
typedef struct {
    char text[64];
} batch_opening;
batch_opening batch_line_opening(const buffer *input);
void batch_line_format(const buffer *input, json_object *custom_id, osp_response response,
                       buffer *line);
