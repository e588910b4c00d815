#include "model/ngram_hash.h"

static bool is_prime(int64_t number) {
    for (int64_t divisor = 2; divisor * divisor <= number; divisor++)
        if (number % divisor == 0)
            return false;
    return number > 1;
}

int64_t ngram_lay_out(ngram_hash *self, int64_t *least) {
    int64_t rows = 0;
    for (int head = 0; head < self->heads; rows += self->sizes[head++]) {
        while (!is_prime(*least))
            ++*least;
        self->offsets[head] = rows;
        self->sizes[head] = (*least)++;
    }
    return rows;
}

// Products wrap around and remainders are never negative, as in PyTorch.
int32_t ngram_row(const ngram_hash *self, int head, const int32_t *id, int32_t position) {
    const int length = 2 + head / (self->heads / (self->longest - 1));
    uint64_t mixed = (uint64_t)*id * (uint64_t)self->multipliers[0];
    bool ended = false;
    for (int back = 1; back < length; back++) {
        ended = ended || back > position || id[-back] == self->end_id;
        mixed ^= (uint64_t)(ended ? self->end_id : id[-back]) * (uint64_t)self->multipliers[back];
    }
    const int64_t rest = (int64_t)mixed % self->sizes[head];
    return (int32_t)(self->offsets[head] + (rest < 0 ? rest + self->sizes[head] : rest));
}
