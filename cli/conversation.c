// Messages are kept as JSON text, since json-c's tree would take a kilobyte for even the shortest.
#include "conversation.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define ROW_FORMAT "{\"messages\":[%s%.*s]}"
#define MESSAGE_START "{\"role\":\"%s\",\"content\":\""
#define MESSAGE_END "\"},\n"
#define ESCAPE_FORMAT "\\u%04x"

enum { ESCAPE_BYTES = 6 };

static size_t escaped_bytes(char byte) {
    return byte == '"' || byte == '\\' || byte == '\n' ? 2
           : (unsigned char)byte < ' '                 ? ESCAPE_BYTES
                                                       : 1;
}

static size_t line_bytes(const char *role, const char *text, size_t bytes) {
    size_t total = (size_t)snprintf(NULL, 0, MESSAGE_START MESSAGE_END, role);
    for (size_t i = 0; i < bytes; i++)
        total += escaped_bytes(text[i]);
    return total;
}

static void write_line(char *line, const char *role, const char *text, size_t bytes) {
    line += sprintf(line, MESSAGE_START, role);
    for (size_t i = 0; i < bytes; i++) {
        if (escaped_bytes(text[i]) == 1)
            *line++ = text[i];
        else if (escaped_bytes(text[i]) == ESCAPE_BYTES)
            line += sprintf(line, ESCAPE_FORMAT, (unsigned)text[i]);
        else
            line += sprintf(line, "\\%c", text[i] == '\n' ? 'n' : text[i]);
    }
    memcpy(line, MESSAGE_END, sizeof MESSAGE_END);
}

bool conversation_open(conversation *self, const char *system, size_t most_bytes) {
    const size_t system_bytes = system ? line_bytes("system", system, strlen(system)) : 0;
    // `turns` is twice the limit, so that a new message fits before old ones are dropped.
    *self = (conversation){.system = calloc(system_bytes + 1, 1),
                           .turns = malloc(2 * most_bytes + 1),
                           .most_bytes = most_bytes,
                           .row = malloc(sizeof ROW_FORMAT + system_bytes + most_bytes)};
    if (system && self->system)
        write_line(self->system, "system", system, strlen(system));
    return self->system && self->turns && self->row;
}

void conversation_close(conversation *self) {
    free(self->system);
    free(self->turns);
    free(self->row);
}

static size_t start_of(const conversation *self, size_t turn) {
    const char *at = self->turns;
    while (turn--)
        at = strchr(at, '\n') + 1;
    return (size_t)(at - self->turns);
}

static bool add(conversation *self, const char *role, const char *text, size_t bytes) {
    const size_t added = line_bytes(role, text, bytes);
    if (added > self->most_bytes)
        return false;
    write_line(self->turns + self->turns_bytes, role, text, bytes);
    self->turns_bytes += added;
    self->count++;
    return true;
}

bool conversation_ask(conversation *self, const char *text, size_t bytes) {
    return add(self, "user", text, bytes);
}

bool conversation_answer(conversation *self, const char *text, size_t bytes) {
    const size_t whole_count = self->count + 1;
    if (!add(self, "assistant", text, bytes))
        conversation_forget_oldest(self, self->count);
    while (self->turns_bytes > self->most_bytes)
        conversation_forget_oldest(self, 2);
    return self->count == whole_count;
}

void conversation_forget_oldest(conversation *self, size_t count) {
    const size_t start = start_of(self, count);
    memmove(self->turns, self->turns + start, self->turns_bytes - start);
    self->turns_bytes -= start;
    self->count -= count;
}

void conversation_forget_latest(conversation *self) {
    self->turns_bytes = start_of(self, --self->count);
}

const char *conversation_row(conversation *self, size_t left_out) {
    const size_t start = start_of(self, left_out), bytes = self->turns_bytes - start;
    if (bytes > self->most_bytes)
        return NULL;
    sprintf(self->row, ROW_FORMAT, self->system, (int)(bytes - strlen(",\n")), self->turns + start);
    return self->row;
}
