// drive_files list FOLDER|FILE
// drive_files find FOLDER NAME [ROWS] COLUMNS
// drive_files export SOURCE FOLDER SHARD_BYTES [ADAPTER_CONFIG]   copies the source's tensors
// drive_files hub MODEL config|weights|adapter [STOP_AFTER_BYTES]
#include "base/sizes.h"
#include "formats/export.h"
#include "formats/hub.h"
#include "formats/model_folder.h"
#include "formats/weights.h"
#include "io/reader.h"

#include <inttypes.h>
#include <stdlib.h>

static int64_t number(const char *text) {
    return strtoll(text, NULL, 10);
}

static weights *open_model(const char *path, osp_error *error) {
    json_object *config;
    if (gguf_recognize(path)) {
        gguf_file *file = gguf_open(path, error);
        weights *index = file ? weights_open_gguf(file, error) : NULL;
        gguf_close(file);
        return index;
    }
    if (!path_is_folder(path))
        return weights_open_file(path, error);
    if (!model_folder_read_config(path, &config, error))
        return NULL;
    json_object_put(config);
    return weights_open_folder(path, error);
}

static bool print(const weights *index, const stored_tensor *tensor) {
    if (tensor)
        printf("%s\t%s\t%d\t%" PRId64 "\t%" PRId64 "\t%s\t%" PRId64 "\t%d\n", tensor->form.name,
               dtype_stored_name(tensor->form.type), tensor->form.dimensions, tensor->form.rows,
               tensor->form.columns, weights_file_path(index, tensor->file), tensor->offset,
               tensor->strided);
    return tensor;
}

static bool copy_tensor(io_queue *queue, const char *path, const stored_tensor *tensor,
                        exporter *output, osp_error *error) {
    io_reader *reader =
        io_reader_open(queue, path, tensor->offset, tensor_bytes(&tensor->form), 8 * MIB, error);
    const void *data;
    int64_t bytes;
    bool ok = reader;
    while (ok && (ok = io_reader_borrow(reader, 999999, &data, &bytes, error)) && bytes)
        ok = export_append(output, data, bytes, error);
    io_reader_close(reader);
    return ok;
}

static bool export(const weights *index, char **words, osp_error *error) {
    int count = (int)weights_count(index);
    tensor_form *forms = calloc((size_t)count + 1, sizeof *forms);
    for (int i = 0; i < count; i++)
        forms[i] = weights_at(index, i)->form;
    json_object *config = NULL;
    export_sources *sources = model_folder_read_config(words[0], &config, error)
                                  ? export_sources_open(words[0], words[0], words[0], config, error)
                                  : NULL;
    export_request request = {words[1],
                              sources,
                              forms,
                              count,
                              (dtype)forms[0].type,
                              words[3] ? json_tokener_parse(words[3]) : NULL,
                              8 * MIB,
                              .shard_bytes = number(words[2])};
    io_queue *queue = io_open(&io_system_calls, NULL, error);
    exporter *output = queue && sources ? export_begin(queue, &request, error) : NULL;
    bool ok = output;
    for (int i = 0; ok && i < count; i++) {
        const stored_tensor *tensor = weights_at(index, i);
        ok = copy_tensor(queue, weights_file_path(index, tensor->file), tensor, output, error);
    }
    ok = ok && export_commit(output, error);
    export_close(output);
    export_sources_close(sources);
    json_object_put(config);
    io_close(queue);
    json_object_put(request.adapter_config);
    free(forms);
    return ok;
}

static bool use_model(const char *verb, char **words, osp_error *error) {
    weights *index = open_model(words[0], error);
    bool ok = index;
    if (ok && !strcmp(verb, "export"))
        ok = export(index, words, error);
    else if (ok && !strcmp(verb, "find"))
        ok = print(index,
                   weights_find_form(index,
                                     &(tensor_form){words[1], DTYPE_UNKNOWN, words[3] ? 2 : 1,
                                                    words[3] ? number(words[2]) : 1,
                                                    .columns = number(words[words[3] ? 3 : 2])},
                                     error));
    else
        for (int64_t i = 0; ok && i < weights_count(index); i++)
            print(index, weights_at(index, i));
    weights_close(index);
    return ok;
}

typedef struct {
    int64_t done_bytes, stop_after_bytes;
} watcher;

static void on_notice(void *context, const char *text) {
    (void)context;
    fprintf(stderr, "%s\n", text);
}

static void on_progress(void *context, const osp_progress *progress) {
    ((watcher *)context)->done_bytes = progress->done;
}

static bool should_stop(void *context) {
    const watcher *watch = context;
    return watch->done_bytes > watch->stop_after_bytes;
}

static bool resolve(char **words, osp_error *error) {
    watcher watch = {0, words[2] ? number(words[2]) : INT64_MAX};
    osp_observer observer = {&watch, on_notice, on_progress, NULL, should_stop};
    hub_need need = *words[1] == 'c'   ? HUB_WITHOUT_WEIGHTS
                    : *words[1] == 'w' ? HUB_WITH_WEIGHTS
                                       : HUB_ADAPTER;
    path_text folder;
    return hub_resolve(words[0], need, &observer, &folder, error) && puts(folder.text) >= 0;
}

int main(int count, char **words) {
    osp_error error;
    if (count < 3)
        return 2;
    if (!strcmp(words[1], "hub") ? resolve(words + 2, &error)
                                 : use_model(words[1], words + 2, &error))
        return 0;
    fprintf(stderr, "%s\n", error.message);
    return 1;
}
