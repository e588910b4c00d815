// The two containers of torch.save. Each holds a pickled state dict whose tensors are views of
// storages, and the storages' raw bytes under their keys.
#include "base/bytes.h"
#include "formats/pickle.h"
#include "formats/zip.h"

#include <stdlib.h>

typedef struct {
    const char *key;
    dtype type;
    int64_t bytes;
    int64_t offset; // in the file; 0 until found
} storage;

typedef struct {
    const weight_file *file;
    pickle contents;
    int state_dict;
    buffer storages; // sorted by key, each once
    osp_error *error;
} torch_file;

static bool refuse(const torch_file *self, osp_status status, const char *cause) {
    return FAIL(self->error, status, "%s %s", self->file->path, cause);
}

static bool refuse_byte_order(const torch_file *self) {
    return refuse(self, OSP_ERROR_UNSUPPORTED, "is big-endian; save the model as safetensors");
}

static int compare_storages(const void *one, const void *other) {
    return strcmp(((const storage *)one)->key, ((const storage *)other)->key);
}

// No pickle may be read after this, since the keys point into its text.
static bool list_storages(torch_file *self) {
    const buffer *tensors = &self->contents.tensors;
    int64_t count = BUFFER_COUNT(tensors, pickle_tensor), kept = 0;
    storage *all = buffer_extend(&self->storages, (size_t)count * sizeof *all);
    if (!all)
        return FAIL_MEMORY(self->error);
    for (int64_t i = 0; i < count; i++) {
        const pickle_tensor *view = BUFFER_ITEMS(tensors, pickle_tensor) + i;
        all[i] = (storage){.key = self->contents.text.data + view->storage_key,
                           .type = view->storage_type,
                           .bytes = view->storage_bytes};
    }
    qsort(all, (size_t)count, sizeof *all, compare_storages);
    for (int64_t i = 0; i < count; i++)
        if (!kept || compare_storages(&all[kept - 1], &all[i]))
            all[kept++] = all[i];
    buffer_truncate(&self->storages, (size_t)kept * sizeof *all);
    return true;
}

static storage *find_storage(const torch_file *self, const char *key) {
    return bsearch(&(storage){.key = key}, self->storages.data,
                   (size_t)BUFFER_COUNT(&self->storages, storage), sizeof(storage),
                   compare_storages);
}

// Members lie in one top folder, of any name.
static const char *member_name(const zip_member *member) {
    const char *slash = strchr(member->name, '/');
    return slash ? slash + 1 : "";
}

static bool read_zip_pickle(torch_file *self, zip_walk walk) {
    zip_member member;
    while (walk.remaining) {
        if (!zip_next(self->file, &walk, &member, self->error))
            return false;
        if (!strcmp(member_name(&member), "data.pkl"))
            return weight_file_seek(self->file, member.offset, self->error) &&
                   pickle_read(&self->contents, self->file, &self->state_dict, self->error);
    }
    return refuse(self, OSP_ERROR_INPUT, "is a zip archive, but not one from torch.save");
}

static bool place_member(torch_file *self, const zip_member *member) {
    const char *name = member_name(member);
    if (!strcmp(name, "byteorder")) {
        char order;
        return weight_file_read(self->file, member->offset, &order, 1, self->error) &&
               (order == 'l' || refuse_byte_order(self));
    }
    storage *found = !strncmp(name, "data/", 5) ? find_storage(self, name + 5) : NULL;
    if (found && found->bytes <= member->bytes)
        found->offset = member->offset;
    return true;
}

static bool read_zip(torch_file *self) {
    zip_walk walk;
    zip_member member;
    bool ok = zip_begin(self->file, &walk, self->error) && read_zip_pickle(self, walk) &&
              list_storages(self);
    while (ok && walk.remaining)
        ok = zip_next(self->file, &walk, &member, self->error) && place_member(self, &member);
    return ok;
}

