// What an export finds in its folder, and who wrote it.
#include "formats/adapter.h"
#include "formats/export.h"
#include "formats/export/card.h"
#include "formats/model_folder.h"

#include <errno.h>
#include <fnmatch.h>

#define VERSION_KEY "overspill_record"
enum { RECORD_VERSION = 1 };

// ---- Names

const char *export_config_name(bool adapter) {
    return adapter ? ADAPTER_CONFIG_FILE : "config.json";
}

bool export_is_config(const char *name) {
    return !strcmp(name, export_config_name(false)) || !strcmp(name, export_config_name(true));
}

static bool is_weights_of(bool adapter, const char *name) {
    if (adapter)
        return !strcmp(name, ADAPTER_WEIGHTS_FILE);
    return !strcmp(name, MODEL_WEIGHTS_FILE) || !strcmp(name, MODEL_INDEX_FILE) ||
           !fnmatch("model-[0-9]*-of-[0-9]*.safetensors", name, FNM_PATHNAME);
}

bool export_is_weights(const char *name) {
    return is_weights_of(false, name) || is_weights_of(true, name);
}

bool export_writes(const export_request *request, const char *name) {
    bool adapter = request->adapter_config;
    return is_weights_of(adapter, name) || !strcmp(name, export_config_name(adapter)) ||
           export_sources_hold(request->sources, name) ||
           (request->generation_config && !strcmp(name, GENERATION_FILE)) ||
           (request->record && !strcmp(name, EXPORT_RECORD_FILE));
}

static bool is_work_file_name(const char *file) {
    size_t suffix = path_has_suffix(file, ".partial") ? strlen(".partial") : 0;
    path_text name = path_format("%.*s", (int)(strlen(file) - suffix), file);
    for (const char *const *companion = model_companions; *companion; companion++)
        if (!strcmp(name.text, *companion))
            return true;
    return export_is_config(name.text) || export_is_weights(name.text) ||
           !strcmp(name.text, EXPORT_RECORD_FILE) || !strcmp(name.text, CARD_FILE);
}

// ---- What is in the way

bool export_refuse(const char *paths, osp_error *error) {
    return FAIL(error, OSP_ERROR_INPUT,
                "will not replace what this job is not known to have written: %s; move it away, "
                "choose another output folder, or pass --overwrite-output-dir",
                paths);
}

static bool holds_other_kind(const export_request *request) {
    return path_exists(
        path_join(request->folder, export_config_name(!request->adapter_config)).text);
}

static bool check_folder(const export_request *request, osp_error *error) {
    const char *folder = request->folder;
    bool adapter = request->adapter_config;
    if (!*folder || (path_exists(folder) && !path_is_folder(folder)))
        return FAIL(error, OSP_ERROR_USAGE, "cannot save to \"%s\": it is not a folder", folder);
    if (path_is_same(folder, request->sources->folder.text))
        return FAIL(error, OSP_ERROR_USAGE,
                    "cannot save to %s: it is the model's own folder, which is only read", folder);
    // transformers would apply the adapter to the model beside it.
    if (!request->overwrite && holds_other_kind(request))
        return FAIL(error, OSP_ERROR_USAGE,
                    "cannot save %s to %s: it holds %s, with %s; choose another folder",
                    adapter ? "an adapter" : "a model", folder, adapter ? "a model" : "an adapter",
                    export_config_name(!adapter));
    return true;
}

// A folder that cannot be read is refused too, with that as the cause.
bool export_check_folder(const export_request *request, osp_error *error) {
    bool allowed = check_folder(request, error);
    return path_check(path_join(request->folder, export_config_name(false)).text, error) && allowed;
}

// The deepest that an export goes is .export/new/SUBFOLDER/FILE.
static bool check_work_at(const char *path, size_t work_length, int depth, osp_error *error) {
    struct stat status;
    if (lstat(path, &status))
        return errno == ENOENT || FAIL_SYSTEM(error, "cannot use %s", path);
    const char *inside = path + work_length;
    if (!S_ISDIR(status.st_mode) || depth > 2) {
        bool in_work = !strncmp(inside, "/new/", 5) || !strncmp(inside, "/old/", 5);
        return (in_work && is_work_file_name(inside + 5)) || export_refuse(path, error);
    }
    buffer names = {0};
    bool ours = folder_list(path, &names, error);
    FOR_EACH_NAME(name, &names) {
        ours = ours && check_work_at(path_join(path, name).text, work_length, depth + 1, error);
    }
    buffer_free(&names);
    return ours;
}

bool export_check_work(const char *folder, osp_error *error) {
    path_text work = path_join(folder, EXPORT_WORK_FOLDER);
    return check_work_at(work.text, strlen(work.text), 0, error);
}

