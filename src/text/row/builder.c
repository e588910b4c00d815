#include "text/row/builder.h"

#include "base/utf8.h"

// How far back from a cut in a text the tokens might differ from those of the whole text.
enum { CUT_MARGIN_IDS = 256 };

// ---- Ids and labels

void label_remaining_ids(row_builder *self, bool targets) {
    buffer *labels = &self->row->labels;
    int64_t first = BUFFER_COUNT(labels, int32_t), count = id_count(self) - first;
    int32_t *fresh = self->for_training ? buffer_extend(labels, (size_t)count * ID_BYTES) : NULL;
    for (int64_t i = 0; fresh && i < count; i++)
        fresh[i] = targets ? ids_of(self)[first + i] : NO_TARGET;
}

static void drop_ids(row_builder *self, int64_t first, int64_t count) {
    buffer *ids = &self->row->ids;
    if (count)
        memmove(ids_of(self) + first, ids_of(self) + first + count,
                ids->size - (size_t)(first + count) * ID_BYTES);
    buffer_truncate(ids, ids->size - (size_t)count * ID_BYTES);
}

static bool has_ids_at(const row_builder *self, int64_t at, token_list list) {
    return list.count && at >= 0 && at + list.count <= id_count(self) &&
           !memcmp(ids_of(self) + at, list.ids, (size_t)list.count * ID_BYTES);
}

void append_closing(row_builder *self, token_list list) {
    if (!has_ids_at(self, id_count(self) - list.count, list))
        buffer_append(&self->row->ids, list.ids, (size_t)list.count * ID_BYTES);
}

static void prepend_id(buffer *ids, int32_t id) {
    if (!buffer_extend(ids, ID_BYTES))
        return;
    memmove(ids->data + ID_BYTES, ids->data, ids->size - ID_BYTES);
    memcpy(ids->data, &id, ID_BYTES);
}

void prepend_opening(row_builder *self) {
    const token_list before = self->facts->before;
    if (has_ids_at(self, 0, before))
        return;
    for (int i = before.count - 1; i >= 0; i--) {
        prepend_id(&self->row->ids, before.ids[i]);
        if (self->for_training)
            prepend_id(&self->row->labels, NO_TARGET);
    }
}

bool append_eos(row_builder *self, osp_error *error) {
    const int32_t *eos = &self->facts->eos;
    if (*eos == TOKEN_NONE)
        return FAIL(error, OSP_ERROR_INPUT,
                    "the tokenizer has no token to end a row with; set eos_token in the model's "
                    "tokenizer_config.json");
    append_closing(self, (token_list){eos, 1});
    label_remaining_ids(self, true);
    return true;
}

// ---- Text

static tokenizer_input beginning_of(tokenizer_input whole, int64_t bytes) {
    if ((int64_t)whole.bytes <= bytes)
        return whole;
    for (whole.bytes = (size_t)bytes; utf8_is_continuation(whole.text[whole.bytes]);)
        whole.bytes--;
    while (whole.plain_count && whole.plain[whole.plain_count - 1].begin >= whole.bytes)
        whole.plain_count--;
    return whole;
}

bool append_text(row_builder *self, tokenizer_input whole, bool with_offsets, osp_error *error) {
    int64_t before = id_count(self), enough = min64(self->max_length, GIB) + CUT_MARGIN_IDS;
    for (int64_t bytes = 6 * enough;; bytes *= 2) {
        tokenizer_input part = beginning_of(whole, bytes);
        drop_ids(self, before, id_count(self) - before);
        buffer_truncate(&self->offsets, 0);
        if (!allow_briefly(&self->memory, TOKENIZER_BYTES_PER_INPUT_BYTE * (int64_t)part.bytes,
                           error) ||
            !tokenizer_encode(self->tokenizing->worker, &part, &self->row->ids,
                              with_offsets ? &self->offsets : NULL, error))
            return false;
        self->covered_bytes = part.bytes;
        if (part.bytes == whole.bytes || id_count(self) - before > enough)
            return allow(&self->memory, HELD_BYTES_PER_ID * (id_count(self) - before), error);
    }
}

bool append_opening_text(row_builder *self, tokenizer_input text, osp_error *error) {
    token_list before = self->facts->before;
    buffer_append(&self->row->ids, before.ids, (size_t)before.count * ID_BYTES);
    if (!append_text(self, text, false, error))
        return false;
    if (has_ids_at(self, before.count, before))
        drop_ids(self, 0, before.count);
    return true;
}

static bool find_start(text_worker *self, osp_error *error) {
    buffer alone = {0}, later = {0};
    bool ok = tokenizer_encode(self->worker, &(tokenizer_input){.text = "a", .bytes = 1}, &alone,
                               NULL, error) &&
              tokenizer_encode(self->worker, &(tokenizer_input){.text = "\na", .bytes = 2}, &later,
                               NULL, error);
    bool same =
        alone.size <= later.size &&
        !memcmp(buffer_text(&alone), buffer_text(&later) + later.size - alone.size, alone.size);
    if (ok)
        self->start = same ? START_PLAIN : START_MARKED;
    buffer_free(&alone);
    buffer_free(&later);
    return ok;
}

// Some tokenizers put a space before every text, which is wrong for one that continues another. So
// a line break is put first to attract that space, and its tokens are then dropped.
bool append_further_text(row_builder *self, tokenizer_input text, osp_error *error) {
    if (self->tokenizing->start == START_UNKNOWN && !find_start(self->tokenizing, error))
        return false;
    if (self->tokenizing->start == START_PLAIN)
        return append_text(self, text, false, error);
    buffer led = {0};
    int64_t first = id_count(self), leading = 0;
    if (!allow(&self->memory, (int64_t)text.bytes, error))
        return false;
    buffer_append_text(&led, "\n");
    buffer_append(&led, text.text, text.bytes);
    bool ok =
        buffer_check(&led, error) &&
        append_text(self, (tokenizer_input){.text = led.data, .bytes = led.size}, true, error);
    buffer_free(&led);
    if (!ok)
        return false;
    const int32_t *offsets = BUFFER_ITEMS(&self->offsets, int32_t);
    int64_t count = id_count(self) - first;
    while (leading < count && offsets[leading] == 0)
        leading++;
    bool apart = leading < count && offsets[leading] == 1;
    drop_ids(self, first, apart ? leading : count);
    return apart || append_text(self, text, false, error);
}
