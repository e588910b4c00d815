#include "train/run_identity.h"

#include "base/random.h"
#include "base/sizes.h"

#include <inttypes.h>
#include <stdlib.h>
#include <xxhash.h>

// Rises with each release that turns some rows into other tokens than before. Absent, it is 1.
enum { ROW_RULES = 2 };

bool hash_agrees(json_object *saved, const char *key, uint64_t hash) {
    const char *text = json_object_get_string(json_object_object_get(saved, key));
    return !text || strtoull(text, NULL, 16) == hash;
}

bool hash_put(json_object *object, const char *key, uint64_t hash) {
    char text[17];
    snprintf(text, sizeof text, "%016" PRIx64, hash);
    return json_put_text(object, key, text, strlen(text));
}

// ---- The model's config

// Saving a model again rewrites these, and they change nothing that its weights do not show.
static bool is_setting(const char *key) {
    static const char *const incidental[] = {
        "architectures",       "auto_map",  "dtype",      "name_or_path",
        "torch_dtype",         "use_cache", "vocab_size", "transformers_version",
        "transformers_weights"};
    for (int i = 0; i < COUNT_OF(incidental); i++)
        if (!strcmp(key, incidental[i]))
            return false;
    return *key != '_';
}

uint64_t config_hash(json_object *config) {
    uint64_t hash = 0;
    if (json_object_is_type(config, json_type_object)) {
        json_object_object_foreach(config, key, value) {
            if (is_setting(key))
                hash += XXH3_64bits_withSeed(key, strlen(key), config_hash(value));
        }
    } else if (json_object_is_type(config, json_type_array)) {
        for (size_t i = 0; i < json_object_array_length(config); i++)
            hash = random_derive(hash, config_hash(json_object_array_get_idx(config, i)));
    } else if (json_object_is_type(config, json_type_string)) {
        hash =
            XXH3_64bits(json_object_get_string(config), (size_t)json_object_get_string_len(config));
    } else if (config) {
        hash = XXH3_64bits(&(double){json_object_get_double(config)}, sizeof(double));
    }
    return hash;
}

// A hash for each setting, so that a change can be named. NULL if out of memory.
static json_object *digest_config(json_object *config) {
    json_object *digest = json_object_new_object();
    json_object_object_foreach(config, key, value) {
        if (is_setting(key) && !hash_put(digest, key, config_hash(value))) {
            json_object_put(digest);
            return NULL;
        }
    }
    return digest;
}

// A setting of `one` that `other` lacks or differs in, or NULL.
static const char *find_change(json_object *one, json_object *other) {
    json_object_object_foreach(one, key, value) {
        if (!json_object_equal(value, json_object_object_get(other, key)))
            return key;
    }
    return NULL;
}

static bool check_digest(const run_state *run, json_object *saved, osp_error *error) {
    if (!json_object_is_type(saved, json_type_object))
        return true;
    json_object *now = digest_config(run->config);
    if (!now)
        return FAIL_MEMORY(error);
    const char *key = find_change(now, saved);
    key = key ? key : find_change(saved, now);
    bool same =
        !key || FAIL(error, OSP_ERROR_INPUT, "the model's config.json differs in %.80s", key);
    json_object_put(now);
    return same;
}

bool run_identity_check_config(const run_state *run, json_object *config, osp_error *error) {
    json_object *digest = digest_config(config);
    bool same = digest ? check_digest(run, digest, error) : FAIL_MEMORY(error);
    json_object_put(digest);
    return same;
}

// ---- The run

bool run_identity_put(const run_state *run, json_object *object, osp_error *error) {
    const trainer *state = run->trainer;
    return (hash_put(object, "data", run->data_hash) &&
            json_put_new(object, "data_rows", json_object_new_int64(run->data_rows)) &&
            json_put_new(object, "data_tokens", json_object_new_int64(run->data_tokens)) &&
            json_put_new(object, "row_rules", json_object_new_int(ROW_RULES)) &&
            json_put_new(object, "began_at", json_object_new_int64(state->began_at)) &&
            json_put_new(object, "rank_batch_size",
                         json_object_new_int64(recipe_rank_rows(&state->recipe))) &&
            (!run->weights_hash || hash_put(object, "model_weights", run->weights_hash)) &&
            json_put_new(object, "model_config", digest_config(run->config)) &&
            json_put_new(object, "recipe", recipe_to_json(&state->recipe))) ||
           FAIL_MEMORY(error);
}

static bool refuse_data(json_object *saved, osp_error *error) {
    if (json_object_get_int64(json_object_object_get(saved, "row_rules")) == ROW_RULES)
        return FAIL(error, OSP_ERROR_INPUT,
                    "the training data has changed: its rows, their order, or their tokens (see "
                    "the tokenizer, the chat template, --max-length and --eval-fraction)");
    return FAIL(error, OSP_ERROR_INPUT,
                "the training data has changed, or its tokens have: the run began under another "
                "version of Overspill, which tokenized some rows differently. If the rows are the "
                "same, run that version's `overspill tokenize` on them, and --resume with its "
                "output as --data");
}

static bool check_weights(const run_state *run, json_object *saved, osp_error *error) {
    return !run->weights_hash || hash_agrees(saved, "model_weights", run->weights_hash) ||
           FAIL(error, OSP_ERROR_INPUT, OTHER_WEIGHTS);
}

bool run_identity_check_model(const run_state *run, json_object *saved, osp_error *error) {
    return check_digest(run, json_object_object_get(saved, "model_config"), error) &&
           check_weights(run, saved, error);
}

bool run_identity_check(const run_state *run, json_object *saved, osp_error *error) {
    if (run->data_hash && !hash_agrees(saved, "data", run->data_hash))
        return refuse_data(saved, error);
    json_object *before = json_object_object_get(saved, "recipe");
    const recipe *now = &run->trainer->recipe;
    const recipe compared = run->any_length ? recipe_at_saved_length(now, before) : *now;
    if (!check_digest(run, json_object_object_get(saved, "model_config"), error) ||
        !recipe_check_unchanged(&compared, before, error))
        return false;
    return check_weights(run, saved, error);
}

run_origin run_identity_origin(json_object *saved) {
    json_object *how = json_object_object_get(saved, "recipe");
    int64_t step_rows = json_object_get_int64(json_object_object_get(how, "train_batch_size"));
    int64_t rank_rows = json_object_get_int64(json_object_object_get(saved, "rank_batch_size"));
    return (run_origin){json_object_get_int64(json_object_object_get(saved, "began_at")), step_rows,
                        rank_rows ? rank_rows : step_rows,
                        json_object_get_int64(json_object_object_get(how, "max_steps"))};
}
