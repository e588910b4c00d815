// The row is tried as it is written, and then in other forms, those with fewer changes first. The
// first that loses nothing is taken. So the result depends on the row and the template alone.
#include "text/chat/fitting.h"

#include "text/chat/forms.h"
#include "text/chat/message.h"
#include "text/chat/omissions.h"
#include "text/chat/splice.h"

#include <ctype.h>
#include <string.h>

typedef struct {
    rendered_chat *chat;
    const conversation *talk;
    bool prompted;
    int64_t held_bytes; // before any rendering
    bool spliced;
    omissions lost; // what the current form leaves out
} fitting;

// ---- One form

// Below zero if `one` has lost less.
static int64_t compare_losses(const omissions *one, const omissions *other) {
    return one->count != other->count ? one->count - other->count
                                      : one->past_reasonings - other->past_reasonings;
}

// Whether the whole begins as the prompt does, up to the header of the reply.
static bool extends(const jinja_output *whole, const jinja_output *prompt) {
    size_t bytes = tail_start(prompt, prompt->text.size);
    return bytes <= whole->text.size &&
           !memcmp(buffer_text(&whole->text), buffer_text(&prompt->text), bytes);
}

static bool splice_if_better(fitting *self, rendered_chat *prompt, osp_error *error) {
    omissions lost;
    bool done;
    if (!chat_render(prompt, true, error))
        return !chat_must_stop(prompt, error); // templates may reject part of a conversation
    if (!self->lost.count && extends(&self->chat->whole, &prompt->whole))
        return true;
    if (!splice_reply(prompt, self->chat, self->lost.reply_thought_bytes, &done, error) ||
        (done && !find_omissions(prompt, self->talk, &lost, error)))
        return false;
    // If both leave out as much, take the longer: its extra text is the template's own, such as a
    // default system prompt.
    int64_t order = done ? compare_losses(&lost, &self->lost) : 1;
    if (order < 0 || (!order && prompt->whole.text.size > self->chat->whole.text.size)) {
        rendered_chat whole = *self->chat;
        *self->chat = *prompt;
        *prompt = whole;
        self->lost = lost;
        self->spliced = true;
    }
    return true;
}

static bool try_splice(fitting *self, int64_t reply, osp_error *error) {
    rendered_chat *chat = self->chat;
    rendered_chat prompt = {chat->template, chat->variant, chat->now, chat->talk,
                            .spent_steps = chat->spent_steps};
    prompt.talk.count = reply;
    json_object_get(prompt.talk.messages);
    json_object_get(prompt.talk.tools);
    int64_t held_bytes = chat->talk.memory->held_bytes;
    osp_error fault;
    bool ok = splice_if_better(self, &prompt, &fault);
    if (!ok)
        *error = fault;
    chat->spent_steps = max64(chat->spent_steps, prompt.spent_steps);
    rendered_chat_free(&prompt);
    if (!self->spliced)
        chat->talk.memory->held_bytes = held_bytes;
    return ok;
}

static bool try_form(fitting *self, unsigned form, osp_error *error) {
    rendered_chat *chat = self->chat;
    rendered_chat_free(chat);
    self->talk->memory->held_bytes = self->held_bytes;
    self->spliced = false;
    if (!form_apply(self->talk, form, &chat->talk, error) ||
        !chat_render(chat, self->prompted, error) ||
        !find_omissions(chat, self->talk, &self->lost, error))
        return false;
    int64_t reply = self->talk->for_training ? conversation_reply(self->talk) : -1;
    return reply < 1 || try_splice(self, reply, error);
}

// ---- The search

// Ranks a form; less is better. If the template rejects every form, the error to report is that of
// the one with which it got furthest.
typedef struct {
    bool rejected;
    int64_t faults, blemishes;
} score;

static bool is_better(score one, score other) {
    return one.rejected != other.rejected ? other.rejected
           : one.faults != other.faults   ? one.faults < other.faults
                                          : one.blemishes < other.blemishes;
}

