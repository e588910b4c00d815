#include "jobs/tokenizing.h"

#include "placing/reading.h"

typedef struct {
    const osp_sink *sink;
    buffer line;
    const loaded_model *loaded;
    int64_t rows;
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

static bool print_text(void *context, const int32_t *ids, const int32_t *labels, int64_t length,
                       osp_error *error) {
    token_printer *printer = context;
    const labelled_row row = {ids, labels, length};
    const int64_t targets = row_count_targets(row);
    buffer *text = &printer->line;
    buffer_truncate(text, 0);
    buffer_format(text, "Row %lld: %lld token%s, %lld target%s%s\n", (long long)++printer->rows,
                  (long long)length, length == 1 ? "" : "s", (long long)targets,
                  targets == 1 ? "" : "s", targets ? "" : ", so it is left out");
    row_display(printer->loaded->text.tokenizer, row, text);
    return buffer_check(text, error) &&
           (!printer->sink->text ||
            printer->sink->text(printer->sink->context, text->data, text->size) ||
            stopped_on_request(error));
}

bool tokenize_to_sink(placed_model *placed, const osp_rows *rows, bool as_text,
                      const osp_sink *sink, osp_error *error) {
    token_printer printer = {.sink = sink, .loaded = placed->loaded};
    bool done =
        placed_stream_tokens(placed, rows, as_text ? print_text : print_tokens, &printer, error);
    buffer_free(&printer.line);
    return done;
}
