// Writes a model folder that transformers loads, or an adapter that PEFT loads. It appears whole or
// not at all, replaces an earlier export, and leaves the folder's other files alone.
#pragma once

#include "formats/tensor.h"
#include "io/io.h"

struct json_object;

typedef struct {
    const char *folder;        // made if absent
    const char *source_folder; // gives config.json and the tokenizer's files
    const tensor_form *tensors;
    int tensor_count;
    dtype type;                         // for config.json
    struct json_object *adapter_config; // makes the export an adapter; or NULL
    int64_t memory_bytes;               // of write buffers
    int64_t shard_bytes;                // 0 for 5 GB; a larger tensor gets a shard to itself
    const char *text_folder;            // gives the tokenizer's files instead; or NULL
    int64_t vocabulary;                 // for config.json; 0 keeps the source's
} export_request;

typedef struct exporter exporter;

// What export_begin would refuse about the folder, for asking before a long run.
bool export_check_folder(const char *folder, const char *source_folder, bool adapter,
                         osp_error *error);

// What the request points to is borrowed until export_close.
exporter *export_begin(io_queue *queue, const export_request *request, osp_error *error);
// The tensors' bytes in the order declared, in pieces of any length.
bool export_append(exporter *self, const void *data, int64_t bytes, osp_error *error);
bool export_commit(exporter *self, osp_error *error);
// Without a commit, removes all that was written.
void export_close(exporter *self);
