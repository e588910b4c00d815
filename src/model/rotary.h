// Rotary frequencies. They are rounded to f32 at the steps where transformers rounds them, since
// a long position magnifies their last bit.
#pragma once

#include "base/fields.h"

enum { CONTEXT_LIMIT = 1 << 24 }; // f32 counts this far

typedef struct {
    int pairs;          // of a head's columns that turn
    float scale;        // of the sines and cosines
    float *frequencies; // [2, pairs]: for short rows, and for rows longer than long_after
    int64_t long_after; // 0 where length makes no difference
} rotary_table;

// Where a config describes one rotary embedding, and how its family reads that.
typedef struct {
    fields parameters;     // rope_parameters, of transformers 5
    fields scaling;        // rope_scaling, of transformers 4; it wins where there are both
    double theta;          // unless either has its own
    int original_context;  // unless the config has one; 0: the context
    double turned_share;   // of a head, unless the config has one; 0 where it is always all
    int head_size;         // 0: that of the model
    const char *if_absent; // JSON that stands for the parameters, if the config has none; or NULL
    bool yarn_is_longrope;
    bool context_is_scaled; // max_position_embeddings already counts the factor
} rotary_form;

double read_theta(const fields *config, const char *key, double fallback);

// What DeepSeek's families multiply their attention scale by, for YaRN's mscale_all_dim.
double rotary_score_factor(const rotary_form *form);

// Raises *context to what the scaling serves. The caller frees table->frequencies, also after a
// failure, which is recorded in `config`.
void rotary_read(rotary_table *table, const rotary_form *form, const fields *config, int head_size,
                 int64_t *context);
