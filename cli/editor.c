// libedit edits one line, and knows nothing of pastes. So it gets its keys from next_key, which
// ends its line at each line break of a paste, and notes that the message goes on.
#include "editor.h"

#include "signals.h"

#include <histedit.h>
#include <locale.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <termios.h>
#include <unistd.h>

// Bracketed paste: once asked, a terminal puts what is pasted between two marks.
#define BRACKETS_ON "\033[?2004h"
#define BRACKETS_OFF "\033[?2004l"
#define PASTE_BEGINS "[200~"
#define PASTE_ENDS "[201~"

enum {
    ESCAPE = '\033',
    QUOTE_NEXT = 'V' & 0x1f,
    NO_BREAK_SPACE = 0xa0,
    // libedit takes time and memory with the length of its line, so a longer one comes in pieces.
    LONGEST_PIECE = 4096,
    HISTORY_LINES = 64,
    // Keys that come closer together than a burst were pasted, not typed. On a slow link, a paste
    // may pause for as long as PASTE_MILLISECONDS.
    BURST_MILLISECONDS = 25,
    PASTE_MILLISECONDS = 200,
};

typedef enum { ENDS_MESSAGE, ENDS_LINE, ENDS_PIECE, INTERRUPTED } ending;

struct editor {
    EditLine *line;
    History *history;
    input *keys;
    FILE *screen;
    message *typed;
    ending ending; // of the latest line
    bool pasting;
    bool marks_pastes; // the terminal has sent a bracketed paste
    wchar_t quoted;    // the key to follow QUOTE_NEXT
};

// ---- The terminal, which is left as it was found, whatever ends or suspends the chat

static const int leaving_signals[] = {SIGHUP, SIGQUIT, SIGTERM, SIGTSTP};
static struct termios found_modes;
static int brackets_descriptor; // -1 if the terminal takes no escape sequences

static void set_terminal(const struct termios *modes, const char *brackets) {
    tcsetattr(STDIN_FILENO, TCSANOW, modes);
    const ssize_t written = write(brackets_descriptor, brackets, strlen(brackets));
    (void)written;
}

static void on_leaving(int number) {
    struct termios own_modes;
    struct sigaction own_action;
    tcgetattr(STDIN_FILENO, &own_modes);
    set_terminal(&found_modes, BRACKETS_OFF);
    sigaction(number, &(struct sigaction){.sa_handler = SIG_DFL}, &own_action);
    raise(number);
    sigaction(number, &own_action, NULL); // after Ctrl-Z and fg
    set_terminal(&own_modes, BRACKETS_ON);
}

static void on_resize(int number) {
    (void)number; // it only has to end the wait for a key
}

static void handle_leaving(void (*handler)(int)) {
    const struct sigaction action = {.sa_handler = handler, .sa_flags = SA_RESTART | SA_NODEFER};
    for (size_t i = 0; i < sizeof leaving_signals / sizeof *leaving_signals; i++)
        sigaction(leaving_signals[i], &action, NULL);
}

// The terminal stays raw between messages too, or it would cut what is pasted during a reply.
static void take_terminal(editor *self) {
    const char *kind = getenv("TERM");
    struct termios modes;
    brackets_descriptor = kind && !strcmp(kind, "dumb") ? -1 : fileno(self->screen);
    handle_leaving(on_leaving);
    sigaction(SIGWINCH, &(struct sigaction){.sa_handler = on_resize, .sa_flags = SA_RESTART}, NULL);
    el_set(self->line, EL_SETTY, "-x", "-icanon", "-echo", "-icrnl", NULL);
    el_set(self->line, EL_SETTY, "-d", "-icrnl", "-inlcr", NULL);
    tcgetattr(STDIN_FILENO, &modes);
    set_terminal(&modes, BRACKETS_ON);
}

// ---- Keys

static editor *editor_of(EditLine *line) {
    editor *self;
    el_get(line, EL_CLIENTDATA, &self);
    return self;
}

static bool take_paste_mark(editor *self) {
    const int wait = self->pasting ? PASTE_MILLISECONDS : BURST_MILLISECONDS;
    if (!input_accept(self->keys, self->pasting ? PASTE_ENDS : PASTE_BEGINS, wait))
        return false;
    self->pasting = !self->pasting;
    return self->marks_pastes = true;
}

// Without bracketed paste, a line break counts as pasted if more text follows it faster than anyone
// types.
static ending judge_line_break(editor *self, int32_t code) {
    const bool after_lines = self->typed->bytes > 0;
    const int wait = self->pasting || after_lines ? PASTE_MILLISECONDS : BURST_MILLISECONDS;
    if (self->marks_pastes && !self->pasting)
        return ENDS_MESSAGE;
    int next = input_peek(self->keys, wait);
    if (code == '\r' && next == '\n' && input_next(self->keys) == '\n')
        next = input_peek(self->keys, wait);
    const bool text_follows = next >= ' ' || next == '\t' || next == '\r' || next == '\n';
    return self->pasting || text_follows ? ENDS_LINE : ENDS_MESSAGE;
}

