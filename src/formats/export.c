// An export is written to FOLDER/.export/new. The commit moves the files of an earlier export to
// FOLDER/.export/old, config first, and then the new ones out, config last. So a folder that has a
// config always has the weights that belong to it.
#include "formats/export.h"

#include "base/sizes.h"
#include "formats/adapter.h"
#include "formats/model_folder.h"
#include "formats/safetensors_writer.h"
#include "io/disk.h"
#include "io/files.h"

#include <assert.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <stdlib.h>
#include <sys/file.h>
#include <unistd.h>

static const char index_name[] = "model.safetensors.index.json";

struct exporter {
    export_request request;
    io_queue *queue;
    const io_calls *calls;
    int lock; // on the folder; while it is held, `work` is ours
    bool made_folder;
    bool keep_work; // it holds part of the earlier export
    path_text work, fresh, retired;

    int shard_count, shards_begun;
    int next_tensor; // the first of the next shard
    safetensors_writer *shard;
    int64_t shard_remaining_bytes;
};

static const char *config_name(bool adapter) {
    return adapter ? ADAPTER_CONFIG_FILE : "config.json";
}

static bool check_folder(const char *folder, const char *source_folder, bool adapter,
                         osp_error *error) {
    if (!*folder || (path_exists(folder) && !path_is_folder(folder)))
        return FAIL(error, OSP_ERROR_USAGE, "cannot save to \"%s\": it is not a folder", folder);
    if (path_is_same(folder, source_folder))
        return FAIL(error, OSP_ERROR_USAGE,
                    "cannot save to %s: it is the model's own folder, which is only read", folder);
    // transformers would apply the adapter to the model beside it.
    if (path_exists(path_join(folder, config_name(!adapter)).text))
        return FAIL(error, OSP_ERROR_USAGE,
                    "cannot save %s to %s: it holds %s; choose another folder",
                    adapter ? "an adapter" : "a model", folder, adapter ? "a model" : "an adapter");
    return true;
}

// A folder that cannot be looked into is refused too, and then that is the cause to name.
bool export_check_folder(const char *folder, const char *source_folder, bool adapter,
                         osp_error *error) {
    bool allowed = check_folder(folder, source_folder, adapter, error);
    return path_check(path_join(folder, config_name(adapter)).text, error) && allowed;
}

// Returns the tensor after the last of the shard that starts with `first`.
static int shard_end(const export_request *request, int first, int64_t *bytes) {
    int end = first;
    for (*bytes = 0; end < request->tensor_count; end++) {
        int64_t more = tensor_bytes(&request->tensors[end]);
        if (*bytes && more && *bytes + more > request->shard_bytes)
            break;
        *bytes += more;
    }
    return end;
}

static path_text shard_name(const exporter *self, int shard) {
    if (self->shard_count > 1)
        return path_format("model-%05d-of-%05d.safetensors", shard + 1, self->shard_count);
    return path_format("%s",
                       self->request.adapter_config ? ADAPTER_WEIGHTS_FILE : model_weight_names[0]);
}

// Takes over `value`, which is NULL only if memory ran out.
static bool set(json_object *object, const char *key, json_object *value, osp_error *error) {
    return (value && json_put(object, key, value)) || FAIL_MEMORY(error);
}

static bool stage_json(const exporter *self, const char *name, json_object *object,
                       osp_error *error) {
    buffer text = {0};
    json_append(&text, object, JSON_INDENTED);
    buffer_append_text(&text, "\n");
    bool ok = buffer_check(&text, error) &&
              file_write(self->calls, path_join(self->fresh.text, name).text, text.data, text.size,
                         error);
    buffer_free(&text);
    return ok;
}

static bool stage_index(const exporter *self, int64_t total_bytes, osp_error *error) {
    const export_request *request = &self->request;
    json_object *index = json_object_new_object();
    bool ok = set(index, "metadata", json_object_new_object(), error) &&
              set(index, "weight_map", json_object_new_object(), error) &&
              set(json_object_object_get(index, "metadata"), "total_size",
                  json_object_new_int64(total_bytes), error);
    json_object *map = json_object_object_get(index, "weight_map");
    for (int shard = 0, i = 0; shard < self->shard_count; shard++)
        for (int end = shard_end(request, i, &(int64_t){0}); i < end; i++)
            ok = ok && set(map, request->tensors[i].name,
                           json_object_new_string(shard_name(self, shard).text), error);
    ok = ok && stage_json(self, index_name, index, error);
    json_object_put(index);
    return ok;
}

