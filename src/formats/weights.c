#include "formats/weights.h"

#include "base/sizes.h"
#include "formats/gguf/internal.h"
#include "formats/model_folder.h"
#include "io/files.h"

#include <fcntl.h>
#include <fnmatch.h>
#include <inttypes.h>
#include <stdlib.h>

enum { NAMED_TENSORS = 5 }; // in a message

typedef struct {
    char *path; // owned
    struct stat status;
} listed_file;

struct weights {
    tensor_list list; // once all files are read, in the order of the names without wrappers
    buffer files;     // listed_file
    path_text origin; // the folder or the one file, for messages
};

static const char *without_wrappers(const char *name) {
    static const char *const wrappers[] = {
        "model.",  "transformer.", "decoder.",   "language_model.",
        "module.", "base_model.",  "_orig_mod.", "_fsdp_wrapped_module.",
    };
    for (int i = 0; i < COUNT_OF(wrappers); i++) {
        size_t length = strlen(wrappers[i]);
        if (!strncmp(name, wrappers[i], length)) {
            name += length;
            i = -1;
        }
    }
    return name;
}

static int compare_names(const stored_tensor *tensor, const char *bare_name) {
    return strcmp(without_wrappers(tensor->form.name), bare_name);
}

static int compare_tensors(const void *one, const void *other) {
    return compare_names(one, without_wrappers(((const stored_tensor *)other)->form.name));
}

// The tensors from `first` on are this file's.
static bool list_file(weights *index, int64_t first, const char *path, const struct stat *status,
                      osp_error *error) {
    for (int64_t i = first; i < weights_count(index); i++)
        BUFFER_ITEMS(&index->list.tensors, stored_tensor)[i].file = weights_file_count(index);
    listed_file *slot = buffer_extend(&index->files, sizeof *slot);
    if (slot)
        *slot = (listed_file){strdup(path), *status};
    return (slot && slot->path) || FAIL_MEMORY(error);
}

static bool add_file(weights *index, const char *path, osp_error *error) {
    weight_file file = {.path = path};
    if (!(file.stream = model_file_open(path, &file.bytes, error)))
        return false;
    // Without this, read-ahead would pull megabytes of weights into the page cache.
    (void)posix_fadvise(fileno(file.stream), 0, 0, POSIX_FADV_RANDOM);
    int64_t first = weights_count(index);
    struct stat status;
    bool ok =
        (!fstat(fileno(file.stream), &status) || FAIL_SYSTEM(error, "cannot examine %s", path)) &&
        (path_has_suffix(path, ".bin") ? torch_file_read(&file, &index->list, error)
                                       : safetensors_read(&file, &index->list, error));
    fclose(file.stream);
    return ok && list_file(index, first, path, &status, error);
}

static bool add_shards(weights *index, const char *folder, const char *listing, osp_error *error) {
    buffer names = {0};
    bool ok = model_index_shards(listing, &names, error);
    FOR_EACH_NAME(name, &names) {
        ok = ok && add_file(index, path_join(folder, name).text, error);
    }
    buffer_free(&names);
    return ok;
}

// Adds nothing if the file is absent.
static bool add_named(weights *index, const char *folder, const char *name, osp_error *error) {
    path_text path = path_join(folder, name);
    return !path_exists(path.text) ||
           (path_has_suffix(name, ".index.json") ? add_shards(index, folder, path.text, error)
                                                 : add_file(index, path.text, error));
}

static bool add_folder(weights *index, const char *folder, osp_error *error) {
    for (const char *const *name = model_weight_names; *name; name++)
        if (path_exists(path_join(folder, *name).text))
            return add_named(index, folder, *name, error);
    return model_folder_refuse_stray_weights(folder, error);
}

static bool add_part(weights *index, const gguf_file *part, osp_error *error) {
    int64_t first = weights_count(index);
    return gguf_read_tensors(part, &index->list, error) &&
           list_file(index, first, part->path.text, &part->status, error);
}

static bool add_parts(weights *index, const gguf_file *first, osp_error *error) {
    bool ok = add_part(index, first, error);
    for (int number = 2; ok && number <= first->parts; number++) {
        gguf_file *part = gguf_open_part(first, number, error);
        ok = part && add_part(index, part, error);
        gguf_close(part);
    }
    return ok && (weights_count(index) == first->tensors_in_all_parts ||
                  FAIL(error, OSP_ERROR_INPUT,
                       "%s: the parts hold %" PRId64 " tensors, not %" PRId64
                       ", so they are not of one set; download them again",
                       first->path.text, weights_count(index), first->tensors_in_all_parts));
}

