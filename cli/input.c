#include "input.h"

#include "signals.h"

#include <errno.h>
#include <poll.h>
#include <string.h>
#include <unistd.h>

enum { BYTE_ORDER_MARK = 0xfeff };

// False if no input came before the timeout, a signal or the end of the file.
static bool read_more(input *self, int milliseconds) {
    if (self->ended || poll(&(struct pollfd){STDIN_FILENO, POLLIN, 0}, 1, milliseconds) <= 0)
        return false;
    memmove(self->data, self->data + self->start, self->end - self->start);
    self->end -= self->start;
    self->start = 0;
    const ssize_t got = read(STDIN_FILENO, self->data + self->end, sizeof self->data - self->end);
    if (got > 0)
        self->end += (size_t)got;
    else
        self->ended = !got || (errno != EINTR && errno != EAGAIN);
    return got > 0;
}

// Whether the buffered bytes are only the start of a UTF-8 character.
static bool is_unfinished(const input *self) {
    const unsigned char *held = (const unsigned char *)self->data + self->start;
    const size_t bytes = self->end - self->start;
    if (bytes && bytes >= 1u + (*held >= 0xc0) + (*held >= 0xe0) + (*held >= 0xf0))
        return false;
    for (size_t i = 1; i < bytes; i++)
        if ((held[i] & 0xc0) != 0x80)
            return false;
    return true;
}

int32_t input_next(input *self) {
    while (!self->ended && is_unfinished(self))
        if (signals_wait_to_read(STDIN_FILENO))
            read_more(self, 0);
        else
            return INPUT_INTERRUPTED;
    if (self->start == self->end)
        return INPUT_ENDED;
    const character next = character_at(self->data + self->start, self->end - self->start);
    self->start += next.bytes;
    return next.code;
}

int input_peek(input *self, int milliseconds) {
    if (self->start == self->end && !read_more(self, milliseconds))
        return -1;
    return (unsigned char)self->data[self->start];
}

bool input_accept(input *self, const char *text, int milliseconds) {
    size_t taken = 0;
    for (; text[taken]; taken++)
        if ((self->start + taken == self->end && !read_more(self, milliseconds)) ||
            self->data[self->start + taken] != text[taken])
            return false;
    self->start += taken;
    return true;
}

void message_clear(message *self) {
    *self = (message){.text = self->text, .most_bytes = self->most_bytes};
    self->text[0] = '\0';
}

void message_append(message *self, const char *text, size_t bytes) {
    self->too_long |= bytes > self->most_bytes - self->bytes;
    if (self->too_long)
        return;
    memcpy(self->text + self->bytes, text, bytes);
    self->bytes += bytes;
    self->text[self->bytes] = '\0';
}

// CR and LF each end a line, so CRLF gives an extra empty one.
bool input_read_line(input *self, message *line) {
    message_clear(line);
    for (int32_t code; (code = input_next(self)) != '\n' && code != '\r';) {
        if (code == INPUT_INTERRUPTED)
            return false;
        if (code == INPUT_ENDED)
            return line->bytes > 0;
        if (code == BYTE_ORDER_MARK && !line->bytes)
            continue;
        char text[LONGEST_CHARACTER_BYTES];
        line->mended |= code == NOT_UTF8;
        message_append(line, text,
                       character_write(code == NOT_UTF8 ? REPLACEMENT_CHARACTER : code, text));
    }
    return true;
}