// Only the text model of a multimodal Gemma 3 is ever loaded, so that is what is exported.
static bool keep_text_model(json_object **config, osp_error *error) {
    static const char *const shared_keys[] = {"bos_token_id", "eos_token_id", "pad_token_id",
                                              "tie_word_embeddings", "transformers_version"};
    json_object *whole = *config, *text = json_object_object_get(whole, "text_config");
    const char *type = json_object_get_string(json_object_object_get(whole, "model_type"));
    if (!type || strcmp(type, "gemma3") != 0)
        return true;
    *config = json_object_is_type(text, json_type_object) ? json_object_get(text)
                                                          : json_object_new_object();
    bool ok = set(*config, "model_type", json_object_new_string("gemma3_text"), error) &&
              set(*config, "architectures", json_tokener_parse("[\"Gemma3ForCausalLM\"]"), error);
    for (int i = 0; ok && i < COUNT_OF(shared_keys); i++) {
        json_object *value = json_object_object_get(whole, shared_keys[i]);
        ok = !value || set(*config, shared_keys[i], json_object_get(value), error);
    }
    json_object_put(whole);
    return ok;
}

static bool stage_model_config(const exporter *self, osp_error *error) {
    static const char *const type_names[] = {
        [DTYPE_F32] = "float32", [DTYPE_BF16] = "bfloat16", [DTYPE_F16] = "float16"};
    const char *type = type_names[self->request.type];
    json_object *config;
    // transformers 5 reads "dtype", and earlier versions and other tools "torch_dtype".
    bool ok = model_folder_read_config(self->request.source_folder, &config, error) &&
              keep_text_model(&config, error) &&
              set(config, "dtype", json_object_new_string(type), error) &&
              set(config, "torch_dtype", json_object_new_string(type), error);
    if (ok && self->request.vocabulary)
        ok = set(config, "vocab_size", json_object_new_int64(self->request.vocabulary), error);
    if (ok) { // these two name files that stay behind
        json_object_object_del(config, "auto_map");
        json_object_object_del(config, "transformers_weights");
    }
    ok = ok && stage_json(self, config_name(false), config, error);
    json_object_put(config);
    return ok;
}

// A subfolder is moved whole, so the names in it are synced here.
static bool stage_copy(const exporter *self, const char *from, const char *name, osp_error *error) {
    path_text to = path_join(self->fresh.text, name), folder = path_parent(to.text);
    return folder_make(folder.text, error) && file_copy(self->calls, from, to.text, error) &&
           (!strchr(name, '/') || folder_sync(self->calls, folder.text, error));
}

static bool stage_small_files(const exporter *self, int64_t total_bytes, osp_error *error) {
    for (const char *const *name = model_companions; *name; name++) {
        bool of_text = self->request.text_folder && strcmp(*name, "generation_config.json") != 0;
        path_text from =
            path_join(of_text ? self->request.text_folder : self->request.source_folder, *name);
        if (path_exists(from.text) && !stage_copy(self, from.text, *name, error))
            return false;
    }
    if (self->request.adapter_config)
        return stage_json(self, config_name(true), self->request.adapter_config, error);
    return stage_model_config(self, error) &&
           (self->shard_count == 1 || stage_index(self, total_bytes, error));
}

// Also clears what a killed export left.
static bool claim_folder(exporter *self, osp_error *error) {
    const char *folder = self->request.folder;
    self->made_folder = !path_exists(folder);
    if (!folder_make(folder, error))
        return false;
    int lock = open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (lock < 0)
        return FAIL_SYSTEM(error, "cannot open the folder %s", folder);
    if (flock(lock, LOCK_EX | LOCK_NB) && errno == EWOULDBLOCK) {
        close(lock);
        return FAIL(error, OSP_ERROR_USAGE, "cannot save to %s: another run is saving there",
                    folder);
    }
    self->lock = lock;
    return path_remove(self->work.text, error) && folder_make(self->fresh.text, error) &&
           folder_make(self->retired.text, error);
}

static bool begin_shard(exporter *self, osp_error *error) {
    const export_request *request = &self->request;
    int first = self->next_tensor;
    self->next_tensor = shard_end(request, first, &self->shard_remaining_bytes);
    path_text path = path_join(self->fresh.text, shard_name(self, self->shards_begun++).text);
    self->shard = safetensors_writer_open(self->queue, path.text, request->tensors + first,
                                          self->next_tensor - first, request->memory_bytes, error);
    return self->shard;
}

static bool finish_shard(exporter *self, osp_error *error) {
    bool ok = safetensors_writer_finish(self->shard, NULL, error);
    safetensors_writer_close(self->shard);
    self->shard = NULL;
    return ok;
}

