#include "text/chat/splice.h"

#include "text/chat/message.h"

#include <ctype.h>
#include <string.h>

typedef struct {
    const char *thought;  // the start of the reply's text,
    size_t thought_bytes; // up to where the template's copy of it begins
    size_t rest;          // where that copy begins in the whole rendering
} seam;

// The template may have written an empty reasoning block before the answer; it is dropped.
static seam seam_after_thought(const rendered_chat *chat, int64_t reply, size_t thought_bytes,
                               size_t turn_begin) {
    json_object *content = row_field(message_at(&chat->talk, reply), "content");
    const char *text = json_object_get_string(content);
    const jinja_output *whole = &chat->whole;
    for (int64_t i = 0; i < BUFFER_COUNT(&whole->copies, jinja_copy); i++) {
        jinja_copy copy = BUFFER_ITEMS(&whole->copies, jinja_copy)[i];
        size_t offset = (uintptr_t)copy.source - (uintptr_t)text;
        if (copy.begin >= turn_begin && offset >= thought_bytes && offset < text_bytes(content))
            return (seam){text, offset, copy.begin};
    }
    size_t own = turn_begin;
    while (own < whole->text.size && whole->origins.data[own] == ORIGIN_TEMPLATE)
        own++;
    return (seam){text, text_bytes(content),
                  turn_begin + reasoning_bytes(whole->text.data + turn_begin, own - turn_begin)};
}

// How much of the thought the prompt has written already, as when it ends in <think>.
static size_t opened_bytes(const char *tail, size_t tail_bytes, seam joint) {
    size_t end = tail_bytes, lead = 0;
    while (end && isspace((unsigned char)tail[end - 1]))
        end--;
    while (lead < joint.thought_bytes && isspace((unsigned char)joint.thought[lead]))
        lead++;
    for (size_t shared = end; shared > 2; shared--) {
        size_t at = lead + shared;
        if (at > joint.thought_bytes || memcmp(tail + end - shared, joint.thought + lead, shared))
            continue;
        while (end < tail_bytes && at < joint.thought_bytes && tail[end++] == joint.thought[at])
            at++;
        return at;
    }
    return 0;
}

// A prompt may go further than the header of a finished turn, and open a reasoning that the reply
// does not have.
static void cut_to_header(jinja_output *prompt, const jinja_output *whole, size_t turn_begin) {
    size_t header = tail_start(whole, turn_begin), bytes = turn_begin - header;
    size_t tail = tail_start(prompt, prompt->text.size);
    if (prompt->text.size - tail <= bytes ||
        memcmp(prompt->text.data + tail, whole->text.data + header, bytes) != 0)
        return;
    buffer_truncate(&prompt->text, tail + bytes);
    buffer_truncate(&prompt->origins, tail + bytes);
}

static void append_thought(jinja_output *output, seam joint, size_t opened) {
    size_t begin = output->text.size, bytes = joint.thought_bytes - opened;
    buffer_append(&output->text, joint.thought + opened, bytes);
    char *origins = buffer_extend(&output->origins, bytes);
    if (origins)
        memset(origins, ORIGIN_ASSISTANT, bytes);
    BUFFER_PUSH(&output->copies, jinja_copy,
                {joint.thought, (uint32_t)joint.thought_bytes, (uint32_t)begin,
                 (uint32_t)(begin + bytes), ORIGIN_ASSISTANT, true});
}

// Where a place in the whole rendering lands, if `rest` lands at `start`.
static size_t moved(size_t at, size_t rest, size_t start) {
    return at > rest ? start + at - rest : start;
}

static void append_rest(rendered_chat *prompt, const rendered_chat *chat, size_t rest,
                        size_t reply_begin, bool trained) {
    jinja_output *output = &prompt->whole;
    const jinja_output *whole = &chat->whole;
    size_t start = output->text.size;
    buffer_append(&output->text, whole->text.data + rest, whole->text.size - rest);
    buffer_append(&output->origins, whole->origins.data + rest, whole->text.size - rest);
    output->known_roles = whole->known_roles;
    for (int64_t i = 0; i < BUFFER_COUNT(&whole->copies, jinja_copy); i++) {
        jinja_copy copy = BUFFER_ITEMS(&whole->copies, jinja_copy)[i];
        if (copy.begin < rest)
            continue;
        copy.begin = (uint32_t)moved(copy.begin, rest, start);
        copy.end = (uint32_t)moved(copy.end, rest, start);
        buffer_append(&output->copies, &copy, sizeof copy);
    }
    for (int64_t i = 0; trained && i < BUFFER_COUNT(&chat->turns, turn); i++) {
        turn span = BUFFER_ITEMS(&chat->turns, turn)[i];
        BUFFER_PUSH(&prompt->turns, turn,
                    {i ? moved(span.begin, rest, start) : reply_begin, moved(span.end, rest, start),
                     moved(span.content_end, rest, start), span.is_reply});
    }
}

bool splice_reply(rendered_chat *prompt, rendered_chat *whole, size_t thought_bytes, bool *done,
                  osp_error *error) {
    jinja_output *output = &prompt->whole;
    int64_t reply = prompt->talk.count;
    size_t tail = tail_start(output, output->text.size), tail_bytes = output->text.size - tail;
    *done = false;
    // After a prompt that closes the reasoning, the model has no place for any.
    if (thought_bytes && reasoning_bytes(buffer_text(&output->text) + tail, tail_bytes))
        return true;
    if (!chat_find_turn(whole, reply, error))
        return false;
    if (!whole->turns.size)
        return true;
    size_t turn_begin = BUFFER_ITEMS(&whole->turns, turn)->begin;
    seam joint = thought_bytes ? seam_after_thought(whole, reply, thought_bytes, turn_begin)
                               : (seam){.rest = turn_begin};
    int64_t bytes = output->held_bytes + whole->whole.held_bytes + 2 * (int64_t)joint.thought_bytes;
    if (!chat_find_turns(prompt, error) || !allow(prompt->talk.memory, 3 * bytes, error))
        return false;
    if (!thought_bytes)
        cut_to_header(output, &whole->whole, turn_begin);
    size_t reply_begin = output->text.size;
    if (thought_bytes)
        append_thought(output, joint,
                       opened_bytes(buffer_text(&output->text) + tail, tail_bytes, joint));
    append_rest(prompt, whole, joint.rest, reply_begin, !facts_at(&whole->talk, reply)->untrained);
    prompt->talk.count = whole->talk.count;
    prompt->prompted = false;
    *done = true;
    return buffer_check(&output->text, error) && buffer_check(&output->origins, error) &&
           buffer_check(&output->copies, error) && buffer_check(&prompt->turns, error);
}
