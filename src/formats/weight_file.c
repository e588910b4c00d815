#include "formats/weight_file.h"

#include "base/sizes.h"

#include <inttypes.h>

#define TRUNCATED " is truncated: "

enum { TENSOR_LIMIT = 100000, NAMES_LIMIT_BYTES = 8 << 20 };

bool weight_file_holds(const weight_file *file, int64_t needed_bytes, osp_error *error) {
    return (needed_bytes >= 0 && needed_bytes <= file->bytes) ||
           FAIL(error, OSP_ERROR_INPUT,
                "%s" TRUNCATED "it has %" PRId64 " bytes of at least %" PRIu64
                "; download or copy it again",
                file->path, file->bytes, (uint64_t)needed_bytes);
}

bool weight_file_ran_out(const char *path, const osp_error *error) {
    const size_t bytes = strlen(path);
    return !strncmp(error->message, path, bytes) &&
           !strncmp(error->message + bytes, TRUNCATED, strlen(TRUNCATED));
}

bool weight_file_seek(const weight_file *file, int64_t offset, osp_error *error) {
    return weight_file_holds(file, offset, error) &&
           (!fseeko(file->stream, offset, SEEK_SET) ||
            FAIL_SYSTEM(error, "cannot read %s", file->path));
}

bool weight_file_read(const weight_file *file, int64_t offset, void *data, size_t bytes,
                      osp_error *error) {
    return weight_file_seek(file, offset, error) &&
           weight_file_holds(file, offset + (int64_t)bytes, error) &&
           (fread(data, 1, bytes, file->stream) == bytes ||
            FAIL_SYSTEM(error, "cannot read %s", file->path));
}

bool tensor_count_check(const char *path, int64_t count, osp_error *error) {
    return count <= TENSOR_LIMIT || FAIL(error, OSP_ERROR_UNSUPPORTED,
                                         "%s: there are more than %d tensors", path, TENSOR_LIMIT);
}

bool tensor_list_add(tensor_list *list, const weight_file *file, const char *name,
                     size_t name_bytes, stored_tensor tensor, osp_error *error) {
    if (!tensor_count_check(file->path, BUFFER_COUNT(&list->tensors, stored_tensor) + 1, error))
        return false;
    const char *layout = tensor.form.layout ? tensor.form.layout : "";
    const size_t layout_bytes = *layout ? strlen(layout) + 1 : 0;
    if (list->names.size + name_bytes + layout_bytes > NAMES_LIMIT_BYTES)
        return FAIL(error, OSP_ERROR_UNSUPPORTED, "%s: the tensors' names are longer than %s",
                    file->path, size_format(NAMES_LIMIT_BYTES).text);
    if (memchr(name, 0, name_bytes))
        return FAIL(error, OSP_ERROR_INPUT, "%s: a tensor's name holds a NUL", file->path);
    if (!tensor.strided &&
        !weight_file_holds(file, tensor.offset + tensor_bytes(&tensor.form), error))
        return false;
    BUFFER_PUSH(&list->tensors, stored_tensor, tensor);
    buffer_append(&list->names, name, name_bytes);
    buffer_append(&list->names, "", 1);
    buffer_append(&list->names, layout, layout_bytes);
    return buffer_check(&list->tensors, error) && buffer_check(&list->names, error);
}
