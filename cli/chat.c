// Each turn gives the library the whole conversation. The earlier turns are still in its KV cache,
// so only the new text is computed.
#include "chat.h"

#include "conversation.h"
#include "editor.h"
#include "fail.h"
#include "signals.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const char blanks[] = " \t\n";
static const char help[] =
    "/clear   forget the conversation, but for the system message\n"
    "/exit    end the chat; so does Ctrl-D\n"
    "/help    show this\n"
    "Ctrl-C stops a reply, or drops the message being typed. Up and Down recall earlier messages.\n"
    "A paste is one message. Any other line goes to the model, even if it starts with a slash.";

typedef struct {
    osp_engine *engine;
    display *screen;
    output *replies;
    input keys;
    editor *editor; // NULL without a terminal
    conversation talk;
    message text; // the user's, and then the reply to it

    const char *row; // until the library has taken it
    bool past_context, cut_short;
    size_t answer_start; // in the reply, after any reasoning
} chat;

static void say(chat *self, const char *text) {
    display_say(self->screen, "", text);
}

// ---- One turn

static bool next_row(void *context, const char **json) {
    chat *self = context;
    *json = self->row;
    self->row = NULL;
    return true;
}

static bool show_text(void *context, const char *text, size_t bytes) {
    chat *self = context;
    display_clear(self->screen);
    self->screen->bar_held = true;
    message_append(&self->text, text, bytes);
    return output_write(self->replies, text, bytes, "");
}

static bool note_ending(void *context, const char *json) {
    chat *self = context;
    // Quotes inside a JSON string are escaped, so the reply's text cannot match these searches.
    self->past_context = strstr(json, "\"finish_reason\":\"error\"");
    self->cut_short = strstr(json, "\"finish_reason\":\"length\"");
    const char *start = strstr(json, "\"answer_start\":");
    self->answer_start = start ? strtoul(strchr(start, ':') + 1, NULL, 10) : 0;
    return true;
}

static bool refuse_length(const chat *self, osp_error *error) {
    return FAIL(error, OSP_ERROR_BUDGET,
                "it is too long; with this model and --memory, a chat holds %zu bytes",
                self->talk.most_bytes);
}

// Asks for a reply to the conversation without its oldest `left_out` messages.
static bool ask(chat *self, size_t left_out, osp_error *error) {
    self->past_context = self->cut_short = false;
    self->answer_start = 0;
    if (!(self->row = conversation_row(&self->talk, left_out)))
        return refuse_length(self, error);
    return osp_generate(self->engine, &(osp_rows){.next = next_row, .context = self},
                        &(osp_sink){self, note_ending, show_text}, error);
}

// Whether a turn failed only for its length.
static bool found_no_room(const chat *self, const osp_error *error) {
    return self->past_context || (error->status == OSP_ERROR_BUDGET && !self->text.bytes);
}

// When the context or the budget is full, the oldest exchanges are dropped: a quarter at a time,
// since each drop invalidates the KV cache. None is dropped for a message that would not fit even
// alone.
static bool generate_reply(chat *self, size_t *left_out, osp_error *error) {
    while (!ask(self, *left_out, error)) {
        const size_t shown = self->talk.count - *left_out;
        if (!found_no_room(self, error) || shown == 1)
            return false;
        *left_out += 2 * (1 + shown / 8);
    }
    return true;
}

static bool leave_out(chat *self, const osp_error *reason) {
    display_say(self->screen, "Your message is left out: ", reason->message);
    return true;
}

