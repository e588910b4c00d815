// The model's generation config, and the end tokens that an adapter or training adds to it.
#include "base/sizes.h"
#include "loading/internal.h"
#include "text/gguf_marks.h"

#define EOS_KEY "eos_token_id"

static bool read_generation_config(const char *folder, json_object **config, osp_error *error) {
    path_text path = path_join(folder, "generation_config.json");
    return !path_exists(path.text) || json_read_file(path.text, config, error);
}

static bool push_id(json_object *ids, int64_t id, osp_error *error) {
    json_object *item = json_object_new_int64(id);
    return (item && json_push(ids, item)) || FAIL_MEMORY(error);
}

// A GGUF file keeps what its original's generation config had under other names, and no do_sample.
static bool copy_gguf_defaults(const gguf_file *file, json_object *config) {
    static const char *const names[][2] = {{"general.sampling.temp", "temperature"},
                                           {"general.sampling.top_k", "top_k"},
                                           {"general.sampling.top_p", "top_p"},
                                           {"general.sampling.min_p", "min_p"},
                                           {"tokenizer.ggml.suppress_tokens", "suppress_tokens"}};
    bool done = true;
    for (int i = 0; done && i < COUNT_OF(names); i++) {
        json_object *value = json_object_object_get(gguf_metadata(file), names[i][0]);
        done = !value || json_put(config, names[i][1], json_object_get(value));
    }
    if (!done || json_object_get_double(json_object_object_get(config, "temperature")) <= 0)
        return done;
    return json_put_new(config, "do_sample", json_object_new_boolean(true));
}

static bool make_generation_config(const gguf_file *file, json_object **made, osp_error *error) {
    gguf_marks marks;
    if (!gguf_marks_find(file, &marks, error))
        return false;
    json_object *config = json_object_new_object(), *ids = json_object_new_array();
    bool done = (json_put_new(config, EOS_KEY, ids) && copy_gguf_defaults(file, config)) ||
                FAIL_MEMORY(error);
    for (int i = 0; done && i < marks.end_count; i++)
        done = push_id(ids, marks.ends[i], error);
    if (done)
        *made = config;
    else
        json_object_put(config);
    return done;
}

// Takes over `ids`. An older model keeps its defaults in config.json, where they no longer count
// once there is a generation config, so a new one starts with a copy of them.
static bool set_end_tokens(loaded_model *self, json_object *ids, osp_error *error) {
    static const char *const defaults[] = {"bos_token_id",
                                           "pad_token_id",
                                           "do_sample",
                                           "temperature",
                                           "top_k",
                                           "top_p",
                                           "typical_p",
                                           "max_length",
                                           "min_length",
                                           "max_new_tokens",
                                           "num_beams",
                                           "bad_words_ids",
                                           "suppress_tokens",
                                           "repetition_penalty",
                                           "no_repeat_ngram_size",
                                           "begin_suppress_tokens",
                                           "forced_bos_token_id",
                                           "forced_eos_token_id"};
    bool is_new = !self->text.generation_config, done = true;
    self->text.has_own_end_tokens = true;
    if (is_new)
        self->text.generation_config = json_object_new_object();
    for (int i = 0; is_new && done && i < COUNT_OF(defaults); i++) {
        json_object *value = json_object_object_get(self->source.config, defaults[i]);
        done =
            !value || json_put(self->text.generation_config, defaults[i], json_object_get(value));
    }
    return (json_put(self->text.generation_config, EOS_KEY, ids) && done) || FAIL_MEMORY(error);
}

static json_object *models_end_tokens(const loaded_model *self) {
    json_object *files[] = {self->text.generation_config, self->source.config,
                            json_object_object_get(self->source.config, "text_config")};
    json_object *ids = NULL;
    for (int i = 0; !ids && i < COUNT_OF(files); i++)
        ids = json_object_object_get(files[i], EOS_KEY);
    return ids;
}

static bool lists(json_object *ids, int32_t id) {
    for (int64_t i = 0; i < sampling_list_count(ids); i++)
        if (json_object_get_int64(sampling_list_item(ids, i)) == id)
            return true;
    return false;
}

static bool add_end_token(loaded_model *self, int32_t id, osp_error *error) {
    json_object *earlier = models_end_tokens(self);
    if (lists(earlier, id) || sampling_list_count(earlier) >= EOS_ID_LIMIT)
        return true;
    json_object *ids = json_object_new_array(), *last = json_object_new_int(id);
    bool done = last;
    for (int64_t i = 0; done && i < sampling_list_count(earlier); i++)
        done = json_push(ids, json_object_get(sampling_list_item(earlier, i)));
    done = done && json_push(ids, json_object_get(last));
    json_object_put(last);
    if (done)
        return set_end_tokens(self, ids, error);
    json_object_put(ids);
    return FAIL_MEMORY(error);
}

bool loaded_add_end_tokens(loaded_model *self, const end_tokens *ends, osp_error *error) {
    for (int i = 0; i < ends->count; i++)
        if (!add_end_token(self, ends->ids[i], error))
            return false;
    return true;
}

// PEFT saves no generation_config.json, so there only the tokenizer tells what ends a text.
static bool add_tokenizers_end(loaded_model *self, osp_error *error) {
    if (!loaded_open_tokenizer(self, error))
        return false;
    int32_t eos = self->text.tokenizer ? tokenizer_describe(self->text.tokenizer)->eos : TOKEN_NONE;
    if (eos == TOKEN_NONE)
        return true;
    json_object *earlier = models_end_tokens(self), *ids = json_object_new_array();
    json_object *first = json_object_new_int(eos);
    bool done = first && json_push(ids, first);
    for (int64_t i = 0; done && i < sampling_list_count(earlier); i++) {
        json_object *id = sampling_list_item(earlier, i);
        done = json_object_equal(id, first) || json_push(ids, json_object_get(id));
    }
    if (done)
        return set_end_tokens(self, ids, error);
    json_object_put(ids);
    return FAIL_MEMORY(error);
}

bool loaded_read_generation_config(loaded_model *self, osp_error *error) {
    const char *folder = self->adapter.folder.text, *given = self->text.given.text;
    if (!self->text.generation_config &&
        !(self->source.gguf
              ? make_generation_config(self->source.gguf, &self->text.generation_config, error)
              : read_generation_config(self->source.folder.text, &self->text.generation_config,
                                       error)))
        return false;
    if (!*folder)
        return true;
    json_object *adapters = NULL;
    if (!read_generation_config(folder, &adapters, error))
        return false;
    json_object *ids = json_object_get(json_object_object_get(adapters, EOS_KEY));
    json_object_put(adapters);
    if (ids) // its weights were trained to give these, whichever tokenizer spells them
        return set_end_tokens(self, ids, error);
    bool is_models =
        *given ? path_is_same(given, self->source.folder.text) && !path_is_same(given, folder)
               : !self->text.adapter_has_tokenizer;
    return is_models || add_tokenizers_end(self, error);
}
