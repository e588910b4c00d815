// Ids to text, one at a time. A token becomes bytes, and bytes are let out as whole characters.
#include "text/tokenizer/characters.h"
#include "text/tokenizer/parts.h"

#include <stdlib.h>
#include <string.h>

typedef struct {
    const decoding_rules *rules;
    token_decoder *state;
    buffer *text; // NULL while the prompt goes by
    bool raw;     // bytes are let out as they are
} writer;

static void write_character(const writer *self, const void *character, size_t bytes) {
    bool dropped =
        self->rules->drop_leading_space && !self->state->wrote && *(const char *)character == ' ';
    self->state->wrote = true;
    if (self->text && !dropped)
        buffer_append(self->text, character, bytes);
}

// A byte-level decoder replaces a broken character; byte fallback replaces each of its bytes.
static void abandon_pending(const writer *self) {
    int count = self->state->pending_count;
    for (int i = 0; i < (self->rules->byte_level ? count > 0 : count); i++)
        write_character(self, "\xef\xbf\xbd", 3);
    self->state->pending_count = 0;
}

static void write_byte(const writer *self, uint8_t byte) {
    token_decoder *state = self->state;
    if (self->raw) {
        buffer_append_byte(self->text, (char)byte);
        return;
    }
    if (state->pending_count &&
        !character_may_continue(state->pending_count == 1 ? state->pending[0] : 0, byte))
        abandon_pending(self);
    state->pending[state->pending_count++] = byte;
    uint8_t lead = state->pending[0];
    if (!character_may_begin(lead)) {
        abandon_pending(self);
    } else if (state->pending_count == character_bytes((char)lead)) {
        write_character(self, state->pending, state->pending_count);
        state->pending_count = 0;
    }
}

// An added token may hold characters from outside the alphabet; then all of it is plain text.
static bool is_byte_level(const char *token, size_t bytes) {
    for (size_t at = 0; at < bytes; at += character_bytes(token[at]))
        if (byte_level_read(character_at(token + at)) < 0)
            return false;
    return true;
}

static void write_plain(const writer *self, const char *token, size_t bytes) {
    const char *marker = self->rules->marker;
    size_t marker_bytes = marker ? strlen(marker) : 0;
    for (size_t at = 0; at < bytes;) {
        bool is_marker = marker && !strncmp(token + at, marker, marker_bytes);
        if (!is_marker)
            write_byte(self, (uint8_t)token[at]);
        else if (self->state->started || !self->rules->drop_leading_markers)
            write_byte(self, ' ');
        at += is_marker ? marker_bytes : 1;
    }
}

static void write_token(const tokenizer *self, writer output, int32_t id) {
    token_decoder *decoder = output.state;
    if (id < 0 || id >= self->facts.vocabulary_size)
        return;
    const token_entry *entry = vocabulary_entry(&self->tokens, id);
    if (!entry->bytes || entry->flags & TOKEN_SILENT ||
        (decoder->skip_special && entry->flags & TOKEN_SPECIAL))
        return;
    size_t bytes;
    const char *token = vocabulary_decoded_text(&self->tokens, id, &bytes);
    if (self->decoding.join_with_spaces && decoder->started)
        write_byte(&output, ' ');
    if (entry->flags & TOKEN_VERBATIM)
        for (size_t at = 0; at < bytes; at++)
            write_byte(&output, (uint8_t)token[at]);
    else if (self->decoding.byte_tokens && entry->flags & TOKEN_BYTE)
        write_byte(&output, (uint8_t)strtol(token + 1, NULL, 16));
    else if (self->decoding.byte_level && is_byte_level(token, bytes))
        for (size_t at = 0; at < bytes; at += character_bytes(token[at]))
            write_byte(&output, (uint8_t)byte_level_read(character_at(token + at)));
    else
        write_plain(&output, token, bytes);
    decoder->started = true;
}

void token_decoder_push(const tokenizer *self, token_decoder *decoder, int32_t id, buffer *text) {
    write_token(self, (writer){&self->decoding, decoder, text, false}, id);
}

token_decoder token_decoder_begin(const tokenizer *self, const int32_t *prompt, int64_t count,
                                  bool skip_special) {
    token_decoder decoder = {.skip_special = skip_special};
    for (int64_t i = 0; i < count; i++)
        token_decoder_push(self, &decoder, prompt[i], NULL);
    return decoder;
}

void token_decoder_finish(const tokenizer *self, token_decoder *decoder, buffer *text) {
    abandon_pending(&(writer){&self->decoding, decoder, text, false});
}

void tokenizer_append_bytes(const tokenizer *self, int32_t id, buffer *bytes) {
    write_token(self, (writer){&self->decoding, &(token_decoder){.started = true}, bytes, true},
                id);
}

int64_t tokenizer_spelling_bytes(const tokenizer *self) {
    return self->tokens.text.used_bytes +
           self->decoding.join_with_spaces * self->facts.vocabulary_size;
}

bool tokenizer_is_added(const tokenizer *self, int32_t id) {
    return id >= 0 && id < self->facts.vocabulary_size &&
           vocabulary_entry(&self->tokens, id)->flags &
               (TOKEN_ADDED | TOKEN_SPECIAL | TOKEN_USER_SYMBOL);
}
