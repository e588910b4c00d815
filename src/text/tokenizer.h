// Text to token ids and back, as transformers' AutoTokenizer does it for a model folder, and as
// llama.cpp does it for a GGUF file.
// A loaded tokenizer never changes, so threads share it; each encodes through its own worker.
#pragma once

#include "base/buffer.h"
#include "formats/gguf.h"

typedef struct tokenizer tokenizer;
typedef struct tokenizer_worker tokenizer_worker;

enum {
    TOKEN_NONE = -1,
    EOS_ID_LIMIT = 32,                    // that a model's eos_token_id may list
    TOKENIZER_TEXT_LIMIT_BYTES = 1 << 28, // of one text to encode
    // A worker holds at most TOKENIZER_WORKER_BYTES, and while it encodes a text, this much more
    // for each of the text's bytes, ids and offsets included. A text that would need more, because
    // the normalizer multiplies its length, is refused.
    TOKENIZER_WORKER_BYTES = 1 << 20,
    TOKENIZER_BYTES_PER_INPUT_BYTE = 64,
};

typedef struct {
    const int32_t *ids;
    int count;
} token_list;

typedef struct {
    const char *name; // as templates spell it: "bos_token", "eos_token", "pad_token", ...
    const char *text;
} named_token;

typedef struct {
    int32_t vocabulary_size;  // the largest id, plus one
    int32_t bos, eos;         // or TOKEN_NONE
    token_list before, after; // what transformers' add_special_tokens=True puts around a text
    const named_token *named; // those that the folder sets
    int named_count;
    bool guesses_splits; // a GGUF file names no pre-tokenizer
    // Upper bounds on resident memory that depend on the folder's files alone. The peak is that of
    // loading, and includes what stays held.
    int64_t held_bytes, peak_bytes;
} tokenizer_facts;

// Reads tokenizer.json, else tokenizer.model, else vocab.json with merges.txt. A folder with none
// of them is no error: *loaded is then NULL. Gives up, with OSP_ERROR_BUDGET, as soon as the
// tables alone are known to need more than `limit_bytes`.
bool tokenizer_load(const char *folder, int64_t limit_bytes, tokenizer **loaded, osp_error *error);
// The same from a GGUF file's metadata. A kind of tokenizer that is not known here is an
// OSP_ERROR_UNSUPPORTED.
bool tokenizer_load_gguf(const gguf_file *file, int64_t limit_bytes, tokenizer **loaded,
                         osp_error *error);
void tokenizer_free(tokenizer *self); // NULL is allowed
const tokenizer_facts *tokenizer_describe(const tokenizer *self);
// Whether decoding with `skip_special` leaves the id out.
bool tokenizer_is_special(const tokenizer *self, int32_t id);
// Whether its text is always this one token, and never made of others.
bool tokenizer_is_added(const tokenizer *self, int32_t id);

// ---- Encoding

typedef struct {
    size_t begin, end;
} byte_range;

typedef struct {
    const char *text; // UTF-8; anything else is an error
    size_t bytes;
    // A special token that overlaps one of these ranges stays plain text. Ascending and disjoint.
    const byte_range *plain;
    int64_t plain_count;
} tokenizer_input;

bool tokenizer_worker_create(const tokenizer *shared, tokenizer_worker **worker, osp_error *error);
void tokenizer_worker_free(tokenizer_worker *worker); // NULL is allowed

// Appends the text's ids to `ids`, as int32_t, with nothing put before or after them. Unless
// `offsets` is NULL it gets an int32_t for each id: the byte of the text at which the token begins.
// Offsets never decrease, so a token ends where the next one begins. Text that the tokenizer
// inserts, such as a leading space, has the offset of what follows it.
bool tokenizer_encode(tokenizer_worker *worker, const tokenizer_input *input, buffer *ids,
                      buffer *offsets, osp_error *error);

// ---- Decoding

// The state of one row. It owns nothing and may be copied.
typedef struct {
    bool skip_special;
    bool started, wrote; // a token has been seen; a character has come of it
    uint8_t pending_count;
    uint8_t pending[4]; // the start of a character that the next token may finish
} token_decoder;

// A decoder for the text that follows `prompt`, which may be empty.
token_decoder token_decoder_begin(const tokenizer *self, const int32_t *prompt, int64_t count,
                                  bool skip_special);
// Appends the whole characters that the id completes; broken ones become U+FFFD. An id outside the
// vocabulary appends nothing. The caller checks `text` for lack of memory.
void token_decoder_push(const tokenizer *self, token_decoder *decoder, int32_t id, buffer *text);
// At the end of a row, appends U+FFFD for a character left unfinished.
void token_decoder_finish(const tokenizer *self, token_decoder *decoder, buffer *text);

// Appends the bytes that the id stands for in the midst of a text, whole characters or not.
void tokenizer_append_bytes(const tokenizer *self, int32_t id, buffer *bytes);
// At least as many as that appends for all ids together.
int64_t tokenizer_spelling_bytes(const tokenizer *self);
