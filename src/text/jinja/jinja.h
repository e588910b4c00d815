// Chat templates, rendered as transformers renders them; docs/chat-templates.md lists the part of
// Jinja that is understood. A parsed template never changes, so threads share it.
//
// Beside the text, rendering tells where each byte came from and which stretch each message wrote.
// That is how targets and user text are found without searching for them.
#pragma once

#include "base/json.h"

#include <time.h>

typedef struct jinja_template jinja_template;

enum { JINJA_SOURCE_LIMIT_BYTES = 256 * 1024, JINJA_TREE_LIMIT_BYTES = 2 << 20 };
enum { JINJA_BASE_STEPS = 1 << 25 }; // a fraction of a second

jinja_template *jinja_parse(const char *source, size_t bytes, osp_error *error);
void jinja_free(jinja_template *self); // NULL is allowed
int64_t jinja_held_bytes(const jinja_template *self);

typedef enum {
    ORIGIN_TEMPLATE,  // the template itself, its constants and the names of roles
    ORIGIN_CONTEXT,   // system messages and the definitions of tools
    ORIGIN_ASSISTANT, // an assistant's message
    ORIGIN_OUTSIDE,   // a user's or a tool's message
} text_origin;

typedef struct {
    json_object *constants; // further variables, such as bos_token; only read
    json_object *messages;  // an array of objects, of which the template sees `message_count`
    int64_t message_count;
    const uint8_t *origins; // a text_origin for each message
    json_object *tools;     // may be NULL
    bool add_generation_prompt;
    time_t now;
    int64_t limit_bytes; // passing it is an OSP_ERROR_BUDGET
    int64_t spent_steps; // of the base steps, by earlier renderings of the same row
} jinja_input;

// What one pass of a `for` loop over messages wrote, or what a generation tag encloses.
typedef struct {
    size_t begin, end;
    int64_t message; // -1 for a generation tag outside such a loop
    bool generation;
} jinja_span;

// Zero it first, and free it whatever the outcome.
typedef struct {
    buffer text;
    buffer origins; // a text_origin for each byte of the text, as uint8_t
    buffer spans;   // jinja_span; none is empty
    int64_t peak_bytes, held_bytes;
    int64_t spent_steps; // the input's, and what this took beyond what its messages earned
} jinja_output;

bool jinja_render(const jinja_template *self, const jinja_input *input, jinja_output *output,
                  osp_error *error);
void jinja_output_free(jinja_output *output);