static bool take_turn(chat *self, osp_error *error) {
    message *text = &self->text;
    if (text->too_long || !conversation_ask(&self->talk, text->text, text->bytes))
        return refuse_length(self, error) || leave_out(self, error);
    message_clear(text);
    size_t left_out = 0;
    const bool done = generate_reply(self, &left_out, error);
    const bool interrupted = signals_take_interrupt();
    display_clear(self->screen);
    if (done || text->bytes)
        output_write(self->replies, "", 0, "\n");
    self->screen->bar_held = false;
    if (!done && !(interrupted && text->bytes)) {
        conversation_forget_latest(&self->talk);
        return interrupted || (found_no_room(self, error) && leave_out(self, error));
    }
    conversation_forget_oldest(&self->talk, left_out);
    const size_t reasoning = self->answer_start <= text->bytes ? self->answer_start : 0;
    if (!conversation_answer(&self->talk, text->text + reasoning, text->bytes - reasoning) ||
        left_out)
        say(self, "(The context or --memory was full, so the model has forgotten the oldest "
                  "exchanges.)");
    if (self->cut_short)
        say(self, "(The reply was cut short, by --max-new-tokens or by the end of the context.)");
    return true;
}

// ---- The chat

// Whether the message is just `word`, ignoring blanks around it.
static bool is(const message *typed, const char *word) {
    const char *start = typed->text + strspn(typed->text, blanks);
    if (typed->too_long || strncmp(start, word, strlen(word)))
        return false;
    const char *rest = start + strlen(word);
    return rest + strspn(rest, blanks) == typed->text + typed->bytes;
}

static void remark_on(chat *self, const message *typed) {
    if (typed->mended)
        say(self, "(Bytes that are not UTF-8 text were replaced with \xef\xbf\xbd.)");
    if (typed->text[0] == '/' && !typed->text[1 + strcspn(typed->text + 1, " \t\n/")])
        say(self, "(That is no command, so it goes to the model. /help lists the commands.)");
}

static bool converse(chat *self, osp_error *error) {
    message *typed = &self->text;
    while (self->editor ? editor_read(self->editor, typed) : input_read_line(&self->keys, typed)) {
        if (is(typed, "/exit"))
            break;
        if (is(typed, "/clear")) {
            conversation_forget_oldest(&self->talk, self->talk.count);
        } else if (is(typed, "/help") || is(typed, "/?")) {
            say(self, help);
        } else if (!is(typed, "")) {
            remark_on(self, typed);
            if (!take_turn(self, error))
                return false;
        }
    }
    return true;
}

// Typing shows on standard error if the replies go to a pipe or a file.
static bool open_editor(chat *self) {
    FILE *screen = isatty(STDOUT_FILENO) ? stdout : stderr;
    if (!isatty(STDIN_FILENO) || !isatty(fileno(screen)))
        return true;
    say(self, "Ctrl-C stops a reply, /exit or Ctrl-D ends the chat, and /help tells the rest.");
    return (self->editor = editor_open(&self->keys, screen));
}

bool chat_run(osp_engine *engine, const char *system, display *screen, output *replies,
              osp_error *error) {
    chat self = {.engine = engine, .screen = screen, .replies = replies};
    if (!osp_prepare_chat(engine, error) || !osp_plan_chat(engine, &self.text.most_bytes, error))
        return false;
    if (!signals_interrupt_only())
        return FAIL(error, OSP_ERROR_SYSTEM, "cannot listen for Ctrl-C: %s", strerror(errno));
    const bool opened = conversation_open(&self.talk, system, self.text.most_bytes) &&
                        (self.text.text = malloc(self.text.most_bytes + 1)) && open_editor(&self);
    const bool done = opened ? converse(&self, error) : FAIL_MEMORY(error);
    editor_close(self.editor);
    conversation_close(&self.talk);
    free(self.text.text);
    return done;
}

bool chat_plan(osp_engine *engine, osp_error *error) {
    return osp_plan_chat(engine, &(size_t){0}, error) &&
           osp_generate(engine, NULL, &(osp_sink){0}, error);
}

// Takes part in each reply until rank 0 closes its engine.
bool chat_assist(osp_engine *engine, osp_error *error) {
    if (!osp_prepare_chat(engine, error) || !osp_plan_chat(engine, &(size_t){0}, error))
        return false;
    for (;;) {
        chat self = {0};
        if (!osp_generate(engine, NULL, &(osp_sink){&self, note_ending, NULL}, error) &&
            !found_no_room(&self, error))
            return false;
    }
}
