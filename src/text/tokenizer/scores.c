// SentencePiece lists no merges: two neighbours merge if together they are a token, the one with
// the highest score first.
#include "base/number.h"
#include "text/tokenizer/characters.h"
#include "text/tokenizer/loader.h"

// Falls as the score rises, and is the same for equal scores, so that the leftmost pair wins.
uint32_t rank_of_score(float score) {
    uint32_t bits = float_bits(score + 0.0f); // -0 becomes 0
    return bits >> 31 ? bits : 0x80000000 - bits;
}

bool add_ranked_merges(loader *self, const uint32_t *ranks, osp_error *error) {
    tokenizer *result = self->result;
    for (int32_t id = 0; id < vocabulary_size(&result->tokens); id++) {
        const char *text = vocabulary_text(&result->tokens, id);
        size_t bytes = ranks[id] ? vocabulary_entry(&result->tokens, id)->bytes : 0;
        for (size_t cut = character_bytes(*text); cut < bytes; cut += character_bytes(text[cut])) {
            int32_t left = vocabulary_find(&result->tokens, text, cut);
            if (left == TOKEN_NONE || !ranks[left])
                continue;
            int32_t right = vocabulary_find(&result->tokens, text + cut, bytes - cut);
            if (right != TOKEN_NONE && ranks[right] &&
                !bpe_add_rule(&result->model, (merge_rule){left, right, id, ranks[id]}, error))
                return false;
        }
        if (!loader_check_memory(self, error))
            return false;
    }
    return true;
}
