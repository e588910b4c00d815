#include "loading/kept.h"

#include "base/path.h"
#include "base/sizes.h"
#include "model/families/wrappers.h"

#include <stdlib.h>
#include <string.h>

kept_tensor *kept_add(buffer *list, const stored_tensor *stored, io_file *file, const char *name,
                      int64_t *held_bytes, osp_error *error) {
    const char *layout = stored->form.layout ? stored->form.layout : "";
    const size_t name_bytes = strlen(name) + 1, layout_bytes = strlen(layout) + 1;
    kept_tensor kept = {*stored, file, .text = malloc(name_bytes + layout_bytes)};
    kept_tensor *slot = kept.text ? buffer_extend(list, sizeof kept) : NULL;
    if (!slot) {
        free(kept.text);
        (void)FAIL_MEMORY(error);
        return NULL;
    }
    kept.stored.form.name = memcpy(kept.text, name, name_bytes);
    if (*layout)
        kept.stored.form.layout = memcpy(kept.text + name_bytes, layout, layout_bytes);
    *slot = kept;
    *held_bytes += (int64_t)(2 * sizeof kept + name_bytes + layout_bytes);
    return slot;
}

void kept_free(buffer *list) {
    FOR_EACH_KEPT(each, list) {
        free(each->text);
    }
    buffer_free(list);
}

bool kept_check_copyable(const kept_tensor *self, osp_error *error) {
    const tensor_form *form = &self->stored.form;
    return (!self->stored.strided && (form->layout || !tensor_needs_layout(form))) ||
           FAIL(error, OSP_ERROR_UNSUPPORTED,
                "%s holds %s, which an export cannot copy, as it is %s; load it with transformers "
                "or PEFT, and save it as safetensors",
                io_file_path(self->file), form->name,
                self->stored.strided ? "not contiguous" : "of an unknown type");
}

// ---- A merge

static bool remove_part(path_text *name, const char *part) {
    char *found = strstr(name->text, part);
    if (found)
        memmove(found + 1, found + strlen(part), strlen(found + strlen(part)) + 1);
    return found;
}

// Versions of transformers differ in the path that leads to a tower, and to its encoder.
static path_text tower_key(const kept_tensor *self) {
    const char *path = wrapper_tower_path(self->stored.form.name);
    path_text key = path_format("%s", path ? path : self->stored.form.name);
    remove_part(&key, ".vision_model.");
    return key;
}

static int compare_key(const void *key, const void *kept) {
    return strcmp(key, tower_key(kept).text);
}

static int compare_kept(const void *one, const void *other) {
    return compare_key(tower_key(one).text, other);
}

static bool is_plain(const kept_tensor *self) {
    return self && !self->stored.strided && dtype_is_compute_type(self->stored.form.type) &&
           kept_elements(self);
}

// A convolution's factors multiply out like those of a matrix with a row for each output.
static bool factors_fit(const kept_tensor *self, int rank) {
    if (!is_plain(self) || !is_plain(self->down) || !is_plain(self->up))
        return false;
    const int64_t down = kept_elements(self->down), up = kept_elements(self->up);
    return down % rank == 0 && up % rank == 0 && kept_elements(self) % (up / rank) == 0 &&
           kept_elements(self) / (up / rank) == down / rank;
}

static bool refuse_merging(const kept_tensor *part, osp_error *error) {
    return FAIL(error, OSP_ERROR_UNSUPPORTED,
                "%s holds %s, which fits no tensor of the model; merge this adapter with PEFT's "
                "merge_and_unload",
                io_file_path(part->file), part->stored.form.name);
}

bool kept_pair(buffer *of_model, const buffer *of_adapter, int rank, osp_error *error) {
    const size_t count = (size_t)BUFFER_COUNT(of_model, kept_tensor);
    if (!count || !of_adapter->size) // a text model has no tower to merge into
        return true;
    qsort(of_model->data, count, sizeof(kept_tensor), compare_kept);
    FOR_EACH_KEPT(part, of_adapter) {
        path_text key = tower_key(part);
        if (remove_part(&key, ".original_module.") || remove_part(&key, ".modules_to_save."))
            continue; // PEFT computes with neither
        remove_part(&key, ".base_layer.");
        const bool is_down = remove_part(&key, ".lora_A."), is_up = remove_part(&key, ".lora_B.");
        kept_tensor *target = bsearch(key.text, of_model->data, count, sizeof *target, compare_key);
        if (!target || (!is_down && !is_up && kept_elements(part) != kept_elements(target)))
            return refuse_merging(part, error);
        *(is_down ? &target->down : is_up ? &target->up : &target->whole) = part;
    }
    FOR_EACH_KEPT(each, of_model) {
        if ((each->down || each->up) &&
            !(factors_fit(each, rank) && (!each->whole || is_plain(each->whole))))
            return refuse_merging(each->down ? each->down : each->up, error);
    }
    return true;
}
