#include "settings/generation_keys.h"

#include "base/fields.h"
#include "base/observer.h"
#include "base/sizes.h"
#include "base/spelling.h"

#include <string.h>

enum { NAMED_KEY_LIMIT = 12 };

// When a key that we do not apply has an effect in transformers.
typedef enum {
    IF_PRESENT,
    IF_NOT_ZERO, // nor false
    IF_NOT_ONE,
    IF_SAMPLING,
    IF_CONTRASTIVE,
    IF_QUANTIZED
} condition;

static const struct {
    const char *key;
    condition acts;
} unsupported[] = {
    {"num_beams", IF_NOT_ONE},
    {"num_return_sequences", IF_NOT_ONE},
    {"constraints", IF_PRESENT},
    {"force_words_ids", IF_PRESENT},
    {"penalty_alpha", IF_CONTRASTIVE},
    {"dola_layers", IF_PRESENT},
    {"guidance_scale", IF_NOT_ONE},
    {"sequence_bias", IF_PRESENT},
    {"encoder_repetition_penalty", IF_NOT_ONE},
    {"encoder_no_repeat_ngram_size", IF_NOT_ZERO},
    {"exponential_decay_length_penalty", IF_PRESENT},
    {"top_h", IF_SAMPLING},
    {"watermarking_config", IF_PRESENT},
    {"token_healing", IF_NOT_ZERO},
    {"force_bos_token_to_be_generated", IF_NOT_ZERO},
    {"max_time", IF_PRESENT},
    {"is_assistant", IF_NOT_ZERO},
    {"cache_implementation", IF_QUANTIZED},
};

// clang-format off
static const char *const others[] = {
    // Applied.
    "max_length", "max_new_tokens", "min_length", "min_new_tokens", "stop_strings", "eos_token_id",
    "do_sample", "temperature", "top_k", "top_p", "min_p", "typical_p", "epsilon_cutoff",
    "eta_cutoff", "repetition_penalty", "no_repeat_ngram_size", "bad_words_ids", "suppress_tokens",
    "begin_suppress_tokens", "forced_bos_token_id", "forced_eos_token_id",
    // Only for a search, which another key has to ask for.
    "early_stopping", "length_penalty", "num_beam_groups", "diversity_penalty", "low_memory",
    // For speed and memory.
    "use_cache", "cache_config", "max_cache_len", "prefill_chunk_size", "compile_config",
    "disable_compile", "continuous_batching_config", "use_mtp", "speculation_type",
    "prompt_lookup_num_tokens", "max_matching_ngram_size", "num_assistant_tokens",
    "num_assistant_tokens_schedule", "assistant_confidence_threshold", "assistant_early_exit",
    "assistant_lookbehind", "target_lookbehind", "assistant_ensemble_weight",
    // These change no token that follows a prompt, while the logits are finite.
    "output_attentions", "output_hidden_states", "output_scores", "output_logits",
    "return_dict_in_generate", "renormalize_logits", "remove_invalid_values", "pad_token_id",
    "bos_token_id", "decoder_start_token_id", "transformers_version", "_from_model_config",
    "_commit_hash",
};
// clang-format on

static bool is_set_aside(const generation_keys *self, const char *key) {
    for (const char *at = self->set_aside; *(at += strspn(at, ", "));) {
        size_t bytes = strcspn(at, ", ");
        if (bytes == strlen(key) && !memcmp(at, key, bytes))
            return true;
        at += bytes;
    }
    return false;
}

json_object *generation_keys_get(const generation_keys *self, const char *key) {
    json_object *value;
    if (!json_object_object_get_ex(self->given, key, &value) &&
        !(value = json_object_object_get(self->object, key)))
        value = json_object_object_get(self->text_config, key);
    bool empty = json_object_is_type(value, json_type_array) && !json_object_array_length(value);
    return empty || is_set_aside(self, key) ? NULL : value;
}

const char *generation_keys_source(const generation_keys *self, const char *key) {
    return json_object_object_get(self->given, key) ? "--generation-config" : self->name;
}

static bool acts(condition when, json_object *value, bool samples, double top_k) {
    double number = json_object_is_type(value, json_type_boolean) ? json_object_get_boolean(value)
                                                                  : fields_number_of(value);
    switch (when) {
    case IF_NOT_ZERO:
        return number != 0;
    case IF_NOT_ONE:
        return number != 1;
    case IF_SAMPLING:
        return samples;
    case IF_CONTRASTIVE:
        return !samples && top_k > 1 && number != 0;
    case IF_QUANTIZED:
        return json_object_is_type(value, json_type_string) &&
               !strcmp(json_object_get_string(value), "quantized");
    default:
        return true;
    }
}

bool generation_keys_check(const generation_keys *self, bool samples, double top_k) {
    buffer found = {0};
    for (int i = 0; i < COUNT_OF(unsupported); i++) {
        json_object *value = generation_keys_get(self, unsupported[i].key);
        if (!value || !acts(unsupported[i].acts, value, samples, top_k))
            continue;
        if (json_object_object_get(self->given, unsupported[i].key)) {
            buffer_free(&found);
            return FAIL(self->error, OSP_ERROR_UNSUPPORTED, "%s is not supported",
                        unsupported[i].key);
        }
        buffer_format(&found, "%s%s", found.size ? "," : "", unsupported[i].key);
    }
    bool passed =
        buffer_check(&found, self->error) &&
        (!found.size ||
         FAIL(self->error, OSP_ERROR_UNSUPPORTED,
              "%s sets %s, which transformers would act on and Overspill cannot; to generate all "
              "the same, give --ignore-generation-keys %s%s%s",
              self->name, found.data, self->set_aside, *self->set_aside ? "," : "", found.data));
    buffer_free(&found);
    return passed;
}

static bool is_known(spelling *key) {
    for (int i = 0; i < COUNT_OF(others) + COUNT_OF(unsupported); i++) {
        const char *known =
            i < COUNT_OF(others) ? others[i] : unsupported[i - COUNT_OF(others)].key;
        if (!strcmp(key->typed, known))
            return true;
        spelling_consider(key, known);
    }
    return false;
}

bool generation_keys_check_given(const generation_keys *self) {
    json_object_iter field;
    if (!self->given)
        return true;
    json_object_object_foreachC(self->given, field) {
        if (!is_known(&(spelling){.typed = field.key}))
            return FAIL(self->error, OSP_ERROR_USAGE,
                        "--generation-config has %.60s, which transformers does not know",
                        field.key);
    }
    return true;
}

void generation_keys_name_unknown(const generation_keys *self, const osp_observer *observer) {
    if (!json_object_is_type(self->object, json_type_object))
        return;
    buffer names = {0};
    int count = 0;
    json_object_object_foreach(self->object, key, value) {
        spelling suggestion = {.typed = key};
        if (!value || is_set_aside(self, key) || is_known(&suggestion))
            continue;
        if (++count > NAMED_KEY_LIMIT) {
            buffer_append_text(&names, ", and more");
            break;
        }
        buffer_format(&names, "%s%.60s", names.size ? ", " : "", key);
        if (suggestion.meant)
            buffer_format(&names, " (did you mean %s?)", suggestion.meant);
    }
    if (names.size)
        notify(observer, "%s: unknown to transformers, and ignored: %s", self->name, names.data);
    buffer_free(&names);
}
