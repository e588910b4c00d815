#include "jobs/tokenizing.h"

#include "placing/reading.h"

typedef struct {
    const osp_sink *sink;
    buffer line;
} token_printer;

// printf would take longer than tokenizing does.
static void append_ids(buffer *line, const int32_t *ids, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        char digits[16], *end = digits + sizeof digits, *start = end;
        for (int32_t rest = ids[i] < 0 ? -ids[i] : ids[i]; rest || start == end; rest /= 10)
            *--start = (char)('0' + rest % 10);
        if (ids[i] < 0)
            *--start = '-';
        if (i)
            *--start = ',';
        buffer_append(line, start, (size_t)(end - start));
    }
}

static bool print_tokens(void *context, const int32_t *ids, const int32_t *labels, int64_t length,
                         osp_error *error) {
    token_printer *printer = context;
    buffer *line = &printer->line;
    buffer_truncate(line, 0);
    buffer_append_text(line, "{\"input_ids\":[");
    append_ids(line, ids, length);
    buffer_append_text(line, "],\"labels\":[");
    append_ids(line, labels, length);
    buffer_append_text(line, "]}");
    return buffer_check(line, error) &&
           (!printer->sink->row || printer->sink->row(printer->sink->context, line->data) ||
            stopped_on_request(error));
}

bool tokenize_to_sink(placed_model *placed, const osp_rows *rows, const osp_sink *sink,
                      osp_error *error) {
    token_printer printer = {.sink = sink};
    bool done = placed_stream_tokens(placed, rows, print_tokens, &printer, error);
    buffer_free(&printer.line);
    return done;
}
