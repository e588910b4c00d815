// drive_tokenizer FOLDER|GGUF prints the tokenizer's facts, then answers a request a line:
//   {"text": TEXT, "plain": [BEGIN, END, ...]}          -> {"ids": [...], "offsets": [...]}
//   {"text": TEXT, "repeat": N}                         -> {"count": N, "measured_peak_bytes": N}
//   {"ids": [...], "prompt": [...], "skip_special": B}  -> {"parts": [TEXT, ...]}
#include "text/tokenizer.h"
#include "base/json.h"
#include "text/gguf_marks.h"

#include <stdlib.h>
#include <string.h>

static osp_error error;
static int64_t before_bytes; // resident before loading

static void check(bool ok) {
    if (ok)
        return;
    fprintf(stderr, "%s\n", error.message);
    _Exit(1);
}

static int64_t status_bytes(const char *name) {
    char text[8192] = "";
    FILE *file = fopen("/proc/self/status", "re");
    check(file && fread(text, 1, sizeof text - 1, file) && !fclose(file));
    return 1024 * strtoll(strstr(text, name) + strlen(name), NULL, 10);
}

static void put_number(json_object *object, const char *key, int64_t number) {
    json_object_object_add(object, key, json_object_new_int64(number));
}

static void put_list(json_object *object, const char *key, const int32_t *numbers, int64_t count) {
    json_object *list = json_object_new_array();
    for (int64_t i = 0; i < count; i++)
        json_object_array_add(list, json_object_new_int(numbers[i]));
    json_object_object_add(object, key, list);
}

static void print(json_object *reply) {
    puts(json_object_to_json_string(reply));
    fflush(stdout);
    json_object_put(reply);
}

static buffer get_list(json_object *request, const char *key) {
    json_object *list = json_object_object_get(request, key);
    buffer numbers = {0};
    for (size_t i = 0; list && i < json_object_array_length(list); i++)
        BUFFER_PUSH(&numbers, int32_t, json_object_get_int(json_object_array_get_idx(list, i)));
    return numbers;
}

static void describe(const tokenizer *loaded, json_object *reply) {
    const tokenizer_facts *facts = tokenizer_describe(loaded);
    put_number(reply, "measured_peak_bytes", status_bytes("VmHWM:") - before_bytes);
    put_number(reply, "measured_held_bytes", status_bytes("VmRSS:") - before_bytes);
    put_number(reply, "peak_bytes", facts->peak_bytes);
    put_number(reply, "held_bytes", facts->held_bytes);
    put_number(reply, "size", facts->vocabulary_size);
    put_number(reply, "bos", facts->bos);
    put_number(reply, "eos", facts->eos);
    put_list(reply, "before", facts->before.ids, facts->before.count);
    put_list(reply, "after", facts->after.ids, facts->after.count);
    json_object *named = json_object_new_object();
    for (int i = 0; i < facts->named_count; i++)
        json_object_object_add(named, facts->named[i].name,
                               json_object_new_string(facts->named[i].text));
    json_object_object_add(reply, "named", named);
}

static void encode(tokenizer_worker *worker, json_object *request, json_object *reply) {
    json_object *unit = json_object_object_get(request, "text");
    int repeat = json_object_get_int(json_object_object_get(request, "repeat"));
    buffer ends = get_list(request, "plain"), plain = {0}, text = {0}, ids = {0}, offsets = {0};
    for (int64_t i = 0; i < BUFFER_COUNT(&ends, int32_t); i++)
        BUFFER_PUSH(&plain, size_t, (size_t)BUFFER_ITEMS(&ends, int32_t)[i]);
    for (int i = 0; i < (repeat ? repeat : 1); i++)
        buffer_append(&text, json_object_get_string(unit),
                      (size_t)json_object_get_string_len(unit));
    tokenizer_input input = {text.data, text.size, BUFFER_ITEMS(&plain, byte_range),
                             BUFFER_COUNT(&plain, byte_range)};
    check(tokenizer_encode(worker, &input, &ids, &offsets, &error));
    if (repeat) {
        put_number(reply, "measured_peak_bytes", status_bytes("VmHWM:") - before_bytes);
        put_number(reply, "count", BUFFER_COUNT(&ids, int32_t));
    } else {
        put_list(reply, "ids", BUFFER_ITEMS(&ids, int32_t), BUFFER_COUNT(&ids, int32_t));
        put_list(reply, "offsets", BUFFER_ITEMS(&offsets, int32_t), BUFFER_COUNT(&ids, int32_t));
    }
    buffer *used[] = {&ends, &plain, &text, &ids, &offsets, NULL};
    for (buffer **each = used; *each; each++)
        buffer_free(*each);
}

static void decode(const tokenizer *loaded, json_object *request, json_object *reply) {
    buffer prompt = get_list(request, "prompt"), ids = get_list(request, "ids");
    token_decoder decoder = token_decoder_begin(
        loaded, BUFFER_ITEMS(&prompt, int32_t), BUFFER_COUNT(&prompt, int32_t),
        json_object_get_boolean(json_object_object_get(request, "skip_special")));
    json_object *parts = json_object_new_array();
    for (int64_t i = 0; i <= BUFFER_COUNT(&ids, int32_t); i++) {
        buffer part = {0};
        if (i < BUFFER_COUNT(&ids, int32_t))
            token_decoder_push(loaded, &decoder, BUFFER_ITEMS(&ids, int32_t)[i], &part);
        else
            token_decoder_finish(loaded, &decoder, &part);
        json_object_array_add(parts,
                              json_object_new_string_len(buffer_text(&part), (int)part.size));
        buffer_free(&part);
    }
    json_object_object_add(reply, "parts", parts);
    buffer_free(&prompt);
    buffer_free(&ids);
}

int main(int argc, char **argv) {
    tokenizer *loaded = NULL;
    tokenizer_worker *worker;
    before_bytes = status_bytes("VmRSS:");
    check(argc == 2);
    gguf_marks marks = {0};
    if (gguf_recognize(argv[1])) {
        gguf_file *file = gguf_open(argv[1], &error);
        check(file && tokenizer_load_gguf(file, INT64_MAX, &loaded, &error) &&
              gguf_marks_find(file, &marks, &error));
        gguf_close(file);
    } else {
        check(tokenizer_load(argv[1], INT64_MAX, &loaded, &error));
    }
    if (!loaded)
        return puts("null") < 0;
    json_object *reply = json_object_new_object(), *request;
    describe(loaded, reply);
    put_list(reply, "ends", marks.ends, marks.end_count);
    print(reply);
    check(tokenizer_worker_create(loaded, &worker, &error));
    json_stream requests = json_stream_begin(stdin, "requests");
    for (; json_stream_peek(&requests) != EOF; json_object_put(request)) {
        check(json_stream_value(&requests, JSON_VALUE_LIMIT_BYTES, &request, &error));
        reply = json_object_new_object();
        if (json_object_object_get(request, "text"))
            encode(worker, request, reply);
        else
            decode(loaded, request, reply);
        print(reply);
    }
    json_stream_end(&requests);
    tokenizer_worker_free(worker);
    tokenizer_free(loaded);
    return 0;
}
