#include "generate/stop_text.h"

#include "base/bytes.h"
#include "generate/sampling.h"

#include <string.h>

bool stop_strings_read(stop_strings *self, json_object *listed) {
    if (sampling_list_count(listed) > STOP_STRING_LIMIT)
        return false;
    for (self->count = 0; self->count < sampling_list_count(listed); self->count++) {
        json_object *string = sampling_list_item(listed, self->count);
        const size_t bytes = (size_t)json_object_get_string_len(string); // 0 for any other type
        if (!bytes || strnlen(json_object_get_string(string), STOP_STRING_BYTES - 1) != bytes)
            return false;
        memcpy(self->strings[self->count], json_object_get_string(string), bytes + 1);
    }
    return true;
}

stop_scan stop_text_scan(const stop_strings *stops, const char *text, size_t bytes) {
    // Of several matches, the one that ends first counts, however the text was cut into pieces.
    size_t match_start = 0, match_end = bytes + 1, clear_bytes = bytes;
    for (int i = 0; i < stops->count && bytes; i++) {
        const char *stop = stops->strings[i];
        size_t stop_bytes = strlen(stop);
        const char *found = bytes_find(text, bytes, stop, stop_bytes);
        if (found) {
            size_t start = (size_t)(found - text), end = start + stop_bytes;
            if (end < match_end || (end == match_end && start < match_start)) {
                match_start = start;
                match_end = end;
            }
        }
        for (size_t at = bytes >= stop_bytes ? bytes - stop_bytes + 1 : 0; at < clear_bytes; at++)
            if (!memcmp(text + at, stop, bytes - at))
                clear_bytes = at;
    }
    bool stopped = match_end <= bytes;
    return (stop_scan){.clear_bytes = stopped ? match_start : clear_bytes, .stopped = stopped};
}

bool stop_text_ends_row(const stop_strings *stops, const tokenizer *words, const int32_t *ids,
                        int64_t count, buffer *scratch) {
    // A token spells a byte or more, so these hold the start of any string.
    token_decoder decoder = {0};
    buffer_truncate(scratch, 0);
    for (int64_t i = count > STOP_STRING_BYTES ? count - STOP_STRING_BYTES - 1 : 0; i < count - 1;
         i++)
        token_decoder_push(words, &decoder, ids[i], scratch);
    const size_t before = scratch->size;
    token_decoder_push(words, &decoder, ids[count - 1], scratch);
    for (int i = 0; i < stops->count; i++) {
        size_t bytes = strlen(stops->strings[i]), from = before < bytes ? 0 : before - bytes + 1;
        if (bytes_find(buffer_text(scratch) + from, scratch->size - from, stops->strings[i], bytes))
            return true;
    }
    return false;
}
