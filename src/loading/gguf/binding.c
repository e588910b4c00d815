// Tying each of the model's parameters to its place in a GGUF file.
#include "loading/gguf/translation.h"
#include "loading/internal.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdlib.h>

// ---- The config

// Letters and digits alone count, since the converter turns "Qwen3-8B" into "Qwen3 8B".
static bool is_same_title(const char *one, const char *other) {
    for (;; one++, other++) {
        one += strspn(one, " -_.");
        other += strspn(other, " -_.");
        if (!*one || tolower((unsigned char)*one) != tolower((unsigned char)*other))
            return !*one && !*other;
    }
}

static const char *text_at(json_object *metadata, const char *key) {
    json_object *value = json_object_object_get(metadata, key);
    return json_object_is_type(value, json_type_string) ? json_object_get_string(value) : "";
}

// OWNER/NAME, or else empty.
static const char *repository_in(const char *text, const char *prefix) {
    const char *name = strncmp(text, prefix, strlen(prefix)) ? "" : text + strlen(prefix);
    const char *slash = strchr(name, '/');
    return slash && slash != name && slash[1] && !strpbrk(slash + 1, "/ ") ? name : "";
}

// The converter copies general.base_model from the model's card. That is mostly the model from
// which the original was trained, so it counts only if it has the file's own name.
static const char *original_of(json_object *metadata) {
    static const char hub[] = "https://huggingface.co/";
    const char *base = repository_in(text_at(metadata, "general.base_model.0.repo_url"), hub);
    const char *title = text_at(metadata, "general.name");
    const char *const names[] = {
        repository_in(text_at(metadata, "general.source.repo_url"), hub),
        repository_in(text_at(metadata, "general.source.url"), hub),
        repository_in(text_at(metadata, "general.source.huggingface.repository"), ""),
        *base && is_same_title(strchr(base, '/') + 1, title) ? base : ""};
    for (int i = 0; i < COUNT_OF(names); i++)
        if (*names[i])
            return names[i];
    return "";
}

bool loaded_read_gguf_config(model_source *source, osp_error *error) {
    weights *index =
        ggml_architecture_of(source->gguf, error) ? weights_open_gguf(source->gguf, error) : NULL;
    const bool done = index && gguf_translate(source->gguf, index, source->io, &source->config,
                                              &source->layout, error);
    weights_close(index);
    source->original = path_format("%s", original_of(gguf_metadata(source->gguf)));
    return done;
}

// ---- Tensors

typedef struct {
    model_source *source;
    model *whole;
    const ggml_architecture *kind;
    weight_files from;
    osp_error *error;
} binder;

// llama.cpp's quantizer drops leading dimensions of 1, so only rows and columns are compared.
static const stored_tensor *claim(const binder *self, const char *name, int64_t rows,
                                  int64_t columns) {
    const stored_tensor *found = weights_first(self->from.index, name);
    const char *path = gguf_path(self->source->gguf);
    if (!found)
        error_set(self->error, OSP_ERROR_INPUT, "%s has no tensor %s", path, name);
    else if (found->form.rows != rows || found->form.columns != columns)
        error_set(self->error, OSP_ERROR_INPUT,
                  "%s: %s has %" PRId64 " rows of %" PRId64
                  ", but by the metadata it should have %" PRId64 " of %" PRId64,
                  path, name, found->form.rows, found->form.columns, rows, columns);
    else if (!dtype_is_compute_type(found->form.type) && !dtype_is_gguf_block(found->form.type))
        error_set(self->error, OSP_ERROR_UNSUPPORTED, "%s: %s is %s, which no weight can be", path,
                  name, dtype_name(found->form.type));
    else
        return weights_mark_used(self->from.index, found), found;
    return NULL;
}

// `before` counts elements, and is a whole number of blocks.
static file_place place_in(const binder *self, const stored_tensor *stored, int64_t before) {
    const bool is_absent = gguf_is_header(self->source->gguf); // only in a dry run
    return (file_place){is_absent ? NULL : source_file_of(self->source, self->from, stored),
                        stored->offset + dtype_row_bytes(stored->form.type, before),
                        stored->form.type};
}

