#include "base/sizes.h"
#include "loading/internal.h"

#include <stdlib.h>

// Rows are read with at least this much, so that a refusal can name the exact minimum.
#define LEAST_READING_BYTES (32 * MIB)
// What describes a parameter and its two LoRA factors.
#define BYTES_PER_PARAMETER ((int64_t)(3 * sizeof(parameter) + 4 * sizeof(parameter_shape)))

void loaded_close(loaded_model *self) {
    model_close(&self->model);
    for (int64_t i = 0; i < BUFFER_COUNT(&self->earlier_models, model); i++)
        model_close(&BUFFER_ITEMS(&self->earlier_models, model)[i]);
    buffer_free(&self->earlier_models);
    buffer_free(&self->checkpoints);
    store_close(self->store);
    source_close(&self->source);
    io_file_close(self->quantized_file);
    export_sources_close(self->export_sources);
    adapter_config_free(&self->adapter.config);
    free(self->adapter.holdings);
    io_file_close(self->adapter.sorted_file);
    kept_free(&self->adapter.towers);
    encoder_close(self->text.encoder);
    tokenizer_free(self->text.tokenizer);
    json_object_put(self->text.generation_config);
    json_object_put(self->run_record);
}

void loaded_note_run(loaded_model *self, json_object *record) {
    json_object_put(self->run_record);
    self->run_record = json_object_get(record);
    self->run_revision = self->model.revision;
}

bool loaded_give_up(loaded_model *self, const osp_error *error) {
    self->unusable = *error;
    error_prefix(&self->unusable, "this engine can only be closed, after an earlier failure");
    return false;
}

bool loaded_is_tied(const loaded_model *self) {
    return self->model.shape.head.weight == self->model.shape.embedding.tokens;
}

adapter_holding loaded_holding(const loaded_model *self, int index) {
    return self->model.parameters[index].is_factor ? HELD_TRAINED
           : self->adapter.holdings                ? self->adapter.holdings[index]
                                                   : NOT_HELD;
}

int64_t loaded_count_parameters(const loaded_model *self, bool only_trained) {
    const model *whole = &self->model;
    int64_t count = 0;
    for (int i = 0; i < whole->parameter_count; i++) {
        const parameter *each = &whole->parameters[i];
        count += !only_trained || each->trainable ? each->shape.rows * each->shape.columns : 0;
    }
    return count;
}

// ---- What it is made of

const char *loaded_full_checkpoint(const loaded_model *self) {
    FOR_EACH_CHECKPOINT(each, self) {
        if (!each->is_adapter)
            return each->folder.text;
    }
    return NULL;
}

const char *loaded_adapter_place(const loaded_model *self) {
    FOR_EACH_CHECKPOINT(each, self) {
        if (each->is_adapter)
            return each->folder.text;
    }
    return self->adapter.folder.text;
}

const char *loaded_base_name(const loaded_model *self) {
    const char *checkpoint = loaded_full_checkpoint(self);
    return checkpoint                    ? checkpoint
           : *self->source.original.text ? self->source.original.text
                                         : self->source.name.data;
}

// ---- Memory

int64_t loaded_standing_bytes(const loaded_model *self) {
    const tokenizer *words = self->text.tokenizer;
    return (self->asked.is_draft ? 0 : self->runtime->process_bytes + self->runtime->chat_bytes) +
           self->source.index_bytes + self->model.shape.parameter_count * BYTES_PER_PARAMETER +
           (words ? tokenizer_describe(words)->held_bytes : 0);
}

int64_t loaded_reading_limit(const loaded_model *self) {
    return max64(self->runtime->budget_bytes - loaded_standing_bytes(self), LEAST_READING_BYTES);
}

// ---- Where the files know better than the config

const model *loaded_set_model_aside(loaded_model *self, osp_error *error) {
    model *earlier = buffer_extend(&self->earlier_models, sizeof *earlier);
    if (!earlier) {
        (void)FAIL_MEMORY(error);
        return NULL;
    }
    self->source.index_bytes += self->model.parameter_count * BYTES_PER_PARAMETER;
    *earlier = self->model;
    self->model = (model){0};
    return earlier;
}

bool loaded_reshape(loaded_model *self, json_object *section, const char *key, json_object *value,
                    osp_error *error) {
    if (!json_put_new(section, key, value))
        return FAIL_MEMORY(error);
    architecture shape;
    if (!architecture_read_for(&shape, self->source.config, self->source.layout, error))
        return false;
    const model *earlier = loaded_set_model_aside(self, error);
    if (!earlier) {
        architecture_free(&shape);
        return false;
    }
    if (!model_open(&self->model, &shape, self->store, self->runtime->device, error))
        return loaded_give_up(self, error);
    self->model.comm = earlier->comm;
    memcpy(self->model.shape.embedding.ngrams, earlier->shape.embedding.ngrams,
           sizeof earlier->shape.embedding.ngrams);
    for (int i = 0; i < min64(self->model.parameter_count, earlier->parameter_count); i++)
        self->model.parameters[i].shape.part_rows = earlier->parameters[i].shape.part_rows;
    for (int i = 0; i < self->model.parameter_count; i++)
        self->model.parameters[i].source =
            earlier->parameters[i < earlier->parameter_count ? i : earlier->shape.head.weight]
                .source;
    return true;
}

bool loaded_untie(loaded_model *self, osp_error *error) {
    return loaded_reshape(self, self->source.config, "tie_word_embeddings",
                          json_object_new_boolean(false), error);
}

bool loaded_set_vocabulary(loaded_model *self, int64_t tokens, osp_error *error) {
    encoder_close(self->text.encoder); // it knows the old size
    self->text.encoder = NULL;
    json_object *text = self->model.shape.wrapper
                            ? json_object_object_get(self->source.config, "text_config")
                            : self->source.config;
    return loaded_reshape(self, text, "vocab_size", json_object_new_int64(tokens), error);
}
