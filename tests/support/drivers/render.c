// Renders the `template` of each row on standard input with its `messages`, `tools`, `constants`,
// `now` and `add_generation_prompt`, and prints {"text": ...} or {"error": ...} for each.
#include "base/pool.h"
#include "text/jinja/jinja.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

enum { LIMIT_BYTES = 64 << 20 };

static void print_result(const char *key, const char *text, size_t bytes) {
    json_object *string = json_object_new_string_len(text, (int)bytes);
    printf("{\"%s\": %s}\n", key, json_object_to_json_string(string));
    fflush(stdout);
    json_object_put(string);
}

static void render(json_object *row) {
    json_object *source = json_object_object_get(row, "template");
    json_object *messages = json_object_object_get(row, "messages");
    size_t count = json_object_array_length(messages);
    uint8_t *origins = calloc(count + 1, 1);
    jinja_input input = {
        .constants = json_object_object_get(row, "constants"),
        .messages = messages,
        .message_count = (int64_t)count,
        .origins = origins,
        .tools = json_object_object_get(row, "tools"),
        .add_generation_prompt =
            json_object_get_boolean(json_object_object_get(row, "add_generation_prompt")),
        .now = json_object_get_int64(json_object_object_get(row, "now")),
        .limit_bytes = LIMIT_BYTES,
    };
    osp_error error;
    jinja_output output = {0};
    jinja_template *parsed = jinja_parse(json_object_get_string(source),
                                         (size_t)json_object_get_string_len(source), &error);
    if (parsed && jinja_render(parsed, &input, &output, &error))
        print_result("text", buffer_text(&output.text), output.text.size);
    else
        print_result("error", error.message, strlen(error.message));
    jinja_output_free(&output);
    jinja_free(parsed);
    free(origins);
}

// On a stack as small as a compute thread's.
static void *render_all(void *error) {
    char *line = NULL;
    size_t capacity = 0;
    json_object *row;
    for (ssize_t bytes; (bytes = getline(&line, &capacity, stdin)) > 0 &&
                        json_parse(line, (size_t)bytes, &row, error);
         json_object_put(row))
        render(row);
    free(line);
    return NULL;
}

int main(void) {
    osp_error error = {0};
    pthread_t thread;
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, POOL_STACK_BYTES);
    if (pthread_create(&thread, &attributes, render_all, &error) || pthread_join(thread, NULL))
        return 1;
    fputs(error.message, stderr);
    return error.status != OSP_OK;
}