// The name with another stem: "blk.3.attn_q.bias" and "attn_qkv" give "blk.3.attn_qkv.bias".
static ggml_name with_stem(const char *name, const char *stem) {
    const char *number = strchr(name, '.'), *ending = strrchr(name, '.');
    const char *own = number ? strchr(number + 1, '.') : NULL;
    ggml_name result = {""};
    if (own && own != ending)
        snprintf(result.text, sizeof result.text, "%.*s.%s%s", (int)(own - name), name, stem,
                 ending);
    return result;
}

// Projections of one input, which the converter may put one below the other.
typedef struct {
    const char *whole, *parts[3];
} fusion;

static const fusion *fusion_of(const binder *self, const char *name) {
    static const fusion fusions[] = {{"attn_qkv", {"attn_q", "attn_k", "attn_v"}},
                                     {"attn_qkv_gate", {"attn_qkv", "attn_gate"}},
                                     {"ssm_beta_alpha", {"ssm_beta", "ssm_alpha"}},
                                     {"hc_attn_down_inject", {"hc_attn_down", "hc_attn_inject"}},
                                     {"hc_ffn_down_inject", {"hc_ffn_down", "hc_ffn_inject"}}};
    for (const fusion *each = fusions; each < fusions + COUNT_OF(fusions); each++)
        for (int i = 0; i < COUNT_OF(each->parts) && each->parts[i]; i++)
            if (!strcmp(with_stem(name, each->parts[i]).text, name) &&
                weights_has(self->from.index, with_stem(name, each->whole).text))
                return each;
    return NULL;
}

// Of the parameter that has this tensor, which lies near `index`; 0 if none does.
static int64_t elements_named(const binder *self, int index, const char *name) {
    enum { REACH = 5 }; // three weights with their biases
    const architecture *shape = &self->whole->shape;
    for (int i = (int)max64(index - REACH, 0); i <= index + REACH && i < shape->parameter_count;
         i++)
        if (!strcmp(ggml_name_of(self->kind, &shape->parameters[i]).text, name))
            return shape->parameters[i].rows * shape->parameters[i].columns;
    return 0;
}

static bool bind_fused(const binder *self, int index, const char *name, const fusion *fused) {
    parameter *target = &self->whole->parameters[index];
    int64_t before = 0, all = 0;
    for (int i = 0; i < COUNT_OF(fused->parts) && fused->parts[i]; i++) {
        const ggml_name part = with_stem(name, fused->parts[i]);
        before = strcmp(part.text, name) ? before : all;
        all += elements_named(self, index, part.text);
    }
    const int64_t rows = target->shape.vector ? 1 : all / target->shape.columns;
    const int64_t columns = target->shape.vector ? all : target->shape.columns;
    const stored_tensor *found = claim(self, with_stem(name, fused->whole).text, rows, columns);
    if (found)
        parameter_set_home(target, place_in(self, found, before), false);
    return found;
}

// Gates and ups are mostly a tensor each. In early files, so is every matrix of every expert.
static bool bind_sections(const binder *self, parameter *bank, const char *name) {
    const parameter_shape *shape = &bank->shape;
    const int64_t rows = shape_section_rows(shape);
    file_place *sections = source_new_sections(self->source, shape, self->error);
    for (int section = 0; sections && section < shape->expert_sections; section++) {
        const char *stem = shape->expert_sections == 1 ? "ffn_down"
                           : section                   ? "ffn_up"
                                                       : "ffn_gate";
        const bool is_stacked =
            !weights_has(self->from.index, with_stem(name, path_format("%s.0", stem).text).text);
        const stored_tensor *found = NULL;
        for (int expert = 0; expert < shape->experts; expert++) {
            char own[32];
            snprintf(own, sizeof own, is_stacked ? "%s_exps" : "%s.%d", stem, expert);
            if (!(found && is_stacked) &&
                !(found = claim(self, with_stem(name, own).text,
                                is_stacked ? shape->experts * rows : rows, shape->columns)))
                return false;
            sections[expert * shape->expert_sections + section] =
                place_in(self, found, is_stacked ? expert * rows * shape->columns : 0);
        }
    }
    if (sections)
        parameter_set_sections(bank, sections, false);
    return sections;
}

