#include "formats/export/sources.h"

#include "formats/model_folder.h"
#include "formats/text_settings.h"

#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>
#include <xxhash.h>

static bool hold(export_sources *self, const char *folder, const char *name, osp_error *error) {
    path_text path = path_join(folder, name);
    if (!path_exists(path.text))
        return true;
    struct stat status;
    if (stat(path.text, &status))
        return FAIL_SYSTEM(error, "cannot open %s", path.text);
    if (!S_ISREG(status.st_mode))
        return FAIL(error, OSP_ERROR_INPUT, "%s is not a regular file", path.text);
    int descriptor = open(path.text, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0)
        return FAIL_SYSTEM(error, "cannot open %s", path.text);
    BUFFER_PUSH(&self->files, held_file, {name, descriptor, {0}});
    if (self->files.failed)
        close(descriptor);
    return buffer_check(&self->files, error);
}

static void hold_text(export_sources *self, const char *name, const char *text) {
    if (!text || export_sources_hold(self, name))
        return;
    held_file file = {name, -1, {0}};
    buffer_append_text(&file.text, text);
    buffer_append(&self->files, &file, sizeof file);
    self->files.failed |= file.text.failed;
    if (self->files.failed && !export_sources_hold(self, name))
        buffer_free(&file.text);
}

// A template inside a tokenizer_config.json that is not exported gets a file of its own, which
// readers prefer.
static bool hold_inner_templates(export_sources *self, const char *folder, osp_error *error) {
    if (export_sources_hold(self, "chat_template.jinja") ||
        export_sources_hold(self, "chat_template.json"))
        return true;
    text_settings found;
    bool ok = text_settings_read(&found, folder, error);
    hold_text(self, "chat_template.jinja", text_settings_template(&found, "default"));
    hold_text(self, "additional_chat_templates/tool_use.jinja",
              text_settings_template(&found, "tool_use"));
    text_settings_free(&found);
    return ok && buffer_check(&self->files, error);
}

static bool check_still_there(const char *folder, osp_error *error) {
    return !stat(folder, &(struct stat){0}) ||
           FAIL_SYSTEM(error, "an export copies files from %s, which cannot be found", folder);
}

export_sources *export_sources_open(const char *folder, const char *tokenizer_folder,
                                    const char *template_folder, json_object *config,
                                    osp_error *error) {
    export_sources *self = calloc(1, sizeof *self);
    if (!self) {
        (void)FAIL_MEMORY(error);
        return NULL;
    }
    self->folder = path_format("%s", folder);
    json_append(&self->config, config, JSON_C_TO_STRING_PLAIN);
    bool ok = buffer_check(&self->config, error) && check_still_there(folder, error) &&
              check_still_there(tokenizer_folder, error) &&
              check_still_there(template_folder, error);
    for (const char *const *name = model_companions; ok && *name; name++) {
        const char *from = is_template_file(*name) ? template_folder : tokenizer_folder;
        ok = hold(self, is_models_own_file(*name) ? folder : from, *name, error);
    }
    if (ok && (!strcmp(template_folder, tokenizer_folder) ||
               hold_inner_templates(self, template_folder, error)))
        return self;
    export_sources_close(self);
    return NULL;
}

bool export_sources_detach(export_sources *self, const io_calls *calls, const char *folder,
                           osp_error *error) {
    FOR_EACH_HELD(file, self) {
        if (file->descriptor >= 0 && !file_detach(calls, &file->descriptor, folder, error))
            return FAIL_WITHIN(error, "the export needs %s", file->name);
    }
    return true;
}

void export_sources_close(export_sources *self) {
    if (!self)
        return;
    FOR_EACH_HELD(file, self) {
        if (file->descriptor >= 0)
            close(file->descriptor);
        buffer_free(&file->text);
    }
    buffer_free(&self->files);
    buffer_free(&self->config);
    free(self);
}

bool export_sources_hold(const export_sources *self, const char *name) {
    FOR_EACH_HELD(file, self) {
        if (!strcmp(file->name, name))
            return true;
    }
    return false;
}

bool export_sources_hash(const export_sources *self, uint64_t *hash, osp_error *error) {
    FOR_EACH_HELD(file, self) {
        checksum sum;
        if (!held_file_checksum(file, &sum, error))
            return false;
        *hash = XXH3_64bits_withSeed(sum.text, sizeof sum.text, *hash);
    }
    return true;
}

bool held_file_checksum(const held_file *file, checksum *sum, osp_error *error) {
    *sum = checksum_of_text(&file->text);
    return file->descriptor < 0 || checksum_of_file(file->descriptor, file->name, sum, error);
}