// Returns a character, or a line break with self->ending set, or INPUT_ENDED.
static int32_t next_character(editor *self) {
    for (;;) {
        const int32_t code = input_next(self->keys);
        if (code == INPUT_INTERRUPTED && signals_take_interrupt()) {
            self->ending = INTERRUPTED;
            self->pasting = false;
            return INPUT_ENDED;
        }
        if (code == INPUT_INTERRUPTED) {
            el_resize(self->line);
            el_set(self->line, EL_REFRESH);
        } else if (code == '\r' || code == '\n') {
            self->ending = judge_line_break(self, code);
            if (!self->typed->too_long || self->ending == ENDS_MESSAGE)
                return '\n';
            self->ending = ENDS_MESSAGE;
        } else if (code == INPUT_ENDED ||
                   (!(code == ESCAPE && take_paste_mark(self)) && !self->typed->too_long)) {
            return code;
        }
    }
}

static int next_key(EditLine *line, wchar_t *key) {
    editor *self = editor_of(line);
    if ((*key = self->quoted)) {
        self->quoted = 0;
        return 1;
    }
    if (el_wline(line)->lastchar - el_wline(line)->buffer >= LONGEST_PIECE) {
        self->ending = ENDS_PIECE;
        *key = '\n';
        return 1;
    }
    *key = next_character(self);
    if (*key == INPUT_ENDED)
        return *key = 0;
    if (*key == NOT_UTF8 || (!*key && self->pasting)) {
        self->typed->mended = true;
        *key = REPLACEMENT_CHARACTER;
    }
    // What would edit the line if it were typed is text when it is pasted.
    if (*key != '\n' && *key != '\t' &&
        (*key == NO_BREAK_SPACE || (self->pasting && character_is_control(*key)))) {
        self->quoted = *key;
        *key = QUOTE_NEXT;
    }
    return 1;
}

static const char *prompt_of(EditLine *line) {
    return editor_of(line)->typed->bytes ? "| " : "> ";
}

// ---- Messages

bool editor_read(editor *self, message *typed) {
    self->typed = typed;
    message_clear(typed);
    const char *text;
    do {
        int bytes = 0;
        self->ending = ENDS_MESSAGE;
        el_resize(self->line);
        if (!(text = el_gets(self->line, &bytes)))
            fputc('\n', self->screen);
        else
            message_append(typed, text, (size_t)bytes - (self->ending != ENDS_LINE));
    } while (text && self->ending != ENDS_MESSAGE);
    fflush(self->screen);
    if (self->ending == INTERRUPTED)
        message_clear(typed);
    if (typed->bytes && typed->bytes < LONGEST_PIECE && !typed->too_long)
        history(self->history, &(HistEvent){0}, H_ENTER, typed->text);
    return text || typed->bytes || self->ending == INTERRUPTED;
}

editor *editor_open(input *keys, FILE *screen) {
    editor *self = calloc(1, sizeof *self);
    if (!self)
        return NULL;
    (void)setlocale(LC_CTYPE, "C.UTF-8"); // libedit drops what its locale cannot spell
    tcgetattr(STDIN_FILENO, &found_modes);
    *self = (editor){.history = history_init(), .keys = keys, .screen = screen};
    if (!self->history || !(self->line = el_init("overspill", stdin, screen, stderr))) {
        editor_close(self);
        return NULL;
    }
    history(self->history, &(HistEvent){0}, H_SETSIZE, HISTORY_LINES);
    el_set(self->line, EL_CLIENTDATA, self);
    el_set(self->line, EL_HIST, history, self->history);
    el_set(self->line, EL_PROMPT, prompt_of);
    el_set(self->line, EL_GETCFN, next_key);
    el_set(self->line, EL_EDITOR, "emacs");
    el_set(self->line, EL_BIND, "^R", "em-inc-search-prev", NULL);
    el_set(self->line, EL_BIND, "\\e[3~", "ed-delete-next-char", NULL);
    el_set(self->line, EL_BIND, "\\e[1;5C", "em-next-word", NULL);
    el_set(self->line, EL_BIND, "\\e[1;5D", "ed-prev-word", NULL);
    el_source(self->line, NULL);
    el_set(self->line, EL_BIND, "^I", "ed-insert", NULL);
    take_terminal(self);
    return self;
}

void editor_close(editor *self) {
    if (!self)
        return;
    if (self->line) {
        el_end(self->line);
        set_terminal(&found_modes, BRACKETS_OFF);
        handle_leaving(SIG_DFL);
    }
    if (self->history)
        history_end(self->history);
    free(self);
}