static bool check_distinct(const weights *index, osp_error *error) {
    for (int64_t i = 1; i < weights_count(index); i++) {
        const stored_tensor *one = weights_at(index, i - 1), *other = weights_at(index, i);
        if (compare_tensors(one, other) == 0)
            return one->file == other->file
                       ? FAIL_DAMAGED(weights_file_path(index, one->file), error,
                                      "it has the tensor %.200s twice", one->form.name)
                       : FAIL(error, OSP_ERROR_INPUT,
                              "%s and %s both have %.200s, so they are not of one set",
                              weights_file_path(index, one->file),
                              weights_file_path(index, other->file), one->form.name);
    }
    return true;
}

static weights *begin(const char *origin, osp_error *error) {
    weights *index = calloc(1, sizeof *index);
    if (index)
        index->origin = path_format("%s", origin);
    else
        (void)FAIL_MEMORY(error);
    return index;
}

static weights *finish(weights *index, bool added) {
    if (!added) {
        weights_close(index);
        return NULL;
    }
    stored_tensor *tensors = BUFFER_ITEMS(&index->list.tensors, stored_tensor);
    const char *name = index->list.names.data;
    for (int64_t i = 0; i < weights_count(index); i++, name += strlen(name) + 1) {
        tensors[i].form.name = name;
        if (tensors[i].form.layout)
            tensors[i].form.layout = name += strlen(name) + 1;
    }
    if (tensors)
        qsort(tensors, (size_t)weights_count(index), sizeof *tensors, compare_tensors);
    return index;
}

weights *weights_open_folder(const char *folder, osp_error *error) {
    weights *index = begin(folder, error);
    return finish(index, index && add_folder(index, folder, error));
}

weights *weights_open_named(const char *folder, const char *name, osp_error *error) {
    weights *index = begin(folder, error);
    return finish(index, index && add_named(index, folder, name, error));
}

weights *weights_open_file(const char *path, osp_error *error) {
    weights *index = begin(path, error);
    return finish(index, index && add_file(index, path, error));
}

weights *weights_open_gguf(const gguf_file *first, osp_error *error) {
    weights *index = begin(gguf_path(first), error);
    index = finish(index, index && add_parts(index, first, error));
    if (!index || check_distinct(index, error))
        return index;
    weights_close(index);
    return NULL;
}

void weights_close(weights *index) {
    if (!index)
        return;
    for (int file = 0; file < weights_file_count(index); file++)
        free(BUFFER_ITEMS(&index->files, listed_file)[file].path);
    buffer_free(&index->files);
    buffer_free(&index->list.tensors);
    buffer_free(&index->list.names);
    free(index);
}

int64_t weights_memory_bytes(const weights *index) {
    const tensor_list *list = &index->list;
    size_t bytes =
        sizeof *index + index->files.capacity + list->tensors.capacity + list->names.capacity;
    for (int file = 0; file < weights_file_count(index); file++)
        bytes += strlen(weights_file_path(index, file)) + 1;
    return (int64_t)bytes;
}

int weights_file_count(const weights *index) {
    return (int)BUFFER_COUNT(&index->files, listed_file);
}

const char *weights_file_path(const weights *index, int file) {
    return BUFFER_ITEMS(&index->files, listed_file)[file].path;
}

const struct stat *weights_file_status(const weights *index, int file) {
    return &BUFFER_ITEMS(&index->files, listed_file)[file].status;
}

int64_t weights_count(const weights *index) {
    return BUFFER_COUNT(&index->list.tensors, stored_tensor);
}

const stored_tensor *weights_at(const weights *index, int64_t position) {
    return BUFFER_ITEMS(&index->list.tensors, stored_tensor) + position;
}

// Finds up to two tensors that match equally well, and returns how many.
static int match(const weights *index, const char *name, const stored_tensor *found[2]) {
    const char *bare_name = without_wrappers(name);
    int64_t low = 0, count = weights_count(index);
    for (int64_t high = count; low < high;) {
        int64_t middle = (low + high) / 2;
        if (compare_names(weights_at(index, middle), bare_name) < 0)
            low = middle + 1;
        else
            high = middle;
    }
    int matches = 0;
    for (int exactly = 1; exactly >= 0 && !matches; exactly--)
        for (int64_t i = low; i < count && !compare_names(weights_at(index, i), bare_name); i++)
            if (matches < 2 && (!exactly || !strcmp(weights_at(index, i)->form.name, name)))
                found[matches++] = weights_at(index, i);
    return matches;
}

