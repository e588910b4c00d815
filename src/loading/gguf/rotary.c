// Rotary embeddings, which a GGUF file describes in keys, and in tensors with a divisor for each
// pair's frequency.
#include "io/reader.h"
#include "loading/gguf/translation.h"
#include "model/blocks/attention.h"

#include <math.h>

enum { PAIR_LIMIT = HEAD_SIZE_LIMIT / 2 };

typedef struct {
    translation *whole;
    json_object *values; // the rope_parameters
    int columns;         // that turn
    double factor;
} rotary;

static double take_number(translation *self, const char *key, double fallback) {
    return fields_number(&self->keys, take_key(self, key), fallback, 0, 1e30);
}

static void put_number(const rotary *self, const char *key, double value) {
    put_in(self->whole, self->values, key, json_object_new_double(value));
}

static void put_kind(const rotary *self, const char *kind) {
    put_in(self->whole, self->values, "rope_type", json_object_new_string(kind));
}

static void pass_on(const rotary *self, const char *key, const char *in_config) {
    json_object *value = fields_value(&self->whole->keys, take_key(self->whole, key));
    if (value)
        put_in(self->whole, self->values, in_config, json_object_get(value));
}

// The family multiplies it by `all` again, and rounds down.
static void put_share(const rotary *self, int some, int all) {
    const double share = (double)some / all;
    put_number(self, "partial_rotary_factor", all * share < some ? nextafter(share, 2) : share);
}

// Returns how many there are, or 0 after a fault.
static int read_divisors(const rotary *self, const char *name, float divisors[PAIR_LIMIT]) {
    translation *whole = self->whole;
    osp_error *error = whole->keys.error;
    const stored_tensor *stored = find_tensor(whole, "%s", name);
    const int pairs = self->columns / 2;
    if (!fields_ok(&whole->keys))
        return 0;
    if (!stored || stored->form.type != DTYPE_F32 || stored->form.rows != 1 ||
        stored->form.columns != pairs || pairs > PAIR_LIMIT) {
        error_set(error, OSP_ERROR_INPUT, "it needs a tensor %s of %d numbers in F32", name, pairs);
        return 0;
    }
    if (!whole->io) { // the config is read again once the file has come
        for (int i = 0; i < pairs; i++)
            divisors[i] = 1;
        return pairs;
    }
    const int64_t bytes = tensor_bytes(&stored->form);
    io_reader *reader = io_reader_open(whole->io, weights_file_path(whole->index, stored->file),
                                       stored->offset, bytes, 16 * KIB, error);
    const bool done = reader && io_reader_read(reader, divisors, bytes, error);
    io_reader_close(reader);
    return done ? pairs : 0;
}

static void put_divisors(const rotary *self, const char *name, const char *key) {
    float divisors[PAIR_LIMIT];
    json_object *list = json_object_new_array();
    for (int i = 0, pairs = read_divisors(self, name, divisors); i < pairs; i++)
        push_item(self->whole, list, json_object_new_double(divisors[i] * self->factor));
    put_in(self->whole, self->values, key, list);
}

static void translate_longrope(const rotary *self, const char *for_short, const char *for_long) {
    put_kind(self, "longrope");
    put_divisors(self, for_short, "short_factor");
    put_divisors(self, for_long, "long_factor");
    put_number(self, "attention_factor", take_number(self->whole, "rope.scaling.attn_factor", 1));
    if (strcmp(for_short, for_long) != 0)
        pass_on(self, "rope.scaling.original_context_length", "original_max_position_embeddings");
}

// Gemma 4's pairs that stand still have a divisor of 1e30. False for any other tensor.
static bool translate_proportional(const rotary *self) {
    float divisors[PAIR_LIMIT];
    const int pairs = read_divisors(self, "rope_freqs.weight", divisors);
    int turning = 0, end;
    while (turning < pairs && divisors[turning] == 1)
        turning++;
    for (end = turning; end < pairs && divisors[end] > 1e20f;)
        end++;
    if (turning == pairs || end < pairs)
        return false;
    put_kind(self, "proportional");
    put_share(self, turning, pairs);
    put_number(self, "factor", self->factor);
    return true;
}

static void translate_yarn(const rotary *self) {
    put_kind(self, "yarn");
    put_number(self, "factor", self->factor);
    pass_on(self, "rope.scaling.original_context_length", "original_max_position_embeddings");
    pass_on(self, "rope.scaling.yarn_truncate", "truncate");
    pass_on(self, "rope.scaling.yarn_attn_factor", "attention_factor");
    pass_on(self, "rope.scaling.yarn_beta_fast", "beta_fast");
    pass_on(self, "rope.scaling.yarn_beta_slow", "beta_slow");
}

json_object *translate_rotary(translation *self, int head_size) {
    rotary own = {
        self, json_object_new_object(),
        take_integer(self, "rope.dimension_count", ALL_LAYERS, head_size),
        take_number(self, "rope.scaling.factor", take_number(self, "rope.scale_linear", 1))};
    const char *key = take_key(self, "rope.scaling.type");
    const char *kind = fields_text(&self->keys, key, "linear");
    const bool is_plain = !strcmp(kind, "none"), is_yarn = !strcmp(kind, "yarn");
    own.factor = is_plain || own.factor == 0 ? 1 : own.factor;
    put_number(&own, "rope_theta", take_number(self, "rope.freq_base", 1e4));
    put_share(&own, own.columns, (int)max64(head_size, 1));
    if (!is_plain && !is_yarn && strcmp(kind, "linear") != 0 && strcmp(kind, "longrope") != 0)
        fields_reject(&self->keys, key, OSP_ERROR_UNSUPPORTED,
                      "Overspill has none, linear, yarn and longrope");

    const bool divided = find_tensor(self, "rope_freqs.weight");
    const bool by_length = !strcmp(kind, "longrope") ||
                           find_tensor(self, "rope_factors_long.weight") ||
                           find_tensor(self, "rope_factors_short.weight");
    if (is_yarn + divided + by_length > 1) {
        fields_reject(&self->keys, key, OSP_ERROR_UNSUPPORTED,
                      "Overspill takes only one of yarn, rope_freqs.weight and longrope's factors");
    } else if (by_length) {
        translate_longrope(&own, "rope_factors_short.weight", "rope_factors_long.weight");
    } else if (divided) {
        if (!translate_proportional(&own)) // as Llama 3's are, which no length changes
            translate_longrope(&own, "rope_freqs.weight", "rope_freqs.weight");
    } else if (is_yarn) {
        translate_yarn(&own);
    } else if (own.factor != 1) {
        put_kind(&own, "linear");
        put_number(&own, "factor", own.factor);
    }
    return own.values;
}

void put_two_rotaries(translation *self, int full_head_size, double sliding_theta) {
    const double theta =
        sliding_theta > 0 ? sliding_theta : take_number(self, "rope.freq_base", 1e4);
    const rotary sliding = {self, .values = json_object_new_object()};
    json_object *both = json_object_new_object();
    put_number(&sliding, "rope_theta", take_number(self, "rope.freq_base_swa", theta));
    put_in(self, both, "full_attention", translate_rotary(self, full_head_size));
    put_in(self, both, "sliding_attention", sliding.values);
    put_value(self, "rope_parameters", both);
}