// Five pickles, then each storage after its count of elements. All is little-endian on any machine.
static bool read_legacy(torch_file *self) {
    enum { MAGIC, VERSION, SYSTEM, STATE_DICT, KEYS, PICKLES };
    int roots[PICKLES];
    rewind(self->file->stream);
    for (int i = 0; i < PICKLES; i++)
        if (!pickle_read(&self->contents, self->file, &roots[i], self->error))
            return false;
    self->state_dict = roots[STATE_DICT];
    int64_t offset = ftello(self->file->stream);
    if (!list_storages(self))
        return false;
    for (int link = pickle_at(&self->contents, roots[KEYS])->first; link;) {
        const char *key = pickle_string(&self->contents, pickle_next(&self->contents, &link));
        storage *found = key ? find_storage(self, key) : NULL;
        uint8_t count[8];
        if (!weight_file_read(self->file, offset, count, sizeof count, self->error))
            return false;
        if (!found ||
            little_endian(count, 8) != (uint64_t)(found->bytes / dtype_row_bytes(found->type, 1)))
            return refuse(self, OSP_ERROR_INPUT,
                          "is damaged: its storages are not as it lists them");
        found->offset = offset + 8;
        offset = found->offset + found->bytes;
    }
    return weight_file_holds(self->file, offset, self->error);
}

static bool add_tensor(const torch_file *self, tensor_list *list, const char *name,
                       pickle_tensor view) {
    const char *type = dtypes[view.tensor.form.type].in_files[NAMED_IN_SAFETENSORS];
    buffer layout = {0};
    if (type && tensor_needs_layout(&view.tensor.form)) {
        buffer_format(&layout, "\"dtype\":\"%s\",\"shape\":[", type);
        for (int link = view.sizes; link;) {
            const pickle_value *size =
                pickle_at(&self->contents, pickle_next(&self->contents, &link));
            buffer_format(&layout, "%lld%s", (long long)size->number, link ? "," : "");
        }
        buffer_append_text(&layout, "]");
    }
    view.tensor.form.layout = layout.data;
    bool ok = buffer_check(&layout, self->error) &&
              tensor_list_add(list, self->file, name, strlen(name), view.tensor, self->error);
    buffer_free(&layout);
    return ok;
}

static bool list_tensors(const torch_file *self, tensor_list *list) {
    const pickle *contents = &self->contents;
    const pickle_value *dict = pickle_at(contents, self->state_dict);
    size_t size_before = list->tensors.size;
    for (int link = dict->kind == PICKLE_DICT ? dict->first : 0; link;) {
        const char *name = pickle_string(contents, pickle_next(contents, &link));
        const pickle_value *value = pickle_at(contents, pickle_next(contents, &link));
        if (!name || value->kind != PICKLE_TENSOR)
            continue;
        pickle_tensor view = BUFFER_ITEMS(&contents->tensors, pickle_tensor)[value->number];
        const storage *home = find_storage(self, contents->text.data + view.storage_key);
        if (!home->offset || home->bytes < view.storage_bytes)
            return FAIL(self->error, OSP_ERROR_INPUT, "%s is damaged: it lacks the data of %s",
                        self->file->path, name);
        view.tensor.offset += home->offset;
        if (!add_tensor(self, list, name, view))
            return false;
    }
    return list->tensors.size > size_before ||
           refuse(self, OSP_ERROR_INPUT,
                  "is not a plain state dict: it has no tensors at its top level");
}

bool torch_file_read(const weight_file *file, tensor_list *list, osp_error *error) {
    static const char legacy_magic[] = "\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
    char start[24];
    if (!weight_file_read(file, 0, start, sizeof start, error))
        return false;
    torch_file self = {.file = file, .error = error};
    bool zip = !memcmp(start, "PK\3\4", 4);
    if (!zip && !bytes_find(start, sizeof start, legacy_magic, sizeof legacy_magic - 1))
        return refuse(&self, OSP_ERROR_INPUT, "is not a file from torch.save");
    bool ok = (zip ? read_zip(&self) : read_legacy(&self)) && list_tensors(&self, list);
    pickle_free(&self.contents);
    buffer_free(&self.storages);
    return ok;
}
