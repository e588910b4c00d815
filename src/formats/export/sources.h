// What an export takes from the model's folder, held from the start of a job, so that the folder
// may be gone by its end.
#pragma once

#include "base/json.h"
#include "formats/safetensors_writer.h"
#include "io/files.h"

#define GENERATION_FILE "generation_config.json"

typedef struct {
    const char *name; // one of model_companions
    int descriptor;   // -1 for a template that had no file of its own
    buffer text;      // of such a template
} held_file;

typedef struct export_sources {
    path_text folder;
    buffer config; // as text
    buffer files;  // of held_file
} export_sources;

#define FOR_EACH_HELD(file, sources)                                                               \
    for (held_file * (file) = BUFFER_ITEMS(&(sources)->files, held_file);                          \
         (file) && (char *)(file) < (sources)->files.data + (sources)->files.size; (file)++)

// Open files outlast a rename or a removal.
export_sources *export_sources_open(const char *folder, const char *tokenizer_folder,
                                    const char *template_folder, json_object *config,
                                    osp_error *error);
// Copies in `folder` also outlast an edit, and the loss of the source's disk.
bool export_sources_detach(export_sources *self, const io_calls *calls, const char *folder,
                           osp_error *error);
void export_sources_close(export_sources *self); // NULL is allowed

bool export_sources_hold(const export_sources *self, const char *name);
// Folds the files into *hash.
bool export_sources_hash(const export_sources *self, uint64_t *hash, osp_error *error);

bool held_file_checksum(const held_file *file, checksum *sum, osp_error *error);
