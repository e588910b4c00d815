// Loading: the settings are read first, then one of the formats, then the added tokens are
// settled. No file is ever held whole.
#pragma once

#include "base/json.h"
#include "base/path.h"
#include "text/tokenizer/parts.h"

enum { ADDED_TOKEN_LIMIT = 1 << 17, SURROUNDING_ID_LIMIT = 64 };
enum {
    NAME_BOS,
    NAME_EOS,
    NAME_UNKNOWN,
    NAME_SEPARATOR,
    NAME_PAD,
    NAME_CLASS,
    NAME_MASK,
    NAME_COUNT
};

// The files that declare added tokens. For a token in several, the last one's flags count.
typedef enum { FROM_ADDED_TOKENS_FILE, FROM_TOKENIZER, FROM_SETTINGS, FROM_NAME } token_source;

typedef struct {
    const char *text;
    int64_t stated_id; // only orders the tokens: as in `tokenizers`, a new one gets the next id
    uint16_t bytes, flags;
    token_source source;
} declared_token;

typedef struct {
    tokenizer *result;
    const char *folder;
    const gguf_file *gguf; // in its place; or NULL
    int64_t limit_bytes;
    json_object *settings;     // tokenizer_config.json, with special_tokens_map.json over it
    bool settings_list_tokens; // they have an added_tokens_decoder
    const char *family;        // the tokenizer's class; or ""
    const char *default_names[NAME_COUNT]; // for where the settings are silent; or NULL
    json_object *sections;                 // the small parts of tokenizer.json
    bool has_merges, decoder_fuses;
    int64_t early_merges_offset, early_merges_line; // of merges that precede their vocabulary
    bool finds_tokens_raw;                          // whatever their "normalized" says
    bool adds_bos, adds_eos;                        // for the formats that have no post-processor
    arena declared;                                 // declared_token
    json_stream stream;                             // the open file
    path_text path;                                 // of the latest file
    buffer left, right;
    // Bounds on the heap: for what stays until loading ends, and for the largest temporary value.
    int64_t kept_bytes, passing_bytes;
    int64_t passing_table_bytes; // of tables that are gone when loading ends
} loader;

// ---- reading.c

bool loader_has_file(const loader *self, const char *name);
typedef bool file_reader(loader *self, osp_error *error);
// Opens the folder's file as self->stream for the reader.
bool loader_read_file(loader *self, const char *name, file_reader *read, osp_error *error);
// Refuses tables that, once finished, would take more than the limit.
bool loader_check_memory(const loader *self, osp_error *error);
// Calls `read` at each value of an object, with its key in the stream, or at each item of an array.
bool loader_walk(loader *self, char bracket, file_reader *read, osp_error *error);
// Walks the object that is the whole of a file.
bool loader_read_object(loader *self, const char *name, file_reader *read, osp_error *error);
bool loader_key_is(const loader *self, const char *key);
bool loader_skip_value(loader *self, osp_error *error);
bool loader_read_value(loader *self, json_object **value, osp_error *error);
// Reads the value into `object`, under the current key.
bool loader_keep_value(loader *self, json_object *object, osp_error *error);
bool loader_read_id(loader *self, int64_t *id, osp_error *error);
// Puts the file and line before the message, and returns false.
bool loader_locate(const loader *self, osp_error *error);

// Members of an object, which may be NULL. A null counts as absent.
json_object *member(json_object *object, const char *key);
const char *member_text(json_object *object, const char *key); // "" unless it is a string
bool member_flag(json_object *object, const char *key, bool fallback);
size_t array_length(json_object *array); // 0 unless it is an array

// ---- settings.c

bool settings_read(loader *self, osp_error *error);
bool settings_family_is(const loader *self, const char *prefix);
// Reads an object such as {"content": "<s>", "special": true}; its own "id" goes before this one.
bool settings_read_added_token(loader *self, int64_t id, token_source source, osp_error *error);
// Gives the added and the named tokens their ids and flags.
bool settings_add_tokens(loader *self, osp_error *error);

// ---- The formats. Each fills the vocabulary, the rules, the components and the decoding.

bool read_tokenizer_json(loader *self, osp_error *error);
bool read_sentencepiece(loader *self, osp_error *error);
bool read_vocab_and_merges(loader *self, osp_error *error);
bool read_gguf(loader *self, osp_error *error); // which has its settings and added tokens too
bool gguf_has_tokenizer(const gguf_file *file);

// ---- scores.c

uint32_t rank_of_score(float score);
// Lists the rules of a vocabulary whose tokens have ranks. One of rank 0 takes no part.
bool add_ranked_merges(loader *self, const uint32_t *ranks, osp_error *error);

// components.c: the normalizer, pre_tokenizer, post_processor and decoder of a tokenizer.json.
bool components_build(loader *self, osp_error *error);