exporter *export_begin(io_queue *queue, const export_request *request, osp_error *error) {
    assert(request->tensor_count > 0);
    exporter *self = malloc(sizeof *self);
    if (!self) {
        (void)FAIL_MEMORY(error);
        return NULL;
    }
    *self =
        (exporter){.request = *request, .queue = queue, .calls = io_queue_calls(queue), .lock = -1};
    self->work = path_join(request->folder, ".export");
    self->fresh = path_join(self->work.text, "new");
    self->retired = path_join(self->work.text, "old");
    if (request->adapter_config) // PEFT reads no shards
        self->request.shard_bytes = INT64_MAX;
    else if (!request->shard_bytes)
        self->request.shard_bytes = INT64_C(5000000000) - MIB; // with room for the header
    int64_t total_bytes = 0, bytes;
    for (int i = 0; i < request->tensor_count; total_bytes += bytes, self->shard_count++)
        i = shard_end(&self->request, i, &bytes);
    if (export_check_folder(request->folder, request->source_folder, request->adapter_config,
                            error) &&
        claim_folder(self, error) &&
        disk_require(request->folder, total_bytes, "the export", error) &&
        stage_small_files(self, total_bytes, error) && begin_shard(self, error))
        return self;
    export_close(self);
    return NULL;
}

bool export_append(exporter *self, const void *data, int64_t bytes, osp_error *error) {
    for (int64_t done = 0, piece; done < bytes; done += piece) {
        assert(self->shard_remaining_bytes || self->shards_begun < self->shard_count);
        if (!self->shard_remaining_bytes &&
            !(finish_shard(self, error) && begin_shard(self, error)))
            return false;
        piece = min64(bytes - done, self->shard_remaining_bytes);
        self->shard_remaining_bytes -= piece;
        if (!safetensors_writer_append(self->shard, (const char *)data + done, piece, error))
            return false;
    }
    return true;
}

// Whether an export of this kind could have written the file, or the subfolder.
static bool is_exported(const exporter *self, const char *name) {
    for (const char *const *companion = model_companions; *companion; companion++)
        if (strcspn(*companion, "/") == strlen(name) && !strncmp(name, *companion, strlen(name)))
            return true;
    if (self->request.adapter_config)
        return !strcmp(name, ADAPTER_WEIGHTS_FILE);
    return !strcmp(name, model_weight_names[0]) || !strcmp(name, index_name) ||
           !fnmatch("model-[0-9]*-of-[0-9]*.safetensors", name, 0);
}

static bool move_config(const exporter *self, const char *from, const char *to, osp_error *error) {
    const char *name = config_name(self->request.adapter_config);
    path_text source = path_join(from, name);
    return !path_exists(source.text) ||
           path_rename(self->calls, source.text, path_join(to, name).text, error);
}

static bool move_others(const exporter *self, const char *from, const char *to, osp_error *error) {
    buffer names = {0};
    bool ok = folder_list(from, &names, error);
    FOR_EACH_NAME(name, &names) {
        if (ok && is_exported(self, name))
            ok = path_rename(self->calls, path_join(from, name).text, path_join(to, name).text,
                             error);
    }
    buffer_free(&names);
    return ok;
}

// The syncs keep a power cut from changing the order.
static bool move_out(const exporter *self, const char *to, osp_error *error) {
    const char *folder = self->request.folder;
    return move_config(self, folder, to, error) && folder_sync(self->calls, folder, error) &&
           move_others(self, folder, to, error);
}

static bool move_in(const exporter *self, const char *from, osp_error *error) {
    const char *folder = self->request.folder;
    return move_others(self, from, folder, error) && folder_sync(self->calls, folder, error) &&
           move_config(self, from, folder, error) && folder_sync(self->calls, folder, error);
}

bool export_commit(exporter *self, osp_error *error) {
    assert(self->shards_begun == self->shard_count);
    if (!finish_shard(self, error))
        return false;
    bool cleared = move_out(self, self->retired.text, error);
    if (cleared && move_in(self, self->fresh.text, error))
        return true;
    osp_error ignored;
    self->keep_work = (cleared && !move_out(self, self->fresh.text, &ignored)) ||
                      !move_in(self, self->retired.text, &ignored);
    return false;
}

void export_close(exporter *self) {
    if (!self)
        return;
    safetensors_writer_close(self->shard);
    if (self->lock >= 0) {
        osp_error ignored;
        if (!self->keep_work && path_remove(self->work.text, &ignored))
            (void)folder_sync(&io_system_calls, self->request.folder, &ignored);
        if (self->made_folder)
            (void)rmdir(self->request.folder); // unless it now holds the export
        close(self->lock);
    }
    free(self);
}
