// An adapter's tensors for the vision tower. Text neither uses nor trains them, so they are copied
// from the adapter's file into its export.
#include "loading/internal.h"

bool loaded_keep_vision(loaded_model *self, weight_files from, osp_error *error) {
    for (int64_t i = 0; i < weights_count(from.index); i++) {
        const stored_tensor *stored = weights_at(from.index, i);
        vision_tensor kept = {*stored, source_file_of(&self->source, from, stored),
                              adapter_vision_name(stored->form.name)};
        kept.stored.form.name = NULL; // the index owns it
        if (*kept.name.text)
            buffer_append(&self->adapter.vision, &kept, sizeof kept);
    }
    return buffer_check(&self->adapter.vision, error);
}

bool vision_tensor_form(const vision_tensor *self, tensor_form *form, osp_error *error) {
    *form = self->stored.form;
    form->name = self->name.text;
    return (!self->stored.strided && tensor_bytes(form) &&
            (form->dimensions == 1 || form->dimensions == 2)) ||
           FAIL(error, OSP_ERROR_UNSUPPORTED,
                "%s holds %s, which an export cannot keep, as it is no plain vector or matrix; "
                "train this adapter with PEFT",
                io_file_path(self->file), form->name);
}