// The next subset of `changes` by size, then by value; 0 after the last.
static unsigned next_form(unsigned form, unsigned changes) {
    for (int size = __builtin_popcount(form); size <= __builtin_popcount(changes); size++)
        while ((form = (form - changes) & changes))
            if (__builtin_popcount(form) == size)
                return form;
    return 0;
}

static bool fit(fitting *self, osp_error *error) {
    unsigned form = 0, best_form = 0, changes = 0;
    score best = {true, INT64_MAX, 0};
    self->held_bytes = self->talk->memory->held_bytes;
    do {
        osp_error fault;
        bool rendered = try_form(self, form, &fault);
        if (rendered && !self->lost.count && !self->lost.blemishes)
            return true;
        if (!rendered && chat_must_stop(self->chat, &fault)) {
            *error = fault;
            return false;
        }
        score result = rendered ? (score){false, self->lost.count, self->lost.blemishes}
                                : (score){true, -(int64_t)self->chat->whole.text.size, 0};
        if (is_better(result, best)) {
            best = result;
            best_form = form;
        }
        changes = form ? changes : forms_that_apply(self->talk, self->chat->variant->parsed);
    } while ((form = next_form(form, changes)));
    return try_form(self, best_form, error) &&
           (!self->lost.count || report_omission(self->chat, &self->lost, error));
}

bool fit_example(rendered_chat *chat, const conversation *talk, osp_error *error) {
    fitting self = {.chat = chat, .talk = talk};
    return fit(&self, error) && (self.spliced || chat_find_turns(chat, error)) &&
           chat_find_outside(chat, error);
}

bool fit_prompt(rendered_chat *chat, const conversation *talk, osp_error *error) {
    return fit(&(fitting){.chat = chat, .talk = talk, .prompted = true}, error) &&
           chat_find_outside(chat, error);
}

// ---- An unfinished message

// As in transformers, a tag after the text shows where it ends, and whether the template trims it.
static const char tag[] = "CONTINUE_FINAL_MESSAGE_TAG ";

static bool tag_last_text(conversation *talk, osp_error *error) {
    json_object *holder = message_at(talk, talk->count - 1), *text = row_field(holder, "content");
    const char *key = has_parts(holder) ? "text" : "content";
    if (has_parts(holder))
        holder = list_item(text, list_length(text) - 1);
    if (!is_text(text = row_field(holder, key)))
        return FAIL(error, OSP_ERROR_INPUT, "the last message has no text to continue");
    if (!allow(talk->memory, 3 * (int64_t)(text_bytes(text) + sizeof tag), error))
        return false;
    buffer tagged = {0};
    buffer_append(&tagged, json_object_get_string(text), text_bytes(text));
    buffer_append_text(&tagged, tag);
    bool ok = buffer_check(&tagged, error) &&
              (json_put_text(holder, key, tagged.data, tagged.size) || FAIL_MEMORY(error));
    buffer_free(&tagged);
    return ok;
}

bool fit_unfinished(rendered_chat *chat, conversation *talk, osp_error *error) {
    if (!tag_last_text(talk, error) || !fit(&(fitting){.chat = chat, .talk = talk}, error))
        return false;
    jinja_output *whole = &chat->whole;
    const char *text = buffer_text(&whole->text);
    size_t end = whole->text.size;
    while (end && strncmp(text + end - 1, tag, sizeof tag - 2))
        end--;
    if (!end--)
        return FAIL(error, OSP_ERROR_INPUT,
                    "the chat template in %s rewrites the last message, so it cannot be continued",
                    chat->variant->file);
    if (text[end + sizeof tag - 2] != ' ')
        while (end && isspace((unsigned char)text[end - 1]))
            end--;
    buffer_truncate(&whole->text, end);
    buffer_truncate(&whole->origins, end);
    return chat_find_outside(chat, error);
}