const stored_tensor *weights_first(const weights *index, const char *name) {
    const stored_tensor *found[2];
    return match(index, name, found) ? found[0] : NULL;
}

bool weights_has(const weights *index, const char *name) {
    return weights_first(index, name);
}

typedef struct {
    char text[80];
} shape_text;

static shape_text shape_format(const tensor_form *form) {
    shape_text shape;
    if (form->dimensions == 1)
        snprintf(shape.text, sizeof shape.text, "[%" PRId64 "]", form->columns);
    else if (form->dimensions == 2)
        snprintf(shape.text, sizeof shape.text, "[%" PRId64 ", %" PRId64 "]", form->rows,
                 form->columns);
    else if (form->leading)
        snprintf(shape.text, sizeof shape.text, "[%" PRId64 ", %" PRId64 ", %" PRId64 "]",
                 form->leading, form->rows / form->leading, form->columns);
    else
        snprintf(shape.text, sizeof shape.text, "one of %d dimensions", form->dimensions);
    return shape;
}

// A wanted type of DTYPE_UNKNOWN stands for any compute type.
static bool check_form(const stored_tensor *tensor, const tensor_form *wanted, osp_error *error) {
    const tensor_form *form = &tensor->form;
    if (wanted->type == DTYPE_UNKNOWN ? !dtype_is_compute_type(form->type)
                                      : form->type != wanted->type)
        return FAIL(error, OSP_ERROR_UNSUPPORTED, "%s is stored as %s, not as %s", form->name,
                    dtype_stored_name(form->type),
                    wanted->type == DTYPE_UNKNOWN ? "F32, BF16 or F16"
                                                  : dtype_stored_name(wanted->type));
    if (form->dimensions != wanted->dimensions || form->rows != wanted->rows ||
        form->columns != wanted->columns || form->leading != wanted->leading)
        return FAIL(error, OSP_ERROR_INPUT, "the shape of %s is %s, but the model needs %s",
                    form->name, shape_format(form).text, shape_format(wanted).text);
    return !tensor->strided ||
           FAIL(error, OSP_ERROR_UNSUPPORTED,
                "%s is not contiguous; load the model in transformers and save it as safetensors",
                form->name);
}

const stored_tensor *weights_find_form(const weights *index, const tensor_form *form,
                                       osp_error *error) {
    const stored_tensor *found[2];
    int matches = match(index, form->name, found);
    if (!weights_file_count(index))
        error_set(error, OSP_ERROR_INPUT, "%s has no weights", index->origin.text);
    else if (!matches)
        error_set(error, OSP_ERROR_INPUT, "%s has no tensor %s", index->origin.text, form->name);
    else if (matches > 1)
        error_set(error, OSP_ERROR_INPUT, "%s could be %s in %s or %s in %s", form->name,
                  found[0]->form.name, weights_file_path(index, found[0]->file),
                  found[1]->form.name, weights_file_path(index, found[1]->file));
    else if (!check_form(found[0], form, error))
        error_prefix(error, "%s", weights_file_path(index, found[0]->file));
    else
        return found[0];
    return NULL;
}

void weights_mark_used(weights *index, const stored_tensor *tensor) {
    BUFFER_ITEMS(&index->list.tensors, stored_tensor)[tensor - weights_at(index, 0)].used = true;
}

int64_t weights_mark_matching(weights *index, const char *pattern) {
    int64_t count = 0;
    for (int64_t i = 0; i < weights_count(index); i++)
        if (!fnmatch(pattern, weights_at(index, i)->form.name, 0)) {
            weights_mark_used(index, weights_at(index, i));
            count++;
        }
    return count;
}

tensor_names weights_unused(const weights *index) {
    tensor_names names = {""};
    char *end = names.text;
    int count = 0;
    for (int64_t i = 0; i < weights_count(index); i++)
        if (!weights_at(index, i)->used && count++ < NAMED_TENSORS)
            end += snprintf(end, (size_t)(names.text + sizeof names - end), "%s%.120s",
                            count > 1 ? ", " : "", weights_at(index, i)->form.name);
    if (count > NAMED_TENSORS)
        snprintf(end, (size_t)(names.text + sizeof names - end), " and %d more",
                 count - NAMED_TENSORS);
    return names;
}
