// Choosing a model among the GGUF files of a folder or a repository, by a tag such as Q4_K_M.
// Names are relative to the folder, and each is ended by a NUL.
#pragma once

#include "base/buffer.h"
#include "base/path.h"

// Appends the GGUF files in the folder and down to `depth` folders below it. One that cannot be
// read has none.
void gguf_list_files(const char *folder, int depth, buffer *names);
// Whether one of them is a language model, and not what goes with one.
bool gguf_lists_model(const buffer *names);

typedef struct {
    void *context;
    int64_t (*file_bytes)(void *context, const char *name); // -1 if it is not known
} gguf_measure;

// Finds the first part of the one model that `tag`, which may be empty, stands for. Otherwise it
// fails with OSP_ERROR_UNSUPPORTED, and lists the models with their sizes.
bool gguf_choose(const buffer *names, const char *tag, gguf_measure measure, path_text *first,
                 osp_error *error);