static bool is_replaceable(const export_request *request, const char *path) {
    const buffer *allowed = request->replaceable;
    if (!allowed || request->overwrite)
        return true;
    file_stamp stamp;
    bool regular = file_take_stamp(path, &stamp);
    for (int64_t i = 0; regular && i < BUFFER_COUNT(allowed, file_stamp); i++)
        if (!memcmp(&stamp, &BUFFER_ITEMS(allowed, file_stamp)[i], sizeof stamp))
            return true;
    return false;
}

static bool displace(const export_request *request, const char *name, buffer *names,
                     osp_error *error) {
    path_text path = path_join(request->folder, name);
    if (!path_check(path.text, error))
        return false;
    if (!path_exists(path.text))
        return true;
    if (!is_replaceable(request, path.text))
        return (request->spares && !export_writes(request, name)) ||
               (path_check(path.text, error) && export_refuse(path.text, error));
    names_add(names, name);
    return true;
}

bool export_list_displaced(const export_request *request, buffer *names, osp_error *error) {
    buffer_truncate(names, 0);
    if (!path_exists(request->folder))
        return true;
    bool adapter = request->adapter_config, both = holds_other_kind(request);
    buffer found = {0};
    json_object *record = NULL;
    bool ok = folder_list(request->folder, &found, error) &&
              export_record_read(request->folder, &record, error);
    FOR_EACH_NAME(name, &found) {
        bool own_kind = is_weights_of(adapter, name) || !strcmp(name, export_config_name(adapter));
        if (own_kind || (both && (export_is_weights(name) || export_is_config(name))) ||
            (!record && !strcmp(name, EXPORT_RECORD_FILE)))
            ok = ok && displace(request, name, names, error);
    }
    for (const char *const *name = model_companions; *name; name++)
        ok = ok && displace(request, *name, names, error);
    json_object_put(record);
    buffer_free(&found);
    return ok && buffer_check(names, error);
}

// ---- The record

json_object *export_record_new(void) {
    json_object *record = json_object_new_object();
    if (json_put_new(record, VERSION_KEY, json_object_new_int(RECORD_VERSION)))
        return record;
    json_object_put(record);
    return NULL;
}

bool export_record_read(const char *folder, json_object **record, osp_error *error) {
    path_text path = path_join(folder, EXPORT_RECORD_FILE);
    osp_error unreadable = {0};
    *record = NULL;
    if (path_exists(path.text) && !path_is_folder(path.text) &&
        !json_read_file(path.text, record, &unreadable) && unreadable.status == OSP_ERROR_SYSTEM) {
        *error = unreadable;
        return false;
    }
    if (json_object_get_int64(json_object_object_get(*record, VERSION_KEY)) != RECORD_VERSION) {
        json_object_put(*record);
        *record = NULL;
    }
    return true;
}

bool export_record_vouches(json_object *record, io_queue *queue, const char *folder,
                           const char *name, int64_t memory_bytes, bool *vouches,
                           osp_error *error) {
    json_object *sum = json_object_object_get(json_object_object_get(record, "files"), name);
    path_text path = path_join(folder, name);
    *vouches = false;
    if (!json_object_is_type(sum, json_type_string) ||
        !file_take_stamp(path.text, &(file_stamp){0}))
        return path_check(path.text, error);
    *vouches = checksum_verify(queue, path.text, json_object_get_string(sum), memory_bytes, error);
    return *vouches || error->status == OSP_ERROR_INPUT;
}

// The safetensors library pads its header to 8 bytes, and we to a block.
bool export_find_writer(const char *path, weights_writer *writer, osp_error *error) {
    *writer = WEIGHTS_UNKNOWN;
    if (!file_take_stamp(path, &(file_stamp){0}))
        return path_check(path, error);
    FILE *file = fopen(path, "re");
    if (!file)
        return FAIL_SYSTEM(error, "cannot open %s", path);
    unsigned char start[9];
    char ending[8];
    if (fread(start, sizeof start, 1, file) && start[8] == '{') {
        long length = start[0] | start[1] << 8 | start[2] << 16;
        if ((8 + length) % IO_ALIGNMENT)
            *writer = WEIGHTS_OTHERS;
        else if (!fseek(file, length, SEEK_SET) && fread(ending, sizeof ending, 1, file) &&
                 !memcmp(ending, "        ", 8))
            *writer = WEIGHTS_OURS;
    }
    bool ok = !ferror(file) || FAIL_SYSTEM(error, "cannot read %s", path);
    (void)fclose(file);
    return ok;
}
