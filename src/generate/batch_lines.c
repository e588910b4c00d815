#include "generate/batch_lines.h"

#include "base/sizes.h"

#include <inttypes.h>
#include <string.h>
#include <xxhash.h>

static bool has(json_object *row, const char *name, json_type type) {
    return json_object_is_type(json_object_object_get(row, name), type);
}

bool batch_line_is_meant(json_object *row) {
    const bool has_prompt = json_object_object_get(row, "prompt") ||
                            json_object_object_get(row, "messages") ||
                            json_object_object_get(row, "input_ids");
    return !has_prompt && has(row, "body", json_type_object) &&
           (json_object_object_get(row, "url") || json_object_object_get(row, "custom_id"));
}

bool batch_line_check(json_object *row, osp_error *error) {
    json_object *method = json_object_object_get(row, "method");
    if (!has(row, "custom_id", json_type_string) || !has(row, "url", json_type_string) ||
        !has(row, "body", json_type_object))
        return FAIL(error, OSP_ERROR_INPUT,
                    "each line of a batch file needs a \"custom_id\" and a \"url\", which are "
                    "strings, and an object as its \"body\"");
    return !method || !strcmp(json_object_get_string(method), "POST") ||
           FAIL(error, OSP_ERROR_INPUT, "\"method\" must be POST");
}

int64_t batch_line_sequences(json_object *row) {
    json_object *body = json_object_object_get(row, "body");
    return max64(json_object_get_int(json_object_object_get(body, "n")), 1);
}

uint64_t batch_line_id(const buffer *input) {
    return XXH3_64bits(input->data, input->size);
}

batch_opening batch_line_opening(const buffer *input) {
    batch_opening opening;
    snprintf(opening.text, sizeof opening.text,
             "{\"id\":\"batch_req_%016" PRIx64 "\",\"custom_id\":", batch_line_id(input));
    return opening;
}

void batch_line_format(const buffer *input, json_object *custom_id, osp_response response,
                       buffer *line) {
    buffer_truncate(line, 0);
    buffer_append_text(line, batch_line_opening(input).text);
    json_append(line, custom_id, JSON_C_TO_STRING_NOSLASHESCAPE);
    buffer_format(
        line, ",\"response\":{\"status_code\":%d,\"request_id\":\"req_%016" PRIx64 "\",\"body\":",
        response.status, batch_line_id(input));
    buffer_append(line, response.data, response.bytes);
    buffer_append_text(line, BATCH_LINE_END);
}
