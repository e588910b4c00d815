// An export is written to FOLDER/.export/new. The commit moves the files of an earlier export to
// FOLDER/.export/old, config first, replaces the record, and moves the new files out, config last.
// So a folder that has a config has the weights that belong to it, and its record lists them.
#include "formats/export.h"

#include "base/sizes.h"
#include "formats/adapter.h"
#include "formats/export/card.h"
#include "formats/model_folder.h"
#include "io/disk.h"
#include "io/files.h"

#include <assert.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

struct exporter {
    export_request request;
    io_queue *queue;
    const io_calls *calls;
    int lock; // on the folder; while it is held, `work` is ours
    bool made_folder, owns_work;
    path_text work, fresh, retired;
    buffer prepared, displaced; // names
    json_object *checksums;     // of the prepared files, by name

    int shard_count, shards_begun;
    int next_tensor; // the first of the next shard
    safetensors_writer *shard;
    int64_t shard_remaining_bytes;
};

static export_request with_shard_size(export_request request) {
    if (request.adapter_config) // PEFT reads no shards
        request.shard_bytes = INT64_MAX;
    else if (!request.shard_bytes)
        request.shard_bytes = INT64_C(5000000000) - MIB; // with room for the header
    return request;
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

int64_t export_largest_file_bytes(const export_request *request) {
    export_request sized = with_shard_size(*request);
    int64_t largest = 0, bytes;
    for (int i = 0; i < sized.tensor_count; largest = max64(largest, bytes))
        i = shard_end(&sized, i, &bytes);
    return IO_ALIGNMENT + largest;
}

static path_text shard_name(const exporter *self, int shard) {
    if (self->shard_count > 1)
        return path_format("model-%05d-of-%05d.safetensors", shard + 1, self->shard_count);
    return path_format("%s",
                       self->request.adapter_config ? ADAPTER_WEIGHTS_FILE : MODEL_WEIGHTS_FILE);
}

// Takes over `value`, which is NULL only if memory ran out.
static bool set(json_object *object, const char *key, json_object *value, osp_error *error) {
    return json_put_new(object, key, value) || FAIL_MEMORY(error);
}

static bool note_prepared(exporter *self, const char *name, checksum sum, osp_error *error) {
    names_add(&self->prepared, name);
    return buffer_check(&self->prepared, error) &&
           set(self->checksums, name, json_object_new_string(sum.text), error);
}

// `sum` may be NULL.
static bool write_json(const exporter *self, const char *path, json_object *object, checksum *sum,
                       osp_error *error) {
    buffer text = {0};
    json_append(&text, object, JSON_INDENTED);
    buffer_append_text(&text, "\n");
    bool ok =
        buffer_check(&text, error) && file_write(self->calls, path, text.data, text.size, error);
    if (ok && sum)
        *sum = checksum_of_text(&text);
    buffer_free(&text);
    return ok;
}

static bool prepare_json(exporter *self, const char *name, json_object *object, osp_error *error) {
    checksum sum;
    return write_json(self, path_join(self->fresh.text, name).text, object, &sum, error) &&
           note_prepared(self, name, sum, error);
}

static bool prepare_index(exporter *self, int64_t total_bytes, osp_error *error) {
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
    ok = ok && prepare_json(self, MODEL_INDEX_FILE, index, error);
    json_object_put(index);
    return ok;
}

// transformers 5 reads "dtype", and earlier versions and other tools "torch_dtype".
static bool set_type(json_object *config, dtype type, osp_error *error) {
    const char *name = dtypes[type].in_files[NAMED_IN_CONFIG];
    return set(config, "dtype", json_object_new_string(name), error) &&
           set(config, "torch_dtype", json_object_new_string(name), error);
}

// The text model of a multimodal one can be loaded alone, by its own part of the config.
static bool update_text_config(const exporter *self, json_object *whole, json_object *text,
                               osp_error *error) {
    json_object_object_del(text, "quantization_config");
    json_object *tied = json_object_object_get(whole, "tie_word_embeddings");
    return set_type(text, self->request.type, error) &&
           (!tied || set(text, "tie_word_embeddings", json_object_get(tied), error));
}

static bool prepare_model_config(exporter *self, osp_error *error) {
    const export_request *request = &self->request;
    const buffer *source = &request->sources->config;
    json_object *config = NULL;
    bool ok = json_parse(source->data, source->size, &config, error) &&
              set_type(config, request->type, error);
    json_object *text = json_object_object_get(config, "text_config");
    const bool wraps = request->multimodal && json_object_is_type(text, json_type_object);
    ok = ok && (!wraps || update_text_config(self, config, text, error));
    if (ok && request->vocabulary)
        ok = set(wraps ? text : config, "vocab_size", json_object_new_int64(request->vocabulary),
                 error);
    if (ok) { // an export holds plain values, and none of the files that these keys name
        json_object_object_del(config, "auto_map");
        json_object_object_del(config, "transformers_weights");
        json_object_object_del(config, "quantization_config");
    }
    ok = ok && prepare_json(self, export_config_name(false), config, error);
    json_object_put(config);
    return ok;
}

static bool prepare_copy(exporter *self, const held_file *file, osp_error *error) {
    path_text to = path_join(self->fresh.text, file->name);
    checksum sum;
    return folder_make(path_parent(to.text).text, error) &&
           (file->descriptor < 0
                ? file_write(self->calls, to.text, file->text.data, file->text.size, error)
                : file_copy_open(self->calls, file->descriptor, to.text, error)) &&
           held_file_checksum(file, &sum, error) && note_prepared(self, file->name, sum, error);
}

static bool prepare_small_files(exporter *self, int64_t total_bytes, osp_error *error) {
    const export_request *request = &self->request;
    FOR_EACH_HELD(file, request->sources) {
        bool superseded = request->generation_config && !strcmp(file->name, GENERATION_FILE);
        if (!superseded && !prepare_copy(self, file, error))
            return false;
    }
    if (request->generation_config &&
        !prepare_json(self, GENERATION_FILE, request->generation_config, error))
        return false;
    if (request->adapter_config)
        return prepare_json(self, export_config_name(true), request->adapter_config, error);
    return prepare_model_config(self, error) &&
           (self->shard_count == 1 || prepare_index(self, total_bytes, error));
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
    if (file_try_lock(lock) == FILE_LOCK_BUSY) {
        close(lock);
        return FAIL(error, OSP_ERROR_USAGE, "cannot save to %s: another run is saving there",
                    folder);
    }
    self->lock = lock;
    self->owns_work = self->request.overwrite || export_check_work(folder, error);
    return self->owns_work && path_remove(self->work.text, error) &&
           folder_make(self->fresh.text, error) && folder_make(self->retired.text, error);
}

static exporter *open_exporter(io_queue *queue, const export_request *request, osp_error *error) {
    exporter *self = malloc(sizeof *self);
    if (!self) {
        (void)FAIL_MEMORY(error);
        return NULL;
    }
    *self = (exporter){.request = with_shard_size(*request),
                       .queue = queue,
                       .calls = io_queue_calls(queue),
                       .lock = -1,
                       .checksums = json_object_new_object()};
    self->work = path_join(request->folder, EXPORT_WORK_FOLDER);
    self->fresh = path_join(self->work.text, "new");
    self->retired = path_join(self->work.text, "old");
    if (claim_folder(self, error))
        return self;
    export_close(self);
    return NULL;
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
    checksum sum;
    bool ok = safetensors_writer_finish(self->shard, &sum, error);
    safetensors_writer_close(self->shard);
    self->shard = NULL;
    return ok && note_prepared(self, shard_name(self, self->shards_begun - 1).text, sum, error);
}

exporter *export_begin(io_queue *queue, const export_request *request, osp_error *error) {
    assert(request->tensor_count > 0);
    exporter *self =
        export_check_folder(request, error) ? open_exporter(queue, request, error) : NULL;
    if (!self)
        return NULL;
    int64_t total_bytes = 0, bytes;
    for (int i = 0; i < request->tensor_count; total_bytes += bytes, self->shard_count++)
        i = shard_end(&self->request, i, &bytes);
    if (export_list_displaced(request, &self->displaced, error) &&
        disk_require(request->folder, total_bytes, "the export", error) &&
        prepare_small_files(self, total_bytes, error) && begin_shard(self, error))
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

// ---- The commit. Once it has begun to move files, it allocates nothing.

static bool move_file(const exporter *self, const char *name, const char *from, const char *to,
                      osp_error *error) {
    path_text source = path_join(from, name), target = path_join(to, name);
    if (!path_exists(source.text))
        return true;
    if (!strchr(name, '/'))
        return path_rename(self->calls, source.text, target.text, error);
    path_text subfolder = path_parent(target.text);
    if (!folder_make(subfolder.text, error) ||
        !path_rename(self->calls, source.text, target.text, error))
        return false;
    (void)rmdir(path_parent(source.text).text); // unless it holds more
    return folder_sync(self->calls, subfolder.text, error);
}

// Moves the configs among `names`, or the others. The sync keeps a power cut from changing the
// order.
static bool move(const exporter *self, const buffer *names, bool configs, const char *from,
                 const char *to, osp_error *error) {
    FOR_EACH_NAME(name, names) {
        if (export_is_config(name) == configs && !move_file(self, name, from, to, error))
            return false;
    }
    return folder_sync(self->calls, self->request.folder, error);
}

static bool move_out(const exporter *self, const buffer *names, const char *to, osp_error *error) {
    return move(self, names, true, self->request.folder, to, error) &&
           move(self, names, false, self->request.folder, to, error);
}

static bool move_in(const exporter *self, const buffer *names, const char *from, osp_error *error) {
    return move(self, names, false, from, self->request.folder, error) &&
           move(self, names, true, from, self->request.folder, error);
}

// Replaces the folder's record with the one in `from`, or removes it if there is none there.
static bool take_record(const exporter *self, const char *from, osp_error *error) {
    const char *folder = self->request.folder;
    return (path_exists(path_join(from, EXPORT_RECORD_FILE).text)
                ? move_file(self, EXPORT_RECORD_FILE, from, folder, error)
                : path_remove(path_join(folder, EXPORT_RECORD_FILE).text, error)) &&
           folder_sync(self->calls, folder, error);
}

static bool lists_same_weights(const exporter *self, json_object *record) {
    json_object *files = json_object_object_get(record, "files");
    FOR_EACH_NAME(name, &self->prepared) {
        if (export_is_weights(name) &&
            !json_object_equal(json_object_object_get(files, name),
                               json_object_object_get(self->checksums, name)))
            return false;
    }
    return true;
}

// The last of the files, so that a README.md that came meanwhile is seen.
static bool prepare_card(exporter *self, osp_error *error) {
    const buffer *card = self->request.card;
    card_writer earlier;
    if (!card_find_writer(self->request.folder, &earlier, error))
        return false;
    if (earlier == CARD_OURS)
        names_add(&self->displaced, CARD_FILE);
    return buffer_check(&self->displaced, error) &&
           (!card || earlier == CARD_OTHERS ||
            (file_write(self->calls, path_join(self->fresh.text, CARD_FILE).text, card->data,
                        card->size, error) &&
             note_prepared(self, CARD_FILE, checksum_of_text(card), error)));
}

// The earlier record is copied, since a run's folder must never be without one.
static bool prepare_records(exporter *self, osp_error *error) {
    json_object *earlier, *record = self->request.record;
    bool ok = export_record_read(self->request.folder, &earlier, error) &&
              (!earlier || write_json(self, path_join(self->retired.text, EXPORT_RECORD_FILE).text,
                                      earlier, NULL, error));
    if (self->request.keeps_job && lists_same_weights(self, earlier))
        record = earlier;
    ok = ok && (!record || (set(record, "files", json_object_get(self->checksums), error) &&
                            write_json(self, path_join(self->fresh.text, EXPORT_RECORD_FILE).text,
                                       record, NULL, error)));
    json_object_put(earlier);
    return ok;
}

bool export_commit(exporter *self, osp_error *error) {
    assert(self->shards_begun == self->shard_count);
    const char *fresh = self->fresh.text, *retired = self->retired.text;
    if (!finish_shard(self, error) ||
        !export_list_displaced(&self->request, &self->displaced, error) ||
        !prepare_card(self, error) || !prepare_records(self, error))
        return false;
    bool cleared = move_out(self, &self->displaced, retired, error);
    if (cleared && take_record(self, fresh, error) && move_in(self, &self->prepared, fresh, error))
        return true;
    osp_error ignored;
    // If the earlier files cannot be put back, the work folder that holds them is kept.
    self->owns_work = (!cleared || (move_out(self, &self->prepared, fresh, &ignored) &&
                                    take_record(self, retired, &ignored))) &&
                      move_in(self, &self->displaced, retired, &ignored);
    return false;
}

void export_close(exporter *self) {
    if (!self)
        return;
    safetensors_writer_close(self->shard);
    if (self->lock >= 0) {
        osp_error ignored;
        if (self->owns_work && path_remove(self->work.text, &ignored))
            (void)folder_sync(&io_system_calls, self->request.folder, &ignored);
        if (self->made_folder)
            (void)rmdir(self->request.folder); // fails, as it should, once it holds the export
        close(self->lock);
    }
    buffer_free(&self->prepared);
    buffer_free(&self->displaced);
    json_object_put(self->checksums);
    free(self);
}

bool export_prepare_folder(io_queue *queue, const export_request *request, osp_error *error) {
    exporter *self = open_exporter(queue, request, error);
    bool ok = self && (!request->record ||
                       (write_json(self, path_join(self->fresh.text, EXPORT_RECORD_FILE).text,
                                   request->record, NULL, error) &&
                        take_record(self, self->fresh.text, error)));
    export_close(self);
    return ok;
}
