#include "formats/model_folder.h"

#include "base/fields.h"
#include "base/sizes.h"
#include "formats/weight_file.h"
#include "io/files.h"

enum { SHARD_LIMIT = 1024 };

const char *const model_companions[] = {
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    NULL,
};

bool is_models_own_file(const char *name) {
    return !strcmp(name, "generation_config.json") || strstr(name, "processor_config.");
}

bool is_vocabulary_file(const char *name) {
    return !strcmp(name, "tokenizer.json") || !strcmp(name, "tokenizer.model") ||
           !strcmp(name, "vocab.json");
}

const char *const model_weight_names[] = {MODEL_WEIGHTS_FILE, MODEL_INDEX_FILE, "pytorch_model.bin",
                                          "pytorch_model.bin.index.json", NULL};

typedef struct {
    const char *pattern, *verdict;
} refusal;

#define USE_ORIGINAL                                                                               \
    ", which Overspill does not read; use the original model, in safetensors or .bin form"
#define CONVERT "; convert it to a Hugging Face model with safetensors weights"
#define PIECE "a piece of a GGUF file; join all pieces with `cat`, in their order, into NAME.gguf"
#define UNFINISHED "an unfinished download"

static const refusal foreign[] = {
    {"adapter_[cm]*", "part of a PEFT adapter; name its folder as MODEL or as --adapter"},
    {"*.gguf.part*of*", PIECE},
    {"*.gguf-split-?", PIECE},
    {"*.gguf.part", UNFINISHED},
    {"*.gguf.crdownload", UNFINISHED},
    {"*.onnx", "an ONNX file" USE_ORIGINAL},
    {"tf_model*.h5", "a TensorFlow checkpoint" CONVERT},
    {"flax_model*.msgpack", "a Flax checkpoint" CONVERT},
    {"consolidated*", "a checkpoint in its maker's own layout" CONVERT},
    {0},
};

static const refusal stray[] = {
    {"model-*-of-*.safetensors", "a shard, but model.safetensors.index.json is missing"},
    {"pytorch_model-*-of-*.bin", "a shard, but pytorch_model.bin.index.json is missing"},
    {"*.safetensors", "not a name that transformers loads; if it holds the whole model, rename it "
                      "to model.safetensors"},
    {0},
};

static bool refuse_file(const refusal *kind, const char *path, osp_error *error) {
    for (; kind->pattern; kind++)
        if (path_name_matches(path, kind->pattern))
            return FAIL(error, OSP_ERROR_UNSUPPORTED, "%s is %s", path, kind->verdict);
    return true;
}

static bool refuse_any(const refusal *kinds, const char *folder, const buffer *names,
                       osp_error *error) {
    FOR_EACH_NAME(name, names) {
        if (!refuse_file(kinds, folder ? path_join(folder, name).text : name, error))
            return false;
    }
    return true;
}

static bool refuse_in_folder(const refusal *kinds, const char *folder, osp_error *error) {
    buffer names = {0};
    bool ok = folder_list(folder, &names, error) && refuse_any(kinds, folder, &names, error);
    buffer_free(&names);
    return ok;
}

bool model_refuse_foreign_file(const char *path, osp_error *error) {
    return refuse_file(foreign, path, error);
}

bool model_refuse_foreign(const buffer *names, osp_error *error) {
    return refuse_any(foreign, NULL, names, error);
}

bool model_folder_has_other(const char *folder, bool or_tokenizer) {
    static const char *const weights[] = {"*.safetensors", "*.index.json", "pytorch_model*.bin",
                                          "adapter_config.json"};
    buffer names = {0};
    bool found = !folder_list(folder, &names, &(osp_error){0}); // whoever reads it says why
    FOR_EACH_NAME(name, &names) {
        for (int i = 0; i < COUNT_OF(weights); i++)
            found |= path_name_matches(name, weights[i]);
        found |= or_tokenizer && is_vocabulary_file(name);
    }
    buffer_free(&names);
    return found;
}

bool model_folder_refuse_stray_weights(const char *folder, osp_error *error) {
    return refuse_in_folder(foreign, folder, error) && refuse_in_folder(stray, folder, error);
}

bool model_folder_read_config(const char *folder, json_object **config, osp_error *error) {
    *config = NULL;
    path_text path = path_join(folder, "config.json");
    if (!path_exists(path.text))
        return refuse_in_folder(foreign, folder, error) &&
               FAIL(error, OSP_ERROR_INPUT,
                    "%s is not a model folder: it has no config.json, and no GGUF model", folder);
    return json_read_file(path.text, config, error);
}

bool model_named_weights(json_object *config, const char **name, osp_error *error) {
    const char *key = "transformers_weights";
    const fields settings = fields_begin(config, error);
    *name = fields_text(&settings, key, NULL);
    while (*name && !strncmp(*name, "./", 2))
        *name += 2;
    if (*name && !(path_stays_inside(*name) && (path_has_suffix(*name, ".safetensors") ||
                                                path_has_suffix(*name, ".safetensors.index.json"))))
        fields_reject(&settings, key, OSP_ERROR_INPUT,
                      "it must name a safetensors file, or an index of them, inside the folder");
    return fields_ok(&settings) || FAIL_WITHIN(error, "config.json");
}

static bool add_shard(const char *path, const buffer *shard, buffer *names, osp_error *error) {
    int count = 0;
    FOR_EACH_NAME(name, names) {
        if (!strcmp(name, shard->data))
            return true;
        count++;
    }
    if (!path_stays_inside(shard->data) || shard->size > NAME_MAX)
        return FAIL(error, OSP_ERROR_INPUT, "%s lists \"%s\", which is not a file of its folder",
                    path, shard->data);
    if (count == SHARD_LIMIT)
        return FAIL(error, OSP_ERROR_UNSUPPORTED, "%s lists more than %d shards", path, count);
    names_add(names, shard->data);
    return buffer_check(names, error);
}

static bool read_weight_map(json_stream *stream, buffer *names, osp_error *error) {
    json_walk walk = {.bracket = '{'};
    buffer shard = {0};
    for (int count = 1; json_stream_item(stream, &walk, error); count++)
        if (!tensor_count_check(stream->path, count, error) ||
            !json_stream_string(stream, &shard, error) ||
            !add_shard(stream->path, &shard, names, error))
            break;
    buffer_free(&shard);
    return walk.done;
}

bool model_index_shards(const char *path, buffer *names, osp_error *error) {
    FILE *file = model_file_open(path, NULL, error);
    if (!file)
        return false;
    json_stream stream = json_stream_begin(file, path);
    json_walk walk = {.bracket = '{'};
    while (json_stream_item(&stream, &walk, error) &&
           (json_stream_key_is(&stream, "weight_map") ? read_weight_map(&stream, names, error)
                                                      : json_stream_skip(&stream, error)))
        continue;
    json_stream_end(&stream);
    fclose(file);
    return walk.done && (names->size || FAIL(error, OSP_ERROR_INPUT, "%s has no weight_map", path));
}
