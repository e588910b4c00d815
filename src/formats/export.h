// Writes a model folder that transformers loads, or an adapter that PEFT loads. It appears whole or
// not at all, with a record of who wrote it. docs/outputs.md gives the layout.
#pragma once

#include "formats/export/sources.h"

#define EXPORT_RECORD_FILE "overspill_record.json"
#define EXPORT_WORK_FOLDER ".export"

typedef struct {
    const char *folder; // made if absent
    const export_sources *sources;
    const tensor_form *tensors;
    int tensor_count;
    dtype type;                     // for config.json
    json_object *adapter_config;    // makes the export an adapter; or NULL
    int64_t memory_bytes;           // of write buffers
    int64_t shard_bytes;            // 0 for 5 GB; a larger tensor gets a shard to itself
    int64_t vocabulary;             // for config.json; 0 keeps the source's
    bool multimodal;                // its text_config has that key
    json_object *generation_config; // in place of the source's; or NULL
    json_object *record;            // gains the files' checksums; NULL writes none
    const buffer *card;             // for README.md, unless the user has one there; or NULL
    bool keeps_job;                 // the earlier record goes on, if it lists the very same weights
    // The file_stamps of the files that may be replaced. NULL allows any of the export's own kind.
    const buffer *replaceable;
    bool spares;    // any other file stays, if the export does not need its name
    bool overwrite; // replaces anything, even a model by an adapter or the reverse
} export_request;

typedef struct exporter exporter;

// ---- export/write.c

// What the request points to is borrowed until export_close.
exporter *export_begin(io_queue *queue, const export_request *request, osp_error *error);
// The tensors' bytes in the order declared, in pieces of any length.
bool export_append(exporter *self, const void *data, int64_t bytes, osp_error *error);
bool export_commit(exporter *self, osp_error *error);
// Without a commit, removes all that was written.
void export_close(exporter *self);

// Slightly less than the size of the export's largest file.
int64_t export_largest_file_bytes(const export_request *request);
// Ahead of an export: clears what a killed one left, and puts the record, if any, in place.
bool export_prepare_folder(io_queue *queue, const export_request *request, osp_error *error);

// ---- export/folder.c: what a folder holds, and who wrote it

const char *export_config_name(bool adapter);
bool export_is_config(const char *name);
bool export_is_weights(const char *name); // of either kind, or their index

// Whether an export of this request has such a file. All names of its kind of weights count.
bool export_writes(const export_request *request, const char *name);

// What export_begin would refuse about the folder itself.
bool export_check_folder(const export_request *request, osp_error *error);
// Fails if .export holds anything that no export put there.
bool export_check_work(const char *folder, osp_error *error);
// Sets `names` to the files that the export would replace or remove: those that it writes, and
// those that would be loaded together with it. Fails on one that the request does not allow.
bool export_list_displaced(const export_request *request, buffer *names, osp_error *error);
// Fails, since these files are in the way and may be somebody else's.
bool export_refuse(const char *paths, osp_error *error);

// The caller adds what tells its job from others. NULL if out of memory.
json_object *export_record_new(void);
// Gives NULL if there is none, or if the file of that name is something else.
bool export_record_read(const char *folder, json_object **record, osp_error *error);
// Whether the record lists the file, and it is still what was written.
bool export_record_vouches(json_object *record, io_queue *queue, const char *folder,
                           const char *name, int64_t memory_bytes, bool *vouches, osp_error *error);

typedef enum { WEIGHTS_UNKNOWN, WEIGHTS_OURS, WEIGHTS_OTHERS } weights_writer;
// For exports that have no record: our safetensors files differ from others' in their padding.
bool export_find_writer(const char *path, weights_writer *writer, osp_error *error);
