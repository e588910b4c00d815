// SentencePiece's tokenizer.model: a protocol buffer with the pieces, then the trainer's and the
// normalizer's settings.
#include "base/number.h"
#include "base/utf8.h"
#include "text/tokenizer/characters.h"
#include "text/tokenizer/loader.h"

#include <string.h>

// Field numbers and values of sentencepiece_model.proto.
enum { MODEL_PIECE = 1, MODEL_TRAINER = 2, MODEL_NORMALIZER = 3 };
enum { PIECE_TEXT = 1, PIECE_SCORE = 2, PIECE_TYPE = 3 };
enum { TYPE_NORMAL = 1, TYPE_UNKNOWN = 2, TYPE_CONTROL = 3, TYPE_USER_DEFINED = 4 };
enum {
    TRAINER_ALGORITHM = 3,
    TRAINER_SPACE_AS_SUFFIX = 24,
    TRAINER_BYTE_FALLBACK = 35,
    TRAINER_BOS_ID = 41,
    TRAINER_EOS_ID = 42,
};
enum { ALGORITHM_UNIGRAM = 1, ALGORITHM_BPE = 2 };
enum {
    NORMALIZER_CHARACTER_MAP = 2,
    NORMALIZER_DUMMY_PREFIX = 3,
    NORMALIZER_REMOVE_SPACES = 4,
    NORMALIZER_ESCAPE_SPACES = 5,
};
enum { WIRE_NUMBER = 0, WIRE_64_BITS = 1, WIRE_BYTES = 2, WIRE_32_BITS = 5 };

typedef struct {
    loader *load;
    FILE *file;
    int64_t position;
    bool broken, has_normalizer;
    arena ranks; // uint32_t by id; 0 for a piece that takes no part in merges
    uint64_t algorithm, bos, eos;
    bool space_as_suffix, character_map, dummy_prefix, remove_spaces, escape_spaces;
} proto_reader;

// ---- The wire format

typedef struct {
    uint64_t number;
    uint64_t value; // a number's, or the length of the bytes that follow
    int64_t end;
} field;

static int read_byte(proto_reader *self) {
    int byte = getc_unlocked(self->file);
    self->position++;
    self->broken |= byte == EOF;
    return byte == EOF ? 0 : byte;
}

static uint64_t read_number(proto_reader *self) {
    uint64_t value = 0;
    for (int shift = 0; shift < 64; shift += 7) {
        int byte = read_byte(self);
        value |= (uint64_t)(byte & 0x7f) << shift;
        if (byte < 0x80)
            return value;
    }
    self->broken = true;
    return 0;
}

// Skips what is left of `current`, which begins zeroed, and reads the head of the next field of a
// message. False at the message's end, and once the file is broken.
static bool next_field(proto_reader *self, int64_t message_end, field *current) {
    while (self->position < current->end && !self->broken)
        read_byte(self);
    if (self->broken || self->position >= message_end)
        return false;
    uint64_t tag = read_number(self), wire = tag & 7;
    *current = (field){.number = tag >> 3};
    if (wire == WIRE_NUMBER || wire == WIRE_BYTES)
        current->value = read_number(self);
    else if (wire == WIRE_32_BITS || wire == WIRE_64_BITS)
        for (int shift = 0; shift < (wire == WIRE_32_BITS ? 32 : 64); shift += 8)
            current->value |= (uint64_t)read_byte(self) << shift;
    else
        self->broken = true;
    uint64_t bytes = wire == WIRE_BYTES ? current->value : 0;
    self->broken |=
        self->position > message_end || bytes > (uint64_t)(message_end - self->position);
    current->end = self->broken ? 0 : self->position + (int64_t)bytes;
    return !self->broken;
}

// ---- Messages

static bool read_piece(proto_reader *self, int64_t end, osp_error *error) {
    char text[TOKEN_LIMIT_BYTES + 1];
    size_t bytes = 0;
    uint64_t type = TYPE_NORMAL;
    float score = 0;
    for (field part = {0}; next_field(self, end, &part);) {
        if (part.number == PIECE_TEXT)
            for (bytes = 0; bytes < sizeof text && self->position < part.end;)
                text[bytes++] = (char)read_byte(self);
        else if (part.number == PIECE_SCORE)
            score = float_from_bits((uint32_t)part.value);
        else if (part.number == PIECE_TYPE)
            type = part.value;
    }
    tokenizer *result = self->load->result;
    int32_t id = vocabulary_size(&result->tokens);
    if (!vocabulary_set(&result->tokens, id, text, bytes, error))
        return false;
    self->broken |= !bytes || utf8_valid_bytes(text, bytes) < bytes;
    *(uint32_t *)arena_take(&self->ranks, sizeof(uint32_t), 1) =
        type == TYPE_NORMAL ? rank_of_score(score) : 0;
    vocabulary_entry(&result->tokens, id)->flags = type == TYPE_CONTROL || type == TYPE_UNKNOWN
                                                       ? TOKEN_ADDED | TOKEN_SPECIAL
                                                   : type == TYPE_USER_DEFINED ? TOKEN_USER_SYMBOL
                                                                               : 0;
    if (type == TYPE_UNKNOWN)
        result->model.unknown = id;
    return loader_check_memory(self->load, error);
}

static void read_trainer(proto_reader *self, int64_t end) {
    for (field part = {0}; next_field(self, end, &part);) {
        if (part.number == TRAINER_ALGORITHM)
            self->algorithm = part.value;
        else if (part.number == TRAINER_SPACE_AS_SUFFIX)
            self->space_as_suffix = part.value;
        else if (part.number == TRAINER_BYTE_FALLBACK)
            self->load->result->model.byte_fallback = part.value;
        else if (part.number == TRAINER_BOS_ID)
            self->bos = part.value;
        else if (part.number == TRAINER_EOS_ID)
            self->eos = part.value;
    }
}

