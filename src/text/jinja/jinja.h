// Chat templates, rendered as transformers renders them; docs/chat-templates.md lists the part of
// Jinja that is understood. A parsed template never changes, so threads share it.
//
// Beside the text, rendering tells where each byte came from and which stretch each message wrote.
// That is how targets, user text and what the template left out are found without searching.
#pragma once

#include "base/json.h"

#include <time.h>

typedef struct jinja_template jinja_template;

enum { JINJA_SOURCE_LIMIT_BYTES = 256 * 1024, JINJA_TREE_LIMIT_BYTES = 2 << 20 };
enum { JINJA_BASE_STEPS = 1 << 25 }; // a fraction of a second

jinja_template *jinja_parse(const char *source, size_t bytes, osp_error *error);
void jinja_free(jinja_template *self); // NULL is allowed
int64_t jinja_held_bytes(const jinja_template *self);
bool jinja_mentions(const jinja_template *self, const char *text); // anywhere in its source
bool jinja_reads(const jinja_template *self, const char *variable);
// The length of the longest marker with which `text` begins, or 0. A marker is a string that the
// template spells, and so may split or remove on purpose, such as '</think>'; plain words are none.
size_t jinja_marker_bytes(const jinja_template *self, const char *text, size_t bytes);
// The length of the first character if `trim` would remove it, or 0.
size_t jinja_space_bytes(const char *text, size_t bytes);

typedef enum {
    ORIGIN_TEMPLATE,  // the template itself, its constants and the names of roles
    ORIGIN_CONTEXT,   // system messages and the definitions of tools
    ORIGIN_ASSISTANT, // an assistant's message
    ORIGIN_OUTSIDE,   // a user's or a tool's message, and documents
} text_origin;

typedef struct {
    json_object *constants; // further variables, such as bos_token; only read
    json_object *variables; // the same, and they come first; may be NULL
    json_object *messages;  // an array of objects, of which the template sees `message_count`
    int64_t message_count;
    const uint8_t *origins;         // a text_origin for each message
    json_object *tools, *documents; // may be NULL
    bool add_generation_prompt;
    time_t now;
    int64_t limit_bytes; // passing it is an OSP_ERROR_BUDGET
    int64_t spent_steps; // how many of JINJA_BASE_STEPS earlier renderings of the row used
} jinja_input;

// What one iteration of a `for` loop over messages wrote, or what a generation tag encloses.
typedef struct {
    size_t begin, end;
    int64_t message; // -1 for a generation tag outside such a loop
    bool generation;
} jinja_span;

// A stretch of output that was copied from a string or a key of the input. A number has no text
// there, so its source is one byte at the address of its json_object; that of a printed null
// content is one byte at its message's.
typedef struct {
    const char *source; // within that string
    uint32_t source_bytes;
    uint32_t begin, end;
    uint8_t origin;
    bool respelled; // escaped, replaced, or in another letter case
} jinja_copy;

// The messages' roles that the template compared with a name of its own, and found equal to it.
typedef struct {
    const char *names[12]; // borrowed from the messages
    int count;
} jinja_roles;

bool jinja_knows_role(const jinja_roles *known, const char *role);

// Zero it first, and free it whatever the outcome.
typedef struct {
    buffer text;
    buffer origins; // a text_origin for each byte of the text, as uint8_t; empty after a failure
    buffer copies;  // jinja_copy
    buffer spans;   // jinja_span; none is empty
    jinja_roles known_roles;
    int64_t peak_bytes, held_bytes;
    int64_t spent_steps; // the input's, plus what this rendering took of JINJA_BASE_STEPS
} jinja_output;

bool jinja_render(const jinja_template *self, const jinja_input *input, jinja_output *output,
                  osp_error *error);
// What `tojson` makes of a value.
bool jinja_dump_json(json_object *json, int64_t limit_bytes, jinja_output *output,
                     osp_error *error);
void jinja_output_free(jinja_output *output);
