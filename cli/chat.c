// Each turn hands the library the whole conversation. Its KV cache knows the start already, so only
// what is new is computed.
#include "chat.h"

#include "fail.h"
#include "signals.h"

#include <editline/readline.h>
#include <json.h>
#include <locale.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef struct {
    osp_engine *engine;
    display *screen;
    output *replies;
    bool typed; // at a terminal
    json_object *row, *messages;
    size_t first_turn; // after the system message

    bool asked;
    FILE *reply;
    bool too_long, cut_short, forgot;
} chat;

static void say(chat *self, const char *text) {
    display_say(self->screen, "", text);
}

static bool add_message(chat *self, const char *role, const char *content, osp_error *error) {
    json_object *message = json_object_new_object();
    return (message && !json_object_array_add(self->messages, message) &&
            !json_object_object_add(message, "role", json_object_new_string(role)) &&
            !json_object_object_add(message, "content", json_object_new_string(content))) ||
           FAIL_MEMORY(error);
}

static size_t message_count(const chat *self) {
    return json_object_array_length(self->messages) - self->first_turn;
}

static void forget_oldest(chat *self, size_t count) {
    if (count)
        json_object_array_del_idx(self->messages, self->first_turn, count);
}

static void forget_latest(chat *self) {
    json_object_array_del_idx(self->messages, json_object_array_length(self->messages) - 1, 1);
}

static bool next_row(void *context, const char **json) {
    chat *self = context;
    *json = self->asked ? NULL : json_object_to_json_string(self->row);
    self->asked = true;
    return true;
}

static bool show_text(void *context, const char *text, size_t bytes) {
    chat *self = context;
    display_clear(self->screen);
    self->screen->bar_held = true;
    return fwrite(text, 1, bytes, self->reply) == bytes &&
           output_write(self->replies, text, bytes, "");
}

static bool note_ending(void *context, const char *json) {
    chat *self = context;
    json_object *row = json_tokener_parse(json);
    const char *reason = json_object_get_string(json_object_object_get(row, "finish_reason"));
    self->too_long = reason && !strcmp(reason, "error");
    self->cut_short = reason && !strcmp(reason, "length");
    json_object_put(row);
    return true;
}

// Asks for a reply to the conversation without its oldest `left_out` messages.
static bool ask(chat *self, size_t left_out, osp_error *error) {
    json_object *shown = json_object_new_array();
    bool made = shown && !json_object_object_add(self->row, "messages", shown);
    for (size_t i = 0; made && i < json_object_array_length(self->messages); i++)
        if (i < self->first_turn || i >= self->first_turn + left_out)
            made = !json_object_array_add(
                shown, json_object_get(json_object_array_get_idx(self->messages, i)));
    self->asked = self->too_long = self->cut_short = false;
    return (made || FAIL_MEMORY(error)) &&
           osp_generate(self->engine, &(osp_rows){.next = next_row, .context = self},
                        &(osp_sink){self, note_ending, show_text}, error);
}

// A full context costs the oldest exchanges, a quarter at a time so that the cache lasts a while.
// A message that does not fit even alone costs none.
static bool generate_reply(chat *self, osp_error *error) {
    size_t left_out = 0;
    bool done;
    while (!(done = ask(self, left_out, error)) && self->too_long &&
           message_count(self) - left_out > 1)
        left_out += 2 * (1 + (message_count(self) - left_out) / 8);
    self->forgot = left_out && !self->too_long;
    if (self->forgot)
        forget_oldest(self, left_out);
    return done;
}

static bool take_turn(chat *self, const char *line, osp_error *error) {
    char *reply = NULL;
    size_t bytes;
    if (!add_message(self, "user", line, error))
        return false;
    if (!(self->reply = open_memstream(&reply, &bytes)))
        return FAIL_MEMORY(error);
    bool done = generate_reply(self, error), interrupted = signals_take_interrupt();
    bool kept = !fclose(self->reply) && (done || (interrupted && bytes));
    display_clear(self->screen);
    if (done || bytes)
        output_write(self->replies, "", 0, "\n");
    self->screen->bar_held = false;
    if (self->forgot)
        say(self, "(The context was full, so the model has forgotten the oldest exchanges.)");
    if (self->cut_short)
        say(self, "(The reply was cut short, by --max-new-tokens or by the end of the context.)");
    if (self->too_long)
        display_say(self->screen, "Your message is left out: ", error->message);
    if (!kept)
        forget_latest(self);
    done = kept ? add_message(self, "assistant", reply, error) : interrupted || self->too_long;
    free(reply);
    return done;
}

// NULL at the end of the input.
static char *read_line(const chat *self) {
    char *line = NULL;
    if (!self->typed) {
        if (getline(&line, &(size_t){0}, stdin) < 0) {
            free(line);
            return NULL;
        }
        line[strcspn(line, "\r\n")] = '\0';
        return line;
    }
    while (!(line = readline("> ")) && signals_take_interrupt())
        puts("");
    if (line && *line)
        add_history(line);
    return line;
}

static bool converse(chat *self, osp_error *error) {
    bool going = true;
    for (char *line; going && (line = read_line(self)); free(line)) {
        if (!strcmp(line, "/exit")) {
            free(line);
            break;
        }
        if (!strcmp(line, "/clear"))
            forget_oldest(self, message_count(self));
        else if (line[strspn(line, " \t")])
            going = take_turn(self, line, error);
    }
    return going;
}

bool chat_run(osp_engine *engine, const char *system, display *screen, output *replies,
              osp_error *error) {
    chat self = {.engine = engine,
                 .screen = screen,
                 .replies = replies,
                 .typed = isatty(STDIN_FILENO) && isatty(STDOUT_FILENO),
                 .row = json_object_new_object(),
                 .messages = json_object_new_array(),
                 .first_turn = system != NULL};
    (void)setlocale(LC_CTYPE, "C.UTF-8"); // the editor drops what its locale cannot spell
    signals_interrupt_only();
    if (self.typed)
        say(&self, "Ctrl-C stops a reply, /clear starts anew, and /exit or Ctrl-D ends the chat.");
    bool done = ((self.row && self.messages) || FAIL_MEMORY(error)) &&
                (!system || add_message(&self, "system", system, error)) && converse(&self, error);
    json_object_put(self.row);
    json_object_put(self.messages);
    return done;
}