static void read_normalizer(proto_reader *self, int64_t end) {
    for (field part = {0}; next_field(self, end, &part);) {
        if (part.number == NORMALIZER_CHARACTER_MAP)
            self->character_map |= part.value > 0;
        else if (part.number == NORMALIZER_DUMMY_PREFIX)
            self->dummy_prefix = part.value;
        else if (part.number == NORMALIZER_REMOVE_SPACES)
            self->remove_spaces = part.value;
        else if (part.number == NORMALIZER_ESCAPE_SPACES)
            self->escape_spaces = part.value;
    }
    self->has_normalizer = true;
}

static bool read_messages(proto_reader *self, osp_error *error) {
    int64_t end = fseeko(self->file, 0, SEEK_END) ? -1 : ftello(self->file);
    if (end < 0 || fseeko(self->file, 0, SEEK_SET))
        return FAIL_SYSTEM(error, "cannot seek");
    for (field part = {0}; next_field(self, end, &part);) {
        if (part.number == MODEL_PIECE && !read_piece(self, part.end, error))
            return false;
        if (part.number == MODEL_TRAINER)
            read_trainer(self, part.end);
        if (part.number == MODEL_NORMALIZER)
            read_normalizer(self, part.end);
    }
    if (self->broken || !self->has_normalizer || !self->ranks.used_bytes)
        return FAIL(error, OSP_ERROR_INPUT,
                    "this is not a whole SentencePiece model; if it is a tiktoken file, as Llama "
                    "3's is, use the folder that has a tokenizer.json");
    const char *refused = self->algorithm == ALGORITHM_UNIGRAM ? "the Unigram algorithm"
                          : self->algorithm != ALGORITHM_BPE   ? "the word or character algorithm"
                          : self->character_map   ? "a normalization rule other than identity"
                          : self->space_as_suffix ? "treat_whitespace_as_suffix"
                          : !self->escape_spaces  ? "unescaped white space"
                                                  : NULL;
    return !refused ||
           FAIL(error, OSP_ERROR_UNSUPPORTED, "SentencePiece with %s is not supported", refused);
}

// ---- The tokenizer

#define EXTRA_SPACES "(?<= ) ++"
#define TRAILING_MARKERS "(?<!" SPACE_MARKER ")" SPACE_MARKER "++\\z"

// With `legacy`, text after a special token begins with a space of its own, as the first does.
static bool add_components(const proto_reader *self, osp_error *error) {
    tokenizer *result = self->load->result;
    json_object *settings = self->load->settings;
    bool prefix = self->dummy_prefix && member_flag(settings, "add_prefix_space", true);
    component prepend = {.kind = COMPONENT_PREPEND,
                         .text = SPACE_MARKER,
                         .only_first = !member_flag(settings, "legacy", true)};
    component remove = {.kind = COMPONENT_REPLACE, .text = ""};
    result->decoding =
        (decoding_rules){.marker = SPACE_MARKER, .byte_tokens = true, .drop_leading_space = prefix};
    pipeline *components = &result->components;
    // The prefix goes first, while the text still begins where the input does.
    return (!prefix || pipeline_add(components, prepend, NULL, error)) &&
           (!self->remove_spaces ||
            pipeline_add(components, remove,
                         prefix ? EXTRA_SPACES "|(?<=\\A" SPACE_MARKER ") ++"
                                : EXTRA_SPACES "|\\A ++",
                         error)) &&
           pipeline_add_metaspace(components, SPACE_MARKER, PREFIX_NEVER, error) &&
           (!self->remove_spaces || pipeline_add(components, remove, TRAILING_MARKERS, error)) &&
           pipeline_add(components, (component){.kind = COMPONENT_ADDED_NORMALIZED}, NULL, error);
}

static void set_defaults(const proto_reader *self) {
    loader *load = self->load;
    tokenizer *result = load->result;
    const uint64_t ids[] = {[NAME_BOS] = self->bos,
                            [NAME_EOS] = self->eos,
                            [NAME_UNKNOWN] = (uint64_t)result->model.unknown};
    for (int i = 0; i < COUNT_OF(ids); i++)
        if (ids[i] < (uint64_t)vocabulary_size(&result->tokens))
            load->default_names[i] = vocabulary_text(&result->tokens, (int32_t)ids[i]);
    result->model.fuse_unknown = true;
    load->finds_tokens_raw = true; // normalized, they would be found only after a space
    load->adds_bos = member_flag(load->settings, "add_bos_token", true);
    load->adds_eos = member_flag(load->settings, "add_eos_token", false);
}

static bool read_model(loader *load, osp_error *error) {
    proto_reader self = {.load = load,
                         .file = load->stream.file,
                         .algorithm = ALGORITHM_UNIGRAM,
                         .bos = 1,
                         .eos = 2,
                         .dummy_prefix = true,
                         .remove_spaces = true,
                         .escape_spaces = true};
    bool ok = table_map(&self.ranks, VOCABULARY_LIMIT * sizeof(uint32_t), error) &&
              read_messages(&self, error) && vocabulary_index(&load->result->tokens, 0, error) &&
              add_ranked_merges(load, TABLE_ITEMS(&self.ranks, uint32_t), error) &&
              add_components(&self, error);
    set_defaults(&self);
    load->passing_table_bytes += table_resident_bytes(&self.ranks);
    arena_unmap(&self.ranks);
    return ok || FAIL_WITHIN(error, "%s", load->stream.path);
}

bool read_sentencepiece(loader *self, osp_error *error) {
    return loader_read_file(self, "tokenizer.model", read_model, error);
}
