#include "text/row/display.h"

#include "text/encoder.h"

#include <inttypes.h>

// What the brief form keeps at each end. A stretch is a run of targets, or of other tokens.
enum { KEPT_TOKENS = 20, KEPT_STRETCHES = 2 };

typedef struct {
    const tokenizer *words;
    labelled_row row;
    token_decoder decoder;
    buffer *text;
} printer;

// Nothing comes before the first token to predict it.
static bool is_target(labelled_row row, int64_t at) {
    return at && row.labels[at] != NO_TARGET;
}

static int64_t stretch_end(labelled_row row, int64_t begin) {
    int64_t end = begin + 1;
    while (end < row.length && is_target(row, end) == is_target(row, begin))
        end++;
    return end;
}

static void print_id(printer *self, int32_t id) {
    if (self->words && id < tokenizer_describe(self->words)->vocabulary_size)
        token_decoder_push(self->words, &self->decoder, id, self->text);
    else
        buffer_format(self->text, "<%" PRId32 ">", id);
}

static void print_tokens(printer *self, int64_t begin, int64_t end) {
    const labelled_row row = self->row;
    for (int64_t at = begin; at < end; at++) {
        print_id(self, row.ids[at]);
        if (is_target(row, at) && row.labels[at] != row.ids[at]) {
            buffer_append_text(self->text, "→");
            print_id(self, row.labels[at]);
        }
    }
}

// The tokens are still decoded, since a character may begin among them.
static void pass_over(printer *self, int64_t begin, int64_t end) {
    for (int64_t at = begin; self->words && at < end; at++)
        token_decoder_push(self->words, &self->decoder, self->row.ids[at], NULL);
}

static void print_stretch(printer *self, int64_t begin, int64_t end, bool briefly) {
    const bool marked = is_target(self->row, begin);
    buffer_append_text(self->text, marked ? "⟦" : "");
    if (briefly && end - begin > 2 * (int64_t)KEPT_TOKENS) {
        print_tokens(self, begin, begin + KEPT_TOKENS);
        buffer_append_text(self->text, " … ");
        pass_over(self, begin + KEPT_TOKENS, end - KEPT_TOKENS);
        begin = end - KEPT_TOKENS;
    }
    print_tokens(self, begin, end);
    if (self->words && end == self->row.length)
        token_decoder_finish(self->words, &self->decoder, self->text);
    buffer_append_text(self->text, marked ? "⟧" : "");
}

static void print_row(printer self, bool briefly) {
    int64_t stretches = 0;
    for (int64_t at = 0; at < self.row.length; at = stretch_end(self.row, at))
        stretches++;
    for (int64_t i = 0, at = 0; i < stretches; i++) {
        const int64_t end = stretch_end(self.row, at);
        if (!briefly || i < KEPT_STRETCHES || i >= stretches - KEPT_STRETCHES) {
            print_stretch(&self, at, end, briefly);
        } else {
            buffer_append_text(self.text, i == KEPT_STRETCHES ? " … " : "");
            pass_over(&self, at, end);
        }
        at = end;
    }
}

int64_t row_count_targets(labelled_row row) {
    int64_t targets = 0;
    for (int64_t at = 0; at < row.length; at++)
        targets += is_target(row, at);
    return targets;
}

void row_display(const tokenizer *words, labelled_row row, buffer *text) {
    print_row((printer){words, row, .text = text}, false);
}

void row_display_briefly(const tokenizer *words, labelled_row row, buffer *text) {
    buffer lines = {0};
    print_row((printer){words, row, .text = &lines}, true);
    for (size_t at = 0; at < lines.size; at++)
        if (lines.data[at] == '\n' || !lines.data[at])
            buffer_append_text(text, lines.data[at] ? "\\n" : "\\x00");
        else
            buffer_append_byte(text, lines.data[at]);
    text->failed |= lines.failed;
    buffer_free(&lines);
}
