// The tokens of a GGUF file that have a role. Its metadata gives one EOS id, though a model may
// have several, so llama.cpp knows the rest by their spelling. No tokenizer is needed to find them.
#pragma once

#include "formats/gguf.h"
#include "text/tokenizer.h"

#define GGUF_TOKENS_KEY "tokenizer.ggml.tokens"

enum { GGUF_CONTROL_LIMIT = 64 };

typedef struct {
    int32_t bos, eos, unknown; // or TOKEN_NONE
    int end_count, control_count;
    int32_t ends[EOS_ID_LIMIT];           // each ends a text; the EOS is first
    int32_t controls[GGUF_CONTROL_LIMIT]; // control tokens, whatever type the file gives them
    int32_t ordinary;                     // and one that is not; or TOKEN_NONE
} gguf_marks;

bool gguf_marks_find(const gguf_file *file, gguf_marks *marks, osp_error *error);
// The id in "tokenizer.ggml.ROLE_token_id"; TOKEN_NONE if it is absent or not in the vocabulary.
int32_t gguf_stated_id(const gguf_file *file, const char *role);