static bool bind_parameter(const binder *self, int index) {
    parameter *target = &self->whole->parameters[index];
    const parameter_shape *shape = &target->shape;
    const ggml_name name = ggml_name_of(self->kind, shape);
    if (!*name.text)
        return FAIL(self->error, OSP_ERROR_UNSUPPORTED, "GGUF has no name for %s", shape->name);
    const bool is_there = weights_has(self->from.index, name.text);
    const fusion *fused = is_there ? NULL : fusion_of(self, name.text);
    if (fused)
        return bind_fused(self, index, name.text, fused);
    if (!is_there && shape->experts)
        return bind_sections(self, target, name.text);
    const tensor_form form = parameter_form(shape, name.text);
    const stored_tensor *found = claim(self, name.text, form.rows, form.columns);
    if (found)
        parameter_set_home(target, place_in(self, found, 0), false);
    return found;
}

// A tensor that nothing uses would change llama.cpp's result, or belongs to another model.
static bool refuse_unused(const binder *self) {
    static const char *const unneeded[] = {"rope_freqs.weight", "rope_factors_long.weight",
                                           "rope_factors_short.weight", // the config's
                                           "blk.*.attn_k_b.weight",
                                           "blk.*.attn_v_b.weight"}; // where attn_kv_b is there too
    static const char *const borrowed[] = {"blk.*.attn_k.weight", "blk.*.attn_v.weight",
                                           "blk.*.attn_k_norm.weight"};
    const architecture *shape = &self->whole->shape;
    weights *index = self->from.index;
    json_object *metadata = gguf_metadata(self->source->gguf);
    const int blocks = json_object_get_int(
        json_object_object_get(metadata, path_format("%s.block_count", self->kind->name).text));
    for (int i = 0; i < COUNT_OF(unneeded); i++)
        weights_mark_matching(index, unneeded[i]);
    for (int i = 0; i < COUNT_OF(borrowed) && !strcmp(self->kind->name, "gemma4"); i++)
        weights_mark_matching(index, borrowed[i]);
    for (int64_t i = 0; i < weights_count(index); i++) {
        const char *name = weights_at(index, i)->form.name;
        const long layer = strncmp(name, "blk.", 4) ? -1 : strtol(name + 4, NULL, 10);
        if (layer >= shape->layers && layer < blocks) // it drafts tokens
            weights_mark_used(index, weights_at(index, i));
    }
    const tensor_names unused = weights_unused(index);
    return !*unused.text ||
           FAIL(self->error, OSP_ERROR_UNSUPPORTED,
                "%s holds tensors that a %s has no place for: %s; run it with llama.cpp",
                gguf_path(self->source->gguf), shape->family, unused.text);
}

static void read_integers(const fields *all, const char *prefix, const char *name, int64_t *values,
                          int count) {
    const path_text key = path_format("%s.ple.%s", prefix, name);
    json_object *list = fields_list(all, key.text, count);
    if (!list)
        fields_reject(all, key.text, OSP_ERROR_INPUT, "the table of n-grams needs it");
    for (int i = 0; list && i < count; i++)
        values[i] = json_object_get_int64(json_object_array_get_idx(list, (size_t)i));
}

static bool read_ngram_hash(const loaded_model *loaded, const binder *self) {
    ngram_hash *hash = &self->whole->shape.embedding.ngrams[0];
    if (!hash->heads)
        return true;
    const fields all = fields_begin(gguf_metadata(self->source->gguf), self->error);
    read_integers(&all, self->kind->name, "layer_multipliers", hash->multipliers, hash->longest);
    read_integers(&all, self->kind->name, "head_vocab_sizes", hash->sizes, hash->heads);
    read_integers(&all, self->kind->name, "head_offsets", hash->offsets, hash->heads);
    return fields_ok(&all) ? loaded_check_ngram_heads(loaded, hash, self->error)
                           : FAIL_WITHIN(self->error, "%s", gguf_path(self->source->gguf));
}

bool loaded_bind_gguf(loaded_model *self, osp_error *error) {
    binder binding = {&self->source, &self->model, ggml_architecture_of(self->source.gguf, error),
                      .error = error};
    weights *index = binding.kind ? weights_open_gguf(self->source.gguf, error) : NULL;
    binding.from.index = index;
    bool done = index && (gguf_is_header(self->source.gguf) ||
                          source_open_files(&self->source, index, &binding.from, error));
    for (int i = 0; done && i < self->model.shape.parameter_count; i++)
        done = bind_parameter(&binding, i);
    done = done && refuse_unused(&binding) && read_ngram_hash(self, &binding) &&
           source_settle_types(&self->source, &self->model, error);
    weights_close(index);
    self->source.has_weights = done;
    return done;
}
